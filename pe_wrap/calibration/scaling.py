"""Chooses from labelled rows how the members' outputs are scaled: temperature, bias, pooling, spread and noise."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..base.checks import warn
from ..base.rows import are_outliers, take
from ..laplace import Likelihood
from ..laplace.mixture import Moments
from ..laplace.noise import check_labelled
from .diagnostics import about_targets, about_unseen
from .records import Calibration, Pooling, Scaling
from .regression import fit_noise, fit_pooling
from .sample import CalibrationSet
from .spread import WIDEST, Labelled, SampledLoss, SpreadSearch
from .temperature import SLACK, Logits, Tried, own_probs

_NOVELTY_SLACK = 0.02
"""The share of the NLL that the wider posterior behind novelty's epistemic signal would cost."""
_OUTLIER = 30
"""A row is left out if its logits are so many times as large as usual."""


class LabelledRows(NamedTuple):
    """The rows of calibration sets that have targets, without outliers."""

    likelihood: Likelihood
    parts: Sequence[Labelled]
    moments: Moments
    """Those of all parts, without their roots."""
    targets: Tensor
    weights: Tensor

    @classmethod
    def of(cls, sets: Sequence[CalibrationSet], weights: Tensor) -> Self:
        """Gather them, and warn of what is plainly wrong with their targets."""
        likelihood = sets[0].mixture.likelihood
        parts = [Labelled(own.mixture, own.moments, own.targets) for own in sets if own.targets is not None]
        parts = _without_outliers(parts) if likelihood.discrete else parts
        moments = Moments.joined([part.moments.without_roots() for part in parts])
        targets = torch.cat([part.targets for part in parts])
        if finding := about_targets(likelihood, moments.plain(), weights, targets):
            warn(f"In the held-out rows: {finding}")
        return cls(likelihood, parts, moments, targets, weights)

    def logits(self, mean: Tensor, weights: Tensor) -> Logits:
        """Prepare a search for the temperature of some (N, B, C) logits of these rows."""
        return Logits(self.likelihood, mean, weights, self.targets, self.moments.log_sizes)


class Temperatures(NamedTuple):
    """The points of the search for a classifier's scaling, each with more parameters than the one before."""

    logits: Logits
    unbiased: Tried
    biased: Tried
    pooled: Tried


def fit_scaling(rows: LabelledRows, start: Calibration, pool: bool = True) -> tuple[Calibration, Temperatures | None]:
    """Choose the scaling and any noise. Unless it may `pool` them, each member keeps its own mean."""
    likelihood, options = rows.likelihood, start.options
    if not likelihood.discrete:
        pooling = fit_pooling(rows.moments.mean, rows.weights, rows.targets) if pool else None
        return _with_noise(rows, start, pooling), None

    logits, class_bias = rows.logits(rows.moments.mean, rows.weights), options.class_bias and likelihood.dense
    unbiased = logits.with_temperature()
    biased = logits.with_bias(unbiased) if class_bias else unbiased
    pooled = logits.with_pooling(biased) if pool and likelihood.dense else biased

    loss = SampledLoss(rows.parts, rows.weights)
    search = SpreadSearch(loss, logits.scaling(biased))
    # A slack is measured from temperature scaling, since from T = 1 an over-confident ensemble would spend it on
    # noise. But a bias that gains much must not be given back.
    baseline = min(loss(logits.scaling(unbiased)), (1 + _NOVELTY_SLACK) * search.plain_nll)
    wide = search.widest((1 + _NOVELTY_SLACK) * baseline, WIDEST)
    if options.nll_slack is not None:
        scaling = search.widest((1 + options.nll_slack) * baseline, WIDEST)
    else:
        search = SpreadSearch(loss, logits.scaling(pooled)) if pooled.pooling else search
        scaling = search.costing(SLACK, limit=1.0)

    if class_bias and (finding := about_unseen(likelihood, scaling(rows.moments.plain()), rows.weights, rows.targets)):
        warn(f"In the held-out rows: {finding}")
    return replace(start, scaling=scaling, wide=wide, labelled=True), Temperatures(logits, unbiased, biased, pooled)


def refit_scaling(rows: LabelledRows, start: Calibration, kept: Scaling) -> Calibration:
    """Keep the bias and the pooling of a scaling, since a few rows cannot replace those that chose them."""
    if not rows.likelihood.discrete:
        return _with_noise(rows, start, kept.pooling)
    logits = rows.logits(kept(rows.moments.plain()).mean, rows.weights)
    factor = float(logits.with_temperature().log_temperature.exp())
    plain = Scaling(0.0, kept.temperature * factor, None if kept.bias is None else kept.bias / factor, kept.pooling)
    loss, slack = SampledLoss(rows.parts, rows.weights), start.options.nll_slack
    search = SpreadSearch(loss, plain)
    scaling = search.costing(SLACK, limit=1.0) if slack is None else search.costing(slack)
    wide = SpreadSearch(loss, replace(plain, pooling=None)).costing(_NOVELTY_SLACK)
    return replace(start, scaling=scaling, wide=wide, labelled=True)


def widen_without_labels(sets: Sequence[CalibrationSet], weights: Tensor) -> Scaling:
    """Return the scaling for novelty's epistemic signal, with the ensemble's own probabilities as the labels."""
    likelihood = sets[0].mixture.likelihood
    parts = [Labelled(own.mixture, own.moments, own_probs(likelihood, own.moments.plain(), weights)) for own in sets]
    return SpreadSearch(SampledLoss(parts, weights), Scaling(spread=0.0)).costing(_NOVELTY_SLACK)


def _with_noise(rows: LabelledRows, start: Calibration, pooling: Pooling | None) -> Calibration:
    check_labelled((~rows.targets.isnan()).sum(0), 5, "held-out")
    offsets = torch.cat([part.mixture.draws(part.moments).offsets for part in rows.parts], dim=1)
    draws = Scaling(pooling=pooling)(rows.moments.plain())._replace(offsets=offsets)
    inputs = rows.moments.noise_inputs(rows.weights)
    spread, noise = fit_noise(rows.likelihood, draws, inputs, rows.weights, rows.targets)
    return replace(start, noise=noise, scaling=Scaling(spread, pooling=pooling), wide=Scaling(spread), labelled=True)


def _without_outliers(parts: list[Labelled]) -> list[Labelled]:
    """One wrong row with logits in the thousands would flatten the probabilities of all others."""
    sizes = [part.moments.mean.abs().cpu().median(2).values.amax(0).clamp(min=1) for part in parts]
    outliers = are_outliers(torch.cat(sizes)[:, None], _OUTLIER)
    if not outliers.any():
        return parts
    warn(
        f"The probabilities are calibrated without {int(outliers.sum()):,} of the held-out rows, whose logits are over "
        f"{_OUTLIER} times as large as the others'. Check their inputs for slips, and for codes of missing values."
    )
    kept = [(~own).nonzero()[:, 0] for own in outliers.split([len(own) for own in sizes])]
    return [
        Labelled(part.mixture, part.moments.select(rows), take(part.targets, rows))
        for part, rows in zip(parts, kept, strict=True)
        if len(rows)
    ]
