import itertools

import pytest
import torch

import kv_copy
from kv_copy import compat
from testkit.buffers import as_bytes, assert_same_bits
from testkit.fp8 import divided, nearest_fp8

FLOATS = [torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_colossalai_casts_among_floats(source, target, place):
    src, expected = torch.randn(2, 3, 80).to(source), torch.zeros(5, 3, 80, dtype=target)
    cache = place(expected)
    compat.copy_kv_cache_to_dest(k_ptr=place(src), dest_index_ptr=place(torch.tensor([4, 1])), out=cache)
    expected[[4, 1]] = src.to(target)
    assert_same_bits(cache, expected)


def test_other_casts_are_refused(device):
    cache, slots = torch.zeros(2, 1, 4, dtype=torch.float16, device=device), torch.tensor([0], device=device)
    with pytest.raises(TypeError, match=r"k_ptr must be .* got torch\.int8"):
        compat.copy_kv_cache_to_dest(cache.to(torch.int8), slots, cache)
    with pytest.raises(TypeError, match=r"K must be .* got torch\.float32"):
        compat.destindex_copy_kv(cache.float(), slots, cache)


def test_lightllm(place):
    cache = place(torch.zeros(3, 2, 4))
    compat.destindex_copy_kv(K=place(torch.ones(2, 2, 4)), DestLoc=place(torch.tensor([2, -1])), Out=cache)
    assert cache.sum((1, 2)).tolist() == [0, 0, 8]


@pytest.mark.parametrize("function", [compat.copy_kv_cache_to_dest, compat.destindex_copy_kv])
def test_traces(function, device, trace):
    cache = torch.zeros(3, 2, 4, device=device)
    trace(function)(torch.ones(1, 2, 4, device=device), torch.tensor([1], device=device), cache)
    assert cache.sum((1, 2)).tolist() == [0, 8, 0]


@pytest.mark.parametrize(
    ("name", "cache_dtype", "held"),
    [
        ("auto", torch.bfloat16, None),
        ("bfloat16", torch.bfloat16, None),
        ("fp8", torch.uint8, torch.float8_e4m3fn),
        ("fp8_e4m3", torch.float8_e4m3fnuz, torch.float8_e4m3fnuz),
        ("fp8_e5m2", torch.uint8, torch.float8_e5m2),
    ],
    ids=str,
)
@pytest.mark.parametrize("compiled", [False, True])
def test_vllm(name, cache_dtype, held, compiled, place, trace):
    def step(key, value, key_cache, value_cache, kv_cache, slots, k_scale, v_scale):
        compat.reshape_and_cache_flash(key, value, key_cache, value_cache, slots, name, k_scale, v_scale)
        compat.concat_and_cache_mla(key[:, 0], value[:, 0], kv_cache, slots, kv_cache_dtype=name, scale=k_scale)

    key, value = torch.randn(2, 3, 2, 8, dtype=torch.bfloat16)  # a row more than there are slots
    caches = [place(torch.zeros(2, 2, *row).to(cache_dtype)) for row in ((2, 8), (2, 8), (16,))]
    scales = place(torch.tensor(0.5)), place(torch.tensor([0.25, 3.0]))
    (trace(step) if compiled else step)(place(key), place(value), *caches, place(torch.tensor([3, -1])), *scales)
    rows = key[0], value[0], torch.cat([key[0, 0], value[0, 0]])
    for cache, row, scale in zip(caches, rows, (0.5, [[0.25], [3.0]], 0.5), strict=True):
        expected = row if held is None else nearest_fp8(divided(row, scale), held)
        assert_same_bits(as_bytes(cache[1, 1]), as_bytes(expected))
        assert not as_bytes(cache.flatten(0, 1)[:3]).any()


def test_vllms_skip_scale_and_656_byte_rows(place):
    parts, slots, scale = (
        place(torch.full((1, 576), 320.0)).split(512, 1),
        place(torch.tensor([0])),
        place(torch.tensor(2.0)),
    )
    plain, packed = (place(torch.zeros(1, 1, width, dtype=torch.uint8)) for width in (576, 656))
    compat.concat_and_cache_mla(*parts, plain, slots, "fp8", scale, skip_scale=True)
    compat.concat_and_cache_mla(*parts, packed, slots, "fp8_ds_mla", scale)
    assert plain.unique().tolist() == [0x7A]
    assert kv_copy.gather_mla_fp8(packed, slots, paged=True).unique().tolist() == [320]
    assert packed[0, 0, 512:528].view(torch.float32).tolist() == [1] * 4  # 320 / 448, rounded up to a power of two


@pytest.mark.parametrize(("value", "code"), [(0.001, 0x50), (0, 0)])
@pytest.mark.parametrize(("width", "rope_dim"), [(656, 64), (656, 0), (528, 0)])
def test_vllms_bytes_for_small_values_and_no_rope(value, code, width, rope_dim, place):
    cache, slots = place(torch.full((1, 1, width), 9, dtype=torch.uint8)), place(torch.tensor([0]))
    kv_c, k_pe = place(torch.full((1, 512), value).bfloat16()), place(torch.zeros(1, rope_dim).bfloat16())
    compat.vllm.concat_and_cache_mla(kv_c, k_pe, cache, slots, "fp8_ds_mla", None)
    assert cache.flatten().tolist() == [code] * 512 + [0, 0, 0, 0x39] * 4 + [0] * (width - 528)  # scales of 2^-13


@pytest.mark.parametrize(("widths", "message"), [((448, 64), "kv_c must have"), ((512, 64), "kv_cache must have")])
def test_vllms_528_byte_rows_have_no_rope(widths, message):
    cache, parts = torch.zeros(1, 1, 528, dtype=torch.uint8), (torch.ones(1, width) for width in widths)
    with pytest.raises(ValueError, match=message):
        compat.concat_and_cache_mla(*parts, cache, torch.tensor([0]), "fp8_ds_mla", None)


@pytest.mark.parametrize(
    ("name", "scale", "error", "message"),
    [
        ("nvfp4", 1.0, ValueError, "kv_cache_dtype must be one of"),
        (torch.uint8, 1.0, TypeError, "kv_cache_dtype must be a str"),
        ("float16", 1.0, TypeError, "kv_cache_dtype must describe the cache of torch.uint8"),
        ("fp8", None, TypeError, "k_scale must be given"),
        ("auto", 1.0, TypeError, "key must be torch.uint8"),
    ],
)
def test_vllms_refusals(name, scale, error, message, place):
    rows, caches = place(torch.ones(1, 1, 4)), place(torch.zeros(2, 1, 1, 1, 4, dtype=torch.uint8))
    with pytest.raises(error, match=message):
        compat.reshape_and_cache_flash(rows, rows, *caches, place(torch.tensor([0])), name, scale, scale)
    assert not caches.any()
