"""How good predictions are, from a record with a few numbers for each row or output."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..base.fields import Fields
from ..laplace import Draws, Likelihood
from ..laplace.gaussian import cdf, total_variance
from ..laplace.likelihood import mix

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
        below = mix(cdf((targets - draws.mean) / total_variance(draws).sqrt(), draws.df), weights)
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


def risk_coverage(confidence: Tensor, loss: Tensor) -> Tensor:
    """Return the mean loss of the k most confident rows, for each k. Tied rows share their losses."""
    _, groups, sizes = torch.unique(-confidence, return_inverse=True, return_counts=True)
    means = torch.zeros(len(sizes), dtype=torch.float64).index_add_(0, groups, loss.double()) / sizes
    return means.repeat_interleave(sizes).cumsum(0) / torch.arange(1, len(loss) + 1)


def _bins(confidence: Tensor) -> Tensor:
    return (confidence.double() * _BINS).long().clamp(max=_BINS - 1)
