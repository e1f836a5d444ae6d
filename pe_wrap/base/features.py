"""What one pass of a model leaves behind."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import Layout, Rows, indices, moved, remainder, take
from .stacking import padded_stack
from .windows import Window

Tapped = tuple[Tensor, Tensor | None]
"""An earlier layer's (places, width) values, and each row's place among them unless it is the row itself."""


@dataclass(frozen=True)
class HeadFeatures:
    """One member's view of a batch: a change ΔW of its head moves a row's outputs by scale ⊙ ΔW φ."""

    mean: Tensor
    """(rows, C): the outputs before any link."""
    variance: Tensor | None
    """(rows, C): the noise that a regression member predicts, if it does."""
    layout: Layout
    source: Tensor
    """The tensor that `phi` reads: (rows, D), unless `mixing` or `window` is set and φ would be large."""
    append_one: bool = False
    mixing: tuple[Tensor, Tensor] | None = None
    """Indices into `source` and weights, both (rows, k), if the head's output was scaled or upsampled."""
    window: Window | None = None
    before: tuple[HeadFeatures, ...] = ()
    """Further layers of the head, whose features come first in φ."""
    routes: tuple[str, ...] = ()
    """For each layer, how its positions reach the output's, which a traced graph cannot find out; see `Tail`."""
    has_bias: bool = False
    """Whether φ ends in a column for the bias, be it appended or part of `inputs`."""
    layers: tuple[Tapped, ...] = ()
    real: Tensor | None = None
    """(rows,): which positions are not padding, if the inputs say."""
    masked: bool = False
    """Whether an `attention_mask` says so, which holds whatever the labels are."""
    missing: Tensor | None = None
    """(examples,): whose inputs hold NaN. Only the first member says."""

    @property
    def width(self) -> int:
        """D, the length of φ."""
        own = self.source.shape[1] * (math.prod(self.window.kernel) if self.window else 1)
        own += self.append_one or (self.has_bias and self.mixing is not None)
        return own + sum(other.width for other in self.before)

    def phi(self, rows: Rows, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return (rows, D): the head's input, with a last column for its bias."""
        inputs = moved(self.inputs(rows), dtype, device)
        return F.pad(inputs, (0, 1), value=1.0) if self.append_one else inputs

    def inputs(self, rows: Rows) -> Tensor:
        """Return φ without the column that `append_one` asks for."""
        if self.mixing is None:
            own = self._places(rows if self.window is None else indices(rows, self.mean).to(self.source.device))
        else:
            index, weights = (take(tensor, rows) for tensor in self.mixing)
            if self.window is None and index.shape[1] > 1:
                own = F.embedding_bag(index, self.source, per_sample_weights=weights, mode="sum")
            else:
                own = (self._places(index.flatten()).unflatten(0, index.shape) * weights[..., None]).sum(1)
            own = torch.cat([own, weights.sum(1, keepdim=True)], dim=1) if self.has_bias else own
        return torch.cat([*(o.phi(rows, own.dtype, own.device) for o in self.before), own], 1) if self.before else own

    def _places(self, rows: Rows) -> Tensor:
        if self.window is None:
            return take(self.source, rows)
        assert isinstance(rows, Tensor)
        return self.window.patches(self.source, rows)

    def earlier(self, rows: Rows) -> list[Tensor]:
        """Return each earlier layer's (rows, width) features."""
        return [take(values, rows if index is None else take(index, rows)) for values, index in self.layers]

    def places(self, rows: Rows) -> Tensor:
        """Return (rows, 2): each row's position in its example, and the number of positions there."""
        count = math.prod(self.layout.positions[1:])
        index = remainder(indices(rows, self.mean), count)
        return torch.stack([index, index * 0 + count], dim=1)

    def copy(self) -> HeadFeatures:
        """Return it for keeping. What a head saw may be the caller's own tensor, or a view of a far larger one."""
        return replace(self, source=self.source.clone(), before=tuple(other.copy() for other in self.before))

    def blank(self) -> HeadFeatures:
        """Return harmless values of the same shapes, for a member of weight 0, whose NaN would survive a product."""
        variance = None if self.variance is None else torch.ones_like(self.variance)
        mean, source = torch.zeros_like(self.mean), torch.zeros_like(self.source)
        layers = tuple((torch.zeros_like(values), index) for values, index in self.layers)
        before = tuple(other.blank() for other in self.before)
        return replace(self, mean=mean, variance=variance, source=source, layers=layers, before=before)


def stacked_phi(members: Sequence[HeadFeatures], rows: Rows, like: Tensor) -> Tensor:
    """Return every member's φ, (N, rows, D), with zeros after those of narrower members."""
    return padded_stack([member.phi(rows, like.dtype, like.device) for member in members])
