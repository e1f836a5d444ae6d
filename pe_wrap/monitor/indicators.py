"""Marks: yes-or-no facts about a row, such as that a column lies above a cut, and how often ordinary rows have them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..novelty.ranks import EPISTEMIC
from ..predictive.reference import LEVELS, OF_THE_FIT, SERVED, Reference, Tally, surprises
from ..state.records import State
from .e_process import Bets, upper_bound

KINDS = {"novelty": OF_THE_FIT, "predictions": ("outputs", "classes"), "columns": ("columns",), "loss": ("loss",)}
"""The kinds of statistic behind each thing that is watched."""
_SHARES = {"novelty": 2.0, "predictions": 1.0, "columns": 1.0, "loss": 1.0}
_ALLOWANCE = 0.25
"""Where held-out rows also shaped a statistic, it is assumed that they understate a rate by less than this."""
_MAY_BE_NAN = ("columns", "outputs")
_GROUPS, _SINGLE, _PERIOD = 512, 256, 1024


class Mark(NamedTuple):
    """What a mark says of a row."""

    kind: str
    statistic: int
    cut: float
    """The statistic lies above it. If this is NaN, the statistic is NaN."""
    ordinary: float
    """The share of held-out rows that had it."""


class ClassGroups:
    """Single classes, and random halves of them: together, many small changes of shares are one large change."""

    def __init__(self, counts: Tensor) -> None:
        classes = self._classes = len(counts)
        self.single = np.sort(counts.argsort(descending=True, stable=True)[:_SINGLE].numpy())
        self.exhaustive = 2 ** (classes - 1) <= _GROUPS
        if self.exhaustive:
            halves = np.arange(1, 2 ** (classes - 1))[:, None] >> np.arange(classes) & 1 > 0
        else:  # RandomState's stream is frozen, so a stored monitor finds the same groups again.
            halves = np.random.RandomState(0).rand(_GROUPS, min(classes, _PERIOD)) < 0.5
        self._halves = halves[(halves.sum(1) > 1) & (halves.sum(1) < classes - 1)].T.copy()
        present = counts.nonzero()[:, 0].numpy()
        above = torch.from_numpy(counts.numpy()[present] @ self.of(present))[:, None]
        self.tally = Tally(torch.full_like(above, 0.5), above, 0 * above[:, 0], counts.sum())

    def of(self, classes: np.ndarray) -> np.ndarray:
        """Return (rows, groups): which hold each row's class."""
        return np.hstack([classes[:, None] == self.single, self._halves[classes % _PERIOD]])

    def members(self, group: int, inside: bool) -> list[int]:
        """Return the classes in a group, or those outside it."""
        classes = np.arange(self._classes)
        half = group - len(self.single)
        held = classes == self.single[group] if half < 0 else self._halves[classes % _PERIOD, half]
        return classes[held == inside].tolist()


