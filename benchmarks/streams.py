"""`adapt` on each window of a stream in time order, judged on the next window."""

from __future__ import annotations

import copy
import re
from functools import partial
from itertools import pairwise, product
from statistics import mean

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import nn

from pe_wrap import ProbabilisticEnsemble

from .adapt_cases import SHIFTS, california, tweets
from .adapt_trial import Trial
from .datasets import Pair, Store
from .networks import Recipe
from .reporting import side_by_side, table
from .suite import readers
from .suite.architectures import perceptron
from .suite.case import members
from .suite.heads import head_inputs

_WINDOWS = 24
_SIZES = {"electricity": (12 * 336, 4 * 336, 336), "weather": (2190, 730, 91)}
"""The rows to train on, those that are held out, and those of a window."""
_STARTS = {"electricity": (0, 14_000, 28_000), "weather": (0, 6000, 12_000)}
_PENALTIES = (0.01, 0.1, 1.0, 10.0)


def run(store: Store) -> None:
    """Print what one call gives and costs, and then one line for each stretch of each stream."""
    one_call(store)
    rows = []
    for name, starts in _STARTS.items():
        for start in starts:
            models, train, val, windows = stretch(store, name, start)
            pe = ProbabilisticEnsemble.from_models(models, train, val, progress=False)
            never = mean(_nll(pe, window) for window in windows[1:])
            refitted = min(_refitted(models, val, windows, penalty) for penalty in _PENALTIES)
            adapted, told, found = adapting(pe, windows)
            nlls = (f"{own:.3f}" for own in (never, adapted, refitted))
            rows.append([f"{name}, from row {start:,}", *nlls, f"{told:.1f}", f"{found:.1f}"])
    header = ["", "never adapted", "`adapt`", "heads refitted on four windows", "error reported, %", "error found, %"]
    table(f"The next window's NLL, over {_WINDOWS - 1} windows", header, rows)


def one_call(store: Store) -> None:
    """Adapt to three draws of 250 rows of each shift, and time that for two sizes of head."""
    rows = []
    for shift in (shift for shift in SHIFTS if shift is not california):
        trials, gaps, errors = [Trial(shift(store, seed), seed) for seed in range(3 if shift is tweets else 1)], [], []
        for trial, draw in product(trials, range(3)):
            out, y = trial.adapted(250, draw=draw).predict(trial.features["new"]), trial.shift.new.test[1]
            errors.append(100 * (out.labels != y).float().mean().item())
            gaps.append(100 * out.probs.amax(1).mean().item() - 100 + errors[-1])
        rows.append([shift.__name__, f"{mean(errors):.1f}", f"{min(gaps):+.1f} to {max(gaps):+.1f}"])
    table("After 250 rows", ["", "error, %", "confidence less accuracy"], rows)
    times()


def times() -> None:
    """Time one call on five small perceptrons, and on one head of 2,048 features."""
    works = {}
    for name, width, count, make in (
        ("five small", 64, 5, partial(perceptron, 64, 64, 64)),
        ("wide", 2048, 1, partial(nn.Linear, 2048)),
    ):
        torch.manual_seed(0)
        y, models = torch.arange(3750) % 10, [make(10) for _ in range(count)]
        x = ((2 * torch.randn(10, width) / width**0.5)[y] + 0.5 * torch.randn(len(y), width)).relu()
        for model in models:
            Recipe(make, 3, 1e-2).train(model, x[:3000], y[:3000])
        pe = ProbabilisticEnsemble.from_models(
            models, (x[:3000], y[:3000]), (x[3000:3500], y[3000:3500]), progress=False
        )
        new = x[3500:] + 0.15 * torch.randn(width), y[3500:]
        works[name] = lambda pe=pe, new=new: copy.copy(pe).adapt(new)
    table("Seconds for 250 rows", list(works), [[f"{own:.2f}" for own in side_by_side(works, rounds=3).values()]])


def stretch(store: Store, name: str, start: int) -> tuple[list[nn.Module], Pair, Pair, list[Pair]]:
    """Return five trained perceptrons, their training and held-out rows, and the windows that follow."""
    (x, y), (trained, held_out, window) = (column[start:] for column in readers.stream(store, name)), _SIZES[name]
    x, sizes = (x - x[:trained].mean(0)) / x[:trained].std(0), [trained, held_out, *[window] * _WINDOWS]
    train, val, *windows = zip(x[: sum(sizes)].split(sizes), y[: sum(sizes)].split(sizes), strict=True)
    recipe = Recipe(partial(perceptron, x.shape[1], 64, 64), 15, 1e-2)
    return members(store, f"{name}-{start}", 0, 5, recipe, train), train, val, windows


def adapting(pe: ProbabilisticEnsemble, windows: list[Pair]) -> list[float]:
    """Return the means of the next window's NLL, of the error that `repr` reports, and of the next window's error."""
    pe, figures = copy.copy(pe), []
    for window, (x, y) in pairwise(windows):
        told = re.findall(r"([\d.]+)% (?:expected|in cross)", repr(pe.adapt(window)))[0]
        figures.append((_nll(pe, (x, y)), float(told), 100 * (pe.predict(x).labels != y).float().mean().item()))
    return list(map(mean, zip(*figures, strict=True)))


def _nll(pe: ProbabilisticEnsemble, rows: Pair) -> float:
    return -pe.predict(rows[0]).log_prob(rows[1]).mean().item()


def _refitted(models: list[nn.Module], val: Pair, windows: list[Pair], penalty: float) -> float:
    """Fit a logistic regression on each member's features of the latest rows, and average their probabilities."""
    x, y = map(torch.cat, zip(val, *windows, strict=True))
    features, size, nlls = [head_inputs(model, x) for model in models], len(windows[0][1]), []
    for end in range(len(val[1]) + size, len(y), size):
        past, coming = slice(end - 4 * size, end), slice(end, end + size)
        fits = (LogisticRegression(C=1 / penalty, solver="newton-cholesky").fit(own[past], y[past]) for own in features)
        probs = [torch.from_numpy(fit.predict_proba(own[coming])) for fit, own in zip(fits, features, strict=True)]
        nlls.append(F.nll_loss(torch.stack(probs).mean(0).clamp(min=1e-12).log(), y[coming]).item())
    return mean(nlls)
