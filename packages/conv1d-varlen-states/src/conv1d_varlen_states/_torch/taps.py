"""The convolution as a gather. `inputs` lists all that a tap may read, and `sources` says which row each one reads."""

import torch

from .._checks import result_like
from .._runtime.torch_functions import find_owners


def list_inputs(x: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
    """In float32: the packed tokens, then each sequence's `earlier` ones, then a row of zeros, which is row -1."""
    before = [] if earlier is None else [earlier.mT.flatten(0, 1).float()]
    return torch.cat([x.float(), *before, x.new_zeros(1, x.shape[1], dtype=torch.float32)])


def find_sources(
    sequence: torch.Tensor, position: torch.Tensor, read: torch.Tensor, earlier: torch.Tensor | None
) -> torch.Tensor:
    """`[width, tokens]` rows of `list_inputs`, given the position that each tap reads. Sequence -1 reads zeros."""
    tokens = sequence.shape[0]
    in_x = torch.arange(tokens, device=read.device) - position + read
    in_earlier = -1 if earlier is None else tokens + (sequence + 1) * earlier.shape[2] + read
    return torch.where(sequence >= 0, torch.where(read >= 0, in_x, in_earlier), -1)


def positions_read(position: torch.Tensor, width: int, dilation: int = 1) -> torch.Tensor:
    return position - torch.arange(width - 1, -1, -1, device=position.device)[:, None] * dilation


def packed_sources(
    x: torch.Tensor, cu_seqlens: torch.Tensor, width: int, dilation: int, earlier: torch.Tensor | None
) -> torch.Tensor:
    sequence, position = find_owners(cu_seqlens, x.shape[0])
    return find_sources(sequence, position, positions_read(position, width, dilation), earlier)


def weighted_sums(
    inputs: torch.Tensor, sources: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    total = inputs.new_zeros(sources.shape[1], inputs.shape[1]) + (0 if bias is None else bias.float())
    for k in range(weight.shape[1]):
        total = total + weight[:, k].float() * inputs[sources[k]]
    return total


def convolve(
    inputs: torch.Tensor, sources: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str | None
) -> torch.Tensor:
    total = weighted_sums(inputs, sources, weight, bias)
    if activation is not None:  # written out, because torch's own rounds differently at the end of a tensor
        small = torch.exp(torch.where(total < 0, total, -total))
        total = total * torch.where(total < 0, small, 1) / (1 + small)
    return torch.where(sources[-1, :, None] >= 0, total, 0)


def pack(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`[batch, dim, seqlen]` as packed tokens, and their `cu_seqlens`."""
    return x.mT.flatten(0, 1), torch.arange(x.shape[0] + 1, device=x.device) * x.shape[2]


def shaped_like(packed: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Packed results in the shape and dtype of `x`, with the strides of a new result."""
    values = packed if x.ndim == 2 else packed.reshape(x.shape[0], x.shape[2], x.shape[1]).mT
    result = result_like("out", x)
    return values.new_empty_strided(result.shape, result.strides or (), dtype=x.dtype).copy_(values)
