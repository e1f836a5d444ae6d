"""EM and agnostic Bayes."""

import itertools

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

from pe_wrap import ProbabilisticEnsemble, agnostic_bayes
from pe_wrap.weighting.agnostic import METHODS, Prior, StudentT
from pe_wrap.weighting.em import em_rounds, em_weights

from .oracle import assert_close
from .problems import OUTPUTS, TASKS, mlp, problem, rows, trained


def losses(count=30, models=4, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(count, 1)) + random.normal(size=(count, models)) + 0.1 * np.arange(models)


@pytest.mark.parametrize("prior_rows", [0.0, 5.0])
@pytest.mark.parametrize("difference", [0.05, 1.0, 50.0])
def test_em_never_lowers_its_objective_and_reaches_the_maximum(prior_rows, difference):
    logs = -difference * losses(500, 5)

    def objective(weights):
        return special.logsumexp(logs, axis=1, b=weights).sum() + special.xlogy(prior_rows, weights).sum()

    values = [objective(weights.numpy()) for weights in em_rounds(torch.from_numpy(logs), prior_rows)]
    assert np.diff(values).min() > -1e-9
    assert len(values) < 1000
    assert values[-1] >= -optimize.minimize(lambda z: -objective(special.softmax(z)), np.zeros(5)).fun - 1e-5


def test_em_recovers_the_weights_of_data_drawn_from_the_mixture():
    models, x = [mlp() for _ in range(3)], torch.randn(15_000, 4)
    for model in models:
        model[2].weight.data *= 10
    truth = torch.tensor([0.6, 0.3, 0.1])
    probs = sum(weight * model(x).softmax(1) for weight, model in zip(truth, models))
    pe = ProbabilisticEnsemble.from_models(models, rows("classification", 50, 0), prior_precision=1e9)
    assert_close(pe.refine_weights((x, torch.multinomial(probs, 1))).mixture_weights, truth, 0.04)


def test_em_copes_with_a_probability_of_zero():
    logs = torch.tensor([[0, -torch.inf]] * 3 + [[-torch.inf, 0]])
    assert em_weights(logs, 0).tolist() == pytest.approx([0.75, 0.25])
    case = problem()
    case.models[2][2].bias.data[0] = -1e30
    assert case.wrap(prior_precision=1).refine_weights(case.val, method="student_t").mixture_weights[2] < 0.01


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("method", ["em", *METHODS])
@pytest.mark.parametrize("task", TASKS)
def test_a_useless_member_loses_its_weight(task, method, calibrated):
    case, calls = problem(task), []
    useless = trained(mlp(OUTPUTS[task]), task, -case.train[0], case.train[1])
    useless.register_forward_hook(lambda _, args, out: calls.append(len(out)))
    val = tuple(column[:400] for column in case.val)
    pe = ProbabilisticEnsemble.from_models([*case.models, useless], case.train, val if calibrated else None)
    calls.clear()
    weights = pe.refine_weights(val, method=method).mixture_weights
    assert sum(calls) == 400
    assert weights[3] < 0.07
    assert weights.sum() == pytest.approx(1)
    if calibrated and method == "em":
        score = pe.predict(val[0]).novelty_score
        assert torch.equal(pe.calibrate(val).predict(val[0]).novelty_score, score)
        assert torch.equal(pe.refine_weights(val).mixture_weights, weights)


def test_the_prior_holds_equally_good_members_together():
    train = rows("classification", 1000, 5)
    pe = ProbabilisticEnsemble.from_models([trained(mlp(), "classification", *train) for _ in range(4)], train)
    val = rows("classification", 1000, 6)
    assert (pe.refine_weights(val).mixture_weights - 0.25).abs().max() < 0.05
    assert (pe.refine_weights(val, prior_rows=0).mixture_weights - 0.25).abs().max() > 0.1


def test_exact_bootstrap_weights():
    matrix = np.array([(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 1)]).T
    assert agnostic_bayes(matrix, draws=400_000).tolist() == pytest.approx(
        [25 / 81, 25 / 81, 31 / 162, 31 / 162], abs=2e-3
    )


@pytest.mark.parametrize(("mass", "ratio"), [(0, 1), (0, 0.4), (3, 1), (300, 1)])
def test_bayesian_bootstrap_against_a_dirichlet_over_all_patterns(mass, ratio):
    patterns = np.array(list(itertools.product((0, 1), repeat=3)))
    counts = np.array([2, 5, 1, 1, 2, 0, 1, 0])
    risks = np.random.default_rng(0).dirichlet(ratio * counts + mass / 8 + 1e-12, 200_000) @ patterns
    options = {"prior_mass": mass, "effective_sample_ratio": ratio, "draws": 100_000}
    found = agnostic_bayes(patterns.repeat(counts, 0), method="bayesian_bootstrap", **options)
    assert found.tolist() == pytest.approx(np.bincount(risks.argmin(1)) / len(risks), abs=6e-3)


