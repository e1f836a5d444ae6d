"""What every likelihood provides, and the records that it reads. N members, B rows, C outputs, S integration points."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..base.fields import Fields
from ..base.rows import Layout, Rows
from ..base.table import FeatureTable

if TYPE_CHECKING:
    from .curvature import Curvature


class RowDoubt(NamedTuple):
    """What some rows' distance from the data adds to their uncertainty.

    A regression's total variance is multiplied by 1 + odds. Probabilities move towards the `shares`; see `Discrete`.
    """

    odds: Tensor
    """(B, 1)."""
    shares: Tensor
    """(J,), or (1,) if they are equal: those of the outcomes of `Likelihood.log_terms`."""


class Draws(NamedTuple):
    """Each member's outputs: `mean + factor * offsets`."""

    mean: Tensor
    """(N, B, C)."""
    offsets: Tensor
    """(N, B, C, S): equally weighted deviations from the mean. Regression has one, the standard deviation."""
    noise: Tensor | None = None
    """(N, B, C): the variance of a regression target around the output."""
    factor: float | Tensor = 1.0
    """A number, or a tensor that broadcasts with `offsets`."""
    df: int = 0
    """The degrees of freedom of a regression's Student-t errors, or 0 if they are Gaussian."""
    listed: Tensor | None = None
    """(N, B, K): the only classes that have points of their own; see `Likelihood.listed`."""
    log_sizes: Tensor | None = None
    """(N, B, C): in place of `listed`, if the rows were shortened; see `Shortlist`."""
    warp: Tensor | None = None
    """That of a regression's whole mixture, in float64 on the CPU; see `laplace.warp`."""
    doubt: RowDoubt | None = None
    """`summarise` leaves it to `Likelihood.doubted`."""

    def values(self) -> Tensor:
        """Return (N, B, C, S)."""
        if isinstance(self.factor, Tensor):
            return torch.addcmul(self.mean.unsqueeze(-1), self.offsets, self.factor)
        return torch.add(self.mean.unsqueeze(-1), self.offsets, alpha=self.factor)

    def variance(self) -> Tensor:
        """Return (N, B, C): a regression's posterior variance."""
        return (self.factor * self.offsets)[..., 0].square()

    def plain(self) -> Draws:
        """Leave out the posteriors."""
        return Draws(self.mean, torch.zeros_like(self.mean)[..., None], self.noise, log_sizes=self.log_sizes)


def mix(values: Tensor, weights: Tensor) -> Tensor:
    """Average (N, ...) over the members."""
    return (values * weights.to(values.dtype).view(-1, *[1] * (values.ndim - 1))).sum(0)


def log_mix(logs: Tensor, weights: Tensor) -> Tensor:
    """Average the probabilities behind (N, ...) over the members, in logs."""
    if len(logs) == 1:
        return logs[0]
    return torch.logsumexp(logs + weights.to(logs.dtype).log().view(-1, *[1] * (logs.ndim - 1)), 0)


def log_mean(logs: Tensor) -> Tensor:
    """Average the probabilities behind (..., S) over the points, in logs."""
    return logs.logsumexp(-1) - math.log(logs.shape[-1])


