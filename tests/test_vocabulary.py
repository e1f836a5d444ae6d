"""Heads with thousands of classes at each position, against sums over all classes in float64."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import nn

from pe_wrap import Monitor, ProbabilisticEnsemble, evaluate, select
from pe_wrap.base.rows import Layout
from pe_wrap.base.table import FeatureTable, MemberFeatures
from pe_wrap.laplace import Draws
from pe_wrap.laplace.likelihood import RowDoubt
from pe_wrap.laplace.vocabulary import Vocabulary

from .oracle import assert_close, entropy
from .problems import flagged, mlp

WORDS, WIDTH = 4200, 6


class Bigram(nn.Module):
    def __init__(self, words=WORDS):
        super().__init__()
        self.table, self.head = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, words)
        nn.init.normal_(self.head.weight, std=1.5)
        self.requires_grad_(False)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.table(input_ids))


def texts(model, count, temperature=1.0, length=5):
    tokens = torch.randint(model.head.out_features, (count, length))
    return tokens, torch.multinomial((model(tokens).flatten(0, 1) / temperature).softmax(1), 1).view_as(tokens)


def nll(logits, labels):
    return float(F.cross_entropy(logits.flatten(0, 1), labels.flatten()))


@functools.cache
def over_confident():
    """Return a model whose logits are 1.5 times too large, its ensemble, and held-out and test texts."""
    torch.manual_seed(0)
    model = Bigram()
    val, test = texts(model, 200, 1.5), texts(model, 300, 1.5)
    return model, ProbabilisticEnsemble.from_models(model, val_data=val), val, test


@pytest.mark.parametrize("size", [0.3, 3.0, 20.0])
@pytest.mark.parametrize("soft", [False, True])
def test_a_shortened_row_has_its_labels_probability_at_any_temperature(size, soft):
    logits = size * torch.randn(1, 40, WORDS)
    logits[..., :7] = torch.finfo(torch.float32).min
    labels = torch.cat([logits[0, :20].argmax(1), 7 + logits[0, 20:, 7:].argsort(1)[:, -500]])
    targets = F.one_hot(labels, WORDS).float()
    targets = 0.7 * targets + 0.3 * targets.roll(1, 0) if soft else targets
    short = Vocabulary().shorten(FeatureTable([MemberFeatures(logits[0], Layout((40,), -1), ())], targets=targets))
    mean, log_sizes = short.members[0].logits[None], short.members[0].shortlist.log_sizes[None]
    for temperature in (0.5, 1.0, 3.0):
        draws = Draws(mean / temperature, mean, log_sizes=log_sizes).plain()
        found = Vocabulary().nll(draws, torch.ones(1), short.targets).sum(1)
        expected = F.cross_entropy(logits[0].double() / temperature, targets.double(), reduction="none")
        torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=4e-3)


@pytest.mark.parametrize(("members", "tolerance"), [(1, 0.004), (2, 0.02)])
def test_a_shortened_row_is_tempered_as_a_whole_one_is(members, tolerance):
    logits, labels = 3 * torch.randn(40, WORDS) + 0.5 * torch.randn(members, 40, WORDS), torch.randint(WORDS, (40,))
    found = [MemberFeatures(own, Layout((40,), -1), ()) for own in logits]
    short = Vocabulary().shorten(FeatureTable(found, targets=F.one_hot(labels, WORDS).float()))
    mean = torch.stack([member.logits for member in short.members])
    draws = Draws(mean, mean, log_sizes=torch.stack([member.shortlist.log_sizes for member in short.members])).plain()
    doubt = RowDoubt(odds=torch.full((40, 1), 0.04), shares=torch.tensor([1 / WORDS]))
    losses = Vocabulary().nll(draws._replace(doubt=doubt), torch.ones(members) / members, short.targets).sum(1)
    tempered = (logits.softmax(2).mean(0).log() / 1.5).softmax(1)
    expected = F.nll_loss(((tempered + 0.04 / WORDS) / 1.04).log(), labels, reduction="none")
    assert (losses - expected).abs().mean() < tolerance


def test_the_posterior_is_kroneckers_with_a_diagonal_class_factor():
    model = Bigram()
    (x, y), test = texts(model, 60), torch.randint(WORDS, (2, 3))
    pe = ProbabilisticEnsemble.from_models(model, (x, y), prior_precision=200.0, draws_per_member=400)
    phi, new = (F.pad(model.table(tokens).flatten(0, 1).double(), (0, 1), value=1.0) for tokens in (x, test))
    likeliest, classes = model(x).flatten(0, 1).double().softmax(1).topk(31)
    g = torch.zeros(WORDS).double().index_add(0, classes.flatten(), (likeliest * (1 - likeliest)).flatten())
    g += (1 - likeliest.sum(1)).sum() / WORDS
    precisions = g[:, None, None] * (phi.T @ phi / len(phi)) + 200 * torch.eye(WIDTH + 1)
    deviations = torch.einsum("bi,cij,bj->bc", new, precisions.inverse(), new).sqrt()
    assert_close(pe.sample(test, 100).flatten(1, 2).double().var(0).mean(1), deviations.square().mean(1), 0.02)

    noise = torch.randn(200, *deviations.shape).double()
    draws = (model(test).flatten(0, 1) + deviations * torch.cat([noise, -noise])).softmax(-1)
    out = pe.predict(test)
    assert_close(out.probs.flatten(0, 1), draws.mean(0), 0.01)
    assert_close(out.total.flatten(), entropy(draws.mean(0)), 0.003)
    assert_close(out.epistemic.flatten(), entropy(draws.mean(0)) - entropy(draws).mean(0), 0.2)
    assert_close(pe(test).exp(), out.probs, 1e-4)
    assert torch.equal(out.labels, out.probs.argmax(-1))


def test_the_prior_is_where_the_evidence_is_highest():
    model = Bigram()
    with warnings.catch_warnings(action="ignore"):
        member = ProbabilisticEnsemble.from_models(model, texts(model, 60)).members[0]
    values = member._member.fitted.component.curvature.eigenvalues()
    size = float(sum(weight.double().square().sum() for weight in model.head.parameters()))

    def loss(log_prior):
        prior = torch.tensor(log_prior).exp()
        return float(prior * size + (values / prior).log1p().sum())

    best = torch.tensor(minimize_scalar(loss, bounds=(-12, 5)).x).exp()
    assert member.prior_precision == pytest.approx(float(best), rel=2e-3)


def test_one_line_matches_temperature_scaling_and_flags_one_in_twenty():
    model, pe, (x, y), test = over_confident()
    logits, out = model(x), pe.predict(test[0])
    best = minimize_scalar(lambda t: nll(logits / t, y), bounds=(0.5, 3)).x
    found = -float(out.log_prob(test[1]).mean())
    assert found == pytest.approx(nll(out.probs.log(), test[1]), rel=1e-5)
    assert found < min(1.01 * nll(model(test[0]) / best, test[1]), 0.95 * nll(model(test[0]), test[1]))
    assert_close(out.probs.sum(-1), torch.ones(300, 5), 1e-4)
    assert 0.025 < flagged(out.novelty) < 0.08
    assert 0.01 < flagged(out.example_novelty) < 0.11


def test_it_is_saved_evaluated_watched_and_picked_from(tmp_path):
    model, pe, _, (x, y) = over_confident()
    x, y = x[:40], y[:40]
    out = pe.predict(x)
    pe.save(tmp_path / "pe")
    assert (tmp_path / "pe").stat().st_size < 2**18
    for twin in (ProbabilisticEnsemble.load(tmp_path / "pe", model), pickle.loads(pickle.dumps(pe))):
        torch.testing.assert_close(twin.predict(x).to_dict(), out.to_dict())
    torch.testing.assert_close(pe.predict(x[7:8]).to_dict(), out[7].to_dict(), rtol=1e-3, atol=1e-4)
    figures = evaluate(pe, (x, y)).to_dict()["test"]
    assert figures["pe_wrap"]["nll"] == pytest.approx(-float(out.log_prob(y).mean()), rel=1e-4)
    assert figures["plain ensemble"]["nll"] == pytest.approx(nll(model(x), y), rel=1e-4)
    monitor = Monitor(pe)
    assert not monitor.update(out).alarm
    assert not monitor.update_labels(out, y).alarm
    assert len(select(pe, x, 5).unique()) == 5


def test_members_are_mixed_and_weighted():
    good, x = over_confident()[0], torch.randint(WORDS, (4, 5))
    bad = copy.deepcopy(good)
    bad.head.weight += 1.5 * torch.randn_like(bad.head.weight)
    train, val = texts(good, 40), texts(good, 60)
    pe = ProbabilisticEnsemble.from_models(good, train, prior_precision=1e9).add(bad, train, prior_precision=1e9)
    each = torch.stack([model(x).double().softmax(-1) for model in (good, bad)])
    out, disagreement = pe.predict(x), entropy(each.mean(0)) - entropy(each).mean(0)
    assert_close(out.probs, each.mean(0), 1e-4)
    assert_close(out.total, entropy(each.mean(0)), 1e-4)
    assert ((out.epistemic < disagreement + 1e-4) & (out.epistemic > 0.3 * disagreement)).all()
    assert pe.calibrate(val).refine_weights(val).mixture_weights[0] > 0.85


def test_rows_without_labels_leave_the_models_probabilities():
    model, _, (x, _), (test, _) = over_confident()
    out = ProbabilisticEnsemble.from_models(model, val_data=x, task="classification").predict(test[:200])
    assert_close(out.probs, model(test[:200]).softmax(-1), 1e-4)
    assert 0.02 < flagged(out.novelty) < 0.09


def test_adapting_learns_a_new_favourite():
    model, pe, _, (test, labels) = over_confident()
    x, y = texts(model, 40)
    y, labels = (own.masked_fill(torch.rand(own.shape) < 0.5, 3) for own in (y, labels[:40]))
    before, after = (-own.predict(test[:40]).log_prob(labels).mean() for own in (pe, copy.copy(pe).adapt((x, y))))
    assert after < 0.8 * before


def test_labels_of_other_positions_are_refused():
    model, _, (x, y), _ = over_confident()
    with pytest.raises(ValueError, match="labels do not match the positions"):
        ProbabilisticEnsemble.from_models(model, val_data=(x[:60], y[:60].roll(1, 1)))


def test_whole_rows_with_too_many_classes_for_kron_are_a_vocabulary_with_its_limits():
    model, x = mlp(30_000).requires_grad_(False), torch.randn(40, 4)
    y = torch.multinomial(model(x).softmax(1), 1)[:, 0]
    pe = ProbabilisticEnsemble.from_models(model, (x, y), prior_precision=1e9)
    assert_close(pe.predict(x).probs, model(x).softmax(1), 1e-4)
    for call in (lambda: pe.adapt((x, y)), pe.members[0].to_laplace):
        with pytest.raises(ValueError, match="at most 20,000 classes"):
            call()
    with pytest.raises(ValueError, match="shares of a vocabulary's classes are not kept"):
        pe.adapt_shares(x)


def test_epistemic_holds_the_disagreement_about_unlikely_tokens():
    models = [nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 4200)).requires_grad_(False) for _ in range(2)]
    x, y = torch.randint(50, (10, 6)), torch.randint(4200, (10, 6))
    probs = torch.stack([model(x).double().softmax(-1) for model in models])
    expected = torch.special.entr(probs.mean(0)).sum(-1) - torch.special.entr(probs).sum(-1).mean(0)
    found = ProbabilisticEnsemble.from_models(models, (x, y), prior_precision=1e9).predict(x).epistemic
    assert_close(found, expected, 1e-3)
