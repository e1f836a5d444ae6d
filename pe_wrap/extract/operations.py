"""What kind of torch call a `TorchFunctionMode` is looking at."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.nested import is_subclass, map_leaves, plain, tensors

Function = Callable[..., Any]

CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16"})
_IN_PLACE = frozenset(f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow"))


def name_of(function: Function) -> str:
    """Return the name that a function, a method and an operator overload of one operation share."""
    return getattr(function, "__name__", "").split(".")[0].removeprefix("special_")


def overwritten(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the tensor that the call changes in place, if there is one."""
    if isinstance(kwargs.get("out"), Tensor):
        return kwargs["out"]
    name = name_of(function)
    in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    return args[0] if in_place and args and isinstance(args[0], Tensor) else None


def before_cast(tensor: Tensor, known: Iterable[Tensor]) -> Tensor:
    """Return the known tensor that `as_subclass`, which no mode sees, made this one from. Or else return it."""
    if not is_subclass(tensor):
        return tensor
    own = plain(tensor)
    aliases = (
        other for other in known if other.layout == torch.strided and other.untyped_storage() is own.untyped_storage()
    )
    return next((other for other in aliases if other.shape == own.shape and other.stride() == own.stride()), tensor)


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
