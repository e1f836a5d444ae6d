"""Real-valued outputs with Gaussian noise. The predictive is a mixture of Gaussians, so nothing is sampled."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.precision import with_float64
from ..base.rows import IGNORED, Layout
from ..base.sums import Shapes, Sums
from . import losses
from .base import Record, Task
from .draws import Draws, mix
from .held_out_noise import fit_noise
from .noise import Noise
from .targets import Targets, kept_rows, per_output
from .training_noise import add_residuals, noise_sum_shapes, shared_noise

INTERVAL = 0.9
"""The level whose coverage a report shows."""


class Regression(Task):
    name = "regression"
    likelihood = "regression"
    links = ()
    discrete = False
    reliability_axes = ("interval level", "coverage")
    loss_name = "mean squared error"

    def points(self, outputs: int, draws: int, seed: int) -> Tensor:
        return torch.ones(1, 1, dtype=torch.float64)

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
        mean, posterior = self.output(draws, weights), draws.variance()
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
        variance = draws.variance() + draws.noise
        logs = -((draws.mean - targets).square() / variance + (2 * math.pi * variance).log()) / 2
        return logs, torch.ones_like(targets)

    def log_epistemic(self, fields: dict[str, Tensor]) -> Tensor:
        """Average the logs, so that no output's unit matters."""
        return fields["epistemic"].clamp(min=torch.finfo(torch.float32).tiny).log().mean(-1)

    def training_loss(self, outputs: Tensor, targets: Tensor, weights: Tensor, class_dim: int | None) -> Tensor:
        targets = losses.matched(targets, outputs)
        return losses.regression_mean(F.mse_loss(outputs.to(targets), targets, reduction="none"), targets, weights)

    def row_metrics(self, draws: Draws, weights: Tensor, fields: dict[str, Tensor], targets: Tensor) -> Record:
        assert draws.noise is not None
        return {
            "nll": self.nll(draws, weights, targets).mean(1),
            "loss": (fields["mean"] - targets).square(),
            "confidence": -fields["total"],
            "below": mix(torch.special.ndtr((targets - draws.mean) / (draws.variance() + draws.noise).sqrt()), weights),
        }

    def metrics(self, record: Record) -> dict[str, float]:
        inside = (record["below"] - 0.5).abs() <= INTERVAL / 2
        loss, nll, coverage = (float(values.double().mean()) for values in (record["loss"], record["nll"], inside))
        return {"rmse": loss**0.5, "nll": nll, "coverage": coverage}

    def reliability(self, record: Record) -> tuple[Tensor, Tensor, None]:
        levels, needed = torch.linspace(0, 1, 21), (2 * record["below"].float() - 1).abs().sort().values
        return levels, torch.searchsorted(needed, levels, right=True) / len(needed), None

    def interval(self, fields: Mapping[str, Tensor], weights: Tensor, axis: int, level: float) -> tuple[Tensor, Tensor]:
        like, work = fields["mean"].movedim(axis, -1), with_float64(fields["mean"].device)
        weights = weights.to(work).double()
        means, variances = (fields[n].movedim(axis, -1).reshape(-1, len(weights)) for n in ("_means", "_variances"))

        def quantile(share: float) -> Tensor:
            parts = [
                _quantile(m.to(work).double(), v.to(work).double(), weights, share)
                for m, v in zip(means.split(2**15), variances.split(2**15), strict=True)
            ]
            return torch.cat(parts).to(like.dtype).to(like.device).view(like.shape).movedim(-1, axis)

        return quantile((1 - level) / 2), quantile((1 + level) / 2)

    def noise_sum_shapes(self, outputs: int, predicted: bool) -> Shapes:
        return {} if predicted else noise_sum_shapes(outputs)

    def add_noise_sums(self, sums: Sums, means: Tensor, targets: Tensor, weights: Tensor) -> None:
        add_residuals(sums, means, targets, weights)

    def training_noise(self, sums: Sums, rows: int, outputs: int, dtype: torch.dtype) -> Noise:
        return Noise(shared_noise(sums, rows, dtype) if sums else torch.ones(outputs, dtype=torch.float64))

    def held_out_noise(self, draws: Draws, weights: Tensor, targets: Tensor) -> tuple[float, Noise, Noise]:
        return fit_noise(self, draws, weights, targets)


def _quantile(means: Tensor, variances: Tensor, weights: Tensor, share: float) -> Tensor:
    """Return the quantile of Gaussian mixtures whose components lie along the last axis, by bisection."""
    deviations = variances.sqrt()
    own = means + deviations * torch.special.ndtri(means.new_tensor(share))
    low, high = own.amin(-1), own.amax(-1)
    for _ in range(50):
        middle = (low + high) / 2
        below = torch.special.ndtr((middle[..., None] - means) / deviations) @ weights < share
        low, high = torch.where(below, middle, low), torch.where(below, high, middle)
    return (low + high) / 2
