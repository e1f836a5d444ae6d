"""Notices that a model has changed since its posterior was fitted."""

import functools
import hashlib
import operator
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..base.internals import edit_counts, own_weights, registries
from ..base.nested import leaves
from .model import Chained

_COPIED = 2**14
"""The most entries of a head that are compared along with the samples. A larger one is compared where it lies."""
_ALL = 2**22
"""Models with at most so many entries together are compared in full on each call. Of larger ones, so many are summed
for each row of a call, going on from where the last call stopped."""
_SUMS = 1021
"""A checksum has so many sums, so that swapped entries change it too."""
_SAMPLED = 16
"""Entries compared in each tensor outside the head of larger ones."""
_HASHED = 2**20
"""Entries hashed at a time. Each part of a float64 tensor is narrowed by itself, so stored digests depend on it."""


def digests(models: Iterable[nn.Module]) -> list[str]:
    """Hash each model's weights, and those of a module that occurs several times only once."""

    @functools.cache
    def of(model: nn.Module) -> str:
        if isinstance(model, Chained):
            return of(model.backbone) + of(model._own)
        weights, packed = (part for module in model.modules() for part in _own_parts(module)), _packed(model)
        return _hash(weights) + (f"+{_hash(packed)}" if packed else "")

    return list(map(of, models))


def matches(found: str, saved: str) -> bool:
    """Compare two digests. Those of format version 1 leave out packed quantised weights."""
    return saved in (found, found.partition("+")[0])


def _hash(weights: Iterable[Tensor]) -> str:
    """Take in shapes and values, whatever the device and the floating-point type."""
    hasher = hashlib.sha256()
    for tensor in weights:
        hasher.update(repr(tuple(tensor.shape)).encode())
        for part in _dense(tensor).reshape(-1).split(_HASHED):
            values = part.cpu()
            if values.is_floating_point() and values.dtype != torch.float32:
                narrow = values.float()
                values = narrow if values.dtype != torch.float64 or torch.equal(narrow.double(), values) else values
            hasher.update(values.contiguous().numpy().data)
    return hasher.hexdigest()


class Fingerprint(NamedTuple):
    """A model as it was when a posterior was fitted."""

    digest: str
    kinds: str | None = None
    """Its modules' classes. After `load`, they are those of the model that the file was loaded for."""


def kinds_of(model: nn.Module) -> str:
    """Name its modules' classes."""
    return " ".join(type(module).__name__ for module in model.modules())


