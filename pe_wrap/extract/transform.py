"""The steps between a layer of a head and the model's output, treated as a linear map.

The posterior's formulas hold if those steps are affine and factor into a map P over positions (pooling, upsampling,
a temperature) and a fixed factor on each output. Then φ is P applied to the layer's input. Everything here is measured
by replaying the steps on chosen values, so no step needs to be known by name.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.nested import plain
from ..base.rows import ALL, Layout, as_rows, sampled
from ..base.settings import at_least_float32, widest
from ..base.table import MIXED, SAME, SELECTED, LayerInput, MemberFeatures
from .head import Head, Part
from .outputs import Unexplained
from .recorder import Recorder

_DENSE_ENTRIES = 2**23
"""Above this size, φ is kept as a sparse P and the layer's input, and is formed a chunk at a time."""
_CHECKED_ROWS = 2**16
_BOOST = 2.0**20
"""The factor on values that are pushed through the steps, whose offset would otherwise swallow their digits."""
_BASE = 1024
"""Positions are numbered in two digits of this base, each small enough to survive the steps' rounding in float32."""


_LINKS: dict[str, tuple[Callable[[Tensor], Tensor], bool]] = {
    "softmax": (lambda logits: logits.softmax(-1), False),
    "log_softmax": (lambda logits: logits.softmax(-1), True),
    "sigmoid": (torch.sigmoid, False),
    "log_sigmoid": (torch.sigmoid, True),
}
"""Each link's probabilities, and whether the model returns their logs."""


