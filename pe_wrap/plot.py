"""Pictures of an ensemble, a `Report` or a `Monitor`. Each draws on `ax`, or on a new figure, and returns the Axes."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .base import checks
from .calibration.predictive import Predictive
from .calibration.sampling import sample, scaled_means
from .ensemble import ProbabilisticEnsemble
from .evaluation.figures import Axes, as_text, axes, finish, ood_histogram, reliability, risk_coverage, roc, shift
from .evaluation.records import SCORES
from .monitor.monitor import Course, Monitor, course_of
from .passes.state import parts_of

__all__ = [
    "drift",
    "member_pca",
    "ood_histogram",
    "regression_band",
    "reliability",
    "risk_coverage",
    "roc",
    "shift",
    "uncertainty_map",
]
_ABOVE_THE_DATA: dict[str, Any] = {"fontsize": "x-small", "loc": "upper left", "ncols": 2, "frameon": False}


def drift(monitor: Monitor, *, ax: Axes | None = None) -> Axes:
    """Plot the share of a monitor's stream that is flagged, and that shows the leading cause.

    Once there are labels, the error gets a panel below, within the room of `ax`. The upper Axes is returned.
    """
    course, ax = course_of(monitor), axes(ax)
    status = course.status
    if status.rows:
        _draw_shares(course, ax)
    if course.errors:
        _draw_errors(course, _split(ax) if status.rows else ax)
    if status.alarm:
        names = ", ".join(as_text(name, 20) for name in list(monitor.causes)[:2])
        ax.set_title(f"Alarm at row {status.raised_at:,}: {names}" if status.rows else "Alarm: loss", fontsize="medium")
    return ax


def _draw_shares(course: Course, ax: Axes) -> None:
    edges, flagged, causes, status, *_ = course
    ax.stairs(flagged, edges, color="C0", baseline=None, label="flagged", zorder=3)
    ax.axhline(0.05, color="0.3", linestyle=":", linewidth=1)
    for name, fact, shares in causes[:1]:
        label = f"{as_text(name, 20)}: {as_text(fact.partition(' ')[2], 48)}"  # Without its verb.
        ax.stairs(shares, edges, color="C1", linewidth=2, baseline=None, label=label)
    if status.since is not None and status.raised_at is not None:
        ax.fill_betweenx([0, 1], status.since, status.rows, color="C3", alpha=0.08, linewidth=0)
        ax.vlines(status.raised_at, 0, 1, color="C3", linewidth=1)
    ax.set(xlabel="row", ylabel="share of rows", xlim=(0, status.rows), ylim=(-0.03, 1.35), yticks=[0, 0.5, 1])
    ax.legend(**_ABOVE_THE_DATA)


def _draw_errors(course: Course, ax: Axes) -> None:
    recent, low, high, held_out, rows = np.array(course.errors).T
    edges = np.append(0, rows.cumsum())
    ax.stairs(recent, edges, color="C4", baseline=None, label="labelled rows, with a 95% interval")
    ax.stairs(high, edges, baseline=low, fill=True, color="C4", alpha=0.2)
    ax.axhline(held_out[0], color="0.3", linestyle=":", label="held out")
    ax.set(xlabel="labelled row", ylabel="error rate" if course.is_rate else "RMSE", xlim=(0, edges[-1]))
    ax.set_ylim(0, 1.35 * min(high.max(), 3 * recent.max() or np.inf) or 1)
    ax.legend(**_ABOVE_THE_DATA)


def _split(ax: Axes) -> Axes:
    """Shrink `ax` to its upper part, and return new Axes in the lower."""
    if (place := ax.get_subplotspec()) is None:
        left, bottom, width, height = ax.get_position().bounds
        ax.set_position((left, bottom + 0.55 * height, width, 0.45 * height))
        return ax.figure.add_axes((left, bottom, width, 0.35 * height))
    grid = place.subgridspec(2, 1, hspace=0 if ax.figure.get_constrained_layout() else 0.45)
    ax.set_subplotspec(grid[0])
    return ax.figure.add_subplot(grid[1])


def uncertainty_map(
    pe: ProbabilisticEnsemble,
    x: Any,
    y: Any = None,
    *,
    score: str = "epistemic",
    margin: float = 1.0,
    ax: Axes | None = None,
) -> Axes:
    """Colour the plane around the rows `x` (B, 2) by a field of the prediction, `margin` times their range beyond."""
    score, points = checks.choice("score", score, ("novelty", *SCORES)), _columns(x, 2)
    grid = np.meshgrid(*(_around(column, margin) for column in points.T))
    values = getattr(pe.predict(np.stack(grid, -1).reshape(-1, 2)), score).reshape(*grid[0].shape, -1).sum(-1)
    ax = axes(ax)
    ax.figure.colorbar(ax.pcolormesh(*grid, values.cpu(), cmap="Blues", rasterized=True), ax=ax, label=score)
    colours: dict[str, Any] = {"c": "C1"} if y is None else {"c": checks.numbers("y", y).flatten(), "cmap": "autumn"}
    ax.scatter(points[:, 0], points[:, 1], s=10, edgecolors="k", linewidths=0.3, **colours)
    return ax


def regression_band(
    pe: ProbabilisticEnsemble, x: Any, y: Any = None, *, level: float = 0.9, margin: float = 0.5, ax: Axes | None = None
) -> Axes:
    """Plot the mean and an interval of a regression with one input, around the rows `x` (B, 1)."""
    points = _columns(x, 1)[:, 0]
    grid = _around(points, margin)
    out = pe.predict(grid[:, None])
    low, high = (bound[:, 0].cpu() for bound in out.interval(level))
    mean, deviation, ax = out.mean[:, 0].cpu(), out.epistemic[:, 0].sqrt().cpu(), axes(ax)
    ax.fill_between(grid, low, high, color="C0", alpha=0.2, linewidth=0, label=f"{100 * level:g}% interval")
    ax.fill_between(
        grid, mean - deviation, mean + deviation, color="C0", alpha=0.35, linewidth=0, label="± epistemic deviation"
    )
    ax.plot(grid, mean, color="C0", label="mean")
    if y is not None:
        ax.scatter(points, checks.numbers("y", y).reshape(len(points), -1)[:, 0], s=6, color="k", label="data")
    return finish(ax, "input", "output")


def member_pca(pe: ProbabilisticEnsemble, x: Any, *, draws: int = 40, ax: Axes | None = None) -> Axes:
    """Plot each member, and `draws` from its posterior, by the first two principal components of outputs on `x`."""
    from sklearn.decomposition import PCA

    (models, state), features, draws = parts_of(pe), pe.features(x), checks.integer("draws", draws, 2)
    clouds, generator = [], torch.Generator().manual_seed(0)
    calibration = replace(state.applied, doubt=None)
    predictive = Predictive(state.mixture(models.device, state.applied.prior_factor), state.weights, calibration)
    means = torch.cat([scaled_means(predictive, table) for table in features._tables], dim=1)
    for index, weights in enumerate(torch.eye(len(state.members), dtype=torch.float64)):
        drawn = sample(predictive, weights, features._tables, draws, generator)
        cloud = torch.cat([means[index, None].to(drawn), drawn])
        clouds.append(
            (cloud - cloud.mean(-1, keepdim=True) if predictive.likelihood.coupled else cloud).flatten(1).cpu()
        )
    pca, ax = PCA(2, random_state=0), axes(ax)
    for index, cloud in enumerate(pca.fit_transform(torch.cat(clouds).numpy()).reshape(len(clouds), -1, 2)):
        ax.scatter(cloud[1:, 0], cloud[1:, 1], s=10, color=f"C{index}", alpha=0.4, linewidths=0)
        ax.scatter(
            cloud[0, 0], cloud[0, 1], s=70, color=f"C{index}", edgecolors="k", marker="X", label=f"member {index}"
        )
    first, second = (f"component {k + 1} ({share:.0%})" for k, share in enumerate(pca.explained_variance_ratio_))
    return finish(ax, first, second)


def _columns(x: Any, count: int) -> np.ndarray:
    points = checks.numbers("x", x).numpy()
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or points.shape[1] != count or not len(points):
        raise ValueError(f"This plot needs inputs of shape (rows, {count}); got {points.shape}.")
    return points


def _around(values: np.ndarray, margin: float) -> np.ndarray:
    reach = checks.number("margin", margin, 0) * (np.ptp(values) or 1.0)
    return np.linspace(values.min() - reach, values.max() + reach, 200)
