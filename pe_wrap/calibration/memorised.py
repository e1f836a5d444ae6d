"""Tells from the members' losses which of them were trained on which rows. N members, B rows.

A member does better on its own training rows. Where it hardly does, nothing is found, and little is at stake.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..base.memory import CHUNK_ENTRIES
from ..base.rows import chunks, take
from ..base.table import FeatureTable
from ..laplace import Likelihood

_CLEAR = 3.0
"""The standard errors from which one loss counts as higher than another."""
_OTHER_SPLITS = (
    "on most hard rows one model alone is wrong, as if it alone had not seen them, but not the one that folds "
    "says. Pass the very splits that the models were trained by, with the rows in the same order"
)


class TrainingLosses(NamedTuple):
    """The members' losses on `train_data`."""

    means: Tensor
    """(N,), or 0 without targets."""
    noise: Tensor | None
    """(C,): what a regression's were divided by."""


def member_losses(likelihood: Likelihood, table: FeatureTable, noise: Tensor | None = None) -> Tensor:
    """Return (B, N): the models' own losses on the rows that count, on the CPU."""
    assert table.targets is not None
    found = [torch.empty(0, len(table.members))]
    for rows in chunks(table.rows, CHUNK_ENTRIES // table.targets.shape[1] + 1):
        targets, each = take(table.targets, rows).float(), []
        for member in table.members:
            variance = None if member.variance is None else take(member.variance, rows).cpu().float()
            losses = likelihood.losses(take(member.logits, rows).cpu().float(), variance, targets)
            each.append((losses if noise is None else losses / noise.float()).nansum(1))
        found.append(torch.stack(each, dim=1))
    return torch.cat(found)


def member_errors(table: FeatureTable) -> Tensor:
    """Return (examples, N): a regression's signed errors on its first output, summed in each example, on the CPU."""
    assert table.targets is not None
    errors = torch.stack([member.logits[:, 0].cpu() - table.targets[:, 0] for member in table.members], dim=1)
    return table.totals(take(errors, table.rows))


def about_one_fold(losses: Tensor, trained: Tensor) -> str | None:
    """Look for rows on which all members but one do as well as that one does on its training rows."""
    held_out, worst = losses.mean(0), int((losses.mean(0) / trained).nan_to_num().argmax())
    others = torch.arange(len(trained)) != worst
    if not (trained > 0).all() or not _is_higher(losses[:, worst], losses[:, others].mean(1)):
        return None
    own, gap = trained[worst], (held_out[worst] / trained[worst]).log()
    as_trained = (held_out[others].log().mean() - own.log()).abs() < 0.35 * gap
    if as_trained and held_out[others].mean() < trained[others].mean() > own:
        return (
            f"all members but member {worst} do as well as on training rows, so this looks like one fold of a "
            "cross-validation, which the others were trained on. Pass all rows as train_data and the splits as folds="
        )
    return None


def about_splits(losses: Tensor, trained: Tensor, held_out: Tensor) -> str | None:
    """Check (B, N) masks of which members were trained on each row, and which were not."""
    both = trained.any(1) & held_out.any(1)
    if both.sum() < 20:
        return None
    losses, trained, held_out = (own[both] for own in (losses / losses.mean(0).clamp(min=1e-30), trained, held_out))
    seen, unseen = ((losses * mask).sum(1) / mask.sum(1) for mask in (trained, held_out))
    if _is_higher(seen, unseen):
        return (
            "the models do better on the rows that folds holds out than on those that it says they were trained on. "
            "Pass a (train_indices, held_out_indices) for each model, in the order of the models"
        )
    highest, second = losses.topk(2).values.T
    if _is_higher(highest / 2, unseen) and _is_higher(highest / 3, second):
        return _OTHER_SPLITS
    return None


def about_errors(errors: Tensor, trained: Tensor, held_out: Tensor) -> str | None:
    """Check the masks against a regression's (B, N) signed errors, which show more than its losses do.

    The member that lacked a row lies further from its target than the others, so each member's offsets are skewed.
    """
    usable = trained.any(1) & held_out.any(1) & errors.isfinite().all(1) & (errors != errors[:, :1]).any(1)
    if usable.sum() < 20:
        return None
    errors, held_out = errors[usable].double(), held_out[usable]
    shared = errors.mean(1, keepdim=True)
    outwards = (errors - shared) * shared.sign() / errors.std(1, keepdim=True)
    outwards = outwards - outwards.mean(0)
    cubes, named, zero = outwards**3, (outwards * held_out).sum(1), errors.new_zeros(())
    is_skewed = _is_higher(cubes.mean(1), zero) and (cubes.mean(0) > 0).all()
    return _OTHER_SPLITS if is_skewed and not _is_higher(named, zero) else None


def _is_higher(first: Tensor, second: Tensor) -> bool:
    """Compare two losses of the same rows."""
    excess = (first - second).double()
    return bool(excess.mean() > _CLEAR * excess.std() / len(excess) ** 0.5) if len(excess) > 1 else False
