"""Finds the main tensor, and any predicted variance, in whatever a model returns."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Path = tuple[str | int, ...]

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
    """Why a layer does not explain a model's output. The probe and the source add the member and the remedy."""


class Slot(NamedTuple):
    """One of the members that a model returns together."""

    axis: int
    number: int
    members: int

    def pick(self, output: Any) -> Any:
        """Return the output as this member alone would give it. What has no such axis is left out."""
        if (members := _members_in(output, self.axis)) is None:
            return {key: self.pick(item) for key, item in _children(output).items()}
        if members != self.members:
            return None
        return output.select(self.axis, self.number) if isinstance(output, Tensor) else output[self.number]


def count_members(output: Any, axis: int) -> int | None:
    """Return the length of `axis` in the first part of the output that has one."""
    children = _children(output)
    inner = (count_members(children[key], axis) for key in sorted(children, key=lambda key: key not in MAIN_KEYS))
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


def float_outputs(output: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Yield each floating-point tensor inside `output`, with the path to it."""
    if isinstance(output, Tensor):
        if output.is_floating_point():
            yield path, output
    else:
        for key, item in _children(output).items():
            yield from float_outputs(item, (*path, key))


def follow(output: Any, path: Path) -> Tensor:
    """Return the tensor at `path` inside `output`."""
    for key in path:
        output = _children(output).get(key)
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


def _children(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping | Tensor):
        return {} if isinstance(output, Tensor) else output
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        return output._asdict()
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, torch.distributions.Normal):
        return {"loc": output.loc, "scale": output.scale}
    return {key: getattr(output, key) for key in MAIN_KEYS if key in getattr(output, "__dict__", ())}
