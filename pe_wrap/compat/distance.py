"""The one distance that format version 1 had. It cannot be converted without the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..base.rows import stack
from ..ood.density import FLOOR, Density, Distances, Growth, Widths
from ..ood.signals import Signal


@dataclass(frozen=True)
class CappedDensity(Density):
    """Clusters of φ. The signal is the squared distance over ‖φ‖², or over the cap if that is less."""

    joins_logits = False

    whitening: Annotated[Tensor, "D D"]
    centres: Annotated[Tensor, "G D"]
    cap: Annotated[Tensor, ""]
    widths: Widths = ()

    @classmethod
    def distances(cls, members: Sequence["CappedDensity"], like: Tensor) -> Distances:
        return _CappedDistances(members, like)

    def growing(self, rows: int) -> Growth:
        """Its sums are lost, so it stays as it is."""
        return lambda *_: self


class _CappedDistances(Distances):
    signals = (Signal("distance", weight=2.0),)

    def __init__(self, members: Sequence[CappedDensity], like: Tensor) -> None:
        self._origins = stack([own.centres.mean(0, keepdim=True) for own in members], like)
        self._whitening = stack([own.whitening for own in members], like)
        self._centres = (stack([own.centres for own in members], like) - self._origins) @ self._whitening
        self._caps = stack([own.cap.view(1, 1) for own in members], like)

    def __call__(
        self, phi: Tensor, earlier: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], memberships: Tensor
    ) -> Tensor:
        white = (phi - self._origins) @ self._whitening
        linear = self._centres.square().sum(2)[:, None] - 2 * white @ self._centres.mT
        squared = (linear * memberships).sum(2, keepdim=True) + white.square().sum(2, keepdim=True)
        divisor = torch.minimum(phi.square().sum(2, keepdim=True), self._caps)
        return (squared.clamp(min=FLOOR) / divisor.clamp(min=1e-30)).log()
