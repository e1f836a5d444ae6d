"""Notices held-out data that is really training data, from hashes of the input rows."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.nested import is_array, leaves, to_tensor
from ..base.rows import folded, take
from .calls import Call

_KEPT = 4096
_COLUMNS = 512


class UsedRows(ABC):
    """What is known of some rows, to recognise them by."""

    highest: int
    """The largest hash that it knows of."""
    repeating: float
    """About the share of fresh rows from the same source that would be among them."""
    varied: bool | None
    """Whether the rows take so many values that none would repeat by chance."""

    @abstractmethod
    def share_among(self, hashes: Tensor, counts: Tensor) -> float:
        """Return the share of rows with these hashes that are among its own."""


class RowSketch(UsedRows):
    """The smallest hashes of a stream's rows, which are a uniform sample of its distinct rows.

    It lives in memory only: a file should not let anyone test whether one row was trained on.
    """

    def __init__(self) -> None:
        self._hashes = self._counts = torch.empty(0, dtype=torch.long)
        self._labels = torch.empty(0, 2, dtype=torch.long)
        """The least and the greatest hash of each row's targets."""
        self._pending: list[Tensor] = []
        self.varied, self.highest, self.repeating = None, -(2**63), 0.0

    def add(self, call: Call, counted: Tensor, real: Tensor | None, targets: Tensor | None) -> None:
        """Add a batch's rows. `counted` says for each example whether it counts, as only some nodes of a graph do.

        `real` is (examples, positions): which are not padding. `targets` is (examples, C), if each example is one row.
        """
        arrays = [to_tensor(leaf) for leaf in leaves(call) if is_array(leaf) and len(leaf.shape) > 1]
        arrays = [a for a in arrays if a.layout == torch.strided and len(a) == len(arrays[0]) and a.numel()]
        if arrays:
            columns = [_columns(array, real) for array in arrays]
            hashes = functools.reduce(torch.add, map(_hash_rows, columns))
            is_aligned = targets is not None and len(targets) == len(hashes)
            labels = _hash_rows(_columns(targets, None)).to(hashes.device) if is_aligned else hashes  # type: ignore[arg-type]
            pairs = torch.stack([hashes, labels], dim=1)
            self._pending.append(take(pairs, counted.nonzero()[:, 0]) if len(hashes) == len(counted) else pairs)
            if self.varied is None and len(hashes) >= 16:
                distinct = columns[0][:64].sort(0).values.diff(dim=0).count_nonzero(0)
                self.varied = bool((distinct >= max(8, len(hashes[:64].unique()) / 2)).sum() >= 3)
        if len(self._pending) >= 64:
            self._settle()

    def merge(self, gather: Callable[[Any], list[Any]]) -> None:
        """Take in the rows of other processes, given the function that exchanges a value with them."""
        self._settle()
        *kept, varied = zip(*gather((self._hashes, self._counts, self._labels, self.varied)), strict=True)
        self._keep(*map(torch.cat, kept))
        # A sampler repeats a row with its target. Rows that come again with another one repeat by nature.
        relabelled = int((self._labels[:, 0] != self._labels[:, 1]).sum())
        self.varied = any(varied) and relabelled < max(5, 0.02 * len(self._labels))

    def share_among(self, hashes: Tensor, counts: Tensor) -> float:
        return float(counts[torch.isin(hashes, self._hashes)].sum() / counts.sum())

    def repeats(self, earlier: UsedRows) -> bool:
        """Tell whether far more of these rows are among `earlier` ones than fresh data from their source would have."""
        self._settle()
        comparable = self._hashes <= earlier.highest
        if self._counts[comparable].sum() < 10:
            return False
        seen, expected = earlier.share_among(self._hashes[comparable], self._counts[comparable]), earlier.repeating
        # Under a sampler that draws rows again, too many are expected.
        return bool(earlier.varied and seen > 0.3) or (expected < 0.5 and seen > (1 + expected) / 2)

    def _settle(self) -> None:
        if self._pending:
            fresh, self._pending = torch.cat([part.to(self._pending[0].device) for part in self._pending]).cpu(), []
            self._keep(
                hashes=torch.cat([self._hashes, fresh[:, 0]]),
                counts=torch.cat([self._counts, torch.ones_like(fresh[:, 0])]),
                labels=torch.cat([self._labels, fresh[:, [1, 1]]]),
            )

    def _keep(self, hashes: Tensor, counts: Tensor, labels: Tensor) -> None:
        hashes, slots = hashes.unique(return_inverse=True)
        self._hashes, self._counts = hashes[:_KEPT], torch.zeros_like(hashes).index_add_(0, slots, counts)[:_KEPT]
        least = hashes.scatter_reduce(0, slots, labels[:, 0], "amin", include_self=False)
        greatest = hashes.scatter_reduce(0, slots, labels[:, 1], "amax", include_self=False)
        self._labels = torch.stack([least, greatest], dim=1)[:_KEPT]
        if len(hashes):
            self.highest = int(self._hashes[-1])
            # Good and Turing: a fresh row is new about as often as one of these occurs only once.
            self.repeating = 1 - float((self._counts == 1).sum() / self._counts.sum())


def _columns(array: Tensor, real: Tensor | None) -> Tensor:
    """Return the bits of the rows in float32, so that their type hides nothing. Padding becomes zeros at the end."""
    array = array.detach().real if array.is_complex() else array.detach()
    if real is not None and real.shape == array.shape[:2]:
        real = real.to(array.device)
        order = (~real).to(torch.uint8).argsort(dim=1, stable=True)[:, :_COLUMNS, None]
        rows = array.reshape(*real.shape, -1).masked_fill(~real[..., None], 0).take_along_dim(order, 1).flatten(1)
        return rows[:, :_COLUMNS].float().contiguous().view(torch.int32)
    # Whole numbers add up exactly, and every column must count, since a bag of words has few that are not 0.
    return folded(array.flatten(1).float().contiguous().view(torch.int32), _COLUMNS)


def _hash_rows(rows: Tensor) -> Tensor:
    bits = rows.long()
    return ((bits ^ (bits >> 19)) * _multipliers(rows.device)[: rows.shape[1]]).sum(1)


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    """The traces in files of earlier releases depend on these."""
    return (2 * torch.randint(2**62, (_COLUMNS,), generator=torch.Generator().manual_seed(0)) + 1).to(device)
