"""pe_wrap with what users really have: ten foreign rows, or 300 rows and no training data."""

from __future__ import annotations

from statistics import mean

import torch

from pe_wrap import ProbabilisticEnsemble

from .case import Case, Inputs, batches
from .metrics import Figures, aurocs, quality
from .ours import as_data, flagged

_SHOWN, _OWN = 10, 300


def measure(case: Case) -> Figures:
    """Show each foreign set's first ten rows in turn. No set's first ten rows are scored."""
    pe = ProbabilisticEnsemble.from_models(case.models, as_data(case.train), as_data(case.val), progress=False)
    sets = {"test": case.test[0], **{name: _rows(x, slice(_SHOWN, None)) for name, x in case.foreign.items()}}
    features = {name: pe.features(batches(x)) for name, x in sets.items()}

    def detection() -> dict[str, float]:
        return aurocs(case, lambda name: pe.predict(features[name]).novelty_score)

    before, same, others, rates = detection(), {}, {}, []
    for name, x in case.foreign.items():
        pe.calibrate(as_data(case.val), foreign=batches(_rows(x, slice(_SHOWN))))
        after, own = detection(), f"AUROC, {name}"
        same[own] = after.pop(own)
        others |= {f"{name} → {key[7:]}": value - before[key] for key, value in after.items()}
        rates.append(flagged(pe.predict(features["test"]).novelty))
    return {"10 foreign rows": same | {"flagged": mean(rates)}, "other kinds": others} | _without_training_rows(case)


def _without_training_rows(case: Case) -> Figures:
    """Take 300 held-out rows, or all that there are."""
    own = _rows(case.val[0], slice(_OWN)), case.val[1][:_OWN]
    pe = ProbabilisticEnsemble.from_models(case.models, val_data=as_data(own), progress=False)
    out = {name: pe.predict(batches(x)) for name, x in {"test": case.test[0], **case.foreign}.items()}
    figures = aurocs(case, lambda name: out[name].novelty_score) | {"flagged": flagged(out["test"].novelty)}
    return {"300 rows alone": figures | ({} if case.task == "regression" else quality(out["test"].probs, case.test[1]))}


def _rows(x: Inputs, rows: slice) -> Inputs:
    return x[rows] if isinstance(x, torch.Tensor) else {key: value[rows] for key, value in x.items()}
