import pytest
import torch

import nsa_index_cache
from testkit.buffers import as_bytes, assert_same_bits, random_bits
from testkit.examples import hostile_indices, random_slots

FP8 = torch.float8_e4m3fn
LAYOUTS = [(1, 128), (16, 128), (64, 128), (3, 20), (4, 7), (2, 1030)]  # page_size, head_dim


def token_bytes(cache, page, offset, page_size, head_dim):
    """Views of one token's key and scale, straight from the documented layout."""
    scale = page_size * head_dim + 4 * offset
    return cache[page, offset * head_dim : (offset + 1) * head_dim], cache[page, scale : scale + 4]


def test_allocate():
    assert_same_bits(nsa_index_cache.allocate(3), torch.zeros(3, 8448, dtype=torch.uint8))
    assert nsa_index_cache.allocate(0, page_size=1, head_dim=64, device="meta").shape == (0, 68)
    for options, error, message in [
        ({"num_pages": -1}, ValueError, "num_pages must be at least 0"),
        ({"num_pages": 1.0}, TypeError, "num_pages must be an int"),
        ({"num_pages": 1, "page_size": 0}, ValueError, "page_size must be at least 1"),
        ({"num_pages": 1, "page_size": 1, "head_dim": 7}, ValueError, "multiple of 4"),
        ({"num_pages": 1, "page_size": 2**24}, ValueError, "a page must be at most"),
    ]:
        with pytest.raises(error, match=message):
            nsa_index_cache.allocate(**options)


@pytest.mark.parametrize("shape", [(2, 8448), (2, 64, 132), (2, 64, 1, 132)], ids=["sglang", "vllm", "deep_gemm"])
def test_the_bytes_of_a_page(shape, backend, place):
    cache = place(torch.zeros(shape, dtype=torch.uint8))
    keys, scales = place(torch.ones(2, 128).to(FP8)), place(torch.full((2, 1), 2.0))
    nsa_index_cache.store(cache, place(torch.tensor([65, -1])), keys, scales, backend=backend)
    expected = torch.zeros(2, 8448, dtype=torch.uint8)
    expected[1, 128:256], expected[1, 8196:8200] = 0x38, torch.tensor([0, 0, 0, 64])
    assert_same_bits(cache.flatten(1), expected)


@pytest.mark.parametrize(("page_size", "head_dim"), LAYOUTS)
@pytest.mark.parametrize("dtype", [FP8, torch.float8_e4m3fnuz], ids=str)
def test_store_against_a_loop(page_size, head_dim, dtype, backend, place):
    expected, slots = random_bits((20, page_size * (head_dim + 4)), torch.uint8), random_slots(19, 20 * page_size)
    keys, scales, cache = random_bits((19, head_dim), dtype), random_bits((19,), torch.float32), place(expected)
    skip_slot = slots[0].item()
    arguments = place(slots), place(keys), place(scales)
    nsa_index_cache.store(cache, *arguments, head_dim=head_dim, skip_slot=skip_slot, backend=backend)
    for token, slot in enumerate(slots.tolist()):
        if 0 <= slot < 20 * page_size and slot != skip_slot:
            key, scale = token_bytes(expected, *divmod(slot, page_size), page_size, head_dim)
            key[:], scale[:] = as_bytes(keys[token]), as_bytes(scales[token])
    assert_same_bits(cache, expected)


