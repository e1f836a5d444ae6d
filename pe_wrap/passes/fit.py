"""The one pass over the training data that fits every member's posterior."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from ..base.stacking import stacked
from ..base.sums import zero_sums
from ..state.records import Fit, MemberState, State
from ..tasks import Noise
from ..tasks.training_noise import add_residuals, noise_sum_shapes, shared_noise
from .accumulator import Accumulator
from .batch import FiniteCheck, Seen
from .first_pass import FirstPass, Verdict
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
    with runner.processes.together():
        runner.check_digests(state)
    if data is None and state.fit.cross_fitted:
        return grown.unfitted()
    outdated = not state.members[0].fitted.component.layers  # Format version 1 has other signals.
    if state.shares_noise or state.fit.cross_fitted or outdated:
        grown = replace(grown, members=grown.unfitted().members)
    return _fit_pending(runner, grown, data).after(state)


def _fit_pending(runner: Runner, state: State, data: Any, watch: Callable[[Seen], None] | None = None) -> State:
    first_pass = FirstPass(runner, state, "train_data")
    with first_pass.holding():
        with runner.processes.together():
            totals = None
            for verdict, seen in first_pass.read(runner.batches(state, data, first_pass.name), labelled=None):
                totals = totals or Totals(first_pass, verdict)
                totals.add([seen])
                if watch:
                    watch(seen)
                del seen
        verdict = first_pass.agreed()
        with runner.processes.together():
            totals = totals or Totals(first_pass, verdict)
        return totals.finish(verdict)


class Totals:
    """The sums of a first pass's members over some rows, and the state that they end in."""

    def __init__(self, first_pass: FirstPass, verdict: Verdict) -> None:
        self._first_pass, self._task, options = first_pass, verdict.task, first_pass.options
        # A regression's members share a noise level, unless they predict their own.
        self._shares_noise = not self._task.discrete and options.variance is None
        shapes = noise_sum_shapes(verdict.heads[0].outputs) if self._shares_noise and verdict.labelled else {}
        self._members = [
            Accumulator(source, head, self._task, options, member.options, rough=bool(shapes))
            for source, head, member in zip(first_pass.sources, verdict.heads, first_pass.pending, strict=True)
        ]
        self._noise, self._rows, self._check = zero_sums(shapes, self._members[0].device), 0, FiniteCheck()

    def add(self, batches: Iterable[Seen]) -> None:
        """Add the rows that count."""
        for seen in batches:
            seen = seen.in_brief(self._task)
            rows, shown = (None if s.counted.all() else s.rows for s in (seen, seen.with_unlabelled_tokens()))
            self._check.add(self._first_pass.sources, seen)
            self._rows += int(seen.counted.sum())
            for member, found in zip(self._members, seen.features, strict=True):
                member.add(found, seen.targets, rows, shown)
            if self._noise and seen.targets is not None:
                rows = seen.rows
                means = stacked([found.logits for found in seen.features], rows, self._noise["counts"])
                add_residuals(self._noise, means, seen.targets[rows], self._first_pass.state.weights)

    def finish(self, verdict: Verdict) -> State:
        """Merge with the other ranks, and factorise."""
        first_pass, processes = self._first_pass, self._first_pass.runner.processes
        with processes.together():
            self._check.flush()
            sums = [self._noise, *(own for member in self._members for own in member.flushed())]
        rows = sum(processes.gather(self._rows))
        if not rows:
            raise ValueError(f"Every label in {first_pass.name} is missing or ignored, so there is nothing to fit.")
        processes.add_up(tensor for own in sums for tensor in own.values())
        del sums
        first_pass.sketch.merge(processes.gather)
        with processes.together():
            double = verdict.double and (not first_pass.earlier or first_pass.state.fitted.dtype == torch.float64)
            dtype, members = torch.float64 if double else torch.float32, list(first_pass.earlier)
            noise = Noise(shared_noise(self._noise, dtype)) if self._noise else None
            if not self._task.discrete and not self._shares_noise:
                noise = Noise(torch.ones(verdict.heads[0].outputs, dtype=torch.float64))
            for pending, member in zip(first_pass.pending, self._members, strict=True):
                learnt = member.finish(rows, noise, first_pass.options.seed + len(members), first_pass.digest(pending))
                members.append(replace(pending, learnt=learnt))
        fitted = Fit(self._task, noise, dtype, verdict.form, seen=first_pass.sketch)
        options = replace(first_pass.state.options, columns=verdict.columns)
        return first_pass.runner.trust(State(options, tuple(members), fitted))
