"""One member's running sums for the signals of novelty."""

import torch
from torch import Tensor

from ..base.features import HeadFeatures
from ..base.precision import without_autocast
from ..base.rows import chunks, moved, take
from ..base.sums import zero_sums
from ..capture.head import Head
from ..capture.source import Source
from ..novelty import FITTED, Signal
from ..novelty.base import HEAD_WIDTH, Widths, side_by_side
from ..tasks import Task

_ROWS = 1024


def layer_widths(head: Head, width: int) -> Widths:
    """Return what each layer adds to the signals' features, for a head whose φ has this `width`."""
    return *(tap.size for tap in head.taps), min(width - head.has_bias, HEAD_WIDTH)


class SignalSums:
    """Sums in float64, in memory that does not grow with the rows."""

    def __init__(self, source: Source, head: Head, task: Task, device: torch.device) -> None:
        self._source, self._task, self.widths = source, task, layer_widths(head, head.width(source.model))
        groups = task.groups(head.outputs)
        self.sums = {name: zero_sums(kind.sum_shapes(groups, self.widths), device) for name, kind in FITTED.items()}
        # Small batches are gathered first: each addition has a cost that does not depend on the rows.
        self._layers, self._memberships = (
            torch.empty(_ROWS, columns, dtype=torch.float64, device=device) for columns in (sum(self.widths), groups)
        )
        self._views = {name: kind.view([self.widths], self._layers) for name, kind in FITTED.items()}
        self._waiting = 0

    def add(self, features: HeadFeatures, kept: Tensor | None) -> None:
        """Add the `kept` rows of a batch, or all of them."""
        device = self._layers.device
        for rows in chunks(len(features.mean) if kept is None else kept, _ROWS):
            mean = moved(take(features.mean, rows), torch.float64, device)
            if self._waiting + len(mean) > _ROWS:
                self.flush()
            slots, self._waiting = slice(self._waiting, self._waiting + len(mean)), self._waiting + len(mean)
            self._layers[slots] = side_by_side(features, rows, torch.float64, device)
            self._memberships[slots] = self._task.memberships(mean)

    def flush(self) -> None:
        """Add the rows that are waiting to the sums."""
        layers, memberships, self._waiting = self._layers[: self._waiting], self._memberships[: self._waiting], 0
        with without_autocast(layers.device):
            for name, kind in FITTED.items():
                kind.add(self.sums[name], self._views[name](layers[None])[0], memberships)

    def finish(self) -> dict[str, Signal]:
        """Return the fitted signals."""
        if not all(total.isfinite().all() for sums in self.sums.values() for total in sums.values()):
            raise ValueError(
                f"{self._source.label} has NaN or infinity in a layer that novelty reads, though its outputs are "
                "finite. Pass novelty_layers= with other layers, or () for none."
            )
        return {name: kind.from_sums(self.sums[name], self.widths) for name, kind in FITTED.items()}
