"""Learning from new labelled rows, against the law that made them, autodiff, and plain arithmetic on the models."""

import copy
import functools
import itertools
import pickle
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pe_wrap import ProbabilisticEnsemble, evaluate
from pe_wrap.base.nested import tensors
from pe_wrap.calibration import sample
from pe_wrap.laplace import kron
from pe_wrap.sklearn import EnsembleClassifier, EnsembleRegressor

from . import oracle
from .oracle import assert_close, assert_same
from .problems import (
    OUTPUTS,
    STRUCTURES,
    TASKS,
    Net,
    Tagger,
    Tailed,
    flagged,
    loss,
    mlp,
    rows,
    sentences,
    without_doubt,
)
from .test_formats import FORMATS, recorded, unpickled

wrap = ProbabilisticEnsemble.from_models
SETTINGS = [("classification", "full"), ("multilabel", "diag")]


def truth(task, x):
    """Return the true logits or means. The last two columns matter, but hardly vary among the old rows."""
    return (2 * x[:, :3] + x[:, 3:4] * torch.tensor([2.0, -2.0, 0.0]) - x[:, 4:])[:, : OUTPUTS[task]]


def draw(task, count, seed, new=True):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 6, generator=generator) * torch.tensor([1, 1, 1, *[1.0 if new else 0.05] * 2, 0.05])
    z = truth(task, x[:, :5])
    if task == "classification":
        return x, torch.multinomial(z.softmax(1), 1, generator=generator)[:, 0]
    if task == "regression":
        return x, z + (0.5 if new else 0.2) * torch.randn(z.shape, generator=generator)
    y = torch.bernoulli(z.sigmoid(), generator=generator)
    return x, y[:, 0].long() if task == "binary" else y


def foreign(task):
    """Return new rows whose last column, which is always near 0, is not."""
    return draw(task, 200, 9)[0] + torch.tensor([0, 0, 0, 0, 0, 1.5])


def members(task):
    """Return two models of two widths that know the law as far as the old rows show it."""
    models = [nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, OUTPUTS[task])) for width in (6, 8)]
    generator = torch.Generator().manual_seed(0)
    for body, _, head in (model.requires_grad_(False) for model in models):
        body.weight.copy_(0.1 * torch.linalg.qr(torch.randn(len(body.bias), 6, generator=generator)).Q)
        head.weight.copy_(2 * torch.eye(6)[: OUTPUTS[task]] @ body.weight.pinverse())
        body.bias.zero_()
        head.bias.zero_()
    return models


@functools.cache
def _fitted(task, structure):
    return wrap(members(task), draw(task, 600, 0, False), draw(task, 300, 1, False), structure=structure)


@functools.cache
def _adapted(task, structure):
    return fitted(task, structure).adapt(draw(task, 300, 2))


def fitted(task="classification", structure="kron"):
    return copy.copy(_fitted(task, structure))


def adapted(task="classification", structure="kron"):
    return copy.copy(_adapted(task, structure))


def models_of(pe):
    return [member.model for member in pe.members]


def excess(pe, task, new=True):
    """Return by how much the loss exceeds that of the true law."""
    x, y = draw(task, 2000, 3, new)
    outputs = pe(x).diff(dim=1) if task == "binary" else pe(x)
    return float(loss(task, outputs, y) - loss(task, truth(task, x[:, :5]), y))


