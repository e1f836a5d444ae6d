"""An ensemble as a scikit-learn estimator, for pipelines, metrics, displays and MAPIE."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from .data.schema import Names, Schema, aligned, columns_of
from .ensemble import ProbabilisticEnsemble
from .extract.models import Models
from .laplace import LIKELIHOODS
from .passes.fit import fit
from .passes.prediction import Prediction
from .passes.state import parts_of

__all__ = ["EnsembleClassifier", "EnsembleRegressor"]

_Rows = tuple[np.ndarray, np.ndarray]
_ACCEPTED: dict[str, Any] = {"allow_nd": True, "ensure_all_finite": "allow-nan"}
"""The models may fill gaps themselves."""
_CHECKED_ROWS = 500


class _Estimator(BaseEstimator):
    ensemble: ProbabilisticEnsemble
    _discrete: bool

    def uncertainty(self, X: Any) -> dict[str, np.ndarray]:
        """Return `total`, `aleatoric` and `epistemic` as arrays, with `novelty` and `novelty_score` if calibrated."""
        fields = self._predict(X).to_dict()
        names = ("total", "aleatoric", "epistemic", "novelty", "novelty_score")
        return {name: fields[name].cpu().double().numpy() for name in names if name in fields}

    @property
    def fitted_(self) -> bool:
        """Exists only on a fitted estimator, which is how MAPIE recognises one."""
        check_is_fitted(self)
        return True

    def __sklearn_is_fitted__(self) -> bool:
        return parts_of(self._current)[1].fit is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_clone__(self) -> Self:
        """Share the networks, which no estimator changes, where `clone` would copy their weights."""
        parameters = self.get_params(deep=False)
        ensemble = ProbabilisticEnsemble(*parts_of(parameters.pop("ensemble")))
        return type(self)(ensemble, **copy.deepcopy(parameters))  # type: ignore[call-arg]

    @property
    def _current(self) -> ProbabilisticEnsemble:
        return getattr(self, "ensemble_", self.ensemble)

    def _validated(self, X: Any, y: Any, X_val: Any, y_val: Any) -> tuple[_Rows, _Rows | None]:
        """Check the rows on a stand-in, so that a `fit` that fails leaves no trace."""
        if (X_val is None) != (y_val is None):
            raise ValueError("Pass X_val and y_val together.")
        stand_in, columns = copy.copy(self), self._columns(X)
        X, X_val = aligned(X, columns), aligned(X_val, columns)
        y_val = aligned(y_val, columns_of(y))
        X, y = validate_data(stand_in, X, y, multi_output=True, **_ACCEPTED)
        if X_val is None:
            return (self._typed(X), y), None
        X_val, y_val = validate_data(stand_in, X_val, y_val, reset=False, multi_output=True, **_ACCEPTED)
        return (self._typed(X), y), (self._typed(X_val), y_val)

    def _fit(self, X: Any, train: _Rows, val: _Rows | None, task: str) -> Self:
        models, state = parts_of(self.ensemble)
        state = state.for_task(state.fit.likelihood.name if state.fit else state.options.task or task)
        state = replace(state, options=replace(state.options, columns=Schema(self._columns(X))))
        fitted = ProbabilisticEnsemble(_for_arrays(models), state).fit(train, val)
        self._check_task(fitted)
        if state.policy is not None and val is not None:
            fitted.calibrate(val, early_exit=True)
        validate_data(self, aligned(X, state.options.columns.inputs), skip_check_array=True)
        self.ensemble_ = fitted
        return self

    def _predict(self, X: Any) -> Prediction:
        check_is_fitted(self)
        models, state = parts_of(self._check_task(self._current))
        # Only `fit` learns the columns' names and number.
        refitted, X = hasattr(self, "ensemble_"), aligned(X, state.options.columns.inputs)
        X = validate_data(self, X, reset=False, **_ACCEPTED) if refitted else check_array(X, **_ACCEPTED)
        batches = iter(np.split(self._typed(X), range(size := state.options.batch_size, len(X), size)))
        return ProbabilisticEnsemble(_for_arrays(models), state).predict(batches)

    def _columns(self, X: Any) -> Names:
        return parts_of(self.ensemble)[1].options.columns.inputs or columns_of(X)

    def _typed(self, X: np.ndarray) -> np.ndarray:
        """Turn whole numbers into floats, unless the model looks them up in an embedding."""
        if X.dtype.kind == "f":
            return X
        return X.astype(np.int64 if parts_of(self.ensemble)[0].sources[0].wants_indices else np.float64)

    def _check_task(self, pe: ProbabilisticEnsemble) -> ProbabilisticEnsemble:
        state = parts_of(pe)[1]
        task, head = state.fitted.likelihood, state.first_head
        if task.discrete != self._discrete or head.position_axes != 1 or head.arranged:
            suitable = " or ".join(name for name, other in LIKELIHOODS.items() if other.discrete == self._discrete)
            raise ValueError(
                f"{type(self).__name__} needs an ensemble with one result a row, for {suitable}; "
                f"this one is for {task.name} and has outputs with {head.ndim + len(head.arranged[1:])} axes."
            )
        return pe


class EnsembleClassifier(ClassifierMixin, _Estimator):
    """A classification, binary or multilabel ensemble as a classifier. A fitted ensemble makes a fitted estimator.

    Args:
        ensemble: The ensemble. It is never changed; `fit` leaves its result in `ensemble_`.
        classes: The label of each output of the models. If None, the names that the ensemble has learnt, or 0, 1,
            ..., or else the sorted labels that `fit` sees.
    """

    _discrete = True

    def __init__(self, ensemble: ProbabilisticEnsemble, classes: Any = None) -> None:
        self.ensemble, self.classes = ensemble, classes

    @property
    def classes_(self) -> np.ndarray:
        """The label of each column of `predict_proba`: sorted, as scikit-learn assumes, unless it is multilabel."""
        labels = self._output_labels
        return labels if parts_of(self._current)[1].fitted.likelihood.name == "multilabel" else np.sort(labels)

    @property
    def _output_labels(self) -> np.ndarray:
        check_is_fitted(self)
        return _labels(getattr(self, "_seen", self._named), _columns(self._current))

    @property
    def _named(self) -> Any:
        """The `classes`, or else the names that the ensemble has learnt."""
        return parts_of(self.ensemble)[1].options.columns.classes or None if self.classes is None else self.classes

    def fit(self, X: Any, y: Any, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Fit the posteriors, not the networks, on the networks' training rows. Held-out rows calibrate them."""
        categories = list(getattr(getattr(y, "dtype", None), "categories", []))
        if self._named is None and categories != sorted(categories):
            raise ValueError(
                f"The outputs could follow the categories {categories} or their sorted order. Pass classes=."
            )
        (rows, y), val = self._validated(X, y, X_val, y_val)
        check_classification_targets(y)
        seen, task = self.classes, "multilabel"
        if y.ndim == 1 or y.shape[1] == 1:
            y, task = column_or_1d(y, warn=True), "classification"
            probe = self._probe(rows)
            outputs, found = _columns(probe), np.unique(y)
            if seen is None and not (found.dtype.kind in "iuf" and np.isin(found, np.arange(outputs)).all()):
                seen = found if self._named is None else self._named
            labels = _labels(seen, outputs)
            if self._named is not None and not np.isin(found, self._named).all():
                _check_numbering(probe, rows, y, _labels(self._named, outputs), by_output=seen is None)
            if val is not None:
                held_out = column_or_1d(val[1])
                val = val[0], _encoded(held_out, _as_numbered(labels, held_out))
            labels = _as_numbered(labels, y)
            y, seen = _encoded(y, labels), None if seen is None else labels
        self._fit(X, (rows, y), val, task)
        self._seen = seen
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return (rows, classes) probabilities, in the order of `classes_`."""
        out = self._predict(X)
        probs = out.probs.cpu().double().numpy()
        if out.labels.ndim == 2:
            return probs
        # Rows that summed to 1 in float32 would fail scikit-learn's float64 checks.
        return probs[:, self._output_labels.argsort()] / probs.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest labels; for multilabel, a 0/1 matrix."""
        labels = self._predict(X).labels.cpu().numpy()
        if (labels < 0).any():
            raise ValueError("A model gave NaN for some rows of X, so they have no label.")
        return labels if labels.ndim == 2 else self._output_labels[labels]

    def _probe(self, rows: np.ndarray) -> ProbabilisticEnsemble:
        """Return the ensemble for arrays, after a trial fit on two rows if it is unfitted."""
        models, state = parts_of(self.ensemble)
        models = _for_arrays(models)
        if state.fit is None:
            options = replace(state.options, task=state.options.task or "classification", structure="diag")
            state = fit(models, replace(state, options=options), rows[:2])
        return self._check_task(ProbabilisticEnsemble(models, state))


