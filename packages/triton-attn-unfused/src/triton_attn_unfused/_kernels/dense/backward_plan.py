"""The tiles and launches of the fused backward pass."""

from typing import Any

import torch

from ..._attention_ops import fused_gradients_op
from ..._runtime.plan import Fill, Launch, Step, pointer, scratch
from ..._runtime.sizes import ceil_div
from ..tiles import Tile
from ..vectors import heads_group
from .arguments import DenseCall
from .backward import TERMS, kv_gradient_kernel, q_gradient_kernel
from .tiles import backward_section, backward_tiles, gradient_blocks


@fused_gradients_op.plan
def plan_fused_gradients(
    out_grad: torch.Tensor, output: torch.Tensor, stats: torch.Tensor, q_grad: torch.Tensor, k_grad: torch.Tensor,
    v_grad: torch.Tensor, sink_terms: torch.Tensor, **inputs: Any,
) -> list[Step]:  # fmt: skip
    call = DenseCall(**inputs)
    if output.numel() * call.k_len == 0:
        return [Fill(pointer(each), 0) for each in (q_grad, k_grad, v_grad, sink_terms)]
    q, (block, v_block) = call.q, gradient_blocks(call.q, call.v_dim)
    scans_mask = call.mask is not None and call.mask.dtype == torch.bool and call.has_padding_mask
    mask_bytes = 0 if call.mask is None or scans_mask else call.mask.element_size()
    q_tile, kv_tile = backward_tiles(q, call.k, inputs["v"], out_grad, mask_bytes)
    q_parts, rows = max(ceil_div(q.shape[3], block), 1), call.q_len * call.group
    kv_parts, heads = max(q_parts, ceil_div(call.v_dim, v_block)), call.batch * call.kv_heads
    terms = scratch("terms", heads * rows * TERMS.value, torch.float32)

    def launch(kernel: Any, tiles: int, tile: Tile, parts: int, constants: dict[str, Any], **arguments: Any) -> Launch:
        config = call.config(
            tile,
            dim_block=block,
            align=call.alignment(writes_probs=False),
            stages=tile.num_stages,
            v_dim=call.v_dim,
            v_block=v_block,
            v_tiles=parts,
            first_keys=tile.keys,
            **constants,
        )
        arguments |= {"problem": call.problem, "out_grad": heads_group(out_grad), "terms_ptr": terms, "CONFIG": config}
        return Launch(kernel, heads * tiles * parts, **arguments, **tile.compiler_options())

    for_q = launch(
        q_gradient_kernel, ceil_div(rows, q_tile.rows), q_tile, q_parts,
        {"whole_tiles": call.k_len % q_tile.keys == 0, "scans_mask": scans_mask},
        out=heads_group(output), stats_ptr=stats, q_grad=heads_group(q_grad), sink_terms_ptr=sink_terms,
    )  # fmt: skip
    for_kv = launch(
        kv_gradient_kernel, ceil_div(call.k_len, kv_tile.keys), kv_tile, kv_parts,
        {"whole_tiles": True},  # a key past the end is never stored, so it needs no bound
        section=backward_section(rows, (block + v_block) * q.element_size()) if call.causal else 1,
        k_grad=heads_group(k_grad), v_grad=heads_group(v_grad),
    )  # fmt: skip
    return [for_q, for_kv]
