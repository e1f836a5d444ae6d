"""Remembers the columns of DataFrames, and aligns later ones by name."""

from typing import Any

from ..base.checks import brief
from ..base.nested import is_table, leaves, map_leaves

Columns = tuple[tuple[str, ...], ...]
"""The names of each DataFrame among the inputs and the targets."""


def columns_of(value: Any) -> Columns:
    """Read the names of the DataFrames inside `value`."""
    return tuple(names for leaf in leaves(value) if (names := _names(leaf)))


def aligned(value: Any, known: Columns) -> Any:
    """Give each DataFrame inside `value` the order of the known one that it resembles most."""
    waiting = list(known)

    def align(leaf: Any) -> Any:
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
                f"A DataFrame {cause or 'repeats a name, so its columns cannot be matched'}. Give it the columns that "
                "the ensemble was fitted on, in any order, or pass an array in their order."
            )
        return leaf[[leaf.columns[names.index(name)] for name in wanted]]

    return map_leaves(align, value) if known else value


def _names(leaf: Any) -> tuple[str, ...]:
    return tuple(map(str, leaf.columns)) if is_table(leaf) and len(leaf.shape) == 2 and hasattr(leaf, "columns") else ()
