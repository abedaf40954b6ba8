"""`softmax(scale * q . k[slots]) @ v[slots]`, streaming over each query's slots, with logits in base 2.

A program takes one query, some of the heads that share a key head, and a share of the slots. The second result is the
log-sum-exp, or with PROBS the probabilities. Given scratch, it leaves both results for the merge to finish.
"""

import triton
import triton.language as tl

from .._checks import MAX_SINK
from .._runtime.device_functions import LOG2_E, aligned, rounded_to, runtime_range, wait_for_earlier_kernels
from .blocks import dot, finite_or_zero, reciprocal_or_one, store_vectors
from .shares import PEAK, TOTAL, WIDTH_STEP
from .sparse_merge import TILE_PEAKS, log_sum_exp
from .sparse_rows import decode_rows, end_of_real_slots, load_pieces, load_rows, load_slots, names_a_row, prefetch_rows

_MAX_SINK = tl.constexpr(MAX_SINK)
_SCANNED_TILES = tl.constexpr(4)  # a share of no more is over too soon for a look ahead to pay


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`tl.zeros` refuses an item of a tuple as a size."""
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def _logits(q, keys, real, scale, always, PRECISION: tl.constexpr):
    ROWS: tl.constexpr = q[0].shape[0]
    logits = _zeros(ROWS, real.shape[0])
    if ROWS < 64:
        for i in tl.static_range(len(q)):
            logits = dot(q[i], tl.trans(keys[i]), logits, PRECISION)
        logits = tl.where(real[None, :], logits * scale, float("-inf"))
    else:
        # Where Triton sees one product feed another, both of Hopper's warp groups compute all of the first. Scaling
        # each piece apart, and a branch that is always taken, keep that from it.
        for i in tl.static_range(len(q)):
            logits += dot(q[i], tl.trans(keys[i]), _zeros(ROWS, real.shape[0]), PRECISION) * scale
        if always:
            logits = tl.where(real[None, :], logits, float("-inf"))
    return logits


@triton.jit(do_not_specialize=["k", "num_slots", "kv_heads", "splits", "share", "width", "slots_row_stride"])
def sparse_attention_kernel(
    q_ptr, k_ptr, v_ptr, slots_ptr, sinks_ptr, out_ptr, second_ptr, scratch_ptr, scale, k, num_slots, kv_heads, splits,
    share, width, q_strides, k_strides, v_strides, slots_row_stride, slots_stride, sinks_stride, out_strides,
    K_SLOT_STRIDE: tl.constexpr, V_SLOT_STRIDE: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    WIDTHS: tl.constexpr, V_DIM: tl.constexpr, V_WIDTHS: tl.constexpr, V_IN_K: tl.constexpr, FORMAT: tl.constexpr,
    PROBS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, READ_AHEAD: tl.constexpr, PRECISION: tl.constexpr,
    PREFETCH_BYTES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    # Programs that read the same rows are neighbours, so that L2 serves all but the first.
    ROW_TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    member, rest = tl.program_id(0) % ROW_TILES * ROWS + tl.arange(0, ROWS), tl.program_id(0) // ROW_TILES
    kv_head, rest = (rest % kv_heads).to(tl.int64), rest // kv_heads
    split, query = rest % splits, (rest // splits).to(tl.int64)
    head, exists = kv_head * GROUP + member, member < GROUP
    row = query * kv_heads * GROUP + head
    k_ptr, v_ptr = k_ptr + kv_head * k_strides[0], v_ptr + kv_head * v_strides[0]
    slots_ptr += query * slots_row_stride
    if scratch_ptr is not None:
        scratch_ptr += (row * splits + split) * aligned(width, WIDTH_STEP)

    q = load_pieces(q_ptr + query * q_strides[0] + head * q_strides[1], exists, q_strides[2], DIM, WIDTHS)
    start, stop = split * share, tl.minimum((split + 1) * share, k)
    slot, end = load_slots(slots_ptr, slots_stride, start, stop, KEYS), stop
    if not PROBS and share > _SCANNED_TILES * KEYS:
        end = end_of_real_slots(slots_ptr, slots_stride, start, stop, num_slots)
    if READ_AHEAD:
        loaded = load_rows(k_ptr, slot, num_slots, k_strides[1], K_SLOT_STRIDE, DIM, WIDTHS, FORMAT)
        slot_ahead = load_slots(slots_ptr, slots_stride, start + KEYS, stop, KEYS)

    # Summing weights across a tile takes barriers, so the short tiles that are read ahead leave it to the end.
    peak, total, sums = tl.full([ROWS], float("-inf"), tl.float32), _zeros(ROWS, KEYS if READ_AHEAD else 1), ()
    for i in tl.static_range(len(V_WIDTHS)):
        sums += (_zeros(ROWS, V_WIDTHS[i]),)
    if sinks_ptr is not None:  # a sink is a key with no value, which the first share has already seen
        sink = tl.load(sinks_ptr + head * sinks_stride, mask=exists, other=0).to(tl.float32)
        peak = tl.where(split == 0, tl.where(sink > _MAX_SINK, _MAX_SINK, sink) * LOG2_E, peak)
        total += tl.where(split == 0, 1.0 / total.shape[1], 0.0)

    # If the loop could be skipped, Hopper's assembler would wait for each of its matrix instructions in turn.
    end = tl.maximum(end, start + 1)
    tl.assume(end > start)
    for first in runtime_range(start, end, KEYS):
        if READ_AHEAD:  # by hand, where Triton does not
            keys = decode_rows(loaded, WIDTHS, FORMAT)
            loaded = load_rows(k_ptr, slot_ahead, num_slots, k_strides[1], K_SLOT_STRIDE, DIM, WIDTHS, FORMAT)
            next_slot, slot_ahead = slot_ahead, load_slots(slots_ptr, slots_stride, first + 2 * KEYS, stop, KEYS)
        else:
            next_slot = load_slots(slots_ptr, slots_stride, first + KEYS, stop, KEYS)
            loaded = load_rows(k_ptr, slot, num_slots, k_strides[1], K_SLOT_STRIDE, DIM, WIDTHS, FORMAT)
            keys = decode_rows(loaded, WIDTHS, FORMAT)

        if PREFETCH_BYTES:  # with shared memory full, Triton asks for the next tile only when this one is done
            prefetch_rows(
                k_ptr, slots_ptr, slots_stride, first + KEYS, stop, num_slots, K_SLOT_STRIDE, KEYS, PREFETCH_BYTES
            )
        logits = _logits(q, keys, names_a_row(slot, num_slots), scale * LOG2_E, share > 0, PRECISION)
        if V_IN_K:
            values = keys
        else:  # only now, so that they can take the shared memory of the keys
            values = load_rows(v_ptr, slot, num_slots, v_strides[1], V_SLOT_STRIDE, V_DIM, V_WIDTHS, FORMAT)
            values = decode_rows(values, V_WIDTHS, FORMAT)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shift = finite_or_zero(new_peak)
        weights, decay = tl.exp2(logits - shift[:, None]), tl.exp2(peak - shift)[:, None]
        peak, new_sums = new_peak, ()
        for i in tl.static_range(len(V_WIDTHS)):
            new_sums += (dot(weights, values[i], sums[i] * decay, PRECISION),)
        sums, slot = new_sums, next_slot
        total = total * decay + (weights if READ_AHEAD else tl.sum(weights, 1, keep_dims=True))
        if PROBS:
            column, probs = first + tl.arange(0, KEYS)[None, :], rounded_to(weights, second_ptr.dtype.element_ty)
            tl.store(second_ptr + row[:, None] * k + column, probs, mask=exists[:, None] & (column < k))
            tl.store(scratch_ptr + V_DIM + TILE_PEAKS + (first - start) // KEYS, peak, mask=exists)

    total = tl.sum(total, 1)
    if scratch_ptr is None:
        out_ptr += query * out_strides[0] + head * out_strides[1]
        for i in tl.static_range(len(V_WIDTHS)):
            result = sums[i] * reciprocal_or_one(total)[:, None]
            store_vectors(out_ptr, result, exists, i * V_WIDTHS[0], out_strides[2], V_DIM, V_WIDTHS[i])
        tl.store(second_ptr + row, log_sum_exp(peak, total), mask=exists)
    else:
        for i in tl.static_range(len(V_WIDTHS)):
            store_vectors(scratch_ptr, sums[i], exists, i * V_WIDTHS[0], 1, V_DIM, V_WIDTHS[i])
        tl.store(scratch_ptr + V_DIM + PEAK, peak, mask=exists)
        tl.store(scratch_ptr + V_DIM + TOTAL, total, mask=exists)
