"""Reads from a prediction the statistics that a monitor watches, one row for each example."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.fields import Fields
from ..base.rows import Layout
from ..laplace import Likelihood
from ..passes.prediction import Prediction
from ..passes.state import Parts
from . import reference


def of_rows(likelihood: Likelihood, out: Prediction, seen: int) -> dict[str, Tensor]:
    """Return each kind's (examples, S) statistics, after `seen` examples."""
    fields = out._fields
    signals = fields.signals.cpu()
    summaries = None if fields.logit_summary is None else fields.logit_summary.cpu()
    if signals.ndim > 2:
        chosen = _one_position(~(signals if summaries is None else summaries)[..., -1].isnan(), seen)
        signals = signals.flatten(1, -2)[chosen]
        summaries = None if summaries is None else summaries.flatten(1, -2)[chosen]
    found = {"novelty": reference.surprisals(out.example_novelty[:, None]), "signals": reference.surprisals(signals)}
    found |= Fields(peaks=fields.peaks, columns=fields.columns).present()
    if summaries is not None:
        found |= {"outputs": reference.outputs(likelihood, summaries), "classes": summaries[:, :1].nan_to_num()}
    return found


def of_labels(parts: Parts, out: Prediction, targets: Any, seen: int) -> Tensor:
    """Return (examples, S): the loss of those that have both a target and an answer, after `seen` such examples."""
    models, state = parts
    likelihood, head, summaries = state.fitted.likelihood, state.first_head, out._fields.logit_summary.cpu()
    given = models.target_form(state.spec).read(targets, out._index, out._fields.labels)
    try:
        layout = Layout(tuple(summaries.shape[:-1]), head.axis, head.arranged)
        values, ignored = likelihood.read_targets(given, layout, head.outputs, False)
    except ValueError as error:
        raise ValueError(
            f"In update_labels, {error}. If only some rows have labels, pass the prediction of those, as out[rows]."
        ) from None
    summaries, labels = summaries.flatten(0, -2), out._fields.labels
    if labels is not None:
        labels = labels.cpu() if labels.numel() == len(summaries) else layout.rows(labels.cpu(), head.outputs)
    losses = reference.losses(likelihood, summaries, labels, values)
    known = ~(ignored | summaries[:, -1].isnan() | losses[:, 0].isnan()).view(len(out), -1)
    losses, known = losses.unflatten(0, known.shape)[known.any(1)], known[known.any(1)]
    return losses[_one_position(known, seen)]


def _one_position(real: Tensor, seen: int) -> tuple[Tensor, Tensor]:
    """Index a random real position of each example, the same however the stream is cut into batches."""
    draws = np.random.Generator(np.random.PCG64(0).advance(seen)).random(len(real))
    counts = real.flatten(1).cumsum(1)
    wanted = (torch.from_numpy(draws)[:, None] * counts[:, -1:]).floor()
    return torch.arange(len(real)), (counts > wanted).byte().argmax(1)
