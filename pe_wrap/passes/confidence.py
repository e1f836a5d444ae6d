"""Notices a textbook posterior that is far less sure of the training rows than the models are."""

import torch

from ..base.checks import warn
from ..base.memory import joined
from ..base.precision import at_least_float32
from ..base.rows import Layout, Rows, take
from ..base.table import LayerInput, MemberFeatures
from ..predictive.gaussians import Moments
from ..predictive.temperature import own_probs
from ..state.records import State
from .batch import Seen
from .runner import Runner, computing

_ROWS = 64


class ConfidenceCheck:
    """Keeps the features of the first few training rows."""

    def __init__(self) -> None:
        self._batches: list[list[MemberFeatures]] = []
        self._room, self._targets = _ROWS, list[torch.Tensor]()

    def add(self, seen: Seen) -> None:
        """Look at a batch."""
        if self._room and len(rows := seen.rows):
            rows = rows[:: -(-len(rows) // self._room)]
            layout, self._room = Layout((len(rows),), -1), self._room - len(rows)
            self._targets += [] if seen.targets is None else [seen.targets[rows]]
            phis = (
                LayerInput(f.phi(rows, at_least_float32(f.logits.dtype), f.logits.device), False) for f in seen.features
            )
            self._batches.append([MemberFeatures(take(f.logits, rows), layout, (next(phis),)) for f in seen.features])

    def warn(self, runner: Runner, state: State) -> None:
        """Warn about a fitted state, unless labels have calibrated it or the user has chosen its priors."""
        task, tuned = state.fitted.task, any(member.fitted.component.tuned for member in state.members)
        if not (task.discrete and tuned and self._batches) or state.applied.labelled:
            return
        readout = runner.readout(state)

        def both(_: Rows, moments: Moments) -> dict[str, torch.Tensor]:
            draws = readout.draws(moments)
            return {
                "plain": own_probs(task, draws.plain(), readout.weights),
                "wide": own_probs(task, draws, readout.weights),
            }

        with computing():
            active = ([batch[index] for index in state.active] for batch in self._batches)
            probs = joined(part for features in active for part in readout.each_chunk(both, features))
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
