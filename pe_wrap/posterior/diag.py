"""The diagonal of H."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from .base import Covariances, Curvature, Posterior, Sampler, Sums, root, stack, with_negatives


@dataclass(frozen=True)
class Diag(Curvature):
    values: Tensor
    """(C, D)."""

    @staticmethod
    def sum_shapes(outputs: int, width: int) -> dict[str, tuple[int, ...]]:
        return {"curvature": (outputs * width,)}

    @staticmethod
    def shapes(outputs: int, width: int) -> dict[str, tuple[int, ...]]:
        return {"values": (outputs, width)}

    @classmethod
    def from_sums(cls, sums: Sums, rows: int, factors: Tensor) -> Self:
        return cls(sums["curvature"].cpu().view(len(factors), -1).clamp(min=0) * factors[:, None].square())

    def matrices(self) -> Tensor:
        return self.values.flatten().clone()

    def eigenvalues(self) -> Tensor:
        return self.values

    def perturbations(self, noise: Tensor, prior_precision: float) -> Tensor:
        return noise * (self.values + prior_precision).rsqrt()

    @classmethod
    def covariances(cls, posteriors: Sequence[Posterior[Diag]], coupled: bool, like: Tensor) -> Covariances:
        return _DiagCovariances(posteriors, like)


class _DiagCovariances(Covariances):
    def __init__(self, posteriors: Sequence[Posterior[Diag]], like: Tensor) -> None:
        self._like = like
        self._variances = stack([scale.square() / (h.values.T + prior) for h, prior, scale in posteriors], like)
        self.cost = sum(self._variances.shape[1:])

    def roots(self, phi: Tensor) -> Tensor:
        return root(phi.square() @ self._variances)

    def sampler(self, points: Tensor) -> Sampler:
        pairs = with_negatives(points).to(self._like.dtype).to(self._like.device)[:, None]
        return lambda roots: roots[..., None] * pairs
