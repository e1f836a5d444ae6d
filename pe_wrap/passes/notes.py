"""Says in words what a state has and has not learnt."""

from collections.abc import Iterator

from torch import Tensor

from ..calibration.records import Calibration
from .state import State


def notes(state: State) -> Iterator[str]:
    """Yield the parts of an ensemble's `repr`."""
    fit, calibration = state.fit, state.calibration
    if fit is None or calibration is None:
        yield "fitted, not calibrated" if fit else "unfitted"
        return
    yield from (note for section in state.sections if not section.of_calibration for note in section.notes(state))
    if calibration.labelled:
        yield from _chosen_by_targets(calibration)
    else:
        rest = "probabilities" if fit.likelihood.discrete else "noise"
        yield f"novelty calibrated, {rest} not calibrated (no labels)"
    if calibration.options.signal_weights:
        yield "signals weighted by foreign rows"
    yield from (note for section in state.sections if section.of_calibration for note in section.notes(state))
    if fit.cross_fitted:
        yield "no training rows"


def _chosen_by_targets(calibration: Calibration) -> Iterator[str]:
    scaling, noise = calibration.scaling, calibration.noise
    yield f"calibrated, spread={scaling.spread:.3g}, temperature={scaling.temperature:.3g}"
    if scaling.pooling and noise:
        yield f"mean by shares {listed(scaling.pooling.weights, '.2f')}"
    elif scaling.pooling:
        yield f"members' temperatures {listed(scaling.pooling.temperatures * scaling.temperature, '.3g')}"
        yield f"disagreement × {float(scaling.pooling.shrinks[0]):g}"
    if scaling.bias is not None:
        yield f"bias{'=' if len(scaling.bias) <= 10 else ' '}{listed(scaling.bias, '+.2f')}"
    if noise and noise.power:
        yield "noise by input"
    if noise and noise.positions is not None:
        yield "noise by position"
    if noise and noise.df:
        yield f"Student-t errors (df={noise.df})"
    if noise and noise.warp is not None:
        yield "quantiles from the held-out errors"


def listed(values: Tensor, form: str) -> str:
    """Write a few numbers as a list, and many as their range."""
    texts = [format(value, form) for value in values.tolist()]
    return f"[{', '.join(texts)}]" if len(texts) <= 10 else f"from {min(texts, key=float)} to {max(texts, key=float)}"
