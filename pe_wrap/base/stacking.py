"""Members side by side along a first axis. Narrower ones are padded with zeros, which change nothing."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def stack(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """Stack fitted tensors in the type and on the device of `like`."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    stacked = torch.zeros(len(tensors), *shape, dtype=like.dtype)
    for slot, tensor in zip(stacked, tensors, strict=True):
        slot[tuple(map(slice, tensor.shape))] = tensor
    return stacked.to(like.device)


def padded_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Stack (rows, D) tensors whose D may differ, in operations that can be traced."""
    width = max(tensor.shape[1] for tensor in tensors)
    return torch.stack([t if t.shape[1] == width else F.pad(t, (0, width - t.shape[1])) for t in tensors])


def with_negatives(values: Tensor) -> Tensor:
    """Complete (..., S/2) to antithetic pairs."""
    return torch.cat([values, -values], dim=-1)


def folded(values: Tensor, width: int) -> Tensor:
    """Narrow the last axis to at most `width`, by adding each further entry to those in turn."""
    if values.shape[-1] <= width:
        return values
    whole = F.pad(values, (0, short)) if (short := -values.shape[-1] % width) else values
    return torch.unflatten(whole, -1, (-1, width)).sum(-2)
