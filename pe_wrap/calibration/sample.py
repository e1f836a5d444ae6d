"""The one sampler: it keeps some rows of a stream of tables, within the budget of memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.memory import KEPT_BYTES
from ..base.nested import map_leaves, tensors
from ..base.processes import Processes
from ..base.table import FeatureTable

MAX_ROWS = 20_000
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
    """A sample of a stream within `KEPT_BYTES`: each row gets a random key, and the smallest are kept.

    With `max_rows` it takes single rows out of their examples. Without, it keeps examples whole, and those that have
    positions go by the table, since they share what their layers read.
    """

    def __init__(self, seed: int, processes: Processes, max_rows: int | None = None) -> None:
        self._generator = torch.Generator().manual_seed(seed + processes.rank)
        self._processes, self._max_rows = processes, max_rows
        self._limits = torch.tensor([max_rows or math.inf, KEPT_BYTES], dtype=torch.float64)
        self._parts: list[Part] = []
        self._loose: list[Part] = []
        self.threshold = math.inf
        """The keys that are kept lie below it."""
        self._held = torch.zeros_like(self._limits)

    def add(self, table: FeatureTable) -> None:
        """Offer the rows that count."""
        rows = table.rows
        if not len(rows):
            return
        if table.has_positions and self._max_rows is None:
            if (key := self._keys(1)) < self.threshold:
                self._keep(self._parts, Part(table.detached_from_inputs(), key.expand(len(table.counted))))
            return
        keys = self._keys(len(rows)) / (1 if table.priorities is None else table.priorities[rows])
        if self._max_rows and len(keys) > self._max_rows:
            self.threshold = min(self.threshold, float(keys.kthvalue(self._max_rows + 1).values))
        entering = keys < self.threshold
        if entering.any():
            self._keep(self._loose, Part(table.of_rows(rows[entering]), keys[entering]))

    def has_room_for(self, table: FeatureTable) -> bool:
        """Tell whether it would still hold all that it was offered."""
        return bool((self._held + self._held.new_tensor([table.size, _bytes(table)]) <= self._limits).all())

    def tables(self) -> list[FeatureTable]:
        """Return what this rank holds so far."""
        return [part.table for part in (*self._parts, *self._loose)]

    def gathered(self) -> list[Part]:
        """Hand over the sample of all ranks' rows, in their order. It is the same on every rank."""
        self._join_loose()
        costs, thresholds = zip(*self._processes.gather((self._costs(), self.threshold)), strict=True)
        self.threshold = min(thresholds)
        self._trim(torch.cat(costs))
        parts, self._parts = self._parts, []
        if not self._processes.is_shared:
            return parts
        on_cpu = map_leaves(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, parts)
        everyone = enumerate(self._processes.gather(on_cpu))
        return [Part(table._replace(rank=rank), keys) for rank, theirs in everyone for table, keys in theirs]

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
            self.threshold = min(self.threshold, float(keys[over][0]))
        untrimmed, self._parts = self._parts[::-1], []
        while untrimmed:  # Each is let go before the next is copied.
            table, keys = untrimmed.pop()
            if len(kept := (keys < self.threshold).nonzero()[:, 0]) == len(keys):
                self._parts.append(Part(table, keys))
            elif len(kept):
                self._parts.append(Part(table.of_rows(kept), keys[kept]))
        self._held = self._costs()[:, 1:].sum(0)


def _bytes(table: FeatureTable) -> int:
    return sum(tensor.nbytes + _OVERHEAD * table.has_positions for tensor in tensors(table))
