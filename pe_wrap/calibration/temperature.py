"""The temperatures, the bias and the pooling that suit the members' own logits, each held back as the rows demand.

With L the summed NLL without the posterior, and Tᵢ = T exp(tᵢ) for member i, they minimise

    J = L + penalty(log T) + ‖b‖² / 2β² + ‖t‖² / 2 `_OWN_PRIOR`²

The evidence for a bias is −J − ½ Σ log(1 + β² h), where h is a class's p(1 − p) summed over the rows.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.settings import with_float64
from ..laplace import Draws, Likelihood
from ..laplace.likelihood import log_mix
from .records import Pooling, Scaling

_LIMIT = 40.0
"""The largest |log T|."""
_BIAS_PRIORS = (10.0, 2.0, 0.5, 0.2, 0.1)
"""The standard deviations among which the evidence chooses."""
_BIAS_BAR = 1.0
"""The nats by which a bias must raise the evidence."""
_OWN_PRIOR = 0.5
"""The standard deviation of the log of a member's own temperature."""
_SHRINKS = (1.0, 0.7, 0.5, 0.25)
POOLING_BAR = 2.0
"""The nats that pooling must gain. Rows with hardly a mistake cannot give so many, and would mislead."""
SLACK = 0.0025
"""The share of the held-out NLL that may be given up for more disagreement, and again for the posterior."""
_PRECISION = {"gtol": 1e-2}
"""A hundredth of a standard error, for a loss in nats."""
_LIMITING = threading.Lock()


def penalty(log_temperature: Tensor) -> Tensor:
    """Return −log of the prior on log T, which keeps T from falling to 0 when held-out rows hold hardly a mistake.

    It is a Student-t, so it gives way to clear evidence. Sharpening is riskier, so that side is narrower.
    """
    return 2.5 * (log_temperature * torch.where(log_temperature < 0, 2.0, 0.5)).square().log1p()


class Tried(NamedTuple):
    """A point of the search, in float64 on the CPU."""

    log_temperature: Tensor
    bias: Tensor
    """(C,)."""
    loss: float = math.nan
    """The NLL, summed over the rows, plus −log of the priors."""
    bias_prior: float = 0.0
    """The bias's standard deviation, or 0 if there is none."""
    pooling: Pooling | None = None


