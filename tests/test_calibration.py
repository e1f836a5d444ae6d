"""Calibration of probabilities on held-out rows."""

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from pe_wrap import ProbabilisticEnsemble
from pe_wrap.calibration import sample, spread
from pe_wrap.passes import held_out

from .oracle import assert_close
from .problems import TASKS, exact_model, mlp, problem, rows, trained, without_doubt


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
        spreads.append(pe.calibrate(case.val, nll_slack=slack, class_bias=False).spread)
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
    with pytest.raises(ValueError, match="val_data has 19 rows, and at least 20"):
        case.wrap().calibrate(case.val[0][:19])
    with pytest.raises(ValueError, match="nll_slack"):
        case.wrap().calibrate(case.val, nll_slack=-1)


def test_training_rows_as_held_out_rows_are_refused():
    data = TensorDataset(*rows("classification", 20_000, 0))
    pe = ProbabilisticEnsemble.from_models(mlp(), data.tensors)
    with pytest.raises(ValueError, match="also occur in train_data"):
        pe.calibrate(DataLoader(Subset(data, range(500, 800)), batch_size=17, shuffle=True))


def test_rows_that_repeat_by_nature_do_not_warn():
    (x, y), (x_val, y_val) = rows("classification", 2000, 0), rows("classification", 200, 1)
    pe = ProbabilisticEnsemble.from_models(mlp(), (x.sign(), y), (x_val.sign(), y_val))
    assert pe.predict(x.sign()).novelty.isfinite().all()


def test_identical_held_out_rows_still_give_finite_novelty():
    case = problem()
    pe = case.wrap().calibrate((case.val[0][:1].expand(30, 4), case.val[1][:30]))
    assert pe.predict(case.test[0]).novelty_score.isfinite().all()


def test_the_capped_sample_is_uniform(monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROWS", 1500)
    case, (x, y) = problem(), rows("classification", 20_000, 3)
    order = x.norm(dim=1).argsort()
    pe = case.wrap().calibrate((x[order], y[order]))
    assert held_out.read_held_out(*pe._parts, (x, y), "data").folds[0].rows.size == 1500
    assert pe.predict(x).novelty.mean() == pytest.approx(0.5, abs=0.03)


def test_the_search_returns_from_a_far_temperature():
    """A spread of 1 needs about twice the plain temperature here, and smaller spreads start from that."""
    torch.manual_seed(0)
    models = [
        nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 3)) for _ in range(2)
    ]
    for seed in range(12):
        x = 3 * torch.randn(880, 5, generator=(generator := torch.Generator().manual_seed(seed)))
        y = (models[0](x) + models[1](x) + 0.2 * torch.randn(880, 3, generator=generator)).argmax(1)
        assert ProbabilisticEnsemble.from_models(models, (x[:400], y[:400]), (x[400:], y[400:])).spread > 0.01, seed


def test_a_search_on_fewer_points_finds_about_the_same_spread(monkeypatch):
    case = problem()
    expected = case.wrap().calibrate(case.val, nll_slack=0.02).spread
    monkeypatch.setattr(spread, "_MAX_ENTRIES", 1000 * 9 * 16)
    assert case.wrap().calibrate(case.val, nll_slack=0.02).spread == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("task", TASKS[:3])
def test_the_default_is_no_worse_than_temperature_scaling_on_new_rows(task):
    case = problem(task)
    pe = case.wrap(calibrated=True)
    assert nll(task, pe.predict(case.test[0]).probs, case.test[1]) < 1.01 * temperature_scaled(
        task, case.models, *case.test
    )


@pytest.mark.parametrize("task", TASKS[:3])
def test_by_default_a_posterior_that_is_too_wide_narrows_until_it_costs_a_quarter_of_a_percent(task):
    case = problem(task)
    case = case._replace(models=case.models[:1])
    pe, (x, y) = case.wrap(prior_precision=1e-3), case.val
    pe.fit(tuple(column[:10] for column in case.train)).calibrate(case.val, class_bias=False)
    cost = nll(task, without_doubt(pe).predict(x).probs, y) / temperature_scaled(task, case.models, x, y) - 1
    assert cost == pytest.approx(0.0025, abs=0.0005)


def test_the_default_spread_stops_at_1_where_more_would_cost_as_little():
    model, draw = exact_model()
    pe, val = ProbabilisticEnsemble.from_models(model, draw(5000)), draw(1000)
    assert pe.calibrate(val, nll_slack=0.0025).spread > 1.5
    assert pe.calibrate(val).spread == 1


def test_a_model_that_is_exactly_right_is_left_almost_alone():
    model, draw = exact_model()
    pe, (x, _) = ProbabilisticEnsemble.from_models(model, draw(5000), draw(5000)), draw(500)
    out = pe.predict(x)
    assert "bias" not in repr(pe)
    assert (out.probs - model(x).softmax(1)).abs().mean() < 0.01
    assert out.epistemic.sum() < 0.02 * out.total.sum()


