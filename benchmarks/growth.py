"""What ten times the members, the width or the pixels cost."""

from __future__ import annotations

import copy
from functools import partial

import torch
from torch import Tensor, nn

from pe_wrap import ProbabilisticEnsemble

from .by_hand import Batches, PlainEnsemble
from .datasets import Store
from .networks import DEVICE
from .reporting import side_by_side, table

Problem = tuple[list[nn.Module], Tensor, int]
"""The models, their inputs, and the size of a batch."""


def run(store: Store) -> None:
    """Print each step's time at the smaller size, and how many times as long it takes at the larger."""
    torch.manual_seed(0)
    pairs = {
        "5 to 50 members": (_perceptrons(5, 128), _perceptrons(50, 128)),
        "128 to 1,280 features": (_perceptrons(5, 128), _perceptrons(5, 1280)),
        "64² to 202² pixels": (_segmenter(64), _segmenter(202)),
    }
    rows = []
    for name, pair in pairs.items():
        small, large = (_times(*problem) for problem in pair)
        rows.append([name, *(f"{1e3 * small[step]:,.0f} ms, × {large[step] / small[step]:.1f}" for step in small)])
    table("Ten times the size", ["", "plain pass", "fit", "calibrate", "predict"], rows)


def _perceptrons(members: int, width: int) -> Problem:
    models: list[nn.Module] = [
        nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, 10)) for _ in range(members)
    ]
    return models, torch.randn(4000, 32), 256


def _segmenter(side: int) -> Problem:
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 10, 1))
    return [model], torch.randn(24, 3, side, side), 4


def _times(models: list[nn.Module], x: Tensor, size: int) -> dict[str, float]:
    """Fit on one half of the rows, and calibrate and predict on the other. Labels are drawn from the first model."""
    plain = PlainEnsemble([model.to(DEVICE).eval() for model in models])
    with torch.no_grad():
        y = torch.distributions.Categorical(logits=models[0](x.to(DEVICE)).movedim(1, -1)).sample().cpu()
    train, held_out = (Batches(*half, size) for half in zip(x.chunk(2), y.chunk(2), strict=True))
    pe = ProbabilisticEnsemble.from_models(models, train, held_out)
    works = {
        "plain": partial(plain.run, held_out.dataset, size),
        "fit": partial(ProbabilisticEnsemble.from_models, models, train),
        "calibrate": partial(copy.copy(pe).calibrate, held_out),
        "predict": partial(pe.predict, held_out),
    }
    return side_by_side(works, 3, warm=False)
