"""Maps one forward pass as a graph, to find the layers that could be the head."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..base.nested import tensors
from .operations import LAYERS, Function, layer_call, overwritten


class Layer(NamedTuple):
    """A linear layer or 1×1 convolution, by the names of its tensors in the model."""

    weight: str
    bias: str | None

    @property
    def name(self) -> str:
        """The module's name, or the weight's if the layer is a bare call of `linear`."""
        return "" if self.weight == "weight" else self.weight.removesuffix(".weight")


class Survey(TorchFunctionMode):
    """Notes which call made each tensor, and from which others. It keeps no tensor alive."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
        self.writes_inputs = False
        self._nodes = WeakIdKeyDictionary()
        self._parents: list[list[int]] = []
        self._layers: dict[int, Layer | None] = {}

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        target = overwritten(func, args, kwargs)
        written = tensors(result) if target is None else [t for t in (target, target._base) if t is not None]
        if target is not None:
            base = target if target._base is None else target._base
            self.writes_inputs |= base not in self._nodes and id(base) not in self._names
        if written:
            node = len(self._parents)
            self._parents.append([self._nodes[t] for t in tensors((args, kwargs, written)) if t in self._nodes])
            for tensor in written:
                self._nodes[tensor] = node
            if func in LAYERS and (call := layer_call(args, kwargs)).pointwise:
                weight = self._names.get(id(call.weight))
                self._layers[node] = Layer(weight, self._names.get(id(call.bias))) if weight else None
        return result

    @property
    def layers(self) -> list[Layer]:
        """Every layer that ran, in order."""
        return list(dict.fromkeys(layer for layer in self._layers.values() if layer))

    def last_layers(self, tensor: Tensor) -> list[Layer | None]:
        """List the layers that reach `tensor` through no other layer, the latest first.

        None stands for a layer whose weight is computed, as in a cosine head, and not one of the model's own.
        """
        nodes = sorted((n for n in self._ancestors(tensor, past_layers=False) if n in self._layers), reverse=True)
        return list(dict.fromkeys(self._layers[node] for node in nodes))

    def feeds_a_layer_of(self, tensor: Tensor, other: Tensor) -> bool:
        """Tell whether `tensor` reaches `other` only through a layer, as features reach logits."""
        node = self._nodes.get(tensor)
        return node in self._ancestors(other, past_layers=True) and node not in self._ancestors(
            other, past_layers=False
        )

    def _ancestors(self, tensor: Tensor, past_layers: bool) -> Iterator[int]:
        waiting = [self._nodes[tensor]] if tensor in self._nodes else []
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            yield node
            if past_layers or node not in self._layers:
                waiting += [parent for parent in set(self._parents[node]) if parent not in seen]
                seen.update(self._parents[node])
