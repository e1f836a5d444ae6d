"""Keeps the moments of a capped, uniform sample of the rows that it is shown."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..base.memory import RowBuffers, concatenated, joined
from ..base.precision import CPU
from ..base.rows import Rows, take
from ..novelty.ranks import peaks
from ..predictive.gaussians import Gaussians, Moments
from ..predictive.sample import Sample
from ..tasks.shortlists import in_brief
from .batch import Seen
from .processes import Processes

MAX_ROWS = 20_000
_FEWEST_KEPT = 2_000
_ENTRIES = 2**24


class _Part(NamedTuple):
    keys: Tensor
    moments: Moments
    targets: Tensor
    table: Tensor
    """On the CPU. Like `targets`, it has no columns if there is none."""


class Reservoir:
    """Gives each row a random key and keeps the rows with the smallest. It has its `share` of the room."""

    def __init__(self, gaussians: Gaussians, seed: int, share: float = 1.0) -> None:
        self._gaussians = gaussians
        self._generator = torch.Generator().manual_seed(seed)
        self._parts: list[_Part] = []
        self._size, self._threshold, self._examples = 0, 1.0, RowBuffers()
        self._gaps: Tensor | int = 0
        members, outputs, signals = len(gaussians.components), gaussians.outputs, len(gaussians.signal_names)
        affordable = _ENTRIES // (members * (2 * gaussians.task.drawn(outputs) + gaussians.root_size))
        self._capacity = int(share * min(MAX_ROWS, max(_FEWEST_KEPT, affordable)))
        self._no_examples = {"peaks": torch.zeros(0, members, 2 * signals).double(), "lengths": torch.zeros(0).double()}

    def add(self, seen: Seen) -> None:
        """Offer a batch's rows."""
        rows, like = seen.rows, self._gaussians.like
        if (missing := seen.features[0].missing) is not None:
            self._gaps = self._gaps + take(missing, seen.examples).sum()
        keys = torch.rand(len(rows), generator=self._generator, dtype=torch.float64)
        entering = (keys < self._threshold).nonzero()[:, 0]
        if len(entering) > self._capacity:
            entering = entering[keys[entering].topk(self._capacity, largest=False).indices]

        table = torch.empty(seen.counted.numel(), 0) if (table := seen.features[0].table) is None else table.cpu()

        def add_part(some: Rows, moments: Moments) -> None:
            own = keys[torch.searchsorted(rows, cast(Tensor, some))]
            values = None if seen.targets is None else seen.targets[some]
            if moments.likeliest is not None:
                mean, sizes, values = in_brief(moments.mean, moments.likeliest, values)
                moments = moments._replace(mean=mean, sizes=sizes, likeliest=None, as_trained=None)
            values = torch.empty(len(own), 0) if values is None else values
            values = values.to(like.dtype).to(like.device, non_blocking=like.is_cuda)
            self._parts.append(_Part(own, moments, values, table[some]))

        list(self._gaussians.each_chunk(add_part, seen.features, rows[entering], signals=True, points=0))
        if len(seen.features[0].layout.positions) > 1 and len(rows):
            self._add_examples(seen)
        self._size += len(entering)
        if self._size > 1.25 * self._capacity or len(self._parts) > 1024:
            self._parts = [_smallest(self._parts, self._capacity)]
            self._size = len(self._parts[0].keys)
            self._threshold = float(self._parts[0].keys[-1]) if self._size == self._capacity else 1.0

    def merged(self, processes: Processes) -> Sample | None:
        """Return the same sample on every rank, or None if no rank had a row."""
        parts = [_smallest(self._parts, self._capacity)] if self._parts else []
        if processes.is_shared:
            keys = torch.cat(processes.gather(parts[0].keys if parts else torch.empty(0, dtype=torch.float64)))
            last = keys.sort().values[: self._capacity][-1:]
            mine = [_to(_smallest([part], int((part.keys <= last).sum())), CPU) for part in parts]
            parts = [_to(part, self._gaussians.like.device) for theirs in processes.gather(mine) for part in theirs]
            parts = [_smallest(parts, self._capacity)] if parts else []
        examples = joined([self._no_examples, *processes.gather(self._examples.result())])
        has_gaps = any(processes.gather(bool(self._gaps)))
        if not parts:
            return None
        targets = parts[0].targets if parts[0].targets.shape[1] else None
        return Sample(
            gaussians=self._gaussians,
            moments=parts[0].moments,
            targets=targets,
            peaks=examples["peaks"].transpose(0, 1),
            lengths=examples["lengths"],
            has_gaps=has_gaps,
            table=parts[0].table,
        )

    def _add_examples(self, seen: Seen) -> None:
        """Keep each example's peaks, over all the positions that `predict` will count, labelled or not."""
        examples, (count, each), real = seen.examples, seen.counted.shape, seen.features[0].real
        rows = (examples[:, None] * each + torch.arange(each)).flatten()
        parts: Any = self._gaussians.each_chunk(lambda _, moments: moments.signals, seen.features, rows, True, points=0)
        signals = concatenated(parts, axis=1).unflatten(1, (-1, each))
        highest, lengths = peaks(signals, None if real is None else real.view(count, each)[examples.to(real.device)])
        self._examples.add({"peaks": highest.transpose(0, 1).cpu().double(), "lengths": lengths.cpu().double()})


def _smallest(parts: Sequence[_Part], count: int) -> _Part:
    keys = torch.cat([part.keys for part in parts])
    rows = keys.argsort()[:count]
    moments = parts[0].moments.map(lambda *each: torch.cat(each, dim=1), *(p.moments for p in parts[1:])).select(rows)
    alike = len({part.table.shape[1] for part in parts}) == 1  # Rows whose width varies are series.
    table = torch.cat([part.table if alike else part.table[:, :0] for part in parts])
    return _Part(keys[rows], moments, take(torch.cat([part.targets for part in parts]), rows), table[rows])


def _to(part: _Part, device: torch.device) -> _Part:
    return _Part(part.keys, part.moments.map(lambda tensor: tensor.to(device)), part.targets.to(device), part.table)
