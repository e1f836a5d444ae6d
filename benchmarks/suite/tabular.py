"""The cases on tables. The seed draws the split as well as the networks."""

from __future__ import annotations

from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import Tensor

from ..datasets import Pair, Store
from ..networks import Recipe
from . import readers
from .architectures import perceptron
from .case import Case, members, sample


def digits(store: Store, seed: int) -> Case:
    """Five perceptrons on scikit-learn's digits 0 to 5."""
    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    x = x.float() / 16
    train, val, test = split((x[y < 6], y[y < 6]), seed)
    models = members(store, "digits", seed, 5, Recipe(partial(perceptron, 64, 64, 64), 30, 1e-2, batch_size=64), train)
    return Case("digits", "classification", models, train, val, test, {"6 to 9": x[y >= 6]})


def letter(store: Store, seed: int) -> Case:
    """Five perceptrons on the first 18 letters."""
    x, y = readers.letter(store)
    return _table(store, "letter", seed, (x, y), "other letters", y >= 18)


def california(store: Store, seed: int) -> Case:
    """Five regressors of house prices, without the northern fifth."""
    x, y = readers.california(store)
    north = x[:, 1] > x[:, 1].quantile(0.8)
    return _table(store, "california", seed, (x, y[:, None]), "northern fifth", north)


def concrete(store: Store, seed: int) -> Case:
    """Five regressors of concrete's strength, without the fifth with most cement."""
    x, y = store.uci("concrete")
    rich = x[:, 0] > x[:, 0].quantile(0.8)
    return _table(store, "concrete", seed, (x, y[:, None]), "most cement", rich)


def _table(store: Store, name: str, seed: int, data: Pair, label: str, unseen: Tensor) -> Case:
    """Set the `unseen` rows aside, corrupt test rows in their own units, and standardise by the training rows."""
    parts = split((data[0][~unseen], data[1][~unseen]), seed)
    (x, y), regression = parts[0], data[1].is_floating_point()
    foreign = {label: sample(2000, data[0][unseen], seed=seed)[0], **_corrupted(parts[2][0][:2000], seed)}
    foreign = {key: _standard(rows, x) for key, rows in foreign.items()}
    train, val, test = ((_standard(a, x), _standard(b, y) if regression else b) for a, b in parts)
    models = members(store, name, seed, 5, recipe(name, x.shape[1]), train)
    return Case(name, "regression" if regression else "classification", models, train, val, test, foreign)


def recipe(name: str, columns: int) -> Recipe:
    """Return the perceptron for a table, and its training."""
    width, epochs = {"letter": (128, 15), "california": (64, 15), "concrete": (64, 100)}[name]
    return Recipe(partial(perceptron, columns, width, width), epochs, 1e-2)


def split(data: Pair, seed: int) -> list[Pair]:
    """Return the training, held-out and test rows."""
    rows = len(data[0])
    val, test = min(rows // 5, 2000), min(rows // 4, 4000)
    sizes = [rows - val - test, val, test]
    return list(zip(*(column.split(sizes) for column in sample(rows, *data, seed=seed)), strict=True))


def _corrupted(x: Tensor, seed: int) -> dict[str, Tensor]:
    """Multiply one random column of each row by 10; permute each column on its own."""
    generator = torch.Generator().manual_seed(seed)
    wrong = torch.randint(x.shape[1], (len(x), 1), generator=generator) == torch.arange(x.shape[1])
    order = torch.rand(x.shape, generator=generator).argsort(0)
    return {"wrong unit": torch.where(wrong, 10 * x, x), "shuffled": x.gather(0, order)}


def _standard(x: Tensor, like: Tensor) -> Tensor:
    return (x - like.mean(0)) / like.std(0)
