"""Records what a model does after its heads, so that those steps can be run again on other values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..base.internals import is_vmapped, named_tensor
from ..base.nested import map_leaves, plain, tensors
from .head import Part
from .hooks import TAPPED, FeatureHook, Hooks, Inputs, Padding
from .operations import (
    CASTS,
    KINDS,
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
_WATCHED = frozenset({*KINDS, *TAPPED})

Key = tuple[str, int, int | tuple[int, ...]]
"""A kind of call, the side of its weight, and that weight's id or, if it is computed, its shape."""
Change = Callable[[Layer, Function, Any, Any], tuple[Any, Any]]
"""Gives a layer's call other arguments."""


class Tracked:
    """Stands for a tensor that depends on a layer's output."""

    def __init__(self, slot: int) -> None:
        self.slot = slot


class Overwritten:
    """Stands for a tensor that did not depend on a layer until a step wrote into it."""

    __slots__ = ("before",)  # So that it is a leaf among a step's arguments.

    def __init__(self, before: Tensor) -> None:
        self.before = before


class Step(NamedTuple):
    """A recorded call."""

    function: Function
    arguments: Any
    reads: frozenset[int]
    writes: tuple[int, ...]
    in_place: bool
    skipped: bool
    """A link or a change of precision. A replay passes the step's first input on instead."""


@dataclass(frozen=True)
class Replay:
    """Runs steps from one slot to another, with any softmax or sigmoid left out."""

    steps: list[Step]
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
            if isinstance(leaf, Tracked):
                leaf = values[leaf.slot] if leaf.slot in values else self.others[leaf.slot].clone()
            elif isinstance(leaf, Overwritten):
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


@dataclass
class Root:
    """A call of a layer that was asked for."""

    call: LayerCall
    output: Tensor
    slot: int
    copied: bool = False


class Wanted:
    """What tapes of a model look for, by the weights' ids. It holds for as long as the model holds those tensors."""

    def __init__(self, model: nn.Module, layers: Iterable[Layer], hooks: Iterable[FeatureHook] = ()) -> None:
        self.model, self.layers, self.hooks = model, dict[Key, list[Layer]](), dict[int, list[FeatureHook]]()
        self.keys = {one: (one.kind, one.side, one.shape or id(named_tensor(model, one.weight))) for one in layers}
        for layer, key in self.keys.items():
            self.layers.setdefault(key, []).append(layer)
        for tap in dict.fromkeys(hooks):
            self.hooks.setdefault(id(named_tensor(model, tap.weight)), []).append(tap)
        self.computed = any(layer.shape for layer in self.keys)


