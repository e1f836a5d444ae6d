"""A model that reads the output of a backbone."""

from typing import Any

from torch import Tensor, nn

from ..base.nested import map_leaves
from ..data.calls import Signature


class Chained(nn.Module):
    """The two as one model, which is how they are probed. In a pass, all such models share the backbone's output."""

    def __init__(self, backbone: nn.Module, model: nn.Module) -> None:
        super().__init__()
        self.backbone, self._own, self.training = backbone, model, False
        self._unpacks = len(Signature.of(model).required) > 1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.finish(uncompiled(self.backbone)(*args, **kwargs))

    def finish(self, shared: Any) -> Any:
        """Run the model on a copy of the backbone's output, since it may change that in place."""
        own = map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, shared)
        return uncompiled(self._own)(*(own if self._unpacks and isinstance(own, tuple | list) else (own,)))


def uncompiled(model: nn.Module) -> Any:
    """Bypass the graph of `model.compile()`, inside which no call can be seen."""
    return model if model._compiled_call_impl is None else model._call_impl
