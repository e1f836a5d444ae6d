"""One forward pass of one of the user's models, and the features that it shows to a head."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, reduce
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..base.features import HeadFeatures
from ..base.precision import at_least_float32, without_autocast
from ..base.rows import Layout, as_rows
from ..data.calls import Call, Signature
from ..data.conversion import Feeding
from ..data.feeder import Feeder
from .borrowing import unwrap
from .fingerprint import Fingerprint, Sentinel, digest
from .head import Head, named_tensor
from .outputs import VARIANCE_FORMS, Unexplained, follow, mean_and_noise
from .padding import ATTENTION_MASK
from .tail import Tail
from .tape import Tape
from .taps import Taps

WRAP_REMEDY = (
    "Wrap the model in a module that returns the output of one nn.Linear; the manual's page on models shows how."
)

Watcher = TypeVar("Watcher", bound=AbstractContextManager[Any])


class Source:
    """A borrowed model, with what is needed to call it. It looks at the model only on first use."""

    def __init__(self, model: nn.Module, index: int, variance: str | None) -> None:
        self.given, self.index, self.variance = model, index, variance

    @cached_property
    def model(self) -> nn.Module:
        """The model inside any wrappers."""
        return unwrap(self.given)

    @property
    def label(self) -> str:
        """What messages call it."""
        return f"Member {self.index} ({type(self.model).__name__})"

    @cached_property
    def signature(self) -> Signature:
        """What its `forward` accepts."""
        return Signature.of(self.model)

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
        tensors = chain(self.model.parameters(), self.model.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))

    def unchanged_modules(self, fingerprint: Fingerprint, head: Head, thorough: bool = False) -> list[nn.Module]:
        """Return the model's modules after comparing a sample of its weights, or if `thorough` all of them."""
        modules = self.sentinel.modules(fingerprint, lambda: head.tensors(self.model))
        if modules is None or (thorough and digest(self.model) != fingerprint.digest):
            raise RuntimeError(
                f"{self.label} has changed since the ensemble was fitted, so its posterior no longer applies. "
                "Call fit again, or restore the model's weights."
            )
        return modules

    def call(self, call: Call, feeding: Feeding, watcher: Callable[[Call], Watcher]) -> tuple[Any, Watcher]:
        """Run the model inside a fresh `watcher` of the call as it is fed, and return the output and the watcher."""
        # No call can be seen inside the graph of `model.compile()`, so that graph is bypassed.
        forward = self.model if self.model._compiled_call_impl is None else self.model._call_impl

        def run(fed: Call) -> tuple[Any, Watcher]:
            with watcher(fed) as watching:
                return forward(*fed.args, **fed.kwargs), watching

        return self.feeder(run, call, self.first_weight, feeding)

    def features(self, call: Call, head: Head, rowwise: bool | None = None, tapped: bool = True) -> HeadFeatures:
        """Run the model once and return its features. `rowwise` is for tracing; see `Tail.features`.

        Unless `tapped`, they lack what only novelty needs.
        """
        weight = named_tensor(self.model, head.layer.weight)
        if head.ndim <= 2 and rowwise is None and call.is_empty():  # Many models fail on an empty batch.
            mean, source = weight.new_empty(0, head.outputs), weight.new_empty(0, head.width(self.model))
            found = HeadFeatures(mean, None if self.variance is None else mean, Layout((0,), head.axis), source)
            layers = tuple((weight.new_empty(0, tap.size), None) for tap in head.taps)
            return replace(found, has_bias=head.layer.bias is not None, layers=layers)
        taps = [(tap, named_tensor(self.model, tap.weight)) for tap in head.taps if tapped]
        output, tape = self.call(
            call, head.feeding, lambda fed: Tape(weight, Taps(taps, head.padding, self.signature.named(fed)))
        )
        try:
            found = self.read(output, tape, head, rowwise)
        except Unexplained as error:
            raise ValueError(
                f"{self.label}: on this batch the head {head.layer.name!r} does not explain the output: {error}. "
                + WRAP_REMEDY
            ) from None
        positions, padding, inputs = found.layout.positions, head.padding, tape.taps.inputs
        real = padding.real(inputs, positions[1]) if padding and padding.of_outputs else None
        floats = [t for t in inputs.values() if t.is_floating_point() and t.layout == torch.strided and t.ndim]
        missing = [t.isnan()[..., None].flatten(1).any(1) for t in floats if tapped and t.shape[0] == positions[0]]
        return replace(
            found,
            has_bias=head.layer.bias is not None,
            layers=tape.taps.arranged(positions, found.mean),
            real=None if real is None else real.flatten().to(found.mean.device),
            masked=real is not None and padding is not None and padding.input == ATTENTION_MASK,
            missing=reduce(torch.logical_or, missing) if missing else None,
        )

    def read(self, output: Any, tape: Tape, head: Head, rowwise: bool | None = None) -> HeadFeatures:
        """Turn a recorded pass into features."""
        result, noise = self.main_output(output, tape, head)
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
            noise = None if noise is None else noise.reshape(shape)
        if noise is None or self.variance is None:
            return found
        variance = VARIANCE_FORMS[self.variance](noise.to(at_least_float32(noise.dtype)))
        return replace(
            found, variance=as_rows(variance.reshape(found.layout.shape(head.outputs)), found.layout.axis or -1)
        )

    def main_output(self, output: Any, tape: Tape, head: Head) -> tuple[Tensor, Tensor | None]:
        """Return the tensor that the head must explain, and the predicted noise if `variance=` was given."""
        if tape.calls != 1:
            raise Unexplained(f"it is called {tape.calls} times in one pass")
        if self.variance is None:
            result, noise = follow(output, head.path), None
        else:
            if isinstance(output, torch.distributions.Normal) and self.variance != "std":
                raise ValueError(f'{self.label} returns a Normal, which holds a deviation. Pass variance="std".')
            with tape:  # Splitting one tensor into means and variances is one more step after the head.
                result, noise = mean_and_noise(output, head.path, tape.axis)
            if noise.numel() != result.numel():
                raise Unexplained(f"the variances' shape {tuple(noise.shape)} is not the means' {tuple(result.shape)}")
        if not tape.reaches(result):
            raise Unexplained("the output is not computed from it")
        return result, noise
