import os
import re
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import conv1d_varlen_states
import kv_copy
import nsa_index_cache
import sparse_pagetable
import triton_attn_unfused
from pipeline.__main__ import main
from pipeline.batch import Batch, schedule
from pipeline.decode_graph import DecodeGraph
from pipeline.layer import PagedLayer
from pipeline.pages import Pages
from testkit.buffers import with_peak_memory
from testkit.readme import run_python

SMALL = "--requests 3 --context 24 --steps 2 --top-k 8 --heads 2 --index-heads 4 --page-size 4 --chunk 10"


def test_prompts_are_prefilled_in_chunks_while_others_decode():
    steps = [([list(run) for run in batch.positions], prompt) for batch, prompt in schedule([3, 4], steps=1, chunk=2)]
    assert steps == [([[0, 1], []], 2), ([[2], [0]], 2), ([[3], [1, 2]], 2), ([[], [3]], 1), ([[], [4]], 0)]


def test_a_later_request_joins_on_the_pages_of_a_finished_one(device):
    steps = [[request for request, _, _ in batch.spans()] for batch, _ in schedule([1, 1, 1], steps=2, chunk=9)]
    assert steps == [[0, 1], [0, 1], [0, 1, 2], [2], [2]]
    pages = Pages([4, 4], 2, device)
    pages.make_room(Batch([range(3), range(0)]))
    first = pages.table[0].tolist()
    pages.release(0)
    pages.make_room(Batch([range(0), range(4)]))
    assert pages.table.tolist() == [[-1, -1], first[::-1]]


def test_the_default_run_on_a_cpu_uses_the_kernels():
    path = os.pathsep.join([str(Path(__file__).parent), *map(os.path.abspath, filter(None, sys.path))])
    code = "import runpy; runpy.run_module('pipeline', run_name='__main__')"
    process = run_python(code, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 0, process.stderr
    assert process.stdout.count(" triton ") == 8
    assert "(glue)" not in process.stdout
    assert "69 of 69 in all" in process.stdout


@pytest.mark.allocator
@pytest.mark.parametrize("sizes", ["", "--page-size 1 --top-k 33", "--requests 10 --context 5 --chunk 3"])
def test_both_paths_match_the_dense_computation_and_each_other(sizes, backend, capsys):
    assert main([*SMALL.split(), *sizes.split(), "--backend", backend, "--path", "both"]) == 0
    same, queries = re.search(r"same slots for (\d+) of (\d+)", capsys.readouterr().out).groups()
    assert int(same) > 0.9 * int(queries)


def test_the_staged_path_runs_alone(capsys):
    assert main([*SMALL.split(), "--backend", "torch", "--path", "staged"]) == 0
    printed = capsys.readouterr().out
    assert "pick top k positions" in printed
    assert "pick top k slots" not in printed


@pytest.mark.parametrize(
    ("package", "name", "argument", "stage"),
    [
        (conv1d_varlen_states, "causal_conv1d", 2, "convolve"),
        (kv_copy, "scatter_mla", 3, "write latents"),
        (nsa_index_cache, "quantize_store", 2, "write index keys"),
        (nsa_index_cache, "quantize", 0, "quantise queries"),
        (nsa_index_cache, "scores", 3, "score"),
        (sparse_pagetable, "topk_slots", 2, "pick top k slots"),
        (triton_attn_unfused, "sparse_attention", 2, "attend"),
        (triton_attn_unfused, "sparse_attention", 0, "fused against staged"),
        (nsa_index_cache, "gather", 1, "gather index keys"),
        (sparse_pagetable, "lookup", 1, "look up chosen slots"),
        (kv_copy, "gather", 1, "gather latents"),
        (triton_attn_unfused, "attention", 2, "attend to gathered"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_any_stage_fails_the_run(package, name, argument, stage, monkeypatch, capsys):
    function = getattr(package, name)

    def faulty(*arguments, **options):
        arguments = list(arguments)
        arguments[argument] = torch.roll(arguments[argument], 1, 0)
        return function(*arguments, **options)

    monkeypatch.setattr(package, name, faulty)
    assert main([*SMALL.split(), "--backend", "torch", "--path", "both"]) == 1
    assert stage in capsys.readouterr().err.partition(": ")[2].strip().split("; ")


@pytest.mark.gpu
@pytest.mark.allocator
def test_one_graph_of_our_kernels_decodes_while_requests_grow_finish_and_join(monkeypatch):
    monkeypatch.undo()  # the tests' poisoning of new tensors would add kernels to the graph
    replays, replay = [], DecodeGraph.replay
    monkeypatch.setattr(DecodeGraph, "replay", lambda *given: replays.append(given) or replay(*given))
    assert main(["--requests", "12", "--context", "9000", "--steps", "70", "--chunk", "512", "--path", "both"]) == 0
    (graph,) = {graph for graph, _ in replays}
    batches = [set(step.cu_seqlens.diff().nonzero().flatten().tolist()) for _, step in replays]
    assert any(before - after for before, after in pairwise(batches))
    assert any(after - before and after & before for before, after in pairwise(batches))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        graph.graph.replay()
        torch.cuda.synchronize()
    on_gpu = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(on_gpu) == 9
    assert all(re.fullmatch(r"\w+_kernel", name) for name in on_gpu)  # PyTorch's have C++ names


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.allocator
def test_prefill_of_8192_queries_over_32768_tokens_takes_little_but_the_scores(monkeypatch):
    peaks, attend = {}, PagedLayer.attend

    def measured(layer, step):
        attended, peak = with_peak_memory(lambda: attend(layer, step))
        peaks[len(step.x)] = peak - attended.output.nbytes
        return attended

    monkeypatch.setattr(PagedLayer, "attend", measured)
    assert main(["--requests", "1", "--context", "32769", "--steps", "1", "--chunk", "8192"]) == 0
    assert peaks[8192] < 1.3e9


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("--help", 0, "--index-heads"),
        ("--top-k 0", 2, "positive integer"),
        ("--context 2", 2, "decode steps"),
        ("--backend torch --device cpu --index-heads 129", 2, "at most 128 heads"),
    ],
)
def test_command_line(arguments, status, text, capsys):
    with pytest.raises(SystemExit) as exit:
        main(arguments.split())
    assert exit.value.code == status
    assert text in "".join(capsys.readouterr())
