"""Each operation over generated shapes, dtypes and options."""

import pytest
import torch
from hypothesis import strategies as st

import sparse_pagetable
from sparse_pagetable._engine_topk import engine_topk
from testkit.examples import Example
from testkit.properties import FLOATS, PropertyRules, optional, table_rows, widths

KS = widths(2048, 128, 2051, 512, most=300)
SPECIAL_SCORES = torch.tensor([0, -0.0, torch.nan, torch.inf, -torch.inf, 1e-40])
SCORES = {
    "smooth": torch.randn,
    "tied": lambda shape: torch.randn(shape).round(),
    "sorted": lambda shape: torch.randn(shape).sort().values,
    "narrow": lambda shape: 1 + torch.rand(shape) / 1e5,
    "special": lambda shape: SPECIAL_SCORES[torch.randint(6, shape)],
}


@st.composite
def tables(draw, queries):
    """A function that makes a page table for about so many positions, and all that goes with it."""
    (requests, find_rows), page_size = draw(table_rows(queries)), draw(st.sampled_from([64, 1, 3, 16]))
    page_stride = draw(optional(st.sampled_from([page_size + 5, 2**26])))

    def make(positions):
        page_table = torch.randint(-1, 50, (requests, positions // page_size), dtype=torch.int32)
        return {"page_table": page_table, "page_size": page_size, "page_stride": page_stride, **find_rows()}

    return make


@st.composite
def limits(draw, queries):
    limited = draw(st.booleans())
    return lambda most: {"lengths": torch.randint(most + 9, (queries,), dtype=torch.int32) if limited else None}


@st.composite
def lookup(draw):
    queries, k = draw(st.integers(0, 12)), draw(KS)
    table, lengths = draw(tables(queries)), draw(limits(queries))

    def make(size):
        indices = torch.randint(-1, 20 * size + 3, (queries, k), dtype=torch.int32)
        return table(20 * size) | lengths(20 * size) | {"indices": indices}

    return Example("lookup", sparse_pagetable.lookup, make, takes_out=True)


@st.composite
def compact(draw):
    k, lowest = draw(KS), draw(st.sampled_from([-20, 0, -1000]))

    def make(size):
        return {"slots": torch.randint(lowest, 50, (size // 8, k), dtype=torch.int32)}

    return Example("compact", sparse_pagetable.compact, make, takes_out=True)


@st.composite
def expand_groups(draw):
    k, group_size = draw(widths(512, 513, most=40)), draw(st.sampled_from([4, 1, 2, 3, 16, 100, 300]))

    def make(size):
        return {
            "groups": torch.randint(-1, 2 * k + 1, (size // 32, k), dtype=torch.int32),
            "lengths": torch.randint(3 * (k + 1) * group_size, (size // 32,), dtype=torch.int32),
            "group_size": group_size,
        }

    return Example("expand_groups", sparse_pagetable.expand_groups, make, takes_out=True)


@st.composite
def rankings(draw, queries):
    """A function that makes the arguments of `topk`."""
    k, dtype, kind, lengths = draw(KS), draw(FLOATS), draw(st.sampled_from(list(SCORES))), draw(limits(queries))
    stretch, has_starts = draw(st.sampled_from([1, 16, 67, 512])), draw(st.booleans())

    def make(size):
        width = size * stretch
        starts = torch.randint(width // 2 + 1, (queries,), dtype=torch.int32) if has_starts else None
        return {"scores": SCORES[kind]((queries, width)).to(dtype), "k": k, "starts": starts} | lengths(width)

    return make


@st.composite
def topk(draw):
    return Example("topk", sparse_pagetable.topk, draw(rankings(draw(st.integers(0, 4)))), takes_out=True)


@st.composite
def topk_slots(draw):
    queries = draw(st.integers(0, 4))
    ranking, table = draw(rankings(queries)), draw(tables(queries))

    def make(size):
        arguments = ranking(size)
        return arguments | table(arguments["scores"].shape[1])

    return Example("topk_slots", sparse_pagetable.topk_slots, make, takes_out=True)


@st.composite
def engines_topk(draw):
    queries, next_n, are_ends = draw(st.integers(0, 4)), draw(st.sampled_from([1, 1, 2, 3])), draw(st.booleans())
    ranking, table = draw(rankings(queries)), draw(optional(tables(queries)))

    def make(size):
        arguments = ranking(size) | {"next_n": next_n, "lengths_are_ends": are_ends}
        width = arguments["scores"].shape[1]
        arguments["lengths"] = torch.randint(width + 9, (-(-queries // next_n),), dtype=torch.int32)
        if table is None:
            return arguments | {"offsets": torch.randint(-9, 999, (queries,), dtype=torch.int32)}
        return arguments | {name: value for name, value in table(width).items() if name != "page_stride"}

    return Example("engine_topk", engine_topk, make, takes_out=True)


@pytest.mark.parametrize("strategy", [lookup, compact, expand_groups, topk, topk_slots, engines_topk])
class TestProperties(PropertyRules):
    pass
