"""SGLang's names for these operations, with its parameter names and its uint8 results.

`execute` and `triton` use the `auto` back end; `slow`, `torch_fast` and `vanilla` use PyTorch. A `pool` is any
object with `page_size` and `index_head_dim`, or with `index_page_size` and `index_key_bytes_per_token`.
"""

from functools import partial
from typing import Any

import torch

from .._gather import gather
from .._layout import SCALE_BYTES, page_size_of
from .._runtime.backend import Backend
from .._runtime.checks import INDEX_DTYPES, check_int, check_tensor
from .._runtime.compat import renaming
from .._store import store

__all__ = ["GetK", "GetKAndS", "GetS", "SetK", "SetKAndS", "SetS"]

_with_their_names = renaming(
    cache="buf", slots="loc", keys="index_k", scales="index_k_scale", page_table="page_indices", num_tokens="seq_len"
)


def _head_dim(pool: Any, buf: torch.Tensor) -> int:
    """The pool's key width, once its page size is seen to agree with the buffer's."""
    # A pool with both pairs of names counts its main cache's pages in `page_size`.
    page_size = getattr(pool, "index_page_size", None) or getattr(pool, "page_size", None)
    head_dim = getattr(pool, "index_key_bytes_per_token", None) or getattr(pool, "index_head_dim", None)
    if page_size is None or head_dim is None:
        raise TypeError(
            "pool must have page_size and index_head_dim, or index_page_size and index_key_bytes_per_token, "
            f"got a {type(pool).__name__} without them"
        )
    if not isinstance(buf, torch.Tensor):
        raise TypeError(f"buf must be a torch.Tensor, got {type(buf).__name__}")
    if buf.ndim not in (2, 3, 4) or page_size_of(buf, head_dim) != page_size:
        raise ValueError(
            f"buf must have shape [pages, {page_size * (head_dim + SCALE_BYTES)}] to match pool, got {list(buf.shape)}"
        )
    return int(head_dim)


def _scale_bytes(scales: torch.Tensor) -> torch.Tensor:
    return scales.view(torch.uint8).view(-1, SCALE_BYTES)


@_with_their_names
def _get_k(backend: Backend, pool: Any, buf: torch.Tensor, seq_len: int, page_indices: torch.Tensor) -> torch.Tensor:
    head_dim = _head_dim(pool, buf)
    check_int("seq_len", seq_len, 0)
    keys = buf.new_empty((seq_len, head_dim), dtype=torch.float8_e4m3fn)
    gather(buf, page_indices, seq_len, head_dim=head_dim, out=(keys, None), backend=backend)
    return keys.view(torch.uint8)


@_with_their_names
def _get_s(backend: Backend, pool: Any, buf: torch.Tensor, seq_len: int, page_indices: torch.Tensor) -> torch.Tensor:
    head_dim = _head_dim(pool, buf)
    check_int("seq_len", seq_len, 0)
    scales = buf.new_empty(seq_len, dtype=torch.float32)
    gather(buf, page_indices, seq_len, head_dim=head_dim, out=(None, scales), backend=backend)
    return _scale_bytes(scales)


def _get_sequence(
    pool: Any, buf: torch.Tensor, seq_len: int, page_indices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return gather(buf, page_indices, seq_len, head_dim=_head_dim(pool, buf))


def _get_batch(
    pool: Any,
    buf: torch.Tensor,
    page_indices: torch.Tensor,
    seq_len_tensor: torch.Tensor,
    seq_len_sum: int,
    max_seq_len: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    head_dim = _head_dim(pool, buf)
    check_tensor("seq_len_tensor", seq_len_tensor, ["requests"], dtypes=INDEX_DTYPES, device=buf.device)
    check_int("seq_len_sum", seq_len_sum, 0)
    check_int("max_seq_len", max_seq_len, 0)  # it only sizes SGLang's grid
    cu_seqlens = torch.nn.functional.pad(seq_len_tensor.cumsum(0), (1, 0))
    return gather(buf, page_indices, seq_len_sum, cu_seqlens=cu_seqlens, head_dim=head_dim)


@_with_their_names
def _get_k_and_s(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    keys, scales = _get_batch(*args, **kwargs) if len(args) + len(kwargs) > 4 else _get_sequence(*args, **kwargs)
    return keys.view(torch.uint8), _scale_bytes(scales)


def _as_keys(index_k: torch.Tensor) -> torch.Tensor:
    check_tensor("index_k", index_k)
    return index_k.view(torch.float8_e4m3fn) if index_k.dtype == torch.uint8 else index_k


def _as_scales(index_k_scale: torch.Tensor) -> torch.Tensor:
    check_tensor("index_k_scale", index_k_scale)
    if index_k_scale.dtype != torch.uint8:
        return index_k_scale
    check_tensor("index_k_scale", index_k_scale, ["tokens", SCALE_BYTES])
    # Only contiguous, aligned bytes can be viewed as floats, and a copy is both.
    return index_k_scale.clone(memory_format=torch.contiguous_format).view(torch.float32)


@_with_their_names
def _set_k(backend: Backend, pool: Any, buf: torch.Tensor, loc: torch.Tensor, index_k: torch.Tensor) -> None:
    store(buf, loc, _as_keys(index_k), None, head_dim=_head_dim(pool, buf), backend=backend)


@_with_their_names
def _set_s(backend: Backend, pool: Any, buf: torch.Tensor, loc: torch.Tensor, index_k_scale: torch.Tensor) -> None:
    store(buf, loc, None, _as_scales(index_k_scale), head_dim=_head_dim(pool, buf), backend=backend)


@_with_their_names
def _set_k_and_s(
    backend: Backend,
    pool: Any,
    buf: torch.Tensor,
    loc: torch.Tensor,
    index_k: torch.Tensor,
    index_k_scale: torch.Tensor,
) -> None:
    store(buf, loc, _as_keys(index_k), _as_scales(index_k_scale), head_dim=_head_dim(pool, buf), backend=backend)


class GetK:
    """`(pool, buf, seq_len, page_indices)` gives one sequence's keys, uint8 `[seq_len, head_dim]`."""

    execute = triton = staticmethod(partial(_get_k, "auto"))
    slow = torch_fast = staticmethod(partial(_get_k, "torch"))


class GetS:
    """`(pool, buf, seq_len, page_indices)` gives one sequence's scales, uint8 `[seq_len, 4]`."""

    execute = triton = staticmethod(partial(_get_s, "auto"))
    slow = torch_fast = staticmethod(partial(_get_s, "torch"))


class GetKAndS:
    """Keys and scales together, as `GetK` and `GetS` give them.

    One sequence: `(pool, buf, seq_len, page_indices)`.
    A batch: `(pool, buf, page_indices, seq_len_tensor, seq_len_sum, max_seq_len)`.
    """

    execute = triton = staticmethod(_get_k_and_s)


class SetK:
    """`(pool, buf, loc, index_k)` writes keys."""

    execute = staticmethod(partial(_set_k, "auto"))
    slow = torch_fast = staticmethod(partial(_set_k, "torch"))


class SetS:
    """`(pool, buf, loc, index_k_scale)` writes scales."""

    execute = staticmethod(partial(_set_s, "auto"))
    slow = torch_fast = staticmethod(partial(_set_s, "torch"))


class SetKAndS:
    """`(pool, buf, loc, index_k, index_k_scale)` writes keys and scales."""

    execute = triton = staticmethod(partial(_set_k_and_s, "auto"))
    vanilla = staticmethod(partial(_set_k_and_s, "torch"))
