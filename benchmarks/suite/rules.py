"""Other weights for novelty's signals, and how those that are best without a family of cases do on that family."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from statistics import geometric_mean

import torch
from torch import Tensor

from pe_wrap.ood.signals import TAIL

from .metrics import Figures
from .registry import CASES

_CHOICES = {
    ("epistemic", 0.0): (1,),
    ("weak_evidence", 0.0): (0.5, 1, 1.5),
    ("between_classes", 0.0): (0, 0.25, 0.5, 1),
    ("feature_distance", 0.0): (0.5, 0.75, 1, 1.5),
    ("feature_pattern", 0.0): (0, 0.25, 0.5, 1),
    ("feature_distance", TAIL): (0, 1, 2, 3),
    ("feature_pattern", TAIL): (0, 1, 2, 3),
}
"""The weights to try for each signal's surprise beyond a start."""
_RULES = {f"rule: {weights}": weights for weights in itertools.product(*_CHOICES.values())}


def measure(signals: Mapping[str, Mapping[str, Tensor]]) -> Figures:
    """Return each rule's AUROCs, from the signals' ranks on "test" and each foreign set. No class is corrected."""
    scores = {name: _scores(own).sort().values for name, own in signals.items()}
    test, found = scores.pop("test"), {}
    for name, own in scores.items():
        below = torch.searchsorted(test, own) + torch.searchsorted(test, own, right=True)
        found[f"AUROC, {name}"] = (50 * below.double().mean(1) / test.shape[1]).tolist()
    return {rule: {key: values[index] for key, values in found.items()} for index, rule in enumerate(_RULES)}


def left_out(means: Mapping[str, Figures]) -> dict[str, Figures]:
    """Give each case the AUROCs of the rule with the lowest shortfall on the other families, if any were run."""
    chosen = {}
    for family in {CASES[name].family for name in means}:
        others = [own for name, own in means.items() if CASES[name].family != family and not CASES[name].twin]
        if others:
            merits = {rule: shortfall([v for own in others for v in own[rule].values()]) for rule in _RULES}
            chosen[family] = min(merits, key=merits.__getitem__)
    return {
        name: {method: row for method, row in own.items() if method not in _RULES}
        | ({"family left out": own[chosen[CASES[name].family]]} if CASES[name].family in chosen else {})
        for name, own in means.items()
    }


def shortfall(aurocs: list[float]) -> float:
    """Halving a small gap to 100 counts as much as halving a large one."""
    return geometric_mean(100.3 - value for value in aurocs)


def _scores(ranks: Mapping[str, Tensor]) -> Tensor:
    """Return (rules, rows). A signal that the task lacks adds nothing."""
    absent = torch.zeros_like(ranks["epistemic"])
    terms = [-torch.log1p(-ranks.get(name, absent).clamp(max=1 - 1e-7)) - start for name, start in _CHOICES]
    return torch.tensor(list(_RULES.values())) @ torch.stack(terms).clamp(min=0).float().cpu()
