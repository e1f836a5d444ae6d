"""Says what is plainly wrong with held-out targets, given the plain members' outputs."""

import math

import torch
from torch import Tensor

from ..laplace import Draws, Likelihood
from ..laplace.likelihood import log_mix, mix


def about_targets(likelihood: Likelihood, draws: Draws, weights: Tensor, targets: Tensor) -> str | None:
    """Return a finding, if there is one."""
    about = _about_values if not likelihood.discrete else _about_labels if likelihood.dense else _about_top_labels
    return about(likelihood, draws, weights, targets)


def _about_labels(likelihood: Likelihood, draws: Draws, weights: Tensor, targets: Tensor) -> str | None:
    """Compare what the models claim to know of a row's label with what their probabilities share with it."""
    logs, observed = likelihood.log_terms(draws, targets)
    probs, observed = log_mix(logs, weights).exp().cpu().double(), observed.cpu().double()
    known = (~targets.isnan()).cpu().repeat(1, observed.shape[1] // targets.shape[1])
    probs, observed = ((v - v.where(known, torch.nan).nanmean(0)).where(known, 0) for v in (probs, observed))
    claimed, shared = probs.var(0).sum(), (probs * observed).sum(1)
    # Right labels share about all of the claim, and shuffled ones none.
    if (
        claimed > 0.3 * observed.var(0).sum() > 0
        and shared.mean() + 2 * shared.std() / len(shared) ** 0.5 < 0.15 * claimed
    ):
        return (
            "The labels do not seem to match the rows: the models are sure of them, and hardly better than chance. "
            "Check their order, and that the classes are numbered as they were in training."
        )
    return None


def _about_top_labels(likelihood: Likelihood, draws: Draws, weights: Tensor, targets: Tensor) -> str | None:
    """Compare the probability of the likeliest of many classes with how often it is the label."""
    highest, likeliest = likelihood.output(draws, weights).exp().max(1, keepdim=True)
    claimed, found = float(highest.mean()), float(targets.gather(1, likeliest).mean())
    if claimed > 0.1 and found + 2 / len(targets) < 0.1 * claimed:
        return (
            f"The labels do not seem to match the positions: the likeliest token has a mean probability of "
            f"{claimed:.0%}, and is the label at {found:.1%} of them. Check the tokenizer, and that the labels are "
            "shifted as they were in training."
        )
    return None


def about_unseen(likelihood: Likelihood, draws: Draws, weights: Tensor, targets: Tensor) -> str | None:
    """Look for a class that never occurs, though the calibrated `draws` expect many rows of it."""
    logs, observed = likelihood.log_terms(draws, targets)
    known = (~targets.isnan()).repeat(1, observed.shape[1] // targets.shape[1])
    expected = (log_mix(logs, weights).exp() * known).sum(0) * (observed.sum(0) == 0)
    # No row where so many are expected has a chance of 1 in 100,000.
    if (most := float(expected.max())) < math.log(1e5 * len(expected)):
        return None
    answer, output = divmod(int(expected.argmax()), targets.shape[1])
    name = f"the class {output}" if likelihood.coupled else f"the answer {answer} for output {output}"
    return (
        f"No row has {name}, but the models expect about {most:.0f}, and it keeps that probability. If they were "
        "trained with class weights, it is too high: pass held-out rows of every class."
    )


def _about_values(likelihood: Likelihood, draws: Draws, weights: Tensor, targets: Tensor) -> str | None:
    """Look for a few outlying targets, and for targets that have nothing to do with the predictions."""
    mean, targets = mix(draws.mean, weights).cpu().double(), targets.cpu().double()
    squares, few = (mean - targets).square().nan_to_num(), max(1, len(targets) // 50)
    known, variance = (~targets.isnan()).sum(0), (targets - targets.nanmean(0)).square().nanmean(0)
    # Among many outputs, one would look wrong by chance. The share that is allowed grows with their number.
    share = 1 - 0.1 / targets.shape[1] ** (30 / known).clamp(max=1)
    ranked = (squares if draws.noise is None else squares / mix(draws.noise, weights).cpu()).topk(len(squares), 0)
    dominated = (
        (ranked.values[:few].sum(0) > share * ranked.values.sum(0))
        & (ranked.values[0] > 1e-6 * variance)
        & (known >= 20)
    )
    if dominated.any():
        output = int(dominated.nonzero()[0])
        row = ranked.indices[0, output]
        return (
            f"A few wild targets hold most of the squared error, such as {targets[row, output]:.4g} where the "
            f"models predict {mean[row, output]:.4g}, and they widen the intervals. If they are codes for missing "
            "values or slips, drop those rows."
        )
    unrelated = (squares.sum(0) / known > 1.3 * variance) & (mean.var(0) > 0.6 * variance) & (variance > 0)
    if unrelated.double().mean() > 0.5:
        return (
            "The targets do not seem to match the rows: the models do worse on them than a constant would. Check "
            "their order, and that they have the units and the scaling of the training targets."
        )
    return None
