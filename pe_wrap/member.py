"""The public view of one member."""

from typing import Any

from torch import nn

from .base.checks import warn
from .base.settings import computing
from .extract.borrowing import unwrap
from .extract.models import Models
from .io import storage
from .laplace import laplace_torch
from .passes.accumulator import prior_mean
from .passes.state import State


class Member:
    """One of `ProbabilisticEnsemble.members`: a model and the posterior over its head."""

    def __init__(self, models: Models, state: State, index: int) -> None:
        self._models, self._state, self._index, self._member = models, state, index, state.members[index]

    @property
    def model(self) -> nn.Module:
        """The model that was passed in, not a copy."""
        return self._models.sources[self._member.source].given

    @property
    def head_name(self) -> str:
        """The name of the layer, or layers, with the posterior, inside any DataParallel or `torch.compile` wrapper."""
        return self._member.fitted.head.name

    @property
    def prior_precision(self) -> float:
        """δ, as it was given or as the evidence chose it. Calibration does not change it."""
        return self._member.fitted.component.prior_precision

    def to_laplace(self) -> Any:
        """Return this member's posterior, without calibration, as a fitted laplace-torch object in float64.

        Its model is a linear layer whose weight is the head's, as adapted, with the bias as a last column. Call it on
        `pe.features(x)[i]`, which has the matching column.
        """
        member, fit = self._member, self._state.fitted
        fitted, source = member.fitted, self._models.sources[member.source]
        change, scale = fitted.component.change, fitted.component.scale
        if fitted.head.shifted or fitted.head.scale is not None:
            warn(
                f"{source.label} shifts or rescales its outputs after the head. The posterior accounts for that, "
                "but laplace-torch's predictions describe the head's own output."
            )
        with computing(), self._models.running(self._state.spec):
            trained = laplace_torch.TrainedHead(
                likelihood=fit.likelihood,
                theta=fitted.head.theta(source.model) + (0 if change is None else change / scale[:, None]),
                prior_mean=prior_mean(source, fitted.head, member.options),
                rows=fitted.rows,
                loss=fitted.loss,
            )
            curvature, noise = fitted.component.curvature, fit.noise.level if fit.noise else None
            laplace = laplace_torch.fitted(trained, curvature.name, curvature.matrices(), noise)
        laplace.prior_precision = self.prior_precision
        return laplace

    def __repr__(self) -> str:
        name, fitted = type(unwrap(self.model)).__name__, self._member.learnt
        if fitted is None:
            return f"Member({name})"
        return (
            f"Member({name}, head={self.head_name!r} {fitted.component.width - fitted.head.has_bias}→"
            f"{fitted.head.outputs}, prior_precision={self.prior_precision:.3g}, "
            f"novelty_layers={[hook.layer for hook in fitted.head.hooks]})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"_packed": storage.pack(self._models, self._state), "_index": self._index}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        Member.__init__(self, *storage.restored(attributes), attributes["_index"])
