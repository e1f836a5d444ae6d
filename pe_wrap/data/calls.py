"""Splits a batch into inputs and targets, and fits the inputs to a model's `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.checks import brief
from ..base.nested import children, common_length, is_array, leaves, map_leaves, rebuilt, to_tensor, walk
from ..base.rows import IGNORED

Unpack = Callable[[Any], tuple[Any, Any]]
Collate = Callable[[list[Any]], Any]

TARGET_KEYS = ("labels", "label", "label_ids", "targets", "target", "y")
UNPACK_REMEDY = "Pass unpack=, a function from a batch to (inputs, targets)."


class Call(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def size(self) -> int:
        """How many arguments it has."""
        return len(self.args) + len(self.kwargs)

    def is_empty(self) -> bool:
        """Tell whether the batch has no rows."""
        return common_length([*self.args, *self.kwargs.values()]) == 0

    def describe(self) -> str:
        """Write the call out, with shapes in place of tensors."""
        args, kwargs = map_leaves(_Described, self)
        given = ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())])
        return f"model({given if len(given) < 300 else given[:300] + ' ...'})"


@dataclass(frozen=True)
class Signature:
    """What a model's `forward` accepts."""

    required: tuple[str, ...] = ()
    """The positional parameters without a default."""
    optional: tuple[str, ...] = ()
    """The positional parameters after those whose default is None. Other defaults mark flags, not inputs."""
    keywords: frozenset[str] = frozenset()
    any_positional: bool = True
    any_keyword: bool = True
    positional: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    """The parameters with "mask" in their names whose default is None."""

    @classmethod
    def of(cls, model: nn.Module) -> Signature:
        """Read the signature of `model.forward`."""
        try:
            parameters = list(inspect.signature(model.forward).parameters.values())
        except (TypeError, ValueError):  # A traced module has no signature, so it may take anything.
            return cls()
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return cls(
            required=tuple(p.name for p in positional if p.default is p.empty),
            optional=tuple(p.name for p in positional if p.default is None),
            keywords=frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)),
            any_positional=any(p.kind == p.VAR_POSITIONAL for p in parameters),
            any_keyword=any(p.kind == p.VAR_KEYWORD for p in parameters),
            positional=tuple(p.name for p in positional),
            masks=tuple(p.name for p in parameters[1:] if p.default is None and "mask" in p.name),
        )

    @property
    def inputs(self) -> int:
        """How many inputs it needs. That is one even if all have a default, as in Hugging Face's models."""
        return max(1, len(self.required))

    @property
    def further(self) -> tuple[str, ...]:
        """The optional parameters after those inputs."""
        return tuple(name for name in self.positional[self.inputs :] if name in self.optional)

    def named(self, call: Call) -> dict[str, Tensor]:
        """Name a call's tensors, in the order of the parameters: "x", "parts.0" in a list, or a mapping's own keys."""
        if len(call.args) == 1 and self.positional and not call.kwargs and isinstance(call.args[0], Tensor):
            return {self.positional[0]: call.args[0]}
        given = dict(zip(chain(self.positional, map(str, count())), call.args, strict=False)) | call.kwargs
        named = dict[str, Tensor]()
        for name, value in ({name: given[name] for name in self.positional if name in given} | given).items():
            found = walk(value, () if isinstance(value, Mapping) else (name,))
            named |= {".".join(map(str, path)): leaf for path, leaf in found if isinstance(leaf, Tensor)}
        return named

    def split(self, batch: Any, fitted_inputs: int = 1) -> tuple[Call, Any]:
        """Return a batch's inputs, and its targets or None. The training batches had `fitted_inputs` inputs."""
        if isinstance(batch, Mapping):
            return Call((batch,), {}), targets_in(batch)
        if not isinstance(batch, tuple | list):
            # Which of a graph's nodes count is for the user to say, if it has masks for that.
            fields = children(batch) or {}
            return Call((batch,), {}), None if "train_mask" in fields else targets_in(fields)
        if not batch:
            raise ValueError(f"A batch has no items. {UNPACK_REMEDY}")
        count = self.count_inputs(batch, fitted_inputs)
        targets = batch[count] if count < len(batch) else None
        if isinstance(targets, Mapping):
            targets = next(iter(targets.values())) if len(targets) == 1 else targets_in(targets)
        if len(batch) == 2 and count == 1 and all(map(_is_list_of_one_array, batch)):  # [[x], [y]]
            return Call((batch[0][0],), {}), batch[1][0]
        return self.call_of(batch[:count]), targets

    def count_inputs(self, batch: Sequence[Any], fitted_inputs: int = 1) -> int:
        """Count the items at the start of a batch that are inputs: the required ones, and then masks."""
        first, after = batch[0], batch[self.inputs :]
        if self.inputs > 1 and isinstance(first, Mapping | tuple | list) and len(first) >= self.inputs:
            return 1  # It holds them all.
        if not after:
            return len(batch)
        if len(batch) == fitted_inputs and is_array(batch[-1]) and len(batch[-1].shape) > 1:
            return fitted_inputs  # The masks of the training batches, without their targets.
        if len(after) == 1:
            return self.inputs
        *between, last = after
        # Two masks of one shape could as well be the targets and an extra, unless the fit has settled that.
        if self.mask_names(between) and (
            len(batch) - 1 == fitted_inputs or not (is_mask(last) and last.shape == between[-1].shape)
        ):
            return len(batch) - 1
        if self.further or self.any_positional or self.mask_names(between):
            raise ValueError(
                f"A batch has {len(batch)} items, and the model's forward has optional inputs, so it is not clear "
                f"which items are inputs and which the targets. {UNPACK_REMEDY}"
            )
        return self.inputs

    def mask_names(self, items: Sequence[Any]) -> tuple[str, ...]:
        """Name the parameters for masks that follow the required inputs, or none if these are not such masks."""
        names = self._mask_slots(len(items))
        return names if names and all(map(is_mask, items)) else ()

    def call_of(self, inputs: Sequence[Any]) -> Call:
        """Pass the required inputs and their masks by position, or a mask by name if its parameter is not the next."""
        masks = inputs[self.inputs :]
        names = self._mask_slots(len(masks))
        if not names or names == self.positional[self.inputs : len(inputs)]:
            return Call(tuple(inputs), {})
        return Call(tuple(inputs[: self.inputs]), dict(zip(names, masks, strict=True)))

    def inputs_of(self, call: Call) -> Any:
        """Return a call as `unpack` would: one input, a tuple of arguments, or a mapping without the targets."""
        if call.kwargs:
            return dict(zip(self.positional, call.args, strict=False)) | call.kwargs
        if len(call.args) != 1:
            return call.args
        return self.without_targets(call.args[0]) if isinstance(call.args[0], Mapping) else call.args[0]

    def without_targets(self, mapping: Mapping[str, Any]) -> Mapping[str, Any]:
        """Drop the targets from a batch, unless the model cannot run without them."""
        return rebuilt(mapping, {k: v for k, v in mapping.items() if k not in TARGET_KEYS or k in self.required})

    def arrangements(self, call: Call) -> dict[str, Call]:
        """Name the way to hand `call` to the model. Only a mapping whose keys name no parameter may have two."""
        if call.kwargs or len(call.args) != 1:
            # A keyword that the user spelt out is an input if the model names it. Hugging Face's would add a loss.
            withheld = {key for key in TARGET_KEYS if key not in self.keywords or key == "labels"} - set(self.required)
            return {"given": Call(call.args, {key: value for key, value in call.kwargs.items() if key not in withheld})}
        (only,) = call.args
        if isinstance(only, Tensor):
            return {"given": call}
        if isinstance(only, Mapping):
            return self._mapping_arrangements(self.without_targets(only))
        if isinstance(only, tuple | list) and self._are_arguments(only):
            return {"unpacked": self.call_of(only) if self.mask_names(only[self.inputs :]) else Call(tuple(only), {})}
        return {"given": call}

    def _mask_slots(self, count: int) -> tuple[str, ...]:
        """One mask goes to the first parameter for one. Several must follow the required inputs directly."""
        if count == 1:
            return self.masks[:1]
        following = self.positional[self.inputs : self.inputs + count]
        return following if following == self.masks[:count] and len(following) == count else ()

    def _are_arguments(self, items: Sequence[Any]) -> bool:
        """Tell whether a tuple or a list holds the model's arguments, and is not itself its one argument."""
        if len(items) < self.inputs:
            return False
        if self.mask_names(items[self.inputs :]):
            return True
        if len(items) > self.inputs + len(self.further) and not self.any_positional:
            return False
        if self.inputs > 1 or type(items) is tuple:
            return True
        # A DataLoader turns a tuple into a list. A list that a model takes whole has like items, however few.
        return isinstance(items, list) and all(map(is_array, items)) and not are_alike(items)

    def _mapping_arrangements(self, inputs: Mapping[str, Any]) -> dict[str, Call]:
        named = {key: value for key, value in inputs.items() if key in self.keywords}
        if named and not self.any_keyword:
            self._refuse_unused_mask(inputs)
        if named and named.keys() >= set(self.required):
            return {"keywords": Call((), dict(inputs) if self.any_keyword else named)}
        if self.inputs > 1:
            raise ValueError(
                f"The model's forward needs {list(self.required)}, but the batch has {brief(list(inputs))}. "
                + UNPACK_REMEDY
            )
        whole = Call((), dict(inputs)) if self.any_keyword and not self.required else Call((inputs,), {})
        arrays = [value for value in inputs.values() if is_array(value)]
        if len(arrays) == 1 and (self.positional or self.any_positional):
            return {"array": Call((arrays[0],), {}), "mapping": whole}
        return {"mapping": whole}

    def _refuse_unused_mask(self, inputs: Mapping[str, Any]) -> None:
        """Refuse a mask under another name than the model's, which would then read the padding."""
        slots = [name for name in self.optional if "mask" in name or "pad" in name]
        unused = [k for k, v in inputs.items() if k not in self.keywords and "mask" in str(k) and is_array(v)]
        if unused and slots and inputs.keys().isdisjoint(slots):
            raise ValueError(
                f"The model takes no {unused[0]!r}, and would run without a mask. Rename that key to one of {slots}, "
                "or drop it if the model needs none."
            )


