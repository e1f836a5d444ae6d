"""Remembers the columns of DataFrames, and aligns later ones by name."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.checks import brief
from ..base.nested import is_array, is_table, leaves, map_leaves, to_tensor

MAX_COLUMNS = 256
"""The widest table whose columns are watched and explained."""

Names = tuple[tuple[str, ...], ...]
"""The columns of some DataFrames."""


class Schema(NamedTuple):
    """Those of the first DataFrames that an ensemble saw, the names of its classes, and how its first labels lay."""

    inputs: Names = ()
    targets: Names = ()
    shifts: bool | None = None
    """Whether a causal model's labels belong to the outputs before them, once that is known; see `Language`."""
    classes: tuple[str, ...] = ()
    """The categories of the first labels that had some, in the order of the outputs."""

    def completed(self, inputs: Any, targets: Any) -> "Schema":
        """Take from these what is not yet known."""
        return self._replace(inputs=self.inputs or columns_of(inputs), targets=self.targets or columns_of(targets))


def columns_of(value: Any) -> Names:
    """Read the names of the DataFrames inside `value`."""
    return tuple(names for leaf in leaves(value) if (names := _names(leaf)))


def aligned(value: Any, known: Names) -> Any:
    """Give each DataFrame inside `value` the order of the known one that it resembles most."""
    if not known:
        return value
    waiting, has_table = list(known), any(is_array(leaf) and len(leaf.shape) > 1 for leaf in leaves(value))

    def align(leaf: Any) -> Any:
        if _is_pandas(leaf) and leaf.ndim == 1 and not has_table:  # It stands for a DataFrame: as a row or a column.
            numbered, labels = leaf.index.dtype.kind == "i", set(map(str, leaf.index))
            if labels in map(set, known) or (not numbered and len(known[0]) > 1):
                return align(leaf.to_frame().T)
            if len(known[0]) == 1 and isinstance(leaf.name, str):
                align(leaf.to_frame())
            return leaf
        if not waiting or not (names := _names(leaf)):
            return leaf
        wanted = max(waiting, key=lambda columns: len(set(columns) & set(names)))
        waiting.remove(wanted)
        if names == wanted:
            return leaf
        if sorted(names) != sorted(wanted) or len(set(names)) < len(names):
            causes = {
                "lacks": [name for name in wanted if name not in names],
                "has the unknown": [name for name in names if name not in wanted],
            }
            cause = " and ".join(f"{verb} columns {brief(some)}" for verb, some in causes.items() if some)
            raise ValueError(
                f"A DataFrame or Series {cause or 'repeats a name, so its columns cannot be matched'}. Give it the "
                "columns that the ensemble was fitted on, in any order, or pass an array in their order."
            )
        return leaf[[leaf.columns[names.index(name)] for name in wanted]]

    return map_leaves(align, value)


def table_of(inputs: Any, integers: bool) -> Tensor | None:
    """Copy the only input, in float32, if it is a table. Whether `integers` are, or are tokens, must be said."""
    found = leaves(inputs)
    if len(found) != 1 or not is_array(found[0]) or len(found[0].shape) != 2 or found[0].shape[1] > MAX_COLUMNS:
        return None
    table = to_tensor(found[0])
    if table.layout != torch.strided or not (integers or table.is_floating_point()):
        return None
    return table.to(torch.float32, copy=True)


def index_of(value: Any) -> Any:
    """Return a copy of the index of the first DataFrame or Series inside `value`, or None."""
    return next((leaf.index.copy(deep=True) for leaf in leaves(value) if _is_pandas(leaf)), None)


def check_order(inputs: Any, targets: Any) -> None:
    """Refuse targets that would go with other rows by their index than by their position."""
    index = index_of(inputs) if _is_pandas(targets) else None
    if index is not None and not index.equals(targets.index) and Counter(index) == Counter(targets.index):
        raise ValueError(
            "The targets have the inputs' index in another order. Pass y.loc[X.index] to pair them by the index, "
            "or y.to_numpy() to pair them by position."
        )


def _is_pandas(leaf: Any) -> bool:
    return hasattr(type(leaf), "iloc")


def _names(leaf: Any) -> tuple[str, ...]:
    return tuple(map(str, leaf.columns)) if is_table(leaf) and len(leaf.shape) == 2 and hasattr(leaf, "columns") else ()
