"""Catches a head's input and output in a forward pass, and records the steps after it so that they can be replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..base.internals import is_vmapped, named_tensor, without_innermost_mode
from ..base.nested import map_leaves, plain, tensors
from .head import Part
from .hooks import CHANNEL_AXES, FeatureHook, Hooks
from .operations import (
    CASTS,
    KINDS,
    WEIGHT_SECOND,
    Function,
    Layer,
    LayerCall,
    before_cast,
    layer_call,
    marks_of,
    name_of,
    operands,
    overwritten,
)
from .outputs import Slot

_LINKS = frozenset({"softmax", "log_softmax", "sigmoid", "expit", "log_sigmoid"})
_AFTER_LINK = frozenset({"log", "exp"})
_RESHAPES = frozenset({"squeeze", "unsqueeze", "view", "reshape", "flatten", "contiguous"})
_WATCHED = frozenset({*KINDS, *CHANNEL_AXES})

Key = tuple[str, int, int | tuple[int, ...]]
"""A kind of call, the side of its weight, and that weight's id or, if it is computed, its shape."""
Change = Callable[[Layer, Function, Any, Any], tuple[Any, Any]]
"""Gives a layer's call other arguments."""


class WatchList:
    """The layers and hooks to look for, by their weights' ids. It holds while the model holds those tensors."""

    def __init__(self, model: nn.Module, layers: Iterable[Layer], hooks: Iterable[FeatureHook] = ()) -> None:
        self.model = model
        self.keys: dict[Layer, Key] = {}
        self.layers: dict[Key, list[Layer]] = {}
        self.hooks: dict[int, list[FeatureHook]] = {}
        for layer in dict.fromkeys(layers):
            key = (layer.kind, layer.side, layer.shape or id(named_tensor(model, layer.weight)))
            self.keys[layer] = key
            self.layers.setdefault(key, []).append(layer)
        for hook in dict.fromkeys(hooks):
            self.hooks.setdefault(id(named_tensor(model, hook.weight)), []).append(hook)
        self.has_computed_weights = any(layer.shape for layer in self.keys)


@dataclass(slots=True)
class CaughtLayer:
    """What one of a head's layers was given, and what it returned."""

    call: LayerCall
    output: Tensor
    number: int
    """That of its output in the `StepLog`."""
    copied: bool = False


class Recorder(TorchFunctionMode):
    """Watches one pass. It catches the listed layers, logs the `steps` after them, and shows earlier layers to `hooks`.

    A mode is local to its thread, and attaches nothing to the model.
    """

    def __init__(self, watched: WatchList, hooks: Hooks | None = None, change: Change | None = None) -> None:
        self._watched = watched
        self._change = change
        self.hooks = hooks or Hooks({}, None, {})
        self.counts: dict[Key, int] = {}
        self.caught: dict[Layer, CaughtLayer] = {}
        self.steps = StepLog(several_layers=len(watched.keys) > 1, weights_changed=change is not None)
        self._has_all = False

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_watched = func in _WATCHED
        if is_watched and (layer := self._match(func, args, kwargs)):
            return self._catch(layer, func, args, kwargs)
        result = self._log(func, args, kwargs) if self.caught else func(*args, **kwargs)
        if is_watched and not self._has_all:
            self.hooks.see(func, args, kwargs, result)
        return result

    def calls(self, layer: Layer) -> int:
        """Count the calls with the layer's weight."""
        return int(layer in self.caught) if layer.shape else self.counts.get(self._watched.keys[layer], 0)

    def weights(self, part: Part) -> Tensor:
        """Return `Part.select` of what its call was given."""
        call = self.caught[part.layer].call
        weight = call.matrices[part.slice]
        if part.layer.bias is None:
            return part.select(weight)
        bias = named_tensor(self._watched.model, part.layer.bias) if call.bias is None else call.bias
        return part.select(weight, plain(bias).reshape(call.matrices.shape[:2])[part.slice])

    def _match(self, function: Function, args: Any, kwargs: Any) -> Layer | None:
        """Count a call that has a listed weight, and return the layer if it is the call to catch."""
        watched = self._watched
        if function not in KINDS:
            return None
        if function in WEIGHT_SECOND and len(args) > 1:
            sides: Iterable[tuple[int, Tensor]] = ((1, args[1]),)
        else:
            sides = enumerate(operands(function, args, kwargs))
        found = None
        for side, operand in sides:
            for name in _names_of(operand) if watched.has_computed_weights else (id(operand),):
                key = (KINDS[function], side, name)
                if key not in watched.layers:
                    continue
                earlier = self.counts.get(key, 0)
                self.counts[key] = earlier + 1
                for layer in watched.layers[key]:
                    is_due = found is None and earlier >= layer.order and layer not in self.caught
                    if is_due and (not layer.shape or _has_marks(operand, layer)):
                        found = layer
        return found

    def _catch(self, layer: Layer, function: Function, args: Any, kwargs: Any) -> Tensor:
        if self._change:
            args, kwargs = self._change(layer, function, args, kwargs)
        output = self._log(function, args, kwargs) if self.caught else function(*args, **kwargs)
        if call := layer_call(function, args, kwargs, layer.side, output):
            number = self.steps.start_at(output, may_be_cosines=bool(layer.shape))
            self.caught[layer] = CaughtLayer(call, plain(output), number)
            self._has_all = len(self.caught) == len(self._watched.keys)
        return output

    def _log(self, function: Function, args: Any, kwargs: Any) -> Any:
        target = overwritten(function, args, kwargs)
        if target is not None:
            # Through a view, a write may reach the input or the output of any layer that was caught.
            for layer in self.caught.values():
                if not layer.copied:
                    layer.call = layer.call._replace(features=layer.call.features.clone())
                    layer.output = layer.output.clone()
                    layer.copied = True
        return self.steps.run(function, args, kwargs, target)


