"""Wang and Ji's own MNIST network, trained for four epochs, through AUEL and refinement."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from .datasets import Store
from .networks import PAPER_MNIST
from .paper import PLAIN, PUBLISHED, Results, mnist, results_table

_SEEDS = (0, 1, 2)
_RECIPE = replace(PAPER_MNIST, epochs=4)
_STEPS = {
    "Laplace alone": (PLAIN, f"{PLAIN} + Laplace"),
    "AUEL alone": (PLAIN, "AUEL"),
    "AUEL and refinement, given Laplace": (f"{PLAIN} + Laplace", "refined + Laplace"),
    "all three": (PLAIN, "refined + Laplace"),
}
"""The rows of the first table before and after each step."""


def run(store: Store, seeds: Sequence[int] | None) -> None:
    """Print the paper's configuration and pe_wrap's defaults, as the mean ± standard deviation over the seeds."""
    experiment = replace(mnist(store), folder=store.cache / "paper-brief" / "mnist", recipe=_RECIPE)
    rows: Results = defaultdict(list)
    for seed in seeds or _SEEDS:
        ensembles = {PLAIN: experiment.plain(seed), "AUEL": experiment.auel(seed), "refined": experiment.refined(seed)}
        for name, models in ensembles.items():
            found = experiment.measure(experiment.as_in_paper(models))
            rows[name].append(found["plain"])
            rows[f"{name} + Laplace"].append(found["laplace"])
        defaults = experiment.with_defaults(ensembles[PLAIN])
        rows[f"{PLAIN}, pe_wrap's defaults"].append(experiment.measure(defaults)["novelty"])
    results_table("MNIST, the paper's network", rows, PUBLISHED)
    changes = {step: list(map(_change, rows[before], rows[after])) for step, (before, after) in _STEPS.items()}
    results_table("The change that each step makes within a seed", changes)


def _change(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    return {figure: after[figure] - before[figure] for figure in before}
