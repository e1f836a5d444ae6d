"""What every signal provides. N members, B rows, D features, F features of all layers, G clusters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.features import HeadFeatures
from ..base.rows import Rows, moved
from ..base.stacking import folded

HEAD_WIDTH = 256
"""The most of the head's features that stand beside the earlier layers'."""

Widths = tuple[int, ...]
"""The number of features that each layer has among those of all layers. The head's come last."""


class Shown(NamedTuple):
    """What the members show of some rows."""

    phi: Tensor
    """(N, B, D)."""
    layers: Tensor
    """(N, B, F); see `side_by_side`."""
    memberships: Tensor
    """(N, B, G): each row's share in each cluster, which is the member's own probability of that class."""


Scorer = Callable[[Shown], dict[str, Tensor]]
"""Gives named (N, B) values, which are high for unusual rows."""


class Signal(ABC):
    """What one member's training rows say of ordinary ones. Subclasses are frozen dataclasses of float64 tensors."""

    @classmethod
    @abstractmethod
    def scorer(cls, members: Sequence[Any], widths: Sequence[Widths], like: Tensor) -> Scorer:
        """Prepare all members' records for the type and device of `like`."""


def side_by_side(features: HeadFeatures, rows: Rows, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return (B, F): the features of the earlier layers and of the head."""
    inputs = features.inputs(rows)
    inputs = inputs[:, : inputs.shape[1] - (features.has_bias and not features.append_one)]
    *earlier, head = (moved(part, dtype, device) for part in (*features.earlier(rows), inputs))
    return torch.cat([*earlier, folded(head, HEAD_WIDTH)], dim=1)
