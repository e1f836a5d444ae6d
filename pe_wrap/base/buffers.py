"""Joins results as they arrive."""

import math
from collections.abc import Iterable, Mapping

from torch import Tensor

from .rows import IGNORED


class RowBuffers:
    """Concatenates named tensors into buffers that grow by doubling.

    A list of small results would cost far more than their size: each pins a gap in the heap between the large
    temporaries, which then cannot be reused. Where sequences or images differ in size from batch to batch, the
    smaller are padded with NaN, or with −100 for labels.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._rows: dict[str, int] = {}

    def add(self, parts: Mapping[str, Tensor]) -> None:
        """Append rows under each name."""
        for name, part in parts.items():
            start = self._rows.get(name, 0)
            self._rows[name] = end = start + part.shape[0]
            if not start:
                self._buffers[name] = part
                continue
            buffer = self._buffers[name]
            shape = tuple(map(max, buffer.shape[1:], part.shape[1:]))
            if end > len(buffer) or shape != buffer.shape[1:]:
                grown = part.new_empty(max(end, 2 * start), *shape)
                _write(grown[:start], buffer[:start])
                self._buffers[name] = buffer = grown
            _write(buffer[start:end], part)

    def result(self) -> dict[str, Tensor]:
        """Return each name's rows."""
        return {
            name: b if len(b) == self._rows[name] else b[: self._rows[name]].clone()
            for name, b in self._buffers.items()
        }


def joined(batches: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Concatenate all of `batches`."""
    buffers = RowBuffers()
    for parts in batches:
        buffers.add(parts)
    return buffers.result()


def _write(slot: Tensor, part: Tensor) -> None:
    if slot.shape != part.shape:
        slot.fill_(math.nan if part.is_floating_point() else IGNORED)
    slot[tuple(map(slice, part.shape))] = part
