"""The one gate for labelled rows. Sound rows pass in silence, outliers are left out, and others are refused."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.checks import warn
from ..base.memory import CHUNK_ENTRIES
from ..base.processes import Processes
from ..base.rows import chunks, sampled, stacked, take
from ..base.settings import CPU, without_autocast
from ..base.sums import zero_sums
from ..base.table import FeatureTable
from ..laplace import Draws, Likelihood
from ..laplace.mixture import Mixture
from . import diagnostics, inputs
from .inputs import InputScale
from .memorised import TrainingLosses, about_one_fold, member_losses
from .sample import MAX_ROWS, Sample

_MOST = 0.2
"""The largest share of the rows that may be left out."""
_GAP, _APART, _EXTREME = 5.0, 15.0, 200.0
"""Outliers lie beyond a jump of a factor `_GAP` in the sorted sizes, and at `_APART` times their median or more.
A heavy tail has no such jump. Inputs and logits are outliers at `_EXTREME` times the median, even without one."""
_FAR = 10.0
"""An outlying target repeats, as a code does, or misses by this many of the targets' usual deviations."""


class _Evidence(NamedTuple):
    """What the gate reads of the rows that count, on the CPU."""

    outputs: Tensor
    """(B, C): the plain mixture's probabilities, or the members' median values."""
    targets: Tensor
    """(B, C), and all NaN if there are none."""
    sizes: Tensor
    """(B, K): the length of the inputs, and those of what the members made of them."""

    @property
    def errors(self) -> Tensor:
        """(B, C): the absolute errors, or NaN without a target."""
        return (self.outputs - self.targets).abs()

    def of(self, rows: Tensor) -> "_Evidence":
        return _Evidence(*(own[rows] for own in self))


class _Limits(NamedTuple):
    """Where outliers begin."""

    sizes: Tensor
    """(K,)."""
    trained_length: float
    """Inputs up to this length were common in training, so they are no outliers."""
    error_units: Tensor
    error: float = math.inf
    far: Tensor | float = 0.0
    """(C,): the error below which only the `codes` are outliers."""
    codes: Tensor = torch.empty(0)
    only_if_wrong: bool = False
    """Whether the models label large inputs well, so that those are a rare kind of row and no slip."""

    def large(self, rows: _Evidence) -> Tensor:
        """Mark the rows whose inputs are too large."""
        is_new = (rows.sizes[:, 0] > self.trained_length) | (rows.sizes[:, 0] == 0)
        return (rows.sizes > self.sizes).any(1) & (is_new | (rows.sizes > _EXTREME * self.sizes).any(1))

    def outliers(self, rows: _Evidence) -> tuple[Tensor, Tensor]:
        """Mark the rows whose inputs are, and those whose targets are."""
        errors, by_input = rows.errors.nan_to_num(), self.large(rows)
        by_input = by_input & (errors.amax(1) > 0.5) if self.only_if_wrong else by_input
        is_odd = (errors > self.far) | torch.isin(rows.targets, self.codes)
        return by_input, ((errors / self.error_units > self.error) & is_odd).any(1) & ~by_input


