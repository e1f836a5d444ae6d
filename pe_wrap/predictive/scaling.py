"""What calibration does to the members' outputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from ..tasks import Draws


@dataclass(frozen=True)
class Scaling:
    """Outputs become (μ + shift + spread · deviation) / temperature."""

    spread: float = 1.0
    temperature: float = 1.0
    shift: Tensor | None = None
    """(C,): the bias times the temperature. In this form it still cancels an offset when the temperature moves."""

    def __call__(self, draws: Draws) -> Draws:
        """Scale the draws of `predict`, of `sample` or of a calibration's search."""
        mean = draws.mean if self.shift is None else draws.mean + self.shift.to(draws.mean)
        return draws._replace(mean=mean / self.temperature, factor=self.spread / self.temperature)

    def to(self, like: Tensor) -> Scaling:
        """Return it in the type and on the device of `like`."""
        return self if self.shift is None else replace(self, shift=self.shift.to(like.dtype).to(like.device))
