"""Each member's Gaussian over a row's outputs. N members, B rows, C outputs, S integration points, K signals."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from ..base.memory import CHUNK_ENTRIES
from ..base.rows import ALL, Rows, chunks, side_by_side, stack, stacked, take, with_negatives
from ..base.table import FeatureTable
from ..ood.density import Density
from ..ood.signals import SIGNALS, Signal
from .curvature import Curvature, Posterior, Sampler
from .likelihood import Draws, Likelihood, mix
from .noise import MIN_ERROR_SCALE, NoiseInputs


@dataclass(frozen=True)
class Component:
    """All that the mixture needs of one member, in float64 on the CPU."""

    width: Annotated[int, "D"]
    """The length of φ."""
    curvature: Curvature
    prior_precision: float
    tuned: bool
    """Whether the evidence chose the prior, and not the user."""
    scale: Annotated[Tensor, "C"]
    """The factors between the head's units and the model's outputs."""
    points: Annotated[Tensor, "J S"]
    """See `Likelihood.points`."""
    density: Density
    error_scale: Annotated[Tensor, "? C"] | None
    """For a regression member that does not predict its noise; see `fit_error_scale`."""
    change: Annotated[Tensor, "C D"] | None = None
    """What has been added to the model's own map from φ to the outputs."""

    def posterior(self, prior_factor: float) -> Posterior[Curvature]:
        """Return the posterior, with a tuned prior precision multiplied by `prior_factor`."""
        return Posterior(self.curvature, self.prior_precision * (prior_factor if self.tuned else 1), self.scale)

    def mean(self, logits: Tensor, phi: Tensor) -> Tensor:
        """Return (B, C): the mean of the outputs, given the model's own."""
        return logits if self.change is None else torch.addmm(logits, phi, self.change.to(logits).T)


class Moments(NamedTuple):
    """What the posteriors make of some rows, before calibration."""

    mean: Tensor
    """(N, B, C)."""
    roots: Tensor
    """(N, B, ...); see `Covariances.roots`."""
    variance: Tensor | None
    """(N, B, C): the noise that regression members predict."""
    signals: Tensor | None
    """(N, B, K), if they were asked for."""
    error_scale: Tensor | None
    """(N, B, C)."""
    places: Tensor | None
    """(1, B, 2), for regression; see `NoiseInputs`."""
    as_trained: Tensor | None
    """(N, B, C): the models' own outputs, if `mean` includes a change."""
    listed: Tensor | None
    log_sizes: Tensor | None
    """See `Draws`."""

    def at(self, offsets: Tensor) -> Draws:
        """Return the outputs with these deviations. Any noise is what members predict."""
        return Draws(self.mean, offsets, self.variance, listed=self.listed, log_sizes=self.log_sizes)

    def plain(self) -> Draws:
        """Return the outputs without the posteriors."""
        return self.at(self.mean).plain()

    def noise_inputs(self, weights: Tensor) -> NoiseInputs:
        """Return what the noise of a regression with these weights may depend on."""
        assert self.places is not None
        if self.error_scale is None:
            return NoiseInputs(self.mean[0, :, :0], self.places[0])
        return NoiseInputs(mix(self.error_scale, weights).clamp(min=MIN_ERROR_SCALE), self.places[0])

    def without_roots(self) -> Moments:
        """Drop them, since they have a meaning and a size only for their own posteriors."""
        return self._replace(roots=self.mean[..., :0])

    def select(self, rows: Rows) -> Moments:
        """Keep some rows."""
        return self if rows is ALL else _mapped(lambda own: take(own.transpose(0, 1), rows).transpose(0, 1), self)

    @staticmethod
    def joined(parts: Sequence[Moments]) -> Moments:
        """Put them one below the other."""
        return _mapped(lambda *each: torch.cat(each, dim=1), *parts)


def _mapped(function: Callable[..., Tensor], *moments: Moments) -> Moments:
    columns: Any = (None if each[0] is None else function(*each) for each in zip(*moments, strict=True))
    return Moments(*columns)


