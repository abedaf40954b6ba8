"""Dense attention's Gluon kernels, which take only large calls unless they are told otherwise."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import triton_attn_unfused as attn
from testkit.buffers import spread_past_int32
from triton_attn_unfused._attention_ops import attention_op
from triton_attn_unfused._kernels import warp_group_tiles

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _ends_on_the_gluon_kernel(warp_group_launches):
    yield
    assert attention_op.planners[0].plans[-1].launches()[0].name == "hopper_attention_kernel"


def assert_attends(q, k, v, exact, **options):
    tolerance, (out, probs) = 2 * torch.finfo(q.dtype).eps, exact(q, k, v, **options)
    found = attn.attention(q, k, v, **options), *attn.attention_with_probs(q, k, v, **options)
    for each, expected, least in zip(found, (out, out, probs), (tolerance, tolerance, 1e-7), strict=True):
        torch.testing.assert_close(each.cpu().double(), expected, atol=least, rtol=tolerance)


@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "v_dim", "dtype"),
    [
        (4, 2, 128, 128, torch.half),
        (3, 1, 40, 40, torch.half),
        (2, 2, 192, 128, torch.bfloat16),
        (1, 1, 256, 256, torch.half),
    ],
    ids=str,
)
@pytest.mark.parametrize("causal", [False, True])
def test_ragged_tiles(heads, kv_heads, dim, v_dim, dtype, causal, qkv, exact):
    for q_len, k_len in [(200, 328), (300, 8), (1, 504)]:
        assert_attends(*qkv(q_len, k_len, heads, kv_heads, dim, v_dim, dtype), exact, causal=causal)


@pytest.mark.racecheck
@pytest.mark.parametrize("multiprocessors", [1, 2, 5])
@pytest.mark.parametrize("window", [None, 100])
def test_programs_take_several_tasks_or_pairs(multiprocessors, window, qkv, exact, place, monkeypatch):
    monkeypatch.setattr(warp_group_tiles, "multiprocessors", lambda device: multiprocessors)
    per_head = {"alibi": place(torch.rand(3) / 8, "stepped"), "sinks": place(torch.randn(3), "stepped")}
    options = {"causal": True, "window": window, "softcap": 4.0, **per_head} if window else {}
    assert_attends(*qkv(380, 512, 3, 1, 80, 80, batch=1), exact, **options)


def test_views_with_nan_around_them(exact, place):
    """Stored by head, and with an `out` that TMA could not write."""
    stored = place(torch.full((3, 2, 3, 160, 104), torch.nan).half())
    q, k, v = stored[:, :, :2, 8:144, :96].normal_().transpose(2, 3)
    assert_attends(q, k, v, exact)
    out = attn.attention(q, k, v, out=place(torch.zeros(q.shape).half(), "stepped"))
    torch.testing.assert_close(out.cpu().double(), exact(q, k, v)[0], atol=2e-3, rtol=2e-3)


def test_huge_logits_do_not_overflow(place):
    q = place(torch.full((1, 256, 1, 128), 65504.0).half())
    out, probs = attn.attention_with_probs(q, q, q / 65504)
    assert (probs == 1 / 256).all()
    assert (out == 1).all()
    assert (attn.attention(q, q, q / 65504) == 1).all()


@pytest.mark.large
def test_offsets_past_int32(qkv, device):
    tensors = qkv(130, 136, 3, 3, 128, 128, batch=3)
    expected = attn.attention(*tensors)
    for place, axis in [(0, 0), (1, 2), (2, 0), (3, 0), (3, 1), (3, 2), (3, 3)]:
        given = [*tensors, torch.zeros_like(expected)]
        given[place] = spread_past_int32(given[place], axis, device)
        torch.testing.assert_close(attn.attention(*given[:3], out=given[3]), expected, atol=2e-3, rtol=2e-3)
        del given
        torch.cuda.empty_cache()


@pytest.mark.allocator
def test_graphs_new_threads_and_torch_compile(qkv, trace):
    q, k, v = qkv(130, 136, dim=128, v_dim=128)
    attn.precompile(attn.attention, q, k, v)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = attn.attention(q, k, v)
    v.normal_()
    graph.replay()
    out = attn.attention(q, k, v, out=torch.zeros_like(q))
    assert torch.equal(replayed, out)
    assert torch.equal(trace(attn.attention)(q, k, v), out)
    with ThreadPoolExecutor(1) as pool:  # whose thread has made no CUDA call
        assert torch.equal(pool.submit(attn.attention, q, k, v, out=out.zero_()).result(), replayed)
