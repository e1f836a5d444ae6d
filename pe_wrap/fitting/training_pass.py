"""The one pass over the training data that fits every member's posterior."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture.backbone import WRAP_REMEDY, Backbone
from ..capture.features import ALL, HeadFeatures, moved, take
from ..capture.fingerprint import digest
from ..capture.head import Head
from ..capture.probe import find_head
from ..data.calls import target_tensor
from ..posterior.base import Sums
from ..precision import with_float64
from ..state import Fit, FittedMember, MemberOptions, Options
from ..tasks import TASKS
from ..tasks.inference import infer_task
from .accumulator import Accumulator, check_size
from .collective import Collective
from .noise import add_residuals, noise_sum_shapes, shared_noise
from .overlap import RowSketch
from .reader import Batch, FiniteCheck, Reader, check_agreement


class _Plan(NamedTuple):
    """What the first batch decides."""

    task: str
    heads: list[Head]
    double: bool
    inputs: int


class TrainingPass:
    """Fits members on data that is read once. These members follow `earlier` ones, whose outputs they must match."""

    def __init__(
        self,
        backbones: Sequence[Backbone],
        shared: Options,
        own: Sequence[MemberOptions],
        weights: Tensor,
        earlier: Sequence[FittedMember] = (),
    ) -> None:
        self._backbones, self._shared, self._own = list(backbones), shared, own
        self._weights, self._earlier = weights, earlier
        self._plan: _Plan | None = None
        self._members: list[Accumulator] = []
        self._noise: Sums = {}
        self._rows, self._check = 0, FiniteCheck()
        self.sketch = RowSketch()

    def run(self, reader: Reader, data: Any, collective: Collective) -> Fit:
        """Read this rank's `data`, merge with the other ranks and factorise."""
        with collective.together():
            for batch in reader(data, "train_data"):
                self._add(batch)
            self._check.flush()
            for member in self._members:
                member.flush()
            digests = [digest(backbone.model) for backbone in self._backbones]
        # Sums of different shapes would crash the all-reduce, so every check comes before it.
        if any(theirs != digests for theirs in collective.gather(digests)):
            raise ValueError(
                "The ranks hold models with different weights or buffers. Load the same checkpoints on every rank, "
                "or broadcast them: DistributedDataParallel leaves BatchNorm statistics slightly different."
            )
        plan, rows = self._agree(collective)
        with collective.together():
            if self._plan is None:
                self._start(plan)
        collective.add_up(t for sums in (self._noise, *(m.sums for m in self._members)) for t in sums.values())
        with collective.together():
            noise = torch.ones(plan.heads[0].outputs, dtype=torch.float64)
            if self._noise:
                noise = shared_noise(self._noise, rows, torch.float64 if plan.double else torch.float32)
            first_seed = self._shared.seed + len(self._earlier)
            members = [m.finish(rows, noise, first_seed + i, digests[i]) for i, m in enumerate(self._members)]
        return Fit(plan.task, tuple(members), noise, plan.double, plan.inputs)

    def _add(self, batch: Batch) -> None:
        if self._plan is not None:
            heads = self._plan.heads
        else:
            heads = [find_head(b, batch.call, own.head) for b, own in zip(self._backbones, self._own, strict=True)]
            check_size(self._backbones, heads, self._shared.structure)
        self.sketch.add(batch.call)
        features = [b.features(batch.call, head) for b, head in zip(self._backbones, heads, strict=True)]
        check_agreement(self._backbones, features)
        plan = self._plan or self._start(self._decide(heads, features, batch))
        # Labels do not enter the curvature, so only regression needs targets.
        unlabelled = batch.targets is None and plan.task != "regression"
        guessed = self._shared.task is None and heads[0].link is None
        targets = None if unlabelled else batch.read_targets(TASKS[plan.task], features[0], guessed)
        self._rows += len(features[0].mean if targets is None or targets.kept is None else targets.kept)
        for member, found in zip(self._members, features, strict=True):
            member.add(found, targets, self._check, batch.where)
        if self._noise and targets is not None:
            device = self._noise["targets"].device
            rows = ALL if targets.kept is None else targets.kept
            means = torch.stack([moved(take(found.mean, rows), torch.float64, device) for found in features])
            add_residuals(self._noise, means, take(targets.values, rows), self._weights)

    def _decide(self, heads: list[Head], features: list[HeadFeatures], batch: Batch) -> _Plan:
        link = next((head.link for head in heads if head.link), None)
        name = self._shared.task or infer_task(features[0], link, target_tensor(batch.targets))
        outputs, label = heads[0].outputs, self._backbones[0].label
        if self._earlier and (outputs, heads[0].position_axes) != (
            self._earlier[0].head.outputs,
            self._earlier[0].head.position_axes,
        ):
            raise ValueError(
                f"{label} gives outputs of shape {features[0].layout.shape(outputs)}, unlike the members so far, which "
                f"have {self._earlier[0].head.outputs} outputs. All members must predict the same outputs."
            )
        if name == "binary" and outputs == 2 and link in (None, *TASKS["classification"].links):
            name = "classification"
        elif name == "classification" and outputs == 1 and link not in TASKS[name].links:
            name = "binary"
        if (name == "binary" and outputs > 1) or (name == "classification" and outputs == 1):
            cause = "a softmax over one column is always 1" if outputs == 1 else "a binary model has one logit"
            raise ValueError(f"{label} has {outputs} output(s), and {cause}. Check the model, or pass another task=.")
        for backbone, head in zip(self._backbones, heads, strict=True):
            if head.link is not None and head.link not in TASKS[name].links:
                raise ValueError(
                    f"{backbone.label} applies a {head.link} after {head.layer.name!r}, which does not suit the task "
                    f"{name!r}. Pass the task that it was trained for. If it is right: {WRAP_REMEDY}"
                )
        unsupported = (self._shared.backend, self._shared.structure, TASKS[name].likelihood)
        if unsupported == ("backpack", "kron", "bernoulli"):
            raise ValueError(f"BackPACK has no Kronecker factors for the task {name!r}. Use the default backend.")
        return _Plan(name, heads, all(found.mean.dtype == torch.float64 for found in features), len(batch.call.args))

    def _start(self, plan: _Plan) -> _Plan:
        self._members = [
            Accumulator(backbone, head, TASKS[plan.task], self._shared, own)
            for backbone, head, own in zip(self._backbones, plan.heads, self._own, strict=True)
        ]
        if plan.task == "regression" and self._shared.variance is None:
            device, shapes = with_float64(self._members[0].device), noise_sum_shapes(plan.heads[0].outputs)
            self._noise = {
                name: torch.zeros(shape, dtype=torch.float64, device=device) for name, shape in shapes.items()
            }
        self._plan = plan
        return plan

    def _agree(self, collective: Collective) -> tuple[_Plan, int]:
        """Return the plan that all ranks share, which a rank without data adopts, and the number of rows."""
        gathered = collective.gather((self._plan, self._rows, self._shared))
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
