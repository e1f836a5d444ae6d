"""Joins K signals into one rank among the held-out rows, and one among the held-out examples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.fields import Fields
from .curves import LEVEL, Curve, Curves, finite, rank_curve, surprisal_curve
from .examples import MIN_EXAMPLES, ExampleDetector
from .signals import TAIL, Signal


class RankedSignal(NamedTuple):
    """A signal, with the curve from its value to its surprisal s. It adds weight · s + tail_weight · (s − `TAIL`)₊."""

    name: str
    weight: float
    tail_weight: float
    surprisal: Curve


@dataclass(frozen=True)
class Detector:
    """A weighted list of signals, and the curve from the sum of their surprisals to its rank."""

    signals: tuple[RankedSignal, ...]
    rank: Curve
    classes: Annotated[Tensor, "G 2"] | None = None
    """See `class_corrections`."""
    examples: ExampleDetector | None = None
    has_gaps: bool = False
    """Whether many held-out inputs held NaN, which the models filled. If not, such a gap is itself unusual."""
    gap_columns: Annotated[Tensor, "?"] | None = None
    """If those inputs were a table: 1 for each column that had a gap. One in any other is unusual all the same."""

    @classmethod
    def fit(
        cls,
        signals: Sequence[Signal],
        values: Tensor,
        labels: Tensor | None,
        classes: int,
        examples: int,
    ) -> Detector:
        """Rank (B, K) held-out `values`, with their predicted `labels` if they have one each, in float64 on the CPU.

        They come from so many `examples`.
        """
        curves = [surprisal_curve(own) for own in finite(values).T]
        weights = values.new_tensor([signal.weight for signal in signals])
        tail_weights = values.new_tensor([signal.tail_weight for signal in signals])
        scores = _score(Curves(curves, values)(finite(values)), weights, tail_weights)
        corrections = None if labels is None else class_corrections(scores, labels, classes, examples)
        ranked = (RankedSignal(*signal[:3], curve) for signal, curve in zip(signals, curves, strict=True))
        return cls(tuple(ranked), rank_curve(_corrected(scores, corrections, labels)), corrections)

    @property
    def names(self) -> tuple[str, ...]:
        """Those of its signals."""
        return tuple(signal.name for signal in self.signals)

    def with_examples(self, signals: Sequence[Signal], peaks: Tensor, lengths: Tensor) -> Detector:
        """Also rank held-out examples from their `peaks`, if there are enough."""
        if len(lengths) < MIN_EXAMPLES:
            return self
        weights = peaks.new_tensor([signal.example_weight for signal in signals[1:]])
        surprisals = Curves([signal.surprisal for signal in self.signals[1:]], peaks)
        return replace(self, examples=ExampleDetector.fit(surprisals, finite(peaks), lengths, weights))


class Ranker:
    """A `Detector` in the type and on the device of `like`."""

    def __init__(self, detector: Detector, like: Tensor) -> None:
        _, weights, tail_weights, curves = zip(*detector.signals, strict=True)
        self._weights, self._tail_weights = like.new_tensor(weights), like.new_tensor(tail_weights)
        self._surprisals = Curves(curves, like)
        self._rank = Curves([detector.rank], like)
        self._classes = None
        if detector.classes is not None and (detector.classes != torch.tensor([1, 0])).any():
            self._classes = detector.classes.to(like.dtype).to(like.device)
        self._examples = None
        if examples := detector.examples:
            self._examples = examples.to(like), Curves(curves[1:], like), Curves([examples.rank], like)
        self.gapless_columns = None if detector.gap_columns is None else (detector.gap_columns == 0).to(like.device)
        self.ranks_examples, self.has_gaps = examples is not None, detector.has_gaps

    def __call__(self, fields: Fields, values: Tensor, gaps: Tensor | None = None) -> Fields:
        """Add the ranks of (B, K) signals to the rows' `fields`. Rows with `gaps` in their input rank highest."""
        values = finite(values if gaps is None else values.masked_fill(gaps.unsqueeze(1), torch.nan))
        surprisals = self._surprisals(values)
        score = _corrected(_score(surprisals, self._weights, self._tail_weights), self._classes, fields.labels)
        novelty, signals = self._rank(score).clamp(0, 1), 1 - (-surprisals).exp()
        return fields._replace(novelty=novelty, novelty_score=score, signals=signals)

    def of_examples(self, peaks: Tensor, lengths: Tensor) -> Tensor:
        """Return the (B,) ranks of whole examples."""
        assert self._examples is not None
        examples, surprisals, rank = self._examples
        ranks = rank(examples.scores(surprisals, finite(peaks), lengths))[:, 0].clamp(0, 1)
        return torch.where(lengths > 0, ranks, torch.nan)


def _score(surprisals: Tensor, weights: Tensor, tail_weights: Tensor) -> Tensor:
    return torch.addmv(surprisals @ weights, F.softshrink(surprisals, TAIL), tail_weights)


def _corrected(scores: Tensor, corrections: Tensor | None, labels: Tensor | None) -> Tensor:
    if corrections is None or labels is None:
        return scores
    factors, offsets = corrections[labels.clamp(min=0)].unbind(-1)
    return torch.addcmul(offsets, factors, scores)


def class_corrections(scores: Tensor, labels: Tensor, classes: int, examples: int) -> Tensor:
    """Return (classes, 2): a factor and an offset for the scores of each predicted class.

    A class is left alone unless the held-out rows show that its rate is not the common one, since a correction that
    is mostly noise hides foreign rows. Otherwise its median and its threshold are moved to those of the classes that
    are left alone. Taking a class out moves their threshold, so they are tested again until none stands out.

    The positions of one example are not independent, so a class counts as no more rows than there are `examples`.
    """
    from scipy.stats import binom

    sizes = labels.bincount(minlength=classes)
    usual, bar = sizes > 0, 0.005 / int((sizes > 0).sum())
    trials = sizes.clamp(max=examples)
    while True:
        middle, threshold = scores[usual[labels]].quantile(scores.new_tensor([0.5, LEVEL]))
        flagged = labels[scores > threshold].bincount(minlength=classes)
        rate = float(flagged[usual].sum() / sizes[usual].sum())
        hits = (flagged * trials / sizes.clamp(min=1)).round()
        chance = torch.tensor(np.minimum(binom.sf(hits - 1, trials, rate), binom.cdf(hits, trials, rate)))
        if not (chance[usual] < bar).any():
            break
        usual[chance.where(usual, 1).argmin()] = False
    corrections = scores.new_tensor([[1, 0]]).repeat(classes, 1)
    for label in ((sizes > 0) & ~usual).nonzero()[:, 0]:
        own = scores[labels == label]
        own_middle, own_threshold = own.quantile(own.new_tensor([0.5, min(1, LEVEL + (2 * LEVEL - 1) / len(own))]))
        # The floor keeps foreign rows that land in a widely scattered class from being pressed under the threshold.
        factor = ((threshold - middle) / (own_threshold - own_middle)).nan_to_num(1.0)
        factor = factor.clamp(0.25, 1.0 if own_threshold > threshold else 4.0)
        corrections[label] = torch.stack([factor, threshold - factor * own_threshold])
    return corrections
