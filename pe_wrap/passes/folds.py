"""Lets one set of rows do two jobs: each fifth is held out from a fit on the rest."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from ..base.processes import Processes
from ..base.settings import computing, without_autocast
from ..base.table import FeatureTable
from ..calibration.gate import Gate
from ..calibration.sample import Sample
from ..calibration.sets import CalibrationSet, calibration_set
from ..extract.batches import Batch
from ..extract.models import Models
from ..laplace.mixture import Mixture
from .blocks import FOLDS, Split
from .fit import Totals, first_pass, without_posteriors
from .state import CROSS_FIT, State


class Fold(NamedTuple):
    """A fitted state, with rows that were held out from it."""

    state: State
    rows: CalibrationSet


def whole_examples(tables: Iterable[FeatureTable], seed: int, processes: Processes) -> list[FeatureTable]:
    """Keep a stream's tables or, if they are too large, a sample of them. Every rank gets those of all."""
    sample = Sample(seed, processes)
    with processes.together():
        for table in tables:
            sample.add(table)
            del table
    return [part.table for part in sample.gathered()]


def out_of_fold(split: Split, states: Iterable[State], device: torch.device) -> list[Fold]:
    """Show each of the first folds to the state that was fitted without it."""
    folds = []
    for number, state in enumerate(states):
        tables = split.where(torch.tensor(number).eq)
        mixture = state.mixture(device, state.fitted.likelihood.prior_factor)
        if rows := fold_set(mixture, tables, state.options.seed, share=1 / split.size):
            folds.append(Fold(state, rows._replace(tables=tables)))
    return folds


def fold_set(
    mixture: Mixture, tables: Iterable[FeatureTable], seed: int, share: float, gate: Gate | None = None
) -> CalibrationSet | None:
    """Make a calibration set of tables that every rank holds."""
    counted = (table.of_examples(table.examples) for table in tables if len(table.rows))
    return calibration_set(mixture, map(mixture.shorten, counted), seed, Processes(), share, gate)


def cross_fit(
    models: Models, state: State, batches: Iterable[Batch], name: str, labelled: bool
) -> tuple[list[Fold], bool]:
    """Run the models once, and fit on the complement of each fold. Also say whether the split was `grouped`."""
    state = without_posteriors(state)
    reader = first_pass(models, state, name)
    with reader.extract(batches, labelled) as stream:
        tables = whole_examples(stream, state.options.seed, models.processes)
    found = reader.agreed()
    reader.sketch.merge(models.processes.gather)
    if (count := sum(len(table.examples) for table in tables)) < FOLDS:
        raise ValueError(
            f"Without train_data, {name} is split in {FOLDS}, so it needs at least that many examples; got "
            f"{count}. Several hundred rows are better."
        )
    with computing(), without_autocast(models.device):
        weights = state.weights[found.requests] / torch.tensor(found.requests).bincount()[found.requests]
        (tables,) = Gate(found.likelihood, weights, name).admitted(tables)
    split = Split.of(tables, bool(reader.sketch.varied))

    def fitted_without(fold: int) -> State:
        totals = Totals(state, reader, found, labelled)
        for table in split.where(torch.tensor(fold).ne):
            totals.add(table)
        fitted = totals.finish(found, Processes())
        return replace(fitted, fit=replace(fitted.fitted, cross_fitted=True, rows_used={CROSS_FIT: (reader.sketch,)}))

    with models.processes.together(), computing(), without_autocast(models.device):
        folds = out_of_fold(split, map(fitted_without, range(split.size)), models.device)
    models.trust(folds[0].state.spec)
    return folds, split.grouped
