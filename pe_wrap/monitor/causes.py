"""Puts what the bets have found into words."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..passes.state import Parts
from .e_process import Finding
from .indicators import KINDS, Indicator, Indicators
from .reference import OF_THE_FIT, SERVED


class Cause(NamedTuple):
    """One thing that moved, with the indicator and the side that show it best."""

    name: str
    sentence: str
    later: str
    """The sentence once further rows have come."""
    evidence: float
    indicator: int
    side: int

    def passed(self) -> "Cause":
        """Return it as it is told after further rows."""
        return self._replace(sentence=self.later)


def clearest(causes: Iterable[Cause]) -> list[Cause]:
    """Keep each name's clearest, or of equals the first. Columns come before what follows from them."""
    found: dict[str, Cause] = {}
    for cause in sorted(causes, key=lambda own: (own.name in ("novelty", "predictions", "loss"), -own.evidence)):
        found.setdefault(cause.name, cause)
    return list(found.values())


class Runs:
    """Each column's latest value, the row since which it has had no other, and whether it was ever NaN."""

    STATE = ("values", "since", "gaps")

    def __init__(self, width: int) -> None:
        self.values, self.since, self.gaps = np.full(width, np.nan), np.zeros(width, np.int64), np.zeros(width, bool)

    def add(self, rows: np.ndarray, seen: int) -> None:
        """Take (rows, W) that follow `seen` others."""
        changed = rows != np.concatenate([self.values[None], rows[:-1]])
        self.since = np.where(changed.any(0), seen + len(rows) - 1 - changed[::-1].argmax(0), self.since)
        self.values, self.gaps = rows[-1].astype(np.float64), self.gaps | np.isnan(rows).any(0)


