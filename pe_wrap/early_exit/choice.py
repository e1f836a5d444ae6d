"""Chooses the rule of early exit from held-out rows: the member to run first, and the examples to send on.

Each member is calibrated alone and tried as the first. The most doubtful examples go on, and so do the oddest, in the
smallest share that keeps both losses within their slacks. The member whose rule takes the fewest passes wins, where a
pass counts by its model's number of weights and not by its time.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.checks import brief, warn
from ..base.fields import Fields
from ..base.nested import common_length, take_rows
from ..base.settings import computing
from ..base.table import FeatureTable, MemberFeatures
from ..calibration.calibrate import Answers, calibrate
from ..calibration.predictive import Predictive
from ..calibration.records import Calibration, Scaling
from ..data.calls import Call
from ..extract.models import Models
from ..laplace import Likelihood
from ..ood.curves import rank_curve
from ..ood.examples import MIN_EXAMPLES
from ..passes.folds import fold_set
from ..passes.held_out import HeldOut
from ..passes.state import State
from .cascade import EarlyExit, Gate, stretched

_SLACKS = 0.01, 0.015
"""The shares of the two `_losses` that the rule may cost. A regression's have no zero, so these are nats a target."""
_DOUBTFUL = [step / 40 for step in range(4, 40)]
"""The shares of the examples that may go on for their doubt. Half as many go on for their OOD score."""
_WORTHWHILE = 0.85
"""The largest share of the passes for which the rule is kept."""


class _Scored(NamedTuple):
    """A predictive's answers for the rows that count."""

    fields: Fields
    nll: Tensor
    known: Tensor
    """(rows, C): which targets there are."""


class _Batch(NamedTuple):
    """Held-out examples, a calibrated state that has not learnt from them, and its answers with their `_losses`."""

    state: State
    table: FeatureTable
    answers: _Scored
    losses: Tensor


def can_skip(state: State) -> bool:
    """Tell whether there are several members, each with a pass of its own."""
    return len(state.active) > 1 and not state.options.backbone and state.options.member_axis is None


def check_exit(held_out: HeldOut) -> None:
    """Refuse rows or models that cannot have a rule. It runs the models, so it keeps the caller's autocast."""
    state, call = held_out.state, held_out.reading.call
    if not state.fitted.likelihood.dense:
        raise ValueError("Early exit does not support a head with a vocabulary. Calibrate without early_exit.")
    if held_out.answers.targets is None:
        raise ValueError("Early exit is chosen by its cost in NLL, and val_data has no targets. Pass labelled rows.")
    with held_out.models.processes.together():
        if call is not None and can_skip(state):
            _check_rows(held_out.models, state, call)


def choose_exit(held_out: HeldOut, wanted: bool) -> HeldOut:
    """Add the cheapest rule if one is `wanted`, or warn that none pays. The folds must have kept their tables."""
    models, state, reading = held_out.models, held_out.state, held_out.reading
    likelihood = state.fitted.likelihood
    if not wanted:
        if held_out.answers.targets is None and held_out.earlier.section(EarlyExit):
            warn("Rows without targets cannot choose an early exit, so it is now off and the whole mixture answers.")
        return held_out
    if not can_skip(state):
        return _stays_off(
            held_out, "there is little to skip, with one member or members that share a backbone or module"
        )

    batches = []
    for fold in reading.folds:
        own = fold.state.weighted(state.weights).with_calibration(state.calibration)
        for table in (table.of_examples(table.examples) for table in fold.rows.tables if len(table.rows)):
            answers = _scored(own.predictive(models.device), table.of_members(state.active))
            batches.append(_Batch(own, table, answers, _losses(likelihood, answers, answers.fields)))
    if (count := sum(len(batch.table.counted) for batch in batches)) < MIN_EXAMPLES:
        return _stays_off(
            held_out, f"it needs {MIN_EXAMPLES} held-out examples whose features fit in memory; got {count}"
        )
    sizes = {
        i: sum(map(Tensor.numel, models.sources[state.members[i].source].model.parameters())) for i in state.active
    }
    rules = (_rule(state, batches, index, size / sum(sizes.values()), models.device) for index, size in sizes.items())
    rule = min(rules, key=lambda rule: rule.cost)
    if rule.cost > _WORTHWHILE:
        return _stays_off(held_out, f"keeping the NLL within {_SLACKS[0]:.0%} takes {rule.cost:.0%} of the passes")

    rule = _ranked(rule, _served(rule, batches, models.device))
    served = _served(rule, batches, models.device)
    return held_out._replace(answers=served, reading=reading._replace(shaped="mixture")).with_section(rule)


