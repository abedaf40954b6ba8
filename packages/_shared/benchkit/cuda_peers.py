"""The CUDA kernels that engines run on Hopper, from vLLM's wheel: its own operators, DeepGEMM and FlashMLA.

Each function takes its arguments as ours does, and is called as vLLM calls it. DeepGEMM compiles with nvcc.
"""

import sys
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from benchkit.peers import FOLDER

PAGE_SIZE = 64
COOPERATIVE_ROWS, DECODE_KS = 64, (512, 1024, 2048)  # what `cooperative_topk` takes; the other takes any rows


@cache
def vllm_operators():
    torch.ops.load_library(FOLDER / "vllm" / "_C_stable_libtorch.abi3.so")
    return torch.ops


def _third_party(name):
    sys.path.append(str(FOLDER / "vllm" / "third_party"))
    return import_module(name)


@cache
def _deep_gemm():
    return _third_party("deep_gemm")


@cache
def _flash_mla():
    torch.ops.load_library(FOLDER / "vllm" / "_flashmla_C.abi3.so")
    sys.modules.setdefault("vllm", ModuleType("vllm"))
    sys.modules["vllm._flashmla_C"] = ModuleType("vllm._flashmla_C")  # which it imports only for those operators
    return _third_party("flashmla.flash_mla_interface")


def paged_scores_schedule(lengths, drafts):
    """An engine makes this once for all layers, so it is not timed."""
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    units = multiprocessors // 2 if drafts == 4 else multiprocessors  # four drafts take a pair of them
    return _deep_gemm().get_paged_mqa_logits_metadata(lengths.view(-1, drafts), PAGE_SIZE, units)


def paged_scores(cache, page_table, q, weights, lengths, schedule):
    requests, width = page_table.shape
    q, pages = q.unflatten(0, (requests, -1)), cache.view(len(cache), PAGE_SIZE, 1, -1)
    return _deep_gemm().fp8_fp4_paged_mqa_logits(
        (q, None), pages, weights, lengths.view(requests, -1), page_table, schedule, width * PAGE_SIZE
    )


def prefill_scores(keys, scales, q, weights, starts, ends):
    return _deep_gemm().fp8_fp4_mqa_logits((q, None), (keys, scales), weights, starts, ends, len(keys))


@cache
def _topk_workspace():
    return torch.zeros(2**20, dtype=torch.uint8, device="cuda")


def topk_kernels(queries, k):
    """Those of vLLM that take this call, by name. Each takes the scores, and each row's start and length."""

    def as_contender(call):
        def contender(scores, starts, lengths):
            out = torch.empty(queries, k, dtype=torch.int32, device="cuda")
            call(vllm_operators()._C, scores, starts, lengths, out)
            return out

        return contender

    def per_row(operators, scores, starts, lengths, out):
        operators.top_k_per_row_prefill(scores, starts, lengths, out, queries, *scores.stride(), k)

    def persistent(operators, scores, starts, lengths, out):
        operators.persistent_topk(scores, lengths, out, _topk_workspace(), k, scores.shape[1])

    def cooperative(operators, scores, starts, lengths, out):
        operators.cooperative_topk(scores, lengths, out, _topk_workspace(), k, scores.shape[1])

    calls = [per_row, *[persistent] * (k in DECODE_KS), *[cooperative] * (k in DECODE_KS and queries <= COOPERATIVE_ROWS)]
    return {call.__name__.replace("_", "-"): as_contender(call) for call in calls}


def attention_schedule():
    """For an fp8 cache. Its first use fills it in, and later ones reuse that, as an engine's layers do."""
    return _flash_mla().get_mla_metadata()[0]


def padded_heads(q):
    """The fp8 kernel takes 64 or 128 heads. Padding them is not timed."""
    return torch.nn.functional.pad(q, (0, 0, 0, -q.shape[1] % 64))


def sparse_attention(q, cache, slots, schedule=None):
    scale = q.shape[2] ** -0.5
    if cache.dtype == q.dtype:
        return _flash_mla().flash_mla_sparse_fwd(q, cache, slots[:, None], scale)[0]
    pages, options = cache.view(-1, PAGE_SIZE, 1, cache.shape[-1]), {"is_fp8_kvcache": True, "indices": slots[:, None]}
    return _flash_mla().flash_mla_with_kvcache(q[:, None], pages, None, None, 512, schedule, None, scale, **options)[0][:, 0]
