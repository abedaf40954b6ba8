"""Compare a tiny random model of each type in transformers with its eager self, and write the table of outcomes.

`python tests-integration/model_types.py docs/transformers.md` replaces what follows that page's marker. Name model
types after the path to check only those, and keep the rest of the table.
"""

import argparse
import copy
import gc
import inspect
import multiprocessing
import re
import resource
import signal
import traceback
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from triton_attn_unfused.transformers import intercept, register

MARKER = "<!-- model types -->\n"
SECONDS, BYTES, PARAMETERS, TOKENS, TOLERANCE = 10, 12 * 2**30, 25e6, 12, 1e-3
NO_CONFIG = "no tiny config was found"
INDEXED = {"num_hidden_layers": 2, "layer_types": ["indexed_attention"] * 2}
# What some default configs lack.
DEFAULTS = {
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": INDEXED,
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "minimax_m3_vl": {"text_config": INDEXED},
    "minimax_m3_vl_text": INDEXED,
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    | {"indexer_budget": 8, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "swin": {"embed_dim": 24, "depths": [2, 2], "num_heads": [2, 2], "image_size": 56},
}
# Upper limits for the names in a config that match a pattern.
SMALL = {
    r"\w*vocab_size\w*": 300,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_kv_shared_layers|\w*drop\w*|\w*jitter\w*": 0,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|hidden_size_per_layer)\w*|d_ff|n_inner": 32,
    r"sliding_window|attention_chunk_size|index_kpool": 4,
    r"index_topk|indexer_budget": 8,
}
SHALLOW = {r"(num|n)_(?!feat|conv)(\w+_)?layers?|(en|de)coder_layers|depth": 2}
WIDTH = r"\w*hidden_size|d_model|n_embd|embed_dim|dim|word_embed_proj_dim|mamba_d_ssm"
HEADS = r"(num|n)_(attention_|(global_)?key_value_|kv_)?heads?|(en|de)coder_attention_heads|(mamba|linear)_n\w*_heads"
NARROW = {
    WIDTH: 64,
    HEADS: 4,
    r"(global_|v_|qk_nope_|qk_rope_)?head_dim|d_kv|rotary_dim|\w+_lora_rank|mamba_(chunk_size|d_state)": 16,
    r"qk_head_dim|mamba_d_head": 32,
}
# Many sizes depend on others, so these are tried in turn.
LIMITS = [SMALL | each for each in (SHALLOW | NARROW, SHALLOW | {WIDTH: 256, HEADS: 2}, NARROW, SHALLOW, {})]


def log(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    print(f"    {Path(place.filename).name}:{place.lineno}: {' '.join(repr(error).split())[:200]}", flush=True)


def shrunk(settings, sizes):
    result, depth = {}, settings.get("num_hidden_layers")
    for name, value in settings.items():
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, str(name))), None)
        if isinstance(value, dict):
            value = shrunk(value, sizes)
        elif isinstance(value, list) and len(value) == depth > 2 and SHALLOW.keys() <= sizes.keys():
            value = [value[0], next((each for each in value if each != value[0]), value[0])]  # two kinds of layer
        elif type(value) in (int, float) and size is not None:
            value = min(value, type(value)(size))
        elif type(value) is int and re.fullmatch(r"\w*_token_(id|index)", name) and value >= 300:
            value = 299
        result[name] = value
    return result


def candidate_inputs(model):
    """Text is padded on the right, so that every query has a key. A model of text and images gets text first."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or 64
    size = [size, size] if isinstance(size, int) else list(size)[-2:]
    mask = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 3]])).long()
    text = {"input_ids": torch.randint(3, 20, (2, TOKENS)), "attention_mask": mask}
    image = {"pixel_values": torch.randn(1, getattr(vision, "num_channels", 3), *size)}
    bins = getattr(config, "num_mel_bins", 80)
    features = [(1, bins, 2 * getattr(config, "max_source_positions", 32)), (1, 64, bins)]
    audio = [{"input_values": torch.randn(1, 4000)}, *({"input_features": torch.randn(each)} for each in features)]
    for inputs in text, image, text | image, *audio:
        if next(iter(inputs)) in takes:
            batch = len(next(iter(inputs.values())))
            decoder = {"decoder_input_ids": torch.randint(3, 20, (batch, 5))}
            yield inputs | decoder if "decoder_input_ids" in takes else inputs


def tensors(result, maps, is_map=False):
    """The attention maps in a model's result, or its other floats."""
    if isinstance(result, dict):
        return [each for name, part in result.items() for each in tensors(part, maps, is_map or "attentions" in name)]
    if isinstance(result, (list, tuple)):
        return [each for part in result for each in tensors(part, maps, is_map)]
    return [result] if torch.is_tensor(result) and result.is_floating_point() and is_map == maps else []


@torch.no_grad()
def decoded(model, inputs):
    """One more token after a prompt without padding, from the cache."""
    result = model(input_ids=inputs["input_ids"], use_cache=True)
    name = next(name for name in result if "cache" in name or name == "past_key_values")
    return tensors(model(input_ids=inputs["input_ids"][:, :1], use_cache=True, **{name: result[name]}), maps=False)


