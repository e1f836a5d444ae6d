"""How often rows had each indicator, over a fixed number of stretches that grow with the stream."""

import numpy as np

_STRETCHES = 64
FLAGGED, MARKED = 0, 1
"""The first two counts: of rows with `novelty > 0.95`, and of rows whose indicators are known. Those follow."""


class History:
    """`counts` is (stretches, 2 + M), and each stretch has `width` rows."""

    STATE = ("counts", "width")

    def __init__(self, indicators: int) -> None:
        self.counts, self.width = np.zeros((_STRETCHES, 2 + indicators)), np.array(16)

    def add(self, flagged: np.ndarray, indicators: np.ndarray, seen: int) -> None:
        """Take rows that follow `seen` others."""
        while seen + len(indicators) > self.width * _STRETCHES:
            halved = self.counts[::2] + self.counts[1::2]
            self.counts, self.width = np.vstack([halved, 0 * halved]), 2 * self.width
        rows, width = np.column_stack([flagged, np.ones_like(flagged), indicators]), int(self.width)
        for start in range(-(seen % width), len(rows), width):
            self.counts[(seen + start) // width] += rows[max(start, 0) : start + width].sum(0)

    def edges(self, rows: int) -> np.ndarray:
        """Return those of the stretches that the first `rows` rows reach."""
        return np.append(np.arange(0, rows, int(self.width)), rows)

    def shares(self, indicator: int, side: int, rows: int) -> np.ndarray:
        """Return the share of each such stretch that was on this side of an indicator, or NaN if that is not known."""
        counts = self.counts[: len(self.edges(rows)) - 1]
        shares = counts[:, 2 + indicator] / np.where(counts[:, MARKED] > 0, counts[:, MARKED], np.nan)
        return 1 - shares if side else shares
