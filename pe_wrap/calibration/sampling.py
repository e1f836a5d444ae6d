"""Joint draws of the outputs: a member by its weight, then its head's weights.

`predict` shares its points among rows, which is right for each row and wrong across rows.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.memory import BLOCK_ENTRIES, MAX_BYTES
from ..base.rows import ALL, chunks, stacked, take
from ..base.settings import CPU, with_float64
from ..base.table import FeatureTable
from ..laplace import Draws
from ..laplace.discrete import Discrete
from .predictive import Predictive

_CERTAIN = 10.0
"""The logit of an answer that is drawn in place of a member's."""
MAX_DRAWS = 10**7
MAX_ENTRIES = MAX_BYTES // 8


def check_size(n: int, rows: int, outputs: int) -> None:
    """Refuse a result that would not fit in memory."""
    if n * rows * outputs > MAX_ENTRIES:
        raise ValueError(
            f"{n:,} draws of {rows:,} rows and {outputs:,} outputs would need {n * rows * outputs / 2**28:,.0f} GiB, "
            f"and the limit is {MAX_ENTRIES // 2**28} GiB. Call sample several times on the result of features()."
        )


def scaled_means(predictive: Predictive, table: FeatureTable) -> Tensor:
    """Return (N, rows, C): the members' calibrated outputs, in float64."""
    like = torch.empty(0, dtype=torch.float64, device=with_float64(table.members[0].logits.device))
    mean = stacked([member.logits for member in table.members], ALL, like)
    for own, member, component in zip(mean, table.members, predictive.mixture.components, strict=True):
        for rows in chunks(len(own), 4096) if component.change is not None else ():
            own[rows] = component.mean(own[rows], member.phi(rows, like.dtype, like.device))
    return predictive.calibration.scaling(Draws(mean, mean)).mean


def sample(
    predictive: Predictive, weights: Tensor, tables: Sequence[FeatureTable], n: int, generator: torch.Generator | None
) -> Tensor:
    """Return (n, rows, C) outputs before the link, on the device of the first member's."""
    mixture, sizes = predictive.mixture, [table.size for table in tables]
    device = tables[0].members[0].logits.device
    source = CPU if generator is None else generator.device
    work, outputs = with_float64(device), mixture.outputs
    draws = torch.empty(n, sum(sizes), outputs, dtype=mixture.like.dtype, device=device)
    chosen = torch.multinomial(weights.float().to(source), n, replacement=True, generator=generator).cpu()
    means = [scaled_means(predictive, table) for table in tables]
    factors = predictive.calibration.scaling.factors.expand(len(weights))
    for index, member in enumerate(mixture.components):
        curvature, prior, scale = member.posterior(mixture.prior_factor)
        for slots in chunks((chosen == index).nonzero()[:, 0], max(1, BLOCK_ENTRIES // (outputs * member.width))):
            assert isinstance(slots, Tensor)
            noise = torch.randn(len(slots), outputs, member.width, generator=generator, device=source).cpu().double()
            steps = curvature.perturbations(noise, prior) * (factors[index] * scale[:, None])
            steps = (steps - steps.mean(1, keepdim=True) if predictive.likelihood.coupled else steps).to(work)
            for table, mean, own in zip(tables, means, draws.split(sizes, dim=1), strict=True):
                for rows in chunks(table.size, max(1, BLOCK_ENTRIES // max(len(slots) * outputs, member.width))):
                    drawn = take(mean[index], rows) + table.members[index].phi(rows, torch.float64, work) @ steps.mT
                    own[slots.to(device), rows] = drawn.to(draws.dtype).to(device)
    if predictive.calibration.doubt:
        _add_doubt(predictive, tables, draws, generator)
    return draws


def _add_doubt(
    predictive: Predictive, tables: Sequence[FeatureTable], draws: Tensor, generator: torch.Generator | None
) -> None:
    """Each draw has one deviation, or one unknown answer, for all the rows that it reaches."""
    likelihood, (n, _, outputs) = predictive.likelihood, draws.shape
    source, start = CPU if generator is None else generator.device, 0
    chances, *luck = torch.rand(1 + (1 if likelihood.coupled else outputs), n, generator=generator, device=source).to(
        draws
    )
    picks = torch.stack(luck, dim=1)[:, None]
    for table in tables:
        for _, moments in predictive.chunks(table, signals=True):
            own, found = draws[:, start : start + moments.mean.shape[1]], predictive.draws(moments)
            start += own.shape[1]
            if found.doubt is None:
                continue
            fields = likelihood.summarise(found, predictive.weights)
            if not isinstance(likelihood, Discrete):
                added = likelihood.doubted(fields, found.doubt).epistemic - fields.epistemic
                own += added.sqrt().to(draws) * torch.special.ndtri(picks.clamp(min=1e-7))
                continue
            moved = likelihood.moved(fields, found.doubt)
            shares = moved.unknown().to(draws)
            if likelihood.coupled:
                answers = (shares[..., 0].cumsum(1) < picks).sum(2).clamp(max=outputs - 1)
                logits = (_CERTAIN + math.log(outputs)) * (F.one_hot(answers, outputs) - 1 / outputs)
            else:
                logits = torch.where(picks < shares[:, 1], _CERTAIN, -_CERTAIN)
            is_lost = (chances[:, None, None] < moved.chance.to(draws)) & ~own.isnan()
            own.copy_(torch.where(is_lost, logits, own))
