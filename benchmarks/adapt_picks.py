"""Whether rows that `select` picks teach `adapt` more than random ones, and what they do to the calibration."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import torch

from pe_wrap import select

from .adapt_trial import Figures, Trial, averaged, shown
from .reporting import table

_PICKED, _RANDOM = 150, 100
_BUDGET = _PICKED + _RANDOM


def report(cases: Mapping[str, Sequence[Trial]]) -> None:
    """Print one table. Every recipe spends as many labels."""
    columns = []
    for trials in cases.values():
        runs = [_recipes(trial) for trial in trials]
        columns.append({recipe: _cell(averaged([run[recipe] for run in runs]), trials) for recipe in runs[0]})
    rows = [[recipe, *(column[recipe] for column in columns)] for recipe in columns[0]]
    table(f"{_BUDGET} labels: error; ECE or coverage; flagged", ["", *cases], rows)


def _recipes(trial: Trial) -> dict[str, Figures]:
    x, y = trial.rows(len(trial.shift.new.pool[1]))
    random, picks = (x[:_RANDOM], y[:_RANDOM]), select(trial.wrapped(), x, _BUDGET)
    fewer = _RANDOM + select(trial.wrapped(), x[_RANDOM:], _PICKED)
    taught = trial.wrapped().adapt((x[fewer], y[fewer]))
    picked = trial.wrapped().adapt((x[picks], y[picks]))
    rest = x[~torch.isin(torch.arange(len(x)), picks)]
    recipes = {
        "`adapt(random)`": trial.adapted(_BUDGET),
        "`adapt(picked)`": picked,
        "`adapt(picked).calibrate(rest of the pool)`": copy.copy(picked).calibrate(rest),
        "`adapt(picked).calibrate(random)`": copy.copy(taught).calibrate(random),
        "`adapt(picked).adapt(random)`": copy.copy(taught).adapt(random),
    }
    return {name: trial.judge(pe) for name, pe in recipes.items()}


def _cell(found: Figures, trials: Sequence[Trial]) -> str:
    return f"{shown(found['error'], trials)}; {found['calibration']:.1f}; {found['flagged']:.1f}"
