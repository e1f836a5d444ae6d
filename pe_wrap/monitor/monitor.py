"""Watches a stream of rows for drift."""

import base64
import copy
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..base import checks
from ..compat import results
from ..data.schema import MAX_COLUMNS
from ..ood.curves import LEVEL
from ..passes.prediction import Prediction
from ..passes.state import State, parts_of, same_origin
from .causes import Cause, Runs, Wording, clearest
from .dependence import without_single_rows
from .e_process import BLOCK
from .history import Error, History, Latest, error_of
from .indicators import Indicators, statistics_of_labels, statistics_of_rows
from .reference import SERVED, Reference
from .watch import Observed, Watch

if TYPE_CHECKING:
    from ..ensemble import ProbabilisticEnsemble

_FORMAT_VERSION = 3
_WATCHED = {"novelty": "novelty", "predictions": "outputs", "columns": "columns", "loss": "loss"}
"""What can be watched, and the counts that it needs."""
_CLEAR = 3.0
"""The evidence, in nats, from which something is named as a cause once the alarm has been raised."""
_STRETCH, _LASTING = 64, 10.0
"""From then on, every so many rows, a cause with so much evidence is kept for good."""
_NO_LOSS = (
    "The loss is compared with that of labelled held-out rows, which this ensemble has not seen or, if it was saved by "
    "an earlier release, has not kept. Call calibrate(val_data)."
)
_RECALIBRATE = (
    "This ensemble was calibrated by an earlier release, which kept figures only of novelty. To watch {}, "
    "call calibrate(val_data)."
)


class Status(NamedTuple):
    """What `Monitor.update` returns. Rows are numbered from 0, over the whole stream."""

    alarm: bool
    """Whether the stream has drifted. Once true, it stays so."""
    rows: int
    """How many have been seen."""
    since: int | None
    """The row at which the drift most likely began or, for the loss, at which the labels that show it began to come."""
    raised_at: int | None
    """The row that raised the alarm."""
    signals: tuple[str, ...]
    """The names in `Prediction.signals` that show the drift, the clearest first."""


