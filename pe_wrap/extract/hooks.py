"""Summarises the inputs of earlier layers as a forward pass goes by, without the positions that are padding."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base.internals import is_vmapped
from ..base.nested import plain, tensors
from ..base.rows import as_rows, folded
from ..base.settings import at_least_float32
from ..base.table import Pooled
from .huggingface.language import ATTENTION_MASK
from .operations import OWN, WEIGHT_SECOND, Function

CHANNEL_AXES: dict[Function, int] = {
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), 1),
    **dict.fromkeys((F.linear, torch.addmm, torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, F.embedding), -1),
}
"""The calls that a hook can read, with the axis that holds their channels. An embedding is read at its output."""
_FEW = 2**13
"""Up to so many entries, an operation takes longer to start than to run."""
Inputs = Mapping[str, Tensor]
"""A call's tensors by name; see `Signature.named`."""


class FeatureHook(NamedTuple):
    """An earlier layer, and how to read it."""

    weight: str
    width: int
    """The channels that it keeps. Further ones are added to these in turn."""
    batch_axis: int = 0
    local: bool = False
    """Whether each position of the output reads its own place in the layer, and not the example's average."""
    varying: bool = False
    """Whether it gives each channel's deviation over the example's positions, after its average."""

    @property
    def layer(self) -> str:
        """The name of the module that holds the weight."""
        name = self.weight.removeprefix(f"{OWN}.")
        return name.rpartition(".")[0] or name

    @property
    def size(self) -> int:
        """How many numbers it gives for a row."""
        return self.width * (1 + self.varying)


Summaries = dict[FeatureHook, Tensor]
"""What each hook gave: (B, size), or (B, *positions, size) if it is local."""


class Padding(NamedTuple):
    """An input that marks padding."""

    input: str
    value: int | None
    """What it holds at a padded position, as a mask or the tokens themselves do. None if it holds the lengths.

    Among floats, 1 stands for anything but 0, which covers masks that are added to attention's scores.
    """
    of_outputs: bool = False
    """Whether its positions are those of the model's output too."""

    def real(self, inputs: Inputs, count: int) -> Tensor | None:
        """Return (B, count): which of `count` positions are real. None if this batch does not say."""
        given = inputs.get(self.input)
        if given is None or given.ndim not in ((1,) if self.value is None else (2, 3, 4)):
            return None
        if self.value is None:
            return torch.arange(count, device=given.device) < given[:, None]
        real = given == 0 if self.value == 1 and given.is_floating_point() else given != self.value
        if real.ndim == 4:  # Hugging Face adds a float mask of this shape, whatever it did with the fit's.
            real = (given == given.amax() if self.value == 0 and given.is_floating_point() else real).any(1)
        if real.ndim == 3 and self._has_keys_last(inputs):  # A real position attends to itself.
            real = real[:, 0] if real.shape[1] == 1 else real.diagonal(dim1=1, dim2=2)
        real = real.any(2) if real.ndim == 3 else real
        if real.shape[1] <= count:
            return real if real.shape[1] == count else None
        if self.input != ATTENTION_MASK:
            return real[:, :count]
        if (chosen := inputs.get("logits_to_keep")) is not None and chosen.shape == (count,):
            return real[:, chosen]
        # A cache and `logits_to_keep` leave the last positions. Unpacking leaves the first, as far as any is real.
        unpacked = real[:, count - 1].any() & ~real[:, count:].any()
        return (unpacked & real[:, :count]) | (~unpacked & real[:, -count:])

    def lengths(self, inputs: Inputs) -> list[int]:
        """List the numbers of positions that it may describe."""
        if self.value is None:
            return list(dict.fromkeys(n for t in inputs.values() if t.ndim in (2, 3) for n in t.shape[1:]))
        return [inputs[self.input].shape[self._axis(inputs)]]

    def padded(self, inputs: Inputs, kept: slice) -> Tensor:
        """Return its input with all positions but those `kept` marked as padding."""
        given, axis = inputs[self.input], self._axis(inputs)
        if self.value is None:
            return given.clamp(max=kept.stop)
        additive = self.value == 1 and given.is_floating_point() and not (given > 0).any()
        marked = torch.full_like(given, min(float(given.min()), -1e4) if additive else self.value)
        marked.movedim(axis, 0)[kept] = given.movedim(axis, 0)[kept]
        return marked

    def _axis(self, inputs: Inputs) -> int:
        ndim = inputs[self.input].ndim
        return ndim - 1 if self._has_keys_last(inputs) else 1 + (ndim == 4)

    def _has_keys_last(self, inputs: Inputs) -> bool:
        """Tell a mask of (B, ..., 1 or L, L) from the features, or a mask of them, (B, L, D)."""
        given = inputs[self.input]
        features = self.input == next(iter(inputs)) and "mask" not in self.input
        return given.ndim > 2 and not features and given.shape[-2] in (1, given.shape[-1])


