"""Adaptive uncertainty-guided ensemble learning: Algorithm 1 of Wang and Ji (2023)."""

import hashlib
import io
import itertools
import json
import math
import os
import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..base import checks
from ..base.checks import brief, format_version
from ..base.files import checksum, load_tensors, save_tensors
from ..base.nested import is_array, leaves, to_tensor
from ..base.rows import sampled
from ..base.settings import borrowed_randomness
from ..data.calls import target_tensor
from ..data.schema import Schema
from ..ensemble import ProbabilisticEnsemble
from ..extract.model import WrappedModel
from ..extract.models import Models
from ..passes import fit
from ..passes import options as arguments
from ..passes.held_out import read_held_out
from ..passes.state import MemberState, State, parts_of
from .indexed import Indexed
from .row_weights import auel_weights, indexed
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
    n_members, a = checks.integer("n_members", n_members, 1, 1000), checks.number("a", a, 0)
    epochs = None if epochs is None else checks.integer("epochs", epochs, 1)
    learning_rate = checks.number("learning_rate", learning_rate, 0)
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise TypeError("make_model must be a function that returns a fresh model, such as lambda: MyNet().")
    if options.get("process_group") is not None:
        raise ValueError("train_auel runs in one process. Under torchrun, use auel_weights and add in your own loop.")
    if options.get("backbone") is not None or options.get("member_axis") is not None:
        raise ValueError("train_auel trains one whole model at a time, so it takes neither backbone= nor member_axis=.")
    check_reusable(val_data)
    # Stand-ins for the members let every option be checked before anything is trained.
    models, blank = parts_of(ProbabilisticEnsemble.from_models([nn.Identity() for _ in range(n_members)], **options))
    if isinstance(train_data, tuple):
        blank = replace(
            blank, options=replace(blank.options, columns=Schema().completed(train_data[:-1], train_data[-1:]))
        )
    data, seed = indexed(models, blank, train_data, "train_data"), blank.options.seed
    settings: dict[str, Any] = {"a": a, "seed": seed, "rows": len(data.dataset), "batch_size": data.batch_size}
    settings |= {"epochs": epochs, "learning_rate": learning_rate, "structure": blank.options.structure}
    models, state, checkpoints = replace(models, sources=()), replace(blank, members=()), None

    for index, member in enumerate(blank.members):
        with borrowed_randomness(1000 * seed + index):
            models = _with_model(models, make_model(), device, blank.options.variance)
            source = models.sources[index]
            if checkpoint_dir is not None and checkpoints is None:
                checkpoints = Checkpoints(checkpoint_dir, settings, *_first_batch(models, state, data))
            if not (checkpoints and checkpoints.restore(index, source.given)):
                probed = _probe(models, state, member, data, val_data)
                # The ensemble must be for the task whose loss trains it, whatever a shuffled batch suggests later.
                state = state.for_task(probed.fitted.likelihood.name)
                with borrowed_randomness(seed):
                    weights = auel_weights(models, state, data, a) if index and a else torch.ones(len(data.dataset))
                trainer = train or Trainer(models, probed, val_data, learning_rate, epochs, 2000, 10)
                run_trainer(
                    trainer,
                    source.given,
                    data.for_training(weights, replace(models.adapter(blank.spec), signature=source.signature)),
                )
            with borrowed_randomness(seed):
                state = fit.add(models, state, member, data.as_given())
            state = state.for_task(state.fitted.likelihood.name)
            if checkpoints:
                checkpoints.save(index, source.given)
    with borrowed_randomness(seed):
        state = state.weighted(blank.weights)
        if state.shares_noise and len(blank.weights.unique()) > 1:
            state = fit.fit(models, state, data.as_given())
        pe = ProbabilisticEnsemble(models, state)
        return pe if val_data is None else pe.calibrate(val_data)


def _with_model(models: Models, model: nn.Module, device: torch.device | str | None, variance: str | None) -> Models:
    index = len(models.sources)
    arguments.check_model(model, f"Member {index}")
    if any(model is source.given for source in models.sources):
        raise ValueError("make_model returned the same model twice. It must build a fresh one on each call.")
    source = WrappedModel(model if device is None else model.to(device), index, variance)
    return replace(models, sources=(*models.sources, source))


