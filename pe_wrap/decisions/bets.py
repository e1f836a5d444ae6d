"""Bets that rows are flagged more often than held-out rows allow, placed from every starting time at once.

On an ordinary stream the wealth is a supermartingale, so it ever reaches 1/δ with probability at most δ (Ville, 1939).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LEVELS = (0.8, 0.95, 0.99, 0.999)
_FOREIGN_SHARES = (0.01, 0.05, 0.25)
_SETTLING = 100


class Bets(NamedTuple):
    """All are (K, J): K kinds of rank, and J bets on each."""

    thresholds: Tensor
    bounds: Tensor
    """The most that an ordinary row's chance to exceed the threshold can be."""
    hopes: Tensor
    """The chance that the bet is on."""

    @classmethod
    def of(cls, knots: Sequence[Tensor], risk: float, worth: float) -> "Bets":
        """Take each rank's values at held-out rows, k / (n + 1) from k = 1 on. Some bound fails with at most `risk`.

        Ranks among n rows are off by about 1/√n, always the same way, so a bet against their nominal rate would win.
        Those rows also shaped the score that ranks them, so each counts as only `worth` of an independent one.
        """
        from scipy.stats import beta

        thresholds = torch.stack(
            [own[(torch.searchsorted(own, own.new_tensor(_LEVELS)) - 1).clamp(min=0)] for own in knots]
        )
        places = torch.stack([1 / own[:1] for own in knots]).round()
        below = (thresholds * places).round()
        bounds = torch.from_numpy(beta.isf(risk / thresholds.numel(), worth * (places - below), worth * below)).clamp(
            max=1 - 1e-9
        )
        thresholds, bounds = (values.repeat_interleave(len(_FOREIGN_SHARES), dim=1) for values in (thresholds, bounds))
        return cls(thresholds, bounds, bounds + (1 - bounds) * bounds.new_tensor(_FOREIGN_SHARES * len(_LEVELS)))

    def log_gains(self, flagged: Tensor) -> Tensor:
        """Map (rows, K, J) shares of flagged positions to the log of the factor on each bet's wealth."""
        return (flagged * self.hopes / self.bounds + (1 - flagged) * (1 - self.hopes) / (1 - self.bounds)).log()


class Wealth(NamedTuple):
    """In logs, for each bet. Each row brings a new stake, and all the stakes add up to at most 1."""

    total: Tensor
    best: Tensor
    """What the most successful stake has grown to."""
    start: Tensor
    """The row that brought it."""

    def after(self, log_gains: Tensor, seen: int) -> "Wealth":
        """Return the wealth after each further row, along a new first axis, if `seen` rows came before."""
        grown = log_gains.cumsum(0)
        stakes = log_stake(seen + torch.arange(len(grown), dtype=torch.float64))[:, None, None] - (grown - log_gains)
        best, start = stakes.cummax(0)
        return Wealth(
            grown + torch.logaddexp(self.total, stakes.logcumsumexp(0)),
            grown + torch.maximum(self.best, best),
            torch.where(self.best >= best, self.start, seen + start),
        )


def log_stake(rows: Tensor) -> Tensor:
    """Return the log of each row's stake. It falls so slowly that a late change costs only a few nats more."""
    logs = (rows + 1 + _SETTLING).log()
    return math.log(math.log(_SETTLING)) - logs - 2 * logs.log()
