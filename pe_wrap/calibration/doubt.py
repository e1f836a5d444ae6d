"""Fits to labelled rows what follows the scaling: doubt from distance, and the warp of a regression's errors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..laplace import Draws
from ..laplace.gaussian import scores
from ..laplace.likelihood import mix
from ..laplace.warp import fit_warp
from ..ood.distance import fit_curves
from .predictive import Predictive
from .records import Calibration, Doubt
from .sets import CalibrationSet

_SLACK, _LEAST_SLACK, _REGRESSION_SLACK = 0.007, 0.0015, 0.005
"""What doubt may cost on held-out rows: a share of their NLL or at least some nats, and nats a regression target."""
_HALVINGS = 4


def with_doubt(
    sets: Sequence[CalibrationSet], weights: Tensor, calibration: Calibration, probs: Tensor | None
) -> Calibration:
    """Take the likelihood's slope, halved until the rows can afford it. `probs` are those of the sets' rows."""
    mixture, likelihood = sets[0].mixture, sets[0].mixture.likelihood
    signals = torch.cat([mix(own.moments.signals, weights) for own in sets if own.moments.signals is not None])
    if (curves := fit_curves(mixture.signals, signals.cpu().double())) is None:
        return calibration
    shares = torch.tensor([1 / mixture.outputs], dtype=torch.float64)
    if probs is not None and likelihood.dense:  # With one imagined row, no outcome is impossible.
        even = 0.5 if likelihood.name == "multilabel" else 1 / probs.shape[1]
        shares = (probs.sum(0) + even) / (len(probs) + 1)
    doubt = Doubt(curves, likelihood.doubt_slope, shares)

    factors, totals = [0.0, *(0.5**k for k in range(_HALVINGS))], torch.zeros(1 + _HALVINGS, dtype=torch.float64)
    for draws, targets in calibrated_draws(sets, weights, replace(calibration, doubt=doubt)):
        plain = draws.plain() if likelihood.discrete else draws
        for index, factor in enumerate(factors):
            own = draws.doubt and draws.doubt._replace(odds=factor * draws.doubt.odds)
            totals[index] += float(likelihood.nll(plain._replace(doubt=own), weights, targets).sum())
    without, *losses = (totals / len(signals)).tolist()
    allowed = max(_SLACK * without, _LEAST_SLACK) if likelihood.discrete else _REGRESSION_SLACK * mixture.outputs
    factor = next(
        (own for own, loss in zip(factors[1:], losses, strict=True) if loss <= without + allowed), 0.5**_HALVINGS
    )
    return replace(calibration, doubt=replace(doubt, slope=factor * doubt.slope))


def with_warp(sets: Sequence[CalibrationSet], weights: Tensor, calibration: Calibration) -> Calibration:
    """Let a regression's distribution follow the rows' errors."""
    if calibration.noise is None:
        return calibration
    found = torch.cat(
        [scores(draws, weights, targets) for draws, targets in calibrated_draws(sets, weights, calibration)]
    )
    return replace(calibration, noise=replace(calibration.noise, warp=fit_warp(found)))


def calibrated_draws(
    sets: Sequence[CalibrationSet], weights: Tensor, calibration: Calibration
) -> Iterator[tuple[Draws, Tensor]]:
    """Yield what `predict` would average over, with the targets, for a few rows at a time."""
    for own in sets:
        assert own.targets is not None
        predictive = Predictive(own.mixture, weights, calibration)
        for rows, moments in predictive.split(own.moments):
            yield predictive.draws(moments), own.targets[rows]
