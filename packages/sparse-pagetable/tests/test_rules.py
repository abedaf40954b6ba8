"""The rules that all packages share, applied to each operation here."""

import pytest
import torch

import sparse_pagetable
from sparse_pagetable._compact import lookup_compact_op
from sparse_pagetable._engine_topk import engine_topk
from sparse_pagetable._lookup import workspace_lookup_op
from testkit.compiler_rules import CompilerRules
from testkit.examples import Example, random_cu_seqlens
from testkit.operation_rules import OperationRules
from testkit.package_rules import PackageRules


def table_and_indices(requests, queries, width, k):
    return {
        "page_table": torch.randint(-1, 50, (requests, width), dtype=torch.int32),
        "indices": torch.randint(-1, 4 * width + 2, (queries, k), dtype=torch.int32),
        "page_size": 4,
    }


def decode(size):
    return table_and_indices(5, 4, size, 144)


def any_k(size):
    return table_and_indices(5, 4, 2100, size)


def prefill(size):
    requests = size // 7 + 2
    return table_and_indices(requests, size, size // 3 + 1, 48) | {
        "cu_seqlens": random_cu_seqlens(requests, size),
        "lengths": torch.randint(2 * size + 1, (size,), dtype=torch.int32),
    }


def by_rows(size):
    rows = torch.randint(-1, 5, (size,), dtype=torch.int32)
    return table_and_indices(4, size, 6, 600) | {"rows": rows, "page_stride": 12}


def compact(size):
    return {"slots": torch.randint(-20, 50, (min(size, 7) + 1, size), dtype=torch.int32)}


def for_vllm(operation):
    """One of the two operations behind vLLM's index conversion, as a function."""

    def call(page_table, indices, rows, page_size, workspace_requests, workspace_starts, out=None, backend="auto"):
        return operation(page_table, indices, rows, page_size, None, workspace_requests, workspace_starts, out, backend)

    return call


def with_workspace(size):
    return table_and_indices(4, size, 6, 48) | {
        "rows": torch.randint(-1, 5, (size,), dtype=torch.int32),
        "workspace_requests": torch.randint(-4, 5, (size,), dtype=torch.int32),
        "workspace_starts": torch.randint(999, (4,), dtype=torch.int32),
    }


def expand_groups(size):
    queries = min(size, 5)
    return {
        "groups": torch.randint(-1, 30, (queries, size), dtype=torch.int32),
        "lengths": torch.randint(120, (queries,), dtype=torch.int32),
        "group_size": 3,
    }


def topk(size):
    return {"scores": torch.randn(3 * bool(size), min(size, 2048)).round(decimals=1), "k": 9}


def topk_slots(size):
    """Rows long enough to need a round of candidates."""
    width = 32770 + size
    return {
        "scores": torch.randn(3, width, dtype=torch.float16),
        "k": 5,
        "page_table": torch.randint(-1, 50, (3, width // 64), dtype=torch.int32),
        "page_size": 64,
        "cu_seqlens": random_cu_seqlens(3, 3),
        "starts": torch.tensor([0, 1, 1], dtype=torch.int32),
        "lengths": torch.tensor([width, size, 3], dtype=torch.int32)[torch.randperm(3)],
    }


def for_engines(size):
    width = min(size, 2048)
    return {
        "scores": torch.randn(3, width).round(decimals=1).log(),  # half are NaN, and some -inf
        "k": 9,
        "lengths": torch.randint(width // 2, width + 1, (3,), dtype=torch.int32),
        "starts": torch.randint(width // 4 + 1, (3,), dtype=torch.int32),
        "lengths_are_ends": True,
        "offsets": torch.randint(999, (3,), dtype=torch.int32),
    }


EXAMPLES = [
    Example("topk", sparse_pagetable.topk, topk, takes_out=True),
    Example(
        "topk_slots", sparse_pagetable.topk_slots, topk_slots, takes_out=True, max_kernels=4, launches=2, scratch=1
    ),
    Example("engine_topk", engine_topk, for_engines, takes_out=True),
    Example("expand_groups", sparse_pagetable.expand_groups, expand_groups, takes_out=True),
    Example("workspace_lookup", for_vllm(workspace_lookup_op), with_workspace, takes_out=True),
    Example("lookup_compact", for_vllm(lookup_compact_op), with_workspace, takes_out=True),
    Example("compact", sparse_pagetable.compact, compact, takes_out=True, max_kernels=5),
    Example("decode", sparse_pagetable.lookup, decode, takes_out=True),
    Example("any_k", sparse_pagetable.lookup, any_k, takes_out=True, max_kernels=5),
    Example("prefill", sparse_pagetable.lookup, prefill, takes_out=True),
    Example("by_rows", sparse_pagetable.lookup, by_rows, takes_out=True),
]


@pytest.fixture(params=EXAMPLES, ids=str)
def example(request):
    return request.param


class TestOperations(OperationRules):
    pass


class TestCompiled(CompilerRules):
    pass


class TestPackage(PackageRules):
    package = sparse_pagetable
    call = "package.lookup(torch.tensor([[3]]), torch.tensor([[0]]), backend=backend)"
