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

    def __init__(self, axis: int = 0) -> None:
        self._axis = axis
        self._buffers: dict[str, Tensor] = {}
        self._rows: dict[str, int] = {}

    def add(self, parts: Mapping[str, Tensor]) -> None:
        """Append rows under each name."""
        for name, part in parts.items():
            start, part = self._rows.get(name, 0), part.transpose(0, self._axis) if self._axis else part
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
        whole = {n: b if len(b) == self._rows[n] else b[: self._rows[n]].clone() for n, b in self._buffers.items()}
        return {name: b.transpose(0, self._axis).contiguous() for name, b in whole.items()} if self._axis else whole


def joined(batches: Iterable[Mapping[str, Tensor]], axis: int = 0) -> dict[str, Tensor]:
    """Concatenate all of `batches`."""
    buffers = RowBuffers(axis)
    for parts in batches:
        buffers.add(parts)
    return buffers.result()


def _write(slot: Tensor, part: Tensor) -> None:
    if slot.shape != part.shape:
        slot.fill_(math.nan if part.is_floating_point() else IGNORED)
    slot[tuple(map(slice, part.shape))] = part
