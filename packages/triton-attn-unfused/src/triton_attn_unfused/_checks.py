"""What each operation accepts and returns, for both back ends."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from ._runtime import mla_row
from ._runtime.checks import FLOAT_DTYPES, INDEX_DTYPES, Result, check_bool, check_dtype, check_int, check_tensor

MAX_DIM = 576
MAX_LENGTH = 2**30  # positions are 32-bit in the kernels, and two of them are added
MAX_SINK = 1e38  # a larger sink counts as this, which stays finite in base 2


class Options(NamedTuple):
    """What makes probabilities of q and k, in the order that the operations take it: tensors, then settings."""

    mask: torch.Tensor | None
    alibi: torch.Tensor | None
    sinks: torch.Tensor | None
    causal: bool
    scale: float | None
    window: int | None
    softcap: float | None


OPTION_TENSORS = "Tensor? mask, Tensor? alibi, Tensor? sinks"
OPTION_SETTINGS = "bool causal, float? scale, SymInt? window, float? softcap"


def scale_or_default(scale: float | None, dim: int) -> float:
    return float(max(dim, 1) ** -0.5 if scale is None else scale)


def _check_sizes(name: str, lengths: Sequence[int], dim: int = 0) -> None:
    if dim > MAX_DIM:
        raise ValueError(f"{name} must have a dim of at most {MAX_DIM}, got {dim}")
    for length in lengths:
        if length > MAX_LENGTH:
            raise ValueError(f"{name} must have a length of at most {MAX_LENGTH}, got {length}")


def _check_groups(name: str, kv_heads: int, heads: int) -> None:
    if heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"{name} must have a number of heads that divides the {heads} query heads, got {kv_heads}")


def _check_float32(name: str, value: float | None) -> None:
    if value is not None:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a float, an int or None, got {type(value).__name__}")
        if not abs(value) <= torch.finfo(torch.float32).max:
            raise ValueError(f"{name} must be finite in float32, got {value}")


def _check_per_head(name: str, tensor: torch.Tensor | None, heads: int, device: torch.device) -> None:
    if tensor is not None:
        check_tensor(name, tensor, [heads], dtypes=FLOAT_DTYPES, device=device)


def _check_mask(mask: torch.Tensor | None, shape: Sequence[int], device: torch.device) -> None:
    if mask is None:
        return
    check_tensor("mask", mask, dtypes=(torch.bool, *FLOAT_DTYPES), device=device)
    axes = range(-min(mask.ndim, 4), 0)
    misfits = [axis for axis in axes if mask.shape[axis] != shape[axis] and mask.shape[axis] != 1]
    if mask.ndim > 4 or misfits:
        raise ValueError(f"mask must broadcast to [batch, heads, q_len, k_len] = {list(shape)}, got {list(mask.shape)}")


def check_scores(q: torch.Tensor, k: torch.Tensor, scale: float | None, dtype: torch.dtype) -> list[Result]:
    check_tensor("q", q, ["batch", "q_len", "heads", "dim"], dtypes=FLOAT_DTYPES)
    batch, q_len, heads, dim = q.shape
    check_tensor("k", k, [batch, "k_len", "kv_heads", dim], dtypes=[q.dtype], device=q.device)
    _check_groups("k", k.shape[2], heads)
    _check_sizes("q", [q_len], dim)
    _check_sizes("k", [k.shape[1]])
    _check_float32("scale", scale)
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    return [Result((batch, heads, q_len, k.shape[1]), dtype)]


def check_softmax(
    scores: torch.Tensor, mask: torch.Tensor | None, causal: bool, dtype: torch.dtype | None
) -> list[Result]:
    check_tensor("scores", scores, ["batch", "heads", "q_len", "k_len"], dtypes=FLOAT_DTYPES)
    _check_sizes("scores", scores.shape[2:])
    _check_mask(mask, scores.shape, scores.device)
    check_bool("causal", causal)
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_DTYPES)
    return [Result(tuple(scores.shape), dtype or scores.dtype)]


def check_weighted_sum(probs: torch.Tensor, v: torch.Tensor, dtype: torch.dtype | None) -> list[Result]:
    check_tensor("probs", probs, ["batch", "heads", "q_len", "k_len"], dtypes=FLOAT_DTYPES)
    batch, heads, q_len, k_len = probs.shape
    check_tensor("v", v, [batch, k_len, "kv_heads", "v_dim"], dtypes=FLOAT_DTYPES, device=probs.device)
    _check_groups("v", v.shape[2], heads)
    _check_sizes("probs", [q_len, k_len])
    _check_sizes("v", [], v.shape[3])
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_DTYPES)
    return [Result((batch, q_len, heads, v.shape[3]), dtype or v.dtype)]


def check_logits(
    q: torch.Tensor,
    k: torch.Tensor,
    mask: torch.Tensor | None,
    alibi: torch.Tensor | None,
    sinks: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> tuple[int, ...]:
    """Return their shape."""
    shape = check_scores(q, k, scale, torch.float32)[0].shape
    _check_mask(mask, shape, q.device)
    _check_per_head("alibi", alibi, shape[1], q.device)
    _check_per_head("sinks", sinks, shape[1], q.device)
    check_bool("causal", causal)
    if window is not None:
        check_int("window", window, 1)
        if not causal:
            raise ValueError(f"window must come with causal=True, got window={window} and causal=False")
    _check_float32("softcap", softcap)
    if softcap is not None and softcap < torch.finfo(torch.float32).tiny:
        raise ValueError(f"softcap must be positive in float32, or None for no cap, got {softcap}")
    return shape


def check_attention_with_probs(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> list[Result]:
    batch, heads, q_len, k_len = shape = check_logits(q, k, **options)
    check_tensor("v", v, [batch, k_len, k.shape[2], "v_dim"], dtypes=[q.dtype], device=q.device)
    _check_sizes("v", [], v.shape[3])
    return [Result((batch, q_len, heads, v.shape[3]), q.dtype), Result(shape, q.dtype)]


def check_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> list[Result]:
    return check_attention_with_probs(q, k, v, **options)[:1]


def check_key_mass(q: torch.Tensor, k: torch.Tensor, **options: Any) -> list[Result]:
    batch, heads, _, k_len = check_logits(q, k, **options)
    return [Result((batch, heads, k_len), torch.float32)]


def _check_caches(q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor) -> int:
    """Return the values' dim."""
    check_tensor("k_cache", k_cache, dtypes=[q.dtype, *mla_row.CACHE_DTYPES])
    if k_cache.dtype in mla_row.CACHE_DTYPES:
        mla_row.check_cache("k_cache", k_cache, "slots", device=q.device)
        mla_row.check_cache("v_cache", v_cache, k_cache.shape[0], device=q.device)
        check_tensor("q", q, ["queries", "heads", mla_row.LATENT_DIM + mla_row.ROPE_DIM], dtypes=[torch.bfloat16])
        return mla_row.LATENT_DIM
    check_tensor("k_cache", k_cache, ["slots", "kv_heads", q.shape[2]], device=q.device)
    check_tensor("v_cache", v_cache, [*k_cache.shape[:2], "v_dim"], dtypes=[q.dtype], device=q.device)
    _check_groups("k_cache", k_cache.shape[1], q.shape[1])
    _check_sizes("v_cache", [], v_cache.shape[2])
    return v_cache.shape[2]


def check_sparse_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    sinks: torch.Tensor | None,
    scale: float | None,
) -> list[Result]:
    check_tensor("q", q, ["queries", "heads", "dim"], dtypes=FLOAT_DTYPES)
    queries, heads, dim = q.shape
    _check_sizes("q", [], dim)
    v_dim = _check_caches(q, k_cache, v_cache)
    check_tensor("slots", slots, [queries, "k"], dtypes=INDEX_DTYPES, device=q.device)
    _check_sizes("slots", [slots.shape[1]])
    _check_float32("scale", scale)
    _check_per_head("sinks", sinks, heads, q.device)
    return [Result((queries, heads, v_dim), q.dtype), Result((queries, heads), torch.float32)]


def check_sparse_attention_with_probs(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    sinks: torch.Tensor | None,
    scale: float | None,
) -> list[Result]:
    out, _ = check_sparse_attention(q, k_cache, v_cache, slots, sinks, scale)
    return [out, Result((q.shape[0], q.shape[1], slots.shape[1]), q.dtype)]
