"""Indicators: yes-or-no facts about a row, such as that a column lies above a cut, and their usual rates."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..adapt.class_priors import ClassPriors
from ..base.fields import Fields
from ..base.rows import Layout
from ..laplace import Likelihood
from ..ood.signals import EPISTEMIC
from ..passes.prediction import Prediction
from ..passes.state import Parts, State
from .e_process import EProcess, upper_bound
from .reference import OF_THE_FIT, SERVED, ExceedanceCounts, Reference, errors, losses, outputs, surprisals

KINDS = {"novelty": OF_THE_FIT, "predictions": ("outputs", "classes"), "columns": ("columns",), "loss": ("loss",)}
"""The kinds of statistic behind each thing that is watched."""
_STAKES = {"novelty": 2.0, "predictions": 1.0, "columns": 1.0, "loss": 1.0}
_ALLOWANCE = 0.25
"""Where held-out rows also shaped a statistic, it is assumed that they understate a rate by less than this."""
_MAY_BE_NAN, _NAN_SHARE = ("columns", "outputs"), 0.1
"""The kinds that also have the indicator of being NaN, and the share of their stake that goes to it."""
_TOP, _TOP_STAKE, _RISE_STAKE = 0.05, 20, 2
"""Foreign rows, the usual cause, show at the top of novelty's statistics. So a rise above a cut that so few rows pass,
and any other rise, get so many times the stake of a fall."""
_GROUPS, _SINGLE, _PERIOD = 512, 256, 1024
"""The most halves of the classes, the most single classes, and the number of classes after which halves repeat."""


class Indicator(NamedTuple):
    """What an indicator says of a row."""

    kind: str
    statistic: int
    cut: float
    """The statistic lies above it. If this is NaN, the statistic is NaN."""
    ordinary: float
    """The share of held-out rows that had it."""


class _Budget(NamedTuple):
    """What is known and allowed of some indicators. Each is (2, indicators): for a rise, and then for a fall."""

    hits: np.ndarray
    """How many held-out rows were on that side."""
    rows: np.ndarray
    stake: np.ndarray
    """The share of the e-process's first capital."""
    risk: np.ndarray
    """The share of the chance that a bound from the held-out rows is wrong."""
    allowance: np.ndarray
    """What is added to that bound."""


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
        self.counts = ExceedanceCounts(torch.full_like(above, 0.5), above, 0 * above[:, 0], counts.sum())

    def of(self, classes: np.ndarray) -> np.ndarray:
        """Return (rows, groups): which hold each row's class."""
        return np.hstack([classes[:, None] == self.single, self._halves[classes % _PERIOD]])

    def members(self, group: int, inside: bool) -> list[int]:
        """Return the classes in a group, or those outside it."""
        classes = np.arange(self._classes)
        half = group - len(self.single)
        held = classes == self.single[group] if half < 0 else self._halves[classes % _PERIOD, half]
        return classes[held == inside].tolist()


