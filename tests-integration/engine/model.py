"""One forward pass of a transformers Llama over a packed batch, with a paged cache."""

from typing import Any, NamedTuple

import torch

import kv_copy
import sparse_pagetable
import triton_attn_unfused

PAGE_SIZE = 16


class Step(NamedTuple):
    tokens: torch.Tensor
    positions: torch.Tensor  # in the text, for the rotary embedding
    places: torch.Tensor  # in the request's cache, which eviction makes shorter than its text. -1 is padding
    page_table: torch.Tensor
    context_lens: torch.Tensor
    cu_seqlens: torch.Tensor | None  # None if each request has one token


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class PagedModel:
    def __init__(self, llama: Any, pages: int, fp8: bool, weighs_pages: bool, backend: Any) -> None:
        config, dtype = llama.config, torch.float8_e4m3fn if fp8 else llama.dtype
        shape = config.num_hidden_layers, 2, pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim
        self.caches = torch.empty(shape, dtype=dtype, device=llama.device)  # what is not written is never read
        self.scale = 1.0 if fp8 else None
        self.llama, self.weighs_pages, self.backend = llama, weighs_pages, backend

    @torch.no_grad()
    def __call__(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """Each request's next token, and its last token's attention to each page. It never waits for the GPU."""
        body, dim, scale = self.llama.model, self.llama.config.head_dim, self.scale
        batch: dict[str, Any] = {"cu_seqlens": step.cu_seqlens, "backend": self.backend}
        context = step.page_table, step.context_lens
        last = slice(None) if step.cu_seqlens is None else step.cu_seqlens[1:] - 1  # of each request's tokens
        slots = sparse_pagetable.lookup(step.page_table, step.places[:, None], page_size=PAGE_SIZE, **batch)[:, 0]
        hidden, page_mass = body.embed_tokens(step.tokens), torch.zeros_like(step.page_table, dtype=torch.float32)
        cos, sin = (each[0, :, None] for each in body.rotary_emb(hidden, step.positions[None]))

        for layer, (keys, values) in zip(body.layers, self.caches, strict=True):
            x, attention = layer.input_layernorm(hidden), layer.self_attn
            q, k, v = (
                each(x).unflatten(1, (-1, dim)) for each in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
            kv_copy.scatter_kv(
                keys, values, slots, k, v, paged=True, k_scale=scale, v_scale=scale, backend=self.backend
            )
            out, _ = triton_attn_unfused.paged_attention(
                q, keys, values, *context, k_scale=scale, v_scale=scale, **batch
            )
            if self.weighs_pages:
                mass = triton_attn_unfused.paged_key_mass(q[last], keys, *context, k_scale=scale, backend=self.backend)
                page_mass += mass.unflatten(2, (-1, PAGE_SIZE)).sum((1, 3))
            hidden = hidden + attention.o_proj(out.flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))

        return self.llama.lm_head(body.norm(hidden[last])).argmax(1), page_mass


class DecodeGraph:
    """The decode step as one CUDA graph. It has a row for every request, and those that are not in use are padding."""

    def __init__(self, model: PagedModel, requests: int, table_width: int) -> None:
        tokens, positions, places, lengths = torch.zeros(4, requests, dtype=torch.int32, device=model.caches.device)
        self.step = Step(tokens, positions, places.fill_(-1), tokens.new_zeros(requests, table_width), lengths, None)
        model(self.step)  # compiles the kernels
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.tokens, self.page_mass = model(self.step)

    def __call__(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        count = len(step.tokens)
        self.step.places[count:], self.step.context_lens[count:] = -1, 0
        for fixed, new in zip(self.step[:5], step[:5], strict=True):
            fixed[:count] = new
        self.graph.replay()
        return self.tokens[:count], self.page_mass[:count]
