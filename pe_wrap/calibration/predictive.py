"""From a table of features to a prediction: the weighted and calibrated mixture."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..base.fields import Fields
from ..base.memory import RowBuffer, concatenated
from ..base.rows import IGNORED, Rows, chunks, take
from ..base.settings import widest, without_autocast
from ..base.table import FeatureTable
from ..laplace.likelihood import Draws, RowDoubt, mix
from ..laplace.mixture import Mixture, Moments
from ..ood.detector import Ranker
from ..ood.distance import Excess
from ..ood.examples import peaks
from .records import Calibration, Scaler


class Predictive(nn.Module):
    """An ensemble's predictive, ready to run on one device. It is all that follows the models, in every call."""

    weights: Tensor
    """(N,), in float64 if the device has it."""

    def __init__(self, mixture: Mixture, weights: Tensor, calibration: Calibration) -> None:
        super().__init__()
        self.mixture, self.likelihood, self.calibration = mixture, mixture.likelihood, calibration
        like, scaling, wide = mixture.like, calibration.scaling, calibration.wide
        self.register_buffer("weights", weights.to(widest(like.device)).to(like.device), persistent=False)
        self._noise = calibration.noise and calibration.noise.to(like)
        self._ranker = Ranker(calibration.detector, like) if calibration.detector else None
        is_wider = (scaling.spread, scaling.temperature) != (wide.spread, wide.temperature)
        self._twice = self.likelihood.dense and (is_wider or bool(scaling.pooling))
        """Whether the epistemic signal needs the draws under a second scaling."""
        self._excess = None
        if doubt := calibration.doubt:
            self._excess, self._slope = Excess(doubt.curves, mixture.signals, like), doubt.slope
            shares = (
                torch.cat([1 - doubt.shares, doubt.shares]) if self.likelihood.name == "multilabel" else doubt.shares
            )
            self._shares = shares.to(like.dtype).to(like.device)
        self._scaling, self._both = Scaler([scaling], like), Scaler([scaling, wide], like)

    def forward(self, table: FeatureTable) -> Fields:
        """Return the fields of a table's `Prediction`, arranged as the models' output is."""
        with without_autocast(self.mixture.like.device):
            signals = RowBuffer(axis=1)
            fields = Fields.joined(self._parts(table, signals), room=table.size)
            if table.has_positions or table.layout.arranged or table.members[0].real is not None:
                fields = self._arranged(table, fields, signals)
        if table.columns is not None and table.columns.shape[1] == self.calibration.columns:
            return fields._replace(columns=table.columns)
        return fields

    def _parts(self, table: FeatureTable, signals: RowBuffer) -> Iterator[Fields]:
        """Yield the fields of a few rows at a time, and keep the members' signals if examples are ranked."""
        ranker, gaps = self._ranker, self.gaps(table)
        for rows, moments in self.chunks(table, signals=ranker is not None):
            fields = self.summarise(moments, None if gaps is None else take(gaps, rows))
            if ranker and ranker.ranks_examples and moments.signals is not None:
                signals.add(moments.signals)
            yield fields._replace(logit_summary=self.logit_summary(moments)) if ranker else fields

    def _arranged(self, table: FeatureTable, fields: Fields, signals: RowBuffer) -> Fields:
        """Rank whole examples, blank the padding, and give the rows their positions back."""
        layout, first, ranker, examples = table.layout, table.members[0], self._ranker, Fields()
        if ranker and ranker.ranks_examples:
            highest, lengths = peaks(layout.by_example(signals.result(), axis=1), first.real)
            mixed = mix(highest, self.weights)
            ranks = ranker.of_examples(mixed, lengths)
            if (gaps := self.gaps(table)) is not None:
                ranks = ranks.masked_fill(layout.by_example(gaps).any(1), 1)
            examples = Fields(example_novelty=ranks, peaks=mixed)
        if first.real is not None:
            padded = ~first.real.to(self.weights.device)
            hidden = fields if first.masked else Fields(logit_summary=fields.logit_summary)
            fields = fields.merged(hidden.map(lambda value: _blanked(value, padded)))
        # These two are not laid out by class, so their own axis stays last.
        others = Fields(signals=fields.signals, logit_summary=fields.logit_summary)
        by_class = fields._replace(**dict.fromkeys(others.present()))  # type: ignore[arg-type]
        others = others.map(lambda value: value.unflatten(0, layout.positions))
        return by_class.map(layout.restore).merged(others).merged(examples)

    def gaps(self, table: FeatureTable) -> Tensor | None:
        """Return (rows,): those whose novelty is 1 because their input holds NaN.

        They are the rows that the NaN reached. If the models filled it and held-out rows seldom had a gap, or
        none in that column, they are all of that example's.
        """
        if self._ranker is None or (missing := table.missing) is None:
            return None
        missing = missing.to(self.mixture.like.device)
        if not table.has_positions and not self._ranker.has_gaps:
            return missing
        outputs = torch.stack([member.logits[:, 0].to(missing.device) for member in table.members])
        reached = table.layout.by_example(outputs.isnan().any(0))
        reached = reached if self._ranker.has_gaps else reached | ~reached.any(1, keepdim=True)
        gaps, gapless = (reached & missing[:, None]).flatten(), self._ranker.gapless_columns
        if gapless is None or table.columns is None or table.columns.shape[1] != len(gapless):
            return gaps
        return gaps | (table.columns.to(gaps.device).isnan() & gapless).any(1)

    def output(self, table: FeatureTable) -> Tensor:
        """Return what the ensemble's own `forward` gives."""
        with without_autocast(self.mixture.like.device):
            parts = [
                self.likelihood.output(self.draws(moments), self.weights) for _, moments in self._for_answers(table)
            ]
        output = table.layout.restore(concatenated(parts))
        return output[..., 0] if table.layout.axis is None and not self.likelihood.discrete else output

    def summary(self, table: FeatureTable) -> Fields:
        """Return the fields other than novelty's, with one row a position."""
        return Fields.joined(self.summarised(self.draws(moments)) for _, moments in self._for_answers(table))

    def _for_answers(self, table: FeatureTable) -> Iterator[tuple[Rows, Moments]]:
        return self.chunks(table, signals=self._excess is not None)

    def answering(self, table: FeatureTable) -> Iterator[tuple["Predictive", FeatureTable, Tensor]]:
        """Share out the rows that count among the predictives that answer them, each with the table that it reads."""
        yield self, table, table.rows

    def chunks(
        self, table: FeatureTable, rows: Tensor | None = None, signals: bool = False
    ) -> Iterator[tuple[Rows, Moments]]:
        """Yield these `rows` of a table, or all, with their moments: as many at a time as can be summarised."""
        return self.mixture.chunks(table, rows, signals, self.mixture.points * (2 if signals and self._twice else 1))

    def split(self, moments: Moments) -> Iterator[tuple[Rows, Moments]]:
        """Split moments that were kept likewise."""
        size = self.mixture.rows_for(2 * self.mixture.points)
        return ((rows, moments.select(rows)) for rows in chunks(moments.mean.shape[1], size))

    def draws(self, moments: Moments) -> Draws:
        """Apply the integration points and the calibration, whose doubt needs the moments' signals."""
        doubt = (
            None if moments.signals is None or self._excess is None else self._doubt(mix(moments.signals, self.weights))
        )
        return self._scaled(self._scaling, moments)._replace(doubt=doubt)

    def _scaled(self, scaler: Scaler, moments: Moments) -> Draws:
        draws = scaler(self.mixture.draws(moments))
        return draws if self._noise is None else self._noise(draws, moments.noise_inputs(self.weights))

    def _doubt(self, signals: Tensor) -> RowDoubt | None:
        """Most rows have none, which saves work where a value can be read at no cost."""
        if self._excess is None:
            return None
        excess = self._excess(signals)
        if excess.is_cpu and not torch.compiler.is_compiling() and not excess.any():
            return None
        return RowDoubt(self._slope * excess[:, None], self._shares)

    def logit_summary(self, moments: Moments) -> Tensor:
        """Sum up the outputs before calibration."""
        return self.likelihood.logit_summary(moments.at(moments.mean), self.weights)

    def summarise(self, moments: Moments, gaps: Tensor | None = None) -> Fields:
        """Return the fields of a `Prediction` for these rows. Those of novelty need the moments' signals."""
        if self._ranker is None or moments.signals is None:
            return self.summarised(self.draws(moments))
        fields, signals = self.with_signals(moments)
        doubt = self._doubt(signals[:, 1:])
        fields = self._ranker(fields, signals, gaps)
        return fields if doubt is None else self.likelihood.doubted(fields, doubt)

    def summarised(self, draws: Draws) -> Fields:
        """Return the fields other than novelty's, from the result of `draws`."""
        fields = self.likelihood.summarise(draws, self.weights)
        return fields if draws.doubt is None else self.likelihood.doubted(fields, draws.doubt)

    def with_signals(self, moments: Moments) -> tuple[Fields, Tensor]:
        """Return the fields other than novelty's, without doubt, and the (B, K) values of novelty's signals."""
        assert moments.signals is not None
        weights, wide = self.weights, self.calibration.wide
        draws = self._scaled(self._both if self._twice else self._scaling, moments)
        fields, epistemic = self.likelihood.with_signal(draws, weights, wide.spread / wide.temperature)
        if self._twice:
            fields, epistemic = fields.map(lambda value: value[0]), epistemic[1]
        return fields, torch.cat([epistemic.unsqueeze(1), mix(moments.signals, weights)], dim=1)


def _blanked(values: Tensor, rows: Tensor) -> Tensor:
    """Write NaN, or −100 among labels, into those rows of (B,) or (B, K) `values` that the mask `rows` marks."""
    blank = torch.nan if values.is_floating_point() else IGNORED
    return values.masked_fill_(rows if values.ndim == 1 else rows[:, None], blank)
