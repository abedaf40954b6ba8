"""One layer's inputs in this package's terms, and the way to its output that takes the least memory."""

from typing import Any, NamedTuple

import torch
from transformers.utils.import_utils import is_tracing

from .._attention import attention
from .._sparse import sparse_attention
from .masks import Packing


class Inputs(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    options: dict[str, Any]
    packing: Packing | None
    indices: torch.Tensor | None  # [batch, q_len, top k]: the keys that a sparse layer chose. The mask applies too


def dense_options(inputs: Inputs) -> dict[str, Any]:
    """The options of `attention`, with packed sequences and chosen keys in the mask."""
    q, k, _, options, packing, indices = inputs
    (batch, q_len), k_len, mask = q.shape[:2], k.shape[1], options["mask"]
    if packing is not None:
        mask = (packing.sequences[:, None, :, None] == packing.sequences[:, None, None, :]).to(q.device)
    if indices is not None:
        columns = torch.where((indices >= 0) & (indices < k_len), indices, k_len).long()
        chosen = q.new_zeros(batch, q_len, k_len + 1, dtype=torch.bool).scatter_(2, columns, True)[:, None, :, :k_len]
        if mask is None or mask.dtype == torch.bool:
            mask = chosen if mask is None else mask & chosen
        else:
            mask = torch.where(chosen, mask, torch.finfo(mask.dtype).min)
    return options | {"mask": mask}


def _slots(inputs: Inputs) -> torch.Tensor | None:
    """The chosen keys as slots among all the keys of the batch, if they should replace the mask."""
    _, k, _, options, packing, indices = inputs
    if indices is None or packing is not None or is_tracing():
        return None
    if options.keys() & {"causal", "dropout"} or options["softcap"] is not None:
        return None
    (batch, q_len, top_k), (_, k_len, kv_heads, dim), mask = indices.shape, k.shape, options["mask"]
    # Dense attention shares each key among a tile of queries. Give that up only if the mask outweighs slots and keys.
    if k_len <= 2 * top_k or q_len <= kv_heads * dim:
        return None
    visible = (indices >= 0) & (indices < k_len)
    if mask is not None:
        if mask.requires_grad or mask.ndim != 4 or mask.shape[1] != 1:
            return None
        entries = mask[:, 0].expand(batch, q_len, k_len).gather(2, indices.clamp(0, k_len - 1).long())
        if mask.dtype != torch.bool:
            if ((entries != 0) & (entries > torch.finfo(mask.dtype).min)).any():  # a bias, which slots cannot hold
                return None
            entries = entries == 0
        visible &= entries
    starts = torch.arange(batch, dtype=torch.int32, device=k.device)[:, None, None] * k_len
    return torch.where(visible, indices.int() + starts, -1).flatten(0, 1)


def output_of(inputs: Inputs) -> torch.Tensor:
    q, k, v, options, packing, indices = inputs
    if packing is not None and indices is None and not torch.compiler.is_compiling():  # a graph for each set of lengths
        sequences = zip(*(each.flatten(0, 1)[None].split(packing.lengths, 1) for each in (q, k, v)), strict=True)
        out = torch.cat([attention(*sequence, **options)[0] for sequence in sequences])
    elif (slots := _slots(inputs)) is not None:
        options = {name: options[name] for name in ("scale", "sinks", "backend")}
        # Contiguous and flat, since a cache's strides and page size are compiled into the kernels.
        k_cache, v_cache = (each.flatten(0, 1).contiguous() for each in (k, v))
        out, _ = sparse_attention(q.flatten(0, 1), k_cache, v_cache, slots, **options)
    else:
        return attention(q, k, v, **dense_options(inputs))
    return torch.unflatten(out, 0, q.shape[:2])
