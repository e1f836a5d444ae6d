"""What one pass of the backbones leaves behind. A row is an example, or one token or pixel of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Rows = slice | Tensor


class Layout(NamedTuple):
    """How rows are arranged in a model's output."""

    positions: tuple[int, ...]
    """The output's shape without the axis of the classes: (B,), (B, T) or (B, H, W)."""
    axis: int | None
    """The axis of the classes. None if the output has one value a position and no axis for it."""

    @classmethod
    def of(cls, output: Tensor, axis: int | None) -> Layout:
        """Describe `output`."""
        return cls(tuple(_channels_last(output, axis).shape[:-1]), axis)

    def shape(self, channels: int) -> tuple[int, ...]:
        """Return the shape that `restore` gives to (rows, channels)."""
        at = len(self.positions) if self.axis in (None, -1) else self.axis
        return (*self.positions[:at], channels, *self.positions[at:])

    def restore(self, values: Tensor) -> Tensor:
        """Arrange (rows,) or (rows, C) as the model's output is arranged."""
        if len(self.positions) == 1:
            return values
        arranged = values.reshape(*self.positions, *values.shape[1:])
        return arranged if values.ndim == 1 or self.axis is None else arranged.movedim(-1, self.axis)


def as_rows(tensor: Tensor, axis: int | None) -> Tensor:
    """Flatten to (rows, C), with `axis` as the channels."""
    return _channels_last(tensor, axis).flatten(0, -2)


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
        return _with_ones(moved(self.inputs(rows), dtype, device), self.append_one)

    def inputs(self, rows: Rows) -> Tensor:
        """Return φ without the column that `append_one` asks for."""
        if self.mixing is None:
            return take(self.source, rows)
        index, weights = (take(tensor, rows) for tensor in self.mixing)
        return F.embedding_bag(index, self.source, per_sample_weights=weights, mode="sum")


def _with_ones(inputs: Tensor, append_one: bool) -> Tensor:
    """Turn `HeadFeatures.inputs` into φ."""
    return F.pad(inputs, (0, 1), value=1.0) if append_one else inputs


def stacked_phi(members: Sequence[HeadFeatures], rows: Rows, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return every member's φ, (N, rows, D), with zeros after those of narrower members."""
    first, width = members[0], max(member.width for member in members)
    if all(member.width == width and member.append_one == first.append_one for member in members):
        return _with_ones(torch.stack([moved(m.inputs(rows), dtype, device) for m in members]), first.append_one)
    return torch.stack([F.pad(m.phi(rows, dtype, device), (0, width - m.width)) for m in members])


class Features(Sequence[Tensor]):
    """The result of `ProbabilisticEnsemble.features`, which `predict`, `forward` and `sample` accept.

    Entry i is member i's (rows, D) features in float64, as `members[i].to_laplace()` takes them.
    """

    def __init__(self, batches: Sequence[Sequence[HeadFeatures]], models: tuple[str, ...]) -> None:
        self._batches, self._models = batches, models

    def __len__(self) -> int:
        return len(self._models)

    def __getitem__(self, member: int) -> Tensor:  # type: ignore[override]
        cpu = torch.device("cpu")
        return torch.cat([batch[member].phi(ALL, torch.float64, cpu) for batch in self._batches])

    def __repr__(self) -> str:
        rows = sum(len(batch[0].mean) for batch in self._batches)
        return f"Features(members={len(self)}, rows={rows})"


ALL = slice(None)


def take(tensor: Tensor, rows: Rows) -> Tensor:
    """Select rows, at no cost if they are `ALL`."""
    if isinstance(rows, Tensor):  # Indexing would copy them to the device too, and wait for it.
        rows = rows.to(tensor.device, non_blocking=tensor.is_cuda)
    return tensor if rows is ALL else tensor[rows]


def moved(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Move first and cast second, since the device left behind may lack the type."""
    tensor = tensor if tensor.device == device else tensor.to(device)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def chunks(rows: int | Tensor, size: int) -> Iterator[Rows]:
    """Split a number of rows, or their indices, into selections of at most `size`."""
    if isinstance(rows, Tensor):
        yield from rows.split(size) if len(rows) else ()
    elif rows <= size:
        yield ALL
    else:
        yield from (slice(start, start + size) for start in range(0, rows, size))


def _channels_last(tensor: Tensor, axis: int | None) -> Tensor:
    moved = tensor[..., None] if axis is None else tensor if axis == -1 else tensor.movedim(axis, -1)
    return moved if moved.ndim > 1 else moved[None]
