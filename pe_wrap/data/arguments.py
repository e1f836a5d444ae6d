"""What an argument is: one call, columns, single examples or batches. docs/data.md has the rule as a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset

from ..base.checks import brief
from ..base.nested import (
    cells,
    common_length,
    is_array,
    is_graph,
    is_table,
    leaves,
    map_leaves,
    take_rows,
    to_tensor,
    unmasked,
)
from .calls import Call, Collate, Signature, Unpack, are_alike, is_mask
from .examples import Collator, Texts, is_dataset, is_numbers, is_text, listed, refuse_columns_of_text
from .schema import check_order, index_of
from .targets import holds_names

_LONG_LIST = 8
"""A longer list is one of like items, so its first item speaks for it."""


class InputSpec(NamedTuple):
    """What the first training batch showed of the inputs. Files before format version 3 say only some of it."""

    inputs: int
    """How many items of the batch they were. A later batch of only that many has no targets."""
    depth: int | None
    """Within how many lists or tuples the first input's first item lay: 0 for an array, a mapping or a graph."""
    row: tuple[int, ...] | None
    """The shape of one row of the first array there, with −1 for a length that is not known. None without an array."""
    is_object: bool = False
    """Whether the first input was an object of the user's own, which may be iterable and still be one batch."""
    takes_lists: bool = False
    """Whether a list of such arrays is the model's input too, and not a list of batches. Only a file says so."""

    @classmethod
    def of(cls, call: Call) -> InputSpec:
        """Learn it from a batch's inputs."""
        first = call.args[0]
        if type(first) is tuple and len(first) == 1:  # A tuple of one argument.
            first = first[0]
        shape = _first_shape(first)
        return cls(
            inputs=call.size,
            depth=_depth(first),
            row=None if shape is None else shape[1:],
            is_object=not (is_array(first) or isinstance(first, Mapping | tuple | list)),
        )

    def fits(self, value: Any) -> bool:
        """Tell whether the first array in `value` has the axes of a batch. Their lengths may vary."""
        shape = _first_shape(value)
        return self.row is None or shape is None or len(shape) == len(self.row) + 1

    def is_input(self, items: Sequence[Any]) -> bool:
        """Tell whether a list or a tuple is nested as the model's first input is."""
        if self.takes_lists and isinstance(items, list) and are_alike(items) and self.fits(items):
            return True
        return self.depth in (None, _depth(items))

    def with_batch_axis(self, call: Call) -> Call:
        """Make a batch of one from a single row of the very shape that was learnt. Leave any other call as it is."""
        if not self.row or _first_shape(tuple(call)) != self.row:
            return call
        return map_leaves(lambda leaf: to_tensor(leaf)[None] if is_array(leaf) else leaf, call)


class Outputs(NamedTuple):
    """What the fit learnt of the outputs, which tells targets from inputs."""

    columns: int
    position_axes: int
    highest: float | None
    """The highest label, or None for real values."""

    def suit_shape(self, array: Any) -> bool:
        """Tell whether targets could have its shape."""
        sizes = [size for size in array.shape[1:] if size != 1]
        return len(sizes) < self.position_axes or (len(sizes) == self.position_axes and self.columns in sizes)

    def suit(self, array: Any) -> bool:
        """Tell whether targets could have its values too. Negative whole numbers may mark what does not count."""
        if not self.suit_shape(array):
            return False
        if self.highest is None or holds_names(array):
            return True
        values = to_tensor(array).to_dense().nan_to_num()
        may_be_soft = self.columns in (1, *array.shape[1:])
        whole = values[values < 0] if may_be_soft else values
        return not whole.float().frac().any() and not (values > self.highest).any()


class Kind(Enum):
    """What an argument can be."""

    CALL = "the arguments of one call of the models"
    COLUMNS = "arrays with a row for each example, perhaps with targets"
    EXAMPLES = "a DataLoader that was made here, over single examples"
    BATCHES = "an iterable of batches"


