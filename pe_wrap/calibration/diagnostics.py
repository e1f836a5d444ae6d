"""Finds what is plainly wrong with targets, from the models' outputs. B rows, C outputs.

Each finding is a cause with its remedy. A finding needs strong evidence, since it refuses the rows.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .inputs import InputScale

_SIGNIFICANT = 3.0
"""The standard errors from which targets count as related to something."""
_SURE = 0.55
"""The correlation with the labels that the models' own probabilities must claim, before labels are held to them."""
_FEWEST = 30
"""With fewer rows, a hard shift cannot be told from labels in another order."""
FEW_OUTPUTS = 16
"""Among more outputs some are nearly constant, so a finding must hold for most of them."""
_OTHER_LENGTH, _OTHER_COLUMNS = 8.0, 3.0
"""Inputs were not scaled alike from this factor between their lengths, or between their usual columns' deviations."""
_SAME_LENGTH = 1.25
"""Within this factor between their lengths they were. A nearly constant column can change greatly in a shift."""
_RENUMBERED = (
    "the targets are numbered otherwise than the models' outputs: {}. Number them as they were in training. If their "
    "meaning has really changed, call adapt"
)


def about_order(outputs: Tensor, targets: Tensor, discrete: bool, features: Callable[[], Tensor]) -> str | None:
    """Look for targets that have nothing to do with sure models' outputs, nor with their (B, D) features.

    After a hard shift the outputs may be useless too, but the features still tell of the targets.
    """
    own, true = _centred(outputs, targets), _centred(targets, targets)
    if discrete:
        claimed = float(_claimed(outputs, targets, pooled=True))
        is_sure = claimed > _SURE and true.square().sum() >= 10
    else:
        variances = true.square().mean(0)
        worse = (outputs - targets).square().nanmean(0) > 1.3 * variances
        claimed = 1.0
        is_sure = (worse & (own.square().mean(0) > 0.6 * variances) & (variances > 0)).double().mean() > 0.5
        own, true = (values / variances.sqrt().clamp(min=1e-300) for values in (own, true))
    if len(targets) < _FEWEST or not is_sure:
        return None
    products = (own * true).sum(1)
    error = (own.T @ own * (true.T @ true)).sum().sqrt() / len(own) ** 0.5 if own.shape[1] <= 256 else products.norm()
    correlation = products.sum() / (own.norm() * true.norm())
    if correlation > 0.3 * claimed or products.sum().abs() > _SIGNIFICANT * error or _are_related(features(), true):
        return None
    return (
        "the targets do not match the rows: the models are sure of them, but do no better than chance, and their "
        "features tell nothing of the targets. Check that both are in the same order, and that the models were trained "
        "for these targets"
    )


def about_numbering(outputs: Tensor, targets: Tensor, discrete: bool) -> str | None:
    """Look for outputs that tell nothing of their own targets, and that each tell much of another's."""
    own, true = (_centred(values, targets) for values in (outputs, targets))
    claimed = _claimed(outputs, targets, pooled=False) if discrete else torch.ones(own.shape[1], dtype=own.dtype)
    own, true = own / own.norm(dim=0).clamp(min=1e-300), true / true.norm(dim=0).clamp(min=1e-300)
    has_rows = outputs.sum(0) >= 5 if discrete else own.norm(dim=0) > 0
    with_own = (own * true).sum(0)
    lost = (with_own < 0.25 * claimed) & (claimed > _SURE) & has_rows
    if lost.sum() < 2:
        return None
    best, partners = (own[:, lost].T @ true).max(1)
    clear = (best > (0.6 * claimed[lost] if discrete else 0.7)) & (best * len(own) ** 0.5 > 5)
    # Another numbering swaps classes among themselves. A shift sends several to one, or leaves some without a partner.
    found = partners[clear & (with_own[partners] < 0.7 * best)]
    if len(found.unique()) < max(2, 0.8 * int(lost.sum())):
        return None
    kind, pairs = (
        "class" if discrete else "column",
        zip(lost.nonzero()[:, 0][clear].tolist(), partners[clear].tolist(), strict=True),
    )
    examples = ", ".join(f"output {output} fits {kind} {partner}" for output, partner in list(pairs)[:3])
    return _RENUMBERED.format(examples)


