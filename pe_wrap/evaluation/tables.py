"""A report as text: its figures in tables, and its findings in plain sentences."""

import html
import math
from collections.abc import Iterator, Mapping

from .baselines import AFTER, BEST_MEMBER, MEAN_LOGITS, PLAIN, SCALED, VECTOR
from .metrics import FEWEST, INTERVAL
from .records import MEMBERS, OURS
from .results import LEVELS, Results, best_detectors

Table = list[list[str]]
"""A header, then the rows."""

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


def shown_methods(results: Results) -> list[str]:
    """List the methods to show. One model's members are its plain ensemble."""
    test = results["test"]
    return [
        method
        for method in (OURS, SCALED, AFTER, MEAN_LOGITS, VECTOR, BEST_MEMBER, PLAIN, MEMBERS)
        if method in test and (method != MEMBERS or "member 1" in test)
    ]


def main_methods(results: Results) -> list[str]:
    """List pe_wrap, the recipe that it is judged against, and the plain ensemble."""
    return list(dict.fromkeys([OURS, results["baseline"], PLAIN]))


def tables(results: Results) -> Iterator[Table]:
    """Yield those that it has the figures for, in order."""
    shown, main = shown_methods(results), main_methods(results)
    yield _figures("test", {method: results["test"][method] for method in shown})
    if intervals := results.get("intervals"):
        rows = {method: intervals["test"][method] for method in main}
        rows[f"pe_wrap less {results['baseline']}"] = intervals["test"]["difference"]
        cells = ([name, *(" to ".join(map(_cell, ends)) for ends in own.values())] for name, own in rows.items())
        yield [["95% intervals", *(TITLES[metric] for metric in rows[OURS])], *cells]
    if rare := rare_classes(results)[:5]:
        own = [(f"{label}, {method}", results["classes"][method][label]) for label in rare for method in main]
        cells = ([name, str(row["rows"]), _cell(row["precision"]), _cell(row["recall"])] for name, row in own)
        yield [["rare classes", "labels", "precision", "recall"], *cells]
    for name, found in results["shifted"].items():
        yield _figures(f"shifted: {name}", {method: found[method] for method in shown})
    for name, found in results["ood"].items():
        methods = dict.fromkeys([OURS, best_detectors(found)[1][0], PLAIN, *([MEMBERS] if MEMBERS in shown else [])])
        yield _figures(f"ood: {name}", {f"{m}, {score}": row for m in methods for score, row in found[m].items()})
    if flagged := results.get("flagged"):
        flags = results["flags"]
        rows = {"test (falsely)": flags["test"]}
        rows |= {f"{kind}: {name}": own for kind in ("ood", "shifted") for name, own in flags[kind].items()}
        yield [
            ["flagged", *(f"novelty > {n}" for n in LEVELS)],
            *([n, *map(_cell, r.values())] for n, r in rows.items()),
        ]
        if len(flagged) > 1:
            yield _by_class(flagged)
    if results["diversity"]:
        yield _figures("diversity", {"members": results["diversity"]})


