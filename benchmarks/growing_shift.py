"""The README's figure: confidence, accuracy and the flag as MNIST's digits get noisier, and as they are turned."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch.nn.functional as F
from matplotlib.axes import Axes
from torch import Tensor

from pe_wrap import ProbabilisticEnsemble

from .by_hand import PlainEnsemble
from .datasets import Pair, Store
from .reporting import table
from .shifts import noisy, rotated
from .suite import images

_ROWS = 2000


class Shift(NamedTuple):
    name: str
    apply: Callable[[Pair, float], Pair]
    levels: Sequence[float]


class Answers(NamedTuple):
    """In percent, but for the NLLs."""

    plain_confidence: float
    plain_accuracy: float
    confidence: float
    accuracy: float
    flagged: float
    plain_nll: float
    nll: float


_SHIFTS = (
    Shift("Standard deviation of the noise on MNIST", noisy, [step / 10 for step in range(11)]),
    Shift("Degrees by which MNIST is turned", rotated, range(0, 91, 10)),
)


def run(store: Store, figures: Path) -> None:
    """Draw the suite's five CNNs of the first seed, which saw neither shift in training."""
    case = images.mnist(store, 0)
    pe, plain = ProbabilisticEnsemble.from_models(case.models, case.train, case.val), PlainEnsemble(case.models)
    test = case.test[0][:_ROWS], case.test[1][:_ROWS]
    figure, axes = plt.subplots(1, len(_SHIFTS), figsize=(8.5, 3.1), layout="constrained", sharey=True)
    for ax, shift in zip(axes, _SHIFTS, strict=True):
        curve = [_answers(pe, plain, *shift.apply(test, level)) for level in shift.levels]
        rows = [
            [f"{level:g}", *(f"{value:.3g}" for value in own)] for level, own in zip(shift.levels, curve, strict=True)
        ]
        table(shift.name, ["", *Answers._fields], rows)
        _draw(ax, shift, curve)
    axes[0].set_ylabel("%")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(figures / "shift.png", dpi=100)


def _answers(pe: ProbabilisticEnsemble, plain: PlainEnsemble, x: Tensor, y: Tensor) -> Answers:
    out, plain_probs = pe.predict(x), plain.run(x).cpu()
    plain_confidence, plain_labels = plain_probs.max(1)
    by_row = plain_confidence, plain_labels == y, out.probs.amax(1), out.labels.cpu() == y, out.novelty > 0.95
    nlls = (F.nll_loss(probs.log(), y).item() for probs in (plain_probs, out.probs.cpu()))
    return Answers(*(100 * values.float().mean().item() for values in by_row), *nlls)


def _draw(ax: Axes, shift: Shift, curve: Sequence[Answers]) -> None:
    lines = {
        "plain ensemble: confidence": ([own.plain_confidence for own in curve], "tab:orange", "-"),
        "plain ensemble: accuracy": ([own.plain_accuracy for own in curve], "tab:orange", "--"),
        "pe_wrap: confidence": ([own.confidence for own in curve], "tab:blue", "-"),
        "pe_wrap: accuracy": ([own.accuracy for own in curve], "tab:blue", "--"),
        "pe_wrap: rows flagged": ([own.flagged for own in curve], "tab:green", ":"),
    }
    for label, (values, colour, style) in lines.items():
        ax.plot(shift.levels, values, color=colour, linestyle=style, label=label)
    ax.set(xlabel=shift.name, ylim=(0, 103))
    ax.spines[["top", "right"]].set_visible(False)
