"""Plain float64 sums over rows, so that batches and processes merge by addition."""

import torch
from torch import Tensor

Sums = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


def zero_sums(shapes: Shapes, device: torch.device) -> Sums:
    """Return the sums over no rows."""
    return {name: torch.zeros(shape, dtype=torch.float64, device=device) for name, shape in shapes.items()}
