"""Abstention on rows, and the choice of rows to label."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pe_wrap import ProbabilisticEnsemble, abstention, select
from pe_wrap.selective.selection import _greedy

from .problems import TASKS, Tagger, problem, rows, sentences

wrap = ProbabilisticEnsemble.from_models


@pytest.mark.parametrize("task", TASKS[:3])
def test_a_rule_is_a_plain_threshold_and_never_answers_nan(task):
    case = problem(task)
    pe, (x, y) = case.wrap(calibrated=True), rows(task, 10_000, 7)
    target = 0.2 if task == "multilabel" else 0.08
    rule = pickle.loads(pickle.dumps(abstention(pe, case.test, max_error=target)))
    x[0, 0] = torch.nan
    out = pe.predict(x)
    answered, probs = rule(out), out.probs.numpy()
    scores = np.maximum(probs, 1 - probs).min(-1) if task == "multilabel" else probs.max(-1)
    assert answered.tolist() == (scores >= rule.threshold).tolist()
    assert not answered[0]
    assert 0.6 * target < (out.labels != y).view(len(y), -1).any(1)[answered].float().mean() < target
    assert answered.float().mean() == pytest.approx(rule.coverage, abs=0.03)


def test_a_target_out_of_reach_gives_the_best_that_is_in_reach():
    case = problem()
    pe, few = case.wrap(calibrated=True), tuple(column[:200] for column in case.test)
    with pytest.warns(UserWarning, match="cannot certify max_error=0.001.*about max_error="):
        rule = abstention(pe, few, max_error=0.001)
    assert not rule(pe.predict(few[0])).any()
    assert abstention(pe, few, max_error=rule.best_error).coverage > 0


def test_abstention_names_what_would_void_its_guarantee():
    case = problem()
    with pytest.raises(ValueError, match="used to calibrate"):
        abstention(case.wrap(calibrated=True), case.val, max_error=0.1)
    with pytest.raises(ValueError, match="regression has none"):
        abstention(problem("regression").wrap(), case.test, max_error=0.1)
    with pytest.raises(ValueError, match="soft or missing"):
        abstention(case.wrap(), (case.test[0], case.test[0][:, :3].softmax(1)), max_error=0.1)
    with pytest.raises(ValueError, match="max_error must"):
        abstention(case.wrap(), case.test, max_error=2)


@pytest.mark.parametrize("task", TASKS)
def test_the_picked_rows_are_in_doubt_and_are_not_copies_of_each_other(task):
    case, calls = problem(task), []
    pe, x = case.wrap(), case.test[0][:300]
    pool = x.repeat(10, 1)
    pool[:5] = torch.nan
    case.models[0].register_forward_hook(lambda _, args, output: calls.append(len(output)))
    picked = select(pe, pool, 12)
    assert sum(calls) == len(pool)
    assert len((picked % 300).unique()) == 12
    field = "epistemic" if task == "regression" else "aleatoric"
    assert getattr(pe.predict(pool[picked]), field).mean() > 1.5 * getattr(pe.predict(x), field).mean()


def test_copies_do_not_crowd_out_other_rows_and_come_last(monkeypatch):
    monkeypatch.setattr("pe_wrap.selective.selection._CANDIDATES", 50)
    case = problem()
    picked = select(case.wrap(), case.test[0][:40].repeat(50, 1), 45)
    assert sorted((picked[:40] % 40).tolist()) == list(range(40))
    assert len(picked.unique()) == 45


def test_each_pick_takes_the_most_variance_from_the_rows_in_doubt():
    doubts, points = torch.rand(40), torch.nn.functional.normalize(torch.randn(40, 6))
    picked = _greedy(doubts, points, 10).tolist()

    def left(rows):
        covariance = (torch.eye(6) + points[rows].T @ points[rows]).inverse()
        return doubts @ (points @ covariance * points).sum(1)

    for step, row in enumerate(picked):
        gains = {i: doubts[i] * (left(picked[:step]) - left([*picked[:step], i])) for i in range(40)}
        assert row == max(gains.keys() - set(picked[:step]), key=gains.get)


def test_a_long_pool_keeps_the_rows_most_in_doubt(monkeypatch):
    monkeypatch.setattr("pe_wrap.selective.selection._CANDIDATES", 50)
    case = problem()
    probs = torch.stack([model(case.test[0]).softmax(1) for model in case.models]).mean(0)
    assert torch.isin(select(case.wrap(), case.test, 12), probs.topk(2).values.diff()[:, 0].topk(50).indices).all()


def test_select_takes_sentences_and_refuses_what_has_no_indices():
    assert sorted(select(wrap(Tagger(), [sentences(50)]), [sentences(4), sentences(5)], 9).tolist()) == list(range(9))
    case = problem()
    shuffled = DataLoader(TensorDataset(case.test[0]), 8, shuffle=True)
    wrapper = type("Wrapper", (), {"__iter__": lambda self: iter(self.inner)})()
    wrapper.inner = shuffled
    for loader in (
        shuffled,
        DataLoader(shuffled.dataset, batch_sampler=shuffled.batch_sampler),
        wrapper,
        iter(shuffled),
    ):
        with pytest.raises(ValueError, match="shuffles"):
            select(case.wrap(), loader, 3)
    with pytest.raises(ValueError, match="5 usable rows"):
        select(case.wrap(), case.test[0][:5], 6)


def test_a_pool_is_judged_by_its_order_and_not_by_its_name():
    class RandomCrops(TensorDataset):
        pass

    class Mixer(torch.utils.data.Sampler):
        def __iter__(self):
            return iter(torch.randperm(50).tolist())

    case = problem()
    pe, x = case.wrap(), case.test[0][:50]
    assert select(pe, RandomCrops(x), 5).equal(select(pe, x, 5))
    with pytest.raises(ValueError, match="shuffles"):
        select(pe, DataLoader(TensorDataset(x), 10, sampler=Mixer()), 5)
