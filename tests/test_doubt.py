"""Doubt grows with a row's distance from the data."""

import functools

import pytest
import torch

from .oracle import assert_close, entropy
from .problems import TASKS, problem, without_doubt


@functools.cache
def wrapped(task):
    """Return an ensemble, and ordinary rows followed by ever further ones."""
    case = problem(task, double=True)
    x = case.test[0][:40]
    return case.wrap(calibrated=True), x.double() * torch.linspace(-3, 4, 40).clamp(min=0).exp()[:, None]


def odds(pe, x):
    """Follow the manual's rule, from the public signals."""
    surprisals = {name: -torch.log1p(-ranks) for name, ranks in pe.predict(x).signals.items()}
    excused = surprisals["early_layer"].maximum(surprisals.get("weak_evidence", torch.zeros(()))).clamp(max=12)
    excess = (surprisals["feature_distance"] + surprisals["feature_pattern"] - excused - 3).relu()
    return pe._parts.state.calibration.doubt.slope * excess[:, None]


@pytest.mark.parametrize("task", TASKS)
def test_the_rule_adds_epistemic_uncertainty_and_leaves_novelty_alone(task):
    pe, x = wrapped(task)
    x = x[pe.predict(x).signals["feature_distance"] < 1 - 1e-9]
    out, before, added = pe.predict(x), without_doubt(pe).predict(x), odds(pe, x)
    assert 3 < added.count_nonzero() < len(x) - 5
    assert torch.equal(out.novelty_score, before.novelty_score)
    assert (out.aleatoric <= before.aleatoric).all()
    assert ((out.epistemic > before.epistemic).reshape(len(x), -1) == (added > 0)).float().mean() > 0.95
    if task == "regression":
        assert_close(out.total, before.total * (1 + added), 1e-4)
        return
    shares = without_doubt(pe).predict(problem(task).val[0]).probs.mean(0)
    power = 1 / (1 + 15 * added).clamp(max=1.5)
    tempered = shares * (before.probs / shares) ** power
    others = (1 - shares) * ((1 - before.probs) / (1 - shares)) ** power
    tempered /= tempered + others if task == "multilabel" else tempered.sum(1, keepdim=True)
    assert_close(out.probs, (tempered + added * shares) / (1 + added), 1e-3)
    assert_close(out.total, entropy(torch.stack([1 - out.probs, out.probs], -1) if task == "multilabel" else out.probs))


@pytest.mark.parametrize("task", TASKS)
def test_every_call_agrees(task):
    pe, x = wrapped(task)
    out, draws = pe.predict(x), pe.sample(x, 20_000, generator=torch.Generator().manual_seed(0))
    assert_close(pe.predict(x[-1:]).total, out.total[-1:])
    if task == "regression":
        assert_close(draws.var(0), out.epistemic, 0.06)
        normal = torch.distributions.Normal(out.mean, out.std)
        assert (out.log_prob(out.mean) - normal.log_prob(out.mean).sum(1)).abs().max() < 0.7
        return
    link = (lambda logits: logits.softmax(-1)) if task == "classification" else torch.sigmoid
    assert (link(draws).mean(0) - out.probs[:, -draws.shape[2] :]).abs().max() < 0.015
    assert_close(pe(x).sigmoid() if task == "multilabel" else pe(x).exp(), out.probs)
    assert torch.equal(out.labels, (out.probs > 0.5).long() if task == "multilabel" else out.probs.argmax(1))


def test_the_gradient_includes_it():
    pe, x = wrapped("classification")
    x = x[odds(pe, x)[:, 0] > 0.02][:2]
    assert len(x) == 2
    assert torch.autograd.gradcheck(pe, x.clone().requires_grad_(), atol=1e-4)


@pytest.mark.filterwarnings("ignore:::torch", "ignore::FutureWarning")
def test_an_exported_graph_has_it_though_the_example_was_ordinary(tmp_path):
    pe, x = wrapped("multilabel")
    pe.export(tmp_path / "file.pt2", x[:2])
    found = torch.export.load(tmp_path / "file.pt2").module()(x)
    for name, value in pe.predict(x).to_dict().items():
        assert_close(found[name], value)


def test_a_rare_class_stays_rare_far_away():
    case = problem("binary")
    moved, far = case.wrap(calibrated=True, prior_precision=1e9).adapt_shares(shares=[999, 1]), 1e4 * case.test[0][:20]
    negative = without_doubt(moved).predict(far).probs[:, 1] < 1e-6
    assert negative.any()
    assert 1e-4 < moved.predict(far).probs[negative, 1].max() < 1e-3
