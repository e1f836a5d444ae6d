"""Calibrated predictions, uncertainty and novelty for trained PyTorch models."""

from .capture.features import Features
from .ensemble import ProbabilisticEnsemble
from .member import Member
from .predictive.prediction import Prediction

__all__ = ["Features", "Member", "Prediction", "ProbabilisticEnsemble"]
