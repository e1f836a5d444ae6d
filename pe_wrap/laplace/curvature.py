"""What every structure provides. N members, B rows, D features, C outputs, S integration points.

The head's (C, D) weights have the precision H + δI, with H = Σ_rows Λ ⊗ φφᵀ and the weights in row-major order.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from .laplace_torch import TrainedHead

Sampler = Callable[[Tensor], Tensor]
"""Maps roots to (N, B, C, S) deviations of the outputs."""

C = TypeVar("C", bound="Curvature")

_WIDEST = math.exp(-39)
"""The least δ ‖θ − θ₀‖² for each weight. Without any curvature the evidence has no maximum, and prefers δ = 0."""
_MANY_WEIGHTS = 2**16
"""Above this, differentiating the evidence would slow a fit and raise its peak memory, so γ is summed directly."""


class Posterior(NamedTuple, Generic[C]):
    """A curvature with its prior, and the (C,) factors between the head's units and the model's outputs."""

    curvature: C
    prior_precision: float
    scale: Tensor


class Covariances(ABC):
    """The covariance of a row's outputs, for all members at once, in the type and on the device of prediction."""

    cost: int
    """About how many numbers a row's moments take at once for each member, which sets the size of a chunk."""

    @abstractmethod
    def roots(self, phi: Tensor, classes: Tensor | None = None) -> Tensor:
        """Map (N, B, D) to (N, B, ...): a square root of each row's covariance, in the structure's own form.

        Unless the outputs are coupled, that is their standard deviations, (N, B, C). `classes` are (N, B, K), if only
        those are wanted; see `Likelihood.listed`.
        """

    @abstractmethod
    def sampler(self, points: Tensor) -> Sampler:
        """Return the map from coupled roots to deviations, for standard points (N, C, S) and their negatives."""


class Curvature(ABC):
    """H, factorised once, in float64. Subclasses are frozen dataclasses of tensors."""

    name: ClassVar[str]

    @staticmethod
    @abstractmethod
    def sum_shape(outputs: int, width: int) -> tuple[int, ...]:
        """Return the shape of the sum that the structure needs besides Σ φφᵀ."""

    @staticmethod
    @abstractmethod
    def add(total: Tensor, phi: Tensor, d: Tensor, u: Tensor | None) -> None:
        """Add rows with Λ = diag(d) − uuᵀ to that sum. No autodiff is needed, as the head's Jacobian is I ⊗ φᵀ."""

    @classmethod
    @abstractmethod
    def fit(cls, head: TrainedHead, total: Tensor, inputs: Tensor, factors: Tensor) -> tuple[Self, Any]:
        """Return H, and the laplace-torch posterior that has its evidence. This uses up the sum.

        `inputs` is the mean of φφᵀ, and each Λ is scaled on both sides by `factors`.
        """

    def best_prior(self, laplace: Any, squared_distance: float) -> float:
        """Return the δ that the evidence prefers, given the other result of `fit` and ‖θ − θ₀‖²."""
        return evidence_optimum(laplace.log_marginal_likelihood, self.eigenvalues(), squared_distance)

    @abstractmethod
    def with_rows(self, phi: Tensor, d: Tensor, u: Tensor | None, rows: float) -> Self:
        """Return H with further rows, as `add` takes them, after so many `rows`."""

    def serving(self, phi: Tensor, prior_precision: float) -> Self:
        """Return a form that may be cheaper, and serves only to take in and to predict some of these (B, D) rows."""
        return self

    @abstractmethod
    def input_moments(self, outputs: int) -> Tensor:
        """Return (D, D): the mean of φφᵀ up to a factor, as far as H holds it."""

    @abstractmethod
    def matrices(self) -> Any:
        """Return H as laplace-torch takes it."""

    @abstractmethod
    def eigenvalues(self) -> Tensor:
        """Return H's eigenvalues."""

    @abstractmethod
    def perturbations(self, noise: Tensor, prior_precision: float) -> Tensor:
        """Map (n, C, D) standard normal values to deviations of the weights."""

    @classmethod
    @abstractmethod
    def covariances(cls, posteriors: Sequence[Posterior[Any]], coupled: bool, like: Tensor) -> Covariances:
        """Prepare members for prediction in the type and on the device of `like`."""


def root(variances: Tensor) -> Tensor:
    """Take square roots whose gradient is finite at 0."""
    return variances.clamp(min=torch.finfo(torch.float32).tiny).sqrt()


def evidence_optimum(
    log_evidence: Callable[[Tensor], Tensor] | None,
    eigenvalues: Tensor,
    squared_distance: float,
    counts: Tensor | int = 1,
) -> float:
    """Return the δ at which `log_evidence` is flat. Its slope, unlike its value, is not swamped by a large loss.

    The slope in log δ is (γ − δ ‖θ − θ₀‖²) / 2, with γ = Σ e / (e + δ) over H's eigenvalues e (MacKay, 1992). It falls,
    so it has one root. Bounds on that follow from Σe / (max e + δ) ≤ γ ≤ min(Σe / δ, the number of weights).
    Without `log_evidence`, each row of eigenvalues may stand for `counts` equal ones.
    """
    from scipy.optimize import newton

    def excess(log_prior: float) -> float:
        """Turn the slope into log(γ / (δ ‖θ − θ₀‖²)), whose own slope stays between −2 and −1."""
        prior = torch.tensor(math.exp(log_prior), dtype=torch.float64)
        if log_evidence is None or eigenvalues.numel() > _MANY_WEIGHTS:
            return math.log((counts * (eigenvalues / (eigenvalues + prior)).sum(-1)).sum() / (prior * squared_distance))
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(log_evidence(prior.requires_grad_()), prior)
        return math.log1p(2 * float(slope) / squared_distance)

    trace = float((counts * eigenvalues.sum(-1)).sum()) / squared_distance
    most = float(torch.as_tensor(counts).double().mean()) * eigenvalues.numel() / squared_distance
    upper = min(math.sqrt(trace), most)
    lower = trace / (float(eigenvalues.max()) + upper) if upper else 0.0
    # The bounds meet as the curvature vanishes, which is just where rounding would hide the slope.
    if upper <= lower * (1 + 1e-5):
        return max((lower + upper) / 2, _WIDEST * most)
    # On so straight a line, about five secant steps suffice, and the error is far below the last of them.
    return math.exp(newton(excess, x0=math.log(upper), x1=math.log(upper) - 1, tol=1e-5))
