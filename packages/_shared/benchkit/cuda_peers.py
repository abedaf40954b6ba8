"""The CUDA kernels that engines run on Hopper, from vLLM's wheel: its own, DeepGEMM, FlashMLA and FlashAttention 3.

They are called as vLLM calls them, and loaded on first use. DeepGEMM compiles with the nvcc in `CUDA_HOME`.
So does causal-conv1d, which is built from its sdist.
"""

import os
import subprocess
import sys
from functools import cache, partial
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


def cache_operator(name):
    return lambda *arguments: getattr(vllm_operators()._C_cache_ops, name)(*arguments)


def _third_party(name):
    sys.path.append(str(FOLDER / "vllm" / "third_party"))
    return import_module(name)


@cache
def deep_gemm():
    return _third_party("deep_gemm")


@cache
def flash_mla():
    torch.ops.load_library(FOLDER / "vllm" / "_flashmla_C.abi3.so")
    sys.modules.setdefault("vllm", ModuleType("vllm"))
    sys.modules["vllm._flashmla_C"] = ModuleType("vllm._flashmla_C")  # which it imports only for those operators
    return _third_party("flashmla.flash_mla_interface")


@cache
def flash_attention_3():
    torch.ops.load_library(FOLDER / "vllm" / "vllm_flash_attn" / "_vllm_fa3_C.abi3.so")
    return torch.ops._vllm_fa3_C


@cache
def causal_conv1d():
    built = FOLDER / "built"
    if not built.exists():
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
        environment = os.environ | {"CAUSAL_CONV1D_FORCE_BUILD": "TRUE"}
        subprocess.run([*pip, "--target", built, "causal-conv1d==1.7.0"], env=environment, check=True)
    sys.path.append(str(built))
    return import_module("causal_conv1d")


def paged_scores(lengths, drafts):
    """A function that scores queries of these lengths. An engine makes their schedule once, so it is not timed."""
    lengths, multiprocessors = lengths.view(-1, drafts), torch.cuda.get_device_properties().multi_processor_count
    units = multiprocessors // 2 if drafts == 4 else multiprocessors  # four drafts take a pair of them
    schedule = cache(lambda: deep_gemm().get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, units))

    def scores(index_cache, page_table, q, weights):
        q, pages = q.unflatten(0, lengths.shape), index_cache.view(len(index_cache), PAGE_SIZE, 1, -1)
        return deep_gemm().fp8_fp4_paged_mqa_logits(
            (q, None), pages, weights, lengths, page_table, schedule(), page_table.shape[1] * PAGE_SIZE
        )

    return scores


def prefill_scores(keys, scales, q, weights, starts, ends):
    return deep_gemm().fp8_fp4_mqa_logits((q, None), (keys, scales), weights, starts, ends, len(keys))


@cache
def _topk_workspace():
    return torch.zeros(2**20, dtype=torch.uint8, device="cuda")


def _with_out(k, call):
    def topk(scores, starts, lengths):
        out = torch.empty(len(scores), k, dtype=torch.int32, device="cuda")
        call(vllm_operators()._C, scores, starts, lengths, out)
        return out

    return topk


def topk_kernels(queries, k):
    """Those that suit this call, by name, with vLLM's choice for decode last. Each takes scores, starts and lengths."""

    def per_row(operators, scores, starts, lengths, out):
        operators.top_k_per_row_prefill(scores, starts, lengths, out, queries, *scores.stride(), k)

    def for_decode(name, operators, scores, starts, lengths, out):
        getattr(operators, f"{name}_topk")(scores, lengths, out, _topk_workspace(), k, scores.shape[1])

    names = [] if k not in DECODE_KS else ["persistent"] + ["cooperative"] * (queries <= COOPERATIVE_ROWS)
    calls = {"per-row": per_row} | {name: partial(for_decode, name) for name in names}
    return {f"vLLM {name}": _with_out(k, call) for name, call in calls.items()}


def padded_heads(q, rows):
    """The kernel for an fp8 cache takes 64 or 128 heads. Padding them is not timed."""
    return q if rows.dtype == q.dtype else torch.nn.functional.pad(q, (0, 0, 0, -q.shape[1] % 64))


def sparse_attention():
    """A function for calls of one shape. With an fp8 cache the first makes a schedule, which the rest reuse."""
    schedule = cache(lambda: flash_mla().get_mla_metadata()[0])

    def attend(q, rows, slots):
        scale, slots = q.shape[2] ** -0.5, slots[:, None]
        if rows.dtype == q.dtype:
            return flash_mla().flash_mla_sparse_fwd(q, rows, slots, scale)[0]
        pages = rows.view(-1, PAGE_SIZE, 1, rows.shape[-1])
        return flash_mla().flash_mla_with_kvcache(
            q[:, None], pages, None, None, 512, schedule(), None, scale, is_fp8_kvcache=True, indices=slots
        )[0][:, 0]

    return attend


def dense_mla():
    """A function for causal calls of one shape and lengths. The first makes a schedule, which the rest reuse."""
    schedule = cache(lambda: flash_mla().get_mla_metadata()[0])

    def attend(q, pages, page_table, lengths):
        out, _ = flash_mla().flash_mla_with_kvcache(q, pages, page_table, lengths, 512, schedule(), causal=True)
        return out.flatten(0, 1)

    return attend


def paged_attention():
    """Likewise for FlashAttention 3. `longest` is the most queries, and the most keys, that a request has."""
    schedules = []

    def attend(q, k_cache, v_cache, page_table, lengths, cu_seqlens, longest):
        (_, heads, dim), (_, page_size, kv_heads, _), operators = q.shape, k_cache.shape, flash_attention_3()
        if not schedules:
            sizes = len(lengths), *longest, heads, kv_heads, dim, dim, q.dtype, lengths, cu_seqlens, *[None] * 4
            schedules.append(operators.get_scheduler_metadata(*sizes, page_size, 0, True, -1, -1, False, 0, None, 0))
        return operators.fwd(
            q, k_cache, v_cache, *[None] * 4, cu_seqlens, *[None] * 3, lengths, *longest, page_table, *[None] * 8,
            dim**-0.5, True, -1, -1, 0.0, True, schedules[0], 0, None, 0, None, 1, 0, None,
        )[0]  # fmt: skip

    return attend
