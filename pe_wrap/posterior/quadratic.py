"""Many quadratic forms of the same vectors, as a few large matrix products."""

import torch
from torch import Tensor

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