class Argument(NamedTuple):
    """An argument, with what it is."""

    kind: Kind
    value: Any
    row_index: Any = None
    """pandas' index of examples that were taken out of a Series."""

    def batches(self, size: int, name: str) -> tuple[Iterable[Any], int | None]:
        """Return the batches of data that messages call `name`, and their number if it is known."""
        if self.kind is Kind.COLUMNS:
            starts = range(0, count_rows(self.value, name), size)
            return (take_rows(self.value, slice(start, start + size)) for start in starts), len(starts)
        if self.kind is Kind.CALL:
            raise TypeError(
                f"{name} must be a DataLoader, an iterable of batches, a Dataset or an (X, y) pair of tensors or "
                f"arrays; got {type(self.value.args[0]).__name__}."
            )
        return self.value, length_hint(self.value) or None


@dataclass(frozen=True)
class DataAdapter:
    """What an ensemble knows of its data. Before a fit, that is neither `form` nor `outputs`."""

    batch_size: int = 1
    signature: Signature = Signature()  # noqa: RUF009
    collate: Collate | None = None
    unpack: Unpack | None = None
    """The form says nothing of batches that go through it."""
    form: InputSpec | None = None
    outputs: Outputs | None = None
    labels: Mapping[str, int] = field(default_factory=dict)
    """The output that each name of a label stands for."""

    def argument(self, value: Any, direct: bool = False) -> Argument:
        """Say what `value` is, without running a model. If `direct`, as in `predict`, it may be a model's argument."""
        call = Argument(Kind.CALL, Call((value,), {}))
        if self._is_texts(value):
            return self._examples(listed(value, self.collate), index=index_of(value))
        if is_array(value) or isinstance(value, Mapping):
            if direct and not (self.unpack and is_table(value)):
                return call
            return Argument(Kind.COLUMNS, value) if _only_arrays(value) else call
        if isinstance(value, tuple | list):
            inputs = self._as_call(value) if direct else None
            return Argument(Kind.CALL, inputs) if inputs else self._sequence(value, direct)
        if isinstance(value, Dataset):
            return self._examples(value)
        if isinstance(value, DataLoader | Iterator):
            return Argument(Kind.BATCHES, value)
        if is_graph(value):
            return call if direct else Argument(Kind.BATCHES, [value])
        if direct and self.form and self.form.is_object and not self.collate:
            return call
        if is_dataset(value):
            return self._examples(value)
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            return Argument(Kind.BATCHES, value)
        return call

    def split(self, batch: Any) -> tuple[Call, Any]:
        """Return a batch's inputs, and its targets or None."""
        if self.collate and is_text(batch):
            batch = Collator(self.collate)(listed(batch, self.collate))
        if self.unpack is not None:
            inputs, targets = self._unpacked(batch, self.unpack)
            return Call((inputs,), {}), targets
        if self._is_whole_input(batch):
            return Call((batch,), {}), None
        return self.signature.split(batch, self.form.inputs if self.form else 1)

    def _unpacked(self, batch: Any, unpack: Unpack) -> tuple[Any, Any]:
        """Apply `unpack`. An array of inputs has no parts, so `unpack` fails on it or takes single rows of it."""
        try:
            pair = unpack(batch)
        except (ValueError, LookupError, TypeError):
            # After a fit, `unpack` is known to work, and the array can be compared with what it gave.
            if not (is_array(batch) and self.form and self.form.fits(batch)):
                raise
            if is_table(batch) and self.form.row not in (batch.shape[1:], (-1,)):
                raise
            return batch, None
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"unpack must return (inputs, targets); it returned {type(pair).__name__}.")
        if is_array(batch) and all(len(leaf.shape) < len(batch.shape) for leaf in leaves(pair[0]) if is_array(leaf)):
            return batch, None
        return pair[0], pair[1]

    def _is_whole_input(self, batch: Any) -> bool:
        """Tell whether a batch is the very list or tuple that the model takes, and does not end in targets."""
        if self.form is None or self.outputs is None or len(self.signature.positional) != 1:
            return False
        is_nested_alike = self.form.inputs == 1 and 0 < _depth(batch) == self.form.depth
        return is_nested_alike and is_array(batch[-1]) and not self.outputs.suit_shape(batch[-1])

    def _is_texts(self, value: Any) -> bool:
        """Tell whether `value` is strings for `collate`, or a DataFrame with some for a tokenizer."""
        if isinstance(self.collate, Texts) and not self.unpack and is_table(value) and len(value.shape) == 2:
            return any(map(is_text, cells(take_rows(value, slice(1))).flat))
        return self.collate is not None and is_text(value)

    def _as_call(self, items: Sequence[Any]) -> Call | None:
        """Read a list or a tuple as the model's one input, or as its several inputs without targets."""
        assert self.form is not None
        if not items or self.form.is_input(items):
            return None if self.collate and isinstance(items, list) else Call((items,), {})
        if self.form.depth != _depth(items[0]) or not self.form.fits(items):
            return None
        if isinstance(items, list) and not is_array(items[0]):
            return None
        if len(items) > 1 and items[-1] is None:
            return self._as_call(items[:-1]) if len(items) > 2 else Call((items[0],), {})
        required = 1 if self.unpack else self.signature.inputs
        further = items[required:]
        if not further:
            return Call(tuple(items), {}) if self.signature.count_inputs(items) == len(items) else None
        # A tagger's labels can be 0 or 1 too. They are a mask only where the training batches had one.
        may_be_labels = len(items) != self.form.inputs and self._may_be_targets(further[-1])
        if self.signature.mask_names(further) and not may_be_labels:
            return self.signature.call_of(items)
        self._refuse_optional_input(items, further[0])
        return None

    def _may_be_targets(self, item: Any) -> bool:
        return is_array(item) and self.outputs is not None and self.outputs.suit(item)

    def _refuse_optional_input(self, items: Sequence[Any], item: Any) -> None:
        """An array after the inputs is ignored as targets, so refuse one that is more likely meant for the model."""
        names = self.signature.further
        if not names or self.outputs is None or not is_array(item) or are_alike([items[0], item]):
            return
        if self.outputs.suit(item) or self.signature.mask_names([item]):
            return
        if names[0] in self.signature.masks and self.outputs.suit_shape(item):  # Labels of another task.
            return
        raise ValueError(
            f"An array of the shape {tuple(item.shape)} after the inputs is not their targets, and could be the "
            f"model's optional {names[0]!r}. Pass inputs as separate arguments or in a mapping, without targets."
        )

    def _sequence(self, items: Sequence[Any], direct: bool) -> Argument:
        """Say what a list or a tuple of data is."""
        if not items:
            return Argument(Kind.BATCHES, items)
        if isinstance(items, tuple) and self.collate and not self.unpack:
            refuse_columns_of_text(items, self.labels)
        if isinstance(items, tuple) and len(items) == 2 and (pair := self._pair(items[0], items[1], direct)):
            return pair
        if self._extra_axes(items) == 0 and (isinstance(items, list) or are_alike(items)):
            return self._examples(items)
        if is_array(items[-1]) and _only_arrays(items) and self._are_columns(items, direct):
            if not direct:
                check_order(items[:-1], items[-1])
            return Argument(Kind.COLUMNS, items)
        if isinstance(items, list) and (self._extra_axes(items) != 1 if self.collate else is_numbers(items[0])):
            return self._examples(items)
        return Argument(Kind.BATCHES, items)

    def _extra_axes(self, items: Sequence[Any]) -> int | None:
        """Count the axes of the first item beyond a learnt row's: 0 for a row, 1 for a batch, None if not known."""
        shape = _first_shape(items[0])
        if self.form is None or self.form.row is None or self.unpack or shape is None:
            return None
        return len(shape) - len(self.form.row)

    def _pair(self, inputs: Any, targets: Any, direct: bool) -> Argument | None:
        """Read `(X, y)` if either is a list of rows, or return None."""
        if is_array(inputs) and isinstance(targets, list | tuple) and not self._is_texts(inputs):
            return Argument(Kind.COLUMNS, (inputs, np.array([np.asarray(one) for one in unmasked(targets)])))
        # A tuple is a batch, unless it holds nothing but single labels.
        labels = isinstance(targets, tuple) and all(np.isscalar(y) or getattr(y, "ndim", 1) == 0 for y in targets)
        if not (labels or is_array(targets) or _is_list(targets)) or not self._are_rows(inputs, targets):
            return None
        count = targets.shape[0] if is_array(targets) else len(targets)
        if len(inputs) != count:
            raise ValueError(
                f"In a pair (X, y), a list holds one item for each row, but X has {len(inputs)} and y has {count}. "
                "Pass several inputs as a tuple, ((a, b), y), and batches in a list, [(inputs, y)]."
            )
        if not direct:
            check_order(inputs, targets)
        examples = inputs if isinstance(inputs, Sequence) else listed(inputs, self.collate)
        return self._examples(list(zip(examples, range(count), strict=True)), targets, index_of(inputs))

    def _are_rows(self, inputs: Any, targets: Any) -> bool:
        """Tell whether the first of a pair lists single examples, and is neither a batch nor several inputs."""
        if self._is_texts(inputs):
            return True
        if not _is_list(inputs) or not inputs:
            return False
        if _first_shape(inputs) is None:
            return True
        if not self.collate and (extra := self._extra_axes(inputs)) is not None:
            return extra == 0
        if is_array(targets):
            return bool(self.collate) or self.signature.inputs == 1 or not is_array(inputs[0])
        # A DataLoader's batch is a list too. Its inputs and targets differ where rows agree.
        if not is_array(inputs[0]):
            return all(type(one) is type(inputs[0]) for one in inputs)
        arrays = [*inputs, *targets]
        if len(arrays) == 4 and are_alike(arrays) and len({one.shape[1:] for one in arrays} - {()}) == 1:
            raise _two_readings(arrays, "Stack the rows of (X, y), or pass the batches in a list.")
        return are_alike(inputs) and (bool(self.collate) or len({one.shape for one in inputs}) == 1)

    def _are_columns(self, arrays: Sequence[Any], direct: bool) -> bool:
        """Tell `(X, y)` from batches of inputs, such as those of `x.split`. The last item is an array."""
        if not are_alike(arrays):
            return True
        if len(arrays) == 1 or self.unpack or self.signature.inputs > 1:
            return isinstance(arrays, tuple)
        if self.signature.mask_names(arrays[1:-1]) and not is_mask(arrays[0]):
            return True
        first, second = arrays[:2]
        same_width = all(array.shape[1:] == first.shape[1:] for array in arrays)
        same_length = common_length(arrays) is not None
        if same_width and not (same_length and len(arrays) == 2):
            return False
        if isinstance(arrays, tuple) and not direct:  # Faulty targets must get their own error.
            return not same_width or self.outputs is None or self.outputs.suit_shape(second)
        if not same_length:
            return False
        if self.outputs is None:
            may_be_pair = not same_width or (is_mask(second) and not is_mask(first))
            if len(arrays) == 2 and may_be_pair and not self.collate:
                raise _two_readings(arrays, "Pass a pair as a tuple, (X, y), and batches as iter(batches).")
            return False
        # Both readings may fit the shapes, as for a tagger. Only values that are no labels can then rule one out.
        if not self.outputs.suit(second):
            return False
        if not self.outputs.suit(first):
            return True
        if isinstance(arrays, tuple):
            raise _two_readings(arrays, "Pass the inputs alone, or the batches in a list.")
        return False

    def _examples(self, examples: Any, targets: Any = None, index: Any = None) -> Argument:
        loader = DataLoader(examples, self.batch_size, collate_fn=Collator(self.collate, targets))
        return Argument(Kind.EXAMPLES, loader, index)


def count_rows(columns: Any, name: str) -> int:
    """Return the number of rows of arrays that hold a whole data set."""
    rows = common_length(columns)
    if rows is None:
        shapes = [tuple(leaf.shape) for leaf in leaves(columns) if is_array(leaf)]
        raise ValueError(
            f"The arrays in {name} must have one row for each example; got shapes {brief(shapes)}. "
            "If they are batches, pass them in a list."
        )
    return rows


def _two_readings(arrays: Sequence[Any], remedy: str) -> ValueError:
    shapes = brief([tuple(array.shape) for array in arrays])
    return ValueError(f"Arrays of the shapes {shapes} could be inputs with their targets, or batches. {remedy}")


def _depth(value: Any) -> int:
    return 1 + _depth(value[0]) if isinstance(value, list | tuple) and value else 0


def _first_shape(value: Any) -> tuple[int, ...] | None:
    while type(value) in (list, tuple) and len(value) > _LONG_LIST:
        value = value[0]
    return next((tuple(leaf.shape) for leaf in leaves(value) if is_array(leaf)), None)


def _only_arrays(value: Any) -> bool:
    found = leaves(value)
    return bool(found) and all(map(is_array, found))


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, tuple | str | bytes)
