"""Chooses from labelled rows how the members' outputs are scaled: temperature, bias, pooling, spread and noise."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..laplace import Likelihood
from ..laplace.mixture import Moments
from ..laplace.noise import check_labelled
from .records import Calibration, Pooling, Scaling
from .regression import fit_noise, fit_pooling
from .sets import CalibrationSet, Labelled
from .spread import WIDEST, SampledLoss, SpreadSearch
from .temperature import SLACK, Logits, Tried

_NOVELTY_SLACK = 0.02
"""The share of the NLL that the wider posterior behind novelty's epistemic signal would cost."""


class LabelledRows(NamedTuple):
    """The rows of calibration sets that have targets."""

    likelihood: Likelihood
    parts: Sequence[Labelled]
    moments: Moments
    """Those of all parts, without their roots."""
    targets: Tensor
    weights: Tensor
    row_weights: Tensor | None
    """See `Labelled`."""

    @classmethod
    def of(cls, sets: Sequence[CalibrationSet], weights: Tensor) -> Self:
        """Gather them."""
        parts = [own.labelled for own in sets if own.labelled]
        moments = Moments.joined([part.moments.without_roots() for part in parts])
        row_weights = None
        if any(part.row_weights is not None for part in parts):
            row_weights = torch.cat([torch.ones(len(t)).double() if w is None else w for _, _, t, w, _ in parts])
        targets = torch.cat([part.targets for part in parts])
        return cls(sets[0].mixture.likelihood, parts, moments, targets, weights, row_weights)

    def logits(self, mean: Tensor, weights: Tensor) -> Logits:
        """Prepare a search for the temperature of some (N, B, C) logits of these rows."""
        return Logits(self.likelihood, mean, weights, self.targets, self.moments.log_sizes, self.row_weights)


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

    rows = _with_missed_classes(rows, options.left_out)
    logits = rows.logits(rows.moments.mean, rows.weights)
    unbiased = logits.with_temperature()
    # Under other shares a bias is fitted even if it is not wanted, or the temperature would have to explain them.
    with_bias = likelihood.dense and (options.class_bias or not options.usual_shares)
    biased = logits.with_bias(unbiased) if with_bias else unbiased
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

    if not options.class_bias:
        scaling = replace(scaling, bias=None)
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
    parts = [Labelled(own.mixture, own.moments, likelihood.expected(own.moments.plain(), weights)) for own in sets]
    return SpreadSearch(SampledLoss(parts, weights), Scaling(spread=0.0)).costing(_NOVELTY_SLACK)


def _with_noise(rows: LabelledRows, start: Calibration, pooling: Pooling | None) -> Calibration:
    check_labelled((~rows.targets.isnan()).sum(0), 5, "held-out")
    offsets = torch.cat([part.mixture.draws(part.moments).offsets for part in rows.parts], dim=1)
    draws = Scaling(pooling=pooling)(rows.moments.plain())._replace(offsets=offsets)
    inputs = rows.moments.noise_inputs(rows.weights)
    spread, noise = fit_noise(rows.likelihood, draws, inputs, rows.weights, rows.targets)
    return replace(start, noise=noise, scaling=Scaling(spread, pooling=pooling), wide=Scaling(spread), labelled=True)


def _with_missed_classes(rows: LabelledRows, left_out: Sequence[int]) -> LabelledRows:
    """Give half an imagined row to each class that has none, though the models expect many, unless it was `left_out`.

    Such a class is rare, and the models were trained with class weights. The half is shared out by the rows' odds.
    """
    likelihood, is_one_logit = rows.likelihood, rows.targets.shape[1] == 1
    if not (likelihood.dense and (likelihood.coupled or is_one_logit)):
        return rows
    probs = likelihood.summarise(rows.moments.plain(), rows.weights).probs
    targets = torch.cat([1 - rows.targets, rows.targets], dim=1) if is_one_logit else rows.targets
    is_missed = (targets.sum(0) == 0) & (probs.sum(0) > math.log(1e3 * probs.shape[1]))
    is_missed[list(left_out)] = False
    if not is_missed.any():
        return rows
    imagined = probs.logit(eps=1e-6).softmax(0) * is_missed / 2
    targets = (targets + imagined) / (1 + imagined.sum(1, keepdim=True))
    return rows._replace(targets=targets[:, -rows.targets.shape[1] :])
