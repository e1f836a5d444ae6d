"""The frozen records of an ensemble's options and of what it has learnt. Tensors are float64, on the CPU."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .capture.head import Head
from .posterior import Curvature
from .predictive.clusters import Clusters
from .predictive.novelty import Novelty


@dataclass(frozen=True)
class Options:
    """The options of `from_models` that all members share."""

    task: str | None
    variance: str | None
    structure: str
    backend: str
    draws_per_member: int | None
    seed: int
    batch_size: int


@dataclass(frozen=True)
class MemberOptions:
    """The options of `from_models` that are given for each member."""

    head: str | None = None
    prior_precision: float | None = None
    prior_mean: tuple[Tensor, ...] = ()
    """Nothing for zero, a weight and a bias, or one tensor that holds them both."""


@dataclass(frozen=True)
class FittedMember:
    """One member's posterior."""

    head: Head
    digest: str
    """The hash of the model that it belongs to."""
    curvature: Curvature
    prior_precision: float
    tuned: bool
    """Whether the evidence chose the prior, and not the user."""
    clusters: Clusters
    points: Tensor
    rows: int
    loss: float
    """The training loss, summed over rows, which laplace-torch's evidence needs."""

    @property
    def width(self) -> int:
        """D, the length of φ."""
        return len(self.clusters.whitening)


@dataclass(frozen=True)
class Fit:
    """What the training data gave."""

    task: str
    members: tuple[FittedMember, ...]
    noise: Tensor
    """(C,): the variance of a regression target, or a factor on the variance that members predict. Else ones."""
    double: bool
    """Whether the models are float64, and the predictions therefore too."""
    inputs: int
    """How many items of a training batch were inputs. A later batch of only that many has no targets."""

    @property
    def dtype(self) -> torch.dtype:
        """The type of the predictions."""
        return torch.float64 if self.double else torch.float32


@dataclass(frozen=True)
class Calibration:
    """What the held-out data gave. Outputs become (μ + spread · deviation) / temperature."""

    prior_factor: float
    """Multiplies each prior precision that the evidence chose."""
    spread: float
    temperature: float
    noise: Tensor
    """Replaces `Fit.noise`."""
    plain_noise: Tensor
    """The noise that the plain ensemble would need, for a fair comparison with it."""
    novelty: Novelty
    nll_slack: float
