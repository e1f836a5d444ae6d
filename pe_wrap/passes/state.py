"""All that an ensemble has learnt, in frozen records. Tensors are float64, on the CPU."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..base.fields import Fields
from ..base.processes import Processes
from ..base.settings import without_autocast
from ..base.table import FeatureTable
from ..calibration.diagnostics import by_class, shares_differ
from ..calibration.gate import Gate, Inspection
from ..calibration.inputs import InputScale
from ..calibration.memorised import TrainingLosses
from ..calibration.predictive import Predictive
from ..calibration.records import Calibration, CalibrationOptions, Scaling
from ..data.arguments import InputSpec
from ..data.calls import Call
from ..data.overlap import RowSketch, UsedRows
from ..extract.fingerprint import Fingerprint
from ..extract.head import Head
from ..extract.models import Models
from ..extract.spec import UNFITTED, ExtractionSpec, MemberOptions, MemberSpec, Options
from ..laplace import Likelihood, Noise
from ..laplace.mixture import Component, Mixture

TRAIN, CROSS_FIT, CALIBRATE = "train", "fit the posteriors", "calibrate"
"""The core's own keys of `Fit.rows_used`."""
_MISSED = 7.0
"""Where so many rows of a class are expected, none has a chance of 1 in 1,000."""


@dataclass(frozen=True)
class MemberFit:
    """What the training data gave for one member."""

    head: Head
    fingerprint: Fingerprint
    """A hash of the model's weights and persistent buffers, and of its modules' classes."""
    component: Component
    """The posterior, and the density of the features."""
    rows: int
    loss: float
    """The training loss, summed over rows, which laplace-torch's evidence needs."""


@dataclass(frozen=True)
class MemberState:
    """A head on a source, with its weight in the mixture. Until a fit, one may stand for all that a source holds."""

    source: int
    weight: float
    options: MemberOptions
    learnt: MemberFit | None = None

    @property
    def fitted(self) -> MemberFit:
        """Its posterior, or an error that says how to get one."""
        if self.learnt is None:
            raise RuntimeError(UNFITTED)
        return self.learnt


@dataclass(frozen=True)
class Fit:
    """What the training data gave for all members."""

    likelihood: Likelihood
    noise: Noise | None
    dtype: torch.dtype
    """The type of the predictions: float64 if all models are, and otherwise float32."""
    form: InputSpec
    cross_fitted: bool = False
    """Whether held-out rows stood in for training rows. The next held-out rows then do so again."""
    input_scale: InputScale | None = None
    """That of the training rows, if their inputs are floats."""
    label_counts: Annotated[Tensor, "C"] | None = None
    """The sums of the training rows' labels."""
    labelled_rows: int = 0
    spread: float = 1.0
    """The factor on the posteriors' deviations until held-out labels choose one."""
    as_asked: bool = True
    """Whether the user has asked for the posteriors as they are. If not, their spread is narrowed, and a regression
    gives no intervals from the training rows' errors, which are mostly too small."""
    rows_used: Mapping[str, tuple[UsedRows, ...]] = field(default_factory=dict)
    """Hashes of the rows that were used to do each thing. They stay in memory, and are never saved."""

    def compared_with(self, counts: Tensor, rows: int, options: CalibrationOptions) -> CalibrationOptions:
        """Note in `options` how the sums of so many held-out rows' labels compare with the training rows'."""
        if self.label_counts is None or self.cross_fitted:
            return replace(options, usual_shares=False, left_out=())
        expected = by_class(self.label_counts, self.labelled_rows) * rows / self.labelled_rows
        is_left_out = (by_class(counts, rows) == 0) & (expected > _MISSED)
        return replace(
            options,
            usual_shares=not shares_differ(self.label_counts, self.labelled_rows, counts, rows),
            left_out=tuple(is_left_out.nonzero()[:, 0].tolist()),
        )

    def having_used(self, use: str, rows: RowSketch) -> Fit:
        """Return it with further rows for a use."""
        return replace(self, rows_used={**self.rows_used, use: (*self.rows_used.get(use, ()), rows)})

    def refuse_used(self, rows: RowSketch, name: str, allowed: Iterable[str] = ()) -> None:
        """Refuse rows of which many have had any use that is not `allowed`."""
        for use, earlier in self.rows_used.items():
            if use in allowed or not any(map(rows.repeats, earlier)):
                continue
            if use == TRAIN:
                raise ValueError(
                    f"Many rows of {name} also occur in train_data. Models are too sure of the rows that they were "
                    "trained on, so the result would be over-confident. Hold rows out from training. If the models "
                    "never saw these rows, wrap them with these as val_data alone. If they come from a "
                    "cross-validation, pass its splits as folds=."
                )
            raise ValueError(
                f"Many rows of {name} were already used to {use}, so the ensemble does better on them than it will on "
                "new ones. Pass other rows."
            )


