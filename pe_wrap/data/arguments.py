"""The form of an ensemble's inputs, and the one decision that rests on it: what an argument is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ..base.checks import brief
from ..base.nested import (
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
from .calls import Call, Collate, Signature, Unpack, is_mask
from .examples import Collator, is_dataset, is_numbers
from .labels import NAMES_REMEDY, categories_of, holds_objects, unknown_names
from .schema import check_order, index_of
from .text import PAIRS_REMEDY, Texts, is_text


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
    """Whether the model also runs on a list of such arrays, which is then its input and not a list of batches."""

    @classmethod
    def of(cls, call: Call, takes_lists: bool) -> InputSpec:
        """Learn it from a batch's inputs."""
        first, shape = call.args[0], _first_shape(call.args[0])
        first = first[0] if type(first) is tuple and len(first) == 1 else first  # A tuple of one argument.
        is_object = not (is_array(first) or isinstance(first, Mapping | tuple | list))
        return cls(len(call.args), _depth(first), None if shape is None else shape[1:], is_object, takes_lists)

    def fits(self, shape: Sequence[int]) -> bool:
        """Tell whether a batch's first array could have this shape. The lengths of its axes may vary."""
        return self.row is None or len(shape) == len(self.row) + 1

    def with_batch_axis(self, call: Call) -> Call:
        """Make a batch of one from a single row of the very shape that was learnt. Leave any other call as it is."""
        if not self.row or _first_shape(tuple(call)) != self.row:
            return call
        return map_leaves(lambda leaf: to_tensor(leaf)[None] if is_array(leaf) else leaf, call)


