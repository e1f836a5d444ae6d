"""What a user would do in ten lines without pe_wrap. Each recipe is fitted, and the best chosen, on held-out rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..calibration.regression import constant_noise
from ..calibration.scaling import LabelledRows, Temperatures
from ..calibration.temperature import POOLING_BAR, Logits, minimise
from ..laplace import Draws, Likelihood, Noise
from ..passes.held_out import HeldOut
from ..passes.state import Section
from ..weighting.em import em_weights

SCALED, AFTER, MEAN_LOGITS = "temperature-scaled", "averaged, then scaled", "mean logits, scaled"
PLAIN, BEST_MEMBER, VECTOR = "plain ensemble", "best member", "vector-scaled"
_VECTOR_PRIORS = (0.3, 3.0)
"""The standard deviations of the changes that vector scaling makes to each factor and to each bias."""
_CLEAR = 0.02
"""The share of the NLL that other mixture weights must gain, beyond what fitting them gains by chance."""


@dataclass(frozen=True)
class Baselines(Section):
    """The simple recipes that a report compares with."""

    temperatures: Mapping[str, float]
    """Each recipe's. A regression's are 1."""
    best: str
    member: int = 0
    """The best single member."""
    plain_noise: Noise | None = None
    member_noise: Noise | None = None
    """The constant noise that the plain ensemble would need, and that member alone."""
    refining_helps: bool = False
    """Whether other mixture weights would be clearly better."""
    vector: Annotated[Tensor, "2 C"] | None = None
    """A factor and a bias for each of the mean logits. For one logit that is Platt scaling."""


def fit_baselines(held_out: HeldOut) -> HeldOut:
    """The earlier ones stay without targets, or if shortened rows have only the adapted outputs."""
    rows, temperatures = held_out.labelled, held_out.temperatures
    if rows is None or (temperatures is None and not rows.likelihood.dense):
        return held_out.with_section(held_out.earlier.section(Baselines))
    return held_out.with_section(_for_labels(rows, temperatures) if rows.likelihood.discrete else _for_values(rows))


def outputs_of(recipe: str, likelihood: Likelihood, mean: Tensor, member: int, vector: Tensor | None = None) -> Tensor:
    """Map the members' (N, B, C) outputs to those that a recipe divides by its temperature, and then averages."""
    if recipe == VECTOR and vector is not None:
        factors, biases = vector.to(mean.dtype).to(mean.device)
        return mean.mean(0, keepdim=True) * factors + biases
    if recipe == AFTER:
        logs = likelihood.output(Draws(mean, mean).plain(), mean.new_full((len(mean),), 1 / len(mean)))
        return (logs if logs.shape[1] == mean.shape[2] else logs.diff(dim=1))[None]  # One logit has two columns.
    return {MEAN_LOGITS: mean.mean(0, keepdim=True), BEST_MEMBER: mean[member, None]}.get(recipe, mean)


def _as_trained(rows: LabelledRows) -> Tensor:
    return rows.moments.mean if rows.moments.as_trained is None else rows.moments.as_trained


def _for_labels(rows: LabelledRows, found: Temperatures | None) -> Baselines:
    """Fit a temperature for each recipe. The calibration may have `found` that of the first."""
    likelihood, mean = rows.likelihood, _as_trained(rows)
    equal = torch.full_like(rows.weights, 1 / len(mean))
    if found and mean is rows.moments.mean and rows.weights.allclose(equal):
        inside = found.unbiased
    else:
        inside = rows.logits(mean, equal).with_temperature()
    fits, member = {SCALED: inside}, 0
    if len(mean) > 1 and likelihood.dense:
        everyone = rows.logits(mean, equal)
        each = torch.ones(len(rows.targets), dtype=torch.float64) if rows.row_weights is None else rows.row_weights
        points = (inside._replace(log_temperature=inside.log_temperature + step / 3) for step in range(-4, 7))
        losses = [
            each @ likelihood.member_nll(everyone.draws(point), everyone.targets).cpu().double() for point in points
        ]
        member = int(torch.stack(losses).nan_to_num(math.inf).amin(0).argmin())
        for recipe in (AFTER, MEAN_LOGITS, BEST_MEMBER):
            fits[recipe] = rows.logits(outputs_of(recipe, likelihood, mean, member), torch.ones(1)).with_temperature()
    temperatures = {recipe: float(fit.log_temperature.exp()) for recipe, fit in fits.items()}
    scores, vector = {recipe: fit.loss for recipe, fit in fits.items()}, None
    if likelihood.dense:
        vector, scores[VECTOR] = _vector_scaling(
            rows, mean.mean(0), temperatures.get(MEAN_LOGITS, temperatures[SCALED])
        )
        temperatures[VECTOR] = 1.0
    return Baselines(
        temperatures=temperatures,
        best=min(scores, key=scores.__getitem__),
        vector=vector,
        member=member,
        refining_helps=bool(
            found and likelihood.dense and rows.row_weights is None and _refining_helps(found, rows.weights)
        ),
    )