def target_tensor(targets: Any, ignore_index: int = IGNORED, discrete: bool = True) -> Tensor | None:
    """Return the targets on the CPU, where reading them does not make a device wait.

    The user's `ignore_index` becomes −100, or NaN unless they are `discrete`.
    """
    if targets is None:
        return None
    if not is_array(targets):
        items = list(leaves(targets))
        if isinstance(targets, Mapping) or (len(items) > 1 and any(is_array(i) and len(i.shape) for i in items)):
            raise ValueError(f"The targets must be one tensor; got {len(items)} of them. {UNPACK_REMEDY}")
        targets = items[0] if len(items) == 1 and is_array(items[0]) else targets
    values = to_tensor(targets).detach().cpu().to_dense()
    if ignore_index == IGNORED:
        return values
    values = values.long() if discrete and not values.is_floating_point() else values.double()
    return values.masked_fill(values == ignore_index, IGNORED if discrete else torch.nan)


def targets_in(mapping: Mapping[str, Any]) -> Any:
    """Return what lies under the first of the `TARGET_KEYS`, or None."""
    return next((mapping[key] for key in TARGET_KEYS if key in mapping), None)


def is_mask(item: Any) -> bool:
    """Tell whether `item` is an array of zeros and ones, with more than one axis."""
    if not is_array(item) or len(item.shape) < 2:
        return False
    values = to_tensor(item)
    return bool(torch.all((values == 0) | (values == 1)))


def are_alike(items: Sequence[Any]) -> bool:
    """Tell whether all are arrays with as many axes, and all of floats or none. A DataFrame counts as floats."""
    if not all(map(is_array, items)):
        return False
    return len({(len(item.shape), _is_float(item)) for item in items}) == 1


def _is_float(array: Any) -> bool:
    dtype = getattr(array, "dtype", "float")
    return getattr(dtype, "kind", None) == "f" or "float" in str(dtype).lower()


def _is_list_of_one_array(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1 and is_array(value[0]) and len(value[0].shape) > 0


class _Described:
    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf

    def __repr__(self) -> str:
        shape = list(self.leaf.shape) if is_array(self.leaf) else ""
        return f"{type(self.leaf).__name__}{shape}"
