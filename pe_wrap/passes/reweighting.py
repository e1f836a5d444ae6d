"""New mixture weights for an ensemble, from one pass over held-out data."""

from typing import Any

import torch

from ..base import checks
from ..base.precision import without_autocast
from ..base.rows import chunks
from ..predictive.mixture import Mixture
from ..state.records import State
from ..weighting.agnostic import METHODS, agnostic_bayes
from ..weighting.em import em_weights
from .held_out import calibrate_on, read_held_out
from .runner import Runner


def refine_weights(runner: Runner, state: State, data: Any, method: str, prior_rows: float | None) -> State:
    """Start from equal weights, so that earlier ones do not matter, and keep any calibration current."""
    method = checks.choice("method", method, ("em", *METHODS))
    if prior_rows is not None:
        prior_rows = checks.number("prior_rows", prior_rows, 0)
        if method != "em":
            raise ValueError(f'prior_rows is for method="em"; got {method!r}.')
    calibration = state.calibration
    sample = read_held_out(runner, state, data, "data", calibrating=calibration is not None)

    def weighted(weights: Any) -> State:
        changed = state.weighted(weights)
        return changed if calibration is None else calibrate_on(runner, changed, sample, calibration.nll_slack)

    equal = weighted(None)
    mixture = Mixture(sample.gaussians, equal.weights, equal.applied)
    with torch.no_grad(), without_autocast(runner.device):
        parts = [
            mixture.task.member_nll(mixture.draws(sample.moments.select(rows)), sample.targets[rows])
            for rows in chunks(len(sample.targets), sample.gaussians.draw_rows)
        ]
    losses = torch.cat(parts).cpu().double()
    if method == "em":
        return weighted(em_weights(-losses, prior_rows))
    return weighted(agnostic_bayes(losses, method=method, seed=state.options.seed))
