"""Which positions of a batch of sequences are real, and which of a model's inputs says so."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

ATTENTION_MASK = "attention_mask"
Inputs = Mapping[str, Tensor]
"""A call's tensors by name; see `Signature.named`."""


class Padding(NamedTuple):
    """An input that marks padding."""

    input: str
    value: int | None
    """What it holds at a padded position, as a mask or the tokens themselves do. None if it holds the lengths."""
    of_outputs: bool = False
    """Whether its positions are those of the model's output too."""

    def real(self, inputs: Inputs, count: int) -> Tensor | None:
        """Return (B, count): which of the first `count` positions are real. None if this batch does not say."""
        given = inputs.get(self.input)
        if given is None or given.ndim not in ((1,) if self.value is None else (2, 3)):
            return None
        if self.value is None:
            return torch.arange(count, device=given.device) < given[:, None]
        real = (given != self.value)[:, :count]
        return None if real.shape[1] != count else real if real.ndim == 2 else real.any(2)

    def padded(self, inputs: Inputs, keep: int) -> Tensor:
        """Return its input with all positions after the first `keep` marked as padding."""
        given = inputs[self.input]
        if self.value is None:
            return given.clamp(max=keep)
        return torch.cat([given[:, :keep], torch.full_like(given[:, keep:], self.value)], dim=1)


def candidates(model: nn.Module, inputs: Inputs) -> Iterator[tuple[Padding, bool]]:
    """Yield what might mark padding, the likeliest first, and whether a name or a `padding_idx` declares it."""
    for name in sorted(inputs, key=lambda name: (name != ATTENTION_MASK, "mask" not in name)):
        given = inputs[name]
        if given.ndim == 2 and ((given == 0) | (given == 1)).all():
            values = (0,) if name == ATTENTION_MASK else (1, 0) if "pad" in name else (0, 1)
            usable = (value for value in values if (given != value).any(1).all())
            yield from ((Padding(name, value), "mask" in name or "pad" in name) for value in usable)
        elif given.ndim == 1 and not given.is_floating_point() and (given > 0).all():
            yield Padding(name, None), "len" in name
    name, first = next(iter(inputs.items()))
    if first.ndim == 2 and not first.is_floating_point():
        embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
        declared = next((module.padding_idx for module in embeddings), None)
        yield Padding(name, declared or 0), declared is not None
    elif first.ndim == 3:
        yield Padding(name, 0), False