class Mixture:
    """Maps a table to `Moments` and those to `Draws`, in the type and on the device of `like`.

    Its callers must suspend autocast.
    """

    def __init__(
        self, likelihood: Likelihood, components: Sequence[Component], prior_factor: float, like: Tensor, signals: bool
    ) -> None:
        """Only if `signals` does it prepare what the members learnt of ordinary rows."""
        self.likelihood, self.components, self.prior_factor, self.like = likelihood, components, prior_factor, like
        first = components[0]
        self.outputs = len(first.scale)
        self.points = 2 * first.points.shape[-1]
        self._width = max(component.width for component in components)

        posteriors = [component.posterior(prior_factor) for component in components]
        self._covariances = first.curvature.covariances(posteriors, likelihood.coupled, like)
        self._sampler = self.sampler(torch.stack([component.points for component in components]))
        maps = [own.error_scale for own in components if own.error_scale is not None]
        self._error_scale = maps and (stack([own[-1:] for own in maps], like), stack([own[:-1] for own in maps], like))
        changes = [own.change.T for own in components if own.change is not None]
        self._changes = stack(changes, like) if changes else None

        self._distances = first.density.distances([own.density for own in components], like) if signals else None
        self._of_logits = likelihood.signals if signals and first.density.joins_logits else {}
        self.signals: list[Signal] = [*self._distances.signals] if self._distances else []
        self.signals += [SIGNALS[name] for name in self._of_logits]

        self._entries = CHUNK_ENTRIES * (1 if like.is_cpu else 64)
        layers = max(sum(own.density.widths) for own in components)
        cost = len(components) * (self._covariances.cost + layers) + 400
        self._block_rows = max(64, 4 * self._entries // cost)
        """How many rows' moments, and the knots of their signals' curves, fit in a chunk."""

    @property
    def root_size(self) -> int:
        """How many numbers a row's `roots` have for each member."""
        count = len(self.components)
        listed = self.likelihood.listed(self.like.new_zeros(count, 1, self.outputs))
        return self._covariances.roots(self.like.new_zeros(count, 1, self._width), listed)[0].numel()

    def chunks(
        self, table: FeatureTable, rows: Tensor | None, signals: bool, points: int
    ) -> Iterator[tuple[Rows, Moments]]:
        """Yield these `rows` of a table, or all, with their moments: as many at a time as can have so many `points`."""
        count, size = table.size, self.rows_for(points)
        if not self.likelihood.dense:  # The logits then take more room than the points.
            size = min(size, max(4, 2 * self._entries // (len(self.components) * table.members[0].logits.shape[1])))
        if rows is None and (torch.compiler.is_compiling() or count <= size):
            yield ALL, self._moments(table, ALL, signals)
            return
        for block in chunks(count if rows is None else rows, self._block_rows):
            moments = self._moments(table, block, signals)
            numbers = block if isinstance(block, Tensor) else torch.arange(*block.indices(count))
            for some in chunks(len(numbers), size):
                yield numbers[some], moments.select(some)

    def rows_for(self, points: int) -> int:
        """Return how many rows' moments, and their deviations at this many points, fit in a chunk."""
        each = len(self.components) * self.likelihood.drawn(self.outputs) * points
        return min(self._block_rows, max(4, self._entries // (each + 1)))

    def draws(self, moments: Moments, sampler: Sampler | None = None) -> Draws:
        """Return the outputs at the fitted points, before any scaling."""
        return moments.at((sampler or self._sampler)(moments.roots))

    def sampler(self, points: Tensor) -> Sampler:
        """Return the map from roots to deviations at `points`, which stacks one `Likelihood.points` a member."""
        if self.likelihood.coupled:
            return self._covariances.sampler(points)
        pairs = with_negatives(points) if self.likelihood.discrete else points
        pairs = pairs.to(self.like.dtype).to(self.like.device)[:, None]
        return lambda roots: roots[..., None] * pairs

    def shorten(self, table: FeatureTable) -> FeatureTable:
        """Apply `Likelihood.shorten` once, to the members' means: no change can be added after it."""
        if table.members[0].shortlist:
            return table
        return self.likelihood.shorten(table, partial(self.means, table))

    def means(self, table: FeatureTable, rows: Rows) -> Tensor:
        """Return (N, B, C): the members' outputs, with any change of their heads."""
        logits = stacked([member.logits for member in table.members], rows, self.like)
        if self._changes is None:
            return logits
        inputs = [member.inputs(rows) for member in table.members]
        return torch.baddbmm(logits, self._phi(table, rows, inputs), self._changes)

    def _phi(self, table: FeatureTable, rows: Rows, inputs: Sequence[Tensor]) -> Tensor:
        """Return (N, B, D), given each member's `inputs`."""
        ones, pieces = self.like.new_ones(inputs[0].shape[0], 1), []
        for member, own in zip(table.members, inputs, strict=True):
            last = member.parts[-1]
            pieces.append([own, ones if last.gain is None else take(last.gain, rows)] if last.has_bias else [own])
        return side_by_side(pieces, self._width, self.like)

    def _moments(self, table: FeatureTable, rows: Rows, with_signals: bool) -> Moments:
        like, likelihood, members = self.like, self.likelihood, table.members
        inputs = [member.inputs(rows) for member in members]
        phi = self._phi(table, rows, inputs)
        mean = stacked([member.logits for member in members], rows, like)
        as_trained = listed = log_sizes = variance = signals = None
        if shortlists := [member.shortlist for member in members if member.shortlist]:
            classes: Tensor | None = torch.stack([take(own.classes, rows).to(like.device) for own in shortlists])
            log_sizes = stacked([own.log_sizes for own in shortlists], rows, like)
        else:
            if self._changes is not None:
                as_trained, mean = mean, torch.baddbmm(mean, phi, self._changes)
            classes = listed = likelihood.listed(mean)
        if members[0].variance is not None:
            variance = stacked([member.variance for member in members], rows, like)
        if with_signals and self._distances:
            leading = likelihood.leading(Draws(mean, mean, listed=listed, log_sizes=log_sizes))
            earlier = [member.earlier(rows) for member in members]
            distances = self._distances(phi, earlier, inputs, likelihood.memberships(leading))
            signals = torch.cat([distances, *(signal(leading) for signal in self._of_logits.values())], dim=2)
        return Moments(
            mean=mean,
            roots=self._covariances.roots(phi, classes),
            variance=variance,
            signals=signals,
            error_scale=torch.baddbmm(self._error_scale[0], phi, self._error_scale[1]) if self._error_scale else None,
            places=None if likelihood.discrete else table.places(rows).to(like.device)[None],
            as_trained=as_trained,
            listed=listed,
            log_sizes=log_sizes,
        )
