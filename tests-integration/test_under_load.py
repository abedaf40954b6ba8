"""The pipeline's layer under an engine's load: many requests, many threads, and many steps."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

import triton_attn_unfused
from pipeline.batch import Batch
from pipeline.layer import PagedLayer, step_with_random_queries
from pipeline.model import CONV_DIM, CPU_SIZES, GPU_SIZES, LATENT_DIM, STATE_LEN, VALUE_DIM
from pipeline.pages import Pages
from testkit.buffers import assert_same_bits
from testkit.runtime import count_kernels, count_plans, forget_plans

pytestmark = pytest.mark.gpu
UNTIMED = SimpleNamespace(timed=lambda stage: nullcontext())  # since timing would synchronise


def new_layer(sizes, device):
    pages = Pages([sizes.context] * sizes.requests, sizes.page_size, device)
    return PagedLayer(sizes, pages, torch.randn(CONV_DIM, STATE_LEN + 1, device=device).bfloat16(), "triton", UNTIMED)


def step_for(layer, batch):
    layer.pages.make_room(batch)
    x = torch.randn(batch.size, CONV_DIM, dtype=torch.bfloat16, device=layer.device)
    return step_with_random_queries(batch, x, layer.sizes)


def decode_steps(layer):
    """Any number of the requests decode a token. Now and then one ends, and a new one takes its row."""
    chance, requests = random.Random(0), range(layer.sizes.requests)
    lengths = [0 for _ in requests]
    while True:
        active = set(chance.sample(requests, chance.randint(1, len(requests))))
        yield step_for(layer, Batch([range(lengths[r], lengths[r] + (r in active)) for r in requests]))
        for request in active:
            lengths[request] += 1
            if lengths[request] == layer.sizes.context or chance.random() < 1 / layer.sizes.context:
                layer.pages.release(request)
                lengths[request] = 0


def assert_step_matches_the_reference(layer, step):
    """The reference attends to the kernels' choice of slots, since near-ties may fall either way."""
    plain = deepcopy(layer)
    plain.backend = "torch"
    for found, expected in zip(layer.write(step), plain.write(step), strict=True):
        assert_same_bits(found, expected)
    for cache in ("latent_cache", "index_cache", "conv_pool"):
        assert torch.equal(*(getattr(each, cache).view(torch.int16) for each in (layer, plain)))
    found, expected = layer.attend(step), plain.attend(step)
    assert torch.equal(found.slots < 0, expected.slots < 0)
    assert torch.isin(expected.slots, found.slots).float().mean() > 0.99
    k = plain.latent_cache.view(-1, 1, LATENT_DIM)
    output, _ = triton_attn_unfused.reference.sparse_attention(step.q, k, k[..., :VALUE_DIM], found.slots)
    assert (found.output - output).abs().max() <= 2e-2 * output.abs().max()


@pytest.mark.large
def test_70000_requests_in_one_step(device):
    layer = new_layer(replace(CPU_SIZES, requests=70000, context=8, top_k=8), device)
    prompts = [1 + request % 3 for request in range(70000)]
    assert_step_matches_the_reference(layer, step_for(layer, Batch([range(length) for length in prompts])))
    assert_step_matches_the_reference(layer, step_for(layer, Batch([range(n, n + 1) for n in prompts])))


@pytest.mark.not_for_sanitizer  # the sanitizer has crashed on launches from several threads
def test_threads_on_their_own_streams_give_the_bits_of_one_thread(device):
    def serve(layer):
        outputs = []
        with torch.cuda.stream(torch.cuda.Stream()):
            for step, table in steps:
                layer.pages.table.copy_(table)
                layer.write(step)
                outputs.append(layer.attend(step).output)
            return torch.cat(outputs).cpu()

    layer = new_layer(replace(GPU_SIZES, requests=8, context=128, top_k=32), device)
    steps = [(step, layer.pages.table.clone()) for step in islice(decode_steps(layer), 150)]
    layers = [deepcopy(layer) for _ in range(4)]
    torch.cuda.synchronize()
    forget_plans()  # so that the threads also plan at the same time
    with ThreadPoolExecutor(len(layers)) as pool:
        outputs = list(pool.map(serve, layers))
    expected = serve(layer)
    assert expected.isfinite().all()
    for output in outputs:
        assert_same_bits(output, expected)


def footprint():
    gc.collect()
    return {
        "allocated": torch.cuda.memory_allocated(),
        "reserved": torch.cuda.memory_reserved(),
        "kernels": count_kernels(),
        "plans": count_plans(),
    }


@pytest.mark.allocator
def test_memory_and_kernels_stay_flat_over_10000_decode_steps(device):
    def run(step):
        layer.write(step)
        finite.logical_and_(layer.attend(step).output.isfinite().all())  # unwritten slots hold NaN

    def decode(count):
        for _ in range(count):
            run(next(steps))
        return footprint()

    layer = new_layer(replace(GPU_SIZES, requests=32, context=4096), device)
    steps, finite = decode_steps(layer), torch.tensor(True, device=device)
    forget_plans()
    warm = decode(500)
    assert [decode(2500) for _ in range(4)] == [warm] * 4
    assert finite
    assert_step_matches_the_reference(layer, next(steps))