class Recorder(TorchFunctionMode):
    """Catches some layers' inputs and outputs, and each later call that depends on such an output.

    A mode is local to its thread and sets no hooks. Until a layer runs it costs one lookup a call, and shows
    earlier layers to its `taps`.
    """

    def __init__(
        self, wanted: Wanted, padding: Padding | None = None, inputs: Inputs | None = None, change: Change | None = None
    ) -> None:
        self._wanted, self._change, self.hooks = wanted, change, Hooks(wanted.hooks, padding, inputs or {})
        self.counts: dict[Key, int] = {}
        self.roots: dict[Layer, Root] = {}
        self._slots: dict[int, int] = {}
        self._alive: list[Tensor] = []
        self._values: dict[int, Tensor] = {}
        """What slots held before a step wrote into them."""
        self._steps: list[Step] = []
        self._makers: dict[int, Step] = {}
        self._linked: set[int] = set()
        self._overwritten, self._tapping = False, bool(wanted.hooks)

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _WATCHED:
            return self._record_step(func, args, kwargs) if self.roots else func(*args, **kwargs)
        if func in KINDS and (layer := self._match(func, args, kwargs)):
            return self._record_root(layer, func, args, kwargs)
        result = self._record_step(func, args, kwargs) if self.roots else func(*args, **kwargs)
        if self._tapping and func in TAPPED:
            self.hooks.see(func, args, kwargs, result)
        return result

    def calls(self, layer: Layer) -> int:
        """Count the calls with the layer's weight."""
        return int(layer in self.roots) if layer.shape else self.counts.get(self._wanted.keys[layer], 0)

    def weights(self, part: Part) -> Tensor:
        """Return `Part.select` of what its call was given."""
        call, name = self.roots[part.layer].call, part.layer.bias
        bias = None if name is None else named_tensor(self._wanted.model, name) if call.bias is None else call.bias
        bias = None if bias is None else plain(bias).reshape(call.matrices.shape[:2])[part.slice]
        return part.select(call.matrices[part.slice], bias)

    def is_output(self, layer: Layer, tensor: Tensor) -> bool:
        """Tell whether `tensor` is the layer's output, untouched."""
        return self._slot(tensor) == self.roots[layer].slot and not self._overwritten

    def only_passes_on(self, layer: Layer, result: Tensor, link: str | None, slot: Slot | None) -> bool:
        """Tell, from the steps' names alone, whether `result` holds the layer's output in its order, under this `link`.

        The steps may reshape it, and put it at this `slot` of a stack.
        """
        at, links = self._slot(result), []
        while at != self.roots[layer].slot:
            if at is None or (step := self._makers.get(at)) is None:
                return False
            name, (args, kwargs) = name_of(step.function), step.arguments
            given = args[0] if args else None
            if name == "stack" and slot and given and len(given) == slot.members:
                if ((args[1] if len(args) > 1 else kwargs.get("dim", 0)) - slot.axis) % self._alive[at].ndim:
                    return False
                given, slot = given[slot.number], None
            elif name in _LINKS:
                links.append(name)
            elif name not in _RESHAPES or slot:
                return False
            at = given.slot if isinstance(given, Tracked) else None
        return links == ([link] if link else []) and slot is None and not self._overwritten

    def replayer(self, layer: Layer, result: Tensor, dtype: torch.dtype) -> Replay | None:
        """Return the steps from the layer's output to `result`, to be run in `dtype`, or None if there is no way."""
        start, end = self.roots[layer].slot, self._slot(result)
        reached, steps = {start}, []
        for step in self._steps:
            if not reached.isdisjoint(step.reads):
                reached.update(step.writes)
                steps.append(step)
        if end is None or end not in reached:
            return None
        needed, kept = {end}, []
        for step in reversed(steps):
            # A write in place may reach the result through a view, so all of them are kept.
            if step.in_place or needed.intersection(step.writes):
                needed |= step.reads
                kept.append(step)
        others = {slot: self._values.get(slot, self._alive[slot]) for slot in needed - reached}
        return Replay(kept[::-1], start, end, others, dtype)

    def _match(self, func: Function, args: Any, kwargs: Any) -> Layer | None:
        found, wanted = None, self._wanted
        for side, operand in enumerate(operands(func, args, kwargs)):
            # While a graph is traced, the shape of whatever follows the batch is symbolic.
            fixed = wanted.computed and not is_vmapped(operand) and all(type(size) is int for size in operand.shape)
            for name in (id(operand), tuple(operand.shape)) if fixed else (id(operand),):
                if layers := wanted.layers.get(key := (KINDS[func], side, name)):
                    self.counts[key] = count = self.counts.get(key, 0) + 1
                    found = found or next((one for one in layers if self._is(one, count, operand)), None)
        return found

    def _is(self, layer: Layer, count: int, operand: Tensor) -> bool:
        if count <= layer.order or layer in self.roots:
            return False
        if not layer.shape or torch.compiler.is_exporting():
            return True
        marks = torch.tensor(layer.marks, dtype=torch.float64)
        return bool((marks_of(operand) - marks).norm() <= 0.05 * marks.norm())

    def _record_root(self, layer: Layer, func: Function, args: Any, kwargs: Any) -> Tensor:
        args, kwargs = self._change(layer, func, args, kwargs) if self._change else (args, kwargs)
        output = self._record_step(func, args, kwargs) if self.roots else func(*args, **kwargs)
        if call := layer_call(func, args, kwargs, layer.side, output):
            slot = self._slots[id(output)] if id(output) in self._slots else self._claim(output)
            self.roots[layer] = Root(call, plain(output), slot)
            self._tapping &= len(self.roots) < len(self._wanted.keys)
        return output

    def _record_step(self, func: Function, args: Any, kwargs: Any) -> Any:
        target = overwritten(func, args, kwargs)
        for root in self.roots.values() if target is not None else ():
            if not root.copied:
                root.call = root.call._replace(features=root.call.features.clone())
                root.output, root.copied = root.output.clone(), True
        given = tensors((args, kwargs))
        slots = {id(tensor): slot for tensor in given if (slot := self._slot(tensor)) is not None}
        if not slots:
            return func(*args, **kwargs)
        if target is not None and id(target) in slots and len(self._wanted.keys) > 1:
            self._values[slots[id(target)]] = target.clone()

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) in slots:
                return Tracked(slots[id(leaf)])
            return Overwritten(target.clone()) if target is not None and leaf is target else leaf

        name, first, reads = name_of(func).removesuffix("_"), given[0], frozenset(slots.values())
        guard = name in ("clamp", "clip") and self._guards_a_cosine(reads, [*args[1:], *kwargs.values()])
        arguments = map_leaves(stand_in, (args, kwargs))
        result = first if guard and self._change else func(*args, **kwargs)
        written = tensors(result) if target is None else [target]
        # Dropout in eval mode and casts that change nothing hand back their input.
        if not written or (target is None and result is first):
            return result
        linked = name in _LINKS or bool(reads & self._linked)
        cast = name in CASTS and first.is_floating_point() and written[0].is_floating_point()
        skipped = name in _LINKS or (linked and name in _AFTER_LINK) or (cast and first.device == written[0].device)
        writes = tuple(self._claim(tensor) for tensor in written)
        self._linked.update(writes if linked else ())
        self._steps.append(step := Step(func, arguments, reads, writes, target is not None, skipped or guard))
        self._makers.update(dict.fromkeys(writes, step))
        self._overwritten |= step.in_place
        return result

    def _guards_a_cosine(self, reads: frozenset[int], bounds: list[Any]) -> bool:
        """ArcFace clamps its cosines to ±1 against rounding. That it changes nothing is checked on each batch."""
        direct = any(layer.shape and root.slot in reads for layer, root in self.roots.items())
        return (
            direct and len(bounds) == 2 and all(isinstance(b, int | float) and abs(abs(b) - 1) < 1e-3 for b in bounds)
        )

    def _slot(self, tensor: Tensor) -> int | None:
        return self._slots.get(id(tensor if id(tensor) in self._slots else before_cast(tensor, reversed(self._alive))))

    def _claim(self, tensor: Tensor) -> int:
        # Slots are found by id(), which is unique only while the tensor lives.
        self._slots[id(tensor)] = len(self._alive)
        self._alive.append(tensor)
        return len(self._alive) - 1
