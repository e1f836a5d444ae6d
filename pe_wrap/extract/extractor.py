"""Runs each model once on a batch, and a shared backbone once for all of them, and reads what each head saw."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.internals import is_plain_sequential
from ..base.memory import CHUNK_ENTRIES
from ..base.nested import children, plain
from ..base.rows import Layout, as_rows, sampled
from ..base.settings import CPU, at_least_float32, without_autocast
from ..base.table import FeatureTable, LayerInput, MemberFeatures, Pooled
from ..data.calls import Call
from .head import Head
from .hooks import Hooks, Inputs, JointSummaries, Summaries, by_row
from .huggingface.language import ATTENTION_MASK, DECODER_MASK
from .model import WRAP_REMEDY, Chained, WrappedModel
from .operations import OWN
from .outputs import VARIANCE_FORMS, Unexplained, follow, mean_and_noise
from .padded_side import check_padded_sides
from .recorder import CaughtLayer, PartlyWatched, Recorder, WatchList
from .transform import OutputTransform

_PRECISE_ENTRIES = 8 * CHUNK_ENTRIES
"""Larger outputs are first replayed in float32, which takes half the memory."""


class Extractor:
    """Maps a batch to each member's features. Members of one model follow each other.

    It holds for as long as the models hold the same tensors. Unless `hooked`, it skips what only novelty needs.
    """

    def __init__(self, sources: Sequence[WrappedModel], heads: Sequence[Head], hooked: bool) -> None:
        self.sources = sources
        self._heads = heads
        self._hooked = hooked
        groups = groupby(zip(sources, heads, strict=True), key=lambda member: member[0])
        self._models = [_ModelExtractor(wrapped, [head for _, head in own], hooked) for wrapped, own in groups]
        self._backbone = None
        if sources[0].backbone is not None:
            self._backbone = _ModelExtractor(sources[0], heads, hooked, backbone_only=True)
        is_traced = bool(heads[0].traced_routes)
        self._skips_empty = heads[0].ndim <= 2 and not is_traced
        padded = [model for model in self._models if model.wrapped.untried_sides and not is_traced]
        self._may_read_padding = [(model.wrapped, model.heads[0]) for model in padded]
        self._summarises_jointly = hooked and len(self._models) > 1 and not is_traced

    def __call__(self, call: Call) -> FeatureTable:
        """Return what the members saw."""
        if self._skips_empty and call.is_empty():
            return FeatureTable([model.no_rows(head) for model in self._models for head in model.heads])
        joint = JointSummaries() if self._summarises_jointly else None
        shared = self._backbone and self._backbone.run(call, None)
        members, summaries, norms = list[MemberFeatures](), list[Summaries](), None
        for model in self._models:
            done = model.run_after(shared, joint) if shared else model.run(call, joint)
            for head in model.heads:
                members.append(model.features(done, head))
                summaries.append(done.recorder.hooks.summaries)
            if self._hooked and model is self._models[0]:
                norms = _input_norms(done.recorder.hooks.inputs, members[0].layout.positions[0])
        if joint:
            joint.finish()
        for number, (wrapped, head) in enumerate(zip(self.sources, self._heads, strict=True)):
            if self._hooked and head.hooks:
                own = summaries[number] | shared.recorder.hooks.summaries if shared else summaries[number]
                activations = _activations(wrapped, head, own, members[number].layout.positions)
                members[number] = members[number]._replace(activations=activations)
            _check_same_outputs(wrapped, members[number], members[0])
        for wrapped, head in self._may_read_padding:
            check_padded_sides(wrapped, head, call)
        return FeatureTable(members, norms)


class _Pass(NamedTuple):
    """A finished forward pass."""

    output: Any
    recorder: Recorder


class _ModelExtractor:
    """What is settled about one model: how it is called, and where its heads and hooks are."""

    def __init__(self, wrapped: WrappedModel, heads: Sequence[Head], hooked: bool, backbone_only: bool = False) -> None:
        self.heads = heads
        self.wrapped = wrapped
        self._like = wrapped.first_weight
        self._padding = heads[0].padding
        self._reads_inputs = hooked or self._padding is not None
        self._module = wrapped.model
        layers = [layer for head in heads for layer in head.layers]
        hooks = [hook for head in heads for hook in head.hooks if hooked]
        if backbone_only:
            self._module = wrapped.model.get_submodule("backbone")
            # A computed weight is known by how many of its shape came before it, in the backbone too.
            layers = [layer for layer in layers if layer.shape]
            hooks = [hook for hook in hooks if not hook.weight.startswith(OWN)]
        self._watched = WatchList(wrapped.model, layers, hooks)
        self._partly_watched = None
        if isinstance(self._module, nn.Sequential) and not heads[0].traced_routes:
            self._partly_watched = PartlyWatched(self._module, self._watched)

    def run(self, call: Call, joint: JointSummaries | None) -> _Pass:
        """Run the model."""

        def recorder_for(fed: Call) -> Recorder:
            inputs = self.wrapped.signature.named(fed) if self._reads_inputs else {}
            return Recorder(self._watched, Hooks(self._watched.hooks, self._padding, inputs, joint))

        module = self._partly_watched if self._partly_watched and is_plain_sequential(self._module) else self._module
        return _Pass(*self.wrapped.call(call, self.heads[0].input_options, recorder_for, module, self._like))

    def run_after(self, backbone: _Pass, joint: JointSummaries | None) -> _Pass:
        """Run the model on its backbone's output."""
        assert isinstance(self._module, Chained)
        hooks = Hooks(self._watched.hooks, self._padding, backbone.recorder.hooks.inputs, joint)
        with Recorder(self._watched, hooks) as recorder:
            recorder.counts.update(backbone.recorder.counts)
            return _Pass(self._module.finish(backbone.output), recorder)

    def features(self, done: _Pass, head: Head) -> MemberFeatures:
        """Return what one of its heads saw, and which positions are padding."""
        try:
            found = read_head(self.wrapped, done.output, done.recorder, head)
        except Unexplained as error:
            raise ValueError(
                f"{self.wrapped.label}: on this batch the head {head.name!r} does not explain the output: {error}. "
                + WRAP_REMEDY
            ) from None
        padding = head.padding
        if padding is None or not padding.of_outputs:
            return found
        real = padding.real(done.recorder.hooks.inputs, found.layout.positions[1])
        if real is None:
            return found
        masked = padding.input in (ATTENTION_MASK, DECODER_MASK)
        return found._replace(real=real.flatten().to(found.logits.device), masked=masked)

    def no_rows(self, head: Head) -> MemberFeatures:
        """Return the features of an empty batch, on which many models fail."""
        logits = self._like.new_empty(0, head.outputs)
        width = head.width(self.wrapped.model) - head.has_bias
        return MemberFeatures(
            logits=logits,
            layout=Layout((0,), head.axis, head.arranged),
            parts=(LayerInput(logits.new_empty(0, width), head.has_bias),),
            variance=None if self.wrapped.variance is None else logits,
            activations=tuple((logits.new_empty(0, hook.size), None) for hook in head.hooks),
        )


