"""The one sampler, and the calibration set that it makes of a stream of tables. N members, K signals."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.memory import KEPT_BYTES, RowBuffers, concatenated, joined
from ..base.nested import map_leaves, tensors
from ..base.processes import Processes
from ..base.rows import take
from ..base.settings import without_autocast
from ..base.table import FeatureTable
from ..laplace.mixture import Mixture, Moments
from ..ood.examples import peaks

MAX_ROWS = 20_000
_FEWEST_KEPT = 2_000
_ENTRIES = 2**24
"""Where the moments of `MAX_ROWS` rows would have more entries, a calibration set has fewer rows."""
_OVERHEAD = 1024
"""About the bytes that a tensor takes besides its entries, which is most of a tiny batch that cannot be joined."""
_LOOSE = 64
"""So many tables of single rows are joined into one."""


class Part(NamedTuple):
    """Some of a sample."""

    table: FeatureTable
    keys: Tensor
    """(examples,): random numbers. Those of a table that is kept whole are equal."""


class Sample:
    """A uniform sample of a stream within `KEPT_BYTES`: each row gets a random key, and the smallest are kept.

    With `max_rows` it takes single rows out of their examples. Without, it keeps examples whole, and those that have
    positions go by the table, since they share what their layers read.
    """

    def __init__(self, seed: int, processes: Processes, max_rows: int | None = None) -> None:
        self._generator = torch.Generator().manual_seed(seed + processes.rank)
        self._processes, self._max_rows = processes, max_rows
        self._limits = torch.tensor([max_rows or math.inf, KEPT_BYTES], dtype=torch.float64)
        self._parts: list[Part] = []
        self._loose: list[Part] = []
        self._threshold = 1.0
        self._held = torch.zeros_like(self._limits)

    def add(self, table: FeatureTable) -> None:
        """Offer the rows that count."""
        rows = table.rows
        if not len(rows):
            return
        if table.has_positions and self._max_rows is None:
            if (key := self._keys(1)) < self._threshold:
                self._keep(self._parts, Part(table.detached_from_inputs(), key.expand(len(table.counted))))
            return
        keys = self._keys(len(rows))
        entering = keys < self._threshold
        if self._max_rows and entering.sum() > self._max_rows:
            entering &= keys <= keys.kthvalue(self._max_rows).values
        if entering.any():
            self._keep(self._loose, Part(table.of_rows(rows[entering]), keys[entering]))

    def gathered(self) -> list[Part]:
        """Hand over the sample of all ranks' rows, in their order. It is the same on every rank."""
        self._join_loose()
        self._trim(torch.cat(self._processes.gather(self._costs())))
        parts, self._parts = self._parts, []
        if not self._processes.is_shared:
            return parts
        on_cpu = map_leaves(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, parts)
        return [part for theirs in self._processes.gather(on_cpu) for part in theirs]

    def _keys(self, count: int) -> Tensor:
        return torch.rand(count, generator=self._generator, dtype=torch.float64)

    def _keep(self, parts: list[Part], part: Part) -> None:
        parts.append(part)
        self._held = self._held + self._held.new_tensor([len(part.keys), _bytes(part.table)])
        is_full = (self._held > 1.25 * self._limits).any()
        if is_full or len(self._loose) == _LOOSE:
            self._join_loose()
        if is_full:
            self._trim(self._costs())

    def _join_loose(self) -> None:
        if self._loose:
            tables, keys = zip(*self._loose, strict=True)
            self._parts.append(Part(FeatureTable.joined(tables), torch.cat(keys)))
            self._loose = []

    def _costs(self) -> Tensor:
        """Return (examples, 3): each one's key, and what it takes of each of the two limits."""
        costs = [
            torch.stack([keys, torch.ones_like(keys), torch.full_like(keys, _bytes(table) / len(keys))], dim=1)
            for table, keys in self._parts
        ]
        return torch.cat([self._held.new_zeros(0, 3), *costs])

    def _trim(self, costs: Tensor) -> None:
        """Drop the examples from the first key on at which `costs` pass a limit. The smallest key always stays."""
        costs = costs[costs[:, 0].argsort()]
        keys = costs[:, 0]
        over = (costs[:, 1:].cumsum(0) > self._limits).any(1) & (keys > keys[:1])
        if over.any():
            self._threshold = float(keys[over][0])
        untrimmed, self._parts = self._parts[::-1], []
        while untrimmed:  # Each is let go before the next is copied.
            table, keys = untrimmed.pop()
            if len(kept := (keys < self._threshold).nonzero()[:, 0]) == len(keys):
                self._parts.append(Part(table, keys))
            elif len(kept):
                self._parts.append(Part(table.of_rows(kept), keys[kept]))
        self._held = self._costs()[:, 1:].sum(0)


