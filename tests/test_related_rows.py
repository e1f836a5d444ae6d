"""Rows that come in groups or in time order."""

import copy
import re

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import binom
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pe_wrap import ProbabilisticEnsemble, abstention, evaluate
from pe_wrap.laplace.kron import Kron
from pe_wrap.passes.blocks import Split

from .oracle import assert_close
from .problems import exact_model, flagged

wrap = ProbabilisticEnsemble.from_models


def patients(count, each, classes=3):
    """Return a linear model, and noisy copies of some rows of 40 columns with their labels and ids."""
    model, y = nn.Linear(40, classes).requires_grad_(False), torch.randint(classes, (count,))
    model.weight.copy_(2 * torch.eye(classes, 40)), model.bias.zero_()
    x = (2 * torch.eye(classes, 40)[y] + torch.randn(count, 40)).repeat_interleave(each, 0)
    return model, x + 0.2 * torch.randn_like(x), y.repeat_interleave(each), torch.arange(len(x)) // each


@pytest.mark.parametrize("order", ["as they came", "by class", "by class, unlabelled", "shuffled"])
def test_about_five_percent_of_new_patients_are_flagged(order):
    model, x, y, ids = patients(150, 4)
    rows = {"as they came": torch.arange(600), "shuffled": torch.randperm(600)}.get(order, y.argsort(stable=True))
    groups = pd.Series([f"patient {number}" for number in ids[rows].tolist()]) if order == "shuffled" else None
    given = x[rows] if "unlabelled" in order else (x[rows], y[rows])
    pe = wrap(model, val_data=given, groups=groups, task="classification")
    assert 0.015 < flagged(pe.predict(patients(3000, 1)[1]).novelty) < 0.1


def test_folds_are_blocks_within_sorted_classes_and_across_ranks():
    model, x, y, _ = patients(100, 4)
    (table,) = wrap(model, (x, y)).features(x)._tables
    table = table._replace(targets=F.one_hot(y))
    assert Split.of([table], varied=True).folds[0].equal(torch.arange(400) // 80)

    by_class = y.argsort(stable=True)
    (folds,) = Split.of([table.of_rows(by_class)], varied=True).folds
    for label in range(3):
        own = folds[y[by_class] == label]
        assert (own.diff() >= 0).all()
        assert own.bincount().max() - own.bincount().min() <= 1

    for shards in (torch.arange(400).view(2, 200), torch.arange(400).view(200, 2).T):
        tables = [table.of_rows(own)._replace(rank=rank) for rank, own in enumerate(shards)]
        assert torch.stack(Split.of(tables, varied=True).folds).equal(shards // 80)


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        (np.arange(99), "99 ids, and data has more"),
        (np.arange(101), "101 ids, and data has 100"),
        ([None, *range(99)], "missing"),
        (np.zeros(100), "one id"),
        (np.zeros((100, 2)), "one id for each example"),
    ],
)
def test_faulty_groups_are_refused(groups, cause):
    model, draw = exact_model()
    with pytest.raises(ValueError, match=cause):
        wrap(model, draw(100)).adapt(draw(100), groups=groups)


def test_groups_need_held_out_rows_in_a_fixed_order():
    model, draw = exact_model()
    with pytest.raises(TypeError, match="needs val_data or folds"):
        wrap(model, draw(100), groups=np.arange(100))
    with pytest.raises(ValueError, match="shuffles"):
        wrap(model, draw(100), DataLoader(TensorDataset(*draw(100)), 10, shuffle=True), groups=np.arange(100))


def test_a_rule_and_a_report_count_groups():
    model, x, y, ids = patients(60, 20)
    pe = wrap(model, *(patients(300, 1)[1:3] for _ in range(2)))
    assert binom.cdf(0, 60, 0.02) > 0.1  # So 60 groups can never certify 2%.
    with pytest.warns(UserWarning, match="60 groups cannot certify"):
        assert abstention(pe, (x, y), max_error=0.02, groups=ids).coverage == 0
    assert abstention(pe, (x, y), max_error=0.35, groups=ids).coverage > 0.8

    low, high = evaluate(pe, (x, y), groups=ids).to_dict()["intervals"]["test"]["pe_wrap"]["accuracy"]
    by_patient = (pe.predict(x).labels == y).view(60, 20).float().mean(1)
    assert high - low == pytest.approx(2 * 1.96 * by_patient.std().item() / 60**0.5, rel=0.15)


def stream(task, passing):
    """Return a model, and a function that draws a window, whose law differs from the model's for good or for now."""
    model = nn.Linear(6, 1).requires_grad_(False)
    model.weight.fill_(0.7), model.bias.zero_()
    lasting = torch.randn(6, 1)

    def window(count, moved=True):
        x = torch.randn(count, 6)
        outputs = model(x) + moved * x @ (0.7 * torch.randn(6, 1) if passing else lasting)
        return x, outputs + torch.randn_like(outputs) if task == "regression" else outputs.sigmoid().bernoulli()[:, 0]

    return wrap(model, window(500, False), window(500, False), task=task), window


def nll(pe, rows):
    return -pe.predict(rows[0]).log_prob(rows[1]).mean()


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_changes_that_never_last_are_soon_left_alone_and_reported_so(task, tmp_path):
    never, window = stream(task, passing=True)
    pe, coming = copy.copy(never), tuple(map(torch.cat, zip(*(window(30) for _ in range(200)))))
    for _ in range(12):
        pe.adapt(window(200))
    assert nll(pe, coming) < 1.03 * nll(never, coming) < nll(copy.copy(never).adapt(window(200)), coming)
    out, told = pe.predict(coming[0]), float(re.search(r"([\d.]+)%? expected, going by", repr(pe))[1])
    found = (
        F.mse_loss(out.mean, coming[1]).sqrt()
        if task == "regression"
        else 100 * (out.labels != coming[1]).float().mean()
    )
    assert told == pytest.approx(found.item(), rel=0.2)

    pe.save(tmp_path / "file")
    loaded, new = ProbabilisticEnsemble.load(tmp_path / "file", pe.members[0].model), window(200)
    assert_close(loaded.adapt(new)(coming[0]), pe.adapt(new)(coming[0]))


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_lasting_change_is_learnt_in_full_after_quiet_windows(task):
    pe, window = stream(task, passing=False)
    at_once, coming = copy.copy(pe).adapt(window(600)), window(4000)
    for moved in (False, False, False, True, True, True):
        pe.adapt(window(200, moved))
    assert nll(pe, coming) < 1.06 * nll(at_once, coming)


def test_the_narrow_form_of_a_wide_posterior_gives_the_same_variances():
    mixing = torch.randn(300, 300).double() * torch.arange(1, 301) ** -1.0
    old, phi = (torch.randn(count, 300).double() @ mixing.T + 1 for count in (1000, 40))
    whole = Kron(torch.ones(1).double(), torch.ones(1, 1).double(), *torch.linalg.eigh(old.T @ old / 1000))
    narrow = whole.serving(phi, 1e-4).with_rows(phi[:32], torch.ones(32, 1).double(), None, rows=1000)
    assert narrow.input_vectors.shape == (300, 120)
    inputs = (old.T @ old + phi[:32].T @ phi[:32]) / 1032
    for ridge in (1e-5, 1e-4, 1e-3):
        expected = (phi[32:] @ (inputs + ridge * torch.eye(300)).inverse() * phi[32:]).sum(1)
        assert_close((phi[32:] @ narrow.input_vectors).square() @ (1 / (narrow.input_values + ridge)), expected, 0.02)