def normal_wishart(prior, data):
    """Return the posterior's κ, ν, mean and scatter by dense algebra."""
    (m, d), mean = data.shape, data.sum(0) / max(len(data), 1)
    step, kappa = prior.mean - mean, prior.kappa + m
    scatter = (
        prior.scatter * np.eye(d) + (data - mean).T @ (data - mean) + m * prior.kappa / kappa * np.outer(step, step)
    )
    return kappa, prior.nu + m, (prior.kappa * prior.mean + m * mean) / kappa, scatter


@pytest.mark.parametrize("count", [3, 30])
def test_the_marginal_likelihood_is_a_chain_of_student_t_predictives(count):
    data, prior, total = losses(count), Prior(0.7, 5.5, 0.3, 1.8), 0
    for m, row in enumerate(data):
        kappa, nu, mean, scatter = normal_wishart(prior, data[:m])
        total += stats.multivariate_t(mean, scatter * (kappa + 1) / (kappa * (nu - 3)), df=nu - 3).logpdf(row)
    assert StudentT.of(data).log_evidence(prior)[0] == pytest.approx(total, rel=1e-10)


@pytest.mark.parametrize("ratio", [1, 0.3])
def test_its_derivatives_match_finite_differences_and_the_fit_maximises_it(ratio):
    model, point = StudentT.of(losses(), ratio), np.array([0.7, 5.5, 0.3, 1.8])
    numeric = optimize.approx_fprime(point, lambda p: model.log_evidence(Prior(*p))[0], 1e-7)
    assert model.log_evidence(Prior(*point))[1] == pytest.approx(numeric, rel=1e-4)
    fitted = StudentT.fit(losses() + np.arange(4), ratio)
    assert np.abs(fitted.log_evidence(fitted.prior)[1] * fitted.prior).max() < 1e-2


def test_student_t_draws_have_the_posteriors_moments():
    data = losses(12)
    model = StudentT.of(data)
    kappa, nu, mean, scatter = normal_wishart(model.prior, data)
    draws = model.draw(np.random.default_rng(0), 400_000)
    assert_close(draws.mean(0), mean, 1e-2)
    assert_close(np.cov(draws.T), scatter / (kappa * (nu - 3 - 2)), 1e-2)


@pytest.mark.parametrize("method", METHODS)
def test_weights_ignore_the_unit_and_share_ties(method):
    data = losses()
    weights = agnostic_bayes(data, method=method)
    assert 0.05 < weights.max() < 0.95
    for changed in (data * 1e-7, data * 1e6 + 3e6):
        assert_close(agnostic_bayes(changed, method=method), weights, 5e-3)
    doubled = agnostic_bayes(data[:, [0, 1, 2, 3, 0]], method=method)
    assert doubled[0] == doubled[4] == pytest.approx(float(weights[0]) / 2, abs=1e-3)
    assert agnostic_bayes(data[:, [1, 1]], method=method).tolist() == [0.5, 0.5]
    assert agnostic_bayes(np.tile([2, 1, 3], (40, 1)), method=method).tolist() == [0, 1, 0]


@pytest.mark.parametrize("method", METHODS)
def test_more_models_than_rows_and_fewer_effective_rows(method):
    data = np.random.default_rng(0).normal(size=(40, 200))
    data[:, 7] -= 0.8
    sure, unsure = (agnostic_bayes(data, method=method, effective_sample_ratio=ratio) for ratio in (1, 0.25))
    assert sure.argmax() == 7
    assert unsure[7] < sure[7]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[0, 1], [np.nan, 1]], {}, "model 0 has nan on row 1"),
        ([[0, 1], [0, np.inf]], {}, "model 1 has inf on row 1"),
        ([[0, 1]], {}, "at least 2 effective rows"),
        ([0, 1], {}, r"shape \(rows, models\)"),
        (losses(), {"method": "t"}, "'bootstrap', 'bayesian_bootstrap', 'student_t'"),
        (losses(), {"method": "bayesian_bootstrap", "prior_mass": 1}, "0/1 losses"),
        (losses(), {"effective_sample_ratio": 2}, "effective_sample_ratio"),
    ],
)
def test_bad_losses(data, options, message):
    with pytest.raises(ValueError, match=message):
        agnostic_bayes(data, **options)


def test_a_wild_member_gets_no_weight_at_all():
    case = problem("regression")
    case.models[2][2].bias.data += 20
    assert case.wrap().refine_weights(case.val).mixture_weights[2] == 0
    data = losses()
    with_wild = np.column_stack([data, 1e8 * np.abs(data[:, 0])])
    expected = agnostic_bayes(data, method="student_t")
    assert_close(agnostic_bayes(with_wild, method="student_t"), [*expected, 0])
