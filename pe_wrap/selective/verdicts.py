"""How sure an ensemble is of each example, and whether it is wrong about it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base import checks
from ..base.rows import IGNORED
from ..data.overlap import RowSketch
from ..passes.batch import Seen
from ..passes.runner import Runner
from ..predictive.prediction import Prediction
from ..state.records import State

Shares = tuple[float, ...] | None
"""The classes' shares, if the confidence is to be as though all classes were equally common."""


class Verdicts(NamedTuple):
    """One entry for each labelled example."""

    scores: np.ndarray
    wrong: np.ndarray
    classes: dict[int, np.ndarray]
    """The indices of the examples that truly have each class, at any of their positions."""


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
    if (real := out._fields.get("_real")) is not None:
        each = each[..., None].flatten(real.ndim).amin(-1).masked_fill(real != 1, torch.inf)
    lowest = each.movedim(out._batch_axis, 0)[..., None].flatten(1).amin(1)
    return lowest.masked_fill(lowest.isinf(), torch.nan)


def read_verdicts(runner: Runner, state: State, data: Any, shares: Shares) -> Verdicts:
    """Run the ensemble over labelled data. An example is wrong if any of its labelled positions is."""
    readout, head, sketch = runner.readout(state), state.first_head, RowSketch()
    task, columns, count = readout.task, readout.task.columns(head.outputs), 0
    scores, wrong, keys = list[Tensor](), list[Tensor](), list[Tensor]()

    def add(seen: Seen) -> None:
        nonlocal count
        assert seen.targets is not None
        first, rows, fields = seen.features[0], seen.rows, readout.summary(seen.features)
        targets = seen.targets[rows]
        if not ((targets == 0) | (targets == 1)).all():
            raise ValueError(f"Some labels in {seen.where} are soft or missing, so their rows cannot be judged.")
        actual = targets.argmax(1, keepdim=True) if task.coupled else targets.long()
        mistaken = (fields["labels"].cpu()[rows].view(actual.shape) != actual).any(1)
        arranged = {name: first.layout.restore(fields[name]) for name in ("probs", "labels")}
        # Unlabelled positions count towards the confidence, since a rule will not know which they are.
        arranged["_real"] = first.real_positions().to(runner.device)
        out = Prediction(arranged, task.name, state.weights, head.axis, _batch_axis=head.batch_axis)
        examples, owners = seen.counted.nonzero()[:, head.batch_axis].unique(return_inverse=True)
        places, classes = actual.nonzero().T if task.name == "multilabel" else (slice(None), actual[:, 0])
        keys.append(((owners[places] + count) * columns + classes).unique())
        count += len(examples)
        scores.append(confidences(out, shares).cpu()[examples])
        wrong.append(owners[mistaken].bincount(minlength=len(examples)) > 0)

    runner.read(
        state, runner.batches(state, data, "data"), add, labelled=True, hooked=False, finite=False, sketch=sketch
    )
    if not count:
        raise ValueError("data has no labelled rows. If it is an iterator, it may have been used up.")
    _warn_of_reuse(state, sketch)
    examples, classes = np.divmod(torch.cat(keys).numpy(), columns)
    by_class = {int(number): examples[classes == number] for number in np.unique(classes)}
    return Verdicts(torch.cat(scores).double().numpy(), torch.cat(wrong).numpy(), by_class)


def _warn_of_reuse(state: State, sketch: RowSketch) -> None:
    fit = state.fitted
    uses = ("adapt", "calibrate", "calibrate" if fit.cross_fitted else "train")
    for earlier, use in zip((fit.adapted_on, fit.held_out, fit.seen), uses, strict=True):
        if sketch.repeats(earlier):
            checks.warn(f"Many of these rows were used to {use}, so the guarantee does not hold. Pass fresh rows.")
            break
