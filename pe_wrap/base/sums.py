"""Plain float64 sums over rows, so that batches and processes merge by addition."""

from collections.abc import Callable

import torch
from torch import Tensor

from .settings import without_autocast

Sums = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


def zero_sums(shapes: Shapes, device: torch.device) -> Sums:
    """Return the sums over no rows."""
    return {name: torch.zeros(shape, dtype=torch.float64, device=device) for name, shape in shapes.items()}


def add_squares(total: Tensor, rows: Tensor) -> None:
    """Add rowsᵀ rows to `total`. It is symmetric, so the blocks above its diagonal are copied and not computed."""
    step = max(64, len(total) // 8)
    for start in range(0, len(total), step):
        own, later = slice(start, start + step), slice(start + step, None)
        total[start:, own].addmm_(rows[:, start:].T, rows[:, own])
        total[own, later] = total[later, own].T


class Gathering:
    """Gathers small batches of rows in float64 for `add`, whose every call has a cost that does not depend on them.

    They wait in buffers of their own, since many small copies would fragment the heap under the models.
    """

    def __init__(self, add: Callable[..., None], capacity: int, device: torch.device) -> None:
        self._add, self.capacity, self._device = add, capacity, device
        self._buffers: dict[str, Tensor] = {}
        self._waiting = 0

    def put(self, **pieces: list[Tensor]) -> None:
        """Take at most `capacity` rows: for each buffer, (rows, k) pieces that fill it side by side."""
        rows = len(next(iter(pieces.values()))[0])
        if self._waiting + rows > self.capacity:
            self.flush()
        for name, own in pieces.items():
            widths = [piece.shape[1] for piece in own]
            if name not in self._buffers:
                self._buffers[name] = torch.empty(self.capacity, sum(widths), dtype=torch.float64, device=self._device)
            slots = self._buffers[name][self._waiting : self._waiting + rows].split(widths, dim=1)
            for slot, piece in zip(slots, own, strict=True):
                slot.copy_(piece.to(slot.device, non_blocking=slot.is_cuda))
        self._waiting += rows

    def flush(self) -> None:
        """Hand on the rows that are waiting, by keyword."""
        rows, self._waiting = self._waiting, 0
        if rows:
            with without_autocast(self._device):
                self._add(**{name: buffer[:rows] for name, buffer in self._buffers.items()})
