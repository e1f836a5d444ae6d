"""Maps one forward pass as a graph, to find the layers that could be the head."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..base.internals import base_of, is_vmapped, operator_name
from ..base.nested import tensors
from .operations import (
    CASTS,
    KINDS,
    ORDINARY,
    PRODUCT,
    Function,
    Layer,
    before_cast,
    layer_call,
    marks_of,
    name_of,
    operands,
    overwritten,
)

_REARRANGING = frozenset({"transpose", "permute", "movedim", "view", "reshape", "contiguous", "squeeze", "t", "get"})
_QUANTISED = "its last linear layer is quantised, and a posterior needs real weights, so leave that layer in floats"
_VMAPPED = "its layers run under vmap, where they cannot be watched, so pass the members as a list of models"


class _Origin(NamedTuple):
    """Where a tensor comes from."""

    from_inputs: bool
    name: str = ""
    """Unless it depends on the inputs: one of the model's tensors that it comes from, if there is any."""


@dataclass(eq=False)
class _Node:
    """One call that made or changed a tensor."""

    order: int
    parents: list["_Node"]
    used: list[str]
    """The model's tensors that it was given."""
    origin: _Origin
    layer: Layer | None = None
    weight_key: Any = None
    """What the calls of a layer's weight are counted under."""
    pointwise: bool = False
    obstacle: str | None = None
    """Why it is not a layer, though it resembles one."""
    unbiased: "tuple[_Node, int] | None" = None
    """For a product's result, perhaps rearranged: that product, and the size that its bias would have."""