class Snapshot:
    """All weights of small models. Of large ones, the `exact` tensors, and a sample and checksums of every other.

    It also has torch's count of each tensor's edits, which fused optimisers and edits through `.data` do not advance.
    A shared module counts once.
    """

    def __init__(self, models: Iterable[nn.Module], exact: Iterable[Tensor]) -> None:
        self.modules = list(dict.fromkeys(module for model in models for module in model.modules()))
        self._registries = [registry.values() for module in self.modules for registry in registries(module) if registry]
        self._items = list(chain.from_iterable(self._registries))
        weights = {id(part): part for module in self.modules for part in _own_parts(module) if not part.is_sparse}
        self._weights = list(weights.values())
        self._addresses = list(map(Tensor.data_ptr, self._weights))
        self._counted = [tensor for tensor in self._weights if not tensor.is_inference()]
        self._edits = edit_counts(self._counted)
        if sum(map(Tensor.numel, self._weights)) <= _ALL:
            exact = (tensor for tensor in self._weights if tensor.itemsize > 1 and not tensor.is_quantized)
        # Views of the watched entries, so that reading those on a device takes one operation.
        whole, self._small = {id(tensor) for tensor in exact}, dict[torch.device, list[Tensor]]()
        self._large = list[Tensor]()
        for key, tensor in weights.items():
            if key in whole and (tensor.numel() > _COPIED or not tensor.is_contiguous()):
                self._large.append(tensor.detach())
            elif not tensor.is_quantized and tensor.numel():
                view = tensor.detach().view(-1) if key in whole else _sample(tensor.detach())
                self._small.setdefault(tensor.device, []).append(view)
        with torch.inference_mode(False):
            self._values = [tensor.clone() for tensor in self._read()]
            others = (tensor for key, tensor in weights.items() if key not in whole and not tensor.is_quantized)
            self._blocks = [block for tensor in others for block in _blocks(tensor)]
            self._checksums = list(map(_checksum, self._blocks))
        self._turn = 0

    def is_current(self) -> bool:
        """Tell whether the models still hold the very modules and memory that it watches."""
        items = list(chain.from_iterable(self._registries))
        same = len(items) == len(self._items) and all(map(operator.is_, items, self._items))
        return same and list(map(Tensor.data_ptr, self._weights)) == self._addresses

    def holds(self, rows: float) -> bool:
        """Tell whether that memory has kept its values, with work that so many `rows` of a call can afford."""
        turns, entries = list[int](), 0
        while len(turns) < len(self._blocks) and entries < rows * _ALL:
            turns.append((self._turn + len(turns)) % len(self._blocks))
            entries += 2 * len(self._blocks[turns[-1]])
        found = [*self._read(), *(_checksum(self._blocks[turn]) for turn in turns)]
        expected = [*self._values, *(self._checksums[turn] for turn in turns)]
        if edit_counts(self._counted) != self._edits or not _equal(found, expected):
            return False
        self._turn = turns[-1] + 1 if turns else self._turn
        return True

    def agrees(self, other: "Snapshot") -> bool:
        """Tell whether another has the same classes of modules, edits and values, on the same devices."""
        first, second = (
            [*map(type, s.modules), *((t.shape, t.dtype, t.device) for t in s._values)] for s in (self, other)
        )
        if first != second or self._edits != other._edits or len(self._blocks) != len(other._blocks):
            return False
        return _equal([*self._values, *self._checksums], [*other._values, *other._checksums])

    def _read(self) -> list[Tensor]:
        # As bytes, NaN equals itself.
        return [*(torch.cat(views).view(torch.uint8) for views in self._small.values()), *self._large]


def _blocks(tensor: Tensor) -> tuple[Tensor, ...]:
    """View the memory that a tensor spans as 64-bit words, in blocks of about `_ALL` floats."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first, end = tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + span) * tensor.itemsize
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    words = memory[first // 8 * 8 : min(end + 7, len(memory)) // 8 * 8]
    return words.view(torch.int64).split(_ALL // 2) if len(words) else ()


def _checksum(words: Tensor) -> Tensor:
    whole = len(words) // _SUMS * _SUMS
    return torch.cat([words[:whole].view(-1, _SUMS).sum(0), words[whole:]])


def _equal(found: list[Tensor], expected: list[Tensor]) -> bool:
    """Compare tensors, and wait once for each accelerator."""
    differences = dict[torch.device, list[Tensor]]()
    for one, other in zip(found, expected, strict=True):
        if not one.is_cpu:
            differences.setdefault(one.device, []).append((one != other).any())
        elif not torch.equal(one, other):
            return False
    return not any(torch.stack(own).any() for own in differences.values())


def _own_parts(module: nn.Module) -> list[Tensor]:
    return [part for tensor in own_weights(module).values() for part in _inner(tensor)]


def _inner(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that hold the values of a quantised subclass, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in _inner(getattr(tensor, name))]


def _packed(model: nn.Module) -> list[Tensor]:
    """Return the weights of torch's quantised modules, which are neither parameters nor buffers."""

    def unpacked(value: object) -> list[Tensor]:
        if isinstance(value, torch.ScriptObject):
            return [tensor for leaf in leaves(value.__getstate__()) for tensor in unpacked(leaf)]
        return [value] if isinstance(value, Tensor) else []

    values = (value for module in model.modules() for value in vars(module).values())
    return [tensor for value in values if isinstance(value, torch.ScriptObject) for tensor in unpacked(value)]


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.dequantize() if tensor.is_quantized else tensor.coalesce().values() if tensor.is_sparse else tensor


def _sample(tensor: Tensor) -> Tensor:
    """View up to `_SAMPLED` entries spread along the tensor's diagonal, the same ones in any memory format."""
    count = min(_SAMPLED, max(tensor.shape, default=1))
    steps = [(size - 1) // max(count - 1, 1) for size in tensor.shape]
    tensor = tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
    return tensor.as_strided((count,), (sum(a * b for a, b in zip(steps, tensor.stride(), strict=True)),))
