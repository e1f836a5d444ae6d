"""Reads a torch call: its name, what it overwrites and, if it is a linear layer, its input and weights."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.nested import is_subclass, plain, tensors
from ..base.rows import take
from ..base.table import Window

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


ORDINARY, TRANSPOSED, PRODUCT = "", "transposed", "product"
_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm")
WEIGHT_SECOND: frozenset[Function] = frozenset({F.linear, torch.conv1d, torch.conv2d, torch.conv3d})
"""The ordinary layers, which take their input and then their weight."""
KINDS: dict[Function, str] = {
    **dict.fromkeys(WEIGHT_SECOND, ORDINARY),
    **dict.fromkeys((torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d), TRANSPOSED),
    **{getattr(owner, name): PRODUCT for owner in (torch, Tensor) for name in _PRODUCTS},
    **dict.fromkeys((Tensor.__matmul__, torch.einsum), PRODUCT),
}
"""The calls that can be a head. Each is read as one matrix that is applied at every position of its output."""
_ARGUMENTS = {
    ORDINARY: ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    TRANSPOSED: ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"),
}
OWN = "_own"
"""What a model is called beside its backbone."""


class Layer(NamedTuple):
    """One such call, and how to know it among the others of a pass."""

    weight: str
    """The name of its weight or, if that is computed, of a tensor that it is computed from."""
    bias: str | None
    kind: str = ORDINARY
    side: int = 1
    """Which operand is the weight."""
    order: int = 0
    """How many calls with that weight, or with a computed one of its shape, come before it."""
    calls: int = 1
    shape: tuple[int, ...] = ()
    """That of a computed weight."""
    marks: tuple[float, ...] = ()
    """A few entries of a computed weight."""

    @property
    def name(self) -> str:
        """The module's name, or the weight's if no module stands for the call."""
        suffix = r"(^|\.)(parametrizations\.)?weight(_orig|_g|_v|\.original\d*)?$"
        return re.sub(suffix, "", self.weight.removeprefix(f"{OWN}."))


class LayerCall(NamedTuple):
    """What such a call was given."""

    features: Tensor
    """(..., channels)."""
    matrices: Tensor
    """(slices, units, channels, *kernel): a view of the weight. A batched one has several slices."""
    bias: Tensor | None
    axis: int | None
    """The output's axis of units."""
    window: Window | None = None


def operands(function: Function, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the two tensors that a call of one of `KINDS` multiplies, or none if there are not two."""
    if KINDS[function] != PRODUCT:
        return args[:2] if len(args) > 1 else [*args, *(kwargs[name] for name in ("input", "weight")[len(args) :])]
    found = tensors((args, kwargs))[name_of(function) in ("addmm", "baddbmm") :]
    return found if len(found) == 2 else []


def marks_of(weight: Tensor) -> Tensor:
    """Return up to 32 entries, spread evenly."""
    places = torch.linspace(0, weight.numel() - 1, min(32, weight.numel()), dtype=torch.float64).long()
    return take(plain(weight).detach().reshape(-1), places).cpu().double()


def layer_call(function: Function, args: Any, kwargs: Any, side: int, output: Tensor) -> LayerCall | None:
    """Read a call whose operand `side` is the weight. Return None if its units do not all read the same features."""
    pair, kind = operands(function, args, kwargs), KINDS[function]
    features, weight = plain(pair[1 - side]), plain(pair[side])
    if function is F.linear:
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        return LayerCall(features, weight[None], bias, -1) if weight.ndim == 2 else None
    if function is torch.einsum:
        return _einsum(args[0], features, weight, side, output.ndim)
    if kind == PRODUCT:
        bias = args[0] if name_of(function) in ("addmm", "baddbmm") else None
        if weight.ndim == 1:
            return LayerCall(features, weight[None, None], None, None) if side else None
        if features.ndim < 2 or kwargs.get("alpha", 1) != 1:
            return None
        features, weight = (features, weight.mT) if side else (features.mT, weight)
        features = features.expand(*output.shape[:-2], *features.shape[-2:])
        bias = bias if bias is not None and bias.numel() == math.prod(weight.shape[:-1]) else None
        return LayerCall(features, weight[None].flatten(0, -3), bias, -1 if side else output.ndim - 2)
    given = dict(zip(_ARGUMENTS[kind], args, strict=False), **kwargs)
    if given.get("groups", 1) != 1 or features.ndim != weight.ndim:
        return None
    matrices = weight.transpose(0, 1) if kind == TRANSPOSED else weight
    window = _window(given, features, output, kind == TRANSPOSED)
    return LayerCall(features.movedim(1, -1), matrices[None], given.get("bias"), 1, window)


def _window(given: dict[str, Any], features: Tensor, output: Tensor, transposed: bool) -> Window | None:
    """Return None if each position reads only its own."""
    kernel = tuple(given["weight"].shape[2:])

    def sizes(value: Any) -> tuple[int, ...]:
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        return values * (len(kernel) // len(values))

    stride, dilation, padding = sizes(given.get("stride", 1)), sizes(given.get("dilation", 1)), given.get("padding", 0)
    if isinstance(padding, str):
        padding = [step * (size - 1) // 2 * (padding == "same") for step, size in zip(dilation, kernel, strict=True)]
    if max(*kernel, *stride) == 1 and not any(sizes(padding)):
        return None
    grids = (tuple(tensor.shape[2:]) for tensor in (features, output))
    return Window(next(grids), next(grids), kernel, stride, sizes(padding), dilation, transposed)


def _einsum(equation: Any, features: Tensor, weight: Tensor, side: int, ndim: int) -> LayerCall | None:
    terms, _, out = str(equation).replace(" ", "").replace("...", ".").partition("->")
    if terms.count(",") != 1:
        return None
    own, other = terms.split(",")[side], terms.split(",")[1 - side]
    summed, units = set(own) - set(out), [letter for letter in out if letter in own and letter not in other]
    if len(summed) != 1 or summed != set(other) - set(out) or not units or "." in own:
        return None
    inner, unit, positions = summed.pop(), units[-1], out.replace(units[-1], "")
    slices = "".join(letter for letter in positions if letter in own)
    matrices = torch.einsum(f"{own}->{slices}{unit}{inner}", weight)[None].flatten(0, -3)
    ones = features.new_ones([weight.shape[own.index(letter)] for letter in units[:-1]])
    spread = f"{other},{''.join(units[:-1])}->{positions}{inner}".replace(".", "...")
    at = out.index(unit) if "." not in out[: out.index(unit)] else ndim + out.index(unit) - len(out)
    return LayerCall(torch.einsum(spread, features, ones), matrices, None, -1 if at == ndim - 1 else at)
