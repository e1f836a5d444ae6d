"""Widens the posterior as far as held-out rows allow. It works on cached moments and never runs a model."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..capture.features import chunks
from ..posterior.base import Sampler
from ..precision import widest
from ..state import Calibration
from ..tasks import Draws
from ..tasks.base import mix
from .mixture import Gaussians, Moments, noise_of
from .novelty import Novelty
from .points import standard_points

_SPREADS = (1e-5, 30.0)
_TEMPERATURES = (0.05, 1000.0)
_REGRESSION_SPREADS = [2 ** (k / 2) for k in range(-6, 13)]
_SEARCH_ENTRIES = 2**27
"""The most deviations that the search keeps. With many classes it uses fewer rows, and then fewer points."""
_SEARCH_ROWS = 2000


def prior_factor(task: str) -> float:
    """Return the factor on the evidence's prior precision.

    A wider prior adds variance only where the training features never pointed, which costs held-out rows little.
    """
    return 1.0 if task == "regression" else 0.01


def calibrate(
    gaussians: Gaussians, moments: Moments, targets: Tensor, weights: Tensor, nll_slack: float
) -> Calibration:
    """Calibrate on held-out rows, given in random order as their `moments` and their (B, C) `targets`."""
    fit, task, like = gaussians.fit, gaussians.task, gaussians.like
    points = torch.stack([member.points for member in fit.members])
    weights = weights.to(widest(like.device)).to(like.device)
    sampler, temperature, noise, plain_noise = gaussians.sampler(points), 1.0, fit.noise, fit.noise
    if task.name == "regression":
        spread, noise, plain_noise = _fit_noise(gaussians, moments, targets, weights)
    else:
        spread, temperature = _Search(gaussians, sampler, moments, targets, weights).run(nll_slack)
    epistemic, level = [], noise.to(like.dtype).to(like.device)
    for rows in chunks(len(targets), gaussians.rows_for(2 * points.shape[-1])):
        part = moments.select(rows)
        draws = Draws(
            part.mean / temperature, sampler(part.roots * (spread / temperature)), noise_of(task, part, level)
        )
        epistemic.append(task.log_epistemic(task.summarise(draws, weights)))
    novelty = Novelty.fit(torch.cat(epistemic), mix(moments.distance, weights))
    return Calibration(prior_factor(task.name), spread, temperature, noise, plain_noise, novelty, nll_slack)


class _Search:
    """Finds the largest spread whose held-out NLL is within a slack of the temperature-scaled plain ensemble's."""

    def __init__(
        self, gaussians: Gaussians, sampler: Sampler, moments: Moments, targets: Tensor, weights: Tensor
    ) -> None:
        self._task, self._weights = gaussians.task, weights
        members, available, outputs = moments.mean.shape
        draws = 2 * gaussians.fit.members[0].points.shape[-1]
        self._rows = min(available, max(_SEARCH_ROWS, _SEARCH_ENTRIES // (members * outputs * draws)))
        affordable = max(4, _SEARCH_ENTRIES // (members * outputs * self._rows))
        if affordable < draws:
            draws = affordable
            sampler = gaussians.sampler(
                torch.stack([standard_points(self._task, outputs, draws, i) for i in range(members)])
            )
        moments, targets = moments.select(slice(self._rows)), targets[: self._rows]
        self._plain = (Draws(moments.mean, torch.zeros_like(moments.mean)[..., None]), targets)
        self._parts = [
            (Draws(moments.mean[:, rows], sampler(moments.roots[:, rows])), targets[rows])
            for rows in chunks(self._rows, gaussians.rows_for(draws))
        ]

    def run(self, nll_slack: float) -> tuple[float, float]:
        from scipy.optimize import brentq

        # Measured from T = 1, an over-confident ensemble would spend its slack on noise and lose accuracy.
        plain_temperature, baseline = self._best_temperature(0.0, *_TEMPERATURES, tolerance=1e-4)
        tried: dict[float, tuple[float, float]] = {}

        def excess(log_spread: float) -> float:
            if log_spread not in tried:
                bounds = (plain_temperature / 2, plain_temperature * 2)
                tried[log_spread] = self._best_temperature(math.exp(log_spread), *bounds, tolerance=1e-2)
            return math.log((tried[log_spread][1] + 1e-12) / ((1 + nll_slack) * baseline + 1e-12))

        # Bracket the boundary in steps from a spread of 1, then close in on it.
        lowest, highest = map(math.log, _SPREADS)
        low = 0.0
        while excess(low) <= 0 and low < highest:
            low = min(low + 1, highest)
        high = low
        while excess(low) > 0 and low > lowest:
            high, low = low, max(low - 1, lowest)
        if excess(low) > 0:
            return 0.0, plain_temperature
        if low < high:
            excess(brentq(excess, low, high, xtol=1e-2))
        best = max(log_spread for log_spread in tried if excess(log_spread) <= 0)
        return math.exp(best), tried[best][0]

    def _best_temperature(self, spread: float, low: float, high: float, tolerance: float) -> tuple[float, float]:
        """Return the best temperature in a range, and its NLL.

        A normal prior on log T counts for little, except that it keeps T from falling towards 0 when the ensemble
        makes hardly any mistake on the held-out rows. Sharpening is the riskier direction, so that side is narrower.
        """
        from scipy.optimize import minimize_scalar

        def penalty(log_temperature: float) -> float:
            return (log_temperature / (0.25 if log_temperature < 0 else 1.0)) ** 2 / (2 * self._rows)

        found = minimize_scalar(
            lambda log_temperature: self._nll(spread, math.exp(log_temperature)) + penalty(log_temperature),
            bounds=(math.log(low), math.log(high)),
            method="bounded",
            options={"xatol": tolerance},
        )
        return math.exp(found.x), found.fun - penalty(found.x)

    def _nll(self, spread: float, temperature: float) -> float:
        terms = [
            self._task.nll(
                Draws(part.mean / temperature, part.offsets * (spread / temperature)), self._weights, targets
            ).sum(1)
            for part, targets in (self._parts if spread else [self._plain])
        ]
        return max(float(torch.cat(terms).cpu().double().mean()), 0.0)


def _fit_noise(
    gaussians: Gaussians, moments: Moments, targets: Tensor, weights: Tensor
) -> tuple[float, Tensor, Tensor]:
    """Return the spread and the (C,) noise of the best mixture NLL, and the best noise for the plain ensemble."""
    task, moments = gaussians.task, Moments(*(tensor.cpu().double() for tensor in moments))
    targets, weights = targets.cpu().double(), weights.cpu().double()
    unit = noise_of(task, moments, torch.ones_like(targets[0]))
    assert unit is not None
    errors = (moments.mean - targets).square() + (torch.finfo(gaussians.fit.dtype).eps * targets).square() + 1e-30

    def best_noise(spread: float, weights: Tensor, lowest: Tensor | None = None) -> tuple[float, Tensor]:
        offsets = spread * moments.roots[..., None]

        def nll(log_noise: Tensor) -> Tensor:
            return task.nll(Draws(moments.mean, offsets, unit * log_noise.exp()), weights, targets).sum(0)

        # The members' own errors bound the noise, since the mixture adds variance.
        highest = mix(errors / unit, weights).mean(0).log() + 2
        log_noise = _minimise(nll, highest - 20 if lowest is None else lowest.log(), highest)
        return float(nll(log_noise).sum()), log_noise.exp()

    # The likelihood can hardly tell noise from posterior variance, and would let the second swallow the first. So
    # the noise is kept above a share of what it is without the posterior, and then above a share of that result.
    loss, noise = best_noise(1.0, weights, best_noise(0.0, weights)[1] / 4)
    # Two nats is the usual bar for one more parameter: a likelihood-ratio test at 5%.
    spread, loss, lowest = 1.0, loss - 2, noise * 0.75
    for other in _REGRESSION_SPREADS:
        other_loss, other_noise = best_noise(other, weights, lowest)
        if other_loss < loss:
            spread, loss, noise = other, other_loss, other_noise
    return spread, noise, best_noise(0.0, torch.full_like(weights, 1 / len(weights)))[1]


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
