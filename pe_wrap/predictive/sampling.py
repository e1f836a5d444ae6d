"""Joint draws of the outputs: a member by its weight, then its head's weights.

`predict` shares its points among rows, which is right for each row and wrong across rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..capture.features import HeadFeatures, chunks, moved, take
from ..precision import CPU, with_float64
from ..state import Calibration, Fit
from ..tasks import TASKS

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


def sample(
    fit: Fit,
    weights: Tensor,
    calibration: Calibration | None,
    batches: Sequence[Sequence[HeadFeatures]],
    n: int,
    generator: torch.Generator | None,
) -> Tensor:
    """Return (n, rows, C) outputs before the link, on the device of the first member's."""
    sizes, outputs = [len(batch[0].mean) for batch in batches], len(fit.noise)
    device, source = batches[0][0].mean.device, CPU if generator is None else generator.device
    work = with_float64(device)
    draws = torch.empty(n, sum(sizes), outputs, dtype=fit.dtype, device=device)
    chosen = torch.multinomial(weights.float().to(source), n, replacement=True, generator=generator).cpu()
    spread, temperature = (calibration.spread, calibration.temperature) if calibration else (1.0, 1.0)
    for index, member in enumerate(fit.members):
        prior = member.prior_precision * (calibration.prior_factor if calibration and member.tuned else 1)
        for slots in chunks((chosen == index).nonzero()[:, 0], max(1, _CHUNK_ENTRIES // (outputs * member.width))):
            assert isinstance(slots, Tensor)
            noise = torch.randn(len(slots), outputs, member.width, generator=generator, device=source).cpu().double()
            steps = member.curvature.perturbations(noise, prior) * (spread * member.head.scale_vector())[:, None]
            steps = (steps - steps.mean(1, keepdim=True) if TASKS[fit.task].coupled else steps).to(work)
            for batch, share in zip(batches, draws.split(sizes, dim=1), strict=True):
                found = batch[index]
                for rows in chunks(len(found.mean), max(1, _CHUNK_ENTRIES // max(len(slots) * outputs, member.width))):
                    mean = moved(take(found.mean, rows), torch.float64, work)
                    values = (mean + found.phi(rows, torch.float64, work) @ steps.mT) / temperature
                    share[slots.to(device), rows] = values.to(fit.dtype).to(device)
    return draws
