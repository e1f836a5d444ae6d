"""The signal in files of format version 1: a Mahalanobis distance of the head's features, over their capped ‖φ‖²."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.stacking import stack
from .base import Scorer, Shown, Signal, Widths
from .clusters import plus_squared_norm


@dataclass(frozen=True)
class Distance(Signal):
    whitening: Tensor
    """(D, D)."""
    centres: Tensor
    """(G, D)."""
    cap: Tensor
    """()."""

    @classmethod
    def scorer(cls, members: Sequence[Distance], widths: Sequence[Widths], like: Tensor) -> Scorer:
        means = [c.centres.mean(0, keepdim=True) for c in members]
        white = [(c.centres - mean) @ c.whitening for c, mean in zip(members, means, strict=True)]
        origins, whitening = stack(means, like), stack([c.whitening for c in members], like)
        centres, squares = stack([-2 * c.T for c in white], like), stack([c.square().sum(1)[None] for c in white], like)
        caps = stack([c.cap.view(1) for c in members], like)

        def score(shown: Shown) -> dict[str, Tensor]:
            points = torch.bmm(shown.phi - origins, whitening)
            squared = plus_squared_norm((torch.baddbmm(squares, points, centres) * shown.memberships).sum(-1), points)
            divisor = torch.minimum(shown.phi.square().sum(-1), caps)
            return {"distance": (squared.clamp(min=1e-2) / divisor.clamp(min=1e-30)).log()}

        return score
