"""Rows and chunks of them, and members side by side along a first axis.

A row is an example, or one token or pixel of it. Narrower members are padded with zeros, which change nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100
"""The label of a position that does not count, as in `torch.nn.CrossEntropyLoss`."""

Rows = slice | Tensor
ALL = slice(None)


class Layout(NamedTuple):
    """How rows are arranged in a model's output."""

    positions: tuple[int, ...]
    """The output's shape without the axis of the classes: (B,), (B, T) or (B, H, W)."""
    axis: int | None
    """The axis of the classes. None if the output has one value a position and no axis for it."""
    arranged: tuple[int, ...] = ()
    """The last axes, if the outputs are spread over several, as a forecast's steps and series are."""

    @classmethod
    def of(cls, output: Tensor, axis: int | None) -> Layout:
        """Describe `output`."""
        shape = list(output.shape)
        if axis is not None:
            del shape[axis]
        return cls(tuple(shape) or (1,), axis)

    def shape(self, channels: int) -> tuple[int, ...]:
        """Return the shape that `restore` gives to (rows, channels)."""
        at = len(self.positions) if self.axis in (None, -1) else self.axis
        return (*self.positions[:at], *(self.arranged or (channels,)), *self.positions[at:])

    def rows(self, values: Tensor, channels: int) -> Tensor:
        """Undo `restore`."""
        return as_rows(values.reshape(self._replace(arranged=()).shape(channels)), self.axis or -1)

    def by_example(self, values: Tensor, axis: int = 0) -> Tensor:
        """Split the `axis` of the rows into the examples and their positions."""
        return torch.unflatten(values, axis, (self.positions[0], math.prod(self.positions[1:])))

    def restore(self, values: Tensor) -> Tensor:
        """Arrange (rows,) or (rows, C) as the model's output is arranged."""
        if self.arranged and values.ndim > 1:
            values = values.unflatten(1, (*self.arranged[:-1], -1))
        if len(self.positions) == 1:
            return values
        arranged = values.reshape(*self.positions, *values.shape[1:])
        return arranged if values.ndim == 1 or self.axis in (None, -1) else arranged.movedim(-1, self.axis or 0)


def as_rows(tensor: Tensor, axis: int | None) -> Tensor:
    """Flatten to (rows, C), with `axis` as the channels."""
    return tensor if axis == -1 and tensor.ndim == 2 else _channels_last(tensor, axis).flatten(0, -2)


def take(tensor: Tensor, rows: Rows) -> Tensor:
    """Select rows, at no cost if they are `ALL`."""
    if isinstance(rows, Tensor):  # Indexing would copy them to the device too, and wait for it.
        rows = rows.to(tensor.device, non_blocking=tensor.is_cuda)
    return tensor if rows is ALL else tensor[rows]


def indices(rows: Rows, of: Tensor) -> Tensor:
    """Return the numbers of these rows of a tensor, on its device."""
    if isinstance(rows, Tensor):
        return rows.to(of.device, non_blocking=of.is_cuda)
    bounds = (of.shape[0],) if rows is ALL else rows.indices(len(of))
    return torch.arange(*bounds, device=of.device)


def remainder(numbers: Tensor, divisor: int) -> Tensor:
    """Return `numbers % divisor` in steps that export to ONNX when the divisor is a dynamic size."""
    return numbers - numbers // divisor * divisor


def sampled(count: int, most: int) -> Rows:
    """Select at most so many rows, evenly spaced."""
    return ALL if count <= most else torch.linspace(0, count - 1, most, dtype=torch.float64).long()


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


def first_copies(points: Tensor) -> Tensor:
    """Map (rows, 2) random projections of some rows to the index of each one's first copy, which may be its own."""
    if not len(points):
        return torch.arange(0)
    order, size = points[:, 0].argsort(stable=True), points.std(0, correction=0).minimum(points.abs().median(0).values)
    apart = (points[order].diff(dim=0).abs() > 1e-5 * size).any(1)
    runs = torch.empty_like(order).index_copy_(0, order, F.pad(apart.cumsum(0), (1, 0)))
    firsts = torch.empty_like(runs).scatter_reduce_(0, runs, torch.arange(len(runs)), "amin", include_self=False)
    return firsts[runs]


def stack(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """Stack fitted tensors in the type and on the device of `like`."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    stacked = torch.zeros(len(tensors), *shape, dtype=like.dtype)
    for slot, tensor in zip(stacked, tensors, strict=True):
        slot[tuple(map(slice, tensor.shape))] = tensor
    return stacked.to(like.device)


def stacked(members: Sequence[Any], rows: Rows, like: Tensor) -> Tensor:
    """Stack these rows of a tensor of each member's, in the type and on the device of `like`."""
    return torch.stack([moved(take(tensor, rows), like.dtype, like.device) for tensor in members])


def side_by_side(members: Sequence[Sequence[Tensor]], width: int, like: Tensor) -> Tensor:
    """Return (N, rows, width) from each member's (rows, k) pieces, in one operation that can be traced."""
    dtype, device, pieces = like.dtype, like.device, []
    for own in members:
        pieces += [moved(piece, dtype, device) for piece in own]
        if short := width - sum([piece.shape[1] for piece in own]):
            pieces.append(like.new_zeros(own[0].shape[0], short))
    return torch.unflatten(torch.cat(pieces, dim=1), 1, (len(members), width)).transpose(0, 1)


def with_negatives(values: Tensor) -> Tensor:
    """Complete (..., S/2) to antithetic pairs."""
    return torch.cat([values, -values], dim=-1)


def folded(values: Tensor, width: int) -> Tensor:
    """Narrow the last axis to at most `width`, by adding each further entry to those in turn."""
    if values.shape[-1] <= width:
        return values
    whole = F.pad(values, (0, short)) if (short := -values.shape[-1] % width) else values
    return torch.unflatten(whole, -1, (-1, width)).sum(-2, dtype=values.dtype)
