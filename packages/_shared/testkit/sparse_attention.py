"""Caches and slots for tests of sparse attention, and its results in float64, query by query."""

import math

import torch

import triton_attn_unfused as attn
from triton_attn_unfused._runtime.row_formats import E8M0, FLOAT32, FORMATS

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5}


def exact(q, k_cache, v_cache, slots, scale=None, sinks=None):
    """The output, the log-sum-exp and the probabilities."""
    (_, heads, dim), results = q.shape, []
    sinks = torch.full([heads], -math.inf, device=q.device) if sinks is None else sinks
    for vectors, row in zip(q.double(), slots, strict=True):
        real = (row >= 0) & (row < len(k_cache))
        keys, values = (cache[row[real]].double() for cache in (k_cache, v_cache))
        logits = torch.einsum("ghd,sgd->ghs", vectors.unflatten(0, (keys.shape[1], -1)), keys).flatten(0, 1)
        logits *= dim**-0.5 if scale is None else scale
        lse = torch.cat([logits, sinks.double()[:, None]], 1).logsumexp(1)
        probs = logits.new_zeros(heads, len(row))
        probs[:, real] = (logits - lse[:, None]).exp()
        out = torch.einsum("ghs,sgd->ghd", probs[:, real].unflatten(0, (keys.shape[1], -1)), values).flatten(0, 1)
        results.append((out, lse, probs))
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def assert_attends(q, k_cache, v_cache, slots, backend="auto", decoded=None, plain_slots=None, **options):
    """`decoded` and `plain_slots` say the same as the arguments, with flat caches and no option that bears on them."""
    plain = *(decoded or (k_cache, v_cache)), slots if plain_slots is None else plain_slots
    expected_out, expected_lse, expected_probs = exact(q, *plain, options.get("scale"), options.get("sinks"))
    out, lse = attn.sparse_attention(q, k_cache, v_cache, slots, **options, backend=backend)
    out_too, probs = attn.sparse_attention_with_probs(q, k_cache, v_cache, slots, **options, backend=backend)
    assert (out.dtype, out_too.dtype, probs.dtype, lse.dtype) == (q.dtype, q.dtype, q.dtype, torch.float32)
    tolerance = TOLERANCE[q.dtype]
    for each in (out, out_too):
        torch.testing.assert_close(each.double(), expected_out, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(lse.double(), expected_lse, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(probs.double(), expected_probs, atol=1e-6, rtol=tolerance)
    assert (probs[expected_probs == 0] == 0).all()


def padded_slots(queries, k, num_slots):
    """Odd slots, with repeats. Rows take turns to have padding anywhere, everywhere, at the end and at the start."""
    slots = torch.randint(num_slots // 2, (queries, k)) * 2 + 1
    slots[0::4, ::3], slots[0::4, 1::7] = -1, num_slots
    slots[1::4], slots[2::4, k // 5 :], slots[3::4, : k - 2] = -1, -1, -7
    return slots.int()


def half_nan(num_slots, *row, dtype):
    cache = torch.randn(num_slots, *row).to(dtype)
    cache[::2] = math.nan
    return cache


def _random_codes(row, slots):
    """Their bytes and their values."""
    if row.code_bits == 8:
        codes = torch.randn(slots, row.quantized).to(torch.float8_e4m3fn)
        return codes.view(torch.uint8), codes.float()
    codes, sizes = torch.randint(16, (slots, row.quantized)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), torch.cat([sizes, -sizes])[codes]


def _random_scales(row, slots):
    scales = torch.rand(slots, row.quantized // row.group) + 0.5
    if row.scale == E8M0:
        exponents = torch.randint(-2, 1, scales.shape)
        return torch.nn.functional.pad((exponents + 127).byte(), (0, scales.shape[1] % 2)), 2.0**exponents
    stored = scales if row.scale == FLOAT32 else (scales / 4).to(torch.float8_e4m3fn)
    return stored.view(torch.uint8), stored.float()


def formatted_cache(format, pages, page_size=1, half_nan=True):
    """The bytes of a paged cache, and the keys that they mean, `[slots, 1, dim]`. The even slots may hold NaN."""
    row, slots = FORMATS[format], pages * page_size
    (codes, values), (stored, scales) = _random_codes(row, slots), _random_scales(row, slots)
    rope = torch.randn(slots, 64).bfloat16()
    keys = torch.cat([(values * scales.repeat_interleave(row.group, 1)).bfloat16(), rope[:, : row.rope]], 1)
    rope = rope.view(torch.uint8)[:, : 2 * row.rope]
    sections = [torch.cat([codes, rope], 1), stored.clone()] if row.split else [torch.cat([codes, stored, rope], 1)]
    for section in sections if half_nan else []:
        section[::2] = 0xFF
    return torch.cat([section.view(pages, -1) for section in sections], 1).view(pages, page_size, -1), keys[:, None]
