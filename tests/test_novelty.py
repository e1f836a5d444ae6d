"""Novelty's signals against dense formulas, and the ranks that are made of them."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn

from pe_wrap import Monitor, ProbabilisticEnsemble, evaluate
from pe_wrap.ood.detector import class_corrections

from .oracle import assert_close
from .problems import TASKS, Tagger, exact_model, flagged, mlp, problem, rows, sentences

wrap = ProbabilisticEnsemble.from_models


def auroc(pe, ordinary, foreign):
    scores = torch.cat([pe.predict(x).novelty_score for x in (ordinary, foreign)])
    return roc_auc_score(torch.arange(len(scores)) >= len(ordinary), scores)


def distances(train, new, shares, probs):
    """Return the expected squared distance from the classes, and the one under a single Gaussian."""
    widths, train, new = [layer.shape[1] for layer in train], torch.cat(train, 1), torch.cat(new, 1)
    centres = shares.T @ train / shares.sum(0)[:, None]
    within = torch.einsum("nc,nci,ncj->ij", shares, train[:, None] - centres, train[:, None] - centres) / len(train)
    ridge = torch.cat([own.mean().expand(len(own)) for own in within.diag().split(widths)]).diag()
    ridge *= 1e-3 * (1 + 10 * sum(widths) / len(train))
    steps, centred = new[:, None] - centres, new - train.mean(0)
    squared = torch.einsum("nc,nci,ij,ncj->n", probs, steps, (within + ridge).inverse(), steps)
    return squared, (centred @ (train.T.cov(correction=0) + ridge).inverse() * centred).sum(1)


def test_the_signals_are_mahalanobis_distances():
    case = problem(double=True)
    pe, model = case.wrap(calibrated=True), case.models[1].requires_grad_(False)
    inputs = case.train[0].double(), torch.cat([case.test[0][:5], 4 * case.test[0][:2]]).double()
    (train, new), probs = ([x, model[:2](x)] for x in inputs), [model(x).softmax(1) for x in inputs]
    (squared, single), logits = distances(train, new, *probs), model(inputs[1])
    expected = {
        "feature_distance": squared.log(),
        "between_classes": squared - single,
        "feature_pattern": distances(*([F.normalize(v) for v in own] for own in (train, new)), *probs)[0].log(),
        "early_layer": distances(train[:1], new[:1], *probs)[0].log(),
        "weak_evidence": logits.mean(1) - logits.amax(1),
    }
    mixture = pe._parts.state.predictive(torch.device("cpu")).mixture
    _, moments = next(mixture.chunks(pe.features(inputs[1])._tables[0], None, signals=True, points=0))
    for signal, values in zip(mixture.signals, moments.signals[1].T, strict=True):
        assert_close(values, expected[signal.name], 1e-5)
    assert pe.predict(inputs[1]).signals.keys() == {"epistemic", *expected}


@pytest.mark.parametrize("task", TASKS)
def test_each_signal_is_a_rank_among_held_out_rows(task):
    case = problem(task)
    out = case.wrap(calibrated=True).predict(case.test[0])
    assert out.example_novelty is out.novelty
    for ranks in out.signals.values():
        assert 0.025 < flagged(ranks) < 0.08
        assert ranks.mean() == pytest.approx(0.5, abs=0.04)


def test_the_score_counts_the_distances_more_in_their_tails():
    case = problem(double=True)
    out = case.wrap(calibrated=True).predict(torch.cat([case.test[0], 1.5 * case.test[0]]).double())
    surprisals = -torch.log1p(-torch.stack(list(out.signals.values()), dim=1))
    finite = (surprisals < 15).all(1)
    terms = torch.cat([surprisals, (surprisals - 3).clamp(min=0)], dim=1)[finite]
    weights = torch.linalg.lstsq(terms, out.novelty_score[finite, None]).solution[:, 0]
    assert_close(terms @ weights, out.novelty_score[finite], 1e-6)
    assert weights.min() > -1e-6
    in_tails = {name for name, weight in zip(out.signals, weights.chunk(2)[1]) if weight > 1e-6}
    assert in_tails == {"feature_distance", "feature_pattern"}


def test_an_input_that_the_network_ignores_is_seen_in_an_earlier_layer():
    case = problem()
    for model in case.models:
        model[0].weight.data[:, 3] = 0
    x, odd = case.test[0], case.test[0] + torch.tensor([0, 0, 0, 8])
    pe = case.wrap(calibrated=True)
    assert auroc(pe, x, odd) > 0.97
    signals = pe.predict(odd).signals
    assert flagged(signals["early_layer"]) > 0.95 > 0.1 > flagged(signals["weak_evidence"])
    assert auroc(case.wrap(calibrated=True, novelty_layers=()), x, odd) == pytest.approx(0.5)


def test_ten_foreign_rows_help_their_kind_and_keep_the_rate_and_other_kinds(tmp_path):
    model, draw = exact_model()
    train, val, (x, _) = draw(2000), draw(2000), draw(4000)
    border = x[model(x).softmax(1).amax(1).argsort()[:400]]
    pe = wrap(model, train, val)
    before, probs = auroc(pe, x, border[10:]), pe.predict(x).probs
    pe.calibrate(val, foreign=border[:10])
    assert auroc(pe, x, border[10:]) > before + 0.05
    assert auroc(pe, x, 3 * x[:400]) > 0.8
    assert 0.035 < flagged(pe.predict(x).novelty) < 0.065
    assert torch.equal(pe.predict(x).probs, probs)
    pe.save(tmp_path / "file")
    again = ProbabilisticEnsemble.load(tmp_path / "file", model).refine_weights(val)
    assert "foreign rows" in repr(again)
    assert_close(again.predict(x).novelty, pe.predict(x).novelty, 1e-4)
    with pytest.raises(ValueError, match="foreign has 9 rows, and at least 10"):
        pe.calibrate(val, foreign=border[:9])


@pytest.mark.parametrize("task", TASKS)
def test_what_overflows_or_is_missing_is_novel(task):
    x = torch.zeros(5, 4)
    x[:, 0] = torch.tensor([1e15, 1e20, 3e38, torch.nan, 0])
    novelty = problem(task).wrap(calibrated=True).predict(x).novelty
    assert novelty[:3].tolist() == pytest.approx([1, 1, 1], abs=1e-6)
    assert novelty[3] == 1
    assert novelty[4] < 1


def test_a_rare_class_is_flagged_about_as_often_as_a_common_one():
    def draw(count):
        y = (torch.rand(count) < 0.01).float()
        return torch.randn(count, 4) * (1 + y[:, None]) + 8 * y[:, None] * torch.eye(4)[0], y

    model = nn.Linear(4, 1)
    model.load_state_dict({"weight": 2 * torch.eye(4)[:1], "bias": torch.tensor([-9.0])})
    pe, test = wrap(model, draw(5000), draw(10_000)), draw(30_000)
    report, out = evaluate(pe, test), pe.predict(test[0])
    groups = report.to_dict()["flagged"]
    assert groups["1"] == {
        "rows": (out.labels == 1).sum(),
        "share": pytest.approx(flagged(out.novelty[out.labels == 1])),
    }
    assert groups["1"]["share"] < 0.12
    assert groups["0"]["share"] == pytest.approx(0.05, abs=0.01)
    assert "predicted 1" in repr(report)


def test_a_few_images_cannot_show_that_a_class_is_flagged_unevenly():
    labels = torch.arange(20_000) % 2
    scores = torch.randn(20_000, dtype=torch.float64) + 0.3 * labels
    assert class_corrections(scores, labels, 2, examples=20_000)[:, 1].abs().max() > 0.1
    assert class_corrections(scores, labels, 2, examples=40).tolist() == [[1, 0], [1, 0]]


def test_tied_rows_take_the_lowest_rank():
    x, y = rows("classification", 2000, 0)
    x = x.sign() * torch.tensor([1, 1, 0, 0])
    pe = wrap(mlp(), (x[:1000], y[:1000]), (x[1000:], y[1000:]))
    assert pe.predict(x).novelty.max() < 0.85


def test_sentences_are_ranked_fairly_whatever_their_length():
    model, test = Tagger(), sentences(3000)
    model.table.weight.data[199] *= 4
    pe = wrap(model, [sentences(500)], [sentences(1500)])
    ranks, lengths = pe.predict(test).example_novelty, test["attention_mask"].sum(1)
    for some in (ranks[lengths < 9], ranks[lengths > 14]):
        assert 0.02 < flagged(some) < 0.09
    test["input_ids"][:, 1] = 199
    assert flagged(pe.predict(test).example_novelty) > 0.9


class Series(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, values, attention_mask):
        return self.head(values)


def series(count, shortest=10, longest=160):
    lengths = (shortest * (longest / shortest) ** torch.rand(count, 1)).round()
    return {"values": torch.randn(count, longest, 4), "attention_mask": (torch.arange(longest) < lengths).long()}


def test_a_series_that_is_a_little_odd_throughout_is_flagged_at_a_fair_rate(tmp_path):
    model, val, test, odd = Series(), series(600), series(900), series(200, shortest=100)
    val["values"][0, 0] = 1e30
    with pytest.warns(UserWarning, match="Left out"):
        pe = wrap(model, [series(50)], [val], task="classification")
    ranks, lengths = pe.predict(test).example_novelty, test["attention_mask"].sum(1)
    for some in (ranks[lengths < 25], ranks[lengths > 64]):
        assert 0.02 < flagged(some) < 0.09
    # No position lies far out, so no peak is high.
    odd["values"] = 2.6 * F.normalize(odd["values"], dim=2)
    out = pe.predict(odd)
    assert out.signals["feature_distance"].nan_to_num().max() < 0.98
    assert flagged(out.example_novelty) > 0.95
    pe.save(tmp_path / "file")
    assert_close(ProbabilisticEnsemble.load(tmp_path / "file", model).predict(test).example_novelty, ranks, 1e-6)
    monitor = Monitor(pe, watch=["novelty"])
    assert monitor.update(out).alarm
    assert "a high mean of the signal" in monitor.causes["novelty"]


def test_a_small_odd_patch_raises_an_images_rank():
    model = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 3, 1))
    train, val, x = (torch.rand(200, 1, 16, 16) for _ in range(3))
    pe = wrap(model, train, val, task="classification", prior_precision=1.0)
    out = pe.predict(x)
    assert flagged(out.novelty.flatten(1).amax(1)) > 0.95 > 0.12 > flagged(out.example_novelty)
    x[:, :, 5:7, 5:7] = 3
    assert flagged(pe.predict(x).example_novelty) > 0.95
    with pytest.raises(RuntimeError, match="at least 20 whole"):
        _ = pe.calibrate(val[:5]).predict(x).example_novelty
