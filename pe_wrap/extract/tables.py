"""`extract`: from batches of data to tables of features."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing

from torch import Tensor

from ..base.rows import ALL, take
from ..base.settings import at_least_float32, computing, without_autocast
from ..base.table import FeatureTable
from ..data.overlap import RowSketch
from .batches import Batch
from .model import WrappedModel
from .models import Models
from .spec import ExtractionSpec

Tables = Generator[FeatureTable, None, None]
"""While it is open, gradients are off and the models are in eval mode. Between its tables autocast is off too."""


def extract(
    models: Models,
    spec: ExtractionSpec,
    batches: Iterable[Batch],
    *,
    labelled: bool,
    everyone: bool = False,
    hooked: bool = True,
    finite: bool = True,
    shorten: Callable[[FeatureTable], FeatureTable] | None = None,
    sketch: RowSketch | None = None,
) -> "closing[Tables]":
    """Run fitted models once on each batch. Use it as `with extract(...) as tables`.

    Args:
        labelled: Whether to read the targets, which must then be there.
        everyone: Whether the members without a weight run too.
        hooked: Whether to read the earlier layers, which only novelty needs.
        finite: Whether to refuse outputs of NaN or infinity.
        shorten: Applied to each table, before the next is read.
        sketch: Takes in the rows that count.
    """

    def tables() -> Tables:
        with computing(), models.running(spec):
            assert spec.likelihood is not None
            extractor = models.extractor(range(len(spec.members)) if everyone else spec.active, hooked)
            check = FiniteCheck(extractor.sources)
            for batch in batches:
                table = batch.completed(spec.likelihood, extractor(batch.call), labelled, guessed=False)
                if sketch is not None:
                    batch.add_to(sketch, table, models.sources[0], spec.members[0].head.padding)
                with without_autocast(models.device):
                    table = shorten(table) if shorten else table
                    if finite:
                        check.add(table)
                    yield table
                del table  # Its logits may be large, and would be held beside the next batch's.
            check.flush()

    return closing(tables())


class FiniteCheck:
    """Refuses NaN and infinity. On an accelerator the results are read in groups, since each reading waits for it."""

    def __init__(self, sources: Sequence[WrappedModel]) -> None:
        self._sources = sources
        self._pending: list[tuple[Tensor, str, str]] = []

    def add(self, table: FeatureTable) -> None:
        """Check the rows that count of each member's outputs, which NaN or infinity in its features would reach."""
        rows = ALL if table.counted.all() else table.rows
        for source, member in zip(self._sources, table.members, strict=True):
            total = take(member.logits, rows).sum(dtype=at_least_float32(member.logits.dtype))
            total = total if member.variance is None else total + take(member.variance, rows).log().sum()
            self._pending.append((total, source.label, table.where))
        if total.is_cpu or len(self._pending) >= 1024:
            self.flush()

    def flush(self) -> None:
        """Raise an error for the first batch that was not finite."""
        pending, self._pending = self._pending, []
        for total, label, where in pending:
            if not math.isfinite(total):
                raise ValueError(
                    f"{label} gave NaN or infinity (or a variance that is not positive) on {where}. "
                    "Check that batch's inputs and the model's weights."
                )
