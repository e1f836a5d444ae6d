"""The one pass over the training data that fits every member's posterior: tables, sums, all-reduce, factorise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base.processes import Processes
from ..base.rows import sampled, stacked
from ..base.settings import CPU, computing, without_autocast
from ..base.sums import zero_sums
from ..base.table import FeatureTable
from ..calibration import inputs
from ..calibration.gate import Gate, Inspection
from ..calibration.spread import spread_near_plain
from ..extract.first_pass import FirstPass, ModelSpec, Request
from ..extract.models import Models
from ..laplace import Likelihood, Noise
from ..laplace.noise import add_residuals, noise_sum_shapes, shared_noise
from ..ood.density import LayerDensity
from .accumulator import Accumulator
from .state import TRAIN, Fit, MemberFit, MemberState, State

_FEWEST_JUDGED, _MOST_JUDGED = 32, 256
Watch = Callable[[FeatureTable, int, Likelihood], Tensor | None]
"""Is shown each table, with the number of examples before it. It may return which (N, examples) to fit on."""


def fit(models: Models, state: State, data: Any, watch: Watch | None = None) -> State:
    """Fit every member's posterior, and drop any calibration."""
    return _fit_new(models, without_posteriors(state), data, watch)


def add(models: Models, state: State, newcomer: MemberState, data: Any) -> State:
    """Add a member with an equal share of the weight, and drop any calibration. Without `data` nothing is fitted."""
    count = len(state.members)
    alike = max(1, sum(member.source == 0 for member in state.members))  # It may stand for as many as the first did.
    grown = replace(state, members=(*state.members, newcomer)).weighted([*(state.weights * count), alike])
    if state.fit is None:
        return grown if data is None else fit(models, grown, data)
    with models.processes.together():
        models.check_digests(state.spec)
    if data is None and state.fit.cross_fitted:
        return grown.unfitted()
    same_signals = isinstance(state.members[0].fitted.component.density, LayerDensity)
    if state.shares_noise or state.fit.cross_fitted or not same_signals:
        grown = without_posteriors(grown)
    return _fit_new(models, grown, data).after(state)


def without_posteriors(state: State) -> State:
    """Make every member new, but keep what is known of the form of the data."""
    return replace(state, members=state.unfitted().members)


def first_pass(models: Models, state: State, name: str) -> FirstPass:
    """Prepare to read the members that have no posterior. They come last."""
    requests = [Request(member.source, member.options) for member in state.members if not member.learnt]
    return FirstPass(models, state.spec, requests, name)


def _fit_new(models: Models, state: State, data: Any, watch: Watch | None = None) -> State:
    reader, totals, seen = first_pass(models, state, "train_data"), None, 0
    batches = models.batches(state.spec, data, reader.name, learns=True)
    with models.processes.together(), reader.extract(batches, labelled=None) as tables:
        for table in tables:
            assert reader.found is not None
            totals = totals or Totals(state, reader, reader.found)
            totals.add(table, watch(table, reader.skipped + seen, reader.found.likelihood) if watch else None)
            seen += len(table.counted)
            totals.inspection.add(table)
            del table
    found = reader.agreed()
    reader.sketch.merge(models.processes.gather)
    with computing():
        with models.processes.together():
            totals = totals or Totals(state, reader, found)
        sample = totals.inspection.finish()
        fitted = totals.finish(found, models.processes)
        if found.likelihood.discrete and not fitted.fitted.as_asked:
            with without_autocast(models.device):
                fitted = _narrowed(fitted, state, sample, models.device)
    models.trust(fitted.spec)
    return fitted


def _narrowed(state: State, earlier: State, sample: list[FeatureTable], device: torch.device) -> State:
    """Keep the predictions near the models' own, judged on a `sample` of the training rows as new members saw them."""
    count, table = len(sample[0].members), FeatureTable.joined(sample)
    mixture = replace(state, members=state.members[-count:]).weighted().mixture(device, 1.0, serving=True)
    most = min(_MOST_JUDGED, max(_FEWEST_JUDGED, 2 * mixture.rows_for(mixture.points)))
    moments = [own for _, own in mixture.chunks(table, table.rows[sampled(table.size, most)], False, mixture.points)]
    spread = min(spread_near_plain(mixture, moments), earlier.fitted.spread if count < len(state.members) else 1.0)
    return replace(state, fit=replace(state.fitted, spread=spread))