def _activations(
    wrapped: WrappedModel, head: Head, summaries: Summaries, positions: tuple[int, ...]
) -> tuple[Pooled, ...]:
    activations = []
    for hook in head.hooks:
        activation = by_row(summaries.get(hook), hook, positions)
        if activation is None:
            raise ValueError(
                f"{wrapped.label}: novelty reads the layer {hook.layer!r}, which on this batch did not run, or did "
                "not have one row for each row of the output. Check that the inputs have their batch axis, as x[None] "
                "gives it to one row. If they do, fit again with other novelty_layers=, or () for none."
            )
        activations.append(activation)
    return tuple(activations)


def _check_same_outputs(wrapped: WrappedModel, found: MemberFeatures, first: MemberFeatures) -> None:
    if found.layout.positions != first.layout.positions or found.logits.shape[1] != first.logits.shape[1]:
        own, expected = (member.layout.shape(member.logits.shape[1]) for member in (found, first))
        raise ValueError(
            f"{wrapped.label} gives outputs of shape {own}, but member 0 gives {expected}. "
            "All members must predict the same outputs."
        )


def _input_norms(inputs: Inputs, examples: int) -> Tensor | None:
    """Return each example's. It is NaN just if an entry is, and is ten times as fast as testing each."""
    total = None
    for given in inputs.values():
        if given.is_floating_point() and given.layout == torch.strided and given.ndim and given.shape[0] == examples:
            rows = given if given.ndim > 1 else given[:, None]
            norm = torch.linalg.vector_norm(rows, dim=tuple(range(1, rows.ndim)))
            total = norm if total is None else total + norm
    return total


