"""H ≈ G ⊗ A, with G = Σ Λ and A the mean of φφᵀ.

With G = U diag(g) Uᵀ and A = V diag(a) Vᵀ, a row's outputs deviate by U (√v ⊙ Uᵀε), where
v_c = Σ_j (Vᵀφ)_j² / (a_j g_c + δ). That root is symmetric, so the signs that `eigh` picks do not matter.

Applying U to every point of every row would cost C² each. But √v_c is a Stieltjes function of 1 + g_c max(a) / δ, so it
is a fixed linear map of its values at a few g_c. Those are a row's roots, and U is applied to that map once, ahead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from ..base.rows import stack, with_negatives
from .curvature import Covariances, Curvature, Posterior, Sampler, root
from .laplace_torch import TrainedHead, decompose, fitted

_SHIFTS = (0.03, 0.7, 15.0)


@dataclass(frozen=True)
class Kron(Curvature):
    name = "kron"

    output_values: Annotated[Tensor, "C"]
    output_vectors: Annotated[Tensor, "C C"]
    input_values: Annotated[Tensor, "D"]
    input_vectors: Annotated[Tensor, "D D"]

    @staticmethod
    def sum_shape(outputs: int, width: int) -> tuple[int, ...]:
        return outputs, outputs

    @staticmethod
    def add(total: Tensor, phi: Tensor, d: Tensor, u: Tensor | None) -> None:
        total.diagonal().add_(d.sum(0))
        if u is not None:
            total.addmm_(u.T, u, alpha=-1)

    @classmethod
    def fit(cls, head: TrainedHead, total: Tensor, inputs: Tensor, factors: Tensor) -> tuple[Self, Any]:
        laplace = fitted(head, "kron", [[total.mul_(factors).mul_(factors[:, None]), inputs]])
        pairs = zip(laplace.H.eigenvalues[0], laplace.H.eigenvectors[0], strict=True)
        return cls(*(factor.cpu().contiguous() for pair in pairs for factor in pair)), laplace

    def with_rows(self, phi: Tensor, d: Tensor, u: Tensor | None, rows: float) -> Self:
        total, rotated = self.output_vectors * self.output_values @ self.output_vectors.T, phi @ self.input_vectors
        self.add(total, phi, d, u)
        values, axes = decompose((rows * self.input_values.diag() + rotated.T @ rotated) / (rows + len(phi)))
        return type(self)(*(own.contiguous() for own in (*decompose(total), values, self.input_vectors @ axes)))

    def serving(self, phi: Tensor, prior_precision: float) -> Self:
        """Keep only the span of (A + s)⁻¹φ, for a few s around δ / g, if that is far smaller than D.

        A row's variances are φᵀ(A + s)⁻¹φ at other s, which that span gives closely. By Woodbury's identity it does so
        also once some of the rows have been added to A.
        """
        if 2 * len(_SHIFTS) * len(phi) > phi.shape[1]:
            return self
        values, rotated = self.input_values, phi @ self.input_vectors
        usual = (prior_precision / self.output_values.mean().clamp(min=1.0)).clamp(min=1e-9 * values.max())
        shifts = (usual * shift for shift in _SHIFTS)
        span = torch.linalg.qr(torch.cat([rotated * (shift / (values + shift)) for shift in shifts]).T).Q
        values, axes = decompose(span.T * values @ span)
        return replace(self, input_values=values, input_vectors=self.input_vectors @ (span @ axes))

    def input_moments(self, outputs: int) -> Tensor:
        return self.input_vectors * self.input_values @ self.input_vectors.T

    def matrices(self) -> list[list[Tensor]]:
        pairs = ((self.output_values, self.output_vectors), (self.input_values, self.input_vectors))
        return [[vectors * values @ vectors.T for values, vectors in pairs]]

    def eigenvalues(self) -> Tensor:
        return self.output_values[:, None] * self.input_values

    def perturbations(self, noise: Tensor, prior_precision: float) -> Tensor:
        return self.output_vectors @ (noise * (self.eigenvalues() + prior_precision).rsqrt()) @ self.input_vectors.T

    @classmethod
    def covariances(cls, posteriors: Sequence[Posterior[Kron]], coupled: bool, like: Tensor) -> Covariances:
        return _KronCovariances(posteriors, coupled, like)


class _KronCovariances(Covariances):
    def __init__(self, posteriors: Sequence[Posterior[Kron]], coupled: bool, like: Tensor) -> None:
        self._posteriors, self._like = posteriors, like
        self._rotation = stack([p.curvature.input_vectors for p in posteriors], like)
        self._weights, variances = [], []
        for h, prior, scale in posteriors:
            if coupled:
                x = 1 + h.output_values * h.input_values.max() / prior
                nodes, weights = interpolation(x, tolerance=torch.finfo(like.dtype).eps ** 0.5)
                self._weights.append(weights)
                variances.append(1 / (h.input_values[:, None] * h.output_values[nodes] + prior))
            else:
                variances.append(1 / (h.eigenvalues().T + prior) @ (scale[:, None] * h.output_vectors).square_().T)
        self._variances = stack(variances, like)
        self.cost = self._rotation.shape[1] + len(posteriors[0].scale)

    def roots(self, phi: Tensor, classes: Tensor | None = None) -> Tensor:
        return root(torch.bmm(torch.bmm(phi, self._rotation).square(), self._variances))

    def sampler(self, points: Tensor) -> Sampler:
        table = torch.zeros(len(points), self._variances.shape[2], *points.shape[1:], dtype=self._like.dtype)
        for slots, (h, _, scale), weights, own in zip(table, self._posteriors, self._weights, points, strict=True):
            rotated = h.output_vectors.T @ own
            for slot, weight in zip(slots, weights, strict=False):
                effect = scale[:, None] * (h.output_vectors @ (weight[:, None] * rotated))
                # The data never constrain the shift that a softmax ignores. Its variance of ‖φ‖²/δ would swamp float32.
                slot.copy_(effect - effect.mean(0))
        shape, table = table.shape[2:], table.flatten(2).to(self._like.device)
        return lambda roots: with_negatives(torch.bmm(roots, table).unflatten(2, shape))


def interpolation(x: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """Return K indices into the positive (C,) `x`, and (K, C) weights such that f(x) ≈ f(x[indices]) @ weights.

    That holds for every Stieltjes function, f(x) = ∫ dμ(t) / (x + t) over t ≥ 0. The interpolant is a sum of terms
    1 / (x + x_k) over the nodes x_k, and its relative error at x is at most Π_k |x − x_k| / (x + x_k). So the number of
    nodes grows only with the logarithm of the range of x.
    """
    nodes: list[int] = []
    weights, bound = x.new_zeros(0, len(x)), torch.ones_like(x)
    while bound.abs().max() > tolerance:
        nodes.append(node := int(bound.abs().argmax()))
        # The new node's weight is 1 there and 0 at the earlier nodes, whose weights it takes over there.
        own = 2 * x[node] / (x + x[node]) * bound / bound[node]
        weights = torch.cat([weights - weights[:, node, None] * own, own[None]])
        bound = bound * (x - x[node]) / (x + x[node])
    return torch.tensor(nodes), weights
