"""Each member's Gaussian over a row's outputs. N members, B rows, C outputs, S integration points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.features import HeadFeatures, stacked_phi
from ..base.rows import ALL, Rows, moved, take
from ..base.stacking import with_negatives
from ..novelty import Signal
from ..posterior.base import Curvature, Posterior, Sampler
from ..tasks import Draws, Task

CHUNK_ENTRIES = 2**19
"""The size of the largest temporary: small enough to stay in a CPU's cache. Other devices take 64 times as much."""


@dataclass(frozen=True)
class Component:
    """All that the mixture needs of one member, in float64 on the CPU."""

    curvature: Curvature
    prior_precision: float
    tuned: bool
    """Whether the evidence chose the prior, and not the user."""
    scale: Tensor
    """(C,): the factors between the head's units and the model's outputs."""
    width: int
    """D, the length of φ."""
    points: Tensor
    signals: Mapping[str, Signal]

    def posterior(self, prior_factor: float) -> Posterior[Curvature]:
        """Return the posterior, with a tuned prior precision multiplied by `prior_factor`."""
        return Posterior(self.curvature, self.prior_precision * (prior_factor if self.tuned else 1), self.scale)


class Moments(NamedTuple):
    """All that later steps need of some rows, before calibration."""

    mean: Tensor
    """(N, B, C)."""
    roots: Tensor
    """(N, B, ...); see `Covariances.roots`."""
    variance: Tensor
    """(N, B, C): the noise that regression members predict. Otherwise (N, B, 0)."""
    signals: Tensor
    """(N, B, number of signals), or (N, B, 0) if they were not asked for."""

    def select(self, rows: Rows) -> Moments:
        """Keep some rows."""
        return self if rows is ALL else Moments(*(tensor[:, rows] for tensor in self))


class Gaussians:
    """Maps features to `Moments` and those to `Draws`, in the type and on the device of `like`."""

    def __init__(self, task: Task, components: Sequence[Component], prior_factor: float, like: Tensor) -> None:
        self.task, self.components, self.prior_factor, self.like = task, components, prior_factor, like
        first, posteriors = components[0], [component.posterior(prior_factor) for component in components]
        self._covariances = first.curvature.covariances(posteriors, task.coupled, like)
        self.scorers = {
            name: signal.scorer([component.signals[name] for component in components], like)
            for name, signal in first.signals.items()
        }
        self.outputs, self.count = len(first.scale), 2 * first.points.shape[-1]
        self._sampler = self.sampler(torch.stack([component.points for component in components]))
        width = max(component.width for component in components)
        self.root_size = self._covariances.roots(like.new_zeros(len(components), 1, width))[0].numel()
        self._entries = CHUNK_ENTRIES * (1 if like.is_cpu else 64)
        self.chunk_rows = max(64, 4 * self._entries // (len(components) * self._covariances.cost))
        """How many rows' moments fit in a chunk."""
        self.draw_rows = self.rows_for(self.count)
        """How many rows' draws do."""

    def moments(self, features: Sequence[HeadFeatures], rows: Rows, with_signals: bool) -> Moments:
        """Return the moments of some rows of a batch."""
        dtype, device, phi = self.like.dtype, self.like.device, stacked_phi(features, rows, self.like)
        mean = torch.stack([moved(take(member.mean, rows), dtype, device) for member in features])
        given = [moved(take(m.variance, rows), dtype, device) for m in features if m.variance is not None]
        signals = mean[..., :0]
        if with_signals:
            memberships = self.task.memberships(mean)
            signals = torch.stack([scorer(phi, memberships) for scorer in self.scorers.values()], dim=-1)
        return Moments(mean, self._covariances.roots(phi), torch.stack(given) if given else mean[..., :0], signals)

    def draws(self, moments: Moments, sampler: Sampler | None = None) -> Draws:
        """Return the outputs at the fitted points, before any scaling. Any noise is what members predict."""
        noise = moments.variance if moments.variance.shape[-1] else None
        return Draws(moments.mean, (sampler or self._sampler)(moments.roots), noise)

    def rows_for(self, draws: int) -> int:
        """Return how many rows' moments, and their deviations at this many points, fit in a chunk."""
        return min(self.chunk_rows, max(4, self._entries // (len(self.components) * self.outputs * draws)))

    def sampler(self, points: Tensor) -> Sampler:
        """Return the map from roots to deviations at `points`, which stacks one `Task.points` a member."""
        if self.task.coupled:
            return self._covariances.sampler(points)
        pairs = moved(with_negatives(points) if self.task.discrete else points, self.like.dtype, points.device)
        pairs = pairs.to(self.like.device)[:, None]
        return lambda roots: roots[..., None] * pairs
