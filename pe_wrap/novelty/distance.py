"""How far a row's features lie from those of the training rows of its predicted class.

This is a Mahalanobis distance (Lee et al., 2018) with two changes. Classes are the member's own soft predictions, so
no label is needed. And it is divided by ‖φ‖², because a ReLU network answers a foreign input with weak features that
lie close to every class. The divisor is capped, so that unusually strong features still count as far.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.stacking import stack
from ..base.sums import Shapes, Sums
from .base import Scorer, Signal

_RIDGE = 0.01
"""The share of the mean variance that is added in every direction."""
_CAP = 4.0
"""The largest divisor, in training means of ‖φ‖²."""


@dataclass(frozen=True)
class Distance(Signal):
    """One member's training features, as G Gaussians with a shared covariance."""

    whitening: Tensor
    """(D, D)."""
    centres: Tensor
    """(G, D)."""
    cap: Tensor
    """()."""

    @staticmethod
    def sum_shapes(groups: int, width: int) -> Shapes:
        return {"cluster_sums": (groups, width), "cluster_sizes": (groups,)}

    @staticmethod
    def add(sums: Sums, phi: Tensor, memberships: Tensor) -> None:
        sums["cluster_sums"].addmm_(memberships.T, phi)
        sums["cluster_sizes"] += memberships.sum(0)

    @classmethod
    def from_sums(cls, sums: Sums, rows: int) -> Distance:
        """Estimate the clusters. A class that is never predicted gets the overall mean as its centre."""
        second, totals, sizes = sums["inputs"] / rows, sums["cluster_sums"], sums["cluster_sizes"][:, None]
        centres = (totals + 1e-9 * totals.sum(0) / rows) / (sizes + 1e-9)
        within = second - (centres * sizes).T @ centres / rows
        floor = 1e-9 * second.diagonal().mean() + 1e-30
        within.diagonal().add_(_RIDGE * within.diagonal().mean().clamp(min=0) + floor)
        identity = torch.eye(len(within), dtype=within.dtype, device=within.device)
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(within), identity, upper=False).T
        return cls(whitening.cpu().contiguous(), centres.cpu(), (_CAP * second.trace()).cpu())

    @classmethod
    def scorer(cls, members: Sequence[Distance], like: Tensor) -> Scorer:
        return _Distances(members, like)


class _Distances:
    """The clusters of all members, in the type and on the device of `like`."""

    def __init__(self, clusters: Sequence[Distance], like: Tensor) -> None:
        origins = [c.centres.mean(0, keepdim=True) for c in clusters]
        centres = [(c.centres - origin) @ c.whitening for c, origin in zip(clusters, origins, strict=True)]
        self._origins, self._centres = stack(origins, like), stack([-2 * c.T for c in centres], like)
        self._squares = stack([c.square().sum(1)[None] for c in centres], like)
        self._whitening = stack([c.whitening for c in clusters], like)
        self._caps = stack([c.cap.view(1) for c in clusters], like)

    def __call__(self, phi: Tensor, memberships: Tensor) -> Tensor:
        """Map (N, B, D) and (N, B, G) to the logs (N, B) of the expected squared distance over ‖φ‖²."""
        white = torch.bmm(phi - self._origins, self._whitening)
        squared = _squared_norm(white) + (torch.baddbmm(self._squares, white, self._centres) * memberships).sum(-1)
        divisor = torch.minimum(_squared_norm(phi), self._caps)
        # A typical squared distance is the number of active features, so the floor only hides rounding.
        return (squared.clamp(min=1e-2) / divisor.clamp(min=1e-30)).log()


def _squared_norm(values: Tensor) -> Tensor:
    """Sum the squares along the last axis without storing them."""
    return torch.linalg.vector_norm(values, dim=-1).square()
