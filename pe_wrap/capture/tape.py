"""Records what a model does after its head, so that those steps can be run again on other values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.nested import map_leaves, tensors
from .operations import LAYERS, Function, layer_call, name_of, overwritten
from .taps import TAPPED, Taps

_LINKS = frozenset({"softmax", "log_softmax", "sigmoid", "expit", "log_sigmoid"})
_AFTER_LINK = frozenset({"log", "exp"})
_CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16"})


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that depends on the head's output, which is slot 0."""

    number: int


@dataclass(frozen=True)
class _Overwritten:
    """A copy of a tensor that did not depend on the head until a step wrote into it."""

    before: Tensor


@dataclass(frozen=True)
class _Step:
    function: Function
    arguments: Any
    reads: frozenset[int]
    writes: tuple[int, ...]
    in_place: bool
    skipped: bool
    """A link or a change of precision. A replay passes the step's first input on instead."""


class Tape(TorchFunctionMode):
    """Catches the head's input and output, and each later call that depends on that output.

    A mode is local to its thread and sets no hooks. Until the head runs it costs one lookup a call, and shows
    earlier layers to its `taps`.
    """

    def __init__(self, weight: Tensor, taps: Taps | None = None) -> None:
        self.weight, self.taps = weight, taps or Taps((), None, {})
        self.calls = 0
        self.features: Tensor = weight
        self.output: Tensor = weight
        self.axis = -1
        self._slots: dict[int, int] = {}
        self._alive: list[Tensor] = []
        self._steps: list[_Step] = []
        self._linked: set[int] = set()
        self._copied = False

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in LAYERS and (args[1] if len(args) > 1 else kwargs.get("weight")) is self.weight:
            return self._record_head(func, args, kwargs)
        if self.calls:
            return self._record_step(func, args, kwargs)
        result = func(*args, **kwargs)
        if func in TAPPED:
            self.taps.see(func, args, kwargs, result)
        return result

    def is_head_output(self, tensor: Tensor) -> bool:
        """Tell whether `tensor` is the head's output, untouched."""
        return self._slots.get(id(tensor)) == 0 and not any(step.in_place for step in self._steps)

    def reaches(self, tensor: Tensor) -> bool:
        """Tell whether `tensor` was computed from the head's output."""
        return id(tensor) in self._slots

    def replayer(self, result: Tensor, dtype: torch.dtype) -> Replay:
        """Return the steps from the head's output to `result`, to be run in `dtype`."""
        slot = self._slots[id(result)]
        needed, steps = {slot}, []
        for step in reversed(self._steps):
            # A write in place may reach the result through a view, so all of them are kept.
            if step.in_place or needed.intersection(step.writes):
                needed |= step.reads
                steps.append(step)
        return Replay(steps[::-1], self.output, slot, dtype)

    def _record_head(self, func: Function, args: Any, kwargs: Any) -> Tensor:
        output = func(*args, **kwargs)
        self.calls += 1
        self.features, self.output, self.axis = layer_call(args, kwargs).features, output, LAYERS[func]
        self._claim(output)
        return output

    def _record_step(self, func: Function, args: Any, kwargs: Any) -> Any:
        target = overwritten(func, args, kwargs)
        if target is not None and not self._copied:
            self.features, self.output, self._copied = self.features.clone(), self.output.clone(), True
        reads = frozenset(self._slots[id(t)] for t in tensors((args, kwargs)) if id(t) in self._slots)
        if not reads:
            return func(*args, **kwargs)

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) in self._slots:
                return _Slot(self._slots[id(leaf)])
            return _Overwritten(target.clone()) if target is not None and leaf is target else leaf

        arguments = map_leaves(stand_in, (args, kwargs))
        result = func(*args, **kwargs)
        written = tensors(result) if target is None else [target]
        first = next(iter(tensors((args, kwargs))))
        name = name_of(func).removesuffix("_")
        # Dropout in eval mode and casts that change nothing hand back their input.
        if not written or (target is None and result is first):
            return result
        linked = name in _LINKS or bool(reads & self._linked)
        cast = name in _CASTS and first.is_floating_point() and written[0].is_floating_point()
        skipped = name in _LINKS or (linked and name in _AFTER_LINK) or (cast and first.device == written[0].device)
        writes = tuple(self._claim(tensor) for tensor in written)
        self._linked.update(writes if linked else ())
        self._steps.append(_Step(func, arguments, reads, writes, target is not None, skipped))
        return result

    def _claim(self, tensor: Tensor) -> int:
        # Slots are found by id(), which is unique only while the tensor lives.
        self._slots[id(tensor)] = len(self._alive)
        self._alive.append(tensor)
        return len(self._alive) - 1


class Replay:
    """The steps after the head as a function of its output, with any softmax or sigmoid left out."""

    def __init__(self, steps: list[_Step], original: Tensor, result: int, dtype: torch.dtype) -> None:
        self._steps, self._original, self._result, self.dtype = steps, original, result, dtype

    @property
    def names(self) -> list[str]:
        """The names of the steps, for messages."""
        return [name_of(step.function).strip("_") for step in self._steps]

    def __call__(self, output: Tensor) -> Tensor:
        """Run the steps on `output`, which stands for the head's and is broadcast to its shape."""
        # The original's memory layout is kept, because a later `view` may rely on it.
        values = {0: torch.empty_like(self._original, dtype=self.dtype).copy_(output)}

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                leaf = values[leaf.number]
            elif isinstance(leaf, _Overwritten):
                leaf = leaf.before.clone()
            return leaf.to(self.dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

        for step in self._steps:
            args, kwargs = map_leaves(fill, step.arguments)
            if step.skipped:
                written = tensors((args, kwargs))[:1]
            elif step.in_place:
                step.function(*args, **kwargs)
                written = tensors(kwargs.get("out", args[0]))
            else:
                written = tensors(step.function(*args, **kwargs))
            values.update(zip(step.writes, written, strict=True))
        return values[self._result].to(self.dtype)
