"""Reads from a prediction the statistics that a monitor watches, one row for each example."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.rows import Layout
from ..ensemble import Parts
from ..predictive import reference
from ..predictive.prediction import Prediction
from ..tasks import Task


def of_rows(task: Task, out: Prediction, seen: int) -> dict[str, Tensor]:
    """Return each kind's (examples, S) statistics, after `seen` examples."""
    fields = out._fields
    signals = torch.stack(list(out.signals.values()), dim=-1).cpu()
    gists = fields["_gist"].cpu() if "_gist" in fields else None
    if signals.ndim > 2:
        chosen = _one_position(~(signals if gists is None else gists)[..., -1].isnan(), seen)
        signals, gists = signals.flatten(1, -2)[chosen], None if gists is None else gists.flatten(1, -2)[chosen]
    found = {"novelty": reference.surprises(out.example_novelty[:, None]), "signals": reference.surprises(signals)}
    found |= {kind: fields[f"_{kind}"] for kind in ("peaks", "columns") if f"_{kind}" in fields}
    if gists is not None:
        found |= {"outputs": reference.outputs(task, gists), "classes": gists[:, :1].nan_to_num()}
    return found


def of_labels(parts: Parts, out: Prediction, targets: Any, seen: int) -> Tensor:
    """Return (examples, S): the loss of those that have both a target and an answer, after `seen` such examples."""
    runner, state = parts
    task, head, gists = state.fitted.task, state.first_head, out._fields["_gist"].cpu()
    given = runner.target_form(state).read(targets, out._index, out._fields.get("labels"))
    try:
        layout = Layout(tuple(gists.shape[:-1]), head.axis, head.arranged)
        values, ignored = task.read_targets(given, layout, head.outputs, False)
    except ValueError as error:
        raise ValueError(
            f"In update_labels, {error}. If only some rows have labels, pass the prediction of those, as out[rows]."
        ) from None
    gists, labels = gists.flatten(0, -2), out._fields.get("labels")
    if labels is not None:
        labels = labels.cpu() if labels.numel() == len(gists) else layout.rows(labels.cpu(), head.outputs)
    losses = reference.losses(task, gists, labels, values)
    known = ~(ignored | gists[:, -1].isnan() | losses[:, 0].isnan()).view(len(out), -1)
    losses, known = losses.unflatten(0, known.shape)[known.any(1)], known[known.any(1)]
    return losses[_one_position(known, seen)]


def _one_position(real: Tensor, seen: int) -> tuple[Tensor, Tensor]:
    """Index a random real position of each example, the same however the stream is cut into batches."""
    draws = np.random.Generator(np.random.PCG64(0).advance(seen)).random(len(real))
    counts = real.flatten(1).cumsum(1)
    wanted = (torch.from_numpy(draws)[:, None] * counts[:, -1:]).floor()
    return torch.arange(len(real)), (counts > wanted).byte().argmax(1)
