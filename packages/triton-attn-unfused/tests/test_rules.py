"""The rules that all packages share, applied to each operation here."""

import pytest
import torch

import triton_attn_unfused
from testkit.compiler_rules import CompilerRules
from testkit.examples import SIZE, Example, to_device
from testkit.mode_rules import GlobalStateRules, NoGradientRules, TransformRules
from testkit.package_rules import PackageRules
from testkit.rules import ArgumentRules, IndexRules, ResultRules
from testkit.serving_rules import ServingRules
from testkit.sparse_attention import formatted_cache
from triton_attn_unfused import paged_attention, sparse_attention, sparse_attention_with_probs
from triton_attn_unfused._runtime.backend import interpreting


def half(*shape):
    return torch.randn(shape, dtype=torch.float16)


def scores(size):
    return {"q": half(3, 5, 6, 32), "k": half(3, size, 3, 32), "scale": 0.2}


def softmax(size):
    tensors = {"scores": half(3, 3, 4, size), "mask": torch.rand(3, 3, 4, size) < 0.8}
    return tensors | {"alibi": torch.rand(3) / 8, "sinks": torch.randn(3), "causal": True, "window": 40, "softcap": 3.0}


def weighted_sum(size):
    return {"probs": half(3, 6, 5, size), "v": half(3, size, 3, 32)}


def row_stats(size):
    tensors = {"q": half(3, 5, 6, 32), "k": half(3, size, 3, 32), "mask": half(3, 6, 5, size)}
    return tensors | {"alibi": torch.rand(6) / 8, "sinks": torch.randn(6), "causal": True, "window": 40, "softcap": 3.0}


def key_mass(size):
    return row_stats(size) | {"query_weights": torch.rand(3, 5)}


def attention_with_probs(size):
    return row_stats(size) | {"v": half(3, size, 3, 16)}


def padded_self_attention(size):
    """Past 512 tokens there are heads enough to fill a GPU, so that no size is split."""
    q, k, v = (half(1, size, 1, 16).expand(-1, -1, 32 if size > 512 else 1, -1) for _ in range(3))
    return {"q": q, "k": k, "v": v, "mask": torch.arange(size) < size * 0.8, "causal": True}


def long_context(size):
    """So many keys for a few queries that they are split."""
    k, v = half(2, 3, 520 + size, 1, 16)
    return {"q": half(3, 3, 3, 16), "k": k, "v": v, "sinks": torch.randn(3) + 5}


def keys_in_eights(size):
    """The Gluon kernel writes probabilities only for a multiple of 8 keys."""
    tensors = {"q": half(3, 5, 6, 80), "k": half(3, 8 * size, 3, 80), "v": half(3, 8 * size, 3, 72)}
    return tensors | {"alibi": torch.rand(6) / 8, "sinks": torch.randn(6), "causal": True, "window": 40, "softcap": 3.0}


def selected(queries, k, heads, dim, dtype=torch.float16):
    return {
        "q": torch.randn(queries, heads, dim, dtype=dtype),
        "slots": torch.randint(-1, 8, (queries, k), dtype=torch.int32),
        "sinks": torch.randn(heads),
    }


