"""What the likelihoods of labels share: their integration points, the split of entropy, and doubt from distance."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..base.fields import Fields
from .likelihood import Draws, Likelihood, RowDoubt, log_mix

MAX_DRAWS = 2**16
_MAX_ENTRIES = 2**24
"""The most that a user's number of points, times the number of outputs, may be."""
_TEMPERING, _HOTTEST = 15.0, 1.5
"""How much a row's temperature rises for each unit of `RowDoubt.odds`, and how far: distant rows can still be right."""
_LEAST = 1e-30


class Moved(NamedTuple):
    """The probabilities of K answers to G questions, before and after doubt. A softmax is one question."""

    before: Tensor
    """(B, K, G)."""
    after: Tensor
    chance: Tensor
    """(B, G): the least chance of an unknown answer, in place of the members', that accounts for the difference."""

    def unknown(self) -> Tensor:
        """Return (B, K, G): the probabilities of that answer."""
        added = (self.after - (1 - self.chance[:, None]) * self.before).clamp(min=_LEAST)
        return added / added.sum(1, keepdim=True)


class Discrete(Likelihood):
    discrete = True
    # A wider prior adds variance only where the training features never pointed, which costs held-out rows little.
    prior_factor = 0.01
    doubt_slope = 0.01

    def count_draws(self, outputs: int, given: int | None) -> int:
        """Return `given`, or else 40, or the 2C that whitening needs, but no more than keeps S·C under 2¹⁸."""
        outputs = self.drawn(outputs)
        if given is None:
            return max(40, min(2 * outputs, 2**18 // outputs)) if self.coupled else 40
        if given > (most := max(40, _MAX_ENTRIES // outputs)):
            raise ValueError(f"With {outputs:,} outputs, draws_per_member can be at most {most:,}; got {given:,}.")
        return given

    def mixed(self, draws: Draws, logs: Tensor, weights: Tensor) -> Tensor:
        """This includes any doubt."""
        mixed = log_mix(logs, weights)
        if draws.doubt is None:
            return mixed
        probs, sizes = self._alternatives(mixed.exp()), None
        if draws.log_sizes is not None:
            sizes = self._alternatives(log_mix(logs + draws.log_sizes, weights).exp()) / probs.clamp(min=_LEAST)
        moved = self._moved(probs, draws.doubt, sizes)
        return torch.where(draws.doubt.odds > 0, moved.clamp(min=_LEAST).log().flatten(1), mixed)

    def doubted(self, fields: Fields, doubt: RowDoubt) -> Fields:
        """An unknown answer has no aleatoric part."""
        moved = self.moved(fields, doubt)
        total, chance = -p_log_p(moved.after).sum(1), moved.chance
        if fields.noes is None:
            probs, total, chance = moved.after[..., 0], total[:, 0], chance[:, 0]
            noes, labels = fields.noes, probs.argmax(1)
        else:
            noes, probs = moved.after.unbind(1)
            labels = (probs > noes).long()
        # Rows without doubt keep the digits of a small epistemic term, and NaN keeps its label.
        aleatoric, is_changed = fields.aleatoric * (1 - chance), (chance > 0) & (fields.labels >= 0)
        epistemic = torch.where(
            is_changed, (total - aleatoric).maximum(fields.epistemic * (1 - chance)), fields.epistemic
        )
        labels = torch.where(is_changed, labels, fields.labels)
        return fields._replace(
            probs=probs, noes=noes, labels=labels, total=aleatoric + epistemic, aleatoric=aleatoric, epistemic=epistemic
        )

    def moved(self, fields: Fields, doubt: RowDoubt) -> Moved:
        """Apply the doubt to the probabilities of `summarise`."""
        before = fields.probs[..., None] if fields.noes is None else torch.stack([fields.noes, fields.probs], dim=1)
        after = torch.where(doubt.odds[..., None] > 0, self._moved(before, doubt), before)
        kept = (after.clamp(min=_LEAST) / before.clamp(min=_LEAST)).amin(1)
        return Moved(before, after, chance=(1 - kept).clamp(min=0))

    def _moved(self, probs: Tensor, doubt: RowDoubt, sizes: Tensor | None = None) -> Tensor:
        """Temper (B, K, G) probabilities towards the shares, and mix those in. A column may stand for `sizes` classes.

        Tempering lowers the confidence of a row that was in some doubt already. Mixing bounds the loss of a sure one.
        """
        odds, shares = doubt.odds[..., None], self._alternatives(doubt.shares).clamp(min=_LEAST)
        temperature = (1 + _TEMPERING * odds).clamp(max=_HOTTEST)
        tempered = shares * (probs.clamp(min=_LEAST) / shares).pow(1 / temperature)
        total = (tempered if sizes is None else tempered * sizes).sum(1, keepdim=True)
        return (tempered / total).lerp(shares, odds / (1 + odds))

    def _alternatives(self, values: Tensor) -> Tensor:
        """Arrange (..., J) outcomes as (..., K, G): G questions, each with K answers that exclude each other."""
        return values.unflatten(-1, (-1, 1) if self.coupled else (2, -1))

    def log_epistemic(self, fields: Fields) -> Tensor:
        """The epistemic term is a difference of entropies. The floors keep its rounding error from being ranked."""
        signal = torch.maximum(fields.epistemic, 1e-3 * fields.total)
        return ((signal if signal.ndim < fields.probs.ndim else signal.sum(-1)) + 1e-6).log()


def p_log_p(probs: Tensor) -> Tensor:
    """Return p log p, with 0 at 0."""
    # A clamp and not a sum: the ONNX optimiser drops the addition of a tiny number.
    return probs * probs.clamp(min=torch.finfo(torch.float32).tiny).log()


def split_entropy(total: Tensor, aleatoric: Tensor, dtype: torch.dtype) -> Fields:
    """Return the three uncertainties, with the difference taken before any rounding to `dtype`."""
    epistemic = (total - aleatoric).clamp(min=0).to(dtype)
    aleatoric = aleatoric.to(dtype)
    return Fields(total=aleatoric + epistemic, aleatoric=aleatoric, epistemic=epistemic)


def separate_points(draws: int) -> Tensor:
    """Return (1, S/2): the positive half of evenly spaced quantiles of a normal, scaled to unit variance."""
    half = (draws + 1) // 2
    return _unit_variance(torch.special.ndtri(0.5 + (torch.arange(half, dtype=torch.float64)[None] + 0.5) / (2 * half)))


def joint_points(outputs: int, draws: int, seed: int) -> Tensor:
    """Return (C, S/2): half of a set of antithetic points for a standard normal.

    Their covariance is exactly the identity if there are at least 2C of them. With fewer, its diagonal is exact.
    """
    half = (draws + 1) // 2
    if half >= 50 * outputs:
        # Sobol points beat random ones only when they far outnumber the dimensions. With few, they are biased.
        uniform = torch.quasirandom.SobolEngine(outputs, scramble=True, seed=seed).draw(half, dtype=torch.float64)
        return _unit_variance(_whitened(torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).T))
    generator = torch.Generator().manual_seed(seed)
    points = _whitened(torch.randn(outputs, half, generator=generator, dtype=torch.float64))
    return _unit_variance(points if half >= outputs else _stratified(points, generator))


def _unit_variance(points: Tensor) -> Tensor:
    return points / points.square().mean(1, keepdim=True).sqrt()


def _whitened(points: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(points, full_matrices=False)
    return left @ right


def _stratified(points: Tensor, generator: torch.Generator) -> Tensor:
    """Make a Latin hypercube with the same ranks, so that every class has its share of high and low points.

    Each value is random within its stratum. Midpoints would cut off the tails, which decide a wide softmax.
    """
    ranks = points.abs().argsort(1).argsort(1)
    within = torch.rand(points.shape, generator=generator, dtype=points.dtype).clamp(1e-6, 1 - 1e-6)
    return torch.special.ndtri(0.5 + (ranks + within) / (2 * points.shape[1])).copysign(points)
