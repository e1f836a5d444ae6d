"""A borrowed model, and how a batch is handed to it."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..base.internals import uncompiled
from ..base.nested import leaves, tensors, walk
from ..data.calls import UNPACK_REMEDY, Call, Signature
from ..data.conversion import Conversion, InputOptions, LengthsOnCpu, convert, starts_with_floats
from .borrowing import unwrap
from .huggingface.config import pretrained_in, token_limits
from .huggingface.language import ANSWER_REMEDY, Language, Positions, is_decoder_only, virtual_tokens
from .huggingface.tokenizer import LENGTH_REMEDY
from .outputs import Unexplained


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

_NOT_A_MAPPING = (LookupError, TypeError, AttributeError, RuntimeError)
"""What a tensor raises when it is read as a mapping, and the reverse."""

REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError, Unexplained)
"""How a model says that it does not take rows of some shape or order."""

Watcher = TypeVar("Watcher", bound=AbstractContextManager[Any])


class WrappedModel:
    """A borrowed model, with what is needed to call it. It looks at the model only on first use."""

    def __init__(self, model: nn.Module, index: int, variance: str | None, backbone: nn.Module | None = None) -> None:
        self.given, self.index, self.variance, self.backbone = model, index, variance, backbone
        self.ways: dict[frozenset[Any], str] = {}
        """By the keys of a mapping that has two `Signature.arrangements`, the one that the model has run on."""

    @cached_property
    def model(self) -> nn.Module:
        """The model inside any wrappers, after its backbone if it has one."""
        return unwrap(self.given) if self.backbone is None else Chained(unwrap(self.backbone), unwrap(self.given))

    @property
    def label(self) -> str:
        """What messages call it."""
        return f"Member {self.index} ({type(unwrap(self.given)).__name__})"

    @cached_property
    def _entry(self) -> nn.Module:
        """The module that gets the inputs."""
        return _described(self.given if self.backbone is None else self.backbone)

    @cached_property
    def signature(self) -> Signature:
        """What its `forward` accepts."""
        return Signature.of(self._entry)

    @cached_property
    def wants_indices(self) -> bool:
        """Whether whole numbers may be meant for an embedding."""
        return any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in self.model.modules())

    @cached_property
    def _keywords(self) -> set[str] | None:
        return _keywords_taken(self._entry.forward)

    @cached_property
    def _wants_floats(self) -> bool:
        return starts_with_floats(self._entry)

    @cached_property
    def _is_recurrent(self) -> bool:
        return any(isinstance(module, nn.RNNBase) for module in self.model.modules())

    @cached_property
    def token_limits(self) -> list[int]:
        """The most tokens that it takes, by each of its tables of positions."""
        return [limit - virtual_tokens(self._entry) for limit in token_limits(self.model)]

    @cached_property
    def is_decoder_only(self) -> bool:
        """Whether it holds a Hugging Face model that reads from left to right."""
        return is_decoder_only(self.model)

    @cached_property
    def untried_sides(self) -> set[str]:
        """Those on which padding has yet to be shown harmless; see `check_padded_sides`."""
        return {"left", "right"} if pretrained_in(self.model) else set()

    @cached_property
    def _positions(self) -> Positions:
        return Positions.of(self._entry)

    @cached_property
    def language(self) -> Language:
        """How it reads labels, if it generates text."""
        return Language.of(self._entry) if self.backbone is None else Language()

    @property
    def config(self) -> Any:
        """Its Hugging Face config, or None. That of a model inside it may describe another head."""
        return getattr(_described(self.given), "config", None)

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
        forward = uncompiled(self.model if module is None else module)
        like = self.first_weight if like is None else like
        how = Conversion(*input_options, tables_to_floats=not self.wants_indices, arrays_to_floats=self._wants_floats)
        lengths = LengthsOnCpu if self._is_recurrent and not like.is_cpu else nullcontext

        def run(arranged: Call) -> tuple[Any, Watcher]:
            fed = convert(arranged, like, how)
            try:
                keywords = fed.kwargs | self._positions.keywords(self.signature, fed)
                with watcher(fed) as watching, lengths():
                    return forward(*fed.args, **keywords), watching
            except Exception as error:
                for note in self._notes(call, fed):
                    error.add_note(note)
                raise

        arrangements = self.signature.arrangements(call)
        if not call.kwargs:  # Keywords that the user spelt out are never dropped.
            arrangements = {name: self._without_rejected(arranged) for name, arranged in arrangements.items()}
        if len(arrangements) == 1:
            return run(*arrangements.values())
        return self._run_on_mapping(run, arrangements, keys=frozenset(call.args[0]))

    def _run_on_mapping(
        self, run: Callable[[Call], tuple[Any, Watcher]], arrangements: dict[str, Call], keys: frozenset[Any]
    ) -> tuple[Any, Watcher]:
        """Give the model a mapping's one tensor, or else the mapping. Its signature does not say which it takes.

        Neither loses an input. If both fail, the traceback has both errors. Later batches get no second chance.
        """
        if keys in self.ways:
            return run(arrangements[self.ways[keys]])
        try:
            result, way = run(arrangements["array"]), "array"
        except torch.OutOfMemoryError:
            raise
        except _NOT_A_MAPPING as error:
            try:
                result, way = run(arrangements["mapping"]), "mapping"
            except _NOT_A_MAPPING as second:
                raise error from second
        self.ways[keys] = way
        return result

    def _without_rejected(self, call: Call) -> Call:
        """Drop the keys of a batch that `**kwargs` would only pass on to something that does not take them."""
        if call.kwargs.keys() <= self.signature.keywords or self._keywords is None:
            return call
        return Call(call.args, {key: value for key, value in call.kwargs.items() if key in self._keywords})

    def _notes(self, given: Call, fed: Call) -> list[str]:
        """Say how the model was called, and what is often wrong with such a call."""
        notes = [f"{self.label} raised this on {fed.describe()}."]
        if any(isinstance(leaf, str) for leaf in leaves(fed.args)):
            notes.append("For strings, pass a tokenizer as collate_fn=, to load too.")
        if unnamed := [key for key in fed.kwargs if key not in self.signature.keywords]:
            notes.append(f"Its **kwargs got {unnamed}. Leave out of the batch any that is no input. {UNPACK_REMEDY}")
        if len(fed.args) == 1 and isinstance(fed.args[0], list):
            notes.append("The list was its one argument. Pass several arguments as a tuple.")
        if not self.wants_indices and not any(tensor.is_floating_point() for tensor in tensors(fed)):
            notes.append("No input holds floats. If the model takes floats, cast the inputs.")
        if self.language.model and not self.language.is_causal and "decoder_input_ids" not in fed.kwargs:
            notes.append(ANSWER_REMEDY)
        elif any("input_ids" in path for path, _ in walk(given)):
            notes.append(LENGTH_REMEDY)
        return notes


def _described(model: nn.Module) -> nn.Module:
    """Return the module whose signature and config hold for `model`.

    An averaged copy of a Hugging Face model, for SWA or EMA, names no input and hands them all to its `module`.
    """
    model = unwrap(model)
    inner = dict(model.named_children()).get("module")
    is_copy = inner is not None and not Signature.of(model).keywords and hasattr(_described(inner), "config")
    return _described(inner) if inner is not None and is_copy else model


def _keywords_taken(method: Any) -> set[str] | None:
    """Name the keywords that a method takes, or return None if it may take any.

    If all that it does with `**kwargs` is `self.inner(..., **kwargs)`, it takes its own and those of `inner`.
    """
    if not inspect.ismethod(method) or hasattr(method, "__wrapped__"):  # A decorator may read keywords of its own.
        return None
    spec = inspect.getfullargspec(method)
    own = {*spec.args[1:], *spec.kwonlyargs}
    if spec.varkw is None:
        return own
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))))
    except (OSError, SyntaxError):  # It has no source, or none that stands alone.
        return None
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == spec.varkw]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    callees = [call.func for call in calls for given in call.keywords if given.arg is None and given.value in uses]
    if len(uses) != 1 or not callees:
        return None
    root, *path = ast.unparse(callees[0]).split(".")
    inner: Any = method.__self__ if root == "self" and path else None
    for name in path:
        inner = getattr(inner, name, None)
    inner = inner.forward if isinstance(inner, nn.Module) else inner
    further = None if inner == method else _keywords_taken(inner)
    return None if further is None else own | further


def wrap_models(
    models: Iterable[nn.Module], variance: str | None, backbone: nn.Module | None
) -> tuple[WrappedModel, ...]:
    """Number the models."""
    return tuple(WrappedModel(model, index, variance, backbone) for index, model in enumerate(models))
