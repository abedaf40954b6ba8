"""DeepSeek sparse attention as one would write it in PyTorch for speed: bf16 products, no padding and no checks."""

import torch


def index_scores(cache, page_table, q, weights):
    """For pages of 64 keys of 128. `q` is `[requests, queries, heads, 128]`, and each query sees its whole row."""
    pages = cache[page_table]
    keys = pages[..., : 64 * 128].view(torch.float8_e4m3fn).bfloat16().view(len(pages), -1, 128)
    scales = pages[..., 64 * 128 :].view(torch.float32).flatten(1)
    products = (q.flatten(1, 2).bfloat16() @ keys.mT).relu_().unflatten(1, q.shape[1:3])
    return ((weights.bfloat16()[:, :, None] @ products)[:, :, 0] * scales[:, None]).flatten(0, 1)


def sparse_attention(q, latents, slots):
    rows = latents[slots]
    probs = (q * q.shape[2] ** -0.5 @ rows.mT).softmax(-1)
    return probs @ rows[..., :512], probs
