"""The noise of a regression's targets."""

from dataclasses import dataclass

from torch import Tensor

from .draws import Draws


@dataclass(frozen=True)
class Noise:
    """A variance for each output."""

    level: Tensor
    """(C,): the variance, or a factor on the variance that members predict."""

    def __call__(self, draws: Draws) -> Draws:
        """Give the draws their noise. Any that they have is what the members predict."""
        return draws._replace(
            noise=self.level.expand_as(draws.mean) if draws.noise is None else draws.noise * self.level
        )