class Wording:
    """Names and describes the indicators of one ensemble."""

    def __init__(self, parts: Parts, indicators: Indicators, runs: Runs) -> None:
        models, state = parts
        assert state.applied.detector is not None
        self._likelihood, self._outputs, self._indicators, self._runs = (
            state.fitted.likelihood,
            state.first_head.outputs,
            indicators,
            runs,
        )
        self._signals = [signal.name for signal in state.applied.detector.signals]
        self._columns = _column_names(state.options.columns.inputs, len(runs.values))
        self._classes = {number: name for name, number in models.adapter(state.spec).labels.items()}
        self._targets = [name for names in state.options.columns.targets for name in names]
        self._unit = "rows" if state.first_head.position_axes == 1 else "sampled positions"

    def causes(self, findings: Sequence[Finding], rows: int, settled: int) -> list[Cause]:
        """Describe each name's first finding, after `rows` rows of which the bets have `settled` some."""
        first: dict[str, Finding] = {}
        for finding in findings:
            indicator = self._indicators.indicators[finding.indicator]
            name = next(name for name, kinds in KINDS.items() if indicator.kind in kinds)
            name = self._columns[indicator.statistic] if name == "columns" else name
            best = first.setdefault(name, finding)
            if self._says_more(finding) and not self._says_more(best):
                first[name] = finding._replace(evidence=best.evidence)
        return [
            Cause(name, *self._sentences(own, rows, settled), own.evidence, own.indicator, own.side)
            for name, own in first.items()
        ]

    def signals(self, findings: Sequence[Finding]) -> tuple[str, ...]:
        """Return the signals of novelty that have risen."""
        indicators = (self._indicators.indicators[finding.indicator] for finding in findings if not finding.side)
        return tuple(
            dict.fromkeys(self._signal(indicator) for indicator in indicators if indicator.kind in ("signals", "peaks"))
        )

    def fact(self, indicator: Indicator, side: int) -> str:
        """Complete "rows ..." for those on this side of an indicator."""
        direction = "below" if side else "above"
        if math.isnan(indicator.cut):
            return "have a value" if side else "are missing" if indicator.kind == "columns" else "have no answer"
        if indicator.kind == "classes":
            return self._of_classes(indicator.statistic, side)
        if indicator.kind == "columns":
            gaps = (
                self._runs.gaps[indicator.statistic]
                or self._indicators.reference.counts["columns"].missing[indicator.statistic]
            )
            return f"are {'missing or ' if side and gaps else ''}{direction} {self._cut(indicator)}"
        if indicator.kind == "peaks":
            summary = "peak" if indicator.statistic < len(self._signals) - 1 else "mean"
            return f"have a {'low' if side else 'high'} {summary} of the signal {self._signal(indicator)}"
        if indicator.kind in OF_THE_FIT:
            subject = "a novelty" if indicator.kind == "novelty" else f"the signal {self._signal(indicator)}"
            return f"have {subject} {direction} {math.floor(-1000 * math.expm1(-indicator.cut)) / 1000:g}"
        if indicator.kind == "loss" and self._likelihood.discrete:
            wrong = (
                f"have over {indicator.cut:.0%} of their labels wrong"
                if self._likelihood.name == "multilabel"
                else "are wrong"
            )
            return wrong if indicator.statistic == SERVED else f"{wrong} before calibration"
        return f"have {self._output(indicator)} {direction} {self._cut(indicator)}"

    def _says_more(self, finding: Finding) -> bool:
        """NaN lies above no cut, so new gaps must not pass for low values. And users see the calibrated answers."""
        indicator = self._indicators.indicators[finding.indicator]
        return (
            indicator.statistic == SERVED
            if indicator.kind == "loss"
            else math.isnan(indicator.cut) and not finding.side
        )

    def _sentences(self, finding: Finding, rows: int, settled: int) -> tuple[str, str]:
        indicator, table = self._indicators.indicators[finding.indicator], self._indicators.reference.table
        share, since, fact = finding.hits / finding.rows, finding.since, self.fact(indicator, finding.side)
        usual = _percent(ordinary := 1 - indicator.ordinary if finding.side else indicator.ordinary)
        if indicator.kind == "columns" and table and not math.isnan(indicator.cut):
            value, start = self._runs.values[indicator.statistic], self._runs.since[indicator.statistic]
            if rows - start >= 0.7 * finding.rows and (value > indicator.cut) != finding.side:
                share, since, settled, fact = 1, start, rows, f"are {_number(np.float32(value), 7)}"
                most = min(ordinary, float(table.commonest[indicator.statistic]))
                usual = _percent(most) if most < 0.01 else f"at most {most:.0%}"
        unit = "rows" if indicator.kind in ("novelty", "peaks") else self._unit
        spans = f"{unit} since row {since:,}", f"{unit} from row {since:,} to {settled - 1:,}"
        if indicator.kind == "loss":
            spans = f"the last {finding.rows:,} labelled {unit}", f"{finding.rows:,} earlier labelled {unit}"
        now, later = (f"{share:.0%} of {span} {fact}; ordinarily {usual}" for span in spans)
        return now, later

    def _of_classes(self, group: int, side: int) -> str:
        assert self._indicators.groups is not None
        own, others = (self._indicators.groups.members(group, inside) for inside in (not side, bool(side)))
        if len(others) == 1 < len(own):
            return f"are not predicted as class {self._classes.get(others[0], others[0])}"
        if len(own) == 1:
            return f"are predicted as class {self._classes.get(own[0], own[0])}"
        if self._indicators.groups.exhaustive:
            return f"are predicted as one of {[self._classes.get(number, number) for number in own]}"
        return "fall in one random half of the classes, so their mix has changed"

    def _cut(self, indicator: Indicator) -> str:
        """Give enough digits to tell it from the other cuts. One beyond all held-out cells is given as their end."""
        cuts, table = (
            self._indicators.reference.counts[indicator.kind].cuts[indicator.statistic],
            self._indicators.reference.table,
        )
        cut, gaps = indicator.cut, cuts.diff()
        if indicator.kind == "columns" and table:
            cut = min(max(cut, float(table.lowest[indicator.statistic])), float(table.highest[indicator.statistic]))
        size = max(abs(cut) / float(gaps[gaps > 0].min()), 1) if gaps.any() else 1
        return _number(cut, min(3 + round(math.log10(size)), 8))

    def _signal(self, indicator: Indicator) -> str:
        names = 2 * self._signals[1:] if indicator.kind == "peaks" else self._signals
        return names[indicator.statistic]

    def _output(self, indicator: Indicator) -> str:
        if indicator.kind == "loss":
            return "an error" if self._outputs == 1 else f"a geometric mean of their {self._outputs} errors"
        if self._likelihood.coupled:
            return "a gap between their two highest logits"
        name = (
            self._targets[indicator.statistic]
            if len(self._targets) == self._outputs
            else f"output {indicator.statistic}"
        )
        return ("a logit" if self._likelihood.discrete else "a prediction") + (
            f" for {name}" if self._outputs > 1 else ""
        )


def _column_names(known: Sequence[Sequence[str]], width: int) -> list[str]:
    """A name that repeats, or that something else has, gets its column's number."""
    if [len(names) for names in known] != [width]:
        return [f"column {index}" for index in range(width)]
    counts = Counter([*known[0], "novelty", "predictions", "loss"])
    return [name if counts[name] == 1 else f"{name} (column {index})" for index, name in enumerate(known[0])]


def _number(value: float | np.float32, digits: int) -> str:
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def _percent(share: float) -> str:
    return "under 1%" if share < 0.01 else f"{share:.0%}"
