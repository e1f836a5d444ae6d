"""Related rows as `val_data`, without training rows: how many ordinary rows of new groups are flagged."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from statistics import mean
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from pe_wrap import ProbabilisticEnsemble

from .datasets import Pair, Store
from .networks import Recipe
from .reporting import table
from .suite import readers
from .suite.architectures import perceptron, sound_cnn
from .suite.case import members, sample
from .suite.ours import flagged
from .suite.sound import spectrograms

_SEEDS = 6
wrap = partial(ProbabilisticEnsemble.from_models, progress=False)


class Task(NamedTuple):
    """The held-out rows are sorted by group."""

    models: list[nn.Module]
    held_out: Pair
    groups: Tensor
    new: Tensor


def run(store: Store) -> None:
    """Print the share for each way in which the rows may come."""
    rows = []
    for name, tasks in (
        ("digits, three noisy copies", _copies(store)),
        ("spoken digits, by speaker", _speakers(store)),
    ):
        runs = [_shares(task, seed) for seed, task in enumerate(tasks)]
        rows.append([name, *(f"{mean(own):.1f} ({min(own):.0f} to {max(own):.0f})" for own in zip(*runs, strict=True))])
    header = ["", "in order", "sorted by class", "shuffled, with `groups=`", "shuffled, without"]
    table(f"Ordinary rows flagged, in percent: the mean and the range of {_SEEDS} draws", header, rows)


def _shares(task: Task, seed: int) -> list[float]:
    (x, y), by_class = task.held_out, task.held_out[1].argsort(stable=True)
    *shuffled, groups = sample(len(y), x, y, task.groups, seed=seed)
    ensembles = (
        wrap(task.models, val_data=(x, y)),
        wrap(task.models, val_data=(x[by_class], y[by_class])),
        wrap(task.models, val_data=tuple(shuffled), groups=groups),
        wrap(task.models, val_data=tuple(shuffled)),
    )
    return [flagged(pe.predict(task.new).novelty) for pe in ensembles]


def _copies(store: Store) -> Iterator[Task]:
    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    for seed in range(_SEEDS):
        images, labels = sample(len(y), x.float() / 16, y, seed=seed)
        noise = 0.05 * torch.randn(len(y), 3, 64, generator=torch.Generator().manual_seed(seed))
        copies, recipe = images[:, None] + noise, Recipe(partial(perceptron, 64, 64, 64), 30, 1e-2, batch_size=64)
        models = members(store, "copies", seed, 1, recipe, (copies[:600, 0], labels[:600]))
        held_out = copies[600:900].flatten(0, 1), labels[600:900].repeat_interleave(3)
        yield Task(models, held_out, torch.arange(900) // 3, copies[900:, 0])


def _speakers(store: Store) -> Iterator[Task]:
    """The model heard five takes of everyone. Each speaker is the new one in turn."""
    sounds, y = readers.spoken_digits(store)
    # The recordings are sorted by digit and then by speaker, with 25 takes each.
    x, speaker, heard = spectrograms(sounds), torch.arange(len(y)) // 25 % 6, torch.arange(len(y)) % 25 < 5
    models = members(store, "everyone", 0, 1, Recipe(sound_cnn, 25, batch_size=32), (x[heard], y[heard]))
    for new in range(_SEEDS):
        rows = torch.cat([((speaker == own) & ~heard).nonzero()[:, 0] for own in range(6) if own != new])
        yield Task(models, (x[rows], y[rows]), speaker[rows], x[(speaker == new) & ~heard])
