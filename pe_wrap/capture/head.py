"""The record of where a model's head is and how its output comes from it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..data.conversion import Feeding
from .outputs import Path
from .padding import Padding
from .survey import Layer
from .taps import Tap


@dataclass(frozen=True)
class Head:
    """What the probe found. It holds only plain values, so that it can be saved as JSON."""

    layer: Layer
    path: Path
    """Where the main tensor is inside the model's output."""
    ndim: int
    """The number of axes of that tensor."""
    axis: int | None
    """Its axis of classes; see `Layout`."""
    outputs: int
    """C, the length of that axis."""
    units: tuple[int, ...] | None = None
    """The head's unit behind each output, unless they are all of them in order."""
    scale: tuple[float, ...] | None = None
    """Each output's factor relative to the others, unless they are equal. A common factor is part of φ."""
    link: str | None = None
    """The softmax or sigmoid that the model applies itself."""
    plain: bool = False
    """Whether the model returned the head's own output on the probe."""
    shifted: bool = False
    """Whether something was added to it."""
    feeding: Feeding = Feeding()  # noqa: RUF009
    taps: tuple[Tap, ...] = ()
    """The earlier layers that novelty reads, in the order of the pass."""
    padding: Padding | None = None

    @property
    def position_axes(self) -> int:
        """The number of the output's axes other than that of the classes."""
        return self.ndim - (self.axis is not None)

    def width(self, model: nn.Module) -> int:
        """Return D, the length of φ."""
        return named_tensor(model, self.layer.weight)[0].numel() + (self.layer.bias is not None)

    def tensors(self, model: nn.Module) -> list[Tensor]:
        """Return the weight, and the bias if there is one."""
        return [named_tensor(model, name) for name in self.layer if name is not None]

    def theta(self, model: nn.Module) -> Tensor:
        """Return (C, D) in float64: the weights that the posterior is over, with the bias as the last column."""
        return self.select(*self.tensors(model))

    def select(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Arrange a weight and a bias of the head's shapes as `theta` is arranged."""
        parts = [weight.flatten(1), *([] if bias is None else [bias[:, None]])]
        joined = torch.cat([part.detach().cpu().double() for part in parts], dim=1)
        return joined if self.units is None else joined[list(self.units)]

    def scale_vector(self) -> Tensor:
        """Return (C,) in float64."""
        return torch.tensor(self.scale or [1.0] * self.outputs, dtype=torch.float64)


def named_tensor(model: nn.Module, name: str) -> Tensor:
    """Return the parameter or buffer called `name`."""
    *owners, leaf = name.split(".")
    for owner in owners:
        model = model._modules[owner]  # type: ignore[assignment]
    return model._parameters[leaf] if leaf in model._parameters else model._buffers[leaf]  # type: ignore[return-value]
