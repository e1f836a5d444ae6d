"""Calibrated predictions, uncertainty and novelty for trained PyTorch models."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from .capture.features import Features
from .data.indexed import with_weights
from .ensemble import ProbabilisticEnsemble
from .evaluation.report import Report, evaluate
from .member import Member
from .predictive.prediction import Prediction
from .training.auel import train_auel
from .training.loss import auel_loss
from .training.refinement import refine_members
from .weighting.agnostic import agnostic_bayes

__all__ = [
    "Features",
    "Member",
    "Prediction",
    "ProbabilisticEnsemble",
    "Report",
    "agnostic_bayes",
    "auel_loss",
    "evaluate",
    "refine_members",
    "train_auel",
    "with_weights",
]


def __getattr__(name: str) -> _ModuleType:
    """Import `plot` and `sklearn` on first use: matplotlib is optional, and both take a second."""
    if name in ("plot", "sklearn"):
        return _importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
