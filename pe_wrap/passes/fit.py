"""The one pass over the training data that fits every member's posterior."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from ..base.rows import moved, take
from ..base.sums import zero_sums
from ..novelty import FITTED
from ..state.records import Fit, MemberState, State
from ..tasks import TASKS
from .accumulator import Accumulator
from .batch import FiniteCheck, Seen
from .reader import Plan, Reader
from .runner import Runner


def fit(runner: Runner, state: State, data: Any, watch: Callable[[Seen], None] | None = None) -> State:
    """Fit every member's posterior, and drop any calibration. `watch` is shown each batch."""
    return _fit_pending(runner, replace(state, members=state.unfitted().members), data, watch)


def add(runner: Runner, state: State, newcomer: MemberState, data: Any) -> State:
    """Add a member with an equal share of the weight, and drop any calibration. Without `data` nothing is fitted."""
    count, alike = len(state.members), max(1, sum(member.source == 0 for member in state.members))
    grown = replace(state, members=(*state.members, newcomer)).weighted([*(state.weights * count), alike])
    if state.fit is None:
        return grown if data is None else fit(runner, grown, data)
    with runner.ranks.together():
        runner.check(state, thorough=True)
    if data is None and state.fit.cross_fitted:
        return grown.unfitted()
    outdated = state.members[0].fitted.component.signals.keys() != FITTED.keys()
    if state.shares_noise or state.fit.cross_fitted or outdated:
        grown = replace(grown, members=grown.unfitted().members)
    grown = _fit_pending(runner, grown, data)
    arrived = len(grown.members) - count
    return grown if arrived == alike else grown.weighted([*(state.weights * count), *[1] * arrived])


def _fit_pending(runner: Runner, state: State, data: Any, watch: Callable[[Seen], None] | None = None) -> State:
    reader = Reader(runner, state, "train_data")
    with reader.holding():
        with runner.ranks.together():
            totals = None
            for plan, seen in reader.read(runner.batches(state, data, reader.name), labelled=None):
                totals = totals or Totals(reader, plan)
                totals.add([seen])
                if watch:
                    watch(seen)
        plan = reader.agreed()
        with runner.ranks.together():
            totals = totals or Totals(reader, plan)
        return totals.finish(plan)


class Totals:
    """The sums of the reader's members over some rows, and the state that they end in."""

    def __init__(self, reader: Reader, plan: Plan) -> None:
        self._reader, self._task, options = reader, TASKS[plan.task], reader.options
        shapes = self._task.noise_sum_shapes(plan.heads[0].outputs, options.variance is not None)
        self._unknown_noise = bool(shapes) and not plan.labelled
        shapes = shapes if plan.labelled else {}
        self._members = [
            Accumulator(source, head, self._task, options, member.options, rough=bool(shapes))
            for source, head, member in zip(reader.sources, plan.heads, reader.pending, strict=True)
        ]
        self._noise, self._rows, self._check = zero_sums(shapes, self._members[0].device), 0, FiniteCheck()

    def add(self, batches: Iterable[Seen]) -> None:
        """Add the rows that count."""
        for seen in batches:
            rows, shown = (None if s.counted.all() else s.rows for s in (seen, seen.with_unlabelled_tokens()))
            self._rows += int(seen.counted.sum())
            for member, found in zip(self._members, seen.features, strict=True):
                member.add(found, seen.targets, rows, self._check, seen.where)
                member.signals.add(found, shown)
            if self._noise and seen.targets is not None:
                device, rows = self._members[0].device, seen.rows
                means = torch.stack([moved(take(f.mean, rows), torch.float64, device) for f in seen.features])
                self._task.add_noise_sums(self._noise, means, seen.targets[rows], self._reader.state.weights)

    def finish(self, plan: Plan) -> State:
        """Merge with the other ranks, and factorise."""
        reader, ranks = self._reader, self._reader.runner.ranks
        with ranks.together():
            self._check.flush()
            sums = [self._noise, *(own for member in self._members for own in member.flushed())]
        rows = sum(ranks.gather(self._rows))
        if not rows:
            raise ValueError(f"Every label in {reader.name} is missing or ignored, so there is nothing to fit.")
        ranks.add_up(tensor for own in sums for tensor in own.values())
        del sums
        with ranks.together():
            double = plan.double and (not reader.earlier or reader.state.fitted.dtype == torch.float64)
            dtype, members = torch.float64 if double else torch.float32, list(reader.earlier)
            outputs = plan.heads[0].outputs
            noise = None if self._unknown_noise else self._task.training_noise(self._noise, outputs, dtype)
            for pending, member in zip(reader.pending, self._members, strict=True):
                learnt = member.finish(rows, noise, reader.options.seed + len(members), reader.digest(pending))
                members.append(replace(pending, learnt=learnt))
        fitted = Fit(self._task, noise, dtype, plan.inputs, plan.ndim, seen=reader.sketch)
        return State(replace(reader.state.options, columns=plan.columns), tuple(members), fitted)
