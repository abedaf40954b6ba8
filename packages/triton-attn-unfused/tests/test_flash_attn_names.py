"""The drop-ins that attend to whole contexts: flash-attn's, and FlashMLA's dense form."""

import pytest
import torch

import triton_attn_unfused as attn
from testkit.buffers import assert_same_bits, spread_past_int32
from testkit.examples import map_tensors
from testkit.paged_attention import exact, exact_attention, paged_batch
from triton_attn_unfused._flash_attn import flash_attn_op
from triton_attn_unfused._runtime import operation
from triton_attn_unfused.compat import flash_mla, sglang
from triton_attn_unfused.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

pytestmark = pytest.mark.usefixtures("each_kernel")


@pytest.fixture
def _each_back_end(backend, monkeypatch):
    """Drop-ins take `auto`."""
    monkeypatch.setattr(operation, "uses_triton", lambda *arguments: backend == "triton")
    for each in operation.operations:
        monkeypatch.setattr(each, "planners", ())
        monkeypatch.setattr(each, "_recent", ())


def assert_close(out, lse, expected):
    torch.testing.assert_close(out.double(), expected[0], atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(
        lse.double(), expected[1].masked_fill(expected[1].isinf(), torch.inf), atol=1e-4, rtol=1e-4
    )


def attend(q, k, v, **options):
    return exact_attention(q, k, v, torch.ones(len(k), dtype=torch.bool, device=q.device), len(k) - len(q), **options)


@pytest.mark.usefixtures("_each_back_end")
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"softmax_scale": 0.1}, {"causal": False, "scale": 0.1}),
        ({"causal": True, "window_size": (4, 9), "softcap": 3.0}, {"window": 5, "softcap": 3.0}),
        ({"window_size": (4, 2)}, {"window": 7, "lookahead": 2}),
        ({"window_size": (4, -1)}, {"window": 105, "lookahead": 100}),
    ],
    ids=str,
)
def test_varlen(theirs, ours, place):
    """The second request has more queries than keys, and NaN follows the last one's."""
    q, (k, v) = place(torch.randn(23, 2, 64).half()), place(torch.randn(2, 50, 1, 64).half())
    k[45:] = v[45:] = torch.nan
    totals, slopes = place(torch.tensor([[0, 3, 23], [0, 33, 45]]).int()), place(torch.rand(2, 2))
    out, lse, probs = flash_attn_varlen_func(
        q, k, v, *totals, 20, 33, **theirs, alibi_slopes=slopes, return_attn_probs=True
    )
    for queries, keys, alibi in zip((slice(3), slice(3, 23)), (slice(33), slice(33, 45)), slopes, strict=True):
        assert_close(out[queries], lse.T[queries], attend(q[queries], k[keys], v[keys], alibi=alibi, **ours))
    assert not probs.numel()


def test_varlen_with_a_block_table(place):
    arguments = map_tensors(paged_batch([(3, 40), (18, 18)], dim=64), lambda name, tensor: place(tensor))
    q, k, v, table, _, totals = arguments.values()
    out = flash_attn_varlen_func(
        q, k, v, totals, place(torch.tensor([0, 40, 58]).int()), 18, 40, causal=True, block_table=table
    )
    torch.testing.assert_close(out.double(), exact(**arguments)[0], atol=2e-3, rtol=2e-3)


@pytest.mark.usefixtures("_each_back_end")
@pytest.mark.parametrize("rows", [None, [2, 0]])
@pytest.mark.parametrize("layout", ["contiguous", "stepped"])
def test_kvcache_appends_and_attends(rows, layout, place):
    q, (k, v) = place(torch.randn(2, 3, 4, 64).half()), place(torch.randn(2, 2, 3, 2, 64).half(), layout)
    caches, lengths, starts = place(torch.randn(2, 3, 20, 2, 64).half(), layout), [5, 17], [0, 4]
    expected = caches.clone()
    options = {"cache_batch_idx": rows and place(torch.tensor(rows)), "cache_leftpad": place(torch.tensor(starts))}
    out, lse = flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        cache_seqlens=place(torch.tensor(lengths), layout),
        causal=True,
        return_softmax_lse=True,
        **options,
    )
    for request, (row, start, length) in enumerate(zip(rows or [0, 1], starts, lengths, strict=True)):
        expected[0, row, length : length + 3], expected[1, row, length : length + 3] = k[request], v[request]
        assert_close(out[request], lse[request].T, attend(q[request], *expected[:, row, start : length + 3]))
    assert_same_bits(caches, expected)


