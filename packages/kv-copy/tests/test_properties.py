"""Each operation over generated shapes, dtypes and options."""

import pytest
import torch
from hypothesis import strategies as st

import kv_copy
from testkit.buffers import random_bits
from testkit.examples import Example, random_slots
from testkit.properties import FLOATS, ON_GPU, SKIP_SLOTS, PropertyRules, optional, wide_ranging, widths

FP8 = st.sampled_from([torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
ANY_DTYPE = FLOATS | FP8 | st.sampled_from([torch.int8, torch.bool, torch.int32, torch.float64, torch.complex128])
PAGE_SIZES = optional(st.sampled_from([16, 1, 3, 64]))
DIMS = widths(128, 64, 80, 576, most=150)
ROWS = st.tuples(DIMS) | st.tuples(st.integers(1, 4), DIMS)
BATCH_AXES = st.sampled_from([(), (), (1,), (2,), (2, 1)])


def leading(size, page_size):
    """The first dimensions of a cache with room for `size` tokens, and its number of slots."""
    pages = size // (page_size or 1) + 2
    return ((pages, page_size), pages * page_size) if page_size else ((pages,), pages)


def slots_to_read(shape, num_slots):
    return torch.randint(-2, num_slots + 2, shape, dtype=torch.int32)


@st.composite
def scales(draw, row):
    """A function that makes a float, or a tensor with one value or one per head."""
    shape, dtype = draw(st.sampled_from([None, (), (1,), row[:-1]])), draw(FLOATS)
    return lambda: 0.01 + torch.rand(()).item() if shape is None else (0.01 + torch.rand(shape)).to(dtype)


@st.composite
def writes(draw, row):
    """A function that makes a cache of these first dimensions, rows for it, and their scale or None."""
    if draw(st.booleans()):
        held, dtype, scale = draw(FP8), draw(FLOATS), draw(scales(row))
        return lambda first, size: (random_bits((*first, *row), held), wide_ranging((size, *row), dtype), scale())
    dtype = draw(ANY_DTYPE)
    return lambda first, size: (random_bits((*first, *row), dtype), random_bits((size, *row), dtype), None)


@st.composite
def write_example(draw, function, fill, caches=("cache",), **settings):
    """`fill` makes the caches and sources, given the caches' first dimensions and a number of rows."""
    page_size, skip_slot, spare_rows = draw(PAGE_SIZES), draw(SKIP_SLOTS), draw(st.sampled_from([0, 3]))

    def make(size):
        first, num_slots = leading(size, page_size)
        options = {"slots": random_slots(size, num_slots), "paged": bool(page_size), "skip_slot": skip_slot}
        return fill(first, size + spare_rows) | options

    return Example(function.__name__, function, make, writes=caches, **settings)


@st.composite
def scatter(draw):
    write = draw(writes(draw(ROWS)))

    def fill(first, size):
        return dict(zip(("cache", "src", "scale"), write(first, size), strict=True))

    return draw(write_example(kv_copy.scatter, fill))


@st.composite
def scatter_kv(draw):
    write_k, write_v = draw(writes(draw(ROWS))), draw(writes(draw(ROWS)))

    def fill(first, size):
        names = "k_cache", "k", "k_scale", "v_cache", "v", "v_scale"
        return dict(zip(names, write_k(first, size) + write_v(first, size), strict=True))

    return draw(write_example(kv_copy.scatter_kv, fill, ("k_cache", "v_cache")))


@st.composite
def scatter_mla(draw):
    row = draw(ROWS)
    write, cut = draw(writes(row)), draw(st.just(row[-1] * 8 // 9) | st.integers(0, row[-1]))

    def fill(first, size):
        cache, src, scale = write(first, size)
        return {"cache": cache, "latent": src[..., :cut], "rope": src[..., cut:], "scale": scale}

    return draw(write_example(kv_copy.scatter_mla, fill))


@st.composite
def scatter_mla_fp8(draw):
    head, dtypes, ue8m0 = draw(st.sampled_from([(), (1,)])), (draw(FLOATS), draw(FLOATS)), draw(st.booleans())

    def fill(first, size):
        latent, rope = wide_ranging((size, *head, 512), dtypes[0]), wide_ranging((size, 64), dtypes[1])
        return {"cache": random_bits((*first, *head, 656), torch.uint8), "latent": latent, "rope": rope, "ue8m0": ue8m0}

    return draw(write_example(kv_copy.scatter_mla_fp8, fill, packed=("cache",)))


@st.composite
def gather(draw):
    page_size, row, batch, scaled = draw(PAGE_SIZES), draw(ROWS), draw(BATCH_AXES), draw(st.booleans())
    held, dtype, scale = draw(FP8 if scaled else ANY_DTYPE), draw(FLOATS), draw(scales(row))

    def make(size):
        first, num_slots = leading(20, page_size)
        arguments = {"slots": slots_to_read((*batch, size // 2), num_slots), "paged": bool(page_size)}
        if scaled:
            return arguments | {"cache": (30 * torch.randn(*first, *row)).to(held), "scale": scale(), "dtype": dtype}
        return arguments | {"cache": random_bits((*first, *row), held)}

    return Example("gather", kv_copy.gather, make, takes_out=True)


@st.composite
def gather_mla_fp8(draw):
    page_size, batch = draw(PAGE_SIZES), draw(BATCH_AXES)

    def make(size):
        first, num_slots = leading(20, page_size)
        cache, parts = torch.zeros(num_slots, 656, dtype=torch.uint8), torch.randn(num_slots, 576).split(512, 1)
        kv_copy.reference.scatter_mla_fp8(cache, torch.arange(num_slots), *parts)
        slots = slots_to_read((*batch, size // 2), num_slots)
        return {"cache": cache.view(*first, 656), "slots": slots, "paged": bool(page_size)}

    return Example("gather_mla_fp8", kv_copy.gather_mla_fp8, make, takes_out=True, packed=("cache",))


@st.composite
def move(draw):
    page_size, disjoint = draw(PAGE_SIZES), draw(st.booleans())
    kinds = draw(st.lists(st.tuples(ROWS, ANY_DTYPE), min_size=1, max_size=2)) * draw(st.integers(1, 5))

    def make(size):
        pairs = size // (4 if ON_GPU else 16)
        first, num_slots = leading(2 * pairs, page_size)
        dst_slots, src_slots = random_slots(2 * pairs, num_slots).view(2, pairs)
        return {
            "caches": [random_bits((*first, *row), dtype) for row, dtype in kinds],
            "src_slots": src_slots if disjoint else slots_to_read((pairs,), num_slots),
            "dst_slots": dst_slots,
            "paged": bool(page_size),
            "disjoint": disjoint,
        }

    return Example("move", kv_copy.move, make, writes=tuple(f"caches[{i}]" for i in range(len(kinds))))


def refusal_of(**arguments):
    """The text of `check_slots`' error as bytes, which are none if it passes."""
    try:
        kv_copy.check_slots(**arguments)
    except ValueError as error:
        return torch.tensor(list(str(error).encode()))
    return torch.zeros(0)


@st.composite
def check_slots(draw):
    num_slots, skip_slot = draw(st.sampled_from([10**7, 0, 50, 3000])), draw(SKIP_SLOTS)

    def make(size):
        return {"slots": slots_to_read((4 * size,), num_slots), "num_slots": num_slots, "skip_slot": skip_slot}

    return Example("check_slots", refusal_of, make)


STRATEGIES = [scatter, scatter_kv, scatter_mla, scatter_mla_fp8, gather, gather_mla_fp8, move, check_slots]


@pytest.mark.parametrize("strategy", STRATEGIES)
class TestProperties(PropertyRules):
    pass
