"""The ensembles that the paper compares with: Hyper-E (Wenzel et al., 2020) and Bayes-E (Pearce et al., 2020)."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .datasets import Splits
from .networks import DEVICE, Recipe, cached

_POOL = 8


def hyper_members(folder: Path, recipe: Recipe, data: Splits, seed: int) -> list[nn.Module]:
    """Train a pool with different seeds and weight decays, and pick five greedily by held-out NLL."""
    make = partial(recipe.network, int(data.train[1].max()) + 1)
    decays = torch.logspace(*((-6, -3) if recipe.sgd else (-3, 0)), _POOL).tolist()
    pool = [
        cached(
            folder / f"hyper-{seed}-{i}.pt",
            1000 + 100 * seed + i,
            make,
            partial(replace(recipe, weight_decay=decay).train, x=data.train[0], y=data.train[1]),
        )
        for i, decay in enumerate(decays)
    ]
    x, y = data.val
    with torch.no_grad():
        probs = torch.stack([torch.cat([m(part.to(DEVICE)).softmax(1).cpu() for part in x.split(256)]) for m in pool])
    chosen: list[int] = []
    while len(chosen) < 5:
        losses = {i: float(F.nll_loss(probs[[*chosen, i]].mean(0).log(), y)) for i in range(_POOL) if i not in chosen}
        chosen.append(min(losses, key=losses.__getitem__))
    return [pool[i] for i in chosen]


def anchored_members(folder: Path, recipe: Recipe, data: Splits, seed: int) -> tuple[list[nn.Module], list[nn.Module]]:
    """Return five members, each pulled towards its own draw from the prior, and those draws."""
    (x, y), members, anchors = data.train, [], []
    make = partial(_draw_from_prior, recipe, int(y.max()) + 1)
    for i in range(5):
        torch.manual_seed(2000 + 100 * seed + i)
        anchors.append(make().to(DEVICE).requires_grad_(False))
        penalty = partial(_pull, anchor=anchors[-1], rows=len(x))
        train = partial(replace(recipe, weight_decay=0.0).train, x=x, y=y, penalty=penalty)
        members.append(cached(folder / f"anchored-{seed}-{i}.pt", 2000 + 100 * seed + i, make, train))
    return members, anchors


def _layers(model: nn.Module) -> list[nn.Linear | nn.Conv2d]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def _prior_variance(layer: nn.Linear | nn.Conv2d) -> float:
    return 2 / layer.weight[0].numel()


def _draw_from_prior(recipe: Recipe, classes: int) -> nn.Module:
    model = recipe.network(classes)
    for layer in _layers(model):
        for parameter in layer.parameters():
            nn.init.normal_(parameter, std=_prior_variance(layer) ** 0.5)
    return model


def _pull(model: nn.Module, anchor: nn.Module, rows: int) -> Tensor:
    """Return −log of the prior, centred on the anchor, for one row's share of the loss."""
    terms = [
        (parameter - centre).square().sum() / _prior_variance(layer)
        for layer, fixed in zip(_layers(model), _layers(anchor), strict=True)
        for parameter, centre in zip(layer.parameters(), fixed.parameters(), strict=True)
    ]
    return torch.stack(terms).sum() / (2 * rows)
