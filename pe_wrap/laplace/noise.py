"""The noise of a regression's targets, and what the training rows say of it.

N members, B rows, C outputs, D features, P positions in an example.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.memory import CHUNK_ENTRIES
from ..base.sums import Shapes, Sums
from .likelihood import Draws

MIN_ERROR_SCALE = 0.2
_GRID = torch.arange(-64.0, 65.0, dtype=torch.float64) * math.log(2)
"""The values of log σ² at which `add_residuals` keeps its sums."""


class NoiseInputs(NamedTuple):
    """What the noise of some rows may depend on."""

    error_scale: Tensor
    """(B, C): how large the members expect their errors to be, relative to the usual. (B, 0) if they cannot say."""
    places: Tensor
    """(B, 2): each row's position in its example, and P."""


@dataclass(frozen=True)
class Noise:
    """A variance for each output, times what depends on the row."""

    level: Annotated[Tensor, "C"]
    """The variance, or a factor on the variance that members predict."""
    power: float = 0.0
    """The power of `NoiseInputs.error_scale`."""
    df: int = 0
    """The degrees of freedom of Student-t errors, or 0 if they are Gaussian."""
    positions: Annotated[Tensor, "? C"] | None = None
    """(P, C): factors for positions with a fixed meaning. Examples with another P get none."""
    warp: Annotated[Tensor, "C ?"] | None = None
    """For skewed errors; see `laplace.warp`."""

    def __call__(self, draws: Draws, inputs: NoiseInputs) -> Draws:
        """Give the draws their noise. Any that they have is what the members predict."""
        noise = self.level * inputs.error_scale**self.power if self.power else self.level
        if self.positions is not None:
            (index, count), known = inputs.places.unbind(-1), len(self.positions)
            noise = noise * torch.where((count == known)[:, None], self.positions[index.clamp(max=known - 1)], 1.0)
        noise = noise.expand_as(draws.mean) if draws.noise is None else draws.noise * noise
        return draws._replace(noise=noise, df=self.df, warp=self.warp)

    def to(self, like: Tensor) -> Noise:
        """Return it in the type and on the device of `like`."""
        positions = None if self.positions is None else self.positions.to(like.dtype).to(like.device)
        return replace(self, level=self.level.to(like.dtype).to(like.device), positions=positions)


def check_labelled(counts: Tensor, needed: int, kind: str) -> None:
    """Refuse outputs whose (C,) numbers of targets in that `kind` of rows are too few for a noise level."""
    if counts.min() < needed:
        raise ValueError(
            f"Output {int(counts.argmin())} has a target in {int(counts.min())} {kind} rows; its noise needs {needed}."
        )


def add_error_sizes(total: Tensor, phi: Tensor, residuals: Tensor) -> None:
    """Add rows to the (D + 1, 2C + 1) sum of the products of (φ, 1) and (|residual|, whether there is one, 1)."""
    columns = torch.cat([residuals.abs().nan_to_num(), (~residuals.isnan()).to(phi.dtype)], dim=1)
    total.addmm_(F.pad(phi, (0, 1), value=1.0).T, F.pad(columns, (0, 1), value=1.0))


def fit_error_scale(total: Tensor, squares: Tensor) -> Tensor:
    """Return (D + 1, C): the map from (φ, 1) to a member's expected absolute residual over its mean.

    It is a ridge regression, from the sum of `add_error_sizes` and the `squares` Σ φφᵀ.
    """
    rows, centre = total[-1, -1], total[:-1, -1:] / total[-1, -1]
    weighted, labelled = (total[:-1, :-1] / total[-1:, :-1].clamp(min=1e-150)).chunk(2, dim=1)
    weighted = torch.where(total[-1:, : weighted.shape[1]] > 0, weighted, labelled)
    covariance = squares / rows - centre @ centre.T
    floor = 1e-9 * squares.diagonal().mean() / rows + 1e-30
    covariance.diagonal().add_(len(squares) / rows * covariance.diagonal().mean().clamp(min=0) + floor)
    slopes = torch.linalg.solve(covariance, weighted - labelled)
    return torch.cat([slopes, 1 - (labelled * slopes).sum(0, keepdim=True)]).cpu()


def noise_sum_shapes(outputs: int) -> Shapes:
    """Return the shapes of the sums of f, of its slope in log σ², of the squared targets and of their number."""
    on_grid = (outputs, len(_GRID))
    return {"residuals": on_grid, "slopes": on_grid, "targets": (outputs,), "counts": (outputs,)}


def add_residuals(sums: Sums, means: Tensor, targets: Tensor, weights: Tensor) -> None:
    """Add rows with the members' outputs (N, B, C) and the targets (B, C)."""
    given = (targets, (-_GRID).exp() / 2, weights.log()[:, None, None, None])
    targets, halved_precisions, log_weights = (t.to(means.device, non_blocking=means.is_cuda) for t in given)
    sums["targets"] += targets.square().nansum(0)
    sums["counts"] += (~targets.isnan()).sum(0)
    step = max(1, CHUNK_ENTRIES // 4 // (len(means) * sums["slopes"].numel()))
    for squares in (means - targets).square().nan_to_num()[..., None].split(step, dim=1):
        responsibilities = (log_weights - squares * halved_precisions).softmax(0)
        mean = (responsibilities * squares).sum(0)
        sums["residuals"] += mean.sum(0)
        sums["slopes"] += (responsibilities * (squares - mean).square()).sum((0, 1)) * halved_precisions


def shared_noise(sums: Sums, dtype: torch.dtype) -> Tensor:
    """Return the σ² that the members share for each output, if they compute in `dtype`.

    Each member's residuals already hold its disagreement with the others, so their mean square would count that twice.
    The mixture's likelihood does not. It is stationary where σ² = f(σ²), the mean squared residual with each member
    weighted by its responsibility. f is smooth, so it is summed on a fixed grid of σ² and interpolated, which needs no
    second pass and merges exactly across batches and processes.
    """
    from scipy.interpolate import CubicHermiteSpline

    check_labelled(sums["counts"], 1, "training")
    rows = sums["counts"].cpu()[:, None]
    # A perfect fit would give σ = 0 and infinite curvature, so the outputs' rounding is the least noise.
    floor = torch.finfo(dtype).eps ** 2 * sums["targets"].cpu()[:, None] / rows + 1e-30
    values = torch.maximum(sums["residuals"].cpu() / rows, floor)
    grid, found = _GRID.numpy(), []
    for logs, slopes in zip(values.log().numpy(), (sums["slopes"].cpu() / rows / values).numpy(), strict=True):
        curve = CubicHermiteSpline(grid, logs - grid, slopes - 1, extrapolate=False)
        roots = curve.roots()
        found.append(roots.max() if len(roots) else logs[-1] if logs[-1] > grid[-1] else logs[0])
    return torch.from_numpy(np.exp(found))
