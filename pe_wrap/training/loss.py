"""The weighted training loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import checks
from ..base.nested import to_tensor
from ..base.rows import IGNORED
from ..base.settings import at_least_float32
from ..laplace import LIKELIHOODS
from ..laplace.likelihood import squeezed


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
    task, weights = checks.choice("task", task, LIKELIHOODS), torch.as_tensor(weights)
    if task == "classification" or (task == "binary" and outputs.numel() == 2 * targets.numel()):
        return _weighted_mean(*_cross_entropy(outputs, targets, class_dim), weights)
    if task != "regression":
        return _binary_cross_entropy(outputs, targets, weights)
    targets = _matched(targets, outputs)
    return regression_mean(F.mse_loss(outputs.to(targets), targets.nan_to_num(), reduction="none"), targets, weights)


def _binary_cross_entropy(outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Average the loss of each yes or no."""
    targets = _matched(targets, outputs)
    counted = (targets != IGNORED) & ~targets.isnan()
    _require(~counted | ((targets >= 0) & (targets <= 1)), "Yes-or-no targets must lie between 0 and 1, or be -100.")
    # torch's own mean, so that weights of 1 give its gradients to the last bit.
    mean = F.binary_cross_entropy_with_logits(
        outputs.to(targets), targets.where(counted, 0), _by_row(weights, targets) * counted
    )
    return mean * (counted.sum().clamp(min=1) / counted.numel()).reciprocal()


def _matched(targets: Tensor, outputs: Tensor) -> Tensor:
    """Give targets the outputs' shape, without ever broadcasting."""
    if squeezed(targets.shape) != squeezed(outputs.shape):
        raise ValueError(f"The targets have shape {tuple(targets.shape)}, but the outputs {tuple(outputs.shape)}.")
    return targets.reshape(outputs.shape).to(torch.promote_types(outputs.dtype, torch.float32))


def regression_mean(losses: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Average regression losses. Targets of NaN do not count, nor do those of −100 among tokens or pixels."""
    counted = ~targets.isnan() & ((targets != IGNORED) | (targets.ndim <= 2))
    return _weighted_mean(losses * counted, counted, weights)


def _require(condition: Tensor, message: str) -> None:
    if not condition.all():
        raise ValueError(message)


def _weighted_mean(losses: Tensor, counted: Tensor | None, weights: Tensor) -> Tensor:
    """Average (rows, ...) losses, which are zero where they are not `counted`, with one weight a row."""
    total = (losses * _by_row(weights, losses)).sum()
    return total / (losses.numel() if counted is None else counted.sum().clamp(min=1))


def _by_row(weights: Tensor, like: Tensor) -> Tensor:
    rows = like.shape[:1]
    if weights.numel() != rows.numel():
        raise ValueError(f"weights needs one entry for each of the {rows.numel()} rows; got {tuple(weights.shape)}.")
    return weights.to(like.dtype).to(like.device).reshape((*rows, *[1] * (like.ndim - 1)))


def _cross_entropy(outputs: Tensor, targets: Tensor, class_dim: int | None) -> tuple[Tensor, Tensor | None]:
    soft = targets.shape == outputs.shape
    axes = {axis % outputs.ndim for axis in ((1, -1) if class_dim is None else (class_dim,)) if outputs.ndim > 1}
    fitting = [
        axis
        for axis in axes
        if outputs.shape[axis] > 1 and (soft or squeezed(targets.shape) == squeezed(outputs.select(axis, 0).shape))
    ]
    if len(fitting) != 1:
        remedy = "Pass class_dim=" if fitting else "Check them, or pass another task="
        raise ValueError(
            f"The axis of the classes cannot be told from outputs of shape {tuple(outputs.shape)} and targets of "
            f"shape {tuple(targets.shape)}. {remedy}."
        )
    logits = outputs.movedim(fitting[0], 1)
    if soft:
        sums = targets.sum(fitting[0])
        _require(
            (sums - 1).abs() < 1e-2, 'Soft labels must sum to 1. For several labels a row, pass task="multilabel".'
        )
        return F.cross_entropy(logits, targets.movedim(fitting[0], 1).to(logits), reduction="none"), None
    labels = targets.reshape(logits[:, 0].shape).long()
    valid = (labels == IGNORED) | (
        (labels >= 0) & (labels < logits.shape[1]) & (labels == targets.reshape(labels.shape))
    )
    _require(valid, f"Labels must be whole numbers from 0 to {logits.shape[1] - 1}, or -100.")
    return F.cross_entropy(logits, labels, reduction="none"), labels != IGNORED
