"""Early exit: one member answers the examples that it finds easy and ordinary, and the mixture answers the rest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.table import MemberFeatures, Members
from ..novelty.curves import Curves
from ..tasks import Task
from ..tasks.base import Fields
from .gaussians import Gaussians
from .readout import Readout
from .scaling import Calibration


class Gate(NamedTuple):
    """What the first member makes of each example. Both are (examples,)."""

    doubt: Tensor
    """The mean over real positions of the entropy or, for regression, of the epistemic share of the variance."""
    oddness: Tensor
    """`novelty_score`, or `example_novelty` for tokens and pixels."""

    @classmethod
    def of(cls, task: Task, found: MemberFeatures, fields: Fields) -> "Gate":
        """Read it from that member's own prediction."""
        layout = found.layout
        doubt = fields["total"] if task.discrete else fields["epistemic"] / fields["total"]
        if doubt.ndim > len(layout.positions):
            doubt = layout.rows(doubt, found.logits.shape[1]).mean(1)
        if len(layout.positions) == 1:
            return cls(doubt, fields["novelty_score"])
        doubt = layout.by_example(doubt.flatten())
        real = torch.ones_like(doubt) > 0 if found.real is None else layout.by_example(found.real.to(doubt.device))
        return cls(doubt.where(real, 0).sum(1) / real.sum(1), fields["example_novelty"])

    def sends_on(self, limits: Sequence[float]) -> Tensor:
        """Mark the examples that are over either limit, or NaN."""
        return ~((self.doubt <= limits[0]) & (self.oddness <= limits[1]))


class Cascade(Readout):
    """Two readouts and a rule. Its results for features follow the rule, and those for moments are the mixture's."""

    def __init__(
        self, gaussians: Gaussians, weights: Tensor, calibration: Calibration, alone: Gaussians, place: int
    ) -> None:
        """`alone` are the Gaussians of the member that runs first, which is at this `place` among the others."""
        rule, reference = calibration.early_exit, calibration.reference
        assert rule is not None

        def ranked(own: Calibration) -> Calibration:
            assert own.novelty is not None
            return replace(own, novelty=replace(own.novelty, rank=rule.rank), reference=reference)

        super().__init__(gaussians, weights, ranked(calibration))
        self.first, self._place = Readout(alone, torch.ones(1), ranked(rule.calibration)), place
        self._limits = rule.limits
        self._example_rank = None if rule.example_rank is None else Curves([rule.example_rank], gaussians.like)

    def forward(self, features: Members) -> Fields:
        """Choose between both answers without reading a value, so that it can be traced."""
        fields, on = self._asked(self._own(features))
        whole = super().forward(features)
        return self._finished(_chosen(on, whole, self._as_all(fields, features[0].layout.axis)))

    def skipping(self, own: MemberFeatures, others: Callable[[Tensor], Members]) -> Fields:
        """Return the same from the first member's features, and a function from examples to the others' features."""
        fields, on = self._asked([own])
        fields, examples = self._as_all(fields, own.layout.axis), on.nonzero()[:, 0]
        if len(examples):
            features = list(others(chosen := examples.cpu()))
            features.insert(self._place, own.of_examples(chosen))
            whole = super().forward(features)
            fields |= {n: fields[n].index_copy(0, examples, value) for n, value in whole.items() if n != "_columns"}
        return self._finished(fields)

    def output(self, features: Members) -> Tensor:
        own = self._own(features)
        return _where(self._asked(own)[1], super().output(features), self.first.output(own))

    def summary(self, features: Members) -> Fields:
        own = self._own(features)
        return _chosen(self._rows_on(own), super().summary(features), self._as_all(self.first.summary(own), -1))

    def answering(self, features: Members, rows: Tensor) -> Iterator[tuple[Readout, Members, Tensor]]:
        own = self._own(features)
        on = self._rows_on(own).cpu()[rows]
        yield self.first, own, rows[~on]
        yield self, features, rows[on]

    def _own(self, features: Members) -> Members:
        return [features[self._place].as_first_of(features)]

    @torch.no_grad()
    def _asked(self, own: Members) -> tuple[Fields, Tensor]:
        """Return the first member's prediction, and which examples go on."""
        fields = self.first(own)
        return fields, Gate.of(self.task, own[0], fields).sends_on(self._limits)

    def _rows_on(self, own: Members) -> Tensor:
        return self._asked(own)[1].repeat_interleave(torch.Size(own[0].layout.positions[1:]).numel())

    def _as_all(self, fields: Fields, axis: int | None) -> Fields:
        """Give every member the first's mean and variance. A mixture of copies is that one, whatever its weights."""
        names = fields.keys() & {"_means", "_variances"}
        return fields | {name: fields[name].repeat_interleave(len(self.weights), axis or -1) for name in names}

    def _finished(self, fields: Fields) -> Fields:
        if self._example_rank is None:
            return fields
        ranks = self._example_rank(stretched(fields["example_novelty"])[:, None])[:, 0].clamp(0, 1)
        return fields | {"example_novelty": ranks}


def stretched(ranks: Tensor) -> Tensor:
    """Spread out the highest ranks, so that they can be ranked again."""
    return -(1 - ranks).clamp(min=1e-6).log()


def _chosen(on: Tensor, whole: Fields, first: Fields) -> Fields:
    return {name: value if name == "_columns" else _where(on, value, first[name]) for name, value in whole.items()}


def _where(on: Tensor, whole: Tensor, first: Tensor) -> Tensor:
    return torch.where(on[(..., *[None] * (whole.ndim - 1))], whole, first)
