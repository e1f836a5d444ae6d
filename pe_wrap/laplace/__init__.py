"""Likelihoods, curvature, each member's posterior and their mixture. Tensors only."""

from .curvature import Curvature
from .diag import Diag
from .full import Full
from .gaussian import Regression
from .kron import Kron
from .likelihood import Draws, Likelihood
from .noise import Noise
from .sigmoid import Binary, Multilabel
from .softmax import Classification

LIKELIHOODS: dict[str, Likelihood] = {own.name: own for own in (Classification(), Binary(), Multilabel(), Regression())}
"""By the name of the task."""
STRUCTURES: dict[str, type[Curvature]] = {structure.name: structure for structure in (Kron, Full, Diag)}

__all__ = ["LIKELIHOODS", "STRUCTURES", "Curvature", "Draws", "Likelihood", "Noise", "Regression"]
