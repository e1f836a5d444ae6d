"""The patches that a convolution reads, formed for a few output positions at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .rows import remainder

Sizes = tuple[int, ...]


class Window(NamedTuple):
    """A convolution's geometry, with one number for each spatial axis."""

    inputs: Sizes
    outputs: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool

    def patches(self, places: Tensor, rows: Tensor) -> Tensor:
        """Map the input's (places, channels) to (rows, channels × kernel) for these flat output positions."""
        index = (rows // math.prod(self.outputs))[:, None]
        inside = torch.ones_like(index, dtype=torch.bool)
        for axis, (size, count, kernel, stride, padding, dilation) in enumerate(zip(*self[:6], strict=True)):
            position = remainder(rows // math.prod(self.outputs[axis + 1 :]), count)[:, None]
            offsets = torch.arange(kernel, device=rows.device) * dilation - padding
            at, step = (position - offsets, stride) if self.transposed else (position * stride + offsets, 1)
            hit, at = (at >= 0) & (at < size * step) & (at % step == 0), at.clamp(0, size * step - 1) // step
            index = (index[:, :, None] * size + at[:, None]).flatten(1)
            inside = (inside[:, :, None] & hit[:, None]).flatten(1)
        return torch.where(inside[..., None], places[index], 0).mT.flatten(1)
