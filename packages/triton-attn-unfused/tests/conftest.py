from functools import partial

import numpy as np
import pytest
import torch

from testkit.runtime import forget_plans


def _exact(q, k, v, mask=None, causal=False, scale=None, window=None, alibi=None, softcap=None, sinks=None, keep=None):
    q, k, v = (tensor.cpu().double() for tensor in (q, k, v))
    (batch, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    distance = torch.arange(q_len)[:, None] + k_len - q_len - torch.arange(k_len)
    outs, all_probs = [], []
    for head in range(heads):
        kv_head = head // (heads // kv_heads)
        logits = q[:, :, head] @ k[:, :, kv_head].mT * (dim**-0.5 if scale is None else scale)
        if softcap is not None:
            logits = softcap * (logits / softcap).tanh()
        if alibi is not None:
            logits = logits - alibi[head].item() * distance.abs().double()
        if mask is not None:
            part = mask.cpu().expand(batch, heads, q_len, k_len)[:, head]
            logits = logits + (part.double().log() if mask.dtype == torch.bool else part.double())
        if causal:
            logits = logits.masked_fill((distance < 0) | (distance >= (window or k_len)), -torch.inf)
        peak = logits.detach().amax(-1, keepdim=True).clamp(min=-1e300)
        sink = 0 if sinks is None else (sinks[head].cpu().double() - peak).clamp(max=700).exp()
        weights = (logits - peak).exp()
        probs = weights / (weights.sum(-1, keepdim=True) + sink).clamp(min=0.5)
        all_probs.append(probs if keep is None else probs * keep[:, head].cpu())
        outs.append(all_probs[-1] @ v[:, :, kv_head])
    return torch.stack(outs, dim=2), torch.stack(all_probs, dim=1)


@pytest.fixture
def exact():
    """The output and probabilities of dense attention in float64, written head by head. It is differentiable.

    `keep` multiplies the probabilities, as dropout does.
    """
    return _exact


@pytest.fixture
def qkv(place):
    def make(q_len, k_len, heads=2, kv_heads=2, dim=16, v_dim=16, dtype=torch.float16, batch=2):
        shapes = (q_len, heads, dim), (k_len, kv_heads, dim), (k_len, kv_heads, v_dim)
        return [place(torch.randn(batch, *shape).to(dtype)) for shape in shapes]

    return make


@pytest.fixture
def _row_by_row(monkeypatch):
    """The interpreter multiplies with BLAS, which unlike a GPU rounds a row according to its place in a tile."""
    monkeypatch.setattr("numpy.matmul", partial(np.einsum, "ij,jk->ik"))


@pytest.fixture
def warp_group_launches(device, monkeypatch):
    """Sends small dense calls to the Gluon kernels too. Yields a list of each new plan's Gluon launch, or None."""
    from triton_attn_unfused._kernels import warp_group_tiles
    from triton_attn_unfused._kernels.dense import plans
    from triton_attn_unfused._runtime.gpu import runs_gluon

    if not runs_gluon(device):
        pytest.skip("needs Hopper and Gluon")
    for name in ("MIN_QUERIES", "MIN_PRODUCTS", "MIN_NARROW_CAUSAL_KEYS"):
        monkeypatch.setattr(warp_group_tiles, name, 1)
    monkeypatch.setattr("triton_attn_unfused._kernels.dense.warp_group_plan.multiprocessors", lambda device: 1)
    launches, choose = [], plans.warp_group_launch

    def record(*arguments, **options):
        launches.append(choose(*arguments, **options))
        return launches[-1]

    monkeypatch.setattr(plans, "warp_group_launch", record)
    forget_plans()
    yield launches
    forget_plans()
