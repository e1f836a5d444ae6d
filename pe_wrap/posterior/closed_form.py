"""A laplace-torch backend that needs no autodiff, because a linear head's Jacobian is I ⊗ φᵀ.

Only `laplace_torch` imports this module, once it has imported laplace-torch quietly.
"""

from __future__ import annotations

from typing import Any

import torch
from laplace.curvature import GGNInterface
from laplace.utils import Kron
from torch import Tensor

Hessian = tuple[Tensor, Tensor | None]
"""Λ = diag(d) − uuᵀ for each row, as d and u."""


class ClosedForm(GGNInterface):
    """The generalised Gauss-Newton matrix of a linear layer without bias, from features `x` of shape (B, D).

    `hessian` gives Λ at the model's real outputs, which steps after the head may have shifted. Without it, Λ comes
    from the layer's own outputs, as in any other backend.
    """

    def kron(self, x: Any, y: Tensor, N: int, hessian: Hessian | None = None, **kwargs: Any) -> tuple[Tensor, Kron]:  # type: ignore[override]
        loss, (d, u) = self._terms(x, y, hessian)
        outputs = x.new_zeros(d.shape[1], d.shape[1]) if u is None else -u.T @ u
        outputs.diagonal().add_(d.sum(0))
        return loss, Kron([[outputs, (x.T @ x).div_(N)]])  # type: ignore[list-item]

    def diag(self, x: Any, y: Tensor, hessian: Hessian | None = None, **kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        loss, (d, u) = self._terms(x, y, hessian)
        return loss, ((d if u is None else d - u.square()).T @ x.square()).flatten()

    def full(self, x: Any, y: Tensor, hessian: Hessian | None = None, **kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        loss, (d, u) = self._terms(x, y, hessian)
        outputs, width = d.shape[1], x.shape[1]
        blocks = x.new_zeros(outputs, width, outputs, width)
        for c in range(outputs):
            blocks[c, :, c] = (x * (d[:, c] if u is None else d[:, c] - u[:, c].square())[:, None]).T @ x
            for other in range(c) if u is not None else ():
                assert u is not None
                blocks[c, :, other] = blocks[other, :, c] = (x * (-u[:, c] * u[:, other])[:, None]).T @ x
        return loss, blocks.view(outputs * width, -1)

    def _terms(self, x: Tensor, y: Tensor, hessian: Hessian | None) -> tuple[Tensor, Hessian]:
        if hessian is not None:
            return x.new_zeros(()), hessian
        with torch.no_grad():
            outputs = self.model(x)
            loss = self.factor * self._loss(outputs, y)
        if str(self.likelihood) == "classification":
            return loss, (outputs.softmax(-1),) * 2
        matrices = self.likelihood.output_hessian(outputs, y)
        return loss, (torch.ones_like(outputs) if matrices is None else matrices.diagonal(dim1=-2, dim2=-1), None)
