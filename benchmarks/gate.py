"""The gate for labelled rows, on the suite's cases: sound rows must pass in silence, and faulty ones must not."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from pe_wrap import ProbabilisticEnsemble, abstention, evaluate

from .adapt_cases import SHIFTS
from .datasets import Store
from .reporting import table
from .suite.case import Case, Labelled, batches
from .suite.registry import CASES

_ROWS = 300


def run(store: Store, names: Sequence[str] | None) -> None:
    """Print what became of each call. `names` may hold cases of the suite, and shifts of the adapting benchmark."""
    header = [
        "",
        "sound calls",
        "not silent",
        "other order",
        "renumbered",
        "other units",
        "3% of -999",
        "training rows",
    ]
    # Whole pretrained networks would take hours, so they run only if they are named.
    chosen = {name: build for name, build in CASES.items() if (name in names if names else not build.probe)}
    rows = [[name, *_of_case(build(store, 0))] for name, build in chosen.items()]
    table("The gate", header, rows)
    rows = []
    for build in (shift for shift in SHIFTS if not names or shift.__name__ in names):
        shift = build(store, 0)
        pe = ProbabilisticEnsemble.from_models(shift.models, shift.train, shift.val, progress=False)
        x, y = shift.new.pool
        calls = [
            partial(getattr(copy.copy(pe), method), (x[:count], y[:count]))
            for method in ("adapt", "calibrate")
            for count in (20, 50, 250)
        ]
        rows.append([build.__name__, *_counted(calls)])
    table("The gate on shifted rows", header[:3], rows)


def _of_case(case: Case) -> list[object]:
    wrap = partial(ProbabilisticEnsemble.from_models, case.models, progress=False)
    pe, count = wrap(_read(case.train)), min(_ROWS, len(case.test[1]))
    x, y = _first(case.test, count)
    sound = [lambda: pe.calibrate(_read(case.val)), lambda: wrap(val_data=_read((x, y)))]
    sound += [lambda: evaluate(pe, _read(case.test)), lambda: copy.copy(pe).adapt(_read((x, y)))]
    sound += [lambda rows=rows: copy.copy(pe).calibrate(_read(_first(case.test, rows))) for rows in (20, 50, 100)]
    if case.task != "regression":
        sound.append(lambda: abstention(pe, _read(case.test), max_error=0.9))

    def given(rows: Labelled) -> str:
        return _outcome(lambda: copy.copy(pe).calibrate(_read(rows)))[0]

    found = [*_counted(sound), given((x, y[torch.randperm(count, generator=torch.Generator().manual_seed(0))]))]
    if case.task == "regression":
        found += ["", given((x, 100 + 30 * y))]
    else:
        found += [given((x, torch.where(y < 0, y, (y + 1) % (int(case.train[1].max()) + 1)))), ""]
    if isinstance(x, Tensor) and x.is_floating_point():
        coded = x.clone(memory_format=torch.contiguous_format)
        coded.view(count, -1)[::33, 0] = -999
        found.append(given((coded, y)))
    else:
        found.append("")
    return [*found, given(_first(case.train, 2000))]


def _counted(calls: Sequence[Callable[[], object]]) -> tuple[int, str]:
    """Return the number of calls, and what those said that were not silent."""
    said = [f"{kind}: {text[:150]}" for kind, text in map(_outcome, calls) if text]
    return len(calls), "; ".join(said) or "0"


def _outcome(call: Callable[[], object]) -> tuple[str, str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            call()
        except ValueError as refusal:
            return "refused", str(refusal)
    left_out = [str(warning.message) for warning in caught if str(warning.message).startswith("Left out")]
    return ("left out", left_out[0]) if left_out else ("passed", "")


def _first(rows: Labelled, count: int) -> Labelled:
    return next(batches(rows[0], count)), rows[1][:count]


def _read(rows: Labelled) -> list[Labelled]:
    return list(zip(batches(rows[0], 64), rows[1].split(64), strict=True))
