"""The one pass over held-out data, and the calibration that follows it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, NamedTuple, Self

from ..base.checks import warn
from ..base.nested import children
from ..base.settings import computing, without_autocast
from ..calibration import calibrate as calibration
from ..calibration.calibrate import Answers
from ..calibration.gate import Gate
from ..calibration.records import CalibrationOptions, Scaling
from ..calibration.scaling import LabelledRows, Temperatures
from ..calibration.sets import calibration_set, label_counts
from ..data.calls import UNPACK_REMEDY, Call
from ..data.overlap import RowSketch
from ..extract.batches import Batch
from ..extract.models import Models
from ..extract.tables import extract
from ..laplace.mixture import Mixture
from .folds import Fold, cross_fit
from .state import CALIBRATE, Section, State

MIN_ROWS = 20
MIN_FOREIGN = 10

Shaped = Literal["nothing", "fit", "mixture", "heads"]
"""What held-out rows have shaped besides the calibration: the posteriors, also the weights, or also the heads."""


class Reading(NamedTuple):
    """Held-out rows that have been read. The first fold is as `state` sees them, and others as its siblings do."""

    state: State
    folds: Sequence[Fold]
    shaped: Shaped
    call: Call | None = None
    """The inputs of this rank's first batch."""


class HeldOut(NamedTuple):
    """A state that has just been calibrated, with its rows. A feature fits its section from this, and hands it on."""

    models: Models
    state: State
    earlier: State
    """The state before, which still has the sections of its calibration."""
    reading: Reading
    answers: Answers
    labelled: LabelledRows | None
    temperatures: Temperatures | None

    def with_section(self, section: Section | None) -> Self:
        """Add a section to the state, unless there is none."""
        return self if section is None else self._replace(state=self.state.with_section(section))


def calibrate(
    models: Models,
    reading: Reading,
    options: CalibrationOptions,
    foreign: Any = None,
    kept: Scaling | None = None,
) -> HeldOut:
    """Calibrate the state of a reading; see `calibration.calibrate`. Every rank does the same."""
    state, sets = reading.state, [fold.rows for fold in reading.folds]
    start = state.applied
    if sets[0].targets is not None or start.detector is None:  # Otherwise the predictions stay, and their options too.
        start = replace(start, options=state.fitted.compared_with(*label_counts(sets), options))
    if state.fitted.cross_fitted and not (start.labelled or state.options.evidence):
        # A posterior from a few rows is far wider than the model's own, and without targets nothing can narrow it.
        start = replace(start, scaling=Scaling(spread=0.0))
    if state.first_head.sequence_first:  # What lies along the first axis is then no example.
        sets = [own._replace(peaks=own.peaks[:, :0], lengths=own.lengths[:0]) for own in sets]
    if foreign is not None:
        foreign = read_unlabelled(models, state, foreign, "foreign", sets[0].mixture, MIN_FOREIGN).rows
    with models.processes.together(), computing(), without_autocast(models.device):
        found = calibration.calibrate(sets, state.weights, start, kept, foreign)
    return HeldOut(
        models=models,
        state=state.with_calibration(found.calibration),
        earlier=state,
        reading=reading,
        answers=found.answers,
        labelled=found.labelled,
        temperatures=found.temperatures,
    )


class Started(NamedTuple):
    """Data whose first batch has been looked at."""

    state: State
    """With any names of columns and classes that it had not seen."""
    batches: Iterator[Batch]
    first: Batch | None
    has_targets: bool


def started(models: Models, state: State, data: Any, name: str, groups: Any = None) -> Started:
    """Begin to read `data`. All ranks learn from the first batch that any has."""
    with models.processes.together():
        batches = models.batches(state.spec, data, name, learns=True, groups=groups)
        first = next(batches, None)
    starts = list(filter(None, models.processes.gather(first and (first.targets is not None, first.columns))))
    state = replace(state, options=replace(state.options, columns=starts[0][1])) if starts else state
    return Started(state, chain([first] if first else [], batches), first, any(labelled for labelled, _ in starts))


