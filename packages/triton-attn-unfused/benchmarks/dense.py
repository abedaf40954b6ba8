"""Dense attention, in float16 unless named, as batch x heads x length x dim."""

import math
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModel, LlamaConfig

import triton_attn_unfused as attn
from benchkit.workload import SWEEP_SIZES, TWO_LAUNCHES, HostWorkload, Workload
from triton_attn_unfused.transformers import register

SHORT, MEDIUM, LONG = SHAPES = (32, 12, 512, 64), (2, 32, 2048, 128), (1, 32, 8192, 128)
SDPA = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
torch._dynamo.config.recompile_limit = 64  # each shape gets code of its own


def all_near(inputs, results, expected):
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    return all(norm(result - wanted) <= 1e-2 * norm(wanted) for result, wanted in zip(results, expected, strict=True))


def options_for(kind, batch, length):
    if kind == "padded":  # on the right, by up to a quarter
        lengths = torch.linspace(length, length * 3 // 4, batch, device="cuda")
        return {"mask": torch.arange(length, device="cuda") < lengths[:, None, None, None]}
    if kind == "masked":
        return {"mask": torch.rand(batch, 1, length, length, device="cuda") < 0.8}
    return {"causal": True} if kind == "causal" else {}


def workload(title, shape, ours, peers, kind="", matrix=None, by_head=False, **settings):
    """With `by_head` tensors are stored as `[batch, heads, length, dim]`, which PyTorch's products need not copy."""
    batch, heads, length, dim = shape
    randn = partial(torch.randn, dtype=torch.float32 if kind == "float32" else torch.float16, device="cuda")

    def make():
        q, k, v = randn(3, *shape).transpose(2, 3) if by_head else randn(3, batch, length, heads, dim)
        made = matrix and matrix(randn(batch, heads, length, length))
        return SimpleNamespace(q=q, k=k, v=v, matrix=made, options=options_for(kind, batch, length))

    name = f"{kind} {title} {' x '.join(f'{size:,}' for size in shape)}".strip()
    settings |= {"data_movement": False, "agree": all_near, "calls_per_graph": 2 if shape == LONG else 8}
    return Workload(name, make, ours, peers, 8 * batch * heads * length * dim, **settings)


def eager_scores(q, k):
    q, k, scale = q.transpose(1, 2), k.permute(0, 2, 3, 1), q.shape[3] ** -0.5
    return q @ k * scale if torch.compiler.is_compiling() else q * scale @ k  # each is the faster for its peer


def eager_probs(q, k, mask=None, causal=False, dtype=None):
    scores, position = eager_scores(q, k), torch.arange(q.shape[1], device=q.device)
    mask = position[:, None] >= position if causal else mask
    return (scores if mask is None else torch.where(mask, scores, -torch.inf)).softmax(-1, dtype=dtype)


def eager_weighted_sum(probs, v):
    return (probs.to(v.dtype) @ v.transpose(1, 2)).transpose(1, 2)


def eager_attention(q, k, v, **options):
    probs = eager_probs(q, k, **options)
    return eager_weighted_sum(probs, v), probs


def eager_mass(q, k, v, **options):
    return eager_probs(q, k, **options).sum(2, dtype=torch.float32)


def eager_and_compiled(function):
    ways = {"eager": function, "torch.compile": torch.compile(function, fullgraph=True, dynamic=False)}
    return {name: lambda a, way=way: way(a.q, a.k, a.v, **a.options) for name, way in ways.items()}


def sdpa(kernel, q, k, v, mask=None, causal=False):
    with sdpa_kernel(SDPA[kernel]):
        by_head = [tensor.transpose(1, 2) for tensor in (q, k, v)]
        options = {"attn_mask": mask, "is_causal": causal, "enable_gqa": q.shape[2] != k.shape[2]}
        return torch.nn.functional.scaled_dot_product_attention(*by_head, **options).transpose(1, 2)


def sdpa_peers(*kernels):
    return {f"SDPA {name}": lambda a, name=name: sdpa(name, a.q, a.k, a.v, **a.options) for name in kernels}


def our_attention(a, backend):
    return attn.attention(a.q, a.k, a.v, **a.options, backend=backend)


def attention(shape, kind=""):
    peers = sdpa_peers("efficient" if kind in ("padded", "masked") else "flash", "cuDNN")
    speedups = {} if kind else {"SDPA flash": 1.35}
    if kind in ("", "causal"):
        speedups["SDPA cuDNN"] = 1.0 if shape == LONG else 0.9
    return workload("`attention`", shape, our_attention, peers, kind, speedups=speedups)


def one_query(length):
    def make():
        k, v = torch.randn(2, 1, length, 8, 128, dtype=torch.float16, device="cuda")
        return SimpleNamespace(q=k.new_empty(1, 1, 32, 128).normal_(), k=k, v=v, options={})

    name = f"`attention` of one query, 32 heads on 8 x {length:,} x 128"
    return Workload(name, make, our_attention, sdpa_peers("flash", "cuDNN"), 4096 * length, False, agree=all_near)


def with_probs(shape, kind="", speedup=None):
    return workload(
        "`attention_with_probs`",
        shape,
        lambda a, backend: attn.attention_with_probs(a.q, a.k, a.v, **a.options, backend=backend),
        eager_and_compiled(eager_attention),
        kind,
        by_head=True,
        **({"speedups": {"torch.compile": speedup}, "memory_limit": 1.1} if speedup else {}),
    )


def key_mass(shape):
    def ours(a, backend):
        return attn.key_mass(a.q, a.k, **a.options, backend=backend)

    return workload("`key_mass`", shape, ours, eager_and_compiled(eager_mass), "causal", by_head=True)


def row_stats(shape, kind=""):
    def ours(a, backend):
        return attn.row_stats(a.q, a.k, **a.options, backend=backend)

    return workload(
        "`row_stats`", shape, ours, {}, kind, yardsticks={"our `attention`": partial(our_attention, backend="triton")}
    )


def stages(shape):
    yield workload(
        "`scores`",
        shape,
        lambda a, backend: attn.scores(a.q, a.k, dtype=torch.float16, backend=backend),
        {"eager": lambda a: eager_scores(a.q, a.k)},
        by_head=True,
    )
    yield workload(
        "`softmax`",
        shape,
        lambda a, backend: attn.softmax(a.matrix, backend=backend),
        {"eager": lambda a: a.matrix.softmax(-1)},
        matrix=lambda scores: 4 * scores,
    )
    yield workload(
        "`weighted_sum`",
        shape,
        lambda a, backend: attn.weighted_sum(a.matrix, a.v, backend=backend),
        {"eager": lambda a: eager_weighted_sum(a.matrix, a.v)},
        matrix=lambda scores: (4 * scores).softmax(-1),
        by_head=True,
    )


def chained(shape, dtype=torch.float16):
    def ours(a, backend):
        probs = attn.softmax(attn.scores(a.q, a.k, dtype=dtype, backend=backend), backend=backend)
        return attn.weighted_sum(probs, a.v, backend=backend)

    peers = {"eager": lambda a: eager_attention(a.q, a.k, a.v, dtype=dtype)[0]}
    title = "three stages" + " with float32 between," * (dtype == torch.float32)
    return workload(title, shape, ours, peers, by_head=True, speedups={"eager": 1.0}, operation="three stages")


def forward_and_backward(shape, kind="causal"):
    def gradients(attend, a, **options):
        leaves = [tensor.detach().requires_grad_() for tensor in (a.q, a.k, a.v)]
        return torch.autograd.grad(attend(*leaves, **a.options, **options), leaves, a.v)

    def ours(a, backend):
        return gradients(attn.attention, a, backend=backend)

    kernels = "efficient" if kind == "padded" else "flash", "cuDNN"
    peers = {f"SDPA {name}": partial(gradients, partial(sdpa, name)) for name in kernels}
    title, speedups = "`attention` and its backward pass", {"SDPA flash": 1.0} if kind == "causal" else {}
    return workload(title, shape, ours, peers, kind, by_head=True, operation=title, speedups=speedups)


def whole_model(length):
    """Llama 3.2 1B's shape, with random weights."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    with torch.device("cuda"):
        model = AutoModel.from_config(LlamaConfig(**sizes, num_attention_heads=32), dtype=torch.float16).eval()

    @torch.no_grad()
    def run(implementation, a, backend="triton"):
        register(backend=backend)
        model.config._attn_implementation = implementation
        result = model(a.tokens, output_attentions=True, use_cache=False)
        return result.last_hidden_state, result.attentions[-1]

    return Workload(
        f"a Llama of 1B with `output_attentions=True`, {length:,} tokens",
        lambda: SimpleNamespace(tokens=torch.randint(32000, (1, length), device="cuda")),
        partial(run, "triton_unfused"),
        {"eager": partial(run, "eager")},
        moved_bytes=16 * 32 * length**2 * 2,
        data_movement=False,
        calls_per_graph=0,
        operation="a Llama with its attention maps",
        agree=all_near,
    )


def workloads():
    yield from (with_probs(shape, speedup=speedup) for shape, speedup in zip(SHAPES, (2.1, 2.0, 2.0), strict=True))
    yield from (with_probs(MEDIUM, kind) for kind in ("causal", "padded", "masked"))
    yield with_probs((32, 12, 577, 64))
    yield with_probs(SHORT, "float32")
    yield whole_model(4096)
    yield from (attention(shape, kind) for kind in ("", "causal") for shape in SHAPES)
    yield from (attention(MEDIUM, kind) for kind in ("padded", "masked"))
    yield one_query(131072)
    yield from map(forward_and_backward, SHAPES)
    yield from (forward_and_backward(MEDIUM, kind) for kind in ("", "padded"))
    yield key_mass(LONG)
    yield from (row_stats(shape, kind) for kind in ("", "causal") for shape in SHAPES)
    yield from stages(MEDIUM)
    yield from map(chained, SHAPES)
    yield chained(MEDIUM, torch.float32)


def host_workloads():
    """A size is the length of a context, which is a new contiguous tensor each time, as transformers makes it."""
    queries, keys, values, outs, matrices = torch.randn(5, 8 * SWEEP_SIZES * 8 * 64, dtype=torch.float16, device="cuda")

    def shaped(buffer, *shape):
        return buffer[: math.prod(shape)].view(shape)

    def context(n, batch=8):
        return shaped(keys, batch, n, 8, 64), shaped(values, batch, n, 8, 64)

    def prefill(n):
        return partial(
            attn.attention, shaped(queries, 1, n, 8, 64), *context(n, 1), causal=True, out=shaped(outs, 1, n, 8, 64)
        )

    def short_contexts(n):
        k, v = (each.expand(n, -1, -1, -1) for each in context(64, 1))
        return partial(attn.attention, shaped(queries, n, 1, 8, 64), k, v, out=shaped(outs, n, 1, 8, 64))

    q, out = shaped(queries, 8, 1, 8, 64), shaped(outs, 8, 1, 8, 64)
    split = {"size": 1024, "limit": TWO_LAUNCHES}
    yield HostWorkload("`attention`, decode", lambda n: partial(attn.attention, q, *context(n), out=out), **split)
    yield HostWorkload("`attention`, decode of 64 keys, by batch size", short_contexts, size=8)
    yield HostWorkload("`attention`, prefill", prefill)
    yield HostWorkload(
        "`attention_with_probs`, decode",
        lambda n: partial(attn.attention_with_probs, q, *context(n)),
        size=1024,
        limit=None,
    )
    yield HostWorkload("`key_mass`, decode", lambda n: partial(attn.key_mass, q, context(n)[0]), size=1024, limit=None)
    yield HostWorkload(
        "`row_stats`, decode", lambda n: partial(attn.row_stats, q, context(n)[0]), size=1024, limit=None
    )
    yield HostWorkload("`scores`", lambda n: partial(attn.scores, q, context(n)[0]))
    yield HostWorkload("`softmax`", lambda n: partial(attn.softmax, shaped(matrices, 8, 8, 1, n)))
    yield HostWorkload(
        "`weighted_sum`", lambda n: partial(attn.weighted_sum, shaped(matrices, 8, 8, 1, n), context(n)[1])
    )
