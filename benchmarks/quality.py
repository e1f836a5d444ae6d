"""pe_wrap's defaults beside the plain ensemble, laplace-torch by hand and pytorch-ood's detectors."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pytorch_ood.detector import KNN, EnergyBased, Mahalanobis
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_calibration_error

from pe_wrap import ProbabilisticEnsemble

from .by_hand import Batches, fit_laplace, predict_laplace
from .datasets import Splits, Store
from .networks import DEVICE, SMALL, SMALL_CIFAR, plain_members
from .reporting import mean_and_spread, table
from .shifts import noisy, rotated

Sets = dict[str, Tensor]
"""A value for "test", "shifted" and each foreign set."""


def run(store: Store) -> None:
    digits, clothes, photos, omniglot = *map(store.images, ("mnist", "fashion", "cifar10")), store.omniglot()
    six, held_out = photos.only(6), photos.test[0][photos.test[1] >= 6]
    for name, recipe, data, shift, shifted, ood in (
        ("mnist", SMALL, digits, "60°", rotated(digits.test, 60), {"Omniglot": omniglot, "Fashion": clothes.test[0]}),
        ("fashion", SMALL, clothes, "60°", rotated(clothes.test, 60), {"Omniglot": omniglot, "MNIST": digits.test[0]}),
        ("cifar10-6", SMALL_CIFAR, six, "noise 0.1", noisy(six.test, 0.1), {"held-out classes": held_out}),
    ):
        results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for seed in range(3):
            models = plain_members(store.cache / "small" / name, recipe, *data.train, seed)
            for method, row in _measure(models, data, {"test": data.test[0], "shifted": shifted[0], **ood}).items():
                for column, value in row.items():
                    results[method][column].append(value)
        columns = {**dict.fromkeys(ood, 2), "accuracy": 2, "NLL": 4, "shifted NLL": 2, "shifted ECE": 3, "flagged": 1}
        rows = [
            [m, *(mean_and_spread(r[c], d) if c in r else "" for c, d in columns.items())] for m, r in results.items()
        ]
        header = ["", *(f"AUROC, {o}" for o in ood), "accuracy", "NLL", f"NLL, {shift}", f"ECE, {shift}", "flagged, %"]
        table(f"Trained on {name}", header, rows)


@torch.no_grad()
def _measure(models: Sequence[nn.Module], data: Splits, sets: Sets) -> dict[str, dict[str, float]]:
    """Every method sees only the heads, on features that are computed once."""
    y, ood = data.test[1], list(sets)[2:]
    inputs = sets | {"train": data.train[0], "val": data.val[0]}
    features = {name: torch.stack([_features(model, x) for model in models], 1) for name, x in inputs.items()}
    heads = [_Head(model, index) for index, model in enumerate(models)]
    logits = {name: torch.stack([head(x) for head in heads]).double().cpu() for name, x in features.items()}

    def auroc(scores: Sets) -> dict[str, float]:
        labels = {o: torch.arange(len(y) + len(scores[o])) >= len(y) for o in ood}
        return {o: 100 * float(roc_auc_score(labels[o], torch.cat([scores["test"], scores[o]]).cpu())) for o in ood}

    def quality(probs: Sets) -> dict[str, float]:
        test, shifted = probs["test"].cpu(), probs["shifted"].cpu()
        return {
            "accuracy": 100 * float((test.argmax(1) == y).double().mean()),
            "NLL": float(F.nll_loss(test.log(), y)),
            "shifted NLL": float(F.nll_loss(shifted.log(), y)),
            "shifted ECE": float(multiclass_calibration_error(shifted.float(), y, shifted.shape[1])),
        }

    def by_entropy(probs: Sets) -> dict[str, float]:
        return auroc({name: _entropy(p) for name, p in probs.items()}) | quality(probs)

    def plain(logits: dict[str, Tensor], scaled: bool) -> Sets:
        def nll(temperature: float) -> float:
            return float(F.nll_loss((logits["val"] / temperature).softmax(-1).mean(0).log(), data.val[1]))

        temperature = minimize_scalar(nll, bounds=(0.2, 20), method="bounded").x if scaled else 1.0
        return {name: (logits[name] / temperature).softmax(-1).mean(0) for name in sets}

    def ours(heads: Sequence[nn.Module]) -> tuple[dict[str, float], dict[str, float]]:
        train, val = (features["train"], data.train[1]), (features["val"], data.val[1])
        pe = ProbabilisticEnsemble.from_models(heads, train, val)
        out = {name: pe.predict(features[name]) for name in sets}
        row = auroc({name: o.novelty_score for name, o in out.items()}) | quality({n: o.probs for n, o in out.items()})
        flagged = 100 * float((out["test"].novelty > 0.95).float().mean())
        return row | {"flagged": flagged}, auroc({name: o.epistemic for name, o in out.items()})

    mean = plain(logits, scaled=False)
    rows = dict(zip(("**pe_wrap, `novelty_score`**", "pe_wrap, `epistemic`"), ours(heads), strict=True))
    rows["plain ensemble, entropy"] = by_entropy(mean)
    rows["plain ensemble, mutual information"] = auroc(
        {n: _entropy(mean[n]) - _entropy(logits[n].softmax(-1)).mean(0) for n in sets}
    )
    rows["temperature-scaled, entropy"] = by_entropy(plain(logits, scaled=True))
    with torch.enable_grad():
        posteriors = fit_laplace(heads, Batches(features["train"], data.train[1]))
    rows["laplace-torch by hand, entropy"] = by_entropy(
        {name: torch.cat([predict_laplace(posteriors, part) for part in features[name].split(128)]) for name in sets}
    )
    for name, make in (("Mahalanobis", Mahalanobis), ("KNN", KNN)):
        detectors = [make(None).fit_features(features["train"][:, i], data.train[1]) for i in range(len(models))]
        scores = {
            n: sum(d.predict_features(features[n][:, i]).flatten() for i, d in enumerate(detectors))
            for n in ("test", *ood)
        }
        rows[f"pytorch-ood, {name}"] = auroc(scores)
    rows["pytorch-ood, energy"] = auroc({name: sum(map(EnergyBased.score, logits[name])) for name in sets})

    sharp = {name: 4 * value for name, value in logits.items()}
    rows["logits × 4: pe_wrap"] = ours([_Head(model, index, 4) for index, model in enumerate(models)])[0]
    rows["logits × 4: plain ensemble"] = by_entropy(plain(sharp, scaled=False))
    rows["logits × 4: temperature-scaled"] = by_entropy(plain(sharp, scaled=True))
    return rows


class _Head(nn.Module):
    """A member's last layer, times `factor`, on its own slice of (rows, members, features)."""

    def __init__(self, model: nn.Module, index: int, factor: float = 1.0) -> None:
        super().__init__()
        self.index, self.before, self.layer = index, nn.Identity(), copy.deepcopy(list(model.children())[-1])
        for parameter in self.layer.parameters():
            parameter.data *= factor

    def forward(self, features: Tensor) -> Tensor:
        return self.layer(self.before(features[:, self.index]))


def _features(model: nn.Module, x: Tensor) -> Tensor:
    body = nn.Sequential(*list(model.children())[:-1]).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return torch.cat([body(part.to(DEVICE)) for part in x.split(256)])


def _entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)
