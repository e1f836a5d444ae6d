"""The one pass over held-out data, which keeps the moments of a capped, uniform sample of its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.checks import warn
from ..base.features import HeadFeatures
from ..base.precision import without_autocast
from ..base.rows import chunks
from ..data.overlap import RowSketch
from ..predictive import calibration
from ..predictive.gaussians import Gaussians, Moments
from ..state.records import State
from ..tasks import Targets
from .batch import FiniteCheck
from .ranks import Ranks
from .runner import Runner, computing

MIN_ROWS = 20
MAX_ROWS = 20_000
_FEWEST_KEPT = 2_000
_ENTRIES = 2**24


class HeldOut(NamedTuple):
    """Rows in random order."""

    gaussians: Gaussians
    moments: Moments
    targets: Tensor


def calibrate(runner: Runner, state: State, data: Any, nll_slack: float | None = None) -> State:
    """Calibrate on `data`, unless it is None."""
    if data is None:
        return state
    return calibrate_on(runner, state, read_held_out(runner, state, data, "val_data", calibrating=True), nll_slack)


def calibrate_on(runner: Runner, state: State, sample: HeldOut, nll_slack: float | None) -> State:
    """Calibrate on the result of `read_held_out`."""
    with runner.ranks.together(), computing(), without_autocast(runner.device):
        slack = calibration.NLL_SLACK if nll_slack is None else nll_slack
        return replace(state, calibration=calibration.calibrate(*sample, state.weights, slack))


def read_held_out(runner: Runner, state: State, data: Any, name: str, calibrating: bool) -> HeldOut:
    """Read `data` once, for the posteriors that a calibration uses or else for those as fitted."""
    task, sketch, check = state.fitted.task, RowSketch(), FiniteCheck()
    with runner.ranks.together(), runner.reading(state):
        gaussians = runner.gaussians(state, task.prior_factor if calibrating else 1.0)
        reservoir = Reservoir(gaussians, state.options.seed + runner.ranks.rank)
        for batch in runner.batches(state, data, name):
            sketch.add(batch.call)
            features = runner.features(state, batch.call)
            targets = batch.read_targets(task, features[0])
            check.add_outputs(runner.of(state), features, targets.indices(), batch.where)
            reservoir.add(features, targets)
        check.flush()
        if sketch.repeats(state.fitted.seen):
            warn(
                f"Most rows of {name} also occur in train_data. Models are too sure of the rows that they were "
                "trained on, so the result will be over-confident. Hold rows out from training."
            )
    sample = reservoir.merged(runner.ranks)
    rows, needed = 0 if sample is None else len(sample.targets), MIN_ROWS if calibrating else 1
    if sample is None or rows < needed:
        raise ValueError(
            f"{name} has {rows} labelled rows, and at least {needed} are needed; several hundred are better. "
            "If it is an iterator, it may have been used up."
        )
    return sample


class _Part(NamedTuple):
    keys: Tensor
    moments: Moments
    targets: Tensor


class Reservoir:
    """Gives each row a random key and keeps the rows with the smallest. Only those have their moments computed."""

    def __init__(self, gaussians: Gaussians, seed: int) -> None:
        self._gaussians = gaussians
        self._generator = torch.Generator().manual_seed(seed)
        self._parts: list[_Part] = []
        self._size, self._threshold = 0, 1.0
        members, outputs = len(gaussians.components), gaussians.outputs
        self._capacity = min(MAX_ROWS, max(_FEWEST_KEPT, _ENTRIES // (members * (2 * outputs + gaussians.root_size))))

    def add(self, features: Sequence[HeadFeatures], targets: Targets) -> None:
        """Offer a batch's rows."""
        rows = targets.indices()
        keys = torch.rand(len(rows), generator=self._generator, dtype=torch.float64)
        entering = (keys < self._threshold).nonzero()[:, 0]
        if len(entering) > self._capacity:
            entering = entering[keys[entering].topk(self._capacity, largest=False).indices]
        like = self._gaussians.like
        for some in chunks(entering, self._gaussians.chunk_rows):
            with without_autocast(like.device):
                moments = self._gaussians.moments(features, rows[some], with_signals=True)
            values = targets.values[rows[some]].to(like.dtype).to(like.device, non_blocking=like.is_cuda)
            self._parts.append(_Part(keys[some], moments, values))
        self._size += len(entering)
        if self._size > 1.25 * self._capacity or len(self._parts) > 1024:
            self._parts = [_smallest(self._parts, self._capacity)]
            self._size = len(self._parts[0].keys)
            self._threshold = float(self._parts[0].keys[-1]) if self._size == self._capacity else 1.0

    def merged(self, ranks: Ranks) -> HeldOut | None:
        """Return the same sample on every rank, or None if no rank had a row."""
        parts = [_smallest(self._parts, self._capacity)] if self._parts else []
        if ranks.is_shared:
            keys = torch.cat(ranks.gather(parts[0].keys if parts else torch.empty(0, dtype=torch.float64)))
            last = keys.sort().values[: self._capacity][-1:]
            mine = [_to(_smallest([part], int((part.keys <= last).sum())), torch.device("cpu")) for part in parts]
            parts = [_to(part, self._gaussians.like.device) for theirs in ranks.gather(mine) for part in theirs]
            parts = [_smallest(parts, self._capacity)] if parts else []
        return HeldOut(self._gaussians, parts[0].moments, parts[0].targets) if parts else None


def _smallest(parts: Sequence[_Part], count: int) -> _Part:
    keys = torch.cat([part.keys for part in parts])
    rows = keys.argsort()[:count]
    moments = Moments(*(torch.cat(column, dim=1)[:, rows] for column in zip(*(p.moments for p in parts), strict=True)))
    return _Part(keys[rows], moments, torch.cat([part.targets for part in parts])[rows])


def _to(part: _Part, device: torch.device) -> _Part:
    return _Part(part.keys, Moments(*(tensor.to(device) for tensor in part.moments)), part.targets.to(device))
