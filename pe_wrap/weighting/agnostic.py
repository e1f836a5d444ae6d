"""Agnostic Bayes (Lacoste et al., 2014): a model's weight is the posterior probability that its risk is the lowest."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base import checks

METHODS = ("bootstrap", "bayesian_bootstrap", "student_t")
_CHUNK_ENTRIES = 2**21
_STICKS = 200

RiskSampler = Callable[[np.random.Generator, int], np.ndarray]


def agnostic_bayes(
    losses: Any,
    *,
    method: str = "bootstrap",
    draws: int = 1000,
    effective_sample_ratio: float = 1.0,
    prior_mass: float = 0.0,
    seed: int = 0,
) -> Tensor:
    """Return a weight for each model: the share of posterior draws in which its risk is the lowest. Ties are shared.

    Args:
        losses: (rows, models) held-out losses of any models, as a tensor, an array or a table.
        method: The posterior over the risks: "bootstrap", "bayesian_bootstrap" or "student_t".
        draws: How many risk vectors are drawn.
        effective_sample_ratio: The share of the rows that counts as independent, for cross-validated losses.
        prior_mass: For "bayesian_bootstrap" on 0/1 losses, the total mass of a uniform Dirichlet prior over all
            patterns of errors.
        seed: Fixes the draws.
    """
    method, draws = checks.choice("method", method, METHODS), checks.integer("draws", draws, 1)
    ratio = checks.number("effective_sample_ratio", effective_sample_ratio, 0, 1)
    mass, random = checks.number("prior_mass", prior_mass, 0), np.random.default_rng(checks.integer("seed", seed, 0))
    matrix = _checked(losses, ratio)
    if mass and (method != "bayesian_bootstrap" or not np.isin(matrix, (0, 1)).all()):
        raise ValueError(
            'prior_mass is a prior over patterns of errors: it needs method="bayesian_bootstrap" and 0/1 losses.'
        )
    seen: dict[bytes, int] = {}
    groups = np.array([seen.setdefault((column + 0.0).tobytes(), len(seen)) for column in matrix.T])
    if len(seen) == 1:
        return torch.full((len(groups),), 1 / len(groups))
    if method == "student_t":
        # Identical models would make the marginal likelihood unbounded, so each group competes as one.
        distinct = matrix[:, np.unique(groups, return_index=True)[1]]
        rivals = _in_reach(distinct)
        shares: np.ndarray = np.zeros(len(seen))
        shares[rivals] = (
            _wins(StudentT.fit(distinct[:, rivals], ratio).draw, random, draws, len(seen)) if rivals.sum() > 1 else 1
        )
    else:
        sampler = _bootstrap(matrix, ratio) if method == "bootstrap" else _bayesian_bootstrap(matrix, ratio, mass)
        shares = np.bincount(groups, _wins(sampler, random, draws, max(matrix.shape)))
    return torch.from_numpy((shares / np.bincount(groups))[groups]).to(torch.get_default_dtype())


def _checked(losses: Any, ratio: float) -> np.ndarray:
    matrix = checks.numbers("losses", losses).numpy()
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise ValueError(f"losses must have the shape (rows, models); got {matrix.shape}.")
    if ratio * len(matrix) < 2:
        raise ValueError(f"Comparing risks takes at least 2 effective rows; got {ratio * len(matrix):g}.")
    if not np.isfinite(matrix).all():
        row, model = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(
            f"losses must be finite, but model {model} has {matrix[row, model]} on row {row}. For a log loss, clip the "
            "probabilities or compute it from log-probabilities."
        )
    return matrix


def _in_reach(losses: np.ndarray) -> np.ndarray:
    """Mark the models that could be the best. A diverged one would set the scale of the prior and blur the others."""
    means, deviations = losses.mean(0), losses.std(0)
    unit = max(deviations[means.argmin()], min(deviations[deviations > 0], default=0))
    return means - means.min() <= 100 * unit


def _wins(sampler: RiskSampler, random: np.random.Generator, draws: int, cost: int) -> np.ndarray:
    size, total = max(1, _CHUNK_ENTRIES // cost), []
    for start in range(0, draws, size):
        risks = sampler(random, min(size, draws - start))
        lowest = risks.min(1, keepdims=True)
        winners = risks <= lowest + 1e-13 * np.abs(lowest)
        total.append((winners / winners.sum(1, keepdims=True)).sum(0))
    return np.sum(total, axis=0) / draws


def _bootstrap(losses: np.ndarray, ratio: float) -> RiskSampler:
    rows = len(losses)
    return lambda random, n: random.multinomial(round(ratio * rows), np.full(rows, 1 / rows), n).astype(float) @ losses


def _bayesian_bootstrap(losses: np.ndarray, ratio: float, mass: float) -> RiskSampler:
    rows, models = losses.shape

    def draw(random: np.random.Generator, n: int) -> np.ndarray:
        risks = random.dirichlet(np.full(rows, ratio), n) @ losses
        if not mass:
            return risks
        share = random.beta(mass, ratio * rows, (n, 1))
        return (1 - share) * risks + share * _prior_risks(random, n, models, mass)

    return draw


def _prior_risks(random: np.random.Generator, n: int, models: int, mass: float) -> np.ndarray:
    """Draw from the Dirichlet prior over all 2^models patterns by breaking a stick, which never lists them."""
    risks, left = np.zeros((n, models)), np.ones((n, 1))
    for _ in range(_STICKS):
        piece = left * random.beta(1, mass, (n, 1))
        risks += piece * random.integers(2, size=(n, models), dtype=bool)
        left -= piece
        if left.max() < 1e-15:
            return risks
    # With a large mass the rest is a sum of very many small pieces, and so normal.
    return risks + left * random.normal(0.5, 0.5 / np.sqrt(mass + 1), (n, models))


class Prior(NamedTuple):
    """κ₀, ν₀, μ₀ and t₀."""

    kappa: float
    nu: float
    mean: float
    scatter: float


@dataclass(frozen=True)
class StudentT:
    """A normal-Wishart model of the losses of d models on m rows, under which their risks are multivariate Student-t.

    The prior has the mean μ₀1 with strength κ₀, and the scatter t₀I with strength ν₀. With the mean loss l̄ and the
    covariance S, the posterior has κ = κ₀ + m, ν = ν₀ + m and T = t₀I + mS + (mκ₀/κ) uuᵀ, where u = μ₀1 − l̄. In the
    eigenbasis of S, which its vectors use, T is a diagonal plus rank one. So one decomposition serves the whole search.
    """

    rows: float
    eigenvalues: np.ndarray
    basis: np.ndarray
    mean: np.ndarray
    ones: np.ndarray
    prior: Prior

    @classmethod
    def of(cls, losses: np.ndarray, ratio: float = 1.0) -> StudentT:
        """Summarise (m, d) losses, under the paper's prior for losses between 0 and 1."""
        mean = losses.mean(0)
        centred = losses - mean
        values, basis = np.linalg.eigh(centred.T @ centred / len(losses))
        return cls(
            ratio * len(losses), values.clip(0), basis, mean @ basis, basis.sum(0), Prior(1, len(mean), 0.5, 0.25)
        )

    @classmethod
    def fit(cls, losses: np.ndarray, ratio: float) -> StudentT:
        """Choose the prior by the marginal likelihood. The losses are standardised, so their unit does not matter."""
        from scipy.optimize import minimize

        model, d = cls.of((losses - losses.mean()) / losses.std(), ratio), losses.shape[1]

        def prior_at(point: np.ndarray) -> Prior:
            return Prior(math.exp(point[0]), d - 1 + math.exp(point[1]), point[2], math.exp(point[3]))

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            prior = prior_at(point)
            value, gradient = model.log_evidence(prior)
            return -value / d, -gradient * (prior.kappa, prior.nu - d + 1, 1, prior.scatter) / d

        # The floor on t₀ matters when some models' losses are a linear function of the others'.
        bounds = [(-14, 14), (0, 14), (-10, 10), (-18, 18)]
        found = minimize(loss, np.zeros(4), jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-14})
        return replace(model, prior=prior_at(found.x))

    def log_evidence(self, prior: Prior) -> tuple[float, np.ndarray]:
        """Return the log marginal likelihood (the supplement's Eq. 1) and its derivatives in the prior's order."""
        from scipy.special import digamma, gammaln

        m, d = self.rows, len(self.mean)
        kappa, nu = prior.kappa + m, prior.nu + m
        diagonal, u, strength = self._scatter(prior)
        solved = u / diagonal
        lemma = 1 + strength * (u @ solved)
        log_ratio = d * math.log(prior.scatter) - np.log(diagonal).sum() - math.log(lemma)
        after, before = (nu - np.arange(d)) / 2, (prior.nu - np.arange(d)) / 2
        value = (gammaln(after) - gammaln(before)).sum() + nu * log_ratio / 2
        value += d * (math.log(prior.kappa / kappa) - m * math.log(math.pi * prior.scatter)) / 2
        # The supplement's derivatives are those of twice the log.
        doubled = [
            d * m / (prior.kappa * kappa) - nu * (m / kappa) ** 2 * (u @ solved) / lemma,
            log_ratio + (digamma(after) - digamma(before)).sum(),
            -2 * nu * strength * (self.ones @ solved) / lemma,
            prior.nu * d / prior.scatter - nu * ((1 / diagonal).sum() - strength * (solved @ solved) / lemma),
        ]
        return float(value), np.array(doubled) / 2

    def draw(self, random: np.random.Generator, n: int) -> np.ndarray:
        """Draw (n, d) risks: ν − d + 1 degrees of freedom, and the scale T / (κ(ν − d + 1))."""
        d, kappa = len(self.mean), self.prior.kappa + self.rows
        diagonal, u, strength = self._scatter(self.prior)
        # A symmetric root keeps the draws independent of the basis that `eigh` picks.
        normal = random.standard_normal((n, d)) @ self.basis * np.sqrt(diagonal)
        normal += random.standard_normal((n, 1)) * math.sqrt(strength) * u
        spread = np.sqrt(kappa * random.chisquare(self.prior.nu + self.rows - d + 1, (n, 1)))
        return (self.mean + self.prior.kappa / kappa * u + normal / spread) @ self.basis.T

    def _scatter(self, prior: Prior) -> tuple[np.ndarray, np.ndarray, float]:
        """Return T as its diagonal, u and the factor on uuᵀ."""
        strength = self.rows * prior.kappa / (prior.kappa + self.rows)
        return prior.scatter + self.rows * self.eigenvalues, prior.mean * self.ones - self.mean, strength
