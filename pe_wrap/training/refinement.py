"""Fine-tunes each member on the rows that it explains best: §3.4 of Wang and Ji (2023)."""

import copy
from dataclasses import replace
from typing import Any

from ..base import checks
from ..base.settings import borrowed_randomness
from ..ensemble import ProbabilisticEnsemble, calibrated_like
from ..extract.model import wrap_models
from ..passes.fit import fit
from ..passes.state import parts_of
from .row_weights import assignment_weights, indexed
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
        val_data: Held-out rows. They pick the default trainer's best epoch, which may be the start, and calibrate the
            result. A member that gets worse gives a warning.
        top: How many members get each row. If None, half of them, rounded down.
        train: `train(model, loader)` trains in place on batches of `(inputs, targets, weights)`.
        epochs: For the default trainer. If None, enough for 200 steps.
        learning_rate: For the default trainer.
    """
    models, state = parts_of(pe)
    count, seed = len(state.members), state.options.seed
    top = max(1, count // 2) if top is None else checks.integer("top", top, 1, count)
    epochs = None if epochs is None else checks.integer("epochs", epochs, 1)
    learning_rate = checks.number("learning_rate", learning_rate, 0)
    if models.processes.is_shared:
        raise ValueError("refine_members runs in one process, and this ensemble has a process_group.")
    if state.options.backbone or state.options.member_axis is not None:
        raise ValueError("refine_members trains each member apart, and these share a backbone or a module.")
    check_reusable(val_data)
    data = indexed(models, state, train_data, "train_data")
    with borrowed_randomness(seed):
        weights = assignment_weights(models, state, data, top)
    copies = replace(
        models, sources=wrap_models((copy.deepcopy(s.model) for s in models.sources), state.options.variance, None)
    )
    for index, member in enumerate(state.members):
        source = copies.sources[member.source]
        default = Trainer(copies, replace(state, members=(member,)), val_data, learning_rate, epochs, 200, 1, True)
        judged = data.in_order() if val_data is None else val_data
        with borrowed_randomness(seed):
            before = default.loss_on(judged, source.model)
        with borrowed_randomness(1000 * seed + index):
            loader = data.for_training(weights[index], replace(models.adapter(state.spec), signature=source.signature))
            run_trainer(train or default, source.model, loader)
            after = default.loss_on(judged, source.model)
        if not after <= before + 0.1 * abs(before) + 0.01:
            checks.warn(
                f"{source.label} got worse: its {'training' if val_data is None else 'held-out'} loss went from "
                f"{before:.3g} to {after:.3g}. Lower the learning rate, or keep the ensemble as it was."
            )
    with borrowed_randomness(seed):
        refined = fit(copies, state, data.as_given())
        return ProbabilisticEnsemble(copies, calibrated_like(state, copies, refined, val_data, labelled=True))
