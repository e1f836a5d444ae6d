"""Finds, on a few rows, the layers that give a model's main output, and checks them by changing their weights.

The candidates are the last linear calls whose weight does not depend on the input. The calls after each are recorded
and replayed on chosen values. Replaying, unlike autodiff, can test linearity far from the trained weights, works in
inference mode, and can be traced for export. Last, the model runs with other weights in the layers that passed, and
the head's features must predict the change.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.checks import brief, warn
from ..base.nested import Path, common_length, leaves, map_leaves, take_rows, tensors
from ..base.rows import sampled
from ..base.settings import CPU, borrowed_randomness, without_autocast
from ..data.calls import UNPACK_REMEDY, Call
from ..data.conversion import Conversion, InputOptions, convert, needs_cast
from ..data.examples import is_text
from .extractor import main_output, read_head, shape_of, theta_of
from .graph import GraphTrace
from .head import Head, Part
from .huggingface.config import soft_cap
from .huggingface.tokenizer import LENGTH_REMEDY
from .model import WRAP_REMEDY, WrappedModel
from .operations import OWN, Function, Layer, layer_call, operands
from .outputs import MAIN_KEYS, Slot, Unexplained, count_members, float_outputs, is_list_of_alike
from .recorder import Recorder, WatchList
from .transform import OutputTransform, PositionMap

_ROWS = 3
_PIXELS = 2**17
_SIDES = {4: 128, 5: 32}
"""A batch of images or volumes with more than `_PIXELS` each is cropped to these sides, by its number of axes."""
_CANDIDATES = 256
"""The most layers that can make up one head, and the most members of one model."""
_FAILURES = 6
"""How many layers may fail before the rest are given up."""
MEMBERS_REMEDY = "If they are members of an ensemble, pass member_axis= with the axis that they lie on"

Run = Callable[[Callable[[Any], Recorder]], tuple[Any, Recorder]]
"""Runs the model on the search's rows, inside the recorder that its argument makes."""


class Found(NamedTuple):
    """A member's head, with the names of the weights that lead to it if the model holds several members."""

    head: Head
    upstream: set[str] | None
    warning: str | None
    call: Call
    """The rows that it was checked on."""


def find_heads(
    wrapped: WrappedModel, call: Call, names: Sequence[str | None], axis: int | None, where: str
) -> list[Found]:
    """Return the head of each member along `axis`, or raise an error that says why the model has none."""
    wrapped.ways.clear()
    with borrowed_randomness():
        found = None
        # Not every batch can be cut (a graph, a fixed size), so the whole one has the last word.
        for smaller in _cuts(call):
            with suppress(ValueError):
                found = found or _HeadSearch(wrapped, smaller, where).members(names, axis)
        found = found or _HeadSearch(wrapped, call, where).members(names, axis)
    if found[0].warning:
        warn(found[0].warning)
    return found


def _takes_own_types(wrapped: WrappedModel, call: Call) -> bool:
    """Tell whether the model runs on floats of another type than its weights, as one that normalises them may.

    An error is the answer here. If it has another cause than the type, the pass on cast inputs reports it.
    """
    if not needs_cast(call, wrapped.first_weight):
        return False
    how = Conversion(cast=False, clone=True, tables_to_floats=not wrapped.wants_indices)
    for arranged in wrapped.signature.arrangements(call).values():
        with suppress(Exception):
            args, kwargs = convert(arranged, wrapped.first_weight, how)
            wrapped.model(*args, **kwargs)
            return True
    return False


def _cuts(call: Call) -> Iterator[Call]:
    """Yield a few rows, first with large images and volumes cropped."""

    def crop(leaf: Any) -> Any:
        large = isinstance(leaf, Tensor) and leaf.ndim in (4, 5) and leaf.shape[2:].numel() > _PIXELS
        return leaf[(..., *[slice(_SIDES[leaf.ndim])] * (leaf.ndim - 2))].contiguous() if large else leaf

    few = take_rows(call, slice(_ROWS)) if (common_length(call) or 0) > _ROWS else call
    if any(crop(leaf) is not leaf for leaf in leaves(few)):
        yield map_leaves(crop, few)
    if few is not call:
        yield few


