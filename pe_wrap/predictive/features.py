"""The record that `features` returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.features import HeadFeatures
from ..base.precision import CPU
from ..base.rows import ALL, Layout
from ..base.windows import Window


class Features(Sequence[Tensor]):
    """The result of `ProbabilisticEnsemble.features`, which `predict`, `forward` and `sample` accept.

    Entry i is member i's (rows, D) features in float64, as `members[i].to_laplace()` takes them.
    """

    def __init__(self, batches: Sequence[Sequence[HeadFeatures]], models: tuple[str, ...], reading: Any) -> None:
        self._batches, self._models, self._reading = batches, models, reading

    def __len__(self) -> int:
        return len(self._models)

    def __getitem__(self, member: int) -> Tensor:  # type: ignore[override]
        return torch.cat([batch[member].phi(ALL, torch.float64, CPU) for batch in self._batches])

    def __repr__(self) -> str:
        rows = sum(len(batch[0].mean) for batch in self._batches)
        return f"Features(members={len(self)}, rows={rows})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": [list(map(_packed, batch)) for batch in self._batches]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_reading": None} | state, _batches=[list(map(_unpacked, b)) for b in state["_batches"]])


def _packed(found: HeadFeatures) -> dict[str, Any]:
    window, before = found.window and tuple(found.window), list(map(_packed, found.before))
    return vars(found) | {"layout": tuple(found.layout), "window": window, "before": before}


def _unpacked(stored: Any) -> HeadFeatures:
    """Release 0.1 stored an object, with a flag in place of `routes`."""
    given = {k: v for k, v in (stored if isinstance(stored, dict) else vars(stored)).items() if k != "rowwise"}
    window, before = given.get("window") and Window(*given["window"]), tuple(map(_unpacked, given.get("before", ())))
    given.update(layout=Layout(*given["layout"]), window=window, before=before)
    return HeadFeatures(**given)
