"""What is predicted for some rows. N members, B rows, C outputs, K signals."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from .memory import joined

_ABSENT: Any = None
PUBLIC = ("probs", "labels", "mean", "total", "aleatoric", "epistemic", "novelty", "novelty_score", "example_novelty")
"""The fields that `Prediction` shows under their own names, and describes."""


class Fields(NamedTuple):
    """The tensors behind a `Prediction`. The task and the calibration decide which it has, and the others are None."""

    probs: Tensor = _ABSENT
    labels: Tensor = _ABSENT
    mean: Tensor = _ABSENT
    total: Tensor = _ABSENT
    aleatoric: Tensor = _ABSENT
    epistemic: Tensor = _ABSENT
    novelty: Tensor = _ABSENT
    novelty_score: Tensor = _ABSENT
    example_novelty: Tensor = _ABSENT
    noes: Tensor = _ABSENT
    """(B, C), for multilabel: 1 − `probs`, with the digits that subtracting would lose for a confident yes."""
    member_means: Tensor = _ABSENT
    """(B, C · N), for regression."""
    member_variances: Tensor = _ABSENT
    """(B, C · N): those of a target, noise included."""
    signals: Tensor = _ABSENT
    """(B, K): the rank of each signal of novelty."""
    logit_summary: Tensor = _ABSENT
    """(B, ...): the outputs before calibration; see `Likelihood.logit_summary`."""
    peaks: Tensor = _ABSENT
    """(examples, 2 (K − 1)): what `example_novelty` is read from; see `ood.examples.peaks`."""
    columns: Tensor = _ABSENT
    """(B, W): the inputs, if they are a table like that of the held-out rows."""
    real: Tensor = _ABSENT
    """(B,): 1 where a position is not padding, if the other fields do not show that."""

    def present(self) -> dict[str, Tensor]:
        """Return those that it has, by name."""
        return {name: value for name, value in zip(self._fields, self, strict=True) if value is not None}

    def public(self, axis: int | None) -> dict[str, Tensor]:
        """Return those that users see. If a regression's output has no `axis` of outputs, nor have its results."""
        found = {name: value for name, value in self.present().items() if name in PUBLIC}
        if axis is None and self.mean is not None:
            found |= {
                name: found[name][..., 0] for name in ("mean", "total", "aleatoric", "epistemic") if name in found
            }
        return found

    def map(self, function: Callable[[Tensor], Tensor]) -> Fields:
        """Apply a function to each that it has."""
        return Fields(*[_ABSENT if value is None else function(value) for value in self])

    def merged(self, other: Fields) -> Fields:
        """Add those that `other` has."""
        return Fields(*[own if new is None else new for own, new in zip(self, other, strict=True)])

    @staticmethod
    def joined(parts: Iterable[Fields], axis: int = 0, room: int = 0) -> Fields:
        """Put one or more below each other, as they arrive."""
        return Fields(**joined((part.present() for part in parts), axis, room))
