"""Probabilities and intervals on shifted rows, beside simple peers and with each part turned off."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from statistics import mean

import torch
import torch.nn.functional as F
from torch import Tensor

from pe_wrap import ProbabilisticEnsemble

from .datasets import Store
from .reporting import table
from .shifted_sets import Shifted, cases
from .suite.case import batches, outputs
from .suite.metrics import aurocs, quality
from .suite.registry import CASES

OURS, BEFORE, PLAIN = "pe_wrap", "without distance", "plain ensemble"
_ORDINARY, _TURNED = "ordinary", ("mnist × 5", "turned 60°")
_SUITE = [name for name, own in CASES.items() if own.probe is None and own.family != "pixels"]
_NEIGHBOURS, _BANK = 10, 4000
wrap = partial(ProbabilisticEnsemble.from_models, progress=False)

Figures = dict[str, dict[tuple[str, str], float]]
"""By method, and then by case and set."""


def run(store: Store) -> None:
    """Print the suite's table, the classifiers', and then the regressions'."""
    on_the_suite(store)
    nlls: Figures = defaultdict(dict)
    eces: Figures = defaultdict(dict)
    inside: Figures = defaultdict(dict)
    scores: Figures = defaultdict(dict)
    for case in cases(store):
        pe, sets = wrap(case.models, case.train, case.val), {_ORDINARY: case.test, **case.sets}
        ensembles, is_regression = _variants(pe), case.val[1].is_floating_point()
        peers = None if is_regression else _Peers(case, pe)
        if case.train and not is_regression:
            ensembles["the paper's posterior"] = wrap(case.models, case.train, prior_precision="evidence")
        for name, (x, y) in sets.items():
            features = pe.features(iter(x.split(256)))
            for method, own in ensembles.items():
                out = own.predict(features)
                if is_regression:
                    low, high = out.interval(0.9)
                    inside[method][case.name, name] = 100 * ((low <= y) & (y <= high)).float().mean().item()
                    scores[method][case.name, name] = (
                        (high - low + 20 * ((low - y).relu() + (y - high).relu())).mean().item()
                    )
                else:
                    nlls[method][case.name, name] = -out.log_prob(y).mean().item()
                    eces[method][case.name, name] = quality(out.probs, y)["ECE"]
            for method, logs in peers(x, list(features)).items() if peers else ():
                nlls[method][case.name, name] = F.nll_loss(logs, y).item()
                eces[method][case.name, name] = quality(logs.exp(), y)["ECE"]
    _classifiers(nlls, eces)
    rows = [
        [
            method,
            *(
                f"{mean(_of(own[method], ordinary).values()):.{digits}f}"
                for own, digits in ((inside, 1), (scores, 2))
                for ordinary in (True, False)
            ),
        ]
        for method in inside
    ]
    table("The 90% interval", ["", "inside, ordinary", "inside, shifted", "score, ordinary", "score, shifted"], rows)
    ordinary = _of(inside[OURS], ordinary=True)
    table("Ordinary targets inside it", [name for name, _ in ordinary], [[f"{own:.1f}" for own in ordinary.values()]])


def on_the_suite(store: Store) -> None:
    """Print what doubt from distance costs on the suite's test rows, and what it does for `epistemic`."""
    rows, areas = [], defaultdict(list)
    for name in _SUITE:
        case = CASES[name](store, 0)
        variants = _variants(wrap(case.models, case.train, case.val))
        features = {
            key: variants[OURS].features(batches(x)) for key, x in {"test": case.test[0], **case.foreign}.items()
        }
        nlls = []
        for method in (BEFORE, OURS):
            found = {key: variants[method].predict(own) for key, own in features.items()}
            areas[method] += aurocs(case, lambda key, found=found: found[key].epistemic.flatten()).values()
            nlls.append(f"{-found['test'].log_prob(case.test[1]).mean():.4f}")
        rows.append([name, *nlls])
    rows.append([f"AUROC of `epistemic`, {len(areas[OURS])} pairs", *(f"{mean(own):.1f}" for own in areas.values())])
    table("Test NLL", ["", BEFORE, OURS], rows)


