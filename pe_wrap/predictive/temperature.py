"""The temperature and the bias that suit the plain ensemble, each held back as far as the rows demand."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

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
_PRECISION = {"gtol": 1e-2}
"""A hundredth of a standard error."""
_LIMITING = threading.Lock()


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
    rows = _Rows(task, *(tensor.to(device).to(dtype) for tensor in (mean, weights, targets)))
    best = plain = rows.without_bias()
    shares = rows.targets.nanmean(0).cpu()
    seen = (shares > 0) & (shares < 1)
    if class_bias and seen.any():
        # A first round without the temperature's prior finds an offset that hides a far temperature.
        start = rows.fitted(plain.log_temperature.clamp(max=0), plain.bias, math.nan)
        found, bar = rows.with_bias(start, _BIAS_PRIORS[0], held=False), plain.loss - _BAR
        for prior in _BIAS_PRIORS:
            found = rows.with_bias(found, prior, held=True)
            # Laplace's approximation of the evidence, with a diagonal Hessian.
            loss = found.loss + float((found.curvature * prior**2).log1p().sum()) / 2
            if loss < bar:
                best, bar = found, loss
    # A softmax would push down the classes without a row if the others rose together.
    bias = torch.where(seen, best.bias - best.bias[seen].mean() if task.coupled else best.bias, 0.0)
    temperature, unbiased = float(best.log_temperature.exp()), float(plain.log_temperature.exp())
    return Scaling(0.0, temperature, bias if bias.any() else None), Scaling(0.0, unbiased)


class _Fitted(NamedTuple):
    """A temperature and a (C,) bias, in float64 on the CPU."""

    log_temperature: Tensor
    bias: Tensor
    loss: float
    """The NLL, summed over the rows, plus −log of the priors."""
    curvature: Tensor
    """(C,): about the NLL's second derivative in each entry of the bias."""


class _Rows(NamedTuple):
    task: Task
    mean: Tensor
    weights: Tensor
    targets: Tensor

    def without_bias(self) -> _Fitted:
        none = torch.zeros(self.targets.shape[1], dtype=torch.float64)

        def loss(log_temperature: Tensor) -> Tensor:
            return self._nll(log_temperature[0], none) + penalty(log_temperature[0])

        # The prior makes a shallow dip at T = 1, so the search starts from a grid.
        grid = torch.linspace(-_LIMIT, _LIMIT, 19, dtype=torch.float64)[:, None]
        (found,), lowest = _minimise(loss, min(grid, key=loss), [(-_LIMIT, _LIMIT)])
        return self.fitted(found, none, lowest)

    def with_bias(self, start: _Fitted, prior: float, held: bool) -> _Fitted:
        """Give the bias a prior with this standard deviation, and the temperature its own if it is `held`."""
        # In these units the loss is about as steep in every direction.
        units = F.pad((start.curvature + prior**-2).rsqrt(), (1, 0), value=len(self.targets) ** -0.5)

        def loss(point: Tensor) -> Tensor:
            log_temperature, bias = point[0] * units[0], point[1:] * units[1:]
            total = self._nll(log_temperature, bias) + (bias / prior).square().sum() / 2
            return total + penalty(log_temperature) if held else total

        limit = _LIMIT / float(units[0])
        bounds = [(-limit, limit), *[(-math.inf, math.inf)] * len(start.bias)]
        found, lowest = _minimise(loss, torch.cat([start.log_temperature[None], start.bias]) / units, bounds)
        return self.fitted(found[0] * units[0], found[1:] * units[1:], lowest)

    def fitted(self, log_temperature: Tensor, bias: Tensor, loss: float) -> _Fitted:
        probs = own_probs(self.task, self._draws(log_temperature, bias), self.weights)
        curvature = (probs * (1 - probs) * ~self.targets.isnan()).sum(0)
        return _Fitted(log_temperature, bias, loss, curvature.cpu().double())

    def _draws(self, log_temperature: Tensor, bias: Tensor) -> Draws:
        mean = torch.addcmul(bias.to(self.mean), self.mean, (-log_temperature).exp().to(self.mean))
        return Draws(mean, mean.new_zeros(1, 1, 1, 1))

    def _nll(self, log_temperature: Tensor, bias: Tensor) -> Tensor:
        terms = self.task.nll(self._draws(log_temperature, bias), self.weights, self.targets)
        return terms.sum(1).cpu().double().sum()


def own_probs(task: Task, draws: Draws, weights: Tensor) -> Tensor:
    """Return the mixture's probabilities in the form of targets, (B, C)."""
    return task.summarise(draws, weights)["probs"][:, -draws.mean.shape[2] :]


def _minimise(
    function: Callable[[Tensor], Tensor], start: Tensor, bounds: Sequence[tuple[float, float]]
) -> tuple[Tensor, float]:
    """Return a smooth function's lowest point within `bounds`, as a float64 vector, and its value there."""
    from scipy.optimize import minimize
    from threadpoolctl import threadpool_limits

    def with_gradient(point: object) -> tuple[float, object]:
        with torch.enable_grad():
            value = function(x := torch.tensor(point, requires_grad=True))
            return value.item(), torch.autograd.grad(value, x)[0].numpy()

    # SciPy's idle threads spin, and would slow torch's to a quarter. The limit is global, so callers take turns.
    with _LIMITING, threadpool_limits(1, "blas"):
        found = minimize(with_gradient, start.numpy(), jac=True, method="L-BFGS-B", bounds=bounds, options=_PRECISION)
    return torch.from_numpy(found.x), float(found.fun)
