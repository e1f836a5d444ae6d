"""Learns from new labelled rows in one pass: the heads move, their posteriors narrow, and the signals take them in."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.checks import warn
from ..base.precision import CPU, without_autocast
from ..base.rows import take
from ..base.stacking import folded
from ..base.table import MemberFeatures
from ..data.overlap import RowSketch
from ..novelty import clusters
from ..posterior.vocabulary import MOST_DENSE
from ..predictive import calibration
from ..predictive.head_change import NewRows, fit_changes
from ..predictive.reference import OF_THE_MIXTURE
from ..predictive.sample import Sample
from ..predictive.scaling import Scaling
from ..state.records import Adaptation, MemberFit, State
from ..tasks import Draws, Task
from .batch import Seen
from .cross_fitting import FOLDS, BatchSample, Fold, assign_folds
from .early_exit import with_early_exit
from .held_out import MIN_ROWS, warn_of_overlap, with_true_examples
from .processes import Processes
from .reservoir import Reservoir
from .runner import Runner, computing

_ENTRIES = 2**26
"""The most features that are kept. Beyond that, whole batches are left out at random."""
_MOST_ROWS, _FEWEST_ROWS, _ROW_ENTRIES = 20_000, 5_000, 2**23
"""The rows that a head learns from: fewer, the more outputs and features it has."""
_JUDGES = 1000
"""Once so many examples have been predicted from the others, no further fifth is."""
_OLD_PER_NEW = 4
"""In novelty's sums the old rows count at most so much for each new one, or else new rows would stay far from them."""
_WILD = 10
"""A row is left out if its φ is so many times as long as the 98th percentile."""


class _Rows(NamedTuple):
    """What one member sees of the rows that are learnt from, in float64 on the CPU."""

    phi: Tensor
    mean: Tensor
    """With any earlier change."""
    variance: Tensor | None
    layers: Tensor


