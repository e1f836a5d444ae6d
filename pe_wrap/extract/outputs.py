"""Finds the main tensor, and any predicted variance, in whatever a model returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.nested import Path, children, walk

MAIN_KEYS = ("logits", "out", "output", "mean", "mu", "loc", "probs", "pred", "prediction", "predictions")

VARIANCE_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "var": lambda value: value,
    "log_var": torch.exp,
    "std": lambda value: value * value.abs(),  # Keeps the sign, so that a negative value is noticed.
    "log_std": lambda value: torch.exp(2 * value),
    "softplus_var": F.softplus,
    "softplus_std": lambda value: F.softplus(value).square(),
}
"""How `variance=` turns a model's second output into a variance."""


class Unexplained(Exception):
    """Why a layer does not explain a model's output. Whoever catches it adds the member and the remedy."""


class Slot(NamedTuple):
    """One of the members that a model returns together."""

    axis: int
    number: int
    members: int

    def pick(self, output: Any) -> Any:
        """Return the output as this member alone would give it. What has no such axis is left out."""
        if (members := _members_in(output, self.axis)) is None:
            return {key: self.pick(item) for key, item in (children(output) or {}).items()}
        if members != self.members:
            return None
        return output.select(self.axis, self.number) if isinstance(output, Tensor) else output[self.number]


def count_members(output: Any, axis: int) -> int | None:
    """Return the length of `axis` in the first part of the output that has one."""
    parts = children(output) or {}
    inner = (count_members(parts[key], axis) for key in sorted(parts, key=lambda key: key not in MAIN_KEYS))
    return _members_in(output, axis) or next(filter(None, inner), None)


def is_list_of_alike(output: Any) -> bool:
    """Tell whether `output` is a plain list or tuple whose items all hold tensors of the same shapes."""
    if type(output) not in (list, tuple) or not output:
        return False
    first, *others = ([tensor.shape for _, tensor in float_outputs(item)] for item in output)
    return bool(first) and all(shapes == first for shapes in others)


def _members_in(output: Any, axis: int) -> int | None:
    if isinstance(output, Tensor):
        return output.shape[axis] if output.ndim > 1 and -output.ndim <= axis < output.ndim else None
    return len(output) if axis == 0 and is_list_of_alike(output) else None


def float_outputs(output: Any) -> list[tuple[Path, Tensor]]:
    """List each floating-point tensor inside `output`, with the path to it."""
    return [(path, leaf) for path, leaf in walk(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def follow(output: Any, path: Path) -> Tensor:
    """Return the tensor at `path` inside `output`."""
    for key in path:
        output = (children(output) or {}).get(key)
    if not isinstance(output, Tensor):
        raise Unexplained(
            "the model returned another container, or member_axis= has another length, than on the first rows"
        )
    return output


def mean_and_noise(output: Any, path: Path, axis: int) -> tuple[Tensor, Tensor]:
    """Split a regression model's output: a pair, or one tensor with the means first along `axis`."""
    found = dict(float_outputs(output))
    mean = follow(output, path)
    if len(found) == 2:
        return mean, next(tensor for where, tensor in found.items() if where != path)
    if len(found) != 1 or mean.ndim < 2 or mean.shape[axis] % 2:
        raise Unexplained(
            "variance= needs an output of two tensors, or of one with K means and then K variances; "
            f"got shapes {[tuple(tensor.shape) for tensor in found.values()]}"
        )
    first, second = mean.chunk(2, dim=axis)
    return first, second