class _HeadSearch:
    """Takes the candidates for each member's head from a graph of one pass, and gives them to a `LinearityCheck`."""

    def __init__(self, wrapped: WrappedModel, call: Call, where: str) -> None:
        self.wrapped, self.call, self.label, self.where = wrapped, call, wrapped.label, where
        self.input_options = InputOptions(cast=not _takes_own_types(wrapped, call), clone=True)
        self.output, self.graph = self._run(lambda fed: GraphTrace(wrapped.model, tensors(fed)))
        self.slot: Slot | None = None
        self.outputs: dict[Path, Tensor] = {}

    def members(self, names: Sequence[str | None], axis: int | None) -> list[Found]:
        count = 1 if axis is None else count_members(self.output, axis)
        if count is None or count > _CANDIDATES or len(names) not in (1, count):
            shapes = brief([tuple(tensor.shape) for _, tensor in float_outputs(self.output)])
            wanted = f"the {len(names)} members that the options are for" if len(names) > 1 else "up to 256 members"
            raise ValueError(f"{self.label} returns {shapes}, which does not have {wanted} along member_axis={axis}.")
        found, self.label = [], self.label + ("" if axis is None else f", read along member_axis={axis}")
        for number in range(count):
            self.slot = None if axis is None else Slot(axis, number, count)
            with self.graph:
                output = self.slot.pick(self.output) if self.slot else self.output
            self.outputs = {path: t for path, t in float_outputs(output) if t.ndim or not path}
            if not self.outputs:
                kind = type(self.output).__name__
                raise ValueError(f"{self.label} returned {kind}, with no floating-point tensor. {WRAP_REMEDY}")
            name = names[number % len(names)]
            head = replace(self._find(name), input_options=self.input_options._replace(clone=self.graph.writes_inputs))
            layers = head.layers
            if self.wrapped.backbone is not None and any(layer.weight.startswith("backbone.") for layer in layers):
                raise ValueError(f"{self.label} has no head of its own: {head.name!r} is part of the backbone.")
            warning = self._hidden_members(head) if name is None and axis is None else None
            found.append(Found(head, self.graph.upstream(layers) if self.slot else None, warning, self.call))
        return found

    def _find(self, name: str | None) -> Head:
        paths = sorted(
            self.outputs, key=lambda p: MAIN_KEYS.index(p[-1]) if p and p[-1] in MAIN_KEYS else len(MAIN_KEYS)
        )
        if name is not None:
            return self._find_named(name, paths)
        if len(paths) > 1 and paths[0][-1] == "loc" and not self._last_layers(paths[0]):
            del paths[0]  # A forecaster's record of its input's mean.
        named = bool(paths[0]) and paths[0][-1] in MAIN_KEYS
        features = [] if named else [path for path in paths if self._is_features(path)]
        path = next(path for path in paths if path not in features)
        keyed = not named and path and isinstance(path[-1], str) and self.wrapped.variance is None
        head, other_heads = self._choose(path), []
        # An embedding beside the logits and logits beside a second head that reads them look the same.
        for other in [p for p in paths if p != path] if keyed else features:
            layers = self._last_layers(other)
            if self.graph.is_pointwise(head.parts[0].layer):
                layers = list(filter(self.graph.is_pointwise, layers))
            with suppress(Unexplained):
                other_heads += [self._checked(other, layers).name] if layers else []
        if set(other_heads) == {head.name}:
            raise self._split(head.name)
        if other_heads:
            raise self._several([*other_heads, head.name], "returns the outputs of several layers")
        return head

    def _find_named(self, name: str, paths: list[Path]) -> Head:
        layers = self.graph.layers
        bare = name.removeprefix("_orig_mod.").removeprefix("module.").removeprefix("_orig_mod.")
        for wanted in (name, bare):
            matches = [layer for layer in layers if wanted in (layer.name, layer.weight.removeprefix(f"{OWN}."))]
            matches = matches or [layer for layer in layers if layer.name.startswith(f"{wanted}.")]
            if matches:
                break
        else:
            raise ValueError(
                f"{self.label} runs no linear layer or convolution named {brief(name)}. "
                f"The last that it runs are {[layer.name for layer in layers[-5:]]}; pass one of those as head=."
            )
        for path in paths:
            reaching = [*self._last_layers(path), *self.graph.pointwise_behind(self.outputs[path])]
            if last := [layer for layer in dict.fromkeys(reaching) if layer in matches]:
                with suppress(Unexplained):
                    return self._checked(path, last)
                with suppress(Unexplained):  # The layer may be one of several that are joined.
                    if (head := self._checked(path, self._last_layers(path))).is_joined:
                        return head
                return self._choose(path, last)
        return self._choose(paths[0], [matches[-1]])

    def _last_layers(self, path: Path) -> list[Layer]:
        return self.graph.last_layers(self.outputs[path])[:_CANDIDATES]

    def _is_features(self, path: Path) -> bool:
        tensor = self.outputs[path]
        return any(self.graph.feeds_a_layer_of(tensor, other) for other in self.outputs.values())

    def _choose(self, path: Path, layers: list[Layer] | None = None) -> Head:
        obstacle = None
        if layers is None:
            layers, obstacle = self._last_layers(path), self.graph.obstacle(self.outputs[path])
            # A fixed upsampling or pooling after the head may itself be written as a convolution or a product.
            behind = [layer for layer in self.graph.pointwise_behind(self.outputs[path]) if layer not in layers]
            with suppress(Unexplained):
                if behind:
                    return self._checked(path, behind[:1])
        try:
            if not layers:
                raise Unexplained("no linear layer or convolution gives its output, so it has no head")
            return self._checked(path, layers)
        except Several as error:
            raise self._several(error.args, "combines several heads other than by a plain sum") from None
        except Unexplained as error:
            if cause := soft_cap(self.wrapped.model, [layer.weight for layer in layers]):
                raise ValueError(f"{self.label}: {cause}") from None
            holder = self._holder(layers)
            remedy = f"If it holds the members of an ensemble, pass model.{holder} in its place. " if holder else ""
            raise ValueError(f"{self.label}: {obstacle or error}. {remedy}{WRAP_REMEDY}") from None

    def _checked(self, path: Path, layers: list[Layer]) -> Head:
        return LinearityCheck(self.wrapped, self._run, Head((), path, slot=self.slot), layers, self.where).head()

    def _several(self, names: Sequence[str], cause: str) -> ValueError:
        listed = " and ".join(map(repr, names[:6]))
        return ValueError(f"{self.label} {cause}, {listed}. Pass head= to say which one gets the posterior.")

    def _split(self, layer: str) -> ValueError:
        cause = f"{self.label} returns several outputs of the one layer {layer!r}, and only one tensor can be wrapped."
        if ("start_logits",) not in self.outputs:
            return ValueError(f"{cause} Wrap the model in a module that returns one, or stacks them on a last axis.")
        return ValueError(
            f"{cause} They score each token as an answer's start and end, and a softmax across tokens is not "
            "supported. Wrap the model in a module that returns torch.stack([start_logits, end_logits], -1), and pass "
            'task="multilabel" with a 0 or 1 for each. The manual\'s recipes show how.'
        )

    def _holder(self, layers: Sequence[Layer]) -> str | None:
        """Name a list of whole networks that each hold one of these layers."""
        for name, module in self.wrapped.model.named_modules():
            if name and isinstance(module, nn.ModuleList) and len(module) > 1:
                inner = [f"{name}.{index}." for index, child in enumerate(module) if any(child.children())]
                if sum(any(layer.weight.startswith(prefix) for layer in layers) for prefix in inner) == len(module):
                    return name.removeprefix(f"{OWN}.")
        return None

    def _hidden_members(self, head: Head) -> str | None:
        """Say if the model looks like a whole ensemble, which would count as one member."""
        if not head.is_joined and (holder := self._holder(head.layers)):
            return (
                f"{self.label} adds up the networks in {holder!r}, and counts as one member. If they are members of "
                f"an ensemble, pass model.{holder} in its place."
            )
        if not is_list_of_alike(self.output) or self.wrapped.variance is not None:
            return None
        others = [layer for path in self.outputs if path[1:] == head.path[1:] for layer in self._last_layers(path)[:1]]
        # A pair of differently named heads is a main and an auxiliary one, or a mean and its variance.
        numbered = len({re.sub(r"\d", "", layer.name) for layer in others}) == 1
        if len(set(others)) == len(self.output) > 1 and (numbered or len(others) > 2 or isinstance(self.output, list)):
            return (
                f"{self.label} returns {len(others)} outputs of one shape, and only that of {head.name!r} is used. "
                f"{MEMBERS_REMEDY}: 0 for a list. Otherwise pass head={head.name!r}."
            )
        return None

    def _run(self, watcher: Any) -> tuple[Any, Any]:
        try:
            return self.wrapped.call(self.call, self.input_options, watcher)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            texts = " For strings, pass a tokenizer as collate_fn=." if any(map(is_text, leaves(self.call))) else ""
            texts += f" {LENGTH_REMEDY}" if LENGTH_REMEDY in getattr(error, "__notes__", ()) else ""
            raise ValueError(
                f"{self.label} failed on the first batch, called as {self.call.describe()}: "
                f"{type(error).__name__}: {brief(error)}\nIf those are not its inputs: {UNPACK_REMEDY}{texts}"
            ) from error