def adapt(runner: Runner, state: State, data: Any) -> State:
    """Return the state after `data`. Under a process group the first rank learns from all shards, for all ranks."""
    processes, sketch = runner.processes, RowSketch()
    if state.fitted.task.has_vocabulary and state.first_head.outputs > MOST_DENSE:
        raise ValueError(
            f"adapt takes a vocabulary of at most {MOST_DENSE:,} classes; got {state.first_head.outputs:,}. "
            "Call calibrate on rows of the new kind, or fine-tune the model and wrap it again."
        )
    kept = BatchSample(state.options.seed + processes.rank, _ENTRIES // len(processes.gather(None)))
    with processes.together():
        runner.read(state, runner.batches(state, data, "data"), kept.add, labelled=True, everyone=True, sketch=sketch)
    sketch.merge(processes.gather)
    batches = [seen for own in processes.gather(kept.batches) for seen in own]
    with processes.together(), computing(), without_autocast(CPU), without_autocast(runner.device):
        adapted = None if processes.rank else _adapted(runner, state, batches, sketch)
    adapted = processes.gather(adapted)[0]
    assert adapted is not None
    return adapted


def _adapted(runner: Runner, state: State, batches: Sequence[Seen], sketch: RowSketch) -> State:
    task, generator = state.fitted.task, torch.Generator().manual_seed(state.options.seed)
    examples, count = sum(len(seen.examples) for seen in batches), sum(len(seen.rows) for seen in batches)
    if examples < FOLDS or count < MIN_ROWS:
        raise ValueError(
            f"data has {count} labelled rows in {examples} examples, and adapting needs at least {MIN_ROWS} in "
            f"{FOLDS}; a few hundred are better. If it is an iterator, it may have been used up."
        )
    batches = _without_wild_rows(batches)
    folds = assign_folds(batches, generator, bool(sketch.varied))
    judged = min(FOLDS, math.ceil(FOLDS * _JUDGES / examples))
    size = state.first_head.outputs + max(member.fitted.component.width for member in state.members)
    share = min(_MOST_ROWS, max(_FEWEST_ROWS, _ROW_ENTRIES // size)) / count
    chosen = [seen.rows[torch.rand(len(seen.rows), generator=generator) < share] for seen in batches]
    owners = torch.cat(
        [own[rows // seen.counted.shape[1]] for seen, own, rows in zip(batches, folds, chosen, strict=True)]
    )
    used = owners != torch.tensor([*range(judged), -1])[:, None]  # The last fit uses every row, and is the one kept.
    targets = torch.cat([seen.targets[rows] for seen, rows in zip(batches, chosen, strict=True)]).double()  # type: ignore[index]

    fits = []
    for index, member in enumerate(state.members):
        rows = _rows_of(index, member.fitted, batches, chosen)
        changes = _changes(task, member.fitted, rows, targets, used, state.applied.scaling, index)
        fits.append([_updated(task, member.fitted, rows, targets, *fit) for fit in zip(changes, used, strict=True)])
    *siblings, final = (
        replace(state, members=tuple(replace(m, learnt=fit) for m, fit in zip(state.members, own, strict=True)))
        for own in zip(*fits, strict=True)
    )

    left_out = [_marked(batches, [own == k for own in folds]) for k in range(judged)]
    samples = [_sample(runner, sibling, own) for sibling, own in zip(siblings, left_out, strict=True)]
    before = state.applied
    kept = before.scaling if before.labelled else None
    # The heads' change holds any bias that the rows call for. A second one would unlearn a label that they lack.
    recipe = replace(before.recipe, class_bias=False)
    after = calibration.calibrate(
        samples, None, state.weights, recipe, before, pooled=True, kept=kept, shaped=OF_THE_MIXTURE
    )
    earlier = [_sample(runner, state, _marked(batches, [own < judged for own in folds]))]
    errors = [_error(own, state.weights, c.scaling) for own, c in ((earlier, before), (samples, after))]
    rows_so_far = len(targets) + (state.fitted.adaptation.rows if state.fitted.adaptation else 0)
    fit = replace(state.fitted, adaptation=Adaptation(rows_so_far, *errors), adapted_on=sketch)
    warn_of_overlap(sketch, replace(state.fitted, adaptation=fit.adaptation), "data")
    final = replace(final, fit=fit, calibration=replace(after, recipe=before.recipe))
    held_out = [Fold(sibling, own, grouped=True) for sibling, own in zip(siblings, left_out, strict=True)]
    return with_early_exit(runner, final, held_out) if state.exits_early else final


def _without_wild_rows(batches: Sequence[Seen]) -> Sequence[Seen]:
    """One row with a code such as −9999 among its inputs would outweigh all others."""

    def lengths_in(found: MemberFeatures, rows: Tensor) -> Tensor:
        return torch.cat([found.phi(some, torch.float64, CPU).norm(dim=1) for some in rows.split(4096)])

    lengths = torch.cat([torch.stack([lengths_in(f, seen.rows) for f in seen.features], dim=1) for seen in batches])
    usual = lengths.kthvalue(int(0.98 * len(lengths)), dim=0).values
    wild = ((lengths > _WILD * usual) & (usual > 0)).any(1)
    if wild.any():
        warn(
            f"Left out {int(wild.sum()):,} of the rows of data, whose features are over {_WILD} times as large as the "
            "others'. Check their inputs for slips, and for codes of missing values."
        )
    parts = zip(batches, wild.split([len(seen.rows) for seen in batches]), strict=True)
    return [seen._replace(counted=seen.counted.masked_scatter(seen.counted, ~own)) for seen, own in parts]


def _rows_of(index: int, fit: MemberFit, batches: Sequence[Seen], chosen: Sequence[Tensor]) -> _Rows:
    def joined(function: Any) -> Tensor:
        pairs = zip(batches, chosen, strict=True)
        return torch.cat([function(seen.features[index], rows).cpu().double() for seen, rows in pairs])

    phi, mean = (
        joined(lambda found, rows: found.phi(rows, torch.float64, CPU)),
        joined(lambda f, rows: take(f.logits, rows)),
    )
    return _Rows(
        phi=phi,
        mean=mean if fit.component.change is None else mean + phi @ fit.component.change.T,
        variance=None
        if batches[0].features[index].variance is None
        else joined(lambda f, rows: take(f.variance, rows)),
        layers=joined(
            lambda f, rows: torch.cat([*f.earlier(rows), folded(f.inputs(rows), clusters.HEAD_WIDTH)], dim=1)
        ),
    )


def _changes(
    task: Task, fit: MemberFit, rows: _Rows, targets: Tensor, used: Tensor, scaling: Scaling, index: int
) -> Tensor:
    """Fit from the member's own calibrated outputs, and return changes of its outputs as they are."""
    temperature = scaling.own_temperature(index)
    outputs = rows.mean / temperature + (0 if scaling.bias is None else scaling.bias)
    moments = fit.component.curvature.input_moments(len(fit.component.scale))
    return temperature * fit_changes(
        task, NewRows(rows.phi, outputs, rows.variance, targets, used), moments, fit.head.has_bias
    )


def _updated(task: Task, fit: MemberFit, rows: _Rows, targets: Tensor, change: Tensor, used: Tensor) -> MemberFit:
    """Return a member that has taken in the `used` rows.

    They weigh as much as all rows, or those that were left out would seem more novel than later ones will.
    """
    count, weight = len(used), len(used) / max(1, int(used.sum()))
    component, phi, targets = fit.component, rows.phi[used], targets[used]
    mean, variance = rows.mean[used] + phi @ change.T, None if rows.variance is None else rows.variance[used]
    own, other = task.hessian(mean, variance)
    if not task.discrete:  # The noise is what is left of the errors, but no less than what changing the head removed.
        errors = torch.cat([mean - targets, rows.mean[used] - targets]).square() * own.repeat(2, 1)
        own = own / errors.nanmean(0).nan_to_num(1.0).clamp(min=1e-30)
    scale = component.scale * weight**0.5
    own, other = own * scale.square() * ~targets.isnan(), None if other is None else other * scale
    curvature = component.curvature.with_rows(phi, own, other, fit.rows / weight)
    signals = component.signals
    if component.layers:  # The signal of format version 1 stays as it is.
        old = min(fit.rows, max(_OLD_PER_NEW * count, sum(component.layers))) / weight
        sums = clusters.to_sums(signals, component.layers, fit.rows, counted_as=old)
        clusters.add_rows(sums, rows.layers[used], task.memberships(mean), component.layers)
        sums = {name: values * (fit.rows + count) / (old + len(phi)) for name, values in sums.items()}
        signals = {name: clusters.from_sums(sums, view, component.layers) for name, view in clusters.VIEWS.items()}
    change = change if component.change is None else change + component.change
    return replace(
        fit, component=replace(component, curvature=curvature, signals=signals, change=change), rows=fit.rows + count
    )


def _marked(batches: Sequence[Seen], examples: Sequence[Tensor]) -> list[Seen]:
    """Count only the marked examples of each batch."""
    return [seen._replace(counted=seen.counted & own[:, None]) for seen, own in zip(batches, examples, strict=True)]


def _sample(runner: Runner, state: State, batches: Sequence[Seen]) -> Sample:
    """Return what a state sees of the rows that count."""
    reservoir = Reservoir(state.gaussians(runner.device, state.fitted.task.prior_factor), state.options.seed, 1 / FOLDS)
    for seen in batches:
        reservoir.add(seen)
    sample = reservoir.merged(Processes())
    assert sample is not None
    return with_true_examples(state, sample)


def _error(samples: Sequence[Sample], weights: Tensor, scaling: Scaling) -> float:
    """Return the error rate, or a regression's root mean squared error."""
    task, mean = samples[0].gaussians.task, torch.cat([sample.moments.mean for sample in samples], dim=1).cpu().double()
    targets = torch.cat([sample.targets for sample in samples]).cpu().double()  # type: ignore[misc]
    sizes = [sample.moments.sizes.cpu() for sample in samples if sample.moments.sizes is not None]
    outputs = task.output(scaling(Draws(mean, mean, sizes=torch.cat(sizes, dim=1) if sizes else None).plain()), weights)
    return float(task.errors(outputs, targets).nanmean() ** (1 if task.discrete else 0.5))
