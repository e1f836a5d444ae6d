"""Cached embeddings of a pretrained backbone, and the linear probe on them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import nn

from ..datasets import Store
from ..networks import DEVICE, cached
from .case import Case, kept, outputs


def embedded(store: Store, rows: Case, backbone: Callable[[], nn.Module]) -> Case:
    """Return a case's rows as the backbone's embeddings, without models."""

    def compute() -> dict[str, torch.Tensor]:
        model = backbone().to(DEVICE)
        return {name: outputs(model, x) for name, x in rows.inputs().items()}

    return rows.on(kept(store.cache / "suite" / "embeddings" / f"{rows.name}.pt", compute), [])


def probed(store: Store, name: str, rows: Case) -> Case:
    """Return the embedded rows with a logistic regression, its penalty chosen on a fifth of the training rows."""
    x, y = (column.numpy() for column in rows.train)
    x, centre = x - x.mean(0), x.mean(0)

    def fit(strength: float, count: int) -> LogisticRegression:
        return LogisticRegression(C=strength / float(x.var(0).sum()), max_iter=2000).fit(x[:count], y[:count])

    def train(layer: nn.Module) -> None:
        cut = len(x) * 4 // 5
        losses = {
            strength: log_loss(y[cut:], fit(strength, cut).predict_proba(x[cut:]), labels=range(y.max() + 1))
            for strength in (1, 10, 100, 1000)
        }
        best = fit(min(losses, key=losses.__getitem__), len(x))
        bias = best.intercept_ - best.coef_ @ centre
        layer.load_state_dict({"0.weight": torch.tensor(best.coef_), "0.bias": torch.tensor(bias)})

    make = partial(nn.Sequential, nn.Linear(x.shape[1], int(y.max()) + 1))
    return rows.on(rows.inputs(), [cached(store.cache / "suite" / "networks" / f"{name}.pt", 0, make, train)], name)
