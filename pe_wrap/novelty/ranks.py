"""Joins signals into one rank among the held-out rows, and one among the held-out examples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .curves import Curves, rank_curve, surprise_curve
from .fairness import class_corrections, length_slope
from .weights import DEFAULTS, learnt_weights

Values = Mapping[str, Tensor]
"""Each signal's (B,) values."""
EPISTEMIC = "epistemic"
MIN_EXAMPLES = 20
_OVERFLOW = 1e15
"""What a signal counts as if it is larger, or NaN. Only an input far beyond any ordinary one overflows."""


class Ranked(NamedTuple):
    """A signal, with its weight and the curve from its value to its surprise."""

    name: str
    weight: float
    surprise: Tensor


class Examples(NamedTuple):
    """How sentences, images or series are ranked; see `NoveltyScorer.of_examples`."""

    slope: float
    rank: Tensor


@dataclass(frozen=True)
class Novelty:
    """A weighted list of signals, and the curve from the sum of their surprises to its rank."""

    signals: tuple[Ranked, ...]
    rank: Tensor
    classes: Tensor | None = None
    """See `class_corrections`."""
    examples: Examples | None = None

    @classmethod
    def fit(
        cls, values: Values, labels: Tensor | None, classes: int, weights: Mapping[str, float], foreign: Values | None
    ) -> Novelty:
        """Rank held-out rows, with their predicted `labels` if they have one each. All is float64 on the CPU."""
        names, curves = list(values), [surprise_curve(own) for own in _stacked(values).T]
        surprises = Curves(curves, curves[0])
        ordinary, chosen = surprises(_stacked(values)), [(DEFAULTS | dict(weights))[name] for name in names]
        if foreign is not None:
            chosen = learnt_weights(names, ordinary, surprises(_stacked(foreign)))
        scores = ordinary @ ordinary.new_tensor(chosen)
        corrections = None if labels is None else class_corrections(scores, labels, classes)
        scores = _corrected(scores, corrections, labels)
        return cls(tuple(map(Ranked, names, chosen, curves)), rank_curve(scores), corrections)

    def with_examples(self, peaks: Values, lengths: Tensor) -> Novelty:
        """Also rank held-out examples, if there are enough, from each signal's peaks and their (B,) `lengths`."""
        if len(lengths) < MIN_EXAMPLES:
            return self
        scores = NoveltyScorer(self, lengths).peak_surprise(peaks)
        slope = length_slope(scores, lengths)
        return replace(self, examples=Examples(slope, rank_curve(scores - slope * lengths.log())))


class NoveltyScorer:
    """A `Novelty` in the type and on the device of `like`."""

    def __init__(self, novelty: Novelty, like: Tensor) -> None:
        self._names, weights, curves = zip(*novelty.signals, strict=True)
        self._weights, self._surprises = like.new_tensor(weights), Curves(curves, like)
        self._rank = Curves([novelty.rank], like)
        self._classes = None if novelty.classes is None else novelty.classes.to(like.dtype).to(like.device)
        self._examples = novelty.examples and (novelty.examples.slope, Curves([novelty.examples.rank], like))
        local = like.new_tensor([weight * (name != EPISTEMIC) for name, weight, _ in novelty.signals])
        self._peak_weights = local / local.sum()
        self.ranks_examples = novelty.examples is not None
        self.fields = ["novelty", "novelty_score", *(f"_signals.{name}" for name in self._names)]
        """Those of a `Prediction` that it gives for each row."""

    def __call__(self, values: Values, labels: Tensor | None) -> dict[str, Tensor]:
        """Return its `fields`, and as "_overflow" which rows had a signal that was NaN."""
        raw = torch.stack([values[name] for name in self._names], dim=-1)
        surprises = self._surprises(finite(raw))
        score = _corrected((surprises * self._weights).sum(-1), self._classes, labels)
        ranks = [self._rank(score[:, None])[:, 0].clamp(0, 1), score, *(1 - (-surprises).exp()).unbind(-1)]
        return dict(zip(self.fields, ranks, strict=True), _overflow=raw.isnan().any(-1))

    def peak_surprise(self, peaks: Values) -> Tensor:
        """Average the surprises of each signal's highest value in an example.

        The epistemic one is left out: its spread is not known until the one pass over the held-out rows has ended.
        """
        some = next(iter(peaks.values()))
        return (self._surprises(_stacked({n: peaks.get(n, some) for n in self._names})) * self._peak_weights).sum(-1)

    def of_examples(self, peaks: Values, lengths: Tensor) -> Tensor:
        """Return the rank of the `peak_surprise`, less what an example owes to its length."""
        assert self._examples is not None
        slope, rank = self._examples
        ranks = rank((self.peak_surprise(peaks) - slope * lengths.clamp(min=1).log())[:, None])[:, 0].clamp(0, 1)
        return torch.where(lengths > 0, ranks, torch.nan)


def finite(values: Tensor) -> Tensor:
    """Count what has overflowed as very unusual."""
    return torch.where(values.isnan(), _OVERFLOW, values).clamp(-_OVERFLOW, _OVERFLOW)


def _stacked(values: Values) -> Tensor:
    return finite(torch.stack(list(values.values()), dim=-1))


def _corrected(scores: Tensor, corrections: Tensor | None, labels: Tensor | None) -> Tensor:
    if corrections is None or labels is None:
        return scores
    factors, offsets = corrections[labels.clamp(min=0)].unbind(-1)
    return factors * scores + offsets
