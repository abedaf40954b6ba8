"""Check one workload's contenders against the reference, then time them."""

import re
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from benchkit import timing
from benchkit.report import LEVEL

FP8_STEP = 0.13  # from one e4m3 value to the next
NATIVE, DROP_IN_LIMIT = "the native call", 1.1


def _outcome(contender, inputs):
    results = contender(SimpleNamespace(**tree_map_only(torch.Tensor, torch.clone, vars(inputs))))
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _agree(results, expected, tolerance):
    if tolerance:
        pairs = zip(results, expected, strict=True)
        return all(torch.allclose(result.float(), wanted.float(), tolerance, tolerance) for result, wanted in pairs)
    in_bytes = [[tensor.contiguous().view(-1).view(torch.uint8) for tensor in side] for side in (results, expected)]
    return all(torch.equal(*pair) for pair in zip(*in_bytes, strict=True))


def verify(workload, contenders, inputs):
    expected = _outcome(partial(workload.ours, backend="torch"), inputs)
    for name, contender in contenders.items():
        results = _outcome(contender, inputs)
        if workload.agree:
            same = workload.agree(inputs, results, expected)
        elif workload.decode_fp8 and name != "ours":
            same = _agree([workload.decode_fp8(*results)], [workload.decode_fp8(*expected)], FP8_STEP)
        else:
            same = _agree(results, expected, workload.tolerance)
        if not same:
            raise RuntimeError(f"{name} gives a wrong result for {workload.name}")


def _peak_over_results(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = call()
    return (torch.cuda.max_memory_allocated() - before) / sum(result.nbytes for result in results)


def _checked_calls(workload, others):
    """For our kernels and each of the others, a call on every input set. Only ours and the peers are checked."""
    contenders = {"ours": partial(workload.ours, backend="triton"), **others}
    count = timing.sets_needed(workload.moved_bytes)
    sets = [workload.make()] * count if workload.inputs_in_l2 else [workload.make() for _ in range(count)]
    verify(workload, {name: call for name, call in contenders.items() if name in ("ours", *workload.peers)}, sets[0])
    return {name: [partial(call, inputs) for inputs in sets] for name, call in contenders.items()}


def _times(workload, calls):
    return timing.device_times({name: timing.capture(each, workload.calls_per_graph) for name, each in calls.items()})


def measure_alone(workload):
    return {"name": workload.name, "peers": {}, "targets": {}} | _times(workload, _checked_calls(workload, {}))


def measure(workload):
    """The workload's row of the results file. Times are in microseconds."""
    yardsticks = workload.yardsticks | ({NATIVE: workload.native} if workload.native else {})
    calls = _checked_calls(workload, workload.peers | yardsticks)
    if workload.data_movement:
        calls |= timing.copy_calls(workload.moved_bytes, workload.inputs_in_l2)
    times = _times(workload, calls)
    peers = {name: times[name] for name in workload.peers}
    row = {"name": workload.name, "operation": workload.operation or re.search(r"`\w+`", workload.name)[0]}
    row |= {"moved_bytes": workload.moved_bytes, "ours": times["ours"], "peers": peers}

    # Each target is the most that ours may take, as a multiple of the time it names.
    targets = {peer: 1 / speedup for peer, speedup in workload.speedups.items()}
    for name in yardsticks:
        row[name], targets[name] = times[name], DROP_IN_LIMIT if name == NATIVE else 1.0
    if peers and (workload.data_movement if workload.keeps_up is None else workload.keeps_up):
        targets.setdefault(min(peers, key=peers.get), LEVEL)
    if workload.data_movement:
        row["copy"] = min(times["torch copy"], times["triton copy"])
        if workload.moved_bytes >= 16e6 and workload.copy_limit:
            targets["copy"] = workload.copy_limit
    if workload.decode_write:
        targets["copy"] = 1.1
    if workload.memory_limit:
        row["memory"] = {"ratio": _peak_over_results(calls["ours"][0]), "limit": workload.memory_limit}
    return row | {"targets": targets}
