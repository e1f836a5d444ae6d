"""The monitor and `explain`, by simulation where the truth is known."""

import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom
from torch import nn

from pe_wrap import Monitor, ProbabilisticEnsemble, plot
from pe_wrap.monitor.e_process import BLOCK, EProcess, _log_stake, upper_bound
from pe_wrap.monitor.reference import ExceedanceCounts

from .problems import TASKS, Tagger, exact_model, mlp, problem, rows, sentences, trained

wrap = ProbabilisticEnsemble.from_models
plt.switch_backend("agg")
NAMES = ["age", "$income$", "loss", "_code"]


def frame(x):
    return pd.DataFrame(x.numpy(), columns=NAMES)


def on_frames(task="regression"):
    case = problem(task)
    return wrap(case.models, (frame(case.train[0]), case.train[1]), (frame(case.val[0][:500]), case.val[1][:500]))


def test_the_bounds_are_exact_and_the_stakes_add_up_to_less_than_one():
    hits = np.array([0, 3, 50, 99])
    assert binom.cdf(hits, 100, upper_bound(hits, 100, np.full(4, 1e-7))) == pytest.approx(1e-7, rel=1e-4)
    assert 0.8 < np.exp(_log_stake(np.arange(10**6))).sum() < 1


def test_bets_against_a_true_bound_win_no_more_often_than_their_risk():
    random, wins = np.random.default_rng(0), {0.3: 0, 0.6: 0}
    for rate in wins:
        for _ in range(400):
            bets = EProcess(np.array([[0.3], [1]]), np.array([[1.0], [0]]), 0.3)
            wins[rate] += any(bets.add(block, 0, False) for block in random.random((25, BLOCK, 1)) < rate)
    assert 0 < wins[0.3] <= 0.3 * 400
    assert wins[0.6] > 390


def test_cuts_keep_clear_of_ties_that_rounding_has_split():
    values = torch.tensor([0.0, 1, 2]).repeat_interleave(torch.tensor([60, 39, 1]))[:, None] + 1e-6 * torch.randn(
        100, 1
    )
    tally = ExceedanceCounts.of(values)
    assert ((tally.cuts[0, :, None] - torch.arange(3)).abs() > 1e-3).all()
    assert set(tally.above[0].tolist()) == {100, 40, 1, 0}


def test_long_ordinary_streams_raise_no_alarm_however_the_held_out_rows_fell():
    model, draw = exact_model()
    pe, (stream, y) = wrap(model, draw(2000)), draw(20_000)
    outs = [(Monitor(pe.calibrate(draw(100), class_bias=False)), pe.predict(stream)) for _ in range(8)]
    # A monitor that trusted the nominal 5% would fire on these.
    assert max((out.novelty > 0.95).float().mean() for _, out in outs) > 0.07
    assert not any(monitor.update(out).alarm or monitor.update_labels(out, y).alarm for monitor, out in outs)


def test_false_alarms_are_no_commoner_than_was_asked():
    """At a level this high, a bound that is ten times too loose would raise the alarm in most streams."""
    model, draw = exact_model()
    pe, alarms = wrap(model, draw(2000)), 0
    for _ in range(30):
        monitor, (x, y) = Monitor(pe.calibrate(draw(100), class_bias=False), false_alarm=0.2), draw(1500)
        monitor.update(out := pe.predict(x))
        alarms += monitor.update_labels(out, y).alarm
    assert alarms <= 0.2 * 30


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("width", [4, 10])
def test_ties_constant_columns_and_rare_codes_raise_no_alarm_without_training_rows(width):
    model, rates = mlp(3, 8, width), torch.tensor([0, 0.002, *[0.2] * (width - 2)])

    def draw(count):
        x = (torch.rand(count, width) < rates).float()
        return x, torch.multinomial(model(x).softmax(1), 1)[:, 0]

    assert not any(Monitor(wrap(model, val_data=draw(400))).update(draw(6000)[0]).alarm for _ in range(4))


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
    assert monitor.causes == {}
    status = monitor.update(x[9000:])
    assert 20_000 < status.raised_at < 20_200
    assert status.since == pytest.approx(20_000, abs=100)
    assert "early_layer" in status.signals
    name, sentence = next(iter(monitor.causes.items()))
    words = r"(\d+)% of rows (?:since|from) row (\d+)(?: to (\d+))? are above ([\d.]+);"
    share, since, until, cut = re.match(words, sentence.replace(",", "")).groups()
    truth = (x[int(since) : until and int(until) + 1, 3] > float(cut)).float().mean()
    assert (name, int(share)) == ("column 3", pytest.approx(100 * truth, abs=1))
    (shares, edges, _), (own, _, _) = (patch.get_data() for patch in plot.drift(monitor).patches[:2])
    assert (shares * np.diff(edges)).sum() == pytest.approx((pe.predict(x).novelty > 0.95).sum().item())
    assert (own * np.diff(edges)).sum() == pytest.approx((x[:, 3] > float(cut)).sum().item(), rel=0.03)
    plt.close("all")


