"""All of H.

A row's output covariance is the quadratic form φᵀ Σ_cd φ in each pair of outputs (c, d). To keep that accurate in
float32, Σ is first turned to the Kronecker eigenbasis, where large and small variances do not share an entry.
Directions that no training row took, such as dead units, come last there and keep the prior's diagonal covariance.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from ..base.rows import stack, with_negatives
from .curvature import Covariances, Curvature, Posterior, Sampler, root
from .laplace_torch import TrainedHead, decompose, fitted


@dataclass(frozen=True)
class Full(Curvature):
    name = "full"

    values: Annotated[Tensor, "P"]
    """One for each of the P = CD weights."""
    vectors: Annotated[Tensor, "P P"]
    """One eigenvector a column."""

    @staticmethod
    def sum_shape(outputs: int, width: int) -> tuple[int, ...]:
        return outputs, width, outputs, width

    @staticmethod
    def add(total: Tensor, phi: Tensor, d: Tensor, u: Tensor | None) -> None:
        for c in range(len(total)):
            total[c, :, c] += (phi * (d[:, c] if u is None else d[:, c] - u[:, c].square())[:, None]).T @ phi
            for other in range(c) if u is not None else ():
                assert u is not None
                block = (phi * (u[:, c] * u[:, other])[:, None]).T @ phi
                total[c, :, other] -= block
                total[other, :, c] -= block

    @classmethod
    def fit(cls, head: TrainedHead, total: Tensor, inputs: Tensor, factors: Tensor) -> tuple[Self, Any]:
        total.mul_(factors[:, None]).mul_(factors[:, None, None, None])
        values, vectors = decompose(total.flatten(2).flatten(0, 1))
        # In H's eigenbasis the posterior is diagonal, and its evidence, which sees θ only in ‖θ − θ₀‖, is the same.
        # That spares laplace-torch a determinant for every prior that is tried.
        return cls(values.cpu(), vectors.cpu().contiguous()), fitted(head, "diag", values)

    def with_rows(self, phi: Tensor, d: Tensor, u: Tensor | None, rows: float) -> Self:
        total = self.matrices()
        self.add(total.view(self.sum_shape(d.shape[1], phi.shape[1])), phi, d, u)
        return type(self)(*(factor.contiguous() for factor in decompose(total)))

    def input_moments(self, outputs: int) -> Tensor:
        weighted = (self.vectors * self.values.sqrt()).unflatten(0, (outputs, -1))
        return torch.einsum("cdp,cep->de", weighted, weighted)

    def matrices(self) -> Tensor:
        return self.vectors * self.values @ self.vectors.T

    def eigenvalues(self) -> Tensor:
        return self.values

    def perturbations(self, noise: Tensor, prior_precision: float) -> Tensor:
        return (noise.flatten(1) * (self.values + prior_precision).rsqrt() @ self.vectors.T).view_as(noise)

    @classmethod
    def covariances(cls, posteriors: Sequence[Posterior[Full]], coupled: bool, like: Tensor) -> Covariances:
        return _FullCovariances(posteriors, coupled, like)


class _FullCovariances(Covariances):
    def __init__(self, posteriors: Sequence[Posterior[Full]], coupled: bool, like: Tensor) -> None:
        self._coupled, self._like = coupled, like
        outputs = len(posteriors[0].scale)
        self._size = outputs - coupled
        pairs = torch.tril_indices(self._size, self._size) if coupled else torch.arange(outputs).expand(2, -1)
        rotations, self._bases, self._forms = zip(*(_turn(p, coupled, pairs, like) for p in posteriors), strict=True)
        self._rotation = stack([rotation.T for rotation in rotations], like)
        where = torch.zeros(self._size, self._size, dtype=torch.long)
        where[pairs[0], pairs[1]] = where[pairs[1], pairs[0]] = torch.arange(pairs.shape[1])
        self._where = where.flatten().to(like.device)
        self.cost = max(forms.cost for forms in self._forms) // len(posteriors) + self._rotation.shape[1] + outputs**2

    def roots(self, phi: Tensor, classes: Tensor | None = None) -> Tensor:
        turned = torch.bmm(self._rotation, phi.mT)
        entries = torch.stack([forms(own) for forms, own in zip(self._forms, turned.unbind(), strict=True)])
        if not self._coupled:
            return root(entries.mT)
        matrices = entries.index_select(1, self._where).unflatten(1, (self._size, self._size))
        return _cholesky(matrices).permute(0, 3, 1, 2)

    def sampler(self, points: Tensor) -> Sampler:
        bases = stack(self._bases, self._like)
        turned = stack([with_negatives(b.T @ e) for b, e in zip(self._bases, points, strict=True)], self._like)
        outputs = points.shape[1]

        def deviations(roots: Tensor) -> Tensor:
            rows = roots.shape[1]
            left = torch.bmm(bases, roots.transpose(1, 2).flatten(2)).unflatten(2, (rows, self._size)).transpose(1, 2)
            return torch.bmm(left.flatten(1, 2), turned).unflatten(1, (rows, outputs))

        return deviations


def _turn(
    posterior: Posterior[Full], coupled: bool, pairs: Tensor, like: Tensor
) -> tuple[Tensor, Tensor, QuadraticForms]:
    """Return a basis (D, D) of features, a basis (C, C − coupled) of outputs, and Σ_cd in both for each of `pairs`."""
    h, prior, scale = posterior
    vectors = h.vectors.reshape(len(scale), -1, len(h.values))
    weighted = vectors * h.values.sqrt()
    feature_weights, rotation = (t.flip(-1) for t in torch.linalg.eigh(sum(block @ block.T for block in weighted)))
    factor = rotation.T @ (vectors * (h.values + prior).rsqrt()) * scale[:, None, None]
    basis = torch.eye(len(scale), dtype=factor.dtype)
    if coupled:
        # A softmax ignores the shift of all outputs, so the basis spans only the directions that sum to zero.
        basis = torch.linalg.qr(basis - 1 / len(scale)).Q[:, :-1]
        typical = basis.T @ (factor * feature_weights.clamp(min=0).sqrt()[:, None]).flatten(1)
        basis = basis @ torch.linalg.eigh(typical @ typical.T).eigenvectors
        factor = torch.tensordot(basis.T, factor, dims=1)
    forms = torch.stack([factor[c] @ factor[d].T for c, d in pairs.T.tolist()])
    taken = int((feature_weights > torch.finfo(like.dtype).eps ** 1.5 * prior).sum())
    return rotation, basis, QuadraticForms((forms + forms.mT) / 2, max(taken, 1), like)


def _cholesky(matrices: Tensor) -> Tensor:
    """Factorise (N, k, k, B) in plain operations, which export to ONNX and give NaN only to a row that holds NaN."""
    floor = torch.diagonal(matrices, dim1=1, dim2=2).mT.abs() * (8 * torch.finfo(matrices.dtype).eps)
    columns = []
    for k in range(matrices.shape[1]):
        column = matrices[:, 0] / root(torch.maximum(matrices[:, 0, :1], floor[:, k : k + 1]))
        columns.append(torch.nn.functional.pad(column, (0, 0, k, 0)))
        matrices = matrices[:, 1:, 1:] - column[:, 1:, None] * column[:, None, 1:]
    return torch.stack(columns, dim=2)


_BLOCKS = 4
"""The products of a vector's entries are formed in this many parts, which keeps each part nearer the cache."""


