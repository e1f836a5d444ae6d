"""From a stream of held-out tables to the calibration set that stands for it. N members, K signals."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.memory import CHUNK_ENTRIES, RowBuffers, concatenated, joined
from ..base.processes import Processes
from ..base.rows import chunks, take
from ..base.settings import without_autocast
from ..base.table import FeatureTable
from ..laplace.mixture import Mixture, Moments
from ..ood.examples import peaks
from . import sample
from .gate import Gate
from .sample import Part, Sample

_FEWEST_KEPT = 2_000
_ENTRIES = 2**24
"""Where the moments of `MAX_ROWS` rows would have more entries, a calibration set has fewer rows."""
_LEAST_PRIORITY = 1e-3
_USUAL_GAPS = 0.02
"""The share of examples that must hold NaN for that to be ordinary. Fewer are flagged, within the usual 5%."""


class Labelled(NamedTuple):
    """Rows in random order, with the posteriors that saw them and their targets."""

    mixture: Mixture
    moments: Moments
    targets: Tensor
    row_weights: Tensor | None = None
    """How many rows each stands for, on the CPU, unless they are a uniform sample."""
    places: Tensor | None = None
    """Those of such weighted rows; see `CalibrationSet`."""


class CalibrationSet(NamedTuple):
    """A uniform sample of held-out rows in random order, as seen by posteriors that were fitted without them."""

    mixture: Mixture
    moments: Moments
    targets: Tensor | None
    places: Tensor
    """(B,): each row's place in the stream, or its group. Sorting by these brings related rows together."""
    labelled: Labelled | None
    """The rows that choose the scaling. They are the same, unless a long stream's rare classes would be lost."""
    label_counts: Tensor
    """(C,): the sums of the labels over all the stream's `rows`."""
    rows: int
    columns: Tensor | None
    """The inputs, on the CPU, if they are a table."""
    peaks: Tensor
    """(N, examples, 2K); see `ood.examples.peaks`. There are no examples if rows are whole ones."""
    lengths: Tensor
    """(examples,): the number of real positions."""
    has_gaps: bool
    """Whether inputs with NaN are ordinary."""
    tables: list[FeatureTable]
    """Whole examples of the stream, if they were asked for."""

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.moments.mean.shape[1]


def label_counts(sets: Sequence[CalibrationSet]) -> tuple[Tensor, int]:
    """Return the (C,) sums of the labels of all the sets' streams, and the number of their rows."""
    none = torch.zeros(sets[0].mixture.outputs, dtype=torch.float64)
    return sum((own.label_counts for own in sets), none), sum(own.rows for own in sets)


def calibration_set(
    mixture: Mixture,
    tables: Iterable[FeatureTable],
    seed: int,
    processes: Processes,
    share: float = 1.0,
    gate: Gate | None = None,
    whole: bool = False,
) -> CalibrationSet | None:
    """Sample shortened tables, with this `share` of the room, and pass them through any `gate`. None means no rows."""
    members = len(mixture.components)
    affordable = _ENTRIES // (members * (2 * mixture.likelihood.drawn(mixture.outputs) + mixture.root_size))
    stream = _Stream(mixture, seed, processes, int(share * min(sample.MAX_ROWS, max(_FEWEST_KEPT, affordable))), whole)
    with processes.together():
        for table in tables:
            with without_autocast(mixture.like.device):
                stream.add(table)
    parts, favoured, examples = (own.gathered() for own in (stream.uniform, stream.by_error, stream.whole))
    found, counted = zip(*processes.gather((stream.peaks.result(), stream.counts())), strict=True)
    if not parts:
        return None
    favoured, kept = favoured if stream.uniform.threshold < 1 else [], [part.table for part in examples]
    none = {"peaks": torch.zeros(0, members, 2 * len(mixture.signals)).double(), "lengths": torch.zeros(0).double()}
    summaries = joined([none, *found])
    total, gaps, rows, labels = (sum(each[1:], each[0]) for each in zip(*counted, strict=True))

    with torch.no_grad(), without_autocast(mixture.like.device):
        if gate:
            *admitted, kept = gate.admitted([part.table for part in parts], [part.table for part in favoured], kept)
            parts, favoured = (list(map(_counted, *pair)) for pair in zip((parts, favoured), admitted, strict=True))
            del admitted
        labelled = _weighted(mixture, favoured, stream.by_error.threshold) if favoured else None
        places = _places(parts)
        moments, rest = _in_order(mixture, parts, signals=True)
    return CalibrationSet(
        mixture=mixture,
        moments=moments,
        targets=rest.targets,
        places=places,
        labelled=labelled or (None if rest.targets is None else Labelled(mixture, moments, rest.targets)),
        label_counts=labels,
        rows=rows,
        columns=rest.columns,
        peaks=summaries["peaks"].transpose(0, 1),
        lengths=summaries["lengths"],
        has_gaps=gaps >= max(2, _USUAL_GAPS * total),
        tables=kept,
    )


