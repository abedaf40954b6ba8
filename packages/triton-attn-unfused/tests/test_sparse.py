"""Sparse attention, against a float64 formula written query by query."""

import math

import pytest
import torch

import triton_attn_unfused as attn
from testkit.buffers import with_peak_memory
from testkit.runtime import forget_plans
from testkit.sparse_attention import assert_attends, formatted_cache, half_nan, padded_slots

pytestmark = pytest.mark.usefixtures("each_kernel")


def fp8_cache(num_slots):
    cache, keys = formatted_cache("v32", num_slots)
    return cache[:, 0], keys


def test_a_repeat_counts_twice_and_a_sink_once(backend, device):
    q, cache = torch.zeros(2, 1, 1, device=device), torch.tensor([3.0, 6.0], device=device).view(2, 1, 1)
    slots = torch.tensor([[0, -1, 1, 0], [-1, 2, -1, -1]], device=device)
    for sinks, outs, totals in [
        (None, [4.0, 0.0], [3.0, 0.0]),
        (q[0, 0], [3.0, 0.0], [4.0, 1.0]),
        (q[0, 0].log(), [4.0, 0.0], [3.0, 0.0]),
    ]:
        out, lse = attn.sparse_attention(q, cache, cache, slots, sinks=sinks, backend=backend)
        torch.testing.assert_close(
            (out.flatten().tolist(), lse.exp().flatten().tolist()), (outs, totals), atol=1e-5, rtol=0
        )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "v_dim", "dtype"),
    [
        (8, 2, 128, 128, torch.bfloat16),
        (2, 2, 80, 200, torch.float16),
        (20, 1, 5, 3, torch.float32),
        (1, 1, 576, 576, torch.float16),
    ],
    ids=str,
)
def test_grouped_heads(heads, kv_heads, dim, v_dim, dtype, backend, place):
    q, slots = place(torch.randn(4, heads, dim).to(dtype)), place(padded_slots(4, 70, 40))
    k_cache, v_cache = (place(half_nan(40, kv_heads, width, dtype=dtype)) for width in (dim, v_dim))
    assert_attends(q, k_cache, v_cache, slots, backend, sinks=place(torch.randn(heads).to(dtype)))


@pytest.mark.parametrize(
    ("dim", "v_dim", "dtype"),
    [(576, 512, torch.bfloat16), (576, 512, torch.float16), (512, 512, torch.float16), (100, 70, torch.float16)],
    ids=str,
)
def test_values_that_are_part_of_the_keys(dim, v_dim, dtype, backend, place):
    q, cache = place(torch.randn(4, 3, dim).to(dtype)), place(half_nan(40, 1, dim, dtype=dtype))
    assert_attends(q, cache, cache[..., :v_dim], place(padded_slots(4, 70, 40)), backend)


def test_values_with_the_strides_of_the_keys_need_not_be_them(place):
    q, slots = place(torch.randn(1, 2, 32).half()), place(padded_slots(1, 9, 40))
    cache, other = (place(torch.randn(40, 1, 32).half()) for _ in range(2))
    for v_cache in (cache[..., :16], other[..., :16], cache[..., 16:], cache[..., :16]):
        assert_attends(q, cache, v_cache, slots, "triton")


@pytest.mark.parametrize("as_given", [lambda cache: cache, lambda cache: cache[:, None].view(torch.float8_e4m3fn)])
def test_fp8_cache(as_given, backend, place):
    (cache, keys), q = map(place, fp8_cache(40)), place(torch.randn(4, 3, 576).bfloat16())
    cache, slots = as_given(cache), place(padded_slots(4, 70, 40))
    assert_attends(q, cache, cache, slots, backend, decoded=(keys, keys[..., :512]), sinks=place(torch.randn(3) + 3))


@pytest.mark.parametrize(("queries", "heads", "k"), [(4, 1, 1300), (17, 24, 330), (1, 2, 0)])
def test_long_shares_tall_tiles_and_no_slots(queries, heads, k, backend, place):
    q, cache = place(torch.randn(queries, heads, 16).half()), place(half_nan(40, 1, 16, dtype=torch.float16))
    assert_attends(q, cache, cache, place(padded_slots(queries, k, 40)), backend)


@pytest.mark.parametrize("scale", [0, -1, 3.0])
def test_scales(scale, backend, place):
    q, cache = place(torch.randn(2, 2, 16).half()), place(half_nan(40, 1, 16, dtype=torch.float16))
    assert_attends(q, cache, cache, place(padded_slots(2, 70, 40)), backend, scale=scale)


def test_huge_equal_logits_share_the_probability(backend, device):
    huge = 7 * 2**13  # its products add up exactly in any order, and NumPy's order differs from key to key
    q, slots = torch.full((1, 1, 16), huge, device=device).half(), torch.zeros(1, 128, dtype=torch.int32, device=device)
    out, probs = attn.sparse_attention_with_probs(q, q, q, slots, backend=backend)
    assert (out.unique().tolist(), probs.unique().tolist()) == ([huge], [1 / 128])


