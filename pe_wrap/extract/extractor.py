"""Runs each model once on a batch, and reads what its heads saw."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..base.nested import children, plain
from ..base.rows import Layout, as_rows, sampled
from ..base.settings import CPU, at_least_float32, without_autocast
from ..base.table import LayerInput, MemberFeatures, Tapped
from ..data.calls import Call
from ..data.language import DECODER_MASK
from .head import Head
from .hooks import ATTENTION_MASK, FeatureHook, Inputs
from .model import WRAP_REMEDY, Chained, WrappedModel
from .operations import OWN
from .outputs import VARIANCE_FORMS, Unexplained, follow, mean_and_noise
from .recorder import Recorder, Wanted
from .transform import OutputTransform


class ModelExtractor:
    """What is settled about one source: how it is called, and where its heads and taps are.

    It holds for as long as the model holds the same tensors. Unless `tapped`, it skips what only novelty needs.
    """

    def __init__(self, source: WrappedModel, heads: Sequence[Head], hooked: bool, backbone_only: bool = False) -> None:
        self.source, self.heads, self._hooked, self._like = source, heads, hooked, source.first_weight
        layers = [layer for head in heads for layer in head.layers]
        hooks = [tap for head in heads for tap in head.hooks if hooked]
        self._module = source.model.get_submodule("backbone") if backbone_only else source.model
        if backbone_only:  # A computed weight is known by how many of its shape came before it, there too.
            layers, hooks = (
                [one for one in layers if one.shape],
                [one for one in hooks if not one.weight.startswith(OWN)],
            )
        self._wanted = Wanted(source.model, layers, hooks)

    def run(self, call: Call) -> tuple[Any, Recorder]:
        """Return the model's output, and the tape of its pass."""
        return self.source.call(call, self.heads[0].input_options, self._tape, self._module, self._like)

    def run_after(self, shared: Any, before: Recorder) -> tuple[Any, Recorder]:
        """Do the same from the result of running the backbone."""
        assert isinstance(self._module, Chained)
        with Recorder(self._wanted, self.heads[0].padding, before.hooks.inputs) as tape:
            tape.counts.update(before.counts)
            tape.hooks.sights.update(before.hooks.sights)
            return self._module.finish(shared), tape

    def features(self, output: Any, tape: Recorder, head: Head) -> MemberFeatures:
        """Return what one of its heads saw."""
        try:
            found = read(self.source, output, tape, head)
        except Unexplained as error:
            raise ValueError(
                f"{self.source.label}: on this batch the head {head.name!r} does not explain the output: {error}. "
                + WRAP_REMEDY
            ) from None
        positions, padding = found.layout.positions, head.padding
        if self._hooked and head.hooks:
            found = found._replace(activations=tuple([self._layer(tape, tap, positions) for tap in head.hooks]))
        if padding and padding.of_outputs and (real := padding.real(tape.hooks.inputs, positions[1])) is not None:
            found = found._replace(
                real=real.flatten().to(found.logits.device), masked=padding.input in (ATTENTION_MASK, DECODER_MASK)
            )
        return found

    def no_rows(self, head: Head) -> MemberFeatures:
        """Return the features of an empty batch, on which many models fail."""
        mean, width = self._like.new_empty(0, head.outputs), head.width(self.source.model) - head.has_bias
        return MemberFeatures(
            logits=mean,
            layout=Layout((0,), head.axis, head.arranged),
            parts=(LayerInput(mean.new_empty(0, width), head.has_bias),),
            variance=None if self.source.variance is None else mean,
            activations=tuple((mean.new_empty(0, tap.size), None) for tap in head.hooks),
        )

    def _tape(self, fed: Call) -> Recorder:
        padding = self.heads[0].padding
        return Recorder(self._wanted, padding, self.source.signature.named(fed) if self._hooked or padding else None)

    def _layer(self, tape: Recorder, tap: FeatureHook, positions: tuple[int, ...]) -> Tapped:
        if (found := tape.hooks.arranged(tap, positions)) is None:
            raise ValueError(
                f"{self.source.label}: novelty reads the layer {tap.layer!r}, which on this batch did not run, or did "
                "not have one row for each row of the output. Check that the inputs have their batch axis, as x[None] "
                "gives it to one row. If they do, fit again with other novelty_layers=, or () for none."
            )
        return found


class Extractor:
    """Those of all members. Members of one source follow each other."""

    def __init__(self, sources: Sequence[WrappedModel], heads: Sequence[Head], hooked: bool) -> None:
        groups = groupby(zip(sources, heads, strict=True), key=lambda member: member[0])
        self._plans = [ModelExtractor(source, [head for _, head in members], hooked) for source, members in groups]
        self._backbone = (
            None if sources[0].backbone is None else ModelExtractor(sources[0], heads, hooked, backbone_only=True)
        )
        self.sources, self._hooked = sources, hooked
        self._skips_empty = heads[0].ndim <= 2 and not heads[0].traced_routes

    def __call__(self, call: Call) -> list[MemberFeatures]:
        """Return what each member's head saw."""
        if self._skips_empty and call.is_empty():
            return [plan.no_rows(head) for plan in self._plans for head in plan.heads]
        found, shared = list[MemberFeatures](), self._backbone and self._backbone.run(call)
        for plan in self._plans:
            output, tape = plan.run_after(*shared) if shared else plan.run(call)
            found += [plan.features(output, tape, head) for head in plan.heads]
            if self._hooked and plan is self._plans[0]:
                found[0] = found[0]._replace(missing=_missing(tape.hooks.inputs, found[0].layout.positions[0]))
        for source, own in zip(self.sources, found, strict=True):
            if own.layout.positions != found[0].layout.positions or own.logits.shape[1] != found[0].logits.shape[1]:
                shapes = [one.layout.shape(one.logits.shape[1]) for one in (own, found[0])]
                raise ValueError(
                    f"{source.label} gives outputs of shape {shapes[0]}, but member 0 gives {shapes[1]}. "
                    "All members must predict the same outputs."
                )
        return found


def _missing(inputs: Inputs, examples: int) -> Tensor | None:
    """Tell whose inputs hold NaN. A sum of squares is NaN just then, and is ten times as fast as testing each entry."""
    floats = [t for t in inputs.values() if t.is_floating_point() and t.layout == torch.strided and t.ndim]
    floats = [t if t.ndim > 1 else t[:, None] for t in floats if t.shape[0] == examples]
    norms = [torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.ndim))) for tensor in floats]
    return reduce(torch.add, norms).isnan() if norms else None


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
