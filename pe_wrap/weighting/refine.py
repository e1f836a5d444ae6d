"""New mixture weights for an ensemble, from one pass over held-out data."""

from dataclasses import replace
from typing import Any

import torch

from ..base import checks
from ..base.settings import computing, widest, without_autocast
from ..calibration.predictive import Predictive
from ..calibration.scaling import LabelledRows, fit_scaling
from ..extract.models import Models
from ..passes.held_out import Reading, read_held_out
from ..passes.state import State
from .agnostic import METHODS, agnostic_bayes
from .em import em_weights


def refine_weights(models: Models, state: State, data: Any, method: str, prior_rows: float | None) -> Reading:
    """Return the rows, with the reweighted state. It starts from equal weights, so earlier ones do not matter."""
    method = checks.choice("method", method, ("em", *METHODS))
    if prior_rows is not None:
        prior_rows = checks.number("prior_rows", prior_rows, 0)
        if method != "em":
            raise ValueError(f'prior_rows is for method="em"; got {method!r}.')
    likelihood, calibrated = state.fitted.likelihood, state.calibration is not None
    reading = read_held_out(
        models, state, data, "data", labelled=True, calibrating=calibrated, whole=state.policy is not None
    )
    equal, sets = reading.state.weighted(), [fold.rows for fold in reading.folds]
    weights, calibration, parts = equal.weights.to(widest(models.device)).to(models.device), equal.applied, []
    with computing(), without_autocast(models.device):
        if calibrated:
            start = replace(calibration, options=state.applied.options)
            calibration, _ = fit_scaling(LabelledRows.of(sets, weights), start, pool=False)  # Pooled, all look alike.
        for own in sets:
            assert own.targets is not None
            predictive = Predictive(own.mixture, weights, calibration)
            for rows, moments in predictive.split(own.moments):
                parts.append(likelihood.member_nll(predictive.draws(moments), own.targets[rows]))
    losses = torch.cat(parts).cpu().double()
    if method == "em":
        refined = em_weights(-losses, prior_rows)
    else:
        refined = agnostic_bayes(losses, method=method, seed=state.options.seed)
    return reading._replace(state=equal.weighted(refined), shaped="mixture")
