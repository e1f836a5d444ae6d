"""Runs models that have no posterior yet. Their first batch decides the heads, the taps and the task."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from ..base.features import HeadFeatures
from ..capture.borrowing import eval_mode
from ..capture.fingerprint import digest
from ..capture.head import Head
from ..capture.probe import find_head
from ..capture.source import WRAP_REMEDY
from ..capture.tapping import with_taps
from ..data.calls import target_tensor
from ..data.overlap import RowSketch
from ..state.records import State
from ..tasks import TASKS
from ..tasks.guessing import guess_task, settle_task
from .accumulator import check_size
from .batch import Batch, Seen, check_agreement
from .runner import Runner, computing


class Plan(NamedTuple):
    """What the first batch decides."""

    task: str
    heads: list[Head]
    double: bool
    inputs: int
    labelled: bool


class Reader:
    """Reads data for the members that have no posterior. They come last, and their outputs must match the others'."""

    def __init__(self, runner: Runner, state: State, name: str) -> None:
        self.runner, self.state, self.name = runner, state, name
        self.earlier = [member for member in state.members if member.learnt]
        self.pending, self.sources = state.members[len(self.earlier) :], runner.of(state)[len(self.earlier) :]
        self.options = (state.for_task(state.fitted.task.name) if self.earlier else state).options
        self.plan: Plan | None = None
        self.sketch, self.digests = RowSketch(), list[str]()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold the models in eval mode."""
        with computing(), eval_mode([module for source in self.sources for module in source.model.modules()]):
            yield

    def read(self, batches: Iterator[Batch], labelled: bool | None) -> Iterator[Seen]:
        """Yield this rank's batches. If `labelled` is None, only a task that cannot do without them needs targets."""
        for batch in batches:
            heads = self.plan.heads if self.plan else self._find_heads(batch)
            self.sketch.add(batch.call)
            features = [source.features(batch.call, head) for source, head in zip(self.sources, heads, strict=True)]
            check_agreement(self.sources, features)
            self.plan = self.plan or self._decide(heads, features, batch, labelled)
            task, guessed = TASKS[self.plan.task], self.options.task is None and heads[0].link is None
            # Labels do not enter the curvature.
            wanted = batch.targets is not None or not task.discrete if labelled is None else labelled
            yield batch.seen(task, features, wanted, guessed)
        self.digests = [digest(source.model) for source in self.sources]

    def agreed(self) -> Plan:
        """Return the plan that all ranks share, which one without data adopts.

        Sums of different shapes would crash the all-reduce, so every check comes before it.
        """
        gathered = self.runner.ranks.gather((self.plan, self.digests, replace(self.options, batch_size=1)))
        if any(digests != self.digests for _, digests, _ in gathered):
            raise ValueError(
                "The ranks hold models with different weights or buffers. Load the same checkpoints on every rank, "
                "or broadcast them: DistributedDataParallel leaves BatchNorm statistics slightly different."
            )
        plans = [plan for plan, _, _ in gathered if plan is not None]
        if not plans:
            raise ValueError(
                f"{self.name} has no rows, so there is nothing to fit. If it is an iterator, it may have been used up."
            )
        outlines = [(p.task, p.double, [replace(head, scale=None) for head in p.heads]) for p in plans]
        if any(outline != outlines[0] for outline in outlines) or len({options for *_, options in gathered}) > 1:
            raise ValueError(
                f"The ranks disagree about the options, the heads or the task ({[p.task for p in plans]}). "
                "Pass the same models and options on every rank, and name the task with task=."
            )
        return plans[0]

    def _find_heads(self, batch: Batch) -> list[Head]:
        pairs = list(zip(self.sources, (member.options for member in self.pending), strict=True))
        heads = [find_head(source, batch.call, own.head, batch.where) for source, own in pairs]
        check_size(self.sources, heads, self.options.structure)
        return [with_taps(s, batch.call, head, own.novelty_layers) for (s, own), head in zip(pairs, heads, strict=True)]

    def _decide(self, heads: list[Head], features: list[HeadFeatures], batch: Batch, labelled: bool | None) -> Plan:
        link = next((head.link for head in heads if head.link), None)
        name = self.options.task or guess_task(features[0], link, target_tensor(batch.targets))
        outputs, label = heads[0].outputs, self.sources[0].label
        earlier = self.earlier[0].fitted.head if self.earlier else heads[0]
        if (outputs, heads[0].position_axes) != (earlier.outputs, earlier.position_axes):
            raise ValueError(
                f"{label} gives outputs of shape {features[0].layout.shape(outputs)}, unlike the members so far, which "
                f"have {earlier.outputs} outputs. All members must predict the same outputs."
            )
        name = settle_task(name, outputs, link, label)
        for source, head in zip(self.sources, heads, strict=True):
            if head.link is not None and head.link not in TASKS[name].links:
                raise ValueError(
                    f"{source.label} applies a {head.link} after {head.layer.name!r}, which does not suit the task "
                    f"{name!r}. Pass the task that it was trained for. If it is right: {WRAP_REMEDY}"
                )
        double = all(found.mean.dtype == torch.float64 for found in features)
        return Plan(name, heads, double, len(batch.call.args), labelled is not False)