@dataclass(frozen=True)
class Gate:
    """Judges tables by what the members predict for them."""

    likelihood: Likelihood
    weights: Tensor
    name: str
    """What a message calls the rows."""
    mixture: Mixture | None = None
    """That of the tables' members, if they are fitted. Their heads may have changed."""
    trained: InputScale | None = None
    """That of the training rows' inputs, if it is known."""
    learns: bool = False
    """Whether the heads will learn from the rows, which may then have another meaning or scale than the old ones."""
    losses: TrainingLosses | None = None

    def admitted(self, tables: Sequence[FeatureTable], *others: Sequence[FeatureTable]) -> list[list[FeatureTable]]:
        """Refuse a uniform sample, or return it with its outliers masked. Any `others` get the same limits."""
        sample = _thinned(tables)
        if not (sample and self.likelihood.dense):
            self._check_top_labels(sample)
            return [list(own) for own in (tables, *others)]
        rows = self._evidence(sample)
        limits = self._limits(rows)
        by_input, by_target = limits.outliers(rows)
        self._check(sample, rows, by_input, by_target)
        if not (by_input | by_target).any():
            return [list(own) for own in (tables, *others)]
        kept = [[self._without_outliers(table, limits) for table in own] for own in (tables, *others)]
        before, after = (sum(len(table.rows) for table in own) for own in (tables, kept[0]))
        causes = {"inputs": by_input.any(), "targets": by_target.any()}
        warn(
            f"Left out {before - after:,} of {before:,} rows of {self.name}, whose "
            f"{' or '.join(cause for cause, found in causes.items() if found)} lie far beyond all others. Look for "
            "slips, and for codes of missing values such as -999."
        )
        return kept

    def check(self, tables: Sequence[FeatureTable], proven: bool) -> None:
        """Judge a sample of rows that have already been used, and so cannot be left out.

        Large inputs are then a part of what is measured. Unless held-out labels have `proven` the models, they may
        simply be poor, and only a regression's units and outlying targets are judged.
        """
        if not tables or tables[0].targets is None:
            return
        if self.likelihood.discrete and not proven:
            return
        if not self.likelihood.dense:
            return self._check_top_labels(tables)
        tables = [table.counting(table.members[0].logits.isfinite().all(1).cpu()) for table in tables]
        if not any(len(table.rows) for table in tables):
            return
        rows = self._evidence(tables)
        by_input, by_target = self._limits(rows).outliers(rows)
        errors, worst = rows.errors.nan_to_num().max(1)
        values, counts = rows.targets.gather(1, worst[:, None])[by_target].unique(return_counts=True)
        # A heavy tail may have one value far out. A code repeats, and a slip is further out still.
        if len(values) and (counts.max() > 1 or errors[by_target].max() > _GAP**2 * errors[~by_target].max()):
            raise ValueError(
                f"In {self.name}, some targets lie far beyond all others, such as {values[counts.argmax()]:.6g}. "
                "If they are codes of missing values or slips, replace them by NaN."
            )
        if not proven:
            sound = rows.of(~(by_input | by_target))
            return self._refuse(diagnostics.about_units(sound.outputs, sound.targets, learns=False, poor=True))
        self._check(tables, rows, by_input, by_target)

    def _check(self, tables: Sequence[FeatureTable], rows: _Evidence, by_input: Tensor, by_target: Tensor) -> None:
        if (share := float((by_input | by_target).double().mean())) > _MOST:
            self._refuse(
                f"{share:.0%} of the rows have {'inputs' if by_input.sum() > by_target.sum() else 'targets'} that lie "
                "far beyond all others. Drop those with codes of missing values, and give all rows the same units"
            )
        if tables[0].targets is None:
            return
        sound, discrete = ~(by_input | by_target), self.likelihood.discrete
        outputs, targets, _ = (own.double() for own in rows.of(sound))
        if outputs.shape[1] == 1 and discrete:  # Yes and no can be swapped like two classes.
            outputs, targets = (torch.cat([1 - own, own], dim=1) for own in (outputs, targets))

        def features() -> Tensor:
            member = int(self.weights.argmax())
            return torch.cat([table.members[member].phi(table.rows, torch.float32, CPU) for table in tables])[sound]

        if not self.learns:
            if self.trained and diagnostics.do_badly(outputs, targets, discrete):
                scale = _scale_of(tables, sound)
                self._refuse(scale and diagnostics.about_scale(scale, self.trained))
            self._refuse(diagnostics.about_numbering(outputs, targets, discrete))
            if self.likelihood.coupled:
                self._refuse(diagnostics.about_grouping(outputs, targets))
            elif discrete and rows.outputs.shape[1] > 1:
                self._refuse(diagnostics.about_columns(outputs, targets))
        if self.losses:
            found = torch.cat([member_losses(self.likelihood, table, self.losses.noise) for table in tables])
            self._refuse(about_one_fold(found[sound], self.losses.means))
        if not discrete:
            self._refuse(diagnostics.about_units(outputs, targets, self.learns))
        some = sampled(len(targets), 2000)
        read = functools.cache(lambda: features()[some].double())
        self._refuse(diagnostics.about_order(outputs[some], targets[some], discrete, read))
        if not self.likelihood.coupled and 1 < rows.outputs.shape[1] <= diagnostics.FEW_OUTPUTS:
            for column, (own, true) in enumerate(zip(outputs[some].T, targets[some].T, strict=True)):
                finding = diagnostics.about_order(own[:, None], true[:, None], discrete, read)
                self._refuse(finding and f"in column {column}, {finding}")

    def _check_top_labels(self, tables: Sequence[FeatureTable]) -> None:
        if not tables or tables[0].targets is None:
            return
        rows = self._evidence([self.mixture.shorten(table) if self.mixture else table for table in tables])
        self._refuse(diagnostics.about_top_labels(rows.outputs, rows.targets))

    def _refuse(self, finding: str | None) -> None:
        if finding:
            raise ValueError(f"In {self.name}, {finding}.")

    def _limits(self, rows: _Evidence) -> _Limits:
        errors = rows.errors
        sizes = torch.tensor([min(_beyond_gap(own), _EXTREME * _usual(own)) for own in rows.sizes.T])
        limits = _Limits(sizes, self.trained.longest if self.trained else 0.0, error_units=torch.ones(()))
        large = limits.large(rows)
        of_constant = (rows.targets - rows.targets.nanmean(0))[large].square().nansum()
        answered = bool(errors[large].square().nansum() < 0.25 * of_constant)
        if self.likelihood.discrete or errors.isnan().all():
            return limits._replace(only_if_wrong=answered)

        units = errors.nanmedian(0).values.nan_to_num()
        units = units.clamp(min=max(float(units.median()), 1e-6 * float(rows.outputs.abs().median()), 1e-30))
        scaled = (errors.nan_to_num() / units).amax(1)
        limit = _beyond_gap(scaled[~large]) if (~large).any() else math.inf
        # Models that were trained on rare large values predict their mean, and are then biased without those rows.
        residuals = (rows.outputs - rows.targets) / units
        with_them, without = (
            residuals[own].nanmean(0).nan_to_num().norm() for own in (~large, ~large & (scaled <= limit))
        )
        values, counts = rows.targets[errors / units > limit].unique(return_counts=True)
        return limits._replace(
            sizes=sizes + (math.inf if answered else 0),
            error_units=units,
            error=math.inf if with_them < without else limit,
            far=_FAR * rows.outputs[~large].std(0).nan_to_num() if (~large).sum() > 1 else 0.0,
            codes=values[(counts > 1) & (values != 0)],
        )

    def _without_outliers(self, table: FeatureTable, limits: _Limits) -> FeatureTable:
        if not len(table.rows):
            return table
        by_input, by_target = limits.outliers(self._evidence([table]))
        return table._replace(mask=table.counted.masked_scatter(table.counted, ~(by_input | by_target)))

    def _evidence(self, tables: Sequence[FeatureTable]) -> _Evidence:
        step = max(64, CHUNK_ENTRIES // (len(self.weights) * tables[0].members[0].logits.shape[1]))
        parts = [self._of_rows(table, rows) for table in tables for rows in chunks(table.rows, step)]  # type: ignore[arg-type]
        return _Evidence(*map(torch.cat, zip(*parts, strict=True)))

    def _of_rows(self, table: FeatureTable, rows: Tensor) -> _Evidence:
        like, members = torch.empty(0), table.members
        shortlists = [member.shortlist.log_sizes for member in members if member.shortlist]
        if self.mixture and not shortlists:
            mean = self.mixture.means(table, rows).cpu().float()
        else:
            mean = stacked([member.logits for member in members], rows, like)
        draws = Draws(mean, mean, log_sizes=stacked(shortlists, rows, like) if shortlists else None).plain()
        if self.likelihood.discrete:
            outputs = self.likelihood.expected(draws, self.weights)
        else:  # One stray member must not speak against the targets.
            outputs = mean[self.weights > 0].median(0).values

        examples = rows // math.prod(table.layout.positions[1:])
        norms = torch.zeros(len(rows)) if table.input_norms is None else take(table.input_norms, examples).cpu().float()
        # A few tokens of a transformer have huge features by nature, so only those of whole rows of floats count.
        is_plain = (norms > 0) & (table.places(rows)[:, 1].cpu() == 1)
        layers = ([member.inputs(rows), *member.earlier(rows)[:1]] for member in members)
        features = [is_plain * own.float().norm(dim=1).cpu() for each in layers for own in each]
        logits = [mean.abs().median(2).values.amax(0).clamp(min=1)] if self.likelihood.discrete else []
        sizes = torch.stack([norms, *features, *logits], dim=1).nan_to_num(0)
        targets = torch.full_like(outputs, torch.nan) if table.targets is None else table.targets[rows].float()
        return _Evidence(outputs, targets, sizes)


class Inspection:
    """The gate for a pass that keeps no rows. It keeps a small sample, which is judged when the pass has ended."""

    def __init__(self, gate: Gate, seed: int, processes: Processes, proven: bool) -> None:
        self._gate, self._seed, self._processes, self._proven = gate, seed, processes, proven
        self._sample: Sample | None = None

    def add(self, table: FeatureTable) -> None:
        """Look at a table."""
        if self._sample is None:
            entries = sum(own.logits.shape[1] + sum(part.width for part in own.parts) for own in table.members)
            self._sample = Sample(self._seed, self._processes, max_rows=min(2000, max(100, CHUNK_ENTRIES // entries)))
        self._sample.add(table.for_gate())

    def finish(self) -> list[FeatureTable]:
        """Return the sample, unless the gate refuses it. Every rank must call it."""
        sample = self._sample or Sample(self._seed, self._processes, max_rows=2000)
        tables, mixture = [part.table for part in sample.gathered()], self._gate.mixture
        with torch.no_grad(), without_autocast(CPU), without_autocast(mixture.like.device if mixture else CPU):
            self._gate.check(tables, self._proven)
        return tables


def _thinned(tables: Sequence[FeatureTable]) -> list[FeatureTable]:
    """Count evenly spaced rows, and no more than a calibration set has."""
    step = math.ceil(sum(len(table.rows) for table in tables) / MAX_ROWS)
    return [table if step == 1 else table.of_rows(table.rows[::step]) for table in tables if len(table.rows)]


def _scale_of(tables: Sequence[FeatureTable], chosen: Tensor) -> InputScale | None:
    """Measure the inputs of the `chosen` ones among the rows that count."""
    sums = zero_sums(inputs.SHAPES, CPU)
    for table, own in zip(tables, chosen.split([len(table.rows) for table in tables]), strict=True):
        inputs.add_inputs(sums, table._replace(mask=table.counted.masked_scatter(table.counted, own)))
    return InputScale.of(sums)


def _usual(sizes: Tensor) -> float:
    """Return the median, or infinity if most are 0, so that nothing counts as large."""
    return float(sizes.median()) or math.inf


def _beyond_gap(sizes: Tensor) -> float:
    """Return a limit inside the first jump above the median, or infinity."""
    upper = sizes.sort().values[len(sizes) // 2 :]
    jumps = (upper[1:] > _GAP * upper[:-1]) & (upper[1:] > _APART * _usual(sizes))
    return float(upper[1:][jumps][0]) / 2 if jumps.any() else math.inf
