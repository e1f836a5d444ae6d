"""The posterior against laplace-torch on the whole model, its prior, its numerics and the paper's properties."""

import math
import warnings

import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pe_wrap import ProbabilisticEnsemble
from pe_wrap.laplace import LIKELIHOODS, curvature, laplace_torch

from . import oracle
from .oracle import assert_close
from .problems import STRUCTURES, exact, mlp, problem, rows


def by_hand(model, data, structure, likelihood="classification", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from laplace import Laplace
        from laplace.curvature import BackPackGGN

        laplace = Laplace(model, likelihood, "last_layer", structure, backend=BackPackGGN, **options)
        laplace.fit(DataLoader(TensorDataset(data[0].double(), data[1]), batch_size=32))
    return laplace


@pytest.mark.parametrize("structure", STRUCTURES)
def test_equals_laplace_torch_with_backpack_on_the_whole_model(structure):
    case = problem(double=True)
    model = case.models[0]
    if structure == "kron":  # laplace-torch would give the bias a Kronecker block of its own.
        model[2].bias = None
    theirs = by_hand(model, case.train, structure, prior_precision=0.7)
    pe = ProbabilisticEnsemble.from_models(model, case.train, structure=structure, prior_precision=0.7)
    ours, x = pe.members[0].to_laplace(), case.test[0][:5].double()
    order = (
        torch.arange(18)
        if structure == "kron"
        else torch.cat([torch.arange(18).view(3, 6), torch.arange(18, 21)[:, None]], 1).flatten()
    )
    precision = theirs.posterior_precision
    precision = precision.to_matrix() if structure == "kron" else precision.diag() if structure == "diag" else precision
    assert_close(oracle.precision_of(pe.members[0]), precision[order][:, order], 1e-8)
    assert_close(ours.log_marginal_likelihood(), theirs.log_marginal_likelihood(), 1e-8)
    assert_close(ours(pe.features(x)[0]), theirs(x), 1e-8)


def test_regression_to_laplace_has_the_noise_and_the_evidence():
    case = problem("regression", double=True)
    model, data = mlp(1).double(), (case.train[0], case.train[1][:, :1].double())
    pe = exact(model, data)
    x = case.test[0][:5].double()
    out, ours = pe.predict(x), pe.members[0].to_laplace()
    theirs = by_hand(model, data, "full", "regression", prior_precision=2.0, sigma_noise=out.aleatoric[0].sqrt())
    assert_close(ours.log_marginal_likelihood(), theirs.log_marginal_likelihood(), 1e-8)
    mean, variance = ours(pe.features(x)[0])
    assert_close(mean, out.mean, 1e-8)
    assert_close(variance[:, 0], out.epistemic, 1e-8)


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_laplace_torchs_own_fit_on_the_features_gives_the_same_posterior(task):
    case = problem(task, double=True)
    pe = exact(case.models[0], case.train)
    laplace, y = pe.members[0].to_laplace(), case.train[1]
    before = laplace.posterior_precision.clone()
    laplace.fit(DataLoader(TensorDataset(pe.features(case.train[0])[0], oracle.as_double(y)), batch_size=50))
    assert_close(laplace.posterior_precision, before, 1e-9)


def test_predictive_equals_brute_force_weight_sampling():
    case = problem()
    pe, x = case.wrap(structure="full", draws_per_member=2048, prior_precision="evidence"), 2 * case.test[0][:8]
    logits = []
    for model, member in zip(case.models, pe.members):
        theta = torch.cat([model[2].weight, model[2].bias[:, None]], 1).detach().double()
        weights = torch.distributions.MultivariateNormal(theta.flatten(), precision_matrix=oracle.precision_of(member))
        drawn = weights.sample((50_000,)).view(-1, *theta.shape)
        logits.append((model[:2](x).detach().double() @ drawn[..., :-1].mT + drawn[:, None, :, -1]).transpose(0, 1))
    for name, value in oracle.from_draws("classification", torch.stack(logits), torch.ones(3).double() / 3).items():
        assert_close(getattr(pe.predict(x), name), value, 1.5e-2)


@pytest.mark.parametrize("form", ["layer", "pair", "matrix", "flat", "state_dict"])
def test_the_prior_is_tuned_around_its_mean(form):
    case = problem(double=True)
    model, anchor = case.models[0], nn.Linear(6, 3).double()
    given = {
        "layer": anchor,
        "pair": (anchor.weight, anchor.bias),
        "matrix": torch.cat([anchor.weight, anchor.bias[:, None]], 1),
        "flat": nn.utils.parameters_to_vector(anchor.parameters()),
        "state_dict": anchor.state_dict(),
    }[form]
    member = exact(model, case.train, prior_precision=None, prior_mean=[given]).members[0]
    centre = nn.utils.parameters_to_vector(anchor.parameters()).detach()
    theirs = by_hand(model, case.train, "full", prior_mean=centre)
    log_prior = torch.tensor([member.prior_precision], dtype=torch.float64).log().requires_grad_()
    evidence = theirs.log_marginal_likelihood(prior_precision=log_prior.exp())
    assert torch.autograd.grad(evidence, log_prior)[0].abs() < 1e-6
    assert_close(member.to_laplace().log_marginal_likelihood(), evidence, 1e-8)


def test_given_priors_are_used_as_given_even_after_calibration():
    case = problem()
    x, raw = case.test[0][:5], case.wrap(prior_precision=[0.5, 2, 8], mixture_weights=[0, 1, 0])
    pe = case.wrap(calibrated=True, prior_precision=[0.5, 2, 8], mixture_weights=[0, 1, 0])
    assert [member.prior_precision for member in pe.members] == [0.5, 2, 8]
    wide, plain = (e.sample(x, 10, generator=torch.Generator().manual_seed(0)) for e in (pe, raw))
    mean = case.models[1](x).detach()
    assert_close(wide, (mean + pe.spread * (plain - mean)) / pe.temperature)


def test_the_mixtures_covariance_is_at_least_the_plain_ensembles():
    case = problem("regression")
    x = case.test[0][:4]
    draws = case.wrap().sample(x, 200_000, generator=torch.Generator().manual_seed(0)).flatten(1).double()
    plain = torch.stack([model(x).flatten() for model in case.models]).detach().double().T.cov(correction=0)
    assert torch.linalg.eigvalsh(draws.T.cov() - plain).min() > 0


@pytest.mark.parametrize("structure", STRUCTURES)
def test_confidence_stays_bounded_far_from_the_data(structure):
    case = problem()
    pe = ProbabilisticEnsemble.from_models(case.models[0], case.train, structure=structure, draws_per_member=4096)
    x = case.test[0][:200]
    far, farther = (pe.predict(scale * x).probs.amax(1) for scale in (1e4, 1e6))
    assert case.models[0](1e6 * x).softmax(1).amax(1).min() == 1
    assert_close(far, farther, 1e-2)
    assert farther.mean() < 0.97


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("hardship", ["dead", "few_rows", "one_row", "large_features", "tiny_prior", "unseen_class"])
def test_hard_numerics_in_float32(structure, hardship):
    case = problem()
    model, (x, y), delta = case.models[1], case.train, 1.0
    with torch.no_grad():
        if hardship == "dead":
            model[0].bias[:4] = -100
        elif hardship == "large_features":
            model[0].weight *= 1e4
            model[0].bias *= 1e4
            model[2].weight /= 1e4
        elif hardship == "unseen_class":
            model[2].bias[0], delta = -30, 1e-2
    count = {"few_rows": 4, "one_row": 1}.get(hardship, 120)
    delta = 1e-7 if hardship == "tiny_prior" else delta
    pe = exact(model, (x[:count], y[:count]), structure=structure, prior_precision=delta)
    probe = x[:6]
    train = oracle.jacobian(model, "2", lambda m: m(x[:count].double()))
    precision = oracle.curvature("classification", *train, structure) + delta * torch.eye(30).double()
    mean, jacobians = oracle.jacobian(model, "2", lambda m: m(probe.double()))
    jacobians = jacobians - jacobians.mean(1, keepdim=True)
    expected = oracle.predictive("classification", [mean], [oracle.covariances(jacobians, precision)])
    assert_close(pe.predict(probe).probs, expected["probs"], 1e-2)
    assert_close(pe.predict(probe).epistemic, expected["epistemic"], 4e-2)


@pytest.mark.parametrize("classes", [100, 300])
def test_many_classes_against_many_draws(classes):
    model, x = mlp(classes, hidden=8), torch.randn(3000, 4)
    model[2].weight.data *= 6
    few, many = (
        ProbabilisticEnsemble.from_models(model, x, task="classification", prior_precision=20, draws_per_member=n)
        for n in (None, 8192)
    )
    draws = many.sample(x[:4], 20_000, generator=torch.Generator().manual_seed(0)).double().transpose(0, 1)
    expected = oracle.from_draws("classification", draws[None], torch.ones(1).double())
    assert_close(many.predict(x[:4]).epistemic, expected["epistemic"], 2e-2)
    assert_close(few.predict(x[:4]).epistemic, expected["epistemic"], 5e-2)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_batching_and_order_do_not_change_the_fit(structure):
    case = problem(double=True)
    x, y = rows("classification", 3000, 5)
    one, other = (
        ProbabilisticEnsemble.from_models(case.models, data, structure=structure, batch_size=size).predict(x[:20])
        for data, size in (((x, y), 3000), ((x.flip(0), y.flip(0)), 7))
    )
    assert_close(one.epistemic, other.epistemic, 1e-8)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("task", ["classification", "multilabel"])
@pytest.mark.parametrize("many_weights", [0, 2**16])
def test_the_prior_maximises_the_evidence_from_autodiff(structure, task, many_weights, monkeypatch):
    monkeypatch.setattr("pe_wrap.laplace.curvature._MANY_WEIGHTS", many_weights)
    case = problem(task, double=True)
    model, x = case.models[0], case.train[0].double()
    curvature = oracle.curvature(task, *oracle.jacobian(model, "2", lambda m: m(x)), structure)
    squares = sum(float(weight.detach().square().sum()) for weight in model[2].parameters())

    def cost(log_prior):
        ratio = torch.eye(len(curvature)) + curvature / math.exp(log_prior)
        return math.exp(log_prior) * squares + float(ratio.logdet())

    expected = math.exp(minimize_scalar(cost, bounds=(-10, 10), options={"xatol": 1e-9}).x)
    member = exact(model, case.train, structure=structure, prior_precision=None).members[0]
    assert member.prior_precision == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("loss", [0.0, 1e18])
@pytest.mark.parametrize("value", [0.0, 1e-300, 1e-30, 1e-20, 1e-12, 1e-8, 1e-3, 1.0, 1e12])
def test_the_prior_for_equal_eigenvalues_solves_a_quadratic(value, loss):
    theta, values = torch.full((4, 25), 0.5).double(), torch.full((100,), value, dtype=torch.float64)
    head = laplace_torch.TrainedHead(LIKELIHOODS["regression"], theta, torch.zeros_like(theta), rows=10**9, loss=loss)
    evidence = laplace_torch.fitted(head, "diag", values).log_marginal_likelihood
    # δ θ² = e / (e + δ), until the widest prior takes over.
    root = 8 * value / (value + math.sqrt(value**2 + 16 * value)) if value else 0.0
    expected = max(root, 4 * math.exp(-39))
    assert curvature.evidence_optimum(evidence, values, 25.0) == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_the_prior_maximises_laplace_torchs_evidence(structure):
    member = problem().wrap(structure=structure).members[0]
    evidence = member.to_laplace().log_marginal_likelihood
    priors = member.prior_precision * torch.tensor([0.99, 1, 1.01], dtype=torch.float64)
    assert torch.stack([evidence(prior) for prior in priors]).argmax() == 1
