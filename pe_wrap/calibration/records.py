"""What calibration has chosen, and what that does to the members' outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from ..laplace import Draws, Noise
from ..ood.curves import Curve
from ..ood.detector import Detector


class Pooling(NamedTuple):
    """Draws members of unequal skill together.

    With z = μ / temperatures and z̄ = Σ weights · z, a member's mean becomes z̄ + shrinks · (z − z̄).
    """

    temperatures: Annotated[Tensor, "N"]
    """Each member's own, as a factor on the common one."""
    shrinks: Annotated[Tensor, "N"]
    weights: Annotated[Tensor, "N"]

    def __call__(self, mean: Tensor) -> Tensor:
        """Pool (N, B, C) outputs, or any others if its own tensors have been shaped to broadcast with them."""
        temperatures, shrinks, weights = (own[:, None, None] if own.ndim == 1 else own for own in self)
        scaled = mean.clamp(min=-1e30) / temperatures  # The clamp keeps a logit of −∞ from giving ∞ − ∞.
        return torch.lerp((scaled * weights).sum(0), scaled, shrinks)


@dataclass(frozen=True)
class Scaling:
    """Outputs become (pooled μ + spread · deviation / the member's own temperature) / temperature + bias."""

    spread: float = 1.0
    temperature: float = 1.0
    bias: Annotated[Tensor, "C"] | None = None
    pooling: Pooling | None = None

    @property
    def factors(self) -> Tensor:
        """(N,) or (1,): what the deviations are multiplied by."""
        own = self.pooling.temperatures if self.pooling else torch.ones(1, dtype=torch.float64)
        return self.spread / self.temperature / own

    def __call__(self, draws: Draws) -> Draws:
        """Scale all members' draws."""
        return Scaler([self], draws.mean)(draws)

    def shifted(self, step: Tensor) -> Scaling:
        """Add to the bias."""
        return replace(self, bias=step if self.bias is None else self.bias + step)

    def own_temperature(self, member: int) -> float:
        """Return all that a member's outputs are divided by."""
        return self.temperature * (float(self.pooling.temperatures[member]) if self.pooling else 1)

    def of_members(self, members: Sequence[int]) -> Scaling:
        """Leave out the others, which must have no weight."""
        return replace(self, pooling=self.pooling and Pooling(*(own[list(members)] for own in self.pooling)))


class Scaler:
    """Applies scalings in the type and on the device of `like`. With several, draws get an axis after the members'."""

    def __init__(self, scalings: Sequence[Scaling], like: Tensor) -> None:
        def stacked(values: Sequence[Tensor], axis: int) -> Tensor:
            return torch.stack(torch.broadcast_tensors(*values), axis).squeeze(axis).to(like.dtype).to(like.device)

        one = torch.ones(1, dtype=torch.float64)
        poolings = [own.pooling or Pooling(one, one, 0 * one) for own in scalings]
        self._several = len(scalings) > 1
        self._factors = stacked([own.factors for own in scalings], 1)[..., None, None, None]
        self._inverses = stacked([one[None] / own.temperature for own in scalings], 0)
        self._biases = stacked([(0 * one if own.bias is None else own.bias)[None] for own in scalings], 0)
        self._pooling = None
        if any(own.pooling for own in scalings):
            self._pooling = Pooling(*(stacked(column, 1)[..., None, None] for column in zip(*poolings, strict=True)))

    def __call__(self, draws: Draws) -> Draws:
        if self._several:
            draws = Draws(*(own.unsqueeze(1) if isinstance(own, Tensor) else own for own in draws))  # type: ignore[arg-type]
        mean = self._pooling(draws.mean) if self._pooling else draws.mean
        return draws._replace(mean=torch.addcmul(self._biases, mean, self._inverses), factor=self._factors)


@dataclass(frozen=True)
class Doubt:
    """How a row's distance from the data becomes a `RowDoubt`."""

    curves: Mapping[str, Curve]
    """See `ood.distance`."""
    slope: float
    shares: Annotated[Tensor, "?"]
    """Those of the columns of `probs`, or one for all of them."""


@dataclass(frozen=True)
class CalibrationOptions:
    """What the user asked of a calibration, which holds when it is done again."""

    nll_slack: float | None = None
    class_bias: bool = True
    usual_shares: bool = False
    """Whether the held-out rows are known to have the training rows' shares of the classes."""
    left_out: tuple[int, ...] = ()
    """The classes that they lack, though the training rows had too many of them for that to be chance."""
    signal_weights: Mapping[str, float] = field(default_factory=dict)
    """Those that foreign rows have set."""


@dataclass(frozen=True)
class Calibration:
    """How the posteriors are used. The defaults leave them as fitted."""

    noise: Noise | None
    prior_factor: float = 1.0
    """Multiplies each prior precision that the evidence chose."""
    scaling: Scaling = field(default_factory=Scaling)
    wide: Scaling = field(default_factory=Scaling)
    """The scaling behind novelty's epistemic signal."""
    detector: Detector | None = None
    options: CalibrationOptions = field(default_factory=CalibrationOptions)
    labelled: bool = False
    """Whether targets had a say in the predictions."""
    columns: int = 0
    """The width of the held-out inputs, or 0 if they were no table."""
    doubt: Doubt | None = None
    """How uncertainty grows with distance from the data."""

    def of_members(self, members: Sequence[int]) -> Calibration:
        """Leave out the others, which must have no weight."""
        return replace(self, scaling=self.scaling.of_members(members))
