"""Brings inputs to a model's device and type."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from ..base.nested import is_array, is_graph, is_table, leaves, map_leaves, tensors, to_tensor
from .calls import Call

_FLOAT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm)


class InputOptions(NamedTuple):
    """What the probe learnt about how a model takes its inputs."""

    cast: bool = True
    """False if it takes floats of another type than its weights, and may need their precision."""
    clone: bool = False
    """Whether it writes into its inputs, which other members and the user still need."""


class Conversion(NamedTuple):
    """How one kind of batch is converted. The first two are `InputOptions`'s."""

    cast: bool
    clone: bool
    tables_to_floats: bool = False
    """Whether whole numbers in a table become floats."""
    arrays_to_floats: bool = False
    """The same for NumPy's arrays, except for bytes: those are images that have yet to be scaled."""


class LengthsOnCpu(TorchFunctionMode):
    """Gives `pack_padded_sequence` its lengths on the CPU, though they went to the device with the other inputs."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._pack_padded_sequence:
            args = (args[0], args[1].cpu(), *args[2:])
        return func(*args, **(kwargs or {}))


def starts_with_floats(model: nn.Module) -> bool:
    """Tell whether the model's input goes straight into a layer that takes only floats."""
    if type(model).forward is nn.Sequential.forward:
        layers = (layer for layer in model.children() if not isinstance(layer, nn.Flatten | nn.Dropout | nn.Identity))
        return starts_with_floats(next(layers, nn.Identity()))
    return isinstance(model, _FLOAT_LAYERS)


def needs_cast(call: Call, like: Tensor) -> bool:
    """Tell whether any floats in `call` have another type than `like`."""
    arrays = [*tensors(call), *(to_tensor(leaf) for leaf in leaves(call) if is_array(leaf))]
    return any(tensor.is_floating_point() and tensor.dtype != like.dtype for tensor in arrays)


def convert(call: Call, like: Tensor, how: Conversion) -> Call:
    """Turn arrays into plain tensors, in containers of the model's own, which it may change."""
    device = like.device

    def convert_leaf(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # Its batch sizes must stay on the CPU.
            data = convert_leaf(leaf.data)
            return leaf.to(data)._replace(data=data)
        if not is_array(leaf):
            return leaf
        tensor = to_tensor(leaf)
        dtype = like.dtype if _is_cast(leaf, tensor, how) else tensor.dtype
        if tensor.dtype == dtype and tensor.device == device and not how.clone:
            return tensor
        return tensor.to(device, dtype, non_blocking=device.type == "cuda", copy=True)

    # A graph may hold tensors at any depth, which only it knows how to move.
    args = [arg if isinstance(arg, Tensor) or not is_graph(arg) else copy.copy(arg).to(device) for arg in call.args]
    return Call(tuple(map_leaves(convert_leaf, args)), call.kwargs and map_leaves(convert_leaf, call.kwargs))


def _is_cast(given: Any, tensor: Tensor, how: Conversion) -> bool:
    if tensor.is_floating_point():
        return how.cast
    if is_table(given):
        return how.tables_to_floats
    return how.arrays_to_floats and not isinstance(given, Tensor) and tensor.dtype in (torch.int32, torch.int64)
