"""Single examples into batches: by default, with the user's function, or with a tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from numbers import Number
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from ..base.checks import brief
from ..base.nested import cells, is_array, is_graph, is_table, leaves, take_rows, unmasked
from .calls import TARGET_KEYS, Collate
from .targets import NAMES_REMEDY, categories_of, holds_names, unknown_names

PAIRS_REMEDY = "Pass pairs of texts as a list of tuples, as in list(zip(first, second)), and other texts in one list."


def is_dataset(data: Any) -> bool:
    """Tell whether `data` yields single rows. Not every such class derives from `Dataset`."""
    if isinstance(data, Dataset):
        return True
    if is_array(data) or is_graph(data) or isinstance(data, list | tuple | str | bytes | Mapping):
        return False
    return hasattr(type(data), "__getitem__") and hasattr(type(data), "__len__")


def listed(examples: Any, collate: Collate | None) -> list[Any]:
    """List the examples in a sequence, an array or a column. For a tokenizer, a DataFrame's are records."""
    if isinstance(examples, str) or (isinstance(collate, Texts) and is_conversation(examples)):
        return [examples]
    if isinstance(collate, Texts) and isinstance(examples, tuple) and len(examples) == 2:
        raise ValueError(f"{brief(examples)} could be one example or a batch of two. {PAIRS_REMEDY}")
    if isinstance(collate, Texts) and is_table(examples) and len(examples.shape) == 2:
        return [dict(zip(examples.columns, row, strict=True)) for row in cells(examples)]
    return list(np.asarray(examples) if is_table(examples) else examples)


@dataclass(frozen=True)
class Collator:
    """Makes one batch of examples: with a function, with a tokenizer, or by default."""

    given: Collate | None
    targets: Any = None
    """All the targets, if each example is an input and its number among them. `given` then sees only the inputs."""

    def __call__(self, examples: list[Any]) -> Any:
        texts = self.given if isinstance(self.given, Texts) else None
        if self.targets is not None or (texts and texts.end_in_targets(examples)):
            inputs = [one[0] if len(one) == 2 else one[:-1] for one in examples]
            batch = texts(inputs, labelled=True) if texts else Collator(self.given)(inputs)
            ends = [one[-1] for one in examples]
            if is_table(self.targets):  # Its categories or its columns say what the targets mean.
                return batch, take_rows(self.targets, torch.tensor(ends))
            values = ends if self.targets is None else [self.targets[number] for number in ends]
            return batch, Collator(None)(texts.encoder.padded_labels(values, batch) if texts else values)
        if self.given is not None:
            return self.given(examples)
        if isinstance(examples[0], np.ndarray | np.generic) or is_numbers(examples[0]):
            return np.asarray(unmasked(examples))
        return default_collate(list(map(_with_arrays, examples)))


def _with_arrays(value: Any) -> Any:
    """torch would collate lists of numbers, as Hugging Face's data sets hold them, into one tensor a position."""
    if isinstance(value, np.ma.MaskedArray) or (isinstance(value, list) and is_numbers(value)):
        return np.asarray(unmasked(value))
    if type(value) is dict:
        return {key: _with_arrays(item) for key, item in value.items()}
    return type(value)(map(_with_arrays, value)) if type(value) in (list, tuple) else value


def is_numbers(value: Any) -> bool:
    """Tell whether `value` is a number, or lists of them."""
    return not isinstance(value, Mapping | tuple) and all(
        leaf is None or isinstance(leaf, Number) for leaf in leaves(value)
    )


def is_conversation(data: Any) -> bool:
    """Tell whether `data` lists the messages of a chat."""
    is_list = isinstance(data, list | tuple) or (isinstance(data, np.ndarray) and data.ndim == 1)
    first = data[0] if is_list and len(data) else None
    return _is_message(first) and first.keys().isdisjoint(TARGET_KEYS)


def _is_message(value: Any) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(value, Mapping) and "role" in value and "content" in value


def is_text(data: Any) -> bool:
    """Tell whether `data` is a string or a conversation, or a sequence or a column of them."""
    column = isinstance(data, Sequence) or (is_array(data) and len(data.shape) == 1)
    first = next(iter(data), None) if column else None
    return isinstance(first, str) or is_conversation(first) or is_conversation(data)


def refuse_columns_of_text(items: tuple[Any, ...], labels: Mapping[str, int]) -> None:
    """Refuse a second column of strings unless they are labels. As targets or as a batch, it would be misread."""
    texts = list(takewhile(is_text, items))
    if len(texts) != 2 or len(texts[0]) != len(texts[1]) or categories_of(texts[1], labels):
        return
    if unknown := unknown_names(texts[1], labels):
        raise ValueError(
            f"Of two columns of strings, the second could hold texts or labels, such as {brief(unknown[:5])}. "
            f"{PAIRS_REMEDY} If they are labels: {NAMES_REMEDY}"
        )