def read_held_out(
    models: Models,
    state: State,
    data: Any,
    name: str,
    *,
    labelled: bool | None = None,
    calibrating: bool = True,
    whole: bool = False,
    groups: Any = None,
) -> Reading:
    """Read `data` once, for the posteriors that a calibration uses or else for those as fitted.

    If `labelled` is None, the first batch says whether there are targets. `whole` asks for each fold's tables.
    """
    with computing():
        state, batches, first, has_targets = started(models, state, data, name, groups)
        labelled = labelled or has_targets
        batches = batches if labelled else _without_targets(models, batches)

        # Fitting again without targets would move predictions that targets have calibrated.
        if state.fits_on_held_out and (labelled or not (state.calibration and state.calibration.labelled)):
            folds, grouped = cross_fit(models, state, batches, name, labelled)
            state = folds[0].state
        else:
            factor = state.fitted.likelihood.prior_factor if calibrating and labelled else state.applied.prior_factor
            mixture, sketch = state.mixture(models.device, factor), RowSketch()
            fold = _read(models, state, mixture, batches, labelled, state.gate(name, mixture), whole, sketch)
            sketch.merge(models.processes.gather)
            state.fitted.refuse_used(sketch, name, allowed=[CALIBRATE])
            state = replace(state, fit=state.fitted.having_used(CALIBRATE, sketch)) if labelled else state
            folds, grouped = [fold] if fold else [], False
    check_enough(folds, name, MIN_ROWS if calibrating else 1, labelled)
    return Reading(state, folds, "fit" if grouped else "nothing", first and first.call)


def read_unlabelled(
    models: Models, state: State, data: Any, name: str, mixture: Mixture | None = None, needed: int = MIN_ROWS
) -> Fold:
    """Read rows whose targets are not used, for the posteriors as calibrated unless others are given."""
    mixture = mixture or state.mixture(models.device, state.applied.prior_factor)
    with computing():
        named, batches, *_ = started(models, state, data, name)
    columns = state.options.columns._replace(inputs=named.options.columns.inputs)
    state = replace(state, options=replace(state.options, columns=columns))
    fold = _read(models, state, mixture, batches, labelled=False)
    check_enough([fold] if fold else [], name, needed, labelled=False)
    assert fold is not None
    return fold


def _read(
    models: Models,
    state: State,
    mixture: Mixture,
    batches: Iterator[Batch],
    labelled: bool,
    gate: Gate | None = None,
    whole: bool = False,
    sketch: RowSketch | None = None,
) -> Fold | None:
    spec = state.spec
    with extract(
        models, spec, batches, labelled=labelled, everyone=True, shorten=mixture.shorten, sketch=sketch
    ) as tables:
        rows = calibration_set(mixture, tables, state.options.seed, models.processes, gate=gate, whole=whole)
    return rows and Fold(state, rows)


def _without_targets(models: Models, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Pass batches on, after making sure that they are not labelled ones in a form that was not understood."""
    signature = models.sources[0].signature
    for number, batch in enumerate(batches):
        if batch.targets is not None:
            raise ValueError(f"There are targets in {batch.where}, but none in batch 0. Give them for all or none.")
        given = batch.call.args[0]
        keys = list(given) if isinstance(given, Mapping) and not number and models.unpack is None else []
        if len(keys) > 1 and (unread := [key for key in keys if key not in signature.keywords]):
            warn(
                f"There are no targets in {batch.where}, so only novelty is calibrated. If one of {unread[:5]} holds "
                f"them: {UNPACK_REMEDY}"
            )
        if not number and "train_mask" in (children(given) or {}):
            raise ValueError(
                f"The graph in {batch.where} has masks, and its training nodes must not count as held out. Pass "
                "[(graph, graph.y.masked_fill(~mask, -100))] to say which nodes count."
            )
        yield batch


def check_enough(folds: Sequence[Fold], name: str, needed: int, labelled: bool) -> None:
    if (rows := sum(fold.rows.size for fold in folds)) < needed:
        found = f"{rows} labelled" if labelled else rows or "no"
        advice = "; several hundred are better" if needed == MIN_ROWS else ""
        raise ValueError(
            f"{name} has {found} rows, and at least {needed} are needed{advice}. If it is an iterator, it may have "
            "been used up."
        )
