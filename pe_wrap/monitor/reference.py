"""What a monitor needs of the held-out rows: how many lay above a few cuts of each statistic. S statistics, Q cuts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..laplace import Likelihood
from ..passes.held_out import HeldOut
from ..passes.state import Section
from .dependence import Dependence, as_series

LEVELS = (0.0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 1.0)
"""The quantiles near which the cuts lie. The first and the last lie beyond all rows."""
MAX_OUTPUTS = 256
_SHARED = 5
SERVED = 1
"""The column of `losses` that judges the calibrated answers."""

OF_THE_FIT = ("novelty", "signals", "peaks")
"""The statistics that read the posteriors or what they learnt of ordinary features."""
OF_THE_MIXTURE = (*OF_THE_FIT, "outputs", "classes", "loss")
"""Those and the ones that read the members' weights or adapted heads."""
_SHAPED = {"nothing": (), "fit": OF_THE_FIT, "mixture": OF_THE_MIXTURE, "heads": OF_THE_MIXTURE}


class ExceedanceCounts(NamedTuple):
    """Statistics of one kind. NaN lies above no cut."""

    cuts: Annotated[Tensor, "S Q"]
    above: Annotated[Tensor, "S Q"]
    missing: Annotated[Tensor, "S"]
    rows: Annotated[Tensor, ""]

    @classmethod
    def of(cls, values: Tensor, exact: bool = False) -> "ExceedanceCounts":
        """Count (rows, S) values. Unless they are `exact`, those that differ by little more than rounding are tied."""
        values = values.cpu().double().T.contiguous()
        return cls.at(torch.stack([_cuts(own[own.isfinite()], exact) for own in values]), values.T)

    @classmethod
    def at(cls, cuts: Tensor, values: Tensor) -> "ExceedanceCounts":
        """Count them at the given cuts."""
        above = torch.stack([(values > cut).sum(0) for cut in cuts.T], dim=1)
        return cls(cuts, above.double(), values.isnan().sum(0).double(), cuts.new_tensor(len(values)))

    def as_if(self, rows: Tensor) -> "ExceedanceCounts":
        """Return the same shares of fewer rows."""
        return ExceedanceCounts(self.cuts, self.above * rows / self.rows, self.missing * rows / self.rows, rows)


class TableModel(NamedTuple):
    """One Gaussian over the W columns of ordinary rows."""

    mean: Annotated[Tensor, "W"]
    slopes: Annotated[Tensor, "W W"]
    """Column j holds the regression of the table's column j on the others."""
    lowest: Annotated[Tensor, "W"]
    highest: Annotated[Tensor, "W"]
    """See `_rounded_ends`."""
    whole: Annotated[Tensor, "W"]
    """1 if all of a column's values were whole numbers, which may be codes."""
    commonest: Annotated[Tensor, "W"]
    """The share of rows that had a column's commonest value."""

    @classmethod
    def of(cls, rows: Tensor) -> "TableModel":
        """Learn it from (rows, W). A missing cell counts as its column's mean."""
        known = rows.isfinite()
        rows = rows.double().where(known, torch.nan)
        mean = rows.nanmean(0).nan_to_num()
        centred = (rows - mean).nan_to_num()
        deviation = centred.square().mean(0).sqrt()
        inverse = torch.where(deviation > 1e-7 * mean.abs(), 1 / deviation, 0)
        correlation = (centred * inverse).T @ (centred * inverse) / len(rows)
        # With few rows for each column, the ridge leaves little but the means.
        precision = torch.linalg.inv(correlation + len(mean) / len(rows) * torch.eye(len(mean)))
        slopes = (-precision / precision.diagonal()).fill_diagonal_(0) * inverse[:, None] * deviation
        filled = rows.where(known, mean)
        counts = [own.unique(return_counts=True)[1].max() for own in rows.T]
        whole = (rows.nan_to_num().frac() == 0).all(0).double()
        mean = _rounded(mean, deviation / 20)
        return cls(mean, slopes, *_rounded_ends(filled), whole, torch.stack(counts).double() / len(rows))

    def expected(self, rows: Tensor) -> Tensor:
        """Return each cell's mean given the others, as a value that its column could have held."""
        found = self.mean + (rows - self.mean).nan_to_num(0, 0, 0) @ self.slopes
        found = found.clamp(self.lowest, self.highest)
        return torch.where(self.whole > 0, found.round(), found)


@dataclass(frozen=True)
class Reference(Section):
    """The counts by their kind: "novelty", "signals", "peaks", "outputs", "columns" and "loss"."""

    counts: Mapping[str, ExceedanceCounts]
    shaped: tuple[str, ...]
    """The kinds whose statistics were fitted to the very rows that were counted."""
    classes: Annotated[Tensor, "C"] | None = None
    """How many rows had each class as the likeliest."""
    table: TableModel | None = None
    dependence: Mapping[str, Annotated[Tensor, "2 S"]] = field(default_factory=dict)
    """By kind, the variance of each statistic's series, and how many of its rows were worth one."""
    error: float | None = None
    """The mean of the rows' `errors`."""

    def cuts_of(self, kind: str) -> np.ndarray:
        """Return (S, Q). The kind "classes" has one statistic, which `as_array` puts between 0 and 1."""
        return np.full((1, 1), 0.5) if kind == "classes" else self.counts[kind].cuts.numpy()

    def dependence_of(self, kind: str) -> np.ndarray:
        """Return (2, S) of `dependence`. What was not measured has no variance and a τ of 1."""
        unknown = np.repeat([[0.0], [1.0]], 2 * len(self.cuts_of(kind)), axis=1)
        return np.asarray(self.dependence.get(kind, unknown))

    @property
    def is_whole(self) -> bool:
        """Whether it has counts of more than novelty."""
        return "outputs" in self.counts