def about_columns(outputs: Tensor, targets: Tensor) -> str | None:
    """Look among a row's labels for one that opposes its output, or for two that each fit the other's better."""
    own, true = (_centred(values, targets) for values in (outputs, targets))
    if not 1 < own.shape[1] <= FEW_OUTPUTS:
        return None
    correlations = (own / own.norm(dim=0)).T @ (true / true.norm(dim=0))
    with_own, margin = correlations.diagonal().nan_to_num(), 0.15 + 4 / len(own) ** 0.5
    if with_own.min() < -margin:
        return _RENUMBERED.format(f"column {int(with_own.argmin())} is the opposite of its output")
    gains = correlations - torch.maximum(with_own, with_own[:, None])
    if len(swapped := (torch.minimum(gains, gains.T) > margin).nonzero()):
        return _RENUMBERED.format("output {} fits column {}, and the other way round".format(*swapped[0].tolist()))
    return None


def about_grouping(probs: Tensor, targets: Tensor) -> str | None:
    """Look for another numbering where each class has few rows: the models group the rows rightly, yet are wrong."""
    (confidence, predicted), labels, classes = probs.max(1), targets.argmax(1), probs.shape[1]
    claimed, right = float(confidence.mean()), float((predicted == labels).double().mean())

    def pairs(groups: Tensor) -> int:
        sizes = groups.unique(return_counts=True)[1]
        return int((sizes * (sizes - 1)).sum()) // 2

    in_both, in_either = pairs(predicted * classes + labels), max(pairs(predicted), pairs(labels))
    by_chance = pairs(predicted) * pairs(labels) / max(1, len(labels) * (len(labels) - 1) / 2)
    if right < 0.1 * claimed and in_both > max(10, 5 * by_chance, 0.4 * claimed**2 * in_either):
        return _RENUMBERED.format(f"they sort the rows into the right groups, but {right:.0%} of their labels agree")
    return None


def about_units(outputs: Tensor, targets: Tensor, learns: bool, poor: bool = False) -> str | None:
    """Look for values that follow the outputs on another scale or, unless the heads will learn it, far from them.

    Models that may simply be `poor` must be further off.
    """
    own, true = _centred(outputs, targets), _centred(targets, targets)
    rows = (~targets.isnan()).sum(0)
    slope = (own * true).sum(0) / own.square().sum(0)
    explained = slope * (own * true).sum(0) / true.square().sum(0)
    follows = (slope > 0) & (explained * rows > 16) & (rows >= 20)
    factor = torch.maximum(slope, 1 / slope)
    # Poorly trained models also have a slope, but a line through their outputs would not mend most of their error.
    mended = (outputs - targets).square().nansum(0) > 4 * (1 - explained) * true.square().sum(0)
    deviations = torch.maximum(own.square().sum(0), true.square().sum(0)).div(rows).sqrt()
    if learns:
        wrong = (factor > 5) & (explained > 0.7)
    else:  # The weaker the relation, the larger the factor must be: untrained models have small outputs.
        wrong = ((factor > 2.5) & mended) | ((factor > 25) & (explained > 0.5)) | (factor > 250)
        offsets = (targets - outputs).nanmean(0).abs() / deviations
        wrong |= (offsets > 5) | ((offsets > 1.5) & mended & (explained > 0.8) & (not poor))
    wrong &= follows
    if not (wrong.any() if len(wrong) <= FEW_OUTPUTS else wrong.double().mean() > 0.5):
        return None
    k = int(wrong.nonzero()[0])
    theirs, ours = (
        f"{mean[:, k].nanmean():.3g} ± {centred[:, k].norm() / rows[k].sqrt():.3g}"
        for mean, centred in ((targets, true), (outputs, own))
    )
    return (
        f"the targets are in other units than the models' outputs: output {k} is {ours}, and its targets are {theirs}. "
        "Scale the targets as they were scaled in training, or wrap models that undo that scaling. If they "
        "have really moved, call adapt"
    )


