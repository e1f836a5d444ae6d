"""What was learnt once is remembered, and a rule or a monitor knows the state that it belongs to."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pe_wrap import Monitor, ProbabilisticEnsemble, abstention
from pe_wrap.extract import fingerprint
from pe_wrap.monitor.e_process import EProcess
from pe_wrap.sklearn import EnsembleClassifier

from .oracle import assert_close, assert_same
from .problems import Net, exact_model

wrap = ProbabilisticEnsemble.from_models
NAMES = np.array(["low", "mid", "high", "top"])


def blobs(shares):
    """Return the Bayes classifier for these shares of Gaussian classes, and a function that draws rows."""
    centres, model = 0.8 * torch.randn(len(shares), 6), nn.Linear(6, len(shares)).requires_grad_(False)
    model.load_state_dict({"weight": centres, "bias": torch.tensor(shares).log() - centres.square().sum(1) / 2})

    def draw(count, own=shares, y=None):
        y = torch.tensor(own).float().multinomial(count, True) if y is None else y
        return centres[y] + torch.randn(count, 6), y

    return model, draw


@pytest.mark.parametrize("first", ["fit", "calibrate", "adapt"])
def test_names_keep_the_order_that_any_call_first_saw(first, tmp_path):
    model, draw = blobs([0.25] * 4)
    x, y = draw(300)
    frame = pd.DataFrame(x.numpy(), columns=list("fedcba"))
    pe = getattr(wrap(model, draw(300), draw(300)), first)((frame, pd.Series(pd.Categorical(NAMES[y], NAMES))))
    pe.save(tmp_path / "file")
    x, y = draw(300)
    frame = pd.DataFrame(x.numpy(), columns=list("fedcba"))[list("abcdef")]
    loaded = ProbabilisticEnsemble.load(tmp_path / "file", model)
    assert_same(loaded.adapt((frame, pd.Series(NAMES[y]).astype("category"))), pe.adapt((x, y)), x)


def test_names_that_adapt_sees_first_in_another_order_are_refused():
    model, draw = blobs([0.25] * 4)
    x, y = draw(400)
    with pytest.raises(ValueError, match="numbered otherwise"):
        wrap(model, draw(300), draw(300)).adapt((x, pd.Series(NAMES[y]).astype("category")))


@pytest.mark.parametrize("shares", [[0.95, 0.05], [0.7, 0.2, 0.1]])
def test_held_out_rows_that_are_balanced_by_design_keep_the_training_shares(shares):
    model, draw = blobs(shares)
    train, val, (x, y) = draw(3000), draw(600, y=torch.arange(600) % len(shares)), draw(5000)
    pe, own = wrap(model, train, val), F.cross_entropy(model(x), y)
    assert "as in training, since the held-out rows are balanced" in repr(pe)
    assert_close(pe.class_shares, shares, 0.03)
    for each in (pe, copy.copy(pe).refine_weights(val), copy.copy(pe).calibrate(val, class_bias=False)):
        assert F.nll_loss(each(x), y) < 1.05 * own
    assert not Monitor(pe).update(x).alarm
    assert "as in training" not in repr(pe.calibrate(draw(601, [1] * len(shares))))


def test_shares_move_only_as_far_as_the_rows_show():
    model, draw = blobs([0.9, 0.08, 0.02])
    pe = wrap(model, draw(2000), draw(2000))
    moves = [copy.copy(pe).adapt_shares(draw(100)[0]).class_shares / pe.class_shares for _ in range(20)]
    assert (torch.stack(moves) - 1).abs().amax(1).median() < 1e-6
    assert_close(pe.adapt_shares(draw(2000, [0.2, 0.3, 0.5])[0]).class_shares, [0.2, 0.3, 0.5], 0.1)
    with pytest.raises(ValueError, match="the inputs have shifted"):
        pe.adapt_shares(draw(1000)[0] / 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda pe, draw: pe.adapt(draw(200)),
        lambda pe, draw: pe.calibrate(draw(200)),
        lambda pe, draw: pe.adapt_shares(shares=[8, 1, 1, 1]),
    ],
)
def test_a_rule_and_a_monitor_refuse_another_state(change):
    model, draw = blobs([0.25] * 4)
    pe, (x, y) = wrap(model, draw(500), draw(500)), draw(100)
    rule, monitor, before = abstention(pe, draw(2000), max_error=0.3), Monitor(pe), pe.predict(x)
    assert pickle.loads(pickle.dumps(rule))(pickle.loads(pickle.dumps(pe)).predict(x)).equal(rule(before))
    change(pe, draw)
    for call in (lambda: rule(pe.predict(x)), lambda: monitor.update(pe.predict(x)), lambda: monitor.update(x)):
        with pytest.raises(ValueError, match="another ensemble|has changed since"):
            call()
    assert monitor.update(before).rows == 100
    assert not monitor.update_labels(before, y).alarm


def test_a_new_monitor_expects_the_new_mix_and_still_sees_foreign_rows():
    model, draw = blobs([0.25] * 4)
    pe = wrap(model, draw(500), draw(500)).adapt_shares(shares=[8, 1, 1, 1])
    assert not Monitor(pe).update(draw(3000, [8, 1, 1, 1])[0]).alarm
    assert Monitor(pe).update(3 * draw(100, [8, 1, 1, 1])[0]).alarm


def test_an_interrupted_update_changes_nothing(monkeypatch):
    model, draw = exact_model()
    pe, (x, y) = wrap(model, draw(300), draw(300)), draw(200)
    monitor, out, add = Monitor(pe), pe.predict(x), EProcess.add
    monitor.update(out)
    before = monitor.state_dict()

    def interrupted(self, *args, **kwargs):
        add(self, *args, **kwargs)
        raise KeyboardInterrupt

    monkeypatch.setattr(EProcess, "add", interrupted)
    for call in (lambda: monitor.update(out), lambda: monitor.update_labels(out, y)):
        with pytest.raises(KeyboardInterrupt):
            call()
        assert monitor.state_dict() == before


def test_a_tagger_that_is_wrong_from_its_first_sentence_raises_the_alarm():
    model, draw = blobs([0.25] * 4)

    def sentences(count):
        x, y = draw(5 * count)
        return x.view(count, 5, 6), y.view(count, 5)

    pe, (x, y) = wrap(model, sentences(200), sentences(300)), sentences(300)
    out = pe.predict(x)
    assert not Monitor(pe).update_labels(out, y).alarm
    assert Monitor(pe).update_labels(out, (out.labels + 1) % 4).alarm


@pytest.mark.parametrize(("is_large", "through_data"), [(False, False), (False, True), (True, False), (True, True)])
def test_an_edit_of_one_entry_is_noticed(is_large, through_data, monkeypatch):
    monkeypatch.setattr(fingerprint, "_ALL", 64 if is_large else fingerprint._ALL)
    model, x = nn.Sequential(nn.Embedding(200, 8), nn.Flatten(), nn.Linear(24, 3)), torch.randint(200, (100, 3))
    pe = wrap(model, (x, x[:, 0] % 3))
    pe.predict(x)
    with torch.no_grad():
        (model[0].weight.data if through_data else model[0].weight)[7, 5] += 1
    with pytest.raises(RuntimeError, match="has changed"):
        pe.predict(x)


def test_one_gap_among_the_held_out_rows_does_not_make_gaps_ordinary():
    inner, draw = exact_model()
    model, val, x = Net(lambda s, x: s.inner(x.nan_to_num()), inner=inner), draw(300), draw(50)[0]
    val[0][0, 1], x[:, 1] = torch.nan, torch.nan
    assert (wrap(model, draw(300), val).predict(x).novelty == 1).all()


def test_a_regression_that_returns_a_vector_gets_vectors(tmp_path):
    model, x = Net(lambda s, x: s.layer(x)[:, 0], layer=nn.Linear(3, 1)), torch.randn(400, 3)
    y = model(x).detach() + 0.3 * torch.randn(400)
    pe = wrap(model, (x[:200], y[:200]), (x[200:], y[200:]))
    out = pe.predict(x)
    pe.export(tmp_path / "graph.pt2", x[:4])
    served = torch.export.load(tmp_path / "graph.pt2").module()(x)
    results = [*out.to_dict().values(), *served.values(), out.std, *out.interval(), out.log_prob(y), pe(x)]
    assert {value.shape for value in results} == {(400,)}
    assert (out.mean - y).std() == pytest.approx(0.3, abs=0.04)
    assert_close(out.to_frame()["mean"].tolist(), out.mean)


def test_one_edited_weight_among_many_millions_is_noticed():
    model, x = nn.Sequential(nn.Embedding(600_000, 16), nn.Flatten(), nn.Linear(32, 3)), torch.randint(99, (40, 2))
    pe = wrap(model, (x, x[:, 0] % 3), prior_precision=1.0)
    pe.predict(x)
    model[0].weight.data[555_555, 3] += 1
    with pytest.raises(RuntimeError, match="changed"):
        pe.predict(x[:4])
    model[0].weight.data[555_555, 3] -= 1
    pe.fit((x, x[:, 0] % 3))
    model[0].weight.data[[555_555, 555_556]] = model[0].weight.data[[555_556, 555_555]]
    with pytest.raises(RuntimeError, match="changed"):
        [pe.predict(x[:1]) for _ in range(3)]


def test_gaps_are_ordinary_only_in_the_columns_that_had_some(tmp_path):
    inner, draw = exact_model()
    model, val, x = Net(lambda s, x: s.inner(x.nan_to_num()), inner=inner), draw(300), draw(100)[0]
    val[0][::10, 0], x[:, 0], x[50:, 1] = torch.nan, torch.nan, torch.nan
    pe = wrap(model, draw(300), val)
    pe.export(tmp_path / "gaps.pt2", x[:4])
    for novelty in (pe.predict(x).novelty, torch.export.load(tmp_path / "gaps.pt2").module()(x)["novelty"]):
        assert (novelty[50:] == 1).all()
        assert (novelty[:50] > 0.95).float().mean() < 0.2


def test_columns_are_learnt_by_adapt_shares_and_a_second_order_is_refused_before():
    model, draw = exact_model()
    pe, frame = wrap(model, draw(300), draw(300)), pd.DataFrame(draw(200)[0].numpy(), columns=list("hgfedcba"))
    probs = pe.predict(frame).probs
    with pytest.raises(ValueError, match="cannot tell which is right"):
        pe.predict(frame[sorted(frame)])
    assert_close(pe.adapt_shares(frame).predict(frame[sorted(frame)]).probs, probs, 0.05)


def test_an_estimator_keeps_the_learnt_order_of_the_names():
    model, draw = exact_model(3)
    (x, y), names = draw(300), np.array(["low", "mid", "high"])
    pe = wrap(model, (x, pd.Series(pd.Categorical(names[y], names))))
    for estimator in (EnsembleClassifier(pe), EnsembleClassifier(pe).fit(x.numpy(), names[y])):
        assert (estimator.predict(x.numpy()) == names[model(x).argmax(1)]).mean() > 0.95


@pytest.mark.parametrize("adapted", [False, True])
def test_nearly_balanced_rows_keep_the_shares_of_use(adapted):
    model, draw = exact_model(2)
    model.bias[0] = 3
    train, new, (x, y) = ((x, model(x).softmax(1).multinomial(1)[:, 0]) for x, _ in map(draw, (2000, 400, 5000)))
    rows = torch.cat([(y == 0).nonzero()[:300, 0], (y == 1).nonzero()[:296, 0]])
    pe = wrap(model, train).adapt(new) if adapted else wrap(model, train)
    assert_close(pe.calibrate((x[rows], y[rows])).class_shares[1], y.float().mean(), 0.15)
