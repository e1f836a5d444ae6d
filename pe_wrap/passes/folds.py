"""Lets one set of rows do two jobs: each fifth is held out from a fit on the rest."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..base.processes import Processes
from ..base.rows import chunks, first_copies
from ..base.settings import CPU, computing, without_autocast
from ..base.table import FeatureTable
from ..calibration.gate import Gate
from ..calibration.sample import Sample
from ..calibration.sets import CalibrationSet, calibration_set
from ..extract.batches import Batch
from ..extract.models import Models
from ..laplace.mixture import Mixture
from .fit import Totals, first_pass, without_posteriors
from .state import CROSS_FIT, State

FOLDS = 5
_MANY = 50
"""So many distinct rows are taken to be a sample of far more."""


class Fold(NamedTuple):
    """A fitted state, with rows that were held out from it."""

    state: State
    rows: CalibrationSet


class Split(NamedTuple):
    """Tables whose examples are dealt out into folds."""

    tables: Sequence[FeatureTable]
    folds: Sequence[Tensor]
    """For each table, the fold of each example, or −1 if it does not count."""
    grouped: bool
    """Whether copies were kept together, so that a fold is no plain random sample."""

    @classmethod
    def of(cls, tables: Sequence[FeatureTable], generator: torch.Generator, varied: bool) -> Self:
        """Copies of a row share a fold, or each would find itself in the fit.

        But unless rows are `varied`, a few distinct ones may repeat by nature.
        """
        groups = _copies(tables)
        if len(groups.unique()) < (FOLDS if varied else _MANY):
            groups = torch.arange(len(groups))
        count = len(groups.unique())
        dealt = (torch.randperm(count, generator=generator)[groups] % FOLDS).split([len(t.examples) for t in tables])
        folds = [
            torch.full((len(table.counted),), -1).index_put_((table.examples,), own)
            for table, own in zip(tables, dealt, strict=True)
        ]
        return cls(tables, folds, grouped=count < len(groups))

    def where(self, chosen: Callable[[Tensor], Tensor]) -> list[FeatureTable]:
        """Return the tables, counting only the examples whose fold is `chosen`."""
        return [table.counting(chosen(own)) for table, own in zip(self.tables, self.folds, strict=True)]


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
        if rows := fold_set(mixture, tables, state.options.seed, share=1 / FOLDS):
            folds.append(Fold(state, rows._replace(tables=tables)))
    return folds


def fold_set(mixture: Mixture, tables: Iterable[FeatureTable], seed: int, share: float) -> CalibrationSet | None:
    """Make a calibration set of tables that every rank holds."""
    counted = (table.of_examples(table.examples) for table in tables if len(table.rows))
    return calibration_set(mixture, map(mixture.shorten, counted), seed, Processes(), share)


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
    split = Split.of(tables, torch.Generator().manual_seed(state.options.seed), bool(reader.sketch.varied))

    def fitted_without(fold: int) -> State:
        totals = Totals(state, reader, found, labelled)
        totals.add(split.where(torch.tensor(fold).ne))
        fitted = totals.finish(found, Processes())
        return replace(fitted, fit=replace(fitted.fitted, cross_fitted=True, rows_used={CROSS_FIT: (reader.sketch,)}))

    with models.processes.together(), computing(), without_autocast(models.device):
        folds = out_of_fold(split, map(fitted_without, range(FOLDS)), models.device)
    models.trust(folds[0].state.spec)
    return folds, split.grouped


def _copies(tables: Sequence[FeatureTable]) -> Tensor:
    """Number the examples in the order of their first copies. Copies have the same mean φ, up to rounding."""
    width = sum(part.width for part in tables[0].members[0].parts)
    directions = torch.rand(width, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64) - 0.5
    points = []
    for table in tables:
        rows = [table.members[0].phi(some, torch.float64, CPU) @ directions for some in chunks(table.rows, 4096)]
        totals = table.totals(torch.cat([directions[:0], *rows]))
        points.append((totals / table.counted.sum(1, keepdim=True))[table.examples])
    return first_copies(torch.cat(points).nan_to_num()).unique(return_inverse=True)[1]
