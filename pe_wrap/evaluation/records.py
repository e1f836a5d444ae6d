"""The one pass over a set, which keeps a few numbers a row for each method and never all the probabilities."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..base.buffers import RowBuffers
from ..base.precision import without_autocast
from ..base.rows import chunks
from ..novelty.fairness import LEVEL
from ..passes.batch import FiniteCheck
from ..passes.runner import Runner
from ..predictive.gaussians import Moments
from ..predictive.mixture import Mixture
from ..state.records import State
from ..tasks import Draws, Task

OURS, PLAIN = "pe_wrap", "plain ensemble"
SCORES = ("novelty_score", "epistemic", "total", "aleatoric")

Records = dict[str, dict[str, Tensor]]
"""For each method, flat tensors on the CPU: its uncertainty scores and, given targets, its losses."""


def read_records(runner: Runner, state: State, data: Any, name: str, labelled: bool) -> Records:
    """Run every model once over `data`."""
    mixture, check, calibrated = runner.mixture(state), FiniteCheck(), state.calibration is not None
    parts: dict[str, RowBuffers] = defaultdict(RowBuffers)
    with runner.reading(state):
        for batch in runner.batches(state, data, name):
            seen = batch.seen(mixture.task, runner.features(state, batch.call, calibrated), labelled)
            check.add_outputs(runner.of(state), seen)
            with without_autocast(runner.device):
                for rows in chunks(seen.rows, mixture.gaussians.draw_rows):
                    moments = mixture.gaussians.moments(seen.features, rows, calibrated)
                    values = None if seen.targets is None else seen.targets[rows].to(moments.mean)
                    for method, record in _methods(mixture, moments, values):
                        parts[method].add({key: value.flatten() for key, value in record.items()})
    check.flush()
    if not parts:
        raise ValueError(f"{name} has no rows to evaluate. If it is an iterator, it may have been used up.")
    return {method: {key: value.cpu() for key, value in buffers.result().items()} for method, buffers in parts.items()}


def _methods(mixture: Mixture, moments: Moments, targets: Tensor | None) -> Iterator[tuple[str, dict[str, Tensor]]]:
    task, (draws, fields) = mixture.task, mixture.summarise(moments)
    flags = {"flagged": fields["novelty"] > LEVEL} if "novelty" in fields else {}
    if flags and task.groups(moments.mean.shape[2]) > 1:
        flags["labels"] = fields["labels"]
    yield OURS, _record(task, draws, mixture.weights, fields, targets) | flags
    noise = moments.variance
    if mixture.plain_noise is not None and not noise.shape[-1]:
        noise = mixture.plain_noise.level.expand_as(moments.mean)
    members = {f"member {i}": slice(i, i + 1) for i in range(len(moments.mean))}
    for method, some in {PLAIN: slice(None), **members}.items():
        mean = moments.mean[some]
        plain = Draws(mean, torch.zeros_like(mean)[..., None], noise[some])
        weights = mixture.weights.new_full((len(mean),), 1 / len(mean))
        fields = task.summarise(plain, weights)
        if len(mean) == 1:
            del fields["epistemic"], fields["aleatoric"]
        yield method, _record(task, plain, weights, fields, targets)


def _record(
    task: Task, draws: Draws, weights: Tensor, fields: dict[str, Tensor], targets: Tensor | None
) -> dict[str, Tensor]:
    record = {name: fields[name].reshape(draws.mean.shape[1], -1).sum(1) for name in SCORES if name in fields}
    return record if targets is None else record | task.row_metrics(draws, weights, fields, targets)
