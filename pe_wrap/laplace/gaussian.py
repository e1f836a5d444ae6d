"""Real-valued outputs with noise. The predictive is a mixture in closed form, so nothing is sampled.

The errors are Gaussian or, with `df` above 0, Student's t scaled to variance 1.
"""

import math

import torch
from torch import Tensor

from ..base.fields import Fields
from ..base.rows import IGNORED, Layout
from ..base.settings import with_float64
from .likelihood import Draws, Likelihood, Targets, mix, per_output

NO_NOISE = "This ensemble has seen no targets, so its noise is unknown. Call calibrate on rows with targets."


class Regression(Likelihood):
    name = "regression"
    laplace_name = "regression"
    links = ()
    discrete = False

    def points(self, outputs: int, draws: int, seed: int) -> Tensor:
        return torch.ones(1, 1, dtype=torch.float64)

    def read_targets(self, targets: Tensor, layout: Layout, outputs: int, guessed: bool) -> Targets:
        values = per_output(targets, layout, outputs).double()
        if values.isinf().any():
            raise ValueError("the targets hold infinity. Drop those rows, or mark a missing target with NaN")
        # For a whole row, −100 is a value like any other. Among tokens or pixels it marks padding.
        values = values.masked_fill((values == IGNORED) & (len(layout.positions) > 1), torch.nan)
        return Targets(values, values.isnan().all(1))

    def hessian(self, mean: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Take the noise as 1 unless the member predicts it. The sums are rescaled once it is known."""
        return (torch.ones_like(mean) if variance is None else 1 / variance), None

    def losses(self, mean: Tensor, variance: Tensor | None, targets: Tensor) -> Tensor:
        return (mean - targets).square() * self.hessian(mean, variance)[0] / 2

    def summarise(self, draws: Draws, weights: Tensor) -> Fields:
        mean, posterior = self.output(draws, weights), draws.variance()
        epistemic = mix(posterior + (draws.mean - mean).square(), weights)
        if draws.noise is None:
            return Fields(mean=mean, epistemic=epistemic)
        aleatoric = torch.where(mean.isnan(), mean, mix(draws.noise, weights))
        return Fields(
            mean=mean,
            total=aleatoric + epistemic,
            aleatoric=aleatoric,
            epistemic=epistemic,
            member_means=draws.mean.movedim(0, -1).flatten(-2),
            member_variances=(posterior + draws.noise).movedim(0, -1).flatten(-2),
        )

    def output(self, draws: Draws, weights: Tensor) -> Tensor:
        return mix(draws.mean, weights)

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square()

    def log_terms(self, draws: Draws, targets: Tensor) -> tuple[Tensor, Tensor]:
        variance, squares = total_variance(draws), torch.where(targets.isnan(), 0, draws.mean - targets).square()
        logs = log_density(squares / variance, draws.df) - variance.log() / 2
        return logs, (~targets.isnan()).to(logs.dtype)

    def log_epistemic(self, fields: Fields) -> Tensor:
        """Average the logs, so that no output's unit matters."""
        return fields.epistemic.clamp(min=torch.finfo(torch.float32).tiny).log().mean(-1)


def total_variance(draws: Draws) -> Tensor:
    """Return (N, B, C): each member's variance of a target."""
    if draws.noise is None:
        raise ValueError(NO_NOISE)
    return draws.variance() + draws.noise


def log_density(squares: Tensor, df: int) -> Tensor:
    """Return that of standardised errors, from their squares."""
    if not df:
        return -(squares + math.log(2 * math.pi)) / 2
    constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(math.pi * (df - 2)) / 2
    return constant - (df + 1) / 2 * (squares / (df - 2)).log1p()


def cdf(errors: Tensor, df: int) -> Tensor:
    """Return the distribution function. torch has none for Student's t, and predicting needs no other library."""
    if not df:
        return torch.special.ndtr(errors)
    # The density is a power of the angle's cosine, whose integral follows from that of the power two below.
    angle = (errors / math.sqrt(df - 2)).atan()
    sine, cosine = angle.sin(), angle.cos()
    integral, whole = (angle, math.pi) if df % 2 else (sine, 2.0)
    for power in range(3 - df % 2, df, 2):
        integral, whole = (cosine ** (power - 1) * sine + (power - 1) * integral) / power, whole * (power - 1) / power
    return 0.5 + integral / whole


def quantile(means: Tensor, variances: Tensor, weights: Tensor, df: int, level: float) -> Tensor:
    """Return the quantile of (rows, N) mixtures, by bisection in float64."""
    work, found = with_float64(means.device), []
    weights = weights.to(work).double()
    for centres, squares in zip(means.split(2**15), variances.split(2**15), strict=True):
        centres, deviations = centres.to(work).double(), squares.to(work).double().sqrt()
        # Cantelli's inequality bounds each component's quantile.
        low = (centres - deviations / math.sqrt(level)).amin(-1)
        high = (centres + deviations / math.sqrt(1 - level)).amax(-1)
        for _ in range(50):
            middle = (low + high) / 2
            below = cdf((middle[..., None] - centres) / deviations, df) @ weights < level
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        found.append((low + high) / 2)
    return torch.cat(found).to(means.dtype).to(means.device)
