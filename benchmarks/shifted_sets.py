"""Trained models with their test rows under many shifts, of which about half are harmless."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torchvision.transforms.functional import gaussian_blur

from . import adapt_cases
from .datasets import Pair, Store
from .shifts import noisy, rotated
from .suite import images, readers, tabular
from .suite.case import Case, members, sample

_ROWS = 1000


class Shifted(NamedTuple):
    name: str
    family: str
    models: list[nn.Module]
    train: Pair | None
    val: Pair
    test: Pair
    sets: dict[str, Pair]


def cases(store: Store) -> Iterator[Shifted]:
    """Yield each case with all its members and, if those are whole networks, with the first alone."""
    for case in _cases(store):
        yield case._replace(name=f"{case.name} × {len(case.models)}")
        if len(case.models) == 5:
            yield case._replace(name=f"{case.name} × 1", models=case.models[:1])


def _cases(store: Store) -> Iterator[Shifted]:
    for build in (images.mnist, images.fashion, images.cifar6):
        case = build(store, 0)
        yield _of(case, case.name, _of_images((case.test[0][:_ROWS], case.test[1][:_ROWS])))
    for name, read in (("letter", readers.letter), ("california", readers.california), ("concrete", _concrete)):
        case, beyond = _without_top_fifth(store, name, read(store))
        yield _of(case, "letter" if name == "letter" else "regression", {"top fifth": beyond, **_of_table(case.test)})
    for build in (adapt_cases.tweets, adapt_cases.speakers, adapt_cases.blurred):
        shift = build(store, 0)
        yield Shifted(
            build.__name__, "others", shift.models, shift.train, shift.val, shift.old.test, {"new": shift.new.test}
        )


def _of(case: Case, family: str, sets: dict[str, Pair]) -> Shifted:
    return Shifted(case.name, family, case.models, case.train, case.val, case.test, sets)


def _of_images(rows: Pair) -> dict[str, Pair]:
    x, y = rows
    middle = x.mean((1, 2, 3), keepdim=True)
    return {
        **{f"noise {level}": noisy(rows, level) for level in (0.05, 0.15, 0.3)},
        **{f"turned {degrees}°": rotated(rows, degrees) for degrees in (10, 30, 60)},
        **{f"blur {pixels}": (gaussian_blur(x, 9, pixels), y) for pixels in (0.5, 1.0, 2.0)},
        **{f"contrast {factor}": (middle + factor * (x - middle), y) for factor in (0.8, 0.4)},
        "brighter": ((x + 0.2).clamp(max=1), y),
        **{f"moved {pixels}": (x.roll(pixels, 3), y) for pixels in (1, 3)},
    }


def _of_table(rows: Pair) -> dict[str, Pair]:
    x, y = (column[:_ROWS] for column in rows)
    noise, is_last = (
        torch.randn(x.shape, generator=torch.Generator().manual_seed(0)),
        torch.arange(x.shape[1]) == x.shape[1] - 1,
    )
    return {
        **{f"noise {level}": (x + level * noise, y) for level in (0.1, 0.3, 0.8)},
        "column × 3 + 2": (torch.where(is_last, 3 * x + 2, x), y),
        "column stuck": (x.masked_fill(is_last, 0), y),
    }


def _concrete(store: Store) -> Pair:
    return store.uci("concrete")


def _without_top_fifth(store: Store, name: str, rows: Pair) -> tuple[Case, Pair]:
    """Train five perceptrons without the rows in the top fifth of one column, and return those too."""
    x, y = sample(len(rows[1]), *rows)
    column = {"letter": 7, "california": 1, "concrete": 0}[name]
    top = x[:, column] > x[:, column].quantile(0.8)
    x = (x - x[~top].mean(0)) / x[~top].std(0)
    y = ((y - y[~top].mean()) / y[~top].std())[:, None] if y.is_floating_point() else y
    train, val, test = tabular.split((x[~top], y[~top]), seed=0)
    models = members(store, f"{name}-shifts", 0, 5, tabular.recipe(name, x.shape[1]), train)
    task = "regression" if y.is_floating_point() else "classification"
    return Case(name, task, models, train, val, test, {}), (x[top][:_ROWS], y[top][:_ROWS])
