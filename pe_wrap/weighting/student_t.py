"""A normal-Wishart model of the losses of d models on m rows, under which their risks are multivariate Student-t.

The prior has the mean μ₀1 with strength κ₀, and the scatter t₀I with strength ν₀. With the mean loss l̄ and the
covariance S, the posterior has κ = κ₀ + m, ν = ν₀ + m and T = t₀I + mS + (mκ₀/κ) uuᵀ, where u = μ₀1 − l̄. In the
eigenbasis of S, T is a diagonal plus rank one, so one decomposition serves the whole search for the prior.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np


class Prior(NamedTuple):
    """κ₀, ν₀, μ₀ and t₀."""

    kappa: float
    nu: float
    mean: float
    scatter: float


@dataclass(frozen=True)
class StudentT:
    """The losses' statistics, with vectors written in the eigenbasis of S, and a prior."""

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
