"""From the members' features to a prediction: the weighted and calibrated mixture of their Gaussians."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..base.memory import RowBuffer, concatenated, joined
from ..base.precision import widest
from ..base.rows import IGNORED, Rows, chunks, take
from ..base.table import MemberFeatures
from ..novelty.ranks import Ranker, peaks
from ..tasks import Draws
from ..tasks.base import Fields
from ..tasks.draws import mix
from ..tasks.vocabulary import Vocabulary
from .gaussians import Gaussians, Moments, Result, Use
from .scaling import Calibration, Scaler


class Readout(nn.Module):
    """An ensemble's predictive, ready to run on one device. It is all that follows the models, in every call."""

    weights: Tensor
    """(N,), in float64 if the device has it."""

    def __init__(self, gaussians: Gaussians, weights: Tensor, calibration: Calibration) -> None:
        super().__init__()
        self.gaussians, self.task, self.calibration, like = gaussians, gaussians.task, calibration, gaussians.like
        self.register_buffer("weights", weights.to(widest(like.device)).to(like.device), persistent=False)
        self._noise = calibration.noise and calibration.noise.to(like)
        self._ranker = Ranker(calibration.novelty, like) if calibration.novelty else None
        scaling, wide = calibration.scaling, calibration.wide
        self._widened = bool(scaling.pooling) or (scaling.spread, scaling.temperature) != (
            wide.spread,
            wide.temperature,
        )
        self._scaling, self._both = Scaler([scaling], like), Scaler([scaling, wide], like)

    def forward(self, features: Sequence[MemberFeatures]) -> Fields:
        """Return the fields of a batch's `Prediction`, arranged as its output is."""
        first, ranker, signals, gaps = features[0], self._ranker, RowBuffer(axis=1), self.gaps(features)

        reference, gists = self.calibration.reference, RowBuffer()

        def summarised(rows: Rows, moments: Moments) -> Fields:
            if reference:
                gists.add(moments.gist(self.task, self.weights))
            if ranker and ranker.ranks_examples and moments.signals is not None:
                signals.add(moments.signals)
            return self.summarise(moments, None if gaps is None else take(gaps, rows))

        fields = joined(self.each_chunk(summarised, features, signals=ranker is not None), room=first.logits.shape[0])
        arranged = Fields()
        if ranker and ranker.ranks_examples:
            highest, lengths = peaks(first.layout.by_example(signals.result(), axis=1), first.real)
            unknown = first.layout.by_example(fields["novelty"]).isnan().any(1)
            arranged["_peaks"] = mix(highest, self.weights)
            arranged["example_novelty"] = _blanked(ranker.of_examples(arranged["_peaks"], lengths), unknown)
        if first.masked and first.real is not None:
            padded = ~first.real.to(self.weights.device)
            fields = {name: _blanked(value, padded) for name, value in fields.items()}
        arranged = {name: first.layout.restore(value) for name, value in fields.items()} | arranged
        if reference:
            own = (
                gists.result() if first.real is None else _blanked(gists.result(), ~first.real.to(self.weights.device))
            )
            arranged["_gist"] = own if len(first.layout.positions) == 1 else own.unflatten(0, first.layout.positions)
            if reference.table and first.table is not None and first.table.shape[1:] == reference.table.mean.shape:
                arranged["_columns"] = first.table
        return arranged

    def gaps(self, features: Sequence[MemberFeatures]) -> Tensor | None:
        """Return (rows,): those whose novelty is unknown because their input holds NaN.

        They are the rows that the NaN reached. If the models filled it and no held-out row had a gap, they are all of
        that example's.
        """
        layout, missing, device = features[0].layout, features[0].missing, self.weights.device
        if missing is None or self._ranker is None:
            return None
        if len(layout.positions) == 1 and not self._ranker.has_gaps:
            return missing.to(device)
        reached = layout.by_example(torch.stack([found.logits[:, 0].to(device) for found in features]).isnan().any(0))
        reached = reached if self._ranker.has_gaps else reached | ~reached.any(1, keepdim=True)
        return (reached & missing.to(device)[:, None]).flatten()

    def output(self, features: Sequence[MemberFeatures]) -> Tensor:
        """Return what the ensemble's own `forward` gives for a batch."""
        parts = self.each_chunk(lambda _, moments: self.task.output(self.draws(moments), self.weights), features)
        return features[0].layout.restore(concatenated(parts))

    def summary(self, features: Sequence[MemberFeatures]) -> Fields:
        """Return the fields other than novelty's, with one row a position."""
        return joined(self.each_chunk(lambda _, moments: self.summarise(moments), features))

    def answering(
        self, features: Sequence[MemberFeatures], rows: Tensor
    ) -> Iterator[tuple["Readout", Sequence[MemberFeatures], Tensor]]:
        """Share out a batch's `rows` among the readouts whose moments answer them, each with the features it reads."""
        yield self, features, rows

    def each_chunk(
        self, use: Use[Result], features: Sequence[MemberFeatures], rows: Tensor | None = None, signals: bool = False
    ) -> Iterator[Result]:
        """Apply `use` to these `rows` of a batch, or all, as many at a time as can be summarised."""
        points = self.gaussians.points * (2 if signals and self._widened else 1)
        return self.gaussians.each_chunk(use, features, rows, signals, points)

    def chunks_of(self, moments: Moments) -> Iterator[tuple[Rows, Moments]]:
        """Split moments that were kept likewise."""
        size = self.gaussians.rows_for(2 * self.gaussians.points)
        return ((rows, moments.select(rows)) for rows in chunks(moments.mean.shape[1], size))

    def draws(self, moments: Moments, with_wide: bool = False) -> Draws:
        """Apply the integration points and the calibration. `with_wide` adds an axis for novelty's scaling."""
        draws = (self._both if with_wide else self._scaling)(self.gaussians.draws(moments))
        return draws if self._noise is None else self._noise(draws, moments.setting(self.weights))

    def summarise(self, moments: Moments, gaps: Tensor | None = None) -> Fields:
        """Return the fields of a `Prediction` for these rows. Those of novelty need the moments' signals."""
        if self._ranker is None or moments.signals is None:
            return self.task.summarise(self.draws(moments), self.weights)
        fields, signals = self.with_signals(moments)
        return fields | self._ranker(signals, fields.get("labels"), gaps)

    def with_signals(self, moments: Moments) -> tuple[Fields, Tensor]:
        """Return the fields other than novelty's, and the (B, K) values of novelty's signals."""
        assert moments.signals is not None
        if isinstance(self.task, Vocabulary):  # Only the spread is widened, which spares a pass over all classes.
            fields, lumped = self.task.with_lumped(self.draws(moments), self.weights)
            wide = lumped._replace(factor=self.calibration.wide.spread / self.calibration.wide.temperature)
            epistemic = self.task.log_epistemic(self.task.summarise(wide, self.weights))
        elif self._widened:
            both = self.task.summarise(self.draws(moments, with_wide=True), self.weights)
            fields, epistemic = {name: value[0] for name, value in both.items()}, self.task.log_epistemic(both)[1]
        else:
            fields = self.task.summarise(self.draws(moments), self.weights)
            epistemic = self.task.log_epistemic(fields)
        return fields, torch.cat([epistemic.unsqueeze(1), mix(moments.signals, self.weights)], dim=1)


def _blanked(values: Tensor, rows: Tensor) -> Tensor:
    """Write NaN, or −100 among labels, into those rows of (B,) or (B, K) `values` that the mask `rows` marks."""
    blank = torch.nan if values.is_floating_point() else IGNORED
    return values.masked_fill_(rows if values.ndim == 1 else rows[:, None], blank)
