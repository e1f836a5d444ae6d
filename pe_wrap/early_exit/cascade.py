"""The rule of early exit, and the predictive that follows it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from ..base.fields import Fields
from ..base.nested import common_length, take_rows
from ..base.table import FeatureTable, MemberFeatures
from ..calibration.predictive import Predictive
from ..calibration.records import Calibration
from ..data.calls import Call
from ..extract.extractor import Extractor
from ..extract.models import Models
from ..laplace import Likelihood
from ..ood.curves import Curve, Curves
from ..passes.predict import table_of
from ..passes.state import Policy, State


@dataclass(frozen=True)
class EarlyExit(Policy):
    """Which member answers which examples alone."""

    member: int
    calibration: Calibration
    """That member's own."""
    mixture_bias: Annotated[Tensor, "C"] | None
    """The mixture's, when that was fitted. What has been added to it since is added to the member's too."""
    limits: tuple[float, float]
    """The highest doubt and OOD score of an example that it answers; see `Gate`."""
    cost: float
    """The share of all passes that the held-out rows took. A pass counts by its model's number of weights."""
    rank: Curve
    example_rank: Curve | None = None
    """The same from either predictive's `stretched` rank of an example."""

    def notes(self, state: State) -> Iterable[str]:
        yield f"early exit after member {self.member} ({self.cost:.0%} of the passes)"

    def predictive(self, state: State, device: torch.device) -> Cascade:
        return Cascade(self, state, device)

    def answer(self, models: Models, state: State, call: Call) -> tuple[FeatureTable, Fields]:
        cascade = state.predictive(models.device)
        assert isinstance(cascade, Cascade)
        first = table_of(models.extractor([self.member], hooked=True), call, state.applied.columns)
        later = models.extractor([index for index in state.active if index != self.member], hooked=True)
        return first, cascade.skipping(first, lambda examples: _of_examples(later, call, first, examples))


class Gate(NamedTuple):
    """What the first member makes of each example. Both are (examples,)."""

    doubt: Tensor
    """The mean over real positions of the entropy or, for regression, of the epistemic share of the variance."""
    score: Tensor
    """`novelty_score`, or `example_novelty` for tokens and pixels."""

    @classmethod
    def of(cls, likelihood: Likelihood, found: MemberFeatures, fields: Fields) -> Gate:
        """Read it from that member's own prediction."""
        layout = found.layout
        doubt = fields.total if likelihood.discrete else fields.epistemic / fields.total
        if doubt.ndim > len(layout.positions):
            doubt = layout.rows(doubt, found.logits.shape[1]).mean(1)
        if len(layout.positions) == 1:
            return cls(doubt, fields.novelty_score)
        doubt = layout.by_example(doubt.flatten())
        real = torch.ones_like(doubt) > 0 if found.real is None else layout.by_example(found.real.to(doubt.device))
        return cls(doubt.where(real, 0).sum(1) / real.sum(1), fields.example_novelty)

    def sends_on(self, limits: Sequence[float]) -> Tensor:
        """Mark the examples that are over either limit, or NaN."""
        return ~((self.doubt <= limits[0]) & (self.score <= limits[1]))


