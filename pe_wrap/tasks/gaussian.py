"""Real-valued outputs with noise. The predictive is a mixture in closed form, so nothing is sampled."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.precision import with_float64
from ..base.rows import IGNORED, Layout
from ..base.sums import Shapes, Sums
from . import errors, losses
from .base import Mean, Record, Task
from .draws import Draws, mix
from .held_out_noise import fit_noise
from .noise import Noise, Setting
from .targets import Targets, per_output
from .training_noise import add_residuals, noise_sum_shapes, shared_noise

INTERVAL = 0.9
"""The level whose coverage a report shows."""
NO_NOISE = "This ensemble has seen no targets, so its noise is unknown. Call calibrate on rows with targets."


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
        if values.isinf().any():
            raise ValueError("the targets hold infinity. Drop those rows, or mark a missing target with NaN")
        # For a whole row, −100 is a value like any other. Among tokens or pixels it marks padding.
        return Targets(values, (values == IGNORED).all(1) & (len(layout.positions) > 1) | values.isnan().all(1))

    def hessian(self, mean: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Take the noise as 1 unless the member predicts it. The sums are rescaled once it is known."""
        return (torch.ones_like(mean) if variance is None else 1 / variance), None

    def losses(self, mean: Tensor, variance: Tensor | None, targets: Tensor) -> Tensor:
        return (mean - targets).square() * self.hessian(mean, variance)[0] / 2

    def summarise(self, draws: Draws, weights: Tensor) -> dict[str, Tensor]:
        mean, posterior = self.output(draws, weights), draws.variance()
        epistemic = mix(posterior + (draws.mean - mean).square(), weights)
        if draws.noise is None:
            return {"mean": mean, "epistemic": epistemic}
        aleatoric = torch.where(mean.isnan(), mean, mix(draws.noise, weights))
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
        variance, squares = _variance(draws), torch.where(targets.isnan(), 0, draws.mean - targets).square()
        logs = errors.log_density(squares / variance, draws.tails) - variance.log() / 2
        return logs, (~targets.isnan()).to(logs.dtype)

    def log_epistemic(self, fields: dict[str, Tensor]) -> Tensor:
        """Average the logs, so that no output's unit matters."""
        return fields["epistemic"].clamp(min=torch.finfo(torch.float32).tiny).log().mean(-1)

    def training_loss(self, outputs: Tensor, targets: Tensor, weights: Tensor, class_dim: int | None) -> Tensor:
        targets = losses.matched(targets, outputs)
        return losses.regression_mean(
            F.mse_loss(outputs.to(targets), targets.nan_to_num(), reduction="none"), targets, weights
        )

    def row_metrics(self, draws: Draws, weights: Tensor, fields: dict[str, Tensor], targets: Tensor) -> Record:
        return {
            "nll": self.nll(draws, weights, targets),
            "loss": (fields["mean"] - targets).square(),
            "confidence": -fields["total"],
            "below": mix(errors.share_below((targets - draws.mean) / _variance(draws).sqrt(), draws.tails), weights),
        }

    def metrics(self, record: Record) -> dict[str, float]:
        inside = (record["below"] - 0.5).abs() <= INTERVAL / 2
        loss, nll, coverage = (float(values.double().mean()) for values in (record["loss"], record["nll"], inside))
        return {"rmse": loss**0.5, "nll": nll, "coverage": coverage}

    def resampled(self, record: Record, mean: Mean) -> dict[str, Tensor]:
        inside = (record["below"] - 0.5).abs() <= INTERVAL / 2
        return {"rmse": mean(record["loss"]).sqrt(), "nll": mean(record["nll"]), "coverage": mean(inside)}

    def reliability(self, record: Record) -> tuple[Tensor, Tensor, None]:
        levels, needed = torch.linspace(0, 1, 21), (2 * record["below"].float() - 1).abs().sort().values
        return levels, torch.searchsorted(needed, levels, right=True) / len(needed), None

    def suspicion(self, draws: Draws, weights: Tensor, targets: Tensor) -> str | None:
        mean, targets = mix(draws.mean, weights).cpu().double(), targets.cpu().double()
        squares, few = (mean - targets).square().nan_to_num(), max(1, len(targets) // 50)
        known, variance = (~targets.isnan()).sum(0), (targets - targets.nanmean(0)).square().nanmean(0)
        # Among many outputs, one would look wrong by chance. The share that is allowed grows with their number.
        share = 1 - 0.1 / targets.shape[1] ** (30 / known).clamp(max=1)
        wild = (squares if draws.noise is None else squares / mix(draws.noise, weights).cpu()).topk(len(squares), 0)
        dominated = (
            (wild.values[:few].sum(0) > share * wild.values.sum(0)) & (wild.values[0] > 1e-6 * variance) & (known >= 20)
        )
        if dominated.any():
            output = int(dominated.nonzero()[0])
            row = wild.indices[0, output]
            return (
                f"A few wild targets hold most of the squared error, such as {targets[row, output]:.4g} where the "
                f"models predict {mean[row, output]:.4g}, and they widen the intervals. If they are codes for missing "
                "values or slips, drop those rows."
            )
        unrelated = (squares.sum(0) / known > 1.3 * variance) & (mean.var(0) > 0.6 * variance) & (variance > 0)
        if unrelated.double().mean() > 0.5:
            return (
                "The targets do not seem to match the rows: the models do worse on them than a constant would. Check "
                "their order, and that they have the units and the scaling of the training targets."
            )
        return None

    def interval(
        self, fields: Mapping[str, Tensor], weights: Tensor, tails: int, axis: int, level: float
    ) -> tuple[Tensor, Tensor]:
        if "_variances" not in fields:
            raise ValueError(NO_NOISE)
        like, work = fields["mean"].movedim(axis, -1), with_float64(fields["mean"].device)
        weights = weights.to(work).double()
        means, variances = (fields[n].movedim(axis, -1).reshape(-1, len(weights)) for n in ("_means", "_variances"))

        def quantile(share: float) -> Tensor:
            parts = [
                errors.quantile(m.to(work).double(), v.to(work).double(), weights, tails, share)
                for m, v in zip(means.split(2**15), variances.split(2**15), strict=True)
            ]
            return torch.cat(parts).to(like.dtype).to(like.device).view(like.shape).movedim(-1, axis)

        return quantile((1 - level) / 2), quantile((1 + level) / 2)

    def noise_sum_shapes(self, outputs: int, predicted: bool) -> Shapes:
        return {} if predicted else noise_sum_shapes(outputs)

    def add_noise_sums(self, sums: Sums, means: Tensor, targets: Tensor, weights: Tensor) -> None:
        add_residuals(sums, means, targets, weights)

    def training_noise(self, sums: Sums, outputs: int, dtype: torch.dtype) -> Noise:
        if sums:
            _check_labelled(sums["counts"], 1, "training")
        return Noise(shared_noise(sums, dtype) if sums else torch.ones(outputs, dtype=torch.float64))

    def held_out_noise(
        self, draws: Draws, setting: Setting, weights: Tensor, targets: Tensor
    ) -> tuple[float, Noise, Noise]:
        _check_labelled((~targets.isnan()).sum(0), 5, "held-out")
        return fit_noise(self, draws, setting, weights, targets)


def _check_labelled(counts: Tensor, needed: int, kind: str) -> None:
    if counts.min() < needed:
        raise ValueError(
            f"Output {int(counts.argmin())} has a target in {int(counts.min())} {kind} rows; its noise needs {needed}."
        )


def _variance(draws: Draws) -> Tensor:
    if draws.noise is None:
        raise ValueError(NO_NOISE)
    return draws.variance() + draws.noise
