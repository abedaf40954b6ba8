"""The serving loop: prefill requests in chunks while the earlier ones decode, checking every step."""

from typing import Literal

import torch

from .batch import schedule
from .dense import DenseCheck
from .layer import PagedLayer
from .model import CONV_DIM, STATE_LEN, Sizes, random_queries
from .record import Record


def _crosses_a_quarter(before: int, after: int, total: int) -> bool:
    return 4 * after // total > 4 * before // total


def serve(sizes: Sizes, device: torch.device, backend: Literal["triton", "torch"]) -> Record:
    prompts = sizes.prompt_lengths()
    lengths = [prompt + sizes.steps for prompt in prompts]
    inputs = [torch.randn(length, CONV_DIM, device=device).bfloat16() for length in lengths]
    record = Record(device)
    conv_weight = torch.randn(CONV_DIM, STATE_LEN + 1, device=device).bfloat16() / 2
    layer = PagedLayer(sizes, lengths, conv_weight, backend, record)
    dense = DenseCheck(layer, inputs, record)

    done, total = 0, sum(lengths)
    for step, (batch, prompt_tokens) in enumerate(schedule(prompts, sizes.steps, sizes.chunk), 1):
        record.start_step(prefills=prompt_tokens > 0)
        written = layer.write(batch, torch.cat([inputs[r][run.start : run.stop] for r, run, _ in batch.spans()]))
        dense.check_write(batch, written)
        index = layer.gather_index_keys(batch)
        dense.check_index_keys(batch, index)
        queries = random_queries(batch.size, sizes, device)
        dense.check_attention(batch, queries, layer.attend(batch, queries, index))

        done += batch.size
        if _crosses_a_quarter(done - batch.size, done, total):
            mix = f"{prompt_tokens} prompt and {batch.size - prompt_tokens} decode"
            print(f"step {step}: {mix} tokens, {done:,} of {total:,} in all", flush=True)
    return record
