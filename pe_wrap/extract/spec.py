"""What extraction is told: the user's options, and what a fit has found out about the models."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..base.rows import IGNORED
from ..data.arguments import InputSpec
from ..data.schema import Schema
from ..laplace import Likelihood
from .fingerprint import Fingerprint
from .head import Head

UNFITTED = "This ensemble has no posteriors yet. Call fit(train_data) first."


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
    member_axis: int | None = None
    ignore_index: int = IGNORED
    backbone: bool = False
    columns: Schema = Schema()  # noqa: RUF009
    evidence: bool = False
    """Whether the user has asked for the paper's posterior, with the evidence's prior."""


@dataclass(frozen=True)
class MemberOptions:
    """The options of `from_models` that are given for each member."""

    head: str | None = None
    prior_precision: float | None = None
    prior_mean: tuple[Tensor, ...] = ()
    """Nothing for zero, a weight and a bias, or one tensor that holds them both."""
    novelty_layers: tuple[str, ...] | None = None


class MemberSpec(NamedTuple):
    """Where a member's features come from."""

    source: int
    """The number of its model."""
    head: Head
    fingerprint: Fingerprint


class ExtractionSpec(NamedTuple):
    """All that extraction needs of an ensemble's state."""

    options: Options
    members: tuple[MemberSpec, ...]
    """Those that have been fitted."""
    active: tuple[int, ...]
    """Those with a weight."""
    likelihood: Likelihood | None
    form: InputSpec | None
    """These two are None before a fit."""
