"""Each member's Gaussian over a row's outputs. N members, B rows, C outputs, S integration points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.features import HeadFeatures, stacked_phi
from ..base.rows import ALL, Rows, moved, take
from ..base.stacking import padded_stack, stack, with_negatives
from ..novelty.base import Shown, Signal, Widths, side_by_side
from ..novelty.ranks import finite
from ..posterior.base import Curvature, Posterior, Sampler
from ..tasks import Draws, Setting, Task
from ..tasks.draws import mix
from ..tasks.roughness import FLOOR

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
    layers: Widths
    roughness: Tensor | None
    """(D + 1, C), for a regression member that does not predict its noise; see `tasks.roughness`."""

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
    roughness: Tensor
    """(N, B, C) or (N, B, 0)."""
    places: Tensor
    """(1, B, 2) for regression, and otherwise (1, B, 0); see `Setting`."""

    def setting(self, weights: Tensor) -> Setting:
        """Return what the noise of a mixture with these weights may depend on."""
        return Setting(mix(self.roughness, weights).clamp(min=FLOOR), self.places[0])

    def select(self, rows: Rows) -> Moments:
        """Keep some rows."""
        return self if rows is ALL else Moments(*(tensor[:, rows] for tensor in self))


class Gaussians:
    """Maps features to `Moments` and those to `Draws`, in the type and on the device of `like`."""

    def __init__(self, task: Task, components: Sequence[Component], prior_factor: float, like: Tensor) -> None:
        self.task, self.components, self.prior_factor, self.like = task, components, prior_factor, like
        first, posteriors = components[0], [component.posterior(prior_factor) for component in components]
        self._covariances = first.curvature.covariances(posteriors, task.coupled, like)
        self._scorers = [
            signal.scorer([c.signals[name] for c in components], [c.layers for c in components], like)
            for name, signal in first.signals.items()
        ]
        maps = [c.roughness for c in components if c.roughness is not None]
        self._roughness = maps and (stack([m[-1:] for m in maps], like), stack([m[:-1] for m in maps], like))
        self.outputs, self.count = len(first.scale), 2 * first.points.shape[-1]
        self._sampler = self.sampler(torch.stack([component.points for component in components]))
        count, layers = len(components), max(sum(component.layers) for component in components)
        phi, mean = like.new_zeros(count, 1, max(c.width for c in components)), like.new_zeros(count, 1, self.outputs)
        self.root_size = self._covariances.roots(phi)[0].numel()
        self.signal_names = list(self._signals(phi, like.new_zeros(count, 1, layers), mean))
        self._entries = CHUNK_ENTRIES * (1 if like.is_cpu else 64)
        self.chunk_rows = max(64, 4 * self._entries // (count * (self._covariances.cost + layers) + 400))
        """How many rows' moments, and the knots of their signals' curves, fit in a chunk."""
        self.draw_rows = self.rows_for(self.count)
        """How many rows' draws do."""

    def moments(self, features: Sequence[HeadFeatures], rows: Rows, with_signals: bool) -> Moments:
        """Return the moments of some rows of a batch."""
        dtype, device, phi = self.like.dtype, self.like.device, stacked_phi(features, rows, self.like)
        mean = torch.stack([moved(take(member.mean, rows), dtype, device) for member in features])
        given = [moved(take(m.variance, rows), dtype, device) for m in features if m.variance is not None]
        none, signals, places = mean[..., :0], mean[..., :0], mean[:1, :, :0].long()
        if with_signals:
            layers = padded_stack([side_by_side(member, rows, dtype, device) for member in features])
            signals = torch.stack(list(self._signals(phi, layers, mean).values()), dim=-1)
        if not self.task.discrete:
            places = features[0].places(rows).to(device)[None]
        roughness = torch.baddbmm(self._roughness[0], phi, self._roughness[1]) if self._roughness else none
        variance = torch.stack(given) if given else none
        return Moments(mean, self._covariances.roots(phi), variance, signals, roughness, places)

    def _signals(self, phi: Tensor, layers: Tensor, mean: Tensor) -> dict[str, Tensor]:
        shown = Shown(phi, layers, self.task.memberships(mean))
        learnt = {name: value for scorer in self._scorers for name, value in scorer(shown).items()}
        # A state of format version 1 has no layers, and keeps the signals that it had.
        return learnt | (self.task.signals(mean) if self.components[0].layers else {})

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


def peaks(signals: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the highest of (examples, positions, K) signals at the `real` positions, and the number of those."""
    real = torch.ones_like(signals[..., 0], dtype=torch.bool) if real is None else real.to(signals.device)
    real = real.reshape(signals.shape[:2])
    return torch.where(real[..., None], finite(signals), -1e15).amax(1), real.sum(1).to(signals.dtype)
