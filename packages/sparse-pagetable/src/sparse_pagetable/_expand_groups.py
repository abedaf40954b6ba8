"""Expanding chosen groups of tokens into token positions."""

import torch

from ._runtime.backend import Backend
from ._runtime.checks import INDEX_DTYPES, MAX_ROW_ELEMENTS, check_int, check_tensor, is_traced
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
    """Expand each query's chosen groups of tokens into the token positions that it attends to.

    This is for models that score pooled groups of tokens, such as Qwen 4 and GLM-5.3. Group g holds the `group_size`
    positions that start at `g * group_size`. Choose the groups with `topk(scores, k, lengths=lengths // group_size)`.

    Each row of the result lists the positions of the chosen groups, in the order given. Then come the positions of the
    incomplete group at the end of the query's context, if there is one, and then -1. One GPU thread block handles a
    whole row, so this suits rows about as wide as a top k. A row may have at most 2^30 positions.

    Args:
        groups: `[queries, k]`, int32 or int64. A group that is negative, or does not lie wholly within the query's
            length, is left out, and leaves no gap.
        lengths: `[queries]`, int32 or int64. How many tokens, not groups, each query may see.
        group_size: the number of tokens in a group.
        out: `[queries, (k + 1) * group_size - 1]`, int32, to hold the result.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The positions, `[queries, (k + 1) * group_size - 1]` in int32.
    """
    return expand_groups_op(groups, lengths, group_size, out, backend)