class _Stream:
    """What is kept of one rank's tables as they pass."""

    def __init__(self, mixture: Mixture, seed: int, processes: Processes, room: int, whole: bool) -> None:
        self._mixture, self._keeps_whole = mixture, whole
        self.uniform, self.whole = Sample(seed, processes, room), Sample(seed, processes)
        self.by_error = Sample(seed + 2**32, processes, room // 2)
        self._is_long = processes.is_shared
        """Whether the uniform sample may lose rows. Until then it has all that the sample by error would."""
        self.peaks = RowBuffers()
        self._examples = self._rows = 0
        self._gaps = torch.zeros((), dtype=torch.long)
        self._labels = torch.zeros(mixture.outputs, dtype=torch.float64)
        self._occurred = self._expected = torch.ones(mixture.outputs)
        """The sums of the labels and of the probabilities of the rows that have been given priorities."""

    def add(self, table: FeatureTable) -> None:
        mixture, waiting = self._mixture, [table]
        if table.targets is not None and mixture.likelihood.discrete and mixture.likelihood.dense:
            self._labels = self._labels + table.label_sums()
            if not self._is_long and not self.uniform.has_room_for(table):
                self._is_long, waiting = True, [*self.uniform.tables(), table]
            for own in waiting if self._is_long else ():
                self.by_error.add(own.for_gate()._replace(priorities=self._priorities(own)))
        self.uniform.add(table)
        if self._keeps_whole:
            self.whole.add(table)
        if table.has_positions and len(table.rows):
            self.peaks.add(_peaks(mixture, table))
        self._examples += len(table.examples)
        self._rows += len(table.rows)
        if table.missing is not None:
            self._gaps = self._gaps + take(table.missing, table.examples).sum()

    def _priorities(self, table: FeatureTable) -> Tensor:
        """Return how much each row would move a fit: the miss of its probabilities (Fithian and Hastie, 2014).

        Those are first moved to the shares of the labels so far. The rows of a rare class then miss by much, however
        the models were trained, and so do those that are mistaken for one.
        """
        assert table.targets is not None
        mixture, priorities = self._mixture, torch.ones(table.size, dtype=torch.float64)
        for rows in chunks(table.rows, CHUNK_ENTRIES // (len(table.members) * mixture.outputs) + 1):
            logits, targets = mixture.means(table, rows).mean(0).cpu().float(), table.targets[rows].float()
            link = partial(torch.softmax, dim=1) if mixture.likelihood.coupled else torch.sigmoid
            self._occurred, self._expected = self._occurred + targets.nansum(0), self._expected + link(logits).sum(0)
            misses = link(logits + (self._occurred / self._expected).log()) - targets
            priorities[rows] = misses.abs().nan_to_num().amax(1).clamp(min=_LEAST_PRIORITY).double()
        return priorities

    def counts(self) -> tuple[int, int, int, Tensor]:
        """Return those of the examples, of the ones with NaN in their inputs, of the rows, and of each label."""
        return self._examples, int(self._gaps), self._rows, self._labels


def _weighted(mixture: Mixture, parts: list[Part], threshold: float) -> Labelled:
    """Weigh each row by the inverse of its chance to be kept. The likeliest to be kept count once."""
    priorities = torch.cat([part.table.priorities for part in parts if part.table.priorities is not None])
    # Within the sample, this is again uniform, so that any first rows are a smaller sample with the same weights.
    places = torch.cat([part.keys for part in parts]) * priorities / (threshold * priorities).clamp(max=1)
    parts = [Part(part.table, own) for part, own in zip(parts, places.split([len(p.keys) for p in parts]), strict=True)]
    weights = min(1, threshold) / (threshold * priorities).clamp(max=1)
    origins = _places(parts)
    moments, rest = _in_order(mixture, parts, signals=False)
    assert rest.targets is not None
    return Labelled(mixture, moments, rest.targets, weights[places.argsort()], origins)


def _places(parts: Sequence[Part]) -> Tensor:
    """Return the rows' places in the stream, or the codes of their groups, in the order of their keys."""
    order, groups = torch.cat([part.keys for part in parts]).argsort(), [part.table.groups for part in parts]
    return order if groups[0] is None else torch.cat(groups)[order]  # type: ignore[arg-type]


def _counted(part: Part, table: FeatureTable) -> Part:
    """Keep the rows of a part that count in `table`."""
    return part if table.mask is None else Part(table.of_rows(table.rows), part.keys[table.rows])


def _in_order(mixture: Mixture, parts: list[Part], signals: bool) -> tuple[Moments, FeatureTable]:
    """Return the rows' moments, and a table without members, in the order of their keys. This uses up the parts."""
    order, like, moments = torch.cat([part.keys for part in parts]).argsort(), mixture.like, []
    rest = FeatureTable.joined([part.table._replace(members=()) for part in parts])
    while parts:  # The features are let go as their moments take their place.
        if (table := parts.pop(0).table).size:
            moments += [own for _, own in mixture.chunks(table, None, signals, points=0)]
    return Moments.joined(moments).select(order), FeatureTable(
        members=(),
        targets=None if rest.targets is None else rest.targets[order].to(like.dtype).to(like.device),
        columns=None if rest.columns is None else rest.columns.cpu()[order],
    )


def _peaks(mixture: Mixture, table: FeatureTable) -> dict[str, Tensor]:
    """Sum up each example over all the positions that `predict` will count, labelled or not."""
    examples, real = table.examples, table.members[0].real
    rows = table.layout.by_example(torch.arange(table.size))[examples]
    chunks = mixture.chunks(table, rows.flatten(), signals=True, points=0)
    signals = concatenated((moments.signals for _, moments in chunks if moments.signals is not None), axis=1)
    highest, lengths = peaks(signals.unflatten(1, rows.shape), None if real is None else take(real, rows))
    return {"peaks": highest.transpose(0, 1).cpu().double(), "lengths": lengths.cpu().double()}
