"""Training weights for the rows of a data set: by epistemic uncertainty (AUEL) or by responsibility (refinement)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.features import HeadFeatures
from ..base.precision import without_autocast
from ..base.rows import chunks
from ..data.indexed import Indexed
from ..predictive.mixture import Mixture
from ..state.records import State
from .batch import Batch, FiniteCheck
from .runner import Runner


class _Positions(NamedTuple):
    """Which of a batch's positions count, and so how they add up to its rows."""

    kept: Tensor
    rows: int
    each: int

    def total(self, values: Tensor) -> Tensor:
        """Sum (kept, ...) values within each row."""
        return values.new_zeros(self.rows, *values.shape[1:]).index_add_(0, self.kept // self.each, values)

    def mean(self, values: Tensor) -> Tensor:
        """Average (kept,) values within each row. A row with no position gets 0."""
        return self.total(values) / self.total(torch.ones_like(values)).clamp(min=1)


def auel_weights(runner: Runner, state: State, data: Indexed, a: float) -> Tensor:
    """Return u^a with mean 1, for the epistemic uncertainty u of the uncalibrated members, mixed uniformly."""
    paper, parts = state.weighted(), []
    with runner.reading(paper):
        for _, features, positions in _batches(runner, paper, data):
            epistemic = runner.mixture(paper).fields(features)["epistemic"].cpu().double()
            parts.append(positions.mean(epistemic.reshape(len(epistemic), -1).mean(1)[positions.kept]))
    uncertainty = torch.cat(parts)
    floor = 1e-8 * float(uncertainty.clamp(min=0).mean()) + 1e-300
    return ((a * uncertainty.clamp(min=floor).log()).softmax(0) * len(uncertainty)).float()


def assignment_weights(runner: Runner, state: State, data: Indexed, top: int) -> Tensor:
    """Return (members, rows) with mean 1: a row weighs e times more for its `top` most responsible members."""
    state = replace(state, calibration=None)
    with runner.reading(state):
        losses = [_member_losses(runner.mixture(state), *part) for part in _batches(runner, state, data)]
    responsibility = state.weights.log() - torch.cat(losses)
    # Where all members are certain of the label, chance decides and not the order of the members.
    noise = torch.rand(responsibility.shape, generator=torch.Generator().manual_seed(state.options.seed))
    chosen = (responsibility + 1e-9 * noise.double()).topk(top, dim=1).indices
    weights = torch.ones_like(responsibility).scatter_(1, chosen, math.e).T
    return (weights / weights.mean(1, keepdim=True)).float()


def _member_losses(mixture: Mixture, batch: Batch, features: Sequence[HeadFeatures], positions: _Positions) -> Tensor:
    losses = [torch.zeros(0, len(features), dtype=torch.float64)]
    targets = batch.read_targets(mixture.task, features[0]).values
    with without_autocast(mixture.weights.device):
        for rows in chunks(positions.kept, mixture.gaussians.draw_rows):
            draws = mixture.draws(mixture.gaussians.moments(features, rows, with_signals=False))
            losses.append(mixture.task.member_nll(draws, targets[rows].to(draws.mean)).cpu().double())
    return positions.total(torch.cat(losses))


def _batches(runner: Runner, state: State, data: Indexed) -> Iterator[tuple[Batch, Sequence[HeadFeatures], _Positions]]:
    check, seen = FiniteCheck(), 0
    for batch in runner.batches(state, data.in_order(), "data"):
        features = runner.features(state, batch.call)
        rows, count = features[0].layout.positions[0], len(features[0].mean)
        kept = batch.kept_positions(state.fitted.task, features[0])
        check.add_outputs(runner.of(state), features, kept, batch.where)
        seen += rows
        yield batch, features, _Positions(kept, rows, count // rows)
    check.flush()
    if seen != len(data.dataset) or not seen:
        raise ValueError(
            f"The data has {len(data.dataset)} rows, but the models' outputs have {seen} along their first axis, so "
            "weights cannot be matched to rows."
        )
