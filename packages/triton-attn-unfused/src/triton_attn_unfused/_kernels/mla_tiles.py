"""Which calls the Gluon kernels for MLA can take, and their warps. Those were measured on an H200."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._caches import Stored
from .._runtime.gpu import runs_gluon
from .._runtime.row_formats import LATENT_DIM, ROPE_DIM
from .cache_rows import moves_in_vectors, values_lie_in_keys
from .tiles import Tile

MLA_KEYS = 64  # in a tile: one wgmma multiplies 64 rows


class MlaConfig(NamedTuple):
    kv_heads: int
    group: int  # heads for each key head
    heads: int  # of a task
    head_axis: int  # of the products
    has_rope: bool
    scale_words: int  # the most that a row has; 0 if no source has a row format
    fetches_ahead: bool  # the next tile's codes, if shared memory has room for them
    keeps_largest: bool  # of the logits
    # For the softmax, and for the sum of values. The launch's own warps load the rows, in the registers that are left.
    warps: tuple[int, int]
    registers: tuple[int, int]


def suits_mla_kernel(q: torch.Tensor, keys: Stored, values: Stored) -> bool:
    """MLA's dims, with the values in the keys, 16 bytes at a time."""
    is_mla = q.element_size() == 2 and q.shape[2] in (LATENT_DIM, LATENT_DIM + ROPE_DIM) and values.dim == LATENT_DIM
    is_plain = runs_gluon(q.device) and is_mla and keys.scale is None
    return is_plain and values_lie_in_keys(keys, values) and moves_in_vectors(q, keys)


def mla_config(caches: Sequence[Stored], group: int, heads: int, keeps_largest: bool = False) -> tuple[Tile, MlaConfig]:
    keys, scale_words = caches[0], max(each.row.scale_bytes // 4 if each.row else 0 for each in caches)
    if heads == 64:  # the sums take 128 registers in each of 256 threads
        loading_warps, warps, registers = 4, (4, 8), (72, 160) if scale_words else (104, 168)
    elif scale_words:  # decoding is the slowest part
        loading_warps, warps, registers = 8, (4, 4), (120, 168)
    else:
        loading_warps, warps, registers = 4, (4, 4), (168, 168)
    config = MlaConfig(
        kv_heads=keys.kv_heads,
        group=group,
        heads=heads,
        head_axis=int(heads < 64),
        has_rope=keys.dim > LATENT_DIM,
        scale_words=scale_words,
        fetches_ahead=scale_words > 0 and heads < 64,
        keeps_largest=keeps_largest,
        warps=warps,
        registers=registers,
    )
    return Tile(heads, MLA_KEYS, loading_warps, 1, registers=2048 // (loading_warps + sum(warps)) // 8 * 8), config
