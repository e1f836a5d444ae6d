"""Runs a fitted ensemble on the arguments of `predict`, `forward`, `features` or `sample`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch

from ..base import checks
from ..base.internals import outside_graphs
from ..base.memory import RowBuffer, RowBuffers, concatenated
from ..base.nested import map_leaves
from ..base.precision import without_autocast
from ..base.randomness import borrowed_randomness
from ..base.table import Members
from ..data.arguments import Argument, Kind
from ..data.calls import Call
from ..data.schema import index_of
from ..extract.borrowing import FrozenParameters
from ..extract.extractor import Extractor
from ..extract.hooks import ATTENTION_MASK
from ..predictive import sampling
from ..predictive.cascade import Cascade
from ..predictive.features import Features
from ..predictive.prediction import Prediction
from ..predictive.readout import Readout
from ..state.records import State
from .batch import with_table
from .runner import Runner
from .skipping import later_members


def predict(runner: Runner, state: State, call: Call) -> Prediction:
    """Return the mixture's predictions and uncertainties."""
    head, noise = state.first_head, state.applied.noise
    results = RowBuffers(head.batch_axis)

    def add(members: Members, unfinished: Call | None = None) -> None:
        count = math.prod(members[0].layout.positions[1:])
        if noise and noise.positions is not None and len(noise.positions) != count:
            checks.warn(
                f"The noise was calibrated for each of {len(noise.positions)} positions, and these outputs have "
                f"{count}, so they all get one common level. Calibrate on rows of this shape."
            )
        if unfinished is None:
            results.add(runner.readout(state)(members))
        else:
            others = partial(later_members, runner, state, unfinished, members[0])
            results.add(cast(Cascade, runner.readout(state)).skipping(members[0], others))
        if head.padding and head.padding.of_outputs and head.padding.input != ATTENTION_MASK:
            results.add({"_real": members[0].real_positions().to(runner.device)})  # The results do not show it.

    with torch.no_grad():
        index = _for_each_batch(runner, state, call, add, hooked=state.calibration is not None, finish=add)
    fields = results.result()
    if "_columns" in fields and len(fields["_columns"]) != len(fields["epistemic"]):  # Some batches were no table.
        del fields["_columns"]
    return Prediction(
        _fields=fields,
        _task=state.fitted.task.name,
        _weights=state.weights if len(state.active) == len(state.members) else state.weights[state.active],
        _axis=head.axis,
        _tails=noise.tails if noise else 0,
        _arranged=len(head.arranged),
        _batch_axis=head.batch_axis,
        _origin=state.identity,
        _target_form=tuple(runner.target_form(state)),
        _index=index if index is not None and len(index) == fields["epistemic"].shape[head.batch_axis] else None,
    )


def forward(runner: Runner, state: State, call: Call) -> torch.Tensor:
    """Return log-probabilities, logits or means that are differentiable in the inputs and in nothing else."""
    if torch.compiler.is_compiling():
        readout, batches = _run_outside_the_graph(runner, state, call)
        return concatenated([readout.output(members) for members in batches], state.first_head.batch_axis)
    results = RowBuffer(state.first_head.batch_axis)
    _for_each_batch(runner, state, call, lambda members: results.add(runner.readout(state).output(members)))
    return results.result()


def features(runner: Runner, state: State, call: Call) -> Features:
    """Run the models and keep what the heads saw."""
    with torch.no_grad():
        batches, index = _kept(runner, state, call, hooked=True, everyone=True)
    return Features(batches, *_identity(state), index)


def sample(runner: Runner, state: State, call: Call, n: int, generator: torch.Generator | None) -> torch.Tensor:
    """Return joint draws of the outputs."""
    n, batches, sizes = checks.integer("n", n, 1, sampling.MAX_DRAWS), list[Members](), list[int]()
    if state.exits_early:
        checks.warn(
            "A joint draw takes one member for all rows, so sample draws from the whole mixture, also for rows that "
            "predict answers with one member. Calibrate without early_exit to make the two agree."
        )

    def add(members: Members) -> None:
        batches.append([found.detached_from_inputs() for found in members])
        sizes.append(len(members[0].logits))
        sampling.check_size(n, sum(sizes), members[0].logits.shape[1])

    with torch.no_grad():
        _for_each_batch(runner, state, call, add)
        with without_autocast(runner.device):
            draws = sampling.sample(runner.readout(state), state.weights[state.active], batches, n, generator)
    results = RowBuffer(1 + state.first_head.batch_axis)
    for part, members in zip(draws.split(sizes, dim=1), batches, strict=True):
        positions, axis, arranged = members[0].layout
        part = part.unflatten(2, arranged or (-1,)).unflatten(1, positions)
        results.add(part[..., 0] if axis is None else part if axis == -1 else part.movedim(-1, axis + 1))
    return results.result()