def test_a_known_temperature_and_bias_are_recovered_and_shown():
    model, draw = exact_model()
    offset = torch.tensor([1.5, -0.5, 0.0, -1.0])
    train, val, (x, _) = draw(2000), draw(20_000), draw(500)
    truth = model(x).softmax(1)
    model.weight *= 3
    model.bias += 3 * offset
    pe = ProbabilisticEnsemble.from_models(model, train, val)
    assert pe.temperature == pytest.approx(3, rel=0.04)
    shown = [float(value) for value in repr(pe).split("bias=[")[1].split("]")[0].split(",")]
    assert shown == pytest.approx((-offset).tolist(), abs=0.08)
    assert (without_doubt(pe).predict(x).probs - truth).abs().max() < 0.03
    assert (pe.predict(x).probs - truth).abs().mean() < 0.005
    assert (without_doubt(pe).sample(x, 2000).softmax(-1).mean(0) - truth).abs().max() < 0.03
    assert (without_doubt(pe)(x).exp() - truth).abs().max() < 0.03
    pe.calibrate(val, class_bias=False)
    assert "bias" not in repr(pe)
    assert (pe.predict(x).labels == model(x).argmax(1)).float().mean() > 0.99


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_model_trained_with_a_pos_weight_gets_its_base_rate_back(outputs):
    model, x = torch.nn.Linear(4, outputs).requires_grad_(False), torch.randn(9000, 4)
    model.weight.normal_(0, 0.5), model.bias.fill_(-3.0)
    y = model(x).sigmoid().bernoulli()
    model.bias += 2.5
    pe = ProbabilisticEnsemble.from_models(model, (x[:2000], y[:2000]), (x[2000:6000], y[2000:6000]))
    found = pe.predict(x[6000:]).probs[:, -outputs:].mean(0)
    assert found.tolist() == pytest.approx(y[6000:].mean(0).tolist(), abs=0.02)


def test_a_common_class_without_a_held_out_row_keeps_its_probability():
    model, draw = exact_model()
    (x, y), (new, _) = draw(400), draw(2000)
    pe = ProbabilisticEnsemble.from_models(model, draw(2000), (x[y != 3], y[y != 3]))
    assert pe.predict(new).probs[:, 3].mean() > 0.7 * model(new).softmax(1)[:, 3].mean()


def test_later_calibrations_keep_what_the_user_asked_for():
    model, draw = exact_model()
    train, val = draw(500), draw(2000)
    model.bias[0] = 2
    pe = ProbabilisticEnsemble.from_models(model, train).calibrate(val, class_bias=False)
    assert "bias" not in repr(pe.add(exact_model()[0], train, val).refine_weights(val))
    assert "bias" in repr(pe.calibrate(val))


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_targets_of_other_rows_are_refused(task):
    case = problem(task)
    with pytest.raises(ValueError, match="do not match the rows"):
        case.wrap().calibrate((case.val[0], case.val[1].flip(0)))


def test_without_held_out_labels_the_posterior_stays_near_its_model_unless_it_is_asked_for():
    y = torch.arange(300) % 3
    x = 6 * torch.eye(4)[y] + 0.3 * torch.randn(300, 4)
    model = trained(mlp(hidden=16), "classification", x, y)
    model[2].weight.data *= 4
    plain = model(x).detach().log_softmax(1)
    near, wide = (ProbabilisticEnsemble.from_models(model, (x, y), prior_precision=own) for own in (None, "evidence"))
    assert torch.nn.functional.kl_div(near(x), plain, reduction="batchmean", log_target=True) == pytest.approx(
        0.005, rel=0.3
    )
    assert wide.spread == 1
    assert wide.predict(x).probs.amax(1).mean() < 0.9
    assert torch.equal(near.auel_weights((x, y)), wide.auel_weights((x, y)))
    pe = ProbabilisticEnsemble.from_models(model, (x[:150], y[:150]), (x[150:], y[150:]))
    assert pe.predict(x).probs.amax(1).mean() > 0.98


class Largest(torch.overrides.TorchFunctionMode):
    entries = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.entries = max(self.entries, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_the_check_of_a_fit_does_not_hold_all_its_rows_draws_at_once():
    torch.manual_seed(0)
    rows, classes, draws = 64, 50, 4096
    with Largest() as largest:
        train = torch.randn(rows, 4), torch.randint(classes, (rows,))
        ProbabilisticEnsemble.from_models(torch.nn.Linear(4, classes), train, draws_per_member=draws)
    assert classes * draws <= largest.entries <= rows * classes * draws / 4
