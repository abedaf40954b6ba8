"""Attention stage by stage: keys and latents are copied out of their pages, and PyTorch scores and picks."""

from typing import NamedTuple

import torch

import kv_copy
import nsa_index_cache
import triton_attn_unfused

from . import model
from .batch import Batch
from .layer import PagedLayer, Step
from .model import VALUE_DIM


class IndexKeys(NamedTuple):
    keys: torch.Tensor
    scales: torch.Tensor
    rows: dict[int, slice]  # of each request's context


class Staged(NamedTuple):
    """The output, and what led to it."""

    index_q: torch.Tensor
    index_q_scales: torch.Tensor
    scores: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    latents: torch.Tensor
    output: torch.Tensor


def gather_index_keys(layer: PagedLayer, batch: Batch) -> IndexKeys:
    contexts = batch.contexts()
    cu_seqlens = contexts.cu_seqlens(layer.device)
    with layer.timed("gather index keys"):
        keys, scales = nsa_index_cache.gather(
            layer.index_cache, layer.pages.table, contexts.size, cu_seqlens=cu_seqlens, backend=layer.backend
        )
    return IndexKeys(keys, scales, {request: rows for request, _, rows in contexts.spans()})


def attend_in_stages(layer: PagedLayer, batch: Batch, step: Step, index: IndexKeys) -> Staged:
    width = max(layer.sizes.top_k, *(run.stop for _, run, _ in batch.spans()))
    with layer.timed("quantise queries"):
        q, q_scales = nsa_index_cache.quantize(step.index_q, backend=layer.backend)
    with layer.timed("score gathered keys"):
        weights = step.index_weights * q_scales
        scores = torch.empty(batch.size, width, device=layer.device)
        for request, run, rows in batch.spans():
            keys, scales = (part[index.rows[request]] for part in (index.keys, index.scales))
            scores[rows, : run.stop] = model.index_scores(q[rows], weights[rows], keys, scales)
        scores.masked_fill_(torch.arange(width, device=layer.device) >= step.lengths[:, None], -torch.inf)
    with layer.timed("pick top k positions"):
        best, positions = scores.topk(layer.sizes.top_k, sorted=False)
        positions.masked_fill_(best == -torch.inf, -1)  # a context shorter than k
    with layer.timed("look up chosen slots"):
        slots = layer.lookup(positions, step.cu_seqlens)
    with layer.timed("gather latents"):
        latents = kv_copy.gather(layer.latent_cache, slots, paged=True, backend=layer.backend)
    with layer.timed("attend to gathered"):
        # Each query is a batch entry with keys of its own.
        k, mask = latents[:, :, None], (slots >= 0)[:, None, None]
        output = triton_attn_unfused.attention(step.q[:, None], k, k[..., :VALUE_DIM], mask=mask, backend=layer.backend)
    return Staged(q, q_scales, scores, positions, slots, latents, output[:, 0])
