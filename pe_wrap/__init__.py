"""Calibrated predictions, uncertainty and novelty for trained PyTorch models."""

import importlib as _importlib
from typing import Any as _Any

from .compat import names as _names
from .ensemble import ProbabilisticEnsemble
from .evaluation.report import Report, evaluate
from .member import Member
from .monitor.monitor import Monitor
from .monitor.monitor import Status as _Status
from .passes.features import Features
from .passes.prediction import Prediction
from .selective.abstention import Rule as _Rule
from .selective.abstention import abstention, certify
from .selective.selection import select
from .training.auel import train_auel
from .training.indexed import with_weights
from .training.loss import auel_loss
from .training.refinement import refine_members
from .weighting.agnostic import agnostic_bayes

__all__ = [
    "Features",
    "Member",
    "Monitor",
    "Prediction",
    "ProbabilisticEnsemble",
    "Report",
    "abstention",
    "agnostic_bayes",
    "auel_loss",
    "certify",
    "evaluate",
    "refine_members",
    "select",
    "train_auel",
    "with_weights",
]

_names.register()
for _public in (Features, Member, Monitor, Prediction, ProbabilisticEnsemble, Report, _Rule, _Status):
    _public.__module__ = __name__  # So that a pickle names no internal module.


def __getattr__(name: str) -> _Any:
    """Import `plot` and `sklearn` on first use: matplotlib is optional, and both take a second."""
    if name in ("plot", "sklearn"):
        return _importlib.import_module(f".{name}", __name__)
    if name in ("Rule", "Status"):  # Results that are pickled, and that no one builds.
        return globals()[f"_{name}"]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
