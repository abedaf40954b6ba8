"""Each operation over generated shapes, dtypes and options."""

import pytest
import torch
from hypothesis import strategies as st

import kv_copy
from kv_copy._runtime.row_formats import FORMATS
from testkit.buffers import random_bits
from testkit.examples import Example, random_slots
from testkit.properties import FLOATS, ON_GPU, SKIP_SLOTS, PropertyRules, optional, wide_ranging, widths

FP8 = st.sampled_from([torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
ANY_DTYPE = FLOATS | FP8 | st.sampled_from([torch.int8, torch.bool, torch.uint32, torch.float64, torch.complex128])
PAGED = st.sampled_from([16, 1, 3, 64])
PAGE_SIZES = optional(PAGED)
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
def write_example(draw, function, fill, caches=("cache",), page_sizes=PAGE_SIZES, **settings):
    """`fill` makes the caches and sources, given the caches' first dimensions and a number of rows."""
    page_size, skip_slot, spare_rows = draw(page_sizes), draw(SKIP_SLOTS), draw(st.sampled_from([0, 3]))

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
def row_formats(draw):
    """A format's name and its row, and a page size that suits it."""
    format = draw(st.sampled_from(["v32", *FORMATS]))
    return format, FORMATS[format], draw(PAGED if FORMATS[format].split else PAGE_SIZES)


@st.composite
def scatter_mla_fp8(draw):
    (format, row, page_size), head = draw(row_formats()), draw(st.sampled_from([(), (1,)]))
    dtypes, cut = (
        (draw(FLOATS), draw(FLOATS)),
        draw(st.sampled_from([row.dim - 64, 512]) | st.integers(row.dim - 64, row.dim)),
    )
    options = {"ue8m0": row.code_bits == 8 and draw(st.booleans()), "min_scale": draw(optional(st.just(1e-4)))}

    def fill(first, size):
        latent, rope = wide_ranging((size, *head, cut), dtypes[0]), wide_ranging((size, row.dim - cut), dtypes[1])
        cache = random_bits((*first, *head, row.row_bytes), torch.uint8)
        return {"cache": cache, "latent": latent, "rope": rope, "format": format, **options}

    return draw(write_example(kv_copy.scatter_mla_fp8, fill, page_sizes=st.just(page_size), contiguous_rows=("cache",)))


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
    (format, row, page_size), batch = draw(row_formats()), draw(BATCH_AXES)

    def make(size):
        first, num_slots = leading(20, page_size)
        cache, rows = torch.zeros(*first, row.row_bytes, dtype=torch.uint8), torch.randn(num_slots, row.dim)
        options = {"cache": cache, "paged": bool(page_size), "format": format}
        kv_copy.reference.scatter_mla_fp8(slots=torch.arange(num_slots), latent=rows, rope=None, **options)
        return {"slots": slots_to_read((*batch, size // 2), num_slots), **options}

    return Example("gather_mla_fp8", kv_copy.gather_mla_fp8, make, takes_out=True, contiguous_rows=("cache",))


@st.composite
def move(draw):
    page_size, disjoint = draw(PAGE_SIZES), draw(st.booleans())
    format, kinds = None, draw(st.lists(st.tuples(ROWS, ANY_DTYPE), min_size=1, max_size=2))
    if draw(st.booleans()):
        format, row, page_size = draw(row_formats())
        kinds = [((row.row_bytes,), torch.uint8)]
    kinds *= draw(st.integers(1, 5))

    def make(size):
        pairs = size // (4 if ON_GPU else 16)
        first, num_slots = leading(2 * pairs, page_size)
        dst_slots, src_slots = random_slots(2 * pairs, num_slots).view(2, pairs)
        return {
            "caches": [random_bits((*first, *row), dtype) for row, dtype in kinds],
            "src_slots": src_slots if disjoint else slots_to_read((pairs,), num_slots),
            "dst_slots": dst_slots,
            "paged": bool(page_size),
            "format": format,
            "disjoint": disjoint,
        }

    caches = tuple(f"caches[{i}]" for i in range(len(kinds)))
    return Example("move", kv_copy.move, make, writes=caches, contiguous_rows=caches if format else ())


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
