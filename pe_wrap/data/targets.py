"""Targets into numbers: labels that are given by name, and targets that come after their prediction."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.checks import brief
from ..base.nested import cells, is_array, is_table, leaves
from ..base.rows import IGNORED
from .calls import target_tensor, targets_in
from .schema import Names, aligned, check_order

NAMES_REMEDY = (
    "Pass class numbers, name the classes in the model's config.label2id, or pass a pandas Categorical whose "
    "categories are in the order of the outputs."
)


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


def next_tokens(labels: Tensor, padded: Tensor, ignore_index: int) -> Tensor:
    """Give each position the label of the one after it, unless that is padding."""
    return torch.cat([labels.masked_fill(padded, ignore_index)[..., 1:], labels[..., :1] * 0 + ignore_index], dim=-1)


def categories_of(targets: Any, known: Mapping[str, int]) -> dict[str, int]:
    """Number the names of a Categorical or an Enum, unless the config has other names than LABEL_0 and so on."""
    is_column = is_table(targets) and targets.shape[1:] == (1,)
    categories = getattr(next(iter(targets.dtypes)) if is_column else getattr(targets, "dtype", None), "categories", ())
    names = list(categories) if is_table(categories) else []  # Those of a polars Categorical have no order.
    if any(name != f"LABEL_{number}" for name, number in known.items()) or not unknown_names(names, known):
        return {}
    return {name: number for number, name in enumerate(names)}


def unknown_names(values: Iterable[Any], known: Mapping[str, int]) -> list[str]:
    """List the strings that are neither known names nor numbers written out."""
    names = {str(value) for value in values if isinstance(value, str)} - known.keys()
    return sorted(name for name in names if not _is_number(name))


def holds_names(targets: Any) -> bool:
    """Tell whether there are strings in an array, a column, a frame or a list."""
    if isinstance(targets, np.ndarray) or is_table(targets):
        values = cells(targets)
        return values.dtype.kind in "OUT" and any(isinstance(value, str) for value in values.flat)
    return not is_array(targets) and any(isinstance(leaf, str) for leaf in leaves(targets))


def numbered(targets: Any, known: Mapping[str, int]) -> Any:
    """Replace names by their numbers, or refuse them. Other targets stay as they are."""
    if not holds_names(targets):
        return targets
    values, known = cells(targets, object), categories_of(targets, known) or known
    if unknown := unknown_names(values.flat, known):
        raise ValueError(
            f"Labels must be numbers unless something says which outputs they stand for; got {brief(unknown[:10])}. "
            + NAMES_REMEDY
        )
    return np.array([known.get(value, value) for value in values.flat], dtype=object).reshape(values.shape)


def _is_number(name: str) -> bool:
    try:
        float(name)
    except ValueError:
        return False
    return True
