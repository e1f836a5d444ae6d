"""Learns from new labelled rows in one pass: the heads move, their posteriors narrow, and the signals take them in."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.rows import ALL
from ..base.settings import CPU, computing, without_autocast
from ..base.table import FeatureTable, MemberFeatures
from ..calibration.doubt import calibrated_draws
from ..calibration.records import Calibration, Scaling
from ..calibration.sets import CalibrationSet
from ..data.overlap import RowSketch
from ..extract.models import Models
from ..extract.tables import extract
from ..laplace import Likelihood
from ..laplace.vocabulary import MOST_DENSE
from ..ood.density import Growth, layer_pieces
from ..passes.blocks import FOLDS, Split
from ..passes.folds import fold_set, out_of_fold, whole_examples
from ..passes.held_out import MIN_ROWS, HeldOut, Reading, calibrate, started
from ..passes.state import CALIBRATE, CROSS_FIT, MemberFit, Section, State
from .head_change import NewRows, fit_changes
from .track_record import Choice, TrackRecord, Trial

_MOST_ROWS, _FEWEST_ROWS, _ROW_ENTRIES = 20_000, 5_000, 2**23
"""The rows that a head learns from: fewer, the more outputs and features it has."""
_JUDGES = 1000
"""Once so many examples have been predicted from the others, no further fifth is."""
_OLD_PER_NEW = 4
"""In the density the old rows count at most so much for each new one, or else new rows would stay far from them."""


@dataclass(frozen=True)
class Adaptation(Section):
    """What `adapt` has done. The errors are rates, or a regression's root mean squares, on the latest call's rows."""

    of_calibration = False

    rows: int
    """Those of all calls."""
    error_before: float
    error_after: float
    """In cross-validation, averaged with the errors that earlier calls left on the next call's rows."""
    record: TrackRecord | None = None

    def notes(self, state: State) -> Iterable[str]:
        name, form = ("error", ".1%") if state.fitted.likelihood.discrete else ("RMSE", ".3g")
        if self.record and self.record.rows:
            errors = f"{self.error_after:{form}} expected, going by how earlier calls held up"
        else:
            errors = f"{self.error_before:{form}} → {self.error_after:{form}} in cross-validation"
        yield f"adapted on {self.rows:,} rows ({name} {errors})"


class _Rows(NamedTuple):
    """What one member sees of the rows that are learnt from, in float64 on the CPU."""

    phi: Tensor
    mean: Tensor
    """With any earlier change."""
    variance: Tensor | None
    layers: Tensor

    @classmethod
    def of(cls, fit: MemberFit, features: MemberFeatures) -> "_Rows":
        phi = features.phi(ALL, torch.float64, CPU)
        return cls(
            phi=phi,
            mean=fit.component.mean(features.logits.cpu().double(), phi),
            variance=None if features.variance is None else features.variance.cpu().double(),
            layers=torch.cat(layer_pieces(features.earlier(ALL), features.inputs(ALL)), dim=1).cpu().double(),
        )


class _Step(NamedTuple):
    """What one call does to the heads."""

    changes: list[Tensor]
    """For each member, the (K, C, D) that each fit adds to its head as it is."""
    record: TrackRecord
    rescale: Callable[[Calibration], Calibration] = lambda calibration: calibration


