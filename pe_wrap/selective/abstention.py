"""Rules that say when to answer, with a certified rate of wrong answers."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..adapt.class_priors import ClassPriors
from ..base import checks
from ..base.nested import to_tensor
from ..data.schema import check_order
from ..passes.prediction import Prediction
from ..passes.state import parts_of, same_origin
from .verdicts import Shares, Verdicts, confidences, read_verdicts

if TYPE_CHECKING:
    from ..ensemble import ProbabilisticEnsemble

_BADLY = 3
"""A class is badly served if its error is clearly above so many times `max_error`, or halfway from that to 1."""


@dataclass(frozen=True)
class Rule:
    """Says which examples to answer.

    Call the result of `abstention` on a `Prediction`, and that of `certify` on scores. It returns one boolean for each
    example: a tensor for a prediction or a tensor, and otherwise a NumPy array. It refuses the predictions of any other
    ensemble, and those of its own after a change.
    """

    threshold: float
    """It answers where the confidence is at least this. NaN never is."""
    coverage: float
    """The share of the given examples that it answers."""
    max_error: float
    confidence: float
    best_error: float | None = None
    """If `max_error` could not be certified, about the lowest that can be. Such a rule answers nothing."""
    _takes_scores: bool = field(default=False, repr=False)
    _shares: Shares = field(default=None, repr=False)
    _origin: tuple[float, ...] = field(default=(), repr=False)

    def __call__(self, out: Any) -> Any:
        if isinstance(out, Prediction) == self._takes_scores:
            wanted = "certify takes scores" if self._takes_scores else "abstention takes the result of predict"
            raise TypeError(f"A rule from {wanted}; got {type(out).__name__}.")
        if isinstance(out, Prediction):
            if not same_origin(self._origin, out._origin or ()):
                raise ValueError(
                    "This prediction is of another ensemble, or of this one after a change such as adapt, so the "
                    "rule's guarantee does not hold for it. Call abstention again."
                )
            return confidences(out, self._shares) >= self.threshold
        answered = _scores("scores", out) >= self.threshold
        return torch.as_tensor(answered, device=out.device) if isinstance(out, Tensor) else answered


def abstention(
    pe: "ProbabilisticEnsemble",
    data: Any,
    *,
    max_error: float,
    confidence: float = 0.9,
    per_class: bool = False,
    groups: Any = None,
) -> Rule:
    """Return a rule that answers as many examples as it can while its error rate among them stays below `max_error`.

    The guarantee is for new examples that come as `data` came. If the target cannot be certified, a warning gives the
    lowest that can, and the rule answers nothing.

    Args:
        pe: A classifier. A sentence, an image or a multilabel row is answered as a whole, and is wrong if any of its
            labelled positions or labels is.
        data: Labelled examples that were used neither to train nor to calibrate. Others are refused.
        max_error: The highest error rate among the examples that are answered.
        confidence: The probability, over the draw of `data`, that the rule keeps to it.
        per_class: Also keep to it among the answered examples that truly have each class, such as the positives.
            Without this, a warning names a class whose error is far higher.
        groups: One id for each example, in their order. The guarantee then rests on the number of groups, and is for
            an example of a new group, with all groups counting the same.
    """
    models, state = parts_of(pe)
    likelihood, priors = state.fitted.likelihood, state.section(ClassPriors)
    _check_targets(max_error, confidence)
    if not likelihood.discrete:
        raise ValueError("abstention bounds a rate of wrong labels, and a regression has none. Use interval().")
    if not per_class:
        verdicts = read_verdicts(models, state, data, groups, shares=None)
        rule = _rule(verdicts._replace(classes={}), max_error, confidence)
        _warn_of_badly_served(verdicts, rule)
        return replace(rule, _origin=state.identity)
    # A rare class's mistakes look sure, since the common class is likelier from the start. Its share takes that out.
    shares = tuple(priors.assumed.tolist()) if priors and likelihood.name != "multilabel" else None
    verdicts, classes = read_verdicts(models, state, data, groups, shares), likelihood.columns(state.first_head.outputs)
    if absent := [number for number in range(classes) if number not in verdicts.classes]:
        checks.warn(
            f"data has no example of the classes {checks.brief(absent)}, so they get no guarantee of their own."
        )
    return replace(_rule(verdicts, max_error, confidence), _shares=shares, _origin=state.identity)


def certify(confidences: Any, wrong: Any, *, max_error: float, confidence: float = 0.9) -> Rule:
    """Return such a rule as `abstention` does, for scores and verdicts of your own. Call it on new scores.

    The examples must be independent, come as new ones will, and have had no part in making the score.

    Args:
        confidences: One score in [0, 1] for each example, higher where it is likelier to be right. Only their order
            matters, so they need not be calibrated. NaN is never answered.
        wrong: For each example, True or 1 if its answer was wrong, and False or 0 if it was right.
        max_error: The highest error rate among the examples that are answered.
        confidence: The probability, over the draw of the examples, that the rule keeps to it.
    """
    _check_targets(max_error, confidence)
    scores, verdicts = _scores("confidences", confidences), _column("wrong", wrong)
    if scores.shape != verdicts.shape or not scores.ndim or not len(scores):
        raise ValueError(
            "confidences and wrong need one entry for each of the same examples; "
            f"got {scores.size:,} and {verdicts.size:,}."
        )
    check_order(confidences, wrong)
    if len(others := verdicts[(verdicts != 0) & (verdicts != 1)]):
        raise ValueError(
            f"wrong must hold True or False, or 1 or 0; got {others[0]:g}. Judge every example, and count one that "
            "cannot be judged as wrong."
        )
    return replace(_rule(Verdicts(scores, verdicts == 1, {}), max_error, confidence), _takes_scores=True)


def _rule(verdicts: Verdicts, max_error: float, confidence: float) -> Rule:
    """Certify all examples together and those of each class, or warn of what is in reach."""
    scores, wrong, by_class, _ = verdicts.independent()
    lowest = partial(lowest_threshold, scores, wrong, list(by_class.values()), confidence=confidence)
    threshold = lowest(max_error)
    rule = Rule(threshold, float((verdicts.scores >= threshold).mean()), float(max_error), float(confidence))
    if threshold != NOTHING:
        return rule
    targets = sorted({float(f"{target:.2g}") for target in np.geomspace(max_error, 0.99, 100)})
    targets = [target for target in targets if max_error < target < 1]
    index = bisect_left(targets, True, key=lambda target: lowest(target) != NOTHING)
    best, whose, kind = [*targets, 1.0][index], "them", "examples" if verdicts.groups is None else "groups"
    if by_class:
        chances = {k: chances_at(scores[g], scores[g], wrong[g], max_error).min() for k, g in by_class.items()}
        hardest = max(chances, key=chances.__getitem__)
        wrong, whose = wrong[by_class[hardest]], f"the {len(by_class[hardest]):,} of class {hardest}"
    checks.warn(
        f"{len(scores):,} {kind} cannot certify max_error={max_error:g} at confidence={confidence:g}, so the rule "
        f"answers nothing: {wrong.mean():.1%} of {whose} are wrong. The lowest that they can certify is about "
        f"max_error={best:g}. More {kind} may lower that."
    )
    return replace(rule, best_error=best)


def _warn_of_badly_served(verdicts: Verdicts, rule: Rule) -> None:
    from scipy.stats import binom

    bar, found = min(_BADLY * rule.max_error, (1 + rule.max_error) / 2), []
    for number, examples in verdicts.classes.items():
        wrong = verdicts.wrong[examples[verdicts.scores[examples] >= rule.threshold]]
        if wrong.sum() > bar * len(wrong) and binom.sf(wrong.sum() - 1, len(wrong), bar) < 0.1 / len(verdicts.classes):
            found.append((wrong.mean(), f"{wrong.sum():,} of the {len(wrong):,} of class {number}"))
    if found:
        worst = ", and ".join(text for _, text in sorted(found, reverse=True)[:3])
        checks.warn(
            f"The rule keeps to max_error={rule.max_error:g} over all the examples that it answers, but among those, "
            f"{worst} are wrong. Pass per_class=True to keep to it for each class."
        )


def _check_targets(max_error: float, confidence: float) -> None:
    for name, value in (("max_error", max_error), ("confidence", confidence)):
        if checks.number(name, value, 0, 1) in (0, 1):
            raise ValueError(f"{name} must lie strictly between 0 and 1; got {value}.")


def _scores(name: str, given: Any) -> np.ndarray:
    scores = _column(name, given)
    if len(outside := scores[(scores < 0) | (scores > 1 + 1e-5)]):  # A sum of probabilities may be rounded above 1.
        raise ValueError(
            f"{name} must lie between 0 and 1; got {outside[0]:g}. Apply exp to log-probabilities, or a sigmoid to "
            "other scores."
        )
    return scores


def _column(name: str, given: Any) -> np.ndarray:
    """Return one number, or one for each example, in float64 and with NaN for those that are missing."""
    try:
        values = to_tensor(given).detach().cpu().double().numpy()
    except TypeError:
        raise TypeError(
            f"{name} must be a list, array, tensor or Series of numbers; got {checks.brief(given)}."
        ) from None
    if values.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} needs one number for each example; got shape {values.shape}.")
    return values[:, 0] if values.ndim == 2 else values


NOTHING = 2.0
"""The threshold that no score reaches."""
_RANKS = 5
"""The number of starts for scores on any scale."""
_DOUBTS = (1 / 16, 1 / 4, 1, 4)
"""The starts for calibrated scores, as 1 − threshold over `max_error`."""
_SPENT = 0.75
"""The share of the allowed risk that the tests use. The margin costs well under a point of coverage."""


class _Tests(NamedTuple):
    thresholds: np.ndarray
    chances: np.ndarray
    """Each one's p-value."""
    starts: np.ndarray


