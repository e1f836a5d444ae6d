"""A regression's noise, spread and pooling, from held-out rows. Each further parameter must earn its place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.rows import sampled
from ..laplace.gaussian import log_density
from ..laplace.likelihood import Draws, Likelihood, mix
from ..laplace.noise import Noise, NoiseInputs
from .records import Pooling
from .temperature import POOLING_BAR, minimise

_SPREADS = [2 ** (k / 2) for k in range(-6, 13)]
"""Factors on the posterior's standard deviation, from 1/8 to 64."""
_DEGREES = (0, 3, 4, 6, 10)
"""Gaussian errors, and then the degrees of freedom of Student's t."""
_POWERS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)
"""How strongly the noise follows a row's error scale."""
_BAR = 2.0
"""Two nats is the usual bar for one more parameter: a likelihood-ratio test at 5%."""
_KEPT_BY_POSTERIOR, _KEPT_BY_SPREAD, _KEPT_BY_TAILS = 0.25, 0.75, 0.25
"""The least share of the noise that each leaves. The likelihood can hardly tell noise from posterior variance, and
would let the second swallow the first."""
_OUTPUTS = 16
"""The most outputs that have a say in what all outputs share. Their own levels are found so many at a time."""
_PRIOR = 1.0
"""The standard deviation of the log of a member's weight in the pooling over that in the mixture."""


def fit_noise(
    likelihood: Likelihood, draws: Draws, inputs: NoiseInputs, weights: Tensor, targets: Tensor
) -> tuple[float, Noise]:
    """Return the spread and the noise of the best mixture NLL."""
    rows, outputs = _Rows(likelihood, draws, inputs, weights.cpu().double(), targets), targets.shape[1]
    blocks = [slice(start, start + _OUTPUTS) for start in range(0, outputs, _OUTPUTS)]
    by_position = Noise(torch.ones(outputs, dtype=torch.float64), positions=_positions(rows, blocks))
    voters = slice(None, None, math.ceil(outputs / _OUTPUTS))
    spread, shared = _choose_shared(rows.columns(voters), _columns(by_position, voters))
    shape = replace(by_position, power=shared.power, df=shared.df)
    levels = []
    for block in blocks:
        some, own = rows.columns(block), _columns(shape, block)
        level = some.level(1.0, own, lowest=_KEPT_BY_POSTERIOR * some.level(0.0, own))
        levels.append(level if spread == 1 else some.level(spread, own, lowest=_KEPT_BY_SPREAD * level))
    return spread, replace(shape, level=torch.cat(levels))


def constant_noise(likelihood: Likelihood, draws: Draws, inputs: NoiseInputs, targets: Tensor) -> tuple[Noise, float]:
    """Return the best constant noise for equally weighted members without posteriors, and its NLL."""
    equal, outputs = torch.full((len(draws.mean),), 1 / len(draws.mean), dtype=torch.float64), targets.shape[1]
    rows, flat = _Rows(likelihood, draws, inputs, equal, targets), Noise(torch.ones(outputs, dtype=torch.float64))
    blocks = (slice(start, start + _OUTPUTS) for start in range(0, outputs, _OUTPUTS))
    found = [rows.columns(block).best(0.0, _columns(flat, block)) for block in blocks]
    return Noise(torch.cat([one.noise.level for one in found])), sum(one.loss for one in found)


def _positions(rows: _Rows, blocks: list[slice]) -> Tensor | None:
    """Return (P, C) factors, unless no output's positions clearly differ."""
    factors = torch.cat([rows.columns(block).position_factors() for block in blocks], dim=1)
    return None if (factors == 1).all() else factors


def _choose_shared(rows: _Rows, start: Noise) -> tuple[float, Noise]:
    """Choose the tails and the power without the posterior, then the spread, and then the tails again."""
    shape = _choose(rows.best(0.0, replace(start, df=df)) for df in _DEGREES).noise
    if rows.inputs.error_scale.shape[1]:
        shape = _choose(rows.best(0.0, replace(shape, power=power)) for power in _POWERS).noise
    unscaled = rows.best(1.0, shape, lowest=_KEPT_BY_POSTERIOR * rows.level(0.0, shape))
    scaled = (rows.best(spread, shape, lowest=_KEPT_BY_SPREAD * unscaled.noise.level) for spread in _SPREADS)
    spread = _choose([unscaled, *scaled]).spread
    # Noise that depends on the row looks like heavy tails until it is accounted for.
    lowest = _KEPT_BY_TAILS * unscaled.noise.level
    return spread, _choose(rows.best(spread, replace(shape, df=df), lowest) for df in _DEGREES).noise