def sparse_batch(size):
    """So few slots that they are not split."""
    caches = {"k_cache": half(7, 1, 32), "v_cache": half(7, 1, 16)}
    return selected(size // 8 + 2 * bool(size), 11, 3, 32) | caches | {"scale": 0.2}


def sparse_grouped(size):
    """With every tensor that a call can have."""
    caches = {"k_cache": half(3, 3, 3, 32), "v_cache": half(3, 3, 3, 16).to(torch.float8_e4m3fn), "paged": True}
    extra = {"extra_cache": half(3, 4, 3, 32), "extra_slots": torch.randint(-1, 13, (3, 3, 5), dtype=torch.int32)}
    counts = {"counts": torch.randint(size + 9, (3,)).int(), "extra_counts": torch.randint(7, (3,)).int()}
    return selected(3, size, 6, 32) | caches | extra | counts | {"v_scale": torch.rand(3), "batch_invariant": False}


def merge(size):
    return {"outs": half(3, size, 3, 40), "lses": torch.randn(3, size, 3).relu().log()}


def sparse_fp8(size):
    cache = formatted_cache("v32", 7, half_nan=False)[0][:, 0]
    return selected(1, 65 + size // 8, 3, 576, torch.bfloat16) | {"k_cache": cache}


def sparse_latents(size):
    """On Hopper, tiles of 64 heads, and at the largest sizes several queries for each program."""
    return selected((size // 4 + 12) * bool(size), 11, 40, 512) | {"k_cache": half(7, 1, 512)}


def paged_keys(size):
    """A decode and a chunk, with every tensor that a call can have. Some pages are padding."""
    queries = (1, size // 8 + 8) if size else (0, 0)
    return {
        "q": half(sum(queries), 3, 64),
        "k_cache": half(5, 3, 1, 64),
        "page_table": torch.randint(-1, 5, (3, size // 2 + 3), dtype=torch.int32),
        "context_lens": torch.tensor([size, size + 8, 3], dtype=torch.int32),
        "cu_seqlens": torch.tensor([0, queries[0], sum(queries), sum(queries)], dtype=torch.int32),
        "alibi": torch.rand(3) / 8,
        "sinks": torch.randn(3),
    }


def paged_mixed(size):
    return paged_keys(size) | {"v_cache": half(5, 3, 1, 64), "window": 40, "softcap": 3.0, "batch_invariant": False}


def paged_decode(size):
    """On Hopper, the kernel for fp8."""
    k_cache, v_cache = torch.randn(2, 5, 4, 3, 128).to(torch.float8_e4m3fn)
    table = torch.randint(-1, 5, (size // 8 + bool(size), 9), dtype=torch.int32)
    tensors = {"q": half(len(table), 6, 128), "k_cache": k_cache, "v_cache": v_cache, "page_table": table}
    return tensors | {"context_lens": torch.randint(40, (len(table),)).int(), "k_scale": torch.rand(3), "v_scale": 0.5}


def paged_latents(size):
    """On Hopper, the kernel for MLA."""
    arguments = paged_keys(size)
    tensors = {"q": half(len(arguments["q"]), 24, 512), "k_cache": half(5, 3, 1, 512), "sinks": torch.randn(24)}
    return arguments | tensors | {"alibi": None}


def with_one_cache(function):
    return lambda k_cache, **arguments: function(k_cache=k_cache, v_cache=k_cache, **arguments)


TWO_LAUNCHES, LSE = {"launches": 2, "scratch": 1, "max_kernels": 5}, {"takes_out": True, "out_is_first": True}
ATTENTION = {"takes_out": True, "tolerance": 2e-3}
CACHE_EXAMPLES = [
    Example("sparse_batch", sparse_attention, sparse_batch, tolerance=2e-3, **LSE),
    Example("sparse_probs", sparse_attention_with_probs, sparse_grouped, tolerance=2e-3, **TWO_LAUNCHES),
    Example(
        "sparse_fp8",
        with_one_cache(sparse_attention),
        sparse_fp8,
        contiguous_rows=("k_cache",),
        tolerance=2e-2,
        **LSE,
        **TWO_LAUNCHES,
    ),
]
PAGED = {"launches": 4, "scratch": 4, "max_kernels": 6}
ONE_KIND = {"launches": 3, "scratch": 2, "max_kernels": 6}  # all requests have few rows, or all have many
CACHE_EXAMPLES += [
    Example("paged_mixed", paged_attention, paged_mixed, tolerance=2e-3, **LSE, **PAGED),
    Example(
        "paged_key_mass",
        triton_attn_unfused.paged_key_mass,
        paged_keys,
        tolerance=1e-4,
        launches=5,
        scratch=6,
        max_kernels=7,
    ),
]
if not interpreting():  # where they would take minutes, and show nothing new
    CACHE_EXAMPLES += [
        Example(
            "sparse_latents", with_one_cache(sparse_attention), sparse_latents, tolerance=2e-3, max_kernels=5, **LSE
        ),
        Example(
            "sparse_probs_of_latents",
            with_one_cache(sparse_attention_with_probs),
            sparse_latents,
            tolerance=2e-3,
            **TWO_LAUNCHES,
        ),
        Example("paged_latents", with_one_cache(paged_attention), paged_latents, tolerance=2e-3, **LSE, **ONE_KIND),
        Example("paged_decode", paged_attention, paged_decode, tolerance=4e-3, **LSE, **ONE_KIND),
    ]
MERGE_EXAMPLE = Example("merge", triton_attn_unfused.merge, merge, tolerance=2e-3, **LSE)
WITHOUT_GRADIENTS = [each for each in CACHE_EXAMPLES if each.name.startswith(("paged", "sparse_probs"))] + [
    MERGE_EXAMPLE
]
EXAMPLES = [
    *CACHE_EXAMPLES,
    MERGE_EXAMPLE,
    Example("scores", triton_attn_unfused.scores, scores, tolerance=1e-4),
    Example("softmax", triton_attn_unfused.softmax, softmax, tolerance=1e-3, max_kernels=6),
    Example("weighted_sum", triton_attn_unfused.weighted_sum, weighted_sum, tolerance=2e-3),
    Example(
        "attention_with_probs",
        triton_attn_unfused.attention_with_probs,
        attention_with_probs,
        tolerance=2e-3,
        max_kernels=4,
    ),
    Example("row_stats", triton_attn_unfused.row_stats, row_stats, tolerance=1e-4),
    Example("key_mass", triton_attn_unfused.key_mass, key_mass, tolerance=1e-4, **TWO_LAUNCHES),
    Example(
        "self_attention", triton_attn_unfused.attention, padded_self_attention, **ATTENTION, max_kernels=6, largest=512
    ),
    Example("long_context", triton_attn_unfused.attention, long_context, **ATTENTION, **TWO_LAUNCHES),
]
ON_WARP_GROUPS = [
    Example("attention", triton_attn_unfused.attention, keys_in_eights, **ATTENTION),
    Example("attention_with_probs", triton_attn_unfused.attention_with_probs, keys_in_eights, tolerance=2e-3),
]


@pytest.fixture(params=EXAMPLES, ids=str)
def example(request):
    return request.param


class TestOperations(ResultRules, ArgumentRules, ServingRules, GlobalStateRules, TransformRules):
    pass


@pytest.mark.parametrize("example", CACHE_EXAMPLES, ids=str)
class TestOperationsOnCaches(IndexRules):
    pass


@pytest.mark.parametrize("example", WITHOUT_GRADIENTS, ids=str)
class TestOperationsWithoutGradients(NoGradientRules):
    pass


@pytest.mark.gpu
@pytest.mark.usefixtures("warp_group_launches")
@pytest.mark.parametrize("example", ON_WARP_GROUPS, ids=str)
class TestWarpGroups(ResultRules, ServingRules):
    def test_the_example_reaches_the_kernel(self, example, device, warp_group_launches):
        example.function(**to_device(example.make(SIZE), device))
        assert any(warp_group_launches)


class TestCompiled(CompilerRules):
    pass


class TestPackage(PackageRules):
    package = triton_attn_unfused
    call = "package.softmax(torch.ones(1, 1, 2, 2), backend=backend)"
