"""Drop-in replacements for the classes with which SGLang reads and writes its index-key cache.

Call their static methods, as in `GetK.execute(...)`. All the methods of a class take the same arguments. `execute` and
`triton` use the `"auto"` back end, and `slow`, `torch_fast` and `vanilla` use plain PyTorch. Results are uint8, as in
SGLang. A slot or page that is negative or past the end is skipped by a write, and reads as zeros.

A `pool` is any object with the attributes `page_size` and `index_head_dim`, or `index_page_size` and
`index_key_bytes_per_token`. If it has both pairs, the second is used.
"""

from functools import partial
from typing import Any

import torch

from .._gather import gather
from .._pages import SCALE_BYTES, page_size_of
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


# The classes fence their `Args:`, because mkdocstrings would check it against a constructor, and warn.
class GetK:
    """Read one sequence's keys, with the method `execute`, `triton`, `slow` or `torch_fast`.

    ```text
    Args:
        pool: an object that gives the page size and `head_dim`.
        buf: the cache, uint8 `[pages, page_size * (head_dim + 4)]`.
        seq_len: how many tokens to read.
        page_indices: int32 or int64 `[pages]`, the sequence's pages in order. They must cover `seq_len` tokens.

    Returns:
        The keys' bytes, uint8 `[seq_len, head_dim]`.
    ```
    """

    execute = triton = staticmethod(partial(_get_k, "auto"))
    slow = torch_fast = staticmethod(partial(_get_k, "torch"))


class GetS:
    """Read one sequence's scales, with the method `execute`, `triton`, `slow` or `torch_fast`.

    ```text
    Args:
        pool: an object that gives the page size and `head_dim`.
        buf: the cache, uint8 `[pages, page_size * (head_dim + 4)]`.
        seq_len: how many tokens to read.
        page_indices: int32 or int64 `[pages]`, the sequence's pages in order. They must cover `seq_len` tokens.

    Returns:
        The bytes of the float32 scales, uint8 `[seq_len, 4]`.
    ```
    """

    execute = triton = staticmethod(partial(_get_s, "auto"))
    slow = torch_fast = staticmethod(partial(_get_s, "torch"))


class GetKAndS:
    """Read the keys and scales of one sequence or of a batch, with the method `execute` or `triton`.

    The number of arguments chooses the form:

    - One sequence: `(pool, buf, seq_len, page_indices)`.
    - A batch: `(pool, buf, page_indices, seq_len_tensor, seq_len_sum, max_seq_len)`. This form first sums the lengths
        in PyTorch. `gather` with `cu_seqlens` saves those launches and their temporary tensors.

    ```text
    Args:
        pool: an object that gives the page size and `head_dim`.
        buf: the cache, uint8 `[pages, page_size * (head_dim + 4)]`.
        seq_len: for one sequence, how many tokens to read. `page_indices` must cover them.
        page_indices: int32 or int64 `[pages]` for one sequence, or `[requests, pages]` for a batch.
        seq_len_tensor: for a batch, int32 or int64 `[requests]`, each request's length.
        seq_len_sum: for a batch, the sum of the lengths.
        max_seq_len: for a batch, the longest length. It does not change the result.
        *args: the arguments of either form, by position.
        **kwargs: the arguments of either form, by name.

    Returns:
        The keys, uint8 `[tokens, head_dim]`, and scales, uint8 `[tokens, 4]`, of `seq_len` or `seq_len_sum` tokens.
    ```
    """

    execute = triton = staticmethod(_get_k_and_s)


class SetK:
    """Write keys to their slots, with the method `execute`, `slow` or `torch_fast`.

    ```text
    Args:
        pool: an object that gives the page size and `head_dim`.
        buf: the cache, uint8 `[pages, page_size * (head_dim + 4)]`.
        loc: int32 or int64 `[tokens]`, the slots to write.
        index_k: `float8_e4m3fn` or `float8_e4m3fnuz` `[tokens, head_dim]`, or a uint8 view of that.
    ```
    """

    execute = staticmethod(partial(_set_k, "auto"))
    slow = torch_fast = staticmethod(partial(_set_k, "torch"))


class SetS:
    """Write scales to their slots, with the method `execute`, `slow` or `torch_fast`.

    ```text
    Args:
        pool: an object that gives the page size and `head_dim`.
        buf: the cache, uint8 `[pages, page_size * (head_dim + 4)]`.
        loc: int32 or int64 `[tokens]`, the slots to write.
        index_k_scale: float32 `[tokens]` or `[tokens, 1]`, or its bytes as uint8 `[tokens, 4]`. Bytes are first copied
            to a temporary tensor, which takes another launch.
    ```
    """

    execute = staticmethod(partial(_set_s, "auto"))
    slow = torch_fast = staticmethod(partial(_set_s, "torch"))


class SetKAndS:
    """Write keys and scales to their slots, with the method `execute`, `triton` or `vanilla`.

    ```text
    Args:
        pool: an object that gives the page size and `head_dim`.
        buf: the cache, uint8 `[pages, page_size * (head_dim + 4)]`.
        loc: int32 or int64 `[tokens]`, the slots to write.
        index_k: `float8_e4m3fn` or `float8_e4m3fnuz` `[tokens, head_dim]`, or a uint8 view of that.
        index_k_scale: float32 `[tokens]` or `[tokens, 1]`, or uint8 `[tokens, 4]`, which is copied as in `SetS`.
    ```
    """

    execute = triton = staticmethod(partial(_set_k_and_s, "auto"))
    vanilla = staticmethod(partial(_set_k_and_s, "torch"))
