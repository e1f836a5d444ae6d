"""Notices a textbook posterior that is far less sure of the training rows than the models are."""

import torch

from ..base.buffers import joined
from ..base.checks import warn
from ..base.features import HeadFeatures
from ..base.precision import CPU, without_autocast
from ..base.rows import Layout, chunks, take
from ..predictive.temperature import own_probs
from ..state.records import State
from .batch import Seen
from .runner import Runner, computing

_ROWS = 64


class ConfidenceCheck:
    """Keeps the features of the first few training rows."""

    def __init__(self) -> None:
        self._batches: list[list[HeadFeatures]] = []
        self._room, self._targets = _ROWS, list[torch.Tensor]()

    def add(self, seen: Seen) -> None:
        """Look at a batch."""
        if self._room and len(rows := seen.rows):
            rows = rows[:: -(-len(rows) // self._room)]
            layout, self._room = Layout((len(rows),), -1), self._room - len(rows)
            self._targets += [] if seen.targets is None else [seen.targets[rows]]
            self._batches.append(
                [HeadFeatures(take(f.mean, rows), None, layout, f.phi(rows, torch.float64, CPU)) for f in seen.features]
            )

    def warn(self, runner: Runner, state: State) -> None:
        """Warn about a fitted state, unless labels have calibrated it or the user has chosen its priors."""
        task, tuned = state.fitted.task, any(member.fitted.component.tuned for member in state.members)
        if not (task.discrete and tuned and self._batches) or state.applied.labelled:
            return
        mixture = runner.mixture(state)
        gaussians, weights = mixture.gaussians, mixture.weights
        parts = (
            mixture.draws(gaussians.moments(batch, rows, with_signals=False))
            for batch in self._batches
            for rows in chunks(len(batch[0].mean), gaussians.draw_rows)
        )
        with computing(), without_autocast(runner.device):
            probs = joined(
                {"plain": own_probs(task, draws.plain(), weights), "wide": own_probs(task, draws, weights)}
                for draws in parts
            )
        plain, wide = probs["plain"].cpu(), probs["wide"].cpu()
        # Models that are sure and wrong deserve the doubt.
        if (
            sum(map(len, self._targets)) == len(plain)
            and (plain - torch.cat(self._targets)).abs().nan_to_num().amax(1).mean() > 0.2
        ):
            return
        own, ours = ((p.amax(1) if task.coupled else torch.maximum(p, 1 - p)).mean().item() for p in (plain, wide))
        if own - ours > max(0.08, 2 * (1 - own)):
            warn(
                f"The models give their own training rows a mean confidence of {own:.2f}, and the posterior only "
                f"{ours:.2f}: where classes are well separated, the rows hardly constrain the last layer. Pass "
                "labelled held-out rows as val_data to calibrate it."
            )