def _kept(runner: Runner, state: State, call: Call, **options: Any) -> tuple[list[Members], Any]:
    batches: list[Members] = []

    def keep(members: Members) -> None:
        batches.append([found.detached_from_inputs() for found in members])

    return batches, _for_each_batch(runner, state, call, keep, **options)


@outside_graphs
def _run_outside_the_graph(runner: Runner, state: State, call: Call) -> tuple[Readout, list[Members]]:
    """The checks of the members read values and take locks, so only the readout is compiled."""
    batches, _ = _kept(runner, state, call)
    return runner.readout(state), batches


def _for_each_batch(
    runner: Runner,
    state: State,
    call: Call,
    use: Callable[[Members], None],
    hooked: bool = False,
    everyone: bool = False,
    finish: Callable[[Members, Call], None] | None = None,
) -> Any:
    """Show `use` what the members see of each batch. Return pandas' index of all the rows, if they have one.

    With early exit and a function to `finish` a batch, only the first member is run, and that function replaces `use`.
    """
    with runner.running(state, hooked, everyone) as features_of:
        reference, rule = state.applied.reference, finish and state.applied.early_exit
        features_of = runner.plans((rule.member,)) if rule else features_of
        keeps_table = hooked and (everyone or bool(reference and reference.table))

        def run(own: Call) -> None:
            members = _run(features_of, own)
            members = with_table(members, own, integers=True) if keeps_table else members
            return finish(members, own) if rule and finish else use(members)

        only = call.args[0] if len(call.args) == 1 and not call.kwargs else None
        if isinstance(only, Features):
            _check_origin(state, only)
            for members in only._batches:
                first, *others = members if everyone else [members[index] for index in state.active]
                use([first.as_first_of(members), *others])
            return only._index
        direct = only is None or isinstance(only, torch.Tensor)
        argument = Argument(Kind.CALL, call) if direct else runner.expected(state).argument(only, direct=True)
        if argument.kind is Kind.CALL:
            call = runner.prepared(state, argument.value)
            # A sequence's tokens may be meant as rows, so it is never taken for a single example.
            whole = state.first_head.position_axes != 2
            run(state.fitted.form.with_batch_axis(call) if whole else call)
            return index_of(call)
        indexes = []
        with borrowed_randomness():
            for batch in runner.batches(state, argument, "data", keep_empty=True):
                run(batch.call)
                indexes.append(batch.row_index)
        if not indexes:
            raise ValueError("The data has no batches. If it is an iterator, it may have been used up.")
        return argument.row_index if any(index is None for index in indexes) else indexes[0].append(indexes[1:])


def _run(features_of: Extractor, call: Call) -> Members:
    if not torch.is_grad_enabled():
        return features_of(call)
    # An input that is itself a Parameter must keep its gradient.
    call = map_leaves(lambda leaf: leaf.view_as(leaf) if isinstance(leaf, torch.nn.Parameter) else leaf, call)
    with FrozenParameters():
        return features_of(call)


def _identity(state: State) -> tuple[tuple[str, ...], Any]:
    """Return which models and heads features come from, and how their outputs were read."""
    fits = [member.fitted for member in state.members]
    models = tuple(f.fingerprint.digest + f.head.parts[0].layer.weight + str(f.head.slot or "") for f in fits)
    return models, (state.options.variance, [[list(tap) for tap in fit.head.hooks] for fit in fits])


def _check_origin(state: State, given: Features) -> None:
    models, reading = _identity(state)
    # Features of format version 1 do not say how they were read.
    unsaid = given._reading is None and (given._batches[0][0].variance is None) == (state.options.variance is None)
    unsaid = unsaid and not any(reading[1])
    if given._models != models or not (unsaid or given._reading == reading):
        raise ValueError(
            "These features come from other models, other heads or layers, or another variance=. Call features() again."
        )
