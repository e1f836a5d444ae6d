"""What goes with the examples by their order, such as the ids of `groups=`."""

import hashlib
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from ..base.checks import brief
from ..base.settings import borrowed_randomness
from .schema import check_order

_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class Groups:
    """Hands out a code for each example of one pass over `rows`. An id has the same code in every process."""

    def __init__(self, ids: Any, rows: Any, name: str) -> None:
        refuse_shuffling(rows, name, "groups")
        check_order(rows, ids)
        given = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids, dtype=object)
        if given.ndim not in (1, 2) or given.size != len(given):
            raise ValueError(f"groups needs one id for each example of {name}; got {brief(ids)}.")
        distinct, numbers = np.unique(given.ravel().astype(str), return_inverse=True)
        if not {"nan", "None", "<NA>", "NaT"}.isdisjoint(distinct):
            raise ValueError("Some ids in groups are missing. Give each such example an id of its own.")
        digests = b"".join(hashlib.blake2b(own.encode(), digest_size=8).digest() for own in distinct)
        self.codes = torch.from_numpy(np.frombuffer(digests, np.int64)[numbers])
        self._name, self._taken = name, 0

    def take(self, count: int) -> Tensor:
        """Return those of the next examples."""
        self._taken += count
        if self._taken > len(self.codes):
            raise self._mismatch("more")
        return self.codes[self._taken - count : self._taken]

    def finish(self) -> None:
        """Refuse ids that are left over."""
        if self._taken != len(self.codes):
            raise self._mismatch(f"{self._taken:,}")

    def _mismatch(self, found: str) -> ValueError:
        return ValueError(
            f"groups has {len(self.codes):,} ids, and {self._name} has {found} examples. Pass one id for each example "
            "of the held-out or new rows, in their order."
        )


def refuse_shuffling(rows: Any, name: str, option: str) -> None:
    """Refuse a loader that would not give its examples in the order that an `option` goes by."""
    if shuffles(rows):
        raise ValueError(f"The loader of {name} shuffles, so {option} would go with other examples. Pass its dataset.")


def shuffles(source: Any, outer: tuple[int, ...] = ()) -> bool:
    """Look at a loader and at all that it draws from: its samplers, or the loader that it wraps.

    A sampler of the user's own shuffles if it gives two orders.
    """
    attributes = getattr(source, "__dict__", {})
    if isinstance(source, _RANDOM_SAMPLERS) or attributes.get("shuffle") is True:
        return True
    if isinstance(source, data.Sampler):
        with borrowed_randomness():
            first, second = (repr(list(islice(source, 100))) for _ in range(2))
        if first != second:
            return True
    outer = (*outer, id(source))
    inner = (value for value in attributes.values() if hasattr(type(value), "__iter__") and id(value) not in outer)
    return any(shuffles(value, outer) for value in inner)
