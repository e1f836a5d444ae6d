"""The record of where a model's head is and how its output comes from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import torch
from torch import Tensor, nn

from ..base.internals import named_tensor
from ..base.nested import Path
from ..data.conversion import InputOptions
from .hooks import FeatureHook, Padding
from .operations import ORDINARY, Layer
from .outputs import Slot


class Part(NamedTuple):
    """A layer of a head. Several are added up, or else each gives some of the outputs."""

    layer: Layer
    units: tuple[int, ...] | None = None
    """The layer's unit behind each of its outputs, unless they are all of them in order."""
    columns: tuple[int, ...] | None = None
    """Which outputs those are, unless it has a share in all."""
    slice: int = 0
    """Its matrix in a batched weight."""

    def select(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the rows of its units in float64, with the bias as the last column."""
        parts = [weight, *([] if bias is None else [bias[:, None]])]
        kept = (part.detach() if self.units is None else part.detach()[list(self.units)] for part in parts)
        return torch.cat([part.flatten(1).cpu() for part in kept], dim=1).double()


@dataclass(frozen=True)
class Head:
    """What the head search found."""

    parts: tuple[Part, ...]
    path: Path
    """Where the main tensor is inside the model's output."""
    ndim: int = 0
    """The number of axes of that tensor, with those that are `arranged` as one."""
    axis: int | None = None
    """Its axis of classes; see `Layout`."""
    outputs: int = 0
    """C, the length of that axis."""
    arranged: tuple[int, ...] = ()
    slot: Slot | None = None
    scale: tuple[float, ...] | None = None
    """Each output's factor relative to the others, unless they are equal. A common factor is part of φ."""
    link: str | None = None
    """The softmax or sigmoid that the model applies itself."""
    plain: bool = False
    """Whether the model returned the head's own output on the first rows."""
    shifted: bool = False
    """Whether something was added to it."""
    input_options: InputOptions = InputOptions()  # noqa: RUF009
    hooks: tuple[FeatureHook, ...] = ()
    """The earlier layers that novelty reads, in the order of the pass."""
    padding: Padding | None = None
    sequence_first: bool = False
    """Whether the output's first axis is that of the positions, and its second that of the batch."""
    stored: Annotated[Tensor, "C D"] | None = field(default=None, compare=False)
    """`theta`, unless that is simply one layer of the model. Every pass is compared with it."""
    traced_routes: tuple[str, ...] = ()
    """Only while a graph is traced, when no value can be read: the route of each part on the example."""

    @property
    def name(self) -> str:
        """The names of its layers."""
        return (", " if self.is_joined else " + ").join(part.layer.name for part in self.parts)

    @property
    def layers(self) -> list[Layer]:
        """Those of its parts."""
        return [part.layer for part in self.parts]

    @property
    def is_joined(self) -> bool:
        """Whether each layer gives some of the outputs."""
        return self.parts[0].columns is not None

    @property
    def is_one_layer(self) -> bool:
        """Whether its weights are those of one linear layer or convolution of the model."""
        return len(self.parts) == 1 and self.parts[0].layer.kind == ORDINARY and not self.parts[0].layer.marks

    @property
    def is_whole_layer(self) -> bool:
        """Whether its outputs are all the units of one layer, in order and with one common factor."""
        return len(self.parts) == 1 and not self.parts[0].units and not self.scale

    @property
    def has_bias(self) -> bool:
        """Whether the last column of `theta` is a bias."""
        return self.parts[-1].layer.bias is not None

    @property
    def position_axes(self) -> int:
        """The number of the output's axes other than that of the classes."""
        return self.ndim - (self.axis is not None)

    @property
    def batch_axis(self) -> int:
        """The output's axis of examples."""
        return int(self.sequence_first)

    def width(self, model: nn.Module) -> int:
        """Return D, the length of φ."""
        return self.tensors(model)[0][0].numel() + self.has_bias if self.stored is None else self.stored.shape[1]

    def tensors(self, model: nn.Module) -> list[Tensor]:
        """Return the weight and any bias, unless they are `stored`."""
        names = self.parts[0].layer[:2] if self.stored is None else ()
        return [named_tensor(model, name) for name in names if name is not None]

    def theta(self, model: nn.Module) -> Tensor:
        """Return (C, D) in float64: the weights that the posterior is over."""
        return self.parts[0].select(*self.tensors(model)) if self.stored is None else self.stored.clone()

    def assembled(self, parts: Sequence[Tensor]) -> Tensor:
        """Arrange the results of `Part.select` as `theta` is arranged."""
        if not self.is_joined:
            return torch.cat(list(parts), dim=1)
        return torch.cat(list(parts))[torch.tensor([c for part in self.parts for c in part.columns or ()]).argsort()]

    def scale_vector(self) -> Tensor:
        """Return (C,) in float64."""
        return torch.tensor(self.scale or [1.0] * self.outputs, dtype=torch.float64)
