"""The mixture weights of highest posterior probability, by expectation-maximisation (Wang and Ji, 2023, §3.4)."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

_TOLERANCE = 1e-9
_MAX_ROUNDS = 10_000


def em_weights(log_likelihoods: Tensor, prior_rows: float | None) -> Tensor:
    """Return λ for (rows, members) log-likelihoods, with `prior_rows` imagined rows that only one member explains.

    Without a prior, λ for equally good members is mostly noise. The default gives them √rows such rows in all: enough
    to hold those members together, and few enough beside the real rows that a useless member loses its weight.
    """
    rows, members = log_likelihoods.shape
    strength = math.sqrt(rows) / members if prior_rows is None else prior_rows
    *_, weights = em_rounds(log_likelihoods, strength)
    # In a regression even the prior's small share would let a wild member spoil the mean. So a member whose weight
    # is almost all the prior's is dropped.
    useful = weights * (rows + members * strength) >= 1.1 * strength
    if not useful.all() and useful.any():
        *_, rest = em_rounds(log_likelihoods[:, useful], strength)
        weights = torch.zeros_like(weights).masked_scatter(useful, rest)
    return weights


def em_rounds(log_likelihoods: Tensor, prior_rows: float) -> Iterator[Tensor]:
    """Yield λ after each round, from uniform until Σ log(p·λ) + `prior_rows` Σ log λ has converged.

    Plain EM crawls when members are alike, so a round extrapolates two of its steps (SQUAREM; Varadhan and Roland,
    2008), and falls back on them wherever that would lower the objective.
    """
    rows, members = log_likelihoods.shape
    likelihoods = log_likelihoods.double().softmax(1)

    def step(weights: Tensor) -> Tensor:
        responsibility = weights * ((1 / (likelihoods @ weights)) @ likelihoods)
        return (responsibility + prior_rows) / (rows + members * prior_rows)

    def objective(weights: Tensor) -> Tensor:
        return (likelihoods @ weights).log().sum() + torch.xlogy(prior_rows, weights).sum()

    weights = torch.full((members,), 1 / members, dtype=torch.float64)
    for _ in range(_MAX_ROUNDS):
        yield weights
        once = step(weights)
        # The objective is concave, so this ratio bounds its distance from the maximum, in nats a row.
        if (once / weights).nan_to_num(0).max() - 1 < _TOLERANCE:
            return
        twice = step(once)
        first, second = once - weights, twice - 2 * once + weights
        length, best = float((first.norm() / second.norm()).nan_to_num(1).clamp(max=1e6)), twice
        while length > 1:
            leap = weights + 2 * length * first + length**2 * second
            if (leap > 0)[twice > 0].all():
                leap = step(leap.clamp(min=0) / leap.clamp(min=0).sum())
                if objective(leap) >= objective(twice):
                    best = leap
                    break
            length /= 2
        weights = best
    yield weights
