"""The plain ensemble, and the usual ways to rescale it on held-out rows."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from probmetrics.calibrators import SMSCalibrator, SVSCalibrator
from scipy.optimize import minimize_scalar
from torch import Tensor

from .case import Case, outputs
from .metrics import Figures, aurocs, entropy, quality


def measure(case: Case) -> Figures:
    """Vector and matrix scaling are probmetrics' regularised ones (Berta et al., 2026), with their defaults."""
    sets = {name: x for name, x in case.inputs().items() if name != "train"}
    logits = {name: torch.stack([outputs(model, x) for model in case.models]).double() for name, x in sets.items()}
    if case.task == "regression":
        return {"plain variance": aurocs(case, lambda name: logits[name].var(0))}

    def probs(name: str, temperature: float = 1.0) -> Tensor:
        return (logits[name] / temperature).softmax(-1).mean(0)

    def nll(log_temperature: float) -> float:
        return float(F.nll_loss(probs("val", math.exp(log_temperature)).log(), case.val[1]))

    def information(name: str) -> Tensor:
        """One network has no mutual information, so its entropy stands in."""
        own = entropy(logits[name].softmax(-1)).mean(0) if len(case.models) > 1 else 0
        return entropy(probs(name)) - own

    best = math.exp(minimize_scalar(nll, bounds=(-3, 3), method="bounded").x)
    found = {
        "plain": quality(probs("test"), case.test[1]),
        "temperature": quality(probs("test", best), case.test[1]),
        "plain entropy": aurocs(case, lambda name: entropy(probs(name))),
        "plain MI": aurocs(case, information),
    }
    for method, make in (("vector", SVSCalibrator), ("matrix", SMSCalibrator)):
        for setting, temperature in (("on the plain mixture", 1.0), ("on the temperature-scaled mixture", best)):
            calibrator = make().fit(probs("val", temperature).numpy(), case.val[1].numpy())
            scaled = torch.from_numpy(calibrator.predict_proba(probs("test", temperature).numpy()))
            found[f"{method}: {setting}"] = quality(scaled, case.test[1])
    return found
