"""Reads the inputs of earlier layers as a forward pass goes by, for novelty."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.features import Tapped
from ..base.nested import plain, tensors
from ..base.precision import at_least_float32
from ..base.stacking import folded
from .linear import KINDS, OWN
from .operations import Function, is_vmapped
from .padding import Inputs, Padding

TAPPED: dict[Function, int] = dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), 1) | dict.fromkeys(
    (F.linear, torch.addmm, torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, F.embedding), -1
)
"""The calls that can be read, with the axis that holds their channels. An embedding is read at its output."""


class Tap(NamedTuple):
    """An earlier layer, and how to read it."""

    weight: str
    width: int
    """The channels that it keeps. Further ones are added to these in turn."""
    batch_axis: int = 0
    local: bool = False
    """Whether each position of the output reads its own place in the layer, and not the example's average."""
    varying: bool = False
    """Whether it gives each channel's deviation over the example's positions, after its average."""

    @property
    def layer(self) -> str:
        """The name of the module that holds the weight."""
        name = self.weight.removeprefix(f"{OWN}.")
        return name.rpartition(".")[0] or name

    @property
    def size(self) -> int:
        """How many numbers it gives for a row."""
        return self.width * (1 + self.varying)


class Reading(NamedTuple):
    """What a tap saw."""

    values: Tensor
    """(B, size), or (B, *positions, size) if it is local."""
    function: Function
    positions: tuple[int, ...]


class Taps:
    """Collects one pass's readings, from the first call that uses each tap's weight."""

    def __init__(self, taps: Sequence[tuple[Tap, Tensor]], padding: Padding | None, inputs: Inputs) -> None:
        self.readings: dict[Tap, Reading] = {}
        self.inputs, self._padding = inputs, padding
        self._waiting: dict[int, list[Tap]] = {}
        for tap, weight in taps:
            self._waiting.setdefault(id(weight), []).append(tap)

    def after(self, backbone: "Taps") -> "Taps":
        """Take over what a backbone's pass has read."""
        self.readings |= backbone.readings
        return self

    def see(self, func: Function, args: Any, kwargs: Any, result: Any) -> None:
        """Look at a call of one of `TAPPED`."""
        if not self._waiting:
            return
        direct = func in KINDS and len(args) > 1 and func is not torch.addmm
        given = args[:2] if direct else tensors((args, kwargs))
        for tap in [tap for tensor in given for tap in self._waiting.pop(id(tensor), ()) if tap not in self.readings]:
            values = plain(result if func is F.embedding else given[func is torch.addmm])
            if (
                values.ndim < 2 + tap.batch_axis
                or values.layout != torch.strided
                or values.is_nested
                or is_vmapped(values)
            ):
                continue
            values, rows = values if TAPPED[func] == -1 else values.movedim(1, -1), self._rows()
            values = values.transpose(0, 1) if tap.batch_axis else values
            if values.shape[0] != rows:
                if values.shape[0] % rows:
                    continue
                # The model has folded positions or windows into the batch axis.
                values = values.reshape(rows, -1, values.shape[-1])
            self.readings[tap] = Reading(self._reduced(values, tap), func, tuple(values.shape[1:-1]))

    def arranged(self, taps: Sequence[Tap], positions: tuple[int, ...], like: Tensor) -> tuple[Tapped, ...]:
        """Match the readings to the rows of an output. A layer that this pass skipped reads as zeros."""
        found = []
        for tap in taps:
            values = self.readings[tap].values if tap in self.readings else like.new_zeros(positions[0], tap.size)
            if values.shape[0] != positions[0] or values.shape[-1] != tap.size:
                raise ValueError(
                    f"On this batch the layer {tap.layer!r} does not have one row for each row of the output. Leave "
                    "it out with novelty_layers=."
                )
            index = None if len(positions) == 1 else _nearest(values.shape[:-1], positions, values.device)
            found.append((values.flatten(0, -2), index))
        return tuple(found)

    def _rows(self) -> int:
        return next(tensor.shape[0] for tensor in self.inputs.values() if tensor.ndim)

    def _reduced(self, values: Tensor, tap: Tap) -> Tensor:
        """Return a tensor of its own, since the model may go on to change `values` in place."""
        dtype = at_least_float32(values.dtype)
        if tap.local or (values.ndim == 2 and not tap.varying):
            return folded(values.to(dtype, memory_format=torch.contiguous_format, copy=True), tap.width)
        values = values[:, None] if values.ndim == 2 else values.flatten(1, -2)
        real = self._padding.real(self.inputs, values.shape[1]) if self._padding and values.shape[1] > 1 else None

        def average(of: Tensor) -> Tensor:
            if real is None:
                return of.mean(1, dtype=dtype)
            counted = real.to(of.device)[..., None]
            return torch.where(counted, of, 0).sum(1, dtype=dtype) / counted.sum(1).clamp(min=1)

        mean = average(values)
        parts = [mean, average((values - mean[:, None]).square_()).sqrt()] if tap.varying else [mean]
        return torch.cat([folded(part, tap.width) for part in parts], dim=1)


def _nearest(grid: Sequence[int], positions: Sequence[int], device: torch.device) -> Tensor:
    """Return, for each of the `positions`, the flat index of the place in `grid` that it lies over."""
    index = torch.zeros((), dtype=torch.long, device=device)
    for axis, count in enumerate(positions):
        size = grid[axis] if axis < len(grid) else 1
        index = index[..., None] * size + torch.arange(count, device=device) * size // count
    return index.flatten()
