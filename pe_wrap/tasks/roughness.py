"""Where a regression member's errors are large: a ridge regression of its absolute training residuals on φ."""

import torch
import torch.nn.functional as F
from torch import Tensor

FLOOR = 0.2


def add_roughness(total: Tensor, phi: Tensor, residuals: Tensor) -> None:
    """Add rows to the (D + 1, 2C + 1) sum of the products of (φ, 1) and (|residual|, whether there is one, 1)."""
    columns = torch.cat([residuals.abs().nan_to_num(), (~residuals.isnan()).to(phi.dtype)], dim=1)
    total.addmm_(F.pad(phi, (0, 1), value=1.0).T, F.pad(columns, (0, 1), value=1.0))


def roughness(total: Tensor, squares: Tensor) -> Tensor:
    """Return (D + 1, C): the map from (φ, 1) to the expected absolute residual over its mean, given Σ φφᵀ."""
    rows, centre = total[-1, -1], total[:-1, -1:] / total[-1, -1]
    weighted, labelled = (total[:-1, :-1] / total[-1:, :-1].clamp(min=1e-150)).chunk(2, dim=1)
    weighted = torch.where(total[-1:, : weighted.shape[1]] > 0, weighted, labelled)
    covariance = squares / rows - centre @ centre.T
    floor = 1e-9 * squares.diagonal().mean() / rows + 1e-30
    covariance.diagonal().add_(len(squares) / rows * covariance.diagonal().mean().clamp(min=0) + floor)
    slopes = torch.linalg.solve(covariance, weighted - labelled)
    return torch.cat([slopes, 1 - (labelled * slopes).sum(0, keepdim=True)]).cpu()
