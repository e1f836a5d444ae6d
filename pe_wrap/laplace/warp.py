"""Lets a regression's distribution follow skewed errors. B rows, C outputs.

A target's *score* is Φ⁻¹ of the share of the mixture below it, and is standard normal if the mixture is right. A warp
has, for each output, the scores that held-out targets really have at the standard normal's `KNOTS`. Beyond the rows
that show it, it has the slope 1, so the mixture's own tails take over.
"""

import math

import torch
from torch import Tensor

_STEP = 0.125
KNOTS = _STEP * torch.arange(-40, 41, dtype=torch.float64)
_FEWEST, _ENDS = 100, 3
"""The targets that an output needs, and how many of them lie beyond each end of what is taken from them."""
_FLATTEST = 0.03
_BAR = 10.0
"""The nats that a warp must gain on the rows that it was fitted to. By chance it gains about three."""


def fit_warp(scores: Tensor) -> Tensor | None:
    """Return (C, knots) from (B, C) scores with NaN for missing ones, unless no output clearly needs one."""
    warp = torch.stack([_smoothed_quantiles(own[~own.isnan()]) for own in scores.T])
    is_needed = log_density_ratio(scores, warp).nansum(0) > _BAR
    return torch.where(is_needed[:, None], warp, KNOTS) if is_needed.any() else None


def warped_level(level: float, warp: Tensor) -> Tensor:
    """Return (C,): the level of the mixture's quantile that has this share of the targets below it."""
    score = float(torch.special.ndtri(torch.tensor(level, dtype=torch.float64)))
    index = min(max(math.floor((score - KNOTS[0]) / _STEP), 0), len(KNOTS) - 2)
    return torch.special.ndtr(warp[:, index].lerp(warp[:, index + 1], (score - float(KNOTS[index])) / _STEP))


def unwarped(scores: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    """Map (B, C) scores to standard normal ones, and return the map's slopes there too."""
    warp, scores = warp.to(scores), scores.T.contiguous()
    index = torch.searchsorted(warp, scores).clamp(1, len(KNOTS) - 1) - 1
    starts = warp.gather(1, index)
    slopes = _STEP / (warp.gather(1, index + 1) - starts)
    return (float(KNOTS[0]) + _STEP * index + slopes * (scores - starts)).T, slopes.T


def log_density_ratio(scores: Tensor, warp: Tensor) -> Tensor:
    """Return (B, C): what the warp adds to the mixture's log-density."""
    normal, slopes = unwarped(scores, warp)
    return slopes.log() + (scores.square() - normal.square()) / 2


def _smoothed_quantiles(scores: Tensor) -> Tensor:
    """Average the empirical quantiles around each knot, which keeps them in order."""
    if len(scores) < _FEWEST:
        return KNOTS
    width = len(scores) ** -0.2
    offsets = width * torch.special.ndtri((torch.arange(32, dtype=torch.float64) + 0.5) / 32)
    reach = -float(torch.special.ndtri(torch.tensor(_ENDS / len(scores))))
    places = KNOTS[:, None] + offsets
    inside = places.clamp(-reach, reach)
    ranks = (torch.special.ndtr(inside) * len(scores)).long()
    curve = (scores.sort().values[ranks] + places - inside).mean(1)
    steps = curve.diff().clamp(min=_FLATTEST * _STEP)
    steep, middle = torch.cat([steps.new_zeros(1), steps.cumsum(0)]), len(KNOTS) // 2
    return steep - steep[middle] + curve[middle]
