"""Noise, intervals, and members that predict their own variance."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import optimize, special, stats
from torch import nn

from pe_wrap import ProbabilisticEnsemble, evaluate

from .oracle import assert_close, assert_matches
from .problems import Tailed, exact, mlp, problem, rows, trained

wrap = ProbabilisticEnsemble.from_models


@pytest.mark.parametrize("structure", ["kron", "full"])
def test_equals_bayesian_linear_regression(structure):
    x = torch.randn(40, 3).double()
    y = x @ torch.tensor([1.0, -2, 0.5]).double() + 0.3 * torch.randn(40).double()
    design, noise = F.pad(x, (0, 1), value=1), 1.0
    for _ in range(100):
        covariance = torch.linalg.inv(design.T @ design / noise + 2 * torch.eye(4))
        weights = covariance @ design.T @ y / noise
        noise = (design @ weights - y).square().mean()
    model = nn.Linear(3, 1).double()
    model.load_state_dict({"weight": weights[None, :3], "bias": weights[3:]})
    test = F.pad(3 * torch.randn(5, 3).double(), (0, 1), value=1)
    out = exact(model, (x, y), structure=structure).predict(test[:, :3])
    variance = (test @ covariance * test).sum(1) + noise
    assert_close(out.mean[:, 0], test @ weights, 1e-9)
    assert_close(out.total[:, 0], variance, 1e-9)
    for found, expected in zip(out.interval(0.8), stats.norm.interval(0.8, test @ weights, variance.sqrt())):
        assert_close(found[:, 0], expected, 1e-9)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e5])
def test_the_shared_noise_maximises_the_mixtures_likelihood(unit):
    case = problem("regression", double=True)
    for shift, model in zip((-0.4, 0.0, 0.5), case.models):
        model[2].bias.data = (model[2].bias.data + shift) * unit
        model[2].weight.data *= unit
    x, y = case.train[0].double(), case.train[1].double() * unit
    found = wrap(case.models, (x, y), mixture_weights=[0.2, 0.3, 0.5], batch_size=33).predict(x[:1]).aleatoric[0]
    means = np.stack([model(x).detach() for model in case.models])
    for k in range(2):

        def nll(log_noise, k=k):
            logs = stats.norm.logpdf(y[:, k], means[..., k], unit * np.exp(log_noise / 2))
            return -special.logsumexp(logs, axis=0, b=np.array([[0.2], [0.3], [0.5]])).sum()

        best = optimize.minimize_scalar(nll, bounds=(-8, 3), method="bounded")
        assert found[k] == pytest.approx(unit**2 * np.exp(best.x), rel=5e-3)


def test_intervals_are_the_mixtures_quantiles():
    case = problem("regression", double=True)
    case.models[0][2].bias.data += 5
    pe, x = case.wrap(prior_precision=float("inf"), mixture_weights=[0.2, 0.3, 0.5]), case.test[0][:6].double()
    out, means = pe.predict(x), np.stack([model(x).detach() for model in case.models])
    for bound, share in zip(out.interval(0.9), (0.05, 0.95)):
        reached = np.tensordot([0.2, 0.3, 0.5], stats.norm.cdf(bound, means, out.aleatoric.sqrt()), 1)
        np.testing.assert_allclose(reached, share, atol=1e-9)
    for level in (0, 1, 90):
        with pytest.raises(ValueError, match="level"):
            out.interval(level)


def test_held_out_rows_give_each_output_its_noise_and_its_coverage():
    case = problem("regression")
    (x, y), pe = case.test, case.wrap(calibrated=True)
    out = pe.predict(x)
    low, high = out.interval(0.9)
    assert ((low < y) & (y < high)).float().mean(0).tolist() == pytest.approx([0.9, 0.9], abs=0.03)
    assert out.aleatoric[0, 1] / out.aleatoric[0, 0] == pytest.approx(9, rel=0.4)
    assert pe.temperature == 1


@pytest.mark.parametrize("flat_output", [False, True])
@pytest.mark.parametrize("flat_target", [False, True])
def test_a_column_and_a_vector_never_broadcast(flat_output, flat_target):
    model, (x, y) = Tailed(lambda z, h: z[:, 0] if flat_output else z, 1), rows("regression", 30, 0)
    out = wrap(model, (x, y[:, 0] if flat_target else y[:, :1])).predict(x)
    assert_close(out.aleatoric, (model(x).flatten() - y[:, 0]).square().mean().expand_as(model(x)))


def test_a_perfect_fit_stays_finite():
    model, x = mlp(1), torch.randn(30, 4)
    with torch.no_grad():
        out = wrap(model, (x, model(x)), (x + 1, model(x + 1))).predict(3 * x)
    assert all(bound.isfinite().all() for bound in (*out.interval(0.9), out.novelty_score))


@pytest.mark.parametrize(
    ("form", "steps"),
    [
        ("var", lambda z, h: (z[:, :2], F.softplus(z[:, 2:]))),
        ("var", lambda z, h: torch.cat([z[:, :2], F.softplus(z[:, 2:])], 1)),
        ("log_var", lambda z, h: {"log_var": F.softplus(z[:, 2:]).log(), "mean": z[:, :2]}),
        ("std", lambda z, h: torch.distributions.Normal(z[:, :2], F.softplus(z[:, 2:]).sqrt())),
        ("log_std", lambda z, h: [z.chunk(2, 1)[0], F.softplus(z[:, 2:]).log() / 2]),
        ("softplus_var", lambda z, h: z),
    ],
)
def test_members_that_predict_a_variance(form, steps):
    model, (x, y) = Tailed(steps, 4), rows("regression", 15, 0)
    pe = exact(model, (x, y), variance=form)
    assert_close(pe.predict(x).aleatoric, F.softplus(model.head(model.features(x))[:, 2:]))
    assert_matches(pe, x, model, "head", lambda m: m.head(m.features(x.double()))[:, :2], "regression")


@pytest.mark.parametrize("structure", ["kron", "full", "diag"])
def test_held_out_rows_rescale_a_predicted_variance(structure):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x)[:, 0], (0.1 + x[:, 0].abs()) / 3

    def data(count):
        x = torch.randn(count, 2)
        return x, x[:, 1] + (0.1 + x[:, 0].abs()) * torch.randn(count)

    model = Net(2, 1)
    model.load_state_dict({"weight": torch.tensor([[0.0, 1.0]]), "bias": torch.zeros(1)})
    x = torch.randn(9, 2)
    out = wrap(model, data(500), data(4000), variance="std", structure=structure).predict(x)
    assert_close(out.aleatoric.sqrt(), 0.1 + x[:, 0].abs(), 5e-2)


def test_a_variance_that_is_missing_or_negative_is_refused():
    x, y = rows("regression", 15, 0)
    with pytest.raises(ValueError, match="K means and then K variances"):
        wrap(mlp(1), (x, y[:, 0]), variance="var")
    with pytest.raises(ValueError, match="variance that is not positive"):
        wrap(Tailed(lambda z, h: (z, -z.abs()), 2), (x, y), variance="std")


def test_a_variance_that_was_not_declared_is_asked_about():
    x, y = rows("regression", 15, 0)
    with pytest.raises(ValueError, match="variance="):
        wrap(mlp(4), (x, y))


def test_an_offset_does_not_change_the_noise():
    model, x = Tailed(lambda z, h: z + 5e6, 1).double(), torch.randn(500, 4).double()
    y = model(x).detach() + 0.1 * torch.randn(500, 1)
    assert wrap(model, (x, y)).predict(x).aleatoric[0, 0] == pytest.approx(0.01, rel=0.2)


def test_a_normal_holds_a_deviation():
    with pytest.raises(ValueError, match='variance="std"'):
        wrap(Tailed(lambda z, h: torch.distributions.Normal(z, 1.0), 2), rows("regression", 9, 0), variance="var")


def test_the_posterior_does_not_swallow_the_noise_or_handicap_the_plain_ensemble():
    def data(count):
        x = torch.randn(count, 4)
        return x, x.sum(1, keepdim=True).sin() + 0.1 * torch.randn(count, 1)

    train = data(300)
    pe, test = wrap([trained(mlp(1, 24), "regression", *train, 300) for _ in range(3)], train, data(500)), data(1000)
    assert 0.005 < pe.predict(test[0]).aleatoric[0, 0] < 0.1
    assert evaluate(pe, test).to_dict()["test"]["plain ensemble"]["coverage"] > 0.85
