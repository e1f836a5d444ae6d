"""The budget of memory, and buffers that join results as they arrive."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import Tensor

from .rows import IGNORED

MAX_BYTES = 16 * 2**30
"""The most that a call may need. One that would need more is refused before it allocates."""
KEPT_BYTES = MAX_BYTES // 16
"""The most that a pass keeps of its rows."""
CHUNK_ENTRIES = 2**19
"""The size of a temporary in work that goes a few rows at a time: small enough to stay in a CPU's cache."""
BLOCK_ENTRIES = 8 * CHUNK_ENTRIES
"""The same for large matrix products, which gain more from their size than from the cache."""


class RowBuffer:
    """Concatenates tensors along `axis` into a buffer that grows by doubling.

    A list of small results would cost far more than their size: each pins a gap in the heap between the large
    temporaries, which then cannot be reused. Where sequences or images differ in size from batch to batch, the
    smaller are padded with NaN, or with −100 for labels.
    """

    _buffer: Tensor

    def __init__(self, axis: int = 0, room: int = 0) -> None:
        """`room` is the number of rows to come, if that is known."""
        self._axis, self._rows, self._room = axis, 0, room

    def add(self, part: Tensor) -> None:
        """Append rows."""
        start, part = self._rows, part.transpose(0, self._axis) if self._axis else part
        self._rows = end = start + part.shape[0]
        if not start:
            self._buffer = part
            return
        shape = tuple(map(max, self._buffer.shape[1:], part.shape[1:]))
        if end > len(self._buffer) or shape != self._buffer.shape[1:]:
            grown = part.new_empty(self._room if end <= self._room else max(end, 2 * start), *shape)
            _write(grown[:start], self._buffer[:start])
            self._buffer = grown
        _write(self._buffer[start:end], part)

    def result(self) -> Tensor:
        """Return all rows."""
        whole = self._buffer if self._buffer.shape[0] == self._rows else self._buffer[: self._rows].clone()
        return whole.transpose(0, self._axis).contiguous() if self._axis else whole


class RowBuffers:
    """A `RowBuffer` for each name."""

    def __init__(self, axis: int = 0, room: int = 0) -> None:
        self._buffers: dict[str, RowBuffer] = defaultdict(lambda: RowBuffer(axis, room))

    def add(self, parts: Mapping[str, Tensor]) -> None:
        """Append rows under each name."""
        for name, part in parts.items():
            self._buffers[name].add(part)

    def result(self) -> dict[str, Tensor]:
        """Return each name's rows."""
        return {name: buffer.result() for name, buffer in self._buffers.items()}


def concatenated(parts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join one or more tensors."""
    buffer = RowBuffer(axis)
    for part in parts:
        buffer.add(part)
    return buffer.result()


def joined(batches: Iterable[dict[str, Tensor]], axis: int = 0, room: int = 0) -> dict[str, Tensor]:
    """Join one or more sets of named tensors, with so much `room` at first. One alone is returned as it is."""
    buffers, rest = None, iter(batches)
    first = next(rest)
    for parts in rest:
        if buffers is None:
            (buffers := RowBuffers(axis, room)).add(first)
        buffers.add(parts)
    return first if buffers is None else buffers.result()


def _write(slot: Tensor, part: Tensor) -> None:
    if slot.shape != part.shape:
        slot.fill_(math.nan if part.is_floating_point() else IGNORED)
    slot[tuple(map(slice, part.shape))] = part
