"""What holds for every task and structure, against the float64 oracle."""

import functools

import pytest
import torch

from pe_wrap import ProbabilisticEnsemble

from . import oracle
from .oracle import assert_close, assert_rows_close
from .problems import OUTPUTS, STRUCTURES, TASKS, problem

WEIGHTS = [0.5, 0.3, 0.2]

pytestmark = [pytest.mark.parametrize("structure", STRUCTURES), pytest.mark.parametrize("task", TASKS)]


@functools.cache
def calibrated(task, structure):
    """Return a problem and its calibrated ensemble. Tests share them, so none may change them."""
    case = problem(task)
    return case, case.wrap(calibrated=True, structure=structure, mixture_weights=WEIGHTS)


@functools.cache
def training_jacobians(task, member):
    case = problem(task)
    return oracle.jacobian(case.models[member], "2", lambda m: m(case.train[0].double()))


def reference(pe, case, task, structure, x):
    """Return each member's precision, and its means and Jacobians at `x`."""
    noise = pe.predict(x).aleatoric[0].double() if task == "regression" else 1.0
    found = []
    for index, (model, member) in enumerate(zip(case.models, pe.members)):
        curvature = oracle.curvature(task, *training_jacobians(task, index), structure, noise)
        precision = curvature + member.prior_precision * torch.eye(len(curvature), dtype=torch.float64)
        found.append((precision, *oracle.jacobian(model, "2", lambda m: m(x.double()))))
    return found, noise


@pytest.mark.parametrize("backend", ["closed_form", "backpack", "curvlinops"])
def test_posterior_precision(task, structure, backend):
    case = problem(task, double=True)
    if (backend, structure) == ("backpack", "kron") and task in ("binary", "multilabel"):
        with pytest.raises(ValueError, match="BackPACK has no Kronecker"):
            case.wrap(structure=structure, backend=backend)
        return
    case = case._replace(models=case.models[:1])
    pe = case.wrap(structure=structure, backend=backend, batch_size=50)
    ((precision, _, _),), _ = reference(pe, case, task, structure, case.test[0][:1])
    assert_close(oracle.precision_of(pe.members[0]), precision, 1e-9)


def test_predictive(task, structure):
    case = problem(task)
    x = torch.cat([case.test[0][:6], 4 * case.test[0][6:9]])
    pe = case.wrap(structure=structure, mixture_weights=WEIGHTS, draws_per_member=4096, prior_precision="evidence")
    members, noise = reference(pe, case, task, structure, x)
    covariances = [oracle.covariances(jacobians, precision) for precision, _, jacobians in members]
    expected = oracle.predictive(task, [mean for _, mean, _ in members], covariances, WEIGHTS, noise)
    expected["total"] = expected["aleatoric"] + expected["epistemic"]
    out = pe.predict(x)
    for name, value in expected.items():
        # Far out, a tiny probability comes from the posterior's tails, which any finite set of points cuts off.
        for some, floor in ((slice(6), 1e-4), (slice(6, None), 5e-4)):
            limits = (1e-5, 1e-7) if task == "regression" else (3e-2, floor)
            assert_rows_close(getattr(out, name)[some], value[some], *limits)
    if task == "regression":
        assert_close(pe(x), out.mean)
    else:
        # Given the probabilities, their entropy has no integration error.
        probs = torch.stack([1 - out.probs, out.probs], -1) if task == "multilabel" else out.probs
        for total in (out.total, out.aleatoric + out.epistemic):
            assert_rows_close(total, oracle.entropy(probs.double()), 1e-5, 5e-6)
        assert_close(pe(x).sigmoid() if task == "multilabel" else pe(x).exp(), out.probs)
        assert torch.equal(out.labels, (out.probs > 0.5).long() if task == "multilabel" else out.probs.argmax(1))


def test_default_points_are_close_to_many(task, structure):
    case = problem(task)
    few, many = (case.wrap(structure=structure, draws_per_member=n).predict(case.test[0][:300]) for n in (None, 4096))
    assert (few.epistemic - many.epistemic).abs().mean() <= 0.05 * many.epistemic.mean()


def test_samples_have_the_mixtures_joint_covariance(task, structure):
    case = problem(task)
    x = case.test[0][:3]
    pe = case.wrap(structure=structure, mixture_weights=WEIGHTS, prior_precision="evidence")
    members, _ = reference(pe, case, task, structure, x)
    outputs = OUTPUTS[task]
    centring = torch.eye(outputs).double() - (task == "classification") / outputs
    mean = sum(w * m.flatten() for w, (_, m, _) in zip(WEIGHTS, members))
    expected = 0
    for weight, (precision, own, jacobians) in zip(WEIGHTS, members):
        flat, step = (centring @ jacobians.flatten(2)).flatten(0, 1), own.flatten() - mean
        expected = expected + weight * (flat @ precision.inverse() @ flat.T + step[:, None] * step)
    draws = pe.sample(x, 100_000, generator=torch.Generator().manual_seed(0))
    assert draws.shape == (100_000, 3, outputs)
    assert_close(draws.flatten(1).mean(0), mean, 1e-2)
    assert_close(draws.flatten(1).T.cov(), expected, 2e-2)


