"""What a user would write without pe_wrap: the plain ensemble, and laplace-torch looped over the members."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from laplace import Laplace
from torch import Tensor, nn

from .networks import DEVICE
from .reporting import seconds


class Batches:
    """Slices of tensors, as a loader. A DataLoader's own cost would be added to every method and flatter the ratios."""

    def __init__(self, x: Tensor, y: Tensor, size: int = 256) -> None:
        self.dataset, self._y, self._size = x, y, size

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.dataset.split(self._size), self._y.split(self._size), strict=True)

    def __len__(self) -> int:
        return -(-len(self.dataset) // self._size)


class PlainEnsemble(nn.Module):
    """The mean of the members' probabilities."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [model(x) for model in self.models]
        return torch.stack([getattr(output, "logits", output) for output in outputs]).softmax(-1).mean(0)

    @torch.no_grad()
    def run(self, x: Tensor, size: int = 256) -> Tensor:
        """Predict in batches, without gradients."""
        return self(x.to(DEVICE)) if len(x) <= size else torch.cat([self(part.to(DEVICE)) for part in x.split(size)])


def fit_beside_plain(fit: Callable[[Any], object], plain: PlainEnsemble, data: Batches) -> tuple[float, float]:
    """Return the seconds of `fit` and of the plain pass. They take turns on each batch, so a slow spell hits both."""
    turns: list[float] = []

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for x, y in data:
            turns.append(seconds(partial(plain.run, x)))
            yield x, y

    return seconds(partial(fit, batches())) - sum(turns), sum(turns)


def fit_laplace(models: Sequence[nn.Module], data: Batches, structure: str = "kron") -> list[Any]:
    """Fit and tune a last-layer posterior for each model, with laplace-torch's defaults."""
    posteriors = [Laplace(model, "classification", "last_layer", structure) for model in models]
    for posterior in posteriors:
        posterior.fit(data)
        posterior.optimize_prior_precision(pred_type="glm", method="marglik")
    return posteriors


def predict_laplace(posteriors: Sequence[Any], x: Tensor, kind: str = "glm") -> Tensor:
    """Average laplace-torch's default predictive ("glm"), or its sampled one at 40 draws ("nn")."""
    options = {} if kind == "glm" else {"link_approx": "mc", "n_samples": 40}
    return torch.stack([posterior(x.to(DEVICE), pred_type=kind, **options) for posterior in posteriors]).mean(0)
