"""The change Δ of one head that new rows call for. n rows, D features, C outputs, K fits.

Each row of Δ has the prior N(0, τ² (A + ρI)⁻¹), for the covariance A of φ on the old rows. So the head moves where
those do not constrain it, and they need not be at hand.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.memory import BLOCK_ENTRIES
from ..laplace import Likelihood

_RIDGE = 0.03
"""ρ, as a share of A's mean eigenvalue."""
_BIAS_FEATURE = 0.3
_SCALES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
"""τ, in logits or in units of a regression's error. Together they have as much prior weight as τ = 0."""
_HOPELESS = 20.0
"""Once a τ predicts so many nats worse than the best, larger ones are not tried."""
_WORK = 3e10
"""About the most products that the steps for one τ may take. They are 10 to 60 steps all the same."""


class NewRows(NamedTuple):
    """What one member sees of them."""

    phi: Tensor
    """(n, D)."""
    outputs: Tensor
    """(n, C): calibrated logits, or values."""
    variance: Tensor | None
    targets: Tensor
    """(n, C), with NaN where there is none."""
    used: Tensor
    """(K, n): which rows each fit learns from. The rest judge it."""


def fit_changes(likelihood: Likelihood, rows: NewRows, moments: Tensor, has_bias: bool) -> Tensor:
    """Return each fit's (K, C, D) change, averaged over τ by how well the rows that were left out are predicted.

    `moments` is the mean of φφᵀ on the old rows, up to a factor. Taking the best τ instead would follow the noise.
    """
    changes = rows.phi.new_zeros(len(rows.used), rows.targets.shape[1], rows.phi.shape[1])
    # What the rows never show is left out of the fit, which could only learn that it never occurs.
    shares = rows.targets.nanmean(0)
    shown = (shares > 0) & (shares < 1) if likelihood.discrete else ~shares.isnan()
    if not shown.any():
        return changes
    outputs, targets, unit = rows.outputs[:, shown], rows.targets[:, shown], torch.ones(())
    variance = None if rows.variance is None else rows.variance[:, shown] / rows.variance[:, shown].mean(0)
    if not likelihood.discrete:
        unit = (outputs - targets).square().nanmean(0).sqrt().clamp(min=1e-30)
        outputs, targets = (outputs - targets).nan_to_num() / unit, 0 * targets
    basis = _basis(rows.phi, moments, has_bias)
    problem = _Problem(likelihood, NewRows(rows.phi @ basis, outputs.clamp(min=-1e30), variance, targets, rows.used))
    current = problem.rows.phi.new_zeros(len(rows.used), basis.shape[1], targets.shape[1])
    average, best = torch.zeros_like(current), problem.left_out_loss(current)
    total = math.log(len(_SCALES)) - best / 2
    for scale in _SCALES:
        current = problem.mode(current, scale)
        loss = problem.left_out_loss(current)
        total = float(torch.tensor([total, -loss / 2], dtype=torch.float64).logsumexp(0))
        average.lerp_(current, math.exp(-loss / 2 - total))
        if loss > (best := min(best, loss)) + _HOPELESS:
            break
    changes[:, shown] = (basis @ average.double() * unit).mT
    return changes


def _basis(phi: Tensor, moments: Tensor, has_bias: bool) -> Tensor:
    """Return (D, r), for r ≤ min(n, D): directions in which the prior is standard, and the rows uncorrelated.

    The features are centred and whitened by the old rows, and scaled to a mean square length of 1 on the new ones.
    """
    count = phi.shape[1] - has_bias
    centre = moments[-1, :-1] / moments[-1, -1].clamp(min=1e-300) if has_bias else moments.new_zeros(count)
    covariance = torch.addr(moments[:count, :count], centre, moments[-1, :count], alpha=-1)
    covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + 1e-9 * moments.diagonal().mean() + 1e-300)
    factor = torch.linalg.cholesky(covariance)
    white = torch.linalg.solve_triangular(factor, (phi[:, :count] - phi[:, -1:] * centre).T, upper=False).T
    length = white.square().sum(1).mean().sqrt().clamp(min=1e-150)
    gain = _BIAS_FEATURE / phi[:, count:].square().mean(0).sqrt()
    _, sizes, axes = torch.linalg.svd(torch.cat([white / length, phi[:, count:] * gain], dim=1), full_matrices=False)
    axes = axes[sizes >= 1e-4 * sizes[0]].T
    weights = torch.linalg.solve_triangular(factor.T, axes[:count], upper=True) / length
    return torch.cat([weights, gain[:, None] * axes[count:] - centre @ weights])


class _Problem:
    """All K fits at once, in the basis. Weights are (K, r, C)."""

    def __init__(self, likelihood: Likelihood, rows: NewRows) -> None:
        self._task, self._known = likelihood, ~rows.targets.isnan()
        self.rows = NewRows(*(t if t is None else t.float() for t in rows._replace(targets=rows.targets.nan_to_num())))  # type: ignore[arg-type]
        self._together = max(1, BLOCK_ENTRIES // 2 // rows.targets.numel())
        self._steps = int(min(60, max(10, _WORK / (rows.used.numel() * rows.phi.shape[1] * rows.targets.shape[1]))))

    def mode(self, start: Tensor, scale: float) -> Tensor:
        """Return the most probable weights under the prior of this `scale`."""
        rows = self.rows
        own, other = self._task.hessian(rows.outputs + rows.phi @ start[-1], rows.variance)
        steepness = (own if other is None else own - other.square()).mean(0).clamp(min=0.01 / own.shape[1])
        # In these units the loss is about as steep in every direction.
        units = (rows.phi.square().sum(0)[:, None] * steepness + scale**-2).rsqrt()
        position = (start / units).requires_grad_()

        def loss() -> Tensor:
            total, position.grad = torch.zeros(()), torch.empty_like(position)
            for part, used, slot in zip(
                *(t.split(self._together) for t in (position, rows.used, position.grad)), strict=True
            ):
                weights = (own := part.detach().requires_grad_()) * units
                value = (self._losses(weights).sum(2) * used).sum() + (weights / scale).square().sum() / 2
                slot.copy_(torch.autograd.grad(value, own)[0])
                total += value.detach()
            return total

        options = {"max_eval": self._steps, "history_size": 6, "tolerance_change": 0.01, "tolerance_grad": 0.01}
        torch.optim.LBFGS([position], max_iter=self._steps, line_search_fn="strong_wolfe", **options).step(loss)  # type: ignore[arg-type]
        return position.detach() * units

    def left_out_loss(self, weights: Tensor) -> float:
        """Return the NLL of each row under the fit that did without it. A regression gets its best noise."""
        left_out = (1 - self.rows.used)[..., None]
        totals = sum(
            (self._losses(own[None])[0] * out).sum(0).double() for own, out in zip(weights, left_out, strict=True)
        )
        counts = (left_out.sum(0) * self._known).sum(0)
        return float(torch.sum(totals if self._task.discrete else counts / 2 * torch.log(totals + 1e-30)))  # type: ignore[arg-type]

    def _losses(self, weights: Tensor) -> Tensor:
        rows = self.rows
        outputs = torch.baddbmm(rows.outputs, rows.phi.expand(len(weights), -1, -1), weights)
        losses = self._task.losses(outputs, rows.variance, rows.targets.expand_as(outputs))
        return losses if self._task.coupled else losses * self._known