@pytest.mark.usefixtures("_each_back_end")
def test_kvcache_skips_writes_to_bad_pages_and_past_the_table(place):
    caches, new = place(torch.zeros(2, 4, 2, 1, 16)), place(torch.ones(4, 3, 1, 16))
    table, lengths = place(torch.tensor([[3, -1], [9, 1], [0, 0], [2, 2]])), place(torch.tensor([1, 3, 2**32, -2]))
    out = flash_attn_with_kvcache(new, *caches, new, 2 * new, cache_seqlens=lengths, block_table=table)
    assert caches[..., 0, 0].tolist() == [[[0, 0], [0, size], [size, 0], [0, size]] for size in (1, 2)]
    assert out.isfinite().all()


@pytest.mark.usefixtures("_each_back_end")
def test_kvcache_takes_a_bad_row_as_padding(place):
    caches, new = place(torch.zeros(2, 2, 3, 1, 16)), place(torch.ones(3, 1, 1, 16))
    out = flash_attn_with_kvcache(
        new, *caches, new, new, cache_seqlens=0, cache_batch_idx=place(torch.tensor([2, 1, -1]))
    )
    assert out[:, 0, 0, 0].tolist() == [0, 1, 0]
    assert caches[1, :, :, 0, 0].tolist() == [[0, 0, 0], [1, 0, 0]]


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "axis"),
    [*(("k", axis) for axis in range(4)), ("k_cache", 0), ("k_cache", 2), ("alibi_slopes", 0), ("block_table", 1)],
)
def test_kvcache_with_offsets_past_int32(name, axis, device):
    given = {each: torch.randn(3, 3, 3, 12, device=device) for each in ("q", "k_cache", "v_cache", "k", "v")}
    given |= {"alibi_slopes": torch.rand(3, 3, device=device), "cache_seqlens": 0}
    if name == "block_table":
        given |= {each: torch.zeros(9, 1, 3, 12, device=device) for each in ("k_cache", "v_cache")}
        given[name] = torch.arange(9, device=device).view(3, 3).int()
    spread = map_tensors(given, lambda name, tensor: tensor.clone()) | {
        name: spread_past_int32(given[name], axis, device)
    }
    torch.testing.assert_close(flash_attn_with_kvcache(**spread), flash_attn_with_kvcache(**given))
    assert_same_bits(spread["k_cache"], given["k_cache"])


@pytest.mark.parametrize("length", [None, 7])
def test_kvcache_with_one_length_for_all(length, place):
    q, (k, v) = place(torch.randn(2, 1, 2, 16).half()), place(torch.randn(2, 2, 9, 1, 16).half())
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, num_splits=1)
    torch.testing.assert_close(out, attn.reference.attention(q, k[:, :length], v[:, :length]), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rotary_cos": torch.ones(9, 8)}, ValueError, "rotary_cos must be None"),
        ({"cache_seqlens": None}, ValueError, "k must be None without cache_seqlens"),
        ({"cache_seqlens": torch.zeros(2)}, TypeError, "cache_seqlens must be torch.int32"),
        ({"cache_leftpad": torch.zeros(3).int()}, ValueError, r"cache_leftpad must have shape \[2\]"),
        ({"v": None}, TypeError, "v must be a torch.Tensor"),
        ({"k": torch.ones(2, 1, 2, 16)}, ValueError, r"k must have shape \[2, 1, 1, 16\]"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes must have shape"),
        ({"softcap": torch.nan}, ValueError, "softcap must be finite"),
        ({"num_splits": "1"}, TypeError, "num_splits must be an int"),
        ({"window_size": 3}, TypeError, "window_size must be a pair"),
        ({"softmax_scale": "1"}, TypeError, "softmax_scale must be a float"),
        ({"block_table": torch.zeros(1, 1).int()}, ValueError, "block_table must have a row for each"),
    ],
)
def test_kvcache_refuses_before_it_writes(changes, error, message):
    caches, new = torch.zeros(2, 2, 9, 1, 16), torch.ones(2, 1, 1, 16)
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(new, *caches, **{"k": new, "v": new, "cache_seqlens": 3} | changes)
    assert not caches.any()