class PartlyWatched(nn.Module):
    """Runs an `nn.Sequential` inside a `Recorder`, and hides from that the layers in which it could find nothing.

    Those are torch's own layers before the head that hold no listed weight. On one row, showing a call to a mode takes
    longer than a ReLU or a pooling does.
    """

    def __init__(self, model: nn.Sequential, watched: WatchList) -> None:
        super().__init__()
        head_weights = {weight for _, _, weight in watched.layers}
        self._layers: list[tuple[nn.Module, bool]] = []
        reached_head = watched.has_computed_weights  # Those are known by the count of all calls before them.
        for layer in model:
            held = {id(tensor) for tensor in (*layer.parameters(), *layer.buffers())}
            reached_head |= not held.isdisjoint(head_weights)
            is_torchs = all(type(module).__module__.startswith("torch.nn.modules.") for module in layer.modules())
            self._layers.append((layer, is_torchs and not reached_head and held.isdisjoint(watched.hooks)))

    def forward(self, input: Any) -> Any:
        for layer, is_hidden in self._layers:
            input = without_innermost_mode(layer, input) if is_hidden else layer(input)
        return input


def _names_of(operand: Tensor) -> tuple[int | tuple[int, ...], ...]:
    """Return its id and, unless a traced graph has left that symbolic, its shape."""
    is_fixed = not is_vmapped(operand) and all(type(size) is int for size in operand.shape)
    return (id(operand), tuple(operand.shape)) if is_fixed else (id(operand),)


def _has_marks(weight: Tensor, layer: Layer) -> bool:
    """Tell a computed weight from others of its shape by a few entries, where values can be read."""
    if torch.compiler.is_exporting():
        return True
    marks = torch.tensor(layer.marks, dtype=torch.float64)
    return bool((marks_of(weight) - marks).norm() <= 0.05 * marks.norm())


class _Numbered:
    """Stands, among a step's arguments, for a tensor that depends on a layer's output."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Overwritten:
    """Stands for a tensor that did not depend on a layer until the step wrote into it."""

    __slots__ = ("before",)  # So that it is a leaf among a step's arguments.

    def __init__(self, before: Tensor) -> None:
        self.before = before


class _Step(NamedTuple):
    """A logged call, with the numbers of the tensors that it reads and writes."""

    function: Function
    arguments: Any
    reads: frozenset[int]
    writes: tuple[int, ...]
    in_place: bool
    skipped: bool
    """Whether a replay passes the step's first input on instead."""


