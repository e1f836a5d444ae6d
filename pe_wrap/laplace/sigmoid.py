"""Outputs that are each a yes or a no."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.fields import Fields
from ..base.rows import IGNORED, Layout
from ..base.settings import widest
from .discrete import Discrete, p_log_p, separate_points, split_entropy
from .likelihood import Draws, Targets, log_mean, mix, per_output
from .softmax import with_classes


class Multilabel(Discrete):
    name = "multilabel"
    laplace_name = "bernoulli"
    links = ("sigmoid", "log_sigmoid")

    def points(self, outputs: int, draws: int, seed: int) -> Tensor:
        return separate_points(draws)

    def read_targets(self, targets: Tensor, layout: Layout, outputs: int, guessed: bool) -> Targets:
        values = per_output(targets, layout, outputs).double()
        values = values.masked_fill(values == IGNORED, torch.nan)
        fine = values.isnan() | ((values == 0) | (values == 1) if guessed else (values >= 0) & (values <= 1))
        if not fine.all():
            rule = "0 or 1 unless task= is given" if guessed else "between 0 and 1"
            raise ValueError(
                f"{self.name} targets must be {rule}, or NaN or ignore_index where there is no label; "
                f"got {values[~fine][0].item()}"
            )
        return Targets(values, values.isnan().all(1))

    def hessian(self, mean: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return mean.sigmoid() * (-mean).sigmoid(), None

    def losses(self, mean: Tensor, variance: Tensor | None, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(mean, targets, reduction="none")

    def summarise(self, draws: Draws, weights: Tensor) -> Fields:
        no, yes, uncertainty = _integrate(draws, weights)
        return uncertainty._replace(probs=yes, noes=no, labels=torch.where(yes.isnan(), -1, (yes > no).long()))

    def output(self, draws: Draws, weights: Tensor) -> Tensor:
        no, yes = self.mixed(draws, _log_probs(draws), weights).chunk(2, dim=-1)
        return yes - no

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = outputs if outputs.shape == targets.shape else outputs.diff(dim=1)  # One logit has two columns.
        return ((logits > 0) != (targets > 0.5)) + 0 * targets

    def log_terms(self, draws: Draws, targets: Tensor) -> tuple[Tensor, Tensor]:
        return _log_probs(draws), torch.cat([1 - targets, targets], dim=-1).nan_to_num()

    def are_hard(self, targets: Tensor) -> bool:
        return bool(((targets == 0) | (targets == 1) | targets.isnan()).all())

    def label_probs(self, draws: Draws, weights: Tensor, targets: Tensor) -> Tensor:
        signs = (2 * targets - 1)[..., None]
        probs = (draws.offsets * (draws.factor * signs)).add_(draws.mean[..., None] * signs).sigmoid_()
        return mix(probs.mean(-1), weights).masked_fill(targets.isnan(), 1)


class Binary(Multilabel):
    """One logit, reported as two classes."""

    name = "binary"
    signals: ClassVar = {"weak_evidence": lambda mean: -mean.abs().clamp(max=100) / 2}

    def columns(self, outputs: int) -> int:
        return 2

    def clusters(self, outputs: int) -> int:
        return 2

    def memberships(self, mean: Tensor) -> Tensor:
        return torch.cat([-mean, mean], dim=-1).sigmoid()

    def summarise(self, draws: Draws, weights: Tensor) -> Fields:
        no, yes, uncertainty = _integrate(draws, weights)
        return with_classes(uncertainty.map(lambda value: value[..., 0]), torch.cat([no, yes], dim=-1))

    def output(self, draws: Draws, weights: Tensor) -> Tensor:
        return self.mixed(draws, _log_probs(draws), weights)


def _integrate(draws: Draws, weights: Tensor) -> tuple[Tensor, Tensor, Fields]:
    """Return the mixture's (B, C) probabilities of no and of yes, and its uncertainties."""
    logits = draws.values()
    # A softmax over (0, z) is the sigmoid. ONNX Runtime's own sigmoid loses the small probabilities.
    probs = torch.stack([torch.zeros_like(logits), logits], dim=-2).softmax(-2)
    weights = weights / probs.shape[-1]
    mean = mix(probs.sum(-1, dtype=widest(probs.device)), weights)
    aleatoric = -mix(p_log_p(probs).sum((-2, -1)), weights)
    no, yes = mean.to(probs.dtype).unbind(-1)
    return no, yes, split_entropy(-p_log_p(mean).sum(-1), aleatoric, probs.dtype)


def _log_probs(draws: Draws) -> Tensor:
    """Return (N, B, 2C): all the noes, then all the yeses."""
    logits = draws.values()
    return log_mean(F.logsigmoid(torch.cat([-logits, logits], dim=2)))
