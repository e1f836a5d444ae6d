"""One class out of C."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from ..base.fields import Fields
from ..base.rows import IGNORED, Layout
from .discrete import Discrete, joint_points, p_log_p, split_entropy
from .likelihood import Draws, Targets, log_mean, mix, per_output, squeezed


def _weak_evidence(mean: Tensor) -> Tensor:
    """How little the top logit stands out. Classes that a model masks out count as far behind, not endlessly."""
    return (mean - mean.amax(-1, keepdim=True)).clamp(min=-100).mean(-1, keepdim=True)


class Classification(Discrete):
    name = "classification"
    laplace_name = "classification"
    links = ("softmax", "log_softmax")
    coupled = True
    signals: ClassVar = {"weak_evidence": _weak_evidence}

    def points(self, outputs: int, draws: int, seed: int) -> Tensor:
        return joint_points(self.drawn(outputs), draws, seed)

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
        values = torch.zeros(len(labels), outputs, dtype=torch.uint8).scatter_(1, labels.clamp(min=0)[:, None], 1)
        return Targets(values, ignored)

    def hessian(self, mean: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor | None]:
        probs = mean.softmax(-1)
        return probs, probs

    def losses(self, mean: Tensor, variance: Tensor | None, targets: Tensor) -> Tensor:
        return -targets * mean.log_softmax(-1)

    def clusters(self, outputs: int) -> int:
        return outputs

    def memberships(self, mean: Tensor) -> Tensor:
        return mean.softmax(-1)

    def summarise(self, draws: Draws, weights: Tensor) -> Fields:
        bits, powers = _powers(draws)
        top = powers.sum(-2, keepdim=True).reciprocal_()
        probs, count = powers.mul_(top), powers.shape[-1]
        entropies = torch.add(top.log(), bits.mul_(probs).sum(-2, keepdim=True), alpha=math.log(2)).sum((-2, -1))
        # Both entropies see the same rounded `top`, and each mean is one point's value plus a small change, added
        # in float64. So rounding near p = 1 cancels, and a small epistemic term keeps its digits.
        first = probs[..., :1].clone()
        means = torch.add(first.to(weights.dtype), probs.sub_(first).sum(-1, keepdim=True), alpha=1 / count)
        mean, aleatoric = mix(means, weights).squeeze(-1), mix(entropies.to(weights.dtype), weights) / -count
        return with_classes(split_entropy(-p_log_p(mean).sum(-1), aleatoric, probs.dtype), mean.to(probs.dtype))

    def output(self, draws: Draws, weights: Tensor) -> Tensor:
        return self.mixed(draws, _log_probs(draws), weights)

    def logit_summary(self, draws: Draws, weights: Tensor) -> Tensor:
        """Return (B, 3): the column of the highest mean logit, that logit, and the second highest."""
        logits, columns = mix(draws.mean, weights).topk(2)
        return torch.cat([columns[:, :1], logits], dim=1)

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.argmax(1) != targets.argmax(1)).to(outputs.dtype)[:, None]

    def log_terms(self, draws: Draws, targets: Tensor) -> tuple[Tensor, Tensor]:
        if draws.mean.is_cpu:  # Faster, and as good unless a label's probability underflows.
            _, powers = _powers(draws)
            probs = (powers * powers.sum(2, keepdim=True).reciprocal()).mean(-1)
            if probs.amin() > 1e-30 or ((probs > 1e-30) | (targets == 0)).all():
                return probs.clamp(min=1e-30).log(), targets
        return _log_probs(draws), targets

    def are_hard(self, targets: Tensor) -> bool:
        return bool(((targets == 0) | (targets == 1)).all() and (targets.sum(1) == 1).all())

    def for_labels(self, draws: Draws, targets: Tensor) -> Draws:
        return draws._replace(offsets=_less_the_labels(draws.offsets, targets))

    def label_probs(self, draws: Draws, weights: Tensor, targets: Tensor) -> Tensor:
        # On a CPU these two steps are faster than the one of `Draws.values`, which broadcasts twice.
        bits = draws.offsets * (draws.factor / math.log(2))
        bits += _less_the_labels(draws.mean[..., None], targets) / math.log(2)
        return mix(bits.exp2_().sum(2, keepdim=True).reciprocal_().mean(-1), weights)


def with_classes(fields: Fields, probs: Tensor) -> Fields:
    """Add `probs` (B, C) and their labels. A row of NaN gets −1, which is no class."""
    return fields._replace(probs=probs, labels=probs.argmax(-1).masked_fill(probs[..., 0].isnan(), -1))


def is_distribution(values: Tensor) -> bool:
    """Tell whether each row of (B, C) is a probability vector."""
    return bool((values >= 0).all() and ((values.sum(1) - 1).abs() < 1e-2).all())


def _powers(draws: Draws) -> tuple[Tensor, Tensor]:
    """Return the (N, B, C, S) logits in bits, less each point's largest, and 2 to their power.

    These arrays set the cost of predicting, so the softmax is spelt out and works in place. On a CPU `exp2` is many
    times as fast as `exp` where the result underflows, as it does for confident models.
    """
    # The clamp keeps a logit of −∞ from giving 0 · ∞.
    centred = (draws.mean - draws.mean.detach().amax(-1, keepdim=True)).clamp(min=-1e30) / math.log(2)
    bits = Draws(centred, draws.offsets, factor=draws.factor / math.log(2)).values()
    return bits.sub_(bits.detach().amax(-2, keepdim=True)), bits.exp2()


def _log_probs(draws: Draws) -> Tensor:
    return log_mean(draws.values().log_softmax(2))


def _less_the_labels(values: Tensor, targets: Tensor) -> Tensor:
    """Subtract the label's entry from each class's in (N, B, C, S), which a softmax does not notice."""
    return values - values.gather(2, targets.argmax(1)[:, None, None].expand_as(values[:, :, :1]))
