"""What one pass of a model leaves behind."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import Layout, Rows, moved, take
from .stacking import padded_stack


@dataclass(frozen=True)
class HeadFeatures:
    """One member's view of a batch: a change ΔW of its head moves a row's outputs by scale ⊙ ΔW φ."""

    mean: Tensor
    """(rows, C): the outputs before any link."""
    variance: Tensor | None
    """(rows, C): the noise that a regression member predicts, if it does."""
    layout: Layout
    source: Tensor
    """The tensor that `phi` reads: (rows, D), unless `mixing` is set."""
    append_one: bool = False
    mixing: tuple[Tensor, Tensor] | None = None
    """Indices into `source` and weights, both (rows, k): the head's output was upsampled, and φ would be large."""
    rowwise: bool = True
    """Whether each row's φ comes from the same row of the head's input alone."""

    @property
    def width(self) -> int:
        """D, the length of φ."""
        return self.source.shape[1] + self.append_one

    def phi(self, rows: Rows, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return (rows, D): the head's input, with a last column for its bias."""
        inputs = moved(self.inputs(rows), dtype, device)
        return F.pad(inputs, (0, 1), value=1.0) if self.append_one else inputs

    def inputs(self, rows: Rows) -> Tensor:
        """Return φ without the column that `append_one` asks for."""
        if self.mixing is None:
            return take(self.source, rows)
        index, weights = (take(tensor, rows) for tensor in self.mixing)
        return F.embedding_bag(index, self.source, per_sample_weights=weights, mode="sum")

    def blank(self) -> HeadFeatures:
        """Return harmless values of the same shapes, for a member of weight 0, whose NaN would survive a product."""
        variance = None if self.variance is None else torch.ones_like(self.variance)
        return replace(self, mean=torch.zeros_like(self.mean), variance=variance, source=torch.zeros_like(self.source))


def stacked_phi(members: Sequence[HeadFeatures], rows: Rows, like: Tensor) -> Tensor:
    """Return every member's φ, (N, rows, D), with zeros after those of narrower members."""
    return padded_stack([member.phi(rows, like.dtype, like.device) for member in members])