def read_head(wrapped: WrappedModel, output: Any, recorder: Recorder, head: Head) -> MemberFeatures:
    """Return a head's features in a recorded pass, or raise `Unexplained`.

    Mostly the output holds the values of one layer, whose input is then φ. The steps' names show that at no cost, or
    else the values do. Otherwise the steps are replayed.
    """
    _check_layers(wrapped, recorder, head)
    layer = recorder.caught[head.parts[0].layer]
    if wrapped.variance is None and (layout := _layout_by_names(output, recorder, layer, head)):
        return _own_features(layer, head, layout)

    result, noise = main_output(wrapped, output, recorder, head)
    shape = shape_of(result, head)
    is_usual = len(shape) == head.ndim and (head.axis is None or shape[head.axis] == head.outputs)
    if not is_usual and not (head.plain and recorder.steps.is_output(layer, result)):
        raise Unexplained(f"the output's shape {tuple(result.shape)} is not of the kind of the first batch's")
    with without_autocast(result.device):
        layout = _layout_by_values(result, shape, recorder, layer, head)
        found = _own_features(layer, head, layout) if layout else _replayed_features(recorder, head, result, shape)
    found = found._replace(layout=found.layout._replace(arranged=head.arranged))
    if noise is None or wrapped.variance is None:
        return found
    variance = VARIANCE_FORMS[wrapped.variance](plain(noise).to(at_least_float32(noise.dtype)))
    return found._replace(variance=found.layout.rows(variance, head.outputs))


def theta_of(recorder: Recorder, head: Head) -> Tensor:
    """Return the weights that the head's layers were given."""
    return head.assembled([recorder.weights(part) for part in head.parts])


def shape_of(result: Tensor, head: Head) -> torch.Size:
    """Join the `arranged` axes, and put back the batch axis that a bare `squeeze()` drops from a single row."""
    shape = result.shape
    if count := len(head.arranged):
        shape = torch.Size([*shape[:-count], shape[-count:].numel()])
    return torch.Size([1] * (head.ndim - len(shape))) + shape


def main_output(wrapped: WrappedModel, output: Any, recorder: Recorder, head: Head) -> tuple[Tensor, Tensor | None]:
    """Return the tensor that the head must explain, and the predicted noise if `variance=` was given."""
    if wrapped.variance is None and head.slot is None:
        return follow(output, head.path), None
    if isinstance(output, torch.distributions.Normal) and wrapped.variance not in (None, "std"):
        raise ValueError(f'{wrapped.label} returns a Normal, which holds a deviation. Pass variance="std".')
    axis = 1 if recorder.caught[head.parts[0].layer].call.axis == 1 else -1
    with recorder:  # Picking a member, and splitting means from variances, are further steps after the head.
        output = head.slot.pick(output) if head.slot else output
        if wrapped.variance is None:
            return follow(output, head.path), None
        result, noise = mean_and_noise(output, head.path, axis)
    if noise.numel() != result.numel():
        raise Unexplained(f"the variances' shape {tuple(noise.shape)} is not the means' {tuple(result.shape)}")
    return result, noise


def _check_layers(wrapped: WrappedModel, recorder: Recorder, head: Head) -> None:
    """Check that the head's layers ran as often, and with the same weights, as when it was found."""
    for part in head.parts:
        if (calls := recorder.calls(part.layer)) != part.layer.calls:
            if part.layer.shape:
                raise wrapped.changed()
            raise Unexplained(f"it is called {calls} times in one pass")
    if head.stored is not None and not head.traced_routes:
        # A computed weight is rounded anew on each device and in each precision.
        tolerance = 0.02 if any(part.layer.marks for part in head.parts) else 0.0
        change = theta_of(recorder, head) - head.stored
        if not (change.norm(dim=1) <= tolerance * head.stored.norm(dim=1)).all():
            raise wrapped.changed()


