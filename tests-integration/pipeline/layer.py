"""The layer as an engine runs it, on paged caches. Start reading here."""

from typing import Literal, NamedTuple

import torch

import conv1d_varlen_states
import kv_copy
import nsa_index_cache
import sparse_pagetable
import triton_attn_unfused

from .batch import Batch
from .model import CONV_DIM, INDEX_DIM, LATENT_DIM, STATE_LEN, VALUE_DIM, Sizes
from .pages import Pages
from .record import Record


class Step(NamedTuple):
    """All that a step reads besides the caches and the page table. Tokens past `cu_seqlens[-1]` are padding."""

    cu_seqlens: torch.Tensor  # [requests + 1]
    continued: torch.Tensor  # [requests], whether a request has earlier tokens
    positions: torch.Tensor  # [tokens]
    lengths: torch.Tensor  # [tokens], how many positions each may see
    x: torch.Tensor  # [tokens, CONV_DIM]
    q: torch.Tensor  # [tokens, heads, LATENT_DIM]
    index_q: torch.Tensor  # [tokens, index_heads, INDEX_DIM]
    index_weights: torch.Tensor  # [tokens, index_heads]


def step_with_random_queries(batch: Batch, x: torch.Tensor, sizes: Sizes) -> Step:
    positions = batch.packed_positions(x.device)
    return Step(
        batch.cu_seqlens(x.device),
        torch.tensor([run.start > 0 for run in batch.positions], device=x.device),
        positions,
        positions + 1,
        x,
        # Large enough that a few keys dominate, so that a wrong one shows in the output.
        4 * torch.randn(len(x), sizes.heads, LATENT_DIM, dtype=torch.bfloat16, device=x.device),
        torch.randn(len(x), sizes.index_heads, INDEX_DIM, dtype=torch.bfloat16, device=x.device),
        torch.randn(len(x), sizes.index_heads, device=x.device),
    )


class Written(NamedTuple):
    convolved: torch.Tensor
    slots: torch.Tensor


class Attended(NamedTuple):
    """The output, and what led to it."""

    index_q: torch.Tensor
    index_q_scales: torch.Tensor
    scores: torch.Tensor
    slots: torch.Tensor
    output: torch.Tensor


class PagedLayer:
    def __init__(
        self, sizes: Sizes, pages: Pages, conv_weight: torch.Tensor, backend: Literal["triton", "torch"], record: Record
    ) -> None:
        self.sizes, self.pages, self.conv_weight = sizes, pages, conv_weight
        self.backend, self.timed, self.device = backend, record.timed, conv_weight.device
        # NaN marks the slots that nothing has written, so reading one cannot go unnoticed.
        self.latent_cache = conv_weight.new_full((pages.count, sizes.page_size, LATENT_DIM), torch.nan)
        self.index_cache = nsa_index_cache.allocate(pages.count, page_size=sizes.page_size, device=self.device)
        self.conv_pool = conv_weight.new_full((sizes.requests, STATE_LEN, CONV_DIM), torch.nan).mT
        self.conv_slots = torch.randperm(sizes.requests, device=self.device)

    def lookup(self, positions: torch.Tensor, cu_seqlens: torch.Tensor) -> torch.Tensor:
        return sparse_pagetable.lookup(
            self.pages.table, positions, page_size=self.sizes.page_size, cu_seqlens=cu_seqlens, backend=self.backend
        )

    def write(self, step: Step) -> Written:
        """Add a step's tokens to the conv states and both caches."""
        with self.timed("convolve"):
            convolved = conv1d_varlen_states.causal_conv1d(
                self.conv_pool,
                self.conv_slots,
                step.x,
                step.cu_seqlens,
                self.conv_weight,
                has_initial_state=step.continued,
                backend=self.backend,
            )
        latents, rope, keys = convolved.split([VALUE_DIM, LATENT_DIM - VALUE_DIM, INDEX_DIM], 1)
        with self.timed("look up new slots"):
            slots = self.lookup(step.positions[:, None], step.cu_seqlens)[:, 0]
        with self.timed("write latents"):
            kv_copy.scatter_mla(self.latent_cache, slots, latents, rope, paged=True, backend=self.backend)
        with self.timed("write index keys"):
            nsa_index_cache.quantize_store(self.index_cache, slots, keys, backend=self.backend)
        return Written(convolved, slots)

    def attend(self, step: Step) -> Attended:
        """Attend to the top k of each query's context, reading both caches where they lie."""
        with self.timed("quantise queries"):
            q, q_scales = nsa_index_cache.quantize(step.index_q, backend=self.backend)
        with self.timed("score"):
            scores = nsa_index_cache.scores(
                self.index_cache,
                self.pages.table,
                q,
                step.index_weights,
                step.lengths,
                q_scales=q_scales,
                cu_seqlens=step.cu_seqlens,
                fill=False,  # the top k stops at the same lengths
                backend=self.backend,
            )
        with self.timed("pick top k slots"):
            slots = sparse_pagetable.topk_slots(
                scores,
                self.sizes.top_k,
                self.pages.table,
                page_size=self.sizes.page_size,
                cu_seqlens=step.cu_seqlens,
                lengths=step.lengths,
                backend=self.backend,
            )
        with self.timed("attend"):
            # All heads share one key head, and the values are a part of the keys.
            k = self.latent_cache.view(-1, 1, LATENT_DIM)
            output, _ = triton_attn_unfused.sparse_attention(step.q, k, k[..., :VALUE_DIM], slots, backend=self.backend)
        return Attended(q, q_scales, scores, slots, output)
