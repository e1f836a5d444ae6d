"""One stream, of rows or of labels: the bets on its indicators, and what they are worth if its rows are dependent."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .dependence import Dependence, as_series, far_ends
from .e_process import BLOCK, Discount, EProcess, Finding
from .indicators import Indicators
from .reference import scattered

_SATURATED = 16.0
"""The surprisal from which a rank is too high for float32."""


class Observed(NamedTuple):
    """What a `Watch` reads of some rows."""

    indicators: np.ndarray
    series: np.ndarray
    is_far: np.ndarray


class Watch:
    """Bets as though rows were independent, and accepts a win only if it survives their dependence."""

    STATE = ("far",)

    def __init__(self, indicators: Indicators, false_alarm: float) -> None:
        reference, self.indicators = indicators.reference, indicators
        self.bets, self._false_alarm = indicators.e_process(false_alarm), false_alarm
        # Whether rows are near-copies shows in what the models make of them, also if only their labels are watched.
        kinds = dict.fromkeys(
            [*indicators.cuts, *(kind for kind in ("signals", "outputs") if kind in reference.counts)]
        )
        cuts = {kind: reference.cuts_of(kind) for kind in kinds}
        self._cuts, names = cuts, [(kind, index) for kind, own in cuts.items() for index in range(len(own))]
        self._held_out = np.hstack([reference.dependence_of(kind) for kind in cuts])
        self._is_column = np.array([kind == "columns" for kind, _ in names])
        self._ends = np.hstack([far_ends(own) for own in cuts.values()])
        self._ends[1, [kind in ("novelty", "signals") for kind, _ in names]] = _SATURATED

        places, listed = {name: place for place, name in enumerate(names)}, indicators.indicators
        self._series = np.array([places[own.kind, 0 if own.kind == "classes" else own.statistic] for own in listed])
        self._is_new_gap = np.array([np.isnan(own.cut) and not own.ordinary for own in listed])
        self._is_end = np.array(
            [own.kind != "classes" and own.cut in cuts[own.kind][own.statistic, [0, -1]] for own in listed]
        )
        self.dependence, self.far = Dependence(len(names)), np.full(len(names), -np.inf)

    def __copy__(self) -> "Watch":
        twin = object.__new__(Watch)
        vars(twin).update(vars(self), bets=copy.copy(self.bets), dependence=copy.copy(self.dependence))
        return twin

    def read(self, values: Mapping[str, Tensor]) -> Observed:
        """Take each kind's (rows, S) statistics."""
        own = {kind: scattered(kind, values[kind][:, : len(cuts)]) for kind, cuts in self._cuts.items()}
        series = np.hstack([as_series(own[kind], cuts) for kind, cuts in self._cuts.items()])
        joined = np.hstack(list(own.values()))
        return Observed(self.indicators.of(values), series, (joined < self._ends[0]) | (joined > self._ends[1]))

    def add(self, rows: Observed, block: slice, clock: int, has_alarm: bool) -> int | None:
        """Take some rows that do not reach beyond a block. If they raise the alarm, return the date of its bet."""
        self.dependence.add(rows.series[block])
        self.far[rows.is_far[block].any(0)] = self.bets.rows // BLOCK
        if self.bets.add(rows.indicators[block], clock, learning=not has_alarm) and not has_alarm:
            return self.bets.confirm(self._discount())
        return None

    def findings(self, least: float) -> list[Finding]:
        """Return the bets whose evidence reaches `least`, the clearest first."""
        return self.bets.findings(least, self._discount())

    def taus(self) -> np.ndarray:
        """Return (S,): how many rows are worth one. The statistics of the first kind that is watched come first."""
        return self.dependence.of_stream(*self._held_out, self._is_column)

    def _discount(self) -> Discount:
        """No dependence explains a gap where held-out rows had none, or a value that lies far beyond them all."""
        is_far = self.far >= self.bets.rows // BLOCK - 1
        is_plain = self._is_new_gap | self._is_end & is_far[self._series]
        taus = np.where(is_plain, 1, self.taus()[self._series])
        return Discount(
            taus, lambda sides, places: self.indicators.bounds(self._false_alarm, (sides, places), taus[places])
        )
