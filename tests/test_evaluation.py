"""The report against scikit-learn, torchmetrics and worked values, and what the plots draw."""

import json
import math
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from scipy import optimize, stats
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

from pe_wrap import ProbabilisticEnsemble, evaluate, plot
from pe_wrap.evaluation import metrics
from pe_wrap.evaluation.metrics import risk_coverage

from .oracle import assert_close
from .problems import TASKS, exact_model, mlp, problem

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def reported(task="classification", calibrated=True):
    case = problem(task)
    pe, (x, y) = case.wrap(calibrated), case.test
    return case, pe, evaluate(pe, (x, y), ood={"far": 3 * x[:300]}, shifted={2: (x + 2, y), 1: (x + 1, y)})


def by_hand(probs, y):
    probs, y = probs.detach().double().numpy(), y.numpy()
    probs /= probs.sum(1, keepdims=True)
    confidence, right = probs.max(1), probs.argmax(1) == y
    bins = np.minimum((confidence * 15).astype(int), 14)
    gaps = np.array(
        [(abs(confidence[bins == b].mean() - right[bins == b].mean()), np.mean(bins == b)) for b in set(bins)]
    )
    errors = ~right[np.argsort(-confidence)]
    return {
        "accuracy": sk.accuracy_score(y, probs.argmax(1)),
        "nll": sk.log_loss(y, probs),
        "brier": sk.brier_score_loss(y, probs),
        "ece": gaps[:, 0] @ gaps[:, 1],
        "mce": gaps[:, 0].max(),
        "aurc": np.mean([errors[:k].mean() for k in range(1, len(y) + 1)]),
    }


@pytest.mark.parametrize("task", TASKS[:3])
def test_classification_metrics(task):
    case, pe, report = reported(task)
    (x, y), found = case.test, report.to_dict()["test"]
    members = [model(x).softmax(1) if task == "classification" else model(x).sigmoid() for model in case.models]
    ours = pe.predict(x).probs[:, 1:] if task == "binary" else pe.predict(x).probs
    for method, probs in (("pe_wrap", ours), ("plain ensemble", sum(members) / 3), ("member 1", members[1])):
        probs = probs if task == "classification" else torch.stack([1 - probs.flatten(), probs.flatten()], 1)
        assert found[method] == pytest.approx(by_hand(probs, y.flatten().long()), rel=2e-3)
    assert found["single members"]["nll"] == pytest.approx(np.mean([found[f"member {i}"]["nll"] for i in range(3)]))
    assert report.to_dict()["shifted"][1] == evaluate(pe, (x + 1, y)).to_dict()["test"]


def test_regression_metrics():
    case, pe, report = reported("regression")
    (x, y), found = case.test, report.to_dict()["test"]
    out = pe.predict(x)
    low, high = out.interval(0.9)
    assert found["pe_wrap"]["rmse"] == pytest.approx(math.sqrt(sk.mean_squared_error(y, out.mean)), rel=1e-5)
    assert found["pe_wrap"]["coverage"] == pytest.approx(float(((low < y) & (y < high)).float().mean()), abs=1e-3)

    def plain_nll(deviations, x, y):
        return -np.log(np.mean([stats.norm.pdf(y, model(x).detach(), deviations) for model in case.models], 0)).mean()

    best = optimize.minimize(plain_nll, [1.0, 1.0], case.val, bounds=[(0.2, 5)] * 2).x
    assert found["plain ensemble"]["nll"] == pytest.approx(plain_nll(best, x, y), rel=1e-3)


@pytest.mark.parametrize("score", ["novelty_score", "epistemic", "total"])
def test_detection_metrics(score):
    case, pe, report = reported()
    inside, outside = (getattr(pe.predict(x), score).numpy() for x in (case.test[0], 3 * case.test[0][:300]))
    labels, scores = np.r_[0 * inside, 0 * outside + 1], np.r_[inside, outside]
    expected = {
        "auroc": sk.roc_auc_score(labels, scores),
        "aupr": sk.average_precision_score(labels, scores),
        "fpr95": np.mean(inside >= np.sort(outside)[15]),
    }
    assert report.to_dict()["ood"]["far"]["pe_wrap"][score] == pytest.approx(expected, abs=1e-3)


