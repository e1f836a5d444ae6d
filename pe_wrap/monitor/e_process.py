"""Bets that rows have an indicator more often, or less often, than ordinary rows could. M indicators, H alternatives.

Arrays have two sides: rows with the indicator, then rows without it. docs/method.md has the argument for the guarantee.
"""

import math
from typing import NamedTuple

import numpy as np

BLOCK = 8
"""Bets are placed and settled for so many rows at a time."""
_CHECKPOINTS = (256, 1024, 4096)
"""After so many rows the stream's own counts may lower the bounds. Later ones would make any trifle an alarm."""
_ALTERNATIVES = np.array([0.02, 0.1, 0.35, 0.9])[:, None]
"""Each bet is that this share of rows has gone over to its side."""
_SETTLING = 12
_AT_ONCE = 0.4
"""The stake on a stream that has drifted from its first row."""


class Finding(NamedTuple):
    """One bet, from the row on which it has gained most."""

    indicator: int
    side: int
    since: int
    rows: int
    hits: int
    """How many of those rows were on its side."""
    evidence: float
    """The log of its gain, less what it costs to have looked at so many bets."""


def upper_bound(hits: np.ndarray, rows: np.ndarray | int, risk: np.ndarray) -> np.ndarray:
    """Return the rate that is exceeded with at most the chance `risk` (Clopper and Pearson, 1934)."""
    from scipy.special import betainccinv

    return np.where((hits < rows) & (risk > 0), betainccinv(hits + 1, np.maximum(rows - hits, 1), risk), 1.0)


class EProcess:
    """While the bounds hold, a bet wins with a chance of at most `risk` times the sum of the `weights` (Ville, 1939).

    The bounds that it draws from the stream fail with at most half that chance. Both arguments are (2, M).
    """

    STATE = ("bounds", "best", "since", "played", "hits", "counts", "waiting", "rows")

    def __init__(self, bounds: np.ndarray, weights: np.ndarray, risk: float) -> None:
        self._risks, shape = weights * risk / 2 / len(_CHECKPOINTS), (2, len(_ALTERNATIVES), bounds.shape[1])
        self._log_weights = np.log(weights / len(_ALTERNATIVES), out=np.full_like(weights, -np.inf), where=weights > 0)[
            :, None
        ]
        self._bar = -math.log(risk) - self._log_weights
        self.bounds, self.best = bounds, np.full(shape, -np.inf)
        self.since, self.played, self.hits = (np.zeros(shape) for _ in range(3))
        self.counts, self.waiting = (np.zeros(shape[2], np.int64) for _ in range(2))
        self.rows = np.zeros((), np.int64)
        self.price()

    def price(self) -> None:
        """Set what a block pays, from the bounds."""
        bounds = self.bounds.clip(max=1 - 1e-12)[:, None]
        self._base = BLOCK * np.log1p(-_ALTERNATIVES)
        self._slope = np.log1p(_ALTERNATIVES / (1 - _ALTERNATIVES) / bounds)

    def add(self, indicators: np.ndarray, clock: int, learning: bool) -> bool:
        """Take (rows, M) indicators that do not reach beyond the block, and tell whether a bet has now won.

        A bet that begins with this block is dated by `clock`. Only while `learning` is the stream taken as ordinary.
        """
        self.waiting += indicators.sum(0)
        self.rows += len(indicators)
        if int(self.rows) % BLOCK:
            return False
        hits = np.array([[self.waiting], [BLOCK - self.waiting]], np.float64)
        stake = _log_stake(int(self.rows) // BLOCK - 1)
        going_on = (self.best >= stake).astype(np.float64)  # The others begin again. All of this is done in place.
        np.maximum(self.best, stake, out=self.best)
        self.best += hits * self._slope + self._base
        self.since -= clock
        for values, step in ((self.since, clock), (self.played, BLOCK), (self.hits, hits)):
            values *= going_on
            values += step
        self.counts += self.waiting
        self.waiting.fill(0)
        if learning and int(self.rows) in _CHECKPOINTS:
            counts = np.stack([self.counts, self.rows - self.counts])
            self.bounds = np.minimum(self.bounds, upper_bound(counts, self.rows, self._risks))
            self.price()
        return bool((self.best >= self._bar).any())

    def began(self) -> int:
        """Return the date of the bet that is furthest ahead."""
        return int(self.since.flat[(self.best - self._bar).argmax()])

    def findings(self, least: float) -> list[Finding]:
        """Return each indicator's best bet on each side, if its evidence reaches `least`. The clearest is first."""
        evidence = self.best - _log_stake((self.rows - self.played) // BLOCK) + self._log_weights
        found = np.flatnonzero((evidence >= least) & (evidence == evidence.max(1, keepdims=True)))
        sides, _, indicators = at = np.unravel_index(
            found[np.argsort(-evidence.flat[found], kind="stable")], evidence.shape
        )
        counts = (own[at].astype(int).tolist() for own in (self.since, self.played, self.hits))
        return list(map(Finding, indicators.tolist(), sides.tolist(), *counts, evidence[at].tolist()))


def _log_stake(block: np.ndarray | int) -> np.ndarray:
    """The stakes of all blocks add up to less than 1, and fall so slowly that a late change costs only a few nats."""
    logs = np.log(block + 1 + _SETTLING)
    later = math.log((1 - _AT_ONCE) * math.log(_SETTLING)) - logs - 2 * np.log(logs)
    return np.where(block, later, math.log(_AT_ONCE))
