"""Gaussians with a mean for each predicted class and one covariance (Lee et al., 2018), which need only plain sums.

The classes are the member's own soft predictions, so no label is needed.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from ..base.stacking import stack
from ..base.sums import Shapes, Sums, add_squares
from .base import Scorer, Shown, Signal, Widths

_RIDGE = 1e-3
"""The share of a layer's mean variance that is added in each of its directions, given ample rows."""


@dataclass(frozen=True)
class Clusters(Signal):
    """One member's training rows in some view of its layers, which has V entries."""

    name: ClassVar[str]
    """What the log of the expected squared distance is called."""
    relative: ClassVar[str | None] = None
    """What that distance less the one under a single Gaussian is called (Ren et al., 2021), if it is wanted."""

    whitening: Tensor
    """(V, V)."""
    centres: Tensor
    """(G, V)."""
    shares: Tensor
    """(G,): the clusters' shares of the rows."""

    @staticmethod
    def kept(widths: Widths) -> Widths:
        """Return the widths of the layers in the view."""
        return widths

    @classmethod
    @abstractmethod
    def view(cls, widths: Sequence[Widths], like: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the map from (N, B, F) to (N, B, V)."""

    @classmethod
    def sum_shapes(cls, groups: int, widths: Widths) -> Shapes:
        """Return the shapes of its sums."""
        size = sum(cls.kept(widths))
        return {"squares": (size, size), "totals": (groups, size), "sizes": (groups,)}

    @staticmethod
    def add(sums: Sums, values: Tensor, memberships: Tensor) -> None:
        """Add rows, given as their (B, V) view and their (B, G) memberships."""
        add_squares(sums["squares"], values)
        sums["totals"].addmm_(memberships.T, values)
        sums["sizes"] += memberships.sum(0)

    @classmethod
    def from_sums(cls, sums: Sums, widths: Widths) -> Self:
        """Finish the sums. A class that is never predicted gets the overall mean as its centre."""
        rows, totals, sizes = sums["sizes"].sum(), sums["totals"], sums["sizes"][:, None]
        second, centres = sums["squares"] / rows, (totals + 1e-9 * totals.sum(0) / rows) / (sizes + 1e-9)
        within = second - (centres * sizes).T @ centres / rows
        # Each layer has its own ridge, so that their units do not matter. Few rows need more of it.
        ridge = _RIDGE * (1 + 10 * len(within) / rows)
        for variances, squares in zip(*(m.diagonal().split(cls.kept(widths)) for m in (within, second)), strict=True):
            variances += ridge * variances.mean().clamp(min=0) + 1e-9 * squares.mean() + 1e-30
        identity = torch.eye(len(within), dtype=within.dtype, device=within.device)
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(within), identity, upper=False).T
        return cls(whitening.cpu().contiguous(), centres.cpu(), (sizes[:, 0] / rows).cpu())

    @classmethod
    def scorer(cls, members: Sequence[Clusters], widths: Sequence[Widths], like: Tensor) -> Scorer:
        relative = cls.relative if len(members[0].shares) > 1 else None
        origins, squares, *maps = (
            stack(column, like) for column in zip(*(member._terms(bool(relative)) for member in members), strict=True)
        )
        view, joint, sizes = cls.view(widths, like), torch.cat(maps, dim=2), [one.shape[2] for one in maps]

        def score(shown: Shown) -> dict[str, Tensor]:
            points, products, *along = torch.bmm(view(shown.layers) - origins, joint).split_with_sizes(sizes, dim=2)
            rest = ((products + squares) * shown.memberships).sum(-1)
            # A typical squared distance is the number of active features, so the floor only hides rounding.
            found = {cls.name: plus_squared_norm(rest, points).clamp(min=1e-2).log()}
            return found | {relative: plus_squared_norm(rest, *along)} if relative else found

        return score

    def _terms(self, relative: bool) -> list[Tensor]:
        """Split ‖z − c‖² = ‖z‖² − 2 z·c + ‖c‖², for a whitened row z and centre c, so that one product serves all.

        Return the (1, V) origin, the (1, G) ‖c‖², and the maps from a centred row to z, to −2 z·c and to `_between`'s.
        """
        origin = self.shares[None] @ self.centres
        white = (self.centres - origin) @ self.whitening
        maps = [-2 * white.T, _between(white, self.shares)] if relative else [-2 * white.T]
        return [origin, white.square().sum(1)[None], self.whitening, *(self.whitening @ one for one in maps)]


def _between(centres: Tensor, shares: Tensor) -> Tensor:
    """Return A such that ‖zA‖² is ‖z‖² less the squared distance under one Gaussian, for whitened z and centres.

    The two distances differ only along the centres, so nothing large is subtracted.
    """
    _, deviations, directions = torch.linalg.svd(shares.sqrt()[:, None] * centres, full_matrices=False)
    return directions.T * (deviations / (1 + deviations.square()).sqrt())


def plus_squared_norm(terms: Tensor, values: Tensor) -> Tensor:
    """Add the squares along the last axis of `values` to `terms`, without storing them."""
    norms = torch.linalg.vector_norm(values, dim=-1)
    return torch.addcmul(terms, norms, norms)
