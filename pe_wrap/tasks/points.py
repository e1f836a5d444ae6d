"""The fixed points at which a row's Gaussian outputs are integrated."""

import torch
from torch import Tensor

MAX_DRAWS = 2**16


def separate_points(draws: int) -> Tensor:
    """Return (1, S/2): the positive half of evenly spaced quantiles of a normal, scaled to unit variance."""
    half = (draws + 1) // 2
    return _unit_variance(torch.special.ndtri(0.5 + (torch.arange(half, dtype=torch.float64)[None] + 0.5) / (2 * half)))


def joint_points(outputs: int, draws: int, seed: int) -> Tensor:
    """Return (C, S/2): half of a set of antithetic points for a standard normal.

    Their covariance is exactly the identity if there are at least 2C of them. With fewer, its diagonal is exact.
    """
    half = (draws + 1) // 2
    if half >= 50 * outputs:
        # Sobol points beat random ones only when they far outnumber the dimensions. With few, they are biased.
        uniform = torch.quasirandom.SobolEngine(outputs, scramble=True, seed=seed).draw(half, dtype=torch.float64)
        return _unit_variance(_whitened(torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).T))
    generator = torch.Generator().manual_seed(seed)
    points = _whitened(torch.randn(outputs, half, generator=generator, dtype=torch.float64))
    return _unit_variance(points if half >= outputs else _stratified(points, generator))


def _unit_variance(points: Tensor) -> Tensor:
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
