"""The lowest threshold on a score whose error rate is certified, by Learn then Test (Angelopoulos et al., 2021).

From strict thresholds to generous ones, an exact binomial test asks whether the rows that are answered have fewer
mistakes than `max_error` would give. Runs of tests start at a few places, each with a share of the risk. A run ends at
its first failure, or hands its share on to the next start (Wiens, 2003). So it can pass a bad threshold only by passing
the first bad one in its way, and each share is risked once.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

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
    """Return the lowest threshold that is certified for all rows, and for each group of their indices."""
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
