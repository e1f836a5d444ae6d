"""The steps between a layer of a head and the model's output, treated as a linear map.

The posterior's formulas hold if those steps are affine, and factor into a matrix P over positions and a fixed factor on
each output. Then φ is P applied to the layer's input. Take a head on two tokens, with `(head(x) / 4).mean(1)`:

    output = P (x Wᵀ + b) = (P x) Wᵀ + (P 1) b,   where P = [1/8, 1/8]

So φ is P x, and its column for the bias is not 1 but the *gain* P 1, here 1/4. Everything is measured by replaying the
steps on chosen values, so no step needs to be known by name.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.memory import CHUNK_ENTRIES
from ..base.nested import plain
from ..base.rows import ALL, Layout, as_rows, sampled
from ..base.settings import at_least_float32, widest
from ..base.table import MIXED, SAME, SELECTED, LayerInput, MemberFeatures
from .head import Head, Part
from .outputs import Unexplained
from .recorder import Recorder

_DENSE_ENTRIES = 16 * CHUNK_ENTRIES
"""Above this size, φ is kept as a sparse P and the layer's input, and is formed a chunk at a time."""
_CHECKED_ROWS = 2**16
_BOOST = 2.0**20
"""The factor on values that are sent through the steps, whose offset would otherwise swallow their digits."""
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

    `measure` describes them on the first rows. On any later batch `features` checks that description, and applies P.
    A `head` here is always such a description, with this part alone.
    """

    def __init__(
        self,
        recorder: Recorder,
        part: Part,
        result: Tensor,
        shape: torch.Size,
        traced: bool = False,
        precise: bool = True,
    ) -> None:
        """If `precise`, the steps are replayed in float64, and otherwise in the model's own precision."""
        layer = recorder.caught[part.layer]
        self.device = layer.output.device
        self.dtype = widest(self.device) if precise else at_least_float32(result.dtype)
        replay = recorder.steps.replay(layer, result, self.dtype)
        if replay is None:
            raise Unexplained("the output is not computed from it")
        self._replay = replay
        self.names = replay.names
        self.positions = Layout.of(layer.output, layer.call.axis).positions
        self.layer_rows = math.prod(self.positions)
        self._call, self._output = layer.call, layer.output
        self._result, self._shape = plain(result).reshape(shape).to(self.device), shape
        self._is_output = recorder.steps.is_output(layer, result)
        self._traced = traced
        self._tolerance = 1e-7 if self.dtype == torch.float64 else 1e-3
        # Once the units are known, a replay costs what they cost, however many the layer has.
        self._units = part.units
        values = as_rows(layer.output, layer.call.axis)
        self._values = values if part.units is None else values[:, list(part.units)]

    def measure(self, unmeasured: Head) -> Head | None:
        """Find the output's axis of classes, the unit and factor behind each class, and the link.

        Return None if the layer has no effect on the output.
        """
        if not self._response(self.random(self.layer_rows, self._values.shape[1], seed=0), axis=None).any():
            return None
        for axis in self._class_axes():
            head = self._match_units(unmeasured, axis)
            # The large step shows a clamp or a ReLU that is inactive on this batch.
            if head is not None and self._is_linear(head, size=1.0) and self._is_linear(head, size=1e6):
                break
        else:
            raise self._not_linear()
        for link in (None, *_LINKS):
            if self._gives_result(replace(head, link=link)):
                return replace(head, link=link, plain=self._is_output)
        raise self._not_linear()

    def features(self, head: Head, route: str | None = None) -> MemberFeatures:
        """Return the batch's features, after checking that the steps are as `measure` found them.

        While a graph is traced no values can be read. Then `route` gives the outcome on an example.
        """
        if route is None and self._result.numel() > 0:
            self._check(head)
            route = PositionMap(self, head).route()
        dtype = at_least_float32(self._output.dtype)
        logits = self._run(self._values, head.axis).to(dtype) if head.link else as_rows(self._result, head.axis)
        inputs = LayerInput(self._call.features.flatten(0, -2).to(dtype), head.has_bias, window=self._call.window)
        if route is None:  # The batch is empty.
            inputs = LayerInput(inputs.places.new_zeros(0, inputs.width - head.has_bias), head.has_bias)
        else:
            inputs = self._mapped(inputs, head, route, logits)
        return MemberFeatures(logits, Layout.of(self._result, head.axis), (inputs,))

    @property
    def adds_nothing(self) -> bool:
        """Whether the steps map zeros to zeros."""
        return not self._at_zero.any()

    def replayed(self, values: Tensor, units: tuple[int, ...] | None) -> Tensor:
        """Run the steps on (layer's rows, units), with zeros in any other units."""
        # The original's memory layout is kept, because a later `view` may rely on it.
        start, axis = torch.empty_like(self._output, dtype=self.dtype), self._call.axis
        values = values.to(self.dtype).expand(self.layer_rows, -1).reshape(*self.positions, values.shape[1])
        if units is not None:
            assert axis is not None
            index = torch.tensor(units, device=self.device)
            # Memory that is never touched costs nothing, and `measure` has shown that no other unit is read.
            if not self._traced and self._units is not None and 16 * len(units) < start.shape[axis]:
                start.movedim(axis, -1)[..., index] = values
            else:
                all_units = values.new_zeros(*self.positions, start.shape[axis]).index_copy(-1, index, values)
                start = start.copy_(all_units.movedim(-1, axis))
        else:
            start = start.copy_(values[..., 0] if axis is None else values.movedim(-1, axis))
        try:
            return self._replay(start).reshape(self._shape)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            raise self._not_linear() from error

    def offset(self, axis: int | None) -> Tensor:
        """Return what the steps add, as (output's rows, C) with the classes from this `axis`."""
        return as_rows(self._at_zero, axis)

    def random(self, rows: int, columns: int, seed: int) -> Tensor:
        """Return fixed values between 1 and 2."""
        values = 1 + torch.rand(rows, columns, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        return values.to(self.dtype).to(self.device)

    def agree(self, found: Tensor, expected: Tensor, magnitude: Tensor) -> bool:
        """Compare up to the rounding of terms of size `magnitude`. Rows that a NaN input spoilt are left out."""
        if not self._result.sum(dtype=torch.float32).isfinite():
            rows = magnitude.isfinite().all(1)
            found, expected, magnitude = found[rows], expected[rows], magnitude[rows]
        if not len(found):
            return True
        allowed = self._tolerance * expected.abs().amax(0) + 1e3 * torch.finfo(found.dtype).eps * magnitude
        return bool((allowed.isfinite() & ((found - expected).abs() <= allowed)).all())

    @cached_property
    def _at_zero(self) -> Tensor:
        """What the steps add. That is mostly nothing, which then takes no memory."""
        offset = self.replayed(self._values.new_zeros(1, self._values.shape[1]), self._units)
        return offset if self._traced or offset.count_nonzero() else offset.new_zeros(()).expand_as(offset)

    def _run(self, values: Tensor, axis: int | None) -> Tensor:
        """Map values in the shape of `_values` to (output's rows, C)."""
        return as_rows(self.replayed(values, self._units), axis)

    def _response(self, values: Tensor, axis: int | None) -> Tensor:
        return self._run(values, axis) - self.offset(axis)

    def _class_axes(self) -> list[int | None]:
        """List where the classes may lie: the layer's own axis first, then others, those of length 1, and none."""
        last = len(self._shape) - 1
        preferred = (self._call.axis or -1) % len(self._shape)
        order = sorted(range(1, last + 1), key=lambda axis: (self._shape[axis] == 1, axis != preferred))
        return [*(-1 if axis == last else axis for axis in order), None]

    def _match_units(self, unmeasured: Head, axis: int | None) -> Head | None:
        """Describe the steps as if the classes lay along `axis`, or return None if they cannot.

        All units are sent the same values, and then those times their numbers from 1. If an output answers 0.4 and
        then 1.2, it reads the third unit. The first answers, compared between outputs, are their factors.
        """
        count = self._values.shape[1]
        base = self.random(self.layer_rows, 1, seed=0)
        same = self._response(base.repeat(1, count), axis)
        numbered = self._response(base * torch.arange(1, count + 1, dtype=self.dtype, device=self.device), axis)

        sizes = same.nan_to_num(0, 0, 0).abs()
        columns = sizes.amax(0).nonzero()[:, 0]
        moves_all = len(columns) == sizes.shape[1]
        if not len(columns) or not (moves_all or len(same) <= self.layer_rows):
            return None
        row = sizes[:, columns].amin(1).argmax()  # The one whose answers are clearest.
        units = (numbered[row] / same[row])[columns].round() - 1
        if not ((units >= 0) & (units < count)).all() or len(units.unique()) < len(units):
            return None
        scale = torch.ones_like(same[row])
        scale[columns] = same[row, columns] / same[row, sizes[row].argmax()]

        chosen = tuple(units.long().tolist())
        part = unmeasured.parts[0]._replace(
            units=None if chosen == tuple(range(count)) else chosen,
            columns=None if moves_all else tuple(columns.tolist()),
        )
        factors = None if (scale - 1).abs().max() < self._tolerance / 10 else tuple(scale.tolist())
        return replace(unmeasured, parts=(part,), axis=axis, outputs=len(scale), scale=factors)

    def _check(self, head: Head) -> None:
        if not self._is_linear(head, size=1.0) or not self._gives_result(head):
            raise self._not_linear()
        if self._at_zero.sum().isinf() and self._values.isfinite().all():
            raise Unexplained("a mask of infinities is added to its output")
        if head.plain:
            raise Unexplained("steps follow it that did not when it was fitted. If the model has changed, fit again")

    def _is_linear(self, head: Head, size: float) -> bool:
        """Check that a random step away from the layer's real output has the effect that P and the scale predict."""
        output = self._values.to(self.dtype).nan_to_num(0, 0, 0)
        by_row = self.random(self.layer_rows, 1, seed=1) - 1.5
        by_unit = (self.random(1, output.shape[1], seed=2) - 1.5) * 8 * size * (1 + output.abs().median())
        units = head.parts[0].units
        by_output = by_unit if units == self._units or units is None else by_unit[:, list(units)]
        scale = 1.0 if head.scale is None else _own_columns(head, by_output.new_tensor([head.scale]))

        rows = sampled(len(self.offset(head.axis)), _CHECKED_ROWS)
        expected = PositionMap(self, head)(by_row)[rows] * by_output * scale
        before = _own_columns(head, self._run(output, head.axis)[rows])
        after = _own_columns(head, self._run(output + by_row * by_unit, head.axis)[rows])
        rounding = before.abs() + _own_columns(head, self.offset(head.axis)[rows]).abs() * (1 + by_output.abs())
        return self.agree(after - before, expected, rounding)

    def _gives_result(self, head: Head) -> bool:
        """Check that the replayed steps, followed by the link, give what the model returned."""
        rows = sampled(len(self.offset(head.axis)), _CHECKED_ROWS)
        logits = self._run(self._values, head.axis)[rows]
        result = as_rows(self._result, head.axis)[rows].to(logits.dtype)
        finite = logits.isfinite().all(1)
        if not finite.any():
            return True
        found, result = logits[finite], result[finite]
        size = found.abs().max() + self.offset(head.axis)[rows][finite].abs().max()
        if head.link is not None:
            link, returns_logs = _LINKS[head.link]
            found = link(found)
            result = result.exp() if returns_logs else result
            size = 1 + size / 4  # No link is steeper than 1/4.
        coarsest = max(torch.finfo(tensor.dtype).eps for tensor in (self._output, self._result))
        return bool(((found - result).abs() <= max(4 * coarsest, 1e-4) * size).all())

    def _mapped(self, inputs: LayerInput, head: Head, route: str, logits: Tensor) -> LayerInput:
        """Apply P to the layer's input. Where the result would be large, return the input with a sparse P instead."""
        position_map, dtype = PositionMap(self, head), inputs.places.dtype
        is_large = not self._traced and len(logits) * inputs.width > _DENSE_ENTRIES
        gain = position_map.gain().to(dtype)
        inputs = inputs._replace(gain=gain if head.has_bias else None, route=route)
        if route == SAME:
            index, weights = torch.arange(logits.shape[0], device=logits.device)[:, None], gain
        elif route == SELECTED:
            index, weights = position_map.selection()[:, None], gain
        elif is_large and (sparse := position_map.sparse(most=inputs.width)):
            index, weights = sparse
        else:
            return inputs._replace(places=position_map.of_inputs(inputs), window=None)
        inputs = inputs._replace(mixing=(index, weights.to(dtype)))
        return inputs if is_large else inputs._replace(places=inputs.values(ALL, logits), window=None, mixing=None)

    def _not_linear(self) -> Unexplained:
        steps = ", ".join(self.names[:8]) + (", ..." if len(self.names) > 8 else "")
        logs = " (wrap it without the exp, give it the logs of the targets, and apply exp to its quantiles)"
        return Unexplained(
            f"the steps after it ({steps}) are not linear, or mix its units, or do not end in one softmax or sigmoid"
            + logs * any(name.rstrip("_") in ("exp", "expm1") for name in self.names)
        )


class PositionMap:
    """P, of shape (output's rows, layer's rows). It is never formed: a replay multiplies columns by it.

    Its *route* says how many replays φ needs. For a head on the tokens a, b and c:

        steps        P                  route     φ
        z / 2        diag(1/2)          SAME      each token's input, times its gain: no replay
        z[:, -1]     [0, 0, 1]          SELECTED  c's input, times the gain: a few replays, to find c
        z.mean(1)    [1/3, 1/3, 1/3]    MIXED     P x: one replay for every C features
    """

    def __init__(self, transform: OutputTransform, head: Head) -> None:
        self._transform = transform
        self._head = head

    def __call__(self, columns: Tensor) -> Tensor:
        """Multiply (layer's rows, k) by P. Each replay carries one column through each of the part's outputs."""
        transform, head, part = self._transform, self._head, self._head.parts[0]
        count = len(part.columns or range(head.outputs))
        offset = transform.offset(head.axis)
        products = []
        for some in columns.to(transform.dtype).split(count, dim=1):
            used = list(part.columns[: some.shape[1]]) if part.columns else slice(some.shape[1])
            values = F.pad(some, (0, count - some.shape[1])) * _BOOST
            response = as_rows(transform.replayed(values, part.units), head.axis)[:, used] - offset[:, used]
            response /= _BOOST * response.new_tensor([head.scale])[:, used] if head.scale else _BOOST
            products.append(response.to(columns.dtype))
        return torch.cat(products, dim=1)

    def gain(self) -> Tensor:
        """Return (output's rows, 1): the sum of each row of P."""
        return self(self._ones())

    def route(self) -> str:
        """Find the simplest route that gives the right product with a random column."""
        column = self._transform.random(self._transform.layer_rows, 1, seed=3)
        product, gain = self(column), self.gain()
        if len(product) == len(column) and self._agree(product, gain * column):
            return SAME
        return SELECTED if self._agree(product, gain * column[self.selection()]) else MIXED

    def selection(self) -> Tensor:
        """Return (output's rows,): the position that each would read if it read one."""
        index, _ = self._locate(self._ones())
        return index[:, 0]

    def of_inputs(self, inputs: LayerInput) -> Tensor:
        """Return P x, from a few channels at a time. A convolution's x has its patches."""
        rows = torch.arange(self._transform.layer_rows, device=inputs.places.device)
        products = []
        for channels in inputs.places.split(self._head.outputs, dim=1):
            products.append(self(inputs.window.patches(channels, rows) if inputs.window else channels))
        return torch.cat(products, dim=1)

    def sparse(self, most: int) -> tuple[Tensor, Tensor] | None:
        """Return each row's indices and weights, if P mixes at `most` so many nearby positions, as upsampling does.

        Positions are coloured like a tiling, which grows until no output reads two positions of one colour. Along a
        line coloured 0 1 0 1, linear upsampling reads one 0 and one 1, and `_locate` can tell which.
        """
        transform = self._transform
        numbers = torch.arange(transform.layer_rows, device=transform.device)
        column = transform.random(transform.layer_rows, 1, seed=4)
        expected = self(column)
        for period in (2, 4, 8):
            colours = _tiling(numbers, transform.positions, period)
            groups = F.one_hot(colours).to(column.dtype)
            if groups.shape[1] > most:
                break
            index, weights = self._locate(groups)
            if self._agree(F.embedding_bag(index, column, per_sample_weights=weights, mode="sum"), expected):
                return index, weights
        return None

    def _locate(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Return which position of each group an output reads, if it reads just one, and with what weight.

        `groups` is (layer's rows, k) of zeros and ones. If each position held its own number, an output would be its
        weight times the number that it reads. Rounding would spoil a large number, so its two digits go separately.
        For an output that is 0.25 times position 2051 = 2 × 1024 + 3:

            each position holds    the output is    divided by the weight
            1                      0.25             (the weight)
            its low digit          0.75             3
            its high digit         0.5              2

        An output that reads several positions of a group gets a meaningless one, so callers check the result.
        """
        count = self._transform.layer_rows
        numbers = torch.arange(count, device=groups.device)[:, None]
        columns = torch.cat([groups, groups * (numbers % _BASE), groups * (numbers // _BASE)], dim=1)
        weights, *weighted_digits = self(columns).chunk(3, dim=1)
        low, high = ((digit / weights).nan_to_num_(0, 0, 0).round_().int() for digit in weighted_digits)
        index = low.add_(high, alpha=_BASE).clamp_(0, count - 1)
        return index.long(), weights.contiguous()

    def _ones(self) -> Tensor:
        return torch.ones(self._transform.layer_rows, 1, dtype=self._transform.dtype, device=self._transform.device)

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        """Compare two products with one column, which were rounded along with the first output's offset."""
        offset = _own_columns(self._head, self._transform.offset(self._head.axis))[:, :1]
        return self._transform.agree(found, expected, offset.abs() / _BOOST)


def _own_columns(head: Head, values: Tensor) -> Tensor:
    """Keep those columns of (rows, C) that the head's only part gives."""
    columns = head.parts[0].columns
    return values if columns is None else values[:, list(columns)]


def _tiling(numbers: Tensor, positions: tuple[int, ...], period: int) -> Tensor:
    """Colour flat positions so that the colours repeat with this `period` along each axis but that of the examples."""
    colours = torch.zeros_like(numbers)
    for coordinate, size in zip(torch.unravel_index(numbers, positions)[1:], positions[1:], strict=True):
        colours = colours * min(period, size) + coordinate % period
    return colours
