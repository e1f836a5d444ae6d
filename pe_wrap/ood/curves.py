"""Increasing, piecewise-linear curves, each (2, K): the knots, then the values there.

Unlike a search among all held-out rows, they are continuous, so rounding cannot make a rank jump.
"""

from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor

from ..base.rows import stack

Curve = Annotated[Tensor, "2 ?"]
OVERFLOW = 1e15
"""What a signal counts as if it is larger, or NaN. Only an input far beyond any ordinary one overflows."""
LEVEL = 0.95
"""The rank above which a row is usually flagged."""


def finite(values: Tensor) -> Tensor:
    """Count what has overflowed as very unusual."""
    return values.clamp(-OVERFLOW, OVERFLOW).nan_to_num(OVERFLOW)


class Curves:
    """Each is flat before its first knot and straight beyond its last: a sum of ramps, which exports to ONNX."""

    def __init__(self, curves: Sequence[Tensor], like: Tensor) -> None:
        endless = torch.tensor([torch.finfo(like.dtype).max], dtype=torch.float64)
        self._starts = stack([knots[:-1] for knots, _ in curves], like)
        self._zeros = torch.zeros_like(self._starts)
        self._ends = stack([torch.cat([knots.diff()[:-1], endless]) for knots, _ in curves], like)
        self._slopes = stack([values.diff() / knots.diff() for knots, values in curves], like)
        self._first = stack([values[0] for _, values in curves], like)

    def __call__(self, values: Tensor) -> Tensor:
        """Map (B, curves), or (B,) for one curve, to the same shape."""
        ramps = (values.unsqueeze(-1) - self._starts).clamp(self._zeros, self._ends)
        return (ramps * self._slopes).sum(-1) + self._first


def rank_curve(scores: Tensor) -> Tensor:
    """Map a score to the share of `scores` below it."""
    knots, shares = _shares_below(scores, gap=1e-3)
    # One more knot takes a score far beyond the held-out rows to 1.
    return torch.stack([torch.cat([knots, knots[-1:] + 1]), torch.cat([shares, shares.new_ones(1)])])


def surprisal_curve(signal: Tensor) -> Tensor:
    """Map a value to its surprisal: −log of its p-value, the share of `signal` above it."""
    knots, shares = _shares_below(signal, gap=1e-2)
    surprisals = -torch.log1p(-shares)
    _, length = exponential_tail(signal)  # It serves beyond the held-out rows.
    return torch.stack([torch.cat([knots, knots[-1:] + length]), torch.cat([surprisals, surprisals[-1:] + 1])])


def exponential_tail(values: Tensor) -> tuple[Tensor, Tensor]:
    """Fit one to the top twentieth along the last axis. Return where it starts and its mean length, each (..., 1)."""
    top = values.topk(max(values.shape[-1] // 20, 10)).values
    return top[..., -1:], (top.mean(-1, keepdim=True) - top[..., -1:]).clamp(min=1e-2)


def _shares_below(values: Tensor, gap: float) -> tuple[Tensor, Tensor]:
    """Pick knots at least `gap` apart, denser in the upper tail, with the chance that a new row falls below each."""
    ordered, rows = values.sort().values, len(values)
    even = torch.linspace(0, rows - 1, 41, dtype=torch.float64)
    tail = rows - torch.logspace(0, 1, 24, base=rows / 4, dtype=torch.float64)
    knots: list[float] = []
    for value in ordered[torch.cat([even, tail]).round().long().unique()].tolist():
        if not knots or value - knots[-1] >= gap:
            knots.append(value)
    found = ordered.new_tensor(knots)
    return found, (torch.searchsorted(ordered, found) + 1).double() / (rows + 1)