class Section:
    """What a feature keeps in the state, as a frozen dataclass. It is saved with the rest, under its class's name."""

    of_calibration: ClassVar[bool] = True
    """Whether it is dropped with the calibration. Otherwise it lasts until the next fit."""

    def notes(self, state: State) -> Iterable[str]:
        """Return what the ensemble's `repr` says of it."""
        return ()


class Policy(Section, ABC):
    """A section that decides how rows are answered, in place of the whole mixture's predictive."""

    rank: Tensor
    """The curve from `novelty_score` to its rank among its own answers."""

    @abstractmethod
    def predictive(self, state: State, device: torch.device) -> Predictive:
        """Return what answers from all active members' features."""

    @abstractmethod
    def answer(self, models: Models, state: State, call: Call) -> tuple[FeatureTable, Fields]:
        """Return the same answers for a call, with the features of at least one member. The models are running."""


S = TypeVar("S", bound=Section)


@dataclass(frozen=True, eq=False)
class State:
    """An ensemble without its models. Every change builds a new one, so a failure changes nothing."""

    options: Options
    """Those of `from_models` that all members share, and the names of a table's columns."""
    members: tuple[MemberState, ...]
    fit: Fit | None = None
    calibration: Calibration | None = None
    sections: tuple[Section, ...] = ()
    """One record for each feature, such as the class priors or a monitor's reference."""
    _predictives: dict[torch.device, Predictive] = field(default_factory=dict, init=False, repr=False)

    @property
    def fitted(self) -> Fit:
        """The fit, or an error that says how to get one."""
        if self.fit is None:
            raise RuntimeError(UNFITTED)
        return self.fit

    @cached_property
    def weights(self) -> Tensor:
        """(N,): the mixture's weights."""
        return torch.tensor([member.weight for member in self.members], dtype=torch.float64)

    @cached_property
    def applied(self) -> Calibration:
        """The calibration, or else what serves without one."""
        return self.calibration or Calibration(self.fitted.noise, scaling=Scaling(self.fitted.spread))

    @property
    def first_head(self) -> Head:
        """The first member's head, whose outputs are arranged as all members' are."""
        return self.members[0].fitted.head

    @cached_property
    def active(self) -> list[int]:
        """The members with a weight above 0. No other is run for a prediction."""
        return [index for index, member in enumerate(self.members) if member.weight]

    @cached_property
    def spec(self) -> ExtractionSpec:
        """What extraction needs of it."""
        members = tuple(MemberSpec(m.source, m.learnt.head, m.learnt.fingerprint) for m in self.members if m.learnt)
        likelihood, form = (self.fit.likelihood, self.fit.form) if self.fit else (None, None)
        return ExtractionSpec(self.options, members, tuple(self.active), likelihood, form)

    @cached_property
    def policy(self) -> Policy | None:
        """The section that answers rows, if there is one."""
        return next((section for section in self.sections if isinstance(section, Policy)), None)

    @cached_property
    def identity(self) -> tuple[float, ...]:
        """A few numbers that tell its predictions from any other state's; see `same_origin`."""
        ranked, scaling = self.policy or self.applied.detector, self.applied.scaling
        members = [
            (m.weight, m.fitted.fingerprint.digest, m.fitted.component.prior_precision, m.fitted.rows)
            for m in self.members
        ]
        numbers = (
            members,
            scaling.spread,
            scaling.temperature,
            None if scaling.bias is None else scaling.bias.tolist(),
        )
        return (*(ranked.rank[0, ::8].tolist() if ranked else ()), float(zlib.crc32(repr(numbers).encode())))

    @property
    def answers_by_layers(self) -> bool:
        """Whether its answers, and not only their novelty, depend on the earlier layers."""
        return self.policy is not None or self.applied.doubt is not None

    @property
    def has_changed_heads(self) -> bool:
        """Whether its heads are no longer the models' own."""
        return any(member.learnt and member.learnt.component.change is not None for member in self.members)

    @property
    def fits_on_held_out(self) -> bool:
        """Whether the next held-out rows stand in for training rows. That would discard a change of the heads."""
        return self.fit is None or (self.fit.cross_fitted and not self.has_changed_heads)

    @property
    def shares_noise(self) -> bool:
        """Whether the members share a noise level, which makes each one's posterior depend on the others."""
        return self.fitted.noise is not None and self.options.variance is None

    def section(self, kind: type[S]) -> S | None:
        """Return its section of this class."""
        return next((section for section in self.sections if isinstance(section, kind)), None)

    def with_section(self, section: Section) -> State:
        """Return it with this section, in the place of any other of its class."""
        sections = {type(own): own for own in (*self.sections, section)}
        return replace(self, sections=tuple(sections.values()))

    def with_calibration(self, calibration: Calibration | None) -> State:
        """Return it with another calibration, and without the sections that belonged to the old one."""
        return replace(self, calibration=calibration, sections=tuple(s for s in self.sections if not s.of_calibration))

    def mixture(self, device: torch.device, prior_factor: float, serving: bool = False) -> Mixture:
        """Prepare all members and their signals or, for `serving`, only what a prediction needs."""
        components = [member.fitted.component for member in self.members if member.weight or not serving]
        signals = self.calibration is not None or not serving
        # Tensors made in inference mode could not be used by a later differentiable call.
        with torch.inference_mode(False), torch.no_grad(), without_autocast(device):
            like = torch.empty(0, dtype=self.fitted.dtype, device=device)
            return Mixture(self.fitted.likelihood, components, prior_factor, like, signals)

    def gate(self, name: str, mixture: Mixture, learns: bool = False) -> Gate:
        """Return the gate for tables of a mixture's members, which are all or the `active` ones."""
        weights = self.weights if len(mixture.components) == len(self.members) else self.weights[self.active]
        fit, fits, losses = self.fitted, [member.fitted for member in self.members], None
        if len(weights) == len(fits) > 1 and not (fit.cross_fitted or self.has_changed_heads):
            losses = TrainingLosses(
                torch.tensor([own.loss / own.rows for own in fits]), fit.noise.level if fit.noise else None
            )
        return Gate(fit.likelihood, weights, name, mixture, fit.input_scale, learns, losses)

    def inspection(self, name: str, device: torch.device) -> Inspection:
        """Return the gate for one process's pass over the `active` members that keeps no rows."""
        gate = self.gate(name, self.predictive(device).mixture)
        return Inspection(gate, self.options.seed, Processes(), proven=self.applied.labelled)

    def predictive(self, device: torch.device) -> Predictive:
        """Return the predictive of the `active` members, which is built on its first use on a device."""
        if device not in self._predictives:
            with torch.inference_mode(False):
                if self.policy:
                    self._predictives[device] = self.policy.predictive(self, device)
                else:
                    mixture = self.mixture(device, self.applied.prior_factor, serving=True)
                    calibration = self.applied.of_members(self.active)
                    self._predictives[device] = Predictive(mixture, self.weights[self.active], calibration)
        return self._predictives[device]

    def weighted(self, weights: Iterable[float] | None = None) -> State:
        """Return it with these weights, or equal ones, and without the calibration that they outdate."""
        given = [1.0] * len(self.members) if weights is None else [float(weight) for weight in weights]
        members = (replace(m, weight=weight / sum(given)) for m, weight in zip(self.members, given, strict=True))
        return replace(self, members=tuple(members)).with_calibration(None)

    def as_published(self) -> State:
        """Return the paper's ensemble: equal weights, no calibration, and the posteriors at full spread."""
        return replace(self.weighted(), fit=replace(self.fitted, spread=1.0))

    def alone(self, member: int, calibration: Calibration | None = None) -> State:
        """Return one member as an ensemble of its own."""
        return replace(self, members=(replace(self.members[member], weight=1.0),)).with_calibration(calibration)

    def after(self, earlier: State) -> State:
        """Return it with the weight 1/N for each member that `earlier` lacks, and the others in their proportions."""
        count = len(earlier.members)
        return self.weighted([*(earlier.weights * count), *[1] * (len(self.members) - count)])

    def unfitted(self) -> State:
        """Return it without anything that it has learnt."""
        return State(self.options, tuple(replace(member, learnt=None) for member in self.members))

    def for_task(self, task: str) -> State:
        """Return it with `task` named, so that no fit guesses another."""
        return replace(self, options=replace(self.options, task=task))


def same_origin(first: Sequence[float], second: Sequence[float]) -> bool:
    """Compare two results of `State.identity`, as far as the shorter goes. A stored one may lack the last number."""
    return all(a == b for a, b in zip(first, second, strict=False))


class Parts(NamedTuple):
    """All that an ensemble is."""

    models: Models
    state: State


def parts_of(pe: Any) -> Parts:
    """Return those of an ensemble that a user passed to one of the package's functions."""
    if not isinstance(parts := getattr(pe, "_parts", None), Parts):
        raise TypeError(f"Expected a ProbabilisticEnsemble; got {type(pe).__name__}. Wrap models with from_models.")
    return parts
