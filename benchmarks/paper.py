"""The experiments of Wang and Ji (2023): in a reduced setting for a CPU, or in their own for a GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

from pe_wrap import ProbabilisticEnsemble, evaluate, refine_members

from .baselines import anchored_members, hyper_members
from .by_hand import PlainEnsemble
from .datasets import Pair, Splits, Store
from .networks import PAPER_CIFAR, PAPER_MNIST, SMALL, SMALL_CIFAR, Recipe, cached, plain_members
from .reporting import mean_and_spread, table
from .shifts import attacked, noisy, rotated

OURS, PLAIN = "pe_wrap", "plain ensemble"
PUBLISHED = {
    "single Laplace": 97.87,
    "plain ensemble": 97.92,
    "AUEL": 98.02,
    "AUEL + Laplace": 98.49,
    "refined + Laplace": 98.95,
    "Hyper-E": 97.97,
    "Hyper-E + Laplace": 98.56,
    "Bayes-E": 97.42,
    "Bayes-E + Laplace": 98.21,
}
"""AUROC of MNIST against Omniglot, from the paper's Tables 1 and 3."""

Results = dict[str, list[dict[str, float]]]


@dataclass(frozen=True)
class Experiment:
    """One training set, with its foreign sets and one shifted set."""

    folder: Path
    recipe: Recipe
    data: Splits
    ood: dict[str, Tensor]
    shift: tuple[str, Pair]

    def as_in_paper(self, models: Sequence[nn.Module], **options: Any) -> ProbabilisticEnsemble:
        """`full`, 200 draws in all, the evidence's prior and no calibration."""
        options = {"structure": "full", "draws_per_member": 200 // len(models), "novelty_layers": ()} | options
        return ProbabilisticEnsemble.from_models(
            _faster(models), self.data.train, **{"prior_precision": "evidence"} | options
        )

    def with_defaults(self, models: Sequence[nn.Module], **options: Any) -> ProbabilisticEnsemble:
        return ProbabilisticEnsemble.from_models(_faster(models), self.data.train, self.data.val, **options)

    def plain(self, seed: int) -> list[nn.Module]:
        return plain_members(self.folder, self.recipe, *self.data.train, seed)

    def auel(self, seed: int, a: float = 0.05) -> list[nn.Module]:
        """Each member starts as the plain ensemble's does and sees the same batches, so only the weights differ."""
        models, grown = self.plain(seed)[:1], []

        def train(model: nn.Module) -> None:
            if not grown:
                grown.append(self.as_in_paper(models, draws_per_member=40))
            for newcomer in models[len(grown[0].members) :]:
                grown[0].add(*_faster([newcomer]), self.data.train)
            self.recipe.train(model, *self.data.train, grown[0].auel_weights(self.data.train, a=a))

        for i in range(1, 5):
            models.append(cached(self.folder / f"auel-{a}-{seed}-{i}.pt", 100 * seed + i, self._make, train))
        return models

    def refined(self, seed: int, rate: float = 1e-4, epochs: int = 1) -> list[nn.Module]:
        done: list[ProbabilisticEnsemble] = []

        def copy_refined(index: int, model: nn.Module) -> None:
            if not done:
                pe = self.as_in_paper(self.auel(seed), seed=seed, batch_size=self.recipe.batch_size)
                done.append(refine_members(pe, self.data.train, learning_rate=rate, epochs=epochs))
            model.load_state_dict(done[0].members[index].model.state_dict())

        paths = [self.folder / f"refined-{rate}-{epochs}-{seed}-{i}.pt" for i in range(5)]
        return [cached(path, 0, self._make, partial(copy_refined, i)) for i, path in enumerate(paths)]

    def measure(self, pe: ProbabilisticEnsemble) -> dict[str, dict[str, float]]:
        """Return one table row for each way of reading the ensemble, and its diversity."""
        found = evaluate(pe, self.data.test, ood=self.ood, shifted=dict([self.shift])).to_dict()
        name, shifted = next(iter(found["shifted"].items()))

        def row(method: str, score: str) -> dict[str, float]:
            return {
                **{f"AUROC, {key}": 100 * sets[method][score]["auroc"] for key, sets in found["ood"].items()},
                "test NLL": found["test"][method]["nll"],
                f"NLL, {name}": shifted[method]["nll"],
                f"ECE, {name}": shifted[method]["ece"],
            }

        rows = {"plain": row(PLAIN, "epistemic" if len(pe.members) > 1 else "total"), "laplace": row(OURS, "epistemic")}
        if "novelty_score" in next(iter(found["ood"].values()))[OURS]:
            rows["novelty"] = row(OURS, "novelty_score")
        return rows | {"diversity": found["diversity"]}

    def _make(self) -> nn.Module:
        return self.recipe.network(int(self.data.train[1].max()) + 1)


def mnist(store: Store, full: bool = False) -> Experiment:
    data, ood = store.images("mnist"), {"Omniglot": store.omniglot(), "Fashion": store.images("fashion").test[0]}
    folder = store.cache / ("paper" if full else "small") / "mnist"
    return Experiment(folder, PAPER_MNIST if full else SMALL, data, ood, ("60°", rotated(data.test, 60)))


def cifar(store: Store, full: bool = False) -> Experiment:
    """Train on the first six classes, and hold out frogs, horses, ships and trucks."""
    whole = store.images("cifar10")
    data, ood = whole.only(6), {"held-out classes": whole.test[0][whole.test[1] >= 6]}
    folder = store.cache / ("paper" if full else "small") / "cifar10-6"
    return Experiment(folder, PAPER_CIFAR if full else SMALL_CIFAR, data, ood, ("noise 0.1", noisy(data.test, 0.1)))


def run(store: Store, figures: Path, full: bool) -> None:
    digits, photos = mnist(store, full), cifar(store, full)
    compare("MNIST", digits, seeds=3, with_baselines=True)
    draw_shifts(digits, figures / "mnist-shifts.png")
    compare("CIFAR-10, six classes", photos, seeds=3 if full else 1, with_baselines=False)


def compare(title: str, experiment: Experiment, seeds: int, with_baselines: bool) -> None:
    paper: Results = defaultdict(list)
    diversity: Results = defaultdict(list)
    for seed in range(seeds):
        ensembles: dict[str, tuple[list[nn.Module], dict[str, Any]]] = {
            "single": (experiment.plain(seed)[:1], {}),
            PLAIN: (experiment.plain(seed), {}),
            "AUEL": (experiment.auel(seed), {}),
            "refined": (experiment.refined(seed), {}),
        }
        if with_baselines:
            setting = (experiment.folder, experiment.recipe, experiment.data, seed)
            anchored, anchors = anchored_members(*setting)
            ensembles["Hyper-E"] = hyper_members(*setting), {}
            ensembles["Bayes-E"] = anchored, {"prior_mean": [list(anchor.modules())[-1] for anchor in anchors]}
        for name, (models, options) in ensembles.items():
            rows = experiment.measure(experiment.as_in_paper(models, **options))
            if name != "single":
                paper[name].append(rows["plain"])
                diversity[name].append(rows["diversity"])
            paper["single Laplace" if name == "single" else f"{name} + Laplace"].append(rows["laplace"])
    results_table(
        f"{title}: the paper's configuration, mutual information", paper, PUBLISHED if with_baselines else None
    )
    results_table(f"{title}: diversity", diversity)


def draw_shifts(experiment: Experiment, path: Path) -> None:
    """Plot calibration on 1,000 test rows of the first seed. FGSM attacks each method through its own output."""
    test, plain, auel = (
        (experiment.data.test[0][:1000], experiment.data.test[1][:1000]),
        experiment.plain(0),
        experiment.auel(0),
    )
    paper, defaults, network = experiment.as_in_paper(auel), experiment.with_defaults(plain), PlainEnsemble(plain)
    methods = [
        (PLAIN, defaults, PLAIN, lambda x: network(x).log()),
        ("AUEL + Laplace, as in the paper", paper, OURS, paper),
        ("pe_wrap's defaults", defaults, OURS, defaults),
    ]
    figure, axes = plt.subplots(2, 3, figsize=(10, 5.5), layout="constrained", sharex="col")
    for label, pe, method, log_probs in methods:
        shifts = {
            "rotation in degrees": {degrees: rotated(test, degrees) for degrees in range(0, 181, 20)},
            "deviation of Gaussian noise": {k / 20: noisy(test, k / 20) for k in range(6)},
            "size of the FGSM step": attacked(test, log_probs, [k / 20 for k in range(6)]),
        }
        for column, (name, sets) in zip(axes.T, shifts.items(), strict=True):
            found = evaluate(pe, test, shifted=sets).to_dict()["shifted"]
            for ax, metric in zip(column, ("nll", "ece"), strict=True):
                ax.plot(list(found), [level[method][metric] for level in found.values()], ".-", label=label)
                ax.set(ylabel=metric.upper(), xlabel=name if metric == "ece" else "")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)


def _faster(models: Sequence[nn.Module]) -> list[nn.Module]:
    return [model.to(memory_format=torch.channels_last) for model in models]  # type: ignore[call-overload]


def results_table(title: str, results: Results, published: dict[str, float] | None = None) -> None:
    columns = list(next(iter(results.values()))[0])
    digits = {column: 2 if column.startswith(("AUROC", "NLL")) else 3 if "ECE" in column else 4 for column in columns}
    rows = [
        [name, *(mean_and_spread([run[c] for run in runs], digits[c]) for c in columns)]
        + ([] if published is None else [published.get(name, "")])
        for name, runs in results.items()
    ]
    table(title, ["", *columns, *([] if published is None else ["the paper's AUROC, Omniglot"])], rows)
