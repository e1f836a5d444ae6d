"""The one pass over held-out data, which keeps the moments of a capped, uniform sample of its rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..capture.backbone import Backbone
from ..capture.features import HeadFeatures, chunks
from ..precision import without_autocast
from ..predictive.mixture import Gaussians, Moments
from ..tasks import Targets
from .collective import Collective
from .reader import FiniteCheck

MAX_ROWS = 20_000
_FEWEST_KEPT = 2_000
_ENTRIES = 2**24


class HeldOut(NamedTuple):
    """Rows in random order."""

    moments: Moments
    targets: Tensor


class _Part(NamedTuple):
    keys: Tensor
    moments: Moments
    targets: Tensor


class Reservoir:
    """Gives each row a random key and keeps the rows with the smallest. Only those have their moments computed."""

    def __init__(self, backbones: Sequence[Backbone], gaussians: Gaussians, seed: int) -> None:
        self._backbones, self._gaussians = backbones, gaussians
        self._generator = torch.Generator().manual_seed(seed)
        self._parts: list[_Part] = []
        self._size, self._threshold, self._check = 0, 1.0, FiniteCheck()
        members, outputs = len(gaussians.fit.members), len(gaussians.fit.noise)
        self._capacity = min(MAX_ROWS, max(_FEWEST_KEPT, _ENTRIES // (members * (2 * outputs + gaussians.root_size))))

    def add(self, features: Sequence[HeadFeatures], targets: Targets, where: str) -> None:
        """Offer a batch's rows."""
        rows = targets.indices()
        self._check.add_outputs(self._backbones, features, rows, where)
        keys = torch.rand(len(rows), generator=self._generator, dtype=torch.float64)
        entering = (keys < self._threshold).nonzero()[:, 0]
        if len(entering) > self._capacity:
            entering = entering[keys[entering].topk(self._capacity, largest=False).indices]
        like = self._gaussians.like
        for some in chunks(entering, self._gaussians.chunk_rows):
            with without_autocast(like.device):
                moments = self._gaussians.moments(features, rows[some], with_distance=True)
            values = targets.values[rows[some]].to(like.dtype).to(like.device, non_blocking=like.is_cuda)
            self._parts.append(_Part(keys[some], moments, values))
        self._size += len(entering)
        if self._size > 1.25 * self._capacity or len(self._parts) > 1024:
            self._parts = [_smallest(self._parts, self._capacity)]
            self._size = len(self._parts[0].keys)
            self._threshold = float(self._parts[0].keys[-1]) if self._size == self._capacity else 1.0

    def close(self) -> None:
        """End this rank's reading."""
        self._check.flush()
        self._parts = [_smallest(self._parts, self._capacity)] if self._parts else []

    def merged(self, collective: Collective) -> HeldOut | None:
        """Return the same sample on every rank, or None if no rank had a row."""
        parts = self._parts
        if collective.is_shared:
            keys = torch.cat(collective.gather(parts[0].keys if parts else torch.empty(0, dtype=torch.float64)))
            last = keys.sort().values[: self._capacity][-1:]
            mine = [_to(_smallest([part], int((part.keys <= last).sum())), torch.device("cpu")) for part in parts]
            parts = [_to(part, self._gaussians.like.device) for theirs in collective.gather(mine) for part in theirs]
            parts = [_smallest(parts, self._capacity)] if parts else []
        return HeldOut(parts[0].moments, parts[0].targets) if parts else None


def _smallest(parts: Sequence[_Part], count: int) -> _Part:
    keys = torch.cat([part.keys for part in parts])
    rows = keys.argsort()[:count]
    moments = Moments(*(torch.cat(column, dim=1)[:, rows] for column in zip(*(p.moments for p in parts), strict=True)))
    return _Part(keys[rows], moments, torch.cat([part.targets for part in parts])[rows])


def _to(part: _Part, device: torch.device) -> _Part:
    return _Part(part.keys, Moments(*(tensor.to(device) for tensor in part.moments)), part.targets.to(device))