def fit_reference(held_out: HeldOut) -> HeldOut:
    """Count the held-out rows' answers. Without targets, an earlier count of the loss stays."""
    likelihood, (rows, targets, *_) = held_out.state.fitted.likelihood, held_out.answers
    shaped, statistics = _SHAPED[held_out.reading.shaped], _statistics(held_out)
    counts = {
        kind: ExceedanceCounts.of(own.values, exact=kind == "columns")
        for kind, own in statistics.items()
        if kind != "classes"
    }
    if targets is not None and (likelihood.coupled or likelihood.clusters(targets.shape[1]) > 1):  # Right or wrong.
        counts["loss"] = ExceedanceCounts.at(torch.full((2, 1), 0.5).double(), statistics["loss"].values)
    table = TableModel.of(statistics["columns"].values) if "columns" in statistics else None
    classes = None
    if "classes" in statistics:
        classes = rows.logit_summary[:, 0].long().bincount(minlength=held_out.state.first_head.outputs).double()

    found = Reference(counts, shaped, classes, table)
    measured = {kind: own.measured(kind, found.cuts_of(kind)) for kind, own in statistics.items()}
    suspected = any(own.is_clear().any() for _, own in measured.values())
    dependence = {
        kind: torch.from_numpy(np.stack([variance, own.of_held_out(suspected)]))
        for kind, (variance, own) in measured.items()
    }
    error = None
    if targets is not None:
        served = rows.labels if likelihood.discrete else rows.mean
        error = float(errors(likelihood, rows.logit_summary, served, targets).nanmean())
    elif (earlier := held_out.earlier.section(Reference)) and "loss" in earlier.counts:
        counts["loss"], error = earlier.counts["loss"], earlier.error
        dependence["loss"] = torch.from_numpy(earlier.dependence_of("loss"))
        shaped = (*shaped, "loss") if "loss" in earlier.shaped else shaped
    return held_out.with_section(Reference(counts, shaped, classes, table, dependence, error))


class _Statistics(NamedTuple):
    """The held-out rows' (rows, S) statistics of one kind."""

    values: Tensor
    order: Tensor | None
    """The indices that put them as the rows came, or None if their order says nothing of a stream's."""
    classes: np.ndarray | None = None
    """Each row's class, if they came sorted by it. That is how files are listed, and not how a stream comes."""

    def measured(self, kind: str, cuts: np.ndarray) -> tuple[np.ndarray, Dependence]:
        """Return the variance of each of their series, and its dependence."""
        series, found = as_series(as_array(kind, self.values), cuts), Dependence(2 * len(cuts))
        variance = series.var(0)
        if self.classes is not None:
            for own in np.unique(self.classes):
                series[self.classes == own] -= series[self.classes == own].mean(0)
        if self.order is not None:
            found.add(series[self.order.numpy()])
        return variance, found


def _statistics(held_out: HeldOut) -> dict[str, _Statistics]:
    likelihood, (rows, targets, examples, _, order) = held_out.state.fitted.likelihood, held_out.answers
    sets, is_shaped = [fold.rows for fold in held_out.reading.folds], held_out.reading.shaped != "nothing"
    # Of several fits only the first serves, so only the rows that were held out from it speak for its signals.
    of_rows = {
        "novelty": surprisals(rows.novelty[:, None]),
        "signals": surprisals(rows.signals if is_shaped else rows.signals[: sets[0].size]),
        "outputs": outputs(likelihood, rows.logit_summary),
    }
    if targets is not None:
        of_rows["loss"] = losses(likelihood, rows.logit_summary, rows.labels, targets)
    if likelihood.coupled and likelihood.dense:
        of_rows["classes"] = rows.logit_summary[:, :1]
    if held_out.state.first_head.position_axes > 1:  # A stream shows one position of each example.
        found = {kind: _Statistics(values, None) for kind, values in of_rows.items()}
    else:
        found = {kind: _in_order(likelihood, own, targets, order[order < len(own)]) for kind, own in of_rows.items()}

    if (novelty := examples.example_novelty) is not None:
        found["novelty"] = _Statistics(surprisals(novelty[:, None]), torch.arange(len(novelty)))
    if examples.peaks is not None:
        peaks = examples.peaks if is_shaped else examples.peaks[: len(sets[0].lengths)]
        found["peaks"] = _Statistics(peaks, torch.arange(len(peaks)))
    if held_out.state.applied.columns:
        cells = torch.cat([own.columns for own in sets if own.columns is not None])
        labels = [own.targets.cpu() for own in sets if own.targets is not None]
        starts = accumulate((own.size for own in sets), initial=0)
        order = torch.cat([start + own.places.argsort(stable=True) for start, own in zip(starts, sets, strict=False)])
        found["columns"] = _in_order(likelihood, cells, torch.cat(labels) if labels else None, order)
    return found


