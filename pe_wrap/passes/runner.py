"""What a pass needs besides the state: the models, and the way to read data for them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..base.precision import without_autocast
from ..base.progress import with_progress
from ..base.randomness import borrowed_randomness
from ..data.arguments import Argument, DataAdapter, Kind, Outputs
from ..data.calls import Call, Collate, Unpack
from ..data.labels import label_numbers
from ..data.overlap import RowSketch
from ..data.schema import aligned, index_of
from ..data.targets import TargetForm
from ..data.text import TextMemory, Texts, is_tokenizer
from ..extract.borrowing import eval_mode
from ..extract.extractor import Extractor
from ..extract.fingerprint import Fingerprint, Snapshot, digests, kinds_of, matches
from ..extract.head import Head
from ..extract.model import WrappedModel
from ..predictive.readout import Readout
from ..state.records import State
from ..training.indexed import Indexed
from .batch import Batch, FiniteCheck, Seen
from .processes import Processes


class _Settled(NamedTuple):
    """What holds for some fitted members for as long as their models stay as they are."""

    members: list[tuple[WrappedModel, Fingerprint, Head]]
    snapshot: Snapshot
    plans: dict[tuple[tuple[int, ...], bool], Extractor]
    """By the members that are run, and whether their taps are read."""


@dataclass(eq=False)
class Runner:
    """Runs the sources for the members of a state. It holds nothing that was learnt."""

    sources: tuple[WrappedModel, ...]
    unpack: Unpack | None = None
    collate: Collate | None = None
    progress: bool | None = None
    processes: Processes = field(default_factory=Processes)
    _settled: _Settled | None = field(default=None, repr=False)
    _texts: TextMemory = field(default_factory=TextMemory, repr=False)

    @property
    def device(self) -> torch.device:
        """Where predictions are computed: with the first model."""
        return self.sources[0].first_weight.device

    @property
    def backbone(self) -> torch.nn.Module | None:
        """The module that all models read, as it was given."""
        return self.sources[0].backbone

    def of(self, state: State) -> list[WrappedModel]:
        """Return each member's source."""
        return [self.sources[member.source] for member in state.members]

    def expected(self, state: State) -> DataAdapter:
        """Gather what is known of the data."""
        options, fit, outputs = state.options, state.fit, None
        if fit and state.members[0].learnt:
            head = state.first_head
            highest = head.outputs - 1 if fit.task.coupled else 1 if fit.task.discrete else None
            outputs = Outputs(head.outputs, head.position_axes + len(head.arranged[1:]), highest)
        collate, labels = self.collate, label_numbers(source.config for source in self.sources)
        if is_tokenizer(collate):
            collate = Texts(collate, [n for source in self.sources for n in source.token_limits], labels, self._texts)
        return DataAdapter(
            batch_size=options.batch_size,
            signature=self.sources[0].signature if self.sources else DataAdapter.signature,
            collate=collate,
            unpack=self.unpack,
            form=fit.form if fit else None,
            outputs=outputs,
            task_is_given=options.task is not None,
            labels=labels,
        )

    def batches(self, state: State, data: Any, name: str, keep_empty: bool = False) -> Iterator[Batch]:
        """Read `data`, which messages call `name`. It may be an `Argument` already."""
        expected, options, columns = self.expected(state), state.options, state.options.columns
        argument = data if isinstance(data, Argument) else expected.argument(data)
        language = self.sources[0].language
        items, total = argument.batches(options.batch_size, name)
        for number, item in enumerate(with_progress(items, name, total, self.progress)):
            call, targets = expected.split(item)
            extras = self.unpack is None and isinstance(item, tuple | list) and len(item) > len(call.args) + 1
            columns = columns.completed(call, targets)
            call, targets = aligned(call, columns.inputs), aligned(targets, columns.targets)
            call = language.with_decoder_inputs(call, targets, options.ignore_index)
            targets, shifts = language.aligned(call, targets, options.ignore_index, columns.shifts)
            columns = columns._replace(shifts=shifts)
            if keep_empty or not call.is_empty():
                where, index = f"batch {number} of {name}", index_of(call)
                if index is None and (self.unpack or self.collate) and argument.kind is not Kind.EXAMPLES:
                    index = index_of(item)
                yield Batch(call, targets, where, options.ignore_index, columns, extras, index, expected.labels)

    def prepared(self, state: State, call: Call) -> Call:
        """Return the arguments of one call as the models take them."""
        call, language = aligned(call, state.options.columns.inputs), self.sources[0].language
        return language.with_decoder_inputs(call, None, state.options.ignore_index)

    def target_form(self, state: State) -> TargetForm:
        """Say how to read targets that come after their prediction."""
        columns = state.options.columns
        shifts = (
            self.sources[0].language.is_causal and state.first_head.position_axes == 2 and columns.shifts is not False
        )
        return TargetForm(state.options.ignore_index, self._label_numbers, columns.targets, shifts)

    def indexed(self, state: State, data: Any, name: str) -> Indexed:
        """Find the data set in `data`."""
        return Indexed.of(data, self.expected(state), name, state.options.columns)

    def check_digests(self, state: State) -> None:
        """Check, by all of their weights, that the models are the ones that were fitted."""
        sources = self.of(state)
        for source, member, digest in zip(sources, state.members, digests(s.model for s in sources), strict=True):
            known = member.fitted.fingerprint
            if not matches(digest, known.digest) or known.kinds not in (None, kinds_of(source.model)):
                raise source.changed()

    def trust(self, state: State) -> State:
        """Take the models as they are now for those of `state`, whose digests the caller has just compared."""
        self._settled = self._settle(state)
        return state

    def _checked(self, state: State) -> _Settled:
        """Check the models by a sample of their weights, or by all if that sample has changed or was never taken."""
        known = self._settled if self._settled and self._settled.members == self._members(state) else None
        if known and known.snapshot.is_current() and known.snapshot.holds():
            return known
        try:
            now = self._settle(state)
        except KeyError:  # A head's weight is gone, so a digest or a class differs.
            self.check_digests(state)
            raise
        if not (known and now.snapshot.agrees(known.snapshot)):
            self.check_digests(state)
        self._settled = now
        return now

    @contextmanager
    def running(self, state: State, hooked: bool = True, everyone: bool = False) -> Iterator[Extractor]:
        """Check the models, hold them in eval mode, and yield the map from a call to the members' features.

        That is of the members with a weight unless it is of `everyone`, and without what only novelty needs unless
        `tapped` or the rule of an early exit reads it.
        """
        settled, members = self._checked(state), tuple(range(len(state.members)) if everyone else state.active)
        with eval_mode(settled.snapshot.modules):
            yield self.plans(members, hooked or state.exits_early)

    def plans(self, members: tuple[int, ...], hooked: bool = True) -> Extractor:
        """Return that map for some members, while `running`."""
        settled = self._settled
        assert settled is not None
        if (members, hooked) not in settled.plans:
            sources, _, heads = zip(*(settled.members[index] for index in members), strict=True)
            settled.plans[members, hooked] = Extractor(sources, heads, hooked)
        return settled.plans[members, hooked]

    def read(
        self,
        state: State,
        batches: Iterable[Batch],
        use: Callable[[Seen], None],
        *,
        labelled: bool,
        hooked: bool = True,
        everyone: bool = False,
        finite: bool = True,
        sketch: RowSketch | None = None,
    ) -> None:
        """Show `use` what the members see of each batch, as for `running`. The outputs must be `finite` if so asked."""
        check = FiniteCheck()
        with computing(), self.running(state, hooked, everyone) as features_of:
            for batch in batches:
                seen = batch.seen(state.fitted.task, features_of(batch.call), labelled)
                if finite:
                    check.add(features_of.sources, seen)
                if sketch is not None:
                    batch.add_to(sketch, seen, self.sources[0], state.first_head.padding)
                with without_autocast(self.device):
                    use(seen)
                del seen  # A vocabulary's logits would otherwise be held twice.
        check.flush()

    def readout(self, state: State) -> Readout:
        """Return the state's predictive on the models' device."""
        return state.readout(self.device)

    @cached_property
    def _label_numbers(self) -> dict[str, int]:
        return label_numbers(source.config for source in self.sources)

    def _members(self, state: State) -> list[tuple[WrappedModel, Fingerprint, Head]]:
        return [(self.sources[m.source], m.fitted.fingerprint, m.fitted.head) for m in state.members]

    def _settle(self, state: State) -> _Settled:
        members = self._members(state)
        # Comparing all of a vocabulary's head would take as long as running a short text.
        whole = [] if state.fitted.task.has_vocabulary else members
        heads = [tensor for source, _, head in whole for tensor in head.tensors(source.model)]
        return _Settled(members, Snapshot((source.model for source in self.of(state)), heads), {})


@contextmanager
def computing() -> Iterator[None]:
    """Work without gradients, and leave the random generators as they were."""
    with torch.inference_mode(False), torch.no_grad(), borrowed_randomness():
        yield
