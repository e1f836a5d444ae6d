"""H ≈ G ⊗ A, with G = Σ Λ and A the mean of φφᵀ.

With G = U diag(g) Uᵀ and A = V diag(a) Vᵀ, a row's outputs deviate by U (√v ⊙ Uᵀε), where
v_c = Σ_j (Vᵀφ)_j² / (a_j g_c + δ). That root is symmetric, so the signs that `eigh` picks do not matter.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from . import laplace_torch
from .base import Covariances, Curvature, Posterior, Sampler, Sums, root, stack, with_negatives

_TABULATED = 2**18
"""Up to this many entries, C²S, the products of U with the points are formed ahead."""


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
        variances = [1 / (h.eigenvalues().T + prior) for h, prior, _ in posteriors]
        if not coupled:
            bases = (scale[:, None] * h.output_vectors for h, _, scale in posteriors)
            variances = [v @ basis.square_().T for v, basis in zip(variances, bases, strict=True)]
        self._variances = stack(variances, like)
        self.cost = sum(self._variances.shape[1:])

    def roots(self, phi: Tensor) -> Tensor:
        return root(torch.bmm(torch.bmm(phi, self._rotation).square(), self._variances))

    def sampler(self, points: Tensor) -> Sampler:
        _, outputs, half = points.shape
        rotated = stack(
            [p.curvature.output_vectors.T @ e for p, e in zip(self._posteriors, points, strict=True)], self._like
        )
        bases = self._bases()
        if outputs**2 * half <= _TABULATED:
            table = (bases[..., None] * with_negatives(rotated)[:, :, None]).flatten(2)
            return lambda roots: torch.bmm(roots, table).unflatten(2, (outputs, 2 * half))
        rows = rotated.mT.contiguous()[:, None]

        def deviations(roots: Tensor) -> Tensor:
            scaled = (roots[:, :, None] * rows).flatten(1, 2)
            return with_negatives(torch.bmm(scaled, bases).unflatten(1, (roots.shape[1], half)).mT)

        return deviations

    def _bases(self) -> Tensor:
        """Return (N, C, C): each eigenvector's effect on the outputs, less the shift that a softmax ignores.

        The data never constrain that shift. Left in, its variance of ‖φ‖²/δ would swamp float32.
        """
        outputs = len(self._posteriors[0].scale)
        bases = torch.empty(len(self._posteriors), outputs, outputs, dtype=self._like.dtype)
        for basis, (h, _, scale) in zip(bases, self._posteriors, strict=True):
            for block, vectors in zip(basis.split(256), h.output_vectors.T.split(256), strict=True):
                scaled = vectors * scale
                block.copy_(scaled - scaled.mean(1, keepdim=True))
        return bases.to(self._like.device)
