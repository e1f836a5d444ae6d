"""What every task provides. N members, B rows, C outputs, S integration points."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..capture.features import Layout, as_rows

IGNORED = -100
"""The label of a position that does not count, as in `torch.nn.CrossEntropyLoss`."""


class Targets(NamedTuple):
    """A batch's targets in one form, whatever form they came in."""

    values: Tensor
    """(B, C): class probabilities, label probabilities or real values."""
    kept: Tensor | None = None
    """The indices of the rows that count, unless all do."""

    def indices(self) -> Tensor:
        """Return the indices of the rows that count."""
        return torch.arange(len(self.values)) if self.kept is None else self.kept


class Draws(NamedTuple):
    """Each member's outputs under its posterior."""

    mean: Tensor
    """(N, B, C)."""
    offsets: Tensor
    """(N, B, C, S): equally weighted deviations from the mean. Regression has one, the standard deviation."""
    noise: Tensor | None = None
    """(N, B, C): the variance of a regression target around the output."""

    def logits(self) -> Tensor:
        """Return (N, B, C, S)."""
        return self.offsets + self.mean[..., None]


class Task(ABC):
    """A likelihood. Its methods are pure functions of tensors."""

    name: ClassVar[str]
    likelihood: ClassVar[str]
    """laplace-torch's name for it."""
    links: ClassVar[tuple[str, ...]]
    """The last steps that a model for this task may apply itself."""
    coupled: ClassVar[bool] = False
    """Whether the outputs act together, as in a softmax. Otherwise each one's variance is all that matters."""

    @abstractmethod
    def read_targets(self, targets: Tensor, layout: Layout, outputs: int, guessed: bool) -> Targets:
        """Check a batch's targets. If the task was `guessed`, also check that no other reading has become possible."""

    @abstractmethod
    def hessian(self, mean: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the output Hessian Λ = diag(d) − uuᵀ as d and u, both (B, C). No u means zero."""

    @abstractmethod
    def losses(self, mean: Tensor, variance: Tensor | None, targets: Tensor) -> Tensor:
        """Return (B, C): a network's own loss, which sums over outputs to its negative log-likelihood."""

    @abstractmethod
    def summarise(self, draws: Draws, weights: Tensor) -> dict[str, Tensor]:
        """Return the fields of a `Prediction` for the mixture with `weights`, each (B, ...)."""

    @abstractmethod
    def output(self, draws: Draws, weights: Tensor) -> Tensor:
        """Return (B, ...): what `forward` gives."""

    @abstractmethod
    def log_terms(self, draws: Draws, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each member's log-probabilities (N, B, J) of J outcomes, and how much (B, J) each was observed."""

    def memberships(self, mean: Tensor) -> Tensor:
        """Return (..., G): the share of each row in each cluster of features. Without classes there is one cluster."""
        return torch.ones_like(mean[..., :1])

    def log_epistemic(self, fields: dict[str, Tensor]) -> Tensor:
        """Return (B,): the first novelty signal, from the result of `summarise`.

        The epistemic term is a difference of entropies. The floors keep its rounding error from being ranked.
        """
        signal = torch.maximum(fields["epistemic"], 1e-3 * fields["total"])
        return ((signal if signal.ndim == 1 else signal.sum(-1)) + 1e-6).log()

    def nll(self, draws: Draws, weights: Tensor, targets: Tensor) -> Tensor:
        """Return (B, J): terms that sum to the mixture's negative log-likelihood, output by output."""
        logs, observed = self.log_terms(draws, targets)
        return -observed * log_mix(logs, weights)

    def member_nll(self, draws: Draws, targets: Tensor) -> Tensor:
        """Return (B, N): each member's negative log-likelihood."""
        logs, observed = self.log_terms(draws, targets)
        return -(logs * observed).sum(-1).T


def mix(values: Tensor, weights: Tensor) -> Tensor:
    """Average (N, ...) over the members."""
    return (values * weights.to(values.dtype).view(-1, *[1] * (values.ndim - 1))).sum(0)


def log_mix(logs: Tensor, weights: Tensor) -> Tensor:
    """Average the probabilities behind (N, B, J) over the members, in logs."""
    return torch.logsumexp(logs + weights.to(logs.dtype).log()[:, None, None], 0)


def p_log_p(probs: Tensor) -> Tensor:
    """Return p log p, with 0 at 0."""
    # A clamp and not a sum: the ONNX optimiser drops the addition of a tiny number.
    return probs * probs.clamp(min=torch.finfo(torch.float32).tiny).log()


def split_entropy(total: Tensor, aleatoric: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the three uncertainties, with the difference taken before any rounding to `dtype`."""
    epistemic, aleatoric = (total - aleatoric).clamp(min=0).to(dtype), aleatoric.to(dtype)
    return {"total": aleatoric + epistemic, "aleatoric": aleatoric, "epistemic": epistemic}


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop the axes of length 1, which targets and outputs often disagree about."""
    return tuple(size for size in shape if size != 1)


def per_output(targets: Tensor, layout: Layout, outputs: int) -> Tensor:
    """Arrange targets with one value for each output as (B, C), without ever broadcasting."""
    shape = layout.shape(outputs)
    if squeezed(targets.shape) != squeezed(shape):
        raise ValueError(f"the targets have shape {tuple(targets.shape)}, but the output has shape {shape}")
    return as_rows(targets.reshape(shape), layout.axis or -1)


def kept_rows(ignored: Tensor) -> Tensor | None:
    """Turn a mask (B,) of ignored rows into `Targets.kept`."""
    return (~ignored).nonzero()[:, 0] if ignored.any() else None
