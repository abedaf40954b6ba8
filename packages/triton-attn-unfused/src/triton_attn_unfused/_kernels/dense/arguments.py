"""From a dense call's arguments to its kernels': the options as they apply them, and what to specialise on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._runtime.device_functions import Vector, vector
from ..._runtime.gpu import MIN_DOT
from ..._runtime.plan import Launch, Unspecialized
from ..._runtime.sizes import ceil_div, minimum
from ..logits import logit_options
from ..matrices import ScoreMatrix, key_run, row_alignment, score_matrix
from ..precision import dot_precision
from ..tiles import LARGE_BATCH, Tile
from ..vectors import Heads, group_size, heads_group
from .tiles import attention_tile, dense_splits, for_probs, vector_blocks

# In longer rows, float16 probabilities approach 2^-14 and lose bits, so they are scaled up for the product with v.
MAX_UNSCALED_KEYS, PROBS_SCALE_LOG2 = 1024, 14


class Problem(NamedTuple):
    """The inputs of every dense kernel. logits.py explains `scale` and `unit`."""

    q: Heads | None
    k: Heads | None
    v: Heads | None
    mask: ScoreMatrix | None
    alibi: Vector | None
    sinks: Vector | None
    scale: float | None
    unit: float
    softcap: float | None
    dropout: float | None
    seeds_ptr: Any
    window: Unspecialized
    offset: Unspecialized  # the position of the first query
    q_len: Unspecialized
    k_len: Unspecialized
    kv_heads: Unspecialized


class Config(NamedTuple):
    """Their constants."""

    causal: bool
    group: int  # heads for each key head
    dim: int
    dim_block: int
    rows: int
    keys: int
    align: int
    stages: int | None  # given them, Triton also reads ahead what no product takes, such as a mask
    precision: str
    whole_tiles: bool  # k_len is a multiple of `first_keys`
    has_padding_mask: bool = False  # the mask is one row for each batch entry
    scans_mask: bool = False  # before the loop, to find the tiles that it hides or leaves alone
    v_dim: int = 0
    v_block: int = 0
    v_tiles: int = 1  # programs that share a row's values
    try_zero_max: bool = False  # see `softmax_stats`
    first_keys: int = 0  # in a tile of a first pass, which has the room that values later take
    mask_run: int = 2
    probs_run: int = 2
    sums_in_order: bool = False  # so that all variants of a kernel round alike
    probs_scale_log2: int = 0  # probabilities meet the values times 2 to this power


@dataclass
class DenseCall:
    """A call's arguments, and the choices that hold for all its launches."""

    q: torch.Tensor
    k: torch.Tensor
    mask: torch.Tensor | None
    causal: bool
    scale: float | None
    window: int | None
    alibi: torch.Tensor | None
    softcap: float | None
    sinks: torch.Tensor | None
    v: torch.Tensor | None = None
    batch_invariant: bool = False  # then no choice that changes the arithmetic may follow the sizes
    dropout: float | None = None
    seeds: torch.Tensor | None = None
    offset: int | None = None  # the position of the first query, if the last is not level with the last key

    def __post_init__(self) -> None:
        (self.batch, self.q_len, self.heads, _), (_, self.k_len, self.kv_heads, _) = self.q.shape, self.k.shape
        self.group, self.v_dim = group_size(self.heads, self.kv_heads), 0 if self.v is None else self.v.shape[3]
        self.block, self.v_block = vector_blocks(self.q, self.v_dim, self.batch_invariant)
        self.problem = self._problem()

        mask = self.problem.mask
        self.has_padding_mask = bool(mask is not None and (mask.head_stride == 0) & (mask.query_stride == 0))
        # A boolean padding mask is read once, ahead of the loop, unless the keys are split. Any other, with each tile.
        is_boolean = self.mask is not None and self.mask.dtype == torch.bool
        self._choose_tiling(
            scans_mask=bool(
                self.has_padding_mask and is_boolean and not self.batch_invariant and self.q_len * self.group > MIN_DOT
            )
        )
        if self.scans_mask and self.splits is not None:
            self._choose_tiling(scans_mask=False)

    def _problem(self) -> Problem:
        return Problem(
            q=heads_group(self.q),
            k=heads_group(self.k),
            v=heads_group(self.v),
            mask=None if self.mask is None else score_matrix(self.mask, self.k_len),
            alibi=vector(self.alibi),
            sinks=vector(self.sinks),
            dropout=self.dropout,
            seeds_ptr=self.seeds,
            window=None if self.window is None else minimum(self.window, self.k_len),
            offset=self.k_len - self.q_len if self.offset is None else self.offset,
            q_len=self.q_len,
            k_len=self.k_len,
            kv_heads=self.kv_heads,
            **logit_options(self.q.shape[3], self.scale, self.alibi, self.softcap, self.mask),
        )

    def _choose_tiling(self, scans_mask: bool) -> None:
        self.scans_mask = scans_mask
        self.mask_bytes = 0 if self.mask is None or scans_mask else self.mask.element_size()
        if self.batch_invariant:  # for which a request alone may have no mask
            self.tile = attention_tile(self.q, self.k, self.v, LARGE_BATCH, max(self.mask_bytes, 1))
        else:
            self.tile = attention_tile(self.q, self.k, self.v, self.q_len * self.group, self.mask_bytes)
        self.row_tiles = self.batch * self.kv_heads * ceil_div(self.q_len * self.group, self.tile.rows)
        seen = self.k_len if self.window is None else minimum(self.k_len, self.window + self.q_len)
        programs = self.row_tiles * self._v_tiles(self.v_dim)
        self.splits = None if self.batch_invariant else dense_splits(programs, seen, self.q.device)

    def _v_tiles(self, v_dim: int) -> int:
        return max(ceil_div(v_dim, self.v_block), 1)

    def alignment(self, writes_probs: bool) -> int:
        return row_alignment(self.k_len, [self.problem.mask]) if writes_probs or self.mask is not None else 1

    def probs_scale_log2(self, writes_probs: bool) -> int:
        is_needed = self.v_dim and writes_probs and self.q.dtype == torch.float16
        return PROBS_SCALE_LOG2 if is_needed and (self.batch_invariant or self.k_len > MAX_UNSCALED_KEYS) else 0

    def config(self, tile: Tile, **others: Any) -> Config:
        return Config(
            causal=self.causal,
            group=self.group,
            dim=self.q.shape[3],
            rows=tile.rows,
            keys=tile.keys,
            precision=dot_precision(self.q),
            has_padding_mask=self.has_padding_mask,
            **others,
        )

    def launch(self, kernel: Any, *, reads_values: bool, finds_stats_first: bool = False, **arguments: Any) -> Launch:
        """Of a kernel of attention.py, which also takes these `arguments`."""
        q, probs = self.q, arguments.get("probs_ptr")
        v_dim, align = self.v_dim if reads_values else 0, self.alignment(writes_probs=probs is not None)
        tile = self.tile if probs is None else for_probs(self.tile, align)
        many_rows = tile.rows > MIN_DOT and self.splits is None
        try_zero_max = finds_stats_first and many_rows and q.element_size() == 2 and not self.batch_invariant
        plain = self.problem.scale is None and self.mask is None
        first_keys = 2 * tile.keys if try_zero_max and plain and v_dim and q.shape[3] <= self.v_block else tile.keys
        run_align = 1 if self.batch_invariant else align
        config = self.config(
            tile,
            dim_block=self.block,
            align=align,
            stages=tile.num_stages if self.mask_bytes else None,
            whole_tiles=many_rows and (self.k_len > 0) & (self.k_len % first_keys == 0),
            scans_mask=self.scans_mask,
            v_dim=v_dim,
            v_block=self.v_block,
            v_tiles=self._v_tiles(v_dim),
            try_zero_max=try_zero_max,
            first_keys=first_keys,
            mask_run=key_run(tile, q, run_align, 8 if self.mask_bytes == 1 else 2),
            probs_run=key_run(tile, q, run_align, 2 if probs is None else 16 // probs.element_size()),
            sums_in_order=self.batch_invariant,
            probs_scale_log2=self.probs_scale_log2(writes_probs=probs is not None) if v_dim else 0,
        )
        programs = self.row_tiles * config.v_tiles * (1 if self.splits is None else self.splits)
        # Which products are fused with a sum can differ between the variants of a kernel, such as with a mask.
        options = tile.compiler_options() | {"enable_fp_fusion": not self.batch_invariant}
        return Launch(kernel, programs, problem=self.problem, CONFIG=config, **arguments, **options)
