"""The mixture of the members' Gaussian outputs. N members, B rows, C outputs, S integration points."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..capture.features import ALL, HeadFeatures, Rows, chunks, moved, stacked_phi, take
from ..pile import joined
from ..posterior.base import Posterior, Sampler, with_negatives
from ..precision import widest
from ..state import Calibration, Fit
from ..tasks import TASKS, Draws, Task
from ..tasks.base import mix
from .clusters import Distances
from .novelty import NoveltyScorer

CHUNK_ENTRIES = 2**19
"""The size of the largest temporary: small enough to stay in a CPU's cache. Other devices take 64 times as much."""


class Moments(NamedTuple):
    """Each member's Gaussian over some rows' outputs, before calibration: all that later steps need of the rows."""

    mean: Tensor
    """(N, B, C)."""
    roots: Tensor
    """(N, B, ...); see `Covariances.roots`."""
    variance: Tensor
    """(N, B, C): the noise that regression members predict. Otherwise (N, B, 0)."""
    distance: Tensor
    """(N, B): the second novelty signal, or (0, B) if it was not asked for."""

    def select(self, rows: Rows) -> Moments:
        """Keep some rows."""
        return self if rows is ALL else Moments(*(tensor[:, rows] for tensor in self))


class Gaussians:
    """Maps features to `Moments`, for the posteriors of `fit` with each tuned prior times `prior_factor`."""

    def __init__(self, fit: Fit, prior_factor: float, device: torch.device) -> None:
        self.fit, self.task, self.like = fit, TASKS[fit.task], torch.empty(0, dtype=fit.dtype, device=device)
        posteriors = [
            Posterior(m.curvature, m.prior_precision * (prior_factor if m.tuned else 1), m.head.scale_vector())
            for m in fit.members
        ]
        self._covariances = posteriors[0].curvature.covariances(posteriors, self.task.coupled, self.like)
        self._distances = Distances([member.clusters for member in fit.members], self.like)
        width = max(member.width for member in fit.members)
        self.root_size = self._covariances.roots(self.like.new_zeros(len(posteriors), 1, width))[0].numel()
        self._entries = CHUNK_ENTRIES * (1 if device.type == "cpu" else 64)
        self.chunk_rows = max(64, 4 * self._entries // (len(posteriors) * self._covariances.cost))

    def moments(self, features: Sequence[HeadFeatures], rows: Rows, with_distance: bool) -> Moments:
        """Return the moments of some rows of a batch."""
        dtype, device = self.like.dtype, self.like.device
        phi = stacked_phi(features, rows, dtype, device)
        mean = torch.stack([moved(take(member.mean, rows), dtype, device) for member in features])
        given = [moved(take(m.variance, rows), dtype, device) for m in features if m.variance is not None]
        distance = self._distances(phi, self.task.memberships(mean)) if with_distance else mean[:0, :, 0]
        return Moments(mean, self._covariances.roots(phi), torch.stack(given) if given else mean[..., :0], distance)

    def rows_for(self, draws: int) -> int:
        """Return how many rows' moments, and their deviations at this many points, fit in a chunk."""
        return min(self.chunk_rows, max(4, self._entries // (len(self.fit.members) * len(self.fit.noise) * draws)))

    def sampler(self, points: Tensor) -> Sampler:
        """Return the map from roots to deviations at `points`, which stacks one `standard_points` a member."""
        if self.task.coupled:
            return self._covariances.sampler(points)
        pairs = points if self.task.name == "regression" else with_negatives(points)
        pairs = pairs.to(self.like.dtype).to(self.like.device)[:, None]
        return lambda roots: roots[..., None] * pairs


class Mixture:
    """An ensemble's predictive, ready to run on one device."""

    def __init__(self, fit: Fit, weights: Tensor, calibration: Calibration | None, device: torch.device) -> None:
        self.gaussians = Gaussians(fit, calibration.prior_factor if calibration else 1.0, device)
        self.task: Task = self.gaussians.task
        like, points = self.gaussians.like, torch.stack([member.points for member in fit.members])
        self.weights = weights.to(widest(device)).to(device)
        self.noise = (calibration or fit).noise.to(like.dtype).to(device)
        self._temperature = calibration.temperature if calibration else 1.0
        # Deviations are linear in the points, so the spread and the temperature cost nothing there.
        self._sampler = self.gaussians.sampler(
            points * (calibration.spread if calibration else 1.0) / self._temperature
        )
        self._novelty = NoveltyScorer(calibration.novelty, like) if calibration else None
        self.chunk_rows = self.gaussians.rows_for(2 * points.shape[-1])

    def draws(self, moments: Moments) -> Draws:
        """Apply the calibration and the integration points."""
        mean = moments.mean if self._temperature == 1 else moments.mean / self._temperature
        return Draws(mean, self._sampler(moments.roots), noise_of(self.task, moments, self.noise))

    def summarise(self, moments: Moments, draws: Draws) -> dict[str, Tensor]:
        """Return the fields of a `Prediction` for rows with these moments and their `draws`."""
        fields = self.task.summarise(draws, self.weights)
        if self._novelty is None:
            return fields
        return fields | self._novelty(self.task.log_epistemic(fields), mix(moments.distance, self.weights))

    def fields(self, features: Sequence[HeadFeatures], whole: bool = False) -> dict[str, Tensor]:
        """Return the fields of a batch's `Prediction`, one row a position. A traced graph takes the batch `whole`."""
        return self._joined(lambda m: self.summarise(m, self.draws(m)), features, self._novelty is not None, whole)

    def output(self, features: Sequence[HeadFeatures], whole: bool = False) -> Tensor:
        """Return a batch's rows of `forward`."""
        return self._joined(lambda m: {"": self.task.output(self.draws(m), self.weights)}, features, False, whole)[""]

    def _split(self, moments: Moments) -> Iterator[Moments]:
        """Split into parts whose draws fit in a chunk."""
        return (moments.select(rows) for rows in chunks(moments.mean.shape[1], self.chunk_rows))

    def _joined(
        self,
        function: Callable[[Moments], dict[str, Tensor]],
        features: Sequence[HeadFeatures],
        with_distance: bool,
        whole: bool,
    ) -> dict[str, Tensor]:
        rows = features[0].mean.shape[0]
        if whole or rows <= self.chunk_rows:
            return function(self.gaussians.moments(features, ALL, with_distance))
        return joined(
            function(moments)
            for some in chunks(rows, self.gaussians.chunk_rows)
            for moments in self._split(self.gaussians.moments(features, some, with_distance))
        )


def noise_of(task: Task, moments: Moments, noise: Tensor) -> Tensor | None:
    """Return `Draws.noise`: the shared level (C,), times the variance that members predict if they do."""
    if task.name != "regression":
        return None
    return moments.variance * noise if moments.variance.shape[-1] else noise.expand_as(moments.mean)
