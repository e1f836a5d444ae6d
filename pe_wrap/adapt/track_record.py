"""How the earlier calls of `adapt` have held up. N members, B rows, C outputs, D features.

Cross-validation cannot see that a stream moves on. But each call's rows are a fair test of the calls before, so they
choose how much of the older changes to keep, how much of a new one to apply, and how sure to be.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from ..base.rows import sampled
from ..calibration.records import Calibration, Scaling
from ..laplace import Draws, Likelihood

_KEPT = torch.tensor([0.0, 0.5, 0.8, 1.0], dtype=torch.float64)
_APPLIED = torch.tensor([0.0, 0.15, 0.3, 0.5, 0.75, 1.0], dtype=torch.float64)
_LOG_SCALES = torch.arange(-10, 13, dtype=torch.float64) / 6
"""The candidates for the temperature, or for a regression's error, over the `TrackRecord.unit`."""
DECAY = 0.8
_ENTRIES = 2**17
"""About the most outputs, of all members together, by which one candidate is judged."""
_DEPENDENCE = 2.0
"""What losses are divided by before they weigh the candidates, as in `fit_changes`."""


class Trial(NamedTuple):
    """Some rows, to judge outputs for them by."""

    likelihood: Likelihood
    weights: Tensor
    scaling: Scaling
    targets: Tensor

    def losses(self, mean: Tensor, unit: Tensor) -> Tensor:
        """Return the NLL of (N, B, C) outputs at each of the scales, summed over the rows."""
        some = sampled(len(self.targets), max(100, _ENTRIES // mean[:, 0].numel()))
        mean, targets = self.scaling(Draws(mean[:, some], mean[:, some])).mean, self.targets[some]
        scales = (_LOG_SCALES.exp()[:, None] * unit)[:, None]
        if self.likelihood.discrete:
            logits = (mean[:, None] * (self.scaling.temperature / scales)).flatten(1, 2).float()
            terms = self.likelihood.nll(Draws(logits, logits).plain(), self.weights, targets.repeat(len(scales), 1))
        else:
            errors = self.likelihood.output(Draws(mean, mean), self.weights) - targets
            terms = (errors / scales).square() / 2 + scales.log()
        return terms.view(len(scales), -1).nansum(1).double() * len(self.targets) / len(targets)

    def unit(self, mean: Tensor) -> Tensor:
        """Return the temperature, or each output's root mean squared error."""
        if self.likelihood.discrete:
            return torch.tensor([self.scaling.temperature], dtype=torch.float64)
        outputs = self.likelihood.output(self.scaling(Draws(mean, mean)), self.weights)
        return (outputs - self.targets).square().nanmean(0).sqrt().nan_to_num(1.0).clamp(min=1e-30)


class Choice(NamedTuple):
    """The mean of each candidate value, weighted by how well it has done."""

    kept: float
    applied: float
    log_scale: float

    @classmethod
    def of(cls, losses: Tensor) -> Choice:
        """Half the prior lies on keeping and applying everything."""
        prior = torch.ones(len(_KEPT), len(_APPLIED), 1, dtype=torch.float64)
        prior[-1, -1] = prior.numel()
        weights = (prior.log() - losses / _DEPENDENCE).flatten().softmax(0)
        return cls(*(weights @ torch.cartesian_prod(_KEPT, _APPLIED, _LOG_SCALES)).tolist())


@dataclass(frozen=True)
class TrackRecord:
    """The sums in it fall by `DECAY` with each call."""

    latest: tuple[Annotated[Tensor, "C ?"], ...]
    """Each head's change as the latest call fitted it."""
    applied: float
    """The share of that which the heads got."""
    unit: Annotated[Tensor, "?"]
    """See `Trial.unit`, at the first call."""
    losses: Annotated[Tensor, "? ? ?"]
    """The NLL of the next call's rows: by the share that is kept, the share that is applied, and the scale."""
    errors: float = 0.0
    rows: float = 0.0
    """The sum of the errors on the next call's rows, and their number."""

    @classmethod
    def first(cls, latest: tuple[Tensor, ...], unit: Tensor) -> TrackRecord:
        """Begin with a change that is applied in full."""
        return cls(latest, 1.0, unit, unit.new_zeros(len(_KEPT), len(_APPLIED), len(_LOG_SCALES)))

    def tested(self, trial: Trial, trained: Tensor, older: Tensor, latest: Tensor, error: float) -> TrackRecord:
        """Take in new rows: the (N, B, C) outputs as `trained`, what each part of the change adds, and the `error`."""
        means = (trained + kept * older + applied * latest for kept in _KEPT for applied in _APPLIED)
        losses, rows = torch.stack([trial.losses(mean, self.unit) for mean in means]), len(trial.targets)
        return replace(
            self,
            losses=DECAY * self.losses + losses.view_as(self.losses),
            errors=DECAY * self.errors + error * rows,
            rows=DECAY * self.rows + rows,
        )

    def cross_validated(self, trial: Trial, start: Tensor, step: Tensor) -> Tensor:
        """Return the `losses` of one more call, from the (N, B, C) out-of-fold `step` of a new change."""
        losses = torch.stack([trial.losses(start + applied * step, self.unit) for applied in _APPLIED])
        return losses.expand_as(self.losses)

    def rescaled(self, calibration: Calibration, chosen: Choice, alone: Choice) -> Calibration:
        """Move a calibration from the scale that the latest rows `alone` call for to the `chosen` one."""
        scaling, noise = calibration.scaling, calibration.noise
        if noise is not None:
            factor = float(torch.tensor(chosen.log_scale - alone.log_scale).exp())
            scaling, noise = (
                replace(scaling, spread=factor * scaling.spread),
                replace(noise, level=factor**2 * noise.level),
            )
            return replace(calibration, scaling=scaling, noise=noise)
        temperature = float(self.unit * torch.tensor(chosen.log_scale).exp())
        bias = None if scaling.bias is None else scaling.bias * scaling.temperature / temperature
        return replace(calibration, scaling=replace(scaling, temperature=temperature, bias=bias))
