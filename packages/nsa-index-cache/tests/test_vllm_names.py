import pytest
import torch

from nsa_index_cache.compat import cp_gather_indexer_k_quant_cache, indexer_k_quant_and_cache
from testkit.buffers import as_bytes, assert_same_bits
from testkit.fp8 import quantized_one_by_one

FP8 = torch.float8_e4m3fn


def write_and_read(k, kv_cache, slot_mapping, scale_format, dst_k, dst_scale, block_table, cu_seq_lens):
    indexer_k_quant_and_cache(k, kv_cache, slot_mapping, quant_block_size=128, kv_cache_dtype=scale_format)
    cp_gather_indexer_k_quant_cache(kv_cache, dst_k, dst_scale, block_table, cu_seq_lens)


@pytest.mark.parametrize(
    ("scale_format", "key_dtype", "scale_dtype", "layout", "compiled"),
    [
        ("ue8m0", FP8, torch.uint8, "contiguous", False),
        ("ue8m0", FP8, torch.uint8, "contiguous", True),
        ("auto", torch.uint8, torch.uint8, "misaligned", False),
        (None, FP8, torch.float32, "stepped", False),
    ],
    ids=str,
)
def test_round_trip(scale_format, key_dtype, scale_dtype, layout, compiled, place, trace):
    k, cache = torch.randn(5, 128, dtype=torch.bfloat16), place(torch.zeros(3, 2, 132, dtype=torch.uint8))
    dst_k = place(torch.ones(5, 128).to(key_dtype), layout)
    dst_scale = place(torch.ones(5, 4 // scale_dtype.itemsize, dtype=scale_dtype), layout)
    slots, table, totals = (place(torch.tensor(each)) for each in ([4, 5, 0, 2, -1], [[2, 0], [1, 0]], [0, 3, 4]))
    function = trace(write_and_read) if compiled else write_and_read
    function(place(k), cache, slots, scale_format, dst_k, dst_scale, table, totals)
    for read, expected in zip((dst_k, dst_scale), quantized_one_by_one(k, scale_format == "ue8m0", FP8), strict=True):
        assert_same_bits(as_bytes(read[:4]), as_bytes(expected[:4]))
        assert (read[4].float() == 1).all()  # a spare row stays as it is


def test_refusals_use_vllms_names(place):
    k, cache, slots = (
        place(torch.ones(1, 128)),
        place(torch.zeros(1, 2, 132, dtype=torch.uint8)),
        place(torch.tensor([0])),
    )
    with pytest.raises(ValueError, match="quant_block_size must be k's width, 128"):
        indexer_k_quant_and_cache(k, cache, slots, 64, "ue8m0")
    with pytest.raises(ValueError, match=r"kv_cache_dtype must .* got 'mxfp8'"):
        indexer_k_quant_and_cache(k, cache, slots, 128, "mxfp8")
    with pytest.raises(TypeError, match="slot_mapping must be"):
        indexer_k_quant_and_cache(k, cache, slots.float(), 128, "ue8m0")
    with pytest.raises(ValueError, match=r"dst_scale must have shape \[1, 4\]"):
        cp_gather_indexer_k_quant_cache(cache, k.to(FP8), k.byte(), slots[None], slots)
    assert not cache.any()