class QuadraticForms:
    """xᵀMx for symmetric `matrices` (P, D, D) that are diagonal beyond their first `dense` rows and columns.

    The dense part is written on the products x_i x_(i+k mod dense) for k ≤ dense/2, which halves its cost.
    """

    def __init__(self, matrices: Tensor, dense: int, like: Tensor) -> None:
        first, shift = torch.arange(dense)[:, None], torch.arange(dense // 2 + 1)
        counted_twice = (2 * shift) % dense == 0
        folded = matrices[:, first, (first + shift) % dense] * (2 - counted_twice.long())
        self._dense, self._width, self._shifts = dense, matrices.shape[-1], -(-len(shift) // _BLOCKS)
        parts = [block.flatten(1) for block in folded.split(self._shifts, dim=2)]
        parts.append(matrices.diagonal(dim1=1, dim2=2)[:, dense:])
        *self._blocks, self._diagonal = (part.to(like.dtype).contiguous().to(like.device) for part in parts)
        self.cost = self._blocks[0].shape[1]
        """How many numbers are held at once for each vector."""

    def __call__(self, columns: Tensor) -> Tensor:
        """Map (D or more, B) to (P, B)."""
        x = columns[: self._dense]
        shifted = torch.cat([x, x[: self._dense // 2]]).unfold(0, self._dense // 2 + 1, 1).mT
        parts = zip(self._blocks, shifted.split(self._shifts, dim=1), strict=True)
        terms = [block @ (part * x[:, None]).flatten(0, 1) for block, part in parts]
        if self._dense < self._width:
            terms.append(self._diagonal @ columns[self._dense : self._width].square())
        return sum(terms[1:], terms[0])
