"""A regression's noise and spread, from held-out rows. Each further parameter must earn its place."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .base import Task
from .draws import Draws, mix
from .errors import log_density
from .noise import Noise, Setting

_SPREADS = [2 ** (k / 2) for k in range(-6, 13)]
_TAILS = (0, 3, 4, 6, 10)
_POWERS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)
_BAR = 2.0
"""Two nats is the usual bar for one more parameter: a likelihood-ratio test at 5%."""
_OUTPUTS = 16
"""The most outputs that have a say in what all outputs share. Their own levels are found so many at a time."""


def fit_noise(
    task: Task, draws: Draws, setting: Setting, weights: Tensor, targets: Tensor
) -> tuple[float, Noise, Noise]:
    """Return the spread and the noise of the best mixture NLL, and the best constant noise for the plain ensemble."""
    rows = _Rows(task, draws, setting, weights.cpu().double(), targets)
    flat = Noise(torch.ones(targets.shape[1], dtype=torch.float64))
    blocks = [slice(start, start + _OUTPUTS) for start in range(0, targets.shape[1], _OUTPUTS)]
    factors = [rows.columns(block, flat)[0].position_factors() for block in blocks]
    known = next((some for some in factors if some is not None), None)
    positions = (
        None
        if known is None
        else torch.cat(
            [
                known.new_ones(len(known), len(flat.level[block])) if some is None else some
                for some, block in zip(factors, blocks, strict=True)
            ],
            dim=1,
        )
    )
    shape = replace(flat, positions=positions)
    some, noise = rows.columns(slice(None, None, -(-targets.shape[1] // _OUTPUTS)), shape)

    def with_tails(spread: float, noise: Noise, lowest: Tensor | None = None) -> Noise:
        return _choose(some.best(spread, replace(noise, tails=tails), lowest) for tails in _TAILS).noise

    noise = with_tails(0.0, noise)
    if setting.roughness.shape[1]:
        noise = _choose(some.best(0.0, replace(noise, power=power)) for power in _POWERS).noise
    # The likelihood can hardly tell noise from posterior variance, and would let the second swallow the first. So the
    # noise is kept above a share of what it is without the posterior.
    first = some.best(1.0, noise, some.level(0.0, noise) / 4)
    spread = _choose([first, *(some.best(other, noise, 0.75 * first.noise.level) for other in _SPREADS)]).spread
    # Noise that depends on the row looks like heavy tails until it is accounted for.
    shape = replace(shape, power=noise.power, tails=with_tails(spread, noise, first.noise.level / 4).tails)
    levels, plain = [], []
    for block in blocks:
        some, own = rows.columns(block, shape)
        level = some.level(1.0, own, some.level(0.0, own) / 4)
        levels.append(level if spread == 1 else some.level(spread, own, 0.75 * level))
        equal = replace(some, weights=torch.full_like(some.weights, 1 / len(weights)))
        plain.append(equal.level(0.0, Noise(own.level)))
    return spread, replace(shape, level=torch.cat(levels)), Noise(torch.cat(plain))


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
    rounding: float = 0.0

    def best(self, spread: float, shape: Noise, lowest: Tensor | None = None) -> _Tried:
        """Return the noise of this shape with the best levels, and its NLL."""
        noise = replace(shape, level=self.level(spread, shape, lowest))
        draws = noise(self.draws._replace(factor=spread), self.setting)
        return _Tried(float(self.task.nll(draws, self.weights, self.targets).sum()), spread, noise)

    def level(self, spread: float, shape: Noise, lowest: Tensor | None = None) -> Tensor:
        """Find, for all outputs at once, where the likelihood's slope in the level is 0.

        That slope compares the weighted squared errors with the variances. Their ratio is the step of EM, which the
        secant rule speeds up.
        """
        unit = replace(shape, level=torch.ones_like(shape.level))(self.draws._replace(factor=spread), self.setting)
        assert unit.noise is not None
        known, tails = ~self.targets.isnan(), shape.tails
        squares = ((unit.mean - self.targets).square() + (self.rounding * self.targets).square() + 1e-30) / unit.noise
        # The members' own errors bound the noise, since the mixture adds variance.
        point = mix(squares, self.weights).nanmean(0).log()
        low, high = point - 18 if lowest is None else lowest.log(), point + 2
        squares, posterior = squares.nan_to_num(), unit.variance() / unit.noise if spread else 0.0
        priors, last = self.weights.log()[:, None, None] - unit.noise.log() / 2, None
        for _ in range(12):
            variance = posterior + point.exp()
            scaled = squares / variance
            shares = (priors + log_density(scaled, tails) - variance.log() / 2).softmax(0) * (known / variance)
            scaled = scaled * (tails + 1) / (tails - 2 + scaled) if tails else scaled
            excess = ((shares * scaled).sum((0, 1)) / shares.sum((0, 1)) + 1e-300).log()
            slope = ((last[1] - excess) / (point - last[0])).nan_to_num(1.0).clamp(0.1, 2) if last else 1.0
            last, point = (point, excess), (point + excess / slope).minimum(high).maximum(low)
            if (point - last[0]).abs().max() < 1e-2:
                break
        return point.exp()

    def columns(self, outputs: slice, noise: Noise) -> tuple[_Rows, Noise]:
        """Keep some outputs, in float64 on the CPU."""

        def kept(values: Tensor, axis: int) -> Tensor:
            return values[(slice(None),) * axis + (outputs,)].cpu().double()

        mean, offsets, given = self.draws[:3]
        draws = Draws(kept(mean, 2), kept(offsets, 2), None if given is None else kept(given, 2))
        setting = Setting(kept(self.setting.roughness, 1), self.setting.places.cpu())
        rows = _Rows(self.task, draws, setting, self.weights, kept(self.targets, 1), torch.finfo(mean.dtype).eps)
        positions = None if noise.positions is None else noise.positions[:, outputs]
        return rows, replace(noise, level=noise.level[outputs], positions=positions)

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