@pytest.mark.parametrize(("page_size", "head_dim"), LAYOUTS)
def test_gather_against_a_loop(page_size, head_dim, backend, place):
    cache = random_bits((9, page_size * (head_dim + 4)), torch.uint8)
    table = torch.tensor([[8, 0, 3], [1, 1, 1], [2, -1, 9], [7, 6, 5], [4, 4, 4]])
    lengths = [2 * page_size + 1, 0, 3 * page_size, 3 * page_size + 2]  # the last overruns its row
    cu_seqlens = torch.tensor([1, *lengths]).cumsum(0)
    total = cu_seqlens[-1].item() + 3
    keys, scales = torch.zeros(total, head_dim, dtype=torch.uint8), torch.zeros(total, 4, dtype=torch.uint8)
    for request, length in enumerate(lengths):
        for position in range(min(length, 3 * page_size)):
            page, row = table[request, position // page_size], cu_seqlens[request] + position
            if 0 <= page < 9:
                keys[row], scales[row] = token_bytes(cache, page, position % page_size, page_size, head_dim)
    keys, scales = keys.view(FP8), scales.view(torch.float32).flatten()

    cache, table, options = place(cache), place(table), {"head_dim": head_dim, "backend": backend}
    batch = nsa_index_cache.gather(cache, table, total, cu_seqlens=place(cu_seqlens), **options)
    first = nsa_index_cache.gather(cache, table[0], lengths[0], **options)
    for in_batch, alone, expected in zip(batch, first, (keys, scales), strict=True):
        assert_same_bits(in_batch, expected)
        assert_same_bits(alone, expected[1 : 1 + lengths[0]])


@pytest.mark.parametrize(
    ("cu_seqlens", "owned"),
    [([0], []), ([-1, 2, 3], [2]), ([0, 1, 5], [0]), ([0, 0, 0, 4], [0, 1, 2, 3]), ([2**32, 2**32 + 2], [])],
)
def test_requests_outside_the_result_are_skipped(cu_seqlens, owned, backend, place):
    cache, table = place(torch.ones(1, 8448, dtype=torch.uint8)), place(torch.zeros(3, 1, dtype=torch.int32))
    _, scales = nsa_index_cache.gather(cache, table, 4, cu_seqlens=place(torch.tensor(cu_seqlens)), backend=backend)
    assert scales.nonzero().flatten().tolist() == owned


@pytest.mark.parametrize("wanted", [(0, 1), (0,), (1,)], ids=["both", "keys", "scales"])
def test_without_fill_only_the_rows_of_requests_are_written(wanted, backend, place):
    cache, table = place(torch.ones(1, 132, dtype=torch.uint8)), place(torch.tensor([[0, -1], [0, 0]]))
    parts = place(torch.full((7, 128), 9, dtype=torch.uint8)), place(torch.full((7, 4), 9, dtype=torch.uint8))
    views = parts[0].view(FP8), parts[1].view(torch.float32)[:, 0]
    out, totals = tuple(view if i in wanted else None for i, view in enumerate(views)), place(torch.tensor([1, 4, 5]))
    nsa_index_cache.gather(cache, table, 7, cu_seqlens=totals, fill=False, out=out, backend=backend)
    for i in wanted:  # a bad page, and a position past the table, still give zeros
        assert parts[i].tolist() == [[byte] * parts[i].shape[1] for byte in (9, 1, 0, 0, 1, 9, 9)]


@pytest.mark.parametrize("requests", [31, 32, 33, 100])
def test_many_requests_some_empty_some_longer_than_a_tile(requests, backend, place):
    lengths = torch.tensor([0, 0, 1, 5, 200])[torch.randint(5, (requests,))]
    cache, table = place(random_bits((requests, 256 * 132), torch.uint8)), torch.randperm(requests)[:, None]
    arguments = cache, place(table), lengths.sum().item()
    cu_seqlens = place(torch.tensor([0, *lengths.cumsum(0)]))
    _, scales = nsa_index_cache.gather(*arguments, cu_seqlens=cu_seqlens, backend=backend)
    stored = cache[:, 256 * 128 :].view(torch.float32)
    assert_same_bits(
        scales, torch.cat([stored[page, :length] for page, length in zip(table[:, 0], lengths, strict=True)])
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_padding_is_neither_written_nor_read(dtype, backend, place):
    cache, bad = place(torch.full((2, 132), 9, dtype=torch.uint8)), place(torch.tensor(hostile_indices(2, dtype)))
    keys, scales = nsa_index_cache.gather(cache, bad.to(dtype), len(bad), backend=backend)
    assert not as_bytes(keys).any()
    assert not as_bytes(scales).any()
    nsa_index_cache.store(cache, bad.to(dtype), keys, scales, backend=backend)
    assert (cache == 9).all()


def test_either_part_may_be_left_alone(backend, place):
    cache, slots = place(torch.full((1, 132), 9, dtype=torch.uint8)), place(torch.tensor([0]))
    nsa_index_cache.store(cache, slots, None, None, backend=backend)
    nsa_index_cache.store(cache, slots, None, place(torch.tensor([2.0])), backend=backend)
    assert cache[0].tolist() == [9] * 128 + [0, 0, 0, 64]
    nsa_index_cache.store(cache, slots, place(torch.ones(1, 128).to(FP8)), None, backend=backend)
    assert cache[0].tolist() == [0x38] * 128 + [0, 0, 0, 64]
    keys, scales = nsa_index_cache.gather(cache, slots, 1, out=(None, place(torch.zeros(1))), backend=backend)
    assert (keys, scales.tolist()) == (None, [2.0])


def test_a_cache_with_no_pages(backend, device):
    cache, table = nsa_index_cache.allocate(0, device=device), torch.tensor([0], device=device)
    keys, scales = nsa_index_cache.gather(cache, table, 1, backend=backend)
    nsa_index_cache.store(cache, table, keys, scales, backend=backend)
    assert scales.tolist() == [0]


@pytest.mark.large
def test_page_whose_offset_passes_int32(backend, device):
    cache, page = torch.empty(254202, 8448, dtype=torch.uint8, device=device), random_bits((8448,), torch.uint8)
    cache[-1] = page
    table = torch.tensor([254201], dtype=torch.int32, device=device)
    keys, scales = nsa_index_cache.gather(cache, table, 64, backend=backend)
    assert_same_bits(torch.cat([as_bytes(keys), as_bytes(scales)]), page)
    cache[-1] = 0
    slots = table * 64 + torch.arange(64, dtype=torch.int32, device=device)
    nsa_index_cache.store(cache, slots, keys, scales, backend=backend)
    assert_same_bits(cache[-1], page)


def test_strided_totals_of_more_requests_than_one_tile_holds(place):
    cache, table = place(random_bits((7, 132), torch.uint8)), place(torch.randint(7, (200, 3)))
    totals = place(3 * torch.arange(201), "stepped")
    found, expected = (
        nsa_index_cache.gather(cache, table, 600, cu_seqlens=totals, backend=backend) for backend in ("triton", "torch")
    )
    for pair in zip(found, expected, strict=True):
        assert_same_bits(*pair)


def test_65536_sequences(backend, device):
    cache, table = random_bits((7, 8), torch.uint8).to(device), torch.randint(7, (65536, 1), device=device)
    cu_seqlens = torch.arange(65537, device=device)
    keys, scales = nsa_index_cache.gather(cache, table, 65536, cu_seqlens=cu_seqlens, head_dim=4, backend=backend)
    assert_same_bits(torch.cat([keys.view(torch.uint8), scales[:, None].view(torch.uint8)], 1), cache[table[:, 0]])


@pytest.mark.gpu
@pytest.mark.large
def test_20_million_tokens(device):
    cache, table = random_bits((7, 8448), torch.uint8).to(device), torch.randint(7, (312500,), device=device)
    keys, scales = nsa_index_cache.gather(cache, table, 20_000_000)
    assert torch.equal(keys.view(torch.int64).view(312500, -1), cache[:, :8192].view(torch.int64)[table])
    assert torch.equal(scales.view(torch.uint8).view(312500, -1), cache[:, 8192:][table])


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda buffer: buffer[:260].view(2, 130), "each of 132 bytes"),
        (lambda buffer: buffer[:256].view(2, 1, 128), r"\[pages, page_size, 132\]"),
        (lambda buffer: buffer[:528].view(2, 1, 2, 132), r"\[pages, page_size, 1, 132\]"),
        (lambda buffer: buffer[:528].view(1, 2, 2, 132)[:, :, :1], "contiguous pages"),
        (lambda buffer: buffer[:528].view(2, 264)[:, ::2], "contiguous pages"),
        (lambda buffer: buffer[:268].view(2, 134)[:, :132], "multiple of 4 bytes apart"),
        (lambda buffer: buffer[1:265].view(2, 132), "4-byte boundary"),
    ],
)
def test_caches_of_another_layout_are_refused(view, message, backend, device):
    buffer, slots = torch.zeros(600, dtype=torch.uint8, device=device), torch.tensor([0], device=device)
    with pytest.raises(ValueError, match=message):
        nsa_index_cache.store(view(buffer), slots, None, torch.ones(1, device=device), backend=backend)
    assert not buffer.any()


@pytest.mark.parametrize(
    ("table", "num_tokens", "totals", "message"),
    [
        ([0], 65, None, "num_tokens must be at most the 64 that page_table covers, got 65"),
        ([0], -1, None, "num_tokens must be at least 0"),
        ([[0]], 1, None, "without cu_seqlens"),
        ([0], 1, [0, 1], "with cu_seqlens"),
        ([[0]], 2, [0, 1, 2], "cu_seqlens must have at most 2 entries"),
    ],
)
def test_tables_that_do_not_fit_are_refused(table, num_tokens, totals, message, backend, device):
    cache, cu_seqlens = nsa_index_cache.allocate(1, device=device), totals and torch.tensor(totals, device=device)
    with pytest.raises(ValueError, match=message):
        nsa_index_cache.gather(
            cache, torch.tensor(table, device=device), num_tokens, cu_seqlens=cu_seqlens, backend=backend
        )