def _vector_scaling(rows: LabelledRows, logits: Tensor, temperature: float) -> tuple[Tensor, float]:
    """Fit it from a temperature, and return its loss too, plus a nat for each parameter that the rows have set."""
    logits, targets = logits.cpu().float().clamp(min=-1e4) / temperature, rows.targets.cpu().float()
    each = (torch.ones(len(targets)) if rows.row_weights is None else rows.row_weights.float())[:, None]
    each, counts = each * ~targets.isnan(), (each * targets).nansum(0)
    units = torch.stack([(counts + _VECTOR_PRIORS[k] ** -2).rsqrt() for k in range(2)]).double()
    priors = torch.tensor(_VECTOR_PRIORS, dtype=torch.float64)[:, None]

    def loss(point: Tensor) -> Tensor:
        change = point.view(2, -1) * units
        outputs = torch.addcmul(change[1].float(), logits, 1 + change[0].float())
        terms = rows.likelihood.losses(outputs, None, targets.nan_to_num()) * each
        return terms.sum(dtype=torch.float64) + (change / priors).square().sum() / 2

    point, lowest = minimise(loss, torch.zeros(units.numel(), dtype=torch.float64))
    factors, biases = point.view(2, -1) * units
    return torch.stack([(1 + factors) / temperature, biases]), lowest + float((1 - (units / priors).square()).sum())


def _refining_helps(found: Temperatures, weights: Tensor) -> bool:
    """Tell whether the weights that EM gives the members before pooling would be clearly better than pooling is."""
    logits, _, biased, pooled = found
    losses = logits.likelihood.member_nll(logits.draws(biased), logits.targets)
    refined = em_weights(-losses.cpu().double(), prior_rows=None)
    if (refined - weights.cpu()).abs().sum() < 0.1:
        return False
    start = pooled._replace(pooling=pooled.pooling and pooled.pooling._replace(weights=refined))
    other = Logits(logits.likelihood, logits.mean, refined, logits.targets).refitted(start)
    return other.loss < (1 - _CLEAR) * pooled.loss - POOLING_BAR - len(refined) / 2


def _for_values(rows: LabelledRows) -> Baselines:
    """Find the best constant noise for the plain ensemble, and for the member with the least error."""
    mean, variance, inputs = _as_trained(rows), rows.moments.variance, rows.moments.noise_inputs(rows.weights)
    member = int((mean - rows.targets).square().nanmean(1).log().sum(1).argmin())

    def best_noise(members: slice) -> tuple[Noise, float]:
        draws = Draws(mean[members], mean[members], None if variance is None else variance[members]).plain()
        return constant_noise(rows.likelihood, draws, inputs, rows.targets)

    plain_noise, together = best_noise(slice(None))
    member_noise, apart = best_noise(slice(member, member + 1))
    several = len(mean) > 1
    return Baselines(
        temperatures={BEST_MEMBER: 1.0} if several else {},
        best=BEST_MEMBER if several and apart < together else PLAIN,
        member=member,
        plain_noise=plain_noise,
        member_noise=member_noise,
    )
