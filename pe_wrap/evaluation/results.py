"""Every figure of a report, from its records."""

import statistics
from typing import Any

import torch

from ..laplace import Likelihood
from . import metrics
from . import metrics as quality
from .baselines import PLAIN, Baselines
from .metrics import Bootstrap, aurocs, interval
from .records import DISTANCE, MEMBERS, OURS, SCORES, Records

Results = dict[str, Any]
LEVELS = ("0.95", "0.99")
_SHARES = ("accuracy", "ece", "coverage")


def results_of(
    task: Likelihood, test: Records, ood: dict[Any, Records], shifted: dict[Any, Records], chosen: Baselines | None
) -> Results:
    """Return what `Report.to_dict` describes, except for the summary."""
    right = [record["loss"] == 0 for method, record in test.items() if _is_member(method)]
    results: Results = {
        "task": task.name,
        "test": _quality(test),
        "shifted": {name: _quality(records) for name, records in shifted.items()},
        "ood": {name: _detection(test, records) for name, records in ood.items()},
        "diversity": metrics.diversity(torch.stack(right)) if task.discrete and len(right) > 1 else {},
        "flagged": _flagged(test[OURS]),
        "flags": {
            "test": _flags(test),
            "ood": {name: _flags(records) for name, records in ood.items()},
            "shifted": {name: _flags(records) for name, records in shifted.items()},
        },
        "classes": {m: _classes(record) for m, record in test.items() if task.discrete and not _is_member(m)},
    }
    results["baseline"] = other = chosen.best if chosen else PLAIN
    if task.discrete:
        results["accuracy_test"] = metrics.sign_test(
            test[other]["loss"] - test[OURS]["loss"], test[OURS]["loss_example"]
        )
    results["refining_helps"] = bool(chosen and chosen.refining_helps)
    results["intervals"] = {
        "test": _quality_intervals(test, results["test"], other),
        "shifted": {n: _quality_intervals(records, results["shifted"][n], other) for n, records in shifted.items()},
        "ood": {name: _auroc_intervals(test, records, results["ood"][name]) for name, records in ood.items()},
    }
    return results


def best_detectors(figures: Results) -> tuple[str, tuple[str, str]]:
    """Return our score for foreign rows, and the best method and score without pe_wrap."""
    others = [(method, score) for method in figures if _is_recipe(method) for score in figures.get(method, ())]
    return next(iter(figures[OURS])), max(others, key=lambda other: figures[other[0]][other[1]]["auroc"])


def _is_member(method: str) -> bool:
    return method.startswith("member ")


def _is_recipe(method: str) -> bool:
    return method not in (OURS, MEMBERS) and not _is_member(method)


def _quality(records: Records) -> Results:
    return _with_member_mean({method: quality.metrics(record) for method, record in records.items()})


def _detection(ordinary: Records, foreign: Records) -> Results:
    return _with_member_mean(
        {
            method: {
                name: metrics.detection(ordinary[method][name], own[name])
                for name in (*SCORES, DISTANCE)
                if name in own
            }
            for method, own in foreign.items()
        }
    )


def _with_member_mean(results: Results) -> Results:
    def mean(values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            return {key: mean([value[key] for value in values]) for key in values[0]}
        return statistics.fmean(values)

    return results | {MEMBERS: mean([found for method, found in results.items() if _is_member(method)])}


def _flags(records: Records) -> dict[str, float]:
    ranks = records[OURS].get("novelty")
    return {} if ranks is None else {level: float((ranks > float(level)).double().mean()) for level in LEVELS}


def _flagged(record: dict[str, torch.Tensor]) -> dict[str, dict[str, float]]:
    if "novelty" not in record:
        return {}
    flags, groups = (record["novelty"] > float(LEVELS[0])).double(), {}
    if "labels" in record:
        sizes, totals = record["labels"].bincount().tolist(), record["labels"].bincount(flags).tolist()
        groups = {str(label): {"rows": size, "share": totals[label] / size} for label, size in enumerate(sizes) if size}
    return {"all": {"rows": len(flags), "share": float(flags.mean())}, **groups}


def _classes(record: dict[str, torch.Tensor]) -> dict[str, dict[str, float]]:
    """A class that is never predicted has a precision of 0."""
    actual, predicted = record["actual"], record["predicted"]
    size = int(torch.maximum(actual, predicted).max()) + 1
    counts = (labels.bincount(minlength=size).tolist() for labels in (actual, predicted, actual[actual == predicted]))
    return {
        str(label): {"rows": rows, "precision": hits / max(calls, 1), "recall": hits / rows}
        for label, (rows, calls, hits) in enumerate(zip(*counts, strict=True))
        if rows
    }


def _quality_intervals(records: Records, figures: Results, other: str) -> Results:
    mean = Bootstrap(records[OURS]["loss_example"])
    draws = {method: quality.resampled(record, mean) for method, record in records.items() if not _is_member(method)}
    found = {m: {k: interval(v, figures[m][k]) for k, v in own.items()} for m, own in draws.items()}
    for own in found.values():
        own |= {metric: _clamped(own[metric]) for metric in _SHARES if metric in own}
    differences = {
        k: interval(v - draws[other][k], figures[OURS][k] - figures[other][k]) for k, v in draws[OURS].items()
    }
    return found | {"difference": differences}


def _auroc_intervals(ordinary: Records, foreign: Records, figures: Results) -> Results:
    means = [Bootstrap(records[OURS]["score_example"], seed) for seed, records in enumerate((ordinary, foreign))]
    score, rival = best_detectors(figures)
    pairs = [(aurocs(ordinary[m][s], foreign[m][s], *means), figures[m][s]["auroc"]) for m, s in ((OURS, score), rival)]
    (ours, own), (theirs, other) = pairs
    return {
        OURS: _clamped(interval(ours, own)),
        "difference": interval(ours - theirs, own - other),
    }


def _clamped(ends: list[float]) -> list[float]:
    return torch.tensor(ends, dtype=torch.float64).clamp(0, 1).tolist()
