"""Joint draws of the outputs: a member by its weight, then its head's weights.

`predict` shares its points among rows, which is right for each row and wrong across rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..base.precision import CPU, with_float64
from ..base.rows import ALL, chunks, take
from ..base.stacking import stacked
from ..base.table import MemberFeatures
from ..tasks import Draws
from .readout import Readout

MAX_DRAWS = 10**7
MAX_ENTRIES = 2**31
_CHUNK_ENTRIES = 2**22


def check_size(n: int, rows: int, outputs: int) -> None:
    """Refuse a result that would not fit in memory."""
    if n * rows * outputs > MAX_ENTRIES:
        raise ValueError(
            f"{n:,} draws of {rows:,} rows and {outputs:,} outputs would need {n * rows * outputs / 2**28:,.0f} GiB, "
            f"and the limit is {MAX_ENTRIES // 2**28} GiB. Call sample several times on the result of features()."
        )


def scaled_means(readout: Readout, members: Sequence[MemberFeatures]) -> Tensor:
    """Return (N, rows, C): the members' calibrated outputs, in float64."""
    like = torch.empty(0, dtype=torch.float64, device=with_float64(members[0].logits.device))
    mean = stacked([found.logits for found in members], ALL, like)
    for own, found, component in zip(mean, members, readout.gaussians.components, strict=True):
        for rows in chunks(len(own), 4096) if component.change is not None else ():
            own[rows] += found.phi(rows, like.dtype, like.device) @ component.change.to(like).T  # type: ignore[union-attr]
    return readout.calibration.scaling(Draws(mean, mean)).mean


def sample(
    readout: Readout,
    weights: Tensor,
    batches: Sequence[Sequence[MemberFeatures]],
    n: int,
    generator: torch.Generator | None,
) -> Tensor:
    """Return (n, rows, C) outputs before the link, on the device of the first member's."""
    gaussians, sizes = readout.gaussians, [len(batch[0].logits) for batch in batches]
    device, source = batches[0][0].logits.device, CPU if generator is None else generator.device
    work, outputs = with_float64(device), gaussians.outputs
    draws = torch.empty(n, sum(sizes), outputs, dtype=gaussians.like.dtype, device=device)
    chosen = torch.multinomial(weights.float().to(source), n, replacement=True, generator=generator).cpu()
    means, factors = [scaled_means(readout, batch) for batch in batches], readout.calibration.scaling.factors
    for index, member in enumerate(gaussians.components):
        curvature, prior, scale = member.posterior(gaussians.prior_factor)
        for slots in chunks((chosen == index).nonzero()[:, 0], max(1, _CHUNK_ENTRIES // (outputs * member.width))):
            assert isinstance(slots, Tensor)
            noise = torch.randn(len(slots), outputs, member.width, generator=generator, device=source).cpu().double()
            steps = curvature.perturbations(noise, prior) * (factors.expand(len(weights))[index] * scale[:, None])
            steps = (steps - steps.mean(1, keepdim=True) if readout.task.coupled else steps).to(work)
            for batch, each, share in zip(batches, means, draws.split(sizes, dim=1), strict=True):
                mean = each[index]
                for rows in chunks(len(mean), max(1, _CHUNK_ENTRIES // max(len(slots) * outputs, member.width))):
                    drawn = take(mean, rows) + batch[index].phi(rows, torch.float64, work) @ steps.mT
                    share[slots.to(device), rows] = drawn.to(draws.dtype).to(device)
    return draws
