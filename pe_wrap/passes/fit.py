"""The one pass over the training data that fits every member's posterior."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..base.features import HeadFeatures
from ..base.rows import ALL, moved, take
from ..base.sums import Sums, zero_sums
from ..capture.borrowing import eval_mode
from ..capture.fingerprint import digest
from ..capture.head import Head
from ..capture.probe import find_head
from ..capture.source import WRAP_REMEDY
from ..data.calls import target_tensor
from ..data.overlap import RowSketch
from ..state.records import Fit, MemberState, State
from ..tasks import TASKS
from ..tasks.guessing import guess_task, settle_task
from .accumulator import Accumulator, check_size
from .batch import Batch, FiniteCheck, check_agreement
from .ranks import Ranks
from .runner import Runner, computing


def fit(runner: Runner, state: State, data: Any) -> State:
    """Fit every member's posterior, and drop any calibration."""
    return _Pass(runner, replace(state, members=state.unfitted().members)).run(data)


def add(runner: Runner, state: State, newcomer: MemberState, data: Any) -> State:
    """Add a member with an equal share of the weight, and drop any calibration."""
    count = len(state.members)
    grown = replace(state, members=(*state.members, newcomer)).weighted([*(state.weights * count), 1])
    if state.fit is None:
        return fit(runner, grown, data)
    with runner.ranks.together():
        runner.check(state, thorough=True)
    return fit(runner, grown, data) if state.shares_noise else _Pass(runner, grown).run(data)


class _Plan(NamedTuple):
    """What the first batch decides."""

    task: str
    heads: list[Head]
    double: bool
    inputs: int


