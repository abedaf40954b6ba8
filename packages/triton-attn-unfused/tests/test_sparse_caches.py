"""Sparse attention over each kind of cache, and its options that choose the keys."""

import pytest
import torch

import triton_attn_unfused as attn
from testkit.buffers import assert_same_bits
from testkit.sparse_attention import assert_attends, exact, formatted_cache, half_nan, padded_slots
from triton_attn_unfused._runtime.row_formats import FORMATS

pytestmark = pytest.mark.usefixtures("each_kernel")

FP8 = torch.float8_e4m3fn


def counted(slots, counts, num_slots, first_slot=0):
    """The slots within each count, moved to a cache that starts at `first_slot` of a longer one."""
    real = (slots >= 0) & (slots < num_slots) & (torch.arange(slots.shape[1]) < torch.tensor(counts)[:, None])
    return torch.where(real, slots + first_slot, -1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("heads", "page_size"), [(3, 4), pytest.param(64, 2, marks=pytest.mark.gpu)])
def test_row_formats(format, heads, page_size, backend, place):
    cache, keys = formatted_cache(format, 10, page_size)
    padded = place(torch.nn.functional.pad(cache.flatten(1), (0, 48)))[:, :-48].view(cache.shape)
    q, slots = torch.randn(max(heads // 4, 2), heads, keys.shape[2]).bfloat16(), padded_slots(16, 70, len(keys))
    decoded, options = (place(keys), place(keys[..., :512])), {"paged": True, "format": format}
    assert_attends(place(q), padded, padded, place(slots[: len(q)]), backend, decoded, **options)


@pytest.mark.parametrize(("format", "width"), [(None, 656), ("v32_no_rope", 528)])
def test_a_query_without_rope_reads_the_latent(format, width, backend, device):
    row = bytes([0x4E] * 512) + bytes.fromhex("0000803f") * 4 + bytes([0xFF] * 128)  # sevens, and a rope of NaN
    cache, slots = torch.tensor([list(row[:width])], device=device).byte(), torch.zeros(1, 1, device=device).int()
    q = torch.ones(1, 2, 512, device=device).bfloat16()
    assert attn.sparse_attention(q, cache, cache, slots, format=format, backend=backend)[0].unique().tolist() == [7]


def test_paged_and_head_major_caches(backend, place):
    keys, values = (half_nan(40, 2, dim, dtype=torch.float16) for dim in (32, 16))
    k_cache = place(keys.view(5, 8, 2, 32).transpose(1, 2).contiguous()).transpose(1, 2)
    q, v_cache = place(torch.randn(4, 4, 32).half()), place(values.view(5, 8, 2, 16), "sliced")
    decoded = place(keys), place(values)
    assert_attends(q, k_cache, v_cache, place(padded_slots(4, 70, 40)), backend, decoded, paged=True)


def test_scaled_rows_of_1_and_3_give_2(backend, device):
    cache = (torch.tensor([[1.0], [3.0]], device=device) / 0.5).expand(2, 576).to(FP8)
    q, slots = torch.zeros(1, 2, 576, device=device).bfloat16(), torch.tensor([[0, 1]], device=device)
    out, _ = attn.sparse_attention(q, cache, cache[:, :512], slots, k_scale=0.5, v_scale=0.5, backend=backend)
    assert out.unique().tolist() == [2]


@pytest.mark.parametrize(
    ("held", "dtype"), [(FP8, torch.bfloat16), (torch.float8_e5m2, torch.half), (torch.float8_e4m3fnuz, torch.float)]
)
def test_scaled_fp8_caches(held, dtype, backend, place):
    k_cache, v_cache = (place(half_nan(40, 2, dim, dtype=held)) for dim in (32, 20))
    q, k_scale = place(torch.randn(4, 4, 32).to(dtype)), place(torch.tensor([0.3, 1.5]))
    decoded = k_cache.float() * k_scale[:, None], v_cache.float() * 0.7
    options = {"k_scale": k_scale, "v_scale": 0.7, "cache_dtype": held}
    assert_attends(q, k_cache.view(torch.uint8), v_cache, place(padded_slots(4, 70, 40)), backend, decoded, **options)


@pytest.mark.parametrize(("dim", "group"), [(16, 2), pytest.param(512, 40, marks=pytest.mark.gpu)])
def test_slots_for_each_key_head(dim, group, backend, place):
    q, cache = place(torch.randn(8, 2 * group, dim).half()), place(half_nan(40, 2, dim, dtype=torch.float16))
    slots = place(torch.stack([padded_slots(8, 70, 40), padded_slots(8, 70, 40).roll(1, 0)], 1))
    results = attn.sparse_attention(q, cache, cache, slots, backend=backend)
    each_head = [exact(q.chunk(2, 1)[i], *[cache[:, i, None]] * 2, slots[:, i]) for i in range(2)]
    for result, *parts in zip(results, *each_head, strict=False):
        torch.testing.assert_close(result.double(), torch.cat(parts, 1), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("dim", [16, pytest.param(512, marks=pytest.mark.gpu)])
def test_slots_past_a_count_are_not_read(dim, backend, place):
    counts = [0, 1, 64, 65, 130, 2**40, -(2**40)]
    slots = torch.where(torch.arange(130) < torch.tensor(counts)[:, None], torch.randint(20, (7, 130)) * 2 + 1, 0)
    q, cache = place(torch.randn(7, 2, dim).half()), place(half_nan(40, 1, dim, dtype=torch.float16))
    plain_slots, counts = place(counted(slots, counts, 40)), place(torch.tensor(counts))
    assert_attends(q, cache, cache, place(slots), backend, plain_slots=plain_slots, counts=counts)


@pytest.mark.parametrize(("queries", "k", "extra_k"), [(1, 70, 200), (4, 70, 9), (4, 0, 70), (4, 64, 0)])
def test_an_extra_cache_joins_the_same_softmax(queries, k, extra_k, backend, place):
    """Its values are not scaled as the main ones are."""
    k_cache, v_cache, extra = (half_nan(40, 2, dim, dtype=torch.float16) for dim in (48, 20, 48))
    slots, extra_slots = padded_slots(queries, k, 40), padded_slots(queries, extra_k, 40).flip(0)
    counts = [150, 3, 0, 8][:queries]
    plain_slots = torch.cat([counted(slots, [k], 40), counted(extra_slots, counts, 40, 40)], 1)
    v_cache = v_cache.to(FP8)
    decoded = place(torch.cat([k_cache, extra])), place(torch.cat([v_cache.half() / 2, extra[..., :20]]))
    options = {"extra_cache": extra, "extra_slots": extra_slots, "extra_counts": torch.tensor(counts)}
    options = {name: place(each) for name, each in (options | {"sinks": torch.randn(4)}).items()}
    arguments = map(place, (torch.randn(queries, 4, 48).half(), k_cache, v_cache, slots))
    assert_attends(*arguments, backend, decoded, place(plain_slots), v_scale=0.5, **options)


@pytest.mark.parametrize(("format", "extra_format"), [("v4", "v41_fp4"), ("v32", None)])
def test_two_caches_of_different_formats(format, extra_format, backend, place):
    (cache, keys), (extra, extra_keys) = formatted_cache(format, 4, 4), formatted_cache(extra_format or format, 8, 2)
    q, keys = place(torch.randn(1, 3, keys.shape[2]).bfloat16()), place(torch.cat([keys, extra_keys]))
    slots, extra_slots = padded_slots(1, 40, 16), padded_slots(1, 70, 16)
    plain_slots = place(torch.cat([counted(slots, [40], 16), counted(extra_slots, [70], 16, 16)], 1))
    cache, extra = place(cache), place(extra if extra_format else extra_keys.view(8, 2, -1))
    options = {"format": format, "extra_cache": extra, "extra_slots": place(extra_slots), "extra_format": extra_format}
    assert_attends(q, cache, cache, place(slots), backend, (keys, keys[..., :512]), plain_slots, paged=True, **options)


@pytest.mark.parametrize(
    ("heads", "dim", "k", "dtype", "queries"),
    [
        (16, 16, 64, torch.float32, 9),
        *(
            pytest.param(*case, 1200, marks=pytest.mark.gpu)
            for case in [(16, 576, 64, torch.float32), (64, 576, 2048, torch.bfloat16), (24, 128, 700, torch.float16)]
        ),
    ],
    ids=str,
)
def test_a_query_has_the_same_bits_in_any_batch(heads, dim, k, dtype, queries, backend, device):
    q, cache = torch.randn(queries, heads, dim, device=device).to(dtype), torch.randn(999, dim, device=device).to(dtype)
    slots, options = torch.randint(-1, 999, (queries, k), device=device), {"batch_invariant": True, "backend": backend}
    for attend in (attn.sparse_attention, attn.sparse_attention_with_probs):
        in_batch = attend(q, cache, cache[:, :512], slots, **options)
        for some in (slice(5, 6), slice(2, 9)):
            results = attend(q[some], cache, cache[:, :512], slots[some], **options)
            for alone, expected in zip(results, in_batch, strict=True):
                assert_same_bits(alone, expected[some])


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape).to(dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cache": zeros(4, 528)}, ValueError, "format must name its rows' format"),
        ({"cache": zeros(4, 528), "format": "v42"}, ValueError, "format must be one of"),
        ({"cache": zeros(4, 528), "format": "v41_fp4"}, ValueError, r"k_cache must have shape \[slots, 288\]"),
        ({"cache": zeros(4, 584), "format": "v4"}, ValueError, "paged must be True"),
        ({"cache": zeros(4, 528), "format": "v41", "k_scale": 1.0}, ValueError, "k_scale must be None with format"),
        ({"cache": zeros(4, 512, dtype=FP8)}, TypeError, "k_scale must be given"),
        ({"cache": zeros(4, 512, dtype=FP8), "k_scale": 1.0}, TypeError, "v_scale must be given"),
        ({"cache": zeros(4, 512), "k_scale": 1.0}, TypeError, "pass cache_dtype"),
        ({"k_scale": 1.0}, TypeError, "k_scale must be None unless the cache is fp8"),
        ({"v_cache": zeros(4, 656)}, TypeError, "v_cache must have 656-byte rows if and only if"),
        ({"v_cache": zeros(4, 2, 8, dtype=torch.bfloat16)}, ValueError, "v_cache must have k_cache's 1 heads"),
        ({"slots": zeros(1, 2, 3, dtype=torch.int32)}, ValueError, r"slots must have shape \[1, k\] or \[1, 1, k\]"),
        ({"counts": zeros(2, dtype=torch.int32)}, ValueError, r"counts must have shape \[1\]"),
        ({"extra_counts": zeros(1, dtype=torch.int32)}, ValueError, "extra_counts must be None without an extra cache"),
        ({"extra_cache": zeros(4, 512, dtype=torch.bfloat16)}, TypeError, "extra_slots must be given"),
        ({"extra_cache": zeros(4, 512, dtype=FP8)}, ValueError, "extra_format must name"),
        (
            {"extra_cache": zeros(4, 2, 512, dtype=torch.bfloat16)},
            ValueError,
            "extra_cache must have the main cache's 1",
        ),
    ],
)
def test_refusals(changes, error, message, backend, device):
    given = {"q": zeros(1, 2, 512, dtype=torch.bfloat16), "slots": zeros(1, 3, dtype=torch.int32), **changes}
    cache = given.pop("cache", zeros(4, 512, dtype=torch.bfloat16))
    given = {"k_cache": cache, "v_cache": cache, "out": torch.ones(1, 2, 512).bfloat16(), **given}
    given = {name: each.to(device) if isinstance(each, torch.Tensor) else each for name, each in given.items()}
    with pytest.raises(error, match=message):
        attn.sparse_attention(**given, backend=backend)
    assert given["out"].all()
