"""Each operation over generated shapes, dtypes and options."""

import pytest
import torch
from hypothesis import strategies as st

import nsa_index_cache
from testkit.buffers import random_bits
from testkit.examples import Example, random_cu_seqlens, random_slots
from testkit.properties import FLOATS, SKIP_SLOTS, PropertyRules, optional, table_rows, wide_ranging, widths

KEY_DTYPES = st.sampled_from([torch.float8_e4m3fn, torch.float8_e4m3fnuz])
UNQUANTIZED = st.sampled_from([torch.float16, torch.bfloat16])
WRITES = {"writes": ("cache",), "contiguous_rows": ("cache",)}


@st.composite
def page_shapes(draw, most_dim=600):
    """A page size, a head dim that leaves its scales aligned, and one of the page's shapes."""
    page_size, head_dim = draw(st.sampled_from([64, 1, 3, 16, 128])), draw(widths(128, 64, 256, most=most_dim))
    head_dim = max(head_dim, 1) if page_size % 4 == 0 else max(head_dim // 4 * 4, 4)
    shapes = [(page_size * (head_dim + 4),), (page_size, head_dim + 4), (page_size, 1, head_dim + 4)]
    return page_size, head_dim, draw(st.sampled_from(shapes))


def with_special_values(shape, dtype):
    x, special = wide_ranging(shape, dtype), torch.tensor([0, -0.0, torch.nan, torch.inf, 1e-40], dtype=dtype)
    return torch.where(torch.rand(shape) < 0.003, special[torch.randint(5, shape)], x)


@st.composite
def store(draw):
    (page_size, head_dim, page), dtype, skip_slot = draw(page_shapes()), draw(optional(KEY_DTYPES)), draw(SKIP_SLOTS)
    scale_axes = draw(st.sampled_from([(), (1,), None]))

    def make(size):
        pages = size // page_size + 2
        return {
            "cache": random_bits((pages, *page), torch.uint8),
            "slots": random_slots(size, pages * page_size),
            "keys": dtype and random_bits((size, head_dim), dtype),
            "scales": None if scale_axes is None else random_bits((size, *scale_axes), torch.float32),
            "head_dim": head_dim,
            "skip_slot": skip_slot,
        }

    return Example("store", nsa_index_cache.store, make, **WRITES)


@st.composite
def move(draw):
    (page_size, head_dim, page), disjoint = draw(page_shapes()), draw(st.booleans())
    caches = tuple(f"caches[{i}]" for i in range(draw(st.integers(1, 3))))

    def make(size):
        pairs, pages = size // 4, size // page_size + 2
        dst_slots, others = random_slots(2 * pairs, pages * page_size).view(2, pairs)
        return {
            "caches": [random_bits((pages, *page), torch.uint8) for _ in caches],
            "src_slots": others if disjoint else dst_slots.roll(1),
            "dst_slots": dst_slots,
            "head_dim": head_dim,
            "disjoint": disjoint,
        }

    return Example("move", nsa_index_cache.move, make, writes=caches, contiguous_rows=caches)


@st.composite
def quantize(draw):
    batch, dim = draw(st.sampled_from([(), (1,), (3,), (2, 2)])), draw(widths(128, 512, 1100, most=200))
    dtype, options = draw(FLOATS), {"ue8m0": draw(st.booleans()), "dtype": draw(KEY_DTYPES)}

    def make(size):
        return {"x": with_special_values((size // 4, *batch, dim), dtype), **options}

    return Example("quantize", nsa_index_cache.quantize, make, takes_out=True)


@st.composite
def quantize_store(draw):
    (page_size, head_dim, page), dtype = draw(page_shapes()), draw(FLOATS)
    options = {"ue8m0": draw(st.booleans()), "dtype": draw(KEY_DTYPES), "skip_slot": draw(SKIP_SLOTS)}

    def make(size):
        pages = size // page_size + 2
        cache, slots = random_bits((pages, *page), torch.uint8), random_slots(size, pages * page_size)
        return {"cache": cache, "slots": slots, "keys": with_special_values((size, head_dim), dtype), **options}

    return Example("quantize_store", nsa_index_cache.quantize_store, make, **WRITES)


@st.composite
def gather(draw):
    (page_size, head_dim, page), requests = draw(page_shapes()), draw(optional(st.integers(1, 70)))
    options, spare_rows = {"head_dim": head_dim, "dtype": draw(KEY_DTYPES)}, draw(st.integers(0, 3))

    def make(size):
        tokens, arguments = 3 * size, {"cache": random_bits((5, *page), torch.uint8), **options}
        if requests is None:
            page_table = torch.randint(-1, 6, (tokens // page_size + 1,), dtype=torch.int32)
            return arguments | {"page_table": page_table, "num_tokens": tokens}
        page_table = torch.randint(-1, 6, (requests, 2 * tokens // requests // page_size + 1), dtype=torch.int32)
        batch = {"num_tokens": tokens + spare_rows, "cu_seqlens": random_cu_seqlens(requests, tokens)}
        return arguments | {"page_table": page_table, **batch}

    return Example("gather", nsa_index_cache.gather, make, takes_out=True, contiguous_rows=("cache",))


@st.composite
def scores(draw, shapes=None, dtypes=KEY_DTYPES | UNQUANTIZED):
    (page_size, head_dim, page), dtype = draw(page_shapes(most_dim=256) if shapes is None else shapes), draw(dtypes)
    heads, queries, scaled = draw(widths(64, 32, 128, most=20)), draw(st.integers(0, 9)), draw(st.booleans())
    (requests, find_rows), extra_length = draw(table_rows(queries)), draw(optional(st.integers(-40, 40)))
    quantized, per_row = dtype.itemsize == 1, 1 if find_rows() else draw(st.integers(1, 5))

    def make(size):
        """Small integers, whose products every GPU sums exactly."""
        cache, slots = torch.zeros(4, *page, dtype=torch.uint8), torch.arange(4 * page_size)
        keys, scales = torch.randint(-2, 3, (len(slots), head_dim)).to(dtype), torch.rand(len(slots)) / 16
        if quantized:
            nsa_index_cache.reference.store(cache, slots, keys, scales, head_dim=head_dim)
        else:
            cache = keys.view(4, page_size, *page[1:-1], head_dim) / 16
        return find_rows() | {
            "cache": cache,
            "page_table": torch.randint(-1, 5, (requests, 4 * size // page_size), dtype=torch.int32),
            "q": torch.randint(-2, 3, (queries, heads, head_dim)).to(dtype),
            "weights": torch.randn(queries, heads),
            "lengths": torch.randint(5 * size + 1, (queries,), dtype=torch.int32),
            "q_scales": torch.rand(queries, heads) if scaled else None,
            "queries_per_row": per_row,
            "max_len": None if extra_length is None else max(4 * size + extra_length, 0),
        }

    return Example(
        "scores", nsa_index_cache.scores, make, takes_out=True, contiguous_rows=("cache",) * quantized, tolerance=1e-4
    )


@st.composite
def packed_scores(draw, head_dims=None, dtypes=KEY_DTYPES | UNQUANTIZED):
    head_dim, dtype = max(draw(widths(128, 64, 256, most=256) if head_dims is None else head_dims), 1), draw(dtypes)
    heads, queries, scaled = draw(widths(64, 32, 128, most=20)), draw(st.integers(0, 9)), draw(st.booleans())
    relative, extra_length = draw(st.booleans()), draw(optional(st.integers(-40, 40)))
    sharing, scale_axes = draw(st.integers(1, 5)), draw(st.sampled_from([(), (1,)]))

    def make(size):
        starts = torch.randint(2 * size + 2, (queries,), dtype=torch.int32)[torch.arange(queries) // sharing]
        return {
            "keys": (torch.randint(-2, 3, (3 * size, head_dim)) / 16).to(dtype),
            "scales": torch.rand(3 * size, *scale_axes) if dtype.itemsize == 1 else None,
            "q": torch.randint(-2, 3, (queries, heads, head_dim)).to(dtype),
            "weights": torch.randn(queries, heads),
            "starts": starts,
            "ends": starts + torch.randint(-1, 3 * size + 1, (queries,), dtype=torch.int32),
            "q_scales": torch.rand(queries, heads) if scaled else None,
            "max_len": None if extra_length is None else max(3 * size + extra_length, 0),
            "relative": relative,
        }

    return Example("packed_scores", nsa_index_cache.packed_scores, make, takes_out=True, tolerance=1e-4)


def scores_of_whole_tiles():
    """The shapes that have a kernel of their own on Hopper."""
    return scores(st.sampled_from([(size, 128, (size * 132,)) for size in (64, 128)]), st.just(torch.float8_e4m3fn))


def packed_scores_of_128():
    return packed_scores(st.just(128), st.just(torch.float8_e4m3fn))


ON_HOPPER = [pytest.param(each, marks=pytest.mark.gpu) for each in (scores_of_whole_tiles, packed_scores_of_128)]


@pytest.mark.parametrize("strategy", [store, move, quantize, quantize_store, gather, scores, packed_scores, *ON_HOPPER])
class TestProperties(PropertyRules):
    pass
