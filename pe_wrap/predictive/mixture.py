"""The weighted and calibrated mixture of the members' Gaussians."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..base.buffers import joined
from ..base.features import HeadFeatures
from ..base.precision import widest, without_autocast
from ..base.rows import ALL, IGNORED, chunks
from ..novelty.ranks import EPISTEMIC, Novelty, NoveltyScorer
from ..tasks import Draws, Noise
from ..tasks.draws import mix
from .gaussians import Gaussians, Moments, peaks
from .scaling import Scaling

Fields = dict[str, Tensor]


@dataclass(frozen=True)
class Recipe:
    """What the user asked of a calibration, which holds when it is done again."""

    nll_slack: float | None = None
    class_bias: bool = True
    signal_weights: Mapping[str, float] = field(default_factory=dict)
    """Those that foreign rows have set."""


@dataclass(frozen=True)
class Calibration:
    """How the posteriors are used. The defaults leave them as fitted."""

    noise: Noise | None
    plain_noise: Noise | None
    """The noise that the plain ensemble would need, for a fair comparison with it."""
    prior_factor: float = 1.0
    """Multiplies each prior precision that the evidence chose."""
    scaling: Scaling = field(default_factory=Scaling)
    wide: Scaling = field(default_factory=Scaling)
    """The scaling behind novelty's epistemic signal."""
    novelty: Novelty | None = None
    recipe: Recipe = field(default_factory=Recipe)
    labelled: bool = False
    """Whether targets had a say in the predictions."""
    plain_temperature: float | None = None
    """The temperature that the plain ensemble would need."""


class Mixture:
    """An ensemble's predictive, ready to run on one device."""

    def __init__(self, gaussians: Gaussians, weights: Tensor, calibration: Calibration) -> None:
        self.gaussians, self.task, self.calibration, like = gaussians, gaussians.task, calibration, gaussians.like
        self.weights, self._idle = weights.to(widest(like.device)).to(like.device), (weights == 0).tolist()
        self.noise, self.plain_noise = (
            noise and noise.to(like) for noise in (calibration.noise, calibration.plain_noise)
        )
        self.scaling, self._wide = calibration.scaling.to(like), calibration.wide.to(like)
        self._same = (self.scaling.spread, self.scaling.temperature) == (self._wide.spread, self._wide.temperature)
        self._novelty = NoveltyScorer(calibration.novelty, like) if calibration.novelty else None

    def draws(self, moments: Moments, raw: Draws | None = None) -> Draws:
        """Apply the integration points, unless `raw` has them, and the calibration."""
        draws = self.scaling(raw or self.gaussians.draws(moments))
        return draws if self.noise is None else self.noise(draws, moments.setting(self.weights))

    def summarise(self, moments: Moments) -> tuple[Draws, Fields]:
        """Return the draws and the fields of a `Prediction`, for rows with these moments."""
        raw = self.gaussians.draws(moments)
        draws = self.draws(moments, raw)
        fields = self.task.summarise(draws, self.weights)
        if self._novelty is not None:
            signals = self._signals(moments, raw, fields)
            fields |= self._novelty(signals, signals.get("labels"))
        return draws, fields

    def signals(self, moments: Moments) -> Fields:
        """Return each novelty signal's (B,) values, and the predicted "labels" if a row has one."""
        raw = self.gaussians.draws(moments)
        return self._signals(moments, raw, self.task.summarise(self.draws(moments, raw), self.weights))

    def prediction(self, features: Sequence[HeadFeatures], whole: bool = False) -> Fields:
        """Return the fields of a batch's `Prediction`, arranged as its output is. A traced graph takes it `whole`."""
        first, scorer = features[0], self._novelty

        def summarise(moments: Moments) -> Fields:
            fields = self.summarise(moments)[1]
            if scorer and scorer.ranks_examples:
                fields["_each"] = moments.signals.transpose(0, 1).flatten(1)
            return fields

        fields = self._joined(summarise, features, scorer is not None, whole)
        overflow, each, by_example = fields.pop("_overflow", None), fields.pop("_each", None), {}
        if scorer and each is not None:
            highest, lengths = peaks(first.layout.by_example(each), first.real)
            highest = mix(highest.unflatten(1, (len(features), -1)).transpose(0, 1), self.weights)
            named = dict(zip(self.gaussians.signal_names, highest.unbind(1), strict=True))
            by_example = {"example_novelty": scorer.of_examples(named, lengths)}
        if scorer and overflow is not None and first.missing is not None:
            # What overflows is as novel as can be, but nothing is known of a row whose input holds NaN.
            unknown = first.layout.by_example(overflow[:, None])[..., 0] & first.missing.to(overflow.device)[:, None]
            ranks = torch.stack([fields[name] for name in scorer.fields]).masked_fill(unknown.flatten(), torch.nan)
            fields.update(zip(scorer.fields, ranks.unbind(), strict=True))
            by_example = {name: _blanked(rank, unknown.any(1)) for name, rank in by_example.items()}
        if first.masked and first.real is not None:
            padded = ~first.real.to(self.weights.device)
            fields = {name: _blanked(value, padded) for name, value in fields.items()}
        return {name: first.layout.restore(value) for name, value in fields.items()} | by_example

    def summary(self, features: Sequence[HeadFeatures]) -> Fields:
        """Return the fields other than novelty's, with one row a position."""
        return self._joined(lambda m: self.task.summarise(self.draws(m), self.weights), features)

    def doubt(self, features: Sequence[HeadFeatures]) -> Tensor:
        """Return each position's `Task.doubt`."""
        return self._joined(lambda m: {"": self.task.doubt(self.draws(m), self.weights)}, features)[""]

    def output(self, features: Sequence[HeadFeatures], whole: bool = False) -> Tensor:
        """Return a batch's rows of `forward`."""
        return self._joined(lambda m: {"": self.task.output(self.draws(m), self.weights)}, features, False, whole)[""]

    def _signals(self, moments: Moments, raw: Draws, fields: Fields) -> Fields:
        wide = fields if self._same else self.task.summarise(self._wide(raw), self.weights)
        learnt = zip(self.gaussians.signal_names, mix(moments.signals, self.weights).unbind(-1), strict=True)
        labels = {"labels": fields["labels"]} if self.task.groups(self.gaussians.outputs) > 1 else {}
        return {EPISTEMIC: self.task.log_epistemic(wide), **dict(learnt), **labels}

    def _joined(
        self,
        function: Callable[[Moments], Fields],
        features: Sequence[HeadFeatures],
        with_signals: bool = False,
        whole: bool = False,
    ) -> Fields:
        gaussians, rows = self.gaussians, features[0].mean.shape[0]
        features = [found.blank() if idle else found for found, idle in zip(features, self._idle, strict=True)]
        with without_autocast(gaussians.like.device):
            if whole or rows <= gaussians.draw_rows:
                return function(gaussians.moments(features, ALL, with_signals))
            blocks = (gaussians.moments(features, some, with_signals) for some in chunks(rows, gaussians.chunk_rows))
            return joined(
                function(block.select(some))
                for block in blocks
                for some in chunks(block.mean.shape[1], gaussians.draw_rows)
            )


def _blanked(values: Tensor, rows: Tensor) -> Tensor:
    """Put NaN, or −100 among labels, in those rows of (B,) or (B, K) `values` that the mask `rows` marks."""
    blank = torch.nan if values.is_floating_point() else IGNORED
    return values.masked_fill(rows if values.ndim == 1 else rows[:, None], blank)
