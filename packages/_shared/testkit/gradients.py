"""Comparing gradients."""

import torch

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 5e-6}


def gradients(results, inputs, used=None):
    """Of a loss that weighs each element of these results differently."""
    waves = [torch.arange(each.numel()).cos().bfloat16().view(each.shape).to(each) for each in results]
    loss = sum((results[i] * waves[i]).sum() for i in used or range(len(results)))
    return torch.autograd.grad(loss, inputs, materialize_grads=True)


def assert_near(found, expected):
    for grad, truth in zip(found, expected, strict=True):
        assert (grad.shape, grad.dtype) == (truth.shape, truth.dtype)
        assert (grad.double() - truth.double()).norm() <= TOLERANCE[found[0].dtype] * truth.double().norm()
