"""A batch of a pass, and the checks of its targets and of the members' outputs on it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.checks import brief
from ..base.memory import joined
from ..base.nested import common_length, is_array, leaves, plain, take_rows, tensors, to_tensor
from ..base.precision import at_least_float32
from ..base.rows import ALL, IGNORED, chunks, take
from ..base.stacking import stacked
from ..base.table import MemberFeatures
from ..data.calls import TARGET_KEYS, Call, target_tensor
from ..data.labels import categories_of, numbered
from ..data.overlap import RowSketch
from ..data.schema import Schema, check_order, table_of
from ..extract.hooks import Padding
from ..extract.model import WrappedModel
from ..tasks import Targets, Task
from ..tasks.shortlists import in_brief, likeliest_of

_BRIEF_ENTRIES = 2**19


class Seen(NamedTuple):
    """What the members showed of a batch, and which of its rows count."""

    features: Sequence[MemberFeatures]
    targets: Tensor | None
    """(rows, C)."""
    counted: Tensor
    """(examples, positions) of booleans, on the CPU."""
    where: str

    @property
    def rows(self) -> Tensor:
        """The indices of the rows that count."""
        return self.counted.flatten().nonzero()[:, 0]

    @property
    def examples(self) -> Tensor:
        """The indices of the examples that have such a row."""
        return self.counted.any(1).nonzero()[:, 0]

    def of_members(self, members: Sequence[int]) -> Seen:
        """Keep what some members saw."""
        first, *others = (self.features[index] for index in members)
        return self._replace(features=[first.as_first_of(self.features), *others])

    def without_uncounted(self) -> Seen:
        """Keep the `examples`."""
        examples, layout = self.examples, self.features[0].layout
        targets = None if self.targets is None else layout.by_example(self.targets)[examples].flatten(0, 1)
        return Seen(
            [found.of_examples(examples) for found in self.features], targets, self.counted[examples], self.where
        )

    def in_brief(self, task: Task) -> Seen:
        """Shorten a vocabulary's logits and targets, unless that has been done; see `Brief`."""
        first = self.features[0]
        if not task.has_vocabulary or first.brief:
            return self
        like, parts = first.logits.new_empty(0, dtype=at_least_float32(first.logits.dtype)), list[dict[str, Tensor]]()
        for rows in chunks(len(first.logits), max(1, _BRIEF_ENTRIES // first.logits.shape[1])):
            mean = stacked([found.logits for found in self.features], rows, like)
            likeliest = likeliest_of(mean)
            mean, sizes, targets = in_brief(mean, likeliest, None if self.targets is None else take(self.targets, rows))
            parts.append({"mean": mean, "likeliest": likeliest, "sizes": sizes})
            parts[-1] |= {} if targets is None else {"targets": targets[None].cpu()}
        whole = joined(parts, axis=1)
        members = zip(self.features, whole["mean"], whole["likeliest"], whole["sizes"], strict=True)
        features = [found._replace(logits=mean, brief=(likeliest, sizes)) for found, mean, likeliest, sizes in members]
        return self._replace(features=features, targets=whole["targets"][0] if "targets" in whole else None)

    def with_unlabelled_tokens(self) -> Seen:
        """Also count the examples' other real tokens, such as later word pieces, where a mask says which they are."""
        first = self.features[0]
        if first.real is None or not first.masked:
            return self
        return self._replace(counted=first.real.cpu().view(self.counted.shape) & self.counted.any(1, keepdim=True))


class Batch(NamedTuple):
    """A batch that has rows, with what to call it in a message."""

    call: Call
    targets: Any
    where: str
    ignore_index: int
    columns: Schema
    extras: bool
    """Whether further items followed the targets."""
    row_index: Any
    """pandas' index of its rows, or None."""
    labels: Mapping[str, int]
    """The output that each name of a label stands for."""

    def seen(self, task: Task, features: Sequence[MemberFeatures], labelled: bool, guessed: bool = False) -> Seen:
        """Read the targets if `labelled`. Otherwise there may be none, or foreign ones, which still mark padding."""
        first, values = features[0], None
        ignored = torch.zeros(len(first.logits), dtype=torch.bool)
        if labelled:
            values, ignored = self.read_targets(task, first, guessed)
        elif is_array(self.targets) and (marks := self._ignored_among_foreign(task, first)) is not None:
            ignored = marks
        if first.real is not None and (first.masked or not labelled):
            ignored = ignored | ~first.real.cpu()
        positions = first.layout.positions
        features = with_table(features, self.call, integers=bool(self.columns.inputs))
        return Seen(features, values, ~ignored.view(positions[0], math.prod(positions[1:])), self.where)

    def add_to(self, sketch: RowSketch, seen: Seen, source: WrappedModel, padding: Padding | None) -> None:
        """Add the examples that count to a sketch, without their padding."""
        inputs = source.signature.named(self.call) if padding else {}
        lengths = padding.lengths(inputs) if padding and padding.input in inputs else []
        sketch.add(self.call, seen.counted.any(1), padding.real(inputs, lengths[0]) if padding and lengths else None)

    def target_tensor(self, discrete: bool = True) -> Tensor | None:
        """Return the targets, if there are any."""
        return target_tensor(numbered(self.targets, self.labels), self.ignore_index, discrete)

    def without_empty_rows(self) -> Call | None:
        """Return the inputs without the rows that hold NaN and have no target, or None if no row has a target."""
        targets = self.target_tensor(discrete=False)
        if targets is None or not targets.ndim or not targets.numel():
            return self.call
        if targets.isnan().all():
            return None
        unlabelled = (targets.isnan() | (targets == IGNORED)).reshape(len(targets), -1).all(1)
        if not unlabelled.any() or common_length(self.call) != len(targets):
            return self.call
        gaps = torch.zeros_like(unlabelled)
        for inputs in (to_tensor(leaf) for leaf in leaves(self.call) if is_array(leaf) and len(leaf.shape)):
            if inputs.layout == torch.strided:
                gaps |= inputs.isnan()[..., None].flatten(1).any(1).cpu()
        kept = ~(gaps & unlabelled)
        if kept.all():
            return self.call
        return take_rows(self.call, kept.nonzero()[:, 0]) if kept.any() else None

    def read_targets(self, task: Task, features: MemberFeatures, guessed: bool = False) -> Targets:
        """Check the targets against the outputs."""
        check_order(self.call, self.targets)
        raw = self.target_tensor(task.discrete)
        if raw is None:
            raise ValueError(
                f"There are no targets in {self.where}. Give (inputs, targets) batches, or pass unpack= to say "
                "where they are."
            )
        names, classes = list(categories_of(self.targets, self.labels)), max(features.logits.shape[1], 2)
        if names and (len(names) != classes or not task.discrete):
            raise ValueError(
                f"In {self.where}, the targets have the categories {brief(names)}, which are not one for each class "
                "of the models. Give them all the classes as categories, in the order of the outputs."
            )
        if task.coupled and raw.ndim == 2 and len(features.layout.positions) == 2 and self._copies_an_input(raw):
            raise ValueError(
                f"In {self.where}, the labels equal the input tokens, and they are shifted only for a Hugging Face "
                "model that generates. Give each position the next token as its label, and -100 to the last."
            )
        try:
            return task.read_targets(raw, features.layout, features.logits.shape[1], guessed)
        except ValueError as error:
            raise ValueError(f"In {self.where}, {error}.") from None

    def _ignored_among_foreign(self, task: Task, features: MemberFeatures) -> Tensor | None:
        """Find the rows that do not count from targets that need not be valid, if they are numbers for each row."""
        if not isinstance(self.targets, Tensor) and np.asarray(self.targets).dtype.kind not in "biuf":
            return None
        raw, (rows, outputs) = self.target_tensor(task.discrete), features.logits.shape
        assert raw is not None
        if raw.numel() not in (rows, rows * outputs):
            return None
        values = (raw.reshape(rows, 1) if raw.numel() == rows else features.layout.rows(raw, outputs)).double()
        counts = not task.discrete and len(features.layout.positions) == 1  # There −100 is a value like any other.
        return (values.isnan() | ((values == IGNORED) & (not counts))).all(1)

    def _copies_an_input(self, labels: Tensor) -> bool:
        counted = labels != IGNORED
        inputs = [{k: a[k] for k in a if k not in TARGET_KEYS} if isinstance(a, Mapping) else a for a in self.call.args]
        ids = (t for t in tensors(inputs) if t.shape == labels.shape and not t.is_floating_point())
        return len(labels[counted].unique()) > 2 and any(
            torch.equal(plain(t).cpu()[counted].long(), labels[counted].long()) for t in ids
        )


def with_table(features: Sequence[MemberFeatures], call: Call, integers: bool) -> Sequence[MemberFeatures]:
    """Add the inputs to what the first member saw, if they are a table with one result a row."""
    table = table_of(call, integers)
    if table is None or features[0].layout.positions != table.shape[:1]:
        return features
    return [features[0]._replace(table=table), *features[1:]]


class FiniteCheck:
    """Refuses NaN and infinity. On an accelerator the verdicts are read in groups, since each reading waits for it."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, str, str]] = []

    def add(self, sources: Sequence[WrappedModel], seen: Seen) -> None:
        """Check the rows that count of each member's outputs, which NaN or infinity in its features would reach."""
        rows = ALL if seen.counted.all() else seen.rows
        for source, found in zip(sources, seen.features, strict=True):
            total = take(found.logits, rows).sum(dtype=at_least_float32(found.logits.dtype))
            total = total if found.variance is None else total + take(found.variance, rows).log().sum()
            self._pending.append((total, source.label, seen.where))
        if total.is_cpu or len(self._pending) >= 1024:
            self.flush()

    def flush(self) -> None:
        """Raise an error for the first batch that was not finite."""
        pending, self._pending = self._pending, []
        for total, label, where in pending:
            if not math.isfinite(total):
                raise ValueError(
                    f"{label} gave NaN or infinity (or a variance that is not positive) on {where}. "
                    "Check that batch's inputs and the model's weights."
                )