class Several(Unexplained):
    """Layers that each explain the output if the others count as known, but not together."""


class _Measured(NamedTuple):
    head: Head
    gain: Tensor
    stacked: bool


class LinearityCheck:
    """One recorded pass, with `layers` as the candidates for the tensor and the member that `blank` names."""

    def __init__(self, wrapped: WrappedModel, run: Run, blank: Head, layers: Sequence[Layer], where: str) -> None:
        self._wrapped, self._run, self._blank, self._layers, self._where = wrapped, run, blank, layers, where
        self._output, self._recorder = run(lambda _: Recorder(WatchList(wrapped.model, layers)))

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
            axes = {layer: caught.call.features.ndim - 1 for layer, caught in self._recorder.caught.items()}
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
            return self._verified(head)
        except Unexplained as error:
            if len(found) > 1 and not head.is_joined:
                raise Several(*(one.head.name for one in found)) from None
            raise Unexplained(f"the layer {head.name!r} does not explain the output: {error}") from None

    def _measure(self, layer: Layer) -> _Measured | None:
        recorder, slot, label = self._recorder, self._blank.slot, self._wrapped.label
        if layer not in recorder.caught:
            raise Unexplained("its weight differs from pass to pass")
        caught, slices = recorder.caught[layer], len(recorder.caught[layer].call.matrices)
        if slices > 1 and (slot is None or slot.members != slices):
            raise Unexplained(f"its weight is a stack of {slices} matrices. {MEMBERS_REMEDY}")
        head = replace(self._blank, parts=(Part(layer, slice=slot.number if slot and slices > 1 else 0),))
        result, _ = main_output(self._wrapped, self._output, recorder, head)
        if caught.call.features.ndim < 2:
            raise ValueError(
                f"{label}: the input of {layer.name!r} has no batch axis. Pass batches, a Dataset or an (X, y) "
                "pair, not a list of single rows."
            )
        if not caught.output.isfinite().all() or result.isnan().any():
            raise ValueError(f"{label} gave NaN or infinity on {self._where}. Check its inputs and weights.")
        alone = result.ndim == 1 and len(caught.output) == 1 and caught.call.matrices.shape[1] > 1 and len(result) > 1
        head, errors = replace(head, ndim=result.ndim + (result.ndim == 0 or alone)), []
        # The outputs lie along one axis, or else along the last few.
        for count in (0, *range(2, head.ndim)):
            arranged = tuple(result.shape[-count:]) if count else ()
            tried = replace(head, arranged=arranged, ndim=head.ndim - max(count - 1, 0))
            with without_autocast(result.device):
                transform = OutputTransform(recorder, head.parts[0], result, shape_of(result, tried))
                try:
                    found = transform.measure(tried)
                except Unexplained as error:
                    errors.append(error)
                    continue
                if found is None:
                    return None
                if not count or found.axis == -1:
                    return _Measured(
                        found, PositionMap(transform, found).gain().cpu().double(), "stack" in transform.names
                    )
        raise errors[0]

    def _verified(self, head: Head) -> Head:
        """Check that the features predict the effect of a real change of the head's weights."""
        wrapped, recorder = self._wrapped, self._recorder
        before, theta = read_head(wrapped, self._output, recorder, head), theta_of(recorder, head)
        largest = max(float(recorder.caught[part.layer].output.abs().max()) for part in head.parts)
        # float16 overflows early, so the change must leave room for whatever scales the head's output.
        room = torch.finfo(before.logits.dtype).max / (100 * (1 + float(before.logits.abs().max())))
        changer = _Changer(recorder, head, reach=4 * (1 + largest) * min(1.0, room))
        output, changed = self._run(lambda _: Recorder(WatchList(wrapped.model, head.layers), change=changer))
        after, other = read_head(wrapped, output, changed, head), theta_of(changed, head)
        rows, scale = sampled(len(before.logits), 1024), head.scale_vector()
        phi = before.phi(rows, torch.float64, CPU)
        if after.logits.shape == before.logits.shape:
            old, new = (features.logits[rows].cpu().double() for features in (before, after))
            expected = phi @ (other - theta).T * scale
            eps = max(torch.finfo(t.dtype).eps for t in (recorder.caught[head.parts[0].layer].output, before.logits))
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
        part, caught, weight = (
            self._parts[layer],
            self._before.caught[layer],
            operands(function, args, kwargs)[layer.side],
        )
        call = layer_call(function, args, kwargs, layer.side, caught.output)
        assert call is not None
        copies = {id(t): t.clone() for t in (weight, None if layer.bias is None else call.bias) if t is not None}
        args, kwargs = map_leaves(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
        call = layer_call(function, args, kwargs, layer.side, caught.output)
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
