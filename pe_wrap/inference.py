"""Runs a fitted ensemble on the arguments of `predict`, `forward`, `features` or `sample`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from . import options
from .capture.borrowing import FrozenParameters, borrowed_randomness
from .capture.features import Features, HeadFeatures
from .data.calls import Call
from .data.sources import is_stream
from .engine import Engine
from .precision import without_autocast
from .predictive import sampling
from .predictive.prediction import Prediction, arrange, concatenate

Result = TypeVar("Result")


def predict(engine: Engine, call: Call) -> Prediction:
    """Return the mixture's predictions and uncertainties."""
    with torch.no_grad():
        batches = _each_batch(engine, call, lambda features: (fields(engine, features), features[0].layout.axis))
    joined = {name: concatenate([batch[name] for batch, _ in batches]) for name in batches[0][0]}
    return Prediction(joined, engine.fitted.task, engine.weights, batches[0][1])


def fields(engine: Engine, features: Sequence[HeadFeatures]) -> dict[str, Tensor]:
    """Return one batch's fields of a `Prediction`."""
    mixture = engine.mixture
    with without_autocast(mixture.noise.device):
        return arrange(mixture.fields(features), features[0].layout)


def forward(engine: Engine, call: Call) -> Tensor:
    """Return log-probabilities, logits or means that are differentiable in the inputs and in nothing else."""

    def output(features: Sequence[HeadFeatures]) -> Tensor:
        mixture = engine.mixture
        with without_autocast(mixture.noise.device):
            return features[0].layout.restore(mixture.output(features))

    return concatenate(_each_batch(engine, call, output))


def features(engine: Engine, call: Call) -> Features:
    """Run the backbones and keep what the heads saw."""
    with torch.no_grad():
        return Features(_each_batch(engine, call, lambda found: found), _identity(engine))


def sample(engine: Engine, call: Call, n: int, generator: torch.Generator | None) -> Tensor:
    """Return joint draws of the outputs."""
    n, rows = options.integer("n", n, 1, sampling.MAX_DRAWS), 0

    def counted(found: Sequence[HeadFeatures]) -> Sequence[HeadFeatures]:
        nonlocal rows
        rows += len(found[0].mean)
        sampling.check_size(n, rows, found[0].mean.shape[1])
        return found

    with torch.no_grad():
        batches = _each_batch(engine, call, counted)
        with without_autocast(engine.device):
            draws = sampling.sample(engine.fitted, engine.weights, engine.calibration, batches, n, generator)
    arranged = []
    for part, batch in zip(draws.split([len(batch[0].mean) for batch in batches], dim=1), batches, strict=True):
        positions, axis = batch[0].layout
        part = part.unflatten(1, positions)
        part = part[..., 0] if axis is None else part if axis == -1 else part.movedim(-1, axis + 1)
        arranged.append(part.transpose(0, 1))
    return concatenate(arranged).transpose(0, 1).contiguous()


def _each_batch(engine: Engine, call: Call, function: Callable[[Sequence[HeadFeatures]], Result]) -> list[Result]:
    only = call.args[0] if len(call.args) == 1 and not call.kwargs else None
    with engine.running():
        if isinstance(only, Features):
            if only._models != _identity(engine):
                raise ValueError("These features come from other models or other heads. Call features() again.")
            return [function(batch) for batch in only._batches]
        if not is_stream(only):
            return [function(_run(engine, call))]
        with borrowed_randomness():
            results = [function(_run(engine, batch.call)) for batch in engine.reader(only, "data", keep_empty=True)]
    if not results:
        raise ValueError("The data has no batches. If it is an iterator, it may have been used up.")
    return results


def _run(engine: Engine, call: Call) -> list[HeadFeatures]:
    with FrozenParameters() if torch.is_grad_enabled() else nullcontext():
        return engine.features(call)


def _identity(engine: Engine) -> tuple[str, ...]:
    return tuple(member.digest + member.head.layer.weight for member in engine.fitted.members)