class Indicators:
    """Those of some kinds, in one list. A column or an output also has the indicator of being NaN."""

    def __init__(self, state: State, reference: Reference, watch: Sequence[str], own: Sequence[str]) -> None:
        """Make the indicators of `own`, which have a stake if they are among the things in `watch`."""
        self.reference = reference
        self.groups = None if reference.classes is None else ClassGroups(reference.classes)
        counts = {**reference.counts, **({"classes": self.groups.counts} if self.groups else {})}
        self.cuts: dict[str, np.ndarray] = {}
        self.indicators: list[Indicator] = []
        self._priors = state.section(ClassPriors)
        self._is_multilabel = state.fitted.likelihood.name == "multilabel"
        self._budgets: list[_Budget] = []
        for name in own:
            kinds = [kind for kind in KINDS[name] if kind in counts]
            share = (name in watch) * _STAKES[name] / sum(_STAKES[other] for other in watch) / len(kinds)
            for kind in kinds:
                if (
                    kind == "loss" and state.first_head.position_axes > 1
                ):  # An example's positions may all err together.
                    counts[kind] = counts[kind].as_if(min(counts[kind].rows, counts["novelty"].rows))
                falls = name != "loss" and (name != "novelty" or "predictions" in watch)
                self._add(kind, counts[kind], share, falls, _allowances(state, reference, kind, len(counts[kind].cuts)))
        self._budget = _Budget(*map(np.hstack, zip(*self._budgets, strict=True)))

    def of(self, values: Mapping[str, Tensor]) -> np.ndarray:
        """Map each kind's (rows, S) statistics to (rows, M)."""
        found = []
        for kind, cuts in self.cuts.items():
            own = values[kind][:, : len(cuts)].cpu().double().numpy()  # Only the first may have been counted.
            if kind == "classes" and self.groups:
                found.append(self.groups.of(own[:, 0].astype(int)))
                continue
            found.append((own[:, :, None] > cuts).reshape(len(own), cuts.size))
            found += [np.isnan(own)] if kind in _MAY_BE_NAN else []
        return np.hstack(found)

    def e_process(self, false_alarm: float) -> EProcess:
        """Spend half of `false_alarm` on the bets, and a quarter each on the held-out and the stream's own bounds."""
        return EProcess(self.bounds(false_alarm, ...), self._budget.stake, false_alarm / 2)

    def bounds(self, false_alarm: float, at: Any, taus: np.ndarray | int = 1) -> np.ndarray:
        """Bound the rates `at` some sides and indicators by the held-out rows, of which `taus` are worth one."""
        budget = _Budget(*(own[at] for own in self._budget))
        bounds = upper_bound(budget.hits / taus, budget.rows / taus, budget.risk * false_alarm / 4) + budget.allowance
        if self._priors and not self._priors.assumed.equal(self._priors.held_out):
            bounds = bounds + 1 if self._is_multilabel else _under_other_shares(bounds, self._priors)
        return bounds

    def _add(self, kind: str, counts: ExceedanceCounts, share: float, falls: bool, allowances: np.ndarray) -> None:
        """Spread a `share` of the stake evenly over a kind's statistics, and over each one's distinct cuts."""
        cuts, above, rows = counts.cuts.numpy(), counts.above.numpy(), float(counts.rows)
        self.cuts[kind] = cuts
        distinct = np.diff(cuts, prepend=-np.inf) > 0
        stake = np.array([1.0, falls])[:, None, None] * distinct / distinct.sum(1, keepdims=True)
        if kind in OF_THE_FIT:
            stake[0] *= np.where(above < _TOP * rows, _TOP_STAKE, _RISE_STAKE)
        stake *= share / stake.sum() * (1 - _NAN_SHARE if kind in _MAY_BE_NAN else 1)

        hits = np.stack([above, rows - above])
        if cuts.shape[1] > 1:  # The rows chose these cuts, so the bound must hold at every count. The parts sum to 1.
            risk = stake.sum(2, keepdims=True) * (1 / (rows + 1) + 1 / ((hits + 1) * (hits + 2))) / 2
        else:  # Of many classes, the rows chose which are watched singly.
            risk = stake * (1 if self.reference.classes is None else min(1, _SINGLE / len(self.reference.classes)))
        self._extend(kind, cuts, _Budget(hits, np.array(rows), stake, risk, allowances[:, :, None]))

        if kind in _MAY_BE_NAN:
            hits = np.stack([counts.missing.numpy(), rows - counts.missing.numpy()])[:, :, None]
            stake = np.full_like(hits, _NAN_SHARE * share / hits.size)
            budget = _Budget(hits, np.array(rows), stake, risk=stake, allowance=0 * hits)
            self._extend(kind, np.full_like(hits[0], np.nan), budget)

    def _extend(self, kind: str, cuts: np.ndarray, budget: _Budget) -> None:
        """Add an indicator for each of the (S, Q) cuts. The budget's arrays broadcast to (2, S, Q)."""
        rates = budget.hits[0] / budget.rows
        self.indicators += [Indicator(kind, at[0], float(cut), rates[at]) for at, cut in np.ndenumerate(cuts)]
        self._budgets.append(_Budget(*(own.reshape(2, -1) for own in np.broadcast_arrays(*budget))))


def _under_other_shares(bounds: np.ndarray, priors: ClassPriors) -> np.ndarray:
    """Raise bounds on held-out rates to the most that they could be, were those rows of the classes that grew most."""
    order = priors.ratios.argsort(descending=True)
    before, after = (np.append(0, own[order].cumsum(0).numpy()) for own in (priors.held_out, priors.assumed))
    return np.where(bounds < 1, np.interp(bounds, before, after), bounds)