def _classifiers(nlls: Figures, eces: Figures) -> None:
    rows = []
    for method, own in nlls.items():
        ordinary, shifted = _of(own, ordinary=True), _of(own, ordinary=False)
        rows.append(
            [
                method,
                *(f"{sum(some.values()) / sum(nlls[PLAIN][key] for key in some):.3f}" for some in (ordinary, shifted)),
                f"{mean(_of(eces[method], ordinary=False).values()):.1f}",
                f"{own[_TURNED] / nlls[PLAIN][_TURNED]:.2f}",
                *(
                    f"{max(value - nlls[BEFORE][key] for key, value in some.items()):+.4f}"
                    for some in (ordinary, shifted)
                ),
            ]
        )
    header = ["", "ordinary", "shifted", "their ECE, %", "MNIST turned by 60°", "worst ordinary", "worst shifted"]
    title = (
        f"NLL over the plain ensemble's on {len(_of(nlls[OURS], False))} shifted sets, and the worst rise over {BEFORE}"
    )
    table(title, header, rows)


def _of(figures: dict[tuple[str, str], float], ordinary: bool) -> dict[tuple[str, str], float]:
    return {key: value for key, value in figures.items() if (key[1] == _ORDINARY) == ordinary}


def _variants(pe: ProbabilisticEnsemble) -> dict[str, ProbabilisticEnsemble]:
    """Turn off each part, and leave the others as they were fitted."""
    models, state = pe._parts
    own, scaling = state.applied, state.applied.scaling
    calibrations = {
        OURS: own,
        BEFORE: replace(own, doubt=None),
        "without the posterior": replace(own, scaling=replace(scaling, spread=0.0)),
        "without the bias": replace(own, scaling=replace(scaling, bias=None)),
        "without pooling": replace(own, scaling=replace(scaling, pooling=None)),
    }
    return {
        name: ProbabilisticEnsemble(models, replace(state, calibration=each)) for name, each in calibrations.items()
    }


class _Peers:
    """Temperature scaling, and our version of density-aware calibration (Tomani et al., ICML 2023).

    Its temperature is a constant plus a weighted sum of each layer's distance to the tenth nearest training row, at
    length 1. The layers are the input and each member's last. Without training rows, the held-out rows serve.
    """

    def __init__(self, case: Shifted, pe: ProbabilisticEnsemble) -> None:
        self._models, bank = case.models, (case.train or case.val)[0][:_BANK]
        self._banks = _layers(bank, list(pe.features(iter(bank.split(256)))))
        x, y = case.val
        logits, distances = self._logits(x), self._distances(x, list(pe.features(iter(x.split(256)))))
        self._fits = {
            "temperature scaling": _fitted(logits, distances[:, :1], y),
            "density-aware": _fitted(logits, distances, y),
        }

    def __call__(self, x: Tensor, features: list[Tensor]) -> dict[str, Tensor]:
        logits, distances = self._logits(x), self._distances(x, features)
        scaled = {name: _scaled(logits, distances[:, : len(own)] @ own) for name, own in self._fits.items()}
        return {PLAIN: _scaled(logits, torch.ones(len(x))), **scaled}

    def _logits(self, x: Tensor) -> Tensor:
        return torch.stack([outputs(model, x) for model in self._models])

    def _distances(self, x: Tensor, features: list[Tensor]) -> Tensor:
        pairs = zip(_layers(x, features), self._banks, strict=True)
        found = [torch.cdist(own, bank).kthvalue(_NEIGHBOURS).values for own, bank in pairs]
        return torch.stack([torch.ones(len(x)), *found], dim=1)


def _layers(x: Tensor, features: list[Tensor]) -> list[Tensor]:
    return [F.normalize(own.float()) for own in (x.flatten(1), *(own[:, :-1] for own in features))]


def _scaled(logits: Tensor, temperatures: Tensor) -> Tensor:
    return (logits / temperatures[:, None]).log_softmax(2).logsumexp(0) - torch.tensor(len(logits)).log()


def _fitted(logits: Tensor, distances: Tensor, y: Tensor) -> Tensor:
    """Return the positive weights with the lowest NLL. Smoothed labels keep them finite if no row is wrong."""
    logs = torch.tensor([0.0] + [-3.0] * (distances.shape[1] - 1), requires_grad=True)
    optimiser = torch.optim.LBFGS([logs], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(_scaled(logits, distances @ logs.exp()), y, label_smoothing=1 / len(y))
        value.backward()
        return value.detach()

    optimiser.step(loss)
    return logs.detach().exp()
