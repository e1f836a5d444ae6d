"""Columns of every library and type are read as the plain numbers or names that they hold."""

import types

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.model_selection import cross_val_predict
from torch import nn

from pe_wrap import ProbabilisticEnsemble
from pe_wrap.sklearn import EnsembleClassifier

from .oracle import assert_close

wrap, NAMES = ProbabilisticEnsemble.from_models, ["c", "a", "b"]


def problem(rows=100):
    model, x = nn.Linear(4, 3).requires_grad_(False), torch.randn(rows, 4)
    model.weight.copy_(3 * torch.eye(3, 4))
    return model, x, torch.multinomial(model(x).softmax(1), 1)[:, 0]


@pytest.mark.parametrize("dtype", ["Int64", "UInt8", "int8", "int32[pyarrow]", "category", "polars"])
def test_whole_numbers_reach_an_embedding(dtype):
    model, x = nn.Sequential(nn.Embedding(10, 4), nn.Flatten(), nn.Linear(12, 3)), torch.randint(10, (40, 3))
    frame = pl.DataFrame(x.numpy()).cast(pl.Int16) if dtype == "polars" else pd.DataFrame(x.numpy()).astype(dtype)
    pe = wrap(model, (frame, torch.randint(3, (40,))), prior_precision=1e12)
    assert_close(pe.predict(frame).probs, model(x).softmax(1), 1e-4)


@pytest.mark.parametrize("make", [pd.Series, pd.DataFrame])
@pytest.mark.parametrize("dtype", ["Float64", "double[pyarrow]", "int64[pyarrow]"])
def test_nullable_and_arrow_targets_are_numbers(make, dtype):
    model, x = nn.Linear(4, 1), torch.randn(60, 4)
    y = (model(x).detach()[:, 0] + torch.randn(60)).round().double()
    y[3] = torch.nan
    given = make(y.numpy()).astype(dtype)
    found, expected = (wrap(model, val_data=(x, own), task="regression").predict(x) for own in (given, y))
    assert_close(found.log_prob(given), expected.log_prob(y))


@pytest.mark.parametrize(
    "make",
    [
        lambda names: pd.Series(names, dtype="string"),
        lambda names: pd.Series(names).convert_dtypes(dtype_backend="pyarrow"),
        lambda names: pd.DataFrame({"y": names}).convert_dtypes(),
        lambda names: [pd.NA, *names[1:]],
        pl.Series,
        lambda names: pl.DataFrame({"y": names}),
        lambda names: pl.Series(names, dtype=pl.Categorical),
    ],
)
def test_names_with_a_gap_are_looked_up(make):
    model, x, y = problem()
    model.config = types.SimpleNamespace(id2label=dict(enumerate(NAMES)))
    given, numbers = make([None, *(NAMES[k] for k in y[1:])]), torch.cat([torch.tensor([-100]), y[1:]])
    out = wrap(model, val_data=(x[1:], given[1:])).predict(x)
    assert_close(out.log_prob(given), wrap(model, val_data=(x[1:], y[1:])).predict(x).log_prob(numbers))


def test_only_categories_with_an_order_name_the_outputs():
    model, x, y = problem()
    names, expected = [NAMES[k] for k in y], wrap(model, val_data=(x, y)).temperature
    for given in (pl.Series(names, dtype=pl.Enum(NAMES)), pd.DataFrame({"y": pd.Categorical(names, NAMES)})):
        assert wrap(model, val_data=(x, given)).temperature == pytest.approx(expected)
    with pytest.raises(ValueError, match="which outputs they stand for"):
        wrap(model, val_data=(x, pl.Series(names, dtype=pl.Categorical)))


def test_explain_follows_the_columns_of_a_polars_frame():
    (model, x, y), names = problem(300), list("abcd")
    pe, rows = wrap(model, val_data=(pl.DataFrame(x.numpy(), names), y)), x[:2] + torch.tensor([30.0, 0, 0, 0])
    found = pe.explain(pl.DataFrame(rows.numpy(), names)[list("bcad")])
    assert_close(found, pe.explain(rows)[:, [1, 2, 0, 3]], 1e-4)
    assert found.argmax(1).tolist() == [2, 2]


@pytest.mark.parametrize("classes", [NAMES, [3, 1, 2]])
def test_classes_survive_the_renumbering_of_meta_estimators(classes):
    model, x, y = problem()
    classifier = EnsembleClassifier(wrap(model, prior_precision=1e12), classes=classes)
    rows, labels, expected = x.numpy(), np.array(classes)[y], model(x).softmax(1)[:, [1, 2, 0]]
    assert_close(cross_val_predict(classifier, rows, labels, cv=2, method="predict_proba"), expected, 1e-4)
    voting = VotingClassifier([("pe", classifier)]).fit(rows, labels)
    assert voting.predict(rows).tolist() == [classes[k] for k in model(x).argmax(1)]
    assert_close(StackingClassifier([("pe", classifier)], cv=2).fit(rows, labels).transform(rows), expected, 1e-4)


def test_numbers_in_place_of_names_are_refused_if_they_count_otherwise():
    model, x, y = problem(200)
    names = pd.Series(pd.Categorical.from_codes(y.numpy(), NAMES))
    with pytest.raises(ValueError, match="count the outputs"):
        EnsembleClassifier(wrap(model), classes=NAMES).fit(x.numpy(), y.numpy())
    learnt = EnsembleClassifier(wrap(model, (x, names)))
    assert learnt.fit(x.numpy(), y.numpy()).score(x.numpy(), y.numpy()) > 0.6
    with pytest.raises(ValueError, match="count the sorted names"):
        cross_val_predict(learnt, x.numpy(), names.to_numpy(), cv=2, method="predict_proba")


def test_a_none_takes_no_name_among_an_exported_graphs_inputs(tmp_path):
    class Two(nn.Linear):
        def forward(self, left, right, extra=None):
            return super().forward(left + 3 * right)

    left, right = torch.randn(2, 40, 2)
    pe = wrap(Two(2, 1), [{"left": left, "right": right, "labels": torch.randn(40, 1)}])
    pe.export(tmp_path / "pe.onnx", {"extra": None, "left": left, "right": right})
    found = onnxruntime.InferenceSession(tmp_path / "pe.onnx").run(
        ["mean"], {"left": left.numpy(), "right": right.numpy()}
    )
    assert_close(found[0], pe.predict(left, right).mean, 1e-4)
