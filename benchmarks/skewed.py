"""The two sides of the 90% interval for skewed targets, beside conformalised quantile regression."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from torch import Tensor

from pe_wrap import ProbabilisticEnsemble

from .datasets import Pair, Store
from .networks import Recipe
from .reporting import table
from .suite import readers, tabular
from .suite.architectures import perceptron
from .suite.case import members


def run(store: Store) -> None:
    """Print the percentages below and above each interval, and its mean width in deviations of the targets."""
    rows = []
    for name, (x, y) in _tasks(store):
        train, val, (new, truth) = tabular.split(((x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std())[:, None]), 0)
        models = members(
            store, f"skewed-{name}", 0, 5, Recipe(partial(perceptron, x.shape[1], 64, 64), 15, 1e-2), train
        )
        ours = ProbabilisticEnsemble.from_models(models, train, val, progress=False).predict(new).interval(0.9)
        rows.append([name])
        for low, high in (ours, _conformalised(train, val, new)):
            sides = (f"{100 * side.float().mean():.1f}" for side in (truth < low, truth > high))
            rows[-1] += [*sides, f"{(high - low).mean():.2f}"]
    table("Skewed targets", ["", "below", "above", "width", "peer: below", "above", "width"], rows)


def _tasks(store: Store) -> Iterator[tuple[str, Pair]]:
    yield "prices", readers.california(store)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(16_000, 6, generator=generator)
    signal = 0.5 * x[:, 0] + 0.4 * x[:, 1].sin() + 0.2 * x[:, 2] * x[:, 3]
    yield "counts", (x, torch.poisson((1 + signal).exp(), generator))
    yield "log-normal", (x, signal + torch.randn(len(x), generator=generator).exp())


def _conformalised(train: Pair, val: Pair, new: Tensor) -> list[Tensor]:
    """Boosted quantiles, with each side moved by its held-out errors (Romano, Patterson and Candès, 2019)."""
    ends = []
    for level in (0.05, 0.95):
        model = HistGradientBoostingRegressor(loss="quantile", quantile=level, random_state=0).fit(
            train[0], train[1][:, 0]
        )
        shift = np.quantile(val[1][:, 0].numpy() - model.predict(val[0]), level)
        ends.append(torch.from_numpy(model.predict(new) + shift)[:, None])
    return ends
