"""Dense attention in plain PyTorch, a few queries at a time. Nothing is written in place, which `vmap` would refuse."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from .._dropout import dropped, seeds_part
from .formulas import dense_logits, matrix_part, query_chunks, softmax_with_sinks, weighted_values, without_padding

_CHUNK_ELEMENTS = 2**22  # how many scores are held at a time

Part = tuple[slice, torch.Tensor, torch.Tensor]  # for some queries: the keys that they see, their output, their probs


def logit_chunks(
    q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor | None, causal: bool, scale: float | None, window: int | None,
    alibi: torch.Tensor | None, softcap: float | None,
) -> Iterator[tuple[slice, slice, torch.Tensor]]:  # fmt: skip
    """A few queries at a time, with the keys that they can see and their float32 logits."""
    (batch, q_len, heads, _), k_len, k = q.shape, k.shape[1], without_padding(k, mask).float()
    options = {"causal": causal, "window": window, "alibi": alibi, "softcap": softcap}
    longest_step = max(q_len, 1) if window is None else window + 128
    visible = k_len if window is None else min(k_len, window + longest_step)
    step = min(max(_CHUNK_ELEMENTS // max(batch * heads * visible, 1), 16), longest_step)
    for queries, keys in query_chunks(q_len, k_len, step, causal, window):
        mask_part = None if mask is None else matrix_part(mask, queries, keys)
        offset = queries.start - keys.start + k_len - q_len
        yield queries, keys, dense_logits(q[:, queries], k[:, keys], scale, mask=mask_part, offset=offset, **options)


def for_all_keys(part: torch.Tensor, keys: slice, k_len: int) -> torch.Tensor:
    return torch.nn.functional.pad(part, (keys.start, k_len - keys.stop))


def _in_chunks(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, sinks: torch.Tensor | None,
    dropout: float | None, seeds: torch.Tensor | None, **options: Any,
) -> Iterator[Part]:  # fmt: skip
    v = without_padding(v, mask)
    for queries, keys, logits in logit_chunks(q, k, mask, **options):
        probs = dropped(softmax_with_sinks(logits, sinks), dropout, seeds_part(seeds, queries, keys))
        yield keys, weighted_values(probs, v[:, keys]).to(q.dtype), probs


def _one_by_one(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, sinks: torch.Tensor | None,
    dropout: float | None, seeds: torch.Tensor | None, **options: Any,
) -> Iterator[Part]:  # fmt: skip
    """Each query of each batch entry, from products whose shapes owe nothing to the other queries."""
    (batch, q_len, heads, _), k_len, k, v = q.shape, k.shape[1], without_padding(k, mask), without_padding(v, mask)
    mask = None if mask is None else mask.expand(batch, heads, q_len, k_len)
    for entry, query in product(range(batch), range(q_len)):
        position, one = query + k_len - q_len, slice(entry, entry + 1)
        keys = slice(0, max(position + 1, 0) if options["causal"] else k_len)
        own_q, own_k, own_v = (
            part.float().clone(memory_format=torch.contiguous_format)
            for part in (q[one, query, None], k[one, keys], v[one, keys])
        )
        own_mask = None if mask is None else mask[one, :, query, None, keys]
        probs = softmax_with_sinks(dense_logits(own_q, own_k, mask=own_mask, offset=position, **options), sinks)
        probs = dropped(probs, dropout, None if seeds is None else seeds[one, :, query, None])
        yield keys, weighted_values(probs, own_v).to(q.dtype), probs


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool, scale: float | None,
    window: int | None, alibi: torch.Tensor | None, softcap: float | None, sinks: torch.Tensor | None,
    batch_invariant: bool, dropout: float | None, seeds: torch.Tensor | None, out: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    options = {"causal": causal, "scale": scale, "window": window, "alibi": alibi, "softcap": softcap}
    parts = _one_by_one if batch_invariant and q.shape[0] and q.shape[1] else _in_chunks
    result = torch.cat([each for _, each, _ in parts(q, k, v, mask, sinks, dropout, seeds, **options)], 1)
    result = result.reshape(*q.shape[:3], v.shape[3])
    return result.contiguous() if out is None else out.copy_(result)


def attend_with_probs(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool, scale: float | None,
    window: int | None, alibi: torch.Tensor | None, softcap: float | None, sinks: torch.Tensor | None,
    batch_invariant: bool, dropout: float | None, seeds: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    options = {"causal": causal, "scale": scale, "window": window, "alibi": alibi, "softcap": softcap}
    (batch, q_len, heads, _), k_len, outs, rows = q.shape, k.shape[1], [], []
    parts = _one_by_one if batch_invariant and batch and q_len else _in_chunks
    for keys, out, probs in parts(q, k, v, mask, sinks, dropout, seeds, **options):
        outs.append(out)
        rows.append(for_all_keys(probs.to(q.dtype), keys, k_len))
    out, probs = torch.cat(outs, 1).reshape(batch, q_len, heads, v.shape[3]).contiguous(), torch.cat(rows, 2)
    if parts is _one_by_one:
        probs = probs.reshape(heads, batch, q_len, k_len).transpose(0, 1)
    probs = probs.contiguous()
    if out.requires_grad:  # the same values, with a gradient that passes through the `probs` that the caller holds
        through_probs = weighted_values(probs, without_padding(v, mask))
        out = out.detach() + (through_probs - through_probs.detach()).to(out.dtype)
    return out, probs
