"""The frozen records. Tensors are float64, on the CPU."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.precision import without_autocast
from ..base.rows import IGNORED
from ..data.arguments import InputSpec
from ..data.overlap import RowSketch, Trace
from ..data.schema import Schema
from ..extract.fingerprint import Fingerprint
from ..extract.head import Head
from ..predictive.cascade import Cascade
from ..predictive.gaussians import Component, Gaussians
from ..predictive.readout import Readout
from ..predictive.scaling import Calibration
from ..tasks import Noise, Task

_UNFITTED = "This ensemble has no posteriors yet. Call fit(train_data) first."


@dataclass(frozen=True)
class Options:
    """The options of `from_models` that all members share."""

    task: str | None
    variance: str | None
    structure: str
    backend: str
    draws_per_member: int | None
    seed: int
    batch_size: int
    member_axis: int | None = None
    ignore_index: int = IGNORED
    backbone: bool = False
    columns: Schema = Schema()  # noqa: RUF009


@dataclass(frozen=True)
class MemberOptions:
    """The options of `from_models` that are given for each member."""

    head: str | None = None
    prior_precision: float | None = None
    prior_mean: tuple[Tensor, ...] = ()
    """Nothing for zero, a weight and a bias, or one tensor that holds them both."""
    novelty_layers: tuple[str, ...] | None = None


@dataclass(frozen=True)
class MemberFit:
    """What the training data gave for one member."""

    head: Head
    fingerprint: Fingerprint
    component: Component
    rows: int
    loss: float
    """The training loss, summed over rows, which laplace-torch's evidence needs."""


@dataclass(frozen=True)
class MemberState:
    """A head on a source, with its weight in the mixture. Until a fit, one may stand for all that a source holds."""

    source: int
    weight: float
    options: MemberOptions
    learnt: MemberFit | None = None

    @property
    def fitted(self) -> MemberFit:
        """Its posterior, or an error that says how to get one."""
        if self.learnt is None:
            raise RuntimeError(_UNFITTED)
        return self.learnt


class Adaptation(NamedTuple):
    """What `adapt` has done. The errors are rates, or a regression's root mean squares, on the latest call's rows."""

    rows: int
    """Those of all calls."""
    error_before: float
    error_after: float
    """In cross-validation."""


@dataclass(frozen=True)
class Fit:
    """What the training data gave for all members."""

    task: Task
    noise: Noise | None
    dtype: torch.dtype
    """The type of the predictions: float64 if all models are, and otherwise float32."""
    form: InputSpec
    cross_fitted: bool = False
    """Whether held-out rows stood in for training rows. The next held-out rows then do so again."""
    seen: RowSketch | Trace = field(default_factory=RowSketch)
    """Hashes of training rows, or the trace of them that was stored."""
    held_out: RowSketch | Trace = field(default_factory=RowSketch)
    """The same for the latest held-out rows."""
    adapted_on: RowSketch | Trace = field(default_factory=RowSketch)
    """The same for the latest rows that it was adapted on."""
    adaptation: Adaptation | None = None

    @property
    def fits_on_held_out(self) -> bool:
        """Whether the next held-out rows stand in for training rows. That would discard an adaptation."""
        return self.cross_fitted and self.adaptation is None


@dataclass(frozen=True, eq=False)
class State:
    """An ensemble without its models. Every change builds a new one, so a failure changes nothing."""

    options: Options
    members: tuple[MemberState, ...]
    fit: Fit | None = None
    calibration: Calibration | None = None
    _readouts: dict[torch.device, Readout] = field(default_factory=dict, init=False, repr=False)

    @property
    def fitted(self) -> Fit:
        """The fit, or an error that says how to get one."""
        if self.fit is None:
            raise RuntimeError(_UNFITTED)
        return self.fit

    @cached_property
    def weights(self) -> Tensor:
        """(N,): the mixture's weights."""
        return torch.tensor([member.weight for member in self.members], dtype=torch.float64)

    @property
    def applied(self) -> Calibration:
        """The calibration, or else one that leaves the posteriors as fitted."""
        return self.calibration or Calibration(self.fitted.noise, self.fitted.noise)

    @property
    def first_head(self) -> Head:
        """The first member's head, whose outputs are arranged as all members' are."""
        return self.members[0].fitted.head

    @cached_property
    def active(self) -> list[int]:
        """The members with a weight above 0. No other is run for a prediction."""
        return [index for index, member in enumerate(self.members) if member.weight]

    @cached_property
    def identity(self) -> tuple[float, ...]:
        """A few numbers that tell its calibration from any other."""
        ranked = self.applied.early_exit or self.applied.novelty
        return tuple(ranked.rank[0, ::8].tolist()) if ranked else ()

    @property
    def shares_noise(self) -> bool:
        """Whether the members share a noise level, which makes each one's posterior depend on the others."""
        return self.fitted.noise is not None and self.options.variance is None

    def gaussians(self, device: torch.device, prior_factor: float, serving: bool = False) -> Gaussians:
        """Prepare all members and their signals or, for `serving`, only what a prediction needs."""
        components = [member.fitted.component for member in self.members if member.weight or not serving]
        # Tensors made in inference mode could not be used by a later differentiable call.
        with torch.inference_mode(False), torch.no_grad(), without_autocast(device):
            like, novelty = (
                torch.empty(0, dtype=self.fitted.dtype, device=device),
                bool(self.calibration) or not serving,
            )
            return Gaussians(self.fitted.task, components, prior_factor, like, novelty)

    def readout(self, device: torch.device) -> Readout:
        """Return the predictive of the `active` members, which is built on its first use on a device."""
        if device not in self._readouts:
            factor, rule = self.applied.prior_factor, self.applied.early_exit
            gaussians = self.gaussians(device, factor, serving=True)
            with torch.inference_mode(False):
                mixture = gaussians, self.weights[self.active], self.applied.of_members(self.active)
                if rule is None:
                    self._readouts[device] = Readout(*mixture)
                else:
                    alone = self.alone(rule.member).gaussians(device, factor)
                    self._readouts[device] = Cascade(*mixture, alone, self.active.index(rule.member))
        return self._readouts[device]

    def alone(self, member: int, calibration: Calibration | None = None) -> State:
        """Return one member as an ensemble of its own."""
        return replace(self, members=(replace(self.members[member], weight=1.0),), calibration=calibration)

    @property
    def exits_early(self) -> bool:
        """Whether one member answers some rows alone."""
        return self.calibration is not None and self.calibration.early_exit is not None

    def weighted(self, weights: Iterable[float] | None = None) -> State:
        """Return it with these weights, or equal ones, and without the calibration that they outdate."""
        shares = [1.0] * len(self.members) if weights is None else [float(weight) for weight in weights]
        members = (replace(m, weight=share / sum(shares)) for m, share in zip(self.members, shares, strict=True))
        return replace(self, members=tuple(members), calibration=None)

    def after(self, earlier: State) -> State:
        """Return it with the weight 1/N for each member that `earlier` lacks, and the others in their proportions."""
        count = len(earlier.members)
        return self.weighted([*(earlier.weights * count), *[1] * (len(self.members) - count)])

    def unfitted(self) -> State:
        """Return it without anything that it has learnt."""
        return State(self.options, tuple(replace(member, learnt=None) for member in self.members))

    def for_task(self, task: str) -> State:
        """Return it with `task` named, so that no fit guesses another."""
        return replace(self, options=replace(self.options, task=task))
