"""The figures that every method is judged by."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor

from .case import Case

Figures = dict[str, dict[str, float]]
"""A method's name, with its setting after a colon, to its figures."""


def quality(probs: Tensor, y: Tensor) -> dict[str, float]:
    """Return the NLL, the Brier score, and in percent the accuracy and the ECE over 15 bins."""
    probs = probs.double().cpu()
    confidence, labels = probs.max(1)
    right = (labels == y).double()
    gaps = torch.bincount((confidence * 15).long().clamp(max=14), confidence - right)
    return {
        "NLL": float(F.nll_loss(probs.clamp(min=1e-30).log(), y)),
        "ECE": 100 * float(gaps.abs().sum()) / len(y),
        "Brier": float((probs - F.one_hot(y, probs.shape[1])).square().sum(1).mean()),
        "accuracy": 100 * float(right.mean()),
    }


def aurocs(case: Case, score: Callable[[str], Tensor]) -> dict[str, float]:
    """Return the AUROC in percent of each foreign set against the test rows. `score` takes the name of a set."""
    test, found = score("test").flatten().cpu(), {}
    for name in case.foreign:
        both = torch.cat([test, score(name).flatten().cpu()])
        found[f"AUROC, {name}"] = 100 * float(roc_auc_score(torch.arange(len(both)) >= len(test), both))
    return found


def entropy(probs: Tensor) -> Tensor:
    """Return the entropy over the last axis."""
    return torch.special.entr(probs).sum(-1)
