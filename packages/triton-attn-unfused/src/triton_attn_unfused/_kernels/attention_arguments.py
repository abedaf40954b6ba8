"""From a dense call's arguments to its kernels': the options as they apply them, and what to specialise on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._checks import scale_or_default
from .._runtime.launch import MIN_DOT, ceil_div, strides_of
from .attention_tiles import THREE_PROGRAMS, choose_tile, count_splits, vector_blocks, without_64_row_products
from .shares import share_width
from .tiles import group_size, key_run, matrix_arguments, row_alignment, swizzled_alike

BOOST, BOOSTED_LENGTH = 14, 1024  # the probabilities of longer rows near float16's least normal number, 2^-14


class Shape(NamedTuple):
    """The constants that a kernel hands to its passes."""

    causal: bool
    dim: int
    dim_block: int
    rows: int
    keys: int
    align: int
    stages: int | None  # given them, Triton also reads ahead what no product takes, such as a mask
    v_dim: int = 0
    v_block: int = 0
    first_keys: int = 0  # in a tile of a first pass, which has the room that values later take
    whole_tiles: bool = False  # k_len is a multiple of `first_keys`
    mask_run: int = 2
    probs_run: int = 2
    boost: int = 0  # probabilities meet the values times 2 to this power
    precision: str = ""


@dataclass
class Problem:
    """A call's arguments, and the choices that hold for all its launches."""

    q: torch.Tensor
    k: torch.Tensor
    mask: torch.Tensor | None
    alibi: torch.Tensor | None
    sinks: torch.Tensor | None
    causal: bool
    scale: float | None
    window: int | None
    softcap: float | None
    v: torch.Tensor | None = None
    offset: int | None = None  # the position of the first query, if the last is not level with the last key

    def __post_init__(self) -> None:
        q, mask, (batch, q_len, heads, _), (_, k_len, kv_heads, _) = self.q, self.mask, self.q.shape, self.k.shape
        self.group, v_dim = group_size(heads, kv_heads), 0 if self.v is None else self.v.shape[3]
        self.mask_strides = matrix_arguments((batch, heads, q_len, k_len), mask=mask)
        self.align = self.mask_strides.pop("ALIGN")
        self.block, self.v_block = vector_blocks(q, v_dim)

        # A mask that only pads is read once, ahead of the loop, unless the keys are split. Any other, with each tile.
        one_row = self.mask_strides["mask_head_stride"] == self.mask_strides["mask_query_stride"] == 0
        may_pad = mask is not None and mask.dtype == torch.bool and one_row and q_len * self.group > MIN_DOT
        self._choose_tiling(v_dim, padding=may_pad)
        if may_pad and self.splits > 1:
            self._choose_tiling(v_dim, padding=False)

    def _choose_tiling(self, v_dim: int, padding: bool) -> None:
        q, (batch, q_len, _, _), (_, k_len, kv_heads, _) = self.q, self.q.shape, self.k.shape
        self.padding, self.mask_bytes = padding, 0 if self.mask is None or padding else self.mask.element_size()
        self.tile = choose_tile(q, kv_heads, v_dim, self.mask_bytes)
        if self.v is not None and not swizzled_alike((q, self.k, self.v), (self.block, self.v_block)):
            self.tile = without_64_row_products(self.tile, q.device)
        self.row_tiles = batch * kv_heads * ceil_div(q_len * self.group, self.tile.rows)
        programs = self.row_tiles * max(ceil_div(v_dim, self.v_block), 1)
        self.splits = count_splits(programs, min(k_len, (self.window or k_len) + q_len), q.device)


def _logit_arguments(problem: Problem) -> dict[str, Any]:
    q, k, mask = problem.q, problem.k, problem.mask
    (_, q_len, _, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    scale = scale_or_default(problem.scale, dim)
    only_scaled = problem.alibi is None and problem.softcap is None and (mask is None or mask.dtype == torch.bool)
    as_unit = only_scaled and 1e-30 < scale < 1e30
    return problem.mask_strides | {
        "scale": None if as_unit else scale,
        "unit": scale if as_unit else 1.0,
        "softcap": None if problem.softcap is None else float(problem.softcap),
        "window": None if problem.window is None else min(problem.window, k_len),
        "offset": k_len - q_len if problem.offset is None else problem.offset,
        "q_len": q_len,
        "k_len": k_len,
        "kv_heads": kv_heads,
        "q_strides": q.stride(),
        "k_strides": k.stride(),
        "alibi_stride": strides_of(problem.alibi, 1)[0],
        "GROUP": problem.group,
    }


def attention_arguments(
    problem: Problem, out: torch.Tensor | None, probs: torch.Tensor | None = None, two_passes: bool = True
) -> tuple[int, dict[str, Any]]:
    """The programs and arguments of `attention_kernel`. `two_passes` says that the stats are wanted before the rest."""
    q, tile, k_len, arguments = problem.q, problem.tile, problem.k.shape[1], _logit_arguments(problem)
    v_dim, many_rows = 0 if out is None else out.shape[3], tile.rows > MIN_DOT and problem.splits == 1
    align = problem.align if problem.mask is not None else 1 if probs is None else row_alignment(k_len)
    if tile.registers and probs is not None and align == 1:  # it stores element by element, from more addresses
        tile = tile._replace(registers=THREE_PROGRAMS)
    guess = two_passes and many_rows and q.element_size() == 2
    plain = arguments["scale"] is None and problem.mask is None
    first_keys = 2 * tile.keys if guess and plain and v_dim and q.shape[3] <= problem.v_block else tile.keys
    shape = Shape(
        causal=problem.causal,
        whole_tiles=many_rows and k_len > 0 and k_len % first_keys == 0,
        dim=q.shape[3],
        dim_block=problem.block,
        v_dim=v_dim,
        v_block=problem.v_block,
        rows=tile.rows,
        keys=tile.keys,
        first_keys=first_keys,
        mask_run=key_run(tile, q, align, 8 if problem.mask_bytes == 1 else 2),
        probs_run=key_run(tile, q, align, 2 if probs is None else 16 // probs.element_size()),
        align=align,
        stages=tile.num_stages if problem.mask_bytes else None,
        boost=BOOST if v_dim and probs is not None and q.dtype == torch.float16 and k_len > BOOSTED_LENGTH else 0,
    )
    arguments |= tile.compiler_options() | {
        "splits": problem.splits if problem.splits > 1 else None,
        "v_strides": strides_of(problem.v, 4),
        "sinks_stride": strides_of(problem.sinks, 1)[0],
        "out_strides": strides_of(out, 4),
        "SHAPE": shape,
        "WIDTH": share_width(v_dim),
        "PADDING": problem.padding,
        "GUESS": guess,
    }
    return problem.row_tiles * problem.splits * max(ceil_div(v_dim, problem.v_block), 1), arguments


def key_mass_arguments(problem: Problem) -> tuple[int, dict[str, Any]]:
    """The programs and arguments of `key_mass_kernel`."""
    q, mask, (batch, _, heads, dim) = problem.q, problem.mask, problem.q.shape
    # Here it is the queries that are read ahead, which leaves no room for a tall tile.
    tile = choose_tile(q[:, :64], heads, 0, 0 if mask is None else mask.element_size())
    align = 1 if mask is None else problem.align
    shape = Shape(problem.causal, dim, problem.block, tile.rows, tile.keys, align, tile.num_stages)
    programs = batch * heads * ceil_div(problem.k.shape[1], tile.keys)
    return programs, _logit_arguments(problem) | tile.compiler_options() | {"SHAPE": shape}
