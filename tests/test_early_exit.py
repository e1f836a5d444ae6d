"""Early exit, against the whole mixture and against hooks that count the rows that each model sees."""

import contextlib
import copy
import functools
import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

from pe_wrap import Monitor, ProbabilisticEnsemble, abstention, evaluate, refine_members
from pe_wrap.laplace.gaussian import quantile_levels
from pe_wrap.monitor.reference import Reference
from pe_wrap.sklearn import EnsembleClassifier

from .problems import TASKS, Net, Tagger, flagged, mlp, problem, rows, sentences


def noisy_copies(model, count=3, noise=0.02):
    models = [copy.deepcopy(model).requires_grad_(False).eval() for _ in range(count)]
    for weight in (weight for own in models for weight in own.parameters()):
        weight += noise * torch.randn_like(weight)
    return [own.requires_grad_() for own in models]


@functools.cache
def _wrapped(task):
    torch.manual_seed(0)
    found = problem(task)
    models = noisy_copies(found.models[1], noise=0.03 if task == "regression" else 0.07)
    whole = ProbabilisticEnsemble.from_models(models, found.train, found.val)
    return found._replace(models=models), whole, copy.copy(whole).calibrate(found.val, early_exit=True)


def wrapped(task="classification"):
    """Return a problem with three like members, their whole mixture, and the same with early exit."""
    return tuple(map(copy.copy, _wrapped(task)))


def rule_of(pe):
    """Return the first member and the share of the passes, as `repr` gives them."""
    found = re.search(r"early exit after member (\d+) \((\d+)% of the passes\)", repr(pe))
    return found and (int(found[1]), int(found[2]) / 100)


@contextlib.contextmanager
def counting(models):
    """Yield, for each model, the number of examples in each of its calls."""
    sizes = [[] for _ in models]
    hooks = [m.register_forward_hook(lambda *call, own=own: own.append(len(call[2]))) for m, own in zip(models, sizes)]
    yield sizes
    for hook in hooks:
        hook.remove()


def assert_same_fields(out, expected):
    assert out._fields.present().keys() == expected._fields.present().keys()
    for name, value in expected._fields.present().items():
        torch.testing.assert_close(getattr(out._fields, name), value, atol=2e-3, rtol=1e-3, equal_nan=True, msg=name)


def main(out):
    return out.to_dict().get("probs", out.to_dict().get("mean"))


def sent_on(out, whole):
    rounding = 1e-6 if "mean" in out.to_dict() else 0  # A mean near zero is a difference of larger numbers.
    return torch.isclose(main(out), main(whole), rtol=1e-5, atol=rounding, equal_nan=True).flatten(1).all(1) & (
        torch.isclose(out.epistemic, whole.epistemic, rtol=0.02, atol=1e-6, equal_nan=True).view(len(out), -1).all(1)
    )


@pytest.mark.parametrize("task", TASKS)
def test_it_saves_the_passes_that_it_promises_and_keeps_the_nll_and_the_flag_rate(task):
    found, whole, pe = wrapped(task)
    (first, share), x = rule_of(pe), found.test[0]
    with counting(found.models) as sizes:
        out = pe.predict(x)
    assert sizes.pop(first) == [2000]
    assert sizes[0] == sizes[1] == [int(sent_on(out, whole.predict(x)).sum())]
    assert (2000 + 2 * sizes[0][0]) / 6000 == pytest.approx(share, abs=0.03)
    assert flagged(out.novelty) == pytest.approx(0.05, abs=0.025)  # Three standard errors.
    assert flagged(pe.predict(found.val[0]).novelty) == pytest.approx(0.05, abs=0.003)
    assert (out.novelty[out.novelty_score.argsort()].diff() >= -1e-6).all()
    nll, best = (evaluate(own, found.val).to_dict()["test"]["pe_wrap"]["nll"] for own in (pe, whole))
    each = found.val[1][0].numel()
    assert -pe.predict(found.val[0]).log_prob(found.val[1]).mean() / each == pytest.approx(nll, rel=1e-4)
    assert nll <= best + 0.01 * (1 if task == "regression" else best)
    # On rows that did not choose the rule, the cost may pass that only by chance, theirs or that of the rows that did.
    ours, mixtures = (-own.predict(x).log_prob(found.test[1]) / each for own in (pe, whole))
    excess = ours - mixtures
    error = excess.std() * (1 / len(x) + 1 / len(found.val[0])) ** 0.5
    assert excess.mean() <= 0.01 * (1 if task == "regression" else mixtures.mean()) + 2 * error


