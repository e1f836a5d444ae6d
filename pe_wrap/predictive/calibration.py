"""Chooses the scaling, the noise and the ranks of novelty from held-out rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.checks import warn
from ..base.memory import joined
from ..base.precision import widest
from ..base.rows import take
from ..novelty.ranks import EPISTEMIC, Novelty, Ranker
from ..tasks import Draws, Task
from ..tasks.base import Fields
from ..tasks.draws import mix
from ..tasks.held_out_noise import fit_noise
from ..tasks.noise import check_labelled
from . import rivals
from .counting import counted
from .gaussians import Gaussians, Moments
from .readout import Readout
from .sample import Sample
from .scaling import Calibration, ClassMix, Pooling, Recipe, Scaling
from .shares import fit_shares
from .spread import WIDEST, Search
from .suspicion import about_labels, about_tokens, about_unseen, about_values
from .temperature import SLACK, Logits, Tried, own_probs

_NOVELTY_SLACK = 0.02
_WILD = 30

_Part = tuple[Gaussians, Moments, Tensor]
"""A sample with its targets."""


class _Labelled(NamedTuple):
    task: Task
    parts: list[_Part]
    moments: Moments
    """Those of all parts, without their roots."""
    targets: Tensor
    weights: Tensor


def calibrate(
    samples: Sequence[Sample],
    foreign: Sample | None,
    weights: Tensor,
    recipe: Recipe,
    before: Calibration,
    pooled: bool,
    kept: Scaling | None = None,
    shaped: tuple[str, ...] = (),
) -> Calibration:
    """Return the calibration for the first sample's posteriors. Unless `pooled`, each member keeps its own mean.

    Without targets, the predictions and what was asked of them stay as `before`. Of a scaling that is `kept`, only
    the common temperature and the spread are refitted, since a few rows cannot replace those that chose the rest. For
    `shaped`, see `Reference`.
    """
    first = samples[0].gaussians
    weights = weights.to(widest(first.like.device)).to(first.like.device)
    recipe = recipe if samples[0].targets is not None or before.novelty is None else before.recipe
    calibration = replace(before, prior_factor=first.prior_factor, novelty=None, recipe=recipe, early_exit=None)
    if samples[0].targets is not None:
        calibration = _with_targets(samples, weights, calibration, pooled, kept)
    elif first.task.discrete and not before.labelled:
        # The ensemble's own probabilities stand in for the labels.
        own = [own_probs(first.task, _plain(sample.moments), weights) for sample in samples]
        search = Search([(*sample[:2], probs) for sample, probs in zip(samples, own, strict=True)], weights)
        calibration = replace(
            calibration, wide=search.widest((1 + _NOVELTY_SLACK) * search.start(Scaling(0.0)), WIDEST)
        )

    def summarised(some: Sequence[Sample]) -> Fields:
        """Return their "signals", and any "labels" and "probs", on the CPU."""
        readouts = [(Readout(sample.gaussians, weights, calibration), sample.moments) for sample in some]
        found = (readout.with_signals(part) for readout, moments in readouts for _, part in readout.chunks_of(moments))
        whole = joined(
            {"signals": values} | {n: own[n] for n in ("labels", "probs") if n in own} for own, values in found
        )
        return {
            name: value.cpu().double() if value.is_floating_point() else value.cpu() for name, value in whole.items()
        }

    classes, names, fields = first.task.groups(first.outputs), [EPISTEMIC, *first.signal_names], summarised(samples)
    labels, strange = fields["labels"] if classes > 1 else None, foreign and summarised([foreign])["signals"]
    examples = sum(len(sample.lengths) for sample in samples) or len(fields["signals"])
    novelty = Novelty.fit(names, fields["signals"], labels, classes, examples, recipe.signal_weights, strange)
    ranks = Ranker(novelty, fields["signals"])(fields["signals"], labels, None)
    if first.task.discrete and samples[0].targets is not None and not first.task.has_vocabulary:
        calibration = replace(calibration, classes=_class_mix(samples, fields["probs"], ranks["novelty"]))
    elif before.classes:  # What it holds of the classes' novelty was measured in other ranks.
        calibration = replace(calibration, classes=before.classes._replace(rows=0 * before.classes.rows))
    if foreign is not None:
        recipe = replace(recipe, signal_weights={signal.name: signal.weight for signal in novelty.signals})
    fields["peaks"] = mix(torch.cat([sample.peaks for sample in samples], dim=1), weights.cpu())
    fields["lengths"] = torch.cat([sample.lengths for sample in samples])
    novelty = novelty.with_examples(fields["peaks"], fields["lengths"], recipe.signal_weights)
    novelty = replace(novelty, has_gaps=any(sample.has_gaps for sample in samples))
    reference = counted(samples, weights, novelty, fields | ranks, shaped, before.reference)
    return replace(calibration, novelty=novelty, recipe=recipe, reference=reference)


def _with_targets(
    samples: Sequence[Sample], weights: Tensor, calibration: Calibration, pooled: bool, kept: Scaling | None
) -> Calibration:
    parts = [(gaussians, moments, targets) for gaussians, moments, targets, *_ in samples if targets is not None]
    parts = _without_wild_rows(parts) if parts[0][0].task.discrete else parts
    task, targets = parts[0][0].task, torch.cat([targets for *_, targets in parts])
    # Roots have a meaning, and a size, only for their own posteriors.
    first, *others = (moments._replace(roots=moments.mean[..., :0]) for _, moments, _ in parts)
    everything = first.map(lambda *each: torch.cat(each, dim=1), *others)
    about = about_tokens if task.has_vocabulary else about_labels if task.discrete else about_values
    if suspicion := about(task, _plain(everything), weights, targets):
        warn(f"In the held-out rows: {suspicion}")
    rows = _Labelled(task, parts, everything, targets, weights)
    calibration = replace(calibration, labelled=True)
    if not task.discrete:
        pooling = kept.pooling if kept else fit_shares(everything.mean, weights, targets) if pooled else None
        return _for_values(rows, calibration, pooling)
    return _with_kept(rows, calibration, kept) if kept else _for_labels(rows, calibration, pooled)


def _without_wild_rows(parts: list[_Part]) -> list[_Part]:
    """One wrong row with logits in the thousands would flatten the probabilities of all others."""
    sizes = [moments.mean.abs().cpu().median(2).values.amax(0) for _, moments, _ in parts]
    joined_sizes = torch.cat(sizes)
    limit = _WILD * max(1.0, float(joined_sizes.kthvalue(max(1, int(0.98 * len(joined_sizes)))).values))
    if not (wild := int((joined_sizes > limit).sum())):
        return parts
    warn(
        f"The probabilities are calibrated without {wild:,} of the held-out rows, whose logits are over {_WILD} times "
        "as large as the others'. Check their inputs for slips, and for codes of missing values."
    )
    kept = [(own <= limit).nonzero()[:, 0] for own in sizes]
    return [(g, m.select(rows), take(t, rows)) for (g, m, t), rows in zip(parts, kept, strict=True) if len(rows)]


def _for_labels(rows: _Labelled, calibration: Calibration, pooled: bool) -> Calibration:
    task, mean, targets, weights, recipe = rows.task, rows.moments.mean, rows.targets, rows.weights, calibration.recipe
    logits, search = Logits(task, mean, weights, targets, rows.moments.sizes), Search(rows.parts, weights)
    class_bias, pooled = (wanted and not task.has_vocabulary for wanted in (recipe.class_bias, pooled))
    unbiased = logits.with_temperature()
    biased = logits.with_bias(unbiased) if class_bias else unbiased
    # A slack is measured from temperature scaling, since from T = 1 an over-confident ensemble would spend it on
    # noise. But a bias that gains much must not be given back.
    plain_nll = search.start(logits.scaling(biased))
    scaled_nll = min(search.nll(logits.scaling(unbiased)), (1 + _NOVELTY_SLACK) * plain_nll)
    wide = search.widest((1 + _NOVELTY_SLACK) * scaled_nll, WIDEST)
    best = logits.with_pooling(biased) if pooled else biased
    if recipe.nll_slack is not None:
        scaling = search.widest((1 + recipe.nll_slack) * scaled_nll, WIDEST)
    else:
        scaling = search.widest((1 + SLACK) * (search.start(logits.scaling(best)) if best.pooling else plain_nll), 1.0)
    if class_bias and (unseen := about_unseen(task, scaling(_plain(rows.moments)), weights, targets)):
        warn(f"In the held-out rows: {unseen}")
    helps = pooled and logits.reweighting_helps(biased, best)
    return _with_rivals(rows, replace(calibration, scaling=scaling, wide=wide), unbiased, helps)


def _with_kept(rows: _Labelled, calibration: Calibration, kept: Scaling) -> Calibration:
    logits = Logits(rows.task, kept(_plain(rows.moments)).mean, rows.weights, rows.targets, rows.moments.sizes)
    factor, slack = float(logits.with_temperature().log_temperature.exp()), calibration.recipe.nll_slack
    plain = Scaling(0.0, kept.temperature * factor, None if kept.bias is None else kept.bias / factor, kept.pooling)
    search = Search(rows.parts, rows.weights)
    scaling = search.widest(
        (1 + (SLACK if slack is None else slack)) * search.start(plain), 1.0 if slack is None else WIDEST
    )
    wide = search.widest((1 + _NOVELTY_SLACK) * search.start(replace(plain, pooling=None)), WIDEST)
    calibration = replace(calibration, scaling=scaling, wide=wide)
    # Rows in brief do not have the models' own outputs beside the adapted ones.
    return calibration if rows.task.has_vocabulary else _with_rivals(rows, calibration, None, refining_helps=False)


def _with_rivals(rows: _Labelled, calibration: Calibration, inside: Tried | None, refining_helps: bool) -> Calibration:
    """`inside` is the temperature inside the weighted average, which may spare fitting the first recipe."""
    mean, equal = _plain(rows.moments, as_trained=True).mean, torch.full_like(rows.weights, 1 / len(rows.weights))
    if inside is None or mean is not rows.moments.mean or not rows.weights.allclose(equal):
        inside = Logits(rows.task, mean, equal, rows.targets, rows.moments.sizes).with_temperature()
    found = rivals.for_labels(rows.task, mean, rows.targets, inside, refining_helps)
    return replace(calibration, rivals=found, plain_temperature=found.temperatures[rivals.SCALED])


def _for_values(rows: _Labelled, calibration: Calibration, pooling: Pooling | None) -> Calibration:
    task, plain, targets, weights = rows.task, _plain(rows.moments), rows.targets, rows.weights
    check_labelled((~targets.isnan()).sum(0), 5, "held-out")
    setting = rows.moments.setting(weights)
    offsets = torch.cat([gaussians.draws(moments).offsets for gaussians, moments, _ in rows.parts], dim=1)
    draws = Scaling(pooling=pooling)(plain)._replace(offsets=offsets)
    spread, noise = fit_noise(task, draws, setting, weights, targets)
    constant, found = rivals.for_values(task, _plain(rows.moments, as_trained=True), setting, targets)
    scaling, wide = Scaling(spread, pooling=pooling), Scaling(spread)
    return replace(calibration, noise=noise, plain_noise=constant, scaling=scaling, wide=wide, rivals=found)


def _plain(moments: Moments, as_trained: bool = False) -> Draws:
    mean = moments.as_trained if as_trained and moments.as_trained is not None else moments.mean
    return Draws(mean, mean, moments.variance, sizes=moments.sizes).plain()


def _class_mix(samples: Sequence[Sample], probs: Tensor, ranks: Tensor) -> ClassMix:
    """A class without a held-out row is taken to be as novel as the rest."""
    task, targets = samples[0].gaussians.task, torch.cat([s.targets for s in samples]).cpu().double()  # type: ignore[misc]
    targets = torch.cat([1 - targets, targets], dim=1) if task.name == "binary" else targets.nan_to_num()
    rows, examples = targets.sum(0), sum(len(sample.lengths) for sample in samples) or len(ranks)
    # One imagined row for each class keeps those that the rows happen to lack from seeming impossible.
    shares = (probs.sum(0) + 1) / (len(probs) + (probs.shape[1] if task.coupled else 2))
    novelty = (ranks @ targets + 1e-3 * ranks.mean()) / (rows + 1e-3)
    return ClassMix(shares, shares, novelty, rows * min(1, examples / len(ranks)))
