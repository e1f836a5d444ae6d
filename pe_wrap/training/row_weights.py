"""Training weights for the rows of a data set: by epistemic uncertainty (AUEL) or by responsibility (refinement)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..capture.features import HeadFeatures, chunks
from ..data.indexed import Indexed
from ..engine import Engine
from ..fitting.reader import Batch, FiniteCheck
from ..precision import without_autocast
from ..tasks.base import p_log_p

_CACHE_ENTRIES = 2**27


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


def auel_weights(engine: Engine, data: Indexed, a: float) -> Tensor:
    """Return u^a with mean 1, for the epistemic uncertainty u of the uncalibrated members, mixed uniformly."""
    paper = replace(engine, weights=torch.full_like(engine.weights, 1 / len(engine.weights)), calibration=None)
    with paper.reading():
        parts = [positions.mean(fields["epistemic"].mean(1)) for fields, positions in _fields(paper, data)]
    return _powered(torch.cat(parts), a)


class RunningUncertainty:
    """The epistemic uncertainty of a growing ensemble on its training rows, with each member run only once.

    It is the members' own mean uncertainty plus the Jensen gap mean f(m_i) − f(mean m_i) of their predictions m_i,
    where f is the negative entropy or, for regression, the square. Both parts are sums over the members.
    """

    def __init__(self, data: Indexed) -> None:
        self._data, self._members = data, 0
        self._batches: list[tuple[Tensor, Tensor, _Positions]] = []
        self._convex: Callable[[Tensor], Tensor] = torch.square

    def add(self, member: Engine) -> bool:
        """Add an ensemble of one member. Return False, and forget all, if the sums would take too much memory."""
        with member.reading():
            return self._add(member)

    def _add(self, member: Engine) -> bool:
        task, entries = member.fitted.task, 0
        self._convex = _CONVEX[task]
        for index, (fields, positions) in enumerate(_fields(member, self._data)):
            prediction = fields["mean" if task == "regression" else "probs"]
            own = fields["epistemic"].mean(1) + self._convex(prediction)
            if not self._members:
                self._batches.append((torch.zeros_like(prediction), torch.zeros_like(own), positions))
            self._batches[index][0].add_(prediction)
            self._batches[index][1].add_(own)
            if (entries := entries + prediction.numel()) > _CACHE_ENTRIES:
                self._batches.clear()
                return False
        self._members += 1
        return True

    def weights(self, a: float) -> Tensor:
        """Return what `auel_weights` would for the members so far."""
        n = self._members
        parts = [positions.mean(own / n - self._convex(total / n)) for total, own, positions in self._batches]
        return _powered(torch.cat(parts), a)


_CONVEX: dict[str, Callable[[Tensor], Tensor]] = {
    "classification": lambda probs: p_log_p(probs).sum(1),
    "binary": lambda probs: p_log_p(probs).sum(1),
    "multilabel": lambda probs: (p_log_p(probs) + p_log_p((1 - probs).clamp(min=0))).mean(1),
    "regression": lambda means: means.square().mean(1),
}


def assignment_weights(engine: Engine, data: Indexed, top: int) -> Tensor:
    """Return (members, rows) with mean 1: a row weighs e times more for its `top` most responsible members."""
    engine = replace(engine, calibration=None)
    with engine.reading():
        responsibility = engine.weights.log() - torch.cat(
            [_member_losses(engine, *part) for part in _batches(engine, data)]
        )
    # Where all members are certain of the label, chance decides and not the order of the members.
    noise = torch.rand(responsibility.shape, generator=torch.Generator().manual_seed(engine.shared.seed))
    chosen = (responsibility + 1e-9 * noise.double()).topk(top, dim=1).indices
    weights = torch.ones_like(responsibility).scatter_(1, chosen, math.e).T
    return (weights / weights.mean(1, keepdim=True)).float()


def _member_losses(engine: Engine, batch: Batch, features: Sequence[HeadFeatures], positions: _Positions) -> Tensor:
    mixture, losses = engine.mixture, [torch.zeros(0, len(features), dtype=torch.float64)]
    targets = batch.read_targets(mixture.task, features[0]).values
    with without_autocast(engine.device):
        for rows in chunks(positions.kept, mixture.chunk_rows):
            draws = mixture.draws(mixture.gaussians.moments(features, rows, with_distance=False))
            losses.append(mixture.task.member_nll(draws, targets[rows].to(draws.mean)).cpu().double())
    return positions.total(torch.cat(losses))


def _powered(uncertainty: Tensor, a: float) -> Tensor:
    floor = 1e-8 * float(uncertainty.clamp(min=0).mean()) + 1e-300
    return ((a * uncertainty.clamp(min=floor).log()).softmax(0) * len(uncertainty)).float()


def _fields(engine: Engine, data: Indexed) -> Iterator[tuple[dict[str, Tensor], _Positions]]:
    """Yield each batch's fields as (kept, k) in float64 on the CPU."""
    for _, features, positions in _batches(engine, data):
        with without_autocast(engine.device):
            fields = engine.mixture.fields(features)
        yield {name: v.cpu().double().reshape(len(v), -1)[positions.kept] for name, v in fields.items()}, positions


def _batches(engine: Engine, data: Indexed) -> Iterator[tuple[Batch, Sequence[HeadFeatures], _Positions]]:
    check, seen = FiniteCheck(), 0
    for batch in engine.reader(data.in_order(), "data"):
        features = engine.features(batch.call)
        rows, count = features[0].layout.positions[0], len(features[0].mean)
        kept = batch.kept_positions(engine.mixture.task, features[0])
        check.add_outputs(engine.backbones, features, kept, batch.where)
        seen += rows
        yield batch, features, _Positions(kept, rows, count // rows)
    check.flush()
    if seen != len(data.dataset) or not seen:
        raise ValueError(
            f"The data has {len(data.dataset)} rows, but the models' outputs have {seen} along their first axis, so "
            "weights cannot be matched to rows."
        )
