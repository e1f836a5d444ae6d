"""Regression intervals on UCI tables."""

from __future__ import annotations

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pe_wrap import ProbabilisticEnsemble, evaluate

from .datasets import Store
from .reporting import mean_and_spread, table

SPLITS = 5


def run(store: Store) -> None:
    """Split each table 70:15:15 at random, standardise by the training rows, and train five perceptrons."""
    rows = []
    for name in ("concrete", "energy", "yacht"):
        found = defaultdict(list)
        for split in range(SPLITS):
            torch.manual_seed(split)
            x, y = store.uci(name)
            parts = torch.randperm(len(x)).tensor_split([len(x) * 70 // 100, len(x) * 85 // 100])
            x, y = ((column - column[parts[0]].mean(0)) / column[parts[0]].std(0) for column in (x, y))
            train, val, test = ((x[part], y[part]) for part in parts)
            pe = ProbabilisticEnsemble.from_models(
                [_trained(*train) for _ in range(5)], train, prior_precision="evidence"
            )
            found["before"].append(100 * evaluate(pe, test).to_dict()["test"]["pe_wrap"]["coverage"])
            after = evaluate(pe.calibrate(val), test).to_dict()["test"]["pe_wrap"]
            found["after"].append(100 * after["coverage"])
        rows.append([name, len(test[0]), *(mean_and_spread(found[when], 1) for when in ("before", "after"))])
    header = ["", "test rows", "noise from training rows", "noise from held-out rows"]
    table(f"Coverage of 90% intervals, in %, over {SPLITS} splits", header, rows)


def _trained(x: Tensor, y: Tensor) -> nn.Module:
    model = nn.Sequential(nn.Linear(x.shape[1], 50), nn.ReLU(), nn.Linear(50, 1))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=1e-4, fused=True)
    for _ in range(600):
        optimiser.zero_grad()
        F.mse_loss(model(x)[:, 0], y).backward()
        optimiser.step()
    return model
