"""Runs each model once on a batch, and a shared backbone once for all of them."""

from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..base.rows import Layout
from ..base.table import LayerInput, MemberFeatures, Tapped
from ..data.calls import Call
from ..data.language import DECODER_MASK
from .head import Head
from .hooks import FeatureHook
from .linear import OWN
from .model import WRAP_REMEDY, Chained, WrappedModel
from .outputs import Unexplained
from .padding import ATTENTION_MASK, Inputs
from .reading import read
from .recorder import Recorder, Wanted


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
