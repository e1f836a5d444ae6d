"""The public class, which alone knows both the core and the features.

It holds the models and a state, and swaps them for new ones when a call succeeds.
"""

import copy
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from .adapt.class_priors import ClassPriors, adapt_shares, class_shares, fit_class_priors, keep_class_priors
from .adapt.heads import adapt
from .base import checks
from .base.internals import is_being_exported
from .base.processes import Processes
from .base.settings import computing, without_autocast
from .calibration.records import CalibrationOptions, Scaling
from .data.calls import Call, Collate, Unpack
from .early_exit.cascade import EarlyExit
from .early_exit.choice import can_skip, check_exit, choose_exit
from .evaluation.baselines import fit_baselines
from .export.graph import export
from .extract.model import WrappedModel, wrap_models
from .extract.models import Models
from .io import storage
from .member import Member
from .monitor.explanation import explain
from .monitor.reference import fit_reference
from .passes import fit, predict
from .passes import options as arguments
from .passes.cross_validation import CrossValidation
from .passes.features import Features
from .passes.held_out import HeldOut, calibrate, read_held_out
from .passes.notes import notes
from .passes.prediction import Prediction
from .passes.state import MemberState, Parts, State
from .training.row_weights import auel_weights, indexed
from .weighting.refine import refine_weights


def with_sections(held_out: HeldOut, early_exit: bool, priors: ClassPriors | None = None) -> State:
    """Let each feature fit its section to a new calibration. Those after `choose_exit` see what is served."""
    if early_exit:
        check_exit(held_out)
    steps = (
        fit_class_priors,
        fit_baselines,
        partial(choose_exit, wanted=early_exit),
        fit_reference,
        partial(keep_class_priors, moved=priors),
    )
    with computing(), without_autocast(held_out.models.device):
        for step in steps:
            held_out = step(held_out)
    return held_out.state


def calibrated_like(
    earlier: State, models: Models, state: State, val_data: Any, labelled: bool | None, groups: Any = None
) -> State:
    """Calibrate a state as an `earlier` one was, which may have had fewer members. Without `val_data` it stays."""
    if val_data is None:
        return state
    early_exit = _exits_early(earlier)
    reading = read_held_out(models, state, val_data, "val_data", labelled=labelled, whole=early_exit, groups=groups)
    if earlier.fit and len(reading.state.members) > len(earlier.members):  # This pass may be the first to count them.
        reading = reading._replace(state=reading.state.after(earlier))
    options = earlier.calibration.options if earlier.calibration else CalibrationOptions()
    return with_sections(calibrate(models, reading, options), early_exit, earlier.section(ClassPriors))


def _exits_early(state: State) -> bool:
    return state.section(EarlyExit) is not None