def test_diversity_of_a_worked_example():
    correct = torch.tensor([[1, 1, 1, 0, 0, 1], [1, 1, 0, 1, 0, 1], [1, 0, 0, 0, 0, 1]]).bool()
    # The pairs' tables (both, neither, first only, second only) are (3, 1, 1, 1), (2, 2, 2, 0) and (2, 2, 2, 0).
    # The rows have 3, 2, 1, 1, 0 and 3 right votes: mean agreement 2/3, and 41/81 by chance.
    expected = {
        "q_statistic": (0.5 + 1 + 1) / 3,
        "disagreement": 1 / 3,
        "fleiss_kappa": (2 / 3 - 41 / 81) / (1 - 41 / 81),
        "kohavi_wolpert": 6 / (6 * 9),
    }
    assert metrics.diversity(correct) == pytest.approx(expected)
    assert math.isnan(metrics.diversity(torch.ones(2, 4).bool())["q_statistic"])


def test_tied_rows_share_their_risk():
    risk = risk_coverage(torch.tensor([0.9, 0.5, 0.9, 1.0]), torch.tensor([1.0, 1, 0, 0]))
    assert risk.tolist() == pytest.approx([0, 0.25, 1 / 3, 0.5])


def test_one_pass_ignored_positions_and_foreign_labels():
    case = problem()
    pe, (x, y), calls = case.wrap(), case.test, []
    case.models[0].register_forward_hook(lambda *_: calls.append(1))
    kept, padded = torch.arange(2000) % 5 > 0, x.view(400, 5, 4)
    labels = y.where(kept, -100).view(400, 5)
    found = evaluate(pe, iter([(padded, labels)]), ood={"o": iter([(3 * padded, labels.where(labels < 0, 77))])})
    assert len(calls) == 2
    expected = evaluate(pe, (x[kept], y[kept]), ood={"o": 3 * x[kept]}).to_dict()
    assert found.to_dict()["test"]["pe_wrap"] == pytest.approx(expected["test"]["pe_wrap"], rel=1e-4)
    assert found.to_dict()["ood"]["o"]["pe_wrap"]["total"] == pytest.approx(
        expected["ood"]["o"]["pe_wrap"]["total"], rel=1e-4
    )


def test_the_report_prints_renders_and_converts():
    case = problem()
    name = "<script>alert(1)</script> $x"
    report = evaluate(ProbabilisticEnsemble.from_models(case.models[0], case.train), case.test, ood={name: case.val})
    assert f"{report.to_dict()['test']['pe_wrap']['nll']:.4f}" in str(report).splitlines()[1]
    assert name in str(report)
    assert "<script>" not in report._repr_html_()
    assert "&lt;script&gt;" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    plot.ood_histogram(report).figure.canvas.draw()


def test_bad_sets_are_refused():
    case = problem()
    pe, (x, y) = case.wrap(), case.test
    with pytest.raises(TypeError, match="ood must map names to data"):
        evaluate(pe, case.test, ood=x)
    with pytest.raises(ValueError, match=r"NaN.*batch 0 of ood\['bad'\]"):
        evaluate(pe, case.test, ood={"bad": x * torch.nan})
    with pytest.raises(ValueError, match="no rows"):
        evaluate(pe, (x[:0], y[:0]))
    with pytest.raises(ValueError, match="no ood set"):
        plot.roc(evaluate(pe, case.test))


@pytest.mark.parametrize("task", TASKS)
def test_plots_draw_the_reports_figures(task):
    _, _, report = reported(task)
    figures, given = report.to_dict(), plt.subplots()[1]
    assert plot.shift(report, ax=given) is given
    assert given.lines[0].get_xydata().tolist() == [[k, figures["shifted"][k]["pe_wrap"]["nll"]] for k in (1, 2)]
    area = sk.auc(*plot.roc(report).lines[0].get_data())
    assert area == pytest.approx(figures["ood"]["far"]["pe_wrap"]["novelty_score"]["auroc"])
    assert sum(bar.get_height() for bar in plot.ood_histogram(report).patches) == pytest.approx(2)
    test = figures["test"]["pe_wrap"]
    last = test["rmse"] ** 2 if task == "regression" else 1 - test["accuracy"]
    assert plot.risk_coverage(report).lines[0].get_ydata()[-1] == pytest.approx(last)
    x, y = plot.reliability(report).lines[0].get_data()
    assert (
        y[18] == pytest.approx(test["coverage"], abs=1e-3)
        if task == "regression"
        else abs(x - y).max() == pytest.approx(test["mce"], abs=1e-5)
    )


