"""The signals of novelty, and how much each counts: by default, or as a few foreign rows suggest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .curves import Curves, exponential_tail, finite, surprisal_curve

TAIL = 3.0
"""The surprisal that 5% of ordinary rows exceed."""


class Signal(NamedTuple):
    """A number that is high for unusual rows, and the default weights of its surprisal."""

    name: str
    weight: float
    tail_weight: float = 0.0
    """What it counts in addition, beyond `TAIL`. A distance sees inputs that are far away. But among those that are
    near it varies with much that the head ignores, and at full weight it would drown the head's signals."""
    example_weight: float = 1.0
    """For whole examples."""


EPISTEMIC = Signal("epistemic", 1.0)
"""The first signal. The others come from the features and the outputs."""
SIGNALS = {
    signal.name: signal
    for signal in (
        Signal("weak_evidence", 1.0, example_weight=0.0),  # Nearly every example has positions that are hard to label.
        Signal("between_classes", 0.5),
        Signal("feature_distance", 0.75, tail_weight=2.0),
        Signal("feature_pattern", 0.5, tail_weight=1.0),
        Signal("early_layer", 0.0),
    )
}
_CANDIDATES = 2000
_ROWS = 2000
_TRUSTED = 30
"""The most foreign rows that count as evidence. More would leave no weight for the kinds that were not shown."""
_DAMPED = 8.0


def weighted(signals: Sequence[Signal], weights: Mapping[str, float]) -> Sequence[Signal]:
    """Replace the whole default rule by learnt `weights`, if there are any."""
    if not weights:
        return signals
    return [
        Signal(own.name, weights.get(own.name, own.weight), 0.0, weights.get(own.name, own.example_weight))
        for own in signals
    ]


def learnt_weights(signals: Sequence[Signal], ordinary: Tensor, foreign: Tensor) -> dict[str, float]:
    """Average many candidate weights, each by how high it ranks the foreign rows among the ordinary ones.

    Both are (rows, signals) values. The best candidate alone would follow the noise of ten rows. The result adds up to
    what the defaults do.
    """
    surprisals = Curves([surprisal_curve(own) for own in finite(ordinary).T], ordinary)
    ordinary, foreign = surprisals(finite(ordinary)), surprisals(finite(foreign))
    defaults = torch.tensor([signal.weight for signal in signals], dtype=torch.float64)
    prior = 2 * defaults / defaults.sum() + 1 / len(signals)
    candidates = torch.from_numpy(np.random.default_rng(0).dirichlet(prior.numpy(), _CANDIDATES))
    usual, odd = (
        candidates @ (s[:_ROWS].clamp(max=_DAMPED) + (s[:_ROWS] - _DAMPED).clamp(min=0).log1p()).T
        for s in (ordinary, foreign)
    )
    usual = usual.sort(1).values
    # The share of ordinary rows above each foreign one.
    start, length = exponential_tail(usual)
    above = 1 - torch.searchsorted(usual, odd.minimum(start)).double() / (usual.shape[1] + 1)
    log_roots = (above.log() - (odd - start).clamp(min=0) / length) / 2
    merit = -min(len(foreign), _TRUSTED) * log_roots.logsumexp(1)
    weights = (defaults.sum() * merit.softmax(0) @ candidates).tolist()
    return {signal.name: weight for signal, weight in zip(signals, weights, strict=True)}
