"""Chooses the rule of early exit from held-out rows: the member to run first, and the examples to send on."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.checks import warn
from ..base.memory import joined
from ..base.rows import Rows
from ..novelty.curves import rank_curve
from ..novelty.ranks import MIN_EXAMPLES
from ..predictive import calibration
from ..predictive.cascade import Gate, stretched
from ..predictive.counting import recounted
from ..predictive.gaussians import Moments
from ..predictive.readout import Readout
from ..predictive.scaling import Calibration, EarlyExit, Scaling
from ..state.records import State
from ..tasks import Task
from ..tasks.base import Fields
from .batch import Seen
from .cross_fitting import Fold
from .processes import Processes
from .reservoir import Reservoir
from .runner import Runner

_SLACKS = 0.01, 0.015
"""The shares of the two `_losses` that the rule may cost. A regression's have no zero, so these are nats a target."""
_DOUBTFUL = [step / 40 for step in range(4, 40)]
"""The shares of the examples that may go on for their doubt. Half as many go on for their oddness."""
_WORTHWHILE = 0.85
"""The largest share of the passes for which the rule is kept."""


class _Batch(NamedTuple):
    """Held-out examples, a calibrated state that has not learnt from them, and its answers with their `_losses`."""

    state: State
    seen: Seen
    answers: Fields
    losses: Tensor


def can_skip(state: State) -> bool:
    """Tell whether there are several members, each with a pass of its own."""
    return len(state.active) > 1 and not state.options.backbone and state.options.member_axis is None


def with_early_exit(runner: Runner, state: State, folds: Sequence[Fold]) -> State:
    """Add the cheapest rule to a state that has just been calibrated on these `folds`, or warn that none pays."""
    batches = []
    for fold in folds:
        own = replace(fold.state.weighted(state.weights), calibration=state.calibration)
        for seen in (seen.without_uncounted() for seen in fold.held_out if len(seen.rows)):
            answers = _answers(runner.readout(own), seen.of_members(state.active))
            batches.append(_Batch(own, seen, answers, _losses(state.fitted.task, answers, answers)))
    if (count := sum(len(batch.seen.counted) for batch in batches)) < MIN_EXAMPLES:
        return stays_off(state, f"it needs {MIN_EXAMPLES} held-out examples whose features fit in memory; got {count}")
    sizes = {index: sum(map(Tensor.numel, runner.of(state)[index].model.parameters())) for index in state.active}
    rules = (_rule(runner, state, batches, index, size / sum(sizes.values())) for index, size in sizes.items())
    rule = min(rules, key=lambda rule: rule.share)
    if rule.share > _WORTHWHILE:
        return stays_off(state, f"keeping the NLL within {_SLACKS[0]:.0%} takes {rule.share:.0%} of the passes")
    return _ranked(runner, state, batches, rule)


def stays_off(state: State, reason: str) -> State:
    """Say why a state gets no rule."""
    warn(f"Early exit stays off: {reason}. Every member runs on every row.")
    return state


def _rule(runner: Runner, state: State, batches: Sequence[_Batch], member: int, cost: float) -> EarlyExit:
    """Return the cheapest rule that starts with a member, whose pass is this `cost` of all members' passes."""
    task, own = state.fitted.task, _calibrated_alone(runner, state, batches, member)
    readouts = {fold: runner.readout(fold.alone(member, own)) for fold in {batch.state for batch in batches}}
    gates, excesses = [], []
    for fold, seen, whole, losses in batches:
        seen = seen.of_members([member])
        gates.append(Gate.of(task, seen.features[0], readouts[fold](seen.features)))
        excess = _losses(task, _answers(readouts[fold], seen), whole) - losses
        excesses.append(excess.new_zeros(len(seen.counted), 2).index_add_(0, seen.counted.nonzero()[:, 0], excess))
    gate, excess = Gate(*(torch.cat(column).cpu() for column in zip(*gates, strict=True))), torch.cat(excesses)
    totals = sum(batch.losses.sum(0) if task.discrete else int(batch.answers["known"].sum()) for batch in batches)
    allowed = excess.new_tensor(_SLACKS) * totals
    for share in _DOUBTFUL:
        limits = _limit(gate.doubt, share), _limit(gate.oddness, share / 2)
        on = gate.sends_on(limits)
        if (excess[~on].sum(0) <= allowed).all():
            break
    else:
        on = torch.ones_like(on)
    assert own.novelty is not None
    return EarlyExit(member, own, limits, cost + (1 - cost) * float(on.double().mean()), own.novelty.rank)


