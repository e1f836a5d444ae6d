"""Other shares of the classes, against Bayes' rule and a plain EM."""

import copy
import functools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from pe_wrap import ProbabilisticEnsemble

from .oracle import assert_close
from .problems import mlp, problem, without_doubt
from .test_formats import FORMATS, recorded

wrap = ProbabilisticEnsemble.from_models
OLD = {"classification": [0.5, 0.3, 0.2], "binary": [0.6, 0.4], "multilabel": [0.5, 0.3, 0.2]}
NEW = {"classification": [0.1, 0.1, 0.8], "binary": [0.1, 0.9], "multilabel": [0.1, 0.5, 0.7]}
each_task = pytest.mark.parametrize("task", OLD)


def draw(task, shares, count, seed):
    """Each class or label that a row has adds 2 to a column of its own."""
    generator, shares = torch.Generator().manual_seed(seed), torch.tensor(shares)
    if task == "multilabel":
        y = marks = torch.bernoulli(shares.expand(count, -1), generator=generator)
    else:
        y = torch.multinomial(shares, count, replacement=True, generator=generator)
        marks = torch.eye(len(shares))[y]
    return 2 * marks + torch.randn(marks.shape, generator=generator), y


def bayes(task, shares):
    """Return the model that is right for these shares."""
    shares = torch.tensor(shares)
    weight, bias = 2 * torch.eye(len(shares)), shares.logit() - 2 if task == "multilabel" else shares.log()
    weight, bias = (weight.diff(dim=0), bias.diff()) if task == "binary" else (weight, bias)
    model = nn.Linear(*reversed(weight.shape))
    model.load_state_dict({"weight": weight, "bias": bias})
    return model.requires_grad_(False)


def true_probs(task, shares, x):
    logits = bayes(task, shares)(x)
    if task == "binary":
        return torch.cat([-logits, logits], 1).sigmoid()
    return logits.sigmoid() if task == "multilabel" else logits.softmax(1)


def held_out(task):
    return draw(task, OLD[task], 1500, 1)


@functools.cache
def _calibrated(task):
    return wrap(bayes(task, OLD[task]), draw(task, OLD[task], 1000, 0), held_out(task), prior_precision=1e9)


def calibrated(task="classification"):
    return copy.copy(_calibrated(task))


def em(probs, old):
    new = old
    for _ in range(300):
        moved = probs * new / old
        new = ((moved / moved.sum(1, keepdims=True)).sum(0) + 1) / (len(probs) + len(old))
    return new


@each_task
def test_given_shares_follow_bayes_rule_and_can_be_taken_back(task, tmp_path):
    pe, x = without_doubt(calibrated(task)), draw(task, NEW[task], 200, 2)[0]
    before, old, new = pe.predict(x).probs, pe.class_shares, torch.tensor(NEW[task])
    assert_close(old, OLD[task], 0.05)
    moved = before * new / old
    total = moved + (1 - before) * (1 - new) / (1 - old) if task == "multilabel" else moved.sum(1, keepdim=True)
    pe.adapt_shares(shares=new).save(tmp_path / "file")
    assert "class shares [0.10, " in repr(pe)
    for twin in (pe, ProbabilisticEnsemble.load(tmp_path / "file", pe.members[0].model)):
        assert_close(twin.class_shares, new)
        assert_close(twin.predict(x).probs, moved / total, 1e-3)
        assert (twin.predict(x).probs - true_probs(task, NEW[task], x)).abs().mean() < 0.02
        assert_close(twin.adapt_shares(shares=old).predict(x).probs, before, 1e-4)


@each_task
def test_the_estimate_is_that_of_em_whatever_was_assumed_before(task):
    pe, x = calibrated(task), draw(task, NEW[task], 1000, 2)[0]
    probs, old = pe.predict(x).probs.double().numpy(), pe.class_shares.double().numpy()
    if task == "multilabel":
        expected = [em(np.stack([1 - p, p], 1), np.array([1 - s, s]))[1] for p, s in zip(probs.T, old)]
    else:
        expected = em(probs, old)
    assert_close(pe.adapt_shares(x).class_shares, expected, 1e-2)
    assert_close(pe.class_shares, NEW[task], 0.07)
    assert_close(pe.adapt_shares(shares=[1, 0, 0][: len(old)]).adapt_shares(x).class_shares, expected, 1e-2)


@each_task
def test_the_estimate_does_not_depend_on_earlier_shares_though_members_differ(task):
    case = problem(task)
    pe, x = wrap(case.models, case.train, [column[:200] for column in case.val]), case.test[0][:200]
    expected = pe.adapt_shares(x).class_shares
    assert_close(pe.adapt_shares(shares=[1, 0, 0][: len(expected)]).adapt_shares(x).class_shares, expected, 1e-4)


@each_task
def test_shifted_inputs_are_refused_and_other_shares_are_not(task):
    pe = calibrated(task)
    x = draw(task, NEW[task], 500, 2)[0]
    with pytest.raises(ValueError, match="inputs have shifted.*call adapt"):
        pe.adapt_shares(x + 1.5 * torch.randn_like(x))
    assert torch.equal(pe(x), calibrated(task)(x))
    extremes = torch.eye(len(OLD[task])).clamp(0.02, 0.98).tolist()
    for seed, shares in enumerate([OLD[task], NEW[task], *extremes]):
        for count in (30, 1000):
            calibrated(task).adapt_shares(draw(task, shares, count, 10 + seed)[0])


