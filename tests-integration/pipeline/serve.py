"""The serving loop: prefill requests in chunks while the earlier ones decode, checking every step."""

from typing import Literal

import torch

from .batch import schedule
from .decode_graph import DecodeGraph
from .dense import DenseCheck
from .layer import Attended, PagedLayer, step_with_random_queries
from .model import CONV_DIM, STATE_LEN, Sizes
from .pages import Pages
from .record import Record
from .staged import Staged, attend_in_stages, gather_index_keys


def _crosses_a_quarter(before: int, after: int, total: int) -> bool:
    return 4 * after // total > 4 * before // total


def _compare_paths(fused: Attended, staged: Staged, record: Record) -> None:
    """Outputs are comparable where no near-tie has fallen differently."""
    same = (fused.slots.sort().values == staged.slots.sort().values).all(1)
    record.same_choices += same.tolist()
    if same.any():
        record.compare("fused against staged", fused.output[same], staged.output[same])


def serve(
    sizes: Sizes, device: torch.device, backend: Literal["triton", "torch"], path: Literal["fused", "staged", "both"]
) -> Record:
    prompts = sizes.prompt_lengths()
    lengths = [prompt + sizes.steps for prompt in prompts]
    inputs = [torch.randn(length, CONV_DIM, device=device).bfloat16() for length in lengths]
    record, pages = Record(device), Pages(lengths, sizes.page_size, device)
    conv_weight = torch.randn(CONV_DIM, STATE_LEN + 1, device=device).bfloat16() / 2
    layer = PagedLayer(sizes, pages, conv_weight, backend, record)
    dense = DenseCheck(layer, inputs, record)
    graph = DecodeGraph(layer) if device.type == "cuda" and backend == "triton" and path != "staged" else None

    done, total = 0, sum(lengths)
    for number, (batch, prompt_tokens) in enumerate(schedule(prompts, sizes.steps, sizes.chunk), 1):
        record.start_step(prefills=prompt_tokens > 0)
        pages.make_room(batch)
        x = torch.cat([inputs[request][run.start : run.stop] for request, run, _ in batch.spans()])
        step = step_with_random_queries(batch, x, sizes)
        fused: Attended | None
        if graph and not prompt_tokens:
            written, fused = graph.replay(step)
        else:
            written, fused = layer.write(step), None if path == "staged" else layer.attend(step)

        dense.check_write(batch, written)
        if fused:
            dense.check_fused(batch, step, fused)
        if path != "fused":
            index = gather_index_keys(layer, batch)
            staged = attend_in_stages(layer, batch, step, index)
            dense.check_staged(batch, step, index, staged)
            if fused:
                _compare_paths(fused, staged, record)

        for request, run, _ in batch.spans():
            if run.stop == lengths[request]:
                pages.release(request)
        if prompt_tokens:  # each check outgrows the blocks that the last one freed, which would pile up
            torch.cuda.empty_cache()
        done += batch.size
        if _crosses_a_quarter(done - batch.size, done, total):
            mix = f"{prompt_tokens} prompt and {batch.size - prompt_tokens} decode"
            print(f"step {number}: {mix} tokens, {done:,} of {total:,} in all", flush=True)
    return record
