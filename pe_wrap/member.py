"""The public view of one member."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

from .engine import Engine
from .fitting.accumulator import prior_mean
from .posterior import laplace_torch
from .tasks import TASKS


class Member:
    """One of `ProbabilisticEnsemble.members`: a model and the posterior over its head."""

    def __init__(self, engine: Engine, index: int) -> None:
        self._engine, self._index = engine, index

    @property
    def model(self) -> nn.Module:
        """The model that was passed in, not a copy."""
        return self._engine.backbones[self._index].given

    @property
    def head_name(self) -> str:
        """The name of the layer that has the posterior, inside any DataParallel or `torch.compile` wrapper."""
        return self._engine.fitted.members[self._index].head.layer.name

    @property
    def prior_precision(self) -> float:
        """δ, as it was given or as the evidence chose it. Calibration does not change it."""
        return self._engine.fitted.members[self._index].prior_precision

    def to_laplace(self) -> Any:
        """Return this member's posterior, without calibration, as a fitted laplace-torch object in float64.

        Its model is a linear layer whose weight is the head's with the bias as a last column. Call it on
        `pe.features(x)[i]`, which has the matching column.
        """
        engine, fit = self._engine, self._engine.fitted
        backbone, member = engine.backbones[self._index], fit.members[self._index]
        if member.head.shifted or member.head.scale is not None:
            warnings.warn(
                f"{backbone.label} shifts or rescales its outputs after the head. The posterior accounts for that, "
                "but laplace-torch's predictions describe the head's own output.",
                stacklevel=2,
            )
        with engine.reading():
            return laplace_torch.fitted(
                TASKS[fit.task],
                engine.shared.structure,
                member.curvature,
                theta=member.head.theta(backbone.model),
                prior_mean=prior_mean(backbone, member.head, engine.own[self._index]),
                prior_precision=member.prior_precision,
                noise=fit.noise,
                loss=member.loss,
                rows=member.rows,
            )

    def __repr__(self) -> str:
        name = type(self._engine.backbones[self._index].model).__name__
        if self._engine.fit is None:
            return f"Member({name})"
        member = self._engine.fit.members[self._index]
        return (
            f"Member({name}, head={self.head_name!r} {member.width - (member.head.layer.bias is not None)}→"
            f"{member.head.outputs}, prior_precision={self.prior_precision:.3g})"
        )
