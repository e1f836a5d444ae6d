"""The record that `features` returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.precision import CPU
from ..base.rows import ALL, Layout
from ..base.table import LayerInput, MemberFeatures, Window


class Features(Sequence[Tensor]):
    """The result of `ProbabilisticEnsemble.features`, which `predict`, `forward` and `sample` accept.

    Entry i is member i's (rows, D) features in float64, as `members[i].to_laplace()` takes them.
    """

    def __init__(
        self, batches: Sequence[Sequence[MemberFeatures]], models: tuple[str, ...], reading: Any, index: Any
    ) -> None:
        self._batches, self._models, self._reading, self._index = batches, models, reading, index

    def __len__(self) -> int:
        return len(self._models)

    def __getitem__(self, member: int) -> Tensor:  # type: ignore[override]
        return torch.cat([batch[member].phi(ALL, torch.float64, CPU) for batch in self._batches])

    def __repr__(self) -> str:
        rows = sum(len(batch[0].logits) for batch in self._batches)
        return f"Features(members={len(self)}, rows={rows})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": [list(map(_packed, batch)) for batch in self._batches]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {"_reading": None, "_index": None} | state, _batches=[list(map(_unpacked, b)) for b in state["_batches"]]
        )


def _packed(found: MemberFeatures) -> dict[str, Any]:
    parts = [part._asdict() | {"window": part.window and tuple(part.window)} for part in found.parts]
    fields = {name: value for name, value in found._asdict().items() if name != "brief"}  # Only a fit has those.
    return fields | {"layout": tuple(found.layout), "parts": parts}


def _unpacked(stored: Any) -> MemberFeatures:
    """Format version 1 stored an object, and versions 1 and 2 have the last layer's input among the other fields."""
    given = stored if isinstance(stored, dict) else vars(stored)
    parts = given.get("parts") or [_earlier_part(part) for part in (*given.get("before", ()), given)]
    parts = tuple(LayerInput(**part | {"window": part["window"] and Window(*part["window"])}) for part in parts)
    rest = {name: given[name] for name in MemberFeatures._field_defaults if name in given}
    rest |= {"activations": given["layers"]} if "layers" in given else {}
    return MemberFeatures(given["logits" if "logits" in given else "mean"], Layout(*given["layout"]), parts, **rest)


def _earlier_part(given: dict[str, Any]) -> dict[str, Any]:
    places, mixing, gain = given["source"], given["mixing"], None
    if given.get("has_bias") and not given["append_one"]:
        places, gain = (places, mixing[1].sum(1, keepdim=True)) if mixing else (places[:, :-1], places[:, -1:])
    has_bias = given["append_one"] or gain is not None
    return {"places": places, "has_bias": has_bias, "gain": gain, "window": given.get("window"), "mixing": mixing}
