"""The error that the fixed integration points leave in `epistemic`."""

from __future__ import annotations

from torch import Tensor, nn

from .datasets import Store
from .networks import SMALL, plain_members
from .reporting import table
from .scale import clustered, wrap


def run(store: Store) -> None:
    """Compare the default points with 8,192 on fresh rows, at the evidence's prior."""
    mnist = store.images("mnist")
    cnns = plain_members(store.cache / "small" / "mnist", SMALL, *mnist.train, seed=0)
    rows = [["MNIST, 10", *(_error(models, mnist.train, mnist.test[0][:1000]) for models in (cnns[:1], cnns))]]
    for classes in (10, 100, 1000):
        heads, x, y = clustered(classes, 20 * classes + 2000, members=5)
        rows.append([f"{classes:,}", *(_error(models, (x[64:], y[64:]), x[:64]) for models in (heads[:1], heads))])
    table("Mean absolute error of the epistemic term (and its bias)", ["classes", "one member", "five members"], rows)


def _error(models: list[nn.Module], train: tuple[Tensor, Tensor], x: Tensor) -> str:
    few, many = (
        wrap(models, train, draws_per_member=n, prior_precision="evidence").predict(x).epistemic for n in (None, 8192)
    )
    return f"{(few - many).abs().mean() / many.mean():.1%} ({few.mean() / many.mean() - 1:+.1%})"
