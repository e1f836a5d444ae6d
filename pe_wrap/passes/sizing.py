"""Settles, before anything is allocated, whether a head is a vocabulary and whether the posteriors fit in memory."""

import math

from ..extract.head import Head
from ..extract.model import WrappedModel
from ..posterior import structure_of
from ..state.records import Options
from ..tasks import VOCABULARY, Task

MAX_BYTES = 16 * 2**30
"""The most memory that fitting may need."""
_MANY = 4096
"""Above so many classes, factorising Kronecker's class factor takes minutes."""


def sized_task(task: Task, sources: list[WrappedModel], heads: list[Head], options: Options, is_settled: bool) -> Task:
    """Return the task, or refuse the heads.

    Under the default structure, a softmax over many classes is a vocabulary if it is applied at each position, or if
    it would not fit otherwise. A task that earlier members have `settled` stays.
    """
    shapes = [(head.outputs, head.width(source.model)) for source, head in zip(sources, heads, strict=True)]
    structure, is_default = options.structure, (options.structure, options.backend) == ("kron", "closed_form")

    def entries(name: str) -> list[int]:
        weights = 0 if task.has_vocabulary else 1  # Those of a vocabulary are not kept.
        return [math.prod(structure_of(name, task).sum_shape(c, d)) + 2 * d * d + weights * c * d for c, d in shapes]

    def needed(name: str) -> int:
        # Each member's sums and factors, and the workspace of one eigendecomposition.
        return 8 * (2 * sum(entries(name)) + 3 * max(entries(name)))

    if is_default and not is_settled and task.coupled and heads[0].outputs > _MANY:
        task = VOCABULARY if heads[0].position_axes > 1 or needed(structure) > MAX_BYTES else task
    if needed(structure) > MAX_BYTES:
        index = entries(structure).index(max(entries(structure)))
        smaller = next((name for name in ("kron", "diag") if needed(name) <= MAX_BYTES), None)
        raise ValueError(
            f"{sources[index].label}: the head {heads[index].name!r} has {shapes[index][0]:,} outputs and "
            f"{shapes[index][1]:,} features. structure={structure!r} would need {needed(structure) / 2**30:,.0f} GiB "
            f"for this ensemble, and the limit is {MAX_BYTES // 2**30} GiB. "
            + (f"Use structure={smaller!r}." if smaller else "Use fewer members or a narrower head.")
        )
    return task
