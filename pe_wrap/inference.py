"""Runs a fitted ensemble on the arguments of `predict`, `forward`, `features` or `sample`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from . import options
from .borrowing import FrozenParameters, borrowed_randomness
from .capture.features import Features, HeadFeatures
from .data.calls import Call
from .data.nested import map_leaves
from .data.sources import is_stream
from .engine import Engine
from .pile import Pile, joined
from .precision import without_autocast
from .predictive import sampling
from .predictive.mixture import Mixture
from .predictive.prediction import Prediction

Batch = Sequence[HeadFeatures]


def predict(engine: Engine, call: Call) -> Prediction:
    """Return the mixture's predictions and uncertainties."""
    pile = Pile()

    def add(batch: Batch) -> None:
        mixture = engine.mixture
        with without_autocast(mixture.noise.device):
            pile.add({name: batch[0].layout.restore(value) for name, value in mixture.fields(batch).items()})

    with torch.no_grad():
        _for_each_batch(engine, call, add)
    return Prediction(pile.result(), engine.fitted.task, engine.weights, engine.fitted.members[0].head.axis)


def forward(engine: Engine, call: Call) -> Tensor:
    """Return log-probabilities, logits or means that are differentiable in the inputs and in nothing else."""
    if torch.compiler.is_compiling():
        mixture, batches = _run_outside_the_graph(engine, call)
        outputs = [_output(mixture, batch, whole=True) for batch in batches]
        return outputs[0] if len(outputs) == 1 else joined({"": output} for output in outputs)[""]
    pile = Pile()
    _for_each_batch(engine, call, lambda batch: pile.add({"": _output(engine.mixture, batch)}))
    return pile.result()[""]


def features(engine: Engine, call: Call) -> Features:
    """Run the backbones and keep what the heads saw."""
    batches: list[Batch] = []
    with torch.no_grad():
        # What a head saw may be the caller's own tensor, which can change before the features are used.
        _for_each_batch(
            engine, call, lambda batch: batches.append([replace(f, source=f.source.clone()) for f in batch])
        )
    return Features(batches, _identity(engine))


def sample(engine: Engine, call: Call, n: int, generator: torch.Generator | None) -> Tensor:
    """Return joint draws of the outputs."""
    n, sizes = options.integer("n", n, 1, sampling.MAX_DRAWS), []
    batches: list[Batch] = []

    def add(batch: Batch) -> None:
        batches.append(batch)
        sizes.append(len(batch[0].mean))
        sampling.check_size(n, sum(sizes), batch[0].mean.shape[1])

    with torch.no_grad():
        _for_each_batch(engine, call, add)
        with without_autocast(engine.device):
            draws = sampling.sample(engine.fitted, engine.weights, engine.calibration, batches, n, generator)
    pile = Pile()
    for part, batch in zip(draws.split(sizes, dim=1), batches, strict=True):
        positions, axis = batch[0].layout
        part = part.unflatten(1, positions)
        part = part[..., 0] if axis is None else part if axis == -1 else part.movedim(-1, axis + 1)
        pile.add({"": part.transpose(0, 1)})
    return pile.result()[""].transpose(0, 1).contiguous()


def _output(mixture: Mixture, batch: Batch, whole: bool = False) -> Tensor:
    with without_autocast(mixture.noise.device):
        return batch[0].layout.restore(mixture.output(batch, whole))


# The checks of the members read values and take locks, so only the mixture is compiled. Unlike
# `torch.compiler.disable`, this decorator does not import the compiler until it is called.
@torch._disable_dynamo
def _run_outside_the_graph(engine: Engine, call: Call) -> tuple[Mixture, list[Batch]]:
    batches: list[Batch] = []
    _for_each_batch(engine, call, batches.append)
    return engine.mixture, batches


def _for_each_batch(engine: Engine, call: Call, use: Callable[[Batch], None]) -> None:
    only = call.args[0] if len(call.args) == 1 and not call.kwargs else None
    with engine.running():
        if isinstance(only, Features):
            if only._models != _identity(engine):
                raise ValueError("These features come from other models or other heads. Call features() again.")
            for found in only._batches:
                use(found)
        elif is_stream(only):
            batch = None
            with borrowed_randomness():
                for batch in engine.reader(only, "data", keep_empty=True):
                    use(_run(engine, batch.call))
            if batch is None:
                raise ValueError("The data has no batches. If it is an iterator, it may have been used up.")
        else:
            use(_run(engine, call))


def _run(engine: Engine, call: Call) -> Batch:
    if not torch.is_grad_enabled():
        return engine.features(call)
    # An input that is itself a Parameter must keep its gradient.
    call = map_leaves(lambda leaf: leaf.view_as(leaf) if isinstance(leaf, torch.nn.Parameter) else leaf, call)
    with FrozenParameters():
        return engine.features(call)


def _identity(engine: Engine) -> tuple[str, ...]:
    return tuple(member.digest + member.head.layer.weight for member in engine.fitted.members)