def _allowances(state: State, reference: Reference, kind: str, count: int) -> np.ndarray:
    """Return (2, S): what to add to the held-out rows' bounds. 1 leaves only the stream's own."""
    assert state.applied.detector is not None
    found = np.full((2, count), _ALLOWANCE if kind in reference.shaped else 0.0)
    # The positions of one example are not independent rows.
    dependent = state.first_head.position_axes > 1 and kind not in ("novelty", "peaks")
    if kind in reference.shaped:
        found[1] = 1 if kind in OF_THE_FIT else found[1]  # A fit finds the rows that it has learnt from less novel.
    elif dependent and kind == "loss":  # Long examples weigh more among the held-out positions than in the stream.
        found[:, :SERVED], found[:, SERVED:] = _ALLOWANCE, 1
    elif dependent or kind == "novelty":  # The held-out rows chose how the signals are joined,
        found[:] = 1
    elif kind == "signals":  # and how wide the posterior is for this one.
        found[:, state.applied.detector.names.index(EPISTEMIC.name)] = 1
    elif kind == "loss":  # They chose the bias too.
        found[:, SERVED:] = 1
    return found


def statistics_of_rows(likelihood: Likelihood, out: Prediction, seen: int) -> dict[str, Tensor]:
    """Return each kind's (examples, S) statistics, after `seen` examples."""
    fields = out._fields
    signals = fields.signals.cpu()
    summaries = None if fields.logit_summary is None else fields.logit_summary.cpu()
    if signals.ndim > 2:
        chosen = _one_position(~(signals if summaries is None else summaries)[..., -1].isnan(), seen)
        signals = signals.flatten(1, -2)[chosen]
        summaries = None if summaries is None else summaries.flatten(1, -2)[chosen]
    found = {"novelty": surprisals(out.example_novelty[:, None]), "signals": surprisals(signals)}
    found |= Fields(peaks=fields.peaks, columns=fields.columns).present()
    if summaries is not None:
        found |= {"outputs": outputs(likelihood, summaries), "classes": summaries[:, :1].nan_to_num()}
    return found


def statistics_of_labels(parts: Parts, out: Prediction, targets: Any, seen: int) -> tuple[dict[str, Tensor], Tensor]:
    """Return the statistics of the examples that have both a target and an answer, after `seen` such examples.

    Return (examples, 3) too: 1, the number of its answers, and the sum of their `errors`.
    """
    models, state = parts
    likelihood, head, summaries = state.fitted.likelihood, state.first_head, out._fields.logit_summary.cpu()
    given = models.target_form(state.spec).read(targets, out._index, out._fields.labels)
    try:
        layout = Layout(tuple(summaries.shape[:-1]), head.axis, head.arranged)
        values, ignored = likelihood.read_targets(given, layout, head.outputs, False)
    except ValueError as error:
        raise ValueError(
            f"In update_labels, {error}. If only some rows have labels, pass the prediction of those, as out[rows]."
        ) from None
    summaries, served = (
        summaries.flatten(0, -2),
        (out._fields.labels if likelihood.discrete else out._fields.mean).cpu(),
    )
    served = served if served.numel() == len(summaries) else layout.rows(served, head.outputs)
    found = losses(likelihood, summaries, served if likelihood.discrete else None, values)
    known = ~(ignored | summaries[:, -1].isnan() | found[:, 0].isnan()).view(len(out), -1)
    wrong, kept = errors(likelihood, summaries, served, values).view(known.shape).where(known, 0), known.any(1)
    sums = torch.stack([kept.double(), known.sum(1), wrong.sum(1)], dim=1)[kept]
    loss = found.unflatten(0, known.shape)[kept][_one_position(known[kept], seen)]
    return statistics_of_rows(likelihood, out[kept], seen) | {"loss": loss}, sums


def _one_position(real: Tensor, seen: int) -> tuple[Tensor, Tensor]:
    """Index a random real position of each example, the same however the stream is cut into batches."""
    draws = np.random.Generator(np.random.PCG64(0).advance(seen)).random(len(real))
    counts = real.flatten(1).cumsum(1)
    wanted = (torch.from_numpy(draws)[:, None] * counts[:, -1:]).floor()
    return torch.arange(len(real)), (counts > wanted).byte().argmax(1)
