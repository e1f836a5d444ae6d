"""Single examples into batches: by default, with the user's function, or with a Hugging Face tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from numbers import Number
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset, default_collate

from ..base.checks import brief, warn
from ..base.nested import is_array, is_graph, is_table, leaves, unmasked
from .calls import TARGET_KEYS, Collate
from .targets import NAMES_REMEDY, categories_of, unknown_names

PAIRS_REMEDY = "Pass pairs of texts as a list of tuples, as in list(zip(first, second)), and other texts in one list."
LENGTH_REMEDY = "If a text is too long for the model, lower the tokenizer's model_max_length."


def is_dataset(data: Any) -> bool:
    """Tell whether `data` yields single rows. Not every such class derives from `Dataset`."""
    if isinstance(data, Dataset):
        return True
    if is_array(data) or is_graph(data) or isinstance(data, list | tuple | str | bytes | Mapping):
        return False
    return hasattr(type(data), "__getitem__") and hasattr(type(data), "__len__")


def listed(examples: Any, collate: Collate | None) -> list[Any]:
    """List the examples in a sequence, an array or a column. For a tokenizer, a DataFrame's are records."""
    if isinstance(examples, str):
        return [examples]
    if isinstance(collate, Texts) and isinstance(examples, tuple) and len(examples) == 2:
        raise ValueError(f"{brief(examples)} could be one example or a batch of two. {PAIRS_REMEDY}")
    if hasattr(type(examples), "itertuples") and isinstance(collate, Texts):
        return list(examples.to_dict("records"))
    return list(examples.to_numpy() if is_table(examples) else examples)


@dataclass(frozen=True)
class Collator:
    """Makes one batch of examples: with a function, with a tokenizer, or by default."""

    given: Collate | None
    targets: Any = None
    """All the targets, if each example is an input and one of them. `given` then sees only the inputs."""

    def __call__(self, examples: list[Any]) -> Any:
        texts = self.given if isinstance(self.given, Texts) else None
        if self.targets is not None or (texts and texts.end_in_targets(examples)):
            inputs = [one[0] if len(one) == 2 else one[:-1] for one in examples]
            batch = texts(inputs, labelled=True) if texts else Collator(self.given)(inputs)
            return batch, self._collated_targets([one[-1] for one in examples])
        if self.given is not None:
            return self.given(examples)
        if isinstance(examples[0], np.ndarray | np.generic) or is_numbers(examples[0]):
            return np.asarray(unmasked(examples))
        return default_collate(list(map(_with_arrays, examples)))

    def _collated_targets(self, values: list[Any]) -> Any:
        """Keep the categories or the columns that say what they mean."""
        if hasattr(getattr(self.targets, "dtype", None), "categories"):
            return type(self.targets)(values, dtype=self.targets.dtype)
        if hasattr(self.targets, "iloc") and self.targets.ndim == 2:
            return type(self.targets)(values, columns=self.targets.columns)
        return Collator(None)(values)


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


def is_text(data: Any) -> bool:
    """Tell whether `data` is a string, or a sequence or a column of them."""
    column = isinstance(data, Sequence) or (is_array(data) and len(data.shape) == 1)
    return column and isinstance(next(iter(data), None), str)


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


def is_tokenizer(collate: Any) -> bool:
    """Tell whether it is one of Hugging Face's, without importing that library."""
    return hasattr(collate, "tokenize") and hasattr(collate, "pad")


def token_limits(model: nn.Module) -> list[int]:
    """Return how many tokens each of a model's tables of positions has room for. Some leave their first rows out."""
    return [
        table.num_embeddings - getattr(table, "offset", 0 if table.padding_idx is None else table.padding_idx + 1)
        for name, table in model.named_modules()
        if isinstance(table, nn.Embedding) and name.endswith((".position_embeddings", ".embed_positions", ".wpe"))
    ]


@dataclass
class TextMemory:
    """What an ensemble has met in its texts. It is not saved."""

    cut: bool = False
    pairs: dict[frozenset[Any], Sequence[Any]] = field(default_factory=dict)
    """The keys, or places in a tuple, that have held two texts, in the order in which they first did."""


@dataclass(frozen=True)
class Texts:
    """Collates examples with a tokenizer, for models that take so many tokens and know these names of labels."""

    tokenizer: Any
    limits: Sequence[int]
    labels: Mapping[str, int]
    memory: TextMemory

    def __call__(self, examples: list[Any], labelled: bool = False) -> Any:
        """Return a batch. The examples' targets lie elsewhere if they are `labelled`."""
        first = examples[0]
        if isinstance(first, Mapping):
            return self._records(examples)
        if isinstance(first, str):
            return self._encoded(examples)
        if len(first) != 2:
            raise ValueError(
                f"An example is {brief(first)}, but a tokenizer takes one text or two. {PAIRS_REMEDY} If it ends in a "
                f"label: {NAMES_REMEDY}"
            )
        return self._pairs(examples, (0, 1), suspects=() if labelled else (1,))

    def end_in_targets(self, examples: list[Any]) -> bool:
        """Tell whether the examples are tuples whose last item is a target, and not a second text."""
        first = examples[0]
        if not isinstance(first, tuple | list):
            return False
        if not isinstance(first[-1], str) or not isinstance(first[0], str):
            return True
        if len(first) == 2 and frozenset((0, 1)) in self.memory.pairs:
            return False
        return len(first) <= 3 and all(one[-1] in self.labels for one in examples)

    def _records(self, records: list[Any]) -> Any:
        texts = [key for key, value in records[0].items() if is_text(value)]
        names = {key: [one[key] for one in records] for key in texts if key in TARGET_KEYS}
        rest = [{key: value for key, value in one.items() if key not in texts} for one in records]
        if "input_ids" in records[0]:
            batch = self.tokenizer.pad(rest, return_tensors="pt")
            batch.update(names)
            return batch
        keys = [key for key in texts if key not in names]
        if len(keys) == 1:
            encoded = self._encoded([one[keys[0]] for one in records])
        elif set(keys) == {"text", "text_pair"}:
            encoded = self._pairs(records, sorted(keys), suspects=())
        elif len(keys) == 2:
            encoded = self._pairs(records, keys, suspects=keys)
        else:
            raise ValueError(
                f"The examples have the texts {brief(keys)}. Pass a collate_fn that says what to tokenise."
            )
        return {**default_collate(rest), **names, **encoded}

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
        return self._encoded([(one[first], one[second]) for one in examples])

    def _encoded(self, texts: list[Any]) -> Any:
        own = self.tokenizer.model_max_length
        limit = min([own, *self.limits])
        # A tokenizer without a limit has a huge one, which it does not take as an argument.
        batch = self.tokenizer(
            texts, padding=True, truncation=True, max_length=limit if limit < own else None, return_tensors="pt"
        )
        if not self.memory.cut and batch["input_ids"].shape[1] == limit:
            self.memory.cut = max(map(len, self.tokenizer(texts, verbose=False)["input_ids"])) > limit
            if self.memory.cut:
                warn(
                    f"Some texts are cut to {limit} tokens, the tokenizer's model_max_length or the most that the "
                    "models take. The results say nothing about the rest of such a text."
                )
        return batch


def _are_tags(column: list[str], both: list[list[str]]) -> bool:
    """Tell whether a column has single words, or a few short phrases again and again, beside longer texts."""
    words = max(len(text.split()) for text in column)
    most = max(len(text.split()) for texts in both for text in texts)
    repeated = 4 * len(set(column)) <= len(column)
    return (words == 1 and most > 1) or (words <= 2 and repeated)
