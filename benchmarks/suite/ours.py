"""Measure pe_wrap with its defaults, through its public API."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pe_wrap import Prediction, ProbabilisticEnsemble, evaluate

from .case import Case, Labelled, batches
from .metrics import Figures, aurocs, quality


def measure(case: Case) -> Figures:
    """Fit, calibrate and predict. The case may be whole or `heads_only`."""
    pe = ProbabilisticEnsemble.from_models(case.models, as_data(case.train), as_data(case.val), progress=False)
    out = {name: pe.predict(batches(x)) for name, x in {"test": case.test[0], **case.foreign}.items()}
    test, y = out["test"], case.test[1]
    figures = _intervals(test, y) if case.task == "regression" else quality(test.probs, y)
    figures |= {"flagged": flagged(test.novelty)}
    if case.task == "regression":
        figures["NLL"] = evaluate(pe, case.test).to_dict()["test"]["pe_wrap"]["nll"]
    return {
        "pe_wrap": figures,
        "novelty_score": aurocs(case, lambda name: out[name].novelty_score),
        "epistemic": aurocs(case, lambda name: out[name].epistemic),
    }


def flagged(novelty: Tensor) -> float:
    """Return the percentage above 0.95."""
    return _percent(novelty > 0.95)


def as_data(rows: Labelled) -> Any:
    """Return labelled rows in a form that pe_wrap takes."""
    x, y = rows
    return rows if isinstance(x, Tensor) else list(batches(x | {"labels": y}))


def _intervals(out: Prediction, y: Tensor) -> dict[str, float]:
    y, inside = y.to(out.mean.device), {}
    for level in (50, 90, 99):
        low, high = out.interval(level / 100)
        inside[level] = ((low <= y) & (y <= high)).flatten()
    order = out.total.flatten().argsort(stable=True)
    order = order[out.aleatoric.flatten()[order].argsort(stable=True)]
    return {
        **{f"{level}%": _percent(hits) for level, hits in inside.items()},
        **{f"fifth {i}": _percent(hits) for i, hits in enumerate(inside[90][order].tensor_split(5), 1)},
    }


def _percent(flags: Tensor) -> float:
    return 100 * float(flags.float().mean())
