"""The monitor on rows that depend on their neighbours: made-up stationary streams, and two real ones."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.signal import lfilter
from scipy.stats import binom
from torch import Tensor, nn

from pe_wrap import Monitor, ProbabilisticEnsemble

from .datasets import Pair, Store
from .reporting import table
from .suite import readers
from .suite.architectures import perceptron

_HELD_OUT, _ORDINARY, _REPEATS, _CALM, _PATIENCE = 2000, 10_000, 20, 500, 5000
_WIDTH = 7
"""A made-up series has six columns, and one more for the noise of its targets."""
Random = np.random.Generator
Series = Callable[[Random, int], np.ndarray]


def _autoregressive(random: Random, rows: int, memory: float, noise: float = 0) -> np.ndarray:
    slow = lfilter([(1 - memory**2) ** 0.5], [1, -memory], random.normal(size=(rows + 1000, _WIDTH)), axis=0)[1000:]
    return slow + noise * random.normal(size=slow.shape)


def _cycle(random: Random, rows: int) -> np.ndarray:
    angles = 2 * np.pi * (np.arange(rows)[:, None] / 48 + random.random()) + np.arange(_WIDTH)
    return 1.3 * np.sin(angles) + 0.3 * random.normal(size=angles.shape)


def _bursts(random: Random, rows: int) -> np.ndarray:
    return random.normal(size=(rows // 20 + 1, _WIDTH)).repeat(20, 0)[:rows] + 0.1 * random.normal(size=(rows, _WIDTH))


def _windows(random: Random, rows: int) -> np.ndarray:
    series = _autoregressive(random, rows + _WIDTH - 1, 0.95)[:, 0]
    return np.lib.stride_tricks.sliding_window_view(series, _WIDTH)


SERIES: dict[str, Series] = {
    "Independent": partial(_autoregressive, memory=0),
    "Autoregressive, 0.9": partial(_autoregressive, memory=0.9),
    "Autoregressive, 0.99": partial(_autoregressive, memory=0.99),
    "A cycle of 48 rows": _cycle,
    "Bursts of 20 near-copies": _bursts,
    "Sliding windows": _windows,
    "Autoregressive, 0.99, under as much noise": partial(_autoregressive, memory=0.99, noise=1),
}
FAULTS: dict[str, Callable[[Tensor], Tensor]] = {
    "missing": lambda column: torch.nan * column,
    "× 10": lambda column: 10 * column,
    "× 100": lambda column: 100 * column,
    "+ 3 deviations": lambda column: column + 3,
}


def run(store: Store) -> None:
    """Print the tables."""
    _stationary()
    _rising_error()
    _real(store)


def _draw(series: Series, random: Random, rows: int, classifies: bool) -> Pair:
    values = torch.tensor(series(random, rows)).float()
    x, noise = values[:, :-1], values[:, -1:]
    noisy = x[:, :3] + 0.7 * noise * torch.tensor([1, 0, -1])
    return x, noisy.argmax(1) if classifies else noisy[:, :1] + x[:, 1:2] / 2


def _fitted(x: Tensor, y: Tensor) -> ProbabilisticEnsemble:
    torch.manual_seed(0)
    is_regression = y.is_floating_point()
    model = perceptron(x.shape[1], 32, 1 if is_regression else int(y.max()) + 1)
    optimiser, loss = (
        torch.optim.Adam(model.parameters(), 0.01),
        nn.MSELoss() if is_regression else nn.CrossEntropyLoss(),
    )
    for _ in range(100):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return ProbabilisticEnsemble.from_models(model.eval(), (x, y), progress=False)


def _median(delays: list[float]) -> str:
    return "never" if np.median(delays) > _PATIENCE else f"{np.median(delays):,.0f}"


def _stationary() -> None:
    """Classifiers and regressions take turns. Each stream has its own held-out rows, and all its rows get labels."""
    rows, random = [], np.random.default_rng(0)
    for name, series in SERIES.items():
        fitted = [_fitted(*(own[::10] for own in _draw(series, random, 20_000, kind))) for kind in (False, True)]
        for shuffled in (False, True):
            false, delays = 0, {fault: [] for fault in FAULTS}
            for repeat in range(_REPEATS):
                draw = partial(_draw, series, random, classifies=bool(repeat % 2))
                order = random.permutation(_HELD_OUT) if shuffled else np.arange(_HELD_OUT)
                pe = copy.copy(fitted[repeat % 2]).calibrate(tuple(own[order] for own in draw(_HELD_OUT)))
                (x, y), monitor = draw(_ORDINARY), Monitor(pe)
                monitor.update(out := pe.predict(x))
                false += monitor.update_labels(out, y).alarm
                for fault, spoil in FAULTS.items():
                    delays[fault].append(_delay(pe, draw(_CALM + _PATIENCE)[0], repeat % x.shape[1], spoil))
            cells = (f"{_median(own)}; {sum(0 < delay <= 100 for delay in own)}" for own in delays.values())
            rows.append([name, "shuffled" if shuffled else "in order", false, *cells])
    title = f"Of {_REPEATS} streams: false alarms; for a faulty column the median delay, and how many within 100 rows"
    table(title, ["", "held-out rows", f"false alarms in {_ORDINARY:,} rows", *FAULTS], rows)


def _delay(pe: ProbabilisticEnsemble, x: Tensor, column: int, spoil: Callable[[Tensor], Tensor]) -> float:
    x[_CALM:, column] = spoil(x[_CALM:, column])
    raised = next((status.raised_at for status in map(Monitor(pe).update, x.split(640)) if status.alarm), np.inf)
    return raised + 1 - _CALM


def _rising_error(window: int = 500, calm: int = 5000, patience: int = 20_000) -> None:
    """Independent labels are wrong at random: 20% of the held-out and the `calm` ones, and then 25%."""
    random, model = np.random.default_rng(0), nn.Linear(2, 2)
    model.weight.data, model.bias.data = torch.eye(2), torch.zeros(2)

    def draw(rates: np.ndarray) -> Pair:
        x = torch.tensor(random.normal(size=(len(rates), 2))).float()
        return x, x.argmax(1) ^ torch.tensor(random.random(len(rates)) < rates)

    names = ["binomial test at 2.5%", "`error.low > error.held_out`", 'alarm with `watch=("loss",)`']
    said = np.zeros((_REPEATS, len(names), (calm + patience) // window), bool)
    for repeat in range(_REPEATS):
        train, held_out = (draw(np.full(_HELD_OUT, 0.2)) for _ in range(2))
        pe = ProbabilisticEnsemble.from_models(model, train, held_out, progress=False)
        monitor = Monitor(pe, watch=("loss",))
        for number in range(said.shape[2]):
            x, y = draw(np.full(window, 0.2 if number < calm // window else 0.25))
            alarm, error = monitor.update_labels(out := pe.predict(x), y).alarm, monitor.error
            chance = binom.sf(int((out.labels != y).sum()) - 1, window, error.held_out)
            said[repeat, :, number] = chance < 0.025, error.low > error.held_out, alarm
    before, after = np.split(said, [calm // window], axis=2)
    delays = np.median(np.where(after.any(2), (after.argmax(2) + 1) * window, np.inf), axis=0)
    figures = zip(names, before.mean((0, 2)), before.any(2).sum(0), after.mean((0, 2)), delays, strict=True)
    rows = [[name, f"{a:.0%}", streams, f"{b:.0%}", f"{delay:,.0f}"] for name, a, streams, b, delay in figures]
    header = ["", "windows before", f"streams before, of {_REPEATS}", "windows after", "median delay in labels"]
    table(f"Saying that the error has risen from 20% to 25%, on windows of {window} labels", header, rows)


def _real(store: Store) -> None:
    """Three periods follow one another: to train, to hold out and to watch. Then all move on."""
    rows = []
    for name, (train, held, watched) in {"electricity": (4032, 1344, 336), "weather": (2190, 730, 730)}.items():
        x, y = readers.stream(store, name)
        starts = np.linspace(0, len(x) - train - held - watched, 11).astype(int)
        counts = np.zeros(5, int)
        for start in starts:
            mean, deviation = x[start : start + train].mean(0), x[start : start + train].std(0).clamp(min=0.01)
            own, lengths = slice(start, start + train + held + watched), [train, held, watched]
            training, held_out, stream = zip(
                ((x[own] - mean) / deviation).split(lengths), y[own].split(lengths), strict=True
            )
            fitted, order = _fitted(*training), torch.randperm(held)
            shuffled = copy.copy(fitted).calibrate((held_out[0][order], held_out[1][order]))
            pe = fitted.calibrate(held_out)
            harm = Monitor(pe, watch=("loss",))
            alarms = [Monitor(pe).update(stream[0]).alarm, Monitor(shuffled).update(stream[0]).alarm]
            alarms.append(harm.update_labels(out := pe.predict(stream[0]), stream[1]).alarm)
            risen = float((out.labels != stream[1]).double().mean()) > harm.error.held_out + 0.05
            counts += [*alarms, harm.error.low > harm.error.held_out, risen]
        rows.append([f"{name}, {watched} rows", *counts])
    header = ["", "alarms", "with shuffled held-out rows", "of the loss", "`low > held_out`", "error 5 points up"]
    table(f"Real streams, of {len(starts)} periods", header, rows)