def lowest_threshold(
    scores: np.ndarray, wrong: np.ndarray, groups: list[np.ndarray], max_error: float, confidence: float
) -> float:
    """Return the lowest threshold that is certified for all rows, and for each group of their indices.

    This is Learn then Test (Angelopoulos et al., 2021). From strict thresholds to generous ones, an exact binomial test
    asks whether the rows that are answered have fewer mistakes than `max_error` would give. Runs of tests start at a
    few places, each with a share of the risk. A run ends at its first failure, or hands its share on to the next start
    (Wiens, 2003). So it can pass a bad threshold only by passing the first bad one in its way, and each share is risked
    once.
    """
    risk = _SPENT * (1 - confidence)
    tests = _of_groups(scores, wrong, groups, max_error) if groups else _by_rank(scores, wrong, max_error, risk)
    # A start may lie at the last test, and what it certifies is the step after it: the threshold 0.
    thresholds, chances = np.append(tests.thresholds, 0), np.append(tests.chances, tests.chances[-1])
    passed, held = np.zeros(len(chances), dtype=bool), 0.0
    for start, end in pairwise([*np.unique(tests.starts), len(chances) - 1]):
        held = risk * (tests.starts == start).mean() + (held if passed[start] else 0)
        passed[start + 1 : end + 1] = np.logical_and.accumulate(chances[start : end + 1] <= held)[1:]
    return float(thresholds[passed].min(initial=NOTHING))


