"""Keeps the moments of a capped, uniform sample of the rows that it is shown."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.buffers import RowBuffers, joined
from ..base.precision import CPU, without_autocast
from ..base.rows import chunks
from ..predictive.calibration import Sample
from ..predictive.gaussians import Gaussians, Moments, peaks
from .batch import Seen
from .ranks import Ranks

MAX_ROWS = 20_000
_FEWEST_KEPT = 2_000
_ENTRIES = 2**24


class _Part(NamedTuple):
    keys: Tensor
    moments: Moments
    targets: Tensor


class Reservoir:
    """Gives each row a random key and keeps the rows with the smallest. It has its `share` of the room."""

    def __init__(self, gaussians: Gaussians, seed: int, share: float = 1.0) -> None:
        self._gaussians = gaussians
        self._generator = torch.Generator().manual_seed(seed)
        self._parts: list[_Part] = []
        self._size, self._threshold, self._examples = 0, 1.0, RowBuffers()
        members, outputs, signals = len(gaussians.components), gaussians.outputs, len(gaussians.signal_names)
        affordable = _ENTRIES // (members * (2 * outputs + gaussians.root_size))
        self._capacity = int(share * min(MAX_ROWS, max(_FEWEST_KEPT, affordable)))
        self._no_examples = {"peaks": torch.zeros(0, members, signals).double(), "lengths": torch.zeros(0).double()}

    def add(self, seen: Seen) -> None:
        """Offer a batch's rows."""
        rows, like = seen.rows, self._gaussians.like
        keys = torch.rand(len(rows), generator=self._generator, dtype=torch.float64)
        entering = (keys < self._threshold).nonzero()[:, 0]
        if len(entering) > self._capacity:
            entering = entering[keys[entering].topk(self._capacity, largest=False).indices]
        with without_autocast(like.device):
            for some in chunks(entering, self._gaussians.chunk_rows):
                moments = self._gaussians.moments(seen.features, rows[some], with_signals=True)
                values = torch.empty(len(keys[some]), 0) if seen.targets is None else seen.targets[rows[some]]
                values = values.to(like.dtype).to(like.device, non_blocking=like.is_cuda)
                self._parts.append(_Part(keys[some], moments, values))
            if len(seen.features[0].layout.positions) > 1 and len(rows):
                self._add_examples(seen)
        self._size += len(entering)
        if self._size > 1.25 * self._capacity or len(self._parts) > 1024:
            self._parts = [_smallest(self._parts, self._capacity)]
            self._size = len(self._parts[0].keys)
            self._threshold = float(self._parts[0].keys[-1]) if self._size == self._capacity else 1.0

    def merged(self, ranks: Ranks) -> Sample | None:
        """Return the same sample on every rank, or None if no rank had a row."""
        parts = [_smallest(self._parts, self._capacity)] if self._parts else []
        if ranks.is_shared:
            keys = torch.cat(ranks.gather(parts[0].keys if parts else torch.empty(0, dtype=torch.float64)))
            last = keys.sort().values[: self._capacity][-1:]
            mine = [_to(_smallest([part], int((part.keys <= last).sum())), CPU) for part in parts]
            parts = [_to(part, self._gaussians.like.device) for theirs in ranks.gather(mine) for part in theirs]
            parts = [_smallest(parts, self._capacity)] if parts else []
        examples = joined([self._no_examples, *ranks.gather(self._examples.result())])
        if not parts:
            return None
        targets = parts[0].targets if parts[0].targets.shape[1] else None
        return Sample(
            self._gaussians, parts[0].moments, targets, examples["peaks"].transpose(0, 1), examples["lengths"]
        )

    def _add_examples(self, seen: Seen) -> None:
        """Keep each example's peaks, over all the positions that `predict` will count, labelled or not."""
        examples, (count, each), real = seen.examples, seen.counted.shape, seen.features[0].real
        rows = (examples[:, None] * each + torch.arange(each)).flatten()
        signals = joined(
            {"": self._gaussians.moments(seen.features, some, with_signals=True).signals.transpose(0, 1)}
            for some in chunks(rows, self._gaussians.chunk_rows)
        )[""]
        real = None if real is None else real.view(count, each)[examples]
        highest, lengths = peaks(signals.flatten(1).unflatten(0, (-1, each)), real)
        highest = highest.unflatten(1, signals.shape[1:])
        self._examples.add({"peaks": highest.cpu().double(), "lengths": lengths.cpu().double()})


def _smallest(parts: Sequence[_Part], count: int) -> _Part:
    keys = torch.cat([part.keys for part in parts])
    rows = keys.argsort()[:count]
    moments = Moments(*(torch.cat(column, dim=1)[:, rows] for column in zip(*(p.moments for p in parts), strict=True)))
    return _Part(keys[rows], moments, torch.cat([part.targets for part in parts])[rows])


def _to(part: _Part, device: torch.device) -> _Part:
    return _Part(part.keys, Moments(*(tensor.to(device) for tensor in part.moments)), part.targets.to(device))
