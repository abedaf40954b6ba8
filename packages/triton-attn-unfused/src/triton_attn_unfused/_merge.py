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
    """Return the output and the log-sum-exp of attention over a whole context, from those over its shards.

    A query that is empty on every shard gives zeros and -inf. It has no gradient: `backward` through a new result
    raises.

    Args:
        outs: `[shards, queries, heads, v_dim]` in float16, bfloat16 or float32.
        lses: float32 `[shards, queries, heads]`, natural logarithms. -inf marks an empty shard, and so does
            FlashMLA's +inf. That shard's output is ignored.
        out: where to put the output.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return merge_op(outs, lses, out, backend)
