"""Settles, once for each kind of batch, how a model is called on it."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..base.nested import leaves
from .calls import Call, Signature
from .conversion import Feeding, conversions, convert

Result = TypeVar("Result")


class _Reading(NamedTuple):
    form: str
    conversion: dict[str, Any]
    dropped: frozenset[str] = frozenset()
    """Keys that the model has said it does not take."""


class Feeder:
    """Tries the readings of the first batch of a kind, which for the training data is the probe's, and keeps one.

    Later batches of that kind get that reading or its error, so a faulty one is never read in some other way.
    """

    def __init__(self, signature: Signature, wants_indices: bool, label: str) -> None:
        self._signature, self._wants_indices, self._label = signature, wants_indices, label
        self._settled: dict[Hashable, _Reading] = {}

    def forget(self) -> None:
        """Start again, for a model that may have changed."""
        self._settled = {}

    def __call__(self, run: Callable[[Call], Result], call: Call, like: Tensor, feeding: Feeding) -> Result:
        """Apply `run` to `call` as the model takes it, with tensors on the device of `like`."""
        forms = self._signature.readings(call)
        keys = tuple((form, *given.kwargs) for form, given in forms.items())
        types = frozenset((type(leaf), str(getattr(leaf, "dtype", ""))) for leaf in leaves(call))
        kind, errors = (keys, types, like.dtype, like.device, feeding), list[Exception]()
        settled = self._settled.get(kind)
        for reading in [settled] if settled else self._candidates(forms, like, feeding, errors):
            args, kwargs = forms[reading.form]
            kept = Call(args, {key: value for key, value in kwargs.items() if key not in reading.dropped})
            fed = convert(kept, like, self._wants_indices, **reading.conversion)
            try:
                result = run(fed)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                error.add_note(f"{self._label} raised this on {fed.describe()}.")
                if any(isinstance(leaf, str) for leaf in leaves(fed.args)):
                    error.add_note("For strings, pass a tokenizer as collate_fn=, to load too.")
                errors.append(error)
            else:
                self._settled[kind] = reading
                return result
        raise next((error for error in errors if not _is_unexpected(error)), errors[0])

    def _candidates(
        self, forms: dict[str, Call], like: Tensor, feeding: Feeding, errors: list[Exception]
    ) -> Iterator[_Reading]:
        """Yield readings in turn. One that is resumed after has failed, with the last of `errors`."""
        for form, given in forms.items():
            extras = given.kwargs.keys() - self._signature.keywords if form == "keywords" else set()
            dropped = frozenset[str]()
            for conversion in conversions(given, like, self._wants_indices, feeding):
                yield _Reading(form, conversion, dropped)
                # A key that went through **kwargs is an input until the model says that it does not know it.
                while _is_unexpected(errors[-1]) and (
                    named := {k for k in extras - dropped if repr(k) in str(errors[-1])}
                ):
                    dropped |= named
                    yield _Reading(form, conversion, dropped)


def _is_unexpected(error: Exception) -> bool:
    return isinstance(error, TypeError | ValueError) and "unexpected" in str(error).lower()