def holds_a_mask(given: Tensor) -> bool:
    """Tell whether it has only zeros and ones, or only zeros and numbers that silence a softmax."""
    return bool(((given == 0) | (given == 1)).all()) or _is_additive(given)


def _is_additive(given: Tensor) -> bool:
    return given.is_floating_point() and bool(((given == 0) | (given < -50)).all())


def candidates(model: nn.Module, inputs: Inputs, compared: Iterable[Padding] = ()) -> Iterator[tuple[Padding, bool]]:
    """Yield what might mark padding, the likeliest first, and whether it is declared, by the model or by a name.

    `compared` has the numbers that the model was seen to compare its inputs with. The manual lists the names.
    """
    first, masks = next(iter(inputs)), set()
    for name in sorted(inputs, key=lambda name: (name != ATTENTION_MASK, "mask" not in name)):
        given, declared = inputs[name], "mask" in name or "pad" in name
        has_mask_shape = given.ndim == 2 or (given.ndim in (3, 4) and name != first)
        if (has_mask_shape or declared) and holds_a_mask(given):
            masks.add(name)
            yield from ((padding, declared) for padding in _readings_of_mask(name, inputs))
        elif given.ndim == 1 and not given.is_floating_point() and (given > 0).all():
            yield Padding(name, None), "len" in name
    sequences = [name for name, given in inputs.items() if given.ndim in (2, 3) and name not in masks]
    yield from ((padding, True) for padding in compared if padding.input in sequences)
    token = next((module.padding_idx for module in model.modules() if isinstance(module, nn.Embedding)), None)
    for name, given in inputs.items():
        if given.ndim == 2 and not given.is_floating_point() and name in sequences:
            yield Padding(name, token or 0), token is not None
        elif given.ndim == 3 and name == first:
            yield Padding(name, 0), False


def _readings_of_mask(name: str, inputs: Inputs) -> Iterator[Padding]:
    """Yield the values that may stand for padding in a mask: those that leave every row a real position."""
    if _is_additive(inputs[name]):
        values = [1]
    elif name == ATTENTION_MASK:
        values = [0]
    else:
        values = [1, 0] if "pad" in name else [0, 1]
    for padding in (Padding(name, value) for value in values if inputs[name].ndim > 1):
        real = padding.real(inputs, *padding.lengths(inputs))
        if real is not None and real.any(1).all():
            yield padding


class JointSummaries:
    """Holds back several members' small activations, to summarise those of one shape in one set of operations."""

    def __init__(self) -> None:
        self._groups: dict[tuple[Any, ...], list[tuple[Summaries, FeatureHook, Tensor]]] = {}

    def add(self, into: Summaries, hook: FeatureHook, values: Tensor, channel_axis: int) -> None:
        """Keep a copy, since the model may go on to change `values` in place."""
        key = (channel_axis, hook.width, hook.varying, values.shape, values.dtype, values.device)
        self._groups.setdefault(key, []).append((into, hook, values.clone()))

    def finish(self) -> None:
        """Put each summary where `add` was told to."""
        for (channel_axis, *_), group in self._groups.items():
            targets, hooks, activations = zip(*group, strict=True)
            joined = _channels_last(torch.cat(activations), channel_axis)
            summaries = _summary(joined, hooks[0], real=None).chunk(len(group))
            for into, hook, summary in zip(targets, hooks, summaries, strict=True):
                into[hook] = summary


