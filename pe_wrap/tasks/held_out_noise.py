"""A regression's noise and spread, from held-out rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from .base import Task
from .draws import Draws, mix
from .noise import Noise

_SPREADS = [2 ** (k / 2) for k in range(-6, 13)]


def fit_noise(task: Task, draws: Draws, weights: Tensor, targets: Tensor) -> tuple[float, Noise, Noise]:
    """Return the spread and the noise of the best mixture NLL, and the best noise for the plain ensemble."""
    unit = torch.ones_like(draws.mean) if draws.noise is None else draws.noise
    rounding = torch.finfo(draws.mean.dtype).eps
    mean, offsets, unit, weights, targets = (
        tensor.cpu().double() for tensor in (draws.mean, draws.offsets, unit, weights, targets)
    )
    errors = (mean - targets).square() + (rounding * targets).square() + 1e-30

    def best_noise(spread: float, weights: Tensor, lowest: Tensor | None = None) -> tuple[float, Tensor]:
        def nll(log_noise: Tensor) -> Tensor:
            return task.nll(Draws(mean, offsets, unit * log_noise.exp(), spread), weights, targets).sum(0)

        # The members' own errors bound the noise, since the mixture adds variance.
        highest = mix(errors / unit, weights).mean(0).log() + 2
        log_noise = _minimise(nll, highest - 20 if lowest is None else lowest.log(), highest)
        return float(nll(log_noise).sum()), log_noise.exp()

    # The likelihood can hardly tell noise from posterior variance, and would let the second swallow the first. So
    # the noise is kept above a share of what it is without the posterior, and then above a share of that result.
    loss, noise = best_noise(1.0, weights, best_noise(0.0, weights)[1] / 4)
    # Two nats is the usual bar for one more parameter: a likelihood-ratio test at 5%.
    spread, loss, lowest = 1.0, loss - 2, noise * 0.75
    for other in _SPREADS:
        other_loss, other_noise = best_noise(other, weights, lowest)
        if other_loss < loss:
            spread, loss, noise = other, other_loss, other_noise
    return spread, Noise(noise), Noise(best_noise(0.0, torch.full_like(weights, 1 / len(weights)))[1])


def _minimise(function: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """Minimise many functions of one variable at once: on a grid, then by halving the step around the best point."""
    grid = torch.stack([low + (high - low) * k / 8 for k in range(9)])
    values, index = torch.stack([function(point) for point in grid]).min(0)
    best, step = grid.gather(0, index[None])[0], (high - low) / 8
    for _ in range(12):
        step = step / 2
        for point in (torch.maximum(best - step, low), best + step):
            found = function(point)
            best, values = torch.where(found < values, point, best), torch.minimum(found, values)
    return best
