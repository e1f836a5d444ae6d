"""Metrics of per-row values. scikit-learn and torchmetrics are imported on use, since they take seconds."""

from __future__ import annotations

import math

import torch
from torch import Tensor

BINS = 15
INTERVAL = 0.9


def calibration_errors(confidence: Tensor, correct: Tensor) -> dict[str, float]:
    """Return the expected and the maximum calibration error over equal-width bins of confidence."""
    from torchmetrics.functional.classification import binary_calibration_error

    # torchmetrics would give a confidence of exactly 1 a bin of its own.
    confidence = confidence.double().clamp(0, 1 - 1e-12)
    return {
        "ece": float(binary_calibration_error(confidence, correct.long(), BINS, "l1")),
        "mce": float(binary_calibration_error(confidence, correct.long(), BINS, "max")),
    }


def risk_coverage(confidence: Tensor, loss: Tensor) -> Tensor:
    """Return the mean loss of the k most confident rows, for each k. Tied rows share their losses."""
    _, groups, sizes = torch.unique(-confidence, return_inverse=True, return_counts=True)
    means = torch.zeros(len(sizes), dtype=torch.float64).index_add_(0, groups, loss.double()) / sizes
    return means.repeat_interleave(sizes).cumsum(0) / torch.arange(1, len(loss) + 1)


def roc(ordinary: Tensor, foreign: Tensor) -> tuple[Tensor, Tensor]:
    """Return the false and true positive rates of a score that should be high on foreign rows."""
    from sklearn.metrics import roc_curve

    false, true, _ = roc_curve(*_labelled(ordinary, foreign), drop_intermediate=False)
    return torch.from_numpy(false), torch.from_numpy(true)


def detection(ordinary: Tensor, foreign: Tensor) -> dict[str, float]:
    """Return AUROC, AUPR and the share of ordinary rows flagged when 95% of foreign ones, the positives, are."""
    from sklearn.metrics import auc, average_precision_score

    false, true = roc(ordinary, foreign)
    return {
        "auroc": float(auc(false, true)),
        "aupr": float(average_precision_score(*_labelled(ordinary, foreign))),
        "fpr95": float(false[true >= 0.95][0]),
    }


def diversity(correct: Tensor) -> dict[str, float]:
    """Return four measures of how differently members err, from whether each is right, (members, rows).

    They follow Kuncheva and Whitaker (2003). A measure that is 0/0, as when no member ever errs, is NaN.
    """
    right, (members, rows) = correct.double(), correct.shape
    pairs = tuple(torch.triu_indices(members, members, 1))
    both, neither, first = right @ right.T, (1 - right) @ (1 - right).T, right @ (1 - right).T
    agreeing, differing = (both * neither)[pairs], (first * first.T)[pairs]
    votes, accuracy = right.sum(0), float(right.mean())
    split = float((votes * (members - votes)).mean())
    chance = members * (members - 1) * accuracy * (1 - accuracy)
    return {
        "q_statistic": float(((agreeing - differing) / (agreeing + differing)).nanmean()),
        "disagreement": float((first + first.T)[pairs].mean() / rows),
        "fleiss_kappa": 1 - split / chance if chance else math.nan,
        "kohavi_wolpert": split / members**2,
    }


def _labelled(ordinary: Tensor, foreign: Tensor) -> tuple[Tensor, Tensor]:
    return torch.arange(len(ordinary) + len(foreign)) >= len(ordinary), torch.cat([ordinary, foreign])
