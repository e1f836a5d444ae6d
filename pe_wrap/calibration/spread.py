"""Widens the posterior as far as held-out rows allow. It works on cached moments and never runs a model."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..base.rows import chunks
from ..laplace import Draws
from ..laplace.mixture import Mixture, Moments
from .records import Scaler, Scaling
from .sets import Labelled
from .temperature import penalty

WIDEST = 30.0
_NARROWEST = 1e-5
_DIVERGENCE = 0.005
"""In nats a row, or a label of a row."""
_STRIDE = 1.5
"""The step of the log of the spread while the boundary is bracketed."""
_NEAR = 0.008
"""How near to the limit `SpreadSearch._rise` must come."""
_ENTRIES, _MAX_ENTRIES = 2**23, 2**27
_ROWS, _POINTS = 2000, 40
"""Beyond `_ENTRIES` deviations the search uses fewer rows and points, down to these. Beyond the most, fewer still."""


class SampledLoss:
    """The mean NLL of any scaling, from draws that are made once."""

    def __init__(self, parts: Sequence[Labelled], weights: Tensor) -> None:
        first = parts[0].mixture
        likelihood = self._likelihood = first.likelihood
        self._weights = weights
        self._hard = all(part.targets.is_cpu and likelihood.are_hard(part.targets) for part in parts)

        available = sum(len(part.targets) for part in parts)
        size = len(weights) * likelihood.drawn(first.outputs)
        share = min(1, max(_ROWS, _ENTRIES // (size * first.points)) / available)
        each_point = size * share * available
        points = int(min(first.points, max(_POINTS, _ENTRIES / each_point), max(4, _MAX_ENTRIES / each_point)))

        self._chunks: list[tuple[Draws, Tensor]] = []
        row_weights = []
        for mixture, moments, targets, own_weights, _ in parts:
            sampler, count = None, math.ceil(share * len(targets))
            if points < first.points:
                fewer = [likelihood.points(first.outputs, points, seed) for seed in range(len(weights))]
                sampler = mixture.sampler(torch.stack(fewer))
            moments, targets = moments.select(slice(count)), targets[:count]
            row_weights.append(torch.ones(count, dtype=torch.float64) if own_weights is None else own_weights[:count])
            for rows in chunks(count, mixture.rows_for(points)):
                draws = mixture.draws(moments.select(rows), sampler)
                self._chunks.append(
                    (likelihood.for_labels(draws, targets[rows]) if self._hard else draws, targets[rows])
                )
        self._row_weights = torch.cat(row_weights)
        self.rows = float(self._row_weights.sum())

    def __call__(self, scaling: Scaling) -> float:
        scaler = Scaler([scaling], self._chunks[0][0].mean)
        terms = [self._terms(scaler(draws), targets).sum(1) for draws, targets in self._chunks]
        return max(float(torch.cat(terms).cpu().double() @ self._row_weights) / self.rows, 0.0)

    def _terms(self, draws: Draws, targets: Tensor) -> Tensor:
        if self._hard and (probs := self._likelihood.label_probs(draws, self._weights, targets)).amin() > 1e-30:
            return -probs.log()
        return self._likelihood.nll(draws, self._weights, targets)


def spread_near_plain(mixture: Mixture, parts: Sequence[Moments]) -> float:
    """Return the largest spread up to 1 whose probabilities lie within `_DIVERGENCE` of the plain ensemble's."""
    from scipy.optimize import brentq

    likelihood, count = mixture.likelihood, len(mixture.components)
    weights = mixture.like.new_full((count,), 1 / count)

    def probs(spread: float) -> Tensor:
        draws = (mixture.draws(own)._replace(factor=spread) for own in parts)
        found = torch.cat([likelihood.summarise(own, weights).probs for own in draws]).cpu().double()
        return (torch.stack([found, 1 - found], -1) if likelihood.name == "multilabel" else found).clamp(min=1e-7)

    @functools.cache
    def excess(log_spread: float) -> float:
        divergence = (plain * (plain / probs(math.exp(log_spread))).log()).sum(-1).mean()
        return math.log(max(float(divergence), 1e-12) / _DIVERGENCE)

    plain, lowest = probs(0.0), math.log(_NARROWEST)
    if not excess(0.0) > 0:
        return 1.0
    return math.exp(brentq(excess, lowest, 0.0, xtol=0.05)) if excess(lowest) < 0 else 0.0