class Targets(NamedTuple):
    """A batch's targets in one form, whatever form they came in."""

    values: Tensor
    """(B, C): class probabilities, label probabilities or real values. NaN is an output without a label.

    They are a copy, since they may be kept while a loader writes the next batch into the same memory.
    One-hot rows are bytes, since those of a large image would otherwise take as much memory as its logits.
    """
    ignored: Tensor
    """(B,): the rows that do not count."""


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop the axes of length 1, which targets and outputs often disagree about."""
    return tuple(size for size in shape if size != 1)


def per_output(targets: Tensor, layout: Layout, outputs: int) -> Tensor:
    """Arrange targets with one value for each output as (B, C), without ever broadcasting."""
    shape = layout.shape(outputs)
    if squeezed(targets.shape) != squeezed(shape):
        found, positions, hint = squeezed(targets.shape[1:]), squeezed(layout.positions[1:]), ""
        if len(found) == len(positions) > 1 and all(a > b for a, b in zip(found, positions, strict=True)):
            hint = ". Wrap the model in a module that resizes its logits to the masks with F.interpolate"
        elif layout.arranged or len(found) < len(positions):
            hint = ". If an axis of the output holds the members of an ensemble, pass that axis as member_axis="
            if outputs == 1:
                hint += '. A softmax across choices or tokens is not supported: give one-hot labels and task="binary"'
        raise ValueError(f"the targets have shape {tuple(targets.shape)}, but the output has shape {shape}{hint}")
    return layout.rows(targets, outputs)


class TrainingRows(NamedTuple):
    """What one member's posterior learns from, in float64."""

    phi: Tensor
    """(B, D)."""
    mean: Tensor
    """(B, C): the member's outputs."""
    targets: Tensor
    variance: Tensor | None = None
    classes: Tensor | None = None
    log_sizes: Tensor | None = None
    """These two are the rows' `Shortlist`, if they have one."""


