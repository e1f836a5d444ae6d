"""The distance in the earliest layer alone, which still sees what later ones have learnt to ignore."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .base import Widths
from .clusters import Clusters


class Early(Clusters):
    name = "early_layer"

    @staticmethod
    def kept(widths: Widths) -> Widths:
        return widths[:1]

    @classmethod
    def view(cls, widths: Sequence[Widths], like: Tensor) -> Callable[[Tensor], Tensor]:
        # A narrower member's whitening is padded with zeros, which drop what is left of its next layer.
        widest = max(own[0] for own in widths)
        return lambda layers: layers[..., :widest]