@pytest.mark.parametrize("task", TASKS)
def test_every_call_gives_a_row_the_same_answer(task):
    found, _, pe = wrapped(task)
    x = torch.cat([found.test[0][:40], torch.full((1, 4), torch.nan), torch.full((1, 4), 30.0)])
    out = pe.predict(x)
    assert_same_fields(pe.predict(pe.features(x)), out)
    assert_same_fields(pe.predict(iter(x.split(1))), out)
    assert out.novelty[-2] == 1
    assert out.novelty[-1] == 1
    assert len(pe.predict(x[:0])) == 0
    link = {"multilabel": torch.sigmoid, "regression": torch.clone}.get(task, torch.exp)
    torch.testing.assert_close(link(pe(x)), main(out), equal_nan=True)
    assert torch.autograd.grad(pe(own := x[:40].requires_grad_())[:, 0].sum(), own)[0].any(1).all()
    with pytest.warns(UserWarning, match="sample draws from the whole mixture"):
        pe.sample(x[:3], 2)


def test_a_row_that_stops_has_the_first_members_own_mean_and_interval():
    found, whole, pe = wrapped("regression")
    x = found.test[0][:200]
    out, mixture = pe.predict(x), whole.predict(x)
    on = sent_on(out, mixture)
    torch.testing.assert_close(out.mean[~on], found.models[rule_of(pe)[0]](x[~on]))
    tails = out._df
    level = quantile_levels([0.9], 2, out._warp)[0]
    reach = torch.tensor(stats.t.ppf(level, tails) * (1 - 2 / tails) ** 0.5 if tails else stats.norm.ppf(level)).float()
    torch.testing.assert_close(out.interval(0.8)[1][~on], (out.mean + reach * out.std)[~on])
    torch.testing.assert_close(out.interval(0.8)[1][on], mixture.interval(0.8)[1][on])


def test_reports_rules_estimators_and_monitors_see_what_predict_returns():
    found, _, pe = wrapped()
    (x, y), out = found.test, pe.predict(found.test[0])
    report = evaluate(pe, (x, y)).to_dict()
    assert report["test"]["pe_wrap"]["nll"] == pytest.approx(float(F.nll_loss(out.probs.log(), y)), rel=1e-5)
    assert report["flags"]["test"]["0.95"] == pytest.approx(flagged(out.novelty))
    rule = abstention(pe, (x, y), max_error=0.05)
    assert rule.coverage == pytest.approx(float(rule(out).float().mean()))
    np.testing.assert_allclose(EnsembleClassifier(pe).predict_proba(x.numpy()), out.probs, atol=1e-5)

    held_out, counts = pe.predict(found.val[0]), pe._parts.state.section(Reference).counts
    assert counts["loss"].above[1] == (held_out.labels != found.val[1]).sum()
    surprises = -torch.log1p(-torch.stack(list(held_out.signals.values())))
    assert (surprises[..., None] > counts["signals"].cuts[:, None]).sum(1).equal(counts["signals"].above.long())
    monitor = Monitor(pe)
    monitor.update(out)
    assert not monitor.update_labels(out, y).alarm
    assert monitor.update(pe.predict(x[:300] + 2)).alarm
    with pytest.raises(ValueError, match="another calibration"):
        monitor.update(wrapped()[1].predict(x))


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_files_state_dicts_and_pickles_keep_the_rule(task, tmp_path):
    found, whole, pe = wrapped(task)
    pe.save(tmp_path / "pe")
    whole.load_state_dict(pe.state_dict())
    for twin in (ProbabilisticEnsemble.load(tmp_path / "pe", found.models), whole, pickle.loads(pickle.dumps(pe))):
        assert repr(twin) == repr(pe)
        assert_same_fields(twin.predict(found.test[0]), pe.predict(found.test[0]))


def test_an_exported_graph_follows_the_rule(tmp_path):
    found, _, pe = wrapped()
    x = found.test[0][:100]
    pe.export(tmp_path / "pe.pt2", x[:4])
    torch.testing.assert_close(torch.export.load(tmp_path / "pe.pt2").module()(x)["probs"], pe.predict(x).probs)


