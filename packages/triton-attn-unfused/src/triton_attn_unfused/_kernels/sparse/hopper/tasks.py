"""A task is one query, some of the heads that share a key head, and one split of the slots."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class Task(NamedTuple):
    query: Any
    kv_head: Any
    split: Any
    first_head: Any
    heads: Any  # that exist from the first on
    first_row: Any  # among all of the call's


@gluon.jit
def find_task(problem, index, CONFIG: gl.constexpr):
    # Tasks that read the same rows of the cache are neighbours, so that L2 serves all but the first.
    HEAD_TILES: gl.constexpr = (CONFIG.group + CONFIG.heads - 1) // CONFIG.heads
    first_member, rest = index % HEAD_TILES * CONFIG.heads, index // HEAD_TILES
    kv_head, rest = (rest % CONFIG.kv_heads).to(gl.int64), rest // CONFIG.kv_heads
    split, query = (rest % problem.splits).to(gl.int32), (rest // problem.splits).to(gl.int64)
    first_head = kv_head * CONFIG.group + first_member
    first_row = query * CONFIG.kv_heads * CONFIG.group + first_head
    return Task(query, kv_head, split, first_head, CONFIG.group - first_member, first_row)
