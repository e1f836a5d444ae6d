"""Notices a textbook posterior that is far less sure of the training rows than the models are."""

import torch

from ..base.checks import warn
from ..base.settings import computing, without_autocast
from ..base.table import FeatureTable
from ..calibration.temperature import own_probs
from .state import State

_ROWS = 64
_WRONG = 0.2
"""The mean miss of a probability above which the models do not fit their own training rows."""
_LOSS_OF_CONFIDENCE = 0.08
"""The posterior must take at least this off the mean confidence, and also triple the models' own doubt."""


class ConfidenceCheck:
    """Keeps the features of the first few training rows."""

    def __init__(self) -> None:
        self._tables: list[FeatureTable] = []
        self._room = _ROWS

    def add(self, table: FeatureTable) -> None:
        """Look at a table."""
        if self._room and len(rows := table.rows):
            rows = rows[:: -(-len(rows) // self._room)]
            self._tables.append(table.of_rows(rows))
            self._room -= len(rows)

    def warn(self, state: State, device: torch.device) -> None:
        """Warn about a fitted state, unless labels have calibrated it or the user has chosen its priors."""
        likelihood = state.fitted.likelihood
        tuned = any(member.fitted.component.tuned for member in state.members)
        if not (likelihood.discrete and tuned and self._tables) or state.applied.labelled:
            return
        table, predictive = FeatureTable.joined(self._tables).of_members(state.active), state.predictive(device)
        with computing(), without_autocast(device):
            draws = [predictive.draws(moments) for _, moments in predictive.chunks(table)]
            plain = torch.cat([own_probs(likelihood, own.plain(), predictive.weights) for own in draws]).cpu()
            wide = torch.cat([own_probs(likelihood, own, predictive.weights) for own in draws]).cpu()
        # Models that are sure and wrong deserve the doubt.
        if table.targets is not None and (plain - table.targets).abs().nan_to_num().amax(1).mean() > _WRONG:
            return
        own, ours = (
            (p.amax(1) if likelihood.coupled else torch.maximum(p, 1 - p)).mean().item() for p in (plain, wide)
        )
        if own - ours > max(_LOSS_OF_CONFIDENCE, 2 * (1 - own)):
            warn(
                f"The models give their own training rows a mean confidence of {own:.2f}, and the posterior only "
                f"{ours:.2f}: where classes are well separated, the rows hardly constrain the last layer. Pass "
                "labelled held-out rows as val_data to calibrate it."
            )