class EnsembleRegressor(RegressorMixin, _Estimator):
    """A regression ensemble as a regressor. A fitted ensemble makes a fitted estimator.

    Args:
        ensemble: The ensemble. It is never changed; `fit` leaves its result in `ensemble_`.
    """

    _discrete = False

    def __init__(self, ensemble: ProbabilisticEnsemble) -> None:
        self.ensemble = ensemble

    def fit(self, X: Any, y: Any, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Fit the posteriors, not the networks, on the networks' training rows. Held-out rows calibrate them."""
        return self._fit(X, *self._validated(X, y, X_val, y_val), "regression")

    def predict(self, X: Any, return_std: bool = False) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Return the mean, (rows,) or (rows, outputs), and if `return_std` its deviation with the noise included."""
        out = self._predict(X)
        mean, deviation = (
            value.reshape(len(value), -1).squeeze(1).cpu().double().numpy() for value in (out.mean, out.total.sqrt())
        )
        return (mean, deviation) if return_std else mean

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _for_arrays(models: Models) -> Models:
    return replace(models, unpack=None, collate=None) if models.unpack or models.collate else models


def _columns(pe: ProbabilisticEnsemble) -> int:
    state = parts_of(pe)[1]
    return state.fitted.likelihood.columns(state.first_head.outputs)


def _labels(classes: Any, outputs: int) -> np.ndarray:
    labels = np.arange(outputs) if classes is None else np.asarray(classes)
    if labels.shape != (outputs,) or len(np.unique(labels)) != outputs:
        raise ValueError(
            f"The models predict {outputs} classes, which cannot be matched to the {labels.size} class labels "
            f"{labels.tolist()[:10]}. Pass classes=, with the label of each output in order."
        )
    return labels


def _as_numbered(labels: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each label's place among the sorted ones if `y` holds just those, or else the labels.

    `cross_val_predict`, Voting and Stacking renumber `y` so before they call `fit`.
    """
    is_renumbered = y.dtype.kind in "iu" and set(y.tolist()) == set(range(len(labels)))
    return labels.argsort().argsort() if is_renumbered else labels


def _check_numbering(
    pe: ProbabilisticEnsemble, X: np.ndarray, y: np.ndarray, names: np.ndarray, by_output: bool
) -> None:
    """Numbers in place of names may count the outputs or the sorted names. Refuse them if the other reading fits."""
    places = _as_numbered(names, y)
    if places is names or (places == np.arange(len(names))).all():
        return
    some, size = slice(None, None, max(1, len(y) // _CHECKED_ROWS)), parts_of(pe)[1].options.batch_size
    outputs = pe.predict(iter(np.split(X[some], range(size, len(y[some]), size)))).labels.cpu().numpy()
    as_outputs, as_places = outputs == y[some], places[outputs] == y[some]
    taken, other = (as_outputs, as_places) if by_output else (as_places, as_outputs)
    if other.sum() - taken.sum() > 3 * np.sqrt((other != taken).sum()):  # A sign test, at three deviations.
        cause = "the sorted names, as a meta-estimator's do" if by_output else "the outputs, and not the sorted names"
        raise ValueError(
            f"y holds numbers in place of the classes {names.tolist()[:10]}, and they seem to count {cause}. "
            "Pass y by name, with classes=."
        )


def _encoded(y: np.ndarray, labels: np.ndarray) -> np.ndarray:
    index = {label: position for position, label in enumerate(labels.tolist())}
    if unknown := set(y.tolist()) - index.keys():
        raise ValueError(f"y holds labels that are not among the classes: {sorted(unknown)[:10]}.")
    return np.array([index[label] for label in y.tolist()])
