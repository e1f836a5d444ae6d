"""`evaluate` and the `Report` that it returns."""

from __future__ import annotations

import copy
import os
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..base.files import replacing
from ..compat import results
from ..passes.state import State, parts_of
from .baselines import Baselines
from .records import Records, read_records
from .results import results_of
from .tables import as_html, as_text, element, sentences, tables

if TYPE_CHECKING:
    from ..ensemble import ProbabilisticEnsemble


def evaluate(
    pe: ProbabilisticEnsemble,
    test_data: Any,
    *,
    groups: Any = None,
    ood: Mapping[Any, Any] | None = None,
    shifted: Mapping[Any, Any] | None = None,
) -> Report:
    """Measure an ensemble beside the simple recipes, the plain ensemble and the members, in one pass over each set.

    Args:
        pe: A fitted ensemble.
        test_data: Labelled rows that were used neither to train nor to calibrate.
        groups: One id for each example of `test_data`, in their order. The intervals then resample whole groups.
        ood: `{name: data}` of foreign rows to tell from `test_data`. They need no targets.
        shifted: `{name: data}` of labelled rows under a shift. Numbers as names make an axis for `plot.shift`.
    """
    models, state = parts_of(pe)
    for name, sets in (("ood", ood), ("shifted", shifted)):
        if sets is not None and not isinstance(sets, Mapping):
            raise TypeError(
                f'{name} must map names to data, as in {name}={{"noise": loader}}; got {type(sets).__name__}.'
            )
    return Report(
        state,
        read_records(models, state, test_data, "test_data", labelled=True, gated=True, groups=groups),
        {key: read_records(models, state, data, f"ood[{key!r}]", labelled=False) for key, data in (ood or {}).items()},
        {
            key: read_records(models, state, data, f"shifted[{key!r}]", labelled=True)
            for key, data in (shifted or {}).items()
        },
    )


class Report:
    """The result of `evaluate`. It prints as tables and sentences, renders in a notebook, and feeds `pe_wrap.plot`."""

    def __init__(self, state: State, test: Records, ood: dict[Any, Records], shifted: dict[Any, Records]) -> None:
        likelihood = state.fitted.likelihood
        self._task, self._test, self._ood, self._shifted = likelihood.name, test, ood, shifted
        self._results = results_of(likelihood, test, ood, shifted, state.section(Baselines))
        self._results["adapted"] = state.has_changed_heads
        self._results["summary"] = list(sentences(self._results))

    def to_dict(self) -> dict[str, Any]:
        """Return every figure as plain Python values.

        | Keys | Value |
        |---|---|
        | `["test"][method][metric]`, `["shifted"][name][method][metric]` | The metrics below |
        | `["ood"][name][method][score]` | "auroc", "aupr" and "fpr95", against the test rows |
        | `["intervals"]`, then any of those | `[low, high]`. The method "difference" is pe_wrap less the baseline |
        | `["flags"]["test"]`, and by name under "ood" and "shifted" | The shares above a novelty of "0.95" and "0.99" |
        | `["flagged"][group]` | The flagged "share" of "all" test rows, and of each predicted class |
        | `["classes"][method][label]` | "rows", "precision" and "recall" |
        | `["baseline"]` | The method that the verdict is against |
        | `["accuracy_test"]` | The examples that are "better" and "worse" than its, and the sign test's "p" |
        | `["refining_helps"]` | Whether `refine_weights` would clearly help |
        | `["diversity"]` | Kuncheva and Whitaker's "q_statistic", "disagreement", "fleiss_kappa" and "kohavi_wolpert" |
        | `["summary"]`, `["task"]` | The sentences, and the task's name |

        The methods are "pe_wrap", "plain ensemble", "member 0" and so on, and their mean, "single members". Validation
        labels add "temperature-scaled", "averaged, then scaled", "mean logits, scaled", "vector-scaled" and "best
        member", as far as they apply.

        The metrics are "accuracy", "nll", "brier", "ece" and "mce" (the mean and the largest calibration error in 15
        equal bins), and "aurc" (the area under the risk-coverage curve). A regression has "nll", "rmse" and the
        "coverage" of its 90% interval.
        """
        return copy.deepcopy(self._results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page with the sentences, the plots and the tables. It needs the `plot` extra."""
        if not os.fspath(path).lower().endswith((".html", ".htm")):
            raise ValueError(
                f"A report is saved as a web page, so the path must end in .html; got {os.fspath(path)!r}."
            )
        from .page import page

        with replacing(path) as temporary:
            temporary.write_text(page(self), encoding="utf-8")

    def __repr__(self) -> str:
        summary = (
            textwrap.fill(text, 110, initial_indent="- ", subsequent_indent="  ") for text in self._results["summary"]
        )
        return "\n\n".join([*map(as_text, tables(self._results)), "\n".join(summary)]).strip()

    def _repr_html_(self) -> str:
        return "\n".join([self._summary_html(), *map(as_html, tables(self._results))])

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(results.report(stored))

    def _summary_html(self) -> str:
        return "<ul>" + "".join(element("li", text) for text in self._results["summary"]) + "</ul>"
