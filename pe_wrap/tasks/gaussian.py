"""Real-valued outputs with Gaussian noise. The predictive is a mixture of Gaussians, so nothing is sampled."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..capture.features import Layout
from .base import IGNORED, Draws, Targets, Task, kept_rows, mix, per_output


class Regression(Task):
    name = "regression"
    likelihood = "regression"
    links = ()

    def read_targets(self, targets: Tensor, layout: Layout, outputs: int, guessed: bool) -> Targets:
        values = per_output(targets, layout, outputs).double()
        if not values.isfinite().all():
            raise ValueError("the targets hold NaN or infinity. Drop those rows")
        # For a whole row, −100 is a value like any other. Among tokens or pixels it marks padding.
        return Targets(values, kept_rows((values == IGNORED).all(1)) if len(layout.positions) > 1 else None)

    def hessian(self, mean: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Take the noise as 1 unless the member predicts it. The sums are rescaled once it is known."""
        return (torch.ones_like(mean) if variance is None else 1 / variance), None

    def losses(self, mean: Tensor, variance: Tensor | None, targets: Tensor) -> Tensor:
        return (mean - targets).square() * self.hessian(mean, variance)[0] / 2

    def summarise(self, draws: Draws, weights: Tensor) -> dict[str, Tensor]:
        assert draws.noise is not None
        mean, posterior = self.output(draws, weights), draws.offsets[..., 0].square()
        epistemic, aleatoric = mix(posterior + (draws.mean - mean).square(), weights), mix(draws.noise, weights)
        aleatoric = torch.where(mean.isnan(), mean, aleatoric)
        return {
            "mean": mean,
            "total": aleatoric + epistemic,
            "aleatoric": aleatoric,
            "epistemic": epistemic,
            "_means": draws.mean.movedim(0, -1).flatten(1),
            "_variances": (posterior + draws.noise).movedim(0, -1).flatten(1),
        }

    def output(self, draws: Draws, weights: Tensor) -> Tensor:
        return mix(draws.mean, weights)

    def log_terms(self, draws: Draws, targets: Tensor) -> tuple[Tensor, Tensor]:
        assert draws.noise is not None
        variance = draws.offsets[..., 0].square() + draws.noise
        logs = -((draws.mean - targets).square() / variance + (2 * math.pi * variance).log()) / 2
        return logs, torch.ones_like(targets)

    def log_epistemic(self, fields: dict[str, Tensor]) -> Tensor:
        """Average the logs, so that no output's unit matters."""
        return fields["epistemic"].clamp(min=torch.finfo(torch.float32).tiny).log().mean(-1)


def mixture_quantile(means: Tensor, variances: Tensor, weights: Tensor, share: float) -> Tensor:
    """Return the quantile of Gaussian mixtures whose components lie along the last axis, by bisection."""
    deviations = variances.sqrt()
    own = means + deviations * torch.special.ndtri(means.new_tensor(share))
    low, high = own.amin(-1), own.amax(-1)
    for _ in range(50):
        middle = (low + high) / 2
        below = torch.special.ndtr((middle[..., None] - means) / deviations) @ weights < share
        low, high = torch.where(below, middle, low), torch.where(below, high, middle)
    return (low + high) / 2