def _calibrated_alone(runner: Runner, state: State, batches: Sequence[_Batch], member: int) -> Calibration:
    """Calibrate a member on its own. An adapted head was fitted under the mixture's bias, and keeps that."""
    whole, folds = state.applied, dict.fromkeys(batch.state for batch in batches)
    reservoirs = {
        fold: Reservoir(fold.alone(member).gaussians(runner.device, whole.prior_factor), 0, 1 / len(folds))
        for fold in folds
    }
    for batch in batches:
        reservoirs[batch.state].add(batch.seen.of_members([member]))
    samples = [sample for reservoir in reservoirs.values() if (sample := reservoir.merged(Processes()))]
    kept = state.fitted.adaptation and Scaling(0.0, whole.scaling.own_temperature(member), whole.scaling.bias)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The mixture's calibration has said it.
        own = calibration.calibrate(
            samples, None, torch.ones(1), whole.recipe, state.alone(member).applied, pooled=False, kept=kept
        )
    # A prediction has one shape of errors for all its rows.
    noise = own.noise and whole.noise and replace(own.noise, tails=whole.noise.tails)
    return replace(own, noise=noise, rivals=None, classes=None, reference=None)


def _answers(readout: Readout, seen: Seen) -> Fields:
    """Return the fields of the rows that count, with their "nll" and which of their targets are "known"."""

    def of(rows: Rows, moments: Moments) -> Fields:
        assert seen.targets is not None
        draws, targets = readout.draws(moments), seen.targets[rows].to(moments.mean)
        nll = readout.task.nll(draws, readout.weights, targets).sum(1)
        return readout.task.summarise(draws, readout.weights) | {"nll": nll, "known": ~targets.isnan()}

    return joined(readout.each_chunk(of, seen.features, seen.rows))


def _losses(task: Task, own: Fields, whole: Fields) -> Tensor:
    """Return (rows, 2): the NLL of the real targets, and that to expect of targets drawn from the `whole` mixture.

    The first alone is too noisy to choose by, since a few confident mistakes make up most of it. The second is steady,
    but overstates what the rule costs, since it takes the mixture's own errors for the truth.
    """
    known = own["known"]
    if task.discrete:
        probs, truth = (fields["probs"][:, -known.shape[1] :].cpu().double() for fields in (own, whole))
        terms = -truth * probs.clamp(min=1e-30).log()
        terms = terms if task.coupled else terms - (1 - truth) * (1 - probs).clamp(min=1e-7).log()
    else:
        squares = whole["total"] + (whole["mean"] - own["mean"]).square()
        terms = (squares / own["total"] + own["total"].log()).cpu().double() / 2
    return torch.stack([own["nll"].cpu().double(), (terms * known.cpu()).sum(1)], dim=1)


def _limit(values: Tensor, share: float) -> float:
    """Return what this share of the values exceed. It lies clear of them, or rounding could carry copies across."""
    value = float(values.double().nanquantile(1 - share))
    return value + 1e-3 * abs(value) + 1e-7


def _ranked(runner: Runner, state: State, batches: Sequence[_Batch], rule: EarlyExit) -> State:
    """Rank novelty among the answers that the rule gives, and count those answers for a monitor."""

    def served(rule: EarlyExit) -> list[tuple[Seen, Fields]]:
        applied = replace(state.applied, early_exit=rule)
        readouts = {fold: runner.readout(replace(fold, calibration=applied)) for fold in {b.state for b in batches}}
        return [(seen, readouts[fold](seen.of_members(state.active).features)) for fold, seen, *_ in batches]

    answers = served(rule)
    scores = torch.cat([fields["novelty_score"].flatten().cpu()[seen.rows] for seen, fields in answers])
    rule = rule._replace(rank=rank_curve(scores[scores.isfinite()].double()))
    if state.first_head.position_axes > 1:
        ranks = torch.cat([fields["example_novelty"] for _, fields in answers]).cpu().double()
        rule = rule._replace(example_rank=rank_curve(stretched(ranks[ranks.isfinite()])))
    parts: Any = [(fields, seen.features[0].layout, seen.rows, seen.targets) for seen, fields in served(rule)]
    assert state.applied.reference is not None
    reference = recounted(state.fitted.task, state.applied.reference, parts)
    return replace(state, calibration=replace(state.applied, early_exit=rule, reference=reference))
