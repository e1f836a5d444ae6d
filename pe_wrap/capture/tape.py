"""Records what a model does after its heads, so that those steps can be run again on other values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..base.nested import map_leaves, plain, tensors
from .head import Part, named_tensor
from .linear import KINDS, Layer, LayerCall, layer_call, marks_of, operands
from .operations import CASTS, Function, before_cast, is_vmapped, name_of, overwritten
from .replay import Overwritten, Replay, Step, Tracked
from .taps import TAPPED, Taps

_LINKS = frozenset({"softmax", "log_softmax", "sigmoid", "expit", "log_sigmoid"})
_AFTER_LINK = frozenset({"log", "exp"})

Change = Callable[[Layer, Function, Any, Any], tuple[Any, Any]]
"""Gives a layer's call other arguments."""


@dataclass
class Root:
    """A call of a layer that was asked for."""

    call: LayerCall
    output: Tensor
    slot: int
    copied: bool = False


class Tape(TorchFunctionMode):
    """Catches some layers' inputs and outputs, and each later call that depends on such an output.

    A mode is local to its thread and sets no hooks. Until a layer runs it costs one lookup a call, and shows
    earlier layers to its `taps`.
    """

    def __init__(
        self, model: nn.Module, layers: Iterable[Layer], taps: Taps | None = None, change: Change | None = None
    ) -> None:
        self._model, self._change, self.taps = model, change, taps or Taps((), None, {})
        self._keys = {
            layer: (layer.kind, layer.side, layer.shape or id(named_tensor(model, layer.weight))) for layer in layers
        }
        self._wanted, self._computed = set(self._keys.values()), any(layer.shape for layer in self._keys)
        self.counts: Counter[Any] = Counter()
        self.roots: dict[Layer, Root] = {}
        self._slots: dict[int, int] = {}
        self._alive: list[Tensor] = []
        self._values: dict[int, Tensor] = {}
        """What slots held before a step wrote into them."""
        self._steps: list[Step] = []
        self._linked: set[int] = set()

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in KINDS and (layer := self._match(func, args, kwargs)):
            return self._record_root(layer, func, args, kwargs)
        result = self._record_step(func, args, kwargs) if self.roots else func(*args, **kwargs)
        if func in TAPPED and len(self.roots) < len(self._keys):
            self.taps.see(func, args, kwargs, result)
        return result

    def calls(self, layer: Layer) -> int:
        """Count the calls with the layer's weight."""
        return int(layer in self.roots) if layer.shape else self.counts[self._keys[layer]]

    def weights(self, part: Part) -> Tensor:
        """Return `Part.select` of what its call was given."""
        call, name = self.roots[part.layer].call, part.layer.bias
        bias = None if name is None else named_tensor(self._model, name) if call.bias is None else call.bias
        bias = None if bias is None else plain(bias).reshape(call.matrices.shape[:2])[part.slice]
        return part.select(call.matrices[part.slice], bias)

    def is_output(self, layer: Layer, tensor: Tensor) -> bool:
        """Tell whether `tensor` is the layer's output, untouched."""
        return self._slot(tensor) == self.roots[layer].slot and not any(step.in_place for step in self._steps)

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
        found = None
        for side, operand in enumerate(operands(func, args, kwargs)):
            # While a graph is traced, the shape of whatever follows the batch is symbolic.
            fixed = self._computed and not is_vmapped(operand) and all(type(size) is int for size in operand.shape)
            for name in (id(operand), tuple(operand.shape)) if fixed else (id(operand),):
                if (key := (KINDS[func], side, name)) in self._wanted:
                    self.counts[key] += 1
                    found = found or next((one for one in self._keys if self._is(one, key, operand)), None)
        return found

    def _is(self, layer: Layer, key: Any, operand: Tensor) -> bool:
        if self._keys[layer] != key or layer in self.roots or self.counts[key] <= layer.order:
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
        if target is not None and id(target) in slots and len(self._keys) > 1:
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
        self._steps.append(Step(func, arguments, reads, writes, target is not None, skipped or guard))
        return result

    def _guards_a_cosine(self, reads: frozenset[int], bounds: list[Any]) -> bool:
        """ArcFace clamps its cosines to ±1 against rounding. That it changes nothing is checked on each batch."""
        direct = any(layer.shape and root.slot in reads for layer, root in self.roots.items())
        return (
            direct and len(bounds) == 2 and all(isinstance(b, int | float) and abs(abs(b) - 1) < 1e-3 for b in bounds)
        )

    def _slot(self, tensor: Tensor) -> int | None:
        return self._slots.get(id(tensor if id(tensor) in self._slots else before_cast(tensor, self._alive[::-1])))

    def _claim(self, tensor: Tensor) -> int:
        # Slots are found by id(), which is unique only while the tensor lives.
        self._slots[id(tensor)] = len(self._alive)
        self._alive.append(tensor)
        return len(self._alive) - 1
