"""The ways to a transformers layer's output agree."""

import pytest
import torch

import triton_attn_unfused as attn

pytest.importorskip("transformers")

from triton_attn_unfused._transformers.inputs import Inputs, dense_options, output_of
from triton_attn_unfused._transformers.masks import Packing


def test_chosen_keys_in_another_packed_sequence_are_hidden(device):
    q, k, v = torch.randn(3, 1, 40, 1, 16, device=device)
    indices = torch.rand(1, 40, 40, device=device).argsort()[..., :8]
    packing = Packing(torch.arange(40, device=device)[None] // 20, [20, 20])
    options = {"mask": None, "scale": None, "softcap": None, "sinks": None, "backend": "torch"}
    inputs = Inputs(q, k, v, options, packing, indices)
    torch.testing.assert_close(output_of(inputs), attn.attention(q, k, v, **dense_options(inputs)))
