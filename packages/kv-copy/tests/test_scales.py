import pytest
import torch

import kv_copy
from kv_copy._runtime.fp8 import FP8_DTYPES
from testkit.buffers import as_bytes, assert_same_bits
from testkit.fp8 import awkward_rows, divided, every_value, nearest_fp8

FP8 = torch.float8_e4m3fn
SCALES = {
    "float": lambda: 0.37,
    "int": lambda: 3,
    "0-D": lambda: torch.tensor(0.37),
    "one value": lambda: torch.tensor([0.37], dtype=torch.bfloat16),
    "per head": lambda: torch.tensor([0.37, 5.0]),
}


def per_head(scale):
    return torch.as_tensor(scale).float().reshape(-1, 1)


@pytest.mark.parametrize(
    ("kind", "dtype", "source"),
    list(zip(SCALES, [*FP8_DTYPES, FP8], [torch.float16, torch.float32, *[torch.bfloat16] * 3], strict=True)),
    ids=str,
)
def test_a_write_divides_rounds_and_saturates(kind, dtype, source, backend, place):
    src, scale = awkward_rows(2 * 48, source).view(-1, 2, 48), SCALES[kind]()
    cache, given = place(torch.zeros(src.shape).to(dtype)), place(scale) if torch.is_tensor(scale) else scale
    kv_copy.scatter(cache, place(torch.arange(len(src))), place(src), scale=given, backend=backend)
    assert_same_bits(cache, nearest_fp8(divided(src, per_head(scale)), dtype))


@pytest.mark.parametrize(
    ("kind", "dtype", "result"),
    list(zip(SCALES, [*FP8_DTYPES, FP8], [torch.float16, *[torch.float32] * 3, torch.bfloat16], strict=True)),
    ids=str,
)
def test_a_read_multiplies_every_value(kind, dtype, result, backend, place):
    cache, scale = every_value(dtype).repeat(1, 2, 1), SCALES[kind]()
    given = place(scale) if torch.is_tensor(scale) else scale
    rows = kv_copy.gather(place(cache), place(torch.tensor([0, -1])), scale=given, dtype=result, backend=backend).cpu()
    expected = (cache[0].float() * per_head(scale)).to(result)
    assert torch.equal(rows[0].isnan(), expected.isnan())
    assert_same_bits(rows[0][~expected.isnan()], expected[~expected.isnan()])
    assert not as_bytes(rows[1]).any()


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2], ids=str)
def test_quotients_next_to_a_tie_round_as_true_division_does(dtype, backend, device):
    values = every_value(dtype)[:124].float()
    heads = 2**12 if device.type == "cuda" else 16
    extremes = torch.tensor([0, -0.0, -3, 1e-45, 1e-39, 3e38, torch.inf, torch.nan])
    scale = torch.cat([2 ** torch.empty(heads).uniform_(-126, 110), extremes])
    ties = ((values[:-1] + values[1:]) / 2 * scale[:, None]).view(torch.int32)
    src = (ties + torch.arange(-2, 3, dtype=torch.int32)[:, None, None]).view(torch.float32)
    src[..., :4] = torch.tensor([0, -0.0, 1, torch.inf])
    cache, slots = torch.zeros(src.shape, device=device).to(dtype), torch.arange(5, device=device)
    kv_copy.scatter(cache, slots, src.to(device), scale=scale.to(device), backend=backend)
    assert_same_bits(cache, nearest_fp8(divided(src, scale[:, None]), dtype))


def test_each_call_uses_its_own_float_scale(backend, place):
    cache, slots, src = place(torch.zeros(1, 4).to(FP8)), place(torch.tensor([0])), place(torch.full((1, 4), 12.0))
    for scale in (1.0, 4.0, 0.5):
        kv_copy.scatter(cache, slots, src, scale=scale, backend=backend)
        assert cache.float().unique().item() == 12 / scale
        assert kv_copy.gather(cache, slots, scale=scale, dtype=torch.float32, backend=backend).unique().item() == 12


def test_padding_reads_as_zeros_whatever_the_scale(backend, place):
    cache, scale = place(torch.ones(1, 2, 4).to(FP8)), place(torch.tensor([-1, torch.nan]))
    rows = kv_copy.gather(cache, place(torch.tensor([1])), scale=scale, dtype=torch.float32, backend=backend)
    assert not as_bytes(rows).any()


@pytest.mark.parametrize(
    ("v_dtype", "v_scale", "error", "message"),
    [
        (FP8, None, TypeError, "v_scale must be given to write torch.float32 to a cache of torch.float8_e4m3fn"),
        (FP8, torch.ones(3), ValueError, r"v_scale must have shape \[\] or \[1\] or \[2\], got \[3\]"),
        (FP8, torch.ones(2, 8), ValueError, "v_scale must have shape"),
        (FP8, True, TypeError, "v_scale must be a float or a torch.Tensor"),
        *[(FP8, scale, ValueError, "v_scale must be positive") for scale in (0.0, -1, torch.nan, torch.inf, 1e-50)],
        (torch.float32, 1.0, TypeError, "v_scale must be None unless the cache is fp8"),
        (torch.uint8, 1.0, TypeError, "pass cache_dtype"),
    ],
)
def test_a_bad_scale_writes_to_neither_cache(v_dtype, v_scale, error, message, backend, device):
    k_cache, v_cache = (torch.zeros(4, 2, 8, device=device).to(dtype) for dtype in (FP8, v_dtype))
    slots, rows = torch.tensor([0], device=device), torch.ones(1, 2, 8, device=device)
    v_scale = v_scale.to(device) if torch.is_tensor(v_scale) else v_scale
    kv_copy.scatter_kv(k_cache.clone(), k_cache.clone(), slots, rows, rows, k_scale=1.0, v_scale=1.0, backend=backend)
    with pytest.raises(error, match=message):
        kv_copy.scatter_kv(k_cache, v_cache, slots, rows, rows, k_scale=1.0, v_scale=v_scale, backend=backend)
    assert not as_bytes(k_cache).any()
    assert not as_bytes(v_cache).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 1.0}, "dtype must be torch.float16 or .* got None"),
        ({"dtype": torch.bfloat16}, "scale must be given to read torch.bfloat16"),
        ({"dtype": torch.int8}, "dtype must be torch.float8_e4m3fn"),
        ({"cache_dtype": torch.float8_e5m2}, "cache must be torch.float8_e5m2 or torch.uint8"),
    ],
)
def test_a_read_needs_a_scale_and_a_dtype_together(options, message, backend, device):
    cache, slots = torch.zeros(4, 8, device=device).to(FP8), torch.tensor([0], device=device)
    with pytest.raises(TypeError, match=message):
        kv_copy.gather(cache, slots, **options, backend=backend)
