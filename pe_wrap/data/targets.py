"""Targets that come apart from their inputs, for a prediction that has been made."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..base.rows import IGNORED
from .calls import target_tensor, targets_in
from .labels import numbered
from .language import next_tokens
from .schema import Names, aligned, check_order


class TargetForm(NamedTuple):
    """How an ensemble reads targets."""

    ignore_index: int = IGNORED
    labels: Mapping[str, int] = {}
    """The output that each name of a label stands for."""
    columns: Names = ()
    shifts: bool = False
    """See `Language`."""

    def read(self, targets: Any, index: Any, labels: Tensor | None) -> Tensor:
        """Return them as numbers, for rows with pandas' `index` and, unless it is a regression, predicted `labels`."""
        targets = targets_in(targets) if isinstance(targets, Mapping) else targets
        if self.shifts and labels is not None and isinstance(targets, Tensor) and _same_memory(targets, labels):
            raise ValueError(
                "A causal model's targets are its input tokens, which are then shifted, but the prediction's own "
                "labels are next tokens already. Their log-probabilities are out.probs.amax(-1).log()."
            )
        check_order(None if index is None else index.to_series(), targets)
        named = numbered(aligned(targets, self.columns), self.labels)
        given = target_tensor(named, self.ignore_index, discrete=labels is not None)
        if given is None:
            raise TypeError("targets must hold the labels of the prediction's rows; got None.")
        if labels is None or given.numel() != labels.numel():
            return given
        given = given.nan_to_num(IGNORED)
        return next_tokens(given.reshape(labels.shape), labels.cpu() == IGNORED, IGNORED) if self.shifts else given


def _same_memory(first: Tensor, second: Tensor) -> bool:
    """Equal values would not tell, since a model may well predict that each token repeats."""
    return first.numel() > 0 and first.data_ptr() == second.data_ptr()
