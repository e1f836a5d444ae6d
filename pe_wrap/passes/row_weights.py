"""Training weights for the rows of a data set: by epistemic uncertainty (AUEL) or by responsibility (refinement)."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..base.precision import without_autocast
from ..base.rows import chunks
from ..data.indexed import Indexed
from ..predictive.mixture import Mixture
from ..state.records import State
from .batch import FiniteCheck, Seen
from .runner import Runner


def _totals(seen: Seen, values: Tensor) -> Tensor:
    """Sum values, one for each row that counts, within each example."""
    examples = seen.counted.nonzero()[:, 0]
    return values.new_zeros(len(seen.counted), *values.shape[1:]).index_add_(0, examples, values)


def auel_weights(runner: Runner, state: State, data: Indexed, a: float) -> Tensor:
    """Return u^a with mean 1, for the epistemic uncertainty u of the uncalibrated members, mixed uniformly."""
    paper, parts = state.weighted(), []
    with runner.reading(paper):
        for seen in _batches(runner, paper, data, labelled=False):
            epistemic = runner.mixture(paper).summary(seen.features)["epistemic"].cpu().double()
            totals = _totals(seen, epistemic.reshape(len(epistemic), -1).mean(1)[seen.rows])
            parts.append(totals / seen.counted.sum(1).clamp(min=1))
    uncertainty = torch.cat(parts)
    floor = 1e-8 * float(uncertainty.clamp(min=0).mean()) + 1e-300
    return ((a * uncertainty.clamp(min=floor).log()).softmax(0) * len(uncertainty)).float()


def assignment_weights(runner: Runner, state: State, data: Indexed, top: int) -> Tensor:
    """Return (members, rows) with mean 1: a row weighs e times more for its `top` most responsible members."""
    state = replace(state, calibration=None)
    with runner.reading(state):
        losses = [_member_losses(runner.mixture(state), seen) for seen in _batches(runner, state, data, labelled=True)]
    responsibility = state.weights.log() - torch.cat(losses)
    # Where all members are certain of the label, chance decides and not the order of the members.
    noise = torch.rand(responsibility.shape, generator=torch.Generator().manual_seed(state.options.seed))
    chosen = (responsibility + 1e-9 * noise.double()).topk(top, dim=1).indices
    weights = torch.ones_like(responsibility).scatter_(1, chosen, math.e).T
    return (weights / weights.mean(1, keepdim=True)).float()


def _member_losses(mixture: Mixture, seen: Seen) -> Tensor:
    assert seen.targets is not None
    losses = [torch.zeros(0, len(seen.features), dtype=torch.float64)]
    with without_autocast(mixture.weights.device):
        for rows in chunks(seen.rows, mixture.gaussians.draw_rows):
            draws = mixture.draws(mixture.gaussians.moments(seen.features, rows, with_signals=False))
            losses.append(mixture.task.member_nll(draws, seen.targets[rows].to(draws.mean)).cpu().double())
    return _totals(seen, torch.cat(losses))


def _batches(runner: Runner, state: State, data: Indexed, labelled: bool) -> Iterator[Seen]:
    check, count = FiniteCheck(), 0
    for batch in runner.batches(state, data.in_order(), "data"):
        seen = batch.seen(state.fitted.task, runner.features(state, batch.call, tapped=False), labelled)
        check.add_outputs(runner.of(state), seen)
        count += len(seen.counted)
        yield seen
    check.flush()
    if count != len(data.dataset) or not count:
        raise ValueError(
            f"The data has {len(data.dataset)} rows, but the models' outputs have {count} along their first axis, so "
            "weights cannot be matched to rows."
        )
