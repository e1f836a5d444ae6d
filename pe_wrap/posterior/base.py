"""What every structure provides. N members, B rows, D features, C outputs, S integration points.

The head's (C, D) weights have the precision H + δI, with H = Σ_rows Λ ⊗ φφᵀ and the weights in row-major order.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

Sums = dict[str, Tensor]
"""Plain float64 sums over rows, so that batches and processes merge by addition."""

Sampler = Callable[[Tensor], Tensor]
"""Maps roots to (N, B, C, S) deviations of the outputs."""

C = TypeVar("C", bound="Curvature")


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
    def roots(self, phi: Tensor) -> Tensor:
        """Map (N, B, D) to (N, B, ...): a square root of each row's covariance, in the structure's own form.

        Unless the outputs are coupled, that is their standard deviations, (N, B, C).
        """

    @abstractmethod
    def sampler(self, points: Tensor) -> Sampler:
        """Return the map from coupled roots to deviations, for standard points (N, C, S) and their negatives."""


class Curvature(ABC):
    """H, factorised once, in float64. Subclasses are frozen dataclasses of tensors."""

    @staticmethod
    @abstractmethod
    def sum_shapes(outputs: int, width: int) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the sums that the backend adds to."""

    @staticmethod
    @abstractmethod
    def shapes(outputs: int, width: int) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the fields."""

    @classmethod
    @abstractmethod
    def from_sums(cls, sums: Sums, rows: int, factors: Tensor) -> Self:
        """Factorise, after multiplying every Λ on both sides by diag(`factors`)."""

    @abstractmethod
    def matrices(self) -> Any:
        """Return H as laplace-torch's `state_dict` holds it."""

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


def stack(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """Stack in the type and on the device of `like`. Narrower members are padded with zeros, which change nothing."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    stacked = torch.zeros(len(tensors), *shape, dtype=like.dtype)
    for slot, tensor in zip(stacked, tensors, strict=True):
        slot[tuple(map(slice, tensor.shape))] = tensor
    return stacked.to(like.device)


def root(variances: Tensor) -> Tensor:
    """Take square roots whose gradient is finite at 0."""
    return variances.clamp(min=torch.finfo(torch.float32).tiny).sqrt()


def with_negatives(values: Tensor) -> Tensor:
    """Complete (..., S/2) to antithetic pairs."""
    return torch.cat([values, -values], dim=-1)