@pytest.mark.parametrize(
    "change",
    [
        lambda pe, found: pe.add(noisy_copies(found.models[0], 1)[0], found.train, found.val),
        lambda pe, found: pe.refine_weights(found.val),
        lambda pe, found: pe.adapt(rows("classification", 600, 3)),
        lambda pe, found: pe.fit(None, found.val).calibrate(found.val, early_exit=True),
        lambda pe, found: refine_members(pe, found.train, found.val, epochs=1),
        lambda pe, found: EnsembleClassifier(pe).fit(*found.train, X_val=found.test[0], y_val=found.test[1]).ensemble_,
    ],
    ids=["add", "refine_weights", "adapt", "no training rows", "refine_members", "estimator"],
)
def test_a_new_calibration_chooses_the_rule_again(change):
    found, _, pe = wrapped()
    before = pe._parts.state.policy
    pe, (x, y) = change(pe, found), found.test
    assert not pe._parts.state.policy.rank.equal(before.rank)
    with counting([member.model for member in pe.members]) as sizes:
        out = pe.predict(x)
    assert np.mean(sizes) / 2000 == pytest.approx(rule_of(pe)[1], abs=0.05)
    assert flagged(out.novelty) == pytest.approx(0.05, abs=0.025)
    assert F.nll_loss(out.probs.log(), y) < 1.05 * F.nll_loss(wrapped()[1](x), y)


def test_new_class_shares_move_both_answers():
    found, whole, pe = wrapped()
    x, shares = found.test[0], [0.8, 0.1, 0.1]
    before, after, mixture = pe.predict(x), *(own.adapt_shares(shares=shares).predict(x) for own in (pe, whole))
    stops = ~sent_on(after, mixture)
    assert 200 < stops.sum() < 1900
    assert (after.probs - mixture.probs)[stops].abs().mean() < 0.2 * (before.probs - mixture.probs)[stops].abs().mean()


def test_a_plain_calibration_or_a_fit_drops_the_rule():
    found, whole, pe = wrapped()
    x = found.test[0]
    assert_same_fields(copy.copy(pe).calibrate(found.val).predict(x), whole.predict(x))
    assert rule_of(copy.copy(pe).fit(found.train, found.val)) is None
    with pytest.raises(ValueError, match="has no targets"):
        pe.calibrate(found.val[0], early_exit=True)
    with pytest.warns(UserWarning, match="it is now off"):
        assert pe.calibrate(found.val[0]).predict(x).probs.equal(whole.predict(x).probs)
    with pytest.raises(TypeError, match="early_exit must be True or False"):
        pe.calibrate(found.val, early_exit=0.5)


def test_the_cheaper_of_equal_members_runs_first_and_one_without_weight_never():
    found = problem()
    large = Net(lambda s, x: s.own(x), own=copy.deepcopy(found.models[0]), ballast=nn.Linear(30, 30))
    models = [found.models[1], large, found.models[0]]
    options = {"mixture_weights": [0, 1, 1], "novelty_layers": [None, None, ()]}
    pe = ProbabilisticEnsemble.from_models(models, found.train, **options).calibrate(found.val, early_exit=True)
    assert rule_of(pe)[0] == 2
    assert_same_fields(pe.predict(found.test[0]), pe.predict(pe.features(found.test[0])))


def test_it_stays_off_where_it_saves_little():
    found = problem()
    heads = [model[2] for model in noisy_copies(found.models[0])]
    one_eyed = [nn.Linear(4, 3, bias=False).requires_grad_(False) for _ in range(3)]
    for column, model in enumerate(one_eyed):
        model.weight.zero_()[column, column] = 3
    for models, options, reason in (
        (heads, {"backbone": found.models[0][:2]}, "share a backbone"),
        (found.models[0], {}, "one member"),
        (one_eyed, {}, r"takes \d+% of the passes"),
    ):
        pe = ProbabilisticEnsemble.from_models(models, found.train, **options)
        with pytest.warns(UserWarning, match=f"Early exit stays off.*{reason}"):
            assert rule_of(pe.calibrate(found.val, early_exit=True)) is None


def tagged(teacher, count):
    batch = sentences(count)
    labels = torch.distributions.Categorical(logits=teacher(batch["input_ids"])).sample()
    return batch | {"labels": labels.where(batch["labels"] >= 0, -100)}


