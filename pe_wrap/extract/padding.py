"""Which positions of a batch of sequences are real, and which of a model's inputs says so."""

from collections.abc import Iterable, Iterator, Mapping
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
    """What it holds at a padded position, as a mask or the tokens themselves do. None if it holds the lengths.

    Among floats, 1 stands for anything but 0, which covers masks that are added to attention's scores.
    """
    of_outputs: bool = False
    """Whether its positions are those of the model's output too."""

    def real(self, inputs: Inputs, count: int) -> Tensor | None:
        """Return (B, count): which of `count` positions are real. None if this batch does not say."""
        given = inputs.get(self.input)
        if given is None or given.ndim not in ((1,) if self.value is None else (2, 3, 4)):
            return None
        if self.value is None:
            return torch.arange(count, device=given.device) < given[:, None]
        real = given == 0 if self.value == 1 and given.is_floating_point() else given != self.value
        if real.ndim == 4:  # Hugging Face adds a float mask of this shape, whatever it did with the fit's.
            real = (given == given.amax() if self.value == 0 and given.is_floating_point() else real).any(1)
        if real.ndim == 3 and self._has_keys_last(inputs):  # A real position attends to itself.
            real = real[:, 0] if real.shape[1] == 1 else real.diagonal(dim1=1, dim2=2)
        real = real.any(2) if real.ndim == 3 else real
        if real.shape[1] <= count:
            return real if real.shape[1] == count else None
        if self.input != ATTENTION_MASK:
            return real[:, :count]
        if (chosen := inputs.get("logits_to_keep")) is not None and chosen.shape == (count,):
            return real[:, chosen]
        # A cache and `logits_to_keep` leave the last positions. Unpacking leaves the first, as far as any is real.
        unpacked = real[:, count - 1].any() & ~real[:, count:].any()
        return (unpacked & real[:, :count]) | (~unpacked & real[:, -count:])

    def lengths(self, inputs: Inputs) -> list[int]:
        """List the numbers of positions that it may describe."""
        if self.value is None:
            return list(dict.fromkeys(n for t in inputs.values() if t.ndim in (2, 3) for n in t.shape[1:]))
        return [inputs[self.input].shape[self._axis(inputs)]]

    def padded(self, inputs: Inputs, kept: slice) -> Tensor:
        """Return its input with all positions but those `kept` marked as padding."""
        given, axis = inputs[self.input], self._axis(inputs)
        if self.value is None:
            return given.clamp(max=kept.stop)
        additive = self.value == 1 and given.is_floating_point() and not (given > 0).any()
        marked = torch.full_like(given, min(float(given.min()), -1e4) if additive else self.value)
        marked.movedim(axis, 0)[kept] = given.movedim(axis, 0)[kept]
        return marked

    def _axis(self, inputs: Inputs) -> int:
        ndim = inputs[self.input].ndim
        return ndim - 1 if self._has_keys_last(inputs) else 1 + (ndim == 4)

    def _has_keys_last(self, inputs: Inputs) -> bool:
        """Tell a mask of (B, ..., 1 or L, L) from the features, or a mask of them, (B, L, D)."""
        given = inputs[self.input]
        features = self.input == next(iter(inputs)) and "mask" not in self.input
        return given.ndim > 2 and not features and given.shape[-2] in (1, given.shape[-1])


def holds_a_mask(given: Tensor) -> bool:
    """Tell whether it has only zeros and ones, or only zeros and numbers that silence a softmax."""
    return bool(((given == 0) | (given == 1)).all()) or _is_additive(given)


def _is_additive(given: Tensor) -> bool:
    return given.is_floating_point() and bool(((given == 0) | (given < -50)).all())


def candidates(model: nn.Module, inputs: Inputs, compared: Iterable[Padding] = ()) -> Iterator[tuple[Padding, bool]]:
    """Yield what might mark padding, the likeliest first, and whether a name or the model declares it.

    `compared` has the numbers that the model was seen to compare its inputs with.
    """
    sequences = {name: given for name, given in inputs.items() if given.ndim in (2, 3)}
    for name in sorted(inputs, key=lambda name: (name != ATTENTION_MASK, "mask" not in name)):
        given, named = inputs[name], "mask" in name or "pad" in name
        if (given.ndim == 2 or (given.ndim in (3, 4) and name != next(iter(inputs))) or named) and holds_a_mask(given):
            sequences = {key: other for key, other in sequences.items() if key != name}
            values = (0,) if name == ATTENTION_MASK else (1, 0) if "pad" in name else (0, 1)
            for padding in (Padding(name, value) for value in ((1,) if _is_additive(given) else values)):
                real = padding.real(inputs, *padding.lengths(inputs)) if given.ndim > 1 else None
                if real is not None and real.any(1).all():
                    yield padding, named
        elif given.ndim == 1 and not given.is_floating_point() and (given > 0).all():
            yield Padding(name, None), "len" in name
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
    declared = next((module.padding_idx for module in embeddings), None)
    yield from ((padding, True) for padding in compared if padding.input in sequences)
    for name, given in inputs.items():
        if given.ndim == 2 and not given.is_floating_point() and name in sequences:
            yield Padding(name, declared or 0), declared is not None
        elif given.ndim == 3 and name == next(iter(inputs)):
            yield Padding(name, 0), False
