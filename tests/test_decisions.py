"""Abstention and the monitor by simulation where the truth is known, and the choice of rows to label."""

import json
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from scipy.stats import binom
from torch.utils.data import DataLoader, TensorDataset

from pe_wrap import Monitor, ProbabilisticEnsemble, abstention, plot, select
from pe_wrap.decisions.abstention import certified_threshold
from pe_wrap.decisions.selection import _greedy

from .problems import TASKS, Tagger, exact_model, problem, rows, sentences

wrap = ProbabilisticEnsemble.from_models
plt.switch_backend("agg")


@pytest.mark.parametrize("overconfidence", [1, 3])
def test_the_threshold_keeps_its_promise_and_answers_nearly_as_many_as_hindsight(overconfidence):
    # A row's chance to be wrong is u⁴ / 3 for uniform u, so answering the share c of rows risks c⁴ / 15.
    random, shares = np.random.default_rng(0), []
    for _ in range(400):
        chances = random.random(2000) ** 4 / 3
        threshold = certified_threshold(1 - chances / overconfidence, random.random(2000) < chances, 0.03, 0.9)
        shares.append(min(1, 3 * overconfidence * (1 - threshold)) ** 0.25 if threshold <= 1 else 0)
    best = (15 * 0.03) ** 0.25
    assert 0 < np.mean(np.array(shares) > best) <= 0.1
    assert np.mean(shares) > 0.85 * best


def test_the_threshold_is_an_exact_binomial_test():
    for errors in range(20, 50):
        threshold = certified_threshold(np.full(1000, 0.99), np.arange(1000) < errors, 0.04, 0.9)
        # The largest share of the risk that one start has is 0.35, and three quarters of that are spent.
        assert (threshold == 0) == (binom.cdf(errors, 1000, 0.04) <= 0.75 * 0.035)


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
    with pytest.warns(UserWarning, match="used to calibrate"):
        abstention(case.wrap(calibrated=True), case.val, max_error=0.1)
    with pytest.raises(ValueError, match="regression has none"):
        abstention(problem("regression").wrap(), case.test, max_error=0.1)
    with pytest.raises(ValueError, match="tokens or pixels"):
        abstention(wrap(Tagger(), [sentences(20)]), [sentences(20)], max_error=0.1)
    with pytest.raises(ValueError, match="soft or missing"):
        abstention(case.wrap(), (case.test[0], case.test[0][:, :3].softmax(1)), max_error=0.1)
    with pytest.raises(ValueError, match="max_error must"):
        abstention(case.wrap(), case.test, max_error=2)


def test_long_ordinary_streams_raise_no_alarm_however_the_held_out_rows_fell():
    model, draw = exact_model()
    pe, stream = wrap(model, draw(2000)), draw(20_000)[0]
    outs = [(Monitor(pe.calibrate(draw(100)[0])), pe.predict(stream)) for _ in range(12)]
    # A monitor that trusted the nominal 5% would fire on these.
    assert max((out.novelty > 0.95).float().mean() for _, out in outs) > 0.07
    assert not any(monitor.update(out).alarm for monitor, out in outs)


def drifting(task="classification", calm=20_000):
    case, x = problem(task), torch.randn(calm + 1500, 4)
    x[calm:, 3] += 9 * (torch.rand(1500) < 0.2)
    return wrap(case.models, case.train, tuple(column[:300] for column in case.val)), x


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_late_drift_is_seen_quickly_and_dated(task):
    pe, x = drifting(task)
    monitor = Monitor(pe)
    with torch.inference_mode():
        monitor.update(x[:9000])
    status = monitor.update(x[9000:])
    assert status.alarm
    assert 20_000 < status.raised_at < 20_500
    assert status.since == pytest.approx(20_000, abs=100)
    assert "early_layer" in status.signals
    shares, edges, _ = plot.drift(monitor).patches[0].get_data()
    assert (shares * np.diff(edges)).sum() == pytest.approx((pe.predict(x).novelty > 0.95).sum().item())
    plt.close("all")


def test_neither_batches_nor_a_restart_change_the_verdict():
    pe, x = drifting(calm=3000)
    out, pieces = pe.predict(x), Monitor(pe)
    expected, size = Monitor(pe).update(out), len(json.dumps(pieces.state_dict()))
    for start in range(0, len(x), 700):
        saved, pieces = json.dumps(pickle.loads(pickle.dumps(pieces)).state_dict()), Monitor(pe)
        pieces.load_state_dict(json.loads(saved))
        status = pieces.update(out[start : start + 700])
    assert status == expected
    assert len(saved) < 3 * size
    with pytest.raises(ValueError, match="another ensemble"):
        Monitor(pe.calibrate(x[500:600])).load_state_dict(json.loads(saved))


def test_the_monitor_counts_sentences_and_missing_inputs():
    model, odd = Tagger(), sentences(200)
    model.table.weight.data[199] *= 4
    odd["input_ids"][:, 1] = 199
    monitor = Monitor(wrap(model, [sentences(300)], [sentences(300)]))
    assert monitor.update(sentences(2000))[:2] == (False, 2000)
    assert monitor.update(odd).since == pytest.approx(2000, abs=10)
    assert Monitor(problem().wrap(calibrated=True)).update(torch.full((50, 4), torch.nan)).alarm
    with pytest.raises(ValueError, match="Call calibrate"):
        Monitor(problem().wrap())


@pytest.mark.parametrize("task", TASKS)
def test_the_picked_rows_are_in_doubt_and_are_not_copies_of_each_other(task):
    case, calls = problem(task), []
    pe, x = case.wrap(), case.test[0][:300]
    pool = x.repeat(10, 1)
    pool[:5] = torch.nan
    case.models[0].register_forward_hook(lambda _, args, output: calls.append(len(output)))
    picked = select(pe, pool, 12)
    assert sum(calls) == len(pool)
    assert len((picked % 300).unique()) >= 9
    field = "epistemic" if task == "regression" else "aleatoric"
    assert getattr(pe.predict(pool[picked]), field).mean() > 1.5 * getattr(pe.predict(x), field).mean()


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
    monkeypatch.setattr("pe_wrap.decisions.selection._CANDIDATES", 50)
    case = problem()
    probs = torch.stack([model(case.test[0]).softmax(1) for model in case.models]).mean(0)
    assert torch.isin(select(case.wrap(), case.test, 12), probs.topk(2).values.diff()[:, 0].topk(50).indices).all()


def test_select_takes_sentences_and_refuses_what_has_no_indices():
    assert sorted(select(wrap(Tagger(), [sentences(50)]), [sentences(4), sentences(5)], 9).tolist()) == list(range(9))
    case = problem()
    shuffled = DataLoader(TensorDataset(case.test[0]), 8, shuffle=True)
    for loader in (shuffled, DataLoader(shuffled.dataset, batch_sampler=shuffled.batch_sampler)):
        with pytest.raises(ValueError, match="shuffles"):
            select(case.wrap(), loader, 3)
    with pytest.raises(ValueError, match="5 usable rows"):
        select(case.wrap(), case.test[0][:5], 6)
