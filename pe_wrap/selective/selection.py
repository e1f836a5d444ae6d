"""Picks a batch of rows to label: each is in doubt, like many others, and unlike those picked before it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import checks
from ..base.memory import RowBuffers, concatenated
from ..base.rows import chunks, first_copies
from ..base.settings import CPU, without_autocast
from ..base.table import FeatureTable
from ..calibration.predictive import Predictive
from ..data.groups import shuffles
from ..extract.tables import extract
from ..laplace.mixture import Moments
from ..passes.state import parts_of

if TYPE_CHECKING:
    from ..ensemble import ProbabilisticEnsemble

MAX_PICKS = 10_000
_CANDIDATES = 20_000
"""The rows most in doubt that are kept, or four times the picks if that is more."""
_WIDTH = 512


def select(pe: "ProbabilisticEnsemble", pool: Any, n: int) -> Tensor:
    """Return the indices of `n` rows of `pool` to label, the most useful first. The models read the pool once.

    Args:
        pe: A fitted ensemble. For a per-token or per-pixel model, whole examples are picked.
        pool: Unlabelled rows, in any form that `fit` takes. Indices count them in the order in which they come, so a
            DataLoader must not shuffle. Rows that give NaN are never picked, and copies only when no other is left.
        n: How many to pick, at most 10,000.
    """
    (models, state), n = parts_of(pe), checks.integer("n", n, 1, MAX_PICKS)
    if shuffles(pool):
        raise ValueError("The pool's loader shuffles, so indices would mean nothing. Pass its dataset.")
    if state.first_head.sequence_first:
        raise ValueError("select needs the examples along the output's first axis. Use a model with batch_first=True.")
    predictive, room = state.predictive(models.device), max(_CANDIDATES, 4 * n)
    with without_autocast(CPU):
        directions = _directions(predictive, state.options.seed)
    kept, count, waiting = RowBuffers(), 0, 0
    batches = (batch._replace(targets=None) for batch in models.batches(state.spec, pool, "pool"))
    with extract(models, state.spec, batches, labelled=False, hooked=False, finite=False) as tables:
        for table in tables:
            doubts, points = _described(predictive, table, directions)
            usable = ((doubts + points.sum(1)).isfinite() & table.counted.any(1)).nonzero()[:, 0]
            kept.add({"doubt": doubts[usable], "point": points[usable], "index": count + usable})
            count, waiting = count + len(doubts), waiting + len(usable)
            if waiting > 2 * room:
                best, kept, waiting = _most_in_doubt(kept, room), RowBuffers(), room
                kept.add(best)
            del table
    if waiting < n:
        raise ValueError(f"The pool has {waiting:,} usable rows, fewer than n={n:,}.")
    best = _most_in_doubt(kept, room)
    with without_autocast(CPU):
        return best["index"][_greedy(best["doubt"], best["point"], n)]


def _directions(predictive: Predictive, seed: int) -> list[Tensor]:
    """Return (D, k) draws of each head's weights. Two rows' products with them covary as the rows' outputs do."""
    mixture, generator, found = predictive.mixture, torch.Generator().manual_seed(seed), []
    for component, weight in zip(mixture.components, predictive.weights.tolist(), strict=True):
        count, outputs = max(1, _WIDTH // len(mixture.components)), mixture.outputs
        noise = torch.randn(count // outputs + 1, outputs, component.width, generator=generator, dtype=torch.float64)
        steps = component.curvature.perturbations(noise, component.prior_precision)
        steps = (steps - steps.mean(1, keepdim=True) if predictive.likelihood.coupled else steps).flatten(0, 1)
        chosen = steps[torch.randperm(len(steps), generator=generator)[:count]].T * weight**0.5
        found.append(chosen.to(mixture.like.dtype).to(mixture.like.device))
    return found


def _doubt(predictive: Predictive, moments: Moments) -> Tensor:
    """Return (B,): a regression's epistemic variance, or else one less the margin between the two likeliest answers.

    For labels the posteriors are left out: those from a few rows are so wide that only outliers would be picked.
    """
    likelihood, draws = predictive.likelihood, predictive.draws(moments)
    if not likelihood.discrete:
        return likelihood.log_epistemic(likelihood.summarise(draws, predictive.weights)).exp()
    fields = likelihood.summarise(draws.plain(), predictive.weights)
    probs = fields.probs
    pairs = torch.stack([probs, 1 - probs], dim=-1) if fields.labels.ndim > 1 else probs[:, None]
    first, second = pairs.topk(2).values.unbind(-1)
    return (1 - first + second).mean(1)


def _described(predictive: Predictive, table: FeatureTable, directions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return each example's mean doubt, and its features along `directions`, averaged by their positions' doubts."""
    like, (examples, positions) = directions[0], table.counted.shape
    doubts = concatenated(_doubt(predictive, moments) for _, moments in predictive.chunks(table)).cpu().float()
    doubts = doubts.clamp(min=1e-30).where(table.counted.flatten(), 0).view(examples, positions)
    shares = (doubts / doubts.sum(1, keepdim=True)).flatten()
    points = torch.zeros(examples, sum(d.shape[1] for d in directions))
    for rows in chunks(table.rows, 4096):
        assert isinstance(rows, Tensor)
        own = [found.phi(rows, like.dtype, like.device) @ d for found, d in zip(table.members, directions, strict=True)]
        points.index_add_(0, rows // positions, torch.cat(own, dim=1).cpu().float() * shares[rows, None])
    return doubts.sum(1) / table.counted.sum(1), points


def _most_in_doubt(kept: RowBuffers, room: int) -> dict[str, Tensor]:
    """A copy of an earlier row gets the doubt 0, so that it is picked only when nothing else is left."""
    found = kept.result()
    directions = torch.randn(found["point"].shape[1], 2, generator=torch.Generator().manual_seed(0))
    with without_autocast(CPU):
        firsts = first_copies(torch.cat([part.double() @ directions.double() for part in found["point"].split(1024)]))
    found["doubt"] = found["doubt"] * (firsts == torch.arange(len(firsts)))
    rows = found["doubt"].argsort(descending=True, stable=True)[:room].sort().values
    return {name: values[rows] for name, values in found.items()}


def _greedy(doubts: Tensor, points: Tensor, n: int) -> Tensor:
    """Pick by a row's doubt times the variance that its label would take from all rows, each weighed by its doubt.

    That is A-optimal design, as in BAIT (Ash et al., 2021). A pick is a rank-one update of the covariance, which leaves
    little to gain from similar rows. All points have length 1, or else outliers would win.
    """
    points, doubts, picked = F.normalize(points), doubts / doubts.max(), []
    wanted, covariance = (points * doubts[:, None]).T @ points, torch.eye(points.shape[1])
    variances, gains = points.square().sum(1), (points @ wanted * points).sum(1)
    for _ in range(n):
        picked.append(row := int((doubts * gains.clamp(min=1e-6) / (1 + variances.clamp(min=0))).argmax()))
        step = covariance @ points[row]
        step /= (1 + step @ points[row]).sqrt()
        along, across = torch.stack([step, covariance @ (wanted @ step)]) @ points.T
        gains -= along * (2 * across - along * (step @ wanted @ step))
        variances -= along.square()
        covariance.addr_(step, step, alpha=-1)
        doubts[row] = -1
    return torch.tensor(picked)
