"""Runs models that have no posterior yet. Their first batch decides the heads, the hooks and the likelihood."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch

from ..base.settings import computing, without_autocast
from ..base.table import FeatureTable, MemberFeatures
from ..data.arguments import InputSpec
from ..data.calls import UNPACK_REMEDY, Call
from ..data.overlap import RowSketch
from ..data.schema import Schema
from ..laplace import LIKELIHOODS, Likelihood
from .batches import Batch
from .borrowing import eval_mode
from .extractor import Extractor
from .fingerprint import Fingerprint, digests, kinds_of
from .guessing import check_reading, guess_task, settle_task, sized
from .head import Head
from .head_search import find_heads
from .hook_search import with_hooks
from .hooks import Inputs
from .huggingface.config import declared_task, is_ctc
from .huggingface.language import ATTENTION_MASK, virtual_tokens
from .model import WRAP_REMEDY, WrappedModel
from .models import Models
from .spec import ExtractionSpec, MemberOptions, MemberSpec
from .tables import FiniteCheck, Tables


class Request(NamedTuple):
    """A member that is to be fitted. If it is its model's only one, it stands for all that the model holds."""

    source: int
    options: MemberOptions


class ModelSpec(NamedTuple):
    """What the first batch decides."""

    likelihood: Likelihood
    heads: list[Head]
    requests: list[int]
    """The request that each head answers."""
    double: bool
    """Whether all outputs are float64."""
    form: InputSpec
    columns: Schema