class Logits:
    """The members' (N, B, C) logits on held-out rows, with their weights and the (B, C) targets."""

    def __init__(
        self,
        likelihood: Likelihood,
        mean: Tensor,
        weights: Tensor,
        targets: Tensor,
        log_sizes: Tensor | None = None,
        row_weights: Tensor | None = None,
    ) -> None:
        """Shortened rows have `log_sizes`. They take one temperature, and no bias or pooling."""
        device, dtype = with_float64(mean.device), torch.float64 if mean.numel() < 2**20 else mean.dtype
        self.likelihood, self._member_weights = likelihood, weights.cpu().double()
        self.mean, self.weights, self.targets = (
            t.to(device).to(dtype) for t in (mean.clamp(min=-1e30), weights, targets)
        )
        self._log_sizes = None if log_sizes is None else log_sizes.to(device).to(dtype)
        self._row_weights = torch.ones(len(targets), dtype=torch.float64) if row_weights is None else row_weights
        hard = likelihood.coupled and likelihood.are_hard(self.targets)
        self._labels = self.targets.argmax(1) if hard else None
        shares = self.targets.nanmean(0).cpu()
        varies = (shares > 0) & (shares < 1)
        # A class without a row may have been left out. But a label that is always 0 beside others that vary is rare.
        self._biased = varies if likelihood.coupled else varies.any() & ~shares.isnan()

    def with_temperature(self, start: Tensor | None = None) -> Tried:
        """Fit one temperature inside the average, from its log `start` if that is about known."""
        none = torch.zeros(self.targets.shape[1], dtype=torch.float64)

        def loss(log_temperature: Tensor) -> Tensor:
            return self._nll(Tried(log_temperature[0], none)) + penalty(log_temperature[0])

        # The prior makes a shallow dip at T = 1, so the search starts from a grid: there, and around the logits' size.
        centred = self.mean - self.mean.amax(-1, keepdim=True) if self.likelihood.coupled else self.mean
        size = centred.abs()[centred.abs() < 1e20].mean().cpu().double().log().nan_to_num().clamp(-30, 30).round()
        grid = F.pad(size + torch.arange(-6, 7), (1, 0))[:, None]
        (found,), lowest = minimise(loss, min(grid, key=loss) if start is None else start[None], _LIMIT)
        return Tried(found, none, lowest)

    def with_bias(self, plain: Tried) -> Tried:
        """Add a bias to the result of `with_temperature`, if the evidence is for one."""
        if not self._biased.any():
            return plain
        # A first round without the temperature's prior finds an offset that hides a far temperature.
        sharper = plain.log_temperature.clamp(max=float(self.mean.abs().median().log().clamp(min=3)) - 3)
        found = self.refitted(Tried(sharper, plain.bias, bias_prior=_BIAS_PRIORS[0]), held=False)
        best, bar = plain, plain.loss - _BIAS_BAR
        for prior in _BIAS_PRIORS:
            found = self.refitted(found._replace(bias_prior=prior))
            # Laplace's approximation of the evidence, with a diagonal Hessian.
            loss = found.loss + float((self._curvature(found) * prior**2).log1p().sum()) / 2
            if loss < bar:
                best, bar = found, loss
        return best

    def with_pooling(self, plain: Tried) -> Tried:
        """Add a temperature for each member, and shrink their disagreement as little as keeps most of the gain."""
        if self._member_weights.count_nonzero() < 2:
            return plain
        found, ones = list[Tried](), torch.ones_like(self._member_weights)
        for shrink in _SHRINKS:
            last = found[-1] if found else plain
            pooling = Pooling(last.pooling.temperatures if last.pooling else ones, shrink * ones, self._member_weights)
            found.append(self.refitted(last._replace(pooling=pooling)))
        lowest = min(one.loss for one in found)
        if lowest > plain.loss - POOLING_BAR:
            return plain
        return next(one for one in found if one.loss <= (1 + SLACK) * lowest + 0.5)

    def scaling(self, found: Tried) -> Scaling:
        """Return a point as a scaling with the spread 0."""
        # A softmax would push down the classes without a row if the others rose together.
        bias = found.bias - found.bias[self._biased].mean() if self.likelihood.coupled else found.bias
        bias = torch.where(self._biased, bias, 0.0)
        return Scaling(0.0, float(found.log_temperature.exp()), bias if bias.any() else None, found.pooling)

    def draws(self, point: Tried) -> Draws:
        """Return the logits at a point."""
        mean, inverse = self.mean, (-point.log_temperature).exp()
        if point.pooling:  # It is linear in the members, and one product is faster than its steps.
            matrix = point.pooling(torch.eye(len(mean), dtype=torch.float64)[..., None])[..., 0]
            mean = torch.tensordot((matrix * inverse).to(mean), mean, dims=1)
        else:
            mean = mean * inverse.to(mean)
        mean = mean + point.bias.to(mean) if point.bias_prior else mean
        return Draws(mean, mean.new_zeros(1, 1, 1, 1), log_sizes=self._log_sizes)

    def refitted(self, start: Tried, held: bool = True) -> Tried:
        """Fit the temperature, under its prior if it is `held`, with any bias and members' temperatures of `start`."""
        none, steep = start.bias[:0], len(self.targets) ** -0.5
        own = start.pooling.temperatures.log() if start.pooling else none
        bias = start.bias if start.bias_prior else none
        # In these units the loss is about as steep in every direction.
        units = (self._curvature(start) + start.bias_prior**-2).rsqrt() if start.bias_prior else none
        units = torch.cat([torch.full((1 + len(own),), steep, dtype=torch.float64), units])

        def point_at(position: Tensor) -> Tried:
            log_temperature, logs, offsets = (position * units).split([1, len(own), len(bias)])
            pooling = start.pooling and start.pooling._replace(temperatures=logs.exp())
            return Tried(log_temperature[0], offsets if len(bias) else start.bias, math.nan, start.bias_prior, pooling)

        def loss(position: Tensor) -> Tensor:
            point = point_at(position)
            total = self._nll(point) + (point.bias / (point.bias_prior or 1)).square().sum() / 2
            if point.pooling:
                total = total + (point.pooling.temperatures.log() / _OWN_PRIOR).square().sum() / 2
            return total + penalty(point.log_temperature) if held else total

        reach = torch.cat([torch.full((1 + len(own),), _LIMIT / steep), torch.full((len(bias),), math.inf)])
        found, lowest = minimise(loss, torch.cat([start.log_temperature[None], own, bias]) / units, reach)
        return point_at(found)._replace(loss=lowest)

    def _curvature(self, point: Tried) -> Tensor:
        """Return (C,): about the NLL's second derivative in each entry of the bias."""
        probs = self.likelihood.expected(self.draws(point), self.weights)
        return self._row_weights @ (probs * (1 - probs) * ~self.targets.isnan()).cpu().double()

    def _nll(self, point: Tried) -> Tensor:
        draws = self.draws(point)
        if self._labels is None:
            terms = self.likelihood.nll(draws, self.weights, self.targets)
        else:
            labels = self._labels[:, None].expand(len(self.mean), -1, 1)
            terms = -log_mix(draws.mean.log_softmax(-1).gather(-1, labels), self.weights)
        return terms.sum(1).cpu().double() @ self._row_weights


def minimise(
    function: Callable[[Tensor], Tensor], start: Tensor, reach: Tensor | float = math.inf
) -> tuple[Tensor, float]:
    """Return the lowest point whose entries are within ± `reach`, as a float64 vector, and the value there."""
    from scipy.optimize import Bounds, minimize

    def with_gradient(point: object) -> tuple[float, object]:
        with torch.enable_grad():
            value = function(x := torch.tensor(point, requires_grad=True))
            return value.item(), torch.autograd.grad(value, x)[0].numpy()

    limits = (torch.zeros_like(start) + reach).numpy()
    # SciPy's idle threads spin, and would slow torch's to a quarter. The limit is global, so callers take turns.
    with _LIMITING, _thread_pools().limit(limits=1, user_api="blas"):
        found = minimize(
            with_gradient,
            start.numpy(),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(-limits, limits),
            options=_PRECISION,
        )
    return torch.from_numpy(found.x), float(found.fun)


@functools.cache
def _thread_pools() -> Any:
    """Find the loaded libraries once, after SciPy's: that takes as long as a small search."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
