"""Brings inputs to a model's device and type."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..base.nested import is_array, is_graph, is_subclass, is_table, leaves, map_leaves, tensors, to_tensor
from .calls import Call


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
    """The same for NumPy's arrays."""
    keep_subclasses: bool = False
    move_lengths: bool = True
    """False if what could be the lengths for `pack_padded_sequence` stays on the CPU."""


def conversions(call: Call, like: Tensor, wants_indices: bool, input_options: InputOptions) -> Iterator[Conversion]:
    """Yield the likeliest for a model whose first weight is `like`, then any others that give a different result."""
    yield (usual := Conversion(*input_options, tables_to_floats=not wants_indices))
    if not input_options.cast and needs_cast(call, like):
        yield usual._replace(cast=True)
    others = [to_tensor(leaf) for leaf in leaves(call) if is_array(leaf) and not isinstance(leaf, Tensor)]
    # Bytes are left out: they are images that have yet to be scaled.
    if not wants_indices and any(tensor.dtype in (torch.int32, torch.int64) for tensor in others):
        yield usual._replace(arrays_to_floats=True)
    if any(map(is_subclass, tensors(call))):
        yield usual._replace(keep_subclasses=True)
    if not like.is_cpu and any(map(_may_be_lengths, [*tensors(call), *others])):
        yield usual._replace(move_lengths=False)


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
        if isinstance(leaf, Tensor):
            tensor, floats = leaf if how.keep_subclasses else to_tensor(leaf), False
        elif is_array(leaf):
            tensor, floats = to_tensor(leaf), how.arrays_to_floats or (how.tables_to_floats and is_table(leaf))
        else:
            return leaf
        dtype = like.dtype if (how.cast if tensor.is_floating_point() else floats) else tensor.dtype
        target = device if how.move_lengths or not _may_be_lengths(tensor) else tensor.device
        if tensor.dtype == dtype and tensor.device == target and not how.clone:
            return tensor
        return tensor.to(target, dtype, non_blocking=target.type == "cuda", copy=True)

    # A graph may hold tensors at any depth, which only it knows how to move.
    args = [arg if isinstance(arg, Tensor) or not is_graph(arg) else copy.copy(arg).to(device) for arg in call.args]
    return Call(tuple(map_leaves(convert_leaf, args)), call.kwargs and map_leaves(convert_leaf, call.kwargs))


def _may_be_lengths(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and tensor.dtype == torch.int64