def test_varlen_is_for_inference(device):
    q, totals = torch.ones(2, 1, 16, device=device, requires_grad=True), torch.tensor([0, 2], device=device)
    with pytest.raises(ValueError, match="dropout_p must be 0"):
        flash_attn_varlen_func(q, q, q, totals, totals, 2, 2, 0.1)
    with pytest.raises(RuntimeError, match=r"^a call to triton_attn_unfused cannot.*train with triton_attn_unfused"):
        flash_attn_varlen_func(q, q, q, totals, totals, 2, 2).sum().backward()


def test_a_wrong_number_of_queries_is_refused(device):
    cache, ends = torch.ones(3, 4, 1, 16, device=device), torch.ones(3, dtype=torch.int32, device=device)
    options = None, False, None, 0, None, None, False
    with pytest.raises(ValueError, match=r"q must have 6 queries, 2 for each of the 3 requests, got 4$"):
        flash_attn_op(cache[0], cache, cache, None, ends, None, 2, True, None, *options, None, "auto")


def test_they_compile_whole(place, trace):
    q, totals = place(torch.randn(2, 2, 1, 16)), place(torch.tensor([0, 1, 4]).int())

    def both(caches):
        packed = flash_attn_varlen_func(*[q.flatten(0, 1)] * 3, totals, totals, 3, 3, window_size=(1, 1))
        return packed, flash_attn_with_kvcache(q, *caches, q, q, cache_seqlens=totals[:2], causal=True), caches

    found, expected = (function([place(torch.ones(2, 5, 1, 16)) for _ in range(2)]) for function in (trace(both), both))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(("module", "seq", "causal"), [(flash_mla, 2, True), (sglang, 3, False)])
def test_dense_flash_mla(module, seq, causal, place):
    arguments = map_tensors(
        paged_batch([(seq, 70), (seq, 0)], 3, 1, 576, page_size=64), lambda name, tensor: place(tensor)
    )
    q, cache, _, table, lengths, _ = arguments.values()
    out, lse = module.flash_mla_with_kvcache(
        q.view(2, seq, 3, 576), cache, table, lengths, 512, *module.get_mla_metadata(), causal=causal
    )
    assert (out.shape, lse.shape) == ((2, seq, 3, 512), (2, 3, seq))
    assert_close(
        out.flatten(0, 1), lse.mT.flatten(0, 1), exact(**arguments | {"v_cache": cache[..., :512]}, causal=causal)
    )
    with pytest.raises(ValueError, match="attn_sink must be None without indices"):
        module.flash_mla_with_kvcache(q[None], cache, table, lengths, 512, None, attn_sink=q[0, :, 0])


@pytest.mark.compiler
@pytest.mark.parametrize("call", ["varlen", "kvcache", "appending"])
def test_after_precompile_no_smaller_call_needs_a_kernel(call, offline):
    """Nor does a cache of another length."""

    def arguments(batch, seq):
        q, lengths = torch.zeros(batch, seq, 4, 64).half(), torch.zeros(batch + 1).int()
        if call == "varlen":
            return flash_attn_varlen_func, *[q.flatten(0, 1)] * 3, lengths, lengths, seq, seq
        caches, new = torch.zeros(2, batch, 7 * seq, 4, 64).half(), q if call == "appending" else None
        return flash_attn_with_kvcache, q, *caches, new, new, None, None, lengths[:batch]

    driver = offline(compiling=False)
    attn.precompile(*arguments(40, 50))
    driver.looked_up.clear()
    for function, *given in (arguments(batch, seq) for batch in (1, 2, 16, 39) for seq in (2, 3, 16, 17, 50)):
        function(*given)
    assert driver.launches
    assert not driver.looked_up
