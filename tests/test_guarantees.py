"""`abstention` and `certify`, over repeated draws from populations whose true error rates are known."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom, norm
from torch import nn

from pe_wrap import ProbabilisticEnsemble, abstention, certify
from pe_wrap.selective.abstention import lowest_threshold

from .problems import Net, Tagger, sentences

wrap = ProbabilisticEnsemble.from_models
quiet = pytest.mark.filterwarnings("ignore:.*cannot certify")


@pytest.mark.parametrize("scale", [lambda u: 1 - u**4 / 3, lambda u: 1e-30**u / 1e9, lambda u: 0.51 - u / 100])
def test_scores_on_any_scale_keep_the_promise_and_answer_nearly_as_many_as_hindsight(scale):
    # A row's chance to be wrong is u⁴ / 3 for uniform u, so answering the share c of rows risks c⁴ / 15.
    random, population, shares = np.random.default_rng(0), scale(np.linspace(0, 1, 5001)), []
    for u in random.random((300, 2000)):
        shares.append(certify(scale(u), random.random(2000) < u**4 / 3, max_error=0.03)(population).mean())
    best = (15 * 0.03) ** 0.25
    assert 0 < np.mean(np.array(shares) > best) <= 0.1
    assert np.mean(shares) > 0.9 * best


@pytest.mark.parametrize(("tied", "groups"), [(False, 0), (True, 0), (False, 2)])
@pytest.mark.parametrize("rates", [[0.101] * 8, [0.12, 0.06, 0.14, 0.06, 0.14, 0.06, 0.14, 0.1], [0.08] + [0.13] * 7])
def test_the_promise_holds_where_the_error_hovers_at_the_target(rates, tied, groups):
    random, rates, broken = np.random.default_rng(0), np.repeat(rates, 1000), 0
    scores, halves = 1 - np.arange(8000) // (1000 if tied else 1) / 8000, [np.arange(600), np.arange(600, 1200)]
    for rows in random.integers(8000, size=(300, 1200)):
        wrong = random.random(1200) < rates[rows] * (np.arange(1200) < 600 if groups else 1)  # One group is faultless.
        threshold = lowest_threshold(scores[rows], wrong, halves[:groups], max_error=0.1, confidence=0.8)
        broken += rates[scores >= threshold].sum() > 0.1 * (scores >= threshold).sum()
    assert 0 < broken / 300 <= 0.2


@quiet
def test_the_test_is_an_exact_binomial_one():
    # With so few rows all tests start at the last, and together have three quarters of the risk.
    for rows in range(100, 160, 3):
        rule = certify(np.linspace(0.1, 1, rows), np.zeros(rows), max_error=0.02)
        assert rule.coverage == (binom.cdf(0, rows, 0.02) <= 0.075)
    for errors in range(20, 40):
        rule = certify(np.full(1000, 0.5), np.arange(1000) < errors, max_error=0.04)
        chance = binom.cdf(errors, 1000, 0.04)
        assert chance <= 0.075 if rule.coverage else chance > 0.015


def judged(count=600):
    random = np.random.default_rng(0)
    scores = (random.random(count) * 64).round() / 64
    return scores, random.random(count) < (1 - scores) ** 3


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        lambda a: tuple(a.astype(float)),
        lambda a: a[::-1],
        lambda a: a[:, None],
        lambda a: a[np.argsort(judged()[1])],
        lambda a: torch.tensor(a, dtype=torch.bfloat16, requires_grad=True),
        lambda a: list(torch.tensor(a)),
        lambda a: pd.Series(a, index=np.arange(len(a))[::-1]),
        lambda a: pd.Series(a).convert_dtypes(),
        pd.DataFrame,
    ],
)
def test_certify_takes_what_users_have_in_any_order(form):
    scores, wrong = judged()
    rule = pickle.loads(pickle.dumps(certify(form(scores), form(wrong), max_error=0.1)))
    assert rule == certify(scores, wrong, max_error=0.1)
    assert 0.5 < rule.coverage == (scores >= rule.threshold).mean() == rule(form(scores)).sum().item() / 600
    assert isinstance(rule(form(scores)), torch.Tensor if isinstance(form(scores), torch.Tensor) else np.ndarray)


def test_a_missing_score_is_never_answered():
    scores, wrong = judged()
    plain = certify(scores, wrong, max_error=0.1)
    for gaps in ([*scores, *[np.nan] * 600], pd.Series([*scores, *[None] * 600], dtype="Float64")):
        rule = certify(gaps, [*wrong, *[True] * 600], max_error=0.1)
        assert (rule.threshold, rule.coverage) == (plain.threshold, plain.coverage / 2)
    everything = certify(scores, wrong, max_error=0.5)
    assert everything([0, None, np.nan, 1 + 1e-7]).tolist() == [True, False, False, True]
    assert everything(0.3)
    assert not len(everything([]))


def test_certify_refuses_what_it_would_misread():
    scores, wrong = judged()
    for given, message in [
        ((np.log(scores + 0.01), wrong), "between 0 and 1; got -.*exp"),
        ((100 * scores, wrong), "between 0 and 1"),
        ((wrong, scores), "wrong must hold True or False"),
        ((scores, np.where(wrong, np.nan, 0)), "got nan. Judge every"),
        ((scores, wrong[1:]), "got 600 and 599"),
        (([], []), "got 0 and 0"),
        ((np.stack([scores, 1 - scores], 1), wrong), r"one number for each example; got shape \(600, 2\)"),
        ((pd.Series(scores), pd.Series(wrong)[::-1]), "another order"),
        ((scores, ["yes"] * 600), "wrong must be a list"),
        ((iter(scores), wrong), "confidences must be a list"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            certify(*given, max_error=0.1)
    with pytest.raises(ValueError, match="confidence must"):
        certify(scores, wrong, max_error=0.1, confidence=90)
    with pytest.raises(ValueError, match="between 0 and 1"):
        certify(scores, wrong, max_error=0.1)([-3.2])
    out = (pe := bayes(3, outputs=2)).predict(torch.zeros(2, 1))
    with pytest.raises(TypeError, match="certify takes scores"):
        certify(scores, wrong, max_error=0.1)(out)
    with pytest.raises(TypeError, match="takes the result of predict"):
        abstention(pe, rare(500, 3), max_error=0.3)(out.probs)


@pytest.mark.parametrize(("scores", "wrong"), [([0.9] * 10, [0] * 10), ([0.9], [1]), ([np.nan] * 5, [0] * 5)])
def test_too_few_examples_answer_nothing_and_say_what_is_in_reach(scores, wrong):
    with pytest.warns(UserWarning, match="cannot certify max_error=0.05.*about max_error="):
        rule = certify(scores, wrong, max_error=0.05)
    assert not rule([0.9, 1.0]).any()
    assert rule.best_error == pytest.approx(1 - 0.075**0.1 if len(scores) == 10 else 1, abs=0.011)


def rare(count, apart):
    """One feature, normal with a mean of 0 for negatives and of `apart` for the 4.5% of positives."""
    y = (torch.rand(count) < 0.045).long()
    return (torch.randn(count) + apart * y)[:, None], y


def bayes(apart, outputs):
    model = nn.Linear(1, outputs).requires_grad_(False)
    model.weight.zero_()[-1], model.bias.zero_()[-1] = apart, np.log(0.045 / 0.955) - apart**2 / 2
    return wrap(model, val_data=rare(2000, apart))


@quiet
def test_each_class_keeps_the_promise_where_the_plain_rule_fails_the_rare_one():
    pe, grid = bayes(3, outputs=1), torch.linspace(-6, 9, 3001)
    out, masses = pe.predict(grid[:, None]), torch.tensor(norm.pdf(grid, [[0], [3]])) / 200

    def truth(rule):
        answered = masses * rule(out)
        errors = (answered * (out.labels != torch.tensor([[0], [1]]))).sum(1) / answered.sum(1)
        return float(errors.nan_to_num().max()), float(answered.sum(1) @ torch.tensor([0.955, 0.045]).double())

    with pytest.warns(UserWarning, match=r"\d+ of the \d+ of class 1 are wrong. Pass per_class=True"):
        assert truth(abstention(pe, [rare(8000, 3)], max_error=0.03))[0] > 0.2
    rules = [abstention(pe, [rare(8000, 3)], max_error=0.05, per_class=True) for _ in range(60)]
    errors, shares = np.array([truth(pickle.loads(pickle.dumps(rule))) for rule in rules]).T
    assert (errors > 0.05).mean() <= 0.1
    assert shares.mean() > 0.6
    assert np.mean([rule.coverage for rule in rules]) == pytest.approx(shares.mean(), abs=0.01)


def test_a_class_that_is_always_answered_wrongly_is_named():
    pe, data = bayes(1, outputs=2), [rare(8000, 1)]
    with pytest.warns(UserWarning, match=r" (\d+) of the \1 of class 1 are wrong"):
        assert abstention(pe, data, max_error=0.03).coverage > 0.4
    with pytest.warns(UserWarning, match="answers nothing.*of class 1 are wrong"):
        assert abstention(pe, data, max_error=0.03, per_class=True).coverage == 0
    with pytest.warns(UserWarning, match=r"no example of the classes \[1\]"):
        abstention(pe, [(data[0][0], 0 * data[0][1])], max_error=0.03, per_class=True)


def test_each_label_of_a_multilabel_row_is_a_class():
    model = nn.Linear(2, 2).requires_grad_(False)
    model.weight.copy_(8 * torch.eye(2)), model.bias.copy_(torch.tensor([0, -12.0]))
    x = torch.randn(9000, 2)
    y = model(x).sigmoid().bernoulli()
    pe = wrap(model, val_data=(x[:500], y[:500]), task="multilabel")
    out, data = pe.predict(x[500:]), [(x[500:], y[500:])]
    wrong, has_rare = (out.labels != y[500:]).any(1).float(), y[500:, 1] == 1
    plain, each = (abstention(pe, data, max_error=0.12, per_class=option)(out) for option in (False, True))
    assert wrong[each & has_rare].mean() < 0.12 < wrong[plain & has_rare].mean()


def positions(kind):
    """Return a sure model, a function that draws a batch with labels from its probabilities, and its class axis."""
    outputs, axis = 1 if kind == "binary pixels" else 3, 1 if "pixels" in kind else -1
    head = nn.Conv2d(3, outputs, 1) if axis == 1 else nn.Linear(6 if kind == "sequence first" else 3, outputs)
    head.requires_grad_(False).weight.normal_(0, 60 if kind == "sequence first" else 15)
    model = Net(lambda s, x: s.head(s.lstm(x)[0]), lstm=nn.LSTM(3, 6), head=head) if kind == "sequence first" else head

    @torch.no_grad()
    def draw(count):
        x = torch.randn((count, 3, 2, 3) if axis == 1 else (5, count, 3) if kind == "sequence first" else (count, 5, 3))
        if kind in ("binary pixels", "multilabel pixels"):
            return x, model(x).sigmoid().bernoulli()
        y = torch.distributions.Categorical(logits=model(x).movedim(axis, -1)).sample()
        return x, y.masked_fill(torch.rand(y.shape) < 0.2, -100)

    return model, draw, axis


@pytest.mark.parametrize("kind", ["tokens", "sequence first", "pixels", "binary pixels", "multilabel pixels"])
def test_an_example_is_as_sure_as_its_least_sure_position_and_wrong_if_any_is(kind):
    model, draw, axis = positions(kind)
    pe, (x, y) = wrap(model, [draw(100)], [draw(100)]), draw(1500)
    out, batch = pe.predict(x), int(kind == "sequence first")
    each = torch.maximum(out.probs, 1 - out.probs) if kind == "multilabel pixels" else out.probs.amax(axis)
    y = y.view(out.labels.shape)
    scores, mistakes, known = (t.movedim(batch, 0).flatten(1) for t in (each, out.labels != y, y != -100))
    scores, wrong, labelled = scores.amin(1), (mistakes & known).any(1), known.any(1)
    target = float(wrong.float().mean()) / 2
    rule = abstention(pe, list(zip(x.split(400, batch), y.split(400, batch))), max_error=target)
    expected = certify(scores[labelled], wrong[labelled], max_error=target)
    assert 0.1 < rule.coverage == expected.coverage < 1
    assert torch.equal(rule(out), scores >= rule.threshold)
    assert not rule(pe.predict(x * torch.nan)).any()
    assert not len(rule(out[:0]))


def test_whole_sentences_keep_the_promise_when_their_tokens_err_together():
    # All of a sentence's tokens are copies, so counting them as rows would claim eight times the evidence.
    model = nn.Linear(1, 1).requires_grad_(False)
    model.weight.fill_(4), model.bias.zero_()

    def draw(count):
        x = torch.randn(count, 1, 1)
        return [(x.repeat(1, 8, 1), model(x).sigmoid().bernoulli().repeat(1, 8, 1))]

    pe, grid = wrap(model, draw(200), draw(200)), torch.tensor(norm.ppf(np.linspace(0.0005, 0.9995, 1000))).float()
    out = pe.predict(grid[:, None, None].repeat(1, 8, 1))
    chances = (4 * grid * (1 - 2 * out.labels[:, 0])).sigmoid()
    with warnings.catch_warnings(action="ignore"):
        answered = torch.stack([abstention(pe, draw(600), max_error=0.05)(out) for _ in range(60)]).float()
    assert (answered @ chances > 0.05 * answered.sum(1)).float().mean() <= 0.1
    assert answered.mean() > 0.5


@pytest.mark.parametrize("masked", [True, False])
def test_padding_has_no_say(masked):
    model = Tagger().requires_grad_(False)
    (
        model.layers[2].weight.mul_(300),
        model.layers[2].bias.zero_(),
        model.layers[0].bias.zero_(),
    )  # Padding is a toss-up.

    def draw(count, length):
        batch = sentences(count, length=length)
        labels = torch.distributions.Categorical(logits=model(batch["input_ids"])).sample()
        batch["labels"] = labels.masked_fill(batch["attention_mask"] == 0, 0 if masked else -100)
        return batch if masked else {key: batch[key] for key in ("input_ids", "labels")}

    pe, data = wrap(model, [draw(100, 24)], [draw(100, 24)]), [draw(500, 20), draw(500, 30)]
    rule, out = abstention(pe, data, max_error=0.1), pe.predict(data)
    real = torch.cat([nn.functional.pad(batch["input_ids"], (0, 30))[:, :30] for batch in data]) != 0
    assert torch.equal(rule(out), out.probs.amax(-1).masked_fill(~real, 1).amin(1) >= rule.threshold)
    assert 0.1 < rule.coverage == rule(out).sum().item() / 1000 < 1
    assert torch.equal(rule(out[100:200]), rule(out)[100:200])
    assert abstention(pe, data, max_error=0.2, per_class=True).coverage > 0.1


def test_a_language_models_sentences_are_judged_by_their_next_tokens():
    import transformers

    config = transformers.GPT2Config(vocab_size=5000, n_embd=8, n_layer=1, n_head=2, tie_word_embeddings=False)
    model, ids = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False), torch.randint(5000, (400, 1))
    model.lm_head.weight.mul_(700)
    for _ in range(2):
        ids = torch.cat([ids, torch.multinomial(model(ids).logits[:, -1].softmax(1), 1)], 1)
    pe = wrap(model, val_data=[{"input_ids": ids[:100], "labels": ids[:100]}])
    rule, out = abstention(pe, [{"input_ids": ids[100:], "labels": ids[100:]}], max_error=0.1), pe.predict(ids[100:])
    expected = certify(out.probs.amax(-1).amin(1), (out.labels[:, :-1] != ids[100:, 1:]).any(1), max_error=0.1)
    assert 0 < rule.coverage == expected.coverage < 1
    assert rule(out).float().mean() == pytest.approx(rule.coverage, abs=0.01)