def _probe(models: Models, state: State, member: MemberState, data: Indexed, val_data: Any) -> State:
    """Fit the untrained model alone, which finds its head and task, or refuses it before it is trained.

    The first member reads all the data, so that a bad row or an unclear task is found before any training too.
    """
    alone = State(
        state.options,
        (
            MemberState(
                member.source,
                1.0,
                replace(member.options, prior_precision=1.0, novelty_layers=member.options.novelty_layers or ()),
            ),
        ),
    )
    with borrowed_randomness():
        if state.members:
            return fit.fit(models, alone, itertools.islice(data.in_order(), 1))
        probed = fit.fit(models, alone, data.as_given())
        if val_data is not None:
            read_held_out(models, probed, val_data, "val_data", labelled=True)
    return probed


def _first_batch(models: Models, state: State, data: Indexed) -> tuple[str, list[float]]:
    """Return a hash of the targets and a few sums of the inputs, which may differ by rounding, to know the data by."""
    with borrowed_randomness(0):
        batch = next(replace(models, progress=False).batches(state.spec, data.in_order(), "train_data"), None)
    targets = None if batch is None else target_tensor(batch.targets)
    inputs = [to_tensor(leaf).cpu().to_dense() for leaf in leaves(batch and batch.call) if is_array(leaf)]
    values = torch.cat([torch.zeros(1), *(tensor.flatten().float().nan_to_num() for tensor in inputs)]).double()
    signs = torch.randn(8, min(len(values), 2**16), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    sums = signs @ values[sampled(len(values), 2**16)]
    return hashlib.sha256(b"" if targets is None else targets.float().numpy().tobytes()).hexdigest(), sums.tolist()


FORMAT_VERSION = 2
_EXTRA = "pe_wrap.extra_state"


class Checkpoints:
    """A folder with a file for each finished member, and the settings and data that they were trained with."""

    def __init__(
        self, folder: str | os.PathLike[str], settings: dict[str, Any], targets: str, inputs: list[float]
    ) -> None:
        self._folder, self._settings, self._inputs = Path(folder), settings | {"targets": targets}, inputs
        self._folder.mkdir(parents=True, exist_ok=True)

    def save(self, index: int, model: nn.Module) -> None:
        """Record a finished member."""
        state = model.state_dict()
        tensors = {name: value.cpu().contiguous().clone() for name, value in state.items() if isinstance(value, Tensor)}
        if extra := {name: value for name, value in state.items() if name not in tensors}:
            torch.save(extra, buffer := io.BytesIO())
            tensors[_EXTRA] = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
        text = json.dumps({"format_version": FORMAT_VERSION, "settings": self._settings, "inputs": self._inputs})
        save_tensors(self._path(index), tensors, {"pe_wrap_checkpoint": text, "sha256": checksum(tensors, text)})

    def restore(self, index: int, model: nn.Module) -> bool:
        """Load a member into `model`, and tell whether there was one."""
        from safetensors import SafetensorError

        path, remedy = self._path(index), "Use another checkpoint_dir, or delete this one's files to start again."
        if not path.exists():
            return False
        try:
            description = _load_into(model, path)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{path} holds objects from get_extra_state. Allow them with torch.serialization.add_safe_globals."
            ) from error
        except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged or was not saved for this model ({brief(error)}). {remedy}") from error
        format_version(path, description["format_version"], FORMAT_VERSION)
        if changed := {n: value for n, value in description["settings"].items() if self._settings.get(n) != value}:
            raise ValueError(f"{path} comes from a run with other settings: {changed}. {remedy}")
        if math.dist(description.get("inputs", self._inputs), self._inputs) > 1e-3 * math.hypot(*self._inputs):
            raise ValueError(f"{path} comes from a run with other inputs. {remedy}")
        return True

    def _path(self, index: int) -> Path:
        return self._folder / f"member-{index}.safetensors"


def _load_into(model: nn.Module, path: Path) -> dict[str, Any]:
    """Return the file's description. Format version 1 has no checksum and no sums of the inputs."""
    state, text, intact = load_tensors(path, "pe_wrap_checkpoint")
    description = json.loads(text)
    if description["format_version"] > FORMAT_VERSION:
        return description  # It is not damaged, so the caller refuses it with another remedy.
    if description["format_version"] > 1 and not intact:
        raise ValueError("its checksum does not match its contents")
    if _EXTRA in state:
        state |= torch.load(io.BytesIO(state.pop(_EXTRA).numpy().tobytes()), weights_only=True)
    model.load_state_dict(state)
    return description
