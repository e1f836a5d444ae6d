"""Settles the likelihood: from a batch's outputs and targets when only one reading fits, and by the heads' size."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..base.memory import MAX_BYTES
from ..base.rows import IGNORED
from ..base.table import MemberFeatures
from ..laplace import STRUCTURES, Likelihood
from ..laplace.likelihood import per_output, squeezed
from ..laplace.softmax import Classification, is_distribution
from ..laplace.vocabulary import Vocabulary
from .head import Head
from .model import WrappedModel
from .spec import Options

_MANY = 4096
"""Above so many classes, factorising Kronecker's class factor takes minutes."""


def settle_task(name: str, outputs: int, link: str | None, label: str) -> str:
    """Accept "binary" and "classification" for each other, and refuse outputs that suit neither."""
    if name == "binary" and outputs == 2 and link in (None, *Classification.links):
        return "classification"
    if name == "classification" and outputs == 1 and link not in Classification.links:
        return "binary"
    if (name == "binary" and outputs > 1) or (name == "classification" and outputs == 1):
        cause = "a softmax over one column is always 1" if outputs == 1 else "a binary model has one logit"
        raise ValueError(f"{label} has {outputs} output(s), and {cause}. Check the model, or pass another task=.")
    return name


def check_reading(task: str | None, features: MemberFeatures, joined: bool, targets: Tensor | None, label: str) -> None:
    """Refuse outputs that one softmax a row would misread."""
    layout, outputs = features.layout, features.logits.shape[1]
    one_a_row = targets is not None and targets.numel() == layout.positions[0]
    if layout.arranged and (
        task == "classification" or (targets is not None and targets.numel() < features.logits.numel())
    ):
        raise ValueError(
            f"{label} spreads the units of its head over the axes {layout.arranged}, which suits regression and "
            "multilabel with a target for each. If one of those axes holds the members of an ensemble, pass "
            "member_axis=. If it holds separate classifications, wrap each in an ensemble of its own."
        )
    if joined and task is None and one_a_row:
        raise _ask("the model joins several heads, which could be classes or, given member_axis=, members")
    if task in (None, "classification") and outputs == 1 and len(squeezed(layout.positions[1:])) == 1:
        values = None if targets is None or one_a_row else targets.reshape(len(targets), -1).double()
        one_hot = values is not None and len(values) > 3 * (task is None) and bool((values.amax(1) == 1).all())
        if (one_a_row and task) or (one_hot and values is not None and is_distribution(values)):
            raise ValueError(
                f"{label} scores each of {layout.positions[1]} choices with the same head, and a softmax across them "
                'is not supported. To treat each choice as a yes or no, pass task="binary" and one-hot labels.'
            )


def guess_task(features: MemberFeatures, link: str | None, targets: Tensor | None) -> str:
    """Return the task's name, or raise an error that asks for it."""
    outputs = features.logits.shape[1]
    if link in ("softmax", "log_softmax"):
        return "classification"
    yes_or_no = "binary" if outputs == 1 else "multilabel"
    if targets is None:
        raise _ask("the batches have no targets")
    if outputs > 1 and squeezed(targets.shape) == squeezed(features.layout.positions):
        if (targets.double().nan_to_num() % 1 == 0).all():
            return "classification"
        raise _ask(f"the model has {outputs} outputs, and the one target of a row is not a whole number")
    try:
        values = per_output(targets, features.layout, outputs).double()
    except ValueError as error:
        raise _ask(str(error)) from None
    kept = ((values != IGNORED) & ~values.isnan()).any(1)
    values, mean = values[kept], features.logits.detach().cpu().double()[kept]
    if outputs > 1 and link is None and is_distribution(values):
        if len(values) and ((mean.sum(1) - 1).abs() < 0.05).all():
            raise _ask("the targets sum to 1, as soft labels do, but so do the outputs, as in a regression on shares")
        return "classification"
    known = ~values.isnan() & ((values != IGNORED) | (len(features.layout.positions) == 1))
    values, mean = values[known], mean[known]
    if ((values == 0) | (values == 1)).all():
        as_values, as_logits = ((reading - values).square().mean() for reading in (mean, mean.sigmoid()))
        if link is None and len(values) >= 16 and as_values < min(as_logits, 0.9 * values.var(correction=0)):
            raise _ask("the targets are 0 or 1, but the outputs fit them better as they are than as logits")
        return yes_or_no
    if link is not None:
        raise _ask("the model ends in a sigmoid, but the targets are not 0 or 1")
    distinct = values[values != IGNORED].unique()
    coded = len(distinct) == 2 or set(distinct.tolist()) == {-1, 0, 1}
    if coded and (distinct % 1 == 0).all() and values.numel() >= 8:
        raise _ask(f"the targets take only the values {values.unique().tolist()}, and yes-or-no labels must be 0 and 1")
    if ((values >= 0) & (values <= 1)).all() and (mean.sigmoid() - values).norm() < (mean - values).norm():
        raise _ask("the targets lie between 0 and 1, so they could be soft labels or real values")
    return "regression"


def sized(
    likelihood: Likelihood, sources: Sequence[WrappedModel], heads: Sequence[Head], options: Options, is_settled: bool
) -> Likelihood:
    """Return the likelihood, or refuse heads whose posteriors would not fit in memory.

    Under the default structure, a softmax over many classes is a vocabulary if it is applied at each position, or if
    it would not fit otherwise. One that earlier members have settled stays.
    """
    shapes = [(head.outputs, head.width(source.model)) for source, head in zip(sources, heads, strict=True)]
    structure = options.structure

    def entries(name: str) -> list[int]:
        sum_shape = likelihood.structure(STRUCTURES[name]).sum_shape
        return [math.prod(sum_shape(c, d)) + 2 * d * d + likelihood.dense * c * d for c, d in shapes]

    def needed(name: str) -> int:
        """Count the bytes of each member's sums and factors, and of the workspace of one eigendecomposition."""
        return 8 * (2 * sum(entries(name)) + 3 * max(entries(name)))

    is_open = not is_settled and (structure, options.backend) == ("kron", "closed_form")
    if is_open and likelihood.coupled and heads[0].outputs > _MANY:
        likelihood = Vocabulary() if heads[0].position_axes > 1 or needed(structure) > MAX_BYTES else likelihood
    if needed(structure) > MAX_BYTES:
        index = entries(structure).index(max(entries(structure)))
        smaller = next((name for name in ("kron", "diag") if needed(name) <= MAX_BYTES), None)
        raise ValueError(
            f"{sources[index].label}: the head {heads[index].name!r} has {shapes[index][0]:,} outputs and "
            f"{shapes[index][1]:,} features. structure={structure!r} would need {needed(structure) / 2**30:,.0f} GiB "
            f"for this ensemble, and the limit is {MAX_BYTES // 2**30} GiB. "
            + (f"Use structure={smaller!r}." if smaller else "Use fewer members or a narrower head.")
        )
    return likelihood


def _ask(cause: str) -> ValueError:
    return ValueError(
        f'The task cannot be read from the data: {cause}. Pass task="classification", "binary", "multilabel" or '
        '"regression". If the model predicts a mean and a variance, pass variance=.'
    )
