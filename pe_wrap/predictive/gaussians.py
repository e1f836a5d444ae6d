"""Each member's Gaussian over a row's outputs. N members, B rows, C outputs, S integration points, K signals."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..base.precision import without_autocast
from ..base.rows import ALL, Rows, chunks, take
from ..base.stacking import folded, side_by_side, stack, stacked, with_negatives
from ..base.table import MemberFeatures
from ..novelty.clusters import HEAD_WIDTH, Widths
from ..novelty.distances import CappedDistances, Distances
from ..posterior.base import Curvature, Posterior, Sampler
from ..tasks import Draws, Setting, Task
from ..tasks.draws import mix
from ..tasks.roughness import FLOOR
from ..tasks.shortlists import LIKELIEST, likeliest_of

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
    signals: Mapping[str, Any]
    """The `Clusters` of each view or, from format version 1, `CappedClusters` as "distance"."""
    layers: Widths
    roughness: Tensor | None
    """(D + 1, C), for a regression member that does not predict its noise; see `tasks.roughness`."""
    change: Tensor | None = None
    """(C, D): what adapting has added to the map from φ to the outputs."""

    def posterior(self, prior_factor: float) -> Posterior[Curvature]:
        """Return the posterior, with a tuned prior precision multiplied by `prior_factor`."""
        return Posterior(self.curvature, self.prior_precision * (prior_factor if self.tuned else 1), self.scale)


class Moments(NamedTuple):
    """All that later steps need of some rows, before calibration."""

    mean: Tensor
    """(N, B, C)."""
    roots: Tensor
    """(N, B, ...); see `Covariances.roots`."""
    variance: Tensor | None
    """(N, B, C): the noise that regression members predict."""
    signals: Tensor | None
    """(N, B, K), if they were asked for."""
    roughness: Tensor | None
    """(N, B, C)."""
    places: Tensor | None
    """(1, B, 2), for regression; see `Setting`."""
    as_trained: Tensor | None
    """(N, B, C): the models' own outputs, if `mean` is adapted."""
    likeliest: Tensor | None = None
    sizes: Tensor | None = None
    """For a vocabulary, one of these two; see `Draws`."""

    def setting(self, weights: Tensor) -> Setting:
        """Return what the noise of a regression with these weights may depend on."""
        assert self.places is not None
        roughness = self.mean[0, :, :0] if self.roughness is None else mix(self.roughness, weights).clamp(min=FLOOR)
        return Setting(roughness, self.places[0])

    def gist(self, task: Task, weights: Tensor) -> Tensor:
        """Keep what is watched of the uncalibrated outputs: of a softmax's, the class and the top two logits."""
        if not task.coupled:
            return mix(self.mean, weights)
        listed = self.mean[..., :LIKELIEST] if self.sizes is not None else self.mean
        logits, classes = mix(listed if self.likeliest is None else listed.gather(2, self.likeliest), weights).topk(2)
        classes = classes if self.likeliest is None else self.likeliest[0].gather(1, classes)
        return torch.cat([classes[:, :1], logits], dim=1)

    def map(self, function: Callable[..., Tensor], *others: Moments) -> Moments:
        """Apply `function` to each tensor, and to the same one of any `others`."""
        columns: Any = (None if own[0] is None else function(*own) for own in zip(self, *others, strict=True))
        return Moments(*columns)

    def select(self, rows: Rows) -> Moments:
        """Keep some rows."""
        return self if rows is ALL else self.map(lambda tensor: take(tensor.transpose(0, 1), rows).transpose(0, 1))


Result = TypeVar("Result")
Use = Callable[[Rows, Moments], Result]
"""What to do with some rows of a batch and their moments."""