class SpreadSearch:
    """Finds the largest spread whose NLL is within a limit, from a `plain` scaling that has the spread 0."""

    def __init__(self, loss: SampledLoss, plain: Scaling) -> None:
        self._loss, self._plain = loss, plain
        self.plain_nll = loss(plain)
        self._tried: dict[float, tuple[Scaling, float]] = {}
        """By the log of the spread: the best scaling and its NLL."""

    def costing(self, slack: float, limit: float = WIDEST) -> Scaling:
        """Return the `widest` that raises the plain NLL by at most this share."""
        return self.widest((1 + slack) * self.plain_nll, limit)

    def widest(self, nll: float, limit: float) -> Scaling:
        """Return the largest spread up to `limit` whose NLL is at most `nll`, with the temperature that suits it."""
        from scipy.optimize import brentq

        def excess(log_spread: float) -> float:
            if log_spread not in self._tried:
                self._tried[log_spread] = self._with_best_temperature(math.exp(log_spread))
            # The aim is just inside the limit, and anything as near to it as that counts as a hit.
            miss = self._rise(self._tried[log_spread][1]) - self._rise(nll) + _NEAR
            return miss if abs(miss) > _NEAR else 0.0

        # Bracket the boundary in steps from a spread of 1, then close in on it.
        low, lowest, highest = 0.0, math.log(_NARROWEST), math.log(limit)
        while excess(low) <= 0 and low < highest:
            low = min(low + _STRIDE, highest)
        high = low
        while excess(low) > 0 and low > lowest:
            high, low = low, max(low - _STRIDE, lowest)
        if excess(low) > 0:
            return self._plain
        if low < high:
            excess(brentq(excess, low, high, xtol=1e-2))
        return self._tried[max(tried for tried in self._tried if low <= tried <= high and excess(tried) <= 0)][0]

    def _rise(self, nll: float) -> float:
        """Return about the log of the rise over the plain NLL, which is close to linear in the log of the spread."""
        return math.asinh((nll - self.plain_nll) / (1e-3 * self.plain_nll + 1e-12))

    def _with_best_temperature(self, spread: float) -> tuple[Scaling, float]:
        """Search within a factor of 2 of the plain ensemble's by Newton's steps, and return the NLL too."""

        def scaling(log_temperature: float) -> Scaling:
            return replace(self._plain, spread=spread, temperature=math.exp(log_temperature))

        def prior(log_temperature: float) -> float:
            return float(penalty(torch.tensor(log_temperature, dtype=torch.float64))) / self._loss.rows

        @functools.cache
        def loss(log_temperature: float) -> float:
            return self._loss(scaling(log_temperature)) + prior(log_temperature)

        middle, step = math.log(self._plain.temperature), 0.1
        nearest = min(self._tried, key=lambda tried: abs(tried - math.log(spread)), default=None)
        point = middle if nearest is None else math.log(self._tried[nearest][0].temperature)
        for _ in range(4):
            below, here, above = (loss(point + side * step) for side in (-1, 0, 1))
            move = step * (below - above) / (2 * max(below + above - 2 * here, 1e-12))
            # Far from the minimum the loss is not convex, and a whole step would leap from one bound to the other.
            move = min(max(move, -3 * step), 3 * step)
            before, point = point, min(max(point + move, middle - math.log(2)), middle + math.log(2))
            if abs(point - before) < 2 * step:
                break
        point = min(point, before, key=loss) if abs(point - before) > 0.01 else before
        return scaling(point), loss(point) - prior(point)
