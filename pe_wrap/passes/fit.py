"""The one pass over the training data that fits every member's posterior: tables, sums, all-reduce, factorise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base.checks import warn
from ..base.processes import Processes
from ..base.rows import stacked
from ..base.settings import CPU, computing, without_autocast
from ..base.sums import zero_sums
from ..base.table import FeatureTable
from ..calibration import inputs
from ..calibration.gate import Gate, Inspection
from ..extract.first_pass import FirstPass, ModelSpec, Request
from ..extract.models import Models
from ..laplace import Likelihood, Noise
from ..laplace.noise import add_residuals, noise_sum_shapes, shared_noise
from ..ood.density import LayerDensity
from .accumulator import Accumulator
from .state import TRAIN, Fit, MemberFit, MemberState, State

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
            if not reader.found.likelihood.discrete:
                totals.inspection.add(table)
            del table
    found = reader.agreed()
    reader.sketch.merge(models.processes.gather)
    with computing():
        with models.processes.together():
            totals = totals or Totals(state, reader, found)
        if not found.likelihood.discrete:  # Labels do not enter a classifier's posterior.
            totals.inspection.finish()
        fitted = totals.finish(found, models.processes)
    models.trust(fitted.spec)
    return fitted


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


_ROWS = 64
_WRONG = 0.2
"""The mean miss of a probability above which the models do not fit their own training rows."""
_LOSS_OF_CONFIDENCE = 0.08
"""The posterior must take at least this off the mean confidence, and also triple the models' own doubt."""


class ConfidenceCheck:
    """Keeps the features of the first few training rows."""

    def __init__(self) -> None:
        self._tables: list[FeatureTable] = []
        self._room = _ROWS

    def add(self, table: FeatureTable, seen: int, likelihood: Likelihood) -> None:
        """Look at a table."""
        if self._room and len(rows := table.rows):
            rows = rows[:: -(-len(rows) // self._room)]
            self._tables.append(table.of_rows(rows))
            self._room -= len(rows)

    def warn(self, state: State, device: torch.device) -> None:
        """Warn about a fitted state, unless labels have calibrated it or the user has chosen its priors."""
        likelihood = state.fitted.likelihood
        tuned = any(member.fitted.component.tuned for member in state.members)
        if not (likelihood.discrete and tuned and self._tables) or state.applied.labelled:
            return
        table, predictive = FeatureTable.joined(self._tables).of_members(state.active), state.predictive(device)
        with computing(), without_autocast(device):
            draws = (predictive.draws(moments) for _, moments in predictive.chunks(table))
            both = [[likelihood.expected(each, predictive.weights) for each in (own.plain(), own)] for own in draws]
        plain, wide = (torch.cat(column).cpu() for column in zip(*both, strict=True))
        # Models that are sure and wrong deserve the doubt.
        if table.targets is not None and (plain - table.targets).abs().nan_to_num().amax(1).mean() > _WRONG:
            return
        own, ours = (
            (p.amax(1) if likelihood.coupled else torch.maximum(p, 1 - p)).mean().item() for p in (plain, wide)
        )
        if own - ours > max(_LOSS_OF_CONFIDENCE, 2 * (1 - own)):
            warn(
                f"The models give their own training rows a mean confidence of {own:.2f}, and the posterior only "
                f"{ours:.2f}: where classes are well separated, the rows hardly constrain the last layer. Pass "
                "labelled held-out rows as val_data to calibrate it."
            )
