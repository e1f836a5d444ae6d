"""Training weights for the rows of a data set: by epistemic uncertainty (AUEL) or by responsibility (refinement)."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from ..base.rows import Rows
from ..predictive.gaussians import Moments
from ..state.records import State
from ..training.indexed import Indexed
from .batch import Seen
from .runner import Runner


def _totals(seen: Seen, values: Tensor) -> Tensor:
    """Sum values, one for each row that counts, within each example."""
    examples = seen.counted.nonzero()[:, 0]
    return values.new_zeros(len(seen.counted), *values.shape[1:]).index_add_(0, examples, values)


def auel_weights(runner: Runner, state: State, data: Indexed, a: float) -> Tensor:
    """Return u^a with mean 1, for the epistemic uncertainty u of the uncalibrated members, mixed uniformly."""
    paper = state.weighted()

    def mean_epistemic(seen: Seen) -> Tensor:
        epistemic = runner.readout(paper).summary(seen.features)["epistemic"].cpu().double()
        return _totals(seen, epistemic.reshape(len(epistemic), -1).mean(1)[seen.rows]) / seen.counted.sum(1).clamp(
            min=1
        )

    uncertainty = _for_each_example(runner, paper, data, mean_epistemic, labelled=False)
    floor = 1e-8 * float(uncertainty.clamp(min=0).mean()) + 1e-300
    return ((a * uncertainty.clamp(min=floor).log()).softmax(0) * len(uncertainty)).float()


def assignment_weights(runner: Runner, state: State, data: Indexed, top: int) -> Tensor:
    """Return (members, rows) with mean 1: a row weighs e times more for its `top` most responsible members."""
    paper = state.weighted()

    def member_losses(seen: Seen) -> Tensor:
        readout, targets = runner.readout(paper), cast(Tensor, seen.targets)

        def losses(rows: Rows, moments: Moments) -> Tensor:
            return readout.task.member_nll(readout.draws(moments), targets[rows].to(moments.mean)).cpu().double()

        none = torch.zeros(0, len(seen.features), dtype=torch.float64)
        return _totals(seen, torch.cat([none, *readout.each_chunk(losses, seen.features, seen.rows)]))

    responsibility = state.weights.log() - _for_each_example(runner, paper, data, member_losses, labelled=True)
    # Where all members are certain of the label, chance decides and not the order of the members.
    noise = torch.rand(responsibility.shape, generator=torch.Generator().manual_seed(state.options.seed))
    chosen = (responsibility + 1e-9 * noise.double()).topk(top, dim=1).indices
    weights = torch.ones_like(responsibility).scatter_(1, chosen, math.e).T
    return (weights / weights.mean(1, keepdim=True)).float()


def _for_each_example(
    runner: Runner, state: State, data: Indexed, function: Callable[[Seen], Tensor], labelled: bool
) -> Tensor:
    parts, batches = list[Tensor](), runner.batches(state, data.in_order(), "data")
    runner.read(state, batches, lambda seen: parts.append(function(seen)), labelled=labelled, hooked=False)
    if (count := sum(map(len, parts))) != len(data.dataset) or not count:
        raise ValueError(
            f"The data has {len(data.dataset)} rows, but the models' outputs have {count} along their first axis, so "
            "weights cannot be matched to rows."
        )
    return torch.cat(parts)
