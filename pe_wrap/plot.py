"""Pictures of an ensemble and of its `Report`. Each draws on `ax`, or on a new figure, and returns the Axes."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from .base import checks
from .ensemble import ProbabilisticEnsemble, parts_of
from .evaluation import metrics
from .evaluation.records import OURS, PLAIN, SCORES, Records
from .evaluation.report import MEMBERS, TITLES, Report
from .predictive.sampling import sample
from .tasks import TASKS, Draws, discrete

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError('pe_wrap.plot needs matplotlib. Install the extra: pip install ".[plot]"') from error

__all__ = [
    "member_pca",
    "ood_histogram",
    "regression_band",
    "reliability",
    "risk_coverage",
    "roc",
    "shift",
    "uncertainty_map",
]

_COLOURS = {OURS: "C0", PLAIN: "C1", MEMBERS: "0.55"}
_DIAGONAL: dict[str, Any] = {"color": "0.7", "linestyle": ":", "zorder": 0}


def reliability(report: Report, *, shifted: Any = None, ax: Axes | None = None) -> Axes:
    """Plot accuracy against confidence, or for regression the coverage of intervals against their level.

    It shows the test set, or the set named by `shifted`. A marker's area grows with the rows in its bin.
    """
    records, ax, task = _labelled(report, shifted), _axes(ax), TASKS[report._task]
    for method in (OURS, PLAIN):
        promised, found, shares = task.reliability(records[method])
        ax.plot(promised, found, color=_COLOURS[method], label=method)
        if shares is not None:
            ax.scatter(promised, found, s=200 * shares.sqrt(), color=_COLOURS[method], alpha=0.7)
    ax.plot([0, 1], [0, 1], **_DIAGONAL)
    return _finish(ax, *task.reliability_axes)


def ood_histogram(report: Report, name: Any = None, *, score: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot a score on the test rows and on the foreign set `name`, with its AUROC.

    The defaults are the first foreign set and `novelty_score`, or `epistemic` without calibration.
    """
    name, foreign = _foreign(report, name)
    available = [known for known in SCORES if known in foreign[OURS]]
    score, ax = checks.choice("score", score or available[0], available), _axes(ax)
    values = report._test[OURS][score].numpy(), foreign[OURS][score].numpy()
    low, high = min(v.min() for v in values), max(np.quantile(v, 0.99) for v in values)
    for some, label, colour in zip(values, ("test", _text(name)), ("C0", "C3"), strict=True):
        shares = np.full(len(some), 1 / len(some))
        ax.hist(some.clip(max=high), 40, range=(low, high), weights=shares, alpha=0.6, color=colour, label=label)
    ax.set_title(f"AUROC {report._results['ood'][name][OURS][score]['auroc']:.3f}")
    return _finish(ax, score, "share of rows")


