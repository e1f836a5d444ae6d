"""The weighted training loss."""

import torch
from torch import Tensor

from ..base import checks
from ..base.nested import to_tensor
from ..base.precision import at_least_float32
from ..tasks import TASKS


def auel_loss(
    outputs: Tensor, targets: Tensor, weights: Tensor, *, task: str = "classification", class_dim: int | None = None
) -> Tensor:
    """Return the mean of each row's weight times its loss. With weights of 1 it is the task's usual loss.

    The losses are cross-entropy, binary cross-entropy and the squared error. Labels of −100 and NaN targets are
    ignored.

    Args:
        outputs: The model's logits, or its values for regression. The first axis is the rows.
        targets: Labels, class probabilities or values.
        weights: (rows,), as `with_weights` yields them.
        task: "classification", "binary", "multilabel" or "regression".
        class_dim: The axis of the classes for per-token or per-pixel outputs, where the shapes leave it open.
    """
    targets = to_tensor(targets)
    # The outputs' device may have no float64.
    targets = targets.to(at_least_float32(outputs.dtype)) if targets.is_floating_point() else targets
    targets = targets.to(outputs.device)
    return TASKS[checks.choice("task", task, TASKS)].training_loss(
        outputs, targets, torch.as_tensor(weights), class_dim
    )