@dataclass(frozen=True)
class Likelihood(ABC):
    """How a task's targets depend on the outputs. Its methods are pure functions of tensors."""

    name: ClassVar[str]
    laplace_name: ClassVar[str]
    """laplace-torch's name for it."""
    links: ClassVar[tuple[str, ...]]
    """The last steps that a model for this task may apply itself."""
    coupled: ClassVar[bool] = False
    """Whether the outputs act together, as in a softmax. Otherwise each one's variance is all that matters."""
    discrete: ClassVar[bool]
    """Whether the targets are labels. Those are not needed for a fit, and a prediction of one is right or wrong."""
    dense: ClassVar[bool] = True
    """Whether every class can have terms of its own: points, a bias, a prior share or a count."""
    prior_factor: ClassVar[float] = 1.0
    """What a calibration multiplies a prior precision by, if the evidence chose it."""
    doubt_slope: ClassVar[float]
    """`RowDoubt.odds` for each unit of a row's excess distance, unless held-out rows speak against so much."""
    signals: ClassVar[Mapping[str, Callable[[Tensor], Tensor]]] = {}
    """The signals of novelty that read the members' outputs alone, each from (N, B, C) to (N, B, 1)."""

    def structure(self, named: type[Curvature]) -> type[Curvature]:
        """Return the structure that serves for the one that the user named."""
        return named

    def shorten(self, table: FeatureTable, means: Callable[[Rows], Tensor] | None = None) -> FeatureTable:
        """Return a table small enough to fit or calibrate on. `means` gives (N, rows, C) in place of its logits."""
        return table

    def listed(self, mean: Tensor) -> Tensor | None:
        """Map (N, B, C) outputs to the (N, B, K) that get points of their own, or to None if all do."""
        return None

    def leading(self, draws: Draws) -> Tensor:
        """Return the means of those outputs."""
        return draws.mean

    def columns(self, outputs: int) -> int:
        """Return the number of columns of `probs` or `mean`."""
        return outputs

    def drawn(self, outputs: int) -> int:
        """Return the number of a row's outputs that have integration points."""
        return outputs

    def count_draws(self, outputs: int, given: int | None) -> int:
        """Return the number of integration points."""
        return 1

    @abstractmethod
    def points(self, outputs: int, draws: int, seed: int) -> Tensor:
        """Return standard integration points, without their negatives: (C, S/2), or (1, S/2) for separate outputs."""

    @abstractmethod
    def read_targets(self, targets: Tensor, layout: Layout, outputs: int, guessed: bool) -> Targets:
        """Check a batch's targets. If the task was `guessed`, also check that no other reading has become possible."""

    @abstractmethod
    def hessian(self, mean: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the output Hessian Λ = diag(d) − uuᵀ as d and u, both (B, C). No u means zero."""

    @abstractmethod
    def losses(self, mean: Tensor, variance: Tensor | None, targets: Tensor) -> Tensor:
        """Return (B, C): a network's own loss, which sums over outputs to its negative log-likelihood."""

    def add_curvature(self, structure: type[Curvature], total: Tensor, rows: TrainingRows) -> None:
        """Add rows to a structure's sum. An output whose target is missing adds nothing."""
        d, u = self.hessian(rows.mean, rows.variance)
        structure.add(total, rows.phi, d if self.coupled else d * ~rows.targets.isnan(), u)

    def training_losses(self, rows: TrainingRows) -> Tensor:
        """Return the `losses` of rows that may have been shortened."""
        return self.losses(rows.mean, rows.variance, rows.targets)

    @abstractmethod
    def summarise(self, draws: Draws, weights: Tensor) -> Fields:
        """Return the fields of a `Prediction` for the mixture with `weights`, each (B, ...).

        The draws may have a further axis before B, which the fields then have too.
        """

    @abstractmethod
    def doubted(self, fields: Fields, doubt: RowDoubt) -> Fields:
        """Add the doubt to the result of `summarise`. All that it adds is epistemic."""

    @abstractmethod
    def output(self, draws: Draws, weights: Tensor) -> Tensor:
        """Return (B, ...): what `forward` gives."""

    @abstractmethod
    def log_terms(self, draws: Draws, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each member's log-probabilities (N, B, J) of J outcomes, and how much (B, J) each was observed."""

    @abstractmethod
    def log_epistemic(self, fields: Fields) -> Tensor:
        """Return (B,): a novelty signal, from the result of `summarise`."""

    def with_signal(self, draws: Draws, weights: Tensor, wide_factor: float) -> tuple[Fields, Tensor]:
        """Return the results of `summarise` and `log_epistemic`.

        The signal wants a wider posterior. A `dense` likelihood is given both scalings at once, along a further axis of
        the draws, and any other applies the `wide_factor` itself.
        """
        fields = self.summarise(draws, weights)
        return fields, self.log_epistemic(fields)

    def logit_summary(self, draws: Draws, weights: Tensor) -> Tensor:
        """Return (B, ...): the mixture's mean outputs or, if they are many, what matters of them."""
        return mix(draws.mean, weights)

    @abstractmethod
    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Map the result of `output` to (B, J): 1 for each wrong answer, or squared errors. NaN without a target."""

    def clusters(self, outputs: int) -> int:
        """Return G, the number of clusters of a member's features. Without classes there is one."""
        return 1

    def memberships(self, mean: Tensor) -> Tensor:
        """Return (..., G): the share of each row in each cluster."""
        return torch.ones_like(mean[..., :1])

    def nll(self, draws: Draws, weights: Tensor, targets: Tensor) -> Tensor:
        """Return (B, J): terms that sum to the mixture's negative log-likelihood, output by output."""
        logs, observed = self.log_terms(draws, targets)
        return -observed * self.mixed(draws, logs, weights)

    def mixed(self, draws: Draws, logs: Tensor, weights: Tensor) -> Tensor:
        """Return the mixture's (B, J) log-probabilities from the members'."""
        return log_mix(logs, weights)

    def are_hard(self, targets: Tensor) -> bool:
        """Tell whether the (B, C) targets name outcomes, so that `label_probs` is enough for their NLL."""
        return False

    def for_labels(self, draws: Draws, targets: Tensor) -> Draws:
        """Prepare draws for many calls of `label_probs`, with any scalings."""
        return draws

    def label_probs(self, draws: Draws, weights: Tensor, targets: Tensor) -> Tensor:
        """Return (B, J): the probabilities of hard targets. That is faster than `nll`, but they may underflow."""
        return self.nll(draws, weights, targets).neg().exp()

    def expected(self, draws: Draws, weights: Tensor) -> Tensor:
        """Return the mixture's probabilities in the form of targets, (B, C)."""
        return self.summarise(draws, weights).probs[:, -draws.mean.shape[2] :]

    def member_nll(self, draws: Draws, targets: Tensor) -> Tensor:
        """Return (B, N): each member's negative log-likelihood."""
        logs, observed = self.log_terms(draws, targets)
        return -(logs * observed).sum(-1).T
