"""The distance once each layer's features are scaled to length 1 (Müller and Hein, 2025).

A ReLU network answers a foreign input with weak features, which as they are lie close to every class.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..base.stacking import stack
from .base import Widths
from .clusters import Clusters


class Pattern(Clusters):
    name = "feature_pattern"

    @classmethod
    def view(cls, widths: Sequence[Widths], like: Tensor) -> Callable[[Tensor], Tensor]:
        owners = stack([torch.eye(len(own)).repeat_interleave(torch.tensor(own), dim=0) for own in widths], like)
        return lambda layers: layers * torch.bmm(torch.bmm(layers.square(), owners).clamp(min=1e-24).rsqrt(), owners.mT)
