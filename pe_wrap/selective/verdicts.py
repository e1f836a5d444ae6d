"""How sure an ensemble is of each example, and whether it is wrong about it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.fields import Fields
from ..base.rows import IGNORED
from ..base.table import FeatureTable
from ..data.overlap import RowSketch
from ..extract.models import Models
from ..extract.tables import extract
from ..passes.prediction import Prediction
from ..passes.state import State

Shares = tuple[float, ...] | None
"""The classes' shares, if the confidence is to be as though all classes were equally common."""


class Verdicts(NamedTuple):
    """One entry for each labelled example."""

    scores: np.ndarray
    wrong: np.ndarray
    classes: dict[int, np.ndarray]
    """The indices of the examples that truly have each class, at any of their positions."""
    groups: np.ndarray | None = None

    def independent(self) -> "Verdicts":
        """Keep one example of each group, at random."""
        if self.groups is None:
            return self
        order = np.random.default_rng(0).permutation(len(self.groups))
        kept = np.sort(order[np.unique(self.groups[order], return_index=True)[1]])
        classes = {number: np.flatnonzero(np.isin(kept, own)) for number, own in self.classes.items()}
        return Verdicts(self.scores[kept], self.wrong[kept], classes)


def confidences(out: Prediction, shares: Shares) -> Tensor:
    """Return (B,): each example's confidence, which is that of its least sure real position and label."""
    probs, labels = out.probs.movedim(out._axis or -1, -1), out.labels
    if labels.ndim == probs.ndim:
        labels, each = labels.movedim(out._axis or -1, -1), torch.maximum(probs, 1 - probs)
    elif shares is None:
        each = probs.amax(-1)
    else:
        balanced = probs / probs.new_tensor(shares)
        each = balanced.take_along_dim(labels.clamp(min=0)[..., None], -1)[..., 0] / balanced.sum(-1)
    each = each.masked_fill(labels == IGNORED, torch.inf)
    if (real := out._fields.real) is not None:
        each = each[..., None].flatten(real.ndim).amin(-1).masked_fill(real != 1, torch.inf)
    lowest = each.movedim(out._batch_axis, 0)[..., None].flatten(1).amin(1)
    return lowest.masked_fill(lowest.isinf(), torch.nan)


def read_verdicts(models: Models, state: State, data: Any, groups: Any, shares: Shares) -> Verdicts:
    """Run the ensemble over labelled data. An example is wrong if any of its labelled positions is."""
    columns, sketch = state.fitted.likelihood.columns(state.first_head.outputs), RowSketch()
    scores, wrong, keys, codes, count = [], [], [], [], 0
    batches = models.batches(state.spec, data, "data", groups=groups)
    inspection = state.inspection("data", models.device)
    hooked = state.answers_by_layers
    with extract(models, state.spec, batches, labelled=True, hooked=hooked, finite=False, sketch=sketch) as tables:
        for table in tables:
            confidence, mistaken, (owners, classes) = _judged(state, table, shares, models.device)
            inspection.add(table)
            scores.append(confidence)
            wrong.append(mistaken)
            keys.append(((owners + count) * columns + classes).unique())
            codes += [] if table.groups is None else [table.groups[table.examples]]
            count += len(confidence)
            del table
    if not count:
        raise ValueError("data has no labelled rows. If it is an iterator, it may have been used up.")
    state.fitted.refuse_used(sketch, "data")
    inspection.finish()
    examples, numbers = np.divmod(torch.cat(keys).numpy(), columns)
    by_class = {int(number): examples[numbers == number] for number in np.unique(numbers)}
    found = torch.cat(codes).numpy() if codes else None
    return Verdicts(torch.cat(scores).double().numpy(), torch.cat(wrong).numpy(), by_class, found)


def _judged(
    state: State, table: FeatureTable, shares: Shares, device: torch.device
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """Return each labelled example's confidence and whether it is wrong, and pairs of an example and a true class."""
    assert table.targets is not None
    likelihood, head, targets = state.fitted.likelihood, state.first_head, table.targets[table.rows]
    if not ((targets == 0) | (targets == 1)).all():
        raise ValueError(f"Some labels in {table.where} are soft or missing, so their rows cannot be judged.")
    fields = state.predictive(device).summary(table)
    actual = targets.argmax(1, keepdim=True) if likelihood.coupled else targets.long()
    mistaken = (fields.labels.cpu()[table.rows].view(actual.shape) != actual).any(1)
    # Unlabelled positions count towards the confidence, since a rule will not know which they are.
    arranged = Fields(fields.probs, fields.labels).map(table.layout.restore)
    arranged = arranged._replace(real=table.members[0].real_positions().to(device))
    out = Prediction(arranged, likelihood.name, state.weights, head.axis, _batch_axis=head.batch_axis)
    examples, owners = table.counted.nonzero()[:, head.batch_axis].unique(return_inverse=True)
    rows, classes = actual.nonzero().T if likelihood.name == "multilabel" else (slice(None), actual[:, 0])
    wrong = owners[mistaken].bincount(minlength=len(examples)) > 0
    return confidences(out, shares).cpu()[examples], wrong, (owners[rows], classes)