class Monitor:
    """Says whether rows have stopped being like the held-out ones, and what moved, in constant memory.

    A sentence, an image or a series counts as one row, and a row of NaN counts as flagged. Threads may share it.

    Args:
        pe: A calibrated ensemble. After a change to it, the monitor takes only the predictions from before.
        false_alarm: The chance that independent, ordinary rows ever raise the alarm, however many there are. For
            rows that depend on their neighbours it is approximate.
        watch: Some of "novelty", "predictions", "columns" and "loss", or None for all that apply. Without
            "predictions", novelty is watched only for a rise. Labels that are given always count, so with "loss"
            alone, only a rise of the loss raises the alarm.
    """

    def __init__(
        self, pe: "ProbabilisticEnsemble", *, false_alarm: float = 0.01, watch: Iterable[str] | None = None
    ) -> None:
        state, self._pe = parts_of(pe).state, copy.copy(pe)
        self._live = weakref.ref(pe)
        self._false_alarm = checks.number("false_alarm", false_alarm, 1e-12, 0.5)
        detector, reference = state.applied.detector, state.section(Reference)
        if state.first_head.sequence_first:
            raise ValueError("A Monitor needs the examples along the output's first axis, as with batch_first=True.")
        if detector is None or reference is None or not (state.first_head.position_axes == 1 or detector.examples):
            raise ValueError(
                "A Monitor compares rows with held-out ones. Call calibrate on at least 20 examples first."
            )
        self._watch, counts = _settled(reference, watch), reference.counts
        of_rows, of_labels = [name for name in self._watch if name != "loss"], ["loss"] if "loss" in counts else []

        def watching(own: list[str]) -> Watch:
            return Watch(Indicators(state, reference, of_rows + of_labels, own), self._false_alarm)

        self._rows, self._labels = watching(of_rows or ["novelty"]), watching(of_labels) if of_labels else None
        self._runs = Runs(len(counts["columns"].cuts) if "columns" in self._watch else 0)
        self._history, self._past = History(2 + len(self._rows.indicators.indicators)), list[Cause]()
        self._errors, self._latest = History(3), Latest(3)
        self._status, self._lock = Status(False, 0, None, None, ()), threading.RLock()

    def update(self, *args: Any, **kwargs: Any) -> Status:
        """Take the next rows, in their order: a `Prediction` of this ensemble, or whatever `predict` takes."""
        if len(args) == 1 and isinstance(args[0], Prediction):
            out = args[0]
        elif (live := self._live()) is None or self._is_watched(parts_of(live).state):
            out = self._pe.predict(*args, **kwargs)
        else:
            raise ValueError("The ensemble has changed since this monitor was started. Start a new Monitor.")
        self._check(out)
        if len(out) and "columns" in self._watch and out._fields.columns is None:
            raise ValueError(
                f"The monitor watches a table of {len(self._runs.values)} columns, and these rows are not one, or "
                "their prediction was pickled, which drops the inputs. Pass the rows, or if their width varies, "
                "watch=('novelty', 'predictions')."
            )
        with self._all_or_nothing() as draft:
            for start in range(0, len(out), 1024):
                draft._add(out[start : start + 1024] if len(out) > 1024 else out)
        return draft._status

    def update_labels(self, out: Prediction, targets: Any) -> Status:
        """Watch the loss, from the labels of an earlier prediction, whenever they come. It does not count the rows.

        Args:
            out: The prediction of these rows. Which rows get a label must not depend on the rows or their predictions.
            targets: As for `calibrate`. A row whose label is NaN or `ignore_index` is left out.
        """
        if self._labels is None:
            raise RuntimeError(_NO_LOSS)
        if not isinstance(out, Prediction):
            raise TypeError(f"update_labels takes the result of predict, and the targets; got {type(out).__name__}.")
        self._check(out)
        with self._all_or_nothing() as draft:
            if len(out) and (watch := draft._labels):
                seen = int(watch.bets.rows)
                values, sums = statistics_of_labels(parts_of(self._pe), out, targets, seen)
                rows = watch.read(values)
                for history in (draft._errors, draft._latest):
                    history.add(sums.numpy(), seen)
                for block in _blocks(len(sums), seen):
                    draft._bet(watch, rows, block, max(draft._status.rows - 1, 0))
                watch.settle()
        return draft._status

    @property
    def error(self) -> Error | None:
        """The error of the latest labelled rows, beside that of the held-out ones. It is None before any label."""
        with self._lock:
            return self._error_of(self._latest.counts) if self._latest.counts.any() else None

    @property
    def causes(self) -> dict[str, str]:
        """A sentence for each thing that has moved: a column by its name, "novelty", "predictions" or "loss".

        The clearest is first, and columns come before what follows from them. It is empty without an alarm. A
        fault that has passed stays, with the rows that showed it.
        """
        return {cause.name: cause.sentence for cause in self._causes()}

    def state_dict(self) -> dict[str, Any]:
        """Return what it has seen as plain Python values, which JSON can hold."""
        with self._lock:
            arrays = {key: getattr(*place) for key, place in self._arrays().items()}
            # Together the columns' latest values are a whole row. Only one that many rows share is needed.
            arrays["runs.values"] = np.where(self._status.rows - self._runs.since >= BLOCK, self._runs.values, np.nan)
            for key in arrays.keys() & {"rows.dependence.last", "labels.dependence.last"}:
                arrays[key] = without_single_rows(arrays[key])
            return {
                "format_version": _FORMAT_VERSION,
                "false_alarm": self._false_alarm,
                "watch": list(self._watch),
                "ensemble": list(parts_of(self._pe).state.identity),
                "status": list(self._status._replace(signals=list(self._status.signals))),  # type: ignore[arg-type]
                "causes": list(map(list, self._past)),
                "arrays": {key: _text(array) for key, array in arrays.items()},
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict` of a monitor of the same ensemble, with the same `false_alarm` and `watch`."""
        checks.format_version("This state", state["format_version"], _FORMAT_VERSION)
        twin = Monitor(self._pe, false_alarm=self._false_alarm, watch=self._watch)
        blank = twin.state_dict()
        state = results.monitor_state(state, blank)
        is_alike = (state["false_alarm"], list(state["watch"])) == (blank["false_alarm"], blank["watch"])
        if not (is_alike and same_origin(state["ensemble"], blank["ensemble"])):
            raise ValueError("This state is of a monitor with another ensemble, calibration, false_alarm or watch.")
        twin._restore(state)
        with self._lock:
            vars(self).update(vars(twin) | {"_lock": self._lock, "_live": self._live})

    def __repr__(self) -> str:
        return f"Monitor(false_alarm={self._false_alarm:g}, watch={self._watch}, {self._status})"

    def __getstate__(self) -> dict[str, Any]:
        return {"pe": self._pe, "state": self.state_dict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        state = saved["state"]
        Monitor.__init__(self, saved["pe"], false_alarm=state["false_alarm"], watch=results.watch_of(state))
        self.load_state_dict(state)

    def _check(self, out: Prediction) -> None:
        """A prediction that does not say whose it is serves only where novelty alone was counted."""
        state = parts_of(self._pe).state
        assert state.applied.detector is not None
        is_known = (
            same_origin(out._origin, state.identity) if out._origin else not self._rows.indicators.reference.is_whole
        )
        if tuple(out.signals) != state.applied.detector.names or not is_known:
            raise ValueError(
                "This prediction is of another ensemble, or of this one with another calibration. Start a new Monitor "
                "after calibrate or adapt."
            )

    def _is_watched(self, state: State) -> bool:
        return state.calibration is not None and state.identity == parts_of(self._pe).state.identity

    @contextmanager
    def _all_or_nothing(self) -> Iterator["Monitor"]:
        """Yield a copy to work on, and take its state in one step if the work is not interrupted."""
        with self._lock:
            draft = object.__new__(Monitor)
            vars(draft).update(vars(self))
            for name in ("_rows", "_labels", "_runs", "_history", "_errors", "_latest"):
                setattr(draft, name, copy.copy(getattr(self, name)))
            for holder, name in draft._arrays().values():
                setattr(holder, name, getattr(holder, name).copy())
            yield draft
            vars(self).update(vars(draft))

    def _add(self, out: Prediction) -> None:
        seen = self._status.rows
        values = statistics_of_rows(parts_of(self._pe).state.fitted.likelihood, out, seen)
        rows, flagged = self._rows.read(values), (~(out.example_novelty <= LEVEL)).cpu().numpy()
        self._history.add(np.column_stack([flagged, np.ones_like(flagged), rows.indicators]), seen)
        table = values["columns"].cpu().numpy() if "columns" in self._watch else None
        for block in _blocks(len(flagged), int(self._rows.bets.rows)):
            if table is not None:
                self._runs.add(table[block], self._status.rows)
            self._status = self._status._replace(rows=seen + block.stop)
            self._bet(self._rows, rows, block, self._status.rows - BLOCK)
        self._rows.settle()

    def _bet(self, watch: Watch, rows: Observed, block: slice, clock: int) -> None:
        status = self._status
        if (since := watch.add(rows, block, clock, status.alarm)) is not None:
            self._status = status._replace(alarm=True, since=since, raised_at=max(status.rows - 1, 0))
            self._remember(_CLEAR)
        elif status.alarm and not watch.bets.rows % _STRETCH:
            self._remember(_LASTING)

    def _remember(self, least: float) -> None:
        """Keep each cause as it was at its clearest, since a fault may pass."""
        causes, signals = self._found(least)
        self._past = clearest([*self._past, *(cause.passed() for cause in causes)])
        self._status = self._status._replace(signals=signals or self._status.signals)

    def _found(self, least: float) -> tuple[list[Cause], tuple[str, ...]]:
        """Return the causes and the signals that the bets show now."""
        parts, rows, findings = parts_of(self._pe), self._status.rows, self._rows.findings(least)
        wording = Wording(parts, self._rows.indicators, self._runs)
        causes = wording.causes(findings, rows, rows - int(self._rows.bets.rows) % BLOCK)
        if labels := self._labels:
            causes += Wording(parts, labels.indicators, self._runs).causes(labels.findings(least), rows, rows)
        return causes, wording.signals(findings)

    def _causes(self) -> list[Cause]:
        with self._lock:
            return clearest([*self._found(_CLEAR)[0], *self._past]) if self._status.alarm else []

    def _error_of(self, sums: np.ndarray) -> Error:
        assert self._labels is not None
        held_out, is_rate = self._labels.indicators.reference.error, parts_of(self._pe).state.fitted.likelihood.discrete
        # All that is only feared would leave an interval that says nothing.
        tau = np.minimum(self._labels.taus(), 3 * self._labels.measured())[SERVED if is_rate else 0]
        return error_of(sums, tau, np.nan if held_out is None else held_out, is_rate)

    def _arrays(self) -> dict[str, tuple[Any, str]]:
        holders: dict[str, Any] = {"runs": self._runs, "history": self._history}
        holders |= {"bets": self._rows.bets, "rows": self._rows, "rows.dependence": self._rows.dependence}
        if labels := self._labels:
            holders |= {"loss": labels.bets, "labels": labels, "labels.dependence": labels.dependence}
            holders |= {"errors": self._errors, "latest": self._latest}
        return {f"{key}.{name}": (holder, name) for key, holder in holders.items() for name in holder.STATE}

    def _restore(self, state: dict[str, Any]) -> None:
        status = Status(*state["status"])
        self._status = status._replace(signals=tuple(status.signals))
        self._past = [Cause(*cause) for cause in state["causes"]]
        for key, (holder, name) in self._arrays().items():
            like, stored = getattr(holder, name), np.frombuffer(base64.b64decode(state["arrays"][key]), "<f8")
            setattr(holder, name, stored.reshape(like.shape).astype(like.dtype))
        for watch in filter(None, (self._rows, self._labels)):
            watch.bets.price()


def _settled(reference: Reference, watch: Iterable[str] | None) -> tuple[str, ...]:
    possible = tuple(name for name, kind in _WATCHED.items() if kind in reference.counts)
    if watch is None:
        if not reference.is_whole:
            checks.warn(_RECALIBRATE.format("the predictions and a table's columns too"))
        return tuple(name for name in possible if name != "loss")
    asked = {checks.choice("watch", name, tuple(_WATCHED)) for name in ([watch] if isinstance(watch, str) else watch)}
    if not asked:
        raise ValueError(f"watch needs at least one of {list(_WATCHED)}.")
    if "loss" in asked - set(possible):
        raise ValueError(_NO_LOSS)
    if asked - set(possible) and not reference.is_whole:
        raise ValueError(_RECALIBRATE.format(" and ".join(sorted(asked - set(possible)))))
    if asked - set(possible):
        raise ValueError(
            f"Columns are watched for a table of at most {MAX_COLUMNS} with one result a row: a DataFrame or a 2-D "
            "array of floats that is the models' only input."
        )
    return tuple(name for name in possible if name in asked - {"loss"}) or ("loss",)


def _blocks(count: int, seen: int) -> Iterator[slice]:
    """Cut so many rows that follow `seen` others where the blocks end."""
    starts = range(-(seen % BLOCK), count, BLOCK) if count else ()
    return (slice(max(start, 0), min(start + BLOCK, count)) for start in starts)


def _text(array: np.ndarray) -> str:
    return base64.b64encode(np.asarray(array, "<f8").tobytes()).decode()


class Course(NamedTuple):
    """A monitor's stream, in stretches."""

    edges: np.ndarray
    flagged: np.ndarray
    """The share of each stretch with `novelty > 0.95`."""
    causes: list[tuple[str, str, np.ndarray]]
    """Each cause's name, what is true of the rows that show it, and their share of each stretch. The loss has none."""
    status: Status
    errors: list[Error]
    """One for each stretch of the labelled rows."""
    is_rate: bool


def course_of(monitor: Monitor) -> Course:
    """Return what `plot.drift` draws."""
    if not isinstance(monitor, Monitor) or not (monitor._status.rows or monitor.error):
        raise ValueError("This plot takes a Monitor that has seen some rows.")
    with monitor._lock:
        status, indicators, parts = monitor._status, monitor._rows.indicators, parts_of(monitor._pe)
        (edges, sums), wording = monitor._history.stretches(status.rows), Wording(parts, indicators, monitor._runs)
        flagged, marked = sums[:, 0], sums[:, 1:2]
        shares = sums[:, 2:] / np.where(marked > 0, marked, np.nan)
        causes = [
            (name, wording.fact(indicators.indicators[indicator], side), abs(side - shares[:, indicator]))
            for name, *_, indicator, side in monitor._causes()
            if name != "loss" and indicator >= 0
        ]
        labelled = monitor._errors.counts[monitor._errors.counts[:, 0] > 0]
        errors = [monitor._error_of(labelled[start : start + 4]) for start in range(0, len(labelled), 4)]
        return Course(edges, flagged / np.diff(edges), causes, status, errors, parts.state.fitted.likelihood.discrete)