class OutputTransform:
    """One batch's steps after one part of a head.

    A `head` is always a description of those steps, as `measure` makes them, with this part alone. What needs no more
    than the output's axis of classes takes that `axis`.
    """

    def __init__(
        self, tape: Recorder, part: Part, result: Tensor, shape: torch.Size, traced: bool = False, precise: bool = True
    ) -> None:
        """If `precise`, the steps are replayed in float64, and otherwise in the model's own precision."""
        root = tape.roots[part.layer]
        self._call, self._output, self._traced = root.call, root.output, traced
        self._result, self._shape = plain(result).reshape(shape).to(root.output.device), shape
        dtype = widest(root.output.device) if precise else at_least_float32(result.dtype)
        if (replay := tape.replayer(part.layer, result, dtype)) is None:
            raise Unexplained("the output is not computed from it")
        self._replay, self._plain, self.names = replay, tape.is_output(part.layer, result), replay.names
        self._positions, values = Layout.of(root.output, root.call.axis).positions, as_rows(root.output, root.call.axis)
        # Once the units are known, a replay costs what they cost, however many the layer has.
        self._units, self._values = part.units, values if part.units is None else values[:, list(part.units)]
        self._inputs, self._tolerance = math.prod(self._positions), 1e-7 if dtype == torch.float64 else 1e-3

    def measure(self, unmeasured: Head) -> Head | None:
        """Find the output's axis of classes, the unit and factor behind each class, and the link.

        Return None if the layer has no effect on the output.
        """
        if not self._response(self._random(self._inputs, self._values.shape[1], seed=0), axis=None).any():
            return None
        last = len(self._shape) - 1
        preferred = (self._call.axis or -1) % len(self._shape)
        order = sorted(range(1, last + 1), key=lambda axis: (self._shape[axis] == 1, axis != preferred))
        for axis in [*(-1 if a == last else a for a in order), None]:
            head = self._read_outputs(unmeasured, axis)
            # The large step shows a clamp or a ReLU that is inactive on this batch.
            if head is not None and self._is_linear(head, size=1.0) and self._is_linear(head, size=1e6):
                break
        else:
            raise self._not_linear()
        for link in (None, *_LINKS):
            if self._gives_result(replace(head, link=link)):
                return replace(head, link=link, plain=self._plain)
        raise self._not_linear()

    def features(self, head: Head, route: str | None = None) -> MemberFeatures:
        """Return the batch's features, after checking that the steps are as the probe found them.

        While a graph is traced no values can be read. Then `route` gives the outcome on an example.
        """
        if route is None and self._result.numel() > 0:
            if not self._is_linear(head, size=1.0) or not self._gives_result(head):
                raise self._not_linear()
            if self._at_zero.sum().isinf() and self._values.isfinite().all():
                raise Unexplained("a mask of infinities is added to its output")
            if head.plain:
                raise Unexplained(
                    "steps follow it that did not when it was fitted. If the model has changed, fit again"
                )
            route = self._route(head)
        dtype, has_bias = at_least_float32(self._output.dtype), head.has_bias
        mean = self._run(self._values, head.axis).to(dtype) if head.link else as_rows(self._result, head.axis)
        source, layout = self._call.features.flatten(0, -2).to(dtype), Layout.of(self._result, head.axis)
        own = LayerInput(source, has_bias, window=self._call.window)
        if route is None:
            return MemberFeatures(mean, layout, (LayerInput(source.new_zeros(0, own.width - has_bias), has_bias),))
        large, gain = not self._traced and len(mean) * own.width > _DENSE_ENTRIES, self.gain(head).to(dtype)
        if route == MIXED:
            mixing = self._sparse_map(head, own.width) if large else None
        else:
            index = self._selection(head) if route == SELECTED else torch.arange(mean.shape[0], device=mean.device)
            mixing = index[:, None], gain
        own = own._replace(
            gain=gain if has_bias else None, mixing=mixing and (mixing[0], mixing[1].to(dtype)), route=route
        )
        if mixing is None or not large:
            dense = self._pushed_features(head, source) if mixing is None else own.values(ALL, mean)
            own = own._replace(places=dense, window=None, mixing=None)
        return MemberFeatures(mean, layout, (own,))

    @property
    def adds_nothing(self) -> bool:
        """Whether the steps map zeros to zeros."""
        return not self._at_zero.any()

    def gain(self, head: Head) -> Tensor:
        """Apply P to ones."""
        return self._push(head, self._output.new_ones(self._inputs, 1, dtype=self._replay.dtype))

    def _replayed(self, values: Tensor, units: tuple[int, ...] | None) -> Tensor:
        """Run the steps on (layer's rows, units), with zeros in any other units."""
        # The original's memory layout is kept, because a later `view` may rely on it.
        start, axis = torch.empty_like(self._output, dtype=self._replay.dtype), self._call.axis
        values = values.to(start.dtype).expand(self._inputs, -1).reshape(*self._positions, values.shape[1])
        if units is not None:
            assert axis is not None
            index = torch.tensor(units, device=start.device)
            # Memory that is never touched costs nothing, and the probe has shown that no other unit is read.
            if not self._traced and self._units is not None and 16 * len(units) < start.shape[axis]:
                start.movedim(axis, -1)[..., index] = values
            else:
                spread = values.new_zeros(*self._positions, start.shape[axis]).index_copy(-1, index, values)
                start = start.copy_(spread.movedim(-1, axis))
        else:
            start = start.copy_(values[..., 0] if axis is None else values.movedim(-1, axis))
        try:
            return self._replay(start).reshape(self._shape)
        except (RuntimeError, IndexError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise self._not_linear() from error

    def _run(self, values: Tensor, axis: int | None) -> Tensor:
        """Map values in the shape of `_values` to (output's rows, C)."""
        return as_rows(self._replayed(values, self._units), axis)

    def _offset(self, axis: int | None) -> Tensor:
        return as_rows(self._at_zero, axis)

    def _response(self, values: Tensor, axis: int | None) -> Tensor:
        return self._run(values, axis) - self._offset(axis)

    @cached_property
    def _at_zero(self) -> Tensor:
        """What the steps add. That is mostly nothing, which then takes no memory."""
        offset = self._replayed(self._values.new_zeros(1, self._values.shape[1]), self._units)
        return offset if self._traced or offset.count_nonzero() else offset.new_zeros(()).expand_as(offset)

    def _random(self, rows: int, columns: int, seed: int) -> Tensor:
        """Return fixed values between 1 and 2."""
        values = 1 + torch.rand(rows, columns, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        return values.to(self._replay.dtype).to(self._output.device)

    def _read_outputs(self, unmeasured: Head, axis: int | None) -> Head | None:
        """Describe the steps as if the classes lay along `axis`, or return None if they cannot.

        All units are sent the same values, and then those times their numbers from 1. If an output answers 0.4 and
        then 1.2, it reads the third unit. The first answers, compared between outputs, are their factors.
        """
        base, count = self._random(self._inputs, 1, seed=0), self._values.shape[1]
        numbers = torch.arange(1, count + 1, dtype=base.dtype, device=base.device)
        flat, numbered = self._response(base.repeat(1, count), axis), self._response(base * numbers, axis)
        sizes = flat.nan_to_num(0, 0, 0).abs()
        columns, whole = sizes.amax(0).nonzero()[:, 0], bool(sizes.amax(0).all())
        if not len(columns) or not (whole or len(flat) <= self._inputs):
            return None
        row = sizes[:, columns].amin(1).argmax()
        units, scale = (numbered[row] / flat[row])[columns].round() - 1, torch.ones_like(flat[row])
        scale[columns] = flat[row, columns] / flat[row, sizes[row].argmax()]
        if not ((units >= 0) & (units < count)).all() or len(units.unique()) < len(units):
            return None
        chosen = tuple(units.long().tolist())
        part = unmeasured.parts[0]._replace(
            units=None if chosen == tuple(range(count)) else chosen, columns=None if whole else tuple(columns.tolist())
        )
        factors = None if (scale - 1).abs().max() < self._tolerance / 10 else tuple(scale.tolist())
        return replace(unmeasured, parts=(part,), axis=axis, outputs=len(scale), scale=factors)

    def _own(self, head: Head, values: Tensor) -> Tensor:
        """Keep the part's columns of (rows, C)."""
        return values if head.parts[0].columns is None else values[:, list(head.parts[0].columns)]

    def _push(self, head: Head, columns: Tensor) -> Tensor:
        """Apply P to (layer's rows, k). Each replay carries one column through each of the part's outputs."""
        part, pushed = head.parts[0], []
        count, offset = len(part.columns or range(head.outputs)), self._offset(head.axis)
        for some in columns.to(self._replay.dtype).split(count, dim=1):
            own = list(part.columns[: some.shape[1]]) if part.columns else slice(some.shape[1])
            values = F.pad(some, (0, count - some.shape[1])) * _BOOST
            response = as_rows(self._replayed(values, part.units), head.axis)[:, own] - offset[:, own]
            response /= _BOOST * response.new_tensor([head.scale])[:, own] if head.scale else _BOOST
            pushed.append(response.to(columns.dtype))
        return torch.cat(pushed, dim=1)

    def _pushed_offset(self, head: Head) -> Tensor:
        """Return the size of the offset that one pushed column was rounded with, as (output's rows, 1)."""
        return self._own(head, self._offset(head.axis))[:, :1].abs() / _BOOST

    def _pushed_features(self, head: Head, source: Tensor) -> Tensor:
        """Return φ, from a few channels' patches at a time."""
        window, rows = self._call.window, torch.arange(self._inputs, device=source.device)
        parts = (window.patches(some, rows) if window else some for some in source.split(head.outputs, dim=1))
        return torch.cat([self._push(head, some) for some in parts], dim=1)

    def _is_linear(self, head: Head, size: float) -> bool:
        """Check that a random step away from the layer's real output has the effect that P and the scale predict."""
        output, units = self._values.to(self._replay.dtype).nan_to_num(0, 0, 0), head.parts[0].units
        by_row = self._random(self._inputs, 1, seed=1) - 1.5
        by_unit = (self._random(1, output.shape[1], seed=2) - 1.5) * 8 * size * (1 + output.abs().median())
        by_output = by_unit if units == self._units or units is None else by_unit[:, list(units)]
        rows = sampled(len(self._offset(head.axis)), _CHECKED_ROWS)
        scale = 1.0 if head.scale is None else self._own(head, by_output.new_tensor([head.scale]))
        expected = self._push(head, by_row)[rows] * by_output * scale
        before, after = (self._own(head, self._run(v, head.axis)[rows]) for v in (output, output + by_row * by_unit))
        rounding = before.abs() + self._own(head, self._offset(head.axis)[rows]).abs() * (1 + by_output.abs())
        return self._agree(after - before, expected, rounding)

    def _route(self, head: Head) -> str:
        values, offset = self._random(self._inputs, 1, seed=3), self._pushed_offset(head)
        pushed, gain = self._push(head, values), self.gain(head)
        if len(pushed) == self._inputs and self._agree(pushed, gain * values, offset):
            return SAME
        return SELECTED if self._agree(pushed, gain * values[self._selection(head)], offset) else MIXED

    def _selection(self, head: Head) -> Tensor:
        """Return the position that each output would read if it read one."""
        return self._located(head, self._output.new_ones(self._inputs, 1, dtype=self._replay.dtype))[0][:, 0]

    def _located(self, head: Head, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Return which position of each group an output reads, if it reads just one, and with what weight.

        `groups` is (layer's rows, k) of zeros and ones. Say that an output is 0.25 times position 2051, whose digits
        are 2 and 3. Pushing ones through the steps gives it 0.25, the weight. Pushing each position's high digit gives
        0.5 and its low digit 0.75, which are 2 and 3 times the weight. An output that reads several positions of a
        group gets a meaningless one, so callers check the result.
        """
        numbers = torch.arange(self._inputs, device=groups.device)[:, None]
        columns = torch.cat([groups, groups * (numbers % _BASE), groups * (numbers // _BASE)], dim=1)
        weights, *weighted_digits = self._push(head, columns).chunk(3, dim=1)
        low, high = ((digit / weights).nan_to_num_(0, 0, 0).round_().int() for digit in weighted_digits)
        return low.add_(high, alpha=_BASE).clamp_(0, self._inputs - 1).long(), weights.contiguous()

    def _agree(self, found: Tensor, expected: Tensor, magnitude: Tensor) -> bool:
        """Compare up to the rounding of terms of size `magnitude`. Rows that a NaN input spoilt are left out."""
        if not self._result.sum(dtype=torch.float32).isfinite():
            rows = magnitude.isfinite().all(1)
            found, expected, magnitude = found[rows], expected[rows], magnitude[rows]
        if not len(found):
            return True
        allowed = self._tolerance * expected.abs().amax(0) + 1e3 * torch.finfo(found.dtype).eps * magnitude
        return bool((allowed.isfinite() & ((found - expected).abs() <= allowed)).all())

    def _gives_result(self, head: Head) -> bool:
        """Check that the replayed steps, followed by the link, give what the model returned."""
        some = sampled(len(self._offset(head.axis)), _CHECKED_ROWS)
        logits = self._run(self._values, head.axis)[some]
        result = as_rows(self._result, head.axis)[some].to(logits.dtype)
        rows = logits.isfinite().all(1)
        if not rows.any():
            return True
        logits, result = logits[rows], result[rows]
        coarsest = max(torch.finfo(tensor.dtype).eps for tensor in (self._output, self._result))
        size = logits.abs().max() + self._offset(head.axis)[some][rows].abs().max()
        if head.link is not None:
            link, logs = _LINKS[head.link]
            logits, result, size = link(logits), result.exp() if logs else result, 1 + size / 4
        return bool(((logits - result).abs() <= max(4 * coarsest, 1e-4) * size).all())

    def _sparse_map(self, head: Head, width: int) -> tuple[Tensor, Tensor] | None:
        """Recover a P that mixes only nearby positions, as upsampling does, from a few replays.

        Positions are coloured like a tiling, which grows until no output reads two positions of one colour. Along a
        line coloured 0 1 0 1, linear upsampling reads one 0 and one 1, and `_located` can tell which.
        """
        numbers, positions = torch.arange(self._inputs, device=self._output.device), self._positions
        probe = self._random(self._inputs, 1, seed=4)
        expected = self._push(head, probe)
        for period in (2, 4, 8):
            colours = torch.zeros_like(numbers)
            for coordinate, size in zip(torch.unravel_index(numbers, positions)[1:], positions[1:], strict=True):
                colours = colours * min(period, size) + coordinate % period
            indicators = F.one_hot(colours).to(probe.dtype)
            if indicators.shape[1] > width:
                break
            index, weights = self._located(head, indicators)
            found = F.embedding_bag(index, probe, per_sample_weights=weights, mode="sum")
            if self._agree(found, expected, self._pushed_offset(head)):
                return index, weights
        return None

    def _not_linear(self) -> Unexplained:
        steps = ", ".join(self.names[:8]) + (", ..." if len(self.names) > 8 else "")
        return Unexplained(
            f"the steps after it ({steps}) are not linear, or mix its units, or do not end in one softmax or sigmoid"
        )