class StepLog:
    """The calls that depend on some layers' outputs. Each tensor among them has a number, and a new one if overwritten.

        model's code            reads  writes  a replay
        z = self.head(x)               0       starts here, from other values
        z = z.float()           0      1       skips it, and stays in its own precision
        z /= self.temperature   1      2       writes into its own tensor 1
        z = z.mean(1)           2      3       runs it
        z = z.softmax(-1)       3      4       skips it, and so ends with logits
        z = z.log()             4      5       skips it, as a part of that link

    A replay is therefore affine if the other steps are.
    """

    def __init__(self, several_layers: bool, weights_changed: bool) -> None:
        self._several_layers = several_layers
        self._weights_changed = weights_changed
        self._tensors: list[Tensor] = []
        """By number. Holding them also keeps their ids unique."""
        self._numbers: dict[int, int] = {}
        """By id."""
        self._steps: list[_Step] = []
        self._makers: dict[int, _Step] = {}
        """The step that wrote each number."""
        self._before_writes: dict[int, Tensor] = {}
        self._after_link: set[int] = set()
        self._cosines: set[int] = set()
        self._wrote_in_place = False

    def start_at(self, output: Tensor, may_be_cosines: bool) -> int:
        """Follow a layer's output from now on, and return its number."""
        number = self._numbers[id(output)] if id(output) in self._numbers else self._add(output)
        if may_be_cosines:
            self._cosines.add(number)
        return number

    def run(self, function: Function, args: Any, kwargs: Any, target: Tensor | None) -> Any:
        """Make a call, which overwrites `target` if there is one, and log it if it reads a numbered tensor."""
        given = tensors((args, kwargs))
        numbers = {id(tensor): number for tensor in given if (number := self._number_of(tensor)) is not None}
        if not numbers:
            return function(*args, **kwargs)
        name = name_of(function).removesuffix("_")
        reads = frozenset(numbers.values())
        arguments = self._with_placeholders((args, kwargs), numbers, target)
        clamps_cosines = not reads.isdisjoint(self._cosines) and _clamps_to_one(name, args, kwargs)

        # Changed weights give values beyond ±1, which the clamp would spoil.
        result = given[0] if clamps_cosines and self._weights_changed else function(*args, **kwargs)
        written = tensors(result) if target is None else [target]
        if not written or (target is None and result is given[0]):
            return result  # Dropout in eval mode, and casts that change nothing, hand back their input.

        writes = tuple(self._add(tensor) for tensor in written)
        is_link = self._follow_link(name, reads, writes)
        skipped = is_link or clamps_cosines or _changes_precision(name, given[0], written[0])
        step = _Step(function, arguments, reads, writes, in_place=target is not None, skipped=skipped)
        self._steps.append(step)
        self._makers.update(dict.fromkeys(writes, step))
        self._wrote_in_place |= step.in_place
        return result

    def is_output(self, layer: CaughtLayer, tensor: Tensor) -> bool:
        """Tell whether `tensor` is the layer's output, untouched."""
        return self._number_of(tensor) == layer.number and not self._wrote_in_place

    def only_pass_on(self, layer: CaughtLayer, result: Tensor, link: str | None, slot: Slot | None) -> bool:
        """Tell, from the steps' names alone, whether `result` holds the layer's output in its order, under this `link`.

        The steps may reshape it, and put it at this `slot` of a stack. They are read backwards from the result.
        """
        number = self._number_of(result)
        links = []
        while number != layer.number:
            if number is None or number not in self._makers:
                return False
            step = self._makers[number]
            name = name_of(step.function)
            args, kwargs = step.arguments
            given = args[0] if args else None
            if name == "stack" and slot and given and len(given) == slot.members:
                axis = args[1] if len(args) > 1 else kwargs.get("dim", 0)
                if (axis - slot.axis) % self._tensors[number].ndim:
                    return False
                given, slot = given[slot.number], None
            elif name in _LINKS:
                links.append(name)
            elif name not in _RESHAPES or slot:
                return False
            number = given.number if isinstance(given, _Numbered) else None
        return links == ([link] if link else []) and slot is None and not self._wrote_in_place

    def replay(self, layer: CaughtLayer, result: Tensor, dtype: torch.dtype) -> Replay | None:
        """Return the steps from the layer's output to `result`, to be run in `dtype`, or None if there is no way."""
        reached, downstream = {layer.number}, []
        for step in self._steps:
            if not reached.isdisjoint(step.reads):
                reached.update(step.writes)
                downstream.append(step)
        end = self._number_of(result)
        if end is None or end not in reached:
            return None
        needed, kept = {end}, []
        for step in reversed(downstream):
            # A write in place may reach the result through a view, so all of them are kept.
            if step.in_place or needed.intersection(step.writes):
                needed |= step.reads
                kept.append(step)
        others = {number: self._before_writes.get(number, self._tensors[number]) for number in needed - reached}
        return Replay(kept[::-1], layer.number, end, others, dtype)

    def _with_placeholders(self, arguments: Any, numbers: dict[int, int], target: Tensor | None) -> Any:
        """Return a step's arguments as a replay needs them, and save what the step is about to overwrite."""
        if target is not None and id(target) in numbers and self._several_layers:
            # In `a += b` with two layers' outputs, the replay from b needs a as it was.
            self._before_writes[numbers[id(target)]] = target.clone()

        def placeholder(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) in numbers:
                return _Numbered(numbers[id(leaf)])
            return _Overwritten(target.clone()) if target is not None and leaf is target else leaf

        return map_leaves(placeholder, arguments)

    def _follow_link(self, name: str, reads: frozenset[int], writes: tuple[int, ...]) -> bool:
        """Note what comes from a softmax or a sigmoid. Tell whether this step is one, or a `log` or `exp` after one."""
        if name not in _LINKS and reads.isdisjoint(self._after_link):
            return False
        self._after_link.update(writes)
        return name in _LINKS or name in _AFTER_LINK

    def _number_of(self, tensor: Tensor) -> int | None:
        if id(tensor) not in self._numbers:
            tensor = before_cast(tensor, reversed(self._tensors))
        return self._numbers.get(id(tensor))

    def _add(self, tensor: Tensor) -> int:
        number = self._numbers[id(tensor)] = len(self._tensors)
        self._tensors.append(tensor)
        return number


