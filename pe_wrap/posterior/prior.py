"""The prior precision that the evidence prefers."""

import math

from torch import Tensor


def evidence_optimum(eigenvalues: Tensor, squared_distance: float) -> float:
    """Solve δ ‖θ − θ₀‖² = Σ e / (e + δ) over H's eigenvalues e (MacKay, 1992).

    The left side rises and the right side falls, so the root is the evidence's only maximum.
    """
    from scipy.optimize import brentq

    def excess(log_prior: float) -> float:
        prior = math.exp(log_prior)
        return prior * squared_distance - float((eigenvalues / (eigenvalues + prior)).sum())

    high = math.log(eigenvalues.numel() / squared_distance) + 1
    low = high - 40
    # Without any curvature the evidence has no maximum, and prefers the widest prior.
    return math.exp(low if excess(low) >= 0 else brentq(excess, low, high, xtol=1e-12))