class ProbabilisticEnsemble(nn.Module):
    """Trained models with a Laplace posterior over each one's last layer, used as one mixture.

    Build it with `from_models` or `load`. The models are borrowed, not copied. They are not submodules, so `train()`,
    `parameters()` and type casts do not reach them; `.to(device)` does.

    Wherever a method takes data, that is a DataLoader, any iterable of batches, a Dataset, or an `(X, y)` pair of
    tensors, arrays, DataFrames or lists. With `collate_fn` it may also be a list of examples.
    """

    def __init__(self, *parts: Any) -> None:
        if [type(part) for part in parts] != [Models, State]:
            raise TypeError("Build an ensemble with ProbabilisticEnsemble.from_models(models, train_data, val_data).")
        super().__init__()
        self._parts = Parts(*parts)
        self._lock = threading.RLock()

    @classmethod
    def from_models(
        cls,
        models: nn.Module | Iterable[nn.Module],
        train_data: Any = None,
        val_data: Any = None,
        *,
        folds: Iterable[Any] | None = None,
        groups: Any = None,
        task: str | None = None,
        head: str | Sequence[str | None] | None = None,
        backbone: nn.Module | None = None,
        member_axis: int | None = None,
        unpack: Unpack | None = None,
        collate_fn: Collate | None = None,
        ignore_index: int = -100,
        variance: str | None = None,
        novelty_layers: Sequence[str] | Sequence[Sequence[str] | None] | None = None,
        structure: str = "kron",
        prior_precision: float | str | Sequence[float | None] | Tensor | None = None,
        prior_mean: Any = None,
        backend: str = "closed_form",
        mixture_weights: Sequence[float] | Tensor | None = None,
        draws_per_member: int | None = None,
        seed: int = 0,
        batch_size: int = 256,
        process_group: Any = None,
        progress: bool | None = None,
    ) -> Self:
        """Wrap trained models, fit their posteriors on `train_data` and calibrate on `val_data`.

        Args:
            models: One model or several. They may differ in architecture.
            train_data: The rows that the models were trained on. Without them, `val_data` does both jobs.
            val_data: Rows that the models never saw. Without them there is no calibration and no `novelty`.
            folds: For models from a cross-validation, each one's `(train_indices, held_out_indices)` in `train_data`,
                as a scikit-learn splitter yields them. The held-out rows then stand in for `val_data`.
            groups: One id for each example of the held-out rows, in their order.
                Examples with one id, such as a patient's, are not independent.
            task: "classification", "binary", "multilabel" or "regression". Read from the first batch if None.
            head: The name of the last layer, or one for each model. Found if None.
            backbone: A module that runs once a batch. Its output is every model's input.
            member_axis: If a model returns several members, the axis that they lie on: 0 for a list or a tuple. For one
                such model, the options that are given for each model are given for each of its members.
            unpack: A function from a batch to `(inputs, targets)`, for unusual batches. `inputs` is a tensor, a tuple
                of arguments or a dict of keywords.
            collate_fn: A function from a list of examples to a batch, or a Hugging Face tokenizer, for data given as a
                Dataset or as a list of examples such as strings.
            ignore_index: The label of a row, token or pixel that does not count. In a regression with one result a
                row, −100 is a value like any other.
            variance: For regression members that also predict their noise, the form that it has: "var", "log_var",
                "std", "log_std", "softplus_var" or "softplus_std". They return `(mean, noise)`, or one tensor with
                the means first.
            novelty_layers: The names of the earlier layers that novelty reads, or one such list for each model. Chosen
                if None; `()` reads the head alone.
            structure: The posterior's precision: "kron", "full" or "diag".
            prior_precision: A positive number, or one for each model. Chosen by the evidence if None or "evidence".
                Until held-out labels calibrate it, None keeps the predictions near the models' own, and the others give
                the Laplace posterior itself.
            prior_mean: For each model, its head's anchor: a layer, or its `(weight, bias)`. Zero if None.
            backend: What computes the curvature: "closed_form", "backpack" or "curvlinops". They agree.
            mixture_weights: One weight for each model, scaled to sum to 1. Equal if None.
            draws_per_member: The number of integration points, rounded up to an even one. Regression needs none.
            seed: Fixes the integration points and the sample of held-out rows.
            batch_size: For data given as tensors, arrays or a Dataset.
            process_group: A `torch.distributed` group. Each rank then passes its own shard of the data.
            progress: Whether to show a bar. If None, it shows on long work in a terminal or a notebook.
        """
        found = arguments.model_list(models)
        if backbone is not None:
            arguments.check_model(backbone, "The backbone")
        shared = arguments.shared_options(
            task=task,
            variance=variance,
            structure=structure,
            backend=backend,
            draws_per_member=draws_per_member,
            seed=seed,
            batch_size=batch_size,
            member_axis=member_axis,
            ignore_index=ignore_index,
            backbone=backbone is not None,
            prior_precision=prior_precision,
        )
        for name, function, job in (
            ("unpack", unpack, "a batch to (inputs, targets)"),
            ("collate_fn", collate_fn, "a list of examples to a batch"),
        ):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function from {job}; got {checks.brief(function)}.")
        inside = member_axis is not None and len(found) == 1
        count = (
            arguments.members_listed(head, prior_precision, mixture_weights, novelty_layers, prior_mean)
            if inside
            else len(found)
        )
        own = arguments.member_options(head, prior_precision, prior_mean, novelty_layers, count)
        state = State(shared, tuple(MemberState(0 if inside else i, 1.0, given) for i, given in enumerate(own)))
        weights = None if mixture_weights is None else checks.shares("mixture_weights", mixture_weights, count)
        given = Models(
            wrap_models(found, shared.variance, backbone), unpack, collate_fn, progress, Processes(process_group)
        )
        pe = cls(given, state.weighted(weights))
        is_blank = all(given is None for given in (train_data, val_data, folds, groups))
        return pe if is_blank else pe.fit(train_data, val_data, folds=folds, groups=groups)

    def fit(
        self, train_data: Any, val_data: Any = None, *, folds: Iterable[Any] | None = None, groups: Any = None
    ) -> Self:
        """Fit every member's posterior in one pass, discard any calibration, and calibrate on `val_data` if given.

        If `train_data` is None, `val_data` does both jobs. All that was learnt before is discarded, an adaptation
        too. To learn from new rows and keep the old, call `adapt`. `folds` and `groups` are as in `from_models`.
        """
        if folds is not None and train_data is None:
            raise TypeError("folds holds indices into train_data, so pass the rows that were split as train_data.")
        if groups is not None and val_data is None and folds is None:
            raise TypeError("groups holds the ids of held-out rows, so it needs val_data or folds.")

        def step(models: Models, state: State) -> State:
            if folds is not None and val_data is None:
                held_out = CrossValidation(models, state, train_data, folds, groups).calibrated()
                return with_sections(held_out, early_exit=False)
            if folds is not None:
                state = CrossValidation(models, state, train_data, folds, groups=None).state
            elif train_data is None and val_data is not None:
                state = state.unfitted()
            else:
                state = fit.fit(models, state, train_data)
            return calibrated_like(state, models, state, val_data, labelled=None, groups=groups)

        return self._change(step)

    def calibrate(
        self,
        val_data: Any,
        *,
        groups: Any = None,
        nll_slack: float | None = None,
        class_bias: bool = True,
        foreign: Any = None,
        early_exit: bool = False,
    ) -> Self:
        """Choose the temperature, the bias and the spread, or a regression's noise, and rank novelty.

        Repeating it changes nothing. An ensemble without training rows is fitted on these rows too, unless it has been
        adapted: adapted heads stay as they are. Labelled rows replace any shares from `adapt_shares` by their own.

        Args:
            val_data: At least 20 rows that the models were not trained on. Without targets they only rank novelty,
                and the predictions stay as they are.
            groups: One id for each example of `val_data`, in their order.
                Examples with one id, such as a patient's, are not independent.
            nll_slack: Widens the posterior until the held-out NLL exceeds temperature scaling's by this share. If
                None, it may cost 0.25%, and the spread is at most 1. Regression ignores it.
            class_bias: Whether each class or label may get a bias, which can change `labels`. Pass False if the
                held-out rows' class shares are not those of real use. If they are exactly balanced and the training
                rows are not, the training rows' shares are assumed.
            foreign: At least 10 rows of a kind to flag. They set the weights of novelty's signals.
            early_exit: Whether `predict` runs one member first, and the others only on the examples that it finds
                doubtful or odd. That may cost 1% of NLL on these rows, which need targets. If it would save little, it
                warns and stays off. `add`, `adapt` and `refine_weights` choose the rule again; `fit`, or `calibrate`
                without this option, drops it.
        """
        for name, value in (("class_bias", class_bias), ("early_exit", early_exit)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False; got {value!r}.")
        options = CalibrationOptions(
            None if nll_slack is None else checks.number("nll_slack", nll_slack, 0), class_bias
        )
        if val_data is None:
            raise TypeError("val_data must be held-out rows; got None.")

        def step(models: Models, state: State) -> State:
            whole = early_exit and can_skip(state)
            reading = read_held_out(models, state, val_data, "val_data", whole=whole, groups=groups)
            return with_sections(calibrate(models, reading, options, foreign), early_exit)

        return self._change(step)

    def adapt(self, data: Any, *, groups: Any = None) -> Self:
        """Learn from labelled rows of the kind now in use, in one pass and without the old rows.

        The heads move where the old rows do not constrain them, as far as cross-validation on `data` supports. The
        probabilities, the noise and novelty are then calibrated for rows like these. The models are not changed. Call
        it again whenever there are more rows, with the new ones only. The rows' shares of the classes are learnt too,
        whatever `class_bias` was.

        Args:
            data: At least 20 labelled rows, and better a few hundred, in the order in which they came.
            groups: One id for each example of `data`, in their order.
                Examples with one id, such as a patient's, are not independent.
        """
        return self._change(
            lambda models, state: with_sections(adapt(models, state, data, groups), _exits_early(state))
        )

    def adapt_shares(self, data: Any = None, *, shares: Any = None) -> Self:
        """Move the probabilities to another mix of the classes. The ensemble must have been calibrated with labels.

        Args:
            data: At least 20 rows to estimate the shares from. They need no labels. They are refused if their
                novelty is not what another mix explains, since the estimate would then do harm.
            shares: In place of `data`, one for each column of `probs`, scaled to sum to 1. For multilabel, each label's
                own rate. A Series or a mapping goes by its keys: the classes' numbers, or their names.
        """
        return self._change(lambda models, state: adapt_shares(models, state, data, shares))

    def predict(self, *args: Any, **kwargs: Any) -> Prediction:
        """Return predictions with their uncertainties.

        Call it as you call the models. It also takes one mapping of keywords, the result of `features`, or data in any
        form that `fit` takes, whose targets it ignores. With early exit, it alone skips members.
        """
        return predict.predict(*self._parts, Call(args, kwargs))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the log of `probs`; for multilabel their logits, and for regression the mean.

        It takes what `predict` takes. It is differentiable in its input and leaves the members' `.grad` alone.
        With early exit it gives `predict`'s answers, but runs every member.
        """
        if is_being_exported():
            raise RuntimeError(
                'An ensemble checks its models on each call, so it cannot be traced. Use pe.export("model.pt2", '
                'example), or "model.onnx".'
            )
        return predict.forward(*self._parts, Call(args, kwargs))

    def features(self, *args: Any, **kwargs: Any) -> Features:
        """Run the models once on what `predict` takes. `predict`, `forward` and `sample` accept the result.

        With early exit every member still runs, and `predict` gives the same answers from the result as from the rows.
        """
        return predict.features(*self._parts, Call(args, kwargs))

    def sample(self, x: Any, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Return `(n, *output shape)` draws of the outputs, before the link and without noise.

        Each draw picks a member by its weight and then that member's head, so it is joint over all rows of `x`. For
        rows far from the data, some draws are a certain answer at random, or for regression all are wider. The
        shift of all logits, which a softmax ignores, is left out. `x` is one argument of `predict`; pass several as
        a tuple or a mapping. With early exit it still draws from the whole mixture, unlike `predict`, and warns of it.
        """
        if _exits_early(self._parts.state):
            checks.warn(
                "A joint draw takes one member for all rows, so sample draws from the whole mixture, also for rows "
                "that predict answers with one member. Calibrate without early_exit to make the two agree."
            )
        return predict.sample(*self._parts, Call((x,), {}), n, generator)

    def explain(self, rows: Any) -> Any:
        """Return (B, columns): how much of each row's `novelty_score` each column of a table accounts for.

        That is how far the score falls if the cell is replaced by what the rest of its row leads to expect. An
        unexpected NaN gets infinity. The models run once for each column, so pass only the flagged rows.

        Args:
            rows: A DataFrame, which gives a DataFrame, or a 2-D array or tensor, of at most 256 columns.
        """
        return explain(*self._parts, rows)

    @property
    def members(self) -> Sequence[Member]:
        """The models with their posteriors, in order."""
        return tuple(Member(*self._parts, index) for index in range(len(self._parts.state.members)))

    @property
    def mixture_weights(self) -> Tensor:
        """A copy of the members' weights, which sum to 1."""
        return self._parts.state.weights.to(torch.get_default_dtype(), copy=True)

    @property
    def class_shares(self) -> Tensor:
        """(C,): the shares that the probabilities assume: the held-out rows', until `adapt_shares` is called."""
        return class_shares(self._parts.state).to(torch.get_default_dtype(), copy=True)

    @property
    def spread(self) -> float:
        """The factor on the posterior's standard deviations."""
        return self._scaling.spread

    @property
    def temperature(self) -> float:
        """The divisor of the logits: 1 until calibrated."""
        return self._scaling.temperature

    @property
    def _scaling(self) -> Scaling:
        state = self._parts.state
        return state.applied.scaling if state.fit else Scaling()

    def refine_weights(self, data: Any, *, method: str = "em", prior_rows: float | None = None) -> Self:
        """Choose the mixture weights on held-out rows, in one pass, and recalibrate on them if calibrated.

        Adapted heads stay as they are, and so do shares from `adapt_shares`.

        Args:
            data: Labelled rows that the models were not trained on.
            method: "em" maximises the mixture's likelihood. "bootstrap", "bayesian_bootstrap" and "student_t" apply
                `agnostic_bayes` to the members' log losses; they concentrate on the best members.
            prior_rows: For "em", the strength of the Dirichlet prior, in imagined rows for each member. The default
                is √rows / members, and 0 is the paper's plain form.
        """

        def step(models: Models, state: State) -> State:
            reading = refine_weights(models, state, data, method, prior_rows)
            if state.calibration is None:
                return reading.state
            held_out = calibrate(models, reading, state.calibration.options)
            return with_sections(held_out, _exits_early(state), state.section(ClassPriors))

        return self._change(step)

    def auel_weights(self, data: Any, *, a: float = 0.05) -> Tensor:
        """Return a weight for each row, for training the next member where these members are unsure.

        The weights are the epistemic uncertainty to the power `a`, scaled to mean 1, in the dataset's index order.
        As in the paper, members count equally and calibration is not used. `data` is an indexable Dataset, a
        DataLoader over one, or an `(X, y)` pair.
        """
        models, state = self._parts
        return auel_weights(models, state, indexed(models, state, data, "data"), checks.number("a", a, 0))

    def add(
        self,
        model: nn.Module,
        train_data: Any,
        val_data: Any = None,
        *,
        head: str | None = None,
        prior_precision: float | None = None,
        prior_mean: Any = None,
        novelty_layers: Sequence[str] | None = None,
    ) -> Self:
        """Add a trained model with the weight 1/(N+1). A calibrated ensemble needs `val_data`.

        An adapted ensemble refuses: call `fit`, `add` and `adapt` in that order.

        The keywords are those of `from_models`, for the newcomer. `train_data` may be None if it was so far. With
        `member_axis`, the newcomer must return its members along that axis too.
        """
        (own,) = arguments.member_options(head, prior_precision, prior_mean, novelty_layers, 1)

        def grow(models: Models, state: State) -> State:
            index = len(models.sources)
            arguments.check_model(model, f"Member {index}", [source.given for source in models.sources])
            if state.has_changed_heads:
                raise ValueError(
                    "This ensemble is adapted, and the newcomer would not be. Call fit, then add, and then adapt again."
                )
            if state.calibration is not None and val_data is None:
                raise ValueError("A new member changes the calibration. Pass val_data, so that it can be done again.")
            models.sources = (*models.sources, WrappedModel(model, index, state.options.variance, models.backbone))
            grown = fit.add(models, state, MemberState(index, 1.0, own), train_data)
            labelled = (state.calibration and state.calibration.labelled) or None
            return calibrated_like(state, models, grown, val_data, labelled)

        return self._change(grow)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted state, without the models, to a safetensors file."""
        storage.save(*self._parts, path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        models: nn.Module | Iterable[nn.Module],
        *,
        backbone: nn.Module | None = None,
        unpack: Unpack | None = None,
        collate_fn: Collate | None = None,
    ) -> Self:
        """Read a file that `save` wrote. The modules must have the same weights, and the models the same order."""
        blank = cls.from_models(models, backbone=backbone, unpack=unpack, collate_fn=collate_fn)
        return blank._change(lambda own, _: storage.load(own, path))

    def export(self, path: str | os.PathLike[str], example: Any, *, interval: float | None = None) -> None:
        """Write models, posteriors and calibration as one graph that runs without pe_wrap.

        Its outputs are named as `Prediction`'s fields, and its batch size is dynamic. The file is written only if it
        reproduces `predict` on the example. With early exit the graph gives `predict`'s answers, but runs every member.

        Args:
            path: Ends in ".onnx" (this needs the `onnx` extra) or ".pt2".
            example: One batch of inputs: a tensor, a tuple of arguments or a mapping of keywords.
            interval: For regression, a level such as 0.9. It adds the outputs "low" and "high".
        """
        export(*self._parts, path, example, interval)

    def __dir__(self) -> list[str]:
        """Leave out a property that would refuse, since tools such as `inspect` read all that are listed."""
        priors = self._parts.state.section(ClassPriors)
        return [name for name in super().__dir__() if name != "class_shares" or priors]

    def extra_repr(self) -> str:
        state = self._parts.state
        task = state.fit.likelihood.name if state.fit else state.options.task
        members = (f"({i}): {m!r}, weight={state.members[i].weight:.3g}" for i, m in enumerate(self.members))
        summary = ", ".join([f"task={task!r}", f"structure={state.options.structure!r}", *notes(state)])
        return "\n".join([summary, *members])

    def _change(self, step: Callable[[Models, State], State]) -> Self:
        """Adopt the result of a step that succeeds, with the copy of `Models` that it was given and may change.

        Steps take turns, so that none undoes another's work.
        """
        with self._lock:
            before = self._parts
            models = replace(before.models)
            after = Parts(models, step(models, before.state))
            if self._parts is not before:
                raise RuntimeError("The ensemble was changed while this call was reading its data. Call it again.")
            self._parts = after
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the device that `fn` moves tensors to, and ignore the type."""
        for source in self._parts.models.sources:
            device = source.first_weight.device
            if (target := fn(torch.empty(0, device=device)).device) != device:
                source.model.to(target)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._parts.state.fit is not None:
            destination.update({prefix + name: t for name, t in storage.to_state_dict(self._parts.state).items()})

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, _: Any, strict: bool, missing_keys: list[str], *rest: Any
    ) -> None:
        tensors = {name.removeprefix(prefix): t for name, t in state_dict.items() if name.startswith(prefix)}
        if "description" in tensors:
            self._change(lambda models, _: storage.from_state_dict(models, tensors))
        elif tensors or self._parts.state.fit is not None:
            missing_keys.append(prefix + "description")

    def __getstate__(self) -> dict[str, Any]:
        return self._attributes() | {"_packed": storage.pack(*self._parts)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        parts = attributes.pop("_parts", None) or storage.restored(attributes)
        super().__setstate__(attributes | {"_parts": Parts(*parts), "_lock": threading.RLock()})

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__setstate__(self._attributes() | {"_parts": self._parts})
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the models. Unlike a pickle, the twin keeps the process group and the check for training rows."""
        twin = memo.setdefault(id(self), type(self).__new__(type(self)))
        models, state = self._parts
        copies, backbone = copy.deepcopy(([source.given for source in models.sources], models.backbone), memo)
        sources = wrap_models(copies, state.options.variance, backbone)
        parts = replace(models, sources=sources, unpack=copy.deepcopy(models.unpack, memo)), replace(state)
        twin.__setstate__(copy.deepcopy(self._attributes(), memo) | {"_parts": parts})
        return twin

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_parts", "_lock")}
