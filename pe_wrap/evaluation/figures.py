"""The pictures of a `Report`, which `pe_wrap.plot` offers."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from ..base import checks
from . import metrics
from . import metrics as quality
from .baselines import AFTER, BEST_MEMBER, MEAN_LOGITS, PLAIN, SCALED, VECTOR
from .records import MEMBERS, OURS, SCORES, Records
from .report import Report
from .tables import TITLES, main_methods, shown_methods

try:
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError('Plots need matplotlib. Install the extra: pip install ".[plot]"') from error

_COLOURS = {OURS: "C0", PLAIN: "C1", MEMBERS: "0.55"} | dict.fromkeys(
    (SCALED, AFTER, MEAN_LOGITS, BEST_MEMBER, VECTOR), "C2"
)
_DIAGONAL: dict[str, Any] = {"color": "0.7", "linestyle": ":", "zorder": 0}


def reliability(report: Report, *, shifted: Any = None, ax: Axes | None = None) -> Axes:
    """Plot accuracy against confidence, or for regression the coverage of intervals against their level.

    It shows the test set, or the set named by `shifted`. A marker's area grows with the rows in its bin, and
    pe_wrap's points have 95% intervals.
    """
    records, ax = _labelled(report, shifted), axes(ax)
    for method in main_methods(report._results):
        promised, found, shares = quality.reliability(records[method])
        ax.plot(promised, found, color=_COLOURS[method], label=method)
        if method == OURS:
            low, high = quality.reliability_bounds(records[OURS], records[OURS]["loss_example"])
            ax.vlines(promised, low, high, color=_COLOURS[method], alpha=0.5, linewidth=1)
        if shares is not None:
            ax.scatter(promised, found, s=200 * shares.sqrt(), color=_COLOURS[method], alpha=0.7)
    ax.plot([0, 1], [0, 1], **_DIAGONAL)
    return finish(ax, *(("interval level", "coverage") if shares is None else ("confidence", "accuracy")))


def ood_histogram(report: Report, name: Any = None, *, score: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot a score on the test rows and on the foreign set `name`, with its AUROC.

    The defaults are the first foreign set and `novelty_score`, or `epistemic` without calibration.
    """
    name, foreign = _foreign(report, name)
    available = [known for known in SCORES if known in foreign[OURS]]
    score, ax = checks.choice("score", score or available[0], available), axes(ax)
    values = report._test[OURS][score].numpy(), foreign[OURS][score].numpy()
    low, high = min(v.min() for v in values), max(np.quantile(v, 0.99) for v in values)
    for some, label, colour in zip(values, ("test", as_text(name)), ("C0", "C3"), strict=True):
        shares = np.full(len(some), 1 / len(some))
        ax.hist(some.clip(max=high), 40, range=(low, high), weights=shares, alpha=0.6, color=colour, label=label)
    ax.set_title(f"AUROC {report._results['ood'][name][OURS][score]['auroc']:.3f}")
    return finish(ax, score, "share of rows")


def roc(report: Report, name: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot the ROC curves of the ensemble's and the plain ensemble's scores for the foreign set `name`."""
    (name, foreign), ax = _foreign(report, name), axes(ax)
    for method, style in ((OURS, "-"), (PLAIN, "--")):
        for colour, score in enumerate(SCORES[:3]):
            if score in foreign[method]:
                label = f"{method}, {score} ({report._results['ood'][name][method][score]['auroc']:.3f})"
                ax.plot(
                    *metrics.roc(report._test[method][score], foreign[method][score]), f"C{colour}{style}", label=label
                )
    ax.plot([0, 1], [0, 1], **_DIAGONAL)
    return finish(ax, "test rows flagged", f"{as_text(name)} flagged", "lower right")


def risk_coverage(report: Report, *, shifted: Any = None, ax: Axes | None = None) -> Axes:
    """Plot the error on the most confident rows against the share of rows that is kept."""
    records, ax = _labelled(report, shifted), axes(ax)
    for method in (OURS, PLAIN):
        risk = quality.risk_coverage(records[method]["confidence"], records[method]["loss"])
        ax.plot(np.arange(1, len(risk) + 1) / len(risk), risk, color=_COLOURS[method], label=method)
    return finish(ax, "share of rows kept", "mean squared error" if report._task == "regression" else "error rate")


def shift(report: Report, metric: str = "nll", *, ax: Axes | None = None) -> Axes:
    """Plot a metric over the report's shifted sets, whose names are the levels."""
    results = _checked(report)._results["shifted"]
    if not results:
        raise ValueError("The report has no shifted sets. Pass shifted={level: data} to evaluate.")
    metric, ax = checks.choice("metric", metric, report._results["test"][OURS]), axes(ax)
    numeric = all(isinstance(name, Real) for name in results)
    names = sorted(results) if numeric else list(results)
    places, shown = names if numeric else list(range(len(names))), shown_methods(report._results)
    for method in main_methods(report._results) + [MEMBERS] * (MEMBERS in shown):
        values = [results[name][method][metric] for name in names]
        ax.plot(places, values, "o-", color=_COLOURS[method], label=method, markersize=4)
    if not numeric:
        ax.set_xticks(places, list(map(as_text, names)), rotation=20, ha="right", fontsize="small")
    return finish(ax, "shift", TITLES[metric])


def axes(ax: Axes | None) -> Axes:
    """Return `ax`, or a new one."""
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(5, 3.6), layout="constrained")[1] if ax is None else ax


def finish(ax: Axes, xlabel: str, ylabel: str, legend: Any = "best") -> Axes:
    """Label the axes, and add the legend."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.legend(frameon=False, fontsize="small", loc=legend)
    return ax


def as_text(name: Any, most: int = 30) -> str:
    """Keep matplotlib from reading a user's name as mathematics, or hiding it for a leading underscore."""
    text = str(name) if len(str(name)) <= most else f"{str(name)[: most - 17]}...{str(name)[-14:]}"
    text = text.replace("$", r"\$")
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
