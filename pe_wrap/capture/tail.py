"""The steps between a head and the model's output, treated as a linear map.

The posterior's formulas hold if those steps are affine and factor into a map P over positions (pooling, upsampling,
a temperature) and a fixed factor on each output. Then φ is P applied to the head's input. Everything here is measured
by replaying the steps on chosen values, so no step needs to be known by name.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.features import HeadFeatures
from ..base.precision import at_least_float32, widest
from ..base.rows import Layout, as_rows
from .head import Head
from .outputs import Unexplained
from .tape import Tape

_DENSE_ENTRIES = 2**23
"""Above this size, φ is kept as a sparse P and the head's input, and is formed a chunk at a time."""

_LINKS: dict[str, tuple[Callable[[Tensor], Tensor], bool]] = {
    "softmax": (lambda logits: logits.softmax(-1), False),
    "log_softmax": (lambda logits: logits.softmax(-1), True),
    "sigmoid": (torch.sigmoid, False),
    "log_sigmoid": (torch.sigmoid, True),
}
"""Each link's probabilities, and whether the model returns their logs."""


class Tail:
    """One batch's steps after the head."""

    def __init__(self, tape: Tape, result: Tensor, shape: torch.Size, traced: bool = False) -> None:
        self._tape, self._given, self._result, self._shape = tape, result, result.reshape(shape), shape
        # A runtime for exported graphs may lack the float64 version of a step.
        self._replay = tape.replayer(result, at_least_float32(result.dtype) if traced else widest(tape.output.device))
        self._layout = Layout.of(tape.output, tape.axis)
        self._inputs, self._units = math.prod(self._layout.positions), tape.output.shape[tape.axis]
        self._tolerance = 1e-7 if self._replay.dtype == torch.float64 else 1e-3

    def measure(self, head: Head) -> Head:
        """Find the output's axis of classes, the unit and factor behind each class, and the link."""
        sizes = dict(enumerate(self._shape))
        preferred = self._tape.axis % len(sizes)
        order = sorted(list(sizes)[1:], key=lambda axis: (sizes[axis] == 1, axis != preferred))
        for axis in [*(-1 if a == len(sizes) - 1 else a for a in order), None]:
            found = self._read_outputs(replace(head, axis=axis))
            # The large step shows a clamp or a ReLU that is inactive on this batch.
            if found is not None and self._is_linear(found, 1.0) and self._is_linear(found, 1e6):
                break
        else:
            raise self._not_linear()
        for link in (None, *_LINKS):
            if self._gives_result(replace(found, link=link)):
                plain = self._tape.is_head_output(self._given)
                return replace(found, link=link, plain=plain, shifted=bool(self._at_zero.any()))
        raise self._not_linear()

    def features(self, head: Head, rowwise: bool | None = None) -> HeadFeatures:
        """Return the batch's features, after checking that the steps are as the probe found them.

        While a graph is traced no values can be read. Then `rowwise` gives the outcome on an example.
        """
        checked = rowwise is None and self._result.numel() > 0
        if checked:
            if not self._is_linear(head, 1.0) or not self._gives_result(head):
                raise self._not_linear()
            if self._at_zero.isinf().any() and self._tape.output.isfinite().all():
                raise Unexplained("a mask of infinities is added to its output")
            if head.plain and not self._changes_nothing(head):
                raise Unexplained(
                    "steps follow it that did not when it was fitted. If the model has changed, fit again"
                )
            rowwise = self._is_rowwise(head)
        dtype = at_least_float32(self._tape.output.dtype)
        mean = as_rows(self._result, head.axis) if head.link is None else self._logits(head).to(dtype)
        source = as_rows(self._tape.features, self._tape.axis).to(dtype)
        source = source if head.layer.bias is None else F.pad(source, (0, 1), value=1.0)
        mixing = None
        if rowwise is None:
            source = source[:0]
        elif rowwise:
            source = source * self._gain(head).to(dtype)
        else:
            if checked and len(mean) * source.shape[1] > _DENSE_ENTRIES:
                mixing = self._sparse_map(head, source.shape[1], dtype)
            source = source if mixing else self._push(head, source).to(dtype)
        return HeadFeatures(
            mean, None, Layout.of(self._result, head.axis), source, mixing=mixing, rowwise=bool(rowwise)
        )

    def _run(self, head: Head, values: Tensor) -> Tensor:
        """Map (head's rows, units) to (output's rows, C)."""
        arranged = self._layout.restore(values.expand(self._inputs, self._units)).reshape(self._tape.output.shape)
        try:
            return as_rows(self._replay(arranged).reshape(self._shape), head.axis)
        except (RuntimeError, IndexError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise self._not_linear() from error

    def _logits(self, head: Head) -> Tensor:
        return self._run(head, as_rows(self._tape.output, self._tape.axis))

    def _offset(self, head: Head) -> Tensor:
        return as_rows(self._at_zero, head.axis)

    @cached_property
    def _at_zero(self) -> Tensor:
        try:
            return self._replay(torch.zeros_like(self._tape.output)).reshape(self._shape)
        except (RuntimeError, IndexError, ValueError) as error:
            raise self._not_linear() from error

    def _random(self, rows: int, columns: int, seed: int) -> Tensor:
        """Return fixed values between 1 and 2."""
        values = 1 + torch.rand(rows, columns, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        return values.to(self._replay.dtype).to(self._tape.output.device)

    def _read_outputs(self, head: Head) -> Head | None:
        """Send each unit's number through the steps, and read off which arrives at each output."""
        base = self._random(self._inputs, 1, seed=0)
        numbers = torch.arange(1, self._units + 1, dtype=base.dtype, device=base.device)
        flat, numbered = (self._run(head, values) - self._offset(head) for values in (base, base * numbers))
        row = flat.nan_to_num(0, 0, 0).abs().amin(1).argmax()
        units, scale = (numbered[row] / flat[row]).round() - 1, flat[row] / flat[row][flat[row].abs().argmax()]
        if not ((units >= 0) & (units < self._units)).all() or len(units.unique()) < len(units):
            return None
        chosen = tuple(units.long().tolist())
        return replace(
            head,
            outputs=len(chosen),
            units=None if chosen == tuple(range(self._units)) else chosen,
            scale=None if (scale - 1).abs().max() < self._tolerance / 10 else tuple(scale.tolist()),
        )

    def _push(self, head: Head, columns: Tensor) -> Tensor:
        """Apply P to (head's rows, k). Each replay carries C columns, one through each output."""
        offset, pushed = self._offset(head), []
        gain = 2.0**20  # A large offset would swallow the digits of a small response.
        for part in columns.to(self._replay.dtype).split(head.outputs, dim=1):
            values = F.pad(part, (0, head.outputs - part.shape[1]))
            if head.units is not None:
                index = torch.tensor(head.units, device=values.device)
                values = values.new_zeros(self._inputs, self._units).index_copy(1, index, values)
            response = (self._run(head, values * gain) - offset) / gain
            response = response if head.scale is None else response / response.new_tensor(head.scale)
            pushed.append(response[:, : part.shape[1]].to(columns.dtype))
        return torch.cat(pushed, dim=1)

    def _gain(self, head: Head) -> Tensor:
        return self._push(head, self._tape.output.new_ones(self._inputs, 1, dtype=self._replay.dtype))

    def _is_linear(self, head: Head, size: float) -> bool:
        """Check that a random step away from the head's real output has the effect that P and the scale predict."""
        output = as_rows(self._tape.output, self._tape.axis).to(self._replay.dtype).nan_to_num(0, 0, 0)
        by_row = self._random(self._inputs, 1, seed=1) - 1.5
        by_unit = (self._random(1, self._units, seed=2) - 1.5) * 8 * size * (1 + output.abs().median())
        by_output = by_unit if head.units is None else by_unit[:, list(head.units)]
        expected = self._push(head, by_row) * by_output * (by_output.new_tensor(head.scale) if head.scale else 1)
        before, after = self._run(head, output), self._run(head, output + by_row * by_unit)
        rounding = before.abs() + self._offset(head).abs() * (1 + by_output.abs())
        return self._agree(after - before, expected, rounding)

    def _changes_nothing(self, head: Head) -> bool:
        found, own = self._logits(head), as_rows(self._tape.output, self._tape.axis)
        return found.shape == own.shape and torch.allclose(found, own.to(found), rtol=0, atol=0, equal_nan=True)

    def _is_rowwise(self, head: Head) -> bool:
        if len(self._offset(head)) != self._inputs:
            return False
        values = self._random(self._inputs, 1, seed=3)
        return self._agree(self._push(head, values), self._gain(head) * values, self._offset(head).abs()[:, :1])

    def _agree(self, found: Tensor, expected: Tensor, magnitude: Tensor) -> bool:
        """Compare up to the rounding of terms of size `magnitude`. Rows that a NaN input spoilt are left out."""
        if not self._result.isfinite().all():
            rows = magnitude.isfinite().all(1)
            found, expected, magnitude = found[rows], expected[rows], magnitude[rows]
        if not len(found):
            return True
        allowed = self._tolerance * expected.abs().amax(0) + 1e3 * torch.finfo(found.dtype).eps * magnitude
        return bool((allowed.isfinite() & ((found - expected).abs() <= allowed)).all())

    def _gives_result(self, head: Head) -> bool:
        """Check that the replayed steps, followed by the link, give what the model returned."""
        logits = self._logits(head)
        result = as_rows(self._result, head.axis).to(logits.dtype)
        rows = logits.isfinite().all(1)
        if not rows.any():
            return True
        logits, result = logits[rows], result[rows]
        coarsest = max(torch.finfo(tensor.dtype).eps for tensor in (self._tape.output, self._result))
        size = logits.abs().max() + self._offset(head)[rows].abs().max()
        if head.link is not None:
            link, logs = _LINKS[head.link]
            logits, result, size = link(logits), result.exp() if logs else result, 1 + size / 4
        return bool(((logits - result).abs() <= max(4 * coarsest, 1e-4) * size).all())

    def _sparse_map(self, head: Head, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        """Recover a P that mixes only nearby positions, as upsampling does, from a few replays.

        Positions are coloured like a tiling. Once no output reads two positions of one colour, pushing a colour's
        indicator gives its weight in each output, and pushing it times the position's number tells which position.
        """
        device, positions = self._tape.output.device, self._layout.positions
        numbers = torch.arange(self._inputs, device=device)
        probe = self._random(self._inputs, 1, seed=4)
        expected = self._push(head, probe)
        for period in (1, 2, 4, 8):
            colours = torch.zeros_like(numbers)
            for coordinate, size in zip(torch.unravel_index(numbers, positions)[1:], positions[1:], strict=True):
                colours = colours * min(period, size) + coordinate % period
            indicators = F.one_hot(colours).to(probe.dtype)
            if indicators.shape[1] > width:
                break
            weights = self._push(head, indicators)
            index = (self._push(head, indicators * numbers[:, None]) / weights).nan_to_num(0, 0, 0)
            index = index.round().long().clamp(0, self._inputs - 1)
            found = (weights * probe[index, 0]).sum(1, keepdim=True)
            if self._agree(found, expected, self._offset(head).abs()[:, :1]):
                return index, weights.to(dtype)
        return None

    def _not_linear(self) -> Unexplained:
        steps = ", ".join(self._replay.names[:8]) + (", ..." if len(self._replay.names) > 8 else "")
        return Unexplained(
            f"the steps after it ({steps}) are not linear, or mix its units, or do not end in one softmax or sigmoid"
        )