def _own_features(layer: CaughtLayer, head: Head, layout: Layout) -> MemberFeatures:
    inputs = LayerInput(as_rows(layer.call.features, -1), head.has_bias, window=layer.call.window)
    return MemberFeatures(as_rows(layer.output, layer.call.axis), layout, (inputs,))


def _layout_by_names(output: Any, recorder: Recorder, layer: CaughtLayer, head: Head) -> Layout | None:
    """Return the output's layout if the steps' names show that it holds the layer's values."""
    slot = head.slot
    if slot and isinstance(output, list | tuple) and slot.axis == 0 and len(output) == slot.members:
        output, slot = output[slot.number], None
    for key in head.path:
        output = (children(output) or {}).get(key)
    if not head.is_whole_layer or head.arranged or not isinstance(output, Tensor):
        return None
    layout = Layout.of(layer.output, layer.call.axis)
    if head.plain and slot is None and recorder.steps.is_output(layer, output):
        return layout
    if not recorder.steps.only_pass_on(layer, output, head.link, slot):
        return None
    shape = list(output.shape)
    if slot:
        del shape[slot.axis]
    if layout.axis != (head.axis or -1) or layer.output.shape[layout.axis] != head.outputs or len(shape) != head.ndim:
        return None
    if head.axis is None:  # The one unit's axis was squeezed out.
        return Layout(layout.positions, None) if tuple(shape) == layout.positions else None
    return layout if tuple(shape) == layout.shape(head.outputs) else None


def _layout_by_values(
    result: Tensor, shape: torch.Size, recorder: Recorder, layer: CaughtLayer, head: Head
) -> Layout | None:
    """Return the result's layout if its rows equal the layer's, however they were moved about."""
    if not head.is_whole_layer or head.link:
        return None
    if recorder.steps.is_output(layer, result):
        return Layout.of(layer.output, layer.call.axis)
    if head.traced_routes:
        return None
    result = plain(result).reshape(shape).to(layer.output.device)
    rows, own = as_rows(result, head.axis), as_rows(layer.output, layer.call.axis)
    if rows.shape != own.shape:
        return None
    equal = (rows == own) | (rows.isnan() & own.isnan())
    return Layout.of(result, head.axis) if equal.all() & own.any() else None  # Zeros would hide a factor.


def _replayed_features(recorder: Recorder, head: Head, result: Tensor, shape: torch.Size) -> MemberFeatures:
    routes: Sequence[str | None] = head.traced_routes or [None] * len(head.parts)
    parts = head.parts[-len(routes) :]  # Joined layers read the same features, so a graph needs only the last.
    found = []
    for part, route in zip(parts, routes, strict=True):
        alone = replace(head, parts=(part,), plain=head.plain and route is None)
        found.append(_replayed_part(recorder, alone, result, shape, route))
    *others, last = found
    if not head.is_joined:
        return last._replace(parts=tuple(one.parts[0] for one in found))
    for other in others:
        rows = sampled(len(last.logits), 1024)
        one, two = (features.phi(rows, torch.float64, CPU).nan_to_num() for features in (other, last))
        if one.shape != two.shape or (one - two).norm() > 1e-3 * two.norm():
            raise Unexplained("it joins heads that read different features, so wrap each in an ensemble of its own")
    return last


def _replayed_part(
    recorder: Recorder, head: Head, result: Tensor, shape: torch.Size, route: str | None
) -> MemberFeatures:
    """Replay the steps after a head's only part, in float64 unless that costs too much or a graph is being traced."""
    part = head.parts[0]
    if route is not None:  # A runtime for exported graphs may lack the float64 version of a step.
        return OutputTransform(recorder, part, result, shape, traced=True, precise=False).features(head, route)
    if result.numel() > _PRECISE_ENTRIES:
        # An offset would swallow float32's digits. A check that fails here is repeated in float64, which reports it.
        with suppress(Unexplained):
            if (rough := OutputTransform(recorder, part, result, shape, precise=False)).adds_nothing:
                return rough.features(head)
    return OutputTransform(recorder, part, result, shape).features(head)