def heads(pe):
    """Return each member's weight and bias side by side, as laplace-torch has them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*shifts or rescales")
        laplaces = [member.to_laplace() for member in pe.members]
    return [laplace.mean.view(laplace.n_outputs, -1) for laplace in laplaces]


def assert_serves_new_rows(pe, task):
    x, y = draw(task, 2000, 3)
    out = pe.predict(x)
    assert excess(pe, task) < 0.15 * excess(fitted(task), task)
    assert 0.025 < flagged(out.novelty) < 0.09
    if task == "regression":
        low, high = out.interval(0.9)
        assert 0.86 < ((low < y) & (y < high)).float().mean() < 0.94
    else:
        sure = torch.maximum(out.probs, 1 - out.probs) if task == "multilabel" else out.probs.amax(1)
        assert abs(sure.mean() - (out.labels == y).float().mean()) < 0.05


@pytest.mark.parametrize(("task", "structure"), [*((task, "kron") for task in TASKS), *SETTINGS])
def test_it_learns_the_new_law_and_keeps_the_old_and_the_flags(task, structure):
    before, pe = fitted(task, structure), adapted(task, structure)
    assert_serves_new_rows(pe, task)
    assert excess(pe, task, new=False) < 0.04
    assert flagged(before.predict(draw(task, 500, 3)[0]).novelty) > 0.8
    assert flagged(pe.predict(draw(task, 500, 3, new=False)[0]).novelty) < 0.06
    assert flagged(pe.predict(foreign(task)).novelty) > 0.9


@pytest.mark.parametrize(
    ("task", "given"),
    [("binary", "inputs"), ("multilabel", "train_data"), ("regression", "train_data"), ("classification", "val_data")],
)
def test_it_needs_only_one_kind_of_old_rows(task, given):
    old = draw(task, 300, 0, new=False)
    pe = wrap(members(task), **({"train_data": old[0]} if given == "inputs" else {given: old}), task=task)
    assert_serves_new_rows(pe.adapt(draw(task, 300, 2)), task)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("task", TASKS)
def test_the_precision_gains_the_curvature_of_the_new_rows_at_the_new_head(task, structure):
    model = Net(lambda s, x: s.layers(x) * torch.tensor([0.5, 2, 1])[: OUTPUTS[task]], layers=members(task)[0])
    old, (x, y) = draw(task, 30, 0, new=False), draw(task, 40, 2)
    pe = wrap(model, old, structure=structure, prior_precision=2.0)
    before, moved = oracle.precision_of(pe.members[0]), copy.deepcopy(model)
    (theta,) = heads(pe.adapt((x, y)))
    moved.layers[2].load_state_dict({"weight": theta[:, :-1], "bias": theta[:, -1]})
    assert (moved(x) - model(x)).abs().mean() > 0.3
    parts = [oracle.jacobian(m, "layers.2", lambda m, x=x: m(x.double())) for m, x in ((model, old[0]), (moved, x))]
    noises = [1.0, 1.0]
    if task == "regression":
        noises[0] = wrap(model, old).predict(x).aleatoric[0].double()
        noises[1] = torch.cat([moved(x) - y, model(x) - y]).square().mean(0).double()
    noise = torch.cat([own * torch.ones_like(outputs) for own, (outputs, _) in zip(noises, parts)])
    expected = oracle.curvature(task, *map(torch.cat, zip(*parts)), structure, noise)
    found = oracle.precision_of(pe.members[0])
    assert_close(found, expected + 2 * torch.eye(len(expected)), 1e-3)
    assert (
        oracle.covariances(parts[1][1], found).mean(0).trace() < oracle.covariances(parts[1][1], before).mean(0).trace()
    )


def test_novelty_takes_the_new_rows_in_as_one_fit_on_all_rows_would():
    old, new = draw("regression", 100, 0, new=False), draw("regression", 100, 2)
    pe = wrap(models := members("regression"), old).adapt(new)
    both, x = wrap(models, tuple(map(torch.cat, zip(old, new)))), foreign("regression") / 20
    found, expected = (one.calibrate(draw("regression", 100, 4)[0]).predict(x).signals for one in (pe, both))
    for name in ("feature_distance", "feature_pattern", "early_layer"):
        assert_close(found[name], expected[name], 1e-2)


def normed():
    norm = nn.BatchNorm1d(3).eval()
    norm.load_state_dict(norm.state_dict() | {"weight": torch.tensor([0.5, -2, 3]), "bias": torch.randn(3)})
    return nn.Sequential(mlp(), norm)


def upsampled():
    return nn.Sequential(nn.Conv2d(2, 4, 2, 2), nn.Conv2d(4, 3, 1), nn.Upsample(scale_factor=2, mode="bilinear"))


def table(count):
    return torch.randn(count, 4)


def pictures(count):
    return torch.randn(count // 5, 2, 4, 4)


HEADS = {
    "no bias": (lambda: Tailed(lambda z, h: z, bias=False), "head", table),
    "batch norm": (normed, "0.2", table),
    "scaled and shifted": (lambda: Tailed(lambda z, h: z / 0.3 + h[:, :3]), "head", table),
    "softmax": (lambda: Tailed(lambda z, h: z.softmax(1)), "head", table),
    "tokens": (lambda: Tagger(3), "layers.2", lambda count: torch.randint(1, 200, (count // 5, 12))),
    "pixels": (lambda: nn.Sequential(nn.Conv2d(2, 3, 1), nn.Tanh(), nn.Conv2d(3, 3, 3, padding=1)), "2", pictures),
    "upsampled": (upsampled, "1", pictures),
}


@pytest.mark.parametrize("kind", HEADS)
def test_every_kind_of_head_predicts_as_the_model_would_with_the_new_weights(kind):
    make, name, inputs = HEADS[kind]
    model, axis = make().requires_grad_(False), -1 if kind == "tokens" else 1
    teacher, moved = copy.deepcopy(model), copy.deepcopy(model)
    teacher.get_submodule(name).weight.normal_(0, 2)
    pe = wrap(model, inputs(100), task="classification", prior_precision=1e12)
    x, test = inputs(200), inputs(200)
    (theta,), layer = heads(pe.adapt((x, teacher(x).argmax(axis)))), moved.get_submodule(name)
    layer.weight.copy_(theta[:, : layer.weight[0].numel()].view_as(layer.weight))
    if layer.bias is not None:
        layer.bias.copy_(theta[:, -1])
    logits = moved(test).log() if kind == "softmax" else moved(test)
    # Calibration adds at most one number to each class.
    pe = without_doubt(pe)
    difference = (pe(test) - logits / pe.temperature).movedim(axis, -1).flatten(0, -2).diff(dim=1)
    assert difference.std(0).max() < 1e-3
    assert_close(pe.sample(test, 1)[0].softmax(axis), pe.predict(test).probs, 1e-3)
    errors = [(own.argmax(axis) != teacher(test).argmax(axis)).float().mean() for own in (pe(test), model(test))]
    assert errors[0] < errors[1] / 3


def test_padding_teaches_nothing_and_whole_examples_are_ranked():
    model, train, new, test = Tagger(), sentences(60), sentences(150), sentences(400)
    new["labels"] = new["labels"].where(new["labels"] < 0, new["input_ids"] % 4)
    pe = wrap(model, [train]).adapt([new])
    wrongly_padded = new | {"labels": new["labels"].clamp(min=0)}
    assert_same(wrap(model, [train]).adapt([wrongly_padded]), pe, [test])
    assert f"adapted on {new['attention_mask'].sum():,} rows" in repr(pe)
    assert 0.38 < pe.predict([test]).example_novelty.mean() < 0.62


def test_time_steps_are_not_ranked_as_examples_where_they_come_first():
    model = Net(lambda s, x: s.head(s.lstm(x)[0]), lstm=nn.LSTM(3, 6), head=nn.Linear(6, 2))
    old, new = torch.randn(2, 25, 10, 3)
    pe = wrap(model, [(old, old[..., :2])]).adapt([(new, new[..., :2])])
    assert "example_novelty" not in pe.predict(old).to_dict()


@pytest.mark.parametrize("kind", ["backbone", "member_axis", "sigmoid"])
def test_other_ways_to_write_the_members_give_the_same_result(kind):
    task, body = "multilabel", members("multilabel")[0][:2]
    layers = [members(task)[0][2], nn.Linear(6, 3)]
    models, options = {
        "backbone": (layers, {"backbone": body}),
        "member_axis": (
            Net(
                lambda s, x: torch.stack([head(s.body(x)) for head in s.heads]), body=body, heads=nn.ModuleList(layers)
            ),
            {"member_axis": 0},
        ),
        "sigmoid": ([nn.Sequential(body, layer, nn.Sigmoid()) for layer in layers], {}),
    }[kind]
    old, new = draw(task, 100, 0, new=False), draw(task, 100, 2)
    separate = wrap([nn.Sequential(body, layer) for layer in layers], old, novelty_layers=()).adapt(new)
    assert_same(wrap(models, old, novelty_layers=(), **options).adapt(new), separate, new[0], 1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    task = "classification"
    pe = wrap([model.to(dtype) for model in members(task)], draw(task, 300, 0, new=False))
    assert_serves_new_rows(pe.adapt(draw(task, 300, 2)), task)


def test_rows_count_by_the_noise_that_members_predict():
    def data(count, slope):
        x = torch.randn(count, 2)
        return x, slope * x[:, :1] + (1.5 * x[:, 1:]).exp() * torch.randn(count, 1)

    model = Net(lambda s, x: (s.head(x), 1.5 * x[:, 1:]), head=nn.Linear(2, 1))
    model.head.load_state_dict({"weight": torch.tensor([[1.0, 0.0]]), "bias": torch.zeros(1)})
    pe = wrap(model, data(300, 1), variance="log_std").adapt(data(300, 2))
    assert_close(heads(pe)[0], [[2, 0, 0]], 0.02)  # Least squares without weights would be off by about 0.5.
    x = torch.randn(9, 2)
    oracle.assert_rows_close(pe.predict(x).aleatoric.sqrt(), (1.5 * x[:, 1:]).exp(), 0.2)


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_missing_targets_are_left_out(task):
    x, y = draw(task, 500, 2)
    pe = fitted(task).adapt((x, y.masked_fill(torch.rand(y.shape) < 0.3, torch.nan)))
    assert_serves_new_rows(pe, task)


@pytest.mark.parametrize("task", ["classification", "regression", "binary"])
def test_files_of_format_1(task, tmp_path):
    def data(count, seed):
        x, y = rows(task, count, seed)
        return x[:, [1, 0, 2, 3]], y

    models, (x, y) = recorded(task)[0], data(1000, 6)
    pe = ProbabilisticEnsemble.load(FORMATS / f"1-{task}.safetensors", models)
    before = loss(task, pe(x).diff(dim=1) if task == "binary" else pe(x), y)
    pe.adapt(data(300, 5)).save(tmp_path / "file")
    assert loss(task, pe(x).diff(dim=1) if task == "binary" else pe(x), y) < 0.5 * before
    assert 0.01 < flagged(pe.predict(x).novelty) < 0.1
    assert_same(ProbabilisticEnsemble.load(tmp_path / "file", models), pe, x)


@pytest.mark.parametrize("name", ["tokens", "backbone", "forecast", "table"])
def test_files_of_format_2(name, tmp_path):
    pe = unpickled("2-ensembles.pickle")[name][0]
    models, backbone = list(dict.fromkeys(models_of(pe))), pe._parts.models.backbone
    pe = ProbabilisticEnsemble.load(FORMATS / f"2-{name}.safetensors", models, backbone=backbone)
    x = {"tokens": sentences(30, words=30), "forecast": torch.rand(60, 2, 5)}.get(name, torch.randn(150, 4))
    x = {key: x[key] for key in ("input_ids", "attention_mask")} if name == "tokens" else x

    def error(pe):
        return (pe(x) - y).square().mean() if name == "forecast" else (pe.predict(x).labels != y)[y >= 0].float().mean()

    if name == "tokens":
        y = (models[0].table(x["input_ids"])[..., 0] > 0).long().masked_fill(x["input_ids"] == 0, -100)
    else:
        y = -pe(x) if name == "forecast" else pe(x).argmin(-1)
    before = error(pe)
    pe.adapt([(x, y)]).save(tmp_path / "file")
    assert error(pe) < before / 2
    assert_same(ProbabilisticEnsemble.load(tmp_path / "file", models, backbone=backbone), pe, x)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_every_copy_and_every_way_to_predict_sees_the_change(task, tmp_path):
    pe, x = adapted(task), draw(task, 20, 4)[0]
    out, blank = pe.predict(x), wrap(models_of(pe))
    pe.save(tmp_path / "file")
    blank.load_state_dict(pe.state_dict())
    loaded = ProbabilisticEnsemble.load(tmp_path / "file", models_of(pe))
    for twin in (loaded, blank, pickle.loads(pickle.dumps(pe)), copy.deepcopy(pe)):
        assert_same(twin, pe, x)
        assert repr(twin) == repr(pe)
    assert_same(loaded.adapt(draw(task, 50, 5)), copy.copy(pe).adapt(draw(task, 50, 5)), x)
    assert torch.equal(pe(fitted(task).features(x)), pe(x))
    draws = pe.sample(x, 2000)
    if task == "classification":
        served = pe(x).exp(), draws.softmax(2).mean(0), EnsembleClassifier(pe).predict_proba(x.numpy())
    else:
        served = pe(x), draws.mean(0), EnsembleRegressor(pe).predict(x.numpy())
    for found in served:
        assert abs(torch.as_tensor(found) - (out.probs if task == "classification" else out.mean)).max() < 0.03


def test_forward_has_the_gradient_of_the_new_law():
    x = torch.zeros(1, 6, requires_grad=True)
    assert_close(torch.autograd.grad(adapted("regression")(x)[0, 0], x)[0][:, :5], [[2, 0, 0, 2, -1]], 0.08)


def test_an_exported_graph_holds_the_change(tmp_path):
    pe, x = adapted("regression"), draw("regression", 9, 4)[0]
    pe.export(tmp_path / "graph.pt2", x[:2])
    found = torch.export.load(tmp_path / "graph.pt2").module()(x)
    assert_close(found["mean"], pe.predict(x).mean, 1e-4)


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        functools.partial(torch.autocast, "cpu", cache_enabled=False),
    ],
)
def test_one_pass_in_any_mode_leaves_the_models_and_the_generator_alone(mode):
    pe, (x, y), counts = copy.deepcopy(fitted()), draw("classification", 300, 2), []
    model = pe.members[0].model.train().requires_grad_()
    weights, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    model.register_forward_hook(lambda _, args, out: counts.append(len(out)))
    with mode():
        pe.adapt([*zip(x.split(100), y.split(100)), (x[:7], torch.full((7,), -100))])
    assert counts == [100, 100, 100, 7]
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert (pe(x).exp() - adapted()(x).exp()).abs().max() < 0.02
    assert torch.autograd.grad(pe(x.requires_grad_())[:, 0].sum(), x)[0].any()


X, Y = draw("classification", 100, 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X, "no targets"),
        ((X, torch.full_like(Y, -100)), "0 labelled rows"),
        ([], "0 labelled rows"),
        ((X[:19], Y[:19]), "19 labelled rows.*at least 20"),
        ((X, Y + 1), "from 0 to 2.*got 3"),
        ((X, ["cat"] * 100), "Labels must be numbers"),
        ([(X, Y), (X * torch.nan, Y)], "NaN or infinity.*batch 1"),
    ],
)
def test_a_refusal_changes_nothing(data, message):
    pe = adapted()
    with pytest.raises(ValueError, match=message):
        pe.adapt(data)
    assert_same(pe, adapted(), X, 0)


def test_refusals_before_a_fit_and_after_the_heads_have_been_learnt():
    with pytest.raises(RuntimeError, match="Call fit"):
        wrap(mlp()).adapt((X, Y))
    pe, (x, y) = fitted("regression"), draw("regression", 50, 2)
    with pytest.raises(ValueError, match="Output 1 has a target in 0"):
        pe.adapt((x, y * torch.tensor([1, torch.nan])))
    assert_same(pe, fitted("regression"), x, 0)


def test_rows_that_were_learnt_before_are_refused():
    both = tuple(map(torch.cat, zip(draw("classification", 300, 2), draw("classification", 300, 5))))
    for call in (adapted().adapt, adapted().calibrate):
        with pytest.raises(ValueError, match="already used to adapt"):
            call(both)
    with pytest.raises(ValueError, match="also occur in train_data"):
        fitted().adapt(draw("classification", 600, 0, new=False))


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_two_halves_keep_most_of_the_gain(task):
    pe, (x, y) = fitted(task), draw(task, 120, 2)
    start, whole = excess(pe, task), excess(fitted(task).adapt((x, y)), task)
    halves = excess(pe.adapt((x[:60], y[:60])).adapt((x[60:], y[60:])), task)
    assert start - halves > 0.9 * (start - whole) > 0
    assert "adapted on 120 rows" in repr(pe)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_rows_of_the_old_kind_do_no_harm(task):
    assert excess(fitted(task).adapt(draw(task, 50, 2, new=False)), task, new=False) < 0.025


@pytest.mark.parametrize(("task", "calibrated"), [("classification", True), ("multilabel", False)])
def test_a_class_that_is_absent_is_not_unlearnt(task, calibrated):
    def is_last(labels):
        return labels == 2 if task == "classification" else labels[:, 2] == 1

    pe = fitted(task) if calibrated else wrap(members(task), draw(task, 600, 0, new=False))
    (x, y), (test, labels) = draw(task, 60, 2, new=False), draw(task, 1000, 3, new=False)
    before = is_last(pe.predict(test).labels)[is_last(labels)].float().mean()
    after = is_last(pe.adapt((x[~is_last(y)], y[~is_last(y)])).predict(test).labels)[is_last(labels)].float().mean()
    assert after > before - 0.05


def test_a_row_with_a_wild_input_is_left_out():
    model, old, x = nn.Linear(6, 3), draw("classification", 100, 0, new=False), X.clone()
    x[0, 1] = -9999
    with pytest.warns(UserWarning, match="Left out 1 of 100 rows"):
        pe = wrap(model, old).adapt((x, Y))
    assert_same(pe, wrap(model, old).adapt((X[1:], Y[1:])), X, 1e-2)


def test_five_rows_in_a_hundred_are_flagged_on_average():
    task = "regression"
    ranks = torch.cat(
        [fitted(task).adapt(draw(task, 300, n)).predict(draw(task, 500, 20 + n)[0]).novelty for n in range(10, 16)]
    )
    assert 0.035 < flagged(ranks) < 0.07
    assert 0.475 < ranks.mean() < 0.525


def test_what_foreign_rows_taught_is_kept():
    def weights(pe):
        return {signal.name: signal.weight for signal in pe._parts.state.calibration.detector.signals}

    pe = fitted().calibrate(draw("classification", 300, 1, new=False), foreign=foreign("classification"))
    taught = weights(pe)
    assert weights(pe.adapt((X, Y))) == taught != weights(adapted())
    assert "signals weighted by foreign rows" in repr(pe)


@pytest.mark.parametrize("task", TASKS)
def test_repr_and_evaluate_tell_the_errors_before_and_after(task):
    def error(pe, x, y):
        out = pe.predict(x)
        return float(F.mse_loss(out.mean, y).sqrt() if task == "regression" else 100 * (out.labels != y).float().mean())

    pe, test = adapted(task), draw(task, 1000, 3)
    before, after = map(float, re.search(r"adapted on 300 rows \(\w+ ([\d.]+)%? → ([\d.]+)", repr(pe)).groups())
    assert before == pytest.approx(error(fitted(task), *draw(task, 300, 2)), rel=0.04)
    assert after == pytest.approx(error(pe, *test), rel=0.25)
    found, expected = (evaluate(one, test).to_dict() for one in (pe, fitted(task)))
    key = "rmse" if task == "regression" else "nll"
    assert found["test"]["member 0"][key] == expected["test"]["member 0"][key] > 1.3 * found["test"]["pe_wrap"][key]
    assert any("as they were trained" in sentence for sentence in found["summary"])


@pytest.mark.parametrize(("task", "with_training_rows"), [("classification", True), ("regression", False)])
def test_calibrate_and_refine_weights_keep_it_add_refuses_and_fit_discards_it(task, with_training_rows):
    old = draw(task, 200, 0, new=False) if with_training_rows else None, draw(task, 200, 1, new=False)
    pe, val = wrap(members(task), *old), draw(task, 300, 4)
    before = copy.copy(pe)
    learnt = heads(pe.adapt(draw(task, 300, 2)))
    for call in (pe.calibrate, pe.refine_weights):
        torch.testing.assert_close(heads(call(val)), learnt, rtol=0, atol=0)
        assert_serves_new_rows(pe, task)
    with pytest.raises(ValueError, match="adapted.*Call fit"):
        pe.add(members(task)[0], *old)
    assert "adapted" not in repr(pe.fit(*old))
    torch.testing.assert_close(heads(pe), heads(before), rtol=0, atol=0)


def test_members_with_temperatures_of_their_own():
    task, models = "classification", members("classification")
    models[0][2].weight.mul_(10)
    pe = wrap(models, draw(task, 200, 0, new=False), draw(task, 300, 1, new=False))
    assert "members' temperatures" in repr(pe.adapt(draw(task, 300, 2)))
    assert_serves_new_rows(pe, task)


def test_folds_whose_posteriors_have_roots_of_other_sizes(monkeypatch):
    tolerances, interpolation = itertools.cycle([0.3, 0.3, 1e-9, 1e-9]), kron.interpolation
    monkeypatch.setattr(kron, "interpolation", lambda x, tolerance: interpolation(x, next(tolerances)))
    assert_serves_new_rows(fitted().adapt(draw("classification", 300, 2)), "classification")


def test_a_member_without_weight_is_adapted_too():
    task = "classification"
    pe = wrap(members(task), draw(task, 200, 0, new=False), mixture_weights=[0, 1]).adapt(draw(task, 300, 2))
    assert_serves_new_rows(pe, task)
    assert pe.refine_weights(draw(task, 300, 4)).mixture_weights[0] > 0.3


@pytest.mark.parametrize("size", [5, 50])
def test_a_long_stream_is_sampled_from_end_to_end_in_bounded_memory(size, monkeypatch):
    add, most, budget = sample.Sample.add, 0, 100_000

    def watched(self, table):
        nonlocal most
        add(self, table)
        storages = (tensor.untyped_storage() for tensor in tensors([self._parts, self._loose]))
        most = max(most, sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))

    monkeypatch.setattr(sample.Sample, "add", watched)
    monkeypatch.setattr(sample, "KEPT_BYTES", budget)
    x = draw("regression", 200 * size, 2)[0]
    y = truth("regression", x[:, :5]) + torch.linspace(0, 2, len(x))[:, None]
    pe = fitted("regression").adapt(zip(x.split(size), y.split(size)))
    assert 0.2 * budget < most < 1.5 * budget
    assert (pe(x) - y).mean().abs() < 0.25
