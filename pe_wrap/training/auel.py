"""Adaptive uncertainty-guided ensemble learning: Algorithm 1 of Wang and Ji (2023)."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import arguments
from .. import options as check
from ..borrowing import borrowed_randomness
from ..capture.backbone import Backbone
from ..data.calls import target_tensor
from ..data.indexed import Indexed
from ..engine import Engine
from ..ensemble import ProbabilisticEnsemble, engine_of
from .checkpoints import Checkpoints
from .row_weights import RunningUncertainty, auel_weights
from .trainer import Train, Trainer, check_reusable, run_trainer


def train_auel(
    make_model: Callable[[], nn.Module],
    train_data: Any,
    val_data: Any = None,
    *,
    n_members: int = 5,
    a: float = 0.05,
    train: Train | None = None,
    epochs: int | None = None,
    learning_rate: float = 3e-3,
    device: torch.device | str | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> ProbabilisticEnsemble:
    """Train members one after another, each with more weight on the rows that the earlier ones are unsure of.

    Member k is made and trained with the global generators seeded by `1000 * seed + k`, and they are restored after.

    Args:
        make_model: Returns a fresh, untrained module.
        train_data: An indexable Dataset, a DataLoader over one, or an `(X, y)` pair.
        val_data: Held-out rows. They stop the default trainer early, and calibrate the result.
        n_members: How many members to train.
        a: The power of the uncertainty in the weights. 0 trains a plain deep ensemble.
        train: `train(model, loader)` trains in place on batches of `(inputs, targets, weights)`. The default is AdamW
            on a cosine schedule.
        epochs: For the default trainer. If None, enough for 2,000 steps, and at least 10.
        learning_rate: For the default trainer.
        device: Where to put each model. If None, it stays where `make_model` put it.
        checkpoint_dir: A folder for finished members. A repeated call resumes after the last one in it.
        **options: Passed to `ProbabilisticEnsemble.from_models`. `seed` and `batch_size` apply to training too.
    """
    n_members, a = check.integer("n_members", n_members, 1, 1000), check.number("a", a, 0)
    epochs = None if epochs is None else check.integer("epochs", epochs, 1)
    learning_rate = check.number("learning_rate", learning_rate, 0)
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise TypeError("make_model must be a function that returns a fresh model, such as lambda: MyNet().")
    if options.get("process_group") is not None:
        raise ValueError("train_auel runs in one process. Under torchrun, use auel_weights and add in your own loop.")
    check_reusable(val_data)
    # Stand-ins for the members let every option be checked before anything is trained.
    blank = engine_of(ProbabilisticEnsemble.from_models([nn.Identity() for _ in range(n_members)], **options))
    data, seed = Indexed.of(train_data, blank.shared.batch_size, "train_data"), blank.shared.seed
    settings: dict[str, Any] = {"a": a, "seed": seed, "rows": len(data.dataset), "batch_size": data.batch_size}
    settings |= {"epochs": epochs, "learning_rate": learning_rate, "structure": blank.shared.structure}
    checkpoints = None

    growing = _Growing(blank, data, a)
    for index in range(n_members):
        with borrowed_randomness(1000 * seed + index):
            member = growing.newcomer(make_model(), device)
            model = member.backbones[0].given
            if checkpoint_dir is not None and checkpoints is None:
                checkpoints = Checkpoints(checkpoint_dir, settings | {"targets": _first_targets(member, data)})
            if not (checkpoints and checkpoints.restore(index, model)):
                probed = growing.probe(member, val_data)
                # The ensemble must be for the task whose loss trains it, whatever a shuffled batch suggests later.
                member = replace(member, shared=replace(member.shared, task=probed.fitted.task))
                loader = data.for_training(growing.weights(), member.backbones[0].signature, blank.unpack)
                run_trainer(train or Trainer(probed, val_data, learning_rate, epochs, 2000, 10), model, loader)
            growing.add(member)
            if checkpoints:
                checkpoints.save(index, model)
    with borrowed_randomness(seed):
        return ProbabilisticEnsemble(growing.finish().calibrated_on(val_data))


class _Growing:
    """The members so far, each as an ensemble of its own, so that no round needs to run the earlier ones."""

    def __init__(self, blank: Engine, data: Indexed, a: float) -> None:
        self._blank, self._data, self._a = blank, data, a
        self._members: list[Engine] = []
        self._running: RunningUncertainty | None = RunningUncertainty(data)
        self._counted = 0

    def newcomer(self, model: nn.Module, device: torch.device | str | None) -> Engine:
        """Return the next member as an unfitted ensemble."""
        index, blank = len(self._members), self._blank
        arguments.check_model(model, index, [], 3)
        if any(model is member.backbones[0].given for member in self._members):
            raise ValueError("make_model returned the same model twice. It must build a fresh one on each call.")
        backbone = Backbone(model if device is None else model.to(device), index, blank.shared.variance)
        task = self._members[0].fitted.task if self._members else blank.shared.task
        shared = replace(blank.shared, task=task, seed=blank.shared.seed + index)
        return replace(blank, backbones=(backbone,), shared=shared, own=blank.own[index : index + 1], weights=_equal(1))

    def probe(self, member: Engine, val_data: Any) -> Engine:
        """Fit the untrained model, which finds its head and task, or refuses it before it is trained.

        The first member reads all the data, so that a bad row or an unclear task is found before any training too.
        """
        quick = replace(member, own=(replace(member.own[0], prior_precision=1.0),))
        with borrowed_randomness():
            if self._members:
                return quick.refitted(itertools.islice(self._data.in_order(), 1))
            probed = quick.refitted(self._data.as_given())
            if val_data is not None:
                probed.held_out(val_data, "val_data", calibrating=True)
        return probed

    def add(self, member: Engine) -> None:
        """Fit the trained member."""
        with borrowed_randomness(self._blank.shared.seed):
            self._members.append(member.refitted(self._data.as_given()))

    def weights(self) -> Tensor:
        """Return the row weights for the next member."""
        if not self._members or not self._a:
            return torch.ones(len(self._data.dataset))
        # With one seed for every pass, all members see the same augmentation of a row.
        for member in self._members[self._counted :]:
            with borrowed_randomness(self._blank.shared.seed):
                self._running = self._running if self._running and self._running.add(member) else None
        self._counted = len(self._members)
        with borrowed_randomness(self._blank.shared.seed):
            return (
                self._running.weights(self._a) if self._running else auel_weights(self._joined(), self._data, self._a)
            )

    def finish(self) -> Engine:
        """Return all members as one fitted ensemble."""
        engine = replace(self._joined(), weights=self._blank.weights)
        return engine.refitted(self._data.as_given()) if engine.shares_noise else engine

    def _joined(self) -> Engine:
        first, count = self._members[0], len(self._members)
        backbones = tuple(member.backbones[0] for member in self._members)
        fit = replace(first.fitted, members=tuple(member.fitted.members[0] for member in self._members))
        return replace(first, backbones=backbones, own=self._blank.own[:count], weights=_equal(count)).with_fit(fit)


def _first_targets(member: Engine, data: Indexed) -> str:
    """Hash the first batch's targets, to tell one data set from another. Inputs may differ by rounding."""
    with borrowed_randomness(0):
        batch = next(replace(member.reader, progress=False)(data.in_order(), "train_data"), None)
    targets = None if batch is None else target_tensor(batch.targets)
    return hashlib.sha256(b"" if targets is None else targets.float().numpy().tobytes()).hexdigest()


def _equal(count: int) -> Tensor:
    return torch.full((count,), 1 / count, dtype=torch.float64)
