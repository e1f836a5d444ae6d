"""One of the user's models, and the way to run it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..data.calls import Call, Signature
from ..data.conversion import Feeding
from ..data.feeder import Feeder
from .backbone import Chained, uncompiled
from .borrowing import unwrap
from .fingerprint import Fingerprint, Sentinel
from .head import Head

WRAP_REMEDY = (
    "Wrap the model in a module that returns the output of one nn.Linear; the manual's page on models shows how."
)

Watcher = TypeVar("Watcher", bound=AbstractContextManager[Any])


class Source:
    """A borrowed model, with what is needed to call it. It looks at the model only on first use."""

    def __init__(self, model: nn.Module, index: int, variance: str | None, backbone: nn.Module | None = None) -> None:
        self.given, self.index, self.variance, self.backbone = model, index, variance, backbone

    @cached_property
    def model(self) -> nn.Module:
        """The model inside any wrappers, after its backbone if it has one."""
        return unwrap(self.given) if self.backbone is None else Chained(unwrap(self.backbone), unwrap(self.given))

    @property
    def label(self) -> str:
        """What messages call it."""
        return f"Member {self.index} ({type(unwrap(self.given)).__name__})"

    @cached_property
    def signature(self) -> Signature:
        """What its `forward` accepts."""
        return Signature.of(self.model if self.backbone is None else unwrap(self.backbone))

    @cached_property
    def wants_indices(self) -> bool:
        """Whether whole numbers may be meant for an embedding."""
        return any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in self.model.modules())

    @cached_property
    def feeder(self) -> Feeder:
        """How it reads each kind of batch."""
        return Feeder(self.signature, self.wants_indices, self.label)

    @cached_property
    def sentinel(self) -> Sentinel:
        """What notices that it has changed."""
        return Sentinel(self.model)

    @property
    def first_weight(self) -> Tensor:
        """The tensor whose device and type the inputs follow."""
        for kind in ("_parameters", "_buffers"):
            for module in self.model.modules():
                for tensor in getattr(module, kind).values():
                    if tensor is not None and tensor.is_floating_point() and tensor.itemsize > 1:
                        return tensor
        return torch.empty(0)

    def unchanged_modules(self, fingerprint: Fingerprint, head: Head) -> list[nn.Module]:
        """Return the model's modules after comparing a sample of its weights."""
        modules = self.sentinel.modules(fingerprint, lambda: head.tensors(self.model))
        if modules is None:
            raise self.changed()
        return modules

    def changed(self) -> RuntimeError:
        """Return the error for a model that is not as it was fitted."""
        return RuntimeError(
            f"{self.label} has changed since the ensemble was fitted, so its posterior no longer applies. "
            "Call fit again, or restore the model's weights."
        )

    def call(
        self, call: Call, feeding: Feeding, watcher: Callable[[Call], Watcher], module: nn.Module | None = None
    ) -> tuple[Any, Watcher]:
        """Run the model, or this `module` of it, inside a fresh `watcher` of the call as it is fed."""
        forward = uncompiled(self.model if module is None else module)

        def run(fed: Call) -> tuple[Any, Watcher]:
            with watcher(fed) as watching:
                return forward(*fed.args, **fed.kwargs), watching

        return self.feeder(run, call, self.first_weight, feeding)


def sources_of(models: Iterable[nn.Module], variance: str | None, backbone: nn.Module | None) -> tuple[Source, ...]:
    """Number the models."""
    return tuple(Source(model, index, variance, backbone) for index, model in enumerate(models))
