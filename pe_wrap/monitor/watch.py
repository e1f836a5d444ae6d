"""One stream, of rows or of labels: the bets on its indicators, and what they are worth if its rows are dependent."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .dependence import LONGEST_BURST, Dependence, as_series, remoteness
from .e_process import BLOCK, Discount, Finding
from .indicators import Indicators
from .reference import as_array

_FAR, _FURTHER, _FEARED = 1.25, 6, 32
"""A value is far from a `remoteness` of 1.25 + 6 √(τ / held-out rows). There, a feared τ counts for at most 32."""


class Observed(NamedTuple):
    """What a `Watch` reads of some rows."""

    indicators: np.ndarray
    series: np.ndarray
    remoteness: np.ndarray


class Watch:
    """Bets as though rows were independent, and accepts a win only if it survives their dependence. S statistics.

    `farthest` is (S,): the `remoteness` of the latest block, in steps so coarse that it tells of no row.
    """

    STATE = ("farthest",)

    def __init__(self, indicators: Indicators, false_alarm: float) -> None:
        reference, self.indicators = indicators.reference, indicators
        self.bets, self._false_alarm = indicators.e_process(false_alarm), false_alarm
        # These show whether rows are near-copies, also if only their labels are watched.
        companions = [kind for kind in ("signals", "outputs", "columns") if kind in reference.counts]
        self._cuts = {kind: reference.cuts_of(kind) for kind in [*indicators.cuts, *companions]}
        names = [(kind, index) for kind, cuts in self._cuts.items() for index in range(len(cuts))]
        self._kinds, self._held_out = np.array(names)[:, 0], np.hstack(list(map(reference.dependence_of, self._cuts)))
        self.dependence, self.farthest = Dependence(2 * len(names)), np.zeros(len(names))
        self._waiting: tuple[np.ndarray, ...] = ()

        places, listed = {name: place for place, name in enumerate(names)}, indicators.indicators
        self._statistics = np.array([places[own.kind, own.statistic * (own.kind != "classes")] for own in listed])
        self._is_new_gap = np.array([np.isnan(own.cut) and not own.ordinary for own in listed])
        in_units = "columns" if "columns" in indicators.cuts else "outputs"  # Outputs have the longer tails.
        self._is_end = np.array(
            [own.kind == in_units and own.cut in self._cuts[own.kind][own.statistic, [0, -1]] for own in listed]
        )

    def __copy__(self) -> "Watch":
        twin = object.__new__(Watch)
        vars(twin).update(vars(self), bets=copy.copy(self.bets), dependence=copy.copy(self.dependence))
        return twin

    def read(self, values: Mapping[str, Tensor]) -> Observed:
        """Take each kind's (rows, S) statistics. Columns that are not watched may be absent."""
        absent = torch.full((len(values["novelty"]), len(self._kinds)), torch.nan)
        pairs = [(as_array(kind, values.get(kind, absent)[:, : len(cuts)]), cuts) for kind, cuts in self._cuts.items()]
        series, far = (np.hstack([function(*pair) for pair in pairs]) for function in (as_series, remoteness))
        return Observed(self.indicators.of(values), series, np.floor(4 * far.clip(1, 100)) / 4)

    def add(self, rows: Observed, block: slice, clock: int, has_alarm: bool) -> int | None:
        """Take some rows that do not reach beyond a block. If they raise the alarm, return the date of its bet."""
        # A lasting fault would come to pass for dependence. Labels go on, for the interval of the error.
        if not has_alarm or self.bets.rows < LONGEST_BURST or "loss" in self._cuts:
            self._waiting = (*self._waiting, rows.series[block])
        self.farthest = np.maximum(rows.remoteness[block].max(0), self.farthest if self.bets.rows % BLOCK else 0)
        if self.bets.add(rows.indicators[block], clock, learning=not has_alarm) and not has_alarm:
            return self.bets.confirm(self._discount())
        return None

    def settle(self) -> None:
        """Measure the dependence of the rows that have been added. That is much faster for many blocks at once."""
        if self._waiting:
            self.dependence.add(np.concatenate(self._waiting))
            self._waiting = ()

    def findings(self, least: float) -> list[Finding]:
        """Return the bets whose evidence reaches `least`, the clearest first."""
        return self.bets.findings(least, self._discount())

    def taus(self) -> np.ndarray:
        """Return (S,): how many rows may be worth one. The first statistics are those that are watched."""
        measured, is_column, moved = self.measured(), self._kinds == "columns", self.dependence.moved[::2]
        feared = self.dependence.feared(self._held_out[0], self._held_out[1], is_column.repeat(2))
        taus = np.maximum(measured, feared.reshape(-1, 2).max(1))
        # What has not moved cannot show its own. What the models make of a row follows from all of it.
        taus = np.where(moved, taus, np.maximum(taus, np.median(taus[moved]) if moved.any() else 1))
        return np.where(is_column | (self._kinds == "loss"), taus, taus.max())

    def measured(self) -> np.ndarray:
        """Return (S,): the τ that held-out rows or the stream have shown."""
        self.settle()
        return self.dependence.of_stream(*self._held_out).reshape(-1, 2).max(1)

    def _discount(self) -> Discount:
        """No dependence explains a gap where held-out rows had none, or a value that lies far beyond them all."""
        taus, rows = self.taus(), float(self.indicators.reference.counts["novelty"].rows)
        # The fewer independent rows the held-out ones are worth, the less their ends tell of an ordinary range.
        is_far = self.farthest > _FAR + _FURTHER * np.sqrt(taus.clip(max=self.measured() + _FEARED) / rows)
        taus = np.where(self._is_new_gap | self._is_end & is_far[self._statistics], 1, taus[self._statistics])
        return Discount(taus, lambda at: self.indicators.bounds(self._false_alarm, at, taus[at[1]]))