@pytest.mark.parametrize("k", [1, 130])
def test_an_infinite_sink_takes_all_the_probability(k, backend, device):
    q, slots = torch.ones(2, 2, 16, device=device).half(), torch.tensor([[0], [-1]], device=device).expand(2, k)
    sinks = torch.tensor([math.inf, 3e38], device=device)
    out, lse = attn.sparse_attention(q, q, q, slots, sinks=sinks, backend=backend)
    assert out.unique().tolist() == [0]
    torch.testing.assert_close(lse, torch.full_like(lse, 1e38))


def test_an_empty_cache_gives_zeros(backend, device):
    q, slots = torch.ones(1, 2, 16, device=device), torch.zeros(1, 3, dtype=torch.int32, device=device)
    out, lse = attn.sparse_attention(q, q[:0], q[:0], slots, backend=backend)
    assert (out.unique().tolist(), lse.tolist()) == ([0], [[-math.inf] * 2])


@pytest.mark.parametrize(
    ("q", "cache", "error", "message"),
    [
        (torch.zeros(1, 2, 577), torch.zeros(4, 1, 577), ValueError, "q must have a dim of at most 576"),
        (torch.zeros(1, 3, 8), torch.zeros(4, 2, 8), ValueError, "divides the 3 query heads"),
        (torch.zeros(1, 2, 576).half(), torch.zeros(4, 656).byte(), TypeError, "q must be torch.bfloat16"),
        (torch.zeros(1, 2, 500).bfloat16(), torch.zeros(4, 656).byte(), ValueError, r"q must have shape \[.*576\]"),
        (torch.zeros(1, 2, 576).bfloat16(), torch.zeros(4, 1, 576).byte(), ValueError, r"k_cache must have shape.*656"),
        (torch.zeros(1, 2, 576).bfloat16(), torch.zeros(656, 4).byte().T, ValueError, "must have contiguous rows"),
    ],
)
def test_refusals(q, cache, error, message, backend, device):
    slots = torch.zeros(1, 3, dtype=torch.int32, device=device)
    with pytest.raises(error, match=message):
        attn.sparse_attention(q.to(device), cache.to(device), cache.to(device), slots, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mla", "fp8", "grouped"])
@pytest.mark.parametrize(("queries", "heads"), [(1, 16), (64, 16), (300, 16), (40, 32), (4, 128), (20, 80), (550, 128)])
def test_full_sizes(queries, heads, kind, device):
    q, slots = torch.randn(queries, heads, 576).bfloat16().to(device) * 3, padded_slots(queries, 2051, 9000).to(device)
    if kind == "grouped":
        k_cache, v_cache = (half_nan(9000, 2, 128, dtype=torch.float16).to(device) for _ in range(2))
        assert_attends(q[..., :128].half(), k_cache, v_cache, slots.long(), sinks=torch.randn(heads, device=device))
    else:
        cache, keys = (each.to(device) for each in fp8_cache(9000))
        decoded = keys, keys[..., :512]
        assert_attends(q, *((cache, cache) if kind == "fp8" else decoded), slots, decoded=decoded)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "heads", "kv_heads", "dim"), [(2, 8, 2, 128), (70, 32, 8, 128), (40, 64, 1, 576)])
def test_scaled_fp8_at_full_sizes(queries, heads, kv_heads, dim, device):
    k_cache, v_cache = (half_nan(9000, kv_heads, dim, dtype=torch.float8_e4m3fn).to(device) for _ in range(2))
    q, slots = torch.randn(queries, heads, dim).bfloat16().to(device), padded_slots(queries, 2051, 9000).to(device)
    v_cache = k_cache[..., :512] if kv_heads == 1 else v_cache
    assert_attends(
        q, k_cache, v_cache, slots, decoded=(k_cache.float() * 3, v_cache.float() / 2), k_scale=3, v_scale=0.5
    )


MLA_HEADS = pytest.mark.parametrize("heads", [16, 24, 64])  # each has a tile of its own on Hopper


@pytest.fixture
def persistent(monkeypatch):
    """On Hopper, each program takes several tasks as soon as there are more tasks than multiprocessors."""
    monkeypatch.setattr("triton_attn_unfused._kernels.sparse.tiles.PERSISTENT_WAVES", 1)
    forget_plans()
    yield
    forget_plans()


@pytest.mark.gpu
@pytest.mark.racecheck
@MLA_HEADS
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.usefixtures("persistent")
def test_mla_programs_that_take_several_queries(heads, fp8, place):
    """Those with padding at the end have one tile, and the others five."""
    (cache, keys), q = map(place, fp8_cache(40)), place(torch.randn(270, heads, 576).bfloat16())
    decoded = keys, keys[..., :512]
    assert_attends(q, *((cache, cache) if fp8 else decoded), place(padded_slots(270, 260, 40)), decoded=decoded)


