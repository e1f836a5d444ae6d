"""Where a regression member's errors are large: a ridge regression of its absolute training residuals on φ."""

import torch
import torch.nn.functional as F
from torch import Tensor

FLOOR = 0.2


def add_roughness(total: Tensor, phi: Tensor, residuals: Tensor) -> None:
    """Add rows to the (D + 1, C + 1) sum of the products of (φ, 1) and (|residual|, 1)."""
    total.addmm_(F.pad(phi, (0, 1), value=1.0).T, F.pad(residuals.abs(), (0, 1), value=1.0))


def roughness(total: Tensor, squares: Tensor) -> Tensor:
    """Return (D + 1, C): the map from (φ, 1) to the expected absolute residual over its mean, given Σ φφᵀ."""
    rows, means = total[-1, -1], total / total[-1, -1]
    centre, sizes = means[:-1, -1:], means[-1:, :-1].clamp(min=1e-150)
    covariance = squares / rows - centre @ centre.T
    floor = 1e-9 * squares.diagonal().mean() / rows + 1e-30
    covariance.diagonal().add_(len(squares) / rows * covariance.diagonal().mean().clamp(min=0) + floor)
    slopes = torch.linalg.solve(covariance, means[:-1, :-1] / sizes - centre)
    return torch.cat([slopes, 1 - centre.T @ slopes]).cpu()