def adapt(models: Models, state: State, data: Any, groups: Any) -> HeldOut:
    """Return the state after `data`, calibrated on its rows out of fold."""
    if not state.fitted.likelihood.dense and state.first_head.outputs > MOST_DENSE:
        raise ValueError(
            f"adapt takes a vocabulary of at most {MOST_DENSE:,} classes; got {state.first_head.outputs:,}. "
            "Call calibrate on rows of the new kind, or fine-tune the model and wrap it again."
        )
    sketch, seed, known = RowSketch(), state.options.seed, state.options.columns
    with computing():
        state, batches, *_ = started(models, state, data, "data", groups)
        with extract(models, state.spec, batches, labelled=True, everyone=True, sketch=sketch) as stream:
            tables = whole_examples(stream, seed, models.processes)
        sketch.merge(models.processes.gather)
        examples, count = _counted(tables)
        state.fitted.refuse_used(sketch, "data", allowed=[CALIBRATE, CROSS_FIT])
        mixture = state.mixture(models.device, state.fitted.likelihood.prior_factor)
        # Names that are new must mean what the outputs mean, or their order would be learnt as a change of meaning.
        gate = state.gate("data", mixture, learns=state.options.columns.classes == known.classes)
        with without_autocast(CPU), without_autocast(models.device):
            (tables,) = gate.admitted(tables)

    generator, before, earlier = torch.Generator().manual_seed(seed), state.applied, state.section(Adaptation)
    with models.processes.together(), computing(), without_autocast(CPU), without_autocast(models.device):
        split = Split.of(tables, bool(sketch.varied))
        judged = min(split.size, math.ceil(split.size * _JUDGES / examples))
        unadapted = fold_set(mixture, split.where(lambda fold: fold < judged), seed, share=1 / FOLDS)
        assert unadapted is not None
        error_before = _error([unadapted], state.weights, before)

        table, folds_of_rows = _learnt_from(state, split, count, generator)
        used = folds_of_rows != torch.tensor([*range(judged), -1])[:, None]  # The last fit uses all, and is kept.
        rows = [_Rows.of(member.fitted, own) for member, own in zip(state.members, table.members, strict=True)]
        assert table.targets is not None
        step = _step(state, rows, table.targets.double(), used, earlier.record if earlier else None, error_before)
        *siblings, final = _fitted(state, rows, table.targets.double(), step.changes, used)
        folds = out_of_fold(split, siblings, models.device)

    # The heads' change holds any bias that the rows call for. A second one would unlearn a label that they lack.
    options, kept = replace(before.options, class_bias=False), before.scaling if before.labelled else None
    held_out = calibrate(models, Reading(final, folds, shaped="heads"), options, kept=kept)
    after, record = replace(step.rescale(held_out.state.applied), options=before.options), step.record
    with without_autocast(CPU):
        error = _error([fold.rows for fold in folds], state.weights, after)
    adaptation = Adaptation(
        rows=table.size + (earlier.rows if earlier else 0),
        error_before=error_before,
        error_after=(record.errors + error * table.size) / (record.rows + table.size),
        record=record,
    )
    adapted = replace(held_out.state, calibration=after, fit=state.fitted.having_used("adapt", sketch))
    return held_out._replace(state=adapted).with_section(adaptation)


def _counted(tables: Sequence[FeatureTable]) -> tuple[int, int]:
    """Return the numbers of labelled examples and rows, or refuse too few."""
    examples, count = sum(len(table.examples) for table in tables), sum(len(table.rows) for table in tables)
    if examples < FOLDS or count < MIN_ROWS:
        raise ValueError(
            f"data has {count} labelled rows in {examples} examples, and adapting needs at least {MIN_ROWS} in "
            f"{FOLDS}; a few hundred are better. If it is an iterator, it may have been used up."
        )
    return examples, count


