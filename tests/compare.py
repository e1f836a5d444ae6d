"""Compare what the working tree returns with what a commit returns, on small seeded problems.

    make compare BASE=537ab95 ARGS="tokens adapt"

The arguments after the commit keep the cases whose names contain one of them. The cases use the public API alone, so
that any commit can run them. A commit's tree and its records are kept in build/compare.
"""

import argparse
import base64
import copy
import dataclasses
import functools
import hashlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import pe_wrap
from pe_wrap import Monitor, Prediction, ProbabilisticEnsemble

SCRIPT = Path(__file__).resolve()
ROOT = SCRIPT.parents[1]
PACKAGE = Path(pe_wrap.__file__).resolve().parent
OUTPUTS = {"classification": 3, "binary": 1, "multilabel": 3, "regression": 2}
FIELDS = "probs labels mean std total aleatoric epistemic novelty novelty_score example_novelty signals".split()  # noqa: SIM905
CASES = {}
wrap = ProbabilisticEnsemble.from_models


# Problems


def rows(task, count, seed, shift=0.0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    noisy = x[:, :3] + 0.3 * x[:, 3:] ** 2 + 0.4 * torch.randn(count, 3, generator=generator)
    targets = {
        "classification": noisy.argmax(1),
        "binary": (noisy[:, 0] > 0).long(),
        "multilabel": (noisy > 0).float(),
        "regression": noisy[:, :2] * torch.tensor([1.0, 3.0]),
    }
    return x + shift * torch.tensor([1.0, -1.0, 0.0, 0.5]), targets[task]


def splits(task):
    return rows(task, 120, 0), rows(task, 300, 1), rows(task, 200, 2)


def mlp(outputs=3, hidden=6, inputs=4):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def trained(model, loss, steps=60):
    optimiser = torch.optim.Adam(model.parameters(), 0.03, weight_decay=1e-3)
    for _ in range(steps):
        loss(model).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


def members(task):
    return copy.deepcopy(trained_members(task))


@functools.cache
def trained_members(task):
    x, y = splits(task)[0]
    loss = {"classification": F.cross_entropy, "regression": F.mse_loss}.get(task, F.binary_cross_entropy_with_logits)
    y = y[:, None].float() if task == "binary" else y
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return [trained(mlp(OUTPUTS[task], hidden), lambda model: loss(model(x), y)) for hidden in (6, 9, 6)]


def calibrated(task, **options):
    train, val, test = splits(task)
    return wrap(members(task), train, val, **options), test


def frame(x):
    return pd.DataFrame(x.numpy(), range(100, 100 + len(x)), ["age", "income", "debt", "tenure"])


class Stacked(nn.ModuleList):
    def forward(self, x):
        return torch.stack([member(x) for member in self], dim=1)


class WithVariance(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.mean, self.log_variance = mean, nn.Linear(4, 2)

    def forward(self, x):
        return self.mean(x), self.log_variance(x)


class Tagger(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.table, self.layers = nn.Embedding(40, 6), mlp(outputs, 8, 6)

    def forward(self, input_ids, attention_mask=None):
        return self.layers(self.table(input_ids))


def sentences(count, words=30):
    mask = torch.arange(9) < torch.randint(3, 10, (count, 1))
    ids = torch.randint(1, words, (count, 9)) * mask
    labels = (ids + (torch.rand(count, 9) < 0.2)) % 4
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels.masked_fill(~mask, -100)}


def taggers(batch):
    ids, labels = batch["input_ids"], batch["labels"]
    return [trained(Tagger(4), lambda model: F.cross_entropy(model(ids).mT, labels), 30) for _ in range(2)]


def images(count, task):
    x = torch.randn(count, 3, 5, 4)
    noisy = x + 0.5 * torch.randn_like(x)
    return x, noisy.argmax(1) if task == "classification" else noisy[:, :2]


# What is recorded


def or_refusal(call, *args, **kwargs):
    """Return the result, or the message of a call that does not apply to every ensemble."""
    try:
        return call(*args, **kwargs)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"


def summary(pe, x):
    return {
        "repr": repr(pe),
        "out": pe.predict(x),
        "settings": {
            n: or_refusal(getattr, pe, n) for n in ("mixture_weights", "class_shares", "spread", "temperature")
        },
        "members": [(repr(member), member.head_name, member.prior_precision) for member in pe.members],
        "state": safetensors.torch.save(pe.state_dict()),
    }


def round_trips(pe, x, models, **options):
    pe.save("ensemble.safetensors")
    blank = wrap(models, **options)
    blank.load_state_dict(pe.state_dict())
    copies = {
        "loaded": ProbabilisticEnsemble.load("ensemble.safetensors", models, **options),
        "state_dict": blank,
        "pickled": pickle.loads(pickle.dumps(pe)),
        "copied": copy.deepcopy(pe),
    }
    return {name: (repr(twin), twin.predict(x).to_dict()) for name, twin in copies.items()}


def uses(pe, x, y, **options):
    """Yield the results of the calls that every fitted ensemble takes."""
    out, features = pe.predict(x), pe.features(x)
    yield from summary(pe, x).items()
    yield "log_prob", or_refusal(out.log_prob, y)
    yield "interval", or_refusal(out.interval, 0.8)
    yield "slices", [part.to_dict() for part in (out[1], out[1:3], out[[2, 0]], pickle.loads(pickle.dumps(out[:2])))]
    yield "frame", out[:3].to_frame()
    yield "forward", pe(x)
    yield "sample", pe.sample(x, 2, generator=torch.Generator().manual_seed(0))
    yield "features", (repr(features), list(features), pe.predict(pickle.loads(pickle.dumps(features))).to_dict())
    models = list(dict.fromkeys(member.model for member in pe.members))
    yield "round_trips", round_trips(pe, x, models, **options)


def report(pe, test, **sets):
    found = pe_wrap.evaluate(pe, test, **sets)
    return {"figures": found.to_dict(), "text": repr(found), "pickled": repr(pickle.loads(pickle.dumps(found)))}


def watched(monitor):
    state = json.loads(json.dumps(monitor.state_dict()))
    arrays = {name: np.frombuffer(base64.b64decode(text)) for name, text in state.pop("arrays").items()}
    return {"repr": repr(monitor), "causes": monitor.causes, "state": state, "arrays": arrays}


def case(*variants):
    """Register a generator of `(name, value)`, once for each variant of its arguments."""

    def register(function):
        for variant in variants or [""]:
            name = "-".join([function.__name__, *variant.split()])
            CASES[name] = functools.partial(function, *variant.split())
        return function

    return register


# Cases


@case(*(f"{task} {structure}" for task in OUTPUTS for structure in ("kron", "diag", "full")))
def wrapped(task, structure):
    pe, (x, y) = calibrated(task, structure=structure)
    yield from uses(pe, x[:30], y[:30])
    laplace = pe.members[1].to_laplace()
    yield "laplace", (laplace.log_marginal_likelihood(), laplace(pe.features(x[:5])[1]))
    x.requires_grad_()
    yield "gradient", torch.autograd.grad(pe(x[:5]).square().sum(), x)


@case(*OUTPUTS)
def train_only(task):
    train, val, (x, y) = splits(task)
    pe = wrap(members(task), train)
    yield from uses(pe, x[:30], y[:30])
    yield "auel_weights", pe.auel_weights(train, a=0.3)
    yield "report", report(pe, (x, y))
    yield "unlabelled", summary(pe.calibrate(val[0]), x)


@case(*OUTPUTS)
def val_only(task):
    _, val, (x, y) = splits(task)
    pe = wrap(members(task), val_data=val)
    yield from uses(pe, x[:30], y[:30])
    yield "added", summary(pe.add(copy.deepcopy(pe.members[0].model), None, val), x)
    yield "few", summary(wrap(members(task)[0], val_data=rows(task, 25, 3)), x)


@case("classification", "regression")
def long_stream(task):
    train, _, (x, _) = splits(task)
    stream = (rows(task, 3000, seed) for seed in range(10, 19))
    yield from summary(wrap(members(task)[:2], train, stream, draws_per_member=8), x).items()


@case("classification", "multilabel", "regression")
def calibrate_again(task):
    pe, (x, _) = calibrated(task)
    val = rows(task, 150, 3)
    yield "slack", summary(pe.calibrate(val, nll_slack=0.05, class_bias=False), x)
    yield "foreign", summary(pe.calibrate(val, foreign=4 * rows(task, 40, 4)[0]), x)
    yield "unlabelled", summary(pe.calibrate(rows(task, 100, 5)[0]), x)
    yield "training_rows", summary(pe.calibrate(splits(task)[0]), x)
    yield "fitted_again", summary(pe.fit(val), x)


@case("classification", "regression")
def early_exit(task):
    pe, (x, y) = calibrated(task)
    pe.calibrate(splits(task)[1], early_exit=True)
    yield from uses(pe, x, y)
    yield "report", report(pe, (x, y), ood={"far": 4 * x})
    yield "reweighted", summary(pe.refine_weights(rows(task, 200, 3)), x)
    yield "adapted", summary(pe.adapt(rows(task, 150, 4, shift=0.7)), x)


@case()
def options():
    (train, val, (x, y)), models = splits("classification"), members("classification")
    given = {"prior_precision": [2.0, None, 0.5], "mixture_weights": [1, 2, 3], "novelty_layers": (), "seed": 3}
    anchors = [(model[2].weight.detach() / 2, model[2].bias.detach() / 2) for model in models]
    yield "unfitted", repr(wrap(models))
    yield "given", summary(wrap(models, train, val, head="2", prior_mean=anchors, batch_size=50, **given), x)
    yield "backpack", summary(wrap(models[0], train, backend="backpack"), x)
    yield "unpack", summary(wrap(models, [{"a": train[1], "b": train[0]}], unpack=lambda b: (b["b"], b["a"])), x)
    yield "soft", summary(wrap(models, train, (val[0], 0.7 * F.one_hot(val[1]) + 0.1)), x)
    yield "softmax", summary(wrap(nn.Sequential(models[0], nn.Softmax(1)), train, val), x)
    yield "double", summary(wrap([model.double() for model in models], train, val), x)
    yield (
        "refusals",
        [or_refusal(wrap, models, *data) for data in ([(x, y + 5)], [train, (x[:5], y[:5])], [(x, y[1:])])],
    )


@case()
def shared_work():
    (train, val, (x, y)), models = splits("classification"), members("classification")
    backbone, heads = models[0][:2], [models[0][2], nn.Linear(6, 3)]
    yield "backbone", dict(uses(wrap(heads, train, val, backbone=backbone), x, y, backbone=backbone))
    yield "member_axis", dict(uses(wrap(Stacked(models), train, val, member_axis=1), x, y))


@case()
def variance_head():
    train, val, (x, y) = splits("regression")
    pe = wrap([WithVariance(model) for model in members("regression")], train, val, variance="log_var")
    yield from uses(pe, x, y)
    yield "report", report(pe, (x, y))
    yield "adapted", summary(pe.adapt(rows("regression", 80, 3, shift=0.7)), x)


@case("multilabel", "regression")
def missing_targets(task):
    train, val, (x, y) = ((x, y.masked_fill(torch.rand_like(y) < 0.2, torch.nan)) for x, y in splits(task))
    x[3, 1] = torch.nan
    yield from uses(wrap(members(task), train, val), x, y)


@case()
def table():
    names = ["low", "mid", "high"]
    train, val, (x, y) = ((frame(x), pd.Categorical.from_codes(y.numpy(), names)) for x, y in splits("classification"))
    pe = wrap(members("classification"), train, val)
    yield from uses(pe, x[x.columns[::-1]], y)
    yield "explain", pe.explain(x[:4].assign(debt=9.0))
    yield "monitor", ((monitor := Monitor(pe)).update(x.assign(income=0.5)), watched(monitor))
    yield "shares", summary(pe.adapt_shares(shares={2: 1, 0: 2, 1: 5}), x)


@case("kron", "diag")
def tokens(structure):
    train, val, test = sentences(80), sentences(80), sentences(40)
    pe = wrap(taggers(train), [train], [val], structure=structure)
    yield from uses(pe, test, test["labels"])
    yield "report", report(pe, [test], ood={"new words": [sentences(30, 40)]})
    yield "select", pe_wrap.select(pe, [test], 5)
    yield "rule", pe_wrap.abstention(pe, [sentences(300)], max_error=0.8)
    monitor = Monitor(pe)
    yield "monitor", (monitor.update(test), monitor.update_labels(pe.predict(test), test["labels"]), watched(monitor))
    yield "early_exit", summary(pe.calibrate([val], early_exit=True), test)
    yield "adapted", summary(pe.adapt([sentences(60, 40)]), test)


@case("classification", "regression")
def pixels(task):
    train, val, (x, y) = images(40, task), images(60, task), images(20, task)
    loss = F.cross_entropy if task == "classification" else F.mse_loss
    models = [nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU(), nn.Conv2d(5, OUTPUTS[task], k, 1, k // 2)) for k in (1, 3)]
    models = [trained(model, lambda model: loss(model(train[0]), train[1]), 30) for model in models]
    pe = wrap(models, train, val)
    yield from uses(pe, x, y)
    yield "report", report(pe, (x, y), ood={"bright": x + 3})
    yield "val_only", summary(wrap(models, val_data=val), x)


@case()
def language_model():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4200, **sizes)).eval()
    nn.init.normal_(model.lm_head.weight, std=1.5)

    def texts(count):
        ids = torch.randint(3, 4200, (count, 1))
        for _ in range(4):
            ids = torch.cat([ids, (model(ids).logits[:, -1] / 1.3).softmax(1).multinomial(1)], 1)
        mask = torch.arange(5) < torch.randint(3, 6, (count, 1))
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}

    train, val, test = texts(30), texts(40), texts(3)
    pe = wrap(model, [train], [val])
    yield from uses(pe, test, test["labels"])
    yield "report", report(pe, [texts(20)])
    yield "val_only", summary(wrap(model, val_data=[val]), test)
    yield "adapted", summary(pe.adapt([texts(25)]), test)


@case("classification", "regression")
def grow_and_reweight(task):
    train, val, (x, _) = splits(task)
    pe = wrap(members(task)[:2], train, val)
    yield "added", summary(pe.add(mlp(OUTPUTS[task]), train, val), x)
    for method in ("student_t", "bootstrap", "bayesian_bootstrap", "em"):
        yield method, summary(pe.refine_weights(val, method=method), x)
    yield "uncalibrated", summary(wrap(members(task), train).refine_weights(val, prior_rows=0), x)


@case()
def without_an_ensemble():
    losses, scores = (torch.rand(80, 4) < 0.3).float(), torch.rand(300)
    for method in ("bootstrap", "bayesian_bootstrap", "student_t"):
        yield method, pe_wrap.agnostic_bayes(losses, method=method, draws=200, effective_sample_ratio=0.8)
    rule = pe_wrap.certify(scores, torch.rand(300) > scores + 0.3, max_error=0.15)
    yield "certify", (rule, rule(scores), rule(scores.numpy()))
    yield "out_of_reach", pe_wrap.certify(scores, scores > 0.5, max_error=0.01)
    for task in OUTPUTS:
        (x, y), weights = rows(task, 20, 0), torch.rand(20)
        yield f"loss.{task}", pe_wrap.auel_loss(members(task)[0](x), y, weights, task=task)
        yield f"row.{task}", pe_wrap.with_weights((x, y), weights)[3]


@case(*(f"{task} kron" for task in OUTPUTS), "classification diag", "regression full")
def adapt(task, structure):
    pe, _ = calibrated(task, structure=structure)
    x, y = rows(task, 40, 3, shift=1.0)
    yield "once", summary(pe.adapt(rows(task, 100, 4, shift=1.0)), x)
    yield "twice", dict(uses(pe.adapt(rows(task, 60, 5, shift=1.0)), x, y))
    yield "laplace", pe.members[0].to_laplace().log_marginal_likelihood()
    yield "calibrated", summary(pe.calibrate(rows(task, 80, 6, shift=1.0)), x)


@case("classification", "binary", "multilabel")
def adapt_shares(task):
    pe, (x, y) = calibrated(task)
    skewed = x[(y.view(len(y), -1)[:, 0] == 0) | (torch.rand(len(y)) < 0.4)]
    yield "estimated", summary(pe.adapt_shares(skewed), x)
    yield "given", dict(uses(pe.adapt_shares(shares=[0.2, 0.7, 0.1][: len(pe.class_shares)]), x, y))
    yield "foreign", or_refusal(lambda: repr(pe.adapt_shares(6 * x)))


@case(*OUTPUTS)
def monitor(task):
    pe, (x, y) = calibrated(task)
    first, second, out = Monitor(pe), Monitor(pe), pe.predict(x)
    yield "ordinary", (first.update(out), first.update_labels(out, y), watched(first))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    third, narrow = pickle.loads(pickle.dumps(first)), Monitor(pe, false_alarm=0.1, watch=["novelty"])
    x, y = rows(task, 300, 3, shift=2.0)
    for name, each in {"first": first, "restored": second, "pickled": third, "narrow": narrow}.items():
        yield name, (each.update(x[:7]), each.update(x[7:]), each.update_labels(pe.predict(x), y), watched(each))


@case(*OUTPUTS)
def decisions(task):
    pe, (x, _) = calibrated(task)
    yield "explain", pe.explain(x[:5] + torch.tensor([0, 6, 0, 0]))
    yield "select", pe_wrap.select(pe, x, 12)
    for per_class in (False, True) if task != "regression" else ():
        rule = pe_wrap.abstention(pe, rows(task, 900, 3), max_error=0.25, per_class=per_class)
        yield f"rule.{per_class}", (rule, pickle.loads(pickle.dumps(rule))(pe.predict(x)))


@case(*OUTPUTS)
def evaluate(task):
    pe, test = calibrated(task)
    shifted = {shift: rows(task, 80, 3, shift) for shift in (0.5, 1.5)}
    yield from report(pe, test, ood={"far": 4 * test[0][:80]}, shifted=shifted).items()


@case("classification", "regression")
def export_pt2(task):
    train, val, (x, _) = splits(task)
    wrap(members(task)[:2], train, val).export("model.pt2", x[:4])
    yield "outputs", torch.export.load("model.pt2").module()(x)


@case()
def export_onnx():
    import onnxruntime

    train, val, (x, _) = splits("binary")
    wrap(members("binary")[0], train, val).export("model.onnx", x[:4])
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    yield "outputs", dict(zip(names, session.run(names, {"input": x.numpy()})))


@case("classification", "regression")
def training(task):
    train, val, (x, _) = splits(task)
    make_model = functools.partial(mlp, OUTPUTS[task])
    for name, count in (("trained", 2), ("resumed", 3)):
        pe = pe_wrap.train_auel(make_model, train, val, n_members=count, a=0.3, epochs=4, checkpoint_dir="run")
        yield name, (repr(pe), pe.predict(x))
    refined = pe_wrap.refine_members(pe, train, val, epochs=2, learning_rate=0.01)
    yield "refined", (repr(refined), refined.predict(x))


@case(*OUTPUTS)
def estimators(task):
    from pe_wrap.sklearn import EnsembleClassifier, EnsembleRegressor

    (x, y), (x_val, y_val), (x_test, y_test) = ((x.numpy(), y.numpy()) for x, y in splits(task))
    estimator = (EnsembleRegressor if task == "regression" else EnsembleClassifier)(wrap(members(task), task=task))
    if task == "classification":
        names = np.array(["c", "a", "b"])
        estimator, y, y_val, y_test = estimator.set_params(classes=names), names[y], names[y_val], names[y_test]
    estimator = pickle.loads(pickle.dumps(estimator.fit(x, y, X_val=x_val, y_val=y_val)))
    yield "predict", (estimator.predict(x_test), estimator.score(x_test, y_test), estimator.uncertainty(x_test))
    if task == "regression":
        yield "std", estimator.predict(x_test, return_std=True)
    else:
        yield "proba", (estimator.classes_, estimator.predict_proba(x_test))


# Recording and comparing


def flattened(name, value):
    """Yield `(name, leaf)`, where a leaf is an array of numbers or a text, so that a record names no class."""
    if isinstance(value, Prediction):
        value = {field: or_refusal(getattr, value, field) for field in FIELDS} | {"repr": repr(value)}
    elif isinstance(value, pd.DataFrame):
        value = {"index": repr(list(value.index))} | {column: value[column].to_numpy() for column in value}
    elif dataclasses.is_dataclass(value):
        value = {key: part for key, part in vars(value).items() if not key.startswith("_")}
    elif hasattr(value, "_asdict"):
        value = value._asdict()

    if isinstance(value, Mapping | list | tuple):
        if isinstance(value, Mapping) and "state" not in name.split("."):
            yield f"{name}.keys", repr(list(value))
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flattened(f"{name}.{key}", part)
    elif isinstance(value, torch.Tensor):
        yield name, value.detach().numpy().copy()
    elif isinstance(value, float | np.number | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
        yield name, np.array(value)
    else:
        yield name, value if isinstance(value, str | bytes) else repr(value)


def record(name):
    """Run a case in an empty folder, and return its values, its warnings and any exception."""
    found, before = {}, Path.cwd()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        os.chdir(folder)
        try:
            for key, value in CASES[name]():
                found.update(flattened(key, value))
        except Exception:
            found["exception"] = traceback.format_exc()
        os.chdir(before)
    # Other libraries warn once a process, so theirs would depend on the choice of cases.
    ours = [w for w in caught if (path := Path(w.filename).resolve()) == SCRIPT or path.is_relative_to(PACKAGE)]
    return found | {"warnings": "\n".join(f"{w.category.__name__}: {w.message}" for w in ours)}


def opened(values):
    """Read each stored state with the working tree, so that its migration is compared too."""
    from pe_wrap.io import storage

    found = {name: value for name, value in values.items() if not isinstance(value, bytes)}
    for name in values.keys() - found.keys():
        if tensors := safetensors.torch.load(values[name]):
            text = bytes(tensors.pop("description").tolist()).decode()
            tensors, text = storage.encode(storage.decode(tensors, text, name))
            found.update(flattened(name, [tensors, json.loads(text)]))
    return {name: value for name, value in found.items() if not name.endswith(".kinds")}


def difference(old, new, tolerance):
    """Return how two leaves differ, or None. A number may move by `tolerance` times (its size + the median size)."""
    if isinstance(old, str) or isinstance(new, str):
        old, new = str(old), str(new)
        lines = [(a, b) for a, b in zip([*old.splitlines(), ""], [*new.splitlines(), ""]) if a != b]
        return None if old == new else "\n      was {}\n      now {}".format(*(lines or [(old, new)])[0])
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return f"was {old.dtype}{list(old.shape)}, now {new.dtype}{list(new.shape)}"
    exact, old, new = old.dtype.kind != "f", old.astype(float).ravel(), new.astype(float).ravel()
    sizes = abs(old[np.isfinite(old)])
    allowed = tolerance * (np.median(sizes) if len(sizes) else 0) + tolerance / 100
    wrong = old != new if exact else ~np.isclose(new, old, tolerance, allowed, equal_nan=True)
    if not wrong.any():
        return None
    old, new = old[wrong], new[wrong]
    worst = np.nan_to_num(abs(new - old), nan=np.inf).argmax()
    gap = abs(new[worst] - old[worst])
    return f"{wrong.sum()} of {wrong.size} differ, by up to {gap:.3g} (was {old[worst]:.7g}, now {new[worst]:.7g})"


def differences(old, new, tolerance):
    if "exception" in old or "exception" in new:
        for side, values in (("the base", old), ("the working tree", new)):
            if "exception" in values:
                yield f"exception in {side}\n{values['exception']}"
        old = {name: value for name, value in old.items() if name in new and name not in ("exception", "warnings")}
        new = {name: new[name] for name in old}
    for name in old | new:
        if name not in old or name not in new:
            yield f"{name}: {'gone' if name in old else 'new'}"
        elif found := difference(old[name], new[name], tolerance):
            yield f"{name}: {found}"


def base_records(base, names):
    """Return the folder with a commit's records, after making those that are missing."""
    git = functools.partial(subprocess.check_output, cwd=ROOT)
    commit = git(["git", "rev-parse", "--verify", f"{base}^{{commit}}"], text=True).strip()
    tree = ROOT / "build" / "compare" / commit
    key = hashlib.sha256(SCRIPT.read_bytes() + f"{torch.__version__} {np.__version__}".encode()).hexdigest()
    folder = tree / f"records-{key[:12]}"
    if missing := [name for name in names if not (folder / name).exists()]:
        print(f"Recording {len(missing)} cases at {commit[:7]}", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], input=git(["git", "archive", commit, "pe_wrap"]), cwd=tree, check=True)
        command = [sys.executable, SCRIPT, commit, *missing, "--record", folder]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tree)}, check=True)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", help="the commit to compare with")
    parser.add_argument("cases", nargs="*", help="parts of the names of cases")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="relative; 0 asks for equal bits")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.record:
        assert PACKAGE.parent == args.record.parent.resolve(), f"Imported {PACKAGE}, which is not the base."
        for name in args.cases:
            (args.record / "partial").write_bytes(pickle.dumps(record(name)))
            (args.record / "partial").replace(args.record / name)
        return 0

    names = [name for name in CASES if not args.cases or any(part in name for part in args.cases)]
    if not names:
        parser.error(f"no case matches. The cases are {', '.join(CASES)}")
    folder, values, failed = base_records(args.base, names), 0, []
    print(f"Comparing {PACKAGE} with {args.base}", flush=True)
    for name in names:
        old = opened(pickle.loads((folder / name).read_bytes()))
        values += len(old)
        if found := list(differences(old, opened(record(name)), args.tolerance)):
            failed.append(name)
            print(*(f"{name}: {line}" for line in found), sep="\n", flush=True)
    print(f"{len(failed)} of {len(names)} cases differ ({values:,} values compared).", *failed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
