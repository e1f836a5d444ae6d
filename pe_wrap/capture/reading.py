"""Turns a recorded pass into what one member's head saw."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base.features import HeadFeatures
from ..base.nested import plain
from ..base.precision import CPU, at_least_float32, without_autocast
from ..base.rows import Layout, as_rows, sampled
from .head import Head
from .outputs import VARIANCE_FORMS, Unexplained, follow, mean_and_noise
from .source import Source
from .tail import SAME, Tail
from .tape import Tape

_PRECISE_ENTRIES = 2**22
"""Larger outputs are first replayed in float32, which takes half the memory."""


def read(source: Source, output: Any, tape: Tape, head: Head, routes: Sequence[str] | None = None) -> HeadFeatures:
    """Return the features, or raise `Unexplained`. `routes` are for tracing; see `Tail.features`."""
    for part in head.parts:
        if (calls := tape.calls(part.layer)) != part.layer.calls:
            if part.layer.shape:
                raise source.changed()
            raise Unexplained(f"it is called {calls} times in one pass")
    if head.stored is not None and routes is None:
        computed, change = any(part.layer.marks for part in head.parts), theta_of(tape, head) - head.stored
        if not (change.norm(dim=1) <= 0.02 * computed * head.stored.norm(dim=1)).all():
            raise source.changed()
    result, noise = main_output(source, output, tape, head)
    shape = shape_of(result, head)
    usual = len(shape) == head.ndim and (head.axis is None or shape[head.axis] == head.outputs)
    if not usual and not (head.plain and tape.is_output(head.parts[0].layer, result)):
        raise Unexplained(f"the output's shape {tuple(result.shape)} is not of the kind of the first batch's")
    found = _unchanged(tape, head, result, shape, traced=routes is not None)
    if found is None:
        with without_autocast(result.device):
            found = _through_steps(tape, head, result, shape, routes)
    if head.arranged:
        found = replace(found, layout=found.layout._replace(arranged=head.arranged))
    if noise is None or source.variance is None:
        return found
    variance = VARIANCE_FORMS[source.variance](plain(noise).to(at_least_float32(noise.dtype)))
    return replace(found, variance=found.layout.rows(variance, head.outputs))


def theta_of(tape: Tape, head: Head) -> Tensor:
    """Return the weights that the head's layers were given."""
    return head.assembled([tape.weights(part) for part in head.parts])


def shape_of(result: Tensor, head: Head) -> torch.Size:
    """Join the `arranged` axes, and put back the batch axis that a bare `squeeze()` drops from a single row."""
    shape, count = result.shape, len(head.arranged)
    shape = torch.Size([*shape[:-count], shape[-count:].numel()]) if count else shape
    return torch.Size([1] * (head.ndim - len(shape))) + shape


def main_output(source: Source, output: Any, tape: Tape, head: Head) -> tuple[Tensor, Tensor | None]:
    """Return the tensor that the head must explain, and the predicted noise if `variance=` was given."""
    if source.variance is None and head.slot is None:
        return follow(output, head.path), None
    if isinstance(output, torch.distributions.Normal) and source.variance not in (None, "std"):
        raise ValueError(f'{source.label} returns a Normal, which holds a deviation. Pass variance="std".')
    axis = 1 if tape.roots[head.parts[0].layer].call.axis == 1 else -1
    with tape:  # Picking a member, and splitting means from variances, are further steps after the head.
        output = head.slot.pick(output) if head.slot else output
        if source.variance is None:
            return follow(output, head.path), None
        result, noise = mean_and_noise(output, head.path, axis)
    if noise.numel() != result.numel():
        raise Unexplained(f"the variances' shape {tuple(noise.shape)} is not the means' {tuple(result.shape)}")
    return result, noise


def _unchanged(tape: Tape, head: Head, result: Tensor, shape: torch.Size, traced: bool) -> HeadFeatures | None:
    """Return the features if the result is the layer's own output, however it was stacked or reshaped."""
    (part, *others), root = head.parts, tape.roots[head.parts[0].layer]
    if others or part.units or head.link or head.scale:
        return None
    mean, layout = as_rows(root.output, root.call.axis), Layout.of(root.output, root.call.axis)
    if not tape.is_output(part.layer, result):
        result = plain(result).reshape(shape).to(mean.device)
        if traced or not (_same(as_rows(result, head.axis), mean) and mean.any()):
            return None
        layout = Layout.of(result, head.axis)
    source, bias = as_rows(root.call.features, -1), head.has_bias
    return HeadFeatures(mean, None, layout, source, bias, window=root.call.window, has_bias=bias, routes=(SAME,))


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def _through_steps(
    tape: Tape, head: Head, result: Tensor, shape: torch.Size, routes: Sequence[str] | None
) -> HeadFeatures:
    traced = routes is not None
    alone = [replace(head, parts=(part,), plain=head.plain and not traced) for part in head.parts]
    *others, last = (_of_part(tape, own, result, shape, routes[k] if routes else None) for k, own in enumerate(alone))
    last = replace(last, routes=tuple(route for found in (*others, last) for route in found.routes))
    if not head.is_joined:
        return replace(last, before=tuple(others))
    for other in () if traced else others:
        one, two = (
            found.phi(sampled(len(last.mean), 1024), torch.float64, CPU).nan_to_num() for found in (other, last)
        )
        if one.shape != two.shape or (one - two).norm() > 1e-3 * two.norm():
            raise Unexplained("it joins heads that read different features, so wrap each in an ensemble of its own")
    return last


def _of_part(tape: Tape, head: Head, result: Tensor, shape: torch.Size, route: str | None) -> HeadFeatures:
    """Replay the steps after a head's only part, in float64 unless that costs too much or a graph is being traced."""
    if route is not None:  # A runtime for exported graphs may lack the float64 version of a step.
        return Tail(tape, head.parts[0], result, shape, traced=True, precise=False).features(head, route)
    if result.numel() > _PRECISE_ENTRIES:
        # An offset would swallow float32's digits, and a check that fails may have failed by rounding.
        with suppress(Unexplained):
            if (rough := Tail(tape, head.parts[0], result, shape, precise=False)).adds_nothing:
                return rough.features(head)
    return Tail(tape, head.parts[0], result, shape).features(head)
