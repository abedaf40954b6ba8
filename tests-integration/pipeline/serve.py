"""The serving loop: prefill all requests, then decode them a token at a time, checking every step."""

from typing import Literal

import torch

from .batch import Batch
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
    layer = PagedLayer(sizes, lengths, torch.randn(STATE_LEN + 1, CONV_DIM, device=device) / 2, backend, record)
    dense = DenseCheck(layer, inputs, record)

    prefill = Batch([range(prompt) for prompt in prompts])
    decodes = [Batch([range(prompt + step, prompt + step + 1) for prompt in prompts]) for step in range(sizes.steps)]
    for step, batch in enumerate([prefill, *decodes]):
        record.start_step()
        slots = layer.write(batch, torch.cat([inputs[r][run.start : run.stop] for r, run, _ in batch.spans()]))
        dense.check_write(batch, slots)
        index = layer.gather_index_keys(batch)
        dense.check_index_keys(batch, index)

        done = 0
        for chunk in batch.chunks(sizes.chunk):
            queries = random_queries(chunk.size, sizes, device)
            dense.check_attention(chunk, queries, layer.attend(chunk, queries, index))
            done += chunk.size
            if batch is prefill and _crosses_a_quarter(done - chunk.size, done, batch.size):
                print(f"prefill: {done:,} of {batch.size:,} tokens", flush=True)
        if batch is not prefill and _crosses_a_quarter(step - 1, step, sizes.steps):
            print(f"decode: step {step} of {sizes.steps}", flush=True)
    return record
