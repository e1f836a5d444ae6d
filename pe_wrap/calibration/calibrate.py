"""The one way into calibration: from calibration sets to the scaling, the noise and the ranks of novelty."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.fields import Fields
from ..base.settings import widest
from ..laplace.likelihood import mix
from ..ood.detector import Detector, Ranker
from ..ood.signals import EPISTEMIC, learnt_weights, weighted
from .doubt import with_doubt, with_warp
from .predictive import Predictive
from .records import Calibration, Scaling
from .scaling import LabelledRows, Temperatures, fit_scaling, refit_scaling, widen_without_labels
from .sets import CalibrationSet


class Answers(NamedTuple):
    """What is predicted for held-out rows, on the CPU."""

    rows: Fields
    """One a row. It has `probs` and `labels` or else `mean`, without doubt, novelty's fields and `logit_summary`."""
    targets: Tensor | None
    examples: Fields
    """`example_novelty` and `peaks`, if examples are ranked."""
    independent: int
    """The number of examples or groups that the rows come from, since the rows of one are not independent."""
    order: Tensor
    """The indices that put the `rows` as they came, set after set. The `examples` are in that order already."""


class Calibrated(NamedTuple):
    """A calibration, and what was found on the way to it."""

    calibration: Calibration
    answers: Answers
    labelled: LabelledRows | None
    temperatures: Temperatures | None


def calibrate(
    sets: Sequence[CalibrationSet],
    weights: Tensor,
    start: Calibration,
    kept: Scaling | None = None,
    foreign: CalibrationSet | None = None,
) -> Calibrated:
    """Calibrate the first set's posteriors under the options of `start`, whose predictions stay without targets.

    Of a scaling that is `kept`, only the common temperature and the spread are refitted. `foreign` rows set the
    weights of novelty's signals.
    """
    mixture = sets[0].mixture
    weights = weights.to(widest(mixture.like.device)).to(mixture.like.device)
    calibration = replace(start, prior_factor=mixture.prior_factor, detector=None)
    labelled = temperatures = None
    if sets[0].targets is not None:
        labelled = LabelledRows.of(sets, weights)
        if kept is None:
            calibration, temperatures = fit_scaling(labelled, calibration)
        else:
            calibration = refit_scaling(labelled, calibration, kept)
    elif mixture.likelihood.discrete and not start.labelled:
        calibration = replace(calibration, wide=widen_without_labels(sets, weights))
    widths = {0 if own.columns is None else own.columns.shape[1] for own in sets}
    calibration = replace(calibration, columns=widths.pop() if len(widths) == 1 else 0)
    calibration, answers = _with_detector(sets, weights, calibration, foreign)
    if labelled:
        calibration = with_warp(sets, weights, with_doubt(sets, weights, calibration, answers.rows.probs))
    return Calibrated(calibration, answers, labelled, temperatures)


def _with_detector(
    sets: Sequence[CalibrationSet], weights: Tensor, calibration: Calibration, foreign: CalibrationSet | None
) -> tuple[Calibration, Answers]:
    mixture, options = sets[0].mixture, calibration.options
    rows = _unranked(sets, weights, calibration)
    signals = [EPISTEMIC, *mixture.signals]
    if foreign is not None:
        learnt = learnt_weights(signals, rows.signals, _unranked([foreign], weights, calibration).signals)
        options = replace(options, signal_weights=learnt)
    ranked = weighted(signals, options.signal_weights)

    peaks = mix(torch.cat([own.peaks for own in sets], dim=1), weights.cpu())
    lengths = torch.cat([own.lengths for own in sets])
    independent = min(len(lengths) or len(rows.signals), sum(len(own.places.unique()) for own in sets))
    classes = mixture.likelihood.clusters(mixture.outputs)
    detector = Detector.fit(ranked, rows.signals, rows.labels if classes > 1 else None, classes, independent)
    detector = replace(detector.with_examples(ranked, peaks, lengths), has_gaps=any(own.has_gaps for own in sets))
    if detector.has_gaps and calibration.columns:
        cells = torch.cat([own.columns for own in sets if own.columns is not None])
        detector = replace(detector, gap_columns=cells.isnan().any(0).double())

    ranker = Ranker(detector, rows.signals)
    examples = (
        Fields(example_novelty=ranker.of_examples(peaks, lengths), peaks=peaks) if detector.examples else Fields()
    )
    targets = [own.targets.cpu() for own in sets if own.targets is not None]
    starts = accumulate((own.size for own in sets), initial=0)
    answers = Answers(
        rows=ranker(rows, rows.signals),
        targets=torch.cat(targets) if targets else None,
        examples=examples,
        independent=independent,
        order=torch.cat([start + own.places.argsort(stable=True) for start, own in zip(starts, sets, strict=False)]),
    )
    return replace(calibration, detector=detector, options=options), answers


def _unranked(sets: Sequence[CalibrationSet], weights: Tensor, calibration: Calibration) -> Fields:
    """Return the rows' fields in float64, with the values of the signals in place of their ranks."""
    parts = []
    for own in sets:
        predictive = Predictive(own.mixture, weights, calibration)
        for _, moments in predictive.split(own.moments):
            fields, signals = predictive.with_signals(moments)
            summary = predictive.logit_summary(moments)
            parts.append(Fields(fields.probs, fields.labels, fields.mean, signals=signals, logit_summary=summary))
    return Fields.joined(parts).map(lambda value: value.cpu().double() if value.is_floating_point() else value.cpu())
