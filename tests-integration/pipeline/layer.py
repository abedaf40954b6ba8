"""The layer as an engine runs it, on paged caches. Start reading here."""

from typing import Literal, NamedTuple

import torch

import conv1d_varlen_states
import kv_copy
import nsa_index_cache
import sparse_pagetable
import triton_attn_unfused

from . import model
from .batch import Batch, shuffled_page_table
from .model import CONV_DIM, INDEX_DIM, LATENT_DIM, STATE_LEN, VALUE_DIM, Queries, Sizes
from .record import Record


class Written(NamedTuple):
    convolved: torch.Tensor
    slots: torch.Tensor


class IndexKeys(NamedTuple):
    keys: torch.Tensor
    scales: torch.Tensor
    rows: dict[int, slice]  # of each request's context


class Attended(NamedTuple):
    """The output, and what led to it."""

    index_q: torch.Tensor
    index_q_scales: torch.Tensor
    scores: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    latents: torch.Tensor
    output: torch.Tensor


class PagedLayer:
    def __init__(
        self,
        sizes: Sizes,
        lengths: list[int],
        conv_weight: torch.Tensor,
        backend: Literal["triton", "torch"],
        record: Record,
    ) -> None:
        self.sizes, self.conv_weight, self.backend, self.timed = sizes, conv_weight, backend, record.timed
        self.device = device = conv_weight.device
        self.page_table, pages = shuffled_page_table(lengths, sizes.page_size, device)
        # NaN marks the slots that nothing has written, so reading one cannot go unnoticed.
        self.latent_cache = torch.full((pages, sizes.page_size, LATENT_DIM), torch.nan, device=device).bfloat16()
        self.index_cache = nsa_index_cache.allocate(pages, page_size=sizes.page_size, device=device)
        self.conv_pool = self.latent_cache.new_full((len(lengths), STATE_LEN, CONV_DIM), torch.nan).mT
        self.conv_slots = torch.randperm(len(lengths), device=device)

    def lookup(self, positions: torch.Tensor, cu_seqlens: torch.Tensor) -> torch.Tensor:
        return sparse_pagetable.lookup(
            self.page_table, positions, page_size=self.sizes.page_size, cu_seqlens=cu_seqlens, backend=self.backend
        )

    def write(self, batch: Batch, x: torch.Tensor) -> Written:
        """Add a batch's tokens to the conv states and both caches."""
        cu_seqlens, positions = batch.cu_seqlens(self.device), batch.packed_positions(self.device)
        continued = torch.tensor([run.start > 0 for run in batch.positions], device=self.device)
        with self.timed("convolve"):
            convolved = conv1d_varlen_states.causal_conv1d(
                self.conv_pool,
                self.conv_slots,
                x,
                cu_seqlens,
                self.conv_weight,
                has_initial_state=continued,
                backend=self.backend,
            )
        latents, rope, keys = convolved.split([VALUE_DIM, LATENT_DIM - VALUE_DIM, INDEX_DIM], 1)
        with self.timed("look up new slots"):
            slots = self.lookup(positions[:, None], cu_seqlens)[:, 0]
        with self.timed("write latents"):
            kv_copy.scatter_mla(self.latent_cache, slots, latents, rope, paged=True, backend=self.backend)
        with self.timed("write index keys"):
            nsa_index_cache.quantize_store(self.index_cache, slots, keys, backend=self.backend)
        return Written(convolved, slots)

    def gather_index_keys(self, batch: Batch) -> IndexKeys:
        contexts = batch.contexts()
        cu_seqlens = contexts.cu_seqlens(self.device)
        with self.timed("gather index keys"):
            keys, scales = nsa_index_cache.gather(
                self.index_cache, self.page_table, contexts.size, cu_seqlens=cu_seqlens, backend=self.backend
            )
        return IndexKeys(keys, scales, {request: rows for request, _, rows in contexts.spans()})

    def attend(self, batch: Batch, queries: Queries, index: IndexKeys) -> Attended:
        """Attend to the top k of each query's context."""
        cu_seqlens, own_position = batch.cu_seqlens(self.device), batch.packed_positions(self.device)[:, None]
        width = max(self.sizes.top_k, *(run.stop for _, run, _ in batch.spans()))
        with self.timed("quantise queries"):
            q, q_scales = nsa_index_cache.quantize(queries.indexer, backend=self.backend)
        with self.timed("score"):
            weights = queries.index_weights * q_scales
            scores = torch.empty(batch.size, width, device=self.device)
            for request, run, rows in batch.spans():
                keys, scales = (part[index.rows[request]] for part in (index.keys, index.scales))
                scores[rows, : run.stop] = model.index_scores(q[rows], weights[rows], keys, scales)
            scores.masked_fill_(torch.arange(width, device=self.device) > own_position, -torch.inf)
        with self.timed("pick top k"):
            best, positions = scores.topk(self.sizes.top_k, sorted=False)
            positions.masked_fill_(best == -torch.inf, -1)  # a context shorter than k
        with self.timed("look up chosen slots"):
            slots = self.lookup(positions, cu_seqlens)
        with self.timed("gather latents"):
            latents = kv_copy.gather(self.latent_cache, slots, paged=True, backend=self.backend)
        with self.timed("attend"):
            # Each query is a batch entry with keys of its own. All heads share them, and the values are a part of them.
            k, mask = latents[:, :, None], (slots >= 0)[:, None, None]
            output = triton_attn_unfused.attention(
                queries.attention[:, None], k, k[..., :VALUE_DIM], mask=mask, backend=self.backend
            )
        return Attended(q, q_scales, scores, positions, slots, latents, output[:, 0])
