"""Runs models that have no posterior yet. Their first batch decides the heads, the taps and the task."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch

from ..base.checks import warn
from ..base.table import MemberFeatures
from ..data.arguments import InputSpec
from ..data.calls import UNPACK_REMEDY
from ..data.overlap import RowSketch
from ..data.schema import Schema
from ..extract.borrowing import eval_mode
from ..extract.extractor import Extractor
from ..extract.fingerprint import digests
from ..extract.head import Head
from ..extract.head_search import find_heads, takes_lists
from ..extract.hook_search import with_hooks
from ..extract.hooks import ATTENTION_MASK, Inputs
from ..extract.model import WRAP_REMEDY, WrappedModel
from ..state.records import MemberState, State
from ..tasks import TASKS, Task
from ..tasks.guessing import check_reading, declared_task, guess_task, settle_task
from .batch import Batch, Seen
from .runner import Runner, computing
from .sizing import sized_task


class Verdict(NamedTuple):
    """What the first batch decides."""

    task: Task
    members: tuple[MemberState, ...]
    heads: list[Head]
    double: bool
    form: InputSpec
    columns: Schema
    labelled: bool


class FirstPass:
    """Reads data for the members that have no posterior. They come last, and their outputs must match the others'."""

    def __init__(self, runner: Runner, state: State, name: str) -> None:
        self.runner, self.state, self.name = runner, state, name
        self.earlier = [member for member in state.members if member.learnt]
        self.options = (state.for_task(state.fitted.task.name) if self.earlier else state).options
        self._verdict: Verdict | None = None
        self.sketch, self.digests = RowSketch(), list[str]()
        self._warned = self._skipped = False

    @property
    def pending(self) -> tuple[MemberState, ...]:
        """The members that are being read."""
        return self.state.members[len(self.earlier) :]

    @property
    def sources(self) -> list[WrappedModel]:
        """The source of each."""
        return self.runner.of(self.state)[len(self.earlier) :]

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold the models in eval mode."""
        with computing(), eval_mode([module for source in self.sources for module in source.model.modules()]):
            yield

    def read(self, batches: Iterator[Batch], labelled: bool | None) -> Iterator[tuple[Verdict, Seen]]:
        """Yield this rank's batches, each with what the first one decided.

        If `labelled` is None, only a task that cannot do without targets needs them.
        """
        heads, features_of = list[Head](), None
        named = self.options.task or declared_task([source.config for source in self.sources])
        for batch in batches:
            if features_of is None:
                if (call := batch.without_empty_rows()) is None:
                    self._skipped = True
                    continue
                heads = self._find_heads(batch._replace(call=call))
                features_of = Extractor(self.sources, heads, hooked=True)
            features = features_of(batch.call)
            verdict = self._verdict = self._verdict or self._decide(heads, features, batch, named, labelled)
            task, guessed = verdict.task, named is None and heads[0].link is None
            # Labels do not enter the curvature.
            wanted = batch.targets is not None or not task.discrete if labelled is None else labelled
            seen = batch.seen(task, features, wanted, guessed)
            batch.add_to(self.sketch, seen, self.sources[0], heads[0].padding)
            if not self._warned and _counts_padding(self.sources[0].signature.named(batch.call), seen):
                self._warned = True
                warn(
                    f"In {batch.where}, the outputs do not lie as attention_mask does, so padded positions count. "
                    "Give them the label -100."
                )
            yield verdict, seen
            del features, seen  # A vocabulary's logits would otherwise be held twice.
        self.digests = digests(source.model for source in self.runner.sources[self.pending[0].source :])

    def agreed(self) -> Verdict:
        """Return the verdict that all ranks share, which one without data adopts.

        Sums of different shapes would crash the all-reduce, so every check comes before it.
        """
        gathered = self.runner.processes.gather((self._verdict, self.digests, replace(self.options, batch_size=1)))
        if any(theirs != self.digests for _, theirs, _ in gathered):
            raise ValueError(
                "The ranks hold models with different weights or buffers. Load the same checkpoints on every rank, "
                "or broadcast them: DistributedDataParallel leaves BatchNorm statistics slightly different."
            )
        verdicts = [verdict for verdict, _, _ in gathered if verdict is not None]
        if not verdicts and self._skipped:
            raise ValueError(f"Every label in {self.name} is missing or ignored, so there is nothing to fit.")
        if not verdicts:
            raise ValueError(
                f"{self.name} has no rows, so there is nothing to fit. If it is an iterator, it may have been used up."
            )
        outlines = [
            (p.task.name, p.double, [(h.name, h.ndim, h.axis, h.outputs, h.link, h.hooks) for h in p.heads])
            for p in verdicts
        ]
        if any(outline != outlines[0] for outline in outlines) or len({options for *_, options in gathered}) > 1:
            raise ValueError(
                f"The ranks disagree about the options, the heads or the task ({[p.task.name for p in verdicts]}). "
                "Pass the same models and options on every rank, and name the task with task=."
            )
        self.state = replace(self.state, members=verdicts[0].members)
        return verdicts[0]

    def digest(self, member: MemberState) -> str:
        """Return that of a pending member's model, once the rows have been read."""
        return self.digests[member.source - self.pending[0].source]

    def _find_heads(self, batch: Batch) -> list[Head]:
        """Also replace a member that stands for all of a model's by one for each."""
        members, found = list[MemberState](), []
        for index, group in groupby(self.pending, key=lambda member: member.source):
            given, source = list(group), self.runner.sources[index]
            own = find_heads(source, batch.call, [m.options.head for m in given], self.options.member_axis, batch.where)
            members += given if len(given) > 1 else [replace(given[0], weight=given[0].weight / len(own))] * len(own)
            found += own
        self.state = replace(self.state, members=(*self.earlier, *members))
        return [
            with_hooks(source, one.call, one.head, member.options.novelty_layers, one.upstream, batch.call)
            for source, one, member in zip(self.sources, found, members, strict=True)
        ]

    def _decide(
        self, heads: list[Head], features: list[MemberFeatures], batch: Batch, named: str | None, labelled: bool | None
    ) -> Verdict:
        if batch.extras and heads[0].path not in ((), (0,)) and self.pending[0].options.head is not None:
            raise ValueError(
                f"{self.sources[0].label} has several outputs and {batch.where} has several items after its inputs, so "
                f"it is not clear which are the targets of {heads[0].name!r}. {UNPACK_REMEDY}"
            )
        targets, is_ctc = batch.target_tensor(), type(self.sources[0].model).__name__.endswith("ForCTC")
        if is_ctc and targets is not None and targets.numel() < len(features[0].logits):
            raise ValueError(
                f"{self.sources[0].label} was trained by CTC, so its labels do not say which frame each belongs to. "
                'Leave them out and pass task="classification", which gives novelty but no calibration.'
            )
        link = next((head.link for head in heads if head.link), None)
        check_reading(named, features[0], heads[0].is_joined, targets, self.sources[0].label)
        name = named or ("classification" if self.sources[0].language.model and targets is None else None)
        name = name or guess_task(features[0], link, targets)
        outputs, label = heads[0].outputs, self.sources[0].label
        earlier = self.earlier[0].fitted.head if self.earlier else heads[0]
        if (outputs, heads[0].position_axes) != (earlier.outputs, earlier.position_axes):
            hint = "" if self.options.member_axis is None else " member_axis= applies to every model."
            raise ValueError(
                f"{label} gives outputs of shape {features[0].layout.shape(outputs)}, unlike the members so far, which "
                f"have {earlier.outputs} outputs. All members must predict the same outputs.{hint}"
            )
        name = settle_task(name, outputs, link, label)
        for source, head in zip(self.sources, heads, strict=True):
            if head.link is not None and head.link not in TASKS[name].links:
                raise ValueError(
                    f"{source.label} applies a {head.link} after {head.name!r}, which does not suit the task "
                    f"{name!r}. Pass the task that it was trained for. If it is right: {WRAP_REMEDY}"
                )
        task = self.state.fitted.task if self.earlier else TASKS[name]
        return Verdict(
            task=sized_task(task, self.sources, heads, self.options, is_settled=bool(self.earlier)),
            members=self.state.members,
            heads=heads,
            double=all(found.logits.dtype == torch.float64 for found in features),
            form=InputSpec.of(batch.call, takes_lists(self.sources[0], batch.call)),
            columns=batch.columns,
            labelled=labelled is not False,
        )


def _counts_padding(inputs: Inputs, seen: Seen) -> bool:
    """Tell whether the outputs are a mask's positions transposed or shifted by one, and all of them count."""
    mask, positions = inputs.get(ATTENTION_MASK), seen.features[0].layout.positions
    if mask is None or mask.ndim != 2 or seen.features[0].masked or any(name.startswith("decoder") for name in inputs):
        return False
    rows, length = mask.shape
    return positions in ((length, rows), (rows, length - 1)) and bool(seen.counted.all()) and not mask.all()