def _learnt_from(state: State, split: Split, count: int, generator: torch.Generator) -> tuple[FeatureTable, Tensor]:
    """Draw the rows that the heads learn from out of so many, and return each one's fold too."""
    size = state.first_head.outputs + max(member.fitted.component.width for member in state.members)
    share = min(_MOST_ROWS, max(_FEWEST_ROWS, _ROW_ENTRIES // size)) / count
    tables, folds = [], []
    for table, own in zip(split.tables, split.folds, strict=True):
        chosen = torch.rand(len(table.rows), generator=generator) < share
        tables.append(table.of_rows(table.rows[chosen]))
        folds.append(own[table.owners[chosen]])
    return FeatureTable.joined(tables), torch.cat(folds)


def _step(
    state: State, rows: Sequence[_Rows], targets: Tensor, used: Tensor, record: TrackRecord | None, error: float
) -> _Step:
    """Fit the changes. With a `record`, first undo as much of the earlier ones as has not held up."""
    likelihood, scaling, fits = state.fitted.likelihood, state.applied.scaling, [own.fitted for own in state.members]
    trial, present = Trial(likelihood, state.weights, scaling, targets), torch.stack([own.mean for own in rows])

    def effects(changes: Sequence[Tensor]) -> Tensor:
        return torch.stack([own.phi @ change.mT for own, change in zip(rows, changes, strict=True)])

    def fitted_from(start: Tensor) -> list[Tensor]:
        starts = (own._replace(mean=mean) for own, mean in zip(rows, start, strict=True))
        return [
            _changes(likelihood, *pair, targets, used, scaling, i)
            for i, pair in enumerate(zip(fits, starts, strict=True))
        ]

    def out_of_fold_effects(changes: Sequence[Tensor]) -> Tensor:
        return sum((effects([own[k] for own in changes]) * ~used[k, :, None] for k in range(len(used))), 0 * present)

    if record is None:
        changes = fitted_from(present)
        unit = trial.unit(present + out_of_fold_effects(changes))
        return _Step(changes, TrackRecord.first(tuple(own[-1].clone() for own in changes), unit))

    wholes = [fit.component.change for fit in fits if fit.component.change is not None]
    older = [whole - record.applied * latest for whole, latest in zip(wholes, record.latest, strict=True)]
    record = record.tested(trial, present - effects(wholes), effects(older), effects(record.latest), error)
    kept, applied, _ = Choice.of(record.losses)
    undone = [
        (kept - 1) * own + (applied - record.applied) * latest for own, latest in zip(older, record.latest, strict=True)
    ]
    start = present + effects(undone)
    changes, judged = fitted_from(start), ~used.all(0)
    own_losses = record.cross_validated(
        trial._replace(targets=targets[judged]), start[:, judged], out_of_fold_effects(changes)[:, judged]
    )
    # Cross-validation flatters a change that will not last, so it counts the less, the longer the record is.
    chosen = Choice.of(record.losses + (len(targets) / record.rows) ** 2 * own_losses)
    return _Step(
        changes=[back + chosen.applied * change for back, change in zip(undone, changes, strict=True)],
        record=replace(record, latest=tuple(own[-1].clone() for own in changes), applied=chosen.applied),
        rescale=partial(record.rescaled, chosen=chosen, alone=Choice.of(own_losses)),
    )


def _fitted(
    state: State, rows: Sequence[_Rows], targets: Tensor, changes: Sequence[Tensor], used: Tensor
) -> list[State]:
    """Return a state for each line of `used`, which marks the rows that it learns from. Only the last is whole."""
    likelihood, fits = state.fitted.likelihood, []
    for member, own_rows, own_changes in zip(state.members, rows, changes, strict=True):
        fit, component = member.fitted, member.fitted.component
        curvature, prior, _ = component.posterior(likelihood.prior_factor)
        narrow = replace(fit, component=replace(component, curvature=curvature.serving(own_rows.phi, prior)))
        grow, starts = component.density.growing(fit.rows), [*[narrow] * (len(used) - 1), fit]
        each = zip(starts, own_changes, used, strict=True)
        fits.append(
            [replace(member, learnt=_updated(likelihood, own, grow, own_rows, targets, *rest)) for own, *rest in each]
        )
    return [replace(state, members=members) for members in zip(*fits, strict=True)]


def _changes(
    likelihood: Likelihood, fit: MemberFit, rows: _Rows, targets: Tensor, used: Tensor, scaling: Scaling, index: int
) -> Tensor:
    """Fit from the member's own calibrated outputs, and return changes of its outputs as they are."""
    temperature = scaling.own_temperature(index)
    outputs = rows.mean / temperature + (0 if scaling.bias is None else scaling.bias)
    moments = fit.component.curvature.input_moments(len(fit.component.scale))
    return temperature * fit_changes(
        likelihood, NewRows(rows.phi, outputs, rows.variance, targets, used), moments, fit.head.has_bias
    )


def _updated(
    likelihood: Likelihood, fit: MemberFit, grow: Growth, rows: _Rows, targets: Tensor, change: Tensor, used: Tensor
) -> MemberFit:
    """Return a member that has taken in the `used` rows.

    They weigh as much as all rows, or those that were left out would seem more novel than later ones will.
    """
    count, weight = len(used), len(used) / max(1, int(used.sum()))
    component, phi, targets = fit.component, rows.phi[used], targets[used]
    mean = rows.mean[used] + phi @ change.T
    d, u = likelihood.hessian(mean, None if rows.variance is None else rows.variance[used])
    if not likelihood.discrete:
        # The noise is what is left of the errors, but no less than what changing the head removed.
        errors = torch.cat([mean - targets, rows.mean[used] - targets]).square() * d.repeat(2, 1)
        d = d / errors.nanmean(0).nan_to_num(1.0).clamp(min=1e-30)
    scale = component.scale * weight**0.5
    d, u = d * scale.square() * ~targets.isnan(), None if u is None else u * scale
    old = min(fit.rows, max(_OLD_PER_NEW * count, sum(component.density.widths))) / weight
    component = replace(
        component,
        curvature=component.curvature.with_rows(phi, d, u, fit.rows / weight),
        density=grow(rows.layers[used], likelihood.memberships(mean), old, fit.rows + count),
        change=change if component.change is None else change + component.change,
    )
    return replace(fit, component=component, rows=fit.rows + count)


def _error(sets: Sequence[CalibrationSet], weights: Tensor, calibration: Calibration) -> float:
    """Return the error rate of `predict`, or a regression's root mean squared error."""
    likelihood = sets[0].mixture.likelihood
    errors = [
        likelihood.errors(likelihood.output(draws, weights.to(draws.mean)), targets).cpu()
        for draws, targets in calibrated_draws(sets, weights, calibration)
    ]
    error = float(torch.cat(errors).double().nanmean())
    return error if likelihood.discrete else error**0.5
