"""Check one workload's contenders against the reference, then time them."""

from functools import partial
from types import SimpleNamespace

import torch

from benchkit import timing


def _outcome(contender, inputs):
    fresh = {name: value.clone() if torch.is_tensor(value) else value for name, value in vars(inputs).items()}
    results = contender(SimpleNamespace(**fresh))
    return results if isinstance(results, tuple) else (results,)


def verify(workload, contenders, inputs):
    expected = _outcome(partial(workload.ours, backend="torch"), inputs)
    for name, contender in contenders.items():
        for result, wanted in zip(_outcome(contender, inputs), expected, strict=True):
            if workload.tolerance:
                same = torch.allclose(result.float(), wanted.float(), workload.tolerance, workload.tolerance)
            else:
                same = torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (result, wanted)))
            if not same:
                raise RuntimeError(f"{name} gives a wrong result for {workload.name}")


def measure(workload):
    """The workload's row of the results file. Times are in microseconds."""
    contenders = {"ours": partial(workload.ours, backend="triton"), **workload.peers}
    count = timing.sets_needed(workload.moved_bytes)
    sets = [workload.make()] * count if workload.inputs_in_l2 else [workload.make() for _ in range(count)]
    verify(workload, contenders, sets[0])
    calls = {name: [partial(call, inputs) for inputs in sets] for name, call in contenders.items()}
    if workload.data_movement:
        calls |= timing.copy_calls(workload.moved_bytes, workload.inputs_in_l2)
    if workload.decode_write:
        calls |= timing.empty_kernel_calls()
    times = timing.device_times({name: timing.capture(each) for name, each in calls.items()})
    peers = {name: times[name] for name in workload.peers}
    row = {"name": workload.name, "moved_bytes": workload.moved_bytes, "ours": times["ours"], "peers": peers}

    # Each target is the most that ours may take, as a multiple of the time it names.
    targets = {peer: 1 / speedup for peer, speedup in workload.speedups.items()}
    if workload.data_movement:
        row["copy"] = min(times["torch copy"], times["triton copy"])
        targets.setdefault(min(peers, key=peers.get), 1.03)
        if workload.moved_bytes >= 16e6 and not workload.random_reads:
            targets["copy"] = 1.12
    if workload.decode_write:
        row["empty kernel"], targets["empty kernel"] = times["empty kernel"], 1.5
    if workload.host_time:
        row["host"] = {"ours": timing.host_time(lambda: workload.ours(sets[0], "auto")), "add": timing.add_host_time()}
    return row | {"targets": targets}
