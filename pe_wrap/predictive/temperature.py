"""The temperature and the bias that suit the plain ensemble, each held back as far as the rows demand."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.precision import with_float64
from ..tasks import Draws, Task
from .scaling import Scaling

_LIMIT = 9.0
"""The largest |log T|."""
_BIAS_PRIORS = (10.0, 2.0, 0.5, 0.2, 0.1)
"""The standard deviations among which the evidence chooses."""
_BAR = 1.0
"""The nats by which a bias must raise the evidence."""


def penalty(log_temperature: Tensor) -> Tensor:
    """Return −log of the prior on log T, which keeps T from falling to 0 when held-out rows hold hardly a mistake.

    It is a Student-t, so it gives way to clear evidence. Sharpening is riskier, so that side is narrower.
    """
    return 2.5 * (log_temperature * torch.where(log_temperature < 0, 2.0, 0.5)).square().log1p()


def fit_scaling(
    task: Task, mean: Tensor, weights: Tensor, targets: Tensor, class_bias: bool
) -> tuple[Scaling, Scaling]:
    """Fit to the members' (N, B, C) logits and the (B, C) targets. Return the result, then the one without a bias."""
    device = with_float64(mean.device)
    dtype = torch.float64 if mean.numel() < 2**20 else mean.dtype
    mean, weights, targets = (tensor.to(device).to(dtype) for tensor in (mean, weights, targets))
    zeros, bounds = mean.new_zeros(1, 1, 1, 1), [(-_LIMIT, _LIMIT)]

    def draws(log_temperature: Tensor, bias: Tensor) -> Draws:
        return Draws(mean * (-log_temperature).exp().to(mean) + bias.to(mean), zeros)

    def nll(log_temperature: Tensor, bias: Tensor) -> Tensor:
        return task.nll(draws(log_temperature, bias), weights, targets).sum(1).cpu().double().sum()

    def with_temperature(bias: Tensor, start: Tensor) -> tuple[Tensor, float]:
        return _minimise(lambda x: nll(x[0], bias) + penalty(x[0]), start[None], bounds)

    none = torch.zeros(targets.shape[1], dtype=torch.float64)
    # The prior makes a shallow dip at T = 1, so the search starts from a grid.
    grid = torch.linspace(-_LIMIT, _LIMIT, 19, dtype=torch.float64)
    (plain,), loss = with_temperature(none, min(grid, key=lambda t: nll(t, none) + penalty(t)))
    best, seen = (loss - _BAR, plain, none), ((targets.nanmean(0) > 0) & (targets.nanmean(0) < 1)).cpu()
    log_temperature, bias = plain.clamp(max=0), none
    # Each prior starts from the result of the wider one. The first round finds an offset that hides a far temperature.
    curvature = (targets.nansum(0) * (1 - targets.nanmean(0))).nan_to_num().cpu().double()
    for round_, prior in enumerate((_BIAS_PRIORS[0], *_BIAS_PRIORS) if class_bias and seen.any() else ()):
        steps = F.pad((curvature + prior**-2).rsqrt(), (1, 0), value=len(targets) ** -0.5)

        def objective(x: Tensor, steps: Tensor = steps, prior: float = prior, held: bool = round_ > 0) -> Tensor:
            t, b = x[0] * steps[0], x[1:] * steps[1:]
            return nll(t, b) + held * penalty(t) + (b / prior).square().sum() / 2

        limits = [(-_LIMIT / float(steps[0]), _LIMIT / float(steps[0])), *[(-math.inf, math.inf)] * len(bias)]
        found, loss = _minimise(objective, torch.cat([log_temperature[None], bias]) / steps, limits)
        log_temperature, bias = found[0] * steps[0], found[1:] * steps[1:]
        probs = own_probs(task, draws(log_temperature, bias), weights)
        # Laplace's approximation of the evidence, with a diagonal Hessian.
        loss += float(((probs * (1 - probs) * ~targets.isnan()).sum(0) * prior**2).log1p().sum()) / 2
        best = (loss, log_temperature, bias) if round_ and loss < best[0] else best
    _, log_temperature, bias = best
    # A softmax would push down the classes without a row if the others rose together.
    bias = torch.where(seen, bias - bias[seen].mean() if task.coupled else bias, 0.0)
    return Scaling(0.0, float(log_temperature.exp()), bias if bias.any() else None), Scaling(0.0, float(plain.exp()))


def own_probs(task: Task, draws: Draws, weights: Tensor) -> Tensor:
    """Return the mixture's probabilities in the form of targets, (B, C)."""
    return task.summarise(draws, weights)["probs"][:, -draws.mean.shape[2] :]


def _minimise(
    function: Callable[[Tensor], Tensor], start: Tensor, bounds: Sequence[tuple[float, float]]
) -> tuple[Tensor, float]:
    """Return a smooth function's lowest point within `bounds`, as a float64 vector, and its value there."""
    from scipy.optimize import minimize

    def with_gradient(point: object) -> tuple[float, object]:
        with torch.enable_grad():
            value = function(x := torch.tensor(point, requires_grad=True))
            return value.item(), torch.autograd.grad(value, x)[0].numpy()

    found = minimize(with_gradient, start.numpy(), jac=True, method="L-BFGS-B", bounds=bounds, options={"gtol": 1e-3})
    return torch.from_numpy(found.x), float(found.fun)