def _columns(noise: Noise, outputs: slice) -> Noise:
    positions = None if noise.positions is None else noise.positions[:, outputs]
    return replace(noise, level=noise.level[outputs], positions=positions)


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
    """Held-out rows. A `shape` is a noise whose level is still to be found, and a spread of 0 is no posterior."""

    likelihood: Likelihood
    draws: Draws
    inputs: NoiseInputs
    weights: Tensor
    targets: Tensor
    rounding: float = 0.0
    """The relative precision of the members' outputs, below which no error counts as smaller."""

    def best(self, spread: float, shape: Noise, lowest: Tensor | None = None) -> _Tried:
        """Return the noise of this shape with the best levels, and its NLL."""
        noise = replace(shape, level=self.level(spread, shape, lowest))
        draws = noise(self.draws._replace(factor=spread), self.inputs)
        return _Tried(float(self.likelihood.nll(draws, self.weights, self.targets).sum()), spread, noise)

    def level(self, spread: float, shape: Noise, lowest: Tensor | None = None) -> Tensor:
        """Find, for all outputs at once, where the likelihood's slope in the level is 0.

        That slope compares the weighted squared errors with the variances. Their ratio is the step of EM, which the
        secant rule speeds up. SciPy's secant has no bounds, and needs a quarter more passes over the rows.
        """
        unit = replace(shape, level=torch.ones_like(shape.level))(self.draws._replace(factor=spread), self.inputs)
        assert unit.noise is not None
        known, df = ~self.targets.isnan(), shape.df
        squares = ((unit.mean - self.targets).square() + (self.rounding * self.targets).square() + 1e-30) / unit.noise
        # The members' own errors bound the noise, since the mixture adds variance. Heavy tails need room above them.
        log_level = mix(squares, self.weights).nanmean(0).log()
        low, high = log_level - 18 if lowest is None else lowest.log(), log_level + 2
        squares, posterior = squares.nan_to_num(), unit.variance() / unit.noise if spread else 0.0
        priors = self.weights.log()[:, None, None] - unit.noise.log() / 2

        def em_step(log_level: Tensor) -> Tensor:
            variance = posterior + log_level.exp()
            scaled = squares / variance
            shares = (priors + log_density(scaled, df) - variance.log() / 2).softmax(0) * (known / variance)
            scaled = scaled * (df + 1) / (df - 2 + scaled) if df else scaled
            return ((shares * scaled).sum((0, 1)) / shares.sum((0, 1)) + 1e-300).log()

        return _secant(em_step, log_level, low, high).exp()

    def columns(self, outputs: slice) -> _Rows:
        """Keep some outputs, in float64 on the CPU."""

        def kept(values: Tensor, axis: int) -> Tensor:
            return values[(slice(None),) * axis + (outputs,)].cpu().double()

        mean, offsets, given = self.draws[:3]
        draws = Draws(kept(mean, 2), kept(offsets, 2), None if given is None else kept(given, 2))
        inputs = NoiseInputs(kept(self.inputs.error_scale, 1), self.inputs.places.cpu())
        return _Rows(self.likelihood, draws, inputs, self.weights, kept(self.targets, 1), torch.finfo(mean.dtype).eps)

    def position_factors(self) -> Tensor:
        """Return each position's mean squared error, shrunk to the common one in logs, or 1 unless they clearly differ.

        That takes examples of one length, and at least five of them.
        """
        index, counts = self.inputs.places.T
        count = int(counts[0])
        if count == 1 or (counts != count).any() or len(index) < 5 * count:
            return self.targets.new_ones(1, self.targets.shape[1])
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
        # Were the positions alike, this would be a centred χ² with count − 1 degrees. Four deviations of it are clear.
        excess = (sizes * logs.square()).sum(0) / scatter - (count - 1)
        between = torch.where(excess > 4 * (2 * (count - 1)) ** 0.5, excess * scatter / rows, 0)
        return (logs * between * sizes / (between * sizes + scatter)).exp().where(between > 0, 1.0)


def _secant(step_at: Callable[[Tensor], Tensor], point: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Find to 0.01 where each step is 0. The secant may lengthen a step tenfold or halve it, but never turn it."""
    previous, previous_step = point, step_at(point)
    point = (point + previous_step).minimum(high).maximum(low)
    for _ in range(11):
        if (point - previous).abs().max() < 1e-2:
            break
        step = step_at(point)
        slope = ((previous_step - step) / (point - previous)).nan_to_num(1.0).clamp(0.1, 2)
        previous, previous_step, point = point, step, (point + step / slope).minimum(high).maximum(low)
    return point


def fit_pooling(mean: Tensor, weights: Tensor, targets: Tensor) -> Pooling | None:
    """Lean the (N, B, C) `mean` on the members whose errors are small, unless that gains too little.

    Each member moves towards the weighted mean, the more the less it counts. With shrinks in proportion to share over
    weight, that mean is also the mixture's.
    """
    some, weights = sampled(targets.shape[1], _OUTPUTS), weights.cpu().double()
    errors, known = (mean - targets).cpu().double()[..., some].nan_to_num(), (~targets.isnan()).cpu()[:, some].sum(0)

    def loss(logs: Tensor) -> Tensor:
        squares = torch.tensordot((weights.log() + logs).softmax(0), errors, dims=1).square().sum(0)
        return (known * (squares + 1e-300).log()).sum() / 2 + (logs / _PRIOR).square().sum() / 2

    plain = float(loss(torch.zeros_like(weights)))
    logs, lowest = minimise(loss, torch.zeros_like(weights), reach=30.0)
    if not lowest < plain - POOLING_BAR:
        return None
    shrinks = (logs - logs[weights > 0].max()).exp().clamp(max=1)
    return Pooling(torch.ones_like(weights), shrinks, (weights.log() + logs).softmax(0))