def about_scale(inputs: InputScale, trained: InputScale) -> str | None:
    """Look for inputs that were not scaled as the training inputs were. It counts only if the models `do_badly`."""
    factor, cause = inputs.length / trained.length, None
    if not 1 / _OTHER_LENGTH < factor < _OTHER_LENGTH and factor > 0:
        cause = f"the inputs are {factor:.3g} times as large as the training inputs"
    elif inputs.deviation and trained.deviation and not 1 / _SAME_LENGTH < factor < _SAME_LENGTH:
        ratio, offset = inputs.deviation / trained.deviation, abs(inputs.mean - trained.mean) / trained.deviation
        if max(ratio, 1 / ratio, offset) > _OTHER_COLUMNS:
            cause = (
                f"a usual column is {inputs.mean:.3g} ± {inputs.deviation:.3g}, where it was {trained.mean:.3g} ± "
                f"{trained.deviation:.3g} in training"
            )
    return cause and (
        f"{cause}, and the models do badly on them. Scale them as those were scaled. A scikit-learn Pipeline does so "
        "only with transform_input=['X_val']. If they have really moved, call adapt"
    )


def about_top_labels(probs: Tensor, targets: Tensor) -> str | None:
    """Compare the probability of the likeliest of many classes with how often it is the label."""
    highest, likeliest = probs.max(1, keepdim=True)
    claimed, found = float(highest.mean()), float(targets.gather(1, likeliest).mean())
    if claimed > 0.1 and found + 2 / len(targets) < 0.1 * claimed:
        return (
            f"the labels do not match the positions: the likeliest token has a mean probability of {claimed:.0%}, and "
            f"is the label at {found:.1%} of them. Check the tokenizer, and that the labels are shifted as they were "
            "in training"
        )
    return None


def by_class(counts: Tensor, rows: int) -> Tensor:
    """Map the sums of so many rows' labels to one for each column of `probs`, of which one logit has two."""
    return torch.cat([rows - counts, counts]) if len(counts) == 1 else counts


def shares_differ(counts: Tensor, rows: int, other_counts: Tensor, other_rows: int) -> bool:
    """Tell whether two sets of rows clearly have other rates of some label."""
    pooled = (counts + other_counts + 1) / (rows + other_rows + 2)
    errors = (pooled * (1 - pooled) * (1 / rows + 1 / other_rows)).sqrt()
    return bool(((counts / rows - other_counts / other_rows).abs() > (_SIGNIFICANT + 1) * errors).any())


def do_badly(outputs: Tensor, targets: Tensor, discrete: bool) -> bool:
    """Tell whether the outputs miss the targets by more than half of what a constant would, or than all for values."""
    misses, spread = (outputs - targets).square().nansum(0), _centred(targets, targets).square().sum(0)
    return bool(misses.sum() > 0.5 * spread.sum() if discrete else (misses > spread).double().mean() > 0.5)


def _centred(values: Tensor, targets: Tensor) -> Tensor:
    """Subtract each column's mean, and write 0 where there is no target."""
    known = values.masked_fill(targets.isnan(), torch.nan)
    return (known - known.nanmean(0)).nan_to_num()


def _claimed(probs: Tensor, targets: Tensor, pooled: bool) -> Tensor:
    """Return the correlation that labels drawn from these probabilities would have with them."""
    means = probs.masked_fill(targets.isnan(), torch.nan).nanmean(0).nan_to_num()
    variances = _centred(probs, targets).square().sum(0)
    totals = means * (1 - means) * (~targets.isnan()).sum(0)
    return (variances.sum() / totals.sum() if pooled else variances / totals).nan_to_num().sqrt()


def _are_related(features: Tensor, targets: Tensor) -> bool:
    """Test whether the leading principal components explain more of the centred targets than they would by chance."""
    features = features - features.mean(0)
    axes, sizes, _ = torch.linalg.svd(features / features.norm(dim=0).clamp(min=1e-30), full_matrices=False)
    axes = axes[:, sizes > 1e-4 * sizes[0]][:, : min(32, len(features) // 8)]
    generator = torch.Generator().manual_seed(0)
    orders = (torch.randperm(len(axes), generator=generator) for _ in range(100))
    by_chance = torch.stack([(axes[order].T @ targets).square().sum() for order in orders])
    return bool((axes.T @ targets).square().sum() > by_chance.mean() + _SIGNIFICANT * by_chance.std())
