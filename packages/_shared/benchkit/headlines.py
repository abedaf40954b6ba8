"""The workloads that the root README shows, each against CUDA."""

from typing import NamedTuple


class Headline(NamedTuple):
    label: str
    sizes: str
    peer: str
    suite: str
    workload: str  # its name in the results
    among: str = ""  # the start of the peers' names in the results, of which the fastest counts


ATTENTION = "triton-attn-unfused"
HEADLINES = [
    Headline(
        "whole sparse decode step", "64 requests of 32,768 tokens, 16 heads", "DeepGEMM, vLLM and FlashMLA",
        "pipeline", "decode step 64 x 32,768, 16 heads", "CUDA",
    ),
    Headline(
        "index scores", "64 requests of 32,768 tokens", "DeepGEMM",
        "nsa-index-cache", "`scores` 64 x 32,768", "DeepGEMM",
    ),
    Headline(
        "top k", "2,048 of 32,768 scores, for 64 queries", "vLLM's CUDA",
        "sparse-pagetable", "`topk` 2,048 of 64 x 32,768", "vLLM",
    ),
    Headline(
        "sparse MLA attention", "64 queries of 128 heads, fp8 cache", "FlashMLA",
        ATTENTION, "`sparse_attention` 64 x 128, fp8 cache", "FlashMLA",
    ),
    Headline(
        "paged decode", "64 requests of uneven length", "FlashAttention 3",
        ATTENTION, "`paged_attention`, decode of 64, 32 heads on 8, pages of 16", "FlashAttention 3",
    ),
    Headline(
        "paged prefill", "4 prompts of 2,048 tokens", "FlashAttention 3",
        ATTENTION, "`paged_attention`, 4 prompts of 2,048, 32 heads on 8, pages of 16", "FlashAttention 3",
    ),
    Headline(
        "causal conv1d", "16 sequences of 1,024 tokens, 8,192 channels", "causal-conv1d",
        "conv1d-varlen-states", "`varlen_conv1d` 16 x 1,024 tokens x 8,192", "causal-conv1d",
    ),
    Headline(
        "KV cache write", "64 tokens, 8 heads of 128", "vLLM's CUDA",
        "kv-copy", "`scatter_kv` 64 x 8 x 128", "vLLM CUDA",
    ),
]  # fmt: skip