class GraphTrace(TorchFunctionMode):
    """Notes which call made each tensor, and from which others. It keeps no tensor alive."""

    def __init__(self, model: nn.Module, inputs: Iterable[Tensor]) -> None:
        self._names = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
        self._parameters = {name: tensor.numel() for name, tensor in model.named_parameters()}
        self._inputs, self.writes_inputs = {id(tensor) for tensor in inputs}, False
        self._nodes: list[_Node] = []
        self._made_by = WeakIdKeyDictionary()
        self._counts: Counter[Any] = Counter()
        self._vmapped = False

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        target = overwritten(func, args, kwargs)
        written = tensors(result) if target is None else [target, base_of(target)]
        if target is not None:
            base = base_of(target)
            self.writes_inputs |= base not in self._made_by and id(base) not in self._names
        if not written:
            return result
        name, given = name_of(func).strip("_"), tensors((args, kwargs))
        given = given[:1] if name in CASTS or name.endswith("_as") else given
        origins = [self._origin(tensor) for tensor in given]
        node = _Node(
            order=len(self._nodes),
            parents=[parent for tensor in (*given, *written) if (parent := self._node(tensor))],
            used=[self._names[id(tensor)] for tensor in given if id(tensor) in self._names],
            origin=self._combined(origins),
        )
        self._nodes.append(node)
        if func in KINDS:
            self._note_layer(node, func, args, kwargs, result)
        elif operator_name(func).startswith(("quantized::linear", "quantized::conv")):
            node.obstacle = _QUANTISED
        elif unbiased := next((parent.unbiased for parent in node.parents if parent.unbiased), None):
            # A parameter of the right size that is added straight to a product is its bias.
            product, size = unbiased
            bias = next((origin.name for origin in origins if self._parameters.get(origin.name) == size), None)
            if name in ("add", "iadd", "radd") and bias and product.layer:
                product.layer = product.layer._replace(bias=bias)
            elif name in _REARRANGING:
                node.unbiased = unbiased
        for tensor in written:
            self._made_by[tensor] = node
        return result

    @property
    def layers(self) -> list[Layer]:
        """Every layer that ran, in order."""
        return self._layers(self._nodes)

    def last_layers(self, tensor: Tensor) -> list[Layer]:
        """List the layers that reach `tensor` through no other layer, the latest first."""
        return self._layers(_ancestors([self._node(tensor)], stop=lambda node: node.layer))

    def is_pointwise(self, layer: Layer) -> bool:
        """Tell whether it is a linear layer or a 1×1 convolution with a weight of the model's own."""
        return layer in self._layers(node for node in self._nodes if node.pointwise)

    def pointwise_behind(self, tensor: Tensor) -> list[Layer]:
        """List the last pointwise layers, if at most two others follow them. Those may only upsample or pool."""
        nodes = [node for node in _ancestors([self._node(tensor)], stop=lambda node: node.pointwise) if node.layer]
        found = [node for node in nodes if node.pointwise]
        return self._layers(found) if found and nodes.index(found[0]) <= 2 else []

    def obstacle(self, tensor: Tensor) -> str | None:
        """Say what is wrong with the last call that resembles a layer, if it is not one."""
        for node in _ancestors([self._node(tensor)], stop=lambda node: node.layer):
            if node.layer or node.obstacle:
                return node.obstacle
        return _VMAPPED if self._vmapped else None

    def upstream(self, layers: Iterable[Layer]) -> set[str]:
        """Name the model's tensors that these layers' inputs come from."""
        wanted = set(layers)
        parents = [parent for node in self._nodes if wanted & set(self._layers([node])) for parent in node.parents]
        return {name for node in _ancestors(parents) for name in node.used}

    def feeds_a_layer_of(self, tensor: Tensor, other: Tensor) -> bool:
        """Tell whether `tensor` reaches `other` only through a layer, as features reach logits."""
        start, end = self._node(tensor), self._node(other)
        return start in _ancestors([end]) and start not in _ancestors([end], stop=lambda node: node.layer)

    def _note_layer(self, node: _Node, func: Function, args: Any, kwargs: Any, output: Tensor) -> None:
        pair, kind = operands(func, args, kwargs), KINDS[func]
        origins = [self._origin(tensor) for tensor in pair]
        keys = [(kind, side, self._names.get(id(t)) or tuple(t.shape)) for side, t in enumerate(pair)]
        before = [self._counts[key] for key in keys]
        self._counts.update(key for key, origin in zip(keys, origins, strict=True) if not origin.from_inputs)
        self._vmapped |= is_vmapped(output)
        if not pair or is_vmapped(output) or (kind == PRODUCT and not self._combined(origins).from_inputs):
            return
        side = int(kind != PRODUCT or origins[0].from_inputs)
        weight, name = pair[side], self._names.get(id(pair[side]))
        if origins[side].from_inputs:
            node.obstacle = "the weight of its last linear step depends on the input"
        elif weight.itemsize == 1 or type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            node.obstacle = _QUANTISED
        elif weight.is_sparse or weight.is_sparse_csr or not weight.is_floating_point():
            return
        elif (call := layer_call(func, args, kwargs, side, output)) is None:
            node.obstacle = f"the units of its last layer ({name_of(func)}) read different groups of features"
        else:
            bias = None if call.bias is None or (added := self._origin(call.bias)).from_inputs else added.name
            layer = Layer(origins[side].name or "matrix", bias, kind, side, before[side])
            if not name or (bias is not None and id(call.bias) not in self._names):
                shape = () if name else tuple(weight.shape)
                layer = layer._replace(shape=shape, marks=tuple(marks_of(weight).tolist()))
            node.layer, node.weight_key = layer, keys[side]
            node.pointwise = bool(name) and kind == ORDINARY and call.window is None
            if kind == PRODUCT and bias is None:
                node.unbiased = node, call.matrices.shape[:2].numel()

    def _layers(self, nodes: Iterable[_Node]) -> list[Layer]:
        """List the layers among `nodes`. One with a named weight is told how often that was used in the whole pass."""
        counted = ((node.layer, self._counts[node.weight_key]) for node in nodes if node.layer)
        return [layer if layer.shape else layer._replace(calls=calls) for layer, calls in counted]

    def _node(self, tensor: Tensor) -> _Node | None:
        return self._made_by.get(tensor if tensor in self._made_by else before_cast(tensor, self._made_by.keys()))

    def _origin(self, tensor: Tensor) -> _Origin:
        if id(tensor) in self._names:
            return _Origin(from_inputs=False, name=self._names[id(tensor)])
        if id(tensor) in self._inputs:
            return _Origin(from_inputs=True)
        return node.origin if (node := self._node(tensor)) else _Origin(from_inputs=False)

    def _combined(self, origins: list[_Origin]) -> _Origin:
        """Return the origin of a call's result. It is named after a parameter rather than a buffer."""
        if any(origin.from_inputs for origin in origins):
            return _Origin(from_inputs=True)
        names = (origin.name for origin in origins if origin.name)
        return _Origin(from_inputs=False, name=max(names, key=self._parameters.__contains__, default=""))


def _ancestors(nodes: Iterable[_Node | None], stop: Callable[[_Node], object] = lambda _: False) -> list[_Node]:
    """List these calls and those that they come from, the latest first, as far back as those that `stop`."""
    seen = {node for node in nodes if node}
    waiting = list(seen)
    while waiting:
        if not stop(node := waiting.pop()):
            waiting += set(node.parents) - seen
            seen.update(node.parents)
    return sorted(seen, key=lambda node: node.order, reverse=True)
