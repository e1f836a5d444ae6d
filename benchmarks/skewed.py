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
from .suite.case import members, sample

_DRAWS = 5
"""How often the rows outside training are split into held-out and test rows."""


def run(store: Store) -> None:
    """Print the percentages below and above each interval, and its mean width in deviations of the targets."""
    rows = []
    for name, (x, y) in _tasks(store):
        train, val, test = tabular.split(((x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std())[:, None]), 0)
        models = members(
            store, f"skewed-{name}", 0, 5, Recipe(partial(perceptron, x.shape[1], 64, 64), 15, 1e-2), train
        )
        pe, peer = ProbabilisticEnsemble.from_models(models, train, progress=False), _boosted(train)
        figures = []
        for seed in range(_DRAWS):
            columns = (
                own.tensor_split([len(val[1])])
                for own in sample(10**6, *map(torch.cat, zip(val, test, strict=True)), seed=seed)
            )
            held_out, (new, truth) = zip(*columns, strict=True)
            intervals = pe.calibrate(held_out).predict(new).interval(0.9), _conformalised(peer, held_out, new)
            figures.append(
                [
                    own.double().mean()
                    for low, high in intervals
                    for own in (100 * (truth < low), 100 * (truth > high), high - low)
                ]
            )
        rows.append([name, *(f"{own:.2f}" for own in torch.tensor(figures).mean(0))])
    table("Skewed targets", ["", "below", "above", "width", "peer: below", "above", "width"], rows)


def _tasks(store: Store) -> Iterator[tuple[str, Pair]]:
    yield "prices", readers.california(store)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(16_000, 6, generator=generator)
    signal = 0.5 * x[:, 0] + 0.4 * x[:, 1].sin() + 0.2 * x[:, 2] * x[:, 3]
    yield "counts", (x, torch.poisson((1 + signal).exp(), generator))
    yield "log-normal", (x, signal + torch.randn(len(x), generator=generator).exp())


def _boosted(train: Pair) -> list[HistGradientBoostingRegressor]:
    make = partial(HistGradientBoostingRegressor, loss="quantile", random_state=0)
    return [make(quantile=level).fit(train[0], train[1][:, 0]) for level in (0.05, 0.95)]


def _conformalised(models: list[HistGradientBoostingRegressor], val: Pair, new: Tensor) -> list[Tensor]:
    """Move each quantile by its held-out errors (Romano, Patterson and Candès, 2019)."""
    shifts = (np.quantile(val[1][:, 0].numpy() - model.predict(val[0]), model.quantile) for model in models)
    return [torch.from_numpy(model.predict(new) + shift)[:, None] for model, shift in zip(models, shifts, strict=True)]