@pytest.mark.parametrize(
    ("column", "name", "value", "words"),
    [
        (1, "$income$", lambda old: 0.125, "100% of rows since row 513 are 0.125; ordinarily under 1%"),
        (2, "loss (column 2)", lambda old: 100 * old + 500, "are above"),
        (3, "_code", lambda old: torch.nan, "are missing; ordinarily under 1%"),
    ],
)
def test_a_faulty_column_is_named_first(column, name, value, words):
    monitor, x = Monitor(on_frames()), torch.randn(900, 4)
    x[513:, column] = value(x[513:, column])
    assert 513 < monitor.update(frame(x)[NAMES[::-1]]).raised_at < 613
    assert next(iter(monitor.causes)) == name
    assert words in monitor.causes[name]
    ax = plot.drift(monitor)
    ax.figure.canvas.draw()
    assert any(name.replace("$", r"\$") in text.get_text() for text in ax.get_legend().get_texts())
    plt.close("all")


def test_a_stream_of_dull_rows_is_seen_unless_only_novelty_is_watched():
    case = problem()
    pe = case.wrap(calibrated=True)
    out = pe.predict(case.test[0])
    dull = out[(torch.stack(list(out.signals.values())) < 0.7).all(0).nonzero()[:, 0].repeat(10)[:500]]
    assert Monitor(pe).update(dull).alarm
    assert not Monitor(pe, watch=("novelty",)).update(dull).alarm


@pytest.mark.parametrize("kept", [[7], [0, 2, 3, 6, 9]])
def test_classes_that_vanish_are_seen_in_the_predictions(kept):
    model, draw = exact_model(10)
    pe = wrap(model, draw(1000), draw(500))
    monitor, x = Monitor(pe, watch="predictions"), draw(5000)[0]
    assert monitor.update(x[torch.isin(model(x).argmax(1), torch.tensor(kept))]).raised_at < 150
    assert ("as class 7;" if len(kept) == 1 else f"one of {kept}") in monitor.causes["predictions"]


@pytest.mark.parametrize("task", TASKS)
def test_labels_that_come_late_and_for_some_rows_show_a_rise_of_the_loss(task):
    case, (x, y) = problem(task), rows(task, 4000, 5)
    pe = case.wrap(calibrated=True)
    monitor, out = Monitor(pe), pe.predict(x)
    monitor.update(out)
    y = torch.cat([y[:2000], y[2000:].roll(1, 0)])
    y[::2] = torch.nan if y.is_floating_point() else -100
    assert monitor.update_labels(out[:2000], y[:2000].numpy())[:2] == (False, 4000)
    assert monitor.update_labels(out[2000:2600], y[2000:2600])[:4] == (True, 4000, 3999, 3999)
    assert list(monitor.causes) == ["loss"]
    with pytest.raises(ValueError, match=r"out\[rows\]"):
        monitor.update_labels(out, y[:10])


def test_the_loss_of_the_calibrated_answers_is_watched_too():
    model, draw = exact_model()
    model.bias[0] += 6  # Calibration takes this back.
    pe, (x, y) = wrap(model, draw(500), draw(500)), draw(1600)
    monitor, out = Monitor(pe), pe.predict(x)
    assert not monitor.update_labels(out[:1100], [None, *y[1:1100].tolist()]).alarm
    assert monitor.update_labels(out[1100:], torch.zeros(500).long()).alarm
    assert " are wrong; " in monitor.causes["loss"]


@pytest.mark.parametrize("size", [50, 4000])
def test_a_fault_that_has_passed_keeps_its_name_and_its_rows(size):
    monitor, x = Monitor(problem("regression").wrap(calibrated=True)), torch.randn(3000, 4)
    x[512:640, 0] = 94105
    for part in x.split(size):
        monitor.update(part)
    name, sentence = next(iter(monitor.causes.items()))
    assert (name, sentence) == ("column 0", "100% of rows from row 512 to 639 are 94105; ordinarily under 1%")


def test_rows_without_an_answer_are_not_called_low_and_integers_are_a_table():
    pe = problem().wrap(calibrated=True)
    monitor = Monitor(pe, watch="predictions")
    monitor.update(torch.full((40, 4), torch.nan))
    assert "have no answer" in monitor.causes["predictions"]
    assert Monitor(pe).update(np.ones((3, 4), int)).rows == 3


def test_neither_batches_nor_a_restart_change_the_verdict():
    pe, x = drifting(calm=3000)
    out, whole, pieces = pe.predict(x), Monitor(pe), Monitor(pe)
    expected, size = whole.update(out), len(json.dumps(pieces.state_dict()))
    for start in range(0, len(x), 701):
        saved, pieces = json.dumps(pickle.loads(pickle.dumps(pieces)).state_dict()), Monitor(pe)
        pieces.load_state_dict(json.loads(saved))
        status = pieces.update(out[start : start + 701])
    assert (status, pieces.causes) == (expected, whole.causes)
    assert len(saved) < 1.05 * size
    for other in (Monitor(pe, watch=["novelty"]), Monitor(pe.calibrate(x[500:600]))):
        with pytest.raises(ValueError, match="another ensemble"):
            other.load_state_dict(json.loads(saved))
    with pytest.raises(ValueError, match="another calibration"):
        other.update(out)