def test_ranks_from_unlabelled_rows_cannot_vouch_for_the_inputs():
    x = 2 * draw("classification", OLD["classification"], 600, 2)[0]
    pe = calibrated().calibrate(x[:300])
    with pytest.raises(RuntimeError, match="without labels"):
        pe.adapt_shares(x[300:])
    assert_close(pe.adapt_shares(shares=[1, 1, 2]).class_shares, [0.25, 0.25, 0.5])


def test_held_out_shares_that_were_declared_unreal_are_not_assumed():
    task = "classification"
    pe = calibrated().calibrate(draw(task, NEW[task], 500, 2), class_bias=False)
    with pytest.raises(RuntimeError, match="class_bias=False"):
        pe.adapt_shares(shares=OLD[task])


def test_a_class_that_few_held_out_rows_happen_to_lack_is_not_blown_up():
    model, y = nn.Linear(30, 30, bias=False), torch.arange(30).repeat(25)
    model.weight.data = 5 * torch.eye(30)
    x = 5 * torch.eye(30)[y] + torch.randn(750, 30)
    pe = wrap(model, (x[:300], y[:300]), (x[300:329], y[300:329]), prior_precision=1e9)
    before = pe(x)
    assert (pe.adapt_shares(x[330:])(x) - before).abs().max() < 1.2


@pytest.mark.parametrize(
    "shares",
    [
        [1, 1, 8],
        np.array([0.1, 0.1, 0.8]),
        torch.tensor([0.1, 0.1, 0.8], requires_grad=True),
        pd.Series([2] * 8 + [0, 1]).value_counts(),
        pd.Series(pd.Categorical(["ant"] * 8 + ["cat", "bee"], ["cat", "bee", "ant"])).value_counts(),
        {2: 8, 0: 1, 1: 1},
    ],
)
def test_shares_in_any_form(shares):
    assert_close(calibrated().adapt_shares(shares=shares).class_shares, [0.1, 0.1, 0.8])


def test_named_shares_go_by_the_names_of_the_outputs():
    task, names = "multilabel", ["sport", "news", "art"]
    x, y = held_out(task)
    pe = wrap(bayes(task, OLD[task]), val_data=(x[:100], pd.DataFrame(y[:100].numpy(), columns=names)))
    assert_close(pe.adapt_shares(shares=pd.Series(NEW[task], names)[::-1]).class_shares, NEW[task])
    pe = copy.deepcopy(calibrated())
    pe.members[0].model.config = type("Config", (), {"id2label": dict(enumerate(names))})
    assert_close(pe.adapt_shares(shares=pd.Series({"art": 1, "sport": 3, "news": 0})).class_shares, [0.75, 0, 0.25])


@pytest.mark.parametrize(
    ("task", "shares", "message"),
    [
        ("classification", [0.5, 0.5], "each of the 3 columns"),
        ("classification", [1, -1, 1], "not negative"),
        ("classification", [1, np.nan, 1], "finite"),
        ("classification", [0, 0, 0], "not all 0"),
        ("classification", pd.Series([1, 2, 3]).value_counts(), r"got \[1, 2, 3\]"),
        ("classification", pd.Series({"cat": 1, "bee": 1, "ant": 8}), "order of the columns"),
        ("classification", pd.Series([1, 1, 1], [0, 1, 1]), "once"),
        ("binary", 0.3, "each of the 2 columns"),
        ("multilabel", [0.5, 2, 0.1], "between 0 and 1"),
        ("multilabel", {0: 0.5}, "each of the 3 columns"),
    ],
)
def test_shares_that_make_no_sense_are_refused(task, shares, message):
    with pytest.raises(ValueError, match=message):
        calibrated(task).adapt_shares(shares=shares)


def test_other_refusals():
    x, old = held_out("classification")[0], recorded("classification")[0]
    for arguments in ({}, {"data": x, "shares": [1, 1, 1]}):
        with pytest.raises(TypeError, match="either"):
            calibrated().adapt_shares(**arguments)
    with pytest.raises(ValueError, match="19 rows, and at least 20"):
        calibrated().adapt_shares(x[:19])
    with pytest.raises(ValueError, match="a regression has none"):
        problem("regression").wrap().adapt_shares(shares=[1, 1])
    unlabelled = wrap(mlp(inputs=3), x[:50], x[50:100], task="classification")
    for pe in (unlabelled, ProbabilisticEnsemble.load(FORMATS / "1-classification.safetensors", old)):
        with pytest.raises(RuntimeError, match=r"Call calibrate\(val_data\)"):
            pe.adapt_shares(shares=[1, 1, 1])


def test_calibrate_and_adapt_set_the_shares_again_and_refining_keeps_them():
    task = "classification"
    pe, x = calibrated().adapt_shares(shares=NEW[task]), held_out(task)[0][:200]
    assert_close(copy.copy(pe).calibrate(held_out(task))(x), calibrated()(x))
    assert_close(copy.copy(pe).refine_weights(held_out(task))(x), pe(x))
    pe.adapt(draw(task, NEW[task], 400, 2))
    assert_close(pe.class_shares, NEW[task], 0.06)
    assert (pe.adapt_shares(shares=OLD[task]).predict(x).probs - true_probs(task, OLD[task], x)).abs().mean() < 0.04


def test_forward_stays_differentiable_after_inference_mode():
    x = draw("classification", NEW["classification"], 100, 2)[0]
    pe = calibrated()
    with torch.inference_mode():
        pe.adapt_shares(x)
    assert torch.equal(pe(x), calibrated().adapt_shares(x)(x))
    assert torch.autograd.grad(pe(x.requires_grad_())[:, 0].sum(), x)[0].any()
