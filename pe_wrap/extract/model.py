"""A model that reads the output of a backbone."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..base.internals import uncompiled
from ..base.nested import leaves, tensors, walk
from ..data.calls import Call, Signature
from ..data.conversion import Conversion, InputOptions, conversions, convert
from ..data.language import ANSWER_REMEDY, Language
from ..data.text import LENGTH_REMEDY, token_limits
from .borrowing import unwrap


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
        like = next(chain(self._own.parameters(), tensors(shared), [torch.empty(0)]))
        (own,), _ = convert(Call((shared,), {}), like, Conversion(cast=False, clone=True))
        return uncompiled(self._own)(*(own if self._unpacks and isinstance(own, tuple | list) else (own,)))


WRAP_REMEDY = (
    "Wrap the model in a module that returns the output of one nn.Linear; the manual's page on models shows how."
)

Watcher = TypeVar("Watcher", bound=AbstractContextManager[Any])


class _Way(NamedTuple):
    """One way to hand a batch to a model."""

    arrangement: str
    """A key of `Signature.arrangements`."""
    conversion: Conversion
    dropped: frozenset[str] = frozenset()
    """Keys that the model has said it does not take."""


class WrappedModel:
    """A borrowed model, with what is needed to call it. It looks at the model only on first use."""

    def __init__(self, model: nn.Module, index: int, variance: str | None, backbone: nn.Module | None = None) -> None:
        self.given, self.index, self.variance, self.backbone = model, index, variance, backbone
        self.ways: dict[Hashable, _Way] = {}
        """For each kind of batch, the way that worked on the first. A faulty later one is never read in another."""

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
    def token_limits(self) -> list[int]:
        """The most tokens that it takes, by each of its tables of positions."""
        return token_limits(self.model)

    @cached_property
    def language(self) -> Language:
        """How it reads labels, if it generates text."""
        return Language.of(unwrap(self.given)) if self.backbone is None else Language()

    @property
    def config(self) -> Any:
        """Its Hugging Face config, or None. That of a model inside it may describe another head."""
        return getattr(unwrap(self.given), "config", None)

    @property
    def first_weight(self) -> Tensor:
        """The tensor whose device and type the inputs follow."""
        for tensor in chain(self.model.parameters(), self.model.buffers()):
            if tensor.is_floating_point() and tensor.itemsize > 1:
                return tensor
        return torch.empty(0)

    def changed(self) -> RuntimeError:
        """Return the error for a model that is not as it was fitted."""
        return RuntimeError(
            f"{self.label} has changed since the ensemble was fitted, so its posterior no longer applies. "
            "Call fit again, or restore the model's weights."
        )

    def call(
        self,
        call: Call,
        input_options: InputOptions,
        watcher: Callable[[Call], Watcher],
        module: nn.Module | None = None,
        like: Tensor | None = None,
    ) -> tuple[Any, Watcher]:
        """Run the model, or this `module` of it, inside a fresh `watcher` of the call as it is fed.

        `like` is `first_weight`, for a caller that has kept it.
        """
        forward, like = (
            uncompiled(self.model if module is None else module),
            self.first_weight if like is None else like,
        )
        arrangements = self.signature.arrangements(call)

        def run(way: _Way) -> tuple[Any, Watcher]:
            args, kwargs = arrangements[way.arrangement]
            fed = convert(Call(args, {k: v for k, v in kwargs.items() if k not in way.dropped}), like, way.conversion)
            try:
                with watcher(fed) as watching:
                    return forward(*fed.args, **fed.kwargs), watching
            except Exception as error:
                error.add_note(f"{self.label} raised this on {fed.describe()}.")
                if any(isinstance(leaf, str) for leaf in leaves(fed.args)):
                    error.add_note("For strings, pass a tokenizer as collate_fn=, to load too.")
                if self.language.model and not self.language.is_causal and "decoder_input_ids" not in fed.kwargs:
                    error.add_note(ANSWER_REMEDY)
                elif any("input_ids" in path for path, _ in walk(call)):
                    error.add_note(LENGTH_REMEDY)
                raise

        names = tuple([(name, *given.kwargs) for name, given in arrangements.items()])
        types = [(type(v), isinstance(v, Tensor | np.ndarray) and v.dtype) for v in leaves(tuple(call))]
        kind = (names, frozenset(types), like.dtype, like.device, input_options)
        if kind in self.ways:
            return run(self.ways[kind])
        waiting = [
            _Way(name, conversion)
            for name, given in arrangements.items()
            for conversion in conversions(given, like, self.wants_indices, input_options)
        ]
        errors = []
        while waiting:
            try:
                result, self.ways[kind] = run(way := waiting.pop(0)), way
                return result
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                extras = arrangements[way.arrangement].kwargs.keys() - self.signature.keywords - way.dropped
                if way.arrangement == "keywords" and (refused := _refused_keys(error, extras)):
                    waiting.insert(0, way._replace(dropped=way.dropped | refused))
                else:
                    errors.append(error)
        raise errors[0]


def _refused_keys(error: Exception, keys: Iterable[str]) -> set[str]:
    """A key that went through **kwargs is an input until the model says that it does not know it.

    Only the error's text can tell that from an input that is faulty, which must never be dropped.
    """
    unexpected = isinstance(error, TypeError | ValueError) and "unexpected" in str(error).lower()
    return {key for key in keys if unexpected and repr(key) in str(error)}


def wrap_models(
    models: Iterable[nn.Module], variance: str | None, backbone: nn.Module | None
) -> tuple[WrappedModel, ...]:
    """Number the models."""
    return tuple(WrappedModel(model, index, variance, backbone) for index, model in enumerate(models))
