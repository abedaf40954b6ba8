"""Which dense calls the Gluon kernels take, and their launch."""

from functools import reduce
from operator import and_
from typing import Any

import torch

from ..._runtime.gpu import multiprocessors
from ..._runtime.plan import Launch
from ..._runtime.sizes import ceil_div
from .. import warp_group_tiles as tiles
from ..vectors import heads_group
from .arguments import DenseCall

_BY_HEAD, _MAX_STRIDE = (0, 2, 1, 3), 2**39


def _tma_can_read(tensor: torch.Tensor) -> Any:
    """It needs a 16-byte aligned address and outer strides, and a contiguous last axis. They make one condition."""
    outer = zip(tensor.shape[:3], tensor.stride()[:3], strict=True)
    steps = [(size == 1) | (stride % 8 == 0) & (stride > 0) & (stride < _MAX_STRIDE) for size, stride in outer]
    return reduce(and_, steps, (tensor.data_ptr() % 16 == 0) & (tensor.stride(3) == 1))


def warp_group_launch(
    call: DenseCall, out: torch.Tensor, probs: torch.Tensor | None = None, stats: torch.Tensor | None = None
) -> Launch | None:
    """None if the portable kernel is to take the call."""
    q, k, v = call.q, call.k, call.v
    is_plain = call.mask is None and call.dropout is None and not call.batch_invariant
    if v is None or not is_plain or not tiles.suits_warp_groups(q, call.v_dim):
        return None
    tasks = call.batch * call.heads * ceil_div(call.q_len, tiles.WARP_GROUPS * tiles.GROUP_ROWS)
    gains = tiles.dense_call_gains(q, call.k_len, call.causal, writes_probs=probs is not None)
    is_aligned = reduce(and_, map(_tma_can_read, (q, k, v)), probs is None or call.k_len % 8 == 0)
    if call.splits is not None:  # these kernels do not split, so they need tasks for half the GPU
        gains &= 2 * tasks > multiprocessors(q.device)
    if not gains & is_aligned:
        return None
    from .hopper.attention import hopper_attention_kernel, hopper_attention_probs_kernel
    from .hopper.tasks import descriptor

    probs_scale_log2 = call.probs_scale_log2(writes_probs=probs is not None)
    config = tiles.warp_group_config(q.shape[3], call.v_dim, call.group, call.causal, call.k_len, probs_scale_log2)
    programs, paired = tiles.dense_programs(tasks, call.causal, q.device)
    tensors: dict[str, Any] = {
        "q": descriptor(q, _BY_HEAD, tiles.GROUP_ROWS, config.dim_block),
        "k": descriptor(k, _BY_HEAD, config.keys, config.dim_block),
        "v": descriptor(v, _BY_HEAD, config.keys, config.v_block),
    }
    if probs is None:
        tensors["stats_ptr"] = stats
    else:
        tensors["probs"] = descriptor(probs, (0, 1, 2, 3), tiles.GROUP_ROWS, config.keys)
    return Launch(
        hopper_attention_kernel if probs is None else hopper_attention_probs_kernel,
        programs,
        problem=call.problem._replace(q=None, k=None, v=None),
        tasks=tasks,
        paired=paired,
        out=heads_group(out),
        CONFIG=config,
        **tensors,
        **tiles.COMPILER_OPTIONS,
    )