class Totals:
    """The sums of a state's new members over some rows, and the state that they end in."""

    def __init__(self, state: State, reader: FirstPass, found: ModelSpec, labelled: bool = True) -> None:
        self._earlier = [member for member in state.members if member.learnt]
        requested = state.members[len(self._earlier) :]
        self._new = [
            replace(requested[i], weight=requested[i].weight / found.requests.count(i)) for i in found.requests
        ]
        self._state = replace(state, members=(*self._earlier, *self._new))
        self._reader, self._rows = reader, torch.zeros(len(self._new), dtype=torch.long)
        # A regression's members share a noise level, unless they predict their own.
        self._shares_noise = not found.likelihood.discrete and state.options.variance is None
        shapes = noise_sum_shapes(found.heads[0].outputs) if self._shares_noise and labelled else {}
        self._accumulators = [
            Accumulator(source, head, found.likelihood, state.options, member.options, error_sizes=bool(shapes))
            for source, head, member in zip(reader.sources(found), found.heads, self._new, strict=True)
        ]
        self._noise = zero_sums(shapes, self._accumulators[0].device)
        has_labels = found.likelihood.discrete and found.likelihood.dense
        self._data = zero_sums({"rows": (), "labels": (has_labels * found.heads[0].outputs,)}, CPU)
        self._data |= zero_sums(inputs.SHAPES, self._accumulators[0].device)
        weights = self._state.weights[len(self._earlier) :]
        gate = Gate(found.likelihood, weights / weights.sum(), reader.name)
        self.inspection = Inspection(gate, state.options.seed, reader.processes, proven=False)

    def add(self, table: FeatureTable, own_examples: Tensor | None = None) -> None:
        """Add the rows that count: for each member, only those of its `own_examples` if they are given."""
        masks = _masks(table)
        for index, (accumulator, member) in enumerate(zip(self._accumulators, table.members, strict=True)):
            own = masks if own_examples is None else _masks(table.counting(own_examples[index]))
            accumulator.add(member, table.targets, *(None if m.all() else m.flatten().nonzero()[:, 0] for m in own))
            self._rows[index] += own[0].sum()
        self._count(table)
        if self._noise and table.targets is not None:
            means = stacked([member.logits for member in table.members], table.rows, self._noise["counts"])
            add_residuals(self._noise, means, table.targets[table.rows], self._state.weights)

    def _count(self, table: FeatureTable) -> None:
        """Add up the sizes of the inputs, and the labels."""
        inputs.add_inputs(self._data, table)
        if table.targets is not None and len(self._data["labels"]):
            self._data["rows"] += len(table.rows)
            self._data["labels"] += table.label_sums()

    def finish(self, found: ModelSpec, processes: Processes) -> State:
        """Add the other ranks' sums, and factorise. `found` is what all ranks have agreed on."""
        with processes.together():
            sums = [
                self._noise,
                self._data,
                *(own for accumulator in self._accumulators for own in accumulator.flushed()),
            ]
        counts = torch.stack(processes.gather(self._rows)).sum(0).tolist()
        if not all(counts):
            raise ValueError(f"Every label in {self._reader.name} is missing or ignored, so there is nothing to fit.")
        processes.add_up(tensor for own in sums for tensor in own.values())
        del sums

        double = found.double and (not self._earlier or self._state.fitted.dtype == torch.float64)
        dtype, members = torch.float64 if double else torch.float32, list(self._earlier)
        with processes.together():
            noise = Noise(shared_noise(self._noise, dtype)) if self._noise else None
            if not found.likelihood.discrete and not self._shares_noise:
                noise = Noise(torch.ones(found.heads[0].outputs, dtype=torch.float64))
            each = zip(self._new, self._reader.members(found), self._accumulators, counts, strict=True)
            for new, spec, accumulator, rows in each:
                component, loss = accumulator.finish(rows, noise, seed=self._state.options.seed + len(members))
                members.append(replace(new, learnt=MemberFit(spec.head, spec.fingerprint, component, rows, loss)))
        fitted = Fit(
            likelihood=found.likelihood,
            noise=noise,
            dtype=dtype,
            form=found.form,
            input_scale=inputs.InputScale.of(self._data),
            label_counts=self._data["labels"] if self._data["rows"] else None,
            labelled_rows=int(self._data["rows"]),
            as_asked=self._state.options.evidence or not any(own.fitted.component.tuned for own in members),
            rows_used={TRAIN: (self._reader.sketch,)},
        )
        return State(replace(self._state.options, columns=found.columns), tuple(members), fitted)


def _masks(table: FeatureTable) -> tuple[Tensor, Tensor]:
    """Return the rows for the posterior and for the density.

    The second also has an example's unlabelled tokens, such as later word pieces, where a mask says which are real.
    """
    first, counted = table.members[0], table.counted
    if first.real is None or not first.masked:
        return counted, counted
    return counted, first.real.cpu().view(counted.shape) & counted.any(1, keepdim=True)
