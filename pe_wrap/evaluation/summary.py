"""A report's findings in plain sentences."""

import math
from collections.abc import Iterator

from .baselines import AFTER, BEST_MEMBER, MEAN_LOGITS, PLAIN, SCALED
from .bootstrap import FEWEST
from .quality import INTERVAL
from .records import OURS
from .results import Results, best_detectors

_CALLED = {
    SCALED: "temperature scaling",
    AFTER: "a temperature after averaging",
    MEAN_LOGITS: "a temperature on the mean logits",
    BEST_MEMBER: "the best single member",
    PLAIN: "the unwrapped models",
}


def sentences(results: Results) -> Iterator[str]:
    """Compare pe_wrap with what the user had, and call a difference clear only if its 95% interval excludes 0."""
    test, intervals, flags = results["test"], results["intervals"], results["flags"]
    ours, other, differences = test[OURS], results["baseline"], intervals["test"]["difference"]
    chosen = " That was the best of the simple recipes on the held-out rows." if BEST_MEMBER in test else ""
    yield _nll("On the test rows", test, intervals["test"], other) + chosen
    if results["adapted"]:
        yield "pe_wrap is adapted. The other methods are the models as they were trained, calibrated on the same rows."
    if results["refining_helps"]:
        yield "On the held-out rows other mixture weights are clearly better. Call refine_weights(val_data)."
    if "accuracy" in ours:
        change = ("clearly below", "no clear change from", "clearly above")[1 + _sign(differences["accuracy"])]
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
