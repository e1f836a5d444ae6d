"""What calibration does to the members' outputs."""

from dataclasses import dataclass

from ..tasks import Draws


@dataclass(frozen=True)
class Scaling:
    """Outputs become (μ + spread · deviation) / temperature."""

    spread: float = 1.0
    temperature: float = 1.0

    def __call__(self, draws: Draws) -> Draws:
        """Scale the draws of `predict`, of `sample` or of a calibration's search."""
        return draws._replace(mean=draws.mean / self.temperature, factor=self.spread / self.temperature)
