"""Notices that a model has changed since its posterior was fitted."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..base.nested import leaves
from .backbone import Chained

_SAMPLED = 16
"""Entries compared in each tensor outside the head."""


def digests(models: Iterable[nn.Module]) -> list[str]:
    """Hash each model's weights, and those of a module that occurs several times only once."""

    @functools.cache
    def of(model: nn.Module) -> str:
        if isinstance(model, Chained):
            return of(model.backbone) + of(model._own)
        packed = _packed(model)
        return _hash(tensor for _, tensor in _weights(model)) + (f"+{_hash(packed)}" if packed else "")

    return list(map(of, models))


def matches(found: str, saved: str) -> bool:
    """Compare two digests. Those of format version 1 leave out packed quantised weights."""
    return saved in (found, found.partition("+")[0])


def _hash(weights: Iterable[Tensor]) -> str:
    """Take in shapes and values, whatever the device and the floating-point type."""
    hasher = hashlib.sha256()
    for tensor in weights:
        hasher.update(repr(tuple(tensor.shape)).encode())
        for part in _dense(tensor).reshape(-1).split(2**20):
            values = part.cpu()
            if values.is_floating_point() and values.dtype != torch.float32:
                narrow = values.float()
                values = narrow if values.dtype != torch.float64 or torch.equal(narrow.double(), values) else values
            hasher.update(values.contiguous().numpy().data)
    return hasher.hexdigest()


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """A model as it was when a posterior was fitted."""

    digest: str
    kinds: str | None = None
    """Its modules' classes, unless they are to be taken from the first model whose digest matches."""


class Sentinel:
    """Compares the head exactly, and a sample of every other tensor, with their values when the digest matched.

    `Tensor._version` would be cheaper, but fused optimisers and edits through `.data` do not advance it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._known: WeakKeyDictionary[Fingerprint, tuple[_View, str, list[Tensor]]] = WeakKeyDictionary()

    def take(self, head: Collection[Tensor], digest: str) -> Fingerprint:
        """Return the fingerprint of the model as it is now, given its digest."""
        fingerprint = Fingerprint(digest, _kinds(self._model.modules()))
        self._remember(fingerprint, {name for name, t in _weights(self._model) if any(t is part for part in head)})
        return fingerprint

    def modules(self, fingerprint: Fingerprint, head: Callable[[], Collection[Tensor]]) -> list[nn.Module] | None:
        """Return the model's modules, or None if it has changed."""
        if fingerprint not in self._known:
            if not matches(digests([self._model])[0], fingerprint.digest):
                return None
            now = self.take(head(), fingerprint.digest)
            view, kinds, expected = self._known[now]
            self._known[fingerprint] = view, fingerprint.kinds or kinds, expected
        view, kinds, expected = self._known[fingerprint]
        if not view.is_current():
            view = _View(self._model, view.exact)
            self._known[fingerprint] = view, kinds, expected
        found = view.read()
        if len(found) != len(expected) or view.kinds != kinds:
            return None
        pairs = zip(found, expected, strict=True)
        if not all(a.dtype == b.dtype and a.device == b.device and torch.equal(a, b) for a, b in pairs):
            if not all(map(_same_values, found, expected)):
                return None
            self._remember(fingerprint, view.exact)
        return view.modules

    def _remember(self, fingerprint: Fingerprint, exact: Collection[str]) -> None:
        with torch.inference_mode(False):
            view = _View(self._model, exact)
            self._known[fingerprint] = view, view.kinds, [tensor.clone() for tensor in view.read()]


class _View:
    """Views of the watched entries, so that reading them all takes one operation."""

    def __init__(self, model: nn.Module, exact: Collection[str]) -> None:
        self.exact, self.modules = exact, list(model.modules())
        self.kinds = _kinds(self.modules)
        self._registries = [
            (registry, list(registry.values()))
            for module in self.modules
            for registry in (module._modules, module._parameters, module._buffers)
            if registry
        ]
        weights = list(_weights(model))
        self._tensors = [tensor for _, tensor in weights]
        self._addresses = self._read_addresses()
        self._exact = [tensor.detach() for name, tensor in weights if name in exact]
        samples = [_sample(tensor.detach()) for name, tensor in weights if name not in exact and _is_plain(tensor)]
        self._groups: dict[torch.device, list[Tensor]] = {}
        for sample in samples:
            self._groups.setdefault(sample.device, []).append(sample)

    def is_current(self) -> bool:
        """Tell whether the model still holds the very modules and memory that were viewed."""
        for registry, items in self._registries:
            if len(registry) != len(items):
                return False
            for now, then in zip(registry.values(), items, strict=False):
                if now is not then:
                    return False
        return self._read_addresses() == self._addresses

    def read(self) -> list[Tensor]:
        return [*(torch.cat(group) for group in self._groups.values()), *self._exact]

    def _read_addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self._tensors if not tensor.is_sparse]


def _kinds(modules: Iterable[nn.Module]) -> str:
    return " ".join(type(module).__name__ for module in modules)


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield parameters and persistent buffers. The other buffers are caches that a forward pass may refill."""
    for prefix, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield from ((f"{prefix}.{name}", part) for part in _inner(tensor))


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


def _is_plain(tensor: Tensor) -> bool:
    return not tensor.is_sparse and not tensor.is_quantized and tensor.numel() > 0


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.dequantize() if tensor.is_quantized else tensor.coalesce().values() if tensor.is_sparse else tensor


def _sample(tensor: Tensor) -> Tensor:
    """View up to `_SAMPLED` entries spread along the tensor's diagonal, the same ones in any memory format."""
    count = min(_SAMPLED, max(tensor.shape, default=1))
    steps = [(size - 1) // max(count - 1, 1) for size in tensor.shape]
    tensor = tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
    return tensor.as_strided((count,), (sum(a * b for a, b in zip(steps, tensor.stride(), strict=True)),))


def _same_values(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.cpu().double(), b.cpu().double(), 0, 0, equal_nan=True)
