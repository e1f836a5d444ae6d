"""The public class. It holds one `Engine` and swaps it for a new one when a call succeeds."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import arguments, inference, options, storage
from .capture.backbone import Backbone
from .capture.features import Features
from .data.calls import Call, Unpack
from .data.indexed import Indexed
from .engine import NLL_SLACK, Engine
from .export import export
from .fitting.collective import Collective
from .member import Member
from .predictive.prediction import Prediction
from .training.row_weights import auel_weights
from .weighting.refine import refine_weights


class ProbabilisticEnsemble(nn.Module):
    """Trained models with a Laplace posterior over each one's last layer, used as one mixture.

    Build it with `from_models` or `load`. The models are borrowed, not copied. They are not submodules, so `train()`,
    `parameters()` and type casts do not reach them; `.to(device)` does.

    Wherever a method takes data, that is a DataLoader, any iterable of batches, a Dataset, or an `(X, y)` pair of
    tensors or arrays.
    """

    def __init__(self, _engine: Engine) -> None:
        if not isinstance(_engine, Engine):
            raise TypeError("Build an ensemble with ProbabilisticEnsemble.from_models(models, train_data, val_data).")
        super().__init__()
        self._engine = _engine

    @classmethod
    def from_models(
        cls,
        models: nn.Module | Iterable[nn.Module],
        train_data: Any = None,
        val_data: Any = None,
        *,
        task: str | None = None,
        head: str | Sequence[str | None] | None = None,
        unpack: Unpack | None = None,
        variance: str | None = None,
        structure: str = "kron",
        prior_precision: float | Sequence[float | None] | Tensor | None = None,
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
            train_data: The rows that the models were trained on. Without it the ensemble is unfitted.
            val_data: Held-out rows. Without them there is no calibration and no `novelty`.
            task: "classification", "binary", "multilabel" or "regression". Read from the first batch if None.
            head: The name of the last layer, or one for each model. Found if None.
            unpack: A function from a batch to `(inputs, targets)`, for unusual batches. `inputs` is a tensor, a tuple
                of arguments or a dict of keywords.
            variance: For regression members that also predict their noise, the form that it has: "var", "log_var",
                "std", "log_std", "softplus_var" or "softplus_std". They return `(mean, noise)`, or one tensor with
                the means first.
            structure: The posterior's precision: "kron", "full" or "diag".
            prior_precision: A positive number, or one for each model. Chosen by the evidence if None.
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
        shared = arguments.shared_options(task, variance, structure, backend, draws_per_member, seed, batch_size)
        if unpack is not None and not callable(unpack):
            raise TypeError(f"unpack must be a function from a batch to (inputs, targets); got {unpack!r}.")
        if train_data is None and val_data is not None:
            raise ValueError("val_data calibrates posteriors that are fitted on train_data, so pass train_data too.")
        weights = [1.0] * len(found) if mixture_weights is None else mixture_weights
        engine = Engine(
            backbones=tuple(Backbone(model, index, shared.variance) for index, model in enumerate(found)),
            shared=shared,
            own=arguments.member_options(head, prior_precision, prior_mean, len(found)),
            weights=options.shares("mixture_weights", weights, len(found)),
            unpack=unpack,
            progress=progress,
            collective=Collective(process_group),
        )
        return cls(engine) if train_data is None else cls(engine).fit(train_data, val_data)

    def fit(self, train_data: Any, val_data: Any = None) -> Self:
        """Fit every member's posterior in one pass, discard any calibration, and calibrate on `val_data` if given."""
        self._engine = self._engine.refitted(train_data).calibrated_on(val_data)
        return self

    def calibrate(self, val_data: Any, *, nll_slack: float = NLL_SLACK) -> Self:
        """Choose `spread` and `temperature`, or a regression's noise, and rank novelty, on held-out rows.

        It starts from the fitted state, so repeating it changes nothing.

        Args:
            val_data: At least 20 rows that the models were not trained on.
            nll_slack: The share by which held-out NLL may exceed the temperature-scaled plain ensemble's. The
                posterior is widened until it does. Regression ignores it.
        """
        nll_slack = options.number("nll_slack", nll_slack, 0)
        self._engine = self._engine.calibrated(*self._engine.held_out(val_data, "val_data", True), nll_slack)
        return self

    def predict(self, *args: Any, **kwargs: Any) -> Prediction:
        """Return predictions with their uncertainties.

        Call it as you call the models. It also takes one mapping of keywords, the result of `features`, or one
        DataLoader, Dataset or iterator, whose targets it ignores.
        """
        return inference.predict(self._engine, Call(args, kwargs))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the log of `probs`; for multilabel their logits, and for regression the mean.

        It takes what `predict` takes. It is differentiable in its input and leaves the members' `.grad` alone.
        """
        return inference.forward(self._engine, Call(args, kwargs))

    def features(self, *args: Any, **kwargs: Any) -> Features:
        """Run the backbones once on what `predict` takes. `predict`, `forward` and `sample` accept the result."""
        return inference.features(self._engine, Call(args, kwargs))

    def sample(self, x: Any, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Return `(n, *output shape)` draws of the outputs, before the link and without noise.

        Each draw picks a member by its weight and then that member's head, so it is joint over all rows of `x`. The
        shift of all logits, which a softmax ignores, is left out. `x` is one argument of `predict`; pass several as
        a tuple or a mapping.
        """
        return inference.sample(self._engine, Call((x,), {}), n, generator)

    @property
    def members(self) -> Sequence[Member]:
        """The models with their posteriors, in order."""
        return tuple(Member(self._engine, index) for index in range(len(self._engine.backbones)))

    @property
    def mixture_weights(self) -> Tensor:
        """A copy of the members' weights, which sum to 1."""
        return self._engine.weights.to(torch.get_default_dtype(), copy=True)

    @property
    def spread(self) -> float:
        """The factor on the posterior's standard deviations: 1 until calibrated."""
        return self._engine.calibration.spread if self._engine.calibration else 1.0

    @property
    def temperature(self) -> float:
        """The divisor of the logits: 1 until calibrated."""
        return self._engine.calibration.temperature if self._engine.calibration else 1.0

    def refine_weights(self, data: Any, *, method: str = "em", prior_rows: float | None = None) -> Self:
        """Choose the mixture weights on held-out rows, in one pass, and recalibrate on them if calibrated.

        Args:
            data: Labelled rows that the models were not trained on.
            method: "em" maximises the mixture's likelihood. "bootstrap", "bayesian_bootstrap" and "student_t" apply
                `agnostic_bayes` to the members' log losses; they concentrate on the best members.
            prior_rows: For "em", the strength of the Dirichlet prior, in imagined rows for each member. The default
                is √rows / members, and 0 is the paper's plain form.
        """
        self._engine = refine_weights(self._engine, data, method, prior_rows)
        return self

    def auel_weights(self, data: Any, *, a: float = 0.05) -> Tensor:
        """Return a weight for each row, for training the next member where these members are unsure.

        The weights are the epistemic uncertainty to the power `a`, scaled to mean 1, in the dataset's index order.
        As in the paper, members count equally and calibration is not used. `data` is an indexable Dataset, a
        DataLoader over one, or an `(X, y)` pair.
        """
        indexed = Indexed.of(data, self._engine.shared.batch_size, "data")
        return auel_weights(self._engine, indexed, options.number("a", a, 0))

    def add(
        self,
        model: nn.Module,
        train_data: Any,
        val_data: Any = None,
        *,
        head: str | None = None,
        prior_precision: float | None = None,
        prior_mean: Any = None,
    ) -> Self:
        """Add a trained model with the weight 1/(N+1). A calibrated ensemble needs `val_data`.

        The keywords are those of `from_models`, for the newcomer.
        """
        engine = self._engine
        arguments.check_model(model, len(engine.backbones), [backbone.given for backbone in engine.backbones], 3)
        if engine.calibration is not None and val_data is None:
            raise ValueError("A new member changes the calibration. Pass val_data, so that it can be done again.")
        (own,) = arguments.member_options(head, prior_precision, prior_mean, 1)
        grown = engine.with_member(Backbone(model, len(engine.backbones), engine.shared.variance), own, train_data)
        self._engine = grown.calibrated_on(val_data, engine.calibration.nll_slack if engine.calibration else NLL_SLACK)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted state, without the models, to a safetensors file."""
        storage.save(self._engine, path)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], models: nn.Module | Iterable[nn.Module], *, unpack: Unpack | None = None
    ) -> Self:
        """Read a file that `save` wrote. `models` must have the same weights, in the same order."""
        return cls(storage.load(path, cls.from_models(models, unpack=unpack)._engine))

    def export(self, path: str | os.PathLike[str], example: Any) -> None:
        """Write models, posteriors and calibration as one graph that runs without pe_wrap.

        Its outputs are named as `Prediction`'s fields, and its batch size is dynamic. The file is written only if it
        reproduces `predict` on the example.

        Args:
            path: Ends in ".onnx" (this needs the `onnx` extra) or ".pt2".
            example: One batch of inputs: a tensor, a tuple of arguments or a mapping of keywords.
        """
        export(self._engine, path, example)

    def extra_repr(self) -> str:
        engine = self._engine
        state = "unfitted" if engine.fit is None else "fitted, not calibrated"
        if engine.calibration is not None:
            state = f"calibrated, spread={self.spread:.3g}, temperature={self.temperature:.3g}"
        task = engine.fit.task if engine.fit else engine.shared.task
        members = (f"({i}): {m!r}, weight={engine.weights[i]:.3g}" for i, m in enumerate(self.members))
        return "\n".join([f"task={task!r}, structure={engine.shared.structure!r}, {state}", *members])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the device that `fn` moves tensors to, and ignore the type."""
        for backbone in self._engine.backbones:
            device = backbone.first_weight.device
            if (target := fn(torch.empty(0, device=device)).device) != device:
                backbone.given.to(target)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._engine.fit is not None:
            tensors, text = storage.encode(self._engine)
            tensors["description"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
            destination.update({prefix + name: tensor.clone() for name, tensor in tensors.items()})

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, _: Any, strict: bool, missing_keys: list[str], *rest: Any
    ) -> None:
        tensors = {name.removeprefix(prefix): t for name, t in state_dict.items() if name.startswith(prefix)}
        if "description" in tensors:
            text = tensors.pop("description").cpu().numpy().tobytes().decode(errors="replace")
            self._engine = storage.decode(tensors, text, self._engine, "The state dict")
        elif tensors or self._engine.fit is not None:
            missing_keys.append(prefix + "description")


def engine_of(pe: ProbabilisticEnsemble) -> Engine:
    """Return the state of an ensemble that a user passed to one of the package's functions."""
    if not isinstance(pe, ProbabilisticEnsemble):
        raise TypeError(f"Expected a ProbabilisticEnsemble; got {type(pe).__name__}. Wrap models with from_models.")
    return pe._engine
