"""A report's figures from its per-row records, and how much they would change with another draw of the examples.

All methods see the same draws. scikit-learn is imported on use, since it takes a second.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..base.fields import Fields
from ..laplace import Draws, Likelihood
from ..laplace.gaussian import share_below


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


_DRAWS, _GROUPS = 1000, 1000
FEWEST = 10
"""Resampling fewer examples would claim a precision that they do not have, so their intervals are NaN."""


class Bootstrap:
    """Resamples whole examples, since the tokens or labels of one are not independent. Many are first grouped."""

    def __init__(self, examples: Tensor, seed: int = 0) -> None:
        self._groups = examples.unique(return_inverse=True)[1] % _GROUPS
        sizes = self._groups.bincount().double()
        picks = torch.randint(len(sizes), (_DRAWS, len(sizes)), generator=torch.Generator().manual_seed(seed))
        counts = torch.zeros(picks.shape, dtype=torch.float64).scatter_add_(1, picks, torch.ones(picks.shape).double())
        self._weights = counts / (counts @ sizes)[:, None]
        if len(sizes) < FEWEST:
            self._weights.fill_(torch.nan)

    def __call__(self, values: Tensor, bins: Tensor | None = None) -> Tensor:
        """Return (draws,) means or, given a bin for each value, (draws, bins) shares of those."""
        width, groups = 1 if bins is None else int(bins.max()) + 1, self._weights.shape[1]
        slots = self._groups * width + (0 if bins is None else bins)
        means = self._weights @ slots.bincount(values.double(), groups * width).view(groups, width)
        return means[:, 0] if bins is None else means


def aurocs(ordinary: Tensor, foreign: Tensor, first: Bootstrap, second: Bootstrap) -> Tensor:
    """Return (draws,), to first order: from each row's share of the other set that it is ranked rightly against."""
    below = [_share_below(*pair) for pair in ((-ordinary, -foreign), (foreign, ordinary))]
    return first(below[0]) + second(below[1]) - below[1].mean()


def interval(draws: Tensor, estimate: float) -> list[float]:
    """Return the central 95% of the draws, moved so that their mean is the estimate. Resampling inflates an ECE."""
    return (draws.quantile(draws.new_tensor([0.025, 0.975])) - draws.mean() + estimate).tolist()


def sign_test(gains: Tensor, examples: Tensor) -> dict[str, float]:
    """Count the examples whose rows gain in all and those that lose, and test exactly whether that is chance."""
    from scipy.stats import binomtest

    totals = examples.unique(return_inverse=True)[1].bincount(gains.double())
    better, worse = int((totals > 0).sum()), int((totals < 0).sum())
    return {
        "better": better,
        "worse": worse,
        "p": float(binomtest(better, better + worse).pvalue) if better + worse else 1.0,
    }


def _share_below(values: Tensor, others: Tensor) -> Tensor:
    ordered = others.sort().values
    return (torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)).double() / (
        2 * len(others)
    )


INTERVAL = 0.9
"""The level whose coverage a report shows."""
_BINS = 15

Record = dict[str, Tensor]
"""At least each one's "nll", "loss" and "confidence". A regression's has the share "below" each target."""
Mean = Callable[..., Tensor]
"""Maps a record's values to their (draws,) means or, given a bin for each, to (draws, bins) shares of those."""


def judged(likelihood: Likelihood, draws: Draws, weights: Tensor, fields: Fields, targets: Tensor) -> Record:
    """Compare some rows' predictions with their targets. Each yes or no counts as a prediction of its own."""
    nll = likelihood.nll(draws, weights, targets)
    if not likelihood.discrete:
        below = share_below(draws, weights, targets)
        return {"nll": nll, "loss": (fields.mean - targets).square(), "confidence": -fields.total, "below": below}
    probs = fields.probs[:, -targets.shape[1] :]
    if likelihood.coupled:
        nll, brier, confidence = nll.sum(1), (probs - targets).square().sum(1), probs.amax(1)
        predicted, actual = fields.labels, targets.argmax(1)
    else:
        nll, brier, confidence = nll.unflatten(1, (2, -1)).sum(1), (probs - targets).square(), probs.maximum(1 - probs)
        predicted, actual = (probs > 0.5).long(), (targets > 0.5).long()
    loss = (predicted != actual).float()
    return {
        "nll": nll,
        "loss": loss,
        "confidence": confidence,
        "brier": brier,
        "predicted": predicted,
        "actual": actual,
    }


def resampled(record: Record, mean: Mean) -> dict[str, Tensor]:
    """Return the metrics that are made of means, once for each resampling of the examples."""
    if "below" in record:
        inside = (record["below"] - 0.5).abs() <= INTERVAL / 2
        return {"rmse": mean(record["loss"]).sqrt(), "nll": mean(record["nll"]), "coverage": mean(inside)}
    gaps = mean(record["confidence"] - 1 + record["loss"], _bins(record["confidence"]))
    found = {name: mean(record[name]) for name in ("nll", "brier")}
    return {"accuracy": 1 - mean(record["loss"]), **found, "ece": gaps.abs().sum(1)}


def metrics(record: Record) -> dict[str, float]:
    """Return those for the rows as they are, and the others."""

    def mean(values: Tensor, bins: Tensor | None = None) -> Tensor:
        return values.double().mean() if bins is None else bins.bincount(values.double())[None] / len(bins)

    found = resampled(record, mean)
    if "below" not in record:
        promised, true, _ = reliability(record)
        found |= {
            "mce": (promised - true).abs().max(),
            "aurc": risk_coverage(record["confidence"], record["loss"]).mean(),
        }
    return {name: float(value) for name, value in found.items()}


def reliability(record: Record) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return what was promised and what came true, with each point's share of the rows if it has one."""
    if "below" in record:
        levels, needed = torch.linspace(0, 1, 21), (2 * record["below"].float() - 1).abs().sort().values
        return levels, torch.searchsorted(needed, levels, right=True) / len(needed), None
    confidence, right = record["confidence"].double(), 1 - record["loss"].double()
    bins = _bins(confidence)
    rows, promised, found = (bins.bincount(values) for values in (torch.ones_like(right), confidence, right))
    return (promised / rows)[rows > 0], (found / rows)[rows > 0], rows[rows > 0] / len(bins)


def reliability_bounds(record: Record, examples: Tensor) -> Tensor:
    """Return (2, points): an exact 95% interval of what came true, where each example counts as one row."""
    from scipy.stats import beta

    _, found, shares = reliability(record)
    if shares is None:
        trials = torch.tensor(len(examples.unique()))
    else:
        trials = torch.stack([_bins(record["confidence"]), examples]).unique(dim=1)[0].unique(return_counts=True)[1]
    hits, misses = found * trials, (1 - found) * trials
    low, high = (torch.tensor(own) for own in (beta.ppf(0.025, hits, misses + 1), beta.ppf(0.975, hits + 1, misses)))
    return torch.stack([low.nan_to_num(0), high.nan_to_num(1)])


def risk_coverage(confidence: Tensor, loss: Tensor) -> Tensor:
    """Return the mean loss of the k most confident rows, for each k. Tied rows share their losses."""
    _, groups, sizes = torch.unique(-confidence, return_inverse=True, return_counts=True)
    means = torch.zeros(len(sizes), dtype=torch.float64).index_add_(0, groups, loss.double()) / sizes
    return means.repeat_interleave(sizes).cumsum(0) / torch.arange(1, len(loss) + 1)


def _bins(confidence: Tensor) -> Tensor:
    return (confidence.double() * _BINS).long().clamp(max=_BINS - 1)
