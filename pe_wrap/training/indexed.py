"""Data whose rows have a stable index, so that a weight can belong to a row."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from ..base import checks
from ..base.nested import is_array, map_leaves, tensors, to_tensor
from ..base.settings import borrowed_randomness
from ..data.arguments import DataAdapter, Kind, count_rows
from ..data.calls import TARGET_KEYS, Collate, targets_in
from ..data.schema import Schema, aligned

_KEPT_OPTIONS = (
    *("num_workers", "worker_init_fn", "pin_memory", "multiprocessing_context"),
    *("persistent_workers", "prefetch_factor", "timeout"),
)


def with_weights(dataset: Any, weights: Any) -> Dataset[tuple[Any, Any, Tensor]]:
    """Attach a weight to each row, so that it stays with the row under shuffling, subsets and augmentation.

    Args:
        dataset: An indexable Dataset, or an `(X, y)` pair. An item is a sequence that ends in its target, or a
            mapping with a key such as "labels".
        weights: One for each row, as `ProbabilisticEnsemble.auel_weights` returns them.

    Returns:
        A Dataset of `(inputs, target, weight)`. Several inputs come as a tuple or a dict.
    """
    if isinstance(dataset, DataLoader):
        raise TypeError("with_weights takes the loader's dataset. Build a new DataLoader over its result.")
    return _Weighted(Indexed.of(dataset, DataAdapter(), "dataset", Schema()).dataset, weights, _split_item)


@dataclass(frozen=True)
class Indexed:
    """A dataset, with the way that the user's loader batches it."""

    dataset: Any
    batch_size: int
    original: DataLoader[Any] | None
    collate: Collate

    @classmethod
    def of(cls, data: Any, expected: DataAdapter, name: str, columns: Schema) -> Indexed:
        """Find the dataset in `data`, or refuse data that has no stable order."""
        (kind, data, _), batch_size = expected.argument(data), expected.batch_size
        if kind is Kind.EXAMPLES:
            return cls(_indexable(data.dataset, name), batch_size, None, data.collate_fn)
        if kind is Kind.COLUMNS:
            if isinstance(data, tuple) and len(data) > 1:
                data = (*aligned(data[:-1], columns.inputs), aligned(data[-1], columns.targets))
            else:
                data = aligned(data, columns.inputs)
            return cls(_Columns(data, name), batch_size, None, default_collate)
        if not isinstance(data, DataLoader):
            raise _unordered(data.args[0] if kind is Kind.CALL else data, name)
        dataset = _indexable(data.dataset, name)
        if data.batch_sampler is None:
            raise ValueError(f"Weights belong to rows, but {name} has batch_size=None. Let the loader do the batching.")
        if data.collate_fn is not default_collate and _reorders(data.collate_fn, dataset):
            raise ValueError(
                f"Weights belong to rows, but the collate_fn of {name} reorders them. Keep their order; "
                "pack_padded_sequence takes enforce_sorted=False."
            )
        return cls(dataset, data.batch_size or batch_size, data, data.collate_fn)

    def in_order(self) -> DataLoader[Any]:
        """Return a loader over every row of the dataset, by index."""
        return DataLoader(self.dataset, self.batch_size, collate_fn=self.collate, **self._workers)

    def as_given(self) -> DataLoader[Any]:
        """Return a loader over the rows that the user's sampler picks."""
        if self.original is None:
            return self.in_order()
        return DataLoader(self.dataset, collate_fn=self.collate, **self._sampling, **self._workers)

    def for_training(self, weights: Tensor, expected: DataAdapter) -> DataLoader[Any]:
        """Return a loader of `(inputs, targets, weights)`, with the user's sampler or else shuffled."""
        rows, collate = _Weighted(self.dataset, weights, _whole_item), functools.partial(_with_weights, self.collate)
        loader = _Splitting(rows, collate_fn=collate, **self._sampling, **self._workers)
        loader.expected = expected
        return loader

    @property
    def _workers(self) -> dict[str, Any]:
        names = () if self.original is None else _KEPT_OPTIONS
        return {name: getattr(self.original, name) for name in names}

    @property
    def _sampling(self) -> dict[str, Any]:
        if self.original is None:
            # BatchNorm cannot train on a last batch of one row.
            alone = len(self.dataset) > self.batch_size > 1 and len(self.dataset) % self.batch_size == 1
            return {"batch_size": self.batch_size, "shuffle": True, "drop_last": alone}
        batches: Any = copy.copy(self.original.batch_sampler)
        if getattr(getattr(batches, "sampler", None), "generator", None) is not None:
            # A generator of its own would carry state from member to member, and a resumed run would differ.
            batches.sampler = copy.copy(batches.sampler)
            batches.sampler.generator = None
        return {"batch_sampler": batches}


