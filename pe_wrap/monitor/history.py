"""Sums over stretches of a stream, in constant memory, and the error that labelled rows show."""

from typing import NamedTuple

import numpy as np

from .e_process import BLOCK

_STRETCHES = 64
_BATCHES = 16


class History:
    """The whole stream. `counts` is (stretches, K), and each stretch has `width` rows."""

    STATE = ("counts", "width")

    def __init__(self, sums: int) -> None:
        self.counts, self.width = np.zeros((_STRETCHES, sums)), np.array(16)

    def add(self, rows: np.ndarray, seen: int) -> None:
        """Take (rows, K) that follow `seen` others."""
        while seen + len(rows) > self.width * _STRETCHES:
            halved = self.counts[::2] + self.counts[1::2]
            self.counts, self.width = np.vstack([halved, 0 * halved]), 2 * self.width
        width = int(self.width)
        for start in range(-(seen % width), len(rows), width):
            self.counts[(seen + start) // width] += rows[max(start, 0) : start + width].sum(0)

    def stretches(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the edges and the sums of those that the first `rows` rows reach."""
        starts = np.arange(0, rows, int(self.width))
        return np.append(starts, rows), self.counts[: len(starts)]


class Latest:
    """The sums of the latest blocks of a stream, the newest last."""

    STATE = ("counts",)

    def __init__(self, sums: int) -> None:
        self.counts = np.zeros((_STRETCHES, sums))

    def add(self, rows: np.ndarray, seen: int) -> None:
        """Take (rows, K) that follow `seen` others."""
        blocks = (seen + np.arange(len(rows))) // BLOCK - (seen - 1) // BLOCK
        counts = np.vstack([self.counts, np.zeros((blocks.max(initial=0), rows.shape[1]))])
        np.add.at(counts, _STRETCHES - 1 + blocks, rows)
        self.counts = counts[-_STRETCHES:]


class Error(NamedTuple):
    """The error rate, or the RMSE, of the latest labelled rows. It has clearly risen if `low > held_out`."""

    recent: float
    low: float
    high: float
    """The ends of a 95% interval, which allows for rows that depend on their neighbours."""
    held_out: float
    """The same figure on the held-out rows, or NaN if an earlier release calibrated the ensemble."""
    rows: int
    """How many labelled rows count: about the latest 500."""


def error_of(sums: np.ndarray, tau: float, held_out: float, is_rate: bool) -> Error:
    """Sum up (stretches, 3) numbers of examples, numbers of answers, and sums of mistakes or of squared errors.

    So many rows are worth one as `tau` says, or as the steps between their batches say if that is more.
    """
    from scipy.stats import beta, chi2

    sums = sums[sums[:, 0] > 0]
    rows, answers, total = sums.sum(0)
    mean, worth = total / answers, rows / tau
    batches = np.array([own.sum(0) for own in np.array_split(sums, min(len(sums), _BATCHES))])
    scatter = np.square(np.diff(batches[:, 2] - mean * batches[:, 1])).sum() / 2 / answers**2
    if scatter > 0:
        worth = min(worth, (mean * (1 - mean) if is_rate else 2 * mean**2) / scatter * (1 - 1 / len(batches)))
    worth = max(worth, 1)
    if not is_rate:
        low, high = np.sqrt(mean * worth / chi2.isf([0.025, 0.975], worth))
        return Error(float(mean**0.5), float(low), float(high), held_out**0.5, int(rows))
    wrong, right = mean * worth, (1 - mean) * worth
    low, high = beta.ppf(0.025, wrong, right + 1) if wrong else 0, beta.isf(0.025, wrong + 1, right) if right else 1
    return Error(float(mean), float(low), float(high), held_out, int(rows))
