"""How far a row lies from the data, in a way that should make an answer less sure. B rows, K signals.

Blur, noise and low contrast mostly leave the answers right. They show most in the earliest layer, or have already
weakened the logits. So only the surprisal that those two leave unexplained counts:

    excess = (feature_distance + feature_pattern − min(max(early_layer, weak_evidence), 12) − 3)₊
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .curves import Curves, finite, surprisal_curve
from .signals import TAIL, Signal

_RAISING, _EXCUSING = ("feature_distance", "feature_pattern"), ("early_layer", "weak_evidence")
_MOST_EXCUSED = 12.0
"""Without this, an input that is far out in every layer would excuse itself."""


def fit_curves(signals: Sequence[Signal], values: Tensor) -> dict[str, Tensor] | None:
    """Return the surprisal of each signal that counts, from (B, K) held-out `values`. None if they are missing."""
    columns = dict(zip((signal.name for signal in signals), finite(values).T, strict=True))
    if not columns.keys() >= set(_RAISING):
        return None
    return {name: surprisal_curve(columns[name]) for name in (*_RAISING, *_EXCUSING) if name in columns}


class Excess:
    """Maps the (B, K) values of these `signals` to (B,), in the type and on the device of `like`."""

    def __init__(self, curves: Mapping[str, Tensor], signals: Sequence[Signal], like: Tensor) -> None:
        names = [signal.name for signal in signals]
        self._columns = torch.tensor([names.index(name) for name in curves]).to(like.device)
        self._surprisals = Curves(list(curves.values()), like)

    def __call__(self, values: Tensor) -> Tensor:
        surprisals = self._surprisals(finite(values.index_select(1, self._columns)))
        excused = surprisals[:, len(_RAISING) :].amax(1).clamp(max=_MOST_EXCUSED)
        return (surprisals[:, : len(_RAISING)].sum(1) - excused - TAIL).relu()
