"""`evaluate` and the `Report` that it returns."""

from __future__ import annotations

import copy
import html
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..ensemble import ProbabilisticEnsemble, parts_of
from ..tasks import TASKS
from ..tasks.gaussian import INTERVAL
from . import metrics
from .records import OURS, PLAIN, SCORES, Records, read_records

MEMBERS = "single members"
TITLES = {
    "accuracy": "accuracy",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE",
    "mce": "MCE",
    "aurc": "AURC",
    "rmse": "RMSE",
    "coverage": f"{INTERVAL:.0%} coverage",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "fpr95": "FPR at 95%",
    "q_statistic": "Q statistic",
    "disagreement": "disagreement",
    "fleiss_kappa": "Fleiss' kappa",
    "kohavi_wolpert": "Kohavi-Wolpert",
}


def evaluate(
    pe: ProbabilisticEnsemble,
    test_data: Any,
    *,
    ood: Mapping[Any, Any] | None = None,
    shifted: Mapping[Any, Any] | None = None,
) -> Report:
    """Measure an ensemble beside the plain ensemble and the single members, in one pass over each set.

    Args:
        pe: A fitted ensemble.
        test_data: Labelled rows that were used neither to train nor to calibrate.
        ood: `{name: data}` of foreign rows to tell from `test_data`. They need no targets.
        shifted: `{name: data}` of labelled rows under a shift. Numbers as names make an axis for `plot.shift`.
    """
    runner, state = parts_of(pe)
    for name, sets in (("ood", ood), ("shifted", shifted)):
        if sets is not None and not isinstance(sets, Mapping):
            raise TypeError(
                f'{name} must map names to data, as in {name}={{"noise": loader}}; got {type(sets).__name__}.'
            )
    return Report(
        state.fitted.task.name,
        read_records(runner, state, test_data, "test_data", labelled=True),
        {key: read_records(runner, state, data, f"ood[{key!r}]", labelled=False) for key, data in (ood or {}).items()},
        {
            key: read_records(runner, state, data, f"shifted[{key!r}]", labelled=True)
            for key, data in (shifted or {}).items()
        },
    )


class Report:
    """The result of `evaluate`. It prints as tables, renders in a notebook, and feeds `pe_wrap.plot`."""

    def __init__(self, task: str, test: Records, ood: dict[Any, Records], shifted: dict[Any, Records]) -> None:
        self._task, self._test, self._ood, self._shifted = task, test, ood, shifted
        right = [record["loss"] == 0 for method, record in test.items() if method not in (OURS, PLAIN)]
        self._results: dict[str, Any] = {
            "task": task,
            "test": _quality(task, test),
            "shifted": {name: _quality(task, records) for name, records in shifted.items()},
            "ood": {name: _detection(test, records) for name, records in ood.items()},
            "diversity": metrics.diversity(torch.stack(right)) if TASKS[task].discrete and len(right) > 1 else {},
            "flagged": _flagged(test[OURS]),
        }

    def to_dict(self) -> dict[str, Any]:
        """Return every figure as plain Python values.

        The keys are `["test"][method][metric]`, `["shifted"][name][method][metric]`,
        `["ood"][name][method][score][metric]`, `["diversity"][measure]`, `["flagged"][group]` and `["task"]`. A group
        is "all" or a predicted class, and has its "rows" and the "share" of them with `novelty > 0.95`. The methods
        are "pe_wrap", "plain ensemble", "member 0" and so on, and their mean, "single members".
        """
        return copy.deepcopy(self._results)

    def __repr__(self) -> str:
        blocks = []
        for rows in self._tables():
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
            blocks.append("\n".join(lines))
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        def line(cells: list[str], tag: str) -> str:
            # The class keeps a notebook from typesetting a name with dollar signs as mathematics.
            escaped = (f'<{tag} class="tex2jax_ignore mathjax_ignore">{html.escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{''.join(escaped)}</tr>"

        return "\n".join(
            f"<table><thead>{line(header, 'th')}</thead>"
            f"<tbody>{''.join(line(row, 'td') for row in rows)}</tbody></table>"
            for header, *rows in self._tables()
        )

    def _tables(self) -> Iterator[list[list[str]]]:
        results, shown = self._results, (OURS, PLAIN, MEMBERS)
        sets = [("test", results["test"]), *((f"shifted: {name}", found) for name, found in results["shifted"].items())]
        for title, found in sets:
            yield _table(title, {method: found[method] for method in shown})
        for name, found in results["ood"].items():
            yield _table(f"ood: {name}", {f"{m}, {score}": row for m in shown for score, row in found[m].items()})
        if flagged := results.get("flagged"):
            yield _flagged_table(flagged)
        if results["diversity"]:
            yield _table("diversity", {"members": results["diversity"]})


def _table(title: str, rows: Mapping[str, Mapping[str, float]]) -> list[list[str]]:
    def cell(value: float) -> str:
        return f"{value:.4f}" if value == 0 or 1e-4 <= abs(value) < 1e5 else f"{value:.1e}"

    header = [title, *(TITLES[metric] for metric in next(iter(rows.values())))]
    return [header, *([name, *map(cell, row.values())] for name, row in rows.items())]


def _flagged(record: Mapping[str, torch.Tensor]) -> dict[Any, dict[str, float]]:
    if "flagged" not in record:
        return {}
    flags, groups = record["flagged"].double(), {}
    if "labels" in record:
        sizes, totals = record["labels"].bincount().tolist(), record["labels"].bincount(flags).tolist()
        groups = {label: {"rows": size, "share": totals[label] / size} for label, size in enumerate(sizes) if size}
    return {"all": {"rows": len(flags), "share": float(flags.mean())}, **groups}


def _flagged_table(groups: Mapping[Any, Mapping[str, float]]) -> list[list[str]]:
    """Show all classes, or the ten whose rates stand furthest above the common one, given their rows."""
    common, classes = groups["all"]["share"], [label for label in groups if label != "all"]
    shown = sorted(classes, key=lambda label: (common - groups[label]["share"]) * groups[label]["rows"] ** 0.5)[:10]
    title = "test rows flagged" + f", {len(shown)} highest of {len(classes)} classes" * (len(shown) < len(classes))
    rows = {"all": groups["all"]} | {f"predicted {label}": groups[label] for label in sorted(shown)}
    return [[title, "rows", "novelty > 0.95"], *([n, str(g["rows"]), f"{g['share']:.4f}"] for n, g in rows.items())]


def _quality(task: str, records: Records) -> dict[str, Any]:
    return _with_member_mean({method: TASKS[task].metrics(record) for method, record in records.items()})


def _detection(ordinary: Records, foreign: Records) -> dict[str, Any]:
    return _with_member_mean(
        {
            method: {
                score: metrics.detection(ordinary[method][score], record[score]) for score in SCORES if score in record
            }
            for method, record in foreign.items()
        }
    )


def _with_member_mean(results: dict[str, Any]) -> dict[str, Any]:
    def mean(values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            return {key: mean([value[key] for value in values]) for key in values[0]}
        return statistics.fmean(values)

    return results | {MEMBERS: mean([found for method, found in results.items() if method not in (OURS, PLAIN)])}
