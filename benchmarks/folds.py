"""Five models from a cross-validation: `folds=` beside the plain ensemble, and beside spare held-out rows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean, mean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from torch import Tensor

from pe_wrap import ProbabilisticEnsemble

from .datasets import Pair, Store
from .networks import Recipe
from .reporting import table
from .suite import readers
from .suite.architectures import perceptron
from .suite.case import members, outputs, sample
from .suite.ours import flagged

_SEEDS = 2
wrap = partial(ProbabilisticEnsemble.from_models, progress=False)


class Task(NamedTuple):
    name: str
    rows: Pair
    foreign: Tensor
    sizes: tuple[int, int]
    """How many rows are split into folds, and how many are spare. Up to 4,000 others are the test rows."""
    epochs: tuple[int, int]
    """Until it overfits, and briefly."""


def run(store: Store) -> None:
    """Print one line for each task and length of training."""
    rows, ratios = [], []
    for task in _tasks(store):
        for epochs in task.epochs:
            runs = [_figures(store, task, epochs, seed) for seed in range(_SEEDS)]
            plain, one_fold, ours, spare, *rest = map(mean, zip(*runs, strict=True))
            # A regression's NLL has no zero, so its ratio is that of the intervals' widths.
            ratios.append(torch.tensor(ours - spare).exp().item() if task.name == "concrete" else ours / spare)
            cells = [*(f"{own:.3f}" for own in (plain, ours, spare)), *(f"{own:.1f}" for own in rest)]
            rows.append([task.name, epochs, *cells, f"{one_fold:.0%}"])
    header = ["", "epochs", "plain", "`folds=`", "spare rows", "flagged, %", "AUROC", "with spare rows"]
    table(f"Test NLL of five fold models: {geometric_mean(ratios):.3f}", [*header, "one fold refused"], rows)


def _tasks(store: Store) -> Iterator[Task]:
    x, y = readers.letter(store)
    x = (x - x.mean(0)) / x.std(0)
    yield Task("letter", (x[y < 18], y[y < 18]), x[y >= 18][:2000], (2500, 2000), (100, 10))
    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    x = x.float() / 16
    yield Task("digits", (x[y < 8], y[y < 8]), x[y >= 8], (700, 300), (150, 15))
    x, y = store.images("fashion").test
    x = F.avg_pool2d(x, 2).flatten(1)
    yield Task("fashion", (x[y < 8], y[y < 8]), x[y >= 8], (2500, 1500), (60, 12))
    x, y = ((column - column.mean(0)) / column.std(0) for column in store.uci("concrete"))
    rich = x[:, 0] > x[:, 0].quantile(0.8)
    yield Task("concrete", (x[~rich], y[~rich, None]), x[rich], (450, 180), (400, 40))


def _figures(store: Store, task: Task, epochs: int, seed: int) -> list[float]:
    cuts = [task.sizes[0], sum(task.sizes)]
    columns = (column.tensor_split(cuts) for column in sample(cuts[1] + 4000, *task.rows, seed=seed))
    (x, y), spare, (new, truth) = zip(*columns, strict=True)
    splits = list(KFold(5).split(x))
    recipe = Recipe(partial(perceptron, x.shape[1], 128, 128), epochs, 1e-2)
    models = [
        members(store, f"fold-{task.name}-{epochs}", 10 * seed + k, 1, recipe, (x[own], y[own]))[0]
        for k, (own, _) in enumerate(splits)
    ]
    ensembles = wrap(models, (x, y), folds=splits), wrap(models, (x, y), spare)
    found = [pe.predict(new) for pe in ensembles]
    scores = (
        torch.cat([out.novelty_score, pe.predict(task.foreign).novelty_score])
        for pe, out in zip(ensembles, found, strict=True)
    )
    is_foreign = torch.arange(len(new) + len(task.foreign)) >= len(new)
    try:
        wrap(models, *((x[side], y[side]) for side in splits[0]))
        refused = False
    except ValueError as refusal:
        refused = "folds=" in str(refusal)
    logits = torch.stack([outputs(model, new) for model in models])
    plain = torch.nan if y.is_floating_point() else F.nll_loss(logits.softmax(2).mean(0).log(), truth).item()
    nlls = (-out.log_prob(truth).mean().item() for out in found)
    return [plain, refused, *nlls, flagged(found[0].novelty), *(100 * roc_auc_score(is_foreign, own) for own in scores)]