def test_a_sentence_goes_on_or_stops_as_a_whole_however_it_is_padded():
    teacher = Tagger().requires_grad_(False)
    teacher.layers[2].weight *= 8
    models, val, test = noisy_copies(teacher), tagged(teacher, 300), tagged(teacher, 400)
    whole = ProbabilisticEnsemble.from_models(models, [tagged(teacher, 100)], [val])
    pe = copy.copy(whole).calibrate([val], early_exit=True)
    with counting(models) as sizes:
        out = pe.predict(test)
    assert 0 < min(sizes)[0] == sent_on(out, whole.predict(test)).sum() < 300
    assert_same_fields(pe.predict(pe.features(test)), out)
    shorter = pe.predict({name: value[:50, :20] for name, value in test.items()})
    torch.testing.assert_close(shorter.probs, out.probs[:50, :20], equal_nan=True)
    held_out = pe.predict(val)
    assert flagged(held_out.example_novelty) == pytest.approx(0.05, abs=0.01)
    assert flagged(held_out.novelty[val["labels"] >= 0]) == pytest.approx(0.05, abs=0.003)
    nll = F.nll_loss(out.probs.log().flatten(0, 1), test["labels"].flatten())
    assert evaluate(pe, [test]).to_dict()["test"]["pe_wrap"]["nll"] == pytest.approx(float(nll), rel=1e-5)
    assert not Monitor(pe).update(out).alarm


@pytest.mark.parametrize(
    "tail", [nn.Identity(), nn.Upsample(scale_factor=2, mode="bilinear")], ids=["patches", "mixed"]
)
def test_so_does_an_image(tail):
    teacher = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 3, padding=1), tail)
    models, x = noisy_copies(teacher, noise=0.003), torch.randn(160, 1, 4, 4)
    y = teacher(x).detach()
    y += 0.3 * torch.randn_like(y)
    pe = ProbabilisticEnsemble.from_models(models, (x[:50], y[:50]), task="regression")
    pe.calibrate((x[50:100], y[50:100]), early_exit=True)
    with counting(models) as sizes:
        out = pe.predict(x[100:])
    assert 0 < min(sizes)[0] < 50
    assert_same_fields(pe.predict(pe.features(x[100:])), out)
    torch.testing.assert_close(sum(out.interval()) / 2, out.mean, atol=0.005, rtol=0)


class Shifted(nn.Module):
    """Takes a second input, which need not have rows."""

    def __init__(self, model, join):
        super().__init__()
        self.model, self.join = model, join

    def forward(self, x, other):
        return self.model(self.join(x, other))


@pytest.mark.parametrize(
    ("join", "other", "reason"),
    [
        (torch.add, torch.zeros(4), "do not all have them on their first axis"),
        (lambda x, edges: edges @ x, torch.eye(100).roll(1, 0), "depends on the other rows"),
        (lambda x, size: x[: size[0]].view(size[0], 4), [100], "a model raised"),
    ],
)
def test_inputs_that_cannot_be_cut_into_rows_are_refused(join, other, reason):
    models = [Shifted(model, join) for model in noisy_copies(mlp())]
    train, val = ([{"x": x, "other": other, "y": y}] for x, y in (rows("classification", 100, s) for s in (0, 1)))
    pe = ProbabilisticEnsemble.from_models(models, train, novelty_layers=())
    with pytest.raises(ValueError, match=f"{reason}.*Calibrate without early_exit"):
        pe.calibrate(val, early_exit=True)


def test_a_later_call_that_cannot_be_cut_gets_the_same_answers():
    found = wrapped()[0]
    models = [Shifted(model, torch.add) for model in found.models]
    train, val = ([{"x": x, "other": 0 * x, "y": y}] for x, y in (found.train, found.val))
    pe, x = ProbabilisticEnsemble.from_models(models, train).calibrate(val, early_exit=True), found.test[0][:50]
    torch.testing.assert_close(pe.predict(x, torch.zeros(1, 4)).probs, pe.predict(x, 0 * x).probs)


def test_a_vocabulary_is_refused():
    models = noisy_copies(nn.Sequential(nn.Embedding(4200, 4), nn.Linear(4, 4200)), 2)
    tokens = torch.randint(4200, (30, 3))
    pe = ProbabilisticEnsemble.from_models(models, (tokens, tokens.flip(0)), task="classification")
    with pytest.raises(ValueError, match="does not support a head with a vocabulary"):
        pe.calibrate((tokens.flip(1) // 2, tokens), early_exit=True)
