"""Moves the probabilities to other class priors, given or estimated by EM (Saerens et al., 2002)."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from torch import Tensor

from ..base import checks
from ..base.fields import Fields
from ..base.settings import computing, without_autocast
from ..calibration.diagnostics import by_class
from ..calibration.predictive import Predictive
from ..calibration.sets import CalibrationSet, label_counts
from ..data.targets import categories_of
from ..extract.models import Models
from ..passes.held_out import HeldOut, read_unlabelled
from ..passes.notes import listed
from ..passes.state import Section, State

_SMALLEST = 1e-9
"""What a share of 0 counts as, so that the class can come back."""
_ROUNDS = 500
_UNEVEN = 0.2
"""How far the training rows' shares must be from equal ones, summed over the classes, to be worth keeping."""
_BALANCED = 0.01
"""How far a class's count may be from the mean one, in rows that were balanced and then cleaned."""
_BAR = 3.0
"""The standard errors by which the rows' novelty must differ from what their classes explain, to be refused."""
_HARMLESS = 0.04
"""A further difference of the mean rank, since two sets of one kind are seldom drawn quite alike."""


@dataclass(frozen=True)
class ClassPriors(Section):
    """The shares of the columns of `probs`, and how novel each class's held-out rows were."""

    held_out: Annotated[Tensor, "columns"]
    """The mean probabilities on those rows."""
    assumed: Annotated[Tensor, "columns"]
    """The same, until `adapt_shares` moves them."""
    novelty: Annotated[Tensor, "columns ?"]
    """The mean `_ranks` of the rows with each class or label."""
    rows: Annotated[Tensor, "columns"]
    """How many independent rows those were: none, once rows without labels have set the ranks."""
    from_training: bool = False
    """Whether the assumed shares are the training rows', since the held-out rows were balanced by design."""

    @property
    def ratios(self) -> Tensor:
        """How many times as common each class is assumed to be as it was among the held-out rows."""
        return self.assumed / self.held_out

    def notes(self, state: State) -> Iterable[str]:
        if not self.assumed.equal(self.held_out):
            source = " as in training, since the held-out rows are balanced" if self.from_training else ""
            yield f"class shares {listed(self.assumed, '.2f')}{source}"


def fit_class_priors(held_out: HeldOut) -> HeldOut:
    """A class without a held-out row is taken to be as novel as the rest."""
    likelihood, (fields, targets, _, independent, _) = held_out.state.fitted.likelihood, held_out.answers
    if targets is None or not (likelihood.discrete and likelihood.dense):
        earlier = held_out.earlier.section(ClassPriors)  # Its classes' novelty was measured in other ranks.
        return held_out.with_section(earlier and replace(earlier, rows=0 * earlier.rows))
    targets = targets.double()
    targets = torch.cat([1 - targets, targets], dim=1) if likelihood.name == "binary" else targets.nan_to_num()
    probs, ranks, rows = fields.probs, _ranks(fields), targets.sum(0)
    sets = [fold.rows for fold in held_out.reading.folds]
    totals, count = probs.sum(0), len(probs)
    if held_out.labelled and held_out.labelled.row_weights is not None:  # A sample says little of a rare class.
        labels, count = label_counts(sets)
        totals = by_class(labels, count)
    # One imagined row for each class keeps those that the rows happen to lack from seeming impossible.
    shares = (totals + 1) / (count + (probs.shape[1] if likelihood.coupled else 2))
    novelty = (targets.T @ ranks + 1e-3 * ranks.mean(0)) / (rows[:, None] + 1e-3)
    return held_out.with_section(ClassPriors(shares, shares, novelty, rows * min(1, independent / len(ranks))))


def _ranks(fields: Fields) -> Tensor:
    """Return `novelty` and then each signal. A shift can raise some and lower others, and so leave their sum alone."""
    return torch.cat([fields.novelty[:, None], fields.signals], dim=1).cpu().double()


