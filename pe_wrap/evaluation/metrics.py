"""Detection and diversity, from per-row values. scikit-learn is imported on use, since it takes a second."""

import math

import torch
from torch import Tensor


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
