"""How large some rows' inputs are, in a few numbers that the gate compares with the training rows'."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..base.rows import take
from ..base.sums import Shapes, Sums
from ..base.table import FeatureTable

_COLUMNS = 16
"""So many of a table's columns, evenly spaced, stand for all."""
_OCTAVES = 64
"""The lengths are counted in this many bins on each side of 1, each twice as wide as the one before."""
_COMMON = 0.01

SHAPES: Shapes = {"log_lengths": (), "octaves": (2 * _OCTAVES,), "columns": (3, _COLUMNS)}
"""Those of the sums of `add_inputs`."""


class InputScale(NamedTuple):
    """What is not known is 0."""

    length: float
    """The geometric mean."""
    longest: float
    """At least twice a length that under 1% of the rows pass."""
    mean: float
    deviation: float
    """The medians over a table's columns."""

    @classmethod
    def of(cls, sums: Sums) -> Self | None:
        """Finish the sums, unless the inputs were no floats."""
        octaves, (rows, totals, squares) = sums["octaves"].cpu(), sums["columns"].cpu()
        if not octaves.any():
            return None
        top = int((octaves.cumsum(0) < (1 - _COMMON) * octaves.sum()).sum())
        deviations = (squares / rows - (totals / rows).square()).clamp(min=0).sqrt()
        mean, deviation = (float(f"{own.nanmedian().nan_to_num():.2g}") for own in (totals / rows, deviations))
        return cls(math.exp(float(sums["log_lengths"]) / octaves.sum()), 2.0 ** (top + 2 - _OCTAVES), mean, deviation)


def add_inputs(sums: Sums, table: FeatureTable) -> None:
    """Add the rows that count, without waiting for a device."""
    if table.input_norms is not None:
        logs = take(table.input_norms, table.examples).to(sums["octaves"].device).double().log()
        known, logs = logs.isfinite().double(), logs.nan_to_num(0, 0, 0)
        sums["log_lengths"] += logs.sum()
        sums["octaves"].index_add_(0, (logs / math.log(2) + _OCTAVES).long().clamp(0, 2 * _OCTAVES - 1), known)
    if table.columns is not None:
        cells = take(table.columns, table.rows)[:, :: math.ceil(table.columns.shape[1] / _COLUMNS)]
        cells = cells.to(sums["columns"].device, non_blocking=sums["columns"].is_cuda).double()
        powers: Tensor = torch.stack([cells.isfinite().double(), cells, cells.square()]).nan_to_num(0, 0, 0)
        sums["columns"][:, : cells.shape[1]] += powers.sum(1)
