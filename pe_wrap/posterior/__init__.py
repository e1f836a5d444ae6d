"""One member's Laplace posterior: curvature through laplace-torch, a file for each structure, and the prior."""

from .base import Curvature
from .diag import Diag
from .full import Full
from .kron import Kron

STRUCTURES: dict[str, type[Curvature]] = {"kron": Kron, "full": Full, "diag": Diag}

__all__ = ["STRUCTURES", "Curvature"]
