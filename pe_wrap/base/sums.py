"""Plain float64 sums over rows, so that batches and processes merge by addition."""

import torch
from torch import Tensor

Sums = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


def zero_sums(shapes: Shapes, device: torch.device) -> Sums:
    """Return the sums over no rows."""
    return {name: torch.zeros(shape, dtype=torch.float64, device=device) for name, shape in shapes.items()}


def add_squares(total: Tensor, rows: Tensor) -> None:
    """Add rowsᵀ rows to `total`. It is symmetric, so the blocks above its diagonal are copied and not computed."""
    step = max(64, len(total) // 8)
    for start in range(0, len(total), step):
        own, later = slice(start, start + step), slice(start + step, None)
        total[start:, own].addmm_(rows[:, start:].T, rows[:, own])
        total[own, later] = total[later, own].T