class Cascade(Predictive):
    """Two predictives and a gate. Its results for a table follow the rule, and those for moments are the mixture's."""

    def __init__(self, rule: EarlyExit, state: State, device: torch.device) -> None:
        whole, own = state.applied, rule.calibration
        if (bias := whole.scaling.bias) is not None:
            own = replace(
                own, scaling=own.scaling.shifted(bias if rule.mixture_bias is None else bias - rule.mixture_bias)
            )
        if own.doubt and whole.doubt:
            own = replace(own, doubt=replace(own.doubt, shares=whole.doubt.shares))

        def ranked(calibration: Calibration) -> Calibration:
            assert calibration.detector is not None
            return replace(calibration, detector=replace(calibration.detector, rank=rule.rank), columns=whole.columns)

        mixture = state.mixture(device, whole.prior_factor, serving=True)
        super().__init__(mixture, state.weights[state.active], ranked(whole.of_members(state.active)))
        self.first = Predictive(
            state.alone(rule.member).mixture(device, whole.prior_factor), torch.ones(1), ranked(own)
        )
        self._place, self._limits = state.active.index(rule.member), rule.limits
        self._example_rank = None if rule.example_rank is None else Curves([rule.example_rank], mixture.like)

    def forward(self, table: FeatureTable) -> Fields:
        """Choose between both answers without reading a value, so that it can be traced."""
        fields, on = self._asked(table.of_members([self._place]))
        return self._finished(_chosen(on, super().forward(table), self._as_all(fields, table.layout.axis)))

    def skipping(self, first: FeatureTable, later: Callable[[Tensor], Sequence[MemberFeatures]]) -> Fields:
        """Return the same from the first member's table, and a function from examples to the others' features."""
        fields, on = self._asked(first)
        fields, examples = self._as_all(fields, first.layout.axis), on.nonzero()[:, 0]
        if len(examples):
            table = first.of_examples(examples.cpu())._replace(columns=None)
            members = list(later(examples.cpu()))
            members.insert(self._place, table.members[0])
            own, whole = fields.present(), super().forward(table._replace(members=members)).present()
            fields = Fields(**own | {name: own[name].index_copy(0, examples, value) for name, value in whole.items()})
        return self._finished(fields)

    def output(self, table: FeatureTable) -> Tensor:
        own = table.of_members([self._place])
        return _where(self._asked(own)[1], super().output(table), self.first.output(own))

    def summary(self, table: FeatureTable) -> Fields:
        own = table.of_members([self._place])
        return _chosen(self._rows_on(own), super().summary(table), self._as_all(self.first.summary(own), -1))

    def answering(self, table: FeatureTable) -> Iterator[tuple[Predictive, FeatureTable, Tensor]]:
        own, rows = table.of_members([self._place]), table.rows
        on = self._rows_on(own).cpu()[rows]
        yield self.first, own, rows[~on]
        yield self, table, rows[on]

    @torch.no_grad()
    def _asked(self, own: FeatureTable) -> tuple[Fields, Tensor]:
        """Return the first member's prediction, and which examples go on."""
        fields = self.first(own)
        return fields, Gate.of(self.likelihood, own.members[0], fields).sends_on(self._limits)

    def _rows_on(self, own: FeatureTable) -> Tensor:
        return self._asked(own)[1].repeat_interleave(torch.Size(own.layout.positions[1:]).numel())

    def _as_all(self, fields: Fields, axis: int | None) -> Fields:
        """Give every member the first's mean and variance. A mixture of copies is that one, whatever its weights."""
        each = Fields(member_means=fields.member_means, member_variances=fields.member_variances)
        return fields.merged(each.map(lambda value: value.repeat_interleave(len(self.weights), axis or -1)))

    def _finished(self, fields: Fields) -> Fields:
        if self._example_rank is None:
            return fields
        ranks = self._example_rank(stretched(fields.example_novelty)[:, None])[:, 0].clamp(0, 1)
        return fields._replace(example_novelty=ranks)


def stretched(ranks: Tensor) -> Tensor:
    """Spread out the highest ranks, so that they can be ranked again."""
    return -(1 - ranks).clamp(min=1e-6).log()


def _of_examples(extractor: Extractor, call: Call, first: FeatureTable, examples: Tensor) -> Sequence[MemberFeatures]:
    """Return what the later members see of some of the examples that the `first` saw."""
    count, *positions = first.layout.positions
    if len(examples) < count and common_length(call) == count:
        table = extractor(take_rows(call, examples))
        if table.layout.positions == (len(examples), *positions):
            return table.members
    # All go on, or this call has an input without rows, or the models trim their outputs to the longest example.
    return extractor(call).of_examples(examples).members


def _chosen(on: Tensor, whole: Fields, first: Fields) -> Fields:
    own = first.present()
    return Fields(**{name: _where(on, value, own[name]) for name, value in whole.present().items()})


def _where(on: Tensor, whole: Tensor, first: Tensor) -> Tensor:
    on = on.to(whole.device)
    return torch.where(on[(..., *[None] * (whole.ndim - 1))], whole, first)
