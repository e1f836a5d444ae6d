"""The one pass over a set, which keeps a few numbers a row for each method and never all the probabilities."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..capture.features import chunks
from ..engine import Engine
from ..fitting.reader import FiniteCheck
from ..pile import Pile
from ..precision import without_autocast
from ..predictive.mixture import Mixture, Moments, noise_of
from ..tasks import Draws, Task
from ..tasks.base import mix

OURS, PLAIN = "pe_wrap", "plain ensemble"
SCORES = ("novelty_score", "epistemic", "total", "aleatoric")

Records = dict[str, dict[str, Tensor]]
"""For each method, flat tensors on the CPU: its uncertainty scores and, given targets, its losses."""


def read_records(engine: Engine, data: Any, name: str, labelled: bool) -> Records:
    """Run every backbone once over `data`."""
    mixture, check = engine.mixture, FiniteCheck()
    parts: dict[str, Pile] = defaultdict(Pile)
    plain_noise = (engine.calibration.plain_noise if engine.calibration else engine.fitted.noise).to(mixture.noise)
    with engine.reading():
        for batch in engine.reader(data, name):
            features = engine.features(batch.call)
            targets = batch.read_targets(mixture.task, features[0]) if labelled else None
            kept = targets.indices() if targets else batch.kept_positions(mixture.task, features[0])
            check.add_outputs(engine.backbones, features, kept, batch.where)
            with without_autocast(engine.device):
                for rows in chunks(kept, mixture.chunk_rows):
                    moments = mixture.gaussians.moments(features, rows, engine.calibration is not None)
                    values = None if targets is None else targets.values[rows].to(moments.mean)
                    for method, record in _methods(mixture, plain_noise, moments, values):
                        parts[method].add({key: value.flatten() for key, value in record.items()})
    check.flush()
    if not parts:
        raise ValueError(f"{name} has no rows to evaluate. If it is an iterator, it may have been used up.")
    return {method: {key: value.cpu() for key, value in pile.result().items()} for method, pile in parts.items()}


def _methods(
    mixture: Mixture, plain_noise: Tensor, moments: Moments, targets: Tensor | None
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    task, draws = mixture.task, mixture.draws(moments)
    yield OURS, _record(task, draws, mixture.weights, mixture.summarise(moments, draws), targets)
    noise = noise_of(task, moments, torch.ones_like(mixture.noise) if moments.variance.shape[-1] else plain_noise)
    members = {f"member {i}": slice(i, i + 1) for i in range(len(moments.mean))}
    for method, some in {PLAIN: slice(None), **members}.items():
        mean = moments.mean[some]
        plain = Draws(mean, torch.zeros_like(mean)[..., None], None if noise is None else noise[some])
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
    record["nll"] = task.nll(draws, weights, targets).sum(1) / (1 if task.coupled else targets.shape[1])
    if task.name == "regression":
        assert draws.noise is not None
        deviations = (draws.offsets[..., 0].square() + draws.noise).sqrt()
        below = mix(torch.special.ndtr((targets - draws.mean) / deviations), weights)
        return record | {"loss": (fields["mean"] - targets).square(), "confidence": -fields["total"], "below": below}
    if task.coupled:
        probs = fields["probs"]
        confidence, right = probs.amax(1), fields["labels"] == targets.argmax(1)
    else:  # Each label counts as a yes-or-no prediction of its own.
        probs = fields["probs"][:, -targets.shape[1] :]
        confidence, right = torch.maximum(probs, 1 - probs), (probs > 0.5) == (targets > 0.5)
    brier = (probs - targets).square().sum(1) / (1 if task.coupled else targets.shape[1])
    return record | {"loss": (~right).float(), "confidence": confidence, "brier": brier}
