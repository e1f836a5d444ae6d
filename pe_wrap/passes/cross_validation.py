"""Members from a cross-validation: each is fitted on its own training rows, and calibrated on those that it lacked."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.checks import brief
from ..base.settings import computing, without_autocast
from ..base.table import FeatureTable
from ..calibration.memorised import about_errors, about_splits, member_errors, member_losses
from ..calibration.records import CalibrationOptions, Pooling
from ..calibration.sample import Sample
from ..calibration.sets import CalibrationSet
from ..data.groups import Groups, refuse_shuffling
from ..extract.models import Models
from ..laplace import Likelihood
from ..laplace.mixture import Moments
from . import fit
from .folds import Fold, fold_set
from .held_out import MIN_ROWS, HeldOut, Reading, calibrate, check_enough
from .state import State

_NAME = "train_data"
_FEWEST, _TOWARDS_OWNER = 10, 0.25
_FORM = "folds must hold a (train_indices, held_out_indices) for each model, as list(splitter.split(X, y)) does"
_DISAGREEMENT = 0.5
"""The share of their disagreement that the members keep. One member's temperature suits the mean of their logits, and
is too high for the mean of their probabilities."""
_LEAST_SIGNAL = 2 / 3
"""However noisy the members look, their mean keeps this share of one member's temperature."""


class CrossValidation:
    """One pass over the rows of the user's splits, which keeps the examples that some member has held out."""

    def __init__(self, models: Models, state: State, data: Any, folds: Any, groups: Any) -> None:
        self._models = models
        with models.processes.together():
            refuse_shuffling(data, _NAME, "folds")
            self._trained, self._held_out = _masks(folds)
            self._groups = None if groups is None else Groups(groups, data, _NAME)
        self._sample = Sample(state.options.seed, models.processes)
        self._losses: list[tuple[Tensor, Tensor]] = []
        self._errors: list[tuple[Tensor, Tensor]] = []
        self._seen = 0
        self.state = fit.fit(models, state, data, self._add)
        """Fitted, and not calibrated."""
        with models.processes.together():
            self._check()

    def calibrated(self) -> HeldOut:
        """Calibrate as though one member had answered all held-out rows, and apply that to the members together."""
        models, state, likelihood = self._models, self.state, self.state.fitted.likelihood
        tables = [part.table for part in self._sample.gathered()]
        labelled = bool(tables) and tables[0].targets is not None
        with computing(), without_autocast(models.device):
            mixture = state.mixture(models.device, likelihood.prior_factor if labelled else 1.0)
            rows = fold_set(mixture, tables, state.options.seed, share=1, gate=state.gate(_NAME, mixture))
            folds = [Fold(state, _as_held_out(rows, tables))] if rows else []
        check_enough(folds, "The held-out part of folds", MIN_ROWS, labelled)
        held_out = calibrate(models, Reading(state, folds, shaped="mixture"), CalibrationOptions())

        found, ones = held_out.state.applied, torch.ones_like(state.weights)
        pooling = Pooling(ones, _DISAGREEMENT * ones, state.weights) if labelled and likelihood.dense else None
        temperature = found.scaling.temperature
        if rows and pooling and likelihood.discrete:
            temperature *= _signal_share(rows, temperature)
        calibration = replace(
            found,
            scaling=replace(found.scaling, temperature=temperature, pooling=pooling),
            # The members' disagreement cannot be ranked, since all but one have seen each row.
            wide=replace(found.wide, pooling=Pooling(ones, 0 * ones, state.weights)),
        )
        return held_out._replace(state=state.with_calibration(calibration))

    def _add(self, table: FeatureTable, seen: int, likelihood: Likelihood) -> Tensor:
        if len(table.members) != len(self._trained):
            raise ValueError(f"{_FORM}; got {len(self._trained)} for {len(table.members)} models.")
        self._seen, last = seen + len(table.counted), self._trained.shape[1] - 1
        examples = torch.arange(seen, self._seen).clamp(max=last)
        held_out, ids = self._held_out[:, examples], examples
        if self._groups:
            ids = self._groups.codes[examples.clamp(max=len(self._groups.codes) - 1)] // len(held_out)
        # The code of an example's group also says which member has held it out.
        self._sample.add(
            table.counting(held_out.any(0))._replace(groups=ids * len(held_out) + held_out.byte().argmax(0))
        )
        if table.targets is not None and likelihood.dense:
            losses = table.totals(member_losses(likelihood, table)) / table.counted.sum(1, keepdim=True)
            self._losses.append((examples[table.examples], losses[table.examples]))
            if not likelihood.discrete:
                self._errors.append((examples[table.examples], member_errors(table)[table.examples]))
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
        for parts, about in ((self._losses, about_splits), (self._errors, about_errors)):
            if not parts:
                continue
            examples, values = map(torch.cat, zip(*parts, strict=True))
            if finding := about(values, self._trained.T[examples], self._held_out.T[examples]):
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