def test_plots_draw_the_ensembles_predictions():
    x = torch.randn(50, 2)
    pe = ProbabilisticEnsemble.from_models([mlp(3, inputs=2), mlp(3, inputs=2)], (x, torch.arange(50) % 3))
    drawn = plot.uncertainty_map(pe, x, margin=0).collections[0].get_array()
    assert_close(drawn[-1, 0], pe.predict(torch.tensor([[x[:, 0].min(), x[:, 1].max()]])).epistemic[0], 1e-4)
    draws, centre = (points.get_offsets().data for points in plot.member_pca(pe, x, draws=400).collections[:2])
    assert (abs(draws.mean(0) - centre) < 0.2 * draws.std(0)).all()
    pe = ProbabilisticEnsemble.from_models(mlp(1, inputs=1), val_data=(x[:, :1], x[:, 1]))
    grid, mean = plot.regression_band(pe, x[:, 0], x[:, 1]).lines[0].get_data()
    assert_close(mean, pe(grid[:, None])[:, 0])
    with pytest.raises(ValueError, match=r"shape \(rows, 1\)"):
        plot.regression_band(pe, x)


def test_the_temperature_scaled_row_is_the_best_temperature_on_the_held_out_rows():
    case = problem()
    for model in case.models:
        model[2].weight.data *= 3

    def scaled(temperature, x, y):
        return by_hand(torch.stack([(model(x) / temperature).softmax(1) for model in case.models]).mean(0), y)["nll"]

    best = optimize.minimize_scalar(scaled, bounds=(1, 20), args=case.val, options={"xatol": 1e-2}).x
    found = evaluate(case.wrap(calibrated=True, mixture_weights=[8, 1, 1]), case.test).to_dict()["test"]
    assert found["temperature-scaled"]["nll"] == pytest.approx(scaled(best, *case.test), rel=1e-3)


def test_the_intervals_are_those_of_scipys_bootstrap():
    case, pe, report = reported()
    (x, y), found = case.test, report.to_dict()["intervals"]
    out, options = pe.predict(x), {"n_resamples": 500, "method": "percentile", "random_state": 0}
    losses = -out.probs[range(len(y)), y].log().numpy()
    expected = stats.bootstrap([losses], np.mean, **options).confidence_interval
    assert found["test"]["pe_wrap"]["nll"] == pytest.approx(list(expected), abs=0.006)

    def auroc(inside, outside):
        return stats.mannwhitneyu(outside, inside).statistic / len(inside) / len(outside)

    scores = [out.novelty_score.numpy(), pe.predict(3 * x[:300]).novelty_score.numpy()]
    expected = stats.bootstrap(scores, auroc, **options).confidence_interval
    assert found["ood"]["far"]["pe_wrap"] == pytest.approx(list(expected), abs=0.004)
    assert json.loads(json.dumps(found["test"])) == found["test"]


def test_repeated_tokens_do_not_narrow_an_interval():
    case = problem()
    pe, (x, y) = case.wrap(), (column[:200] for column in case.test)
    once, often = (
        evaluate(pe, data).to_dict() for data in ((x, y), (x[:, None].repeat(1, 9, 1), y[:, None].repeat(1, 9)))
    )
    assert often["intervals"]["test"]["pe_wrap"]["nll"] == pytest.approx(
        once["intervals"]["test"]["pe_wrap"]["nll"], rel=1e-3
    )


def test_flags_precision_and_recall():
    case = problem()
    pe, (x, y) = case.wrap(calibrated=True), case.test
    kept = (y != 2) | (torch.arange(2000) % 8 == 0)
    report, out = evaluate(pe, (x[kept], y[kept]), ood={"far": 3 * x}), pe.predict(x[kept])
    found, (precision, recall, _, _) = report.to_dict(), sk.precision_recall_fscore_support(y[kept], out.labels)
    assert found["classes"]["pe_wrap"]["2"] == pytest.approx(
        {"rows": (y[kept] == 2).sum().item(), "precision": precision[2], "recall": recall[2]}
    )
    assert found["flags"]["test"]["0.99"] == pytest.approx((out.novelty > 0.99).float().mean().item())
    assert found["flags"]["ood"]["far"]["0.95"] == pytest.approx(
        (pe.predict(3 * x).novelty > 0.95).float().mean().item()
    )
    assert "rare classes" in str(report)
    assert "rare classes" not in str(evaluate(pe, case.test))