def _bytes(table: FeatureTable) -> int:
    return sum(tensor.nbytes + _OVERHEAD * table.has_positions for tensor in tensors(table))


class CalibrationSet(NamedTuple):
    """Held-out rows in random order, as seen by posteriors and densities that were fitted without them."""

    mixture: Mixture
    moments: Moments
    targets: Tensor | None
    columns: Tensor | None
    """The inputs, on the CPU, if they are a table."""
    peaks: Tensor
    """(N, examples, 2K); see `ood.examples.peaks`. There are no examples if rows are whole ones."""
    lengths: Tensor
    """(examples,): the number of real positions."""
    has_gaps: bool
    """Whether any input held NaN."""

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.moments.mean.shape[1]


def calibration_set(
    mixture: Mixture, tables: Iterable[FeatureTable], seed: int, processes: Processes, share: float = 1.0
) -> CalibrationSet | None:
    """Sample shortened tables, with this `share` of the room for rows. Return None if no rank has a row."""
    members, like = len(mixture.components), mixture.like
    affordable = _ENTRIES // (members * (2 * mixture.likelihood.drawn(mixture.outputs) + mixture.root_size))
    sample = Sample(seed, processes, max_rows=int(share * min(MAX_ROWS, max(_FEWEST_KEPT, affordable))))
    examples, gaps = RowBuffers(), torch.zeros((), dtype=torch.long)
    with processes.together():
        for table in tables:
            sample.add(table)
            if table.missing is not None:
                gaps = gaps + take(table.missing, table.examples).sum()
            if table.has_positions and len(table.rows):
                with without_autocast(like.device):
                    examples.add(_peaks(mixture, table))
    parts, shards = sample.gathered(), processes.gather((examples.result(), bool(gaps)))
    if not parts:
        return None

    order = torch.cat([part.keys for part in parts]).argsort()
    rest = FeatureTable.joined([part.table._replace(members=()) for part in parts])
    moments = []
    with torch.no_grad(), without_autocast(like.device):
        while parts:  # The features are let go as their moments take their place.
            moments += [own for _, own in mixture.chunks(parts.pop(0).table, None, signals=True, points=0)]
    none = {"peaks": torch.zeros(0, members, 2 * len(mixture.signals)).double(), "lengths": torch.zeros(0).double()}
    whole = joined([none, *(found for found, _ in shards)])
    return CalibrationSet(
        mixture=mixture,
        moments=Moments.joined(moments).select(order),
        targets=None if rest.targets is None else rest.targets[order].to(like.dtype).to(like.device),
        columns=None if rest.columns is None else rest.columns.cpu()[order],
        peaks=whole["peaks"].transpose(0, 1),
        lengths=whole["lengths"],
        has_gaps=any(has_gaps for _, has_gaps in shards),
    )


def _peaks(mixture: Mixture, table: FeatureTable) -> dict[str, Tensor]:
    """Sum up each example over all the positions that `predict` will count, labelled or not."""
    examples, real = table.examples, table.members[0].real
    rows = table.layout.by_example(torch.arange(table.size))[examples]
    chunks = mixture.chunks(table, rows.flatten(), signals=True, points=0)
    signals = concatenated((moments.signals for _, moments in chunks if moments.signals is not None), axis=1)
    highest, lengths = peaks(signals.unflatten(1, rows.shape), None if real is None else take(real, rows))
    return {"peaks": highest.transpose(0, 1).cpu().double(), "lengths": lengths.cpu().double()}
