"""Turns a recorded pass into what one member's head saw."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base.nested import children, plain
from ..base.precision import CPU, at_least_float32, without_autocast
from ..base.rows import Layout, as_rows, sampled
from ..base.table import LayerInput, MemberFeatures
from .head import Head
from .model import WrappedModel
from .outputs import VARIANCE_FORMS, Unexplained, follow, mean_and_noise
from .recorder import Recorder
from .transform import OutputTransform

_PRECISE_ENTRIES = 2**22
"""Larger outputs are first replayed in float32, which takes half the memory."""


def read(source: WrappedModel, output: Any, tape: Recorder, head: Head) -> MemberFeatures:
    """Return the features, or raise `Unexplained`."""
    for part in head.parts:
        if (calls := tape.calls(part.layer)) != part.layer.calls:
            if part.layer.shape:
                raise source.changed()
            raise Unexplained(f"it is called {calls} times in one pass")
    if head.stored is not None and not head.traced_routes:
        computed, change = any(part.layer.marks for part in head.parts), theta_of(tape, head) - head.stored
        if not (change.norm(dim=1) <= 0.02 * computed * head.stored.norm(dim=1)).all():
            raise source.changed()
    if source.variance is None and (found := _passed_on(output, tape, head)):
        return found
    result, noise = main_output(source, output, tape, head)
    shape = shape_of(result, head)
    usual = len(shape) == head.ndim and (head.axis is None or shape[head.axis] == head.outputs)
    if not usual and not (head.plain and tape.is_output(head.parts[0].layer, result)):
        raise Unexplained(f"the output's shape {tuple(result.shape)} is not of the kind of the first batch's")
    with without_autocast(result.device):
        found = _rearranged(tape, head, result, shape) or _through_steps(tape, head, result, shape)
    found = found._replace(layout=found.layout._replace(arranged=head.arranged))
    if noise is None or source.variance is None:
        return found
    variance = VARIANCE_FORMS[source.variance](plain(noise).to(at_least_float32(noise.dtype)))
    return found._replace(variance=found.layout.rows(variance, head.outputs))


def theta_of(tape: Recorder, head: Head) -> Tensor:
    """Return the weights that the head's layers were given."""
    return head.assembled([tape.weights(part) for part in head.parts])


def shape_of(result: Tensor, head: Head) -> torch.Size:
    """Join the `arranged` axes, and put back the batch axis that a bare `squeeze()` drops from a single row."""
    shape, count = result.shape, len(head.arranged)
    shape = torch.Size([*shape[:-count], shape[-count:].numel()]) if count else shape
    return torch.Size([1] * (head.ndim - len(shape))) + shape


def main_output(source: WrappedModel, output: Any, tape: Recorder, head: Head) -> tuple[Tensor, Tensor | None]:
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


def _own_output(tape: Recorder, head: Head) -> MemberFeatures:
    root = tape.roots[head.parts[0].layer]
    inputs = LayerInput(as_rows(root.call.features, -1), head.has_bias, window=root.call.window)
    return MemberFeatures(as_rows(root.output, root.call.axis), Layout.of(root.output, root.call.axis), (inputs,))


def _passed_on(output: Any, tape: Recorder, head: Head) -> MemberFeatures | None:
    """Return the features if the steps' names show that they keep the layer's output. No value is read or replayed."""
    slot = head.slot
    if slot and isinstance(output, list | tuple) and slot.axis == 0 and len(output) == slot.members:
        output, slot = output[slot.number], None
    for key in head.path:
        output = (children(output) or {}).get(key)
    simple = head.is_whole_layer and not head.arranged and isinstance(output, Tensor)
    if not simple or not tape.only_passes_on(head.parts[0].layer, output, head.link, slot):
        return None
    found, shape = _own_output(tape, head), list(output.shape)
    if slot:
        del shape[slot.axis]
    if found.logits.shape[1] != head.outputs or found.layout.axis != (head.axis or -1) or len(shape) != head.ndim:
        return None
    if head.axis is None:  # The one unit's axis was squeezed out.
        return found._replace(layout=Layout(tuple(shape), None)) if tuple(shape) == found.layout.positions else None
    return found if tuple(shape) == found.layout.shape(head.outputs) else None


def _rearranged(tape: Recorder, head: Head, result: Tensor, shape: torch.Size) -> MemberFeatures | None:
    """Return the features if the result has the values of the layer's own output, however they were moved about."""
    if not head.is_whole_layer or head.link:
        return None
    found = _own_output(tape, head)
    if tape.is_output(head.parts[0].layer, result):
        return found
    result = plain(result).reshape(shape).to(found.logits.device)
    if head.traced_routes or (rows := as_rows(result, head.axis)).shape != found.logits.shape:
        return None
    same = ((rows == found.logits) | (rows.isnan() & found.logits.isnan())).all() & found.logits.any()
    return found._replace(layout=Layout.of(result, head.axis)) if same else None


def _through_steps(tape: Recorder, head: Head, result: Tensor, shape: torch.Size) -> MemberFeatures:
    routes: Sequence[str | None] = head.traced_routes or [None] * len(head.parts)
    parts = head.parts[-len(routes) :]  # Joined layers read the same features, so a graph needs only the last.
    *others, last = (
        _of_part(tape, replace(head, parts=(part,), plain=head.plain and route is None), result, shape, route)
        for part, route in zip(parts, routes, strict=True)
    )
    if not head.is_joined:
        return last._replace(parts=tuple(found.parts[0] for found in (*others, last)))
    for other in others:
        rows = sampled(len(last.logits), 1024)
        one, two = (found.phi(rows, torch.float64, CPU).nan_to_num() for found in (other, last))
        if one.shape != two.shape or (one - two).norm() > 1e-3 * two.norm():
            raise Unexplained("it joins heads that read different features, so wrap each in an ensemble of its own")
    return last


def _of_part(tape: Recorder, head: Head, result: Tensor, shape: torch.Size, route: str | None) -> MemberFeatures:
    """Replay the steps after a head's only part, in float64 unless that costs too much or a graph is being traced."""
    if route is not None:  # A runtime for exported graphs may lack the float64 version of a step.
        return OutputTransform(tape, head.parts[0], result, shape, traced=True, precise=False).features(head, route)
    if result.numel() > _PRECISE_ENTRIES:
        # An offset would swallow float32's digits, and a check that fails may have failed by rounding.
        with suppress(Unexplained):
            if (rough := OutputTransform(tape, head.parts[0], result, shape, precise=False)).adds_nothing:
                return rough.features(head)
    return OutputTransform(tape, head.parts[0], result, shape).features(head)
