"""What kind of torch call a `TorchFunctionMode` is looking at."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Callable[..., Any]

LAYERS: dict[Function, int] = {F.linear: -1, torch.conv1d: 1, torch.conv2d: 1, torch.conv3d: 1}
"""The functions that can be a head, with the axis that holds their channels."""

_LAYER_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_IN_PLACE = frozenset(f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow"))


class LayerCall(NamedTuple):
    """The arguments of a linear layer or a convolution."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None
    pointwise: bool
    """Whether it applies one matrix at every position, as a linear layer and a plain 1×1 convolution do."""


def layer_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> LayerCall:
    """Read the arguments of a call of one of `LAYERS`."""
    given = dict(zip(_LAYER_ARGUMENTS, args, strict=False), **kwargs)
    weight = given["weight"]
    pointwise = weight.ndim == 2 or (
        weight.ndim > 2
        and all(size == 1 for size in weight.shape[2:])
        and given.get("groups", 1) == 1
        and _all_equal(given.get("stride", 1), 1)
        and (isinstance(given.get("padding"), str) or _all_equal(given.get("padding", 0), 0))
    )
    return LayerCall(given["input"], weight, given.get("bias"), pointwise)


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


def _all_equal(value: Any, expected: int) -> bool:
    return all(item == expected for item in (value if isinstance(value, tuple | list) else [value]))
