"""How many neighbouring rows are worth one independent row: τ, for each of S series.

τ is measured on the held-out rows in their order and on the stream, and the larger counts. Shuffled held-out rows show
none, and a young stream cannot yet, so a larger one is feared for a while. The constants were chosen on the made-up
streams of `benchmarks/monitor_streams.py`.
"""

import numpy as np

_SIZES = 2 ** np.arange(9)
"""The lengths b of the stretches whose means are compared."""
_FLUKE, _LIKELY = 1e-4, 0.01
"""The chance that independent rows pass for dependent ones, and that chance once other series have proved to be."""
_ENOUGH = 8
"""A stream's τ is measured on the scales that have had so many steps."""
_SHORT, _CREEPING = 0.7, 0.25
"""Squared steps between neighbours, as a share of those between held-out rows that are picked at random."""
_WANDERS = 2
"""A series wanders if an Allan variance is so many times its first."""
_ONE_BURST, LONGEST_BURST = 20, 256
"""A stream may be in its first burst until its steps add up to so many of those, and for at most so many rows."""
_UNMEASURED = 2**16
"""After n rows, no τ is feared beyond this divided by n."""


class Dependence:
    """The Allan variances of some series: b/2 times the mean squared step between the means of b rows and the next b.

    For independent rows they are equal for all b. A lasting change makes one step, so the largest proves nothing.
    """

    STATE = ("last", "squares", "largest", "steps", "rows")

    def __init__(self, width: int) -> None:
        self.last = np.full((len(_SIZES), width), np.nan)
        self.squares, self.largest = np.zeros_like(self.last), np.zeros_like(self.last)
        self.steps, self.rows = np.zeros(len(_SIZES)), np.zeros((), np.int64)

    def add(self, series: np.ndarray) -> None:
        """Take the next (rows, S) values."""
        means, seen = series, int(self.rows)
        self.rows += len(series)
        for level, size in enumerate(_SIZES.tolist()):
            if not len(means):
                break
            means = np.concatenate([self.last[level, None], means])
            squares = np.square(means[1:] - means[:-1])
            squares = squares[~np.isnan(squares[:, 0])]
            self.squares[level] += squares.sum(0)
            self.largest[level] = np.maximum(self.largest[level], squares.max(0, initial=0))
            self.steps[level] += len(squares)
            self.last[level] = means[-1]
            means = means[1 - seen // size % 2 :]  # The last one may still wait for its partner.
            means = (means[:-1:2] + means[1::2]) / 2

    @property
    def moved(self) -> np.ndarray:
        """(S,): whether each has changed more than once."""
        return (self.squares > self.largest)[0]

    def is_clear(self) -> np.ndarray:
        """Return (S,): which series are dependent beyond doubt, on any scale."""
        return self._exceeds().max(0)

    def of_held_out(self, suspected: bool) -> np.ndarray:
        """Return (S,) τ. Dependence is `suspected` if other series of the same rows have it."""
        return np.where(self._counts(self.is_clear(), suspected), _tau(self._allan(), 0), 1)

    def of_stream(self, variance: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        """Return (S,) τ, given the held-out rows' `variance` and τ. A drift of independent rows must leave it at 1."""
        allan, exceeds = self._allan(), self._exceeds()
        shown = exceeds[:2].any(0) | (allan[0] < _SHORT * variance) & exceeds.any(0) | (held_out > 1)
        found = _tau(allan * (self.steps[:, None] >= _ENOUGH), variance)
        return np.maximum(np.where(self._counts(shown, shown.any()), found, 1), held_out)

    def feared(self, variance: np.ndarray, held_out: np.ndarray, is_column: np.ndarray) -> np.ndarray:
        """Return (S,): the τ that a young stream may yet turn out to have, where the held-out rows showed none.

        That is feared of a series that has shown some, and of a column that creeps. It is feared of all if half the
        inputs have shown some or wander in short steps, or if the stream may still be in its first burst.
        """
        allan, rows, is_young = self._allan(), int(self.rows), self.rows < LONGEST_BURST
        steps, shown = _ratio(allan[0], variance), self.of_stream(variance, held_out) > 1
        found = np.minimum((1 - steps) * _UNMEASURED / max(rows, 1), np.inf if is_young else 2 * _tau(allan, variance))
        wanders = _ratio(self._allan(trimmed=True).max(0), allan[0]) > _WANDERS
        creeps = is_column & self.moved & (steps < _CREEPING) & (wanders | (self.steps[2] < _ENOUGH - 1))

        inputs = self.moved & (is_column | ~self.moved[is_column].any()) & (np.arange(len(steps)) % 2 == 0)
        pace = steps[inputs].clip(max=2).sum() / max(inputs.sum(), 1)
        is_slow = inputs & (shown | (steps < _SHORT) & wanders) & (held_out == 1)
        if is_young and pace < _SHORT and rows * pace < _ONE_BURST:
            return np.full_like(steps, _UNMEASURED / max(rows, 1))
        of_all = np.median(found[is_slow]) if is_slow.sum() >= max(inputs.sum() / 2, 1) else 1
        return np.maximum(found * (shown | creeps) * (held_out == 1), of_all)

    def _allan(self, trimmed: bool = False) -> np.ndarray:
        return (self.squares - trimmed * self.largest) * (_SIZES / 2 / self.steps.clip(min=1))[:, None]

    def _exceeds(self, fluke: float = _FLUKE, margin: float = 1) -> np.ndarray:
        """Return (sizes − 1, S): where means vary more than the steps between single rows can explain."""
        from scipy.special import chdtri

        freedom = 2 / 3 * self.steps[1:, None].clip(min=1)
        return self._allan(trimmed=True)[1:] > self._allan()[0] * (margin + chdtri(freedom, fluke) / freedom)

    def _counts(self, shown: np.ndarray, suspected: bool) -> np.ndarray:
        return shown | suspected & self._exceeds(_LIKELY, margin=0).any(0)


def _tau(allan: np.ndarray, least_variance: np.ndarray | int) -> np.ndarray:
    """Take the larger of b Var(means of b) / Var, and of (1 + r) / (1 − r) for neighbours with the correlation r."""
    variance = (allan / _SIZES[:, None]).sum(0) / 2
    by_steps = _ratio(2 * np.maximum(variance, least_variance), allan[0]) - 1
    return np.maximum(_ratio(allan.max(0), variance), by_steps).clip(min=1)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.ones_like(above), where=below > 0)


def without_single_rows(last: np.ndarray) -> np.ndarray:
    """Blank the latest means that are of so few rows that they tell of one. A restart loses their steps."""
    return np.where(_SIZES[:, None] < 8, np.nan, last)


def as_series(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Bring (rows, S) statistics to the scale of their (S, Q) cuts, and tame their tails. NaN becomes a low value.

    Each makes two series, of its values and of their sizes, since calm and wild spells are dependence too.
    """
    scaled = (values - cuts[:, cuts.shape[1] // 2]) / _spread(cuts)
    series = np.arcsinh(np.nan_to_num(scaled, nan=-1).clip(-1e3, 1e3) / 2)
    return np.stack([series, abs(series)], axis=2).reshape(len(values), 2 * len(cuts))


def remoteness(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Return how many times further out values lie than any held-out one, or less if those had long tails."""
    middle = cuts[:, cuts.shape[1] // 2]
    reach = np.maximum(cuts[:, -1] - middle, middle - cuts[:, 0])
    reach = reach * (0.8 * reach / _spread(cuts)).clip(1, 10)
    return np.nan_to_num(abs(values - middle)).clip(max=1e100) / reach.clip(min=1e-100)


def _spread(cuts: np.ndarray) -> np.ndarray:
    inner, whole = cuts[:, -1 - cuts.shape[1] // 4] - cuts[:, cuts.shape[1] // 4], cuts[:, -1] - cuts[:, 0]
    return np.where(inner > 0, inner, np.where(whole > 0, whole, 1))
