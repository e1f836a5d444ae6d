"""Cuts examples into folds that keep related ones together. Those usually arrive together, so folds are blocks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..base.rows import chunks, first_copies, take
from ..base.settings import CPU
from ..base.table import FeatureTable

FOLDS = 5
_MANY = 50
"""So many distinct rows are taken to be a sample of far more."""
_DIRECTIONS = 8
_SORTED = 0.3
"""The middle half of a class's rows spans half of a shuffled stream, and on average under a quarter of a sorted one."""


class Split(NamedTuple):
    """Tables whose examples are dealt out into folds."""

    tables: Sequence[FeatureTable]
    folds: Sequence[Tensor]
    """For each table, the fold of each example, or −1 if it does not count."""
    size: int
    """The number of folds: `FOLDS`, or fewer if there are fewer groups."""
    grouped: bool
    """Whether groups or copies were kept together, so that a fold is no plain random sample."""

    @classmethod
    def of(cls, tables: Sequence[FeatureTable], varied: bool) -> Self:
        """A group shares a fold. Without groups, the copies of a row do, or each would find itself in the fit.

        But unless rows are `varied`, a few distinct ones may repeat by nature.
        """
        points, sizes = _points(tables), [len(table.examples) for table in tables]
        order = _stream_order(
            points, torch.tensor([table.rank for table in tables]).repeat_interleave(torch.tensor(sizes))
        )
        if tables[0].groups is not None:
            units = torch.cat([take(table.groups, table.examples) for table in tables if table.groups is not None])
        elif len((units := first_copies(points[:, :2])).unique()) < (FOLDS if varied else _MANY):
            units = torch.arange(len(points))
        units = units[order].unique(return_inverse=True)[1]
        if (count := min(FOLDS, int(units.max()) + 1)) < 2:
            raise ValueError("All examples have one id in groups, so none can be held out. Pass several groups.")

        # Each unit goes by its first example.
        places = torch.arange(len(units))
        firsts = places[: int(units.max()) + 1].scatter_reduce(0, units, places, "amin", include_self=False)
        strata, by_place = _strata(tables, order)[firsts], firsts.argsort()
        dealt = torch.empty_like(firsts).index_put_((by_place,), _blocks(strata[by_place], count))
        dealt = torch.empty_like(units).index_put_((order,), dealt[units])
        folds = [
            torch.full((len(table.counted),), -1).index_put_((table.examples,), own)
            for table, own in zip(tables, dealt.split(sizes), strict=True)
        ]
        return cls(tables, folds, count, grouped=len(firsts) < len(units))

    def where(self, chosen: Callable[[Tensor], Tensor]) -> list[FeatureTable]:
        """Return the tables, counting only the examples whose fold is `chosen`."""
        return [table.counting(chosen(own)) for table, own in zip(self.tables, self.folds, strict=True)]


def _blocks(strata: Tensor, count: int) -> Tensor:
    """Cut each stratum into `count` blocks. Strata with fewer units than that share the folds out among them."""
    folds, dealt = torch.empty_like(strata), 0
    for stratum in strata.unique():
        size = int((strata == stratum).sum())
        folds[strata == stratum] = torch.arange(dealt, dealt + size).remainder(count).sort().values
        dealt += size
    return folds


def _strata(tables: Sequence[FeatureTable], order: Tensor) -> Tensor:
    """Return each example's class if they are sorted by class, since a block would then hold whole ones. Or else 0.

    Without targets, the first member's classes stand in. Rows that are sorted by a value get its tenths.
    """
    none = torch.zeros_like(order)
    if tables[0].has_positions or tables[0].members[0].shortlist:
        return none
    own = (take(t.members[0].logits if t.targets is None else t.targets, t.rows).cpu().float() for t in tables)
    values = torch.cat(list(own))[order]
    steps = values[:, 0].diff()
    if steps.count_nonzero() > _MANY and ((steps >= 0).all() or (steps <= 0).all()):
        return torch.arange(len(order)) * 10 // len(order)
    classes = (
        values.argmax(1) if values.shape[1] > 1 else (values[:, 0] > (0 if tables[0].targets is None else 0.5)).long()
    )
    places, quartiles = torch.linspace(0, 1, len(order)), torch.tensor([0.25, 0.75])
    spans = [places[classes == label].quantile(quartiles).diff() for label in (classes.bincount() > 1).nonzero()[:, 0]]
    return classes if len(spans) > 1 and torch.cat(spans).mean() < _SORTED else none


def _stream_order(points: Tensor, ranks: Tensor) -> Tensor:
    """Put the ranks' examples one shard after another or, if that makes neighbours far more alike, by turns.

    A `DistributedSampler` deals neighbours out to different ranks.
    """
    places, sizes = torch.arange(len(ranks)), ranks.bincount()
    by_turns = ((places - (sizes.cumsum(0) - sizes)[ranks]) / sizes[ranks]).argsort(stable=True)
    in_shards, taking_turns = (points[order].diff(dim=0).norm(dim=1).mean() for order in (places, by_turns))
    return by_turns if taking_turns < 0.9 * in_shards else places


def _points(tables: Sequence[FeatureTable]) -> Tensor:
    """Return random projections of each example's mean φ. Those of copies are the same, up to rounding."""
    width = sum(part.width for part in tables[0].members[0].parts)
    directions = torch.rand(width, _DIRECTIONS, generator=torch.Generator().manual_seed(0), dtype=torch.float64) - 0.5
    points = []
    for table in tables:
        rows = [table.members[0].phi(some, torch.float64, CPU) @ directions for some in chunks(table.rows, 4096)]
        totals = table.totals(torch.cat([directions[:0], *rows]))
        points.append((totals / table.counted.sum(1, keepdim=True))[table.examples])
    return torch.cat(points).nan_to_num()
