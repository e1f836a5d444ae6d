"""The table of features: what one pass of the models leaves behind, and all that any later step reads.

A row is an example, or one position of it: a token, a pixel or a time step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import Layout, Rows, chunks, indices, moved, remainder, take

Sizes = tuple[int, ...]
Pooled = tuple[Tensor, Tensor | None]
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


class Shortlist(NamedTuple):
    """What the columns of a row's logits stand for, if they are fewer than its classes; see `Likelihood.shorten`."""

    classes: Tensor
    """(rows, K): those of the first K columns."""
    log_sizes: Tensor
    """(rows, columns): the log of how many classes each column stands for."""


class MemberFeatures(NamedTuple):
    """One member's view of a batch: a change ΔW of its head moves a row's outputs by scale ⊙ ΔW φ."""

    logits: Tensor
    """(rows, C): the outputs before any link, also those of a regression."""
    layout: Layout
    parts: tuple[LayerInput, ...]
    """φ is their shares side by side."""
    variance: Tensor | None = None
    """(rows, C): the noise that a regression member predicts, if it does."""
    activations: tuple[Pooled, ...] = ()
    real: Tensor | None = None
    """(rows,): which positions are not padding, if the inputs say."""
    masked: bool = False
    """Whether an `attention_mask` says so, which holds whatever the labels are."""
    shortlist: Shortlist | None = None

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

    def real_positions(self) -> Tensor:
        """Return 1 at each position of the output, or 0 where it is padding."""
        real = torch.ones_like(self.logits[:, 0]) if self.real is None else self.real
        return real.to(torch.int8).view(self.layout.positions)

    def of_examples(self, examples: int, rows: Tensor) -> MemberFeatures:
        """Keep the `rows` of so many whole examples. The result still refers to what the layers read."""
        return self._replace(
            logits=take(self.logits, rows),
            layout=self.layout._replace(positions=(examples, *self.layout.positions[1:])),
            parts=tuple(part.of_rows(rows) for part in self.parts),
            variance=_taken(self.variance, rows),
            activations=tuple(
                (values, rows if index is None else take(index, rows)) for values, index in self.activations
            ),
            real=_taken(self.real, rows),
            shortlist=self.shortlist and Shortlist(*(take(own, rows) for own in self.shortlist)),
        )

    def of_rows(self, rows: Tensor) -> MemberFeatures:
        """Copy some rows, each as an example of its own."""
        return MemberFeatures(
            logits=take(self.logits, rows),
            layout=Layout((len(rows),), axis=-1),
            parts=tuple(
                LayerInput(part.values(rows, self.logits), part.has_bias, _taken(part.gain, rows))
                for part in self.parts
            ),
            variance=_taken(self.variance, rows),
            activations=tuple((values, None) for values in self.earlier(rows)),
            shortlist=self.shortlist and Shortlist(*(take(own, rows) for own in self.shortlist)),
        )

    def detached_from_inputs(self) -> MemberFeatures:
        """Copy what the head read, which may be a loader's buffer, or a view of a far larger tensor."""
        parts = tuple(part._replace(places=part.places.clone()) for part in self.parts)
        return self._replace(parts=parts, variance=None if self.variance is None else self.variance.clone())


