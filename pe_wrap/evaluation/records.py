"""The one pass over a set, which keeps a few numbers a row for each method and never all the probabilities."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.memory import RowBuffers
from ..base.rows import ALL, take
from ..base.stacking import stacked
from ..base.table import MemberFeatures
from ..novelty.ranks import finite
from ..passes.batch import Seen
from ..passes.runner import Runner
from ..predictive.gaussians import Moments
from ..predictive.readout import Readout
from ..predictive.rivals import PLAIN, SCALED, outputs_of
from ..state.records import State
from ..tasks import Draws, Noise, Task
from .quality import Record, judged

OURS, MEMBERS = "pe_wrap", "single members"
SCORES = ("novelty_score", "epistemic", "total", "aleatoric")

Records = dict[str, dict[str, Tensor]]
"""For each method, flat tensors on the CPU: its uncertainty scores and, given targets, its losses.

Ours also has each row's "novelty", and the example that each score and each loss belongs to.
"""


def read_records(runner: Runner, state: State, data: Any, name: str, labelled: bool) -> Records:
    """Run every model once over `data`."""
    readout, calibrated, examples = runner.readout(state), state.calibration is not None, 0
    parts: dict[str, RowBuffers] = defaultdict(RowBuffers)

    def add(seen: Seen) -> None:
        nonlocal examples

        def record_of(own: Readout, gaps: Tensor | None, rows: Any, moments: Moments) -> Records:
            targets, owners = (
                None if seen.targets is None else seen.targets[rows],
                examples + rows // seen.counted.shape[1],
            )
            values = None if targets is None else targets.to(moments.mean)
            found = {
                OURS: _ours(own, moments, values, None if gaps is None else take(gaps, rows))
                | {"score_example": owners}
            }
            if targets is not None:
                each = 1 if readout.task.coupled else (~targets.isnan()).sum(1)
                found[OURS]["loss_example"] = owners.repeat_interleave(each)
            return found | dict(_others(readout, seen.features, rows, values))

        for own, features, rows in readout.answering(seen.of_members(state.active).features, seen.rows):
            for records in own.each_chunk(partial(record_of, own, own.gaps(features)), features, rows, calibrated):
                for method, record in records.items():
                    parts[method].add(record)
        examples += len(seen.counted)

    runner.read(state, runner.batches(state, data, name), add, labelled=labelled, hooked=calibrated, everyone=True)
    if not parts:
        raise ValueError(f"{name} has no rows to evaluate. If it is an iterator, it may have been used up.")
    return {method: {key: value.cpu() for key, value in buffers.result().items()} for method, buffers in parts.items()}


def _ours(readout: Readout, moments: Moments, targets: Tensor | None, gaps: Tensor | None) -> Record:
    fields = readout.summarise(moments, gaps)
    flags = {"novelty": fields["novelty"].nan_to_num(1.0)} if "novelty" in fields else {}
    if flags and readout.task.groups(moments.mean.shape[2]) > 1:
        flags["labels"] = fields["labels"]
    return _record(readout.task, readout.draws(moments), readout.weights, fields, targets) | flags


def _others(
    readout: Readout, features: Sequence[MemberFeatures], rows: Tensor, targets: Tensor | None
) -> Iterator[tuple[str, Record]]:
    """Score what the user had: all members, with equal weights and no posteriors."""
    task, calibration, like = readout.task, readout.calibration, readout.gaussians.like
    means, rivals = stacked([found.logits for found in features], rows, like), calibration.rivals
    given = None if features[0].variance is None else stacked([found.variance for found in features], rows, like)

    def scored(mean: Tensor, noise: Noise | None, members: slice = ALL) -> Record:
        own = torch.ones_like(mean) if given is None else given[members]
        variance = None if noise is None else noise.to(like).level * own
        plain, weights = Draws(mean, mean, variance).plain(), readout.weights.new_full((len(mean),), 1 / len(mean))
        fields = task.summarise(plain, weights)
        if len(mean) == 1:
            del fields["epistemic"], fields["aleatoric"]
        return _record(task, plain, weights, fields, targets)

    # Files before format version 3 have only the one temperature.
    temperatures = rivals.temperatures if rivals else {SCALED: calibration.plain_temperature}
    for recipe, temperature in temperatures.items():
        if temperature:
            member, noise = (rivals.member, rivals.member_noise) if rivals else (0, None)
            yield (
                recipe,
                scored(outputs_of(recipe, task, means, member) / temperature, noise, slice(member, member + 1)),
            )
    yield PLAIN, scored(means, calibration.plain_noise)
    for index, mean in enumerate(means):
        yield f"member {index}", scored(mean[None], calibration.plain_noise, slice(index, index + 1))


def _record(
    task: Task, draws: Draws, weights: Tensor, fields: dict[str, Tensor], targets: Tensor | None
) -> dict[str, Tensor]:
    record = {name: finite(fields[name].reshape(draws.mean.shape[1], -1).sum(1)) for name in SCORES if name in fields}
    if targets is None:
        return record
    metrics = judged(task, draws, weights, fields, targets)
    return record | {name: value if value.ndim == 1 else value[~targets.isnan()] for name, value in metrics.items()}
