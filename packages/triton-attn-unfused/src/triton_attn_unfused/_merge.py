"""Joining the results of attention over several shards of a context."""

from typing import Annotated

import torch

from ._runtime.backend import Backend
from ._runtime.checks import FLOAT_DTYPES, check_tensor
from ._runtime.operation import operation
from ._runtime.parameters import Free
from ._runtime.plan import Result

Shards = Annotated[torch.Tensor, Free(1)]  # [shards, queries, ...]


@operation(outs=1, for_gradient="weigh the outputs by lses.softmax(0) in PyTorch")
def merge_op(outs: Shards, lses: Shards) -> tuple[Result, Result]:
    check_tensor("outs", outs, ["shards", "queries", "heads", "v_dim"], dtypes=FLOAT_DTYPES)
    check_tensor("lses", lses, outs.shape[:3], dtypes=[torch.float32], device=outs.device)
    return Result("out", tuple(outs.shape[1:]), outs.dtype), Result("lse", tuple(lses.shape[1:]), torch.float32)


def merge(
    outs: torch.Tensor, lses: torch.Tensor, *, out: torch.Tensor | None = None, backend: Backend = "auto"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Combine the results of attention over several shards of a context into the result for the whole context.

    If the model has sinks, pass them to the attention of one shard only.

    Args:
        outs: `[shards, queries, heads, v_dim]`, each shard's output, in float16, bfloat16 or float32.
        lses: float32 `[shards, queries, heads]`, each shard's natural log-sum-exp. Either -inf or FlashMLA's +inf marks
            a shard that is empty for that query, and its output is then ignored.
        out: `[queries, heads, v_dim]` in the dtype of `outs`, to hold the output.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        out: `[queries, heads, v_dim]` in the dtype of `outs`. It is zero for a query whose shards are all empty.
        lse: float32 `[queries, heads]`. It is -inf for such a query.
    """
    return merge_op(outs, lses, out, backend)