def _changes_precision(name: str, given: Tensor, result: Tensor) -> bool:
    return name in CASTS and given.is_floating_point() and result.is_floating_point() and given.device == result.device


def _clamps_to_one(name: str, args: Any, kwargs: Any) -> bool:
    """ArcFace clamps its cosines to ±1 against rounding. That this changes nothing is checked on each batch."""
    bounds = [*args[1:], *kwargs.values()]
    if name not in ("clamp", "clip") or len(bounds) != 2:
        return False
    return all(isinstance(bound, int | float) and abs(abs(bound) - 1) < 1e-3 for bound in bounds)


@dataclass(frozen=True)
class Replay:
    """Runs logged steps from the tensor numbered `start` to that numbered `end`."""

    steps: list[_Step]
    start: int
    end: int
    others: dict[int, Tensor]
    """What other layers gave, which stays as it was."""
    dtype: torch.dtype

    @property
    def names(self) -> list[str]:
        """The names of the steps."""
        return [name_of(step.function).strip("_") for step in self.steps]

    def __call__(self, output: Tensor) -> Tensor:
        """Run the steps on `output`, which they may change."""
        values = {self.start: output}

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, _Numbered):
                leaf = values[leaf.number] if leaf.number in values else self.others[leaf.number].clone()
            elif isinstance(leaf, _Overwritten):
                leaf = leaf.before.clone()
            return plain(leaf).to(self.dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

        for step in self.steps:
            args, kwargs = map_leaves(fill, step.arguments)
            if step.skipped:
                written = tensors((args, kwargs))[:1]
            elif step.in_place:
                step.function(*args, **kwargs)
                written = tensors(kwargs.get("out", args[0]))
            else:
                written = tensors(step.function(*args, **kwargs))
            values.update(zip(step.writes, written, strict=True))
        return values[self.end].to(output.device, self.dtype)
