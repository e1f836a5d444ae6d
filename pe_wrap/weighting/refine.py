"""New mixture weights for an ensemble, from one pass over held-out data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from .. import options
from ..capture.features import chunks
from ..engine import Engine
from ..precision import without_autocast
from .agnostic import METHODS, agnostic_bayes
from .em import em_weights


def refine_weights(engine: Engine, data: Any, method: str, prior_rows: float | None) -> Engine:
    """Start from equal weights, so that earlier ones do not matter, and keep any calibration current."""
    method = options.choice("method", method, ("em", *METHODS))
    if prior_rows is not None:
        prior_rows = options.number("prior_rows", prior_rows, 0)
        if method != "em":
            raise ValueError(f'prior_rows is for method="em"; got {method!r}.')
    calibration = engine.calibration
    gaussians, sample = engine.held_out(data, "data", calibrating=calibration is not None)

    def weighted(weights: torch.Tensor) -> Engine:
        changed = replace(engine, weights=weights / weights.sum())
        return changed if calibration is None else changed.calibrated(gaussians, sample, calibration.nll_slack)

    mixture = weighted(torch.ones_like(engine.weights)).mixture
    with torch.no_grad(), without_autocast(engine.device):
        parts = [
            mixture.task.member_nll(mixture.draws(sample.moments.select(rows)), sample.targets[rows])
            for rows in chunks(len(sample.targets), mixture.chunk_rows)
        ]
    losses = torch.cat(parts).cpu().double()
    if method == "em":
        return weighted(em_weights(-losses, prior_rows))
    return weighted(agnostic_bayes(losses, method=method, seed=engine.shared.seed).double())
