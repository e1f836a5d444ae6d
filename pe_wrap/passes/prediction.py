"""The record that `predict` returns."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base import checks
from ..base.fields import Fields
from ..base.memory import CHUNK_ENTRIES, concatenated
from ..base.rows import IGNORED, Layout, Rows, chunks
from ..base.settings import with_float64
from ..compat import results
from ..data.targets import TargetForm
from ..laplace import LIKELIHOODS, Draws
from ..laplace.gaussian import NO_NOISE, quantile_levels, quantiles
from ..ood.examples import MIN_EXAMPLES


@dataclass(frozen=True, repr=False, eq=False)
class Prediction:
    """Detached tensors whose shapes depend on the task only. B is the batch, C the classes and K the outputs.

    A per-token or per-pixel model gets a result for each position, arranged as its own output is. A regression model
    that returns (B,) gets (B,) in place of (B, 1).
    """

    _fields: Fields
    _task: str
    _weights: Tensor
    _axis: int | None
    _df: int = 0
    _arranged: int = 0
    _batch_axis: int = 0
    _index: Any = None
    _origin: tuple[float, ...] | None = None
    _target_form: tuple[Any, ...] = ()
    _signal_names: tuple[str, ...] = ()
    _warp: Tensor | None = None
    _has_quantiles: bool = True

    @property
    def probs(self) -> Tensor:
        """(B, C): the class probabilities. A binary model has two columns. Not for regression."""
        return self._field("probs")

    @property
    def labels(self) -> Tensor:
        """(B,): the likeliest class. For multilabel, (B, C) of 0 and 1. It is negative where `probs` is NaN."""
        return self._field("labels")

    @property
    def mean(self) -> Tensor:
        """(B, K): the predicted values. Only for regression."""
        return self._field("mean")

    @property
    def std(self) -> Tensor:
        """(B, K): the standard deviation of a target around `mean`, noise included. Only for regression."""
        if self._fields.mean is None:
            raise AttributeError(f"A {self._task} prediction has no std. Read total.")
        return self.total.sqrt()

    @property
    def total(self) -> Tensor:
        """`aleatoric + epistemic`: (B,) in nats, (B, C) for multilabel, and (B, K) variances for regression."""
        return self._field("total")

    @property
    def aleatoric(self) -> Tensor:
        """The part of `total` that is noise in the data, which more training rows would not remove."""
        return self._field("aleatoric")

    @property
    def epistemic(self) -> Tensor:
        """The part of `total` that comes from not knowing the weights."""
        return self._field("epistemic")

    @property
    def novelty(self) -> Tensor:
        """(B,): the share of held-out rows that looked less unusual.

        `novelty > 0.95` flags 5% of ordinary rows, and every row with an unexpected NaN.
        """
        return self._field("novelty")

    @property
    def novelty_score(self) -> Tensor:
        """(B,): orders rows as `novelty` does, and keeps growing where that has reached 1."""
        return self._field("novelty_score")

    @property
    def example_novelty(self) -> Tensor:
        """(B,): one rank for each sentence, image or series among held-out ones. For whole rows it is `novelty`."""
        if self.novelty.ndim == 1:
            return self.novelty
        if self._fields.example_novelty is None:
            raise RuntimeError(
                f"example_novelty is a rank among held-out examples. Call calibrate on at least {MIN_EXAMPLES} whole "
                "sentences, images or series, with the batch as the first axis of the output."
            )
        return self._fields.example_novelty

    @property
    def signals(self) -> dict[str, Tensor]:
        """Why a row is novel: each signal's own rank among the held-out rows, by name, in the shape of `novelty`."""
        self._field("novelty")
        return dict(zip(self._signal_names, self._fields.signals.movedim(-1, 0).contiguous(), strict=True))

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the central interval (low, high) that holds the target with probability `level`.

        Both are `quantile`s. Only for regression.
        """
        low, high = self._quantiles(central(level))
        return low, high

    def quantile(self, q: float) -> Tensor:
        """Return (B, K): the value that the target stays below with probability `q`. Only for regression.

        It includes the noise, and follows any skew of the held-out errors.
        """
        return self._quantiles([_share("q", q)])[0]

    def log_prob(self, targets: Any) -> Tensor:
        """Return the log-probability of the targets: one value a row or position, summed over outputs.

        It is 0 for padding and where a target is missing or ignored, so its sum over positions is the log-probability
        of a whole answer. A regression gives a log-density. Probabilities under 1e-38 count as that.

        Args:
            targets: In any form that the held-out rows' targets may have. A causal language model's are its input
                tokens, and a position's value is that of the token after it.
        """
        task, labels = LIKELIHOODS[self._task], self._fields.labels
        if labels is None and self._fields.member_variances is None:
            raise ValueError(NO_NOISE)
        given = TargetForm(*self._target_form).read(targets, self._index, labels)
        main = self._main
        axes = main.ndim - max(self._arranged, 1)
        layout = Layout(tuple(main.shape[:axes]), self._axis, tuple(main.shape[axes:]) if self._arranged else ())
        outputs = 1 if self._task == "binary" else main.shape[axes:].numel()
        try:
            values, ignored = task.read_targets(given, layout, outputs, False)
        except ValueError as error:
            raise ValueError(f"In log_prob, {error}.") from None

        def as_rows(field: Tensor) -> Tensor:
            own = field.movedim(self._axis or -1, -1)
            return own.reshape(len(values), own.shape[axes:].numel())

        own = self._fields
        needed = Fields(own.probs, noes=own.noes, member_means=own.member_means, member_variances=own.member_variances)
        flat = needed.map(as_rows)
        parts = chunks(len(values), max(1, CHUNK_ENTRIES // outputs))
        logs = concatenated(self._log_probs(flat, values, rows) for rows in parts)
        ignored = ignored.to(logs.device)
        if labels is not None:
            ignored = ignored | (labels.reshape(-1) if labels.ndim == axes else as_rows(labels)[:, 0]).eq(IGNORED)
        return logs.masked_fill(ignored, 0).view(layout.positions)

    def to_dict(self) -> dict[str, Tensor]:
        """Return the fields that this prediction has, by name. `signals` and `std` are left out."""
        return self._fields.public(self._axis)

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each example, or for each real position of one.

        A field with several values has the columns `probs_0`, `probs_1` and so on. Each signal has a column too.
        The examples keep the index of the DataFrame or Series that they came in.
        """
        if importlib.util.find_spec("pandas") is None:
            raise ImportError('to_frame needs pandas. Install the extra: pip install ".[frames]"')
        import pandas as pd

        fields, main = self.to_dict(), self._main
        if "novelty" in fields:
            fields |= {f"signal_{name}": ranks for name, ranks in self.signals.items()}
        if {"mean", "total"} <= fields.keys():
            fields["std"] = self.std
        positions = main.shape[: main.ndim - max(self._arranged, 1)]
        columns: dict[str, Any] = {}
        for name, value in fields.items():
            value = (
                value.view(-1, *[1] * (len(positions) - 1)).expand(positions) if name == "example_novelty" else value
            )
            value = value if value.ndim == len(positions) else value.movedim(self._axis or -1, -1)
            table = value.reshape(positions.numel(), value.shape[len(positions) :].numel()).cpu().numpy()
            columns |= {name if table.shape[1] == 1 else f"{name}_{k}": table[:, k] for k in range(table.shape[1])}
        if len(positions) == 1:
            return pd.DataFrame(columns, self._index)
        names = ["example" if k == self._batch_axis else f"axis_{k}" for k in range(len(positions))]
        levels: list[Any] = list(map(range, positions))
        if self._index is not None:
            levels[self._batch_axis] = self._index.to_flat_index()
        frame = pd.DataFrame(columns, pd.MultiIndex.from_product(levels, names=names))
        return frame[~main.reshape(len(frame), -1)[:, 0].isnan().cpu().numpy()]

    def __len__(self) -> int:
        return self._fields.epistemic.shape[self._batch_axis]

    def __getitem__(self, rows: Any) -> Prediction:
        """Keep some examples, chosen by a number, a slice, indices or a mask. The batch axis stays."""
        if not isinstance(rows, slice):
            rows = rows.cpu() if isinstance(rows, Tensor) else torch.tensor(np.array(rows))
            if rows.ndim > 1:
                raise IndexError(
                    "A prediction is indexed by its examples alone. For positions, index one of its fields."
                )
            rows = torch.arange(len(self))[rows if rows.numel() else rows.long()].reshape(-1)
        index = (slice(None), rows) if self._batch_axis else rows
        kept = None if self._index is None else self._index[rows if isinstance(rows, slice) else rows.numpy()]
        fields = self._fields.map(lambda value: value[index])
        inputs = Fields(columns=fields.columns).map(Tensor.clone)  # A view would keep the other examples' too.
        return replace(self, _fields=fields.merged(inputs), _index=kept)

    def __repr__(self) -> str:
        shapes = (f"{name}={tuple(value.shape)}" for name, value in self.to_dict().items())
        return f"Prediction({', '.join(shapes)})"

    def __getstate__(self) -> dict[str, Any]:
        """Use plain containers, so that a pickle names no internal class. It holds no inputs."""
        fields = self._fields.map(Tensor.clone).present()  # A view would be pickled with all that it is a view of.
        return vars(self) | {"_fields": {name: value for name, value in fields.items() if name != "columns"}}

    def __deepcopy__(self, memo: dict[int, Any]) -> Prediction:
        return replace(self, _fields=self._fields.map(Tensor.clone))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        stored = results.prediction(stored)
        vars(self).update(stored, _fields=Fields(**stored["_fields"]))

    @property
    def _main(self) -> Tensor:
        """`probs` or `mean`, with the outputs last."""
        return (self._fields.mean if self._fields.probs is None else self._fields.probs).movedim(self._axis or -1, -1)

    def _quantiles(self, levels: list[float]) -> list[Tensor]:
        own, axis, members = self._fields, self._axis or -1, len(self._weights)
        if own.mean is None:
            raise ValueError(f"interval() and quantile() are for regression, and this is a {self._task} prediction.")
        if own.member_variances is None:
            raise ValueError(NO_NOISE)
        if not self._has_quantiles:
            raise ValueError(
                "The noise is that of the training rows, whose errors are mostly too small for an interval. Call "
                'calibrate on held-out rows with targets, or pass prior_precision="evidence" to accept it.'
            )
        main, work = self._main, with_float64(own.mean.device)
        outputs = main.shape[main.ndim - max(self._arranged, 1) :].numel()
        wanted, weights = quantile_levels(levels, outputs, self._warp).to(work), self._weights.to(work)
        parts = (
            each.movedim(axis, -1).reshape(-1, outputs, members).split(2**15 // outputs + 1)
            for each in (own.member_means, own.member_variances)
        )
        found = [
            quantiles(means.to(work).double(), variances.to(work).double(), weights, self._df, wanted)
            for means, variances in zip(*parts, strict=True)
        ]
        shape = self.mean.movedim(axis, -1).shape
        return [each.to(main.dtype).to(main.device).view(shape).movedim(-1, axis) for each in torch.cat(found, dim=1)]

    def _log_probs(self, flat: Fields, targets: Tensor, rows: Rows) -> Tensor:
        own, targets = flat.map(lambda values: values[rows]), targets[rows].to(self.epistemic)
        if own.probs is None:
            shape = (*targets.shape, len(self._weights))
            means, variances = (each.reshape(shape).movedim(-1, 0) for each in (own.member_means, own.member_variances))
            draws = Draws(means, torch.zeros_like(means)[..., None], variances, df=self._df, warp=self._warp)
            return -LIKELIHOODS[self._task].nll(draws, self._weights.to(means), targets).sum(1)
        probs = own.probs if own.noes is None else torch.cat([own.noes, own.probs], dim=1)
        if self._task != "classification":
            targets = torch.cat([1 - targets, targets], dim=1).nan_to_num()
        return (targets * probs.clamp(min=1e-38).log()).sum(1)

    def _field(self, name: str) -> Tensor:
        if (value := self.to_dict().get(name)) is not None:
            return value
        if name.startswith("novelty"):
            raise RuntimeError(
                f"{name} is a rank among held-out rows, and this ensemble has seen none. Pass val_data to "
                "from_models, or call calibrate(val_data)."
            )
        if name in ("total", "aleatoric"):
            raise RuntimeError(NO_NOISE)
        instead = "probs" if self._fields.mean is None else "mean"
        raise AttributeError(f"A {self._task} prediction has no {name}. Read {instead}.")


def central(level: float) -> list[float]:
    """Return the levels of the ends of an interval."""
    return [(1 + side * _share("level", level)) / 2 for side in (-1, 1)]


def _share(name: str, value: float) -> float:
    if checks.number(name, value, 0, 1) in (0, 1):
        raise ValueError(f"{name} must lie strictly between 0 and 1; got {value}.")
    return float(value)