def _signal_share(rows: CalibrationSet, temperature: float) -> float:
    """Return the share of the variance of one member's logits that is left in the members' mean.

    One member's temperature also discounts its own noise, most of which the mean averages away. That noise shows
    between the members that were trained on a row. Variances are over the answers, by their probabilities.
    """
    logits = rows.moments.mean.cpu().double()
    if (count := len(logits)) < 3:
        return 1.0
    logits = logits if rows.mixture.likelihood.coupled else torch.stack([0 * logits, logits], dim=-1)
    is_owner = torch.arange(count)[:, None] == rows.places.cpu() % count
    own, others = logits.transpose(0, 1)[is_owner.T], logits.transpose(0, 1)[~is_owner.T].unflatten(0, (-1, count - 1))
    probs = (own / temperature).softmax(-1)

    def variance(values: Tensor) -> float:
        return float((probs * (values - (probs * values).sum(-1, keepdim=True)).square()).nansum())

    noise = sum(map(variance, (others - others.mean(1, keepdim=True)).unbind(1))) / (count - 2)
    return max(_LEAST_SIGNAL, 1 - (1 - 1 / count) * noise / max(variance(own), 1e-30))


def _as_held_out(rows: CalibrationSet, tables: Sequence[FeatureTable]) -> CalibrationSet:
    """Make the rows look as they would if no member had seen them."""
    count, labelled = len(rows.moments.mean), rows.labelled
    moments, peaks = _unseen(rows.moments, rows.places % count), rows.peaks
    if labelled:
        own = moments if labelled.places is None else _unseen(labelled.moments, labelled.places % count)
        labelled = labelled._replace(moments=own)
    if len(rows.lengths):
        owners = torch.cat([table.groups[table.examples] for table in tables if table.groups is not None]) % count
        peaks = _matched(peaks, owners)
    return rows._replace(moments=moments, labelled=labelled, peaks=peaks)


def _unseen(moments: Moments, owners: Tensor) -> Moments:
    """Give all members the outputs of each row's owner, which held it out, and signals such as unseen rows have."""
    owners = owners.to(moments.mean.device)

    def of_owners(values: Tensor | None) -> Any:
        return None if values is None else values.take_along_dim(owners[None, :, None], 0).expand_as(values).clone()

    sizes = moments.roots.flatten(2).square().mean(2, keepdim=True).clamp(min=1e-30).log() / 2
    factors = (_matched(sizes, owners) - sizes).exp()
    return moments._replace(
        mean=of_owners(moments.mean),
        variance=of_owners(moments.variance),
        log_sizes=of_owners(moments.log_sizes),
        roots=(moments.roots.flatten(2) * factors).view_as(moments.roots),
        signals=None if moments.signals is None else _matched(moments.signals, owners),
    )


def _matched(values: Tensor, owners: Tensor) -> Tensor:
    """Move each member's (N, B, K) values on the others' rows to the mean and the deviation of those on its own.

    They first move some way towards the owner's, since a member that has learnt a hard row no longer finds it hard.
    """
    matched, scores = values.clone(), (values - values.mean(1, keepdim=True)) / values.std(1, keepdim=True)
    scores = scores.lerp(scores.take_along_dim(owners[None, :, None], 0), _TOWARDS_OWNER).nan_to_num()
    for member, (own, score) in enumerate(zip(values, scores, strict=True)):
        unseen, seen = own[owners == member], score[owners != member]
        if min(len(unseen), len(seen)) >= _FEWEST:
            ratio = (unseen.std(0) / seen.std(0)).nan_to_num(0, 0)
            matched[member, owners != member] = unseen.mean(0) + ratio * (seen - seen.mean(0))
    return matched
