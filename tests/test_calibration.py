"""Calibration on held-out rows, and novelty."""

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch.utils.data import DataLoader, Subset, TensorDataset

from pe_wrap import ProbabilisticEnsemble
from pe_wrap.passes import held_out
from pe_wrap.predictive import calibration

from .oracle import assert_close
from .problems import TASKS, mlp, problem, rows


def nll(task, probs, y):
    if task == "multilabel":
        return float(F.binary_cross_entropy(probs.double(), y.double()))
    return float(F.nll_loss(probs.double().log(), y))


def temperature_scaled(task, models, x, y):
    """Return the plain ensemble's lowest NLL over temperatures."""
    logits = torch.stack([model(x) for model in models]).detach().double()
    logits = F.pad(logits, (1, 0)) if task == "binary" else logits
    link = torch.sigmoid if task == "multilabel" else lambda z: z.softmax(-1)
    return minimize_scalar(lambda t: nll(task, link(logits / t).mean(0), y), bounds=(0.3, 40), method="bounded").fun


@pytest.mark.parametrize("task", TASKS[:3])
def test_the_spread_uses_up_the_slack(task):
    case = problem(task)
    pe, (x, y), spreads = case.wrap(), case.val, []
    baseline = temperature_scaled(task, case.models, x, y)
    for slack in (0.005, 0.02, 0.2):
        spreads.append(pe.calibrate(case.val, nll_slack=slack).spread)
        assert nll(task, pe.predict(x).probs, y) / baseline == pytest.approx(1 + slack, abs=0.004)
    assert spreads == sorted(set(spreads))


def test_over_confident_members_keep_their_accuracy_and_lose_their_nll():
    case = problem()
    for model in case.models:
        model[2].weight.data *= 8
        model[2].bias.data *= 8
    (x, y), pe = case.test, case.wrap(calibrated=True)
    plain, out = torch.stack([model(x).detach().double().softmax(1) for model in case.models]).mean(0), pe.predict(x)
    assert (out.labels == y).float().mean() >= (plain.argmax(1) == y).float().mean() - 0.01
    assert nll("classification", out.probs, y) <= 1.05 * temperature_scaled("classification", case.models, x, y)
    assert nll("classification", out.probs, y) < 0.6 * nll("classification", plain, y)


def test_held_out_rows_without_a_mistake_do_not_freeze_the_temperature():
    case = problem()
    pe, x = case.wrap(), case.val[0][:200]
    out = pe.predict(x)
    sure = out.probs.amax(1) > 0.95
    assert pe.calibrate((x[sure], out.labels[sure]), nll_slack=0).temperature > 0.5


@pytest.mark.parametrize("task", TASKS)
def test_calibration_is_idempotent_and_fit_discards_it(task):
    case = problem(task)
    pe, x = case.wrap(mixture_weights=[3, 2, 1]), case.test[0][:20]
    raw, prior = pe(x), pe.members[0].prior_precision
    once = pe.calibrate(case.val).predict(x)
    assert torch.equal(pe.calibrate(case.val).predict(x).novelty_score, once.novelty_score)
    assert pe.members[0].prior_precision == prior
    assert_close(pe.mixture_weights, torch.tensor([3, 2, 1]) / 6)
    assert torch.equal(pe.fit(case.train)(x), raw)
    assert (pe.spread, pe.temperature) == (1, 1)


def test_regression_widens_the_spread_only_when_that_helps():
    def data(count, reach):
        x = reach * torch.randn(count, 1)
        return x, x[:, 0] + 0.1 * torch.randn(count)

    model = torch.nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    pe = ProbabilisticEnsemble.from_models(model, data(2000, 1), data(500, 1))
    assert pe.spread == 1
    x, y = data(500, 30)
    # An error that grows with the input has the shape of the posterior's variance, and not of the noise.
    assert pe.calibrate((x, y + 0.02 * x[:, 0] * torch.randn(500))).spread > 2


def test_too_few_rows_are_refused():
    case = problem()
    with pytest.raises(ValueError, match="val_data has 19 labelled rows, and at least 20"):
        case.wrap().calibrate(tuple(column[:19] for column in case.val))
    with pytest.raises(ValueError, match="no targets in batch 0 of val_data"):
        case.wrap().calibrate(case.val[0])
    with pytest.raises(ValueError, match="nll_slack"):
        case.wrap().calibrate(case.val, nll_slack=-1)


def test_training_rows_as_held_out_rows_warn():
    data = TensorDataset(*rows("classification", 20_000, 0))
    pe = ProbabilisticEnsemble.from_models(mlp(), data.tensors)
    with pytest.warns(UserWarning, match="also occur in train_data") as caught:
        pe.calibrate(DataLoader(Subset(data, range(500, 800)), batch_size=17, shuffle=True))
    assert caught[0].filename == __file__


def test_rows_that_repeat_by_nature_do_not_warn():
    (x, y), (x_val, y_val) = rows("classification", 2000, 0), rows("classification", 200, 1)
    pe = ProbabilisticEnsemble.from_models(mlp(), (x.sign(), y), (x_val.sign(), y_val))
    assert pe.predict(x.sign()).novelty.isfinite().all()


def test_identical_held_out_rows_still_give_finite_novelty():
    case = problem()
    pe = case.wrap().calibrate((case.val[0][:1].expand(30, 4), case.val[1][:30]))
    assert pe.predict(case.test[0]).novelty_score.isfinite().all()


def test_the_capped_sample_is_uniform(monkeypatch):
    monkeypatch.setattr(held_out, "MAX_ROWS", 1500)
    case, (x, y) = problem(), rows("classification", 20_000, 3)
    order = x.norm(dim=1).argsort()
    pe = case.wrap().calibrate((x[order], y[order]))
    assert len(held_out.read_held_out(*pe._parts, (x, y), "data", True).targets) == 1500
    assert pe.predict(x).novelty.mean() == pytest.approx(0.5, abs=0.03)


def test_a_search_on_fewer_points_finds_about_the_same_spread(monkeypatch):
    case = problem()
    expected = case.wrap(calibrated=True).spread
    monkeypatch.setattr(calibration, "_SEARCH_ENTRIES", 1000 * 9 * 16)
    assert case.wrap(calibrated=True).spread == pytest.approx(expected, rel=0.25)


def test_the_distance_is_a_class_centred_mahalanobis_distance():
    case = problem(double=True)
    pe, model, x = (
        case.wrap(calibrated=True),
        case.models[1],
        torch.cat([case.test[0][:5], 9 * case.test[0][:2]]).double(),
    )
    with torch.no_grad():
        train, phi = (F.pad(model[:2](inputs.double()), (0, 1), value=1) for inputs in (case.train[0], x))
        shares, probs = model(case.train[0].double()).softmax(1), model(x).softmax(1)
    centres = shares.T @ train / shares.sum(0)[:, None]
    within = torch.einsum("nc,nci,ncj->ij", shares, train[:, None] - centres, train[:, None] - centres) / len(train)
    precision = (within + 0.01 * within.diag().mean() * torch.eye(10)).inverse()
    squared = torch.einsum("nc,nci,ij,ncj->n", probs, phi[:, None] - centres, precision, phi[:, None] - centres)
    expected = squared / phi.square().sum(1).clamp(max=4 * train.square().sum(1).mean())
    found = (
        pe._parts[0]
        .mixture(pe._parts[1])
        .gaussians.moments(pe.features(x)._batches[0], slice(7), True)
        .signals[1, :, 0]
    )
    assert_close(found, expected.log(), 1e-5)
