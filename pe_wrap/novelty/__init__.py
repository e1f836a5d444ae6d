"""Signals that a row is unusual, a file for each, and their ranks among held-out rows."""

from .base import Signal
from .clusters import Clusters
from .distance import Distance
from .early import Early
from .layers import Layers
from .pattern import Pattern

FITTED: dict[str, type[Clusters]] = {"layers": Layers, "pattern": Pattern, "early": Early}
"""What a fit learns from the training rows. The signals that read the outputs alone come from the task."""
SIGNALS: dict[str, type[Signal]] = {**FITTED, "distance": Distance}
"""What a stored state may hold."""

__all__ = ["FITTED", "SIGNALS", "Signal"]
