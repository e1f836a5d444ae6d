"""H ≈ G ⊗ A, with G = Σ Λ and A the mean of φφᵀ.

With G = U diag(g) Uᵀ and A = V diag(a) Vᵀ, a row's outputs deviate by U (√v ⊙ Uᵀε), where
v_c = Σ_j (Vᵀφ)_j² / (a_j g_c + δ). That root is symmetric, so the signs that `eigh` picks do not matter.

Applying U to every point of every row would cost C² each. But √v_c is a Stieltjes function of 1 + g_c max(a) / δ, so it
is a fixed linear map of its values at a few g_c. Those are a row's roots, and U is applied to that map once, ahead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from . import laplace_torch
from .base import Covariances, Curvature, Posterior, Sampler, Sums, root, stack, with_negatives
from .interpolation import interpolation

_SMALL_TABLE = 2**16
"""Up to this many entries a member, a table also holds the negatives of the points."""


@dataclass(frozen=True)
class Kron(Curvature):
    output_values: Tensor
    output_vectors: Tensor
    input_values: Tensor
    input_vectors: Tensor

    @staticmethod
    def sum_shapes(outputs: int, width: int) -> dict[str, tuple[int, ...]]:
        return {"outputs": (outputs, outputs), "inputs": (width, width)}

    @staticmethod
    def shapes(outputs: int, width: int) -> dict[str, tuple[int, ...]]:
        return {
            "output_values": (outputs,),
            "output_vectors": (outputs, outputs),
            "input_values": (width,),
            "input_vectors": (width, width),
        }

    @classmethod
    def from_sums(cls, sums: Sums, rows: int, factors: Tensor) -> Self:
        factors = factors.to(sums["outputs"].device)
        outputs, inputs = laplace_torch.decompose(
            sums["outputs"].mul_(factors).mul_(factors[:, None]), sums["inputs"] / rows
        )
        return cls(*outputs, *inputs)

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

    def roots(self, phi: Tensor) -> Tensor:
        return root(torch.bmm(torch.bmm(phi, self._rotation).square(), self._variances))

    def sampler(self, points: Tensor) -> Sampler:
        table = torch.zeros(len(points), self._variances.shape[2], *points.shape[1:], dtype=self._like.dtype)
        for slots, (h, _, scale), weights, own in zip(table, self._posteriors, self._weights, points, strict=True):
            rotated = h.output_vectors.T @ own
            for slot, weight in zip(slots, weights, strict=False):
                effect = scale[:, None] * (h.output_vectors @ (weight[:, None] * rotated))
                # The data never constrain the shift that a softmax ignores. Its variance of ‖φ‖²/δ would swamp float32.
                slot.copy_(effect - effect.mean(0))
        small = table[0].numel() <= _SMALL_TABLE
        table = with_negatives(table) if small else table
        shape, table = table.shape[2:], table.flatten(2).to(self._like.device)

        def deviations(roots: Tensor) -> Tensor:
            found = torch.bmm(roots, table).unflatten(2, shape)
            return found if small else with_negatives(found)

        return deviations
