"""Rerun the benchmarks and print their tables as Markdown."""

import argparse
import importlib
from pathlib import Path

from .datasets import Store

NAMES = (
    "speed",
    "early_exit",
    "scale",
    "suite",
    "under_shift",
    "growing_shift",
    "skewed",
    "searches",
    "auel",
    "pretrained",
    "language",
    "chat",
    "decisions",
    "whole_examples",
    "adapt",
    "gate",
    "folds",
    "groups",
    "streams",
    "monitor_streams",
    "coverage",
    "integration",
    "paper",
    "paper_network",
)


def main() -> None:
    cache = Path.home() / ".cache" / "pe_wrap"
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; all of them by default")
    parser.add_argument("--data", type=Path, help="a folder with the data sets; what is not there is downloaded")
    parser.add_argument("--cache", type=Path, default=cache, help="where downloads and trained models are kept")
    parser.add_argument("--figures", type=Path, default=Path("docs/images"), help="where plots are written")
    parser.add_argument("--paper-settings", action="store_true", help="the paper's networks and training: for a GPU")
    parser.add_argument("--cases", nargs="+", help="the cases of the suite or the gate to run; all of them by default")
    parser.add_argument("--seeds", nargs="+", type=int, help="the seeds of suite or paper_network, of 0, 1 and 2")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"unknown benchmark {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    store = Store(arguments.data or arguments.cache, arguments.cache)
    arguments.figures.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or NAMES:
        module = importlib.import_module(".suite.command" if name == "suite" else f".{name}", __package__)
        if name == "paper":
            module.run(store, arguments.figures, arguments.paper_settings)
        elif name == "growing_shift":
            module.run(store, arguments.figures)
        elif name == "suite":
            module.run(store, arguments.cases, arguments.seeds)
        elif name == "paper_network":
            module.run(store, arguments.seeds)
        elif name == "gate":
            module.run(store, arguments.cases)
        else:
            module.run(store)


if __name__ == "__main__":
    main()
