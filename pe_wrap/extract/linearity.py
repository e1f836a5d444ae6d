"""Builds a head from some layers, and proves it by really changing their weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.nested import map_leaves
from ..base.precision import CPU, without_autocast
from ..base.rows import sampled
from .head import Head, Part
from .linear import Layer, layer_call, operands
from .model import WrappedModel
from .operations import Function
from .outputs import Unexplained
from .reading import main_output, read, shape_of, theta_of
from .recorder import Recorder, Wanted
from .transform import OutputTransform

_FAILURES = 6
"""How many layers may fail before the rest are given up."""
MEMBERS_REMEDY = "If they are members of an ensemble, pass member_axis= with the axis that they lie on"

Run = Callable[[Callable[[Any], Recorder]], tuple[Any, Recorder]]


class Several(Unexplained):
    """Layers that each explain the output if the others count as known, but not together."""


class _Measured(NamedTuple):
    head: Head
    gain: Tensor
    stacked: bool


class LinearityCheck:
    """One recorded pass, with `layers` as the candidates for the tensor and the member that `blank` names."""

    def __init__(self, source: WrappedModel, run: Run, blank: Head, layers: Sequence[Layer], where: str) -> None:
        self._source, self._run, self._blank, self._layers, self._where = source, run, blank, layers, where
        self._output, self._tape = run(lambda _: Recorder(Wanted(source.model, layers)))

    def head(self) -> Head:
        """Return the head made of all the layers that explain the output, or raise `Unexplained`."""
        found, causes = list[_Measured](), []
        for layer in self._layers:
            try:
                found += filter(None, [self._measure(layer)])
            except Unexplained as error:
                causes.append(f"the layer {layer.name!r} does not explain the output: {error}")
            if len(causes) == _FAILURES:
                break
        # A single unit that is mixed into the outputs of a layer that failed would pass them off as positions.
        if causes:
            axes = {layer: root.call.features.ndim - 1 for layer, root in self._tape.roots.items()}
            found = [one for one in found if one.head.position_axes <= axes[one.head.parts[0].layer]]
        if not found:
            raise Unexplained(causes[0] if causes else f"the layer {self._layers[0].name!r} does not move the output")
        # An adapter such as LoRA adds its own branch to the layer that it wraps.
        for one in found:
            owner, _, leaf = one.head.name.rpartition(".")
            if leaf == "base_layer" and all(other.head.name.startswith(owner) for other in found):
                found = [one]
        head = _combined(found[::-1])
        try:
            return self._proved(head)
        except Unexplained as error:
            if len(found) > 1 and not head.is_joined:
                raise Several(*(one.head.name for one in found)) from None
            raise Unexplained(f"the layer {head.name!r} does not explain the output: {error}") from None

    def _measure(self, layer: Layer) -> _Measured | None:
        tape, slot, label = self._tape, self._blank.slot, self._source.label
        if layer not in tape.roots:
            raise Unexplained("its weight differs from pass to pass")
        root, slices = tape.roots[layer], len(tape.roots[layer].call.matrices)
        if slices > 1 and (slot is None or slot.members != slices):
            raise Unexplained(f"its weight is a stack of {slices} matrices. {MEMBERS_REMEDY}")
        head = replace(self._blank, parts=(Part(layer, slice=slot.number if slot and slices > 1 else 0),))
        result, _ = main_output(self._source, self._output, tape, head)
        if root.call.features.ndim < 2:
            raise ValueError(
                f"{label}: the input of {layer.name!r} has no batch axis. Pass batches, a Dataset or an (X, y) "
                "pair, not a list of single rows."
            )
        if not root.output.isfinite().all() or result.isnan().any():
            raise ValueError(f"{label} gave NaN or infinity on {self._where}. Check its inputs and weights.")
        alone = result.ndim == 1 and len(root.output) == 1 and root.call.matrices.shape[1] > 1 and len(result) > 1
        head, errors = replace(head, ndim=result.ndim + (result.ndim == 0 or alone)), []
        # The outputs lie along one axis, or else along the last few.
        for count in (0, *range(2, head.ndim)):
            arranged = tuple(result.shape[-count:]) if count else ()
            tried = replace(head, arranged=arranged, ndim=head.ndim - max(count - 1, 0))
            with without_autocast(result.device):
                tail = OutputTransform(tape, head.parts[0], result, shape_of(result, tried))
                try:
                    found = tail.measure(tried)
                except Unexplained as error:
                    errors.append(error)
                    continue
                if found is None:
                    return None
                if not count or found.axis == -1:
                    return _Measured(found, tail.gain(found).cpu().double(), "stack" in tail.names)
        raise errors[0]

    def _proved(self, head: Head) -> Head:
        """Check that the features predict the effect of a real change of the head's weights."""
        source, tape = self._source, self._tape
        before, theta = read(source, self._output, tape, head), theta_of(tape, head)
        largest = max(float(tape.roots[part.layer].output.abs().max()) for part in head.parts)
        # float16 overflows early, so the change must leave room for whatever scales the head's output.
        room = torch.finfo(before.logits.dtype).max / (100 * (1 + float(before.logits.abs().max())))
        changer = _Changer(tape, head, reach=4 * (1 + largest) * min(1.0, room))
        output, changed = self._run(lambda _: Recorder(Wanted(source.model, head.layers), change=changer))
        after, other = read(source, output, changed, head), theta_of(changed, head)
        rows, scale = sampled(len(before.logits), 1024), head.scale_vector()
        phi = before.phi(rows, torch.float64, CPU)
        if after.logits.shape == before.logits.shape:
            old, new = (features.logits[rows].cpu().double() for features in (before, after))
            expected = phi @ (other - theta).T * scale
            eps = max(torch.finfo(t.dtype).eps for t in (tape.roots[head.parts[0].layer].output, before.logits))
            # TF32 rounds each factor of a product to 10 bits, which matters where the terms happen to cancel.
            own, others = (2**-8 * (phi.square() @ w.square().T).sqrt() * scale.abs() for w in (theta, other))
            allowed = max(8 * eps, 3e-3) * expected.abs().amax(0) + 4 * eps * (old.abs() + new.abs()) + own + others
            if ((new - old - expected).abs() <= allowed).all():
                shifted = bool(((old - phi @ theta.T * scale).abs() > own + 8 * eps * old.abs().max()).any())
                simple = head.is_one_layer and head.parts[0].units is None
                return replace(head, shifted=shifted, stored=None if simple else theta)
        raise Unexplained(
            "changing its weights does not move the output as a linear layer's would. The model may be random even "
            "in eval mode"
        )


