"""States kept in a pool, and updated in place."""

import torch

from ._checks import check_filter, check_per_sequence, check_pool, check_room_for_drafts, check_sequences, history_len
from ._runtime.backend import Backend
from ._runtime.checks import check_int, check_tensor, is_traced
from ._runtime.operation import operation
from ._runtime.parameters import Batched, WrittenCache
from ._runtime.plan import Result
from ._runtime.sizes import ceil_div, maximum

USE_VARLEN_CONV1D = "train with varlen_conv1d"


@operation()
def update_states_op(
    pool: WrittenCache,
    slots: Batched,
    x: Batched,
    cu_seqlens: Batched,
    has_initial_state: Batched | bool,
    source_slots: Batched | None,
    skip_slot: int | None,
) -> None:
    check_sequences(x, cu_seqlens)
    check_pool("pool", pool, x)
    sequences = cu_seqlens.shape[0] - 1
    check_tensor("slots", slots)
    check_per_sequence("slots", slots, sequences, x.device)
    check_per_sequence("source_slots", source_slots, sequences, x.device)
    if skip_slot is not None:
        check_int("skip_slot", skip_slot)
    if isinstance(has_initial_state, torch.Tensor):
        check_per_sequence("has_initial_state", has_initial_state, sequences, x.device, [torch.bool])
    elif not isinstance(has_initial_state, bool):
        raise TypeError(f"has_initial_state must be a bool or a torch.Tensor, got {type(has_initial_state).__name__}")


def update_states(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    *,
    has_initial_state: bool | torch.Tensor,
    source_slots: torch.Tensor | None = None,
    skip_slot: int | None = None,
    backend: Backend = "auto",
) -> None:
    """Shift each sequence's tokens into `pool[slots]`. The write records no gradient.

    Vectors of `[sequences]` may be longer, and their other entries are ignored.

    Args:
        pool: `[slots, dim, state_len]`, oldest first, with either of the last two dimensions contiguous, or neither.
        slots: int32 or int64 `[sequences]`. A sequence whose slot is negative or past the end is skipped.
        x: `[tokens, dim]`, the sequences packed one after another. In the pool's dtype it is copied bit for bit.
            Among float16, bfloat16 and float32, the two dtypes may differ.
        cu_seqlens: int32 or int64 `[sequences + 1]`; sequence s is `x[cu_seqlens[s]:cu_seqlens[s + 1]]`. It is
            skipped unless `0 <= start < end <= tokens`.
        has_initial_state: a bool, or bool `[sequences]`. Where False, zeros stand for the earlier state.
        source_slots: int32 or int64 `[sequences]`, where to read the earlier state instead of `slots`. Sequences may
            share a source that no other sequence writes to. One that is negative or past the end gives zeros.
        skip_slot: one more slot that counts as past the end.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    update_states_op(pool, slots, x, cu_seqlens, has_initial_state, source_slots, skip_slot, backend)


@operation(for_gradient=USE_VARLEN_CONV1D)
def causal_conv1d_op(
    pool: WrittenCache,
    slots: Batched,
    x: Batched,
    cu_seqlens: Batched,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    has_initial_state: Batched | bool,
    source_slots: Batched | None,
    accepted: Batched | None,
    activation: str | None,
    dilation: int,
    skip_slot: int | None,
) -> Result:
    check_sequences(x, cu_seqlens)
    check_filter(x, weight, bias, activation, dilation)
    update_states_op.declaration.check(pool, slots, x, cu_seqlens, has_initial_state, source_slots, skip_slot)
    sequences, history = cu_seqlens.shape[0] - 1, history_len(weight, 1 if is_traced(dilation) else dilation)
    check_pool("pool", pool, x, history)
    check_per_sequence("accepted", accepted, sequences, x.device)
    if accepted is not None:  # only the device knows the lengths, so every token counts, even one in no sequence
        check_room_for_drafts("pool", pool, history, ceil_div(x.shape[0], maximum(sequences, 1)))
    return Result("out", tuple(x.shape), x.dtype)


def causal_conv1d(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    has_initial_state: bool | torch.Tensor,
    source_slots: torch.Tensor | None = None,
    accepted: torch.Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    skip_slot: int | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return the depthwise causal convolution `[tokens, dim]` of each sequence, and `update_states`, in one launch.

    `out[t] = activation(bias + sum over k of weight[:, k] * x[t - (width - 1 - k) * dilation])`, in float32, with `x`
    rounded to the pool's dtype. The state's last `history = (width - 1) * dilation` columns precede the sequence.
    Any chunking gives the same bits. Skipped sequences, and tokens in no sequence, give zeros. It has no gradient:
    `backward` through a new result raises.

    Args:
        pool: as for `update_states`, in float16, bfloat16 or float32, with `state_len >= history`.
        slots: as for `update_states`.
        x: as for `update_states`.
        cu_seqlens: as for `update_states`.
        weight: `[dim, width]` in any of those dtypes, for a width of 1 to 64.
        bias: `[dim]` in any of those dtypes.
        has_initial_state: as for `update_states`.
        source_slots: as for `update_states`.
        accepted: int32 or int64 `[sequences]`, how many tokens of each sequence's last call were accepted. The
            history is then read from column `accepted - 1` on. Its last `history - 1` columns and all the new tokens
            are written from column 0 on, so a sequence may have `state_len - history + 1` tokens. A longer one is
            skipped, and so is one with an earlier state whose `accepted` is not from 1 to that number. The call is
            refused if `tokens` is more than that number times `sequences`.
        activation: None, or `"silu"`, which is also called `"swish"`.
        dilation: the distance between the tokens that the filter reads, from 1 to 4,096.
        skip_slot: as for `update_states`.
        out: where to put the result. It must not be `x`.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return causal_conv1d_op(
        pool, slots, x, cu_seqlens, weight, bias, has_initial_state, source_slots, accepted, activation, dilation,
        skip_slot, out, backend,
    )  # fmt: skip