class Hooks:
    """Collects one pass's `summaries`, each from the first call that uses its hook's weight."""

    def __init__(
        self,
        wanted: Mapping[int, Sequence[FeatureHook]],
        padding: Padding | None,
        inputs: Inputs,
        joint: JointSummaries | None = None,
    ) -> None:
        """`wanted` has the hooks by their weights' ids. With `joint`, some summaries come only when that finishes."""
        self.summaries: Summaries = {}
        self.inputs = inputs
        self._waiting = dict(wanted)
        self._padding = padding
        self._joint = None if padding else joint
        self._examples = 0
        for given in inputs.values():
            if given.ndim:
                self._examples = given.shape[0]
                break

    def see(self, function: Function, args: Any, kwargs: Any, result: Any) -> None:
        """Read a call's activation, if a hook is waiting for its weight."""
        if not self._waiting or function not in CHANNEL_AXES:
            return
        given = args[:2] if function in WEIGHT_SECOND and len(args) > 1 else tensors((args, kwargs))
        for tensor in given:
            for hook in self._waiting.pop(id(tensor), ()):
                values = result if function is F.embedding else given[1 if function is torch.addmm else 0]
                self._read(hook, function, plain(values))

    def _read(self, hook: FeatureHook, function: Function, values: Tensor) -> None:
        is_ordinary = values.layout == torch.strided and not values.is_nested and not is_vmapped(values)
        if not is_ordinary or values.ndim < 2 + hook.batch_axis:
            return
        by_example = not hook.local and not hook.batch_axis
        if self._joint and by_example and 0 < values.numel() <= _FEW and values.shape[0] == self._examples:
            self._joint.add(self.summaries, hook, values, CHANNEL_AXES[function])
            return
        values = _channels_last(values, CHANNEL_AXES[function])
        if hook.batch_axis:
            values = values.transpose(0, 1)
        if values.shape[0] != self._examples:
            if not self._examples or values.shape[0] % self._examples:
                return
            # The model has folded positions or windows into the batch axis.
            values = values.reshape(self._examples, -1, values.shape[-1])
        self._summarise(hook, function, values)

    def _summarise(self, hook: FeatureHook, function: Function, values: Tensor) -> None:
        real = None
        if self._padding and not hook.local and (count := math.prod(values.shape[1:-1])) > 1:
            real = self._padding.real(self.inputs, count)
        self.summaries[hook] = _summary(values, hook, real)


def by_row(summary: Tensor | None, hook: FeatureHook, positions: tuple[int, ...]) -> Pooled | None:
    """Match a summary to the rows of an output. Return None if the layer did not run, or saw other examples."""
    if summary is None or summary.shape[0] != positions[0] or summary.shape[-1] != hook.size:
        return None
    index = None if len(positions) == 1 else _nearest(summary.shape[:-1], positions, summary.device)
    return as_rows(summary, -1), index


def _channels_last(values: Tensor, axis: int) -> Tensor:
    return values if axis == -1 else values.movedim(axis, -1)


def _summary(values: Tensor, hook: FeatureHook, real: Tensor | None) -> Tensor:
    """Reduce (B, *positions, channels) over the `real` positions, into a tensor that the model cannot change later."""
    dtype = at_least_float32(values.dtype)
    if hook.local or (values.ndim == 2 and not hook.varying):
        if values.shape[-1] <= hook.width or values.dtype != dtype:  # Otherwise folding makes the copy.
            values = values.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return folded(values, hook.width)
    if values.ndim == 2:
        values = values[:, None]
    axes = tuple(range(1, values.ndim - 1))
    if real is None and not torch.compiler.is_compiling() and 0 < values.numel() <= _FEW and values.dtype == dtype:
        # On more entries this one operation is up to twenty times slower than its steps.
        deviation, mean = torch.std_mean(values, axes, correction=0)
    else:
        counted = None if real is None else real.to(values.device).reshape(*values.shape[:-1], 1)
        deviation = mean = _average(values, axes, counted)
        if hook.varying:
            centred = values - mean.view(mean.shape[0], *[1] * len(axes), mean.shape[1])
            deviation = _average(centred.square_(), axes, counted).sqrt_()
    if not hook.varying:
        return folded(mean, hook.width)
    return torch.cat([folded(mean, hook.width), folded(deviation, hook.width)], dim=1)


def _average(values: Tensor, axes: tuple[int, ...], counted: Tensor | None) -> Tensor:
    dtype = at_least_float32(values.dtype)
    if counted is None:
        return values.mean(axes, dtype=dtype)
    return torch.where(counted, values, 0).sum(axes, dtype=dtype) / counted.sum(axes).clamp(min=1)


def _nearest(grid: Sequence[int], positions: Sequence[int], device: torch.device) -> Tensor:
    """Return, for each of the `positions`, the flat index of the place in `grid` that it lies over."""
    index = torch.zeros((), dtype=torch.long, device=device)
    for axis, count in enumerate(positions):
        size = grid[axis] if axis < len(grid) else 1
        index = index[..., None] * size + torch.arange(count, device=device) * size // count
    return index.flatten()