def test_tuned_prior_maximises_laplace_torchs_evidence(task, structure):
    member = problem(task).wrap(structure=structure).members[1]
    laplace = member.to_laplace()
    log_prior = torch.tensor([member.prior_precision], dtype=torch.float64).log().requires_grad_()
    best = laplace.log_marginal_likelihood(prior_precision=log_prior.exp())
    assert torch.autograd.grad(best, log_prior)[0].abs() < 1e-6
    assert all(laplace.log_marginal_likelihood(prior_precision=f * log_prior.exp()) < best for f in (0.9, 1.1))


def test_an_infinite_prior_gives_the_plain_ensemble(task, structure):
    case = problem(task)
    x = case.test[0][:50]
    out = case.wrap(structure=structure, prior_precision=float("inf")).predict(x)
    plain = torch.stack([model(x) for model in case.models]).detach().double()
    if task == "regression":
        expected = {"mean": plain.mean(0), "epistemic": plain.var(0, correction=0)}
    else:
        expected = oracle.from_draws(task, plain[:, :, None], torch.ones(3).double() / 3)
    for name, value in expected.items():
        assert_close(getattr(out, name), value)


def test_a_rows_prediction_does_not_depend_on_its_batch(task, structure):
    case, pe = calibrated(task, structure)
    x = case.test[0]
    together, alone = pe.predict(x), pe.predict(iter(x[:20, None]))
    for name in ("mean" if task == "regression" else "probs", "epistemic", "aleatoric", "novelty", "novelty_score"):
        assert_close(getattr(alone, name), getattr(together, name)[:20], 1e-4)


def test_novelty_is_the_share_of_ordinary_rows_below(task, structure):
    case, pe = calibrated(task, structure)
    out = pe.predict(case.test[0])
    held_out = pe.predict(case.val[0])
    assert_close(held_out.novelty, (held_out.novelty_score[:, None] > held_out.novelty_score).double().mean(1), 0.02)
    assert 0.025 < (out.novelty > 0.95).float().mean() < 0.075
    assert (out.novelty[out.novelty_score.argsort()].diff() >= -1e-6).all()
    far, farther = (pe.predict(factor * case.test[0]) for factor in (30, 300))
    assert (far.novelty > 0.95).float().mean() > 0.95
    assert (farther.novelty_score > far.novelty_score).float().mean() > 0.9


def test_a_nan_spoils_its_own_row_alone(task, structure):
    case, pe = calibrated(task, structure)
    x = case.test[0][:5].clone()
    clean = pe.predict(x)
    x[2, 1] = torch.nan
    out = pe.predict(x)
    for name in ("mean" if task == "regression" else "probs", "total", "epistemic", "aleatoric", "novelty"):
        assert out.novelty[2] == 1 if name == "novelty" else getattr(out, name)[2].isnan().all()
        assert_close(getattr(out, name)[[0, 1, 3, 4]], getattr(clean, name)[[0, 1, 3, 4]])
    assert task == "regression" or (out.labels[2] == -1).all()


def test_an_empty_batch_gives_empty_results(task, structure):
    case, pe = calibrated(task, structure)
    empty, one = pe.predict(torch.empty(0, 4)), pe.predict(case.test[0][:1])
    assert empty.epistemic.shape == one.epistemic[:0].shape
    assert empty.novelty.shape == (0,)
    assert pe.sample(torch.empty(0, 4), 2).shape == (2, 0, OUTPUTS[task])


def test_save_and_load_give_the_same_ensemble(task, structure, tmp_path):
    case, pe = calibrated(task, structure)
    x = case.test[0][:20]
    pe.save(tmp_path / "pe.safetensors")
    loaded = ProbabilisticEnsemble.load(tmp_path / "pe.safetensors", problem(task).models)
    assert repr(loaded) == repr(pe)
    assert torch.equal(loaded(x), pe(x))
    assert torch.equal(loaded.predict(x).novelty_score, pe.predict(x).novelty_score)
    assert torch.equal(*(e.sample(x, 5, generator=torch.Generator().manual_seed(0)) for e in (loaded, pe)))
    assert torch.equal(oracle.precision_of(loaded.members[1]), oracle.precision_of(pe.members[1]))


def test_samples_follow_the_calibration(task, structure):
    case = problem(task)
    case = case._replace(val=tuple(column[:60] for column in case.val))
    pe, x = case.wrap(calibrated=True, structure=structure, draws_per_member=1024), case.test[0][:4]
    draws, out = pe.sample(x, 100_000, generator=torch.Generator().manual_seed(0)).double(), pe.predict(x)
    if task == "regression":
        assert_close(draws.var(0), out.epistemic, 2e-2)
    else:
        for name, value in oracle.from_draws(task, draws.transpose(0, 1)[None], torch.ones(1).double()).items():
            assert_close(getattr(out, name), value, 5e-2)
