"""How many neighbouring rows are worth one independent row: τ, for each of S series. docs/method.md has the rules."""

import numpy as np

_SIZES = 2 ** np.arange(9)
"""The lengths of the stretches whose means are compared."""
_FLUKE = 1e-4
_SHORT, _NARROW, _ALL_SHORT = 0.8, 0.25, 0.6
"""Squared steps between neighbours, as a share of those between held-out rows that are picked at random."""
_FEW, _LONGEST_BURST = 32, 256
_UNMEASURED = 2**14
"""Over n rows, dependence that the held-out rows did not show is taken to last for this many, divided by n."""


class Dependence:
    """The Allan variances of some series: b/2 times the mean squared step between the means of b rows and the next b.

    For independent rows they are equal for all b. A lasting change makes one step, so it hardly passes for dependence.
    """

    STATE = ("last", "squares", "steps", "rows")

    def __init__(self, width: int) -> None:
        self.last, self.squares = np.full((len(_SIZES), width), np.nan), np.zeros((len(_SIZES), width))
        self.steps, self.rows = np.zeros(len(_SIZES)), np.zeros((), np.int64)

    def add(self, series: np.ndarray) -> None:
        """Take the next (rows, S) values."""
        means, seen = series, int(self.rows)
        self.rows += len(series)
        for level, size in enumerate(_SIZES.tolist()):
            if not len(means):
                break
            means = np.concatenate([self.last[level, None], means])
            known = means[int(np.isnan(means[0, 0])) :]
            self.squares[level] += np.square(known[1:] - known[:-1]).sum(0)
            self.steps[level] += len(known) - 1
            self.last[level] = means[-1]
            means = means[1 - seen // size % 2 :]  # The last one may still wait for its partner.
            means = (means[:-1:2] + means[1::2]) / 2
            means = np.where(np.isnan(means), self.last[level], means)

    def of_held_out(self) -> np.ndarray:
        """Return (S,) τ, where it is clearly above 1."""
        return np.where(self._clear().any(0), self._estimate(), 1)

    def of_stream(self, variance: np.ndarray, held_out: np.ndarray, is_column: np.ndarray) -> np.ndarray:
        """Return (S,) τ, given the held-out rows' `variance` and τ. A drift of independent rows must leave it at 1."""
        allan, clear, rows = self._allan(), self._clear(), int(self.rows)
        steps, moved = _ratio(allan[0], variance), allan[0] > 0
        may_wander = (rows < _FEW) | (allan[1:4].mean(0) > 2 * allan[0])
        shown = clear[:2].any(0) | (steps < _SHORT) & clear.any(0) | (steps < _NARROW) & may_wander & moved
        inputs = steps[moved & (is_column | ~is_column.any())]
        if rows < _LONGEST_BURST and (not len(inputs) or np.median(inputs) < _ALL_SHORT):
            shown[:] = True

        is_new = shown & (held_out == 1)
        found = np.maximum(np.where(shown, self._estimate(), 1), held_out)
        found = np.maximum(found, is_new * (1 - steps) * _UNMEASURED / max(rows, 1))
        # What has not moved cannot show its own. And any column may carry its own into what the models make of it.
        typical = np.median(found[moved]) if moved.any() else 1
        found = np.where(moved, found, np.maximum(found, typical))
        return np.where(is_column, found, np.maximum(found, found[is_new & is_column].max(initial=1)))

    def _allan(self) -> np.ndarray:
        return self.squares * (_SIZES / 2 / self.steps.clip(min=1))[:, None]

    def _clear(self) -> np.ndarray:
        """Return (sizes − 1, S): where means vary far more than the steps between single rows can explain."""
        from scipy.special import chdtri

        allan, freedom = self._allan(), 2 / 3 * self.steps[1:, None].clip(min=1)
        return allan[1:] > allan[0] * (1 + chdtri(freedom, _FLUKE) / freedom)

    def _estimate(self) -> np.ndarray:
        """Take the larger of b Var(means of b) / Var, and of (1 + r) / (1 − r) for neighbours with the correlation r."""
        allan = self._allan()
        variance = (allan / _SIZES[:, None]).sum(0) / 2
        return np.maximum(_ratio(allan.max(0), variance), _ratio(2 * variance, allan[0]) - 1).clip(min=1)


def without_single_rows(last: np.ndarray) -> np.ndarray:
    """Blank the latest means that are of so few rows that they tell of one. A restart then loses a step of each."""
    return np.where(_SIZES[:, None] < 8, np.nan, last)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.ones_like(above), where=below > 0)


def as_series(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Bring (rows, S) statistics to the scale of their (S, Q) cuts, and tame their tails. NaN becomes a low value."""
    middle, spread = cuts[:, cuts.shape[1] // 2], _spread(cuts)
    return np.arcsinh(np.nan_to_num((values - middle) / spread, nan=-1).clip(-1e3, 1e3))


def _spread(cuts: np.ndarray) -> np.ndarray:
    inner, whole = cuts[:, -1 - cuts.shape[1] // 4] - cuts[:, cuts.shape[1] // 4], cuts[:, -1] - cuts[:, 0]
    return np.where(inner > 0, inner, np.where(whole > 0, whole, 1))


def far_ends(cuts: np.ndarray) -> np.ndarray:
    """Return (2, S): bounds that ordinary values hardly ever pass. The longer their tails, the further these lie."""
    middle = cuts[:, cuts.shape[1] // 2]
    reach = np.maximum(cuts[:, -1] - middle, middle - cuts[:, 0])
    reach = reach * (2 * reach / _spread(cuts)).clip(2.5, 20) if cuts.shape[1] > 1 else reach + np.inf
    return np.stack([middle - reach, middle + reach])
