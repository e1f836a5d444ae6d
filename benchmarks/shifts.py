"""Shifted copies of a test set."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import InterpolationMode, rotate

from .datasets import Pair
from .networks import DEVICE


def rotated(data: Pair, degrees: float) -> Pair:
    return rotate(data[0], degrees, InterpolationMode.BILINEAR), data[1]


def noisy(data: Pair, deviation: float) -> Pair:
    """Add Gaussian noise with this standard deviation to pixels in [0, 1]."""
    noise = torch.randn(data[0].shape, generator=torch.Generator().manual_seed(0))
    return (data[0] + deviation * noise).clamp(0, 1), data[1]


def attacked(data: Pair, log_probs: Callable[[Tensor], Tensor], sizes: list[float]) -> dict[float, Pair]:
    """Apply the fast gradient sign method (Goodfellow et al., 2015) against `log_probs`, at each size."""
    signs = []
    for x, y in zip(data[0].split(256), data[1].split(256), strict=True):
        x = x.to(DEVICE, copy=True).requires_grad_()
        signs.append(torch.autograd.grad(F.nll_loss(log_probs(x), y.to(DEVICE)), x)[0].sign().cpu())
    return {size: ((data[0] + size * torch.cat(signs)).clamp(0, 1), data[1]) for size in sizes}
