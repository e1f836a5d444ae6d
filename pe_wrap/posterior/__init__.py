"""One member's Laplace posterior: a file for each structure, the prior, and the calls to laplace-torch."""

from .base import Curvature
from .diag import Diag
from .full import Full
from .kron import Kron

STRUCTURES: dict[str, type[Curvature]] = {structure.name: structure for structure in (Kron, Full, Diag)}

__all__ = ["STRUCTURES", "Curvature"]
