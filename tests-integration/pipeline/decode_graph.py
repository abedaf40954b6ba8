"""The decode step as one CUDA graph, which is captured once and serves any set of requests."""

import gc

import torch

from .batch import Batch
from .layer import Attended, PagedLayer, Step, Written, step_with_random_queries
from .model import CONV_DIM


class DecodeGraph:
    """It has room for a token from every request. The kernels find out from `cu_seqlens` which of them have one."""

    def __init__(self, layer: PagedLayer) -> None:
        full = Batch([range(1)] * layer.sizes.requests)
        self.inputs = step_with_random_queries(full, layer.conv_weight.new_zeros(full.size, CONV_DIM), layer.sizes)
        self.graph, self.timed = torch.cuda.CUDAGraph(), layer.timed
        gc.collect()  # an earlier graph that is freed during a capture would spoil it
        with torch.cuda.graph(self.graph):
            self.results = layer.write(self.inputs), layer.attend(self.inputs)

    def replay(self, step: Step) -> tuple[Written, Attended]:
        for fixed, new in zip(self.inputs, step, strict=True):
            fixed.zero_()[: len(new)] = new
        with self.timed("replay"):
            self.graph.replay()
        written, attended = ([part[: len(step.x)] for part in each] for each in self.results)
        return Written(*written), Attended(*attended)