def _in_order(likelihood: Likelihood, values: Tensor, targets: Tensor | None, order: Tensor) -> _Statistics:
    if targets is None or not likelihood.discrete:
        return _Statistics(values, order)
    classes = (targets.argmax(1) if likelihood.coupled else targets[:, 0] > 0.5)[: len(values)]
    is_sorted = len(classes[order].unique_consecutive()) == len(classes.unique())
    return _Statistics(values, order, classes.numpy() if is_sorted else None)


def as_array(kind: str, values: Tensor) -> np.ndarray:
    """Return statistics as an array. The numbers of classes are spread evenly between 0 and 1, whatever their order."""
    found = values.cpu().double().numpy()
    return found * (5**0.5 - 1) / 2 % 1 if kind == "classes" else found


def errors(likelihood: Likelihood, summaries: Tensor, served: Tensor, targets: Tensor) -> Tensor:
    """Return (B,): the share of wrong answers among `served` labels, or the mean squared error of `served` means."""
    if likelihood.discrete:
        return losses(likelihood, summaries, served, targets)[:, SERVED]
    return likelihood.errors(served.reshape(targets.shape).double(), targets.double()).nanmean(1)


def outputs(likelihood: Likelihood, summaries: Tensor) -> Tensor:
    """Return (B, S): by how much a softmax's class leads, or else the outputs themselves."""
    return summaries[:, 1:2] - summaries[:, 2:] if likelihood.coupled else summaries[:, :MAX_OUTPUTS]


def losses(likelihood: Likelihood, summaries: Tensor, labels: Tensor | None, targets: Tensor) -> Tensor:
    """Return (B, 2): the share of wrong answers before calibration, and among the `labels` that are served.

    A regression has no labels, and gets (B, 1): the size of its errors, by a geometric mean that ignores units.
    """
    if labels is None:
        return (
            likelihood.errors(summaries.double(), targets.double()).clamp(min=1e-300).log().nanmean(1, True) / 2
        ).exp()
    labels = labels.reshape(len(summaries), -1).double()
    if likelihood.coupled:
        return (torch.cat([summaries[:, :1], labels], dim=1) != targets.argmax(1, keepdim=True)).double()
    return torch.stack(
        [likelihood.errors(own, targets.double()).nanmean(1) for own in (summaries.double(), labels - 0.5)], dim=1
    )


def surprisals(ranks: Tensor) -> Tensor:
    """Spread out the highest ranks, as far as float32 tells them apart. NaN counts as the highest."""
    return -torch.log1p(-ranks.cpu().double().nan_to_num(1.0).clamp(max=1 - 1e-7))


def _rounded_ends(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return round numbers just beyond each column's ends, so that neither is a cell of one of the rows.

    An end that many rows share, such as 0, is no one's own and stays.
    """
    lowest, highest = rows.amin(0), rows.amax(0)
    step = 10 ** ((highest - lowest).clamp(min=1e-30).log10().floor() - 1)
    is_low_shared, is_high_shared = ((rows == end).sum(0) >= _SHARED for end in (lowest, highest))
    below, above = ((lowest / step - 0.1).ceil() - 1) * step, ((highest / step + 0.1).floor() + 1) * step
    return lowest.where(is_low_shared, below), highest.where(is_high_shared, above)


def _cuts(values: Tensor, exact: bool) -> Tensor:
    """Cut midway between values that are not tied, so that rounding cannot carry many equal rows across."""
    ordered = values.sort().values if len(values) else values.new_zeros(1)
    count = len(ordered)
    spread = ordered[count * 9 // 10] - ordered[count // 10]
    noise = 1e-6 * ordered.abs() + 1e-30 if exact else 1e-4 * ordered.abs() + 1e-3 * spread + 1e-12
    below = (ordered.diff() > noise[1:]).nonzero()[:, 0] + 1
    lowest, highest = _rounded_ends(ordered[:, None]) if exact else (ordered[:1], ordered[-1:])
    first, last = lowest - 10 * noise[:1], highest + 10 * noise[-1:]
    if not len(below):
        return torch.cat([first, last.expand(len(LEVELS) - 1)])
    chosen = below[(below - count * values.new_tensor(LEVELS[1:-1])[:, None]).abs().argmin(1)]
    middles, gaps = (ordered[chosen - 1] + ordered[chosen]) / 2, ordered[chosen] - ordered[chosen - 1]
    return torch.cat([first, _rounded(middles, gaps / 2) if exact else middles, last])


def _rounded(values: Tensor, reach: Tensor) -> Tensor:
    """Round to the largest power of ten within `reach`, so that no cell can be worked out from the result."""
    step = 10 ** reach.clamp(min=1e-30).log10().floor()
    return (values / step).round() * step
