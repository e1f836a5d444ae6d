"""How far the features of all layers, as they are, lie from those of the predicted class."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .base import Widths
from .clusters import Clusters


class Layers(Clusters):
    name = "feature_distance"
    relative = "between_classes"

    @classmethod
    def view(cls, widths: Sequence[Widths], like: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda layers: layers
