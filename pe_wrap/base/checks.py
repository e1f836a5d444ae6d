"""What the user is told: checks of options, which return the value or say what was expected, warnings, and progress."""

import math
import sys
import warnings
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor


def brief(value: Any) -> str:
    """Write a value, or an error's text, short enough for a message."""
    text = str(value) if isinstance(value, Exception) else repr(value)
    return text if len(text) <= 300 else f"{text[:240]} ... {text[-55:]}"


def format_version(origin: object, found: int, newest: int) -> None:
    """Refuse what a later release has stored."""
    if found > newest:
        raise ValueError(
            f"{origin} has format version {found}, which is newer than this release reads ({newest}). Upgrade pe_wrap "
            "to the release that wrote it, or a later one: run `git pull` and `pip install .` in its clone. "
            "`pip show pe_wrap` gives the release that is installed."
        )


def choice(name: str, value: Any, choices: Iterable[str]) -> str:
    """Accept one of `choices`."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {brief(value)}.")
    return value


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Accept an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be an integer {bounds}; got {brief(value)}.")
    return int(value)


def number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """Accept a finite number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high or math.isinf(value):
        bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be a finite number {bounds}; got {brief(value)}.")
    return float(value)


def numbers(name: str, value: Any) -> Tensor:
    """Return a float64 copy, on the CPU, of a tensor, an array, a table or a nested list."""
    if isinstance(value, Tensor):
        return value.detach().cpu().to(torch.float64, copy=True)
    try:
        return torch.from_numpy(np.array(value, dtype=np.float64, order="C"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold only numbers, in a regular shape: {brief(error)}.") from None


def per_model(name: str, value: Any, models: int) -> list[Any]:
    """Accept one value for all models, or a list with one for each."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return [value] * models
    if len(value) != models:
        raise ValueError(f"{name} needs one entry for each of the {models} models; got {len(value)}.")
    return list(value)


def shares(name: str, value: Any, models: int) -> Tensor:
    """Accept one non-negative weight for each model, and scale them to sum to 1."""
    weights = numbers(name, value)
    if weights.shape != (models,):
        raise ValueError(f"{name} needs one entry for each of the {models} models; got shape {tuple(weights.shape)}.")
    if not (weights.isfinite().all() and (weights >= 0).all() and weights.sum() > 0):
        raise ValueError(f"{name} must be finite, not negative and not all zero; got {brief(weights.tolist())}.")
    return weights / weights.sum()


def warn(message: str) -> None:
    """Warn from the line that called the package, however deep the cause lies."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("pe_wrap.", "contextlib")):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


Item = TypeVar("Item")


def with_progress(items: Iterable[Item], label: str, total: int | None, progress: bool | None) -> Iterable[Item]:
    """Show a bar if `progress` is true or, if it is None, once work in a terminal or notebook has taken two seconds."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if progress is None else progress):
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, delay=0 if progress else 2, leave=False)