def keep_class_priors(held_out: HeldOut, moved: ClassPriors | None) -> HeldOut:
    """Move a new calibration to shares that had been `moved`, or from balanced held-out rows to the training rows'."""
    state = held_out.state
    if held_out.answers.targets is None or not (state.section(ClassPriors) and state.applied.options.class_bias):
        return held_out
    if moved and not moved.assumed.equal(moved.held_out):
        return held_out._replace(state=_moved(state, moved.assumed, moved.from_training))
    if (shares := _learnt_shares(held_out)) is None or _is_multilabel(state):
        return held_out
    counts = by_class(*label_counts([fold.rows for fold in held_out.reading.folds]))
    is_balanced = counts.min() >= 5 and (counts - counts.mean()).abs().max() <= max(1, _BALANCED * float(counts.mean()))
    if is_balanced and not state.applied.options.usual_shares and (shares - shares.mean()).abs().sum() > _UNEVEN:
        return held_out._replace(state=_moved(state, shares, from_training=True))
    return held_out


def _learnt_shares(held_out: HeldOut) -> Tensor | None:
    """Return the shares among the rows that the heads last learnt from, unless those are the held-out rows."""
    trained, earlier = held_out.state.fitted, held_out.earlier.section(ClassPriors)
    if held_out.state.has_changed_heads:
        return None if held_out.reading.shaped == "heads" or earlier is None else earlier.assumed
    if trained.label_counts is None or trained.cross_fitted:
        return None
    counts = by_class(trained.label_counts, trained.labelled_rows) + 1
    return counts / counts.sum()


def class_shares(state: State) -> Tensor:
    """Return the shares that the probabilities assume."""
    return _priors(state).assumed


def adapt_shares(models: Models, state: State, data: Any, shares: Any) -> State:
    """Move the probabilities to the `shares`, or to those of `data`."""
    priors = _priors(state)
    if (data is None) == (shares is None):
        raise TypeError("Pass either unlabelled rows to estimate the shares from, or shares=.")
    if data is None:
        return _moved(state, _checked(state, _in_order(models, state, shares)))
    # The probabilities were calibrated, and novelty ranked, under the held-out rows' shares.
    state, sample = read_unlabelled(models, state, data, "data")
    return _moved(state, _estimated(_moved(state, priors.held_out), sample, priors.assumed))


def _moved(state: State, shares: Tensor, from_training: bool = False) -> State:
    """Change the bias by the log of the new shares over the assumed ones."""
    likelihood, priors, calibration = state.fitted.likelihood, _priors(state), state.applied
    new = shares.clamp(_SMALLEST, 1 - _SMALLEST)
    step = new.logit() - priors.assumed.logit() if _is_multilabel(state) else new.log() - priors.assumed.log()
    if doubt := calibration.doubt:
        own = doubt.shares
        doubt = replace(
            doubt, shares=(own.logit() + step).sigmoid() if _is_multilabel(state) else (own.log() + step).softmax(0)
        )
    step = step.diff() if likelihood.name == "binary" else step
    moved = replace(state, calibration=replace(calibration, scaling=calibration.scaling.shifted(step), doubt=doubt))
    return moved.with_section(replace(priors, assumed=new, from_training=from_training))


def _is_multilabel(state: State) -> bool:
    return state.fitted.likelihood.name == "multilabel"


def _priors(state: State) -> ClassPriors:
    if not state.fitted.likelihood.discrete:
        raise ValueError("Shares are those of classes or labels, and a regression has none. Use adapt.")
    if not state.fitted.likelihood.dense:
        raise ValueError(
            'The shares of a vocabulary\'s classes are not kept. Call calibrate on new rows, or use structure="diag".'
        )
    if (priors := state.section(ClassPriors)) is None:
        raise RuntimeError(
            "The shares that the probabilities assume are those of labelled held-out rows, which this ensemble has not "
            "seen or, if it was saved by an earlier release, has not kept. Call calibrate(val_data)."
        )
    if not state.applied.options.class_bias:
        raise RuntimeError(
            "With class_bias=False the probabilities were not fitted to the held-out rows' shares, so those that they "
            "assume are unknown. Call calibrate(val_data) without it, and then adapt_shares with those of real use."
        )
    return priors


def _in_order(models: Models, state: State, shares: Any) -> Any:
    """Arrange a Series or a mapping by its keys, which are the classes' numbers or their names."""
    if not hasattr(shares, "keys"):
        return shares
    keys, values = list(shares.keys()), [value for _, value in shares.items()]
    known = models.adapter(state.spec).labels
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
    found, count, separate = checks.numbers("shares", shares), len(_priors(state).assumed), _is_multilabel(state)
    if found.shape != (count,):
        raise ValueError(f"shares needs one entry for each of the {count} columns of probs; got {tuple(found.shape)}.")
    if not (found.isfinite().all() and (found >= 0).all() and ((found <= 1).all() if separate else found.sum() > 0)):
        rule = "lie between 0 and 1, as each label's own rate" if separate else "be finite, not negative and not all 0"
        raise ValueError(f"shares must {rule}; got {checks.brief(found.tolist())}.")
    return found if separate else found / found.sum()


