"""Signals that a row is unusual, a file for each, and their ranks among held-out rows."""

from .base import Signal
from .distance import Distance
from .ranks import EPISTEMIC, Novelty, NoveltyScorer, Ranked

SIGNALS: dict[str, type[Signal]] = {"distance": Distance}
"""The signals that are learnt from training rows. The epistemic one comes from the posterior."""

__all__ = ["EPISTEMIC", "SIGNALS", "Novelty", "NoveltyScorer", "Ranked", "Signal"]
