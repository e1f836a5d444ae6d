"""Bets that rows have an indicator more often, or less often, than ordinary rows could. M indicators, H alternatives.

Arrays have two sides: rows with the indicator, then rows without it. docs/method.md has the argument for the guarantee.
"""

import math
from collections.abc import Callable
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


class Discount(NamedTuple):
    """What dependence takes from the bets."""

    taus: np.ndarray
    """(M,): how many rows are worth one."""
    bounds: Callable[[tuple[np.ndarray, np.ndarray]], np.ndarray]
    """Maps sides and indicators to the bounds that so many times fewer held-out rows would give."""


def upper_bound(hits: np.ndarray, rows: np.ndarray | int, risk: np.ndarray) -> np.ndarray:
    """Return the rate that is exceeded with at most the chance `risk` (Clopper and Pearson, 1934)."""
    from scipy.special import betainccinv

    return np.where((hits < rows) & (risk > 0), betainccinv(hits + 1, np.maximum(rows - hits, 1e-9), risk), 1.0)


class EProcess:
    """While the bounds hold, a bet wins with a chance of at most `risk` times the sum of the `weights` (Ville, 1939).

    The bounds that it draws from the stream fail with at most half that chance. Both arguments are (2, M).
    """

    STATE = ("bounds", "best", "since", "played", "hits", "counts", "learnt", "waiting", "rows")

    def __init__(self, bounds: np.ndarray, weights: np.ndarray, risk: float) -> None:
        self._risks, shape = weights * risk / 2 / len(_CHECKPOINTS), (2, len(_ALTERNATIVES), bounds.shape[1])
        self._log_weights = np.log(weights / len(_ALTERNATIVES), out=np.full_like(weights, -np.inf), where=weights > 0)[
            :, None
        ]
        self._bar = -math.log(risk) - self._log_weights
        self.bounds, self.best = bounds, np.full(shape, -np.inf)
        self.since, self.played, self.hits = (np.zeros(shape) for _ in range(3))
        self.counts, self.waiting = (np.zeros(shape[2], np.int64) for _ in range(2))
        self.learnt, self.rows = np.zeros((len(_CHECKPOINTS), *bounds.shape)), np.zeros((), np.int64)
        self.price()

    def price(self) -> None:
        """Set what a block pays, from the bounds."""
        self._base, self._slope = BLOCK * np.log1p(-_ALTERNATIVES), _slope(_ALTERNATIVES, self.bounds[:, None])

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
            counts = self.learnt[_CHECKPOINTS.index(int(self.rows))] = np.stack([self.counts, self.rows - self.counts])
            self.bounds = np.minimum(self.bounds, upper_bound(counts, self.rows, self._risks))
            self.price()
        return bool((self.best >= self._bar).any())

    def confirm(self, discount: Discount) -> int | None:
        """Return the date of the bet that is furthest ahead, if it wins in spite of the `discount`.

        A bet that had won, and of whose gain nothing is left, is given up, so that it does not dilute a later change.
        """
        stakes, has_won = self._stakes(), self.best >= self._bar
        best = self._discounted(has_won, discount)
        self.best[has_won & (best <= stakes)] = -np.inf
        return int(self.since.flat[(best - self._bar).argmax()]) if (best >= self._bar).any() else None

    def findings(self, least: float, discount: Discount) -> list[Finding]:
        """Return each indicator's best bet on each side, if its evidence reaches `least`. The clearest is first."""
        cost = self._stakes() - self._log_weights
        evidence = self._discounted(self.best >= least + cost, discount) - cost
        found = np.flatnonzero((evidence >= least) & (evidence == evidence.max(1, keepdims=True)))
        sides, _, indicators = at = np.unravel_index(
            found[np.argsort(-evidence.flat[found], kind="stable")], evidence.shape
        )
        counts = (own[at].astype(int).tolist() for own in (self.since, self.played, self.hits))
        return list(map(Finding, indicators.tolist(), sides.tolist(), *counts, evidence[at].tolist()))

    def _stakes(self) -> np.ndarray:
        return _log_stake((self.rows - self.played) // BLOCK)

    def _discounted(self, among: np.ndarray, discount: Discount) -> np.ndarray:
        """Return `best`, with some bets played again as though all counts were τ times smaller. None gains by it."""
        sides, kinds, places = at = np.nonzero(among & (discount.taus > 1))
        taus, alternatives, learnt = discount.taus[places], _ALTERNATIVES[kinds, 0], self.learnt[:, :, places]
        own = upper_bound(self.learnt[:, sides, places] / taus, learnt.sum(1) / taus, self._risks[sides, places])
        bounds = np.minimum(discount.bounds((sides, places)), own.min(0))
        gains = self.hits[at] * _slope(alternatives, bounds) + self.played[at] * np.log1p(-alternatives)
        best = self.best.copy()
        best[at] = np.minimum(best[at], self._stakes()[at] + gains / taus)
        return best


def _slope(alternatives: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return how much more a row on a bet's side adds to its log than another row does."""
    return np.log1p(alternatives / (1 - alternatives) / bounds.clip(max=1 - 1e-12))


def _log_stake(block: np.ndarray | int) -> np.ndarray:
    """The stakes of all blocks add up to less than 1, and fall so slowly that a late change costs only a few nats."""
    logs = np.log(block + 1 + _SETTLING)
    later = math.log((1 - _AT_ONCE) * math.log(_SETTLING)) - logs - 2 * np.log(logs)
    return np.where(block, later, math.log(_AT_ONCE))
