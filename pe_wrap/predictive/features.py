"""The record that `features` returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.features import HeadFeatures
from ..base.precision import CPU
from ..base.rows import ALL, Layout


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
        plain = [[vars(found) | {"layout": tuple(found.layout)} for found in batch] for batch in self._batches]
        return vars(self) | {"_batches": plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        plain = [[found if isinstance(found, dict) else vars(found) for found in batch] for batch in state["_batches"]]
        batches = [[HeadFeatures(**found | {"layout": Layout(*found["layout"])}) for found in batch] for batch in plain]
        vars(self).update({"_reading": None} | state, _batches=batches)
