"""The layer's sizes, inputs and arithmetic. Nothing here knows about pages.

Each token's input goes through a short causal convolution, whose output is its latent and its index key. A query
scores every earlier index key, and attends to the latents of the top k. Queries are random rather than projected.
"""

from dataclasses import dataclass, field

import torch

LATENT_DIM, VALUE_DIM, INDEX_DIM = 576, 512, 128
CONV_DIM, STATE_LEN = LATENT_DIM + INDEX_DIM, 3
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0


@dataclass(frozen=True)
class Sizes:
    requests: int = field(metadata={"help": "requests served together"})
    context: int = field(metadata={"help": "tokens in the longest request when it ends"})
    steps: int = field(metadata={"help": "tokens that each request decodes"})
    top_k: int = field(metadata={"help": "positions that each query attends to"})
    heads: int = field(metadata={"help": "attention heads"})
    index_heads: int = field(metadata={"help": "index heads"})
    page_size: int = field(metadata={"help": "tokens in a page"})
    chunk: int = field(metadata={"help": "prompt tokens prefilled in a step"})

    def prompt_lengths(self) -> list[int]:
        """The longest first, and each a little under half the one before."""
        longest = self.context - self.steps
        return [max(int(longest * 0.45 ** (request % 8)) - request // 8, 1) for request in range(self.requests)]


# DeepSeek-V3.2, with the 16 attention heads that one of eight GPUs holds.
GPU_SIZES = Sizes(requests=6, context=32768, steps=16, top_k=2048, heads=16, index_heads=64, page_size=64, chunk=256)
CPU_SIZES = Sizes(requests=3, context=40, steps=3, top_k=16, heads=4, index_heads=8, page_size=8, chunk=14)


def convolve(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The causal convolution of a whole sequence. Its products are exact in float32, so a kernel can match it."""
    window = torch.nn.functional.pad(x.float(), (0, 0, STATE_LEN, 0))
    total = torch.zeros_like(window[STATE_LEN:])
    for tap in range(STATE_LEN + 1):
        total += window[tap : tap + len(x)] * weight[:, tap]
    return total.to(x.dtype)


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """fp8 values, and a scale for each row. The divisor is a tensor, or a GPU would multiply by its reciprocal."""
    scale = x.float().abs().amax(-1).clamp(min=1e-4) / torch.tensor(FP8_MAX, device=x.device)
    return (x / scale[..., None]).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def index_scores(q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """DeepSeek's indexer, `scale * sum over heads of weight * relu(q . key)`, for fp8 queries and keys."""
    return (weights[:, None] @ (q.float() @ keys.float().T).relu_())[:, 0] * scales