@dataclass
class TextMemory:
    """What an ensemble has met in its texts. It is not saved."""

    cut: bool = False
    pairs: dict[frozenset[Any], Sequence[Any]] = field(default_factory=dict)
    """The keys, or places in a tuple, that have held two texts, in the order in which they first did."""


class TextEncoder(Protocol):
    """What is asked of a tokenizer."""

    def encoded(self, texts: list[Any]) -> Any: ...
    def padded(self, records: list[dict[str, Any]]) -> Any: ...
    def padded_labels(self, labels: list[Any], batch: Mapping[str, Any]) -> list[Any]: ...


@dataclass(frozen=True)
class Texts:
    """Collates examples with a tokenizer, for models that know these names of labels."""

    encoder: TextEncoder
    labels: Mapping[str, int]
    memory: TextMemory

    def __call__(self, examples: list[Any], labelled: bool = False) -> Any:
        """Return a batch. The examples' targets lie elsewhere if they are `labelled`."""
        first = examples[0]
        if isinstance(first, Mapping):
            return self._records(examples)
        if isinstance(first, str) or is_conversation(first):
            return self.encoder.encoded(examples)
        if len(first) != 2:
            raise ValueError(
                f"An example is {brief(first)}, but a tokenizer takes one text or two. {PAIRS_REMEDY} If it ends in a "
                f"label: {NAMES_REMEDY}"
            )
        return self._pairs(examples, (0, 1), suspects=() if labelled else (1,))

    def end_in_targets(self, examples: list[Any]) -> bool:
        """Tell whether the examples are tuples whose last item is a target, and not a second text."""
        first = examples[0]
        if not isinstance(first, tuple | list) or is_conversation(first):
            return False
        if not isinstance(first[-1], str) or not isinstance(first[0], str):
            return True
        if len(first) == 2 and frozenset((0, 1)) in self.memory.pairs:
            return False
        return len(first) <= 3 and all(one[-1] in self.labels for one in examples)

    def _records(self, records: list[Any]) -> Any:
        if _is_message(records[0]):
            raise ValueError('A chat is a list of messages. Pass records such as {"messages": [...], "label": 1}.')
        labels = {key: [one[key] for one in records] for key in TARGET_KEYS if key in records[0]}
        keys = [key for key, value in records[0].items() if is_text(value) and key not in labels]
        rest = [{key: value for key, value in one.items() if key not in (*keys, *labels)} for one in records]
        if "input_ids" in records[0]:
            batch = self.encoder.padded(rest)
        elif len(keys) == 1:
            batch = self.encoder.encoded([one[keys[0]] for one in records])
        elif set(keys) == {"text", "text_pair"}:
            batch = self._pairs(records, sorted(keys), suspects=())
        elif len(keys) == 2:
            batch = self._pairs(records, keys, suspects=keys)
        else:
            raise ValueError(
                f"The examples have the texts {brief(keys)}. Pass a collate_fn that says what to tokenise."
            )
        for key, values in labels.items():
            padded = self.encoder.padded_labels(values, batch)
            batch[key] = padded if holds_names(padded) else default_collate(list(map(_with_arrays, padded)))
        return batch if "input_ids" in records[0] else {**default_collate(rest), **batch}

    def _pairs(self, examples: list[Any], keys: Sequence[Any], suspects: Sequence[Any]) -> Any:
        """Encode two texts of each example, unless one of the `suspects` looks more like a label or an id."""
        if frozenset(keys) not in self.memory.pairs:
            columns = {key: [one[key] for one in examples] for key in keys}
            for key in suspects:
                named = 2 * sum(text in self.labels for text in columns[key]) > len(examples)
                if named or _are_tags(columns[key], list(columns.values())):
                    raise ValueError(
                        f"The examples' item {key!r} holds {brief(columns[key][:5])}, which could be labels, ids or "
                        'a text of a pair. For a pair, pass records with the keys "text" and "text_pair". Leave ids '
                        f'out. Labels go under the key "label". {NAMES_REMEDY}'
                    )
            self.memory.pairs[frozenset(keys)] = keys
        first, second = self.memory.pairs[frozenset(keys)]
        return self.encoder.encoded([(one[first], one[second]) for one in examples])


def _are_tags(column: list[str], both: list[list[str]]) -> bool:
    """Tell whether a column has single words, or a few short phrases again and again, beside longer texts."""
    words = max(len(text.split()) for text in column)
    most = max(len(text.split()) for texts in both for text in texts)
    repeated = 4 * len(set(column)) <= len(column)
    return (words == 1 and most > 1) or (words <= 2 and repeated)