def _estimated(state: State, sample: CalibrationSet, present: Tensor) -> Tensor:
    """Estimate the shares, and stay the nearer to the `present` ones the less the rows speak against them."""
    priors, separate = _priors(state), _is_multilabel(state)
    if not priors.rows.any():
        raise RuntimeError(
            "Novelty was last ranked on rows without labels, so it cannot tell whether only the shares have changed. "
            "Call calibrate(val_data) with labels, or pass shares= if you know them."
        )
    with computing(), without_autocast(sample.mixture.like.device):
        predictive = Predictive(sample.mixture, state.weights, state.applied)
        fields = Fields.joined(predictive.summarise(moments) for _, moments in predictive.split(sample.moments))
    probs, means = fields.probs.cpu().double(), _ranks(fields).mean(0)[: priors.novelty.shape[1]]
    independent = len(sample.lengths) or len(probs)
    # A label is a pair of classes. The last axis holds the classes that exclude each other.
    probs, assumed, start = (
        torch.stack([1 - own, own], dim=-1) if separate else own[..., None, :]
        for own in (probs, priors.assumed, present)
    )
    likelihoods, classes = probs / assumed, assumed.shape[-1]

    def log_likelihood(shares: Tensor) -> Tensor:
        return torch.einsum("bgc,gc->bg", likelihoods, shares).log().sum(0)

    # Present shares that suit the rows worse than the held-out rows' own are no place to start from.
    found = start = torch.where((log_likelihood(start) > log_likelihood(assumed))[:, None], start, assumed)
    for _ in range(_ROUNDS):
        totals = found * torch.einsum("bgc,bg->gc", likelihoods, 1 / torch.einsum("bgc,gc->bg", likelihoods, found))
        # The prior is worth one row a class. A little of it is even, so that a class can come back from 0.
        before, found = found, (totals + 0.9 * classes * start + 0.1) / (len(probs) + classes)
        if (found - before).abs().max() < 1e-6:
            break
    # Without a change, twice the gain in log-likelihood is about χ² with a degree for each free share.
    gains = 2 * (log_likelihood(found) - log_likelihood(start)) * min(1, independent / len(probs))
    by_chance = classes - 1 + 2 * (2 * (classes - 1)) ** 0.5
    found = torch.lerp(start, found, (1 - (by_chance / gains.clamp(min=by_chance)).square())[:, None])
    shares = found[:, 1] if separate else found[0]

    expected, noise = _usual_novelty(priors, shares, separate)
    # A rank has the variance 1/12. The positions of one example are not independent.
    error = ((noise + 1 / independent) / 12) ** 0.5
    worst = int((means - expected).abs().argmax())
    if abs(means[worst] - expected[worst]) > _BAR * error + _HARMLESS:
        assert state.applied.detector is not None
        name = ("novelty", *state.applied.detector.names)[worst]
        raise ValueError(
            f"These rows have a mean {name} of {means[worst]:.2f}, where a change of the classes' shares alone would "
            f"give about {expected[worst]:.2f}. So the inputs have shifted too, and an estimate of the shares would do "
            "harm. Label some rows and call adapt, or pass shares= if you know them."
        )
    return shares


def _usual_novelty(priors: ClassPriors, shares: Tensor, separate: bool) -> tuple[Tensor, float]:
    """Return the mean ranks of held-out rows mixed in these shares, and their variance over that of one rank."""
    rows = priors.rows.clamp(min=1)
    if not separate:
        return shares @ priors.novelty, float((shares.square() / rows).sum())
    # All rows have the mean rank ½, and each label's change is taken to add its own effect.
    weights = (shares - priors.held_out) / (1 - priors.held_out)
    noise = (weights.square() * (1 - priors.held_out) / rows).sum() + priors.held_out.sum() / rows.sum()
    return 0.5 + weights @ (priors.novelty - 0.5), float(noise)
