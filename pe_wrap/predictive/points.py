"""The fixed points at which a row's Gaussian outputs are integrated."""

from __future__ import annotations

import torch
from torch import Tensor

from ..tasks import Task

MAX_DRAWS = 2**16


def default_draws(task: Task, outputs: int) -> int:
    """Return 40, or the 2C that whitening needs, but no more than keeps S·C under 2¹⁷."""
    return max(40, min(2 * outputs, 2**17 // outputs)) if task.coupled else 40


def standard_points(task: Task, outputs: int, draws: int, seed: int) -> Tensor:
    """Return half of a set of antithetic points for a standard normal: (C, S/2), or (1, S/2) for separate outputs.

    Their covariance is exactly the identity if there are at least 2C of them. With fewer, its diagonal is exact.
    """
    half = (draws + 1) // 2
    if task.name == "regression":
        return torch.ones(1, 1, dtype=torch.float64)
    if not task.coupled:
        points = torch.special.ndtri(0.5 + (torch.arange(half, dtype=torch.float64)[None] + 0.5) / (2 * half))
    else:
        # Sobol points beat random ones only when they far outnumber the dimensions. With few, they are biased.
        if half >= 50 * outputs:
            uniform = torch.quasirandom.SobolEngine(outputs, scramble=True, seed=seed).draw(half, dtype=torch.float64)
            points = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).T
        else:
            points = torch.randn(outputs, half, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        left, _, right = torch.linalg.svd(points, full_matrices=False)
        points = left @ right
    return points / points.square().mean(1, keepdim=True).sqrt()
