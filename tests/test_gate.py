"""Each call with labelled rows leaves out outliers, refuses what cannot be right, and is silent on sound rows."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from pe_wrap import ProbabilisticEnsemble, abstention, evaluate
from pe_wrap.calibration import sample
from pe_wrap.sklearn import EnsembleClassifier

from .oracle import assert_same
from .problems import exact_model, flagged

wrap = ProbabilisticEnsemble.from_models
TASKS = ("classification", "binary", "multilabel", "regression")


@functools.cache
def truth(task):
    """Return the very model that the targets come from."""
    model = nn.Linear(8, {"classification": 5, "binary": 1, "multilabel": 4, "regression": 2}[task])
    weight = torch.randn(model.weight.shape, generator=torch.Generator().manual_seed(1))
    model.load_state_dict({"weight": 1.2 * weight, "bias": torch.zeros(len(weight))})
    return model.requires_grad_(False)


def draw(task, count):
    x = torch.randn(count, 8)
    outputs = truth(task)(x)
    if task == "classification":
        return x, outputs.softmax(1).multinomial(1)[:, 0]
    return x, outputs + torch.randn_like(outputs) if task == "regression" else outputs.sigmoid().bernoulli()


def wrapped(task):
    return wrap(truth(task), draw(task, 500), draw(task, 400), task=task)


def loss(pe, task):
    torch.manual_seed(9)
    x, y = draw(task, 4000)
    return float(-pe.predict(x).log_prob(y).mean())


CHANGES = {
    "from_models": lambda task, rows: wrap(truth(task), draw(task, 500), rows, task=task),
    "val_data alone": lambda task, rows: wrap(truth(task), val_data=rows, task=task),
    "calibrate": lambda task, rows: wrapped(task).calibrate(rows),
    "refine_weights": lambda task, rows: wrapped(task).refine_weights(rows),
    "add": lambda task, rows: wrapped(task).add(copy.deepcopy(truth(task)), draw(task, 500), rows),
    "adapt": lambda task, rows: wrapped(task).adapt(rows),
}
CALLS = CHANGES | {"evaluate": lambda task, rows: evaluate(wrapped(task), rows)}


@pytest.mark.parametrize("call", CHANGES)
@pytest.mark.parametrize(
    ("task", "code", "every"), [("classification", -999, 6), ("binary", 9999, 300), ("regression", -99, 30)]
)
def test_rows_with_codes_among_their_inputs_are_left_out_and_counted(call, task, code, every):
    x, y = draw(task, 600)
    x[::every, 2] = code
    with pytest.warns(UserWarning, match=f"Left out {600 // every} of 600 rows.*inputs"):
        pe = CHANGES[call](task, (x, y))
    assert loss(pe, task) < loss(wrapped(task), task) + 0.05
    assert flagged(pe.predict(draw(task, 3000)[0]).novelty) == pytest.approx(0.05, abs=0.035)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_codes_are_left_out_of_more_rows_than_are_kept_for_a_model_with_hidden_layers(task, monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROWS", 1000)
    same = nn.Linear(8, 8)
    same.load_state_dict({"weight": torch.eye(8), "bias": torch.zeros(8)})
    model = nn.Sequential(same, nn.LeakyReLU(1.0), copy.deepcopy(same), nn.LeakyReLU(1.0), truth(task))
    x, y = draw(task, 3000)
    x[::30, 2] = -999
    with pytest.warns(UserWarning, match="Left out .* of 1,000 rows.*inputs"):
        pe = wrap(model, draw(task, 500), (x, y), task=task)
    assert loss(pe, task) < loss(wrapped(task), task) + 0.05


@pytest.mark.parametrize("call", CHANGES)
@pytest.mark.parametrize("every", [6, 600])
def test_rows_with_codes_for_targets_are_left_out_and_counted(call, every):
    x, y = draw("regression", 600)
    y[::every, 1] = -999
    with pytest.warns(UserWarning, match=f"Left out {600 // every} of 600 rows.*targets"):
        pe = CHANGES[call]("regression", (x, y))
    assert loss(pe, "regression") < loss(wrapped("regression"), "regression") + 0.05


def test_codes_in_rows_that_cannot_be_left_out_or_in_too_many_are_refused():
    x, y = draw("regression", 600)
    y[::40] = -999
    for call in (lambda: wrap(truth("regression"), (x, y)), lambda: evaluate(wrapped("regression"), (x, y))):
        with pytest.raises(ValueError, match="far beyond all others, such as -999.*NaN"):
            call()
    y[::3] = -999
    with pytest.raises(ValueError, match=r"3\d% of the rows have targets"):
        wrapped("regression").calibrate((x, y))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("task", TASKS)
def test_targets_in_another_order_are_refused(call, task):
    x, y = draw(task, 300)
    with pytest.raises(ValueError, match="do not match the rows"):
        CALLS[call](task, (x, y[torch.randperm(300)]))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("convert", [lambda y: 200 + 50 * y, lambda y: y / 1000, lambda y: 60 * y])
def test_targets_in_other_units_are_refused(call, convert):
    x, y = draw("regression", 300)
    with pytest.raises(ValueError, match="other units"):
        CALLS[call]("regression", (x, convert(y)))


@pytest.mark.parametrize("call", [name for name in CALLS if name != "adapt"])
@pytest.mark.parametrize(
    ("task", "renumber"),
    [
        ("classification", lambda y: torch.tensor([0, 1, 2, 4, 3])[y]),
        ("classification", lambda y: (y + 1) % 5),
        ("binary", lambda y: 1 - y),
        ("multilabel", lambda y: y[:, [1, 0, 2, 3]]),
    ],
)
def test_renumbered_classes_are_refused(call, task, renumber):
    x, y = draw(task, 600)
    with pytest.raises(ValueError, match="numbered otherwise"):
        CALLS[call](task, (x, renumber(y)))


def test_many_classes_with_two_rows_each_and_sparse_rows():
    """A bag of words: each class has a word of its own, and each row three others."""
    model = nn.Linear(6000, 150, bias=False).requires_grad_(False)
    model.weight.copy_(9 * torch.eye(150, 6000))

    def texts():
        y = torch.arange(300) % 150
        return torch.zeros(300, 6000).scatter_(1, torch.cat([y[:, None], torch.randint(150, 6000, (300, 3))], 1), 1), y

    model, train, (x, y) = nn.Sequential(model, nn.Linear(150, 150)), texts(), texts()
    model[1].load_state_dict({"weight": torch.eye(150), "bias": torch.zeros(150)})
    pe = wrap(model, train, prior_precision=1e3)
    for rows, cause in (((x, (y + 1) % 150), "numbered otherwise"), (train, "also occur in train_data")):
        with pytest.raises(ValueError, match=cause):
            pe.calibrate(rows)


def test_a_refusal_changes_nothing_and_abstention_passes_the_gate_too():
    pe, (x, y) = wrapped("classification"), draw("classification", 300)
    before = copy.copy(pe)
    for call in (pe.calibrate, pe.adapt, functools.partial(abstention, pe, max_error=0.2)):
        with pytest.raises(ValueError, match="do not match the rows"):
            call((x, y.flip(0)))
    assert_same(pe, before, x, 0)


def test_rows_that_a_pipeline_did_not_scale_are_refused():
    (x, y), (x_val, y_val) = ((20 * x.numpy() + 100, y.numpy()) for x, y in (draw("classification", 200) for _ in "ab"))
    pipeline = Pipeline([("scale", StandardScaler()), ("wrap", EnsembleClassifier(wrap(truth("classification"))))])
    with pytest.raises(ValueError, match="times as large as the training inputs.*transform_input"):
        pipeline.fit(x, y, wrap__X_val=x_val, wrap__y_val=y_val)


def test_used_rows_are_remembered_through_later_calls():
    train, val, first, second = (draw("classification", 300) for _ in range(4))
    pe = wrap(truth("classification"), train, val).adapt(first).adapt(second)
    pe.calibrate(draw("classification", 300)[0])
    for rows, cause in ((train, "train_data"), (val, "used to calibrate"), (first, "used to adapt")):
        with pytest.raises(ValueError, match=cause):
            abstention(pe, rows, max_error=0.3)
    with pytest.raises(ValueError, match="used to adapt"):
        pe.calibrate(first)


@pytest.mark.parametrize("task", TASKS)
def test_a_hard_shift_and_a_change_of_meaning_are_learnt_in_silence(task):
    x, y = draw(task, 400)
    other = {"classification": (y + 1) % 5, "regression": 3 - y}.get(task, 1 - y)
    for rows in ((x.roll(3, 1), y), (x, other), (0.3 * x + 2, y)):
        assert "adapted on 400 rows" in repr(wrapped(task).adapt(rows))
    assert "calibrated" in repr(wrapped(task).calibrate((x.roll(3, 1), y)))


def test_the_rows_of_a_wrap_without_training_rows_may_be_adapted_on():
    rows = draw("classification", 300)
    assert "adapted on 300 rows" in repr(wrap(truth("classification"), val_data=rows).adapt(rows))


@pytest.mark.parametrize("kind", ["student", "log-normal", "rare claims"])
def test_heavy_tails_are_no_outliers(kind):
    model, x = nn.Linear(8, 1).requires_grad_(False), torch.randn(2000, 8)
    errors = {
        "student": torch.distributions.StudentT(3).sample((2000, 1)),
        "log-normal": torch.randn(2000, 1).exp() - 1.65,
        "rare claims": 1000 * ((torch.rand(2000, 1) < 0.02).float() - 0.02),
    }[kind]
    y = model(x) + errors
    assert "calibrated" in repr(wrap(model, (x[:1000], y[:1000]), (x[1000:], y[1000:])))


def test_a_rare_class_with_huge_inputs_that_the_model_knows_is_kept():
    model, x, y = nn.Linear(2, 1).requires_grad_(False), torch.randn(2000, 2), (torch.arange(2000) % 50 == 0).float()
    model.load_state_dict({"weight": torch.tensor([[1.0, 0]]), "bias": torch.tensor([-8.0])})
    x[:, 0] += 500 * y
    assert wrap(model, (x[:1000], y[:1000]), (x[1000:], y[1000:])).class_shares[1] == pytest.approx(0.02, abs=0.003)


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_beyond_the_cap_keeps_its_share(seed, monkeypatch):
    """The model was trained on balanced rows. 2,000 uniform rows would hold only two of the class."""
    monkeypatch.setattr(sample, "MAX_ROWS", 2000)
    model, y = nn.Linear(2, 2).requires_grad_(False), (torch.rand(100_000) < 1e-3).long()
    model.load_state_dict({"weight": torch.tensor([[0, 0], [3.0, 0]]), "bias": torch.tensor([0, -4.5])})
    x = torch.randn(100_000, 2) + 3 * F.pad(y[:, None], (0, 1))
    pe = wrap(model, (x[:2000] + 1e-3, y[:2000]), (x, y), seed=seed, batch_size=10_000)
    assert pe(x)[:, 1].exp().sum() == pytest.approx(int(y.sum()), rel=0.2)
    assert pe.class_shares[1] == pytest.approx(float(y.float().mean()), rel=0.02)


def line(noise=0.3):
    model = nn.Linear(6, 1).requires_grad_(False)
    model.weight.fill_(0.4), model.bias.zero_()

    def draw(count):
        x = torch.randn(count, 6)
        return x, model(x) + noise * torch.randn(count, 1)

    return model, draw


def test_codes_are_left_out_of_rows_without_labels():
    model, draw = exact_model()
    train, x, foreign = draw(500), draw(400)[0], 3 * draw(500)[0]
    clean = wrap(model, train, x).predict(foreign).novelty
    x[::30, 2] = -999
    with pytest.warns(UserWarning, match="Left out 14 of 400"):
        assert (wrap(model, train, x).predict(foreign).novelty - clean).abs().max() < 0.02


def test_real_jumps_of_a_precise_model_stay_in():
    model, draw = line(noise=0.02)
    train, val, (x, y) = (
        (x, y + (torch.rand_like(y) < 0.05) * 3 * torch.randn_like(y)) for x, y in map(draw, [900] * 3)
    )
    low, high = wrap(model, train, val).predict(x).interval(0.99)
    assert ((low < y) & (y < high)).float().mean() > 0.95


def test_large_inputs_that_were_common_in_training_stay_in():
    model, draw = exact_model()
    train, val = ((x * torch.where(torch.rand(600, 1) < 0.15, 1, 0.02), y) for x, y in map(draw, (600, 600)))
    assert "calibrated" in repr(wrap(model, train, val))


def test_a_catalogue_that_is_drawn_from_again_is_no_training_set():
    model, draw = exact_model()
    products = draw(500)[0]
    train, val = (products[torch.randint(500, (count,))] for count in (1500, 400))
    assert "calibrated" in repr(wrap(model, *((x, model(x).softmax(1).multinomial(1)[:, 0]) for x in (train, val))))


@pytest.mark.parametrize(("mean", "deviation"), [(5, 1.5), (0, 5), (0.5, 0.15)])
def test_columns_that_were_not_standardised_are_refused(mean, deviation):
    model, draw = line()
    x, y = draw(300)
    with pytest.raises(ValueError, match="a usual column is.*Pipeline"):
        wrap(model, draw(300), (mean + deviation * x, y))


def test_a_shift_into_columns_that_were_nearly_constant_is_no_other_scaling():
    model, x = nn.Linear(8, 1).requires_grad_(False), torch.randn(600, 8)
    x[:, :5] *= 0.01
    moved = x[300:] + torch.randn(300, 8) * torch.tensor([0.1] * 5 + [0] * 3)
    targets = model(moved) + 100 * moved[:, :1] * model.weight.norm()
    assert "calibrated" in repr(wrap(model, (x[:300], model(x[:300]) + 0.1 * torch.randn(300, 1)), (moved, targets)))


@pytest.mark.parametrize(("offset", "factor"), [(3.5, 1), (4, 2)])
def test_targets_in_nearby_units_are_refused(offset, factor):
    model, draw = line()
    x, y = draw(300)
    with pytest.raises(ValueError, match="other units"):
        wrap(model, draw(300), (x, offset + factor * y))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda y: y[:, [1, 0, 2]], "output 0 fits"),
        (lambda y: torch.cat([1 - y[:, :1], y[:, 1:]], dim=1), "column 0 is the opposite"),
        (lambda y: torch.cat([y[:, :2], y[:, 2:].roll(1, 0)], dim=1), "in column 2, the targets do not match"),
    ],
)
def test_one_faulty_column_of_several_is_refused(spoil, cause):
    model, x = nn.Linear(4, 3).requires_grad_(False), torch.randn(1200, 4)
    model.weight.copy_(3 * torch.eye(3, 4)), model.bias.zero_()
    y = model(x).sigmoid().bernoulli()
    with pytest.raises(ValueError, match=cause):
        wrap(model, (x[:600], y[:600]), (x[600:], spoil(y[600:])), task="multilabel")
