"""What FlashMLA's forms in vLLM and in SGLang have in common."""

from collections.abc import Mapping

import torch

from .._checks import refuse_given
from .._flash_attn import flash_attn_op
from .._flash_mla import flash_mla_op
from .._runtime.checks import FLOAT_DTYPES, check_bool, check_int, check_tensor, check_writable
from .._runtime.compat import renaming
from .._runtime.row_formats import FORMATS, LATENT_DIM
from ._shapes import check_shape


class FlashMLASchedMeta:
    """A placeholder for FlashMLA's schedule. These kernels ignore it, so one instance serves every call."""

    have_initialized = False
    config = tile_scheduler_metadata = num_splits = None


def by_width(*formats: str) -> dict[int, str]:
    return {FORMATS[format].row_bytes: format for format in formats}


CURRENT_FORMATS = by_width("v32", "v4", "v41", "v41_fp4")


def _check_value_dim(name: str, dim: int) -> None:
    if type(dim) is not int or dim != LATENT_DIM:
        check_int(name, dim, LATENT_DIM, LATENT_DIM)


@renaming(cache="kv", slots="indices", scale="sm_scale", sinks="attn_sink", counts="topk_length")
def prefill(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int,
    attn_sink: torch.Tensor | None,
    topk_length: torch.Tensor | None,
    out: torch.Tensor | None,
    base_2: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    _check_value_dim("d_v", d_v)
    if isinstance(kv, torch.Tensor) and kv.element_size() == 1:
        check_tensor("kv", kv, dtypes=FLOAT_DTYPES)
    results: tuple[torch.Tensor, torch.Tensor, torch.Tensor] = flash_mla_op(
        q, kv, indices, sm_scale, attn_sink, False, None, topk_length, None, None, None, None, None, False, base_2,
        out, "auto",
    )  # fmt: skip
    return results


def _format_of(name: str, cache: torch.Tensor, formats: Mapping[int, str]) -> str:
    if not isinstance(cache, torch.Tensor) or cache.ndim != 4 or cache.shape[3] not in formats:
        shapes: list[list[int | str]] = [["pages", "page_size", 1, width] for width in formats]
        check_tensor(name, cache, *shapes)
    return formats[int(cache.shape[3])]


@renaming(
    cache="k_cache", slots="indices", scale="softmax_scale", sinks="attn_sink", counts="topk_length",
    extra_cache="extra_k_cache", extra_slots="extra_indices_in_kvcache", extra_counts="extra_topk_length",
    batch_invariant="enable_batch_invariant", page_table="block_table", v_cache="k_cache", ends="cache_seqlens",
)  # fmt: skip
def decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    formats: Mapping[int, str],
    head_dim_v: int,
    softmax_scale: float | None,
    causal: bool,
    is_fp8_kvcache: bool,
    indices: torch.Tensor | None,
    attn_sink: torch.Tensor | None,
    extra_k_cache: torch.Tensor | None,
    extra_indices: torch.Tensor | None,
    topk_length: torch.Tensor | None,
    extra_topk_length: torch.Tensor | None,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`formats` says which format a cache of each width has."""
    check_bool("causal", causal)
    check_bool("is_fp8_kvcache", is_fp8_kvcache)
    if indices is None and is_fp8_kvcache:
        raise ValueError("is_fp8_kvcache must be False without indices, got True")
    if indices is not None and not is_fp8_kvcache:
        raise ValueError("is_fp8_kvcache must be True with indices, got False")
    if indices is not None and causal:
        raise ValueError("causal must be False with indices, got True")
    _check_value_dim("head_dim_v", head_dim_v)
    check_shape("q", q, "batch", "seq", "heads", "dim")
    batch, seq, heads, dim = q.shape
    if out is not None:
        check_shape("out", out, batch, seq, heads, LATENT_DIM)
        check_writable("out", out)
    flat_q, flat_out = q.flatten(0, 1), None if out is None else out.flatten(0, 1)

    if indices is None:
        refuse_given(
            "without indices", attn_sink=attn_sink, extra_k_cache=extra_k_cache, topk_length=topk_length,
            extra_indices_in_kvcache=extra_indices, extra_topk_length=extra_topk_length,
        )  # fmt: skip
        if dim < LATENT_DIM:
            raise ValueError(f"q must have a dim of at least {LATENT_DIM}, got {dim}")
        check_shape("k_cache", k_cache, "pages", "page_size", "kv_heads", "dim")
        check_shape("block_table", block_table, batch, "pages")
        check_shape("cache_seqlens", cache_seqlens, batch)
        rows, lse = flash_attn_op(
            flat_q, k_cache, k_cache[..., :LATENT_DIM], block_table, cache_seqlens, None, seq, False, None,
            softmax_scale, causal, None, 0, None, None, batch_invariant, flat_out, "auto",
        )  # fmt: skip
    else:
        format = _format_of("k_cache", k_cache, formats)
        extra_format = None if extra_k_cache is None else _format_of("extra_k_cache", extra_k_cache, formats)
        if dim not in (LATENT_DIM, FORMATS[format].dim):
            check_tensor("q", q, [batch, seq, heads, FORMATS[format].dim])
        check_shape("indices", indices, batch, seq, "topk")
        if extra_indices is not None:
            check_shape("extra_slots", extra_indices, batch, seq, "topk")
            extra_indices = extra_indices.flatten(0, 1)
        for name, lengths in (("counts", topk_length), ("extra_counts", extra_topk_length)):
            if lengths is not None:
                check_shape(name, lengths, batch)
        rows, _, lse = flash_mla_op(
            flat_q, k_cache, indices.flatten(0, 1), softmax_scale, attn_sink, True, format, topk_length, max(seq, 1),
            extra_k_cache, extra_indices, extra_topk_length, extra_format, batch_invariant, False, flat_out, "auto",
        )  # fmt: skip
    if out is None:
        out = rows.view(batch, seq, heads, LATENT_DIM)
    elif batch > 1 and seq > 1 and out.stride(0) != seq * out.stride(1):  # `flatten` made a copy
        out.copy_(rows.view(out.shape))
    return out, lse.view(batch, seq, heads).mT
