"""The fixed points at which a row's Gaussian outputs are integrated."""

from __future__ import annotations

import torch
from torch import Tensor

from ..tasks import Task

MAX_DRAWS = 2**16
_MAX_ENTRIES = 2**24
"""The most that a user's number of points, times the number of outputs, may be."""


def count_draws(task: Task, outputs: int, given: int | None) -> int:
    """Return `given`, or else 40, or the 2C that whitening needs, but no more than keeps S·C under 2¹⁸."""
    if given is None:
        return max(40, min(2 * outputs, 2**18 // outputs)) if task.coupled else 40
    if given > (most := max(40, _MAX_ENTRIES // outputs)) and task.name != "regression":
        raise ValueError(f"With {outputs:,} outputs, draws_per_member can be at most {most:,}; got {given:,}.")
    return given


def standard_points(task: Task, outputs: int, draws: int, seed: int) -> Tensor:
    """Return half of a set of antithetic points for a standard normal: (C, S/2), or (1, S/2) for separate outputs.

    Their covariance is exactly the identity if there are at least 2C of them. With fewer, its diagonal is exact.
    """
    half = (draws + 1) // 2
    if task.name == "regression":
        return torch.ones(1, 1, dtype=torch.float64)
    if not task.coupled:
        points = torch.special.ndtri(0.5 + (torch.arange(half, dtype=torch.float64)[None] + 0.5) / (2 * half))
    elif half >= 50 * outputs:
        # Sobol points beat random ones only when they far outnumber the dimensions. With few, they are biased.
        uniform = torch.quasirandom.SobolEngine(outputs, scramble=True, seed=seed).draw(half, dtype=torch.float64)
        points = _whitened(torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).T)
    else:
        generator = torch.Generator().manual_seed(seed)
        points = _whitened(torch.randn(outputs, half, generator=generator, dtype=torch.float64))
        points = points if half >= outputs else _stratified(points, generator)
    return points / points.square().mean(1, keepdim=True).sqrt()


def _whitened(points: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(points, full_matrices=False)
    return left @ right


def _stratified(points: Tensor, generator: torch.Generator) -> Tensor:
    """Make a Latin hypercube with the same ranks, so that every class has its share of high and low points.

    Each value is random within its stratum. Midpoints would cut off the tails, which decide a wide softmax.
    """
    ranks = points.abs().argsort(1).argsort(1)
    within = torch.rand(points.shape, generator=generator, dtype=points.dtype).clamp(1e-6, 1 - 1e-6)
    return torch.special.ndtri(0.5 + (ranks + within) / (2 * points.shape[1])).copysign(points)
