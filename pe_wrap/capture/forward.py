"""Runs each model once on a batch, and a shared backbone once for all of them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..base.features import HeadFeatures
from ..base.rows import Layout
from ..data.calls import Call
from .backbone import Chained
from .head import Head, named_tensor
from .linear import OWN, Layer
from .outputs import Unexplained
from .padding import ATTENTION_MASK, Inputs
from .reading import read
from .source import WRAP_REMEDY, Source
from .tape import Tape
from .taps import Taps

Routes = Sequence[Sequence[str]]


def features_of(
    sources: Sequence[Source], heads: Sequence[Head], call: Call, tapped: bool = True, routes: Routes | None = None
) -> list[HeadFeatures]:
    """Return what each member's head saw. Members of one source follow each other.

    Unless `tapped`, the features lack what only novelty needs. `routes` are for tracing; see `Tail.features`.
    """
    if heads[0].ndim <= 2 and routes is None and call.is_empty():  # Many models fail on an empty batch.
        return [_empty(source, head) for source, head in zip(sources, heads, strict=True)]
    found, first = list[HeadFeatures](), sources[0]
    if isinstance(first.model, Chained):
        computed = [part.layer for head in heads for part in head.parts if part.layer.shape]
        layers = [*computed, *_layers(heads[:1])]
        shared, before = _run(first, heads, call, tapped, layers, first.model.backbone)
    for source, members in groupby(zip(sources, heads, strict=True), key=lambda member: member[0]):
        own = [head for _, head in members]
        if isinstance(source.model, Chained):
            taps = _taps(source, own, before.taps.inputs, tapped, whole=True).after(before.taps)
            with Tape(source.model, _layers(own), taps) as tape:
                tape.counts.update(before.counts)
                output = source.model.finish(shared)
        else:
            output, tape = _run(source, own, call, tapped, _layers(own))
        for head in own:
            found.append(_features(source, output, tape, head, tapped, routes[len(found)] if routes else None))
            if tapped and len(found) == 1:
                found[0] = replace(found[0], missing=_missing(tape.taps.inputs, found[0].layout.positions[0]))
    return found


def _layers(heads: Iterable[Head]) -> list[Layer]:
    return [part.layer for head in heads for part in head.parts]


def _run(
    source: Source, heads: Sequence[Head], call: Call, tapped: bool, layers: list[Layer], backbone: Any = None
) -> tuple[Any, Tape]:
    def watcher(fed: Call) -> Tape:
        taps = _taps(source, heads, source.signature.named(fed), tapped, whole=backbone is None)
        return Tape(source.model, layers, taps)

    return source.call(call, heads[0].feeding, watcher, backbone)


def _taps(source: Source, heads: Sequence[Head], inputs: Inputs, tapped: bool, whole: bool) -> Taps:
    wanted = dict.fromkeys(tap for head in heads for tap in head.taps if whole or not tap.weight.startswith(OWN))
    return Taps([(tap, named_tensor(source.model, tap.weight)) for tap in wanted if tapped], heads[0].padding, inputs)


def _features(
    source: Source, output: Any, tape: Tape, head: Head, tapped: bool, routes: Sequence[str] | None
) -> HeadFeatures:
    try:
        found = read(source, output, tape, head, routes)
    except Unexplained as error:
        raise ValueError(
            f"{source.label}: on this batch the head {head.name!r} does not explain the output: {error}. {WRAP_REMEDY}"
        ) from None
    positions, padding = found.layout.positions, head.padding
    if tapped and head.taps:
        found = replace(found, layers=tape.taps.arranged(head.taps, positions, found.mean))
    if padding and padding.of_outputs and (real := padding.real(tape.taps.inputs, positions[1])) is not None:
        found = replace(found, real=real.flatten().to(found.mean.device), masked=padding.input == ATTENTION_MASK)
    return found


def _missing(inputs: Inputs, examples: int) -> Tensor | None:
    """Tell whose inputs hold NaN. A sum of squares is NaN just then, and is ten times as fast as testing each entry."""
    floats = [t for t in inputs.values() if t.is_floating_point() and t.layout == torch.strided and t.ndim]
    norms = [torch.linalg.vector_norm(t[..., None].flatten(1), dim=1) for t in floats if t.shape[0] == examples]
    return reduce(torch.logical_or, map(torch.isnan, norms)) if norms else None


def _empty(source: Source, head: Head) -> HeadFeatures:
    like, layout = source.first_weight, Layout((0,), head.axis, head.arranged)
    mean, phi = like.new_empty(0, head.outputs), like.new_empty(0, head.width(source.model))
    layers = tuple((like.new_empty(0, tap.size), None) for tap in head.taps)
    variance = None if source.variance is None else mean
    return HeadFeatures(mean, variance, layout, phi, has_bias=head.has_bias, layers=layers)
