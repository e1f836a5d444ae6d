"""The weighted and calibrated mixture of the members' Gaussians."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..base.buffers import joined
from ..base.features import HeadFeatures
from ..base.precision import widest, without_autocast
from ..base.rows import ALL, chunks
from ..novelty import EPISTEMIC, Novelty, NoveltyScorer
from ..tasks import Draws, Noise
from ..tasks.draws import mix
from .gaussians import Gaussians, Moments
from .scaling import Scaling


@dataclass(frozen=True)
class Calibration:
    """How the posteriors are used. The defaults leave them as fitted."""

    noise: Noise | None
    plain_noise: Noise | None
    """The noise that the plain ensemble would need, for a fair comparison with it."""
    prior_factor: float = 1.0
    """Multiplies each prior precision that the evidence chose."""
    scaling: Scaling = field(default_factory=Scaling)
    novelty: Novelty | None = None
    nll_slack: float | None = None


class Mixture:
    """An ensemble's predictive, ready to run on one device."""

    def __init__(self, gaussians: Gaussians, weights: Tensor, calibration: Calibration) -> None:
        self.gaussians, self.task, self.calibration, like = gaussians, gaussians.task, calibration, gaussians.like
        self.weights, self._idle = weights.to(widest(like.device)).to(like.device), (weights == 0).tolist()
        self.noise, self.plain_noise = (
            noise and replace(noise, level=noise.level.to(like.dtype).to(like.device))
            for noise in (calibration.noise, calibration.plain_noise)
        )
        self._novelty = NoveltyScorer(calibration.novelty, like) if calibration.novelty else None

    def draws(self, moments: Moments) -> Draws:
        """Apply the integration points and the calibration."""
        draws = self.calibration.scaling(self.gaussians.draws(moments))
        return draws if self.noise is None else self.noise(draws)

    def signals(self, moments: Moments, fields: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each novelty signal's (B,) values."""
        learnt = zip(self.gaussians.scorers, mix(moments.signals, self.weights).unbind(-1), strict=True)
        return {EPISTEMIC: self.task.log_epistemic(fields), **dict(learnt)}

    def summarise(self, moments: Moments, draws: Draws) -> dict[str, Tensor]:
        """Return the fields of a `Prediction` for rows with these moments and their `draws`."""
        fields = self.task.summarise(draws, self.weights)
        return fields if self._novelty is None else fields | self._novelty(self.signals(moments, fields))

    def fields(self, features: Sequence[HeadFeatures], whole: bool = False) -> dict[str, Tensor]:
        """Return the fields of a batch's `Prediction`, one row a position. A traced graph takes the batch `whole`."""
        return self._joined(lambda m: self.summarise(m, self.draws(m)), features, self._novelty is not None, whole)

    def output(self, features: Sequence[HeadFeatures], whole: bool = False) -> Tensor:
        """Return a batch's rows of `forward`."""
        return self._joined(lambda m: {"": self.task.output(self.draws(m), self.weights)}, features, False, whole)[""]

    def _joined(
        self,
        function: Callable[[Moments], dict[str, Tensor]],
        features: Sequence[HeadFeatures],
        with_signals: bool,
        whole: bool,
    ) -> dict[str, Tensor]:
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
