"""Fine-tunes each member on the rows that it explains best: §3.4 of Wang and Ji (2023)."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from .. import options
from ..borrowing import borrowed_randomness
from ..capture.backbone import Backbone
from ..data.indexed import Indexed
from ..engine import NLL_SLACK
from ..ensemble import ProbabilisticEnsemble, engine_of
from .row_weights import assignment_weights
from .trainer import Train, Trainer, check_reusable, run_trainer


def refine_members(
    pe: ProbabilisticEnsemble,
    train_data: Any,
    val_data: Any = None,
    *,
    top: int | None = None,
    train: Train | None = None,
    epochs: int | None = None,
    learning_rate: float = 1e-4,
) -> ProbabilisticEnsemble:
    """Return a new ensemble of fine-tuned copies of the members, with fresh posteriors. `pe` is not changed.

    Each row is assigned to its `top` most responsible members, for which it weighs e times as much as other rows.
    The mixture weights enter the responsibilities and are kept; call `refine_weights` first to fit them.

    Args:
        pe: A fitted ensemble.
        train_data: An indexable Dataset, a DataLoader over one, or an `(X, y)` pair.
        val_data: Held-out rows. They pick the default trainer's best epoch, and calibrate the result.
        top: How many members get each row. If None, half of them, rounded down.
        train: `train(model, loader)` trains in place on batches of `(inputs, targets, weights)`.
        epochs: For the default trainer. If None, enough for 200 steps.
        learning_rate: For the default trainer.
    """
    engine = engine_of(pe)
    fit, count, seed = engine.fitted, len(engine.backbones), engine.shared.seed
    top = max(1, count // 2) if top is None else options.integer("top", top, 1, count)
    epochs = None if epochs is None else options.integer("epochs", epochs, 1)
    learning_rate = options.number("learning_rate", learning_rate, 0)
    if engine.collective.is_shared:
        raise ValueError("refine_members runs in one process, and this ensemble has a process_group.")
    check_reusable(val_data)
    data = Indexed.of(train_data, engine.shared.batch_size, "train_data")
    with borrowed_randomness(seed):
        weights = assignment_weights(engine, data, top)
    copies = tuple(Backbone(copy.deepcopy(b.model), i, b.variance) for i, b in enumerate(engine.backbones))
    for index, (backbone, member) in enumerate(zip(copies, fit.members, strict=True)):
        alone = replace(engine, backbones=(backbone,), fit=replace(fit, members=(member,)))
        with borrowed_randomness(1000 * seed + index):
            loader = data.for_training(weights[index], backbone.signature, engine.unpack)
            run_trainer(train or Trainer(alone, val_data, learning_rate, epochs, 200, 1), backbone.model, loader)
    with borrowed_randomness(seed):
        refined = replace(engine, backbones=copies).refitted(data.as_given())
        slack = engine.calibration.nll_slack if engine.calibration else NLL_SLACK
        return ProbabilisticEnsemble(refined.calibrated_on(val_data, slack))
