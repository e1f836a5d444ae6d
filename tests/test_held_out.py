"""Held-out rows that are extreme, lopsided or repeated, and what later calls remember of them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

from pe_wrap import ProbabilisticEnsemble, abstention, evaluate, plot
from pe_wrap.ood.detector import class_corrections

from .oracle import assert_close
from .problems import Net, exact_model, flagged, mlp, problem, rows, trained

wrap = ProbabilisticEnsemble.from_models


@pytest.mark.parametrize("factor", [1e-5, 1e5, 1e9])
@pytest.mark.parametrize("outputs", [1, 2])
def test_logits_of_any_size_are_calibrated_back(outputs, factor):
    model, draw = exact_model(classes=2)
    train, val, (x, y) = draw(1000), draw(1000), draw(2000)
    scaled = nn.Linear(8, outputs, bias=False)
    scaled.weight.data = factor * (model.weight if outputs == 2 else model.weight.diff(dim=0))
    probs = wrap(scaled, train, val).predict(x).probs
    assert F.nll_loss(probs.log(), y) < F.cross_entropy(model(x), y) + 0.01


def test_a_label_that_is_never_positive_is_rare():
    model, x = nn.Linear(4, 3).requires_grad_(False), torch.randn(1000, 4)
    y = model(x).sigmoid().bernoulli() * torch.tensor([1, 1, 0])
    probs = wrap(model, (x[:500], y[:500]), (x[500:], y[500:]), task="multilabel").predict(x).probs
    assert probs[:, 2].mean() < 0.02
    assert_close(probs[:, :2].mean(0), y[:, :2].mean(0), 0.1)


def test_held_out_rows_of_one_answer_leave_a_common_one_its_probability():
    case = problem("binary")
    x, y = case.val
    probs = case.wrap().calibrate((x[y == 0], y[y == 0])).predict(case.test[0]).probs
    assert_close(probs[:, 1].mean(), case.test[1].float().mean(), 0.06)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("with_training_rows", [True, False])
def test_a_rare_class_that_held_out_rows_lack_loses_its_training_weight(outputs, with_training_rows):
    model, x = nn.Linear(4, outputs).requires_grad_(False), torch.randn(9000, 4)
    model.weight.normal_(0, 0.4), model.bias.zero_()
    model.bias[-1] = -6.5
    y = model(x).sigmoid().bernoulli()[:, 0] if outputs == 1 else model(x).softmax(1).multinomial(1)[:, 0]
    model.bias[-1] = -1
    common = y[4000:4400] != max(1, outputs - 1)
    val = x[4000:4400][common], y[4000:4400][common]
    task = "binary" if outputs == 1 else "classification"
    pe = wrap(model, (x[:4000], y[:4000]) if with_training_rows else None, val, task=task)
    assert 2e-4 < pe.predict(x[5000:]).probs[:, -1].mean() < 5e-3


def test_ranking_novelty_again_keeps_what_was_asked_for():
    model, draw = exact_model()
    train, val, x = draw(500), draw(1000), draw(200)[0]
    model.bias[0] = 2
    pe = wrap(model, train).calibrate(val, class_bias=False, nll_slack=0.2, foreign=3 * x[:20])
    expected = copy.deepcopy(pe).refine_weights(val).predict(x)
    found = pe.calibrate(x).refine_weights(val).predict(x)
    assert_close(found.probs, expected.probs)
    assert_close(found.novelty_score, expected.novelty_score)


@pytest.mark.parametrize("repeat", [lambda t: torch.cat([t] * 3), lambda t: t.repeat_interleave(4, 0)])
@pytest.mark.parametrize("binary", [False, True])
def test_copies_do_not_leak_across_folds(repeat, binary):
    def draw(count):
        x = torch.randn(count, 32)
        return (x > 0.5).float() if binary else x, x[:, :3].argmax(1)

    model = trained(mlp(3, 64, 32), "classification", *draw(400))
    pe = wrap(model, val_data=tuple(map(repeat, draw(100))), batch_size=64)
    assert flagged(pe.predict(draw(2000)[0]).novelty) < 0.13


def test_correcting_one_class_leaves_the_others_their_rate():
    labels = torch.multinomial(torch.tensor([0.45, 0.25, 0.1, 0.1, 0.1]), 30_000, replacement=True)
    scores = torch.randn(30_000).double() + torch.tensor([0, 0.4, 3, 0, 8])[labels]
    factors, offsets = class_corrections(scores[:10_000], labels[:10_000], 5, examples=10_000)[labels].T
    corrected = factors * scores + offsets
    above = corrected[10_000:] > corrected[:10_000].quantile(0.95)
    assert [float(above[labels[10_000:] == label].float().mean()) for label in range(5)] == pytest.approx(
        [0.05] * 5, abs=0.02
    )


@pytest.mark.parametrize("with_training_rows", [True, False])
def test_added_members_get_equal_weights(with_training_rows):
    def stack(count):
        members = nn.ModuleList(mlp() for _ in range(count))
        return Net(lambda s, x: torch.stack([member(x) for member in s.members], 1), members=members)

    train, val = rows("classification", 120, 0) if with_training_rows else None, rows("classification", 120, 1)
    assert_close(wrap(stack(3), train, val, member_axis=1).add(stack(2), train, val).mixture_weights, torch.ones(5) / 5)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pad", [0, 1, 499])
def test_overlap_is_seen_whatever_the_padding(pad, side):
    ids, y = torch.randint(2, 499, (200, 8)), torch.randint(3, (200,))
    model = Net(lambda s, x: s.head(s.embed(x).sum(1)), embed=nn.Embedding(500, 4, pad), head=mlp())
    train, val = ((F.pad(ids, (extra, 0) if side == "left" else (0, extra), value=pad), y) for extra in (4, 0))
    with pytest.raises(ValueError, match="also occur in train_data"):
        wrap(model, train, val)


def test_fresh_rows_are_not_taken_for_used_ones():
    model, draw = exact_model()
    pe = wrap(model, draw(3000), draw(400))
    for _ in range(20):
        abstention(pe, draw(100), max_error=0.9)


def imputing():
    model, draw = exact_model()
    return Net(lambda s, x: s.body(x.nan_to_num(0.0)), body=model), draw


def with_gaps(data, share):
    return data[0].masked_fill(torch.rand(len(data[0]), 1) * (torch.arange(8) == 0) > 1 - share, torch.nan), data[1]


def test_a_gap_that_the_model_fills_is_flagged_unless_held_out_rows_have_gaps(tmp_path):
    model, draw = imputing()
    x = with_gaps(draw(1000), 0.5)[0]
    gaps, out = x.isnan().any(1), wrap(model, draw(500), draw(500)).predict(x)
    assert torch.equal(out.novelty_score > 1e6, gaps)
    assert (out.novelty[gaps] == 1).all()
    assert out.probs.isfinite().all()
    for train in (draw(500), None):
        wrap(model, train, with_gaps(draw(500), 0.5)).save(tmp_path / "file")
        novelty = ProbabilisticEnsemble.load(tmp_path / "file", model).predict(x).novelty
        assert (~(novelty <= 0.95)).float().mean() == pytest.approx(0.05, abs=0.03)


def test_a_report_on_a_few_examples_calls_nothing_clear():
    model = mlp().requires_grad_(False)

    def draw(examples, length):
        x = torch.randn(examples, length, 4)
        return x, torch.distributions.Categorical(logits=model(x)).sample()

    pe = wrap(model, draw(30, 20), draw(30, 20))
    for examples in (1, 3):
        report = evaluate(pe, draw(examples, 300), ood={"far": 9 * draw(examples, 300)[0]})
        assert "fewer than 10 examples cannot tell" in report.to_dict()["summary"][0]
        assert not any("clearly helps" in s.replace("not clearly", "") for s in report.to_dict()["summary"])
        assert "cannot tell" in repr(report).replace("\n  ", " ")


def test_rows_that_overflow_are_the_most_foreign():
    case = problem()
    report = evaluate(case.wrap(calibrated=True), case.test, ood={"filled": torch.full((20, 4), 1e20)})
    assert report.to_dict()["flags"]["ood"]["filled"]["0.95"] == 1
    assert report.to_dict()["ood"]["filled"]["pe_wrap"]["novelty_score"]["auroc"] == 1


def test_large_figures_have_four_digits():
    case = problem("regression")
    report = evaluate(case.wrap(calibrated=True), case.test, shifted={"far": (case.test[0], case.test[1] + 57_177.8)})
    assert "57,180" in repr(report)


def test_shifts_with_long_names_each_have_a_place_and_a_label():
    case = problem()
    shifted = {f"cifar10-c/gaussian_noise/severity_{k}": (k * case.test[0][:50], case.test[1][:50]) for k in (1, 2, 3)}
    ax = plot.shift(evaluate(case.wrap(), case.test, shifted=shifted), ax=Figure().subplots())
    assert ax.lines[0].get_xdata().tolist() == [0, 1, 2]
    assert [label.get_text()[-1] for label in ax.get_xticklabels()] == ["1", "2", "3"]


@pytest.mark.parametrize("task", ["classification", "binary", "multilabel"])
def test_one_wild_row_does_not_flatten_the_probabilities(task):
    case = problem(task)
    pe, (x, y) = case.wrap(calibrated=True), case.val
    expected = pe.predict(x).probs
    with pytest.warns(UserWarning, match="Left out 3 of 1,003 rows"):
        pe.calibrate((torch.cat([x, -1e4 * x[:3]]), torch.cat([y, y[:3]])))
    torch.testing.assert_close(pe.predict(x).probs, expected, atol=0.01, rtol=0)