class _Pass:
    """Fits the members that have no posterior. They come last, and their outputs must match the others'."""

    def __init__(self, runner: Runner, state: State) -> None:
        self._runner, self._state = runner, state
        self._earlier = [member for member in state.members if member.learnt]
        self._pending, self._sources = state.members[len(self._earlier) :], runner.of(state)[len(self._earlier) :]
        self._shared = (state.for_task(state.fitted.task.name) if self._earlier else state).options
        self._plan: _Plan | None = None
        self._members: list[Accumulator] = []
        self._noise: Sums = {}
        self._rows, self._check, self._seen = 0, FiniteCheck(), RowSketch()

    def run(self, data: Any) -> State:
        with computing(), eval_mode([module for source in self._sources for module in source.model.modules()]):
            return self._run(data, self._runner.ranks)

    def _run(self, data: Any, ranks: Ranks) -> State:
        """Read this rank's `data`, merge with the other ranks and factorise."""
        with ranks.together():
            for batch in self._runner.batches(self._state, data, "train_data"):
                self._add(batch)
            self._check.flush()
            for member in self._members:
                member.flush()
            digests = [digest(source.model) for source in self._sources]
        # Sums of different shapes would crash the all-reduce, so every check comes before it.
        if any(theirs != digests for theirs in ranks.gather(digests)):
            raise ValueError(
                "The ranks hold models with different weights or buffers. Load the same checkpoints on every rank, "
                "or broadcast them: DistributedDataParallel leaves BatchNorm statistics slightly different."
            )
        plan, rows = self._agree(ranks)
        with ranks.together():
            if self._plan is None:
                self._start(plan)
        ranks.add_up(t for sums in (self._noise, *(m.sums for m in self._members)) for t in sums.values())
        with ranks.together():
            double = plan.double and (not self._earlier or self._state.fitted.dtype == torch.float64)
            task, dtype = TASKS[plan.task], torch.float64 if double else torch.float32
            noise = task.training_noise(self._noise, rows, plan.heads[0].outputs, dtype)
            members = list(self._earlier)
            for pending, sums, own in zip(self._pending, self._members, digests, strict=True):
                members.append(replace(pending, learnt=sums.finish(rows, noise, self._shared.seed + len(members), own)))
        return State(self._state.options, tuple(members), Fit(task, noise, dtype, plan.inputs, self._seen))

    def _add(self, batch: Batch) -> None:
        if self._plan is not None:
            heads = self._plan.heads
        else:
            heads = [
                find_head(b, batch.call, m.options.head) for b, m in zip(self._sources, self._pending, strict=True)
            ]
            check_size(self._sources, heads, self._shared.structure)
        self._seen.add(batch.call)
        features = [b.features(batch.call, head) for b, head in zip(self._sources, heads, strict=True)]
        check_agreement(self._sources, features)
        plan = self._plan or self._start(self._decide(heads, features, batch))
        # Labels do not enter the curvature, so only regression needs targets.
        unlabelled = batch.targets is None and TASKS[plan.task].discrete
        guessed = self._shared.task is None and heads[0].link is None
        targets = None if unlabelled else batch.read_targets(TASKS[plan.task], features[0], guessed)
        self._rows += len(features[0].mean if targets is None or targets.kept is None else targets.kept)
        for member, found in zip(self._members, features, strict=True):
            member.add(found, targets, self._check, batch.where)
        if self._noise and targets is not None:
            device = self._members[0].device
            rows = ALL if targets.kept is None else targets.kept
            means = torch.stack([moved(take(found.mean, rows), torch.float64, device) for found in features])
            TASKS[plan.task].add_noise_sums(self._noise, means, take(targets.values, rows), self._state.weights)

    def _decide(self, heads: list[Head], features: list[HeadFeatures], batch: Batch) -> _Plan:
        link = next((head.link for head in heads if head.link), None)
        name = self._shared.task or guess_task(features[0], link, target_tensor(batch.targets))
        outputs, label = heads[0].outputs, self._sources[0].label
        earlier = self._earlier[0].fitted.head if self._earlier else heads[0]
        if (outputs, heads[0].position_axes) != (earlier.outputs, earlier.position_axes):
            raise ValueError(
                f"{label} gives outputs of shape {features[0].layout.shape(outputs)}, unlike the members so far, which "
                f"have {earlier.outputs} outputs. All members must predict the same outputs."
            )
        name = settle_task(name, outputs, link, label)
        for source, head in zip(self._sources, heads, strict=True):
            if head.link is not None and head.link not in TASKS[name].links:
                raise ValueError(
                    f"{source.label} applies a {head.link} after {head.layer.name!r}, which does not suit the task "
                    f"{name!r}. Pass the task that it was trained for. If it is right: {WRAP_REMEDY}"
                )
        return _Plan(name, heads, all(found.mean.dtype == torch.float64 for found in features), len(batch.call.args))

    def _start(self, plan: _Plan) -> _Plan:
        self._members = [
            Accumulator(source, head, TASKS[plan.task], self._shared, member.options)
            for source, head, member in zip(self._sources, plan.heads, self._pending, strict=True)
        ]
        shapes = TASKS[plan.task].noise_sum_shapes(plan.heads[0].outputs, self._shared.variance is not None)
        self._noise = zero_sums(shapes, self._members[0].device)
        self._plan = plan
        return plan

    def _agree(self, ranks: Ranks) -> tuple[_Plan, int]:
        """Return the plan that all ranks share, which a rank without data adopts, and the number of rows."""
        gathered = ranks.gather((self._plan, self._rows, self._shared))
        plans, rows = [plan for plan, _, _ in gathered if plan is not None], sum(rows for _, rows, _ in gathered)
        if not rows:
            cause = "Every label in train_data is ignored (-100)" if plans else "train_data has no rows"
            raise ValueError(f"{cause}, so there is nothing to fit. If it is an iterator, it may have been used up.")
        outlines = [(p.task, p.double, [replace(head, scale=None) for head in p.heads]) for p in plans]
        options = [replace(shared, batch_size=1) for _, _, shared in gathered]
        if any(outline != outlines[0] for outline in outlines) or len(set(options)) > 1:
            raise ValueError(
                f"The ranks disagree about the options, the heads or the task ({[p.task for p in plans]}). "
                "Pass the same models and options on every rank, and name the task with task=."
            )
        return plans[0], rows