class Outputs(NamedTuple):
    """What tells targets from further inputs."""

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
        if self.highest is None or holds_objects(array):
            return True
        values, soft = to_tensor(array).to_dense().nan_to_num(), self.columns in (1, *array.shape[1:])
        whole = (values[values < 0] if soft else values).float().frac() == 0
        return bool(whole.all()) and not (values > self.highest).any()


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
        try:
            return self.value, len(self.value) if isinstance(self.value, Sized) else None
        except TypeError:  # A loader over an IterableDataset has __len__ but no length.
            return self.value, None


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
    task_is_given: bool = False
    """Without that, a first fit cannot do without targets."""
    labels: Mapping[str, int] = field(default_factory=dict)
    """The output that each name of a label stands for."""

    def argument(self, value: Any, direct: bool = False) -> Argument:
        """Say what `value` is, without running a model. If `direct`, as in `predict`, it may be a model's argument."""
        call, form = Argument(Kind.CALL, Call((value,), {})), self.form
        if self.collate and is_text(value):
            return self._examples(self._listed(value), index=index_of(value))
        if self._is_table_of_texts(value):
            return self._examples(value.to_dict("records"), index=index_of(value))
        if is_array(value) or isinstance(value, Mapping):
            split = not direct or (self.unpack is not None and is_table(value))
            whole = split and bool(items := leaves(value)) and all(map(is_array, items))
            return Argument(Kind.COLUMNS, value) if whole else call
        if isinstance(value, tuple | list):
            return (self._as_call(value) if direct else None) or self._sequence(value, direct)
        if isinstance(value, DataLoader | Iterator) and not isinstance(value, Dataset):
            return Argument(Kind.BATCHES, value)
        own = is_graph(value) or (form is not None and form.is_object and not self.collate)
        if direct and own and not isinstance(value, Dataset):
            return call
        if is_dataset(value):
            return self._examples(value)
        if is_graph(value):
            return Argument(Kind.BATCHES, [value])
        iterable = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        return Argument(Kind.BATCHES, value) if iterable else call

    def split(self, batch: Any) -> tuple[Call, Any]:
        """Return a batch's inputs, and its targets or None."""
        if self.collate and is_text(batch):
            batch = Collator(self.collate)(self._listed(batch))
        if self.unpack is None and self._is_the_input(batch):
            return Call((batch,), {}), None
        if self.unpack is None:
            return self.signature.split(batch, self.form.inputs if self.form else 1)
        # An array that `unpack` cannot split, or would cut into single rows, may be inputs without targets.
        try:
            pair = self.unpack(batch)
        except (ValueError, LookupError, TypeError):
            if not (is_array(batch) and (self.form.fits(batch.shape) if self.form else self.task_is_given)):
                raise
            return Call((batch,), {}), None
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"unpack must return (inputs, targets); it returned {type(pair).__name__}.")
        if is_array(batch) and all(len(leaf.shape) < len(batch.shape) for leaf in leaves(pair[0]) if is_array(leaf)):
            return Call((batch,), {}), None
        return Call((pair[0],), {}), pair[1]

    def _is_the_input(self, batch: Any) -> bool:
        """Tell whether a batch is the very list or tuple that the model takes, and does not end in targets."""
        if not (self.form and self.outputs and self.form.inputs == 1 and 0 < _depth(batch) == self.form.depth):
            return False
        return len(self.signature.positional) == 1 and is_array(batch[-1]) and not self.outputs.suit_shape(batch[-1])

    def _is_table_of_texts(self, value: Any) -> bool:
        if not isinstance(self.collate, Texts) or self.unpack or not hasattr(type(value), "itertuples"):
            return False
        return any(is_text(column) for _, column in value.items())

    def _listed(self, texts: Any) -> list[str]:
        if isinstance(texts, tuple) and len(texts) == 2 and isinstance(self.collate, Texts):
            raise ValueError(f"{brief(texts)} could be one example or a batch of two. {PAIRS_REMEDY}")
        return [texts] if isinstance(texts, str) else list(texts)

    def _check_columns_of_text(self, items: tuple[Any, ...]) -> None:
        """Refuse a second column of strings unless they are labels. As targets or as a batch, it would be misread."""
        texts = list(takewhile(is_text, items))
        if len(texts) != 2 or len(texts[0]) != len(texts[1]) or categories_of(texts[1], self.labels):
            return
        if unknown := unknown_names(texts[1], self.labels):
            raise ValueError(
                f"Of two columns of strings, the second could hold texts or labels, such as {brief(unknown[:5])}. "
                f"{PAIRS_REMEDY} If they are labels: {NAMES_REMEDY}"
            )

    def _as_call(self, items: Sequence[Any]) -> Argument | None:
        """Read a list or a tuple as the model's own input, or as its several inputs, if it has their form."""
        assert self.form is not None
        inputs, depth, shape = self.form.inputs, self.form.depth, _first_shape(items)
        listed = self.form.takes_lists and isinstance(items, list) and _are_alike(items) and self.form.fits(shape or ())
        if depth in (None, _depth(items)) or listed or not items:
            examples = self.collate and isinstance(items, list)
            return None if examples else Argument(Kind.CALL, Call((items,), {}))
        if depth != _depth(items[0]) or (shape is not None and not self.form.fits(shape)):
            return None
        # Further items are inputs that the fit did without if the model has room for them, and they are nothing else.
        extras, optional = items[inputs:], self.signature.optional[max(0, inputs - len(self.signature.required)) :]
        fit = len(extras) <= len(optional) and all(map(partial(self._is_optional_input, items), optional, extras))
        if len(items) >= inputs and fit and (isinstance(items, tuple) or is_array(items[0])):
            return Argument(Kind.CALL, Call(tuple(items), {}))
        return None

    def _is_optional_input(self, items: Sequence[Any], name: str, item: Any) -> bool:
        if not is_array(item) or self.outputs is None or self.outputs.suit(item):
            return item is None
        if "mask" in name:
            return is_mask(name, item) or not (_are_alike([items[0], item]) or self.outputs.suit_shape(item))
        is_batch = _are_alike([items[0], item])
        is_foreign = self.outputs.suit_shape(item) and not to_tensor(item).is_floating_point() and "len" not in name
        if (is_batch or is_foreign) and isinstance(items, tuple) and common_length(items) is not None:
            raise ValueError(
                f"An array in a tuple could be the model's optional {name!r}, or else "
                f"{'a further batch' if is_batch else 'labels'}. Pass inputs as separate arguments or in a mapping, "
                "without targets, and batches in a list."
            )
        return not is_batch

    def _sequence(self, items: Sequence[Any], direct: bool) -> Argument:
        row = self.form.row if self.form and not self.unpack else None
        if isinstance(items, tuple) and self.collate and not self.unpack:
            self._check_columns_of_text(items)
        if isinstance(items, tuple) and len(items) == 2:
            inputs, targets = items
            if self._are_examples_with_targets(inputs, targets):
                if not direct:
                    check_order(inputs, targets)
                columns = [list(column.to_numpy() if hasattr(type(column), "to_numpy") else column) for column in items]
                if self._is_table_of_texts(inputs):
                    columns[0] = inputs.to_dict("records")
                return self._examples(list(zip(*columns, strict=True)), targets, index_of(inputs))
            if isinstance(targets, list | tuple) and is_array(inputs) and _is_one_for_each_row(targets, inputs):
                return Argument(Kind.COLUMNS, (inputs, np.array([np.asarray(one) for one in unmasked(targets)])))
        if not items:
            return Argument(Kind.BATCHES, items)
        shape = _first_shape(items[0])
        is_row = row is not None and shape is not None and len(shape) == len(row)
        if is_row and (isinstance(items, list) or (len(items) > 3 and _are_alike(items))):
            return self._examples(items)
        if is_array(items[-1]) and all(map(is_array, leaves(items))) and self._are_columns(items, direct):
            if not direct:
                check_order(items[:-1], items[-1])
            return Argument(Kind.COLUMNS, items)
        is_batch = row is not None and shape is not None and len(shape) == len(row) + 1
        single = isinstance(items, list) and (not is_batch if self.collate else is_numbers(items[0]))
        return self._examples(items) if single else Argument(Kind.BATCHES, items)

    def _are_examples_with_targets(self, inputs: Any, targets: Any) -> bool:
        """Tell whether a pair is a list of examples and a target for each, and not two batches or two inputs."""
        listed = [isinstance(v, Sequence) and not isinstance(v, tuple | str | bytes) for v in (inputs, targets)]
        texts = self.collate and (is_text(inputs) or self._is_table_of_texts(inputs))
        # A tuple is a batch, unless it holds nothing but single labels.
        labels = isinstance(targets, tuple) and all(np.isscalar(v) or getattr(v, "ndim", 1) == 0 for v in targets)
        if not (listed[0] or texts) or not (listed[1] or labels or is_array(targets)):
            return False
        return len(inputs) == len(targets) > 0 and (len(inputs) > 3 or _first_shape(inputs) is None)

    def _are_columns(self, arrays: Sequence[Any], direct: bool) -> bool:
        """Tell `(X, y)` from batches without targets, such as those of `x.split`. The last item is an array.

        Batches are alike, and targets suit the outputs. If that leaves both readings, a list is batches and a tuple
        is a pair. But `predict` would drop rows of a tuple of two batches in silence, so it refuses.
        """
        is_tuple, same_rows = isinstance(arrays, tuple), common_length(arrays) is not None
        inputs = self.form.inputs if self.form else max(1, len(self.signature.required))
        if not _are_alike(arrays):
            return is_tuple or (same_rows and len(arrays) <= 3)
        if inputs > 1 or len(arrays) == 1 or self.unpack:
            return is_tuple
        first, second = arrays[:2]
        same_shape = all(array.shape[1:] == first.shape[1:] for array in arrays)
        most = 3 if first.shape[1:] in ((), (1,)) else 2  # A third vector may be the rows' weights.
        if same_shape and not (same_rows and len(arrays) <= most) and (self.form or most == 2):
            return False
        if self.outputs is None:
            is_pair = same_rows and len(arrays) <= 3 and (not same_shape or _is_0_or_1(second) > _is_0_or_1(first))
            return is_tuple or is_pair
        if is_tuple and not direct:  # Faulty targets must get their own error.
            return self.outputs.suit_shape(second) or (same_rows and not same_shape)
        if not (same_rows and self.outputs.suit(second)):
            return False
        if self.outputs.suit(first) and is_tuple:
            raise ValueError(
                f"A tuple of arrays of the shapes {brief([tuple(array.shape) for array in arrays])} could be inputs "
                "with their targets, or batches of inputs. Pass the inputs alone, or the batches in a list."
            )
        return not self.outputs.suit(first)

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


def _depth(value: Any) -> int:
    return 1 + _depth(value[0]) if isinstance(value, list | tuple) and value else 0


def _first_shape(value: Any) -> tuple[int, ...] | None:
    while type(value) in (list, tuple) and len(value) > 8:  # A long list is one of like items.
        value = value[0]
    return next((tuple(leaf.shape) for leaf in leaves(value) if is_array(leaf)), None)


def _is_one_for_each_row(targets: Sequence[Any], inputs: Any) -> bool:
    """Tell whether a list or a tuple holds numbers, or else one array for each row that is not itself a batch."""
    shape = _first_shape(targets)
    return shape is None or (len(targets) == inputs.shape[0] and shape[:1] != inputs.shape[:1])


def _are_alike(items: Sequence[Any]) -> bool:
    """Tell whether all are arrays with as many axes, and all of floats or none."""
    kinds = {is_array(a) and (len(a.shape), "float" in str(getattr(a, "dtype", "float")).lower()) for a in items}
    return len(kinds) == 1 and False not in kinds


def _is_0_or_1(array: Any) -> bool:
    return bool(torch.all(to_tensor((array == 0) | (array == 1))))
