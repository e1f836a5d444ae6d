"""A batch of data, and the checks that turn its targets and the members' features into a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.checks import brief
from ..base.nested import common_length, is_array, leaves, plain, take_rows, tensors, to_tensor
from ..base.rows import IGNORED
from ..base.table import FeatureTable, MemberFeatures
from ..data.calls import TARGET_KEYS, Call, target_tensor
from ..data.groups import Groups
from ..data.overlap import RowSketch
from ..data.schema import Schema, check_order, table_of
from ..data.targets import numbered
from ..laplace.likelihood import Likelihood, Targets
from .hooks import Padding
from .model import WrappedModel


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
    groups: Groups | None = None

    def completed(self, likelihood: Likelihood, table: FeatureTable, labelled: bool, guessed: bool) -> FeatureTable:
        """Add the mask, and the targets if `labelled`. Otherwise any foreign ones still mark padding."""
        first, values = table.members[0], None
        ignored = torch.zeros(len(first.logits), dtype=torch.bool)
        if labelled:
            values, ignored = self.read_targets(likelihood, first, guessed)
        elif is_array(self.targets) and (marks := self._ignored_among_foreign(likelihood, first)) is not None:
            ignored = marks
        if first.real is not None and (first.masked or not labelled):
            ignored = ignored | ~first.real.cpu()
        table = with_columns(table, self.call, integers=bool(self.columns.inputs))
        groups = self.groups.take(first.layout.positions[0]) if self.groups else None
        return table._replace(targets=values, mask=first.layout.by_example(~ignored), groups=groups, where=self.where)

    def add_to(self, sketch: RowSketch, table: FeatureTable, source: WrappedModel, padding: Padding | None) -> None:
        """Add the examples that count to a sketch, without their padding."""
        inputs = source.signature.named(self.call) if padding else {}
        lengths = padding.lengths(inputs) if padding and padding.input in inputs else []
        real = padding.real(inputs, lengths[0]) if padding and lengths else None
        sketch.add(self.call, table.counted.any(1), real, None if table.has_positions else table.targets)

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

    def read_targets(self, likelihood: Likelihood, features: MemberFeatures, guessed: bool = False) -> Targets:
        """Check the targets against the outputs."""
        check_order(self.call, self.targets)
        raw = self.target_tensor(likelihood.discrete)
        if raw is None:
            raise ValueError(
                f"There are no targets in {self.where}. Give (inputs, targets) batches, or pass unpack= to say "
                "where they are."
            )
        names, classes = list(self.columns.classes), max(features.logits.shape[1], 2)
        if names and (len(names) != classes or not likelihood.discrete):
            raise ValueError(
                f"In {self.where}, the targets have the categories {brief(names)}, which are not one for each class "
                "of the models. Give them all the classes as categories, in the order of the outputs."
            )
        if likelihood.coupled and raw.ndim == 2 and len(features.layout.positions) == 2 and self._copies_an_input(raw):
            raise ValueError(
                f"In {self.where}, the labels equal the input tokens, and they are shifted only for a Hugging Face "
                "model that generates. Give each position the next token as its label, and -100 to the last."
            )
        try:
            return likelihood.read_targets(raw, features.layout, features.logits.shape[1], guessed)
        except ValueError as error:
            raise ValueError(f"In {self.where}, {error}.") from None

    def _ignored_among_foreign(self, likelihood: Likelihood, features: MemberFeatures) -> Tensor | None:
        """Find the rows that do not count from targets that need not be valid, if they are numbers for each row."""
        if not isinstance(self.targets, Tensor) and np.asarray(self.targets).dtype.kind not in "biuf":
            return None
        raw, (rows, outputs) = self.target_tensor(likelihood.discrete), features.logits.shape
        assert raw is not None
        if raw.numel() not in (rows, rows * outputs):
            return None
        values = (raw.reshape(rows, 1) if raw.numel() == rows else features.layout.rows(raw, outputs)).double()
        counts = (
            not likelihood.discrete and len(features.layout.positions) == 1
        )  # There −100 is a value like any other.
        return (values.isnan() | ((values == IGNORED) & (not counts))).all(1)

    def _copies_an_input(self, labels: Tensor) -> bool:
        counted = labels != IGNORED
        inputs = [{k: a[k] for k in a if k not in TARGET_KEYS} if isinstance(a, Mapping) else a for a in self.call.args]
        ids = (t for t in tensors(inputs) if t.shape == labels.shape and not t.is_floating_point())
        return len(labels[counted].unique()) > 2 and any(
            torch.equal(plain(t).cpu()[counted].long(), labels[counted].long()) for t in ids
        )


def with_columns(table: FeatureTable, call: Call, integers: bool) -> FeatureTable:
    """Add the inputs if they are a table with one result a row, as `integers` may be unless they are tokens."""
    columns = table_of(call, integers)
    return table if columns is None or table.layout.positions != columns.shape[:1] else table._replace(columns=columns)
