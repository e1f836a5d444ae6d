"""Loaders, data sets and arrays, read as a stream of batches."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from ..base.checks import brief
from ..base.nested import common_length, is_array, leaves, take_rows, to_tensor
from .calls import Collate
from .examples import as_loader, first_ndim, is_dataset, is_graph, is_text


def batches(
    data: Any, batch_size: int, name: str, collate: Collate | None = None, ndim: int | None = None
) -> tuple[Iterable[Any], int | None]:
    """Return the batches of `data`, and their number if it is known. See `as_loader` for the last two arguments."""
    data = [data] if is_graph(data) else with_array_targets(data)
    if not (isinstance(data, list) and is_columns(data) and len(data) < 4 and first_ndim(data) != (ndim or 0) - 1):
        data = as_loader(data, batch_size, collate, ndim)
    if is_columns(data):
        rows = count_rows(data, name)
        starts = range(0, rows, batch_size)
        return (take_rows(data, slice(start, start + batch_size)) for start in starts), len(starts)
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            f"{name} must be a DataLoader, an iterable of batches, a Dataset or an (X, y) pair of tensors or "
            f"arrays; got {type(data).__name__}."
        )
    try:
        return data, len(data) if isinstance(data, Sized) else None
    except TypeError:  # A loader over an IterableDataset has __len__ but no length.
        return data, None


def with_array_targets(data: Any) -> Any:
    """Turn the `y` of an `(X, y)` pair into an array if it is a list of numbers."""
    pair = isinstance(data, tuple) and len(data) == 2 and is_array(data[0]) and isinstance(data[1], list)
    return (data[0], np.asarray(data[1])) if pair and not any(map(is_array, leaves(data[1]))) else data


def count_rows(columns: Any, name: str) -> int:
    """Return the number of rows of arrays that hold a whole data set."""
    rows = common_length(columns)
    if rows is None:
        shapes = [tuple(leaf.shape) for leaf in leaves(columns) if is_array(leaf)]
        raise ValueError(
            f"The arrays in {name} must have one row for each example; got shapes {brief(shapes)}. "
            "If they are batches, pass them in a list."
        )
    return rows


def is_columns(data: Any) -> bool:
    """Tell whether `data` holds a whole data set in arrays, as `(X, y)` does, and not a series of batches."""
    if is_array(data):
        return True
    if isinstance(data, Mapping):
        return bool(data) and all(map(is_array, leaves(data)))
    if not isinstance(data, tuple | list) or not data or not is_array(data[-1]):
        return False
    if not all(map(is_array, leaves(data))):
        return False
    # A list of arrays is a list of batches without targets, unless it looks like [X, y].
    differ = len({_kind(item) for item in data}) > 1 or (len(data) == 2 and _is_0_or_1(data[1]) > _is_0_or_1(data[0]))
    like_a_pair = len(data) <= 3 and common_length(data) is not None and differ
    return isinstance(data, tuple) or like_a_pair


def is_data(value: Any, collate: Collate | None, ndim: int | None, inputs: int) -> bool | None:
    """Tell whether an argument of `predict` is data as `fit` takes it, and not one batch. None means either.

    `ndim` is None unless the training batches began with an array or a mapping of them, and they had so many `inputs`.
    """
    if isinstance(value, DataLoader | Dataset | Iterator) or (collate and is_text(value)):
        return True
    if is_array(value) or is_graph(value) or isinstance(value, Mapping | str):
        return False
    if not isinstance(value, tuple | list):
        return (collate is not None or ndim is not None) and (isinstance(value, Iterable) or is_dataset(value))
    if ndim is None or not value:
        return collate is not None and isinstance(value, list)
    if is_array(value[0]) and len(value[0].shape) == ndim:
        return False if len(value) == inputs else None
    return not (len(value) == inputs and first_ndim(value) == ndim and isinstance(value, tuple))


def _is_0_or_1(array: Any) -> bool:
    return is_array(array) and bool(to_tensor((array == 0) | (array == 1)).all())


def _kind(item: Any) -> Any:
    return (tuple(item.shape[1:]), str(getattr(item, "dtype", ""))) if is_array(item) else None
