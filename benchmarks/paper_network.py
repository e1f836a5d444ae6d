"""Wang and Ji's own MNIST network, for one seed and 15 epochs, through AUEL and refinement."""

from __future__ import annotations

from dataclasses import replace

from .datasets import Store
from .networks import PAPER_MNIST_SHORT
from .paper import PLAIN, PUBLISHED, Results, mnist, results_table


def run(store: Store) -> None:
    """Print the paper's configuration and pe_wrap's defaults."""
    experiment = replace(mnist(store), folder=store.cache / "paper-short" / "mnist", recipe=PAPER_MNIST_SHORT)
    ensembles = {PLAIN: experiment.plain(0), "AUEL": experiment.auel(0), "refined": experiment.refined(0)}
    rows: Results = {}
    for name, models in ensembles.items():
        found = experiment.measure(experiment.as_in_paper(models))
        rows |= {name: [found["plain"]], f"{name} + Laplace": [found["laplace"]]}
    for name, models in ensembles.items():
        rows[f"{name}, pe_wrap's defaults"] = [experiment.measure(experiment.with_defaults(models))["novelty"]]
    results_table("MNIST, the paper's network", rows, PUBLISHED)
