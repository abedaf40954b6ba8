"""Tiles for the Gluon kernels of dense attention and paged prefill. They were measured on an H200."""

from typing import Any, NamedTuple

import torch

from .._runtime.gpu import multiprocessors, runs_gluon
from .._runtime.sizes import ceil_div, minimum, where
from .tiles import THREE_PROGRAMS, dim_block

GROUP_ROWS, WARP_GROUPS = 64, 2  # one wgmma multiplies 64 rows. A third group is no faster, even for narrow heads
NARROWEST, WIDEST = 64, 256  # of a tile's vectors
COMPILER_OPTIONS = {"num_warps": 4, "maxnreg": THREE_PROGRAMS}  # the loading warps make a third group
# Registers for each thread. In paged prefill they are those of the warp groups, and the loading warps get the rest.
DENSE_REGISTERS, DENSE_LOADING_REGISTERS = 232, 40
PREFILL_REGISTERS, FP8_PREFILL_REGISTERS = 216, 208
# Smaller dense calls are left to the portable kernel.
MIN_QUERIES = GROUP_ROWS + 1  # with fewer, it fills its rows with several heads
MIN_PRODUCTS = 2**24  # of queries and keys. With fewer, encoding the descriptors takes the host longer than it saves
MIN_NARROW_CAUSAL_KEYS = 1024  # at 512, its smaller tiles waste less on the diagonal and take 10% less time


class WarpGroupConfig(NamedTuple):
    causal: bool
    group: int  # heads for each key head
    dim: int
    v_dim: int
    dim_block: int
    v_block: int
    rows: int
    keys: int
    q_stages: int
    stages: int  # of keys, and of values
    paged: bool
    whole_tiles: bool  # no key past the last needs a bound of its own
    probs_scale_log2: int  # probabilities meet the values times 2 to this power


def suits_warp_groups(q: torch.Tensor, v_dim: int) -> bool:
    return runs_gluon(q.device) and q.element_size() == 2 and NARROWEST // 2 < v_dim <= q.shape[-1] <= WIDEST


def dense_call_gains(q: torch.Tensor, k_len: int, causal: bool, writes_probs: bool) -> Any:
    """Whether the Gluon kernel is faster than the portable one for this call, as a single condition of the plan."""
    batch, q_len, heads, dim = q.shape
    gains = (q_len >= MIN_QUERIES) & (batch * heads * q_len * k_len >= MIN_PRODUCTS)
    if dim > NARROWEST:
        return gains
    # Narrow heads' probabilities take 4% longer here, since the portable kernel's first pass needs no maximum.
    return not writes_probs and gains & (k_len >= MIN_NARROW_CAUSAL_KEYS * causal)


def warp_group_config(
    dim: int, v_dim: int, group: int, causal: bool, k_len: int | None = None, probs_scale_log2: int = 0
) -> WarpGroupConfig:
    """Without `k_len`, it is for a paged cache."""
    block = dim_block(dim, WIDEST)
    keys = 64 if block == WIDEST else 128
    return WarpGroupConfig(
        causal=causal,
        group=group,
        dim=dim,
        v_dim=v_dim,
        dim_block=block,
        v_block=dim_block(v_dim, WIDEST),
        rows=WARP_GROUPS * GROUP_ROWS,
        keys=keys,
        q_stages=1 if block == WIDEST else 2,
        stages=4 if block == NARROWEST else 2,
        paged=k_len is None,
        whole_tiles=k_len is None or causal or k_len % keys == 0,
        probs_scale_log2=probs_scale_log2,
    )


def dense_programs(tasks: int, causal: bool, device: torch.device) -> tuple[int, int]:
    """How many programs to launch, and 1 if they take the tasks in pairs."""
    count = multiprocessors(device)
    if not causal:
        return minimum(tasks, count), 0
    # Causal tasks differ in length, but their pairs do not. A program for each task takes a quarter longer, so that is
    # only for pairs that would leave more of the GPU idle.
    evenly = 4 * tasks >= 3 * ceil_div(tasks, 2 * count) * 2 * count
    return where(evenly, minimum(ceil_div(tasks, 2), count), tasks), where(evenly, 1, 0)
