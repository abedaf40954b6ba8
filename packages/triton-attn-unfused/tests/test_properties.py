"""Each operation over generated shapes, dtypes and options."""

import dataclasses
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

import testkit.gradients
import triton_attn_unfused as attn
from testkit.examples import Example, as_tuple, random_cu_seqlens
from testkit.properties import FLOATS, ON_GPU, PropertyRules, optional, widths
from testkit.sparse_attention import formatted_cache
from triton_attn_unfused._runtime.row_formats import FORMATS

DIMS = widths(64, 128, 16, 96, 256, 576, most=80)
HALVES, WARP_GROUP_DIMS = st.sampled_from([torch.bfloat16, torch.float16]), st.sampled_from([128, 64, 256, 80, 192, 40])
GRADIENT_SHRINK = 2 if ON_GPU else 8  # the interpreter is slow with their many small tiles
SCALES = optional(st.sampled_from([0.1, 0, -0.07]))


def tolerance(*dtypes):
    return max(2 * max(torch.finfo(dtype).eps for dtype in dtypes), 5e-5)


@st.composite
def matrix_shapes(draw, key_step=1):
    """The key heads, and a function from a size to `[batch, heads, q_len, k_len]`."""
    batch, kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 4]))
    q_len, stretch = draw(optional(widths(1, 64, most=70))), draw(st.sampled_from([1, 7, 16]))

    def shape(size):
        """Self-attention, or else keys that may be many enough to be split."""
        size = size if ON_GPU else size // 3  # the interpreter's time grows with its square
        queries, keys = (size, size) if q_len is None else (q_len, size // 2 * stretch)
        return batch, kv_heads * group, queries, keys + -keys % key_step

    return kv_heads, shape


@st.composite
def masks(draw):
    """A function that makes None, or a mask that broadcasts to a shape."""
    kind, dtype = draw(st.sampled_from([None, "padding", "boolean", "additive"])), draw(FLOATS)
    full, ndim = draw(st.lists(st.booleans(), min_size=3, max_size=3)), draw(st.sampled_from([4, 2]))

    def make(shape):
        if kind == "padding":
            start, stop = torch.randint(shape[3] + 1, (2, shape[0], 1, 1, 1))
            return (torch.arange(shape[3]) >= start // 2) & (torch.arange(shape[3]) <= shape[3] - stop // 2)
        shape = [size if whole else 1 for size, whole in zip(shape, [*full, True], strict=True)][-ndim:]
        keep = torch.rand(shape) < 0.7
        return {None: None, "boolean": keep, "additive": (torch.randn(shape) + keep.log()).to(dtype)}[kind]

    return make


def vectors(shape, kv_heads, dim, v_dim, dtype):
    """q is large enough that a few keys dominate, so that a wrong one shows."""
    batch, heads, q_len, k_len = shape
    q = 2 * torch.randn(batch, q_len, heads, dim, dtype=dtype)
    k, v = (torch.randn(batch, k_len, kv_heads, width, dtype=dtype) for width in (dim, v_dim))
    return {"q": q, "k": k, "v": v}


def without_v(arguments):
    return {name: value for name, value in arguments.items() if name != "v"}


@st.composite
def scores(draw):
    (kv_heads, shape), dim, dtype = draw(matrix_shapes()), draw(DIMS), draw(FLOATS)
    options = {"scale": draw(SCALES), "dtype": draw(FLOATS)}

    def make(size):
        return without_v(vectors(shape(size), kv_heads, dim, 0, dtype)) | options

    return Example("scores", attn.scores, make, tolerance=tolerance(options["dtype"]))


@st.composite
def weighted_sum(draw):
    (kv_heads, shape), v_dim = draw(matrix_shapes()), draw(DIMS)
    probs_dtype, v_dtype, dtype = draw(FLOATS), draw(FLOATS), draw(optional(FLOATS))

    def make(size):
        probs, v = (
            torch.randn(shape(size), dtype=probs_dtype) / 8,
            vectors(shape(size), kv_heads, 0, v_dim, v_dtype)["v"],
        )
        return {"probs": probs, "v": v, "dtype": dtype}

    return Example("weighted_sum", attn.weighted_sum, make, tolerance=tolerance(dtype or v_dtype))


@st.composite
def dense_calls(draw, for_hopper=False):
    """The dtype, and a function that makes the arguments of `attention`."""
    (kv_heads, shape), mask, dtype, dim = draw(matrix_shapes()), draw(masks()), draw(FLOATS), draw(DIMS)
    v_dim, causal, plain = draw(st.just(dim) | DIMS), draw(st.booleans()), draw(st.booleans())
    if for_hopper:
        (kv_heads, shape), mask, dtype = draw(matrix_shapes(key_step=8)), lambda shape: None, draw(HALVES)
        dim = draw(WARP_GROUP_DIMS)
        v_dim = min(dim, draw(st.just(dim) | WARP_GROUP_DIMS))
    options, per_head = {"causal": causal}, {}
    if not plain:  # which has paths of its own
        window = draw(optional(st.integers(1, 200))) if causal else None
        options |= {"window": window, "scale": draw(SCALES), "softcap": draw(optional(st.just(5.0)))}
        per_head = {name: draw(optional(FLOATS)) for name in ("alibi", "sinks")}

    def make(size):
        tensors = {name: kind and torch.rand(shape(size)[1], dtype=kind) / 8 for name, kind in per_head.items()}
        return vectors(shape(size), kv_heads, dim, v_dim, dtype) | tensors | options | {"mask": mask(shape(size))}

    return dtype, make


@st.composite
def attention(draw, for_hopper=False):
    dtype, make = draw(dense_calls(for_hopper))
    return Example("attention", attn.attention, make, takes_out=True, tolerance=tolerance(dtype))


@st.composite
def attention_with_probs(draw, for_hopper=False):
    dtype, make = draw(dense_calls(for_hopper))
    return Example("attention_with_probs", attn.attention_with_probs, make, tolerance=tolerance(dtype))


@st.composite
def softmax(draw):
    (dtype, make_dense), result_dtype = draw(dense_calls()), draw(optional(FLOATS))

    def make(size):
        options = make_dense(size)
        (batch, q_len, heads, _), k_len = options["q"].shape, options["k"].shape[1]
        options = {name: value for name, value in options.items() if name not in ("q", "k", "v", "scale")}
        return {"scores": 4 * torch.randn(batch, heads, q_len, k_len, dtype=dtype), "dtype": result_dtype, **options}

    return Example("softmax", attn.softmax, make, tolerance=tolerance(result_dtype or dtype) / 2)


@st.composite
def key_mass(draw):
    (_, make_dense), weights_dtype = draw(dense_calls()), draw(optional(FLOATS))

    def make(size):
        arguments = without_v(make_dense(size))
        weights = weights_dtype and torch.randn(arguments["q"].shape[:2], dtype=weights_dtype).relu()
        return arguments | {"query_weights": weights}

    return Example("key_mass", attn.key_mass, make, tolerance=1e-4)


@st.composite
def row_stats(draw):
    _, make = draw(dense_calls())
    return Example("row_stats", attn.row_stats, lambda size: without_v(make(size)), tolerance=1e-4)


def gradients_of(function, **arguments):
    """As shares of the largest, since each is a sum of terms up to that size."""
    names = [name for name in ("q", "k", "v", "k_cache", "v_cache", "extra_cache") if name in arguments]
    names = [name for name in names if arguments[name].dtype == arguments["q"].dtype]
    names += ["sinks"] * (arguments.get("sinks") is not None)
    leaves = {name: arguments[name].detach().requires_grad_() for name in names}
    grads = testkit.gradients.gradients(as_tuple(function(**arguments | leaves))[:1], [*leaves.values()])
    largest = torch.cat([*(grad.float().abs().flatten() for grad in grads), grads[0].new_ones(1).float()]).max()
    return tuple(grad.float() / largest for grad in grads)


def attend_or_leave_to_autograd(backend, **arguments):
    return attn.reference.attention(**arguments) if backend == "torch" else attn.attention(**arguments, backend=backend)


@st.composite
def gradients(draw):
    (dtype, make), function = draw(dense_calls()), partial(gradients_of, attend_or_leave_to_autograd)
    error = tolerance(dtype, *filter(None, [getattr(make(1).get("sinks"), "dtype", None)]))
    return Example("gradients", function, lambda size: make(size // GRADIENT_SHRINK), tolerance=2 * error)


def attend_to_one_cache(function, k_cache, v_dim, **arguments):
    return function(k_cache=k_cache, v_cache=k_cache[..., :v_dim], **arguments)


@st.composite
def sparse_caches(draw, kind, page_size, kv_heads, dim, dtype):
    """A function that makes a cache of 32 slots, and the values of the options that describe it."""
    first = (32 // page_size, page_size) if page_size else (32,)
    if kind == "formatted":
        rows = FORMATS.items()
        format = draw(st.sampled_from([name for name, row in rows if row.dim >= dim and (page_size or not row.split)]))
        return lambda: formatted_cache(format, first[0], page_size or 1, False)[0].view(*first, -1), {"format": format}
    if kind == "scaled":
        held = draw(st.sampled_from([torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz]))
        return lambda: torch.randn(*first, kv_heads, dim).to(held), {"scale": draw(st.sampled_from([0.5, 1]))}
    return lambda: torch.randn(*first, kv_heads, dim, dtype=dtype), {}


@st.composite
def sparse_example(draw, function, kinds=("apart", "shared", "scaled", "formatted"), **settings):
    kind, queries = draw(st.sampled_from(kinds)), draw(widths(1, 2, 3, 9, most=4))
    group, scale, sink_dtype = draw(st.sampled_from([16, 1, 3, 64])), draw(SCALES), draw(optional(FLOATS))
    kv_heads, dim, v_dim, dtype = draw(st.integers(1, 2)), draw(DIMS), draw(DIMS), draw(FLOATS)
    if "latents" in kinds:
        queries, group = draw(st.sampled_from([9, 2, 20])), draw(st.sampled_from([64, 5, 16, 24, 40, 128]))
        dim, v_dim, dtype = draw(st.sampled_from([576, 512])), 512, draw(HALVES)
    if kind == "formatted":
        kv_heads, dim, v_dim, dtype = 1, draw(st.sampled_from([512, 576])), None, torch.bfloat16
        settings["contiguous_rows"] = ("k_cache", "extra_cache")
    page_size, is_apart = draw(optional(st.sampled_from([2, 16]))), kind in ("apart", "scaled")
    options = {"scale": scale, "paged": bool(page_size), "batch_invariant": draw(st.booleans())}
    makers = {}
    makers["k_cache"], described = draw(sparse_caches(kind, page_size, kv_heads, dim, dtype))
    options |= {"format": described.get("format"), "k_scale": described.get("scale")}
    if is_apart:
        makers["v_cache"], described = draw(sparse_caches(kind, page_size, kv_heads, v_dim, dtype))
        options["v_scale"] = described.get("scale")
    if (not is_apart or v_dim <= dim) and draw(st.booleans()):
        extra_kind = draw(st.sampled_from([kind, "plain"])) if kind == "formatted" else "plain"
        makers["extra_cache"], described = draw(sparse_caches(extra_kind, page_size, kv_heads, dim, dtype))
        options["extra_format"] = described.get("format")
    by_head, has_counts = draw(st.sampled_from([(), (kv_heads,)])), draw(st.booleans())

    def make(size):
        arguments = {name: make_cache() for name, make_cache in makers.items()}
        arguments["q"] = 2 * torch.randn(queries, kv_heads * group, dim, dtype=dtype)
        arguments["sinks"] = sink_dtype and torch.randn(kv_heads * group, dtype=sink_dtype)
        for prefix, k in [("", size // 2), ("extra_", size // 3)] if "extra_cache" in makers else [("", size)]:
            arguments[f"{prefix}slots"] = torch.randint(-1, 33, (queries, *by_head, k), dtype=torch.int32)
            arguments[f"{prefix}counts"] = torch.randint(k + 9, (queries,), dtype=torch.int32) if has_counts else None
        return arguments | options | ({} if is_apart else {"v_dim": v_dim})

    attend = function if is_apart else partial(attend_to_one_cache, function)
    return Example(function.__name__, attend, make, tolerance=tolerance(dtype), **settings)


def with_near_queries(attend, context_lens, **arguments):
    """A hostile length puts the queries so far from every key that ALiBi leaves no bits of the logits in float32."""
    capacity = arguments["page_table"].shape[1] * arguments["k_cache"].shape[1]
    return attend(context_lens=context_lens.clamp(max=capacity), **arguments)


@st.composite
def paged_example(draw, function, for_hopper=False, **settings):
    kind, page_size = (
        draw(st.sampled_from(["apart", "shared", "scaled", "formatted"])),
        draw(st.sampled_from([16, 1, 2])),
    )
    kv_heads, group, dtype = draw(st.integers(1, 2)), draw(st.sampled_from([4, 1, 3, 16, 40])), draw(FLOATS)
    dim, requests, is_packed = draw(DIMS), draw(st.integers(1, 9 if ON_GPU else 2)), draw(st.booleans())
    v_dim, causal = draw(st.just(dim) | DIMS), draw(st.booleans())
    if for_hopper:
        dtype, dim = draw(HALVES), draw(WARP_GROUP_DIMS)
        dim, v_dim = (576, 512) if kind == "shared" else (dim, dim)
    if kind == "formatted":
        kv_heads, dim, v_dim, dtype = 1, draw(st.sampled_from([512, 576])), None, torch.bfloat16
    makers, options, per_head = {}, {"causal": causal, "scale": draw(SCALES)}, {}
    if draw(st.booleans()):
        options |= {
            "window": draw(optional(st.integers(1, 200))) if causal else None,
            "softcap": draw(optional(st.just(5.0))),
        }
        per_head = {name: draw(optional(FLOATS)) for name in ("alibi", "sinks")}
    makers["k_cache"], described = draw(sparse_caches(kind, page_size, kv_heads, dim, dtype))
    options |= {"format": described.get("format"), "k_scale": described.get("scale")}
    attend, error = function, 1e-4
    if function is attn.paged_attention:
        options["batch_invariant"], error = (
            draw(st.sampled_from([False, False, True])),
            tolerance(dtype) * (1 + bool(described)),
        )
        if kind in ("apart", "scaled"):
            makers["v_cache"], described = draw(sparse_caches(kind, page_size, kv_heads, v_dim, dtype))
            options["v_scale"] = described.get("scale")
        else:
            attend = partial(attend_to_one_cache, function, v_dim=v_dim)
    if per_head.get("alibi"):
        attend = partial(with_near_queries, attend)

    def make(size):
        longest, queries = size * (8 if ON_GPU else 1), size // (2 if ON_GPU else 16) if is_packed else requests
        arguments = {name: make_cache() for name, make_cache in makers.items()} | options
        arguments |= {name: held and torch.rand(kv_heads * group, dtype=held) / 8 for name, held in per_head.items()}
        return arguments | {
            "q": 2 * torch.randn(queries, kv_heads * group, dim, dtype=dtype),
            "page_table": torch.randint(32 // page_size, (requests, longest // page_size + 1), dtype=torch.int32),
            "context_lens": torch.randint(longest + 1, (requests,), dtype=torch.int32),
            "cu_seqlens": random_cu_seqlens(requests, queries) if is_packed else None,
        }

    return Example(
        function.__name__,
        attend,
        make,
        tolerance=error,
        contiguous_rows=("k_cache",) * (kind == "formatted"),
        **settings,
    )


def paged_attention():
    return paged_example(attn.paged_attention, takes_out=True, out_is_first=True)


def paged_attention_for_hopper():
    return paged_example(attn.paged_attention, for_hopper=True, takes_out=True, out_is_first=True)


def paged_key_mass():
    return paged_example(attn.paged_key_mass)


@st.composite
def merge(draw):
    shards, heads, dim, dtype = draw(st.integers(0, 4)), draw(st.integers(0, 3)), draw(DIMS), draw(FLOATS)

    def make(size):
        lses = 9 * torch.randn(shards, size // 4, heads).relu().log()
        return {"outs": torch.randn(*lses.shape, dim, dtype=dtype), "lses": lses}

    return Example("merge", attn.merge, make, takes_out=True, out_is_first=True, tolerance=tolerance(dtype))


def sparse_attention():
    return sparse_example(attn.sparse_attention, takes_out=True, out_is_first=True)


def sparse_attention_with_probs():
    return sparse_example(attn.sparse_attention_with_probs)


def sparse_gradients():
    def of_sparse_attention(**arguments):
        return gradients_of(attn.sparse_attention, **arguments)

    def adjusted(example):
        arguments = example.make(1)
        dtypes = [arguments[name].dtype for name in ("q", "sinks") if arguments[name] is not None]
        return dataclasses.replace(
            example, make=lambda size: example.make(2 * size // GRADIENT_SHRINK), tolerance=2 * tolerance(*dtypes)
        )

    return sparse_example(of_sparse_attention).map(adjusted)


def mla():
    """The shapes that have kernels of their own on Hopper."""
    kinds = ("latents", "formatted")
    with_out = sparse_example(attn.sparse_attention, kinds, takes_out=True, out_is_first=True)
    return with_out | sparse_example(attn.sparse_attention_with_probs, kinds)


def attention_for_hopper():
    return attention(for_hopper=True)


def probs_for_hopper():
    return attention_with_probs(for_hopper=True)


DENSE = [scores, softmax, weighted_sum, attention, attention_with_probs, key_mass, row_stats, gradients]
OF_CACHES = [sparse_attention, sparse_attention_with_probs, sparse_gradients, paged_attention, paged_key_mass]
ON_HOPPER = [pytest.param(each, marks=pytest.mark.gpu) for each in (mla, paged_attention_for_hopper)]


@pytest.mark.parametrize("strategy", [*DENSE, *OF_CACHES, merge, *ON_HOPPER])
class TestProperties(PropertyRules):
    pass


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", [attention_for_hopper, probs_for_hopper])
class TestWarpGroupProperties(PropertyRules):
    @pytest.fixture(autouse=True)
    def _reaches_a_gluon_kernel(self, warp_group_launches):
        yield
        assert any(warp_group_launches)
