"""The shortcuts on the way from features to uncertainties, each against the plain float64 computation."""

import pytest
import torch
from torch import nn

from pe_wrap import ProbabilisticEnsemble
from pe_wrap.laplace import LIKELIHOODS, Draws
from pe_wrap.laplace.kron import interpolation

from . import oracle
from .oracle import assert_close
from .problems import exact, mlp, problem

SOFTMAX = LIKELIHOODS["classification"]


@pytest.mark.parametrize("decades", [0, 1, 6, 14])
@pytest.mark.parametrize("tolerance", [3e-4, 1e-8])
def test_interpolation_keeps_its_relative_error_with_few_nodes(decades, tolerance):
    x = 10 ** (decades * torch.rand(2000, dtype=torch.float64))
    poles = torch.cat([torch.zeros(1), torch.logspace(-2, 16, 50)]).double()
    terms = 1 / (x + poles[:, None])
    functions = torch.cat([terms, (torch.rand(20, 51).double() ** 20 @ terms).sqrt(), torch.ones(1, 2000)])
    nodes, weights = interpolation(x, tolerance)
    assert (functions[:, nodes] @ weights / functions - 1).abs().max() <= 1.01 * tolerance
    assert len(nodes) <= 1 + (decades + 1) * (6 if tolerance > 1e-4 else 12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-7)])
@pytest.mark.parametrize("prior", [1e-3, 1.0])
def test_kron_with_many_classes_equals_the_dense_root_at_the_same_points(dtype, tolerance, prior):
    model, x = mlp(150, hidden=5).to(dtype), torch.randn(500, 4, dtype=dtype)
    model[2].bias.data = torch.linspace(0, -12, 150, dtype=dtype)  # Rare classes spread the eigenvalues.
    pe = ProbabilisticEnsemble.from_models(model, x, task="classification", prior_precision=prior, seed=3)
    probe = x[:4] * torch.tensor([[0.1], [1], [3], [10]], dtype=dtype)
    mean, jacobians = oracle.jacobian(model, "2", lambda m: m(probe.double()))
    values, vectors = torch.linalg.eigh(oracle.covariances(jacobians, oracle.precision_of(pe.members[0])))
    half = SOFTMAX.points(150, 300, seed=3)
    logits = mean[..., None] + (vectors * values.sqrt()[:, None]) @ vectors.mT @ torch.cat([half, -half], 1)
    for name, value in oracle.from_draws("classification", logits.mT[None], torch.ones(1).double()).items():
        assert_close(getattr(pe.predict(probe), name), value, tolerance)


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("dead", [1, 4, 9])
def test_full_gives_the_priors_variance_to_units_that_only_new_rows_wake(task, dead):
    case = problem(task)
    model, probe = case.models[1], case.test[0][:6].clone()
    with torch.no_grad():
        model[1] = nn.ReLU()
        model[0].weight[:dead], model[0].bias[:dead] = torch.tensor([0.5, 0, 0, 0]), -4
    probe[:, 0] = torch.linspace(7, 12, 6)
    assert not model[:2](case.train[0])[:, :dead].any()
    pe = exact(model, case.train, draws_per_member=2**16)
    mean, jacobians = oracle.jacobian(model, "2", lambda m: m(probe.double()))
    covariances = oracle.covariances(jacobians, oracle.precision_of(pe.members[0]))
    expected = oracle.predictive(task, [mean], [covariances], points=2**17)
    assert_close(pe.predict(probe).epistemic, expected["epistemic"], 1e-5 if task == "regression" else 2e-2)


@pytest.mark.parametrize("margin", [6, 12, 16, 20])
def test_a_tiny_epistemic_term_survives_float32(margin):
    mean, offsets = torch.randn(3, 50, 10), 0.3 * torch.randn(3, 50, 10, 40)
    mean[..., 4] += margin
    weights = torch.tensor([0.2, 0.3, 0.5], dtype=torch.float64)
    found = SOFTMAX.summarise(Draws(mean, offsets), weights).epistemic
    logits = mean.double()[..., None] + offsets.double()
    expected = oracle.from_draws("classification", logits.mT, weights)["epistemic"]
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-11)


@pytest.mark.parametrize("task", ["classification", "binary", "multilabel"])
def test_novelty_does_not_rank_rounding_when_nothing_is_epistemic(task):
    narrow, wide = (
        ProbabilisticEnsemble.from_models(case.models[0], case.train, case.val, prior_precision=torch.inf)
        .predict(case.test[0])
        .novelty
        for case in (problem(task), problem(task, double=True))
    )
    assert_close(narrow, wide, 1e-3)


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_masked_class_counts_as_absent(mask):
    mean, offsets, weights = torch.randn(2, 5, 4), torch.randn(2, 5, 4, 40), torch.ones(2).double() / 2
    mean[..., 3] = mask
    found = SOFTMAX.summarise(Draws(mean, offsets), weights).present()
    expected = oracle.from_draws("classification", (mean[..., None] + offsets)[:, :, :3].double().mT, weights)
    assert_close(found["epistemic"], expected["epistemic"])
    assert_close(found["probs"], nn.functional.pad(expected["probs"], (0, 1)))


@pytest.mark.parametrize(("classes", "draws"), [(2, 40), (10, 40), (100, 200), (3, 4096), (1000, 262), (5, 2)])
def test_the_points_have_the_normals_covariance(classes, draws):
    half = SOFTMAX.points(classes, draws, seed=0)
    covariance = half @ half.T / half.shape[1]
    assert_close(covariance.diagonal(), torch.ones(classes), 1e-12)
    if draws >= 2 * classes:
        assert_close(covariance, torch.eye(classes), 1e-12)
