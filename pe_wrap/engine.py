"""An ensemble's whole state as one frozen value. Every change builds a new one, so a failure changes nothing."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .borrowing import borrowed_randomness, eval_mode
from .capture.backbone import Backbone
from .capture.features import HeadFeatures
from .capture.fingerprint import Sentinel, digest
from .data.calls import Call, Unpack
from .fitting.collective import Collective
from .fitting.held_out import HeldOut, Reservoir
from .fitting.overlap import RowSketch
from .fitting.reader import Reader, check_agreement
from .fitting.training_pass import TrainingPass
from .precision import without_autocast
from .predictive.calibration import calibrate, prior_factor
from .predictive.mixture import Gaussians, Mixture
from .state import Calibration, Fit, MemberOptions, Options
from .tasks import TASKS

MIN_HELD_OUT = 20
NLL_SLACK = 0.02


@dataclass(frozen=True, eq=False)
class Engine:
    """The models, the options and what has been learnt, with the steps that lead from one such state to the next."""

    backbones: tuple[Backbone, ...]
    shared: Options
    own: tuple[MemberOptions, ...]
    weights: Tensor
    unpack: Unpack | None = None
    progress: bool | None = None
    collective: Collective = field(default_factory=Collective)
    fit: Fit | None = None
    calibration: Calibration | None = None
    sentinels: tuple[Sentinel, ...] = ()
    sketch: RowSketch = field(default_factory=RowSketch)
    _mixtures: dict[torch.device, Mixture] = field(default_factory=dict, init=False)

    @property
    def fitted(self) -> Fit:
        """The fit, or an error that says how to get one."""
        if self.fit is None:
            raise RuntimeError("This ensemble has no posteriors yet. Call fit(train_data) first.")
        return self.fit

    @property
    def shares_noise(self) -> bool:
        """Whether the members share a noise level, which makes each one's posterior depend on the others."""
        return self.fitted.task == "regression" and self.shared.variance is None

    @property
    def reader(self) -> Reader:
        """Turns data into batches."""
        inputs = 1 if self.fit is None else self.fit.inputs
        return Reader(self.backbones[0].signature, self.unpack, self.shared.batch_size, self.progress, inputs)

    @property
    def device(self) -> torch.device:
        """Where predictions are computed: with the first member."""
        return self.backbones[0].first_weight.device

    @property
    def mixture(self) -> Mixture:
        """The predictive, built on first use and again when the models have moved."""
        device = self.device
        if (mixture := self._mixtures.get(device)) is None:
            # Tensors made in inference mode could not be used by a later differentiable call.
            with torch.inference_mode(False), torch.no_grad(), without_autocast(device):
                mixture = Mixture(self.fitted, self.weights, self.calibration, device)
            self._mixtures.clear()
            self._mixtures[device] = mixture
        return mixture

    @contextmanager
    def running(self) -> Iterator[None]:
        """Check that the members are the ones that were fitted, and hold them in eval mode."""
        modules: list[torch.nn.Module] = []
        for backbone, _, sentinel in zip(self.backbones, self.fitted.members, self.sentinels, strict=True):
            modules += sentinel.modules() or _changed(backbone)
        with eval_mode(modules):
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Be `running` for a pass over data."""
        with _pass(), self.running():
            yield

    def features(self, call: Call) -> list[HeadFeatures]:
        """Run each backbone once. The caller is `running`."""
        features = [b.features(call, m.head) for b, m in zip(self.backbones, self.fitted.members, strict=True)]
        check_agreement(self.backbones, features)
        return features

    def check_digests(self) -> None:
        """Compare every weight with the fitted ones, where `running` compares a sample."""
        for backbone, member in zip(self.backbones, self.fitted.members, strict=True):
            if digest(backbone.model) != member.digest:
                _changed(backbone)

    def with_fit(self, fit: Fit, calibration: Calibration | None = None) -> Engine:
        """Adopt posteriors that belong to the models as they are now."""
        with torch.inference_mode(False):
            pairs = zip(self.backbones, fit.members, strict=True)
            sentinels = tuple(Sentinel(b.model, member.head.tensors(b.model)) for b, member in pairs)
        return replace(self, fit=fit, calibration=calibration, sentinels=sentinels)

    def refitted(self, data: Any, first: int = 0) -> Engine:
        """Fit all members but the `first` few, which keep their posteriors. Any calibration is dropped."""
        kept = self.fitted.members[:first] if first else ()
        shared = replace(self.shared, task=self.fitted.task) if first else self.shared
        training = TrainingPass(self.backbones[first:], shared, self.own[first:], self.weights[first:], kept)
        with _pass(), eval_mode([module for backbone in self.backbones for module in backbone.model.modules()]):
            fit = training.run(self.reader, data, self.collective)
        fit = replace(fit, members=(*kept, *fit.members), double=fit.double and (not first or self.fitted.double))
        return replace(self.with_fit(fit), sketch=training.sketch)

    def with_member(self, backbone: Backbone, own: MemberOptions, data: Any) -> Engine:
        """Add a member with an equal share of the weight. Any calibration is dropped."""
        count = len(self.backbones)
        weights = torch.cat([self.weights * count, torch.ones(1)]) / (count + 1)
        grown = replace(self, backbones=(*self.backbones, backbone), own=(*self.own, own), weights=weights)
        if self.fit is None:
            return grown.refitted(data)
        with self.collective.together():
            self.check_digests()
        return grown.refitted(data, first=0 if self.shares_noise else count)

    def held_out(self, data: Any, name: str, calibrating: bool) -> tuple[Gaussians, HeldOut]:
        """Read held-out data once, for the posteriors that a calibration uses or else for those as fitted."""
        fit, sketch = self.fitted, RowSketch()
        with self.collective.together(), self.reading():
            with without_autocast(self.device):
                gaussians = Gaussians(fit, prior_factor(fit.task) if calibrating else 1.0, self.device)
            reservoir = Reservoir(self.backbones, gaussians, self.shared.seed + self.collective.rank)
            for batch in self.reader(data, name):
                sketch.add(batch.call)
                features = self.features(batch.call)
                reservoir.add(features, batch.read_targets(TASKS[fit.task], features[0]), batch.where)
            reservoir.close()
            if sketch.repeats(self.sketch):
                warnings.warn(
                    f"Most rows of {name} also occur in train_data. Models are too sure of the rows that they were "
                    "trained on, so the result will be over-confident. Hold rows out from training.",
                    stacklevel=3,
                )
        sample = reservoir.merged(self.collective)
        rows, needed = 0 if sample is None else len(sample.targets), MIN_HELD_OUT if calibrating else 1
        if sample is None or rows < needed:
            raise ValueError(
                f"{name} has {rows} labelled rows, and at least {needed} are needed; several hundred are better. "
                "If it is an iterator, it may have been used up."
            )
        return gaussians, sample

    def calibrated_on(self, data: Any, nll_slack: float = NLL_SLACK) -> Engine:
        """Calibrate on `data`, unless it is None."""
        return self if data is None else self.calibrated(*self.held_out(data, "val_data", True), nll_slack)

    def calibrated(self, gaussians: Gaussians, sample: HeldOut, nll_slack: float) -> Engine:
        """Calibrate on the result of `held_out`."""
        with self.collective.together(), _pass(), without_autocast(self.device):
            calibration = calibrate(gaussians, sample.moments, sample.targets, self.weights, nll_slack)
        return replace(self, calibration=calibration)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mixtures": {}}


@contextmanager
def _pass() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), borrowed_randomness():
        yield


def _changed(backbone: Backbone) -> Sequence[torch.nn.Module]:
    raise RuntimeError(
        f"{backbone.label} has changed since the ensemble was fitted, so its posterior no longer applies. "
        "Call fit again, or restore the model's weights."
    )
