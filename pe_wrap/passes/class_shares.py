"""Moves the probabilities to other shares of the classes, given or estimated by EM (Saerens et al., 2002)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base import checks
from ..base.memory import joined
from ..base.precision import without_autocast
from ..data.labels import categories_of
from ..predictive.readout import Readout
from ..predictive.scaling import Calibration, ClassMix
from ..state.records import State
from .held_out import read_sample
from .runner import Runner, computing

_SMALLEST = 1e-9
"""What a share of 0 counts as, so that the class can come back."""
_ROUNDS = 500
_BAR = 3.0
"""The standard errors by which rows must be more novel than their classes explain, to be refused."""


def class_shares(state: State) -> Tensor:
    """Return the shares that the probabilities assume."""
    return _mix(state).assumed


def adapt_shares(runner: Runner, state: State, data: Any, shares: Any) -> State:
    """Move the probabilities to the `shares`, or to those of `data`."""
    mix = _mix(state)
    if (data is None) == (shares is None):
        raise TypeError("Pass either unlabelled rows to estimate the shares from, or shares=.")
    if data is None:
        return _moved(state, _checked(state, _in_order(runner, state, shares)))
    # The probabilities were calibrated, and novelty ranked, under the held-out rows' shares.
    return _moved(state, _estimated(runner, _moved(state, mix.held_out), data))


def _moved(state: State, shares: Tensor) -> State:
    """Change the bias by the log of the new shares over the assumed ones."""
    task, mix, calibration = state.fitted.task, _mix(state), state.applied
    new = shares.clamp(_SMALLEST, 1 - _SMALLEST)
    step = new.logit() - mix.assumed.logit() if _is_multilabel(state) else new.log() - mix.assumed.log()
    step = step.diff() if task.name == "binary" else step
    return replace(state, calibration=replace(_biased(calibration, step), classes=mix._replace(assumed=new)))


def _biased(calibration: Calibration, step: Tensor) -> Calibration:
    """Add to the bias, and to that of a member that answers some rows alone."""
    bias, rule = calibration.scaling.bias, calibration.early_exit
    scaling = replace(calibration.scaling, bias=step if bias is None else bias + step)
    rule = rule and rule._replace(calibration=_biased(rule.calibration, step))
    return replace(calibration, scaling=scaling, early_exit=rule)


def _is_multilabel(state: State) -> bool:
    return state.fitted.task.name == "multilabel"


def _mix(state: State) -> ClassMix:
    if not state.fitted.task.discrete:
        raise ValueError("Shares are those of classes or labels, and a regression has none. Use adapt.")
    if state.fitted.task.has_vocabulary:
        raise ValueError(
            'The shares of a vocabulary\'s classes are not kept. Call calibrate on new rows, or use structure="diag".'
        )
    if state.applied.classes is None:
        raise RuntimeError(
            "The shares that the probabilities assume are those of labelled held-out rows, which this ensemble has not "
            "seen or, if it was saved by an earlier release, has not kept. Call calibrate(val_data)."
        )
    if not state.applied.recipe.class_bias:
        raise RuntimeError(
            "With class_bias=False the probabilities were not fitted to the held-out rows' shares, so those that they "
            "assume are unknown. Call calibrate(val_data) without it, and then adapt_shares with those of real use."
        )
    return state.applied.classes


def _in_order(runner: Runner, state: State, shares: Any) -> Any:
    """Arrange a Series or a mapping by its keys, which are the classes' numbers or their names."""
    if not hasattr(shares, "keys"):
        return shares
    keys, values = list(shares.keys()), [value for _, value in shares.items()]
    known = runner.expected(state).labels
    columns = {name: number for names in state.options.columns.targets for number, name in enumerate(names)}
    numbers = columns or categories_of(shares.keys(), known) or known
    places = [numbers.get(str(key), key) for key in keys]
    if set(places) != set(range(len(keys))):
        raise ValueError(
            f"The keys of shares must name each class once, by its number or by a name that the ensemble knows; got "
            f"{checks.brief(keys)}. Or pass a list in the order of the columns of probs."
        )
    return [values[places.index(place)] for place in range(len(keys))]


def _checked(state: State, shares: Any) -> Tensor:
    found, count, separate = checks.numbers("shares", shares), len(_mix(state).assumed), _is_multilabel(state)
    if found.shape != (count,):
        raise ValueError(f"shares needs one entry for each of the {count} columns of probs; got {tuple(found.shape)}.")
    if not (found.isfinite().all() and (found >= 0).all() and ((found <= 1).all() if separate else found.sum() > 0)):
        rule = "lie between 0 and 1, as each label's own rate" if separate else "be finite, not negative and not all 0"
        raise ValueError(f"shares must {rule}; got {checks.brief(found.tolist())}.")
    return found if separate else found / found.sum()


def _estimated(runner: Runner, state: State, data: Any) -> Tensor:
    mix, separate = _mix(state), _is_multilabel(state)
    if not mix.rows.any():
        raise RuntimeError(
            "Novelty was last ranked on rows without labels, so it cannot tell whether only the shares have changed. "
            "Call calibrate(val_data) with labels, or pass shares= if you know them."
        )
    sample = read_sample(runner, state, data, "data")
    with computing(), without_autocast(runner.device):
        readout = Readout(sample.gaussians, state.weights, state.applied)
        fields = joined(readout.summarise(moments) for _, moments in readout.chunks_of(sample.moments))
    probs, novelty = fields["probs"].cpu().double(), fields["novelty"].cpu().double()
    # A label is a pair of classes. The last axis holds the classes that exclude each other.
    probs, assumed = (torch.stack([1 - t, t], dim=-1) if separate else t[..., None, :] for t in (probs, mix.assumed))
    likelihoods, found, classes = probs / assumed, assumed, assumed.shape[-1]
    for _ in range(_ROUNDS):
        totals = found * torch.einsum("bgc,bg->gc", likelihoods, 1 / torch.einsum("bgc,gc->bg", likelihoods, found))
        before, found = found, (totals + 1) / (len(probs) + classes)  # The prior is worth one row a class.
        if (found - before).abs().max() < 1e-6:
            break
    shares = found[:, 1] if separate else found[0]

    expected, noise = _usual_novelty(mix, shares, separate)
    # A rank has the variance 1/12. The positions of one example are not independent.
    error = ((noise + 1 / (len(sample.lengths) or len(probs))) / 12) ** 0.5
    if (mean := float(novelty.mean())) > expected + max(_BAR * error, 0.03):
        raise ValueError(
            f"These rows have a mean novelty of {mean:.2f}, where a change of the classes' shares alone would give "
            f"about {expected:.2f}. So the inputs have shifted too, and an estimate of the shares would do harm. Label "
            "some rows and call adapt, or pass shares= if you know them."
        )
    return shares


def _usual_novelty(mix: ClassMix, shares: Tensor, separate: bool) -> tuple[float, float]:
    """Return the mean rank of held-out rows mixed in these shares, and its variance over that of one rank."""
    rows = mix.rows.clamp(min=1)
    if not separate:
        return float(shares @ mix.novelty), float((shares.square() / rows).sum())
    # All rows have the mean rank ½, and each label's change is taken to add its own effect.
    weights = (shares - mix.held_out) / (1 - mix.held_out)
    noise = (weights.square() * (1 - mix.held_out) / rows).sum() + mix.held_out.sum() / rows.sum()
    return 0.5 + float(weights @ (mix.novelty - 0.5)), float(noise)