def as_text(table: Table) -> str:
    """Align the columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table)


def as_html(table: Table) -> str:
    """Keep every name as text."""
    header, *rows = (f"<tr>{''.join(element('td' if n else 'th', c) for c in row)}</tr>" for n, row in enumerate(table))
    return f"<table><thead>{header}</thead><tbody>{''.join(rows)}</tbody></table>"


def element(tag: str, text: str) -> str:
    """The class keeps a notebook from typesetting a name with dollar signs as mathematics."""
    return f'<{tag} class="tex2jax_ignore mathjax_ignore">{html.escape(text)}</{tag}>'


def _cell(value: float) -> str:
    """Write at most four significant digits."""
    if 1e3 <= abs(value) < 1e7:
        return f"{float(f'{value:.4g}'):,.0f}"
    if value == 0 or 1e-4 <= abs(value) < 1:
        return f"{value:.4f}"
    return f"{value:#.4g}" if 1 <= abs(value) < 1e3 else f"{value:.2g}"


def _figures(title: str, rows: Mapping[str, Mapping[str, float]]) -> Table:
    header = [title, *(TITLES[metric] for metric in next(iter(rows.values())))]
    return [header, *([name, *map(_cell, row.values())] for name, row in rows.items())]


def _by_class(groups: Mapping[str, Mapping[str, float]]) -> Table:
    """Show all classes, or the ten whose rates stand furthest above the common one, given their rows."""
    common, classes = groups["all"]["share"], [label for label in groups if label != "all"]
    shown = sorted(classes, key=lambda label: (common - groups[label]["share"]) * groups[label]["rows"] ** 0.5)[:10]
    which = f", {len(shown)} highest of {len(classes)} classes" if len(shown) < len(classes) else ""
    rows = ([f"predicted {n}", str(groups[n]["rows"]), _cell(groups[n]["share"])] for n in sorted(shown, key=int))
    return [[f"test rows flagged{which}", "rows", "novelty > 0.95"], *rows]


_CALLED = {
    SCALED: "temperature scaling",
    AFTER: "a temperature after averaging",
    MEAN_LOGITS: "a temperature on the mean logits",
    VECTOR: "vector (Platt) scaling",
    BEST_MEMBER: "the best single member",
    PLAIN: "the unwrapped models",
}


def sentences(results: Results) -> Iterator[str]:
    """Compare pe_wrap with what the user had, and call a difference clear only if its 95% interval excludes 0."""
    test, intervals, flags = results["test"], results["intervals"], results["flags"]
    ours, other, differences = test[OURS], results["baseline"], intervals["test"]["difference"]
    chosen = (
        " That was the best of the simple recipes on the held-out rows."
        if BEST_MEMBER in test or VECTOR in test
        else ""
    )
    yield _nll("On the test rows", test, intervals["test"], other) + chosen
    if results["adapted"]:
        yield "pe_wrap is adapted. The other methods are the models as they were trained, calibrated on the same rows."
    if results["refining_helps"]:
        yield "On the held-out rows other mixture weights are clearly better. Call refine_weights(val_data)."
    if "accuracy" in ours:
        paired = results["accuracy_test"]
        sign = 0 if paired["p"] >= 0.05 else _sign(differences["accuracy"])
        change = ("clearly below", "no clear change from", "clearly above")[1 + sign]
        yield (
            f"Accuracy is {ours['accuracy']:.1%}, {change} the {test[other]['accuracy']:.1%} of {_CALLED[other]}. "
            f"Confidence is off by {100 * ours['ece']:.1f} points on average (ECE)."
        )
    else:
        low, high = intervals["test"][OURS]["coverage"]
        verdict = "too few" if high < INTERVAL - 0.02 else "too many" if low > INTERVAL + 0.02 else "about as promised"
        yield f"{INTERVAL:.0%} intervals hold {ours['coverage']:.1%} of the test targets: {verdict}."
    if rare := rare_classes(results):
        figures = results["classes"][OURS][rare[0]]
        yield (
            f"The classes are imbalanced: of the {figures['rows']:,} test labels {rare[0]}, {figures['recall']:.0%} "
            f"are found, with a precision of {figures['precision']:.0%}."
        )
    if flags["test"]:
        share, rows = flags["test"]["0.95"], results["flagged"]["all"]["rows"]
        odd = " They may differ from the held-out rows." if share > 0.08 + 0.5 / rows**0.5 else ""
        yield f"novelty > 0.95 flags {share:.1%} of the test rows, where 5% is promised.{odd}"
    else:
        yield "The ensemble is not calibrated and has no novelty flag. Pass val_data before you ship it."
    for name, figures in results["ood"].items():
        (score, (method, rival)), own = best_detectors(figures), intervals["ood"][name]
        verdict = ("is clearly worse", "does not clearly help", "clearly helps")[1 + _sign(own["difference"])]
        caught = f" The flag catches {flags['ood'][name]['0.95']:.0%} of them." if flags["test"] else ""
        yield (
            f'Against the foreign rows "{name}", pe_wrap {verdict}: {score} has an AUROC of '
            f"{figures[OURS][score]['auroc']:.3f}, and the best score without it {figures[method][rival]['auroc']:.3f}."
            + caught
        )
    for name, figures in results["shifted"].items():
        yield _nll(f'Under the shift "{name}"', figures, intervals["shifted"][name], other)


def rare_classes(results: Results) -> list[str]:
    """List the classes with under half of an even share of the test labels, the rarest first."""
    rows = {label: own["rows"] for label, own in results.get("classes", {}).get(OURS, {}).items()}
    return sorted((label for label in rows if 2 * rows[label] * len(rows) < sum(rows.values())), key=rows.__getitem__)


def _nll(where: str, figures: Results, intervals: Results, other: str) -> str:
    low, high = intervals["difference"]["nll"]
    verdict = ("clearly helps", "does not clearly help", "is clearly worse")[1 + _sign([low, high])]
    reach = f"the difference lies between {low:+.2g} and {high:+.2g}"
    return (
        f"{where}, pe_wrap {verdict}: its NLL is {figures[OURS]['nll']:.4g}, against {figures[other]['nll']:.4g} for "
        f"{_CALLED[other]} ({f'fewer than {FEWEST} examples cannot tell' if math.isnan(low) else reach})."
    )


def _sign(interval: list[float]) -> int:
    return (interval[0] > 1e-6) - (interval[1] < -1e-6)
