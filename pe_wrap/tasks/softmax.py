"""One class out of C."""

import torch
from torch import Tensor

from ..base.rows import IGNORED, Layout
from . import losses
from .base import Record
from .discrete import Discrete, p_log_p, split_entropy
from .draws import Draws, log_mean, log_mix
from .points import joint_points
from .targets import Targets, per_output, squeezed


class Classification(Discrete):
    name = "classification"
    likelihood = "classification"
    links = ("softmax", "log_softmax")
    coupled = True

    def points(self, outputs: int, draws: int, seed: int) -> Tensor:
        return joint_points(outputs, draws, seed)

    def read_targets(self, targets: Tensor, layout: Layout, outputs: int, guessed: bool) -> Targets:
        if squeezed(targets.shape) != squeezed(layout.positions):
            values = per_output(targets, layout, outputs).double()
            if not is_distribution(values):
                raise ValueError(
                    "targets with one value a class must be one-hot or sum to 1. If an example can have several "
                    'labels, pass task="multilabel"'
                )
            return Targets(values / values.sum(1, keepdim=True), torch.zeros(len(values), dtype=torch.bool))
        raw = targets.reshape(-1)
        labels = raw.long()
        ignored = labels == IGNORED
        wrong = ~ignored & ((labels < 0) | (labels >= outputs) | (labels != raw))
        if wrong.any():
            raise ValueError(
                f"labels must be whole numbers from 0 to {outputs - 1}, or ignore_index ({IGNORED} by default); "
                f"got {raw[wrong][0].item()}"
            )
        values = torch.zeros(len(labels), outputs).scatter_(1, labels.clamp(min=0)[:, None], 1.0)
        return Targets(values, ignored)

    def hessian(self, mean: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor | None]:
        probs = mean.softmax(-1)
        return probs, probs

    def losses(self, mean: Tensor, variance: Tensor | None, targets: Tensor) -> Tensor:
        return -targets * mean.log_softmax(-1)

    def groups(self, outputs: int) -> int:
        return outputs

    def memberships(self, mean: Tensor) -> Tensor:
        return mean.softmax(-1)

    def signals(self, mean: Tensor) -> dict[str, Tensor]:
        """How little the top logit stands out. Classes that a model masks out count as far behind, not endlessly."""
        return {"weak_evidence": (mean - mean.amax(-1, keepdim=True)).clamp(min=-100).mean(-1)}

    def summarise(self, draws: Draws, weights: Tensor) -> dict[str, Tensor]:
        # The (N, B, C, S) arrays set the cost, so the softmax is spelt out and works in place. The clamp keeps a
        # logit of −∞ from giving 0 · ∞.
        centred = (draws.mean - draws.mean.amax(-1, keepdim=True)).clamp(min=-1e30)
        logits = draws._replace(mean=centred).values()
        probs = logits.sub_(logits.amax(2, keepdim=True)).exp()
        likeliest = probs.sum(2, keepdim=True).reciprocal()
        products = logits.mul_(probs.mul_(likeliest)).sum(-1)
        entropies = -(likeliest.log().sum((2, 3)) + products.sum(-1))
        # Both entropies see the same rounded `likeliest`, and each mean is a largest value plus a small change, added
        # in float64. So rounding near p = 1 cancels, and a small epistemic term keeps its digits.
        largest, count = probs.amax(-1, keepdim=True), probs.shape[-1]
        means = largest.flatten(1).to(weights.dtype) + probs.sub_(largest).sum(-1).flatten(1) / count
        mean = (weights @ means).view(probs.shape[1:3])
        aleatoric = weights @ (entropies / count).to(weights.dtype)
        return class_fields(mean.to(probs.dtype)) | split_entropy(-p_log_p(mean).sum(-1), aleatoric, probs.dtype)

    def output(self, draws: Draws, weights: Tensor) -> Tensor:
        return log_mix(_log_probs(draws), weights)

    def log_terms(self, draws: Draws, targets: Tensor) -> tuple[Tensor, Tensor]:
        if draws.mean.is_cpu:  # Faster, and as good unless a label's probability underflows.
            probs = draws.values().softmax(2).mean(-1)
            if ((probs > 1e-30) | (targets == 0)).all():
                return probs.clamp(min=1e-30).log(), targets
        return _log_probs(draws), targets

    def training_loss(self, outputs: Tensor, targets: Tensor, weights: Tensor, class_dim: int | None) -> Tensor:
        return losses.cross_entropy(outputs, targets, weights, class_dim)

    def row_metrics(self, draws: Draws, weights: Tensor, fields: dict[str, Tensor], targets: Tensor) -> Record:
        return {
            "nll": self.nll(draws, weights, targets).sum(1),
            "loss": (fields["labels"] != targets.argmax(1)).float(),
            "confidence": fields["probs"].amax(1),
            "brier": (fields["probs"] - targets).square().sum(1),
            "predicted": fields["labels"],
            "actual": targets.argmax(1),
        }


def class_fields(probs: Tensor) -> dict[str, Tensor]:
    """Return `probs` (B, C) and their labels. A row of NaN gets −1, which is no class."""
    return {"probs": probs, "labels": torch.where(probs[:, 0].isnan(), -1, probs.argmax(-1))}


def is_distribution(values: Tensor) -> bool:
    """Tell whether each row of (B, C) is a probability vector."""
    return bool((values >= 0).all() and ((values.sum(1) - 1).abs() < 1e-2).all())


def _log_probs(draws: Draws) -> Tensor:
    return log_mean(draws.values().log_softmax(2))
