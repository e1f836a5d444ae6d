"""The record that `features` returns."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from ..base.rows import ALL, Layout
from ..base.settings import CPU
from ..base.table import FeatureTable, LayerInput, MemberFeatures, Window
from ..compat import results
from .state import State


class Features(Sequence[Tensor]):
    """The result of `ProbabilisticEnsemble.features`, which `predict`, `forward` and `sample` accept.

    Entry i is member i's (rows, D) features in float64, as `members[i].to_laplace()` takes them.
    """

    def __init__(self, tables: Sequence[FeatureTable], state: State, index: Any) -> None:
        self._tables, self._index = tables, index
        self._models, self._reading = _origin(state)

    def __len__(self) -> int:
        return len(self._models)

    @overload
    def __getitem__(self, member: int) -> Tensor: ...

    @overload
    def __getitem__(self, member: slice) -> list[Tensor]: ...

    def __getitem__(self, member: int | slice) -> Tensor | list[Tensor]:
        if isinstance(member, slice):
            return [self[index] for index in range(len(self))[member]]
        return torch.cat([table.members[member].phi(ALL, torch.float64, CPU) for table in self._tables])

    def __repr__(self) -> str:
        return f"Features(members={len(self)}, rows={sum(table.size for table in self._tables)})"

    def __getstate__(self) -> dict[str, Any]:
        """Use plain containers, so that a pickle names no internal class."""
        tables = [table._asdict() | {"members": list(map(_packed, table.members))} for table in self._tables]
        return vars(self) | {"_tables": tables}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        stored = results.features(stored)
        tables = [FeatureTable(**own | {"members": list(map(_unpacked, own["members"]))}) for own in stored["_tables"]]
        vars(self).update(stored, _tables=tables)

    def _tables_for(self, state: State) -> Sequence[FeatureTable]:
        """Return its tables, if they are what a state's members would see."""
        models, reading = _origin(state)
        if self._models != models or self._reading != reading:
            raise ValueError(
                "These features come from other models, other heads or layers, or another variance=. Call features() "
                "again."
            )
        return self._tables


def _origin(state: State) -> tuple[tuple[str, ...], Any]:
    """Return which models and heads features come from, and how their outputs were read."""
    fits = [member.fitted for member in state.members]
    models = tuple(f.fingerprint.digest + f.head.parts[0].layer.weight + str(f.head.slot or "") for f in fits)
    return models, (state.options.variance, [[list(hook) for hook in fit.head.hooks] for fit in fits])


def _packed(member: MemberFeatures) -> dict[str, Any]:
    parts = [part._asdict() | {"window": part.window and tuple(part.window)} for part in member.parts]
    return member._asdict() | {"layout": tuple(member.layout), "parts": parts}


def _unpacked(stored: dict[str, Any]) -> MemberFeatures:
    parts = tuple(
        LayerInput(**part | {"window": part["window"] and Window(*part["window"])}) for part in stored["parts"]
    )
    return MemberFeatures(**stored)._replace(layout=Layout(*stored["layout"]), parts=parts)
