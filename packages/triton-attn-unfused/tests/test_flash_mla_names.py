"""FlashMLA's drop-ins. The integration suite compares them with FlashMLA itself."""

import math
from functools import partial

import pytest
import torch

import triton_attn_unfused as attn
from testkit.buffers import spread_past_int32
from testkit.sparse_attention import exact, formatted_cache, half_nan, padded_slots
from triton_attn_unfused.compat import flash_mla, sglang

pytestmark = pytest.mark.usefixtures("each_kernel")


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


def as_flash_mla(q, keys, slots, scale, sinks):
    """The output, the largest logits and the log-sum-exp."""
    _, lse, probs = exact(q, keys, keys[..., :512], slots, scale)
    out = exact(q, keys, keys[..., :512], slots, scale, sinks)[0]
    return out, probs.amax(2).log() + lse, lse.masked_fill(lse == -math.inf, math.inf)


@pytest.mark.parametrize(
    ("function", "unit"),
    [
        (flash_mla.flash_mla_sparse_fwd, 1),
        (sglang.flash_mla_sparse_fwd, 1 / math.log(2)),
        (partial(sglang.flash_mla_sparse_fwd, use_legacy=False), 1),
    ],
    ids=["vllm", "legacy", "current"],
)
@pytest.mark.parametrize(
    ("queries", "heads"),
    [(2, 3), *(pytest.param(*case, marks=pytest.mark.gpu) for case in [(200, 16), (12, 64), (200, 64)])],
)
def test_prefill(function, unit, queries, heads, place):
    q, kv = place(torch.randn(queries, heads, 576).bfloat16()), place(half_nan(400, 1, 576, dtype=torch.bfloat16))
    slots, sinks = place(padded_slots(queries, 192, 400)), place(torch.randn(heads) + 5)
    lengths = place(torch.full([queries], 150).int())
    out, max_logits, lse = function(q, kv, slots[:, None], 0.1, attn_sink=sinks, topk_length=lengths)
    expected = as_flash_mla(q, kv, slots[:, :150], 0.1, sinks)
    assert_close(out, expected[0], 1.6e-2)
    assert_close(torch.stack([max_logits, lse]), torch.stack(expected[1:]) * unit)
    assert (lse[1].unique().tolist(), max_logits[1].unique().tolist()) == ([math.inf], [-math.inf])


def decode(module, q, cache, indices, schedule=None, **options):
    schedule = schedule or module.get_mla_metadata()
    return module.flash_mla_with_kvcache(
        q, cache, None, None, 512, *schedule, **{"is_fp8_kvcache": True, "indices": indices, **options}
    )


@pytest.mark.large
def test_length_whose_offset_passes_int32(device):
    cache, q = formatted_cache("v41", 4, 4)[0].to(device), torch.zeros(4, 1, 1, 512, device=device).bfloat16()
    lengths = spread_past_int32(torch.arange(1, 5).int(), 0, device)
    _, lse = decode(flash_mla, q, cache[:, :, None], torch.ones(4, 1, 8, device=device).int(), topk_length=lengths)
    assert_close(lse.flatten().exp(), lengths.double())


@pytest.mark.parametrize("out_layout", [None, "sliced"])
@pytest.mark.parametrize("compiled", [False, True])
def test_decode_with_drafts_and_two_caches(out_layout, compiled, place, trace):
    (cache, keys), (extra, extra_keys) = formatted_cache("v41", 4, 4), formatted_cache("v41_fp4", 8, 2)
    q, sinks = torch.randn(2, 2, 3, 512).bfloat16(), torch.randn(3) + 2
    slots, extra_slots = torch.randint(8, (2, 2, 2, 20)).int() * 2 + 1
    lengths, extra_lengths = torch.tensor([[7, 0], [12, 0]]).int()
    tensors = {"attn_sink": sinks, "topk_length": lengths, "extra_topk_length": extra_lengths}
    tensors |= {"extra_k_cache": extra[:, :, None], "extra_indices_in_kvcache": extra_slots}
    options = {name: place(each) for name, each in tensors.items()}
    options["out"] = out_layout and place(torch.zeros(q.shape).bfloat16(), out_layout)
    function = partial(decode, flash_mla)
    out, lse = (trace(function) if compiled else function)(*map(place, (q, cache[:, :, None], slots)), **options)

    plain_slots = torch.cat([slots[..., :7], extra_slots[..., :12] + 16], 2)
    plain_slots[1] = -1
    expected = as_flash_mla(q.flatten(0, 1), torch.cat([keys, extra_keys]), plain_slots.flatten(0, 1), None, sinks)
    assert out is options["out"] or out_layout is None
    assert_close(out.cpu(), expected[0].view(q.shape), 1.6e-2)
    assert_close(lse.cpu(), expected[2].view(2, 2, 3).mT)