class _Columns(Dataset[Any]):
    def __init__(self, columns: Any, name: str) -> None:
        self._rows = count_rows(columns, name)
        self._columns = map_leaves(to_tensor, columns)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> Any:
        return map_leaves(lambda column: column[index], self._columns)


class _Weighted(Dataset[Any]):
    def __init__(self, dataset: Any, weights: Any, arrange: Callable[[Any], tuple[Any, ...]]) -> None:
        self._dataset, self._arrange, self._weights = dataset, arrange, checks.numbers("weights", weights).float()
        if self._weights.shape != (len(dataset),):
            raise ValueError(
                f"weights needs one entry for each of the {len(dataset)} rows; got {tuple(self._weights.shape)}."
            )
        if not (self._weights.isfinite() & (self._weights >= 0)).all():
            raise ValueError("weights must be finite and not negative.")

    def __len__(self) -> int:
        return len(self._weights)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return *self._arrange(self._dataset[index]), self._weights[index]


class _Splitting(DataLoader[Any]):
    """Splits each batch in this process, since `unpack` may be a lambda, which cannot be sent to a spawned worker."""

    expected: DataAdapter

    def __iter__(self) -> Iterator[tuple[Any, Any, Tensor]]:  # type: ignore[override]
        for batch, weights in super().__iter__():
            call, targets = self.expected.split(batch)
            inputs = self.expected.signature.inputs_of(call)
            yield *map_leaves(lambda leaf: to_tensor(leaf) if is_array(leaf) else leaf, (inputs, targets)), weights


def _with_weights(collate: Collate, pairs: list[tuple[Any, Tensor]]) -> tuple[Any, Tensor]:
    return collate([item for item, _ in pairs]), torch.stack([weight for _, weight in pairs])


def _indexable(dataset: Any, name: str) -> Any:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise _unordered(dataset, name)
    return dataset


def _unordered(data: Any, name: str) -> ValueError:
    return ValueError(
        f"Weights belong to rows, so {name} needs a stable order: an indexable Dataset, a DataLoader over one, or "
        f"an (X, y) pair; got {type(data).__name__}."
    )


def _reorders(collate: Callable[[list[Any]], Any], dataset: Any) -> bool:
    """Tell whether collating some rows backwards gives the same rows, but not backwards."""
    with borrowed_randomness():
        items = [dataset[index] for index in range(0, len(dataset), max(1, len(dataset) // 7))][:7]
        both = (tensors(collate(list(order))) for order in (items, items[::-1])) if items else ([], [])
        pairs = [(a, b) for a, b in zip(*both, strict=False) if a.shape[:1] == b.shape[:1] == (len(items),)]
    sums = ([t.double().reshape(len(t), -1).sum(1) for t in pair] for pair in pairs)
    return any(torch.equal(a.sort().values, b.sort().values) and not torch.equal(a, b.flip(0)) for a, b in sums)


def _whole_item(item: Any) -> tuple[Any, ...]:
    return (item,)


def _split_item(item: Any) -> tuple[Any, ...]:
    if isinstance(item, Mapping) and (target := targets_in(item)) is not None:
        return {key: value for key, value in item.items() if key not in TARGET_KEYS}, target
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise ValueError(
            f"An item must be a sequence that ends in its target, or a mapping with one of the keys {TARGET_KEYS}; "
            f"got {type(item).__name__}."
        )
    return item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]