class Marks:
    """Those of some kinds, in one list. A column or an output also has the mark of being NaN."""

    def __init__(self, state: State, watch: Sequence[str], own: Sequence[str]) -> None:
        """Make the marks of `own`, which are some of the things in `watch`."""
        reference = self.reference = reference_of(state)
        self.groups = None if reference.classes is None else ClassGroups(reference.classes)
        tallies = {**reference.tallies, **({"classes": self.groups.tally} if self.groups else {})}
        self._cuts: dict[str, np.ndarray] = {}
        self.marks: list[Mark] = []
        self._parts: list[tuple[np.ndarray, ...]] = []
        for name in own:
            kinds = [kind for kind in KINDS[name] if kind in tallies]
            share = _SHARES[name] / sum(_SHARES[other] for other in watch) / len(kinds)
            for kind in kinds:
                falls = name != "loss" and (name != "novelty" or "predictions" in watch)
                self._add(
                    kind, tallies[kind], share, falls, _allowances(state, reference, kind, len(tallies[kind].cuts))
                )

    def of(self, values: Mapping[str, Tensor]) -> np.ndarray:
        """Map each kind's (rows, S) statistics to (rows, M)."""
        found = []
        for kind, cuts in self._cuts.items():
            # Before format version 4, the tally of the peaks lacked the means that follow them.
            own = values[kind][:, : len(cuts)].cpu().double().numpy()
            if kind == "classes" and self.groups:
                found.append(self.groups.of(own[:, 0].astype(int)))
                continue
            found.append((own[:, :, None] > cuts).reshape(len(own), cuts.size))
            found += [np.isnan(own)] if kind in _MAY_BE_NAN else []
        return np.hstack(found)

    def bets(self, false_alarm: float) -> Bets:
        """Spend half of `false_alarm` on the bets, and a quarter each on the held-out and the stream's own bounds."""
        hits, rows, weights, risks, allowances = (np.hstack(part) for part in zip(*self._parts, strict=True))
        return Bets(upper_bound(hits, rows, risks * false_alarm / 4) + allowances, weights, false_alarm / 2)

    def _add(self, kind: str, tally: Tally, share: float, falls: bool, allowances: np.ndarray) -> None:
        cuts, above, rows = tally.cuts.numpy(), tally.above.numpy(), float(tally.rows)
        self._cuts[kind] = cuts
        distinct = np.diff(cuts, prepend=-np.inf) > 0
        weights = np.array([1.0, falls])[:, None, None] * distinct / distinct.sum(1, keepdims=True)
        if kind in OF_THE_FIT:  # Foreign rows, the usual cause, show at the top.
            weights[0] *= np.where(above < 0.05 * rows, 20, 2)
        weights *= share / weights.sum() * (0.9 if kind in _MAY_BE_NAN else 1)
        hits = np.stack([above, rows - above])
        if cuts.shape[1] > 1:  # The rows chose these cuts, so the bound must hold at every count. The parts sum to 1.
            risks = weights.sum(2, keepdims=True) * (1 / (rows + 1) + 1 / ((hits + 1) * (hits + 2))) / 2
        else:  # Of many classes, the rows chose which are watched singly.
            risks = weights * (1 if self.reference.classes is None else min(1, _SINGLE / len(self.reference.classes)))
        self._extend(kind, cuts, hits, rows, weights, risks, allowances[:, :, None])
        if kind in _MAY_BE_NAN:
            hits = np.stack([tally.missing.numpy(), rows - tally.missing.numpy()])[:, :, None]
            weights = np.full_like(hits, 0.1 * share / hits.size)
            self._extend(kind, np.full_like(hits[0], np.nan), hits, rows, weights, weights, 0 * hits)

    def _extend(self, kind: str, cuts: np.ndarray, hits: np.ndarray, rows: float, *others: np.ndarray) -> None:
        self.marks += [Mark(kind, at[0], float(cut), hits[0][at] / rows) for at, cut in np.ndenumerate(cuts)]
        self._parts.append(tuple(part.reshape(2, -1) for part in np.broadcast_arrays(hits, rows, *others)))


def reference_of(state: State) -> Reference:
    """Return the calibration's, or what the curves of novelty in a file before format version 3 tell of one."""
    novelty, fit = state.applied.novelty, state.fitted
    if state.applied.reference is not None:
        return state.applied.reference
    assert novelty is not None
    whole = novelty.examples is None
    shaped = fit.cross_fitted or not whole or not state.weights.allclose(state.weights[:1])
    ranks = novelty.rank if novelty.examples is None else novelty.examples.rank
    signals = [-(-signal.surprise[1, :-1]).expm1() for signal in novelty.signals]
    return Reference({"novelty": _at_knots([ranks[1, :-1]]), "signals": _at_knots(signals)}, OF_THE_FIT * shaped)


def _at_knots(curves: Sequence[Tensor]) -> Tally:
    """Each curve has the rank (1 + rows below) / (1 + rows) at some held-out rows. Ties count as lying above."""
    ranks = torch.stack([own[(own - own.new_tensor(LEVELS)[:, None]).abs().argmin(1)] for own in curves])
    rows = (1 / curves[0][0]).round() - 1
    return Tally(surprises(ranks) + 0.01, rows - (ranks * (rows + 1)).round(), 0 * ranks[:, 0], rows)


def _allowances(state: State, reference: Reference, kind: str, count: int) -> np.ndarray:
    """Return (2, S): what to add to the held-out rows' bounds. 1 leaves only the stream's own."""
    assert state.applied.novelty is not None
    found = np.full((2, count), _ALLOWANCE if kind in reference.shaped else 0.0)
    # The positions of one example are not independent rows.
    dependent = state.first_head.position_axes > 1 and kind not in ("novelty", "peaks")
    if kind in reference.shaped:
        found[1] = 1 if kind in OF_THE_FIT else found[1]  # A fit finds the rows that it has learnt from less novel.
    elif dependent or kind == "novelty":  # The held-out rows chose how the signals are joined,
        found[:] = 1
    elif kind == "signals":  # and how wide the posterior is for this one.
        found[:, [signal.name for signal in state.applied.novelty.signals].index(EPISTEMIC)] = 1
    elif kind == "loss":  # They chose the bias too.
        found[:, SERVED:] = 1
    return found
