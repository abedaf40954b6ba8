"""`paged_attention` and `paged_key_mass`, against float64."""

import pytest
import torch

import triton_attn_unfused as attn
from testkit.buffers import assert_same_bits, with_peak_memory
from testkit.examples import map_tensors, to_device
from testkit.paged_attention import assert_attends, exact, paged_batch
from testkit.sparse_attention import formatted_cache
from triton_attn_unfused._runtime.row_formats import FORMATS

pytestmark = pytest.mark.usefixtures("each_kernel")

MIXED = [(1, 300), (3, 17), (0, 5), (35, 35), (20, 150)]  # decode, drafts, nothing, a prompt and a chunk
FEW_AND_MANY = [(1, 70), (18, 40)]


def on_gpu(*values):
    return pytest.param(*values, marks=[pytest.mark.gpu, pytest.mark.racecheck])


@pytest.fixture
def batch(place):
    return lambda *arguments, **sizes: map_tensors(paged_batch(*arguments, **sizes), lambda name, tensor: place(tensor))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "v_dim", "page_size", "dtype"),
    [
        (2, 1, 16, 16, 1, torch.float32),
        (6, 2, 80, 24, 7, torch.float16),
        on_gpu(8, 2, 128, 128, 16, torch.bfloat16),
        on_gpu(9, 3, 64, 64, 48, torch.float16),
        on_gpu(20, 1, 96, 96, 1, torch.float16),
        on_gpu(4, 4, 192, 128, 256, torch.bfloat16),
        on_gpu(4, 2, 256, 256, 64, torch.float16),
    ],
    ids=str,
)
def test_a_mixed_batch(heads, kv_heads, dim, v_dim, page_size, dtype, batch, backend):
    assert_attends(batch(MIXED, heads, kv_heads, dim, v_dim, page_size, dtype), backend)


@pytest.mark.parametrize("options", [{"causal": False, "scale": -0.2}, {"window": 9, "softcap": 3.0}], ids=str)
def test_logit_options(options, batch, backend, place):
    per_head = {"alibi": place(torch.rand(2) / 8, "stepped"), "sinks": place(torch.tensor([-1.0, 4.0]), "stepped")}
    assert_attends(batch(FEW_AND_MANY, dim=64), backend, **options, **per_head)


@pytest.mark.parametrize(
    "requests", [[(1, 1100), (1, 3)], [(17, 1100)], on_gpu([(1, 40), (150, 3000), (2, 9000)])], ids=str
)
def test_long_contexts_are_split_and_merged(requests, batch, place):
    assert_attends(batch(requests, dim=64), "triton", with_mass=len(requests) > 1, sinks=place(torch.randn(2) + 8))


def test_more_requests_than_the_schedule_reads_at_once(batch, monkeypatch):
    monkeypatch.setattr("triton_attn_unfused._kernels.paged.tiles.schedule_block", lambda requests: (4, 4))
    monkeypatch.setattr("triton_attn_unfused._kernels.paged.tiles.SCHEDULE_TASKS", 4)
    assert_attends(batch([(1, 260), (0, 9), (2, 4), (1, 1), (18, 20), (1, 270), (1, 9)], heads=1, dim=8), "triton")


@pytest.mark.parametrize(
    ("heads", "format"), [(3, None), (3, "v32"), on_gpu(128, None), *(on_gpu(16, format) for format in FORMATS)]
)
def test_mla(heads, format, batch, backend, place):
    arguments, stored = (
        batch(
            [(1, 1300 if heads > 3 else 70), (6, 20), (2, 0)],
            heads,
            1,
            FORMATS[format or "v32"].dim,
            dtype=torch.bfloat16,
        ),
        None,
    )
    if format:
        is_unused = arguments["k_cache"][..., 0, 0].isnan()
        cache, keys = map(place, formatted_cache(format, *is_unused.shape, half_nan=False))
        cache[0] = 0xFF
        if not FORMATS[format].split:
            cache[is_unused] = 0xFF
        arguments["k_cache"], stored = (
            keys.view_as(arguments["k_cache"]),
            {"k_cache": cache, "v_cache": cache, "format": format},
        )
    assert_attends(arguments | {"v_cache": arguments["k_cache"][..., :512]}, backend, stored)


