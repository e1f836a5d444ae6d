"""Training weights for the rows of a data set: by epistemic uncertainty (AUEL) or by responsibility (refinement)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.table import FeatureTable
from ..extract.models import Models
from ..extract.tables import extract
from ..passes.state import State
from .indexed import Indexed


def indexed(models: Models, state: State, data: Any, name: str) -> Indexed:
    """Find the data set in `data`."""
    return Indexed.of(data, models.adapter(state.spec), name, state.options.columns)


def auel_weights(models: Models, state: State, data: Indexed, a: float) -> Tensor:
    """Return u^a with mean 1, for the epistemic uncertainty u of the uncalibrated members, mixed uniformly."""
    paper = state.as_published()

    def mean_epistemic(table: FeatureTable) -> Tensor:
        epistemic = paper.predictive(models.device).summary(table).epistemic.cpu().double()
        return table.totals(epistemic.reshape(table.size, -1).mean(1)[table.rows]) / table.counted.sum(1).clamp(min=1)

    uncertainty = _for_each_example(models, paper, data, mean_epistemic, labelled=False)
    floor = 1e-8 * float(uncertainty.clamp(min=0).mean()) + 1e-300
    return ((a * uncertainty.clamp(min=floor).log()).softmax(0) * len(uncertainty)).float()


def assignment_weights(models: Models, state: State, data: Indexed, top: int) -> Tensor:
    """Return (members, rows) with mean 1: a row weighs e times more for its `top` most responsible members."""
    paper = state.as_published()

    def member_losses(table: FeatureTable) -> Tensor:
        assert table.targets is not None
        predictive = paper.predictive(models.device)
        losses = [torch.zeros(0, len(table.members), dtype=torch.float64)]
        for rows, moments in predictive.chunks(table, table.rows):
            targets = table.targets[rows].to(moments.mean)
            losses.append(predictive.likelihood.member_nll(predictive.draws(moments), targets).cpu().double())
        return table.totals(torch.cat(losses))

    responsibility = state.weights.log() - _for_each_example(models, paper, data, member_losses, labelled=True)
    # Where all members are certain of the label, chance decides and not the order of the members.
    noise = torch.rand(responsibility.shape, generator=torch.Generator().manual_seed(state.options.seed))
    chosen = (responsibility + 1e-9 * noise.double()).topk(top, dim=1).indices
    weights = torch.ones_like(responsibility).scatter_(1, chosen, math.e).T
    return (weights / weights.mean(1, keepdim=True)).float()


def _for_each_example(
    models: Models, state: State, data: Indexed, function: Callable[[FeatureTable], Tensor], labelled: bool
) -> Tensor:
    batches = models.batches(state.spec, data.in_order(), "data")
    with extract(models, state.spec, batches, labelled=labelled, hooked=False) as tables:
        parts = list(map(function, tables))
    if (count := sum(map(len, parts))) != len(data.dataset) or not count:
        raise ValueError(
            f"The data has {len(data.dataset)} rows, but the models' outputs have {count} along their first axis, so "
            "weights cannot be matched to rows."
        )
    return torch.cat(parts)
