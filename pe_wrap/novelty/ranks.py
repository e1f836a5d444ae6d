"""Joins signals into one rank among the held-out rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .curves import Curve, rank_curve, surprise_curve

EPISTEMIC = "epistemic"
_WEIGHTS = {EPISTEMIC: 1.0, "distance": 2.0}
"""The distance is the better detector alone, and counts double."""


class Ranked(NamedTuple):
    """A signal, with its weight and the curve from its value to its surprise."""

    name: str
    weight: float
    surprise: Tensor


@dataclass(frozen=True)
class Novelty:
    """A weighted list of signals, and the curve from the sum of their surprises to its rank."""

    signals: tuple[Ranked, ...]
    rank: Tensor

    @classmethod
    def fit(cls, values: Mapping[str, Tensor]) -> Novelty:
        """Rank the held-out rows' signals, each (B,)."""
        values = {name: value.cpu().double() for name, value in values.items()}
        signals = tuple(Ranked(name, _WEIGHTS[name], surprise_curve(value)) for name, value in values.items())
        scores = [weight * Curve(curve, curve)(values[name]) for name, weight, curve in signals]
        return cls(signals, rank_curve(torch.stack(scores).sum(0)))


class NoveltyScorer:
    """A `Novelty` in the type and on the device of `like`."""

    def __init__(self, novelty: Novelty, like: Tensor) -> None:
        self._signals = [(name, weight, Curve(curve, like)) for name, weight, curve in novelty.signals]
        self._rank = Curve(novelty.rank, like)

    def __call__(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the novelty fields of a `Prediction`."""
        score = torch.stack([weight * curve(values[name]) for name, weight, curve in self._signals]).sum(0)
        return {"novelty": self._rank(score).clamp(0, 1), "novelty_score": score}