def test_the_sentences_say_when_wrapping_helped_and_when_it_did_not():
    model, draw = exact_model()
    train, val, test = draw(2000), draw(2000), draw(2000)
    report = evaluate(ProbabilisticEnsemble.from_models(model, train, val), test, ood={"same": draw(500)})
    assert "pe_wrap does not clearly help" in report.to_dict()["summary"][0]
    assert '"same", pe_wrap does not clearly help' in report.to_dict()["summary"][-1]
    assert "single members" not in str(report)
    assert "single members" in report.to_dict()["test"]
    model.bias[0] = 2
    pe = ProbabilisticEnsemble.from_models(model, train, val)
    assert "not clearly help" in (first := evaluate(pe, test).to_dict()["summary"][0])
    assert "for vector (Platt) scaling" in first
    assert (
        "pe_wrap clearly helps"
        in evaluate(pe.adapt_shares(shares=[1, 0, 0, 0]), (test[0][test[1] == 0], test[1][test[1] == 0])).to_dict()[
            "summary"
        ][0]
    )
    pe = ProbabilisticEnsemble.from_models(model, train, val).adapt_shares(shares=[1, 9, 9, 9])
    assert "pe_wrap is clearly worse" in evaluate(pe, test).to_dict()["summary"][0]


def test_the_plain_ensemble_gets_its_own_factor_on_a_predicted_variance():
    model, x = mlp(2).requires_grad_(False), torch.randn(3000, 4)
    mean, deviation = model(x)[:, 0], 3 * model(x)[:, 1].exp()
    y = mean + deviation * torch.randn(3000)
    train, val, test = zip(x.split(1000), y.split(1000))
    found = evaluate(ProbabilisticEnsemble.from_models(model, train, val, variance="log_std"), test).to_dict()
    expected = -stats.norm.logpdf(y, mean, deviation)[2000:].mean()
    assert found["test"]["plain ensemble"]["nll"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_saved_page_stands_alone_and_keeps_names_as_text(task, tmp_path):
    case, name = problem(task), '"><script>alert(1)</script> $\\frac{$ 東'
    report = evaluate(case.wrap(calibrated=True), case.test, ood={name: case.val}, shifted={name: case.val})
    report.save(tmp_path / "report.html")
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [dict(own)["src"][:15] for tag, own in tags if tag == "img"] == ["data:image/png;"] * 5
    assert f"ood: {name}" in texts
    assert set(report.to_dict()["summary"]) <= set(texts)
    assert not plt.get_fignums()


def test_platt_scaling_and_a_mahalanobis_distance_are_among_the_baselines():
    model, x = torch.nn.Linear(4, 1).requires_grad_(False), torch.randn(6000, 4)
    y = (3 * model(x) - 2).sigmoid().bernoulli()[:, 0]
    train, val, test = zip(x.split(2000), y.split(2000))
    figures = evaluate(
        ProbabilisticEnsemble.from_models(model, train, val, task="binary"), test, ood={"far": 2 * x}
    ).to_dict()
    platt = LogisticRegression(C=1e6).fit(model(val[0]), val[1])
    assert figures["baseline"] == "vector-scaled"
    assert figures["test"]["vector-scaled"]["nll"] == pytest.approx(
        sk.log_loss(test[1], platt.predict_proba(model(test[0]))), rel=0.01
    )
    area = sk.roc_auc_score([0] * 2000 + [1] * 6000, torch.cat([test[0], 2 * x]).norm(dim=1))
    assert figures["ood"]["far"]["plain ensemble"]["Mahalanobis distance"]["auroc"] == pytest.approx(area, abs=0.01)


def test_a_clear_change_of_accuracy_needs_more_than_a_few_rows():
    model, draw = exact_model(2)
    pe, (x, _) = ProbabilisticEnsemble.from_models(model, draw(500), draw(500)).adapt_shares(shares=[3, 1]), draw(3000)
    labels, margins = pe.predict(x).labels, model(x).diff()[:, 0]
    changed, same = ((labels == 0) & (margins > 0.4)).nonzero()[:, 0], (margins.abs() > 2).nonzero()[:100, 0]
    for count, verdict in ((5, "no clear change"), (6, "clearly above")):
        rows = torch.cat([changed[:count], same])
        figures = evaluate(pe, (x[rows], labels[rows])).to_dict()
        assert figures["accuracy_test"] == {"better": count, "worse": 0, "p": pytest.approx(2 * 0.5**count)}
        assert verdict in figures["summary"][1]