def run(model, inputs, stage):
    transformers.set_seed(0)  # audio models also draw from NumPy
    if stage == "decoded states":
        return decoded(model.eval(), inputs)
    with torch.set_grad_enabled(stage == "gradients"):
        result = model.train(stage == "gradients")(**inputs, **{"output_attentions": True} if stage == "maps" else {})
    found = tensors(result, maps=stage == "maps")
    if stage != "gradients":
        return found
    loss = sum((each * torch.randn(each.shape)).sum() for each in found)
    wanted = [each for each in model.parameters() if each.requires_grad]
    return [torch.cat([each.flatten() for each in torch.autograd.grad(loss, wanted, materialize_grads=True)])]


def working_eager_model(kind):
    auto = transformers.AutoModel if kind in MODEL_MAPPING_NAMES else transformers.AutoModelForCausalLM
    default, reason = transformers.AutoConfig.for_model(kind, **DEFAULTS.get(kind, {})), NO_CONFIG
    for sizes in LIMITS:
        try:
            config = type(default).from_dict(shrunk(default.to_dict(), sizes))
            make = partial(auto.from_config, dtype=torch.float32)
            with torch.device("meta"):
                if make(copy.deepcopy(config), attn_implementation="eager").num_parameters() > PARAMETERS:
                    continue
            model = make(copy.deepcopy(config), attn_implementation="eager")
        except ImportError:
            raise
        except Exception as error:
            log(error)
            continue
        for each in model.parameters():  # so that attention is far from uniform, and no gate or sink is zero
            each.data += torch.randn(each.shape) * (each[0].numel() ** -0.5 if each.ndim > 1 and len(each) else 0.1)
        reason = "the eager model did not run on generic inputs"
        for inputs in candidate_inputs(model):
            try:
                if (states := run(model, inputs, "states")) and not any(each.isnan().any() for each in states):
                    return model, inputs, partial(make, config)
            except Exception as error:
                log(error)
    raise LookupError(reason)


def agree(ours, theirs):
    pairs = [[each.nan_to_num(0, 0, 0) for each in pair] for pair in zip(ours, theirs, strict=False)]
    same = all(a.shape == b.shape and (a - b).norm() <= TOLERANCE * b.norm() for a, b in pairs)
    return same and [each.isnan().sum() for each in ours] == [each.isnan().sum() for each in theirs]


def outcome(kind):
    try:
        eager, inputs, make = working_eager_model(kind)
    except ImportError:
        return "Not checked: needs another package"
    except Exception as error:
        return f"Not checked: {error if type(error) is LookupError else NO_CONFIG}"
    try:
        model = make(attn_implementation="triton_unfused")
    except Exception as error:
        return f"Fails to load, with a `{type(error).__name__}`"
    model.load_state_dict(eager.state_dict())
    attend, calls, hooked = transformers.AttentionInterface()["triton_unfused"], [], []
    transformers.AttentionInterface.register("triton_unfused", lambda *a, **k: calls.append(a[0]) or attend(*a, **k))
    faults = []
    for stage in "states", "decoded states", "maps", "gradients":
        try:
            expected = run(eager, inputs, stage)
        except Exception:
            expected = []
        try:
            if not expected:
                faults += [f"eager gave no {stage} to compare"] * (stage != "decoded states")
            elif not (found := run(model, inputs, stage)):
                faults.append(f"it returns no {stage}")
            elif not agree(found, expected):
                faults.append(f"{stage} differ")
        except Exception as error:
            log(error)
            return f"Raises `{type(error).__name__}: {str(error).partition(',')[0][:60]}`"
    if not calls:
        wrong = [each for each in faults if not each.startswith("eager")]
        return ", and ".join(["Runs its own attention, or has none", *wrong])
    calls.clear()
    try:
        with intercept(model, lambda call: hooked.append(call.module)):
            run(model, inputs, "states")
    except ValueError:
        hooked = None
    faults += ["`intercept` misses layers"] * (hooked != calls)
    return f"Agrees, except that {' and '.join(faults)}" if faults else "Agrees"


def report(kind, pipe):
    signal.alarm(SECONDS)
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    torch.manual_seed(0)
    pipe.send(outcome(kind))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, help="the file to write")
    parser.add_argument("types", nargs="*", help="all by default")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    register(backend="torch")
    working_eager_model("llama")  # imports what every model needs, once
    gc.freeze()
    before, _, old = (options.page.read_text("utf-8") if options.page.exists() else "").partition(MARKER)
    kept = re.findall(r"(?m)^\| (.*) \| \d+ \| (.*) \|$", old) if options.types else []
    results = {kind: result for result, names in kept for kind in names.split(", ")}
    for kind in options.types or sorted({*MODEL_MAPPING_NAMES, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}):
        # Each has a process of its own, which may run out of time or memory.
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=report, args=(kind, theirs))
        process.start()
        process.join()
        results[kind] = ours.recv() if ours.poll() else "Not checked: ran out of time or memory"
        print(kind, results[kind], flush=True)
    kinds = defaultdict(list)
    for kind, result in sorted(results.items()):
        kinds[result].append(kind)
    rows = [f"| {result} | {len(names)} | {', '.join(names)} |" for result, names in sorted(kinds.items())]
    versions = f"With transformers {transformers.__version__} and torch {torch.__version__.partition('+')[0]}:"
    table = "\n".join([versions, "", "| outcome | count | model types |", "| --- | --- | --- |", *rows, ""])
    options.page.write_text(before + MARKER + table, "utf-8")


if __name__ == "__main__":
    main()
