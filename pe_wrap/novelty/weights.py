"""How much each signal counts: by default, or as a few foreign rows suggest."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.minimising import minimise

DEFAULTS = {
    "epistemic": 1.0,
    "weak_evidence": 0.5,
    "between_classes": 2.0,
    "feature_distance": 1.25,
    "feature_pattern": 2.5,
    "early_layer": 0.25,
    "distance": 2.0,
}
_LEAST = 0.2
"""The share of its default that a signal keeps, for the kinds of foreign rows that were not shown."""
_PULL = 1.0
_DAMPED = 8.0


def learnt_weights(names: Sequence[str], ordinary: Tensor, foreign: Tensor) -> list[float]:
    """Fit a class-balanced logistic regression to the (rows, signals) surprises, pulled towards the defaults.

    The weights add up to what the defaults do.
    """
    defaults = torch.tensor([DEFAULTS[name] for name in names], dtype=torch.float64)
    shares, count = defaults / defaults.sum(), min(len(foreign), 100)
    ordinary, foreign = (s.clamp(max=_DAMPED) + (s - _DAMPED).clamp(min=0).log1p() for s in (ordinary, foreign))

    def loss(x: Tensor) -> Tensor:
        weights, offset = x[1:], x[0]
        fit = F.softplus(ordinary @ weights + offset).mean() + F.softplus(-foreign @ weights - offset).mean()
        return count * fit + _PULL * (weights - shares).square().sum() / 2

    bounds = [(-np.inf, np.inf), *[(0, np.inf)] * len(names)]
    weights = minimise(loss, F.pad(shares, (1, 0)), bounds)[0][1:] + 1e-3 * shares
    return (defaults.sum() * (_LEAST * shares + (1 - _LEAST) * weights / weights.sum())).tolist()
