"""transformers' DeepSeek-V3.2 agrees with its eager self when its cache is paged and its attention is ours."""

import copy
from collections import defaultdict

import pytest
import torch

import kv_copy
import nsa_index_cache
import sparse_pagetable
import triton_attn_unfused
from pipeline.batch import Batch
from pipeline.pages import Pages

transformers = pytest.importorskip("transformers", minversion="5.27.1")
deepseek = pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")

REQUESTS, HEADS, TOP_K, PAGE_SIZE = 2, 2, 16, 8
STEPS = [range(30), range(30, 37), range(37, 38), range(38, 39), range(39, 40)]  # two chunks of prefill, then decode


@pytest.fixture
def model(device):
    config = transformers.DeepseekV32Config(
        vocab_size=999,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=32,
        qk_rope_head_dim=16,
        v_head_dim=32,
        index_topk=TOP_K,
        index_n_heads=16,  # with fewer, many scores tie at zero
        initializer_range=0.2,  # so that attention is far from uniform
        attn_implementation="eager",
    )
    return transformers.DeepseekV32Model(config).to(device).eval()


@torch.no_grad()
def run(model, tokens, before_step):
    cache, states = transformers.DynamicCache(config=model.config), []
    for positions in STEPS:
        before_step(positions)
        states.append(model(tokens[:, positions], cache=cache, use_cache=True).last_hidden_state)
    return torch.cat(states, 1)


class Paging:
    """The page table, and where the current step's tokens go."""

    def __init__(self, device):
        self.device, self.pages = device, Pages([STEPS[-1].stop] * REQUESTS, PAGE_SIZE, device)

    def start_step(self, positions):
        batch = Batch([positions] * REQUESTS)
        self.pages.make_room(batch)
        self.cu_seqlens, self.positions = batch.cu_seqlens(self.device), batch.packed_positions(self.device)
        self.new_slots = self.slots(self.positions[:, None])[:, 0]

    def slots(self, positions):
        return sparse_pagetable.lookup(self.pages.table, positions, page_size=PAGE_SIZE, cu_seqlens=self.cu_seqlens)


def test_hidden_states_agree_over_prefill_and_decode(model, device):
    tokens, paging = torch.randint(999, (REQUESTS, STEPS[-1].stop), device=device), Paging(device)
    rows = paging.pages.count * PAGE_SIZE, HEADS
    caches = defaultdict(lambda: [torch.full((*rows, dim), torch.nan, device=device) for dim in (48, 32)])

    def paged_attention(module, q, k, v, attention_mask, *, scaling, indices, **unused):
        # Only this step's keys and values are taken. Earlier ones must come from our cache.
        q, k, v = (each[:, :, -q.shape[2] :].transpose(1, 2).flatten(0, 1) for each in (q, k, v))
        kv_copy.scatter_kv(*caches[module], paging.new_slots, k, v, backend="triton")
        slots = paging.slots(indices.flatten(0, 1))
        out, _ = triton_attn_unfused.sparse_attention(q, *caches[module], slots, scale=scaling, backend="triton")
        return out.unflatten(0, (REQUESTS, -1)), None

    transformers.AttentionInterface.register("paged_sparse", paged_attention)
    paged_model = copy.deepcopy(model)
    paged_model.set_attn_implementation("paged_sparse")
    states = run(paged_model, tokens, paging.start_step)
    assert len(caches) == model.config.num_hidden_layers
    torch.testing.assert_close(states, run(model, tokens, lambda positions: None), atol=1e-4, rtol=1e-4)


def indexer_inputs(indexer, hidden_states, q_resid, position_embeddings, **unused):
    """The queries, keys and weights that the model's indexer works with, by token."""
    q = indexer.wq_b(q_resid).unflatten(2, (indexer.n_heads, -1))
    k, rope = indexer.k_norm(indexer.wk(hidden_states))[:, :, None], slice(indexer.qk_rope_head_dim)
    q[..., rope], k[..., rope] = deepseek.apply_rotary_pos_emb(q[..., rope], k[..., rope], *position_embeddings, 2)
    return q.flatten(0, 1), k.flatten(0, 2), indexer.weights_proj(hidden_states).flatten(0, 1)


def test_our_fp8_indexer_chooses_nearly_what_the_models_does(model, device):
    paging, overlaps = Paging(device), []
    cache = nsa_index_cache.allocate(paging.pages.count, page_size=PAGE_SIZE, device=device)

    def compare(indexer, arguments, options, theirs):
        q, keys, weights = indexer_inputs(indexer, **options)
        nsa_index_cache.quantize_store(cache, paging.new_slots, keys, backend="triton")
        (q, q_scales), lengths = nsa_index_cache.quantize(q), paging.positions + 1
        batch = {"q_scales": q_scales, "cu_seqlens": paging.cu_seqlens}
        scores = nsa_index_cache.scores(cache, paging.pages.table, q, weights, lengths, **batch, backend="triton")
        chosen = sparse_pagetable.topk(scores, TOP_K, backend="triton").tolist()
        for ours, wanted, length in zip(chosen, theirs.flatten(0, 1).tolist(), lengths.tolist(), strict=True):
            if length > TOP_K:
                overlaps.append(len(set(ours) & set(wanted)) / TOP_K)
            else:
                assert set(ours) == set(wanted)

    model.layers[-1].self_attn.indexer.register_forward_hook(compare, with_kwargs=True)
    run(model, torch.randint(999, (REQUESTS, STEPS[-1].stop), device=device), paging.start_step)
    assert len(overlaps) == REQUESTS * (STEPS[-1].stop - TOP_K)
    assert sum(overlaps) / len(overlaps) >= 0.97  # a random choice would score 0.6
