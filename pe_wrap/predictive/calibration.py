"""Widens the posterior as far as held-out rows allow. It works on cached moments and never runs a model."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..base.buffers import joined
from ..base.precision import widest
from ..base.rows import chunks
from ..novelty import Novelty
from ..tasks import Draws
from .gaussians import Gaussians, Moments
from .mixture import Calibration, Mixture
from .scaling import Scaling

NLL_SLACK = 0.02
_SPREADS = (1e-5, 30.0)
_TEMPERATURES = (0.05, 1000.0)
_SEARCH_ENTRIES = 2**27
"""The most deviations that the search keeps. With many classes it uses fewer rows, and then fewer points."""
_SEARCH_ROWS = 2000


def calibrate(
    gaussians: Gaussians, moments: Moments, targets: Tensor, weights: Tensor, nll_slack: float
) -> Calibration:
    """Calibrate on held-out rows, given in random order as their `moments` and their (B, C) `targets`."""
    task, device = gaussians.task, gaussians.like.device
    weights = weights.to(widest(device)).to(device)
    noise = plain_noise = None
    if task.discrete:
        scaling = Scaling(*_Search(gaussians, moments, targets, weights).run(nll_slack))
    else:
        spread, noise, plain_noise = task.held_out_noise(gaussians.draws(moments), weights, targets)
        scaling = Scaling(spread)
    calibration = Calibration(noise, plain_noise, gaussians.prior_factor, scaling, nll_slack=nll_slack)
    mixture, parts = (
        Mixture(gaussians, weights, calibration),
        map(moments.select, chunks(len(targets), gaussians.draw_rows)),
    )
    signals = joined(mixture.signals(part, mixture.summarise(part, mixture.draws(part))) for part in parts)
    return replace(calibration, novelty=Novelty.fit(signals))


class _Search:
    """Finds the largest spread whose held-out NLL is within a slack of the temperature-scaled plain ensemble's."""

    def __init__(self, gaussians: Gaussians, moments: Moments, targets: Tensor, weights: Tensor) -> None:
        self._task, self._weights = gaussians.task, weights
        (members, available, outputs), draws, sampler = moments.mean.shape, gaussians.count, None
        self._rows = min(available, max(_SEARCH_ROWS, _SEARCH_ENTRIES // (members * outputs * draws)))
        affordable = max(4, _SEARCH_ENTRIES // (members * outputs * self._rows))
        if affordable < draws:
            draws = affordable
            sampler = gaussians.sampler(torch.stack([self._task.points(outputs, draws, i) for i in range(members)]))
        moments, targets = moments.select(slice(self._rows)), targets[: self._rows]
        self._plain = (Draws(moments.mean, moments.mean).plain(), targets)
        self._parts = [
            (gaussians.draws(moments.select(rows), sampler), targets[rows])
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
            self._task.nll(Scaling(spread, temperature)(part), self._weights, targets).sum(1)
            for part, targets in (self._parts if spread else [self._plain])
        ]
        return max(float(torch.cat(terms).cpu().double().mean()), 0.0)
