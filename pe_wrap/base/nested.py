"""Arrays, and the one walk over the containers in which they travel."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .checks import brief

Path = tuple[str | int, ...]
_PLAIN_LEAVES = frozenset({Tensor, torch.nn.Parameter, int, float, bool, str, type(None)})


def is_array(value: Any) -> bool:
    """Tell whether `value` is a tensor, a NumPy array, a SciPy sparse matrix, a DataFrame or a Series."""
    return isinstance(value, (Tensor, np.ndarray)) or is_table(value) or hasattr(type(value), "tocsr")


def is_table(value: Any) -> bool:
    """Tell whether `value` is a DataFrame or a Series, without importing pandas."""
    return hasattr(type(value), "to_numpy")


def to_tensor(array: Any) -> Tensor:
    """Convert an array or a table of numbers, sharing its memory where torch can. Missing cells become NaN."""
    if isinstance(array, Tensor):
        return plain(array).long() if array.dtype in (torch.uint16, torch.uint32, torch.uint64) else plain(array)
    try:
        values = cells(array)
        if values.dtype.kind == "O":  # Nullable, Arrow and categorical columns. Whole numbers stay so.
            values = np.array(values.tolist())
        values = values if values.dtype.kind in "biuf" else values.astype(object).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"Inputs and targets must be numbers in a regular shape; got a {type(array).__name__}: {brief(error)}. "
            "Encode them as they were for training, or pass collate_fn=."
        ) from None
    wide = (values.dtype.kind == "u" and values.itemsize > 1) or (values.dtype.kind in "iu" and is_table(array))
    return torch.from_numpy(np.require(values, np.int64 if wide else values.dtype.newbyteorder("="), ["C", "W"]))


def cells(array: Any, dtype: Any = None) -> np.ndarray:
    """Read an array, or a frame or a column of any library, by NumPy's protocol. Whatever marks a gap becomes NaN."""
    values = np.asarray(array.toarray() if hasattr(type(array), "tocsr") else unmasked(array), dtype)
    if values.dtype.kind != "O":
        return values
    pandas = sys.modules.get("pandas")  # Its own marks cannot occur unless it is loaded.
    is_missing = pandas.isna if pandas else np.vectorize(lambda value: value is None, otypes=[bool])
    return np.where(is_missing(values), np.nan, values)


def unmasked(value: Any) -> Any:
    """Put NaN where a NumPy masked array, or one in a list, hides a value. Any other conversion would show it."""
    if type(value) in (list, tuple):
        return list(map(unmasked, value))
    if not isinstance(value, np.ma.MaskedArray):
        return value
    return np.where(value.mask, np.nan, value.data) if value.mask.any() else value.data


def is_subclass(tensor: Tensor) -> bool:
    """Tell whether it is an ordinary tensor in a class that adds metadata, as MONAI's and fastai's do."""
    kind = type(tensor)
    return kind not in (Tensor, torch.nn.Parameter) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def plain(tensor: Tensor) -> Tensor:
    """Leave out such metadata."""
    return Tensor.as_subclass(tensor, Tensor) if is_subclass(tensor) else tensor


def children(value: Any) -> Mapping[Any, Any] | None:
    """Return what a container holds, by key, or None if `value` is no container.

    Containers are mappings, lists, tuples, dataclasses, and other objects that carry arrays, such as graphs.
    """
    kind = type(value)
    if kind in (tuple, list):
        return dict(enumerate(value))
    if kind is dict:
        return value
    if kind in _PLAIN_LEAVES or isinstance(value, Tensor | PackedSequence | torch.nn.Module | type) or is_array(value):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_graph(value):
        return value.to_dict()
    named = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return named if any(map(is_array, named.values())) else None


def is_graph(value: Any) -> bool:
    """Tell whether `value` is one batch in an object like those of PyTorch Geometric."""
    return not is_array(value) and hasattr(type(value), "to_dict") and hasattr(type(value), "to")


def walk(value: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    """List everything inside the containers, in order, with the keys that lead to it."""
    if (inner := children(value)) is None:
        return [(path, value)]
    return [found for key, item in inner.items() for found in walk(item, (*path, key))]


def leaves(value: Any) -> list[Any]:
    """List the same without the keys."""
    if type(value) not in (tuple, list):
        if (inner := children(value)) is None:
            return [value]
        value = inner.values()
    return [leaf for item in value for leaf in ((item,) if type(item) in _PLAIN_LEAVES else leaves(item))]


def tensors(value: Any) -> list[Tensor]:
    """List the tensors inside the containers, in order."""
    found = (leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves(value))
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to everything inside the containers, and put the results in new ones of the same classes."""
    if type(value) in (tuple, list):
        return type(value)([map_leaves(function, item) for item in value])
    if (inner := children(value)) is None:
        return function(value)
    if isinstance(value, Mapping):
        return rebuilt(value, {key: map_leaves(function, item) for key, item in inner.items()})
    if isinstance(value, tuple | list):
        items = [map_leaves(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)  # type: ignore[call-arg]
    twin = copy.copy(value)
    for name, item in inner.items():
        if dataclasses.is_dataclass(value):
            object.__setattr__(twin, name, map_leaves(function, item))
        elif (
            isinstance(item, Tensor) and (result := function(item)) is not item
        ):  # The rest is the object's own affair.
            setattr(twin, name, result)
    return twin


def rebuilt(original: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Put `items` in a mapping of the original's class, which a model may read by attribute, if it can be built."""
    if type(original) is not dict:
        with suppress(TypeError):
            return type(original)(items)  # type: ignore[call-arg]
    return items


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
