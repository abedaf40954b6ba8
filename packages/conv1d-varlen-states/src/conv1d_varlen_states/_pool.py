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
    """Shift each sequence's new tokens into its state in a pool, in place.

    Each state becomes the last `state_len` tokens of the earlier state followed by the new tokens. An empty sequence
    leaves its slot as it is. Any `[sequences]` argument may be longer than that; its extra entries are ignored.

    Args:
        pool: `[slots, dim, state_len]`, oldest token first, in the dtype of `x`. Tokens are then copied bit for bit. If
            `x` is float16, bfloat16 or float32, the pool may have any of those three dtypes.
        slots: `[sequences]`, int32 or int64. Each sequence's slot in the pool. A sequence is skipped if its slot is
            negative or past the end. If two sequences have the same slot, its contents are unspecified.
        x: `[tokens, dim]`, the packed sequences, in any dtype of up to 8 bytes.
        cu_seqlens: `[sequences + 1]`, int32 or int64. Sequence s is `x[cu_seqlens[s]:cu_seqlens[s + 1]]`.
        has_initial_state: a bool, or a bool tensor `[sequences]`. Where it is False, the earlier state counts as zeros,
            whatever the pool holds, NaN included.
        source_slots: `[sequences]`, int32 or int64. The slots to read the earlier states from, if not `slots`; for
            example, that of a shared prefix. Sequences may share a source, provided that no other sequence in the call
            writes to it. A source that is negative or past the end reads as zeros.
        skip_slot: a slot to treat as padding, in both `slots` and `source_slots`.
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
    """Convolve each sequence, continuing from its state in a pool, and update that state as `update_states` does.

    `out[t] = activation(bias + sum over k of weight[:, k] * x[t - (width - 1 - k) * dilation])`, computed in float32.
    The filter reaches `history = (width - 1) * dilation` tokens back. Before a sequence's first token, it reads the
    last `history` columns of the state. It reads `x` rounded to the pool's dtype, so the results have the same bits
    however a sequence is split into calls.

    Prefill and decode sequences can share one call. Skipped sequences, and tokens that are in no sequence, give zeros.
    If two sequences have the same slot, their results are unspecified. There is no gradient: `backward` through a new
    result raises. Train with `varlen_conv1d`.

    **Speculative decoding.** With `accepted`, the rejected draft tokens of the previous call are rolled back. The
    results have the same bits as if those tokens had never been passed. The pool then has vLLM's layout:

    - For up to n tokens of each sequence in one call, the pool needs a `state_len` of `history - 1 + n`.
    - A call reads `history` columns, starting at column `accepted - 1`. It writes the last `history - 1` of them and
      then all the new tokens, starting at column 0.
    - Prefill into `pool[..., :history]`, without `accepted`. In the first call with drafts, `accepted` is then 1.
    - The call is refused if `tokens > n * sequences`, where padding counts as tokens.
    - The host cannot see each sequence's values, so two other mistakes raise no error. A sequence is skipped if it has
      more than n tokens, or if it has an earlier state and its `accepted` is not between 1 and n.

    Args:
        pool: `[slots, dim, state_len]` in float16, bfloat16 or float32, with `state_len >= history`.
        slots: `[sequences]`, as in `update_states`.
        x: `[tokens, dim]`, the packed sequences, in float16, bfloat16 or float32.
        cu_seqlens: `[sequences + 1]`, as in `update_states`. If every sequence has one token, it is `0, 1, 2, ...`.
        weight: `[dim, width]` in float16, bfloat16 or float32, with a width of 1 to 64.
        bias: `[dim]` in float16, bfloat16 or float32.
        has_initial_state: a bool or `[sequences]`, as in `update_states`.
        source_slots: `[sequences]`, as in `update_states`.
        accepted: `[sequences]` or longer, int32 or int64. How many tokens of each sequence's previous call were
            accepted, which is at least 1.
        activation: None, or `"silu"`, which is also called `"swish"`.
        dilation: the distance between the tokens that the filter reads, from 1 to 4,096.
        skip_slot: as in `update_states`.
        out: `[tokens, dim]`, to hold the result. It must not overlap `x`.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The convolution, `[tokens, dim]` in the dtype of `x`.
    """
    return causal_conv1d_op(
        pool, slots, x, cu_seqlens, weight, bias, has_initial_state, source_slots, accepted, activation, dilation,
        skip_slot, out, backend,
    )  # fmt: skip
