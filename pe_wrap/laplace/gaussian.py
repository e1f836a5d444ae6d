"""Real-valued outputs with noise. The predictive is a mixture in closed form, so nothing is sampled.

The errors are Gaussian or, with `df` above 0, Student's t scaled to variance 1.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..base.fields import Fields
from ..base.rows import IGNORED, Layout
from .likelihood import Draws, Likelihood, RowDoubt, Targets, mix, per_output
from .warp import log_density_ratio, unwarped, warped_level

NO_NOISE = "This ensemble has seen no targets, so its noise is unknown. Call calibrate on rows with targets."


class Regression(Likelihood):
    name = "regression"
    laplace_name = "regression"
    links = ()
    discrete = False
    doubt_slope = 2.0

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

    def doubted(self, fields: Fields, doubt: RowDoubt) -> Fields:
        if fields.total is None:
            return fields._replace(epistemic=fields.epistemic * (1 + doubt.odds))
        added = doubt.odds * fields.total
        each = fields.member_variances.unflatten(1, (added.shape[1], -1)) + added[..., None]
        return fields._replace(
            total=fields.total + added, epistemic=fields.epistemic + added, member_variances=each.flatten(1)
        )

    def output(self, draws: Draws, weights: Tensor) -> Tensor:
        return mix(draws.mean, weights)

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square()

    def log_terms(self, draws: Draws, targets: Tensor) -> tuple[Tensor, Tensor]:
        variance, squares = total_variance(draws), torch.where(targets.isnan(), 0, draws.mean - targets).square()
        logs = log_density(squares / variance, draws.df) - variance.log() / 2
        return logs, (~targets.isnan()).to(logs.dtype)

    def nll(self, draws: Draws, weights: Tensor, targets: Tensor) -> Tensor:
        terms = super().nll(_with_doubt_as_noise(draws, weights), weights, targets)
        if draws.warp is None:
            return terms
        return terms - log_density_ratio(scores(draws, weights, targets), draws.warp).nan_to_num().to(terms)

    def log_epistemic(self, fields: Fields) -> Tensor:
        """Average the logs, so that no output's unit matters."""
        return fields.epistemic.clamp(min=torch.finfo(torch.float32).tiny).log().mean(-1)


def total_variance(draws: Draws) -> Tensor:
    """Return (N, B, C): each member's variance of a target."""
    if draws.noise is None:
        raise ValueError(NO_NOISE)
    return draws.variance() + draws.noise


def _with_doubt_as_noise(draws: Draws, weights: Tensor) -> Draws:
    if draws.doubt is None or draws.noise is None:
        return draws
    total = mix(total_variance(draws) + (draws.mean - mix(draws.mean, weights)).square(), weights)
    return draws._replace(noise=draws.noise + draws.doubt.odds * total)


def scores(draws: Draws, weights: Tensor, targets: Tensor) -> Tensor:
    """Return (B, C): Φ⁻¹ of the share of the mixture, without its warp, that lies below each target."""
    errors = ((targets - draws.mean) / total_variance(_with_doubt_as_noise(draws, weights)).sqrt()).cpu().double()
    return torch.special.ndtri(mix(cdf(errors, draws.df), weights.cpu()).clamp(1e-12, 1 - 1e-12))


def share_below(draws: Draws, weights: Tensor, targets: Tensor) -> Tensor:
    """Return (B, C): the distribution function at the targets."""
    found = scores(draws, weights, targets)
    return torch.special.ndtr(found if draws.warp is None else unwarped(found, draws.warp)[0]).to(targets)


def log_density(squares: Tensor, df: int) -> Tensor:
    """Return that of standardised errors, from their squares."""
    if not df:
        return -(squares + math.log(2 * math.pi)) / 2
    constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(math.pi * (df - 2)) / 2
    return constant - (df + 1) / 2 * (squares / (df - 2)).log1p()


def cdf(errors: Tensor, df: int) -> Tensor:
    """Return the distribution function. torch has none for Student's t, and predicting needs no other library."""
    if not df:
        return (1 + (errors / math.sqrt(2)).erf()) / 2
    # The density is a power of the angle's cosine, whose integral follows from that of the power two below.
    angle = (errors / math.sqrt(df - 2)).atan()
    sine, cosine = angle.sin(), angle.cos()
    integral, whole = (angle, math.pi) if df % 2 else (sine, 2.0)
    for power in range(3 - df % 2, df, 2):
        integral, whole = (cosine ** (power - 1) * sine + (power - 1) * integral) / power, whole * (power - 1) / power
    return 0.5 + integral / whole


def quantile_levels(levels: Sequence[float], outputs: int, warp: Tensor | None) -> Tensor:
    """Return (Q, C): the mixture's levels that have these shares of the targets below them."""
    each = [
        torch.full((outputs,), own, dtype=torch.float64) if warp is None else warped_level(own, warp) for own in levels
    ]
    return torch.stack(each).clamp(1e-12, 1 - 1e-12)


def quantiles(means: Tensor, variances: Tensor, weights: Tensor, df: int, levels: Tensor, steps: int = 50) -> Tensor:
    """Return (Q, rows, C) from (rows, C, N) mixtures and the result of `quantile_levels`, by bisection."""
    deviations, levels = variances.sqrt(), levels[:, None]
    # Cantelli's inequality bounds each component's quantile.
    low = (means - deviations * levels[..., None].rsqrt()).amin(-1)
    step = (means + deviations * (1 - levels[..., None]).rsqrt()).amax(-1) - low
    for _ in range(steps):
        step = step / 2
        middle = low + step
        low = torch.where(cdf((middle[..., None] - means) / deviations, df) @ weights < levels, middle, low)
    return low + step / 2
