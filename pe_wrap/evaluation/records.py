"""The one pass over a set, which keeps a few numbers a row for each method and never all the probabilities."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..base.buffers import RowBuffers
from ..base.precision import without_autocast
from ..base.rows import chunks
from ..passes.batch import FiniteCheck
from ..passes.runner import Runner
from ..predictive.gaussians import Moments
from ..predictive.mixture import Mixture
from ..state.records import State
from ..tasks import Draws, Task

OURS, SCALED, PLAIN, MEMBERS = "pe_wrap", "temperature-scaled", "plain ensemble", "single members"
SCORES = ("novelty_score", "epistemic", "total", "aleatoric")

Records = dict[str, dict[str, Tensor]]
"""For each method, flat tensors on the CPU: its uncertainty scores and, given targets, its losses.

Ours also has each row's "novelty", and the example that each score and each loss belongs to.
"""


def read_records(runner: Runner, state: State, data: Any, name: str, labelled: bool) -> Records:
    """Run every model once over `data`."""
    mixture, check, calibrated = runner.mixture(state), FiniteCheck(), state.calibration is not None
    parts: dict[str, RowBuffers] = defaultdict(RowBuffers)
    examples = 0
    with runner.reading(state):
        for batch in runner.batches(state, data, name):
            seen = batch.seen(mixture.task, runner.features(state, batch.call, calibrated), labelled)
            check.add_outputs(runner.of(state), seen)
            with without_autocast(runner.device):
                for rows in chunks(seen.rows, mixture.gaussians.draw_rows):
                    moments = mixture.gaussians.moments(seen.features, rows, calibrated)
                    values = None if seen.targets is None else seen.targets[rows].to(moments.mean)
                    assert isinstance(rows, Tensor)
                    for method, record in _methods(mixture, moments, values):
                        parts[method].add(record)
                    owners = examples + rows // seen.counted.shape[1]
                    parts[OURS].add({"score_example": owners})
                    if seen.targets is not None:
                        each = 1 if mixture.task.coupled else (~seen.targets[rows].isnan()).sum(1)
                        parts[OURS].add({"loss_example": owners.repeat_interleave(each)})
            examples += len(seen.counted)
    check.flush()
    if not parts:
        raise ValueError(f"{name} has no rows to evaluate. If it is an iterator, it may have been used up.")
    return {method: {key: value.cpu() for key, value in buffers.result().items()} for method, buffers in parts.items()}


def _methods(mixture: Mixture, moments: Moments, targets: Tensor | None) -> Iterator[tuple[str, dict[str, Tensor]]]:
    task, (draws, fields) = mixture.task, mixture.summarise(moments)
    flags = {"novelty": fields["novelty"]} if "novelty" in fields else {}
    if flags and task.groups(moments.mean.shape[2]) > 1:
        flags["labels"] = fields["labels"]
    yield OURS, _record(task, draws, mixture.weights, fields, targets) | flags
    noise, temperature = moments.variance, mixture.calibration.plain_temperature
    if mixture.plain_noise is not None:
        noise = mixture.plain_noise.level * (noise if noise.shape[-1] else torch.ones_like(moments.mean))
    members = {f"member {i}": slice(i, i + 1) for i in range(len(moments.mean))}
    for method in [SCALED, PLAIN, *members] if temperature else [PLAIN, *members]:
        some = members.get(method, slice(None))
        mean = moments.mean[some] / (temperature if temperature and method == SCALED else 1)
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
    if targets is None:
        return record
    metrics = task.row_metrics(draws, weights, fields, targets)
    return record | {name: value if value.ndim == 1 else value[~targets.isnan()] for name, value in metrics.items()}