def _stays_off(held_out: HeldOut, reason: str) -> HeldOut:
    warn(f"Early exit stays off: {reason}. Every member runs on every row.")
    return held_out


def _rule(state: State, batches: Sequence[_Batch], member: int, cost: float, device: torch.device) -> EarlyExit:
    """Return the cheapest rule that starts with a member, whose pass is this `cost` of all members' passes."""
    likelihood, own = state.fitted.likelihood, _calibrated_alone(state, batches, member, device)
    predictives = {fold: fold.alone(member, own).predictive(device) for fold in {batch.state for batch in batches}}
    gates, excesses = [], []
    for fold, table, whole, losses in batches:
        table = table.of_members([member])
        gates.append(Gate.of(likelihood, table.members[0], predictives[fold](table)))
        excesses.append(table.totals(_losses(likelihood, _scored(predictives[fold], table), whole.fields) - losses))
    gate, excess = Gate(*(torch.cat(column).cpu() for column in zip(*gates, strict=True))), torch.cat(excesses)
    totals = sum(batch.losses.sum(0) if likelihood.discrete else int(batch.answers.known.sum()) for batch in batches)
    allowed = excess.new_tensor(_SLACKS) * totals
    for share in _DOUBTFUL:
        limits = _limit(gate.doubt, share), _limit(gate.score, share / 2)
        on = gate.sends_on(limits)
        if (excess[~on].sum(0) <= allowed).all():
            break
    else:
        on = torch.ones_like(on)
    assert own.detector is not None
    return EarlyExit(
        member=member,
        calibration=own,
        mixture_bias=state.applied.scaling.bias,
        limits=limits,
        cost=cost + (1 - cost) * float(on.double().mean()),
        rank=own.detector.rank,
    )


def _calibrated_alone(state: State, batches: Sequence[_Batch], member: int, device: torch.device) -> Calibration:
    """Calibrate a member on its own. A changed head was fitted under the mixture's bias, and keeps that."""
    whole, folds, sets = state.applied, dict.fromkeys(batch.state for batch in batches), []
    for fold in folds:
        tables = (batch.table.of_members([member]) for batch in batches if batch.state is fold)
        sets.append(fold_set(fold.alone(member).mixture(device, whole.prior_factor), tables, 0, 1 / len(folds)))
    kept = Scaling(0.0, whole.scaling.own_temperature(member), whole.scaling.bias) if state.has_changed_heads else None
    start = Calibration(state.fitted.noise, options=whole.options)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The mixture's calibration has said it.
        own = calibrate(list(filter(None, sets)), torch.ones(1), start, kept).calibration
    # A prediction has one shape of errors for all its rows.
    return replace(
        own, columns=0, noise=own.noise and whole.noise and replace(own.noise, df=whole.noise.df, warp=whole.noise.warp)
    )


def _scored(predictive: Predictive, table: FeatureTable) -> _Scored:
    assert table.targets is not None
    likelihood, fields, losses = predictive.likelihood, [], []
    for rows, moments in predictive.chunks(table, table.rows, signals=True):
        draws = predictive.draws(moments)
        fields.append(predictive.summarised(draws))
        losses.append(likelihood.nll(draws, predictive.weights, table.targets[rows].to(moments.mean)).sum(1))
    return _Scored(Fields.joined(fields), torch.cat(losses), ~table.targets[table.rows].isnan())


def _losses(likelihood: Likelihood, own: _Scored, whole: Fields) -> Tensor:
    """Return (rows, 2): the NLL of the real targets, and that to expect of targets drawn from the `whole` mixture.

    The first alone is too noisy to choose by, since a few confident mistakes make up most of it. The second is steady,
    but overstates what the rule costs, since it takes the mixture's own errors for the truth.
    """
    known, fields = own.known, own.fields
    if likelihood.discrete:
        probs, truth = (each.probs[:, -known.shape[1] :].cpu().double() for each in (fields, whole))
        terms = -truth * probs.clamp(min=1e-30).log()
        terms = terms if likelihood.coupled else terms - (1 - truth) * (1 - probs).clamp(min=1e-7).log()
    else:
        squares = whole.total + (whole.mean - fields.mean).square()
        terms = (squares / fields.total + fields.total.log()).cpu().double() / 2
    return torch.stack([own.nll.cpu().double(), (terms * known.cpu()).sum(1)], dim=1)


