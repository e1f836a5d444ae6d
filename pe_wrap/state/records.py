"""The frozen records. Tensors are float64, on the CPU."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..base.rows import IGNORED
from ..capture.fingerprint import Fingerprint
from ..capture.head import Head
from ..data.columns import Columns
from ..data.overlap import RowSketch
from ..predictive.gaussians import Component
from ..predictive.mixture import Calibration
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
    columns: Columns = Columns()  # noqa: RUF009


@dataclass(frozen=True)
class MemberOptions:
    """The options of `from_models` that are given for each member."""

    head: str | None = None
    prior_precision: float | None = None
    prior_mean: tuple[Tensor, ...] = ()
    """Nothing for zero, a weight and a bias, or one tensor that holds them both."""
    novelty_layers: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Fitted:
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
    learnt: Fitted | None = None

    @property
    def fitted(self) -> Fitted:
        """Its posterior, or an error that says how to get one."""
        if self.learnt is None:
            raise RuntimeError(_UNFITTED)
        return self.learnt


@dataclass(frozen=True)
class Fit:
    """What the training data gave for all members."""

    task: Task
    noise: Noise | None
    dtype: torch.dtype
    """The type of the predictions: float64 if all models are, and otherwise float32."""
    inputs: int
    """How many items of a training batch were inputs. A later batch of only that many has no targets."""
    ndim: int | None
    """The number of axes of the first input, if it was an array or a mapping of them."""
    cross_fitted: bool = False
    """Whether held-out rows stood in for training rows. The next held-out rows then do so again."""
    seen: RowSketch = field(default_factory=RowSketch)
    """Hashes of training rows. They are never stored."""
    held_out: RowSketch = field(default_factory=RowSketch)
    """The same for the latest held-out rows."""


@dataclass(frozen=True, eq=False)
class State:
    """An ensemble without its models. Every change builds a new one, so a failure changes nothing."""

    options: Options
    members: tuple[MemberState, ...]
    fit: Fit | None = None
    calibration: Calibration | None = None

    @property
    def fitted(self) -> Fit:
        """The fit, or an error that says how to get one."""
        if self.fit is None:
            raise RuntimeError(_UNFITTED)
        return self.fit

    @property
    def weights(self) -> Tensor:
        """(N,): the mixture's weights."""
        return torch.tensor([member.weight for member in self.members], dtype=torch.float64)

    @property
    def applied(self) -> Calibration:
        """The calibration, or else one that leaves the posteriors as fitted."""
        return self.calibration or Calibration(self.fitted.noise, self.fitted.noise)

    @property
    def shares_noise(self) -> bool:
        """Whether the members share a noise level, which makes each one's posterior depend on the others."""
        return self.fitted.noise is not None and self.options.variance is None

    def weighted(self, weights: Iterable[float] | None = None) -> State:
        """Return it with these weights, or equal ones, and without the calibration that they outdate."""
        shares = [1.0] * len(self.members) if weights is None else [float(weight) for weight in weights]
        members = (replace(m, weight=share / sum(shares)) for m, share in zip(self.members, shares, strict=True))
        return replace(self, members=tuple(members), calibration=None)

    def unfitted(self) -> State:
        """Return it without anything that it has learnt."""
        return State(self.options, tuple(replace(member, learnt=None) for member in self.members))

    def for_task(self, task: str) -> State:
        """Return it with `task` named, so that no fit guesses another."""
        return replace(self, options=replace(self.options, task=task))
