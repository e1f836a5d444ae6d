"""Runs one of the user's models and reads its head's features."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..borrowing import unwrap
from ..data.calls import Call, Signature
from ..data.conversion import Feeding, conversions
from ..precision import at_least_float32, without_autocast
from .features import HeadFeatures, Layout, as_rows
from .head import Head, named_tensor
from .outputs import VARIANCE_FORMS, Unexplained, follow, mean_and_spread
from .tail import Tail
from .tape import Tape

WRAP_REMEDY = (
    "Wrap the model in a module that returns the output of one nn.Linear; the manual's page on models shows how."
)

Watcher = TypeVar("Watcher", bound=AbstractContextManager[Any])


class Backbone:
    """A borrowed model, with what is needed to call it."""

    def __init__(self, model: nn.Module, index: int, variance: str | None) -> None:
        self.given, self.model, self.variance = model, unwrap(model), variance
        self.label = f"Member {index} ({type(self.model).__name__})"
        self.signature = Signature.of(self.model)
        self.wants_indices = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in self.model.modules())
        floats = (
            name for name, t in (*self.model.named_parameters(), *self.model.named_buffers()) if t.is_floating_point()
        )
        self._first_weight = next(floats, None)

    @property
    def first_weight(self) -> Tensor:
        """The tensor whose device and type the inputs follow."""
        return torch.empty(0) if self._first_weight is None else named_tensor(self.model, self._first_weight)

    def call(self, call: Call, feeding: Feeding, watcher: Callable[[], Watcher]) -> tuple[Any, Watcher]:
        """Run the model inside a fresh `watcher()`, and return the output and the watcher.

        Where a batch can be read in several ways, the first that the model accepts is taken.
        """
        # No call can be seen inside the graph of `model.compile()`, so that graph is bypassed.
        run = self.model if self.model._compiled_call_impl is None else self.model._call_impl
        errors = []
        like, readings = self.first_weight, self.signature.readings(call)
        for reading in (form for given in readings for form in conversions(given, like, self.wants_indices, feeding)):
            try:
                with watcher() as watching:
                    return run(*reading.args, **reading.kwargs), watching
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                error.add_note(f"{self.label} raised this on {reading.describe()}.")
                errors.append(error)
        raise errors[0]

    def features(self, call: Call, head: Head, rowwise: bool | None = None) -> HeadFeatures:
        """Run the model once and return its features. `rowwise` is for tracing; see `Tail.features`."""
        weight = named_tensor(self.model, head.layer.weight)
        if head.ndim <= 2 and rowwise is None and call.is_empty():  # Many models fail on an empty batch.
            mean, source = weight.new_empty(0, head.outputs), weight.new_empty(0, head.width(self.model))
            return HeadFeatures(mean, None if self.variance is None else mean, Layout((0,), head.axis), source)
        output, tape = self.call(call, head.feeding, lambda: Tape(weight))
        try:
            return self.read(output, tape, head, rowwise)
        except Unexplained as error:
            raise ValueError(
                f"{self.label}: on this batch the head {head.layer.name!r} does not explain the output: {error}. "
                + WRAP_REMEDY
            ) from None

    def read(self, output: Any, tape: Tape, head: Head, rowwise: bool | None = None) -> HeadFeatures:
        """Turn a recorded pass into features."""
        result, spread = self.main_output(output, tape, head)
        if tape.is_head_output(result) and head.plain:
            source, layout = as_rows(tape.features, tape.axis), Layout.of(result, tape.axis)
            found = HeadFeatures(as_rows(result, tape.axis), None, layout, source, head.layer.bias is not None)
        else:
            # A bare `squeeze()` drops the batch axis of a single row.
            shape = torch.Size([1] * (head.ndim - result.ndim)) + result.shape
            if len(shape) != head.ndim or (head.axis is not None and shape[head.axis] != head.outputs):
                raise Unexplained(f"the output's shape {tuple(result.shape)} is not of the kind of the first batch's")
            with without_autocast(result.device):
                found = Tail(tape, result, shape, traced=rowwise is not None).features(head, rowwise)
            spread = None if spread is None else spread.reshape(shape)
        if spread is None or self.variance is None:
            return found
        variance = VARIANCE_FORMS[self.variance](spread.to(at_least_float32(spread.dtype)))
        return replace(
            found, variance=as_rows(variance.reshape(found.layout.shape(head.outputs)), found.layout.axis or -1)
        )

    def main_output(self, output: Any, tape: Tape, head: Head) -> tuple[Tensor, Tensor | None]:
        """Return the tensor that the head must explain, and the predicted noise if `variance=` was given."""
        if tape.calls != 1:
            raise Unexplained(f"it is called {tape.calls} times in one pass")
        if self.variance is None:
            result, spread = follow(output, head.path), None
        else:
            if isinstance(output, torch.distributions.Normal) and self.variance != "std":
                raise ValueError(f'{self.label} returns a Normal, which holds a deviation. Pass variance="std".')
            with tape:  # Splitting one tensor into means and variances is one more step after the head.
                result, spread = mean_and_spread(output, head.path, tape.axis)
            if spread.numel() != result.numel():
                raise Unexplained(f"the variances' shape {tuple(spread.shape)} is not the means' {tuple(result.shape)}")
        if not tape.reaches(result):
            raise Unexplained("the output is not computed from it")
        return result, spread