class FeatureTable(NamedTuple):
    """Some examples as the members saw them, with their targets. `extract` yields one for each batch."""

    members: Sequence[MemberFeatures]
    input_norms: Tensor | None = None
    """(examples,): the length of each one's inputs that are floats, which is NaN if they hold NaN."""
    columns: Tensor | None = None
    """(rows, W): the inputs, if they are a table with one result a row."""
    targets: Tensor | None = None
    """(rows, C), on the CPU."""
    mask: Tensor | None = None
    """(examples, positions), on the CPU: which rows count. None means all."""
    origins: Tensor | None = None
    """(rows, 2): the `places` that the rows had, if they were taken out of their examples."""
    priorities: Tensor | None = None
    """(rows,), on the CPU: if given, a sample keeps each row with a chance in proportion to its own."""
    groups: Tensor | None = None
    """(examples,), on the CPU: examples with one code are not independent."""
    where: str = "the data"
    """What a message calls it."""
    rank: int = 0
    """The process that read it, once it has been gathered."""

    @property
    def layout(self) -> Layout:
        """How its rows are arranged in the models' output."""
        return self.members[0].layout

    @property
    def size(self) -> int:
        """The number of rows, whether they count or not."""
        return self.members[0].logits.shape[0]

    @property
    def missing(self) -> Tensor | None:
        """(examples,): whose inputs hold NaN."""
        return None if self.input_norms is None else self.input_norms.isnan()

    @property
    def has_positions(self) -> bool:
        """Whether a row is a part of an example, and not a whole one."""
        return len(self.layout.positions) > 1

    @property
    def counted(self) -> Tensor:
        """(examples, positions): which rows count."""
        return self.layout.by_example(torch.ones(self.size, dtype=torch.bool)) if self.mask is None else self.mask

    @property
    def rows(self) -> Tensor:
        """The indices of the rows that count."""
        return self.counted.flatten().nonzero()[:, 0]

    @property
    def owners(self) -> Tensor:
        """The example of each of the `rows`."""
        return self.counted.nonzero()[:, 0]

    @property
    def examples(self) -> Tensor:
        """The indices of the examples that have a row that counts."""
        return self.counted.any(1).nonzero()[:, 0]

    def places(self, rows: Rows) -> Tensor:
        """Return (rows, 2): each row's position in its example, and the number of positions there."""
        if self.origins is not None:
            return take(self.origins, rows)
        count = math.prod(self.layout.positions[1:])
        index = remainder(indices(rows, self.members[0].logits), count)
        return torch.stack([index, index * 0 + count], dim=1)

    def totals(self, values: Tensor) -> Tensor:
        """Sum values, one for each of the `rows`, within each example."""
        return values.new_zeros(len(self.counted), *values.shape[1:]).index_add_(0, self.owners, values)

    def label_sums(self) -> Tensor:
        """Return (C,): the sums of the targets of the rows that count, in float64."""
        assert self.targets is not None
        none = torch.zeros(self.targets.shape[1], dtype=torch.float64)
        return sum((self.targets[rows].nansum(0) for rows in chunks(self.rows, 2**14)), none)

    def for_gate(self) -> FeatureTable:
        """Drop what only novelty and a monitor read. The gate reads the heads and the first of the earlier layers."""
        members = [member._replace(activations=member.activations[:1]) for member in self.members]
        return self._replace(members=members, columns=None)

    def of_members(self, members: Sequence[int]) -> FeatureTable:
        """Keep what some members saw."""
        return self._replace(members=[self.members[index] for index in members])

    def of_examples(self, examples: Tensor) -> FeatureTable:
        """Keep the examples with these numbers, with all their rows."""
        if examples.equal(torch.arange(self.layout.positions[0])):
            return self
        rows = self.layout.by_example(torch.arange(self.size))[examples].flatten()
        return self._replace(
            members=[member.of_examples(len(examples), rows) for member in self.members],
            input_norms=_taken(self.input_norms, examples),
            columns=_taken(self.columns, rows),
            targets=_taken(self.targets, rows),
            mask=_taken(self.mask, examples),
            origins=_taken(self.origins, rows),
            priorities=_taken(self.priorities, rows),
            groups=_taken(self.groups, examples),
        )

    def of_rows(self, rows: Tensor) -> FeatureTable:
        """Copy some rows, each as an example of its own. Such tables can be `joined`."""
        examples = rows // math.prod(self.layout.positions[1:])
        return FeatureTable(
            members=tuple(member.of_rows(rows) for member in self.members),
            input_norms=torch.zeros(len(rows)) if self.input_norms is None else take(self.input_norms, examples),
            columns=_taken(self.columns, rows),
            targets=_taken(self.targets, rows),
            origins=self.places(rows),
            priorities=_taken(self.priorities, rows),
            groups=_taken(self.groups, examples),
        )

    def counting(self, examples: Tensor) -> FeatureTable:
        """Count only the rows of the examples that a mask marks."""
        return self._replace(mask=self.counted & examples[:, None])

    def detached_from_inputs(self) -> FeatureTable:
        """Return it in a form that can be kept while the next batch is read."""
        return self._replace(members=[member.detached_from_inputs() for member in self.members])

    @staticmethod
    def joined(tables: Sequence[FeatureTable]) -> FeatureTable:
        """Put results of `of_rows` one below the other."""
        return _joined(*tables)


def _taken(tensor: Tensor | None, rows: Tensor) -> Tensor | None:
    return None if tensor is None else take(tensor, rows)


def _joined(first: Any, *others: Any) -> Any:
    """Join records field by field. Inputs whose width varies are series and no table, so they become None."""
    if isinstance(first, Tensor):
        alike = all(other is not None and other.shape[1:] == first.shape[1:] for other in others)
        return torch.cat([first, *(other.to(first.device) for other in others)]) if alike else None
    if isinstance(first, Layout):
        return first._replace(positions=(sum(layout.positions[0] for layout in (first, *others)),))
    if isinstance(first, tuple):
        return getattr(first, "_make", tuple)(map(_joined, first, *others))
    return first
