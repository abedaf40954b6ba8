"""Chosen groups of tokens to their positions."""

import torch

from ._checks import MAX_ROW_ELEMENTS
from ._runtime.backend import Backend
from ._runtime.checks import INDEX_DTYPES, check_int, check_tensor, is_traced
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Table
from ._runtime.plan import Result


@operation()
def expand_groups_op(groups: Table, lengths: Batched, group_size: int) -> Result:
    check_tensor("groups", groups, ["queries", "k"], dtypes=INDEX_DTYPES)
    queries, k = groups.shape
    check_tensor("lengths", lengths, [queries], dtypes=INDEX_DTYPES, device=groups.device)
    check_int("group_size", group_size, 1, MAX_ROW_ELEMENTS)
    width = (k + 1) * group_size - 1
    if not is_traced(group_size) and width > MAX_ROW_ELEMENTS:
        raise ValueError(f"groups must expand to rows of at most {MAX_ROW_ELEMENTS}, got {width}")
    return Result("out", (queries, width), torch.int32)


def expand_groups(
    groups: torch.Tensor,
    lengths: torch.Tensor,
    group_size: int,
    *,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return int32 `[queries, (k + 1) * group_size - 1]`: the positions that each query attends to, then -1.

    First come those of its chosen groups, in the order given, and then those of the incomplete group that ends its
    length. Group g holds the `group_size` positions from `g * group_size` on.

    Args:
        groups: int32 or int64 `[queries, k]`. One that is negative, or not wholly within the length, is left out.
        lengths: int32 or int64 `[queries]`, how many positions each query may see. They count tokens, not groups.
        group_size: tokens in a group.
        out: where to put the result.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return expand_groups_op(groups, lengths, group_size, out, backend)
