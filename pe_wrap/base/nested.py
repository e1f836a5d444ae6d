"""Walks over the lists, tuples and dicts in which tensors travel."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .checks import brief


def is_array(value: Any) -> bool:
    """Tell whether `value` is a tensor, a NumPy array, a SciPy sparse matrix, a DataFrame or a Series."""
    return isinstance(value, Tensor | np.ndarray) or is_table(value) or hasattr(type(value), "tocsr")


def is_table(value: Any) -> bool:
    """Tell whether `value` is a DataFrame or a Series, without importing pandas."""
    return hasattr(type(value), "to_numpy")


def to_tensor(array: Any) -> Tensor:
    """Convert an array or a table of numbers, sharing its memory where torch can. Missing cells become NaN."""
    if isinstance(array, Tensor):
        return plain(array).long() if array.dtype in (torch.uint16, torch.uint32, torch.uint64) else plain(array)
    try:
        values = np.asarray(array.toarray() if hasattr(type(array), "tocsr") else array)
        if values.dtype.kind not in "biuf":
            missing = np.asarray(array.isna()) if hasattr(array, "isna") else False
            values = np.where(missing, np.nan, values.astype(object)).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"Inputs and targets must be numbers in a regular shape; got a {type(array).__name__}: {brief(error)}. "
            "Encode them as they were for training, or pass collate_fn=."
        ) from None
    wide = values.dtype.kind == "u" and values.itemsize > 1
    return torch.from_numpy(np.require(values, np.int64 if wide else values.dtype.newbyteorder("="), ["C", "W"]))


def is_subclass(tensor: Tensor) -> bool:
    """Tell whether it is an ordinary tensor in a class that adds metadata, as MONAI's and fastai's do."""
    kind = type(tensor)
    return kind not in (Tensor, torch.nn.Parameter) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def plain(tensor: Tensor) -> Tensor:
    """Leave out such metadata."""
    return Tensor.as_subclass(tensor, Tensor) if is_subclass(tensor) else tensor


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to everything inside plain containers, and rebuild them."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return rebuilt(value, {key: map_leaves(function, item) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)([map_leaves(function, item) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_make") and not isinstance(value, PackedSequence):
        return value._make(map_leaves(function, item) for item in value)
    return function(value)


def rebuilt(original: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Put `items` in a mapping of the original's class, which a model may read by attribute, if it can be built."""
    if type(original) is not dict:
        with suppress(TypeError):
            return type(original)(items)  # type: ignore[call-arg]
    return items


def leaves(value: Any) -> Iterator[Any]:
    """Yield everything inside the containers, in order."""
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), (list, tuple)):
            waiting += reversed(item)
        elif isinstance(item, (Tensor, int)) or not isinstance(item, Mapping):
            yield item
        else:
            waiting += reversed(list(item.values()))


def tensors(value: Any) -> list[Tensor]:
    """List the tensors inside the containers, in order."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def fields_of(record: Any) -> dict[str, Any]:
    """Return the attributes of an object that carries a batch, such as a dataclass or a graph."""
    if isinstance(record, Tensor | torch.nn.Module | type) or is_array(record):
        return {}
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    named = record.to_dict() if hasattr(type(record), "to_dict") else getattr(record, "__dict__", {})
    return dict(named) if any(map(is_array, leaves(named))) else {}


def tensors_inside(value: Any) -> list[Tensor]:
    """List the tensors inside the containers and inside such objects."""
    return tensors([value, *map(fields_of, leaves(value))])


def common_length(value: Any) -> int | None:
    """Return the length that all arrays inside `value` share, or None if they share none."""
    lengths = {leaf.shape[0] for leaf in leaves(value) if is_array(leaf) and len(leaf.shape)}
    return lengths.pop() if len(lengths) == 1 else None


def take_rows(value: Any, rows: slice | Tensor) -> Any:
    """Take the same rows of every array inside `value`."""

    def take(leaf: Any) -> Any:
        if not is_array(leaf) or not len(leaf.shape):
            return leaf
        if isinstance(leaf, Tensor):
            if leaf.layout == torch.strided:
                return leaf[rows] if isinstance(rows, slice) else plain(leaf)[rows]
            index = torch.arange(leaf.shape[0], device=leaf.device)[rows]
            return leaf.to_sparse_coo().index_select(0, index).to_sparse(layout=leaf.layout)
        table = leaf.tocsr() if hasattr(type(leaf), "tocsr") else getattr(leaf, "iloc", leaf)
        return table[rows if isinstance(rows, slice) else rows.numpy()]

    return map_leaves(take, value)
