"""float16, as batch x heads x length x dim."""

from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import triton_attn_unfused as attn
from benchkit.workload import HostWorkload, Workload


def half(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def eager_scores(a):
    return (a.q * a.q.shape[3] ** -0.5).transpose(1, 2) @ a.k.permute(0, 2, 3, 1)


def eager_softmax(scores):
    return scores.softmax(-1)  # sums in float32


def eager_weighted_sum(probs, v):
    return (probs @ v.transpose(1, 2)).transpose(1, 2)


def sdpa(kernel, causal):
    def call(a):
        q, k, v = (tensor.transpose(1, 2) for tensor in (a.q, a.k, a.v))
        with sdpa_kernel(kernel):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)

    return call


def workload(title, shape, ours, peers, matrix=None):
    batch, heads, length, dim = shape

    def make():
        q, k, v = half(3, batch, length, heads, dim)
        return SimpleNamespace(q=q, k=k, v=v, matrix=matrix and matrix(half(batch, heads, length, length)))

    name = f"{title} {' x '.join(f'{size:,}' for size in shape)}"
    return Workload(name, make, ours, peers, 8 * batch * heads * length * dim, data_movement=False, tolerance=1e-2)


def stages(shape):
    yield workload(
        "`scores`",
        shape,
        lambda a, backend: attn.scores(a.q, a.k, dtype=torch.float16, backend=backend),
        {"torch": eager_scores},
    )
    yield workload(
        "`softmax`",
        shape,
        lambda a, backend: attn.softmax(a.matrix, backend=backend),
        {"torch": lambda a: eager_softmax(a.matrix)},
        matrix=lambda scores: 4 * scores,
    )
    yield workload(
        "`weighted_sum`",
        shape,
        lambda a, backend: attn.weighted_sum(a.matrix, a.v, backend=backend),
        {"torch": lambda a: eager_weighted_sum(a.matrix, a.v)},
        matrix=lambda scores: eager_softmax(4 * scores),
    )


def attention(shape, causal=False):
    return workload(
        "causal `attention`" if causal else "`attention`",
        shape,
        lambda a, backend: attn.attention(a.q, a.k, a.v, causal=causal, backend=backend),
        {
            "SDPA flash": sdpa(SDPBackend.FLASH_ATTENTION, causal),
            "SDPA cuDNN": sdpa(SDPBackend.CUDNN_ATTENTION, causal),
        },
    )


def workloads():
    short, medium, long = (32, 12, 512, 64), (2, 32, 2048, 128), (1, 32, 8192, 128)
    yield from stages(short)
    yield from stages(medium)
    yield from map(attention, (short, medium, long))
    yield attention(medium, causal=True)


def host_workloads():
    q, out = torch.randn(2, 8, 1, 8, 64, dtype=torch.float16, device="cuda")
    k, v = torch.randn(2, 8, 64, 8, 64, dtype=torch.float16, device="cuda")
    yield HostWorkload("`attention`", partial(attn.attention, q, k, v, out=out))
