"""Remembers the columns of DataFrames, and aligns later ones by name."""

from typing import Any, NamedTuple

from ..base.checks import brief
from ..base.nested import is_table, leaves, map_leaves

Names = tuple[tuple[str, ...], ...]
"""The columns of some DataFrames."""


class Columns(NamedTuple):
    """Those of the first DataFrames that an ensemble saw."""

    inputs: Names = ()
    targets: Names = ()

    def completed(self, inputs: Any, targets: Any) -> "Columns":
        """Take from these what is not yet known."""
        return Columns(self.inputs or columns_of(inputs), self.targets or columns_of(targets))


def columns_of(value: Any) -> Names:
    """Read the names of the DataFrames inside `value`."""
    return tuple(names for leaf in leaves(value) if (names := _names(leaf)))


def aligned(value: Any, known: Names) -> Any:
    """Give each DataFrame inside `value` the order of the known one that it resembles most."""
    waiting = list(known)

    def align(leaf: Any) -> Any:
        if is_table(leaf) and len(leaf.shape) == 1 and hasattr(leaf, "loc"):  # It may be one row of a DataFrame.
            whole = (
                len(leaf) == len(known[0])
                and set(map(str, leaf.index)) == set(known[0])
                and leaf.index.dtype.kind != "i"
            )
            return align(leaf.to_frame().T) if whole else leaf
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
