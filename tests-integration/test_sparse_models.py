"""Small random sparse models from transformers agree with their eager selves when they select and attend through us."""

import sys
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

import kv_copy
import nsa_index_cache
import sparse_pagetable
import triton_attn_unfused
from pipeline.batch import Batch
from pipeline.pages import Pages

transformers = pytest.importorskip("transformers", minversion="5.27.1")

REQUESTS, BUDGET, GROUP, PAGE_SIZE = 2, 16, 4, 8
STEPS = [range(26), range(26, 33), range(33, 34), range(34, 35), range(35, 36)]  # two chunks of prefill, then decode
KERNELS = {"backend": "triton"}

# A wide initial range keeps attention far from uniform. With fewer index heads, many scores would tie at zero.
SMALL = {"vocab_size": 999, "hidden_size": 64, "num_attention_heads": 2, "initializer_range": 0.2, "pad_token_id": None}
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "q_lora_rank": 32}
MLA = {**INDEXER, **EXPERTS, "index_topk": BUDGET, "num_key_value_heads": 2, "intermediate_size": 64}
MLA |= {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32, "num_hidden_layers": 2}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"]}
MODELS = {
    "deepseek_v32": ("DeepseekV32", MLA | {"qk_rope_head_dim": 16, "num_hidden_layers": 1}),
    "glm_moe_dsa": ("GlmMoeDsa", MLA | {"qk_rope_head_dim": 16, "indexer_types": ["full", "shared"]}),
    "glm5_next": ("Glm5NextText", MLA | HYBRID | {"index_kpool": GROUP, "linear_num_heads": 2, "linear_head_dim": 16}),
    "qwen4": (
        "Qwen4Text",
        HYBRID
        | {"num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 64, "hc_lowrank": 8}
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        | {"indexer_head_dim": 32, "indexer_budget": BUDGET, "indexer_compress_ratio": GROUP},
    ),
    "deepseek_v4": (
        "DeepseekV4",
        INDEXER
        | EXPERTS
        | {"num_hidden_layers": 3, "head_dim": 64, "o_groups": 2, "o_lora_rank": 16}
        | {"sliding_window": 6, "index_topk": BUDGET // GROUP}
        | {"layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]}
        | {"compress_rates": {"compressed_sparse_attention": GROUP, "heavily_compressed_attention": 2 * GROUP}},
    ),
}


class IndexerInputs(TorchFunctionMode):
    """Keeps the operands of an indexer's first product, and rounds them to float16, in which we cache its keys."""

    def __init__(self, indexers):
        super().__init__()
        self.is_waiting, self.weights = False, None
        for indexer in indexers:
            indexer.register_forward_pre_hook(lambda *_: setattr(self, "is_waiting", True))
            for name, module in indexer.named_modules():
                if name.endswith("weights_proj"):
                    module.register_forward_hook(lambda _, __, weights: setattr(self, "weights", weights.flatten(0, 1)))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and self.is_waiting:
            q, keys = (operand.half() for operand in args)
            self.is_waiting, self.q, self.keys, args = False, q.flatten(0, 1), keys[:, 0].mT, (q.float(), keys.float())
        return function(*args, **(kwargs or {}))


class Engine:
    """Runs a model in steps, and has what takes the place of its selection and its attention."""

    def __init__(self, name, device):
        prefix, options = MODELS[name]
        config = getattr(transformers, f"{prefix}Config")(**SMALL, **options, attn_implementation="eager")
        self.model = getattr(transformers, f"{prefix}Model")(config).to(device).eval()
        self.source, self.device = sys.modules[type(self.model).__module__], device
        self.tokens = torch.randint(999, (REQUESTS, STEPS[-1].stop), device=device)
        self.inputs = IndexerInputs(each for name, each in self.model.named_modules() if name.endswith(".indexer"))
        self.caches, self.calls = {}, defaultdict(int)
        for name, module in self.model.named_modules():
            if name.endswith(".compressor"):
                module.register_forward_hook(lambda _, __, results: setattr(self, "compressed", results[0][:, 0]))
            if hasattr(module, "sinks"):
                module.sinks.data.normal_()

    @torch.no_grad()
    def run(self):
        cache, states = transformers.DynamicCache(config=self.model.config), []
        self.pages = Pages([STEPS[-1].stop] * REQUESTS, PAGE_SIZE, self.device)
        for positions in STEPS:
            self.pages.make_room(batch := Batch([positions] * REQUESTS))
            self.cu_seqlens, self.positions = batch.cu_seqlens(self.device), batch.packed_positions(self.device)
            with self.inputs:
                states.append(self.model(self.tokens[:, positions], cache=cache, use_cache=True).last_hidden_state)
        return torch.cat(states, 1)

    def slots(self, positions):
        return sparse_pagetable.lookup(self.pages.table, positions, page_size=PAGE_SIZE, cu_seqlens=self.cu_seqlens)

    def write(self, name, rows, positions):
        """Put `[requests, tokens, ...]` in the paged cache of this name, and return that."""
        empty = rows.new_full((self.pages.count, PAGE_SIZE, *rows.shape[2:]), torch.nan)
        slots = sparse_pagetable.lookup(self.pages.table, positions.expand(REQUESTS, -1), page_size=PAGE_SIZE)
        kv_copy.scatter(self.caches.setdefault(name, empty), slots.flatten(), rows.flatten(0, 1), paged=True, **KERNELS)
        return self.caches[name]

    def write_step(self, name, states):
        """Only this step's tokens are taken. Earlier ones must come from our cache."""
        positions = self.positions.view(REQUESTS, -1)
        return self.write(name, states[:, :, -positions.shape[1] :].transpose(1, 2), positions)

    def write_all(self, name, rows):
        return self.write(name, rows, torch.arange(rows.shape[1], device=self.device))

    def scores(self, lengths):
        """From packed keys in prefill and from pages in decode, as engines do it."""
        q, keys, weights = self.inputs.q, self.inputs.keys, self.inputs.weights
        weights = q.new_ones(q.shape[:2]).float() if weights is None else weights
        if len(q) == REQUESTS:
            return nsa_index_cache.scores(
                self.write_all("index", keys), self.pages.table, q, weights, lengths, **KERNELS
            )
        starts = torch.arange(REQUESTS, device=self.device).repeat_interleave(len(q) // REQUESTS) * keys.shape[1]
        return nsa_index_cache.packed_scores(keys.flatten(0, 1), None, q, weights, starts, starts + lengths, **KERNELS)

    def select(self, their_scores, mask, budget, group_size=1, *, expands, **unused):
        """DeepSeek-V4 attends to the chosen groups' compressed keys, and the others to their tokens."""
        self.calls["select"] += 1
        lengths = self.positions + 1
        k = budget // group_size if expands else budget
        self.chosen = sparse_pagetable.topk(self.scores(lengths // group_size), k, **KERNELS)
        if expands:
            self.chosen = sparse_pagetable.expand_groups(self.chosen, lengths, group_size, **KERNELS)
        return self.chosen.unflatten(0, (REQUESTS, -1))

    def attend(self, module, q, k, v, mask, *, scaling, indices, **unused):
        caches = self.write_step((module, "k"), k), self.write_step((module, "v"), v)
        return self.sparse_attention(q, *caches, self.slots(indices.flatten(0, 1)), scale=scaling)

    def attend_as_v4(self, module, q, k, v, mask, *, scaling, sliding_window, s_aux, **unused):
        options = {"scale": scaling, "sinks": s_aux}
        if module.compressor is not None:
            k, entries = k[:, :, : -self.compressed.shape[1]], torch.arange(STEPS[-1].stop, device=self.device)
            options["extra_cache"] = self.write_all((module, "compressed"), self.compressed)
            if module.compressor.indexer is None:  # every complete group
                options["extra_slots"] = self.slots(entries.expand(len(self.positions), -1))
                options["extra_counts"] = (self.positions + 1) // module.compressor.compress_rate
            else:
                options["extra_slots"] = self.slots(self.chosen)
        cache = self.write_step(module, k)
        window = self.positions[:, None] - torch.arange(sliding_window, device=self.device)
        return self.sparse_attention(q, cache, cache, self.slots(window), **options)

    def sparse_attention(self, q, *arguments, **options):
        self.calls["attend"] += 1
        q = q.transpose(1, 2).flatten(0, 1)
        out, _ = triton_attn_unfused.sparse_attention(q, *arguments, paged=True, **options, **KERNELS)
        return out.unflatten(0, (REQUESTS, -1)), None


@pytest.mark.parametrize(
    ("name", "indexers", "attention_layers"),
    [("deepseek_v32", 1, 1), ("glm_moe_dsa", 1, 2), ("glm5_next", 1, 1), ("qwen4", 1, 1), ("deepseek_v4", 1, 3)],
)
def test_hidden_states_agree_over_prefill_and_decode(name, indexers, attention_layers, device, monkeypatch):
    engine, is_v4 = Engine(name, device), name == "deepseek_v4"
    expected = engine.run()
    selector = "select_indexer_tokens" if name in ("deepseek_v32", "glm_moe_dsa") else "select_compression_indices"
    monkeypatch.setattr(engine.source, selector, partial(engine.select, expands=not is_v4))
    monkeypatch.setattr(engine.source, "eager_attention_forward", engine.attend_as_v4 if is_v4 else engine.attend)
    torch.testing.assert_close(engine.run(), expected, atol=1e-4, rtol=1e-4)
    assert engine.calls == {"select": indexers * len(STEPS), "attend": attention_layers * len(STEPS)}


def test_our_fp8_indexer_chooses_nearly_what_the_models_does(device):
    engine, overlaps = Engine("deepseek_v32", device), []
    cache = nsa_index_cache.allocate(20, page_size=PAGE_SIZE, head_dim=32, device=device)

    def compare(indexer, arguments, theirs):
        inputs, lengths = engine.inputs, engine.positions + 1
        keys = inputs.keys[:, engine.positions.view(REQUESTS, -1)[0]].flatten(0, 1)
        nsa_index_cache.quantize_store(cache, engine.slots(engine.positions[:, None])[:, 0], keys, **KERNELS)
        q, q_scales = nsa_index_cache.quantize(inputs.q)
        batch = {"q_scales": q_scales, "cu_seqlens": engine.cu_seqlens, **KERNELS}
        scores = nsa_index_cache.scores(cache, engine.pages.table, q, inputs.weights, lengths, **batch)
        chosen = sparse_pagetable.topk(scores, BUDGET, **KERNELS).tolist()
        for ours, wanted, length in zip(chosen, theirs.flatten(0, 1).tolist(), lengths.tolist(), strict=True):
            if length > BUDGET:
                overlaps.append(len(set(ours) & set(wanted)) / BUDGET)
            else:
                assert set(ours) == set(wanted)

    engine.model.layers[-1].self_attn.indexer.register_forward_hook(compare)
    engine.run()
    assert len(overlaps) == REQUESTS * (STEPS[-1].stop - BUDGET)
    assert sum(overlaps) / len(overlaps) >= 0.97  # a random choice would score 0.6