class Gaussians:
    """Maps features to `Moments` and those to `Draws`, in the type and on the device of `like`."""

    def __init__(
        self, task: Task, components: Sequence[Component], prior_factor: float, like: Tensor, novelty: bool
    ) -> None:
        """Only for `novelty` does it prepare what the members learnt of ordinary rows."""
        self.task, self.components, self.prior_factor, self.like = task, components, prior_factor, like
        first, posteriors = components[0], [component.posterior(prior_factor) for component in components]
        self.outputs, self.points = len(first.scale), 2 * first.points.shape[-1]
        self._width, self._layers = max(c.width for c in components), max(sum(c.layers) for c in components)
        self._covariances = first.curvature.covariances(posteriors, task.coupled, like)
        self._sampler = self.sampler(torch.stack([component.points for component in components]))
        maps = [c.roughness for c in components if c.roughness is not None]
        self._roughness = maps and (stack([m[-1:] for m in maps], like), stack([m[:-1] for m in maps], like))
        changes = [c.change.T for c in components if c.change is not None]
        self._changes = stack(changes, like) if changes else None
        self._distances: Distances | CappedDistances | None = None
        if novelty and first.layers:
            self._distances = Distances([c.signals for c in components], [c.layers for c in components], like)
        elif novelty:
            self._distances = CappedDistances([c.signals["distance"] for c in components], like)
        self._own_signals = task.signals if first.layers else {}  # Format version 1 keeps the signals that it had.
        self.signal_names = [*self._distances.names, *self._own_signals] if self._distances else []
        phi = like.new_zeros(len(components), 1, self._width)
        self.root_size = task.drawn(self.outputs) if task.has_vocabulary else self._covariances.roots(phi)[0].numel()
        self._entries = CHUNK_ENTRIES * (1 if like.is_cpu else 64)
        cost = len(components) * (self._covariances.cost + self._layers) + 400
        self._block_rows = max(64, 4 * self._entries // cost)
        """How many rows' moments, and the knots of their signals' curves, fit in a chunk."""

    def each_chunk(
        self, use: Use[Result], features: Sequence[MemberFeatures], rows: Tensor | None, signals: bool, points: int
    ) -> Iterator[Result]:
        """Apply `use` to these `rows` of a batch, or all, as many at a time as fit in a chunk with so many `points`."""
        count, size = features[0].logits.shape[0], self.rows_for(points)
        if self.task.has_vocabulary:
            size = min(size, max(4, 2 * self._entries // (len(self.components) * features[0].logits.shape[1])))
        whole = rows is None and (torch.compiler.is_compiling() or count <= size)
        for block in [ALL] if whole else chunks(count if rows is None else rows, self._block_rows):
            with without_autocast(self.like.device):
                moments = self._moments(features, block, signals)
                if whole:
                    results = [use(ALL, moments)]
                else:
                    numbers = block if isinstance(block, Tensor) else torch.arange(*block.indices(count))
                    results = [use(numbers[some], moments.select(some)) for some in chunks(len(numbers), size)]
            yield from results

    def rows_for(self, points: int) -> int:
        """Return how many rows' moments, and their deviations at this many points, fit in a chunk."""
        each = len(self.components) * self.task.drawn(self.outputs) * points
        return min(self._block_rows, max(4, self._entries // (each + 1)))

    def draws(self, moments: Moments, sampler: Sampler | None = None) -> Draws:
        """Return the outputs at the fitted points, before any scaling. Any noise is what members predict."""
        offsets = (sampler or self._sampler)(moments.roots)
        return Draws(moments.mean, offsets, moments.variance, likeliest=moments.likeliest, sizes=moments.sizes)

    def sampler(self, points: Tensor) -> Sampler:
        """Return the map from roots to deviations at `points`, which stacks one `Task.points` a member."""
        if self.task.coupled:
            return self._covariances.sampler(points)
        pairs = (with_negatives(points) if self.task.discrete else points).to(self.like.dtype).to(self.like.device)
        return lambda roots: roots[..., None] * pairs[:, None]

    def _moments(self, features: Sequence[MemberFeatures], rows: Rows, with_signals: bool) -> Moments:
        like, inputs = self.like, [member.inputs(rows) for member in features]
        mean = stacked([member.logits for member in features], rows, like)
        ones, signals = like.new_ones(mean.shape[1], 1), None
        pieces = [
            [own, ones if last.gain is None else take(last.gain, rows)] if last.has_bias else [own]
            for own, last in zip(inputs, (member.parts[-1] for member in features), strict=True)
        ]
        phi = side_by_side(pieces, self._width, like)
        as_trained = None
        if self._changes is not None:
            as_trained, mean = mean, torch.baddbmm(mean, phi, self._changes)
        leading, likeliest, sizes = mean, None, None
        if features[0].brief:
            likeliest = torch.stack([take(f.brief[0], rows).to(like.device) for f in features if f.brief])
            leading, sizes = mean[..., :LIKELIEST], stacked([f.brief[1] for f in features if f.brief], rows, like)
        elif self.task.has_vocabulary:
            leading = mean.gather(-1, likeliest := likeliest_of(mean))
        if with_signals and self._distances:
            pieces = [[*f.earlier(rows), folded(own, HEAD_WIDTH)] for f, own in zip(features, inputs, strict=True)]
            layers = side_by_side(pieces, self._layers, like) if self._layers else phi
            distances = self._distances(phi, layers, self.task.memberships(leading))
            signals = torch.cat([distances, *(signal(leading) for signal in self._own_signals.values())], dim=2)
        return Moments(
            mean=mean,
            roots=self._covariances.roots(phi, likeliest),
            variance=None if features[0].variance is None else stacked([f.variance for f in features], rows, like),
            signals=signals,
            roughness=torch.baddbmm(self._roughness[0], phi, self._roughness[1]) if self._roughness else None,
            places=None if self.task.discrete else features[0].places(rows).to(like.device)[None],
            as_trained=as_trained,
            likeliest=likeliest if sizes is None else None,
            sizes=sizes,
        )
