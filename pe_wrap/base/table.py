"""What one pass of a model leaves behind."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import Layout, Rows, indices, moved, remainder, take

Sizes = tuple[int, ...]
Tapped = tuple[Tensor, Tensor | None]
"""An earlier layer's (places, width) values, and each row's place among them unless it is the row itself."""

SAME, SELECTED, MIXED = "same", "selected", "mixed"
"""The routes: an output's position reads the same position of the layer, one other, or several."""


class Window(NamedTuple):
    """A convolution's geometry, with one number for each spatial axis."""

    inputs: Sizes
    outputs: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool

    def patches(self, places: Tensor, rows: Tensor) -> Tensor:
        """Map the input's (places, channels) to (rows, channels × kernel) for these flat output positions."""
        index = (rows // math.prod(self.outputs))[:, None]
        inside = torch.ones_like(index, dtype=torch.bool)
        for axis, (size, count, kernel, stride, padding, dilation) in enumerate(zip(*self[:6], strict=True)):
            position = remainder(rows // math.prod(self.outputs[axis + 1 :]), count)[:, None]
            offsets = torch.arange(kernel, device=rows.device) * dilation - padding
            at, step = (position - offsets, stride) if self.transposed else (position * stride + offsets, 1)
            hit, at = (at >= 0) & (at < size * step) & (at % step == 0), at.clamp(0, size * step - 1) // step
            index = (index[:, :, None] * size + at[:, None]).flatten(1)
            inside = (inside[:, :, None] & hit[:, None]).flatten(1)
        return torch.where(inside[..., None], places[index], 0).mT.flatten(1)


class LayerInput(NamedTuple):
    """What one layer of a head read. Its share of φ is that, then a column for its bias if it has one.

    Mostly `places` has a line for each row. Where that would be large, it is the layer's own input, and the lines are
    formed for a few rows at a time: as patches by `window`, and then as weighted sums of those by `mixing`.
    """

    places: Tensor
    has_bias: bool
    gain: Tensor | None = None
    """(rows, 1): the bias's column, unless it is all ones."""
    window: Window | None = None
    mixing: tuple[Tensor, Tensor] | None = None
    """Indices and weights, both (rows, k), if the layer's output was scaled or upsampled."""
    route: str = SAME
    """How its positions reach the output's, which a traced graph cannot find out; see `OutputTransform`."""

    @property
    def width(self) -> int:
        """The length of its share of φ."""
        return self.places.shape[1] * (math.prod(self.window.kernel) if self.window else 1) + self.has_bias

    def values(self, rows: Rows, like: Tensor) -> Tensor:
        """Return these rows of `like`, without the bias's column."""
        if self.mixing is None:
            return self._lines(indices(rows, like)) if self.window else take(self.places, rows)
        index, weights = (take(tensor, rows) for tensor in self.mixing)
        if self.window is None and index.shape[1] > 1:
            return F.embedding_bag(index, self.places, per_sample_weights=weights, mode="sum")
        return (self._lines(index.flatten()).unflatten(0, index.shape) * weights[..., None]).sum(1)

    def with_bias(self, values: Tensor, rows: Rows) -> Tensor:
        """Complete the result of `values`."""
        if self.gain is not None:
            return torch.cat([values, moved(take(self.gain, rows), values.dtype, values.device)], dim=1)
        return F.pad(values, (0, 1), value=1.0) if self.has_bias else values

    def of_rows(self, rows: Tensor) -> LayerInput:
        """Keep some rows."""
        kept = self._replace(gain=None if self.gain is None else take(self.gain, rows))
        if self.mixing is not None:
            return kept._replace(mixing=(take(self.mixing[0], rows), take(self.mixing[1], rows)))
        if self.window is None:
            return kept._replace(places=take(self.places, rows))
        return kept._replace(mixing=(indices(rows, self.places)[:, None], self.places.new_ones(len(rows), 1)))

    def _lines(self, index: Tensor) -> Tensor:
        return self.window.patches(self.places, index.to(self.places.device)) if self.window else self.places[index]


class MemberFeatures(NamedTuple):
    """One member's view of a batch: a change ΔW of its head moves a row's outputs by scale ⊙ ΔW φ."""

    logits: Tensor
    """(rows, C): the outputs before any link, also those of a regression."""
    layout: Layout
    parts: tuple[LayerInput, ...]
    """φ is their shares side by side."""
    variance: Tensor | None = None
    """(rows, C): the noise that a regression member predicts, if it does."""
    activations: tuple[Tapped, ...] = ()
    real: Tensor | None = None
    """(rows,): which positions are not padding, if the inputs say."""
    masked: bool = False
    """Whether an `attention_mask` says so, which holds whatever the labels are."""
    missing: Tensor | None = None
    """(examples,): whose inputs hold NaN."""
    table: Tensor | None = None
    """(rows, W): the inputs, if they are a table. Only a batch's first member has it."""
    brief: tuple[Tensor, Tensor] | None = None
    """If `mean` has the columns of a `Brief`: the likeliest classes, and the columns' sizes."""

    def phi(self, rows: Rows, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return (rows, D): the head's input, with a last column for its bias."""
        return self.parts[-1].with_bias(moved(self.inputs(rows), dtype, device), rows)

    def inputs(self, rows: Rows) -> Tensor:
        """Return φ without that last column."""
        *others, last = self.parts
        own = last.values(rows, self.logits)
        if not others:
            return own
        return torch.cat(
            [*(part.with_bias(part.values(rows, self.logits), rows).to(own) for part in others), own], dim=1
        )

    def earlier(self, rows: Rows) -> list[Tensor]:
        """Return each earlier layer's (rows, width) features."""
        return [take(values, rows if index is None else take(index, rows)) for values, index in self.activations]

    def places(self, rows: Rows) -> Tensor:
        """Return (rows, 2): each row's position in its example, and the number of positions there."""
        count = math.prod(self.layout.positions[1:])
        index = remainder(indices(rows, self.logits), count)
        return torch.stack([index, index * 0 + count], dim=1)

    def of_examples(self, examples: Tensor) -> MemberFeatures:
        """Keep the examples with these numbers."""
        positions = self.layout.positions
        if examples.equal(torch.arange(positions[0])):
            return self
        rows = self.layout.by_example(torch.arange(len(self.logits)))[examples].flatten()

        def kept(tensor: Tensor | None, which: Tensor = rows) -> Tensor | None:
            return None if tensor is None else take(tensor, which)

        return self._replace(
            logits=take(self.logits, rows),
            layout=self.layout._replace(positions=(len(examples), *positions[1:])),
            parts=tuple(part.of_rows(rows) for part in self.parts),
            variance=kept(self.variance),
            activations=tuple(
                (values, rows if index is None else take(index, rows)) for values, index in self.activations
            ),
            real=kept(self.real),
            missing=kept(self.missing, examples),
            table=kept(self.table),
        )

    def as_first_of(self, members: Sequence[MemberFeatures]) -> MemberFeatures:
        """Take over what only the first of a batch's members holds."""
        return self._replace(missing=members[0].missing, table=members[0].table)

    def real_positions(self) -> Tensor:
        """Return 1 at each position of the output, or 0 where it is padding."""
        real = torch.ones_like(self.logits[:, 0]) if self.real is None else self.real
        return real.to(torch.int8).view(self.layout.positions)

    def detached_from_inputs(self) -> MemberFeatures:
        """Copy what the head read, which may be a loader's buffer, or a view of a far larger tensor."""
        parts = tuple(part._replace(places=part.places.clone()) for part in self.parts)
        return self._replace(parts=parts, variance=None if self.variance is None else self.variance.clone())


Members = Sequence[MemberFeatures]
"""What each member's head saw of one batch."""