class _Changer:
    """Adds noise to a copy of what a layer's call is given, which leaves the model and any tied weight untouched."""

    def __init__(self, before: Recorder, head: Head, reach: float) -> None:
        self._before, self._parts, self._reach = before, {part.layer: part for part in head.parts}, reach
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, layer: Layer, function: Function, args: Any, kwargs: Any) -> tuple[Any, Any]:
        part, root, weight = self._parts[layer], self._before.roots[layer], operands(function, args, kwargs)[layer.side]
        call = layer_call(function, args, kwargs, layer.side, root.output)
        assert call is not None
        copies = {id(t): t.clone() for t in (weight, None if layer.bias is None else call.bias) if t is not None}
        args, kwargs = map_leaves(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
        call = layer_call(function, args, kwargs, layer.side, root.output)
        assert call is not None
        norm = float(call.features.float().square().mean().sqrt()) * call.matrices[0, 0].numel() ** 0.5
        changes = [(call.matrices, min(self._reach / norm, 1e3) if norm else 1.0)]
        if call.bias is not None and layer.bias is not None:
            changes.append((call.bias.view(call.matrices.shape[:2]), self._reach))
        for tensor, size in changes:
            own = tensor[part.slice]
            units = slice(None) if part.units is None else list(part.units)
            own[units] += (size * torch.randn(own[units].shape, generator=self._generator)).to(own)
        return args, kwargs


def _combined(found: Sequence[_Measured]) -> Head:
    """Put layers that are added up side by side, and those that are joined one below the other."""
    heads, first = [one.head for one in found], found[0].head
    head = replace(first, parts=tuple(one.parts[0] for one in heads), plain=first.plain and len(heads) == 1)
    if len(heads) == 1 and not head.is_joined:
        return head
    if len({(part.layer.weight, part.layer.marks) for part in head.parts}) < len(heads):
        raise Unexplained(f"the layer {first.name!r} is called {len(heads)} times for one output")
    alike = len({(one.ndim, one.axis, one.outputs, one.link, one.arranged) for one in heads}) == 1
    apart = alike and first.position_axes > 1 and torch.cat([one.gain for one in found], 1).count_nonzero(1).max() <= 1
    if len(heads) > 1 and (apart or (head.is_joined and found[0].stacked)):
        raise Unexplained(f"it stacks the outputs of {len(heads)} heads, such as {first.name!r}. {MEMBERS_REMEDY}")
    if not any(one.is_joined for one in heads):
        if not alike or not all(torch.allclose(one.scale_vector(), first.scale_vector()) for one in heads):
            raise Several(*(one.name for one in heads))
        return head
    if not alike or sorted(c for part in head.parts for c in part.columns or (-1,)) != list(range(first.outputs)):
        raise Unexplained(f"the layer {head.name!r} gives only some of its outputs")
    scale, reference = torch.ones(first.outputs, dtype=torch.float64), found[0].gain
    for one in found:
        columns = list(one.head.parts[0].columns or ())
        scale[columns] = one.head.scale_vector()[columns] * (one.gain * reference).sum() / reference.square().sum()
    return replace(head, scale=None if (scale - 1).abs().max() < 1e-8 else tuple(scale.tolist()))
