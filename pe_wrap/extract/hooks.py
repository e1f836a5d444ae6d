"""Reads the inputs of earlier layers as a forward pass goes by, for novelty."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.internals import is_vmapped
from ..base.nested import plain, tensors
from ..base.precision import at_least_float32
from ..base.rows import as_rows
from ..base.stacking import folded
from ..base.table import Tapped
from .linear import KINDS, OWN
from .operations import Function
from .padding import Inputs, Padding

TAPPED: dict[Function, int] = dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), 1) | dict.fromkeys(
    (F.linear, torch.addmm, torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, F.embedding), -1
)
"""The calls that can be read, with the axis that holds their channels. An embedding is read at its output."""
_FEW = 2**12
"""Up to so many entries `std_mean` is faster than its steps. Beyond that it is up to twenty times slower."""


class FeatureHook(NamedTuple):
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


class Activation(NamedTuple):
    """What a tap saw."""

    values: Tensor
    """(B, size), or (B, *positions, size) if it is local."""
    function: Function
    positions: tuple[int, ...]


class Hooks:
    """Collects one pass's sights, from the first call that uses each tap's weight."""

    def __init__(self, wanted: Mapping[int, Sequence[FeatureHook]], padding: Padding | None, inputs: Inputs) -> None:
        """`wanted` has the taps by the ids of their weights."""
        self.sights: dict[FeatureHook, Activation] = {}
        self.inputs, self._padding, self._waiting = inputs, padding, dict(wanted)

    def see(self, func: Function, args: Any, kwargs: Any, result: Any) -> None:
        """Look at a call of one of `TAPPED`."""
        direct = func in KINDS and len(args) > 1 and func is not torch.addmm
        given = args[:2] if direct else tensors((args, kwargs))
        for tensor in given:
            for tap in self._waiting.pop(id(tensor), ()):
                if tap not in self.sights:
                    self._look(tap, func, plain(result if func is F.embedding else given[func is torch.addmm]))

    def skip(self, weights: Sequence[Tensor]) -> None:
        """Leave the layers with these weights unread."""
        for weight in weights:
            self._waiting.pop(id(weight), None)

    def _look(self, tap: FeatureHook, func: Function, values: Tensor) -> None:
        rows = next((tensor.shape[0] for tensor in self.inputs.values() if tensor.ndim), 0)
        if values.ndim < 2 + tap.batch_axis or values.layout != torch.strided or values.is_nested or is_vmapped(values):
            return
        values = values if TAPPED[func] == -1 else values.movedim(1, -1)
        values = values.transpose(0, 1) if tap.batch_axis else values
        if values.shape[0] != rows:
            if not rows or values.shape[0] % rows:
                return
            # The model has folded positions or windows into the batch axis.
            values = values.reshape(rows, -1, values.shape[-1])
        self.sights[tap] = Activation(self._reduced(values, tap), func, tuple(values.shape[1:-1]))

    def arranged(self, tap: FeatureHook, positions: tuple[int, ...]) -> Tapped | None:
        """Match a sight to the rows of an output. Return None if the layer was skipped, or saw other rows."""
        values = self.sights[tap].values if tap in self.sights else None
        if values is None or values.shape[0] != positions[0] or values.shape[-1] != tap.size:
            return None
        index = None if len(positions) == 1 else _nearest(values.shape[:-1], positions, values.device)
        return as_rows(values, -1), index

    def _reduced(self, values: Tensor, tap: FeatureHook) -> Tensor:
        """Return a tensor of its own, since the model may go on to change `values` in place."""
        dtype = at_least_float32(values.dtype)
        if tap.local or (values.ndim == 2 and not tap.varying):
            copy = values.shape[-1] <= tap.width or values.dtype != dtype  # Otherwise folding makes one.
            return folded(
                values.to(dtype, memory_format=torch.contiguous_format, copy=True) if copy else values, tap.width
            )
        values = values[:, None] if values.ndim == 2 else values
        axes, count = tuple(range(1, values.ndim - 1)), math.prod(values.shape[1:-1])
        real = self._padding.real(self.inputs, count) if self._padding and count > 1 else None
        if real is None and not torch.compiler.is_compiling() and 0 < values.numel() <= _FEW and values.dtype == dtype:
            deviation, mean = torch.std_mean(values, axes, correction=0)
        else:
            counted = None if real is None else real.to(values.device).reshape(*values.shape[:-1], 1)
            mean = _average(values, axes, counted)
            centred = values - mean.view(mean.shape[0], *[1] * len(axes), mean.shape[1]) if tap.varying else None
            deviation = mean if centred is None else _average(centred.square_(), axes, counted).sqrt_()
        return torch.cat([folded(part, tap.width) for part in (mean, deviation)[: 1 + tap.varying]], dim=1)


def _average(values: Tensor, axes: tuple[int, ...], counted: Tensor | None) -> Tensor:
    dtype = at_least_float32(values.dtype)
    if counted is None:
        return values.mean(axes, dtype=dtype)
    return torch.where(counted, values, 0).sum(axes, dtype=dtype) / counted.sum(axes).clamp(min=1)


def _nearest(grid: Sequence[int], positions: Sequence[int], device: torch.device) -> Tensor:
    """Return, for each of the `positions`, the flat index of the place in `grid` that it lies over."""
    index = torch.zeros((), dtype=torch.long, device=device)
    for axis, count in enumerate(positions):
        size = grid[axis] if axis < len(grid) else 1
        index = index[..., None] * size + torch.arange(count, device=device) * size // count
    return index.flatten()
