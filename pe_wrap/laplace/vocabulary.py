"""A softmax over so many classes that only a row's likeliest are listed, with points of their own.

The rest deviate together. For fitting and calibrating, a row is shortened to the logits of its listed classes, then
that of its label, and then a histogram of all the others. That is enough for the label's probability at any
temperature, to about 0.2% of what the histogram holds. N members, B rows, C classes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.fields import Fields
from ..base.memory import CHUNK_ENTRIES, joined
from ..base.rows import Rows, chunks, stack, stacked, take, with_negatives
from ..base.settings import at_least_float32
from ..base.table import FeatureTable, Shortlist
from .curvature import Covariances, Curvature, Posterior, Sampler, evidence_optimum, root
from .discrete import p_log_p, split_entropy
from .laplace_torch import TrainedHead, decompose
from .likelihood import Draws, TrainingRows, log_mean, log_mix, mix
from .softmax import Classification

LISTED = 31
_BINS, _BINS_PER_LOG = 128, 24
"""A bin that lies g below the highest is (1 + g) / 24 wide, and classes over 200 below it are dropped."""
MOST_DENSE = 20_000
"""The most classes for which anything is built that grows as their square, or as a copy of the head for each fold."""


class Vocabulary(Classification):
    """Draws that list no classes and were not shortened are an ordinary softmax's."""

    dense = False

    def structure(self, named: type[Curvature]) -> type[Curvature]:
        return VocabularyKron

    def shorten(self, table: FeatureTable, means: Callable[[Rows], Tensor] | None = None) -> FeatureTable:
        logits = [member.logits for member in table.members]
        like = logits[0].new_empty(0, dtype=at_least_float32(logits[0].dtype))

        def part(rows: Rows) -> dict[str, Tensor]:
            mean = stacked(logits, rows, like) if means is None else means(rows)
            return _shortened(mean, self.listed(mean), None if table.targets is None else take(table.targets, rows))

        step = max(1, CHUNK_ENTRIES // logits[0].shape[1])
        whole = joined(map(part, chunks(table.size, step)), axis=1)
        members = [
            member._replace(logits=whole["mean"][i], shortlist=Shortlist(whole["classes"][i], whole["log_sizes"][i]))
            for i, member in enumerate(table.members)
        ]
        return table._replace(members=members, targets=None if table.targets is None else whole["targets"][0].cpu())

    def listed(self, mean: Tensor) -> Tensor:
        """They are the same for all members: those that any finds likely."""
        highest = mean[0] if len(mean) == 1 else (mean - mean.amax(-1, keepdim=True)).amax(0)
        return highest.topk(LISTED).indices.expand(len(mean), -1, -1)

    def leading(self, draws: Draws) -> Tensor:
        return draws.mean.gather(-1, _places(draws))

    def drawn(self, outputs: int) -> int:
        return LISTED + 1

    def clusters(self, outputs: int) -> int:
        return 1

    def memberships(self, mean: Tensor) -> Tensor:
        return torch.ones_like(mean[..., :1])

    def add_curvature(self, structure: type[Curvature], total: Tensor, rows: TrainingRows) -> None:
        """What the listed classes leave of the probability is spread over all classes."""
        assert rows.classes is not None
        probs = _log_softmax(rows)[:, :LISTED].exp()
        total.index_add_(0, rows.classes.long().flatten(), (probs * (1 - probs)).flatten())
        total += (1 - probs.sum(1)).clamp(min=0).sum() / len(total)

    def training_losses(self, rows: TrainingRows) -> Tensor:
        return -rows.targets * _log_softmax(rows)

    def summarise(self, draws: Draws, weights: Tensor) -> Fields:
        if draws.listed is None and draws.log_sizes is None:
            return super().summarise(draws, weights)
        return self._summarise(draws, _lumped(draws), weights)

    def with_signal(self, draws: Draws, weights: Tensor, wide_factor: float) -> tuple[Fields, Tensor]:
        """Only the spread is widened, which spares a pass over all classes."""
        lumped = _lumped(draws)
        wide = super().summarise(lumped._replace(factor=wide_factor), weights)
        return self._summarise(draws, lumped, weights), self.log_epistemic(wide)

    def _summarise(self, draws: Draws, lumped: Draws, weights: Tensor) -> Fields:
        """A member's rest keep their ratios at every point, so their entropy adds to that of its `lumped` draws."""
        coarse, each = super().summarise(lumped, weights), _log_probs(draws, lumped)
        logs = log_mix(each, weights).clamp_(min=-1e30)
        probs = logs.exp() if draws.log_sizes is None else mix((each + draws.log_sizes).exp(), weights)
        total = -logs.mul_(probs).sum(-1).to(weights.dtype).minimum(-coarse.total)
        labels = _places(draws)[0].gather(1, coarse.probs[:, :LISTED].argmax(1, keepdim=True))[:, 0]
        aleatoric = total - coarse.epistemic
        if len(each) > 1:  # Otherwise there is no disagreement, and a pass over all classes is spared.
            whole = -(each.clamp(min=-1e30) * (each if draws.log_sizes is None else each + draws.log_sizes).exp()).sum(
                -1
            )
            within_rest = whole + p_log_p(lumped.values().softmax(-2).mean(-1)).sum(-1)
            aleatoric = aleatoric.minimum(coarse.aleatoric + mix(within_rest.to(weights.dtype), weights))
        uncertainty = split_entropy(total, aleatoric, probs.dtype)
        return uncertainty._replace(probs=probs, labels=labels.masked_fill(total.isnan(), -1))

    def logit_summary(self, draws: Draws, weights: Tensor) -> Tensor:
        logits, columns = mix(self.leading(draws), weights).topk(2)
        return torch.cat([_places(draws)[0].gather(1, columns[:, :1]), logits], dim=1)

    def are_hard(self, targets: Tensor) -> bool:
        """A column may stand for many classes."""
        return False

    def output(self, draws: Draws, weights: Tensor) -> Tensor:
        return self.mixed(draws, self._logs(draws), weights)

    def log_terms(self, draws: Draws, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._logs(draws).clamp(min=-1e30), targets

    def _logs(self, draws: Draws) -> Tensor:
        if draws.listed is None and draws.log_sizes is None:
            return log_mean(draws.values().log_softmax(2))
        return _log_probs(draws, _lumped(draws))


def _shortened(mean: Tensor, listed: Tensor, targets: Tensor | None) -> dict[str, Tensor]:
    """Shorten (N, B, C) logits and their (B, C) targets."""
    others = mean.scatter(-1, listed, -math.inf)
    highest = others.amax(-1, keepdim=True)
    gaps = others.neg_().add_(highest).nan_to_num_(1e4, 1e4)
    bins = gaps.log1p().mul_(_BINS_PER_LOG).clamp_(0, _BINS).long()
    counts, totals = (
        mean.new_zeros(*mean.shape[:2], _BINS + 1).scatter_add_(-1, bins, values)[..., :_BINS]
        for values in (mean.new_ones(()).expand_as(gaps), gaps)
    )
    label, found = highest, {"classes": listed}
    if targets is not None:
        targets = targets.to(mean, copy=True)
        of_listed = targets.gather(1, listed[0])
        of_others = targets.scatter_(1, listed[0], 0)
        share = of_others.sum(1, keepdim=True)
        label = highest - gaps.mul_(of_others).sum(-1, keepdim=True) / share.clamp(min=1e-30)
        found["targets"] = F.pad(torch.cat([of_listed, share], dim=1), (0, _BINS))[None]
    found["mean"] = torch.cat([mean.gather(-1, listed), label, highest - totals / counts.clamp(min=1)], dim=-1)
    found["log_sizes"] = F.pad(F.pad(counts, (1, 0)).log(), (LISTED, 0))  # The label's column stands for no class.
    return found


def _log_softmax(rows: TrainingRows) -> Tensor:
    assert rows.log_sizes is not None
    return rows.mean - (rows.mean + rows.log_sizes).logsumexp(1, keepdim=True)


def _places(draws: Draws) -> Tensor:
    """Return the columns of the listed classes."""
    columns = torch.arange(LISTED, device=draws.mean.device) if draws.listed is None else draws.listed
    return columns.expand(*draws.mean.shape[:-1], -1)


def _lumped(draws: Draws) -> Draws:
    """Return the draws of the listed classes, and of the rest as one class."""
    logits, places = draws.mean if draws.log_sizes is None else draws.mean + draws.log_sizes, _places(draws)
    rest = logits.scatter(-1, places, -math.inf).logsumexp(-1, keepdim=True)
    mean = torch.cat([logits.gather(-1, places), rest], dim=-1).clamp(min=-1e30)
    return Draws(mean, draws.offsets[..., : LISTED + 1, :], factor=draws.factor)


def _log_probs(draws: Draws, lumped: Draws) -> Tensor:
    """Return each member's log-probability of a class in each column. The rest keep their ratios at every point."""
    listed, rest = log_mean(lumped.values().log_softmax(-2)).split([LISTED, 1], dim=-1)
    return (draws.mean + (rest - lumped.mean[..., -1:])).scatter_(-1, _places(draws), listed)


@dataclass(frozen=True)
class VocabularyKron(Curvature):
    """H ≈ diag(g) ⊗ A: Kronecker's form without the whole class factor, which would not fit in memory.

    With A = V diag(a) Vᵀ, the logits are independent and have the variances v_c = Σ_j (Vᵀφ)_j² / (a_j g_c + δ).
    """

    name = "kron"

    output_values: Annotated[Tensor, "C"]
    input_values: Annotated[Tensor, "D"]
    input_vectors: Annotated[Tensor, "D D"]

    @staticmethod
    def sum_shape(outputs: int, width: int) -> tuple[int, ...]:
        return (outputs,)

    @staticmethod
    def add(total: Tensor, phi: Tensor, d: Tensor, u: Tensor | None) -> None:
        total += (d if u is None else d - u.square()).sum(0)

    @classmethod
    def fit(cls, head: TrainedHead, total: Tensor, inputs: Tensor, factors: Tensor) -> tuple[Self, Any]:
        return cls((total * factors.square()).cpu(), *(own.cpu().contiguous() for own in decompose(inputs))), None

    def best_prior(self, laplace: Any, squared_distance: float) -> float:
        """Classes whose g is the same to within 1% are counted together."""
        levels, counts = (100 * self.output_values.log()).round().unique(return_counts=True)
        eigenvalues = (levels / 100).exp()[:, None] * self.input_values
        return evidence_optimum(None, eigenvalues, squared_distance, counts)

    def with_rows(self, phi: Tensor, d: Tensor, u: Tensor | None, rows: float) -> Self:
        self.add(total := self.output_values.clone(), phi, d, u)
        inputs = (rows * self.input_moments(len(total)) + phi.T @ phi) / (rows + len(phi))
        return type(self)(total, *(own.contiguous() for own in decompose(inputs)))

    def input_moments(self, outputs: int) -> Tensor:
        return self.input_vectors * self.input_values @ self.input_vectors.T

    def matrices(self) -> list[list[Tensor]]:
        if (classes := len(self.output_values)) > MOST_DENSE:
            raise ValueError(
                f"laplace-torch needs a matrix with a row and a column for each class, so to_laplace() takes at most "
                f"{MOST_DENSE:,} classes; this head has {classes:,}."
            )
        return [[self.output_values.diag(), self.input_moments(classes)]]

    def eigenvalues(self) -> Tensor:
        return self.output_values[:, None] * self.input_values

    def perturbations(self, noise: Tensor, prior_precision: float) -> Tensor:
        return noise * self.eigenvalues().add_(prior_precision).rsqrt_() @ self.input_vectors.T

    @classmethod
    def covariances(cls, posteriors: Sequence[Posterior[VocabularyKron]], coupled: bool, like: Tensor) -> Covariances:
        return _Covariances(posteriors, like)


class _Covariances(Covariances):
    """Its roots are standard deviations: those of the classes asked for, and that of a class with the mean g."""

    def __init__(self, posteriors: Sequence[Posterior[VocabularyKron]], like: Tensor) -> None:
        def with_mean(values: Tensor) -> Tensor:
            return torch.cat([values, values.mean()[None]])

        self._like = like
        self._rotation = stack([h.input_vectors for h, *_ in posteriors], like)
        self._inputs = stack([h.input_values[None, None] / prior for h, prior, _ in posteriors], like)
        self._classes = stack([with_mean(h.output_values) for h, *_ in posteriors], like)
        self._scales = stack([with_mean(scale.abs()) / prior**0.5 for _, prior, scale in posteriors], like)
        self.cost = 32 * self._rotation.shape[1]

    def roots(self, phi: Tensor, classes: Tensor | None = None) -> Tensor:
        assert classes is not None
        index = F.pad(classes, (0, 1), value=self._classes.shape[1] - 1)
        curvatures, scales = (own.gather(1, index.flatten(1)).view_as(index) for own in (self._classes, self._scales))
        shares = (curvatures[..., None] * self._inputs).add_(1).reciprocal_()
        return scales * root((shares @ torch.bmm(phi, self._rotation).square()[..., None])[..., 0])

    def sampler(self, points: Tensor) -> Sampler:
        pairs = with_negatives(points).to(self._like.dtype).to(self._like.device)[:, None]
        return lambda roots: roots[..., None] * pairs
