"""Brings inputs to a model's device and type."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..base.nested import fields_of, is_array, is_subclass, is_table, leaves, map_leaves, tensors, to_tensor
from .calls import Call
from .examples import is_graph


class Feeding(NamedTuple):
    """What the probe learnt about how a model takes its inputs."""

    cast: bool = True
    """False if it takes floats of another type than its weights, and may need their precision."""
    clone: bool = False
    """Whether it writes into its inputs, which other members and the user still need."""


def conversions(call: Call, like: Tensor, wants_indices: bool, feeding: Feeding) -> Iterator[dict[str, Any]]:
    """Yield options for `convert`: the likeliest, then any others that give a different result."""
    yield {"feeding": feeding}
    arrays = [(leaf, to_tensor(leaf)) for leaf in leaves(call) if is_array(leaf)]
    if not feeding.cast and needs_cast(call, like):
        yield {"feeding": feeding._replace(cast=True)}
    # Bytes are left out: they are images that have yet to be scaled.
    if not wants_indices and any(
        not isinstance(leaf, Tensor) and t.dtype in (torch.int32, torch.int64) for leaf, t in arrays
    ):
        yield {"feeding": feeding, "whole_numbers": True}
    if any(map(is_subclass, tensors(call))):
        yield {"feeding": feeding, "subclasses": True}
    if not like.is_cpu and any(_may_be_lengths(tensor) for _, tensor in arrays):
        yield {"feeding": feeding, "move_lengths": False}


def needs_cast(call: Call, like: Tensor) -> bool:
    """Tell whether any floats in `call` have another type than `like`."""
    arrays = (to_tensor(leaf) for leaf in leaves([call, *map(fields_of, leaves(call))]) if is_array(leaf))
    return any(tensor.is_floating_point() and tensor.dtype != like.dtype for tensor in arrays)


def convert(
    call: Call,
    like: Tensor,
    wants_indices: bool,
    feeding: Feeding,
    whole_numbers: bool = False,
    move_lengths: bool = True,
    subclasses: bool = False,
) -> Call:
    """Turn arrays into plain tensors, in containers of the model's own, which it may change.

    A table of whole numbers becomes floats, unless the model `wants_indices`.
    """

    def convert_leaf(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # Its batch sizes must stay on the CPU.
            data = convert_leaf(leaf.data)
            return leaf.to(data)._replace(data=data)
        if not is_array(leaf):
            return convert_fields(leaf) if fields_of(leaf) else leaf
        tensor = leaf if subclasses and isinstance(leaf, Tensor) else to_tensor(leaf)
        numbers = (is_table(leaf) and not wants_indices) or (whole_numbers and not isinstance(leaf, Tensor))
        dtype = like.dtype if (feeding.cast if tensor.is_floating_point() else numbers) else tensor.dtype
        device = like.device if move_lengths or not _may_be_lengths(tensor) else tensor.device
        if tensor.dtype == dtype and tensor.device == device and not feeding.clone:
            return tensor
        return tensor.to(device, dtype, non_blocking=device.type == "cuda", copy=True)

    def convert_fields(record: Any) -> Any:
        record = copy.copy(record)
        if dataclasses.is_dataclass(record):
            for name, value in fields_of(record).items():
                object.__setattr__(record, name, map_leaves(convert_leaf, value))
            return record
        record = record.to(like.device) if is_graph(record) else record
        for name, value in fields_of(record).items():
            if isinstance(value, Tensor) and (converted := convert_leaf(value)) is not value:
                setattr(record, name, converted)
        return record

    return map_leaves(convert_leaf, call)


def _may_be_lengths(tensor: Tensor) -> bool:
    """Tell whether it could be the lengths that `pack_padded_sequence` wants on the CPU."""
    return tensor.ndim == 1 and tensor.dtype == torch.int64
