"""Chooses the scaling, the noise and the ranks of novelty from held-out rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.buffers import joined
from ..base.checks import warn
from ..base.precision import widest
from ..base.rows import chunks
from ..novelty.ranks import Novelty
from ..tasks import Draws, Setting
from ..tasks.draws import mix
from .gaussians import Gaussians, Moments
from .mixture import Calibration, Mixture, Recipe
from .scaling import Scaling
from .spread import WIDEST, Search
from .temperature import fit_scaling, own_probs

_SLACK = 0.0025
"""The share of the held-out NLL that the posterior may cost by default."""
_NOVELTY_SLACK = 0.02


class Sample(NamedTuple):
    """Rows in random order, as seen by posteriors and signals that were fitted without them."""

    gaussians: Gaussians
    moments: Moments
    targets: Tensor | None
    peaks: Tensor
    """(N, examples, signals): each signal's highest value in an example. There are none if rows are whole examples."""
    lengths: Tensor
    """(examples,): the number of real positions."""


def calibrate(
    samples: Sequence[Sample], foreign: Sample | None, weights: Tensor, recipe: Recipe, before: Calibration
) -> Calibration:
    """Return the calibration for the first sample's posteriors. Without targets, the predictions stay as `before`."""
    first = samples[0].gaussians
    weights = weights.to(widest(first.like.device)).to(first.like.device)
    calibration = replace(before, prior_factor=first.prior_factor, novelty=None, recipe=recipe)
    if samples[0].targets is not None:
        calibration = _with_targets(samples, weights, calibration)
    elif first.task.discrete:
        # The ensemble's own probabilities stand in for the labels.
        plain = replace(before.scaling, spread=0.0)
        own = [own_probs(first.task, plain(_plain(sample.moments)), weights) for sample in samples]
        search = Search([(*sample[:2], probs) for sample, probs in zip(samples, own, strict=True)], weights, plain)
        calibration = replace(calibration, wide=search.widest((1 + _NOVELTY_SLACK) * search.plain_nll, WIDEST))

    def signals(some: Sequence[Sample]) -> dict[str, Tensor]:
        mixtures = [(Mixture(sample.gaussians, weights, calibration), sample.moments) for sample in some]
        found = joined(
            mixture.signals(moments.select(rows))
            for mixture, moments in mixtures
            for rows in chunks(moments.mean.shape[1], mixture.gaussians.draw_rows)
        )
        return {
            name: value.cpu().double() if value.is_floating_point() else value.cpu() for name, value in found.items()
        }

    values, strange = signals(samples), foreign and signals([foreign])
    labels = values.pop("labels", None)
    strange = {name: strange[name] for name in values} if strange else None
    novelty = Novelty.fit(values, labels, first.task.groups(first.outputs), recipe.signal_weights, strange)
    if foreign is not None:
        recipe = replace(recipe, signal_weights={signal.name: signal.weight for signal in novelty.signals})
    peaks = mix(torch.cat([sample.peaks for sample in samples], dim=1), weights.cpu())
    novelty = novelty.with_examples(
        dict(zip(first.signal_names, peaks.T, strict=True)), torch.cat([s.lengths for s in samples])
    )
    return replace(calibration, novelty=novelty, recipe=recipe)


def _with_targets(samples: Sequence[Sample], weights: Tensor, calibration: Calibration) -> Calibration:
    parts = [(gaussians, moments, targets) for gaussians, moments, targets, *_ in samples if targets is not None]
    task, recipe, targets = parts[0][0].task, calibration.recipe, torch.cat([targets for *_, targets in parts])
    mean, variance = (torch.cat([getattr(m, name) for _, m, _ in parts], dim=1) for name in ("mean", "variance"))
    if suspicion := task.suspicion(
        Draws(mean, mean, variance if variance.shape[2] else None).plain(), weights, targets
    ):
        warn(f"In the held-out rows: {suspicion}")
    if task.discrete:
        plain, unbiased = fit_scaling(task, mean, weights, targets, recipe.class_bias)
        search = Search(parts, weights, plain)
        # A slack is measured from temperature scaling, since from T = 1 an over-confident ensemble would spend it on
        # noise. But a bias that gains much must not be given back.
        best = search.plain_nll
        scaled = min(search.nll(unbiased), (1 + _NOVELTY_SLACK) * best)
        limits = ((1 + _SLACK) * best, 1.0) if recipe.nll_slack is None else ((1 + recipe.nll_slack) * scaled, WIDEST)
        scaling, wide = search.widest(*limits), search.widest((1 + _NOVELTY_SLACK) * scaled, WIDEST)
        equal = torch.full_like(weights, 1 / len(weights))
        alone = unbiased if weights.allclose(equal) else fit_scaling(task, mean, equal, targets, False)[1]
        return replace(calibration, scaling=scaling, wide=wide, labelled=True, plain_temperature=alone.temperature)
    offsets = torch.cat([gaussians.draws(moments).offsets for gaussians, moments, _ in parts], dim=1)
    setting = Setting(*map(torch.cat, zip(*(moments.setting(weights) for _, moments, _ in parts), strict=True)))
    draws = Draws(mean, offsets, variance if variance.shape[2] else None)
    spread, noise, constant = task.held_out_noise(draws, setting, weights, targets)
    return replace(
        calibration, noise=noise, plain_noise=constant, scaling=Scaling(spread), wide=Scaling(spread), labelled=True
    )


def _plain(moments: Moments) -> Draws:
    return Draws(moments.mean, moments.mean).plain()
