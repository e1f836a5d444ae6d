"""Members from a cross-validation: each is fitted on its own training rows, and calibrated on those that it lacked."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.checks import brief
from ..base.settings import computing, without_autocast
from ..base.table import FeatureTable
from ..calibration.memorised import about_splits, member_losses
from ..calibration.records import CalibrationOptions, Pooling
from ..calibration.sample import Sample
from ..data.groups import Groups, refuse_shuffling
from ..extract.models import Models
from ..laplace import Likelihood
from . import fit
from .folds import Fold, fold_set
from .held_out import MIN_ROWS, HeldOut, Reading, calibrate, check_enough
from .state import State

_NAME = "train_data"
_FORM = "folds must hold a (train_indices, held_out_indices) for each model, as list(splitter.split(X, y)) does"
_DISAGREEMENT = 0.5
"""The share of their disagreement that the members keep. One member's temperature suits the mean of their logits, and
is too high for the mean of their probabilities."""


class CrossValidation:
    """One pass over the rows of the user's splits, which keeps each member's view of its held-out examples."""

    def __init__(self, models: Models, state: State, data: Any, folds: Any, groups: Any) -> None:
        self._models = models
        with models.processes.together():
            refuse_shuffling(data, _NAME, "folds")
            self._trained, self._held_out = _masks(folds)
            self._groups = None if groups is None else Groups(groups, data, _NAME)
        count = len(self._trained)
        self._samples = [
            Sample(state.options.seed + index, models.processes, share=1 / count) for index in range(count)
        ]
        self._losses: list[tuple[Tensor, Tensor]] = []
        self._seen = 0
        self.state = fit.fit(models, state, data, self._add)
        """Fitted, and not calibrated."""
        with models.processes.together():
            self._check()

    def calibrated(self) -> HeldOut:
        """Calibrate as though one member had answered all held-out rows, and apply that to the members together."""
        models, state, folds = self._models, self.state, []
        with computing(), without_autocast(models.device):
            for index, sample in enumerate(self._samples):
                tables, own = [part.table for part in sample.gathered()], state.alone(index)
                labelled = bool(tables) and tables[0].targets is not None
                mixture = own.mixture(models.device, state.fitted.likelihood.prior_factor if labelled else 1.0)
                gate = own.gate(f"fold {index} of {_NAME}", mixture)
                if rows := fold_set(mixture, tables, state.options.seed, 1 / len(self._samples), gate):
                    folds.append(Fold(own, rows))
        check_enough(folds, "The held-out part of folds", MIN_ROWS, labelled)
        held_out = calibrate(models, Reading(folds[0].state, _aligned(folds), "mixture"), CalibrationOptions())

        alone, ones = held_out.state.applied, torch.ones_like(state.weights)
        pooled = (
            Pooling(ones, _DISAGREEMENT * ones, state.weights)
            if alone.labelled and state.fitted.likelihood.dense
            else None
        )
        calibration = replace(
            alone,
            scaling=replace(alone.scaling, pooling=pooled),
            # The members' disagreement cannot be ranked, since all but one have seen each row.
            wide=replace(alone.wide, pooling=Pooling(ones, 0 * ones, state.weights)),
        )
        return held_out._replace(state=state.with_calibration(calibration), earlier=state)

    def _add(self, table: FeatureTable, seen: int, likelihood: Likelihood) -> Tensor:
        if len(table.members) != len(self._trained):
            raise ValueError(f"{_FORM}; got {len(self._trained)} for {len(table.members)} models.")
        self._seen, last = seen + len(table.counted), self._trained.shape[1] - 1
        examples = torch.arange(seen, self._seen).clamp(max=last)
        if self._groups:
            table = table._replace(groups=self._groups.codes[examples.clamp(max=len(self._groups.codes) - 1)])
        for index, sample in enumerate(self._samples):
            sample.add(table.of_members([index]).counting(self._held_out[index, examples]))
        if table.targets is not None and likelihood.dense:
            losses = table.totals(member_losses(likelihood, table)) / table.counted.sum(1, keepdim=True)
            self._losses.append((examples[table.examples], losses[table.examples]))
        return self._trained[:, examples]

    def _check(self) -> None:
        if self.state.first_head.sequence_first:
            raise ValueError("folds needs the examples along the output's first axis, as with batch_first=True.")
        named = self._trained.shape[1] - 1
        unnamed = named - int((self._trained | self._held_out).any(0).sum())
        if not named <= self._seen <= named + unnamed:
            raise ValueError(
                f"The indices in folds are for {named:,} examples, and {_NAME} has {self._seen:,}. Pass all the rows "
                "that were split, in the same order."
            )
        if self._groups:
            codes = self._groups.take(self._seen)[:named]
            self._groups.finish()
            for trained, held_out in zip(self._trained[:, :-1], self._held_out[:, :-1], strict=True):
                if torch.isin(codes[held_out], codes[trained]).any():
                    raise ValueError(
                        "Some groups lie on both sides of a split in folds, so the models have as good as seen their "
                        "held-out rows. Train them by a splitter that keeps groups whole, such as GroupKFold."
                    )
        if self._losses:
            examples, losses = map(torch.cat, zip(*self._losses, strict=True))
            if finding := about_splits(losses, self._trained.T[examples], self._held_out.T[examples]):
                raise ValueError(f"In {_NAME}, {finding}.")


def _masks(folds: Any) -> tuple[Tensor, Tensor]:
    """Return (N, examples + 1) masks of the training and the held-out examples. The last stands for any further one."""
    splits = list(folds) if isinstance(folds, Iterable) else []
    if not splits or not all(isinstance(split, tuple | list) and len(split) == 2 for split in splits):
        raise TypeError(f"{_FORM}; got {brief(folds)}.")
    sides = [[_indices(side) for side in split] for split in splits]
    masks = torch.zeros(2, len(splits), 2 + max(int(side.max()) for split in sides for side in split), dtype=torch.bool)
    for index, (trained, held_out) in enumerate(sides):
        masks[0, index, trained] = masks[1, index, held_out] = True
    if (masks[0] & masks[1]).any():
        raise ValueError(
            "A split in folds has some examples on both sides. Hold out only those that were not trained on."
        )
    return masks[0], masks[1]


def _indices(side: Any) -> Tensor:
    """Accept indices or a mask."""
    given = np.asarray(side.cpu() if isinstance(side, Tensor) else side)
    found = np.flatnonzero(given) if given.dtype == bool else given
    if given.ndim != 1 or found.dtype.kind not in "iu" or not len(found) or found.min() < 0:
        raise ValueError(f"{_FORM}, each with some whole numbers from 0; got {brief(side)}.")
    return torch.tensor(found.astype(np.int64))


def _aligned(folds: list[Fold]) -> list[Fold]:
    """Move each member's signals to their common mean, which is where the average over the members will lie."""
    means = torch.stack([fold.rows.moments.signals.median(1, keepdim=True).values for fold in folds])  # type: ignore[union-attr]
    aligned = []
    for (state, rows), offset in zip(folds, means.mean(0) - means, strict=True):
        moments = rows.moments._replace(signals=rows.moments.signals + offset)
        aligned.append(Fold(state, rows._replace(moments=moments, peaks=rows.peaks + offset.cpu().repeat(1, 1, 2))))
    return aligned