@pytest.mark.parametrize(
    ("dim", "kv_heads", "held", "dtype"),
    [
        (16, 2, torch.float8_e4m3fn, torch.float16),
        on_gpu(128, 2, torch.float8_e4m3fn, torch.bfloat16),
        on_gpu(128, 2, torch.float8_e5m2, torch.float16),
        on_gpu(64, 2, torch.float8_e4m3fnuz, torch.float16),
        on_gpu(256, 2, torch.float8_e4m3fn, torch.bfloat16),
        on_gpu(576, 1, torch.float8_e4m3fn, torch.float16),
    ],
    ids=str,
)
def test_scaled_fp8_in_head_major_bytes(dim, kv_heads, held, dtype, batch, backend, place):
    arguments = batch([(1, 300), (18, 140)], 2 * kv_heads, kv_heads, dim, dtype=dtype)
    stored = {"k_scale": place(torch.tensor([0.5, 0.25][:kv_heads])), "v_scale": 0.75, "cache_dtype": held}
    codes = {"k": arguments["k_cache"].to(held), "v": arguments["v_cache"].to(held)}
    for name, each in codes.items():
        stored[f"{name}_cache"] = place(each.view(torch.uint8).transpose(1, 2).contiguous()).transpose(1, 2)
    if dim == 576:
        codes["v"], stored["v_cache"] = codes["k"][..., :512], stored["k_cache"][..., :512]
    decoded = {"k_cache": codes["k"].float() * stored["k_scale"][:, None], "v_cache": codes["v"].float() * 0.75}
    assert_attends(arguments | decoded, backend, stored)


@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_v32_scales_far_from_one(size, backend, place):
    cache, keys = formatted_cache("v32_no_rope", 2, 16, half_nan=False)
    cache.view(torch.float32)[..., 128:] *= size
    q, table, length = torch.randn(1, 2, 512).bfloat16(), torch.tensor([[1, 0]]), torch.tensor([30])
    given = map(place, (q / size, cache, cache, table, length))
    out, _ = attn.paged_attention(*given, format="v32_no_rope", backend=backend)
    expected = exact(q, *[keys.view(2, 16, 1, 512)] * 2, table, length)[0]
    torch.testing.assert_close(out.cpu().double() / size, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_bad_pages_and_lengths_are_padding(dtype, batch, backend):
    """Also more queries than context, and lengths that pass the table or zero."""
    arguments = batch([(1, 48), (18, 48), (20, 5), (1, 48), (18, 48), (2, 9)], dim=64)
    table, lengths = (arguments[name].to(dtype) for name in ("page_table", "context_lens"))
    table[0, 1], table[1, 0], table[1, 1] = (
        -1,
        len(arguments["k_cache"]),
        2**32 + 1 if dtype == torch.int64 else 2**28 + 1,
    )
    lengths[3], lengths[4], lengths[5] = 2**29, 60, -7
    assert_attends(arguments | {"page_table": table[:, :3], "context_lens": lengths}, backend)


@pytest.mark.parametrize(
    ("totals", "owned"),
    [([2, 3, 5], [2, 3, 4]), ([0, 4, 0], [0, 1, 2, 3]), ([0, 99, 5], []), ([3, 1, 6], []), ([-1, 2, 4], [2, 3])],
    ids=str,
)
def test_queries_that_no_request_owns_give_zeros(totals, owned, batch, backend, place):
    arguments = batch([(3, 9), (21, 30)], dim=64) | {"cu_seqlens": place(torch.tensor(totals))}
    is_owned = torch.isin(torch.arange(24), torch.tensor(owned)).to(arguments["q"].device)
    arguments["q"][~is_owned] = torch.nan
    out, lse = attn.paged_attention(**arguments, backend=backend)
    assert torch.equal(lse[:, 0] != -torch.inf, is_owned)
    assert torch.equal(out.flatten(1).any(1), is_owned)
    assert not out.isnan().any()


def test_keys_before_every_window_are_not_read(batch, backend):
    arguments = batch([(1, 70), (18, 70)], dim=64, page_size=1)
    expected = exact(**arguments, window=20)[0]
    for row, gone in zip(arguments["page_table"], (50, 33), strict=True):
        arguments["k_cache"][row[:gone]] = arguments["v_cache"][row[:gone]] = torch.nan
    out, _ = attn.paged_attention(**arguments, window=20, backend=backend)
    torch.testing.assert_close(out.double(), expected, atol=2e-3, rtol=2e-3)


def test_huge_logits_do_not_overflow(batch, backend):
    arguments = batch([(1, 300), (18, 18)], dim=64)
    arguments["q"].fill_(65504), arguments["k_cache"].fill_(65504), arguments["v_cache"].fill_(3)
    assert (attn.paged_attention(**arguments, backend=backend)[0] == 3).all()


@pytest.mark.parametrize(
    ("dim", "dtype", "length"),
    [(64, torch.float16, 90), on_gpu(128, torch.bfloat16, 1500), on_gpu(576, torch.float16, 700)],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"window": 70, "softcap": 9.0}], ids=str)
