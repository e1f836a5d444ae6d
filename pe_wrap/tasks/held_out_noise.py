"""A regression's noise and spread, from held-out rows. Each further parameter must earn its place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .base import Task
from .draws import Draws, mix
from .noise import Noise, Setting

_SPREADS = [2 ** (k / 2) for k in range(-6, 13)]
_TAILS = (0, 3, 4, 6, 10)
_POWERS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)
_BAR = 2.0
"""Two nats is the usual bar for one more parameter: a likelihood-ratio test at 5%."""
_OUTPUTS = 16
"""The most outputs that have a say in what all outputs share."""


def fit_noise(
    task: Task, draws: Draws, setting: Setting, weights: Tensor, targets: Tensor
) -> tuple[float, Noise, Noise]:
    """Return the spread and the noise of the best mixture NLL, and the best constant noise for the plain ensemble."""
    rounding = torch.finfo(draws.mean.dtype).eps
    draws = Draws(*(None if part is None else part.cpu().double() for part in draws[:3]))  # type: ignore[arg-type]
    setting = Setting(setting.roughness.cpu().double(), setting.places.cpu())
    rows = _Rows(task, draws, setting, weights.cpu().double(), targets.cpu().double(), rounding)
    flat = Noise(torch.ones(targets.shape[1], dtype=torch.float64))
    shape = replace(flat, positions=rows.position_factors())
    some, noise = rows.thinned(shape)

    def with_tails(spread: float, noise: Noise, lowest: Tensor | None = None) -> Noise:
        return _choose(some.best(spread, replace(noise, tails=tails), lowest) for tails in _TAILS).noise

    noise = with_tails(0.0, noise)
    if setting.roughness.shape[1]:
        noise = _choose(some.best(0.0, replace(noise, power=power)) for power in _POWERS).noise
    first = some.with_posterior(noise)
    spread = _choose([first, *(some.best(other, noise, 0.75 * first.noise.level) for other in _SPREADS)]).spread
    # Noise that depends on the row looks like heavy tails until it is accounted for.
    shape = replace(shape, power=noise.power, tails=with_tails(spread, noise, first.noise.level / 4).tails)
    final = rows.with_posterior(shape)
    final = final if spread == 1 else rows.best(spread, shape, 0.75 * final.noise.level)
    equal = replace(rows, weights=torch.full_like(rows.weights, 1 / len(weights)))
    return spread, final.noise, equal.best(0.0, flat).noise


class _Tried(NamedTuple):
    loss: float
    spread: float
    noise: Noise


def _choose(tried: Iterable[_Tried]) -> _Tried:
    """Keep the first unless another is clearly better."""
    first, *others = tried
    return min(first._replace(loss=first.loss - _BAR), *others, key=lambda one: one.loss)


@dataclass(frozen=True)
class _Rows:
    task: Task
    draws: Draws
    setting: Setting
    weights: Tensor
    targets: Tensor
    rounding: float

    def best(self, spread: float, shape: Noise, lowest: Tensor | None = None) -> _Tried:
        """Find each output's level for a noise of this shape."""
        unit = replace(shape, level=torch.ones_like(shape.level))(self.draws._replace(factor=spread), self.setting)
        variance = unit.noise
        assert variance is not None

        def nll(log_level: Tensor) -> Tensor:
            return self.task.nll(unit._replace(noise=variance * log_level.exp()), self.weights, self.targets).sum(0)

        # The members' own errors bound the noise, since the mixture adds variance.
        errors = (unit.mean - self.targets).square() + (self.rounding * self.targets).square() + 1e-30
        highest = mix(errors / variance, self.weights).nanmean(0).log() + 2
        log_level = _minimise(nll, highest - 20 if lowest is None else lowest.log(), highest)
        return _Tried(float(nll(log_level).sum()), spread, replace(shape, level=log_level.exp()))

    def with_posterior(self, shape: Noise) -> _Tried:
        """The likelihood can hardly tell noise from posterior variance, and would let the second swallow the first.

        So the noise is kept above a share of what it is without the posterior.
        """
        return self.best(1.0, shape, self.best(0.0, shape).noise.level / 4)

    def thinned(self, noise: Noise) -> tuple[_Rows, Noise]:
        """Keep evenly spaced outputs."""
        step, (mean, offsets, given) = -(-self.targets.shape[1] // _OUTPUTS), self.draws[:3]
        draws = Draws(mean[..., ::step], offsets[:, :, ::step], None if given is None else given[..., ::step])
        setting = self.setting._replace(roughness=self.setting.roughness[:, ::step])
        positions = None if noise.positions is None else noise.positions[:, ::step]
        rows = replace(self, draws=draws, setting=setting, targets=self.targets[:, ::step])
        return rows, replace(noise, level=noise.level[::step], positions=positions)

    def position_factors(self) -> Tensor | None:
        """Return each position's mean squared error, shrunk to the common one in logs, if they clearly differ."""
        index, counts = self.setting.places.T
        count = int(counts[0])
        if count == 1 or (counts != count).any() or len(index) < 5 * count:
            return None
        squares = (mix(self.draws.mean, self.weights) - self.targets).square()
        squares = squares if self.draws.noise is None else squares / mix(self.draws.noise, self.weights)
        squares = squares + 1e-9 * squares.nanmean(0) + 1e-300
        sizes, totals = (
            squares.new_zeros(count, squares.shape[1]).index_add_(0, index, values)
            for values in ((~squares.isnan()).double(), squares.nan_to_num())
        )
        means, rows = totals / sizes.clamp(min=1), sizes.sum(0)
        logs = means.log().masked_fill(sizes == 0, 0)
        logs = (logs - (sizes * logs).sum(0) / rows).masked_fill(sizes == 0, 0)
        # One row's share of the variance of a log, which heavy tails raise.
        scatter = ((squares / means[index] - 1).square().nansum(0) / (rows - count).clamp(min=1)).clamp(min=2)
        excess = (sizes * logs.square()).sum(0) / scatter - (count - 1)
        between = torch.where(excess > 4 * (2 * (count - 1)) ** 0.5, excess * scatter / rows, 0)
        return (logs * between * sizes / (between * sizes + scatter)).exp() if between.any() else None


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