def _limit(values: Tensor, share: float) -> float:
    """Return what this share of the values exceed. It lies clear of them, or rounding could carry copies across."""
    value = float(values.double().nanquantile(1 - share))
    return value + 1e-3 * abs(value) + 1e-7


def _ranked(rule: EarlyExit, served: Answers) -> EarlyExit:
    """Rank novelty among the answers that the rule gives."""
    scores, ranks = served.rows.novelty_score.double(), served.examples.example_novelty
    rule = replace(rule, rank=rank_curve(scores[scores.isfinite()]))
    return (
        rule if ranks is None else replace(rule, example_rank=rank_curve(stretched(ranks[ranks.isfinite()].double())))
    )


def _served(rule: EarlyExit, batches: Sequence[_Batch], device: torch.device) -> Answers:
    """Return what the rule answers for the held-out rows."""
    predictives = {fold: fold.with_section(rule).predictive(device) for fold in {batch.state for batch in batches}}
    rows, examples, targets = [], [], []
    for fold, table, *_ in batches:
        assert table.targets is not None
        fields, counted = predictives[fold](table.of_members(fold.active)).map(Tensor.cpu), table.rows
        flat = Fields(
            novelty=fields.novelty.flatten(),
            novelty_score=fields.novelty_score.flatten(),
            signals=fields.signals.flatten(0, -2),
            logit_summary=fields.logit_summary.flatten(0, -2),
        )
        by_class = Fields(probs=fields.probs, labels=fields.labels, mean=fields.mean)
        by_class = by_class.map(partial(_as_rows, table))
        rows.append(flat.merged(by_class).map(itemgetter(counted)))
        examples.append(Fields(example_novelty=fields.example_novelty, peaks=fields.peaks))
        targets.append(table.targets[counted])
    count = sum(len(batch.table.counted) for batch in batches)
    order = torch.arange(sum(map(len, targets)))
    return Answers(Fields.joined(rows), torch.cat(targets), Fields.joined(examples), count, order)


def _as_rows(table: FeatureTable, field: Tensor) -> Tensor:
    """Undo `Layout.restore`."""
    if field.ndim == len(table.layout.positions):
        return field.flatten()
    return table.layout.rows(field, field.numel() // table.size)


def _check_rows(models: Models, state: State, call: Call) -> None:
    """Refuse inputs of which the members cannot be given a few rows, judged by one batch."""
    with computing(), models.running(state.spec):
        features_of = models.extractor(state.active, hooked=False)
        whole = features_of(call)
        count = whole.layout.positions[0]
        if state.first_head.sequence_first or common_length(call) != count:
            raise _refusal(f"the inputs and the output of {call.describe()} do not all have them on their first axis")
        # The first trial keeps the size, so inputs that point at other rows are caught before one points too far.
        for examples in (torch.arange(count) // 2 * 2, torch.arange(count)[-1:]):
            try:
                cut = features_of(take_rows(call, examples))
            except Exception as error:
                raise _refusal(f"on some of the rows of {call.describe()} a model raised {brief(error)}") from error
            if not _agree(cut.members, whole.of_examples(examples).members):
                raise _refusal("a model's output for a row depends on the other rows of its batch")


def _agree(cut: Sequence[MemberFeatures], whole: Sequence[MemberFeatures]) -> bool:
    """Compare the outputs up to rounding. Outputs of another length make the later members run the whole batch."""
    for own, other in zip(cut, whole, strict=True):
        if own.logits.shape == other.logits.shape:
            rounding = (
                16 * max(2**-10, torch.finfo(own.logits.dtype).eps) * other.logits.nan_to_num(0, 0, 0).abs().max()
            )
            if ((own.logits - other.logits).abs() > rounding).any():
                return False
    return True


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"Early exit gives later members only some examples of a batch, but {reason}. Calibrate without early_exit."
    )
