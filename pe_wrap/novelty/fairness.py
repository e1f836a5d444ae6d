"""Evens out the rate of false alarms among predicted classes, and among long and short examples."""

import torch
from torch import Tensor

LEVEL = 0.95


def class_corrections(scores: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return (classes, 2): a factor and an offset for the scores of each predicted class.

    A class is left alone unless the held-out rows show that its rate is not the common one, since a correction that
    is mostly noise hides foreign rows. Otherwise its median and its threshold are moved to those of a typical class.
    """
    from scipy.stats import binom

    sizes = labels.bincount(minlength=classes)
    flagged = labels[scores > scores.quantile(LEVEL)].bincount(minlength=classes)
    rate, marks = float(flagged.sum() / len(scores)), scores.new_zeros(classes, 2)
    chance = torch.tensor(binom.sf(flagged - 1, sizes, rate)).minimum(torch.tensor(binom.cdf(flagged, sizes, rate)))
    for mark, own in zip(marks, scores[labels.argsort()].split(sizes.tolist()), strict=True):
        if len(own):
            mark[:] = own.quantile(own.new_tensor([0.5, min(1, LEVEL + (2 * LEVEL - 1) / len(own))]))
    (middle, threshold), (middles, thresholds) = marks[labels].median(0).values, marks.T
    factors = ((threshold - middle) / (thresholds - middles)).nan_to_num(1.0).clamp(min=1e-3)
    factors = factors.minimum(torch.where(thresholds > threshold, 1.0, 4.0))
    corrections = torch.stack([factors, threshold - factors * thresholds], dim=1)
    return torch.where((chance < 0.005 / (sizes > 0).sum())[:, None], corrections, corrections.new_tensor([1, 0]))


def length_slope(scores: Tensor, lengths: Tensor) -> float:
    """Return how an example's greatest surprise grows with the log of its length.

    Independent positions would give 1, which stands if the held-out examples all have one length.
    """
    logs = lengths.log() - lengths.log().mean()
    return float((logs @ scores + 0.1) / (logs @ logs + 0.1))