def chances_at(thresholds: np.ndarray, scores: np.ndarray, wrong: np.ndarray, max_error: float) -> np.ndarray:
    """Return each threshold's p-value."""
    order = np.argsort(-scores)  # NaN comes last, where no threshold reaches it.
    return _chances(wrong[order], max_error)[np.searchsorted(-scores[order], -thresholds, side="right")]


def _chances(wrong: np.ndarray, max_error: float) -> np.ndarray:
    """Return for k = 0 ... n the chance of so few mistakes as the first k rows have, at a rate of `max_error`."""
    from scipy.stats import binom

    return binom.cdf(np.append(0, wrong.cumsum()), np.arange(len(wrong) + 1), max_error)


def _by_rank(scores: np.ndarray, wrong: np.ndarray, max_error: float, risk: float) -> _Tests:
    """Test the k surest rows for each k, and start at fixed ranks, so that the scores' scale does not matter.

    The first bad threshold after a start then depends on the rows. Its count of mistakes is binomial all the same,
    since the true error equals `max_error` at both ends of the good stretch before it. That needs scores without
    ties, so tied rows are tested one by one in a random order.
    """
    known = ~np.isnan(scores)
    scores, wrong = scores[known], wrong[known]
    # Sorting first makes that order the same however the rows were given.
    order = np.random.default_rng(wrong.sum()).permutation(np.lexsort((wrong, scores)))
    order = order[np.argsort(-scores[order], kind="stable")]
    ranked = np.append(NOTHING, scores[order])
    thresholds = np.where(np.diff(ranked, append=-1) < 0, ranked, NOTHING)
    fewest = math.ceil(math.log(risk / _RANKS) / math.log1p(-max_error))  # The rows that pass if none is wrong.
    starts = np.geomspace(fewest, max(len(order), fewest), _RANKS).round().clip(max=len(order)).astype(int)
    return _Tests(thresholds, _chances(wrong[order], max_error), starts)


def _of_groups(scores: np.ndarray, wrong: np.ndarray, groups: list[np.ndarray], max_error: float) -> _Tests:
    """Pass a threshold only if every group does. With starts at fixed scores, more groups add nothing to the risk."""
    starts = (1 - max_error * np.array(_DOUBTS)).clip(min=0)
    thresholds = np.union1d(scores[~np.isnan(scores)], starts)[::-1]
    chances = chances_at(thresholds, scores, wrong, max_error)
    for rows in groups:
        chances = np.maximum(chances, chances_at(thresholds, scores[rows], wrong[rows], max_error))
    return _Tests(thresholds, chances, np.searchsorted(-thresholds, -starts))
