"""The launches and scratch behind `attention`, `attention_with_probs` and `key_mass`."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from .._runtime.launch import Launch
from .._runtime.memory import Launcher, with_scratch
from .._runtime.plans import addresses_of, picker
from .attention import attention_kernel, attention_merge_kernel
from .attention_arguments import Problem, Shape, attention_arguments, key_mass_arguments
from .attention_tiles import MERGE_SPLITS
from .key_mass import key_mass_kernel
from .shares import merge_tile
from .tiles import exact_precision, follow_matmul_precision


def _launch(kernel: Any, q: torch.Tensor, programs: int, arguments: dict[str, Any], *absent: str) -> Launcher:
    """`absent` names the last pointers, which the launch is then not given."""

    def make(precision: str) -> Launch:
        # In Triton 3.4 to 3.6, an item that is not itself a constexpr cannot be passed on or used as a size.
        shape = Shape._make(map(tl.constexpr, arguments["SHAPE"]._replace(precision=precision)))
        given: dict[str, Any] = arguments | dict.fromkeys(absent) | {"SHAPE": shape}
        return Launch(kernel, programs, **given)

    return follow_matmul_precision(q.dtype, exact_precision(q.device), make)


def _run(launch: Launcher, *operands: Any) -> None:
    launch(operands, addresses_of(operands))


def _plan_merged_shares(problem: Problem, out: torch.Tensor | None, stats: bool) -> Launcher:
    """Launches that take q, k, v, mask, alibi, sinks and `out`, then the stats if they are wanted."""
    q, (programs, arguments) = problem.q, attention_arguments(problem, out, two_passes=False)
    (batch, q_len, heads, _), v_dim = q.shape, arguments["SHAPE"].v_dim
    attend, rows = _launch(attention_kernel, q, programs, arguments), batch * heads * q_len
    per_row, merge_shape = merge_tile(problem.splits, v_dim, MERGE_SPLITS)
    common = {name: arguments[name] for name in attention_merge_kernel.arg_names if name in arguments}
    common |= {} if stats else {"stats_ptr": None}
    merge = Launch(attention_merge_kernel, rows * per_row, heads=heads, V_DIM=v_dim, **common | merge_shape)
    inputs, no_results = picker(range(6)), (None, None, None)  # the shares take the place of out, probs and stats
    shares_sinks_and_results = picker([-1, 5, 6, 7] if stats else [-1, 5, 6])

    def attend_and_merge(operands: tuple[Any, ...], addresses: tuple[Any, ...]) -> None:
        attend((*inputs(operands), *no_results, operands[-1]), (*inputs(addresses), *no_results, addresses[-1]))
        merge(shares_sinks_and_results(operands), shares_sinks_and_results(addresses))

    return with_scratch(attend_and_merge, rows * problem.splits * arguments["WIDTH"], torch.float32, q.device)


def _with_stats(launch: Launcher, q: torch.Tensor) -> Launcher:
    return with_scratch(launch, 2 * q.shape[:3].numel(), torch.float32, q.device)


def _plan_probs(problem: Problem, out: torch.Tensor | None, probs: torch.Tensor) -> Launcher:
    """Launches that take q, k, v, mask, alibi, sinks, `out` and `probs`."""
    q = problem.q
    if problem.splits == 1:
        return _launch(attention_kernel, q, *attention_arguments(problem, out, probs), "stats_ptr", "shares_ptr")
    attend_and_merge = _plan_merged_shares(problem, out, stats=True)
    write_probs = _launch(attention_kernel, q, *attention_arguments(problem, None, probs), "shares_ptr")

    def merge_and_write_probs(operands: tuple[Any, ...], addresses: tuple[Any, ...]) -> None:
        q, k, _, mask, alibi, _, _, probs, stats = operands
        _run(attend_and_merge, *operands[:7], stats)
        _run(write_probs, q, k, None, mask, alibi, None, None, probs, stats)

    return _with_stats(merge_and_write_probs, q)


def plan_attention(out: torch.Tensor, **inputs: Any) -> Launcher:
    problem = Problem(**inputs)
    if problem.splits > 1:
        return _plan_merged_shares(problem, out, stats=False)
    programs, arguments = attention_arguments(problem, out, two_passes=False)
    return _launch(attention_kernel, problem.q, programs, arguments, "probs_ptr", "stats_ptr", "shares_ptr")


def plan_attention_with_probs(out: Sequence[torch.Tensor], **inputs: Any) -> Launcher:
    return _plan_probs(Problem(**inputs), out[0], out[1])


def plan_probabilities(out: torch.Tensor, **inputs: Any) -> Launcher:
    launch = _plan_probs(Problem(**inputs), None, out)
    return lambda operands, _: _run(launch, *operands[:2], None, *operands[2:5], None, operands[5])


def plan_key_mass(out: torch.Tensor, **inputs: Any) -> Launcher:
    problem = Problem(**inputs)
    no_probs = [None] * (problem.splits == 1)  # the kernel itself takes `probs` before the stats; a merge does not
    if problem.splits > 1:
        find_stats = _plan_merged_shares(problem, None, stats=True)
    else:
        find_stats = _launch(attention_kernel, problem.q, *attention_arguments(problem, None), "shares_ptr")
    add_up = _launch(key_mass_kernel, problem.q, *key_mass_arguments(problem))

    def find_stats_and_add_up(operands: tuple[Any, ...], addresses: tuple[Any, ...]) -> None:
        q, k, mask, alibi, sinks, mass, stats = operands
        _run(find_stats, q, k, None, mask, alibi, sinks, None, *no_probs, stats)
        _run(add_up, q, k, mask, alibi, stats, mass)

    return _with_stats(find_stats_and_add_up, problem.q)