def test_threads_lose_no_row_and_a_reused_buffer_changes_no_prediction():
    pe, x = drifting(calm=0)
    x = x[x[:, 3] < 4][:1000]
    monitor, outs = Monitor(pe), [pe.predict(part) for part in x.split(5)]
    x.zero_()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(monitor.update, outs))
    assert monitor.update(pe.predict(x[:0]))[:2] == (False, 1000)


def test_the_monitor_counts_sentences_and_missing_inputs():
    model, odd = Tagger(), sentences(200)
    model.table.weight.data[199] *= 4
    odd["input_ids"][:, 1] = 199
    pe, calm = wrap(model, [sentences(300)], [sentences(300)]), sentences(2000)
    monitor, out = Monitor(pe), pe.predict(calm)
    assert monitor.update(out)[:2] == monitor.update_labels(out, calm["labels"])[:2] == (False, 2000)
    assert monitor.update(odd).since == pytest.approx(2000, abs=10)
    assert Monitor(pe).update(odd).signals
    assert Monitor(problem().wrap(calibrated=True)).update(torch.full((50, 4), torch.nan)).alarm
    with pytest.raises(ValueError, match="Call calibrate"):
        Monitor(problem().wrap())
    with pytest.raises(ValueError, match="table of at most 256"):
        Monitor(pe, watch=["columns"])
    with pytest.raises(ValueError, match="table of at most 256"):
        pe.explain(odd["input_ids"])


def test_an_adapted_ensemble_is_watched_for_rows_like_the_new_ones():
    case, (x, y) = problem(), rows("classification", 5300, 4)
    pe = case.wrap(calibrated=True).adapt((x[:300] + 2, y[:300]))
    assert not Monitor(pe).update(x[300:] + 2).alarm
    assert Monitor(pe, watch=["novelty"]).update(x[300:400] * 30).alarm


def correlated(count):
    x = torch.randn(count, 1) + 0.25 * torch.randn(count, 4)
    return x, x.sum(1, keepdim=True)


def test_explain_is_the_fall_of_the_score_under_a_conditional_mean():
    train, val = correlated(500), correlated(5000)
    pe = wrap(trained(mlp(1, 16), "regression", *train), train, val)
    x = correlated(300)[0]
    x = x[x[:, 0].abs() > 1]
    columns = torch.arange(len(x)) % 4
    x[torch.arange(len(x)), columns] *= -1  # No cell is unusual by itself.
    found = pe.explain(x)
    assert (found.argmax(1) == columns).float().mean() > 0.9
    inputs = nn.functional.pad(val[0][:, 1:], (0, 1), value=1.0)
    filled = x.clone()
    filled[:, 0] = nn.functional.pad(x[:, 1:], (0, 1), value=1.0) @ torch.linalg.lstsq(inputs, val[0][:, 0]).solution
    expected = pe.predict(x).novelty_score - pe.predict(filled).novelty_score
    assert (found[:, 0] - expected).abs().median() < 0.02 * expected.abs().mean()


def test_explain_keeps_names_and_blames_gaps(tmp_path):
    pe, x = on_frames(), frame(torch.randn(3, 4)).set_axis(["a", "b", "c"])
    x.loc["a", "age"], x.loc["b", "_code"] = 40.0, np.nan
    found = pe.explain(x[NAMES[::-1]])
    assert list(found.columns) == NAMES[::-1]
    assert found.idxmax(axis=1)[:2].to_dict() == {"a": "age", "b": "_code"}
    pe.save(tmp_path / "file")
    twin = ProbabilisticEnsemble.load(tmp_path / "file", [member.model for member in pe.members])
    pd.testing.assert_frame_equal(twin.explain(x), found[NAMES])
    assert pe.explain(x.loc["a"]).idxmax(axis=1).tolist() == ["age"]
    assert pe.explain(x[:0]).shape == (0, 4)
    with pytest.raises(ValueError, match="4 columns"):
        pe.explain(torch.randn(3, 5))
    with pytest.raises(ValueError, match="at most 256"):
        wrap(mlp(3, 4, 257), torch.randn(50, 257), torch.randn(50, 257), task="classification").explain(x)


def test_explain_gives_a_model_of_codes_only_codes():
    model = nn.Sequential(nn.Embedding(6, 3), nn.Flatten(), mlp(3, 6, 12))
    train, val = (frame(torch.randint(5, (200, 4))) for _ in range(2))
    model[0].weight.data[5] *= 30
    pe = wrap(model, train, val, task="classification")
    assert pe.explain(frame(torch.tensor([[1, 5, 2, 0]]))).idxmax(axis=1).tolist() == ["$income$"]
