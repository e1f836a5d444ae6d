"""The user's models: the way to read data for them, and the check that they are the ones that were fitted."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..base.checks import brief, with_progress
from ..base.processes import Processes
from ..data.arguments import Argument, DataAdapter, Kind, Outputs
from ..data.calls import Call, Collate, Unpack
from ..data.examples import TextMemory, Texts
from ..data.groups import Groups
from ..data.schema import Schema, aligned, columns_of, index_of
from ..data.targets import TargetForm, categories_of
from .batches import Batch
from .borrowing import eval_mode
from .extractor import Extractor
from .fingerprint import Snapshot, digests, kinds_of, matches
from .huggingface.config import has_encoder_decoder, label_numbers, pretrained_in
from .huggingface.tokenizer import Tokenizer, is_tokenizer
from .model import WrappedModel
from .spec import UNFITTED, ExtractionSpec, MemberSpec


class _Settled(NamedTuple):
    """What holds for some fitted members for as long as their models stay as they are."""

    members: tuple[MemberSpec, ...]
    sources: tuple[WrappedModel, ...]
    snapshot: Snapshot
    extractors: dict[tuple[tuple[int, ...], bool], Extractor]
    """By the members that are run, and whether their earlier layers are read."""


@dataclass(eq=False)
class Models:
    """They hold nothing that was learnt."""

    sources: tuple[WrappedModel, ...]
    unpack: Unpack | None = None
    collate: Collate | None = None
    progress: bool | None = None
    processes: Processes = field(default_factory=Processes)
    _settled: _Settled | None = field(default=None, repr=False)
    _texts: TextMemory = field(default_factory=TextMemory, repr=False)
    _orders: dict[frozenset[str], tuple[str, ...]] = field(default_factory=dict, repr=False)
    """The order in which each set of columns first came, while no call has learnt one."""

    @property
    def device(self) -> torch.device:
        """Where predictions are computed: with the first model."""
        return self.sources[0].first_weight.device

    @property
    def backbone(self) -> torch.nn.Module | None:
        """The module that all models read, as it was given."""
        return self.sources[0].backbone

    def adapter(self, spec: ExtractionSpec) -> DataAdapter:
        """Gather what is known of the data."""
        options, likelihood, outputs = spec.options, spec.likelihood, None
        if likelihood and spec.members:
            head = spec.members[0].head
            highest = head.outputs - 1 if likelihood.coupled else 1 if likelihood.discrete else None
            outputs = Outputs(head.outputs, head.position_axes + len(head.arranged[1:]), highest)
        collate, labels = self.collate, self.labels(spec.options.columns)
        if is_tokenizer(collate):
            collate = Texts(self._tokenizer, labels, self._texts)
        return DataAdapter(
            batch_size=options.batch_size,
            signature=self.sources[0].signature if self.sources else DataAdapter.signature,
            collate=collate,
            unpack=self.unpack,
            form=spec.form,
            outputs=outputs,
            labels=labels,
        )

    def labels(self, columns: Schema) -> dict[str, int]:
        """Return the output that each name of a label stands for: as it was first seen, or by the models' configs."""
        declared = self._configs_labels  # It refuses configs that contradict each other.
        return {name: number for number, name in enumerate(columns.classes)} or declared

    def batches(
        self,
        spec: ExtractionSpec,
        data: Any,
        name: str,
        keep_empty: bool = False,
        learns: bool = False,
        groups: Any = None,
    ) -> Iterator[Batch]:
        """Read `data`, which messages call `name`. It may be an `Argument`. A caller that `learns` keeps its names."""
        adapter, options, columns = self.adapter(spec), spec.options, spec.options.columns
        argument = data if isinstance(data, Argument) else adapter.argument(data)
        language = self.sources[0].language
        if groups is not None and spec.members and spec.members[0].head.sequence_first:
            raise ValueError("groups needs the examples along the output's first axis, as with batch_first=True.")
        ids = None if groups is None else Groups(groups, data, name)
        items, total = argument.batches(options.batch_size, name)
        for number, item in enumerate(with_progress(items, name, total, self.progress)):
            call, targets = adapter.split(item)
            extras = self.unpack is None and isinstance(item, tuple | list) and len(item) > call.size + 1
            if not number and not learns:
                self._check_order(spec, call)
            columns = columns.completed(call, targets)
            call, targets = aligned(call, columns.inputs), aligned(targets, columns.targets)
            call = language.with_decoder_inputs(call, targets, options.ignore_index)
            targets, shifts = language.aligned(call, targets, options.ignore_index, columns.shifts)
            classes = columns.classes or tuple(categories_of(targets, self._configs_labels))
            columns = columns._replace(shifts=shifts, classes=classes)
            if keep_empty or not call.is_empty():
                where, index = f"batch {number} of {name}", index_of(call)
                if index is None and (self.unpack or self.collate) and argument.kind is not Kind.EXAMPLES:
                    index = index_of(item)
                labels = self.labels(columns)
                yield Batch(call, targets, where, options.ignore_index, columns, extras, index, labels, ids)
        if ids:
            ids.finish()

    def prepared(self, spec: ExtractionSpec, call: Call) -> Call:
        """Return the arguments of one call as the models take them."""
        self._check_order(spec, call)
        call, language = aligned(call, spec.options.columns.inputs), self.sources[0].language
        return language.with_decoder_inputs(call, None, spec.options.ignore_index)

    def target_form(self, spec: ExtractionSpec) -> TargetForm:
        """Say how to read targets that come after their prediction."""
        columns = spec.options.columns
        shifts = (
            self.sources[0].language.is_causal
            and spec.members[0].head.position_axes == 2
            and columns.shifts is not False
        )
        return TargetForm(spec.options.ignore_index, self.labels(columns), columns.targets, shifts)

    def check_digests(self, spec: ExtractionSpec) -> None:
        """Check, by all of their weights, that the models are the ones that were fitted."""
        if not spec.members:
            raise RuntimeError(UNFITTED)
        sources = [self.sources[member.source] for member in spec.members]
        for source, member, digest in zip(sources, spec.members, digests(s.model for s in sources), strict=True):
            known = member.fingerprint
            if not matches(digest, known.digest) or known.kinds not in (None, kinds_of(source.model)):
                raise source.changed()

    def trust(self, spec: ExtractionSpec) -> None:
        """Take the models as they are now for the fitted ones. The caller has just compared their digests."""
        self._settled = self._settle(spec)

    def running(self, spec: ExtractionSpec, rows: float = math.inf) -> AbstractContextManager[None]:
        """Check the models, as far as a call of so many `rows` can afford, and hold them in eval mode."""
        return eval_mode(self._checked(spec, rows).snapshot.modules)

    def extractor(self, members: Sequence[int], hooked: bool) -> Extractor:
        """Return the map from a call to some members' features, while `running`. Only novelty needs them `hooked`."""
        settled, key = self._settled, (tuple(members), hooked)
        assert settled is not None
        if key not in settled.extractors:
            chosen = [settled.members[index] for index in members]
            sources = [self.sources[member.source] for member in chosen]
            settled.extractors[key] = Extractor(sources, [member.head for member in chosen], hooked)
        return settled.extractors[key]

    def _check_order(self, spec: ExtractionSpec, call: Call) -> None:
        """Refuse a second order of columns whose right order is unknown."""
        for names in () if spec.options.columns.inputs else columns_of(call):
            if (first := self._orders.setdefault(frozenset(names), names)) != names:
                raise ValueError(
                    f"These columns came in the order {brief(list(first))} before, and the ensemble was fitted on "
                    "arrays, so it cannot tell which is right. Call calibrate on a DataFrame in the models' order."
                )

    def _checked(self, spec: ExtractionSpec, rows: float) -> _Settled:
        """Check the models by a sample of their weights, or by all if that sample has changed or was never taken."""
        known = self._settled
        if known and (known.members != spec.members or known.sources != self.sources):
            known = None
        if known and known.snapshot.is_current() and known.snapshot.holds(rows):
            return known
        if not known:
            self.check_digests(spec)
        try:
            now = self._settle(spec)
        except KeyError:  # A head's weight is gone, so a digest or a class differs.
            self.check_digests(spec)
            raise
        if known and not now.snapshot.agrees(known.snapshot):
            self.check_digests(spec)
        self._settled = now
        return now

    def _settle(self, spec: ExtractionSpec) -> _Settled:
        models = [self.sources[member.source].model for member in spec.members]
        heads = []
        # With very many classes, comparing all of a head would take as long as running a short text.
        if spec.likelihood and spec.likelihood.dense:
            heads = [own for m, model in zip(spec.members, models, strict=True) for own in m.head.tensors(model)]
        return _Settled(spec.members, self.sources, Snapshot(models, heads), {})

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        limits = [limit for source in self.sources for limit in source.token_limits]
        writers = [own for source in self.sources[:1] for own in pretrained_in(source.model) if own.can_generate()]
        return Tokenizer(self.collate, limits, bool(writers), any(map(has_encoder_decoder, writers)), self._texts)

    @cached_property
    def _configs_labels(self) -> dict[str, int]:
        return label_numbers(source.config for source in self.sources)