@pytest.mark.parametrize(
    ("module", "format", "options"),
    [
        (flash_mla, "v32", {}),
        (flash_mla, "v4", {"enable_batch_invariant": True}),
        (sglang, "v41_split", {}),
        (sglang, "v41", {"use_legacy": False}),
        (sglang, "v32_no_rope", {"kv_format": "V32_NO_ROPE"}),
        (sglang, "v32_no_rope", {"schedule": sglang.get_mla_metadata(torch.ones(1), 3, 1)}),
    ],
)
def test_the_format_that_a_project_means(module, format, options, place):
    cache, keys = formatted_cache(format, 2, 4)
    q, slots = torch.randn(1, 3, keys.shape[2]).bfloat16(), torch.tensor([[1, 7, -1, 3]]).int()
    out, _ = decode(module, *map(place, (q[None], cache[:, :, None].view(torch.int8), slots[None])), **options)
    assert_close(out[0].cpu(), exact(q, keys, keys[..., :512], slots)[0], 1.6e-2)


@pytest.mark.parametrize(
    ("module", "changes", "message"),
    [
        (flash_mla, {"indices": None}, "is_fp8_kvcache must be False without indices"),
        (flash_mla, {"causal": True}, "causal must be False"),
        (flash_mla, {"is_fp8_kvcache": False}, "is_fp8_kvcache must be True"),
        (
            flash_mla,
            {"cache": torch.zeros(1, 2, 1, 352).byte()},
            r"k_cache must have shape .*656.* got \[1, 2, 1, 352\]",
        ),
        (flash_mla, {"indices": torch.zeros(1, 2, 4).int()}, r"indices must have shape \[2, 1, topk\]"),
        (flash_mla, {"topk_length": torch.zeros(3).int()}, r"topk_length must have shape \[2\]"),
        (flash_mla, {"extra_topk_length": torch.zeros(2).int()}, "extra_topk_length must be None"),
        (flash_mla, {"out": torch.zeros(2, 1, 4, 512).bfloat16()}, r"out must have shape \[2, 1, 3, 512\]"),
        (flash_mla, {"out": torch.zeros(512).bfloat16().expand(2, 1, 3, -1)}, "must not overlap itself"),
        (sglang, {"heads_per_group": 8}, "heads_per_group must be at most 0"),
        (sglang, {"descale_k": torch.ones(1)}, "descale_k must be None"),
        (sglang, {"kv_format": "V32_NO_ROPE"}, "k_cache must have shape .*528"),
        (sglang, {"kv_format": "NVFP4"}, "kv_format must be"),
    ],
)
def test_refusals(module, changes, message):
    given = {"cache": torch.zeros(1, 2, 1, 656).byte(), "indices": torch.zeros(2, 1, 4).int(), **changes}
    with pytest.raises(ValueError, match=message):
        decode(module, torch.zeros(2, 1, 3, 576).bfloat16(), **given)


def test_values_of_another_width_are_refused():
    q = torch.zeros(1, 1, 576)
    with pytest.raises(ValueError, match="d_v must be at most 512"):
        flash_mla.flash_mla_sparse_fwd(q, q, torch.zeros(1, 1, 1).int(), 1.0, 576)


@pytest.mark.gpu
@pytest.mark.allocator
def test_decode_replays_in_a_graph_after_precompile(device):
    cache, keys = (each.to(device) for each in formatted_cache("v4", 10, 64, half_nan=False))
    q, slots = torch.randn(8, 1, 64, 512, device=device).bfloat16(), torch.zeros(8, 1, 128, device=device).int()
    attn.precompile(decode, flash_mla, q, cache[:, :, None], slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = decode(flash_mla, q, cache[:, :, None], slots)
    slots.random_(640)
    graph.replay()
    assert_close(out[:, 0], exact(q[:, 0], keys, keys, slots[:, 0])[0], 1.6e-2)


@pytest.mark.compiler
@pytest.mark.parametrize("with_lengths", [False, True])
@pytest.mark.parametrize(
    "shape", [lambda n: (1, n), lambda n: (n, 1), lambda n: (n, 3)], ids=["one long request", "decode", "drafts"]
)
def test_after_precompile_no_number_of_tokens_needs_a_kernel(shape, with_lengths, offline):
    """vLLM passes a mixed batch as one request."""

    def arguments(n):
        q, indices = torch.zeros(*shape(n), 16, 576).bfloat16(), torch.zeros(*shape(n), 256).int()
        lengths = torch.zeros(len(q)).int() if with_lengths else None
        return {"q": q, "cache": torch.zeros(2, 64, 1, 656).byte(), "indices": indices, "topk_length": lengths}

    driver = offline(compiling=False)
    attn.precompile(decode, flash_mla, **arguments(200))
    driver.looked_up.clear()
    for n in (1, 2, 16, 17, 50, 133, 199):
        decode(flash_mla, **arguments(n))
    assert driver.launches
    assert not driver.looked_up
