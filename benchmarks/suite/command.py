"""What `python -m benchmarks suite` does."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import mean

from ..datasets import Store
from . import report, results
from .metrics import Figures
from .registry import CASES


def run(store: Store, cases: Sequence[str] | None, seeds: Sequence[int] | None, write_baseline: bool) -> None:
    """Measure what the cache lacks and print the tables. A case skips the seeds that it does not have."""
    if unknown := set(cases or ()) - set(CASES):
        raise SystemExit(f"Unknown case {unknown.pop()!r}; choose from {', '.join(CASES)}.")
    ours: results.Runs = {}
    for name in cases or CASES:
        for seed in range(CASES[name].seeds):
            if not seeds or seed in seeds:
                ours.setdefault(name, {})[str(seed)] = results.of_pe_wrap(store, name, seed, write_baseline)
    if not ours:
        raise SystemExit("None of these cases has such a seed. Seeds are 0, 1 and 2; pretrained networks have only 0.")
    if write_baseline:
        return results.write_baseline(ours)
    baseline, means = results.read_baseline(), {}
    for name, runs in ours.items():
        means[name] = _mean([figures | results.of_peers(store, name, int(seed)) for seed, figures in runs.items()])
        if set(runs) <= set(baseline.get(name, ())):
            released = _mean([baseline[name][seed] for seed in runs])
            means[name] |= {"0.1" if m == "pe_wrap" else f"0.1 {m}": row for m, row in released.items()}
    report.show(means)


def _mean(runs: Sequence[Figures]) -> Figures:
    return {method: {key: mean(run[method][key] for run in runs) for key in row} for method, row in runs[0].items()}
