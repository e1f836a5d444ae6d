"""A batch of a pass, and the checks of its targets and of the members' outputs on it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.features import HeadFeatures
from ..base.nested import plain, tensors
from ..base.rows import IGNORED, take
from ..capture.source import Source
from ..data.calls import TARGET_KEYS, Call, target_tensor
from ..data.columns import Columns
from ..tasks import Targets, Task


class Seen(NamedTuple):
    """What the members showed of a batch, and which of its rows count."""

    features: Sequence[HeadFeatures]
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
    columns: Columns
    extras: bool
    """Whether further items followed the targets."""

    def seen(self, task: Task, features: Sequence[HeadFeatures], labelled: bool, guessed: bool = False) -> Seen:
        """Read the targets if `labelled`. Otherwise there may be none, or foreign ones, which still mark padding."""
        first, values = features[0], None
        ignored = torch.zeros(len(first.mean), dtype=torch.bool)
        if labelled:
            values, ignored = self.read_targets(task, first, guessed)
        elif self.targets is not None:
            try:
                ignored = self.read_targets(task, first).ignored
            except (ValueError, TypeError):
                if task.discrete and isinstance(self.targets, Tensor) and self.targets.numel() == len(ignored):
                    ignored = plain(self.targets).cpu().flatten().long() == self.ignore_index
        if first.real is not None and (first.masked or not labelled):
            ignored = ignored | ~first.real.cpu()
        positions = first.layout.positions
        return Seen(features, values, ~ignored.view(positions[0], math.prod(positions[1:])), self.where)

    def target_tensor(self, discrete: bool = True) -> Tensor | None:
        """Return the targets, if there are any."""
        return target_tensor(self.targets, self.ignore_index, discrete)

    def read_targets(self, task: Task, features: HeadFeatures, guessed: bool = False) -> Targets:
        """Check the targets against the outputs."""
        raw = self.target_tensor(task.discrete)
        if raw is None:
            raise ValueError(
                f"There are no targets in {self.where}. Give (inputs, targets) batches, or pass unpack= to say "
                "where they are."
            )
        if task.coupled and raw.ndim == 2 and len(features.layout.positions) == 2 and self._copies_an_input(raw):
            raise ValueError(
                f"In {self.where}, the labels equal the input tokens, as for a language model that shifts them "
                "itself. Give each position the next token as its label, and -100 to the last."
            )
        try:
            return task.read_targets(raw, features.layout, features.mean.shape[1], guessed)
        except ValueError as error:
            raise ValueError(f"In {self.where}, {error}.") from None

    def _copies_an_input(self, labels: Tensor) -> bool:
        counted = labels != IGNORED
        inputs = [{k: a[k] for k in a if k not in TARGET_KEYS} if isinstance(a, Mapping) else a for a in self.call.args]
        ids = (t for t in tensors(inputs) if t.shape == labels.shape and not t.is_floating_point())
        return len(labels[counted].unique()) > 2 and any(
            torch.equal(plain(t).cpu()[counted].long(), labels[counted].long()) for t in ids
        )


def check_agreement(sources: Sequence[Source], features: Sequence[HeadFeatures]) -> None:
    """Refuse members whose outputs cannot be averaged."""
    first = features[0]
    for source, found in zip(sources[1:], features[1:], strict=True):
        if found.mean.shape != first.mean.shape or found.layout.positions != first.layout.positions:
            shapes = [f.layout.shape(f.mean.shape[1]) for f in (found, first)]
            raise ValueError(
                f"{source.label} gives outputs of shape {shapes[0]}, but member 0 gives {shapes[1]}. "
                "All members must predict the same outputs."
            )


class FiniteCheck:
    """Refuses NaN and infinity. On an accelerator the verdicts are read in groups, since each reading waits for it."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, str, str]] = []

    def add(self, source: Source, where: str, *tensors: Tensor | None) -> None:
        """Check tensors now, or at the next `flush`."""
        sums = [tensor.sum() for tensor in tensors if tensor is not None]
        self._pending.append((torch.stack(sums).sum(), source.label, where))
        if sums[0].is_cpu or len(self._pending) >= 1024:
            self.flush()

    def add_outputs(self, sources: Sequence[Source], seen: Seen) -> None:
        """Check the rows that count of each member's outputs, which NaN or infinity in its features would reach."""
        rows, where = seen.rows, seen.where
        for source, found in zip(sources, seen.features, strict=True):
            values = (found.mean, *([] if found.variance is None else [found.variance.log()]))
            self.add(source, where, *(take(v, rows).float() for v in values))

    def flush(self) -> None:
        """Raise an error for the first batch that was not finite."""
        pending, self._pending = self._pending, []
        for total, label, where in pending:
            if not total.isfinite():
                raise ValueError(
                    f"{label} gave NaN or infinity (or a variance that is not positive) on {where}. "
                    "Check that batch's inputs and the model's weights."
                )
