"""Tiles for the Gluon kernels of dense attention and paged prefill. They were measured on an H200."""

from typing import Any, NamedTuple

import torch

from .._runtime.gpu import multiprocessors, runs_gluon
from .._runtime.sizes import ceil_div, minimum, where
from .tiles import dim_block

OVERRIDE: dict = {}
PAIRED = None
WIDEST = 256
MIN_QUERIES = 64  # of a head; with fewer, the portable kernel fills its rows with several heads
MIN_PRODUCTS = 2**23  # of queries and keys. A smaller call is over before the host can encode its descriptors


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
    paged: bool
    whole_tiles: bool  # no tile passes the last key, or its loader says which keys do
    boost: int
    warp_groups: int = 2
    stages: int = 2
    v_stages: int = 2
    v_wait: int = 0
    turns: int = 1
    serial: bool = False
    passages: int = 1

    def compiler_options(self) -> dict[str, Any]:
        return {"num_warps": 4, "maxnreg": {2: 168, 3: 128, 4: 96}[self.warp_groups]}


def suits_warp_groups(q: torch.Tensor, v_dim: int) -> bool:
    dim = q.shape[-1]
    return runs_gluon(q.device) and q.element_size() == 2 and 32 < v_dim <= dim <= WIDEST


def warp_group_config(
    dim: int, v_dim: int, group: int, causal: bool, k_len: int | None = None, boost: int = 0
) -> WarpGroupConfig:
    """Without `k_len`, it is for a paged cache."""
    block, v_block = dim_block(dim, WIDEST), dim_block(v_dim, WIDEST)
    keys = OVERRIDE.get("keys", 64 if block == WIDEST else 128)
    config = WarpGroupConfig(
        causal=causal,
        group=group,
        dim=dim,
        v_dim=v_dim,
        dim_block=block,
        v_block=v_block,
        rows=64 * OVERRIDE.get("warp_groups", 2),
        keys=keys,
        q_stages=1 if block == WIDEST else 2,
        stages=4 if block == 64 else 2,
        v_stages=4 if block == 64 else 2,
        paged=k_len is None,
        whole_tiles=k_len is None or causal or k_len % keys == 0,
        boost=boost,
    )
    return config._replace(**OVERRIDE)


def dense_programs(tasks: int, causal: bool, device: torch.device) -> tuple[int, int]:
    """How many programs to launch, and 1 if they take the tasks in pairs."""
    count = multiprocessors(device)
    if not causal:
        return minimum(tasks, count), 0
    # Causal tasks differ in length, but their pairs do not. Unless those come out even, the GPU deals out single ones.
    evenly = 4 * tasks >= 3 * ceil_div(tasks, 2 * count) * 2 * count if PAIRED is None else PAIRED
    return where(evenly, minimum(ceil_div(tasks, 2), count), tasks), where(evenly, 1, 0)