def roc(report: Report, name: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot the ROC curves of the ensemble's and the plain ensemble's scores for the foreign set `name`."""
    (name, foreign), ax = _foreign(report, name), _axes(ax)
    for method, style in ((OURS, "-"), (PLAIN, "--")):
        for colour, score in enumerate(SCORES[:3]):
            if score in foreign[method]:
                label = f"{method}, {score} ({report._results['ood'][name][method][score]['auroc']:.3f})"
                ax.plot(
                    *metrics.roc(report._test[method][score], foreign[method][score]), f"C{colour}{style}", label=label
                )
    ax.plot([0, 1], [0, 1], **_DIAGONAL)
    return _finish(ax, "test rows flagged", f"{_text(name)} flagged", "lower right")


def risk_coverage(report: Report, *, shifted: Any = None, ax: Axes | None = None) -> Axes:
    """Plot the error on the most confident rows against the share of rows that is kept."""
    records, ax = _labelled(report, shifted), _axes(ax)
    for method in (OURS, PLAIN):
        risk = discrete.risk_coverage(records[method]["confidence"], records[method]["loss"])
        ax.plot(np.arange(1, len(risk) + 1) / len(risk), risk, color=_COLOURS[method], label=method)
    return _finish(ax, "share of rows kept", TASKS[report._task].loss_name)


def shift(report: Report, metric: str = "nll", *, ax: Axes | None = None) -> Axes:
    """Plot a metric over the report's shifted sets, whose names are the levels."""
    results = _checked(report)._results["shifted"]
    if not results:
        raise ValueError("The report has no shifted sets. Pass shifted={level: data} to evaluate.")
    metric, ax = checks.choice("metric", metric, report._results["test"][OURS]), _axes(ax)
    numeric = all(isinstance(name, Real) for name in results)
    names = sorted(results) if numeric else list(results)
    for method, colour in _COLOURS.items():
        values = [results[name][method][metric] for name in names]
        ax.plot(names if numeric else list(map(_text, names)), values, "o-", color=colour, label=method, markersize=4)
    return _finish(ax, "shift", TITLES[metric])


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
    ax = _axes(ax)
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
    mean, deviation, ax = out.mean[:, 0].cpu(), out.epistemic[:, 0].sqrt().cpu(), _axes(ax)
    ax.fill_between(grid, low, high, color="C0", alpha=0.2, linewidth=0, label=f"{100 * level:g}% interval")
    ax.fill_between(
        grid, mean - deviation, mean + deviation, color="C0", alpha=0.35, linewidth=0, label="± epistemic deviation"
    )
    ax.plot(grid, mean, color="C0", label="mean")
    if y is not None:
        ax.scatter(points, checks.numbers("y", y).reshape(len(points), -1)[:, 0], s=6, color="k", label="data")
    return _finish(ax, "input", "output")


def member_pca(pe: ProbabilisticEnsemble, x: Any, *, draws: int = 40, ax: Axes | None = None) -> Axes:
    """Plot each member, and `draws` from its posterior, by the first two principal components of outputs on `x`."""
    from sklearn.decomposition import PCA

    (runner, state), features, draws = parts_of(pe), pe.features(x), checks.integer("draws", draws, 2)
    clouds, generator, mixture = [], torch.Generator().manual_seed(0), runner.mixture(state)
    for index, weights in enumerate(torch.eye(len(state.members), dtype=torch.float64)):
        drawn = sample(mixture, weights, features._batches, draws, generator)
        mean = torch.cat([batch[index].mean for batch in features._batches]).to(drawn)
        cloud = torch.cat([state.applied.scaling(Draws(mean, mean)).mean[None], drawn])
        clouds.append((cloud - cloud.mean(-1, keepdim=True) if mixture.task.coupled else cloud).flatten(1).cpu())
    pca, ax = PCA(2, random_state=0), _axes(ax)
    for index, cloud in enumerate(pca.fit_transform(torch.cat(clouds).numpy()).reshape(len(clouds), -1, 2)):
        ax.scatter(cloud[1:, 0], cloud[1:, 1], s=10, color=f"C{index}", alpha=0.4, linewidths=0)
        ax.scatter(
            cloud[0, 0], cloud[0, 1], s=70, color=f"C{index}", edgecolors="k", marker="X", label=f"member {index}"
        )
    first, second = (f"component {k + 1} ({share:.0%})" for k, share in enumerate(pca.explained_variance_ratio_))
    return _finish(ax, first, second)


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=(5, 3.6), layout="constrained")[1] if ax is None else ax


def _finish(ax: Axes, xlabel: str, ylabel: str, legend: Any = "best") -> Axes:
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.legend(frameon=False, fontsize="small", loc=legend)
    return ax


def _text(name: Any) -> str:
    """Keep matplotlib from reading a user's name as mathematics, or hiding it for a leading underscore."""
    text = str(name).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _checked(report: Report) -> Report:
    if not isinstance(report, Report):
        raise TypeError(f"This plot takes the Report that evaluate returns; got {type(report).__name__}.")
    return report


def _named(sets: Mapping[Any, Records], name: Any, kind: str) -> Records:
    if name not in sets:
        raise ValueError(f"The report has no {kind} set {name!r}; it has {list(sets)}. Pass {kind}= to evaluate.")
    return sets[name]


def _labelled(report: Report, shifted: Any) -> Records:
    return _checked(report)._test if shifted is None else _named(report._shifted, shifted, "shifted")


def _foreign(report: Report, name: Any) -> tuple[Any, Records]:
    name = next(iter(_checked(report)._ood), None) if name is None else name
    return name, _named(report._ood, name, "ood")


def _columns(x: Any, count: int) -> np.ndarray:
    points = checks.numbers("x", x).numpy()
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or points.shape[1] != count or not len(points):
        raise ValueError(f"This plot needs inputs of shape (rows, {count}); got {points.shape}.")
    return points


def _around(values: np.ndarray, margin: float) -> np.ndarray:
    reach = checks.number("margin", margin, 0) * (np.ptp(values) or 1.0)
    return np.linspace(values.min() - reach, values.max() + reach, 200)