@pytest.mark.gpu
@pytest.mark.racecheck
@MLA_HEADS
@pytest.mark.parametrize(
    ("format", "extra_format"), [("v4", "v4"), ("v41", "v41_fp4"), ("v41_fp4_split", "v41_split"), (None, "v4")]
)
@pytest.mark.usefixtures("persistent")
def test_mla_programs_that_take_two_caches_in_turn(heads, format, extra_format, place):
    (cache, keys), (extra, extra_keys) = (formatted_cache(each or "v4", 10, 4) for each in (format, extra_format))
    cache, keys = place(cache if format else keys.view(10, 4, 512)), place(torch.cat([keys, extra_keys]))
    q, counts = place(torch.randn(270, heads, 512).bfloat16()), torch.randint(-9, 140, (270,))
    slots, extra_slots = padded_slots(270, 130, 40), padded_slots(270, 260, 40).roll(1, 0)
    counted = slots.where((slots < 40) & (torch.arange(130) < counts[:, None]), -1)
    plain_slots = place(torch.cat([counted, torch.where(extra_slots < 0, -1, extra_slots + 40)], 1))
    options = {"extra_cache": place(extra), "extra_slots": place(extra_slots), "extra_format": extra_format}
    options |= {"paged": True, "format": format, "counts": place(counts), "sinks": place(torch.randn(heads))}
    assert_attends(q, cache, cache, place(slots), decoded=(keys, keys), plain_slots=plain_slots, **options)


@pytest.mark.gpu
@MLA_HEADS
@pytest.mark.parametrize("k", [0, 1, 64, 65, 300])
@pytest.mark.usefixtures("persistent")
def test_latents_of_two_key_heads_without_rope(heads, k, place):
    q, cache = place(torch.randn(150, 2 * heads, 512).half()), place(half_nan(90, 2, 512, dtype=torch.float16))
    assert_attends(q, cache, cache, place(padded_slots(150, k, 90)).long(), sinks=place(torch.randn(2 * heads)))


@pytest.mark.gpu
@MLA_HEADS
@pytest.mark.parametrize("scale", [1.0, 0.05, 0.0, -1.0])
def test_maxima_that_keep_growing(heads, scale, place):
    """By much or by little in each tile, and in some heads only."""
    q, cache = torch.zeros(140, heads, 512), torch.randn(1000, 1, 512)
    q[:, ::9, 0], cache[:, 0, 0] = torch.rand(140, 1), torch.arange(1000) / 2
    q, cache = place(q.half()), place(cache.half())
    assert_attends(q, cache, cache, place(torch.arange(1000).repeat(140, 1)), scale=scale)


@pytest.mark.gpu
@MLA_HEADS
@pytest.mark.parametrize("queries", [12, 300], ids=["split", "whole"])
@pytest.mark.usefixtures("persistent")
def test_special_values_stay_with_their_query_or_head(heads, queries, place):
    q, cache = place(torch.randn(queries, heads, 512).half()), place(half_nan(40, 1, 512, dtype=torch.float16))
    slots, sinks = place(padded_slots(queries, 200, 40)), place(torch.randn(heads))
    q[1], slots[2, 1], sinks[3], sinks[4] = math.nan, 0, math.inf, -math.inf  # the first of them attends to nothing
    out, lse = attn.sparse_attention(q, cache, cache, slots, sinks=sinks)
    assert out.isnan().flatten(1).any(1).nonzero().tolist() == [[2]]
    assert not out[1].any()
    expected = attn.reference.sparse_attention(q, cache, cache, slots, sinks=sinks)
    torch.testing.assert_close((out[3:], lse[3:]), tuple(each[3:] for each in expected), atol=2e-3, rtol=2e-3)


@pytest.mark.gpu
@pytest.mark.allocator
def test_many_queries_need_no_memory_but_their_results(device):
    q, cache = torch.randn(70000, 2, 64, device=device).half(), torch.randn(99, 1, 64, device=device).half()
    slots = torch.randint(-1, 99, (70000, 256), device=device)
    results, peak = with_peak_memory(lambda: attn.sparse_attention(q, cache, cache, slots))
    assert peak < 1.2 * sum(result.nbytes for result in results)
    torch.testing.assert_close(results, attn.reference.sparse_attention(q, cache, cache, slots), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("k", [4, 300], ids=["whole", "split"])
def test_a_query_with_nothing_to_attend_has_its_sink_for_an_lse(k, backend, device):
    sinks = torch.tensor([torch.finfo().min, -2e38, -3.0, -torch.inf], device=device)
    q, cache, slots = torch.ones(1, 4, 16, device=device), torch.ones(2, 1, 16, device=device), torch.full((1, k), -1)
    out, lse = attn.sparse_attention(q, cache, cache, slots.to(device), sinks=sinks, backend=backend)
    torch.testing.assert_close(lse[0], sinks)
    assert not out.any()