class FirstPass:
    """`extract` for new members. Their outputs must match those of any members of `spec`."""

    def __init__(self, models: Models, spec: ExtractionSpec, requests: Sequence[Request], name: str) -> None:
        self._models, self._spec, self._requests, self.name = models, spec, requests, name
        self.processes = models.processes
        self._sources = models.sources[requests[0].source :]
        self._settled = spec.likelihood if spec.members else None
        self.found: ModelSpec | None = None
        """What this rank's first batch has decided."""
        self.sketch = RowSketch()
        self._digests: list[str] = []
        self.skipped = 0
        """The examples of the first batches, if none of them had a target. They get no table."""

    def extract(self, batches: Iterable[Batch], labelled: bool | None) -> "closing[Tables]":
        """Yield shortened tables. If `labelled` is None, only a likelihood that needs targets must have them."""
        return closing(self._tables(batches, labelled))

    def sources(self, found: ModelSpec) -> list[WrappedModel]:
        """Return each head's model."""
        return [self._models.sources[self._requests[index].source] for index in found.requests]

    def members(self, found: ModelSpec) -> list[MemberSpec]:
        """Return the new members, once the rows have been read."""
        members = []
        for head, index in zip(found.heads, found.requests, strict=True):
            source = self._requests[index].source
            digest = self._digests[source - self._requests[0].source]
            members.append(MemberSpec(source, head, Fingerprint(digest, kinds_of(self._models.sources[source].model))))
        return members

    def agreed(self) -> ModelSpec:
        """Return what all ranks have found, which one without data adopts.

        Sums of different shapes would crash the all-reduce, so every check comes before it.
        """
        gathered = self._models.processes.gather((self.found, self._digests, replace(self._spec.options, batch_size=1)))
        if any(theirs != self._digests for _, theirs, _ in gathered):
            raise ValueError(
                "The ranks hold models with different weights or buffers. Load the same checkpoints on every rank, "
                "or broadcast them: DistributedDataParallel leaves BatchNorm statistics slightly different."
            )
        specs = [own for own, _, _ in gathered if own is not None]
        if not specs and self.skipped:
            raise ValueError(f"Every label in {self.name} is missing or ignored, so there is nothing to fit.")
        if not specs:
            raise ValueError(
                f"{self.name} has no rows, so there is nothing to fit. If it is an iterator, it may have been used up."
            )
        outlines = [
            (own.likelihood, own.double, [(h.name, h.ndim, h.axis, h.outputs, h.link, h.hooks) for h in own.heads])
            for own in specs
        ]
        if any(outline != outlines[0] for outline in outlines) or len({options for *_, options in gathered}) > 1:
            raise ValueError(
                f"The ranks disagree about the options, the heads or the task ({[s.likelihood.name for s in specs]}). "
                "Pass the same models and options on every rank, and name the task with task=."
            )
        return specs[0]

    @cached_property
    def _named(self) -> str | None:
        """The task, unless it is to be guessed."""
        if self._settled:
            return self._settled.name
        return self._spec.options.task or declared_task([source.config for source in self._sources])

    def _tables(self, batches: Iterable[Batch], labelled: bool | None) -> Tables:
        with computing(), eval_mode([module for source in self._sources for module in source.model.modules()]):
            for batch in batches:
                if self.found is not None:
                    table = self._extractor(batch.call)
                elif (call := batch.without_empty_rows()) is None:
                    self.skipped += (count := len(batch.targets))
                    if batch.groups:
                        batch.groups.take(count)
                    continue
                else:
                    self.found, table = self._start(batch, call)
                likelihood, head = self.found.likelihood, self.found.heads[0]
                # Labels do not enter the curvature.
                wanted = batch.targets is not None or not likelihood.discrete if labelled is None else labelled
                table = batch.completed(likelihood, table, wanted, guessed=self._named is None and head.link is None)
                batch.add_to(self.sketch, table, self._sources[0], head.padding)
                if _counts_padding(self._sources[0].signature.named(batch.call), table):
                    raise ValueError(
                        f"In {batch.where}, the outputs do not lie as attention_mask does, so padded positions would "
                        "count. Give them the label -100."
                    )
                with without_autocast(self._models.device):
                    table = likelihood.shorten(table)
                    self._check.add(table)
                    yield table
                del table
            if self.found is not None:
                self._check.flush()
            self._digests = digests(source.model for source in self._sources)

    def _start(self, batch: Batch, call: Call) -> tuple[ModelSpec, FeatureTable]:
        """Decide from a batch, whose sound rows are the `call`, and return its table too."""
        heads, requests = self._find_heads(call, batch.where)
        sources = [self._models.sources[self._requests[index].source] for index in requests]
        self._extractor, self._check = Extractor(sources, heads, hooked=True), FiniteCheck(sources)
        table = self._extractor(batch.call)
        likelihood = LIKELIHOODS[self._task(sources, heads, table.members, batch)]
        found = ModelSpec(
            likelihood=sized(self._settled or likelihood, sources, heads, self._spec.options, bool(self._settled)),
            heads=heads,
            requests=requests,
            double=all(member.logits.dtype == torch.float64 for member in table.members),
            form=InputSpec.of(batch.call),
            columns=batch.columns,
        )
        return found, table

    def _find_heads(self, call: Call, where: str) -> tuple[list[Head], list[int]]:
        """Return the heads, and the request that each answers."""
        found, requests = [], list[int]()
        for source, group in groupby(range(len(self._requests)), key=lambda index: self._requests[index].source):
            given = list(group)
            names = [self._requests[index].options.head for index in given]
            own = find_heads(self._models.sources[source], call, names, self._spec.options.member_axis, where)
            found += own
            requests += given if len(given) > 1 else given * len(own)
        heads = []
        for one, index in zip(found, requests, strict=True):
            source, options = self._requests[index]
            model = self._models.sources[source]
            heads.append(with_hooks(model, one.call, one.head, options.novelty_layers, one.upstream, call))
        return heads, requests

    def _task(
        self, sources: list[WrappedModel], heads: list[Head], features: Sequence[MemberFeatures], batch: Batch
    ) -> str:
        """Return the task's name, and refuse heads that do not suit it."""
        named = self._named
        if batch.extras and heads[0].path not in ((), (0,)) and self._requests[0].options.head is not None:
            raise ValueError(
                f"{sources[0].label} has several outputs and {batch.where} has several items after its inputs, so "
                f"it is not clear which are the targets of {heads[0].name!r}. {UNPACK_REMEDY}"
            )
        targets, virtual = batch.target_tensor(), virtual_tokens(sources[0].model)
        if virtual and targets is not None and features[0].layout.positions[1:] == (targets[0].numel() + virtual,):
            raise ValueError(
                f"{sources[0].label} has outputs for the {virtual} virtual tokens of its prompt, which have no labels. "
                f"Wrap it in a module that returns logits[:, {virtual}:]."
            )
        if is_ctc(sources[0].model) and targets is not None and targets.numel() < len(features[0].logits):
            raise ValueError(
                f"{sources[0].label} was trained by CTC, so its labels do not say which frame each belongs to. "
                'Leave them out and pass task="classification", which gives novelty but no calibration.'
            )
        link = next((head.link for head in heads if head.link), None)
        check_reading(named, features[0], heads[0].is_joined, targets, sources[0].label)
        name = named or ("classification" if sources[0].language.model and targets is None else None)
        name = name or guess_task(features[0], link, targets)
        outputs, label = heads[0].outputs, sources[0].label
        earlier = self._spec.members[0].head if self._spec.members else heads[0]
        if (outputs, heads[0].position_axes) != (earlier.outputs, earlier.position_axes):
            hint = "" if self._spec.options.member_axis is None else " member_axis= applies to every model."
            raise ValueError(
                f"{label} gives outputs of shape {features[0].layout.shape(outputs)}, unlike the members so far, which "
                f"have {earlier.outputs} outputs. All members must predict the same outputs.{hint}"
            )
        name = settle_task(name, outputs, link, label)
        for source, head in zip(sources, heads, strict=True):
            if head.link is not None and head.link not in LIKELIHOODS[name].links:
                raise ValueError(
                    f"{source.label} applies a {head.link} after {head.name!r}, which does not suit the task "
                    f"{name!r}. Pass the task that it was trained for. If it is right: {WRAP_REMEDY}"
                )
        return name


def _counts_padding(inputs: Inputs, table: FeatureTable) -> bool:
    """Tell whether the outputs are a mask's positions transposed or shifted by one, and all of them count."""
    mask, positions = inputs.get(ATTENTION_MASK), table.members[0].layout.positions
    if mask is None or mask.ndim != 2 or table.members[0].masked or "decoder_input_ids" in inputs:
        return False
    rows, length = mask.shape
    return positions in ((length, rows), (rows, length - 1)) and bool(table.counted.all()) and not mask.all()
