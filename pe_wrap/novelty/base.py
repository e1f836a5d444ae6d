"""What every signal provides. N members, B rows, D features, G clusters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor

from ..base.sums import Shapes, Sums

Scorer = Callable[[Tensor, Tensor], Tensor]
"""Maps φ (N, B, D) and memberships (N, B, G) to (N, B) values, which are high for unusual rows."""


class Signal(ABC):
    """What one member's training rows say of ordinary ones. Subclasses are frozen dataclasses of float64 tensors."""

    @staticmethod
    @abstractmethod
    def sum_shapes(groups: int, width: int) -> Shapes:
        """Return the shapes of the sums that it needs besides Σ φφᵀ, which is under "inputs"."""

    @staticmethod
    @abstractmethod
    def add(sums: Sums, phi: Tensor, memberships: Tensor) -> None:
        """Add rows."""

    @classmethod
    @abstractmethod
    def from_sums(cls, sums: Sums, rows: int) -> Self:
        """Finish the sums."""

    @classmethod
    @abstractmethod
    def scorer(cls, members: Sequence[Any], like: Tensor) -> Scorer:
        """Prepare all members' records for the type and device of `like`."""
