"""The one codec: records to plain values and named tensors, and back, as their annotations direct.

A record is a dataclass or a named tuple, and becomes a mapping of its fields. A tensor becomes its name, which is its
path among the records. Where an annotation names a base class, the key "type" holds the name of the subclass.
"""

import dataclasses
import functools
import typing
from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Sizes = dict[str, int]
"""The length of each named axis. `Annotated[Tensor, "C D"]` names two, and "?" is any length.

An axis keeps the length that it first had, except that each item of a tuple or a mapping has its own.
"""


def encode(value: Any, tensors: Tensors, path: str = "") -> Any:
    """Return what JSON can hold, and put the tensors into `tensors`."""

    def inner(key: object, item: Any) -> Any:
        return encode(item, tensors, f"{path}.{key}" if path else str(key))

    if isinstance(value, Tensor):
        tensors[path] = value.contiguous()
        return path
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    kind: Any = type(value)
    if _is_record(kind):
        fields = {name: inner(name, getattr(value, name)) for name in _hints(kind)}
        return fields if kind.__base__ in (object, tuple) else {"type": kind.__name__} | fields
    if isinstance(value, Mapping):
        return {key: inner(key, item) for key, item in value.items()}
    return [inner(*pair) for pair in enumerate(value)] if isinstance(value, tuple | list) else value


def decode(hint: Any, stored: Any, tensors: Mapping[str, Tensor], sizes: Sizes) -> Any:
    """Undo `encode` for a value of the type `hint`. A tensor is copied only once its shape has been checked."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        chosen = next(own for own in arguments if own is not NoneType)
        return None if stored is None else decode(chosen, stored, tensors, sizes)
    if origin is Annotated:
        kind, axes = arguments
        _check_shape(stored, list(_found(stored, tensors).shape) if kind is Tensor else [stored], axes.split(), sizes)
        return decode(kind, stored, tensors, sizes)
    if hint is Tensor:
        return _found(stored, tensors).detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if hint is torch.dtype:
        return {"float32": torch.float32, "float64": torch.float64}[stored]
    if origin is tuple:
        hints = arguments[:1] * len(stored) if arguments[-1] is ... else arguments
        return tuple(decode(own, item, tensors, dict(sizes)) for own, item in zip(hints, stored, strict=True))
    if origin is Mapping:
        return {key: decode(arguments[1], item, tensors, dict(sizes)) for key, item in stored.items()}
    if isinstance(stored, dict):
        kind = _subclass(hint, stored["type"]) if "type" in stored else hint
        fields = _hints(kind)
        return kind(**{name: decode(fields[name], stored[name], tensors, sizes) for name in stored if name != "type"})
    return stored


def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    """Return the type of each field that a record is built from."""
    names = (
        kind._fields if issubclass(kind, tuple) else [field.name for field in dataclasses.fields(kind) if field.init]
    )
    hints = typing.get_type_hints(kind, include_extras=True)
    return {name: hints[name] for name in names}


def _subclass(base: type, name: str) -> type:
    if found := [own for own in _subclasses(base) if own.__name__ == name]:
        return found[0]
    raise NotImplementedError(
        f"This release of pe_wrap has no {base.__name__} {name!r}. Upgrade it to read this state."
    )


def _subclasses(kind: Any) -> Iterator[type]:
    for own in kind.__subclasses__():
        yield own
        yield from _subclasses(own)


def _found(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    if name not in tensors:
        raise ValueError(f"{name} is missing")
    if tensors[name].dtype != torch.float64:
        raise ValueError(f"{name} should be float64, not {tensors[name].dtype}")
    return tensors[name]


def _check_shape(name: object, shape: list[int], axes: list[str], sizes: Sizes) -> None:
    if len(shape) == len(axes):
        lengths = (int(axis) if axis.isdigit() else size for axis, size in zip(axes, shape, strict=True))
        pairs = zip(axes, lengths, strict=True)
        if shape == [length if axis == "?" else sizes.setdefault(axis, length) for axis, length in pairs]:
            return
    raise ValueError(f"{name} should have the shape {[sizes.get(axis, axis) for axis in axes]}, not {shape}")
