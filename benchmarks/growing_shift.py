"""The README's figure: confidence and accuracy as MNIST's digits are turned further and further."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
from torch import Tensor

from pe_wrap import ProbabilisticEnsemble

from .by_hand import PlainEnsemble
from .datasets import Store
from .reporting import table
from .shifts import rotated
from .suite import images

_DEGREES, _ROWS = range(0, 91, 10), 2000
_COLOURS = {"plain ensemble": "tab:orange", "pe_wrap": "tab:blue"}


class Answers(NamedTuple):
    """In percent."""

    confidence: float
    accuracy: float


def run(store: Store, figures: Path) -> None:
    """Draw the suite's five CNNs of the first seed, which never saw a turned digit."""
    case = images.mnist(store, 0)
    pe, plain = ProbabilisticEnsemble.from_models(case.models, case.train, case.val), PlainEnsemble(case.models)
    curves: dict[str, list[Answers]] = {name: [] for name in _COLOURS}
    for degrees in _DEGREES:
        x, y = rotated((case.test[0][:_ROWS], case.test[1][:_ROWS]), degrees)
        curves["plain ensemble"].append(_answers(plain.run(x).cpu(), y))
        curves["pe_wrap"].append(_answers(pe.predict(x).probs.cpu(), y))
    rows = [[name, *(f"{own.confidence:.0f} / {own.accuracy:.0f}" for own in curve)] for name, curve in curves.items()]
    table("Confidence / accuracy, %", ["", *(f"{degrees}°" for degrees in _DEGREES)], rows)
    _draw(curves, figures / "shift.png")


def _answers(probs: Tensor, y: Tensor) -> Answers:
    confidence, labels = probs.max(1)
    return Answers(100 * confidence.mean().item(), 100 * (labels == y).float().mean().item())


def _draw(curves: dict[str, list[Answers]], path: Path) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(8, 2.8), layout="constrained", sharey=True)
    for ax, (name, curve) in zip(axes, curves.items(), strict=True):
        confidence, accuracy = zip(*curve, strict=True)
        ax.plot(_DEGREES, confidence, color=_COLOURS[name], marker="o", markersize=4, label="mean confidence")
        ax.plot(_DEGREES, accuracy, color="black", linestyle="--", label="accuracy")
        ax.fill_between(_DEGREES, accuracy, confidence, color=_COLOURS[name], alpha=0.15)
        ax.set(title=name, xlabel="MNIST digits turned by, in degrees", ylim=(0, 103))
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False, loc="lower left")
    axes[0].set_ylabel("%")
    figure.savefig(path, dpi=100)
