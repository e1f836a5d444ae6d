"""Runs a fitted ensemble on the arguments of `predict`, `forward`, `features` or `sample`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import checks
from ..base.buffers import RowBuffers, joined
from ..base.features import HeadFeatures
from ..base.nested import is_table, map_leaves
from ..base.precision import without_autocast
from ..base.randomness import borrowed_randomness
from ..capture.borrowing import FrozenParameters, eval_mode
from ..data.batches import is_data
from ..data.calls import Call
from ..data.columns import aligned
from ..predictive import sampling
from ..predictive.features import Features
from ..predictive.mixture import Mixture
from ..predictive.prediction import Prediction
from ..state.records import State
from .runner import Runner

Batch = Sequence[HeadFeatures]


def predict(runner: Runner, state: State, call: Call) -> Prediction:
    """Return the mixture's predictions and uncertainties."""
    results = RowBuffers(_batch_axis(state))

    def add(batch: Batch) -> None:
        _check_positions(state, batch[0])
        results.add(runner.mixture(state).prediction(batch))

    with torch.no_grad():
        _for_each_batch(runner, state, call, add, tapped=state.calibration is not None)
    noise, head = state.applied.noise, state.members[0].fitted.head
    details = (head.axis, noise.tails if noise else 0, len(head.arranged), _batch_axis(state))
    return Prediction(results.result(), state.fitted.task.name, state.weights, *details)


def forward(runner: Runner, state: State, call: Call) -> Tensor:
    """Return log-probabilities, logits or means that are differentiable in the inputs and in nothing else."""
    if torch.compiler.is_compiling():
        mixture, batches = _run_outside_the_graph(runner, state, call)
        outputs = [_output(mixture, batch, whole=True) for batch in batches]
        return outputs[0] if len(outputs) == 1 else joined(({"": o} for o in outputs), _batch_axis(state))[""]
    results = RowBuffers(_batch_axis(state))
    _for_each_batch(runner, state, call, lambda batch: results.add({"": _output(runner.mixture(state), batch)}))
    return results.result()[""]


def features(runner: Runner, state: State, call: Call) -> Features:
    """Run the models and keep what the heads saw."""
    batches: list[Batch] = []
    with torch.no_grad():
        _for_each_batch(runner, state, call, lambda batch: batches.append([f.copy() for f in batch]), tapped=True)
    return Features(batches, *_identity(state))


def sample(runner: Runner, state: State, call: Call, n: int, generator: torch.Generator | None) -> Tensor:
    """Return joint draws of the outputs."""
    n, sizes = checks.integer("n", n, 1, sampling.MAX_DRAWS), []
    batches: list[Batch] = []

    def add(batch: Batch) -> None:
        batches.append(batch)
        sizes.append(len(batch[0].mean))
        sampling.check_size(n, sum(sizes), batch[0].mean.shape[1])

    with torch.no_grad():
        _for_each_batch(runner, state, call, add)
        with without_autocast(runner.device):
            draws = sampling.sample(runner.mixture(state), state.weights, batches, n, generator)
    results = RowBuffers(1 + _batch_axis(state))
    for part, batch in zip(draws.split(sizes, dim=1), batches, strict=True):
        positions, axis, arranged = batch[0].layout
        part = part.unflatten(2, arranged or (-1,)).unflatten(1, positions)
        part = part[..., 0] if axis is None else part if axis == -1 else part.movedim(-1, axis + 1)
        results.add({"": part})
    return results.result()[""]


def _batch_axis(state: State) -> int:
    return int(state.members[0].fitted.head.sequence_first)


def _output(mixture: Mixture, batch: Batch, whole: bool = False) -> Tensor:
    return batch[0].layout.restore(mixture.output(batch, whole))


# The checks of the members read values and take locks, so only the mixture is compiled. Unlike
# `torch.compiler.disable`, this decorator does not import the compiler until it is called.
@torch._disable_dynamo
def _run_outside_the_graph(runner: Runner, state: State, call: Call) -> tuple[Mixture, list[Batch]]:
    batches: list[Batch] = []
    _for_each_batch(runner, state, call, batches.append)
    return runner.mixture(state), batches


def _for_each_batch(
    runner: Runner, state: State, call: Call, use: Callable[[Batch], None], tapped: bool = False
) -> None:
    only = call.args[0] if len(call.args) == 1 and not call.kwargs else None
    with eval_mode(runner.check(state)):
        if isinstance(only, Features):
            _check_origin(state, only)
            for found in only._batches:
                use(found)
            return
        data = only is not None and is_data(only, runner.collate, state.fitted.ndim, state.fitted.inputs)
        if not data and not (runner.unpack and is_table(only)):
            try:
                found = _run(runner, state, aligned(call, state.options.columns.inputs), tapped)
            except (TypeError, AttributeError):
                # Arrays in a list are one batch if the model takes a list. Otherwise they are batches, or (X, y).
                if data is False:
                    raise
            else:
                return use(found)
        batch = None
        with borrowed_randomness():
            for batch in runner.batches(state, only, "data", keep_empty=True):
                use(_run(runner, state, batch.call, tapped))
        if batch is None:
            raise ValueError("The data has no batches. If it is an iterator, it may have been used up.")


def _run(runner: Runner, state: State, call: Call, tapped: bool) -> Batch:
    if not torch.is_grad_enabled():
        return runner.features(state, call, tapped)
    # An input that is itself a Parameter must keep its gradient.
    call = map_leaves(lambda leaf: leaf.view_as(leaf) if isinstance(leaf, torch.nn.Parameter) else leaf, call)
    with FrozenParameters():
        return runner.features(state, call, tapped)


def _check_positions(state: State, features: HeadFeatures) -> None:
    noise, count = state.applied.noise, math.prod(features.layout.positions[1:])
    if noise and noise.positions is not None and len(noise.positions) != count:
        checks.warn(
            f"The noise was calibrated for each of {len(noise.positions)} positions, and these outputs have {count}, "
            "so they all get one common level. Calibrate on rows of this shape."
        )


def _identity(state: State) -> tuple[tuple[str, ...], Any]:
    """Return which models and heads features come from, and how their outputs were read."""
    models = tuple(m.fitted.fingerprint.digest + m.fitted.head.parts[0].layer.weight for m in state.members)
    taps = [[list(tap) for tap in member.fitted.head.taps] for member in state.members]
    models = tuple(name + str(m.fitted.head.slot or "") for name, m in zip(models, state.members, strict=True))
    return models, (state.options.variance, taps)


def _check_origin(state: State, given: Features) -> None:
    models, reading = _identity(state)
    # Features that release 0.1 pickled do not say how they were read.
    unsaid = given._reading is None and (given._batches[0][0].variance is None) == (state.options.variance is None)
    unsaid = unsaid and not any(reading[1])
    if given._models != models or not (unsaid or given._reading == reading):
        raise ValueError(
            "These features come from other models, other heads or layers, or another variance=. Call features() again."
        )
