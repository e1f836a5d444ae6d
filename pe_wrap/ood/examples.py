"""Ranks whole sentences, images or series: one is novel if a position is very odd, or if all are a little odd.

B examples, and K signals. The epistemic one is not among them, since its spread is not known until the one pass over
the held-out rows has ended.
"""

from __future__ import annotations

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from .curves import LEVEL, OVERFLOW, Curve, Curves, finite, rank_curve

MIN_EXAMPLES = 20
_SMALL = 1e-3
"""A difference of scores that may be rounding."""
_HIGHEST = 1e4
"""The score of an example that overflows. Far above it, rounding would merge the last knots of the rank."""


class ExampleDetector(NamedTuple):
    """What was learnt of held-out examples. All but the first and the last are `length_corrections`."""

    weights: Annotated[Tensor, "K"]
    """They sum to 1."""
    peak: Annotated[Tensor, "1 4"]
    """For the weighted surprisals of the signals' highest values."""
    each_mean: Annotated[Tensor, "K 4"]
    """For the signals' means."""
    mean: Annotated[Tensor, "1 4"]
    """For the weighted sum of the corrected means."""
    rank: Curve

    @classmethod
    def fit(cls, surprisals: Curves, peaks: Tensor, lengths: Tensor, weights: Tensor) -> ExampleDetector:
        """Take the (B, 2K) result of `peaks`, and the curves of single positions."""
        (highest, means), weights = peaks.chunk(2, dim=1), weights / weights.sum()
        # Among independent positions, the greatest surprisal rises as the log of their number, and a mean does not.
        peak = length_corrections(surprisals(highest) @ weights[:, None], lengths, slope=1)
        each_mean = length_corrections(means, lengths, slope=0)
        mean = length_corrections(for_any_length(means, lengths, each_mean) @ weights[:, None], lengths, slope=0)
        unranked = cls(weights, peak, each_mean, mean, rank=torch.empty(0))
        return unranked._replace(rank=rank_curve(unranked.scores(surprisals, peaks, lengths)[:, 0]))

    def scores(self, surprisals: Curves, peaks: Tensor, lengths: Tensor) -> Tensor:
        """Return (B, 1): the higher of two scores, each of which 5% of ordinary examples take above 1."""
        (highest, means), weights = peaks.chunk(2, dim=1), self.weights[:, None]
        peak = for_any_length(surprisals(highest) @ weights, lengths, self.peak)
        mean = for_any_length(for_any_length(means, lengths, self.each_mean) @ weights, lengths, self.mean)
        # An ordinary peak is mostly chance, so below 1 it falls faster, and leaves the order to the means.
        return torch.maximum(2 * peak - 1, mean).clamp(max=_HIGHEST)

    def to(self, like: Tensor) -> ExampleDetector:
        """Return it in the type and on the device of `like`."""
        return ExampleDetector(*(own.to(like.dtype).to(like.device) for own in self))


def peaks(signals: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """Sum up (N, examples, positions, K) signals at the `real` positions, and count those.

    The last axis of the result has each signal's highest value, and then each one's mean.
    """
    real = torch.ones_like(signals[0, ..., 0], dtype=torch.bool) if real is None else real.to(signals.device)
    real, signals = real.reshape(signals.shape[1:3])[..., None], finite(signals)
    lengths = real.sum(1).to(signals.dtype)
    means = torch.where(real, signals, 0).sum(2) / lengths.clamp(min=1)
    return torch.cat([torch.where(real, signals, -OVERFLOW).amax(2), means], dim=2), lengths[:, 0]


def length_corrections(scores: Tensor, lengths: Tensor, slope: float) -> Tensor:
    """Return (J, 4): what `for_any_length` needs to give (B, J) scores a centre of 0 and a threshold of 1.

    A score may rise with the log of the length, and scatter less. If the examples all have one length, it is taken to
    rise by the given `slope`, and to scatter alike.
    """
    scores = scores.minimum(scores.quantile(0.98, dim=0, interpolation="lower"))  # A wild example must not tilt them.
    middle = lengths.log().mean()
    logs = lengths.log() - middle
    rise = (logs @ scores + 0.1 * slope) / (logs @ logs + 0.1)
    rest = scores - scores.mean(0) - rise * logs[:, None]
    # Independent positions would narrow a mean as the root of their number, and identical ones not at all.
    power = (-logs @ (rest.abs() + _SMALL).log() / (logs @ logs + 0.1)).clamp(0, 0.5)
    scatter = (rest * (power * logs[:, None]).exp()).quantile(LEVEL, dim=0).clamp(min=_SMALL)
    return torch.stack([scores.mean(0) - rise * middle, rise, -scatter.log() - power * middle, power], dim=1)


def for_any_length(scores: Tensor, lengths: Tensor, corrections: Tensor) -> Tensor:
    """Correct the (B, J) scores of examples with (B,) `lengths`, by (J, 4) `length_corrections`."""
    logs, (centre, rise, log_factor, power) = lengths.clamp(min=1).log()[:, None], corrections.unbind(1)
    return (scores - centre - rise * logs) * (log_factor + power * logs).exp()
