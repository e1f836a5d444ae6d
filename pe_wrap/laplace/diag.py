"""The diagonal of H."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

from torch import Tensor

from ..base.rows import stack, with_negatives
from .curvature import Covariances, Curvature, Posterior, Sampler, root
from .laplace_torch import TrainedHead, fitted


@dataclass(frozen=True)
class Diag(Curvature):
    name = "diag"

    values: Annotated[Tensor, "C D"]

    @staticmethod
    def sum_shape(outputs: int, width: int) -> tuple[int, ...]:
        return outputs, width

    @staticmethod
    def add(total: Tensor, phi: Tensor, d: Tensor, u: Tensor | None) -> None:
        total.addmm_((d if u is None else d - u.square()).T, phi.square())

    @classmethod
    def fit(cls, head: TrainedHead, total: Tensor, inputs: Tensor, factors: Tensor) -> tuple[Self, Any]:
        laplace = fitted(head, "diag", total.clamp_(min=0).mul_(factors[:, None].square()).flatten())
        return cls(laplace.H.cpu().view_as(total)), laplace

    def with_rows(self, phi: Tensor, d: Tensor, u: Tensor | None, rows: float) -> Self:
        self.add(total := self.values.clone(), phi, d, u)
        return type(self)(total.clamp_(min=0))

    def input_moments(self, outputs: int) -> Tensor:
        return self.values.sum(0).diag()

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

    def roots(self, phi: Tensor, classes: Tensor | None = None) -> Tensor:
        return root(phi.square() @ self._variances)

    def sampler(self, points: Tensor) -> Sampler:
        pairs = with_negatives(points).to(self._like.dtype).to(self._like.device)[:, None]
        return lambda roots: roots[..., None] * pairs
