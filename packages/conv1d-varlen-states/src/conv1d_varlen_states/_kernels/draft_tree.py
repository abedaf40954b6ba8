"""Draft tokens that form a tree: the filter reads a token's ancestors, and above the root, the state."""

from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import free_width_matrix, rounded_to, runtime_range, wait_for_earlier_kernels
from .._runtime.plan import Launch
from .._runtime.sizes import ceil_div, maximum, next_power_of_2
from .causal_conv1d import advance_state, store_zeros
from .filter import Filter, filtered, load_filter
from .pool import Pool, find_update
from .tiles import MIN_TREE_NODES, tree_tile
from .tokens import Sequences, Tokens, in_dtype, sequence_and_first_channel, token_ptr
from .windows import Windows, store_window


@triton.jit
def _link_ptr(table, sequence, node):
    return table.ptr + sequence * table.row_stride + node * table.column_stride


@triton.jit
def _parent(parents, node):
    return tl.sum(tl.where(tl.arange(0, parents.shape[0]) == node, parents, 0))


@triton.jit
def draft_tree_kernel(
    sequences, pool, x, conv, out, windows, window_rows, children, siblings, parents_out, NODES: tl.constexpr,
    CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    sequence, first_channel = sequence_and_first_channel(tl.program_id(0), conv.DIM, CHANNELS)
    channel = first_channel + tl.arange(0, CHANNELS)
    update = find_update(pool, sequences, sequence)
    taps, bias = load_filter(conv, channel)
    if update.served:
        window, columns = advance_state(pool, update, x, conv, first_channel, CHANNELS), channel < conv.DIM
        nodes, parents = tl.arange(0, NODES), tl.zeros([NODES], tl.int32)
        for index in runtime_range(update.length):
            node = update.start + index
            inputs, ancestor = (), node
            for generation in tl.static_range(conv.WIDTH):
                x_ptr = token_ptr(x, update.row, ancestor, channel)
                token = tl.load(x_ptr, mask=tl.where(ancestor >= 0, columns, False))
                token = in_dtype(token, pool.ptr.dtype.element_ty).to(tl.float32)
                for back in tl.static_range(1, generation + 1):
                    token = tl.where(ancestor == -back, window[conv.WIDTH - 1 - back], token)
                inputs = (token,) + inputs
                ancestor = tl.where(ancestor > 0, _parent(parents, ancestor), ancestor - 1)
            # Only links to later tokens count, so no value can make a cycle or name a token that does not exist.
            child, sibling = tl.load(_link_ptr(children, sequence, node)), tl.load(_link_ptr(siblings, sequence, node))
            parents = tl.where((nodes > node) & (nodes == child), node.to(tl.int32), parents)
            parents = tl.where((nodes > node) & (nodes == sibling), _parent(parents, node), parents)
            result = rounded_to(filtered(inputs, (), taps, bias, conv.SILU), out.ptr.dtype.element_ty)
            tl.store(token_ptr(out, update.row, node, channel), result, mask=columns)
            store_window(windows, window_rows, sequence, node, first_channel, inputs, update.served, conv.DIM)
        if first_channel == 0:
            tl.store(_link_ptr(parents_out, sequence, nodes.to(tl.int64)), parents, mask=nodes < update.length)
    else:
        store_zeros(out, update, channel, conv.DIM)


def launch_draft_tree(
    sequences: Sequences,
    pool: Pool,
    x: Tokens,
    conv: Filter,
    out: Tokens,
    windows: Windows | None,
    window_rows: Any,
    children: torch.Tensor,
    siblings: torch.Tensor,
    parents: torch.Tensor,
) -> Launch:
    channels, warps = tree_tile(conv)
    return Launch(
        draft_tree_kernel,
        sequences.total * ceil_div(conv.DIM, channels),
        sequences=sequences,
        pool=pool,
        x=x,
        conv=conv,
        out=out,
        windows=windows,
        window_rows=window_rows,
        children=free_width_matrix(children),
        siblings=free_width_matrix(siblings),
        parents_out=free_width_matrix(parents),
        NODES=next_power_of_2(maximum(sequences.tokens, MIN_TREE_NODES)),
        CHANNELS=channels,
        num_warps=warps,
    )