@pytest.mark.usefixtures("_row_by_row")
def test_batch_invariance_holds_however_a_prompt_is_chunked(dim, dtype, length, options, batch, backend, place):
    arguments = batch([(length, length), (1, 1100)], 2, 1, dim, dtype=dtype) | options
    arguments |= {"batch_invariant": True, "backend": backend, "alibi": place(torch.rand(2) / 64) if options else None}
    if dim == 576:
        arguments["v_cache"] = arguments["k_cache"][..., :512]
    whole = attn.paged_attention(**arguments)
    for start, end in [(0, 7), (7, length - 1), (length - 1, length)]:
        lengths, totals = (
            place(torch.tensor([end])),
            None if end - start == 1 else place(torch.tensor([0, end - start])),
        )
        chunk = attn.paged_attention(
            **arguments | {"q": arguments["q"][start:end], "context_lens": lengths, "cu_seqlens": totals}
        )
        for part, all_of_it in zip(chunk, whole, strict=True):
            assert_same_bits(part, all_of_it[start:end])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"page_table": (1, 3)}, "page_table must have a row for each of the 2 requests, got 1"),
        ({"page_table": (2, 2**26 + 1)}, "page_table times the page size must have a length of at most"),
        ({"cu_seqlens": (2,)}, "cu_seqlens must have one entry more than the 2 context lengths"),
        ({"cu_seqlens": None}, r"context_lens must have shape \[5\]"),
        ({"window": 3, "causal": False}, "window must come with causal=True"),
    ],
)
def test_refusals(change, message, batch, backend, device):
    zero = torch.zeros((), dtype=torch.int32, device=device)
    change = {name: zero.expand(value) if isinstance(value, tuple) else value for name, value in change.items()}
    with pytest.raises(ValueError, match=message):
        attn.paged_attention(**batch([(2, 9), (3, 3)]) | change, backend=backend)


def test_a_cache_of_bytes_is_told_how_to_be_read_as_fp8(batch, backend):
    arguments = batch([(1, 3)])
    with pytest.raises(ValueError, match="or cache_dtype and k_scale must describe its fp8 values"):
        attn.paged_attention(**arguments | {"k_cache": arguments["k_cache"].byte()}, backend=backend)


@pytest.mark.gpu
@pytest.mark.allocator
@pytest.mark.parametrize("is_packed", [False, True])
def test_one_graph_serves_growing_and_uneven_contexts(is_packed, device):
    arguments = to_device(paged_batch([(40 if is_packed else 1, 9000)] * 6, 8, 2, 128, dtype=torch.bfloat16), device)
    attn.precompile(attn.paged_attention, **arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = attn.paged_attention(**arguments)
    for longest in (1, 100, 1000, 9000):
        arguments["context_lens"].random_(longest + 1)
        if is_packed:
            arguments["cu_seqlens"][1:-1] = torch.tensor([1, 2, 5, 5 + longest % 97, 200])
        graph.replay()
        torch.testing.assert_close(out.double(), exact(**arguments)[0], atol=1.6e-2, rtol=1.6e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "requests",
    [[(1, 1 + n * 7919 % 6000) for n in range(300)], [(1500, 1500), (1, 20000), (700, 4000), *[(4, 900)] * 40]],
    ids=["decode", "mixed"],
)
def test_batches_that_fill_the_gpu(requests, device):
    arguments = to_device(paged_batch(requests, 16, 4, 128, dtype=torch.bfloat16), device)
    assert_attends(arguments)


@pytest.mark.gpu
def test_70000_requests(device):
    values = torch.randn(70000, 1, 1, 16, device=device).half()
    table, ones = torch.arange(70000, device=device).flip(0)[:, None], torch.ones(70000, device=device).int()
    for totals in (None, torch.arange(70001, device=device)):
        out, _ = attn.paged_attention(values[:, 0], values, values, table, ones, cu_seqlens=totals)
        assert torch.equal(out, values[:, 0].flip(0))


@pytest.mark.gpu
@pytest.mark.allocator
def test_the_key_mass_of_65536_tokens_takes_linear_memory(device):
    arguments = to_device(paged_batch([(65536, 65536)], dim=64), device)
    del arguments["v_cache"]
    mass, peak = with_peak_memory(lambda: attn.paged_key_mass(**arguments))
    assert peak < 2**24
    torch.testing.assert_close(mass.sum(2), torch.full((1, 2), 65536.0, device=device), atol=0, rtol=1e-4)
