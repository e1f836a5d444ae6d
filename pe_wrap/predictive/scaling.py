"""What calibration does to the members' outputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from ..tasks import Draws


@dataclass(frozen=True)
class Scaling:
    """Outputs become (μ + spread · deviation) / temperature + bias."""

    spread: float = 1.0
    temperature: float = 1.0
    bias: Tensor | None = None
    """(C,)."""

    def __call__(self, draws: Draws) -> Draws:
        """Scale the draws of `predict`, of `sample` or of a calibration's search."""
        mean = draws.mean / self.temperature
        mean = mean if self.bias is None else mean + self.bias.to(mean)
        return draws._replace(mean=mean, factor=self.spread / self.temperature)

    def to(self, like: Tensor) -> Scaling:
        """Return it in the type and on the device of `like`."""
        return self if self.bias is None else replace(self, bias=self.bias.to(like.dtype).to(like.device))
