"""The six promises. The first, "right, or refused", also has test_models.py and test_random_models.py."""

import copy
import json
import pickle
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pe_wrap import ProbabilisticEnsemble

from .oracle import assert_close, jacobian
from .problems import Tailed, problem, rows


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def seeded():
    return torch.Generator().manual_seed(0)


def stateful():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 3))
    model(torch.randn(30, 4)).sum().backward()
    model[0].bias.requires_grad_(False)
    model[2].eval()
    return model


def snapshot(model):
    return {
        "state": {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        "modes": [module.training for module in model.modules()],
        "hooks": [(len(m._forward_hooks), len(m._forward_pre_hooks), len(m._backward_hooks)) for m in model.modules()],
        "grads": [(p.requires_grad, p.grad.tolist(), p.data_ptr()) for p in model.parameters()],
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
    }


def test_a_step_that_the_probe_cannot_see_is_caught_on_its_batch():
    model = Tailed(lambda z, h: z.relu() if len(z) == 7 else z)
    x, y = rows("classification", 40, 0)
    pe = ProbabilisticEnsemble.from_models(model, (x, y))
    with pytest.raises(ValueError, match=r"Member 0 .*on this batch the head 'head' .*relu.*Wrap the model"):
        pe.predict(x[:7])


@pytest.mark.parametrize("backend", ["closed_form", "backpack", "curvlinops"])
def test_models_and_random_state_are_left_as_found(backend):
    model, (x, y) = stateful(), rows("classification", 200, 0)
    before = snapshot(model)
    loader = DataLoader(TensorDataset(x[:100], y[:100]), batch_size=32, shuffle=True)
    pe = ProbabilisticEnsemble.from_models(model, loader, (x[100:], y[100:]), backend=backend)
    pe.predict(loader)
    pe(x.clone().requires_grad_()).sum().backward()
    pe.sample(x, 2, generator=torch.Generator())
    pe.members[0].to_laplace()
    pe.train().double().half().requires_grad_(False).zero_grad()
    assert snapshot(model) == before
    assert pe.members[0].model is model
    assert list(pe.parameters()) == []
    assert pe.predict(x).probs.dtype == torch.float32


def test_models_are_left_as_found_after_an_exception():
    model, (x, y) = stateful(), rows("classification", 100, 0)

    def failing():
        yield x, y
        random.random(), np.random.rand(), torch.rand(1)
        raise OSError("disk")

    before = snapshot(model)
    with pytest.raises(OSError, match="disk"):
        ProbabilisticEnsemble.from_models(model, failing())
    assert snapshot(model) == before


def test_a_member_in_train_mode_is_evaluated_as_in_eval_mode():
    model, data = stateful(), rows("classification", 100, 0)
    found, expected = (ProbabilisticEnsemble.from_models(m, data) for m in (model, copy.deepcopy(model).eval()))
    assert torch.equal(found.predict(data[0]).epistemic, expected.predict(data[0]).epistemic)


def test_import_is_light_and_a_fit_leaves_nothing_behind():
    done = python(
        "import logging, multiprocessing, sys, threading, warnings, torch, pe_wrap\n"
        "assert not {'laplace', 'sklearn', 'scipy', 'matplotlib', 'torch._dynamo'} & set(sys.modules)\n"
        "filters = list(warnings.filters)\n"
        "pe_wrap.ProbabilisticEnsemble.from_models(torch.nn.Linear(2, 3), (torch.randn(9, 2), torch.arange(9) % 3))\n"
        "assert 'laplace' in sys.modules and logging.root.handlers == [] and warnings.filters == filters\n"
        "multiprocessing.set_start_method('spawn')\n"
        "assert threading.active_count() == 1\n"
    )
    assert (done.stdout, done.stderr) == ("", "")


def fused_step(model):
    model(torch.randn(8, 4)).square().sum().backward()
    torch.optim.Adam(model[0].parameters(), fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m[4].weight.data[1, 5].add_(1e-6),
        lambda m: m[0].weight.data.mul_(1.01),
        lambda m: m(torch.randn(8, 4)),
        lambda m: setattr(m[0], "weight", nn.Parameter(torch.randn(8, 4))),
        lambda m: setattr(m[0].weight, "data", torch.randn(8, 4)),
        lambda m: m.__setitem__(4, nn.Linear(8, 5)),
        lambda m: m.__setitem__(2, nn.Tanh()),
        lambda m: m.half(),
        lambda m: fused_step(m.eval()),
    ],
    ids=["head", "data", "batch_norm", "parameter", "storage", "module", "activation", "half", "fused"],
)
def test_a_changed_member_is_noticed(change):
    models, data = [stateful(), stateful()], rows("classification", 50, 0)
    pe = ProbabilisticEnsemble.from_models(models, data)
    pe.predict(data[0])
    change(models[1])
    with pytest.raises(RuntimeError, match=r"Member 1 .* has changed.*fit again"):
        pe.predict(data[0])


def test_a_member_restored_or_rearranged_is_not_changed():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4, 3))
    x, y = torch.randn(30, 2, 3, 3), torch.arange(30) % 3
    pe, saved = ProbabilisticEnsemble.from_models(model, (x, y)), copy.deepcopy(model.state_dict())
    before = pe.predict(x).epistemic
    model[0].weight.data.zero_()
    model.load_state_dict(saved, assign=True)
    model.to(memory_format=torch.channels_last)
    assert_close(pe.predict(x).epistemic, before)


def test_data_is_read_once_and_each_model_runs_once_a_batch():
    case, seen = problem(), []
    for index, model in enumerate(case.models):
        model.register_forward_pre_hook(lambda _, args, index=index: seen.append((index, len(args[0]))))
    x, y = case.train
    pe = ProbabilisticEnsemble.from_models(case.models, zip(x.split(40), y.split(40)), iter([case.val]))
    probes, passes = seen[:-12], seen[-12:]
    assert passes == [(i, 40) for i in range(3)] * 3 + [(i, 1000) for i in range(3)]
    assert {size for _, size in probes} == {3}
    assert len(probes) <= 5 * len(case.models)
    for use in (pe.predict, pe, lambda x: pe.sample(x, 5000)):
        seen.clear()
        use(x)
        assert seen == [(i, 120) for i in range(3)]
    features = pe.features(x)
    seen.clear()
    out, log_probs, draws = pe.predict(features), pe(features), pe.sample(features, 3, generator=seeded())
    assert seen == []
    for name in ("probs", "epistemic", "aleatoric", "novelty_score"):
        assert_close(getattr(out, name), getattr(pe.predict(x), name))
    assert_close(log_probs, pe(x))
    assert_close(draws, pe.sample(x, 3, generator=seeded()))
    for model, phi in zip(case.models, features, strict=True):
        assert_close(phi, jacobian(model, "2", lambda m: m(x.double()))[1][:, 0, 0])


def test_threads_get_the_answers_of_one_thread():
    model, (x, y) = stateful(), rows("classification", 400, 0)
    pe = ProbabilisticEnsemble.from_models(model, (x[:200], y[:200]), (x[200:], y[200:]))
    batches = list(x.split(10))
    expected = [pe.predict(batch).novelty_score for batch in batches]
    barrier, before = threading.Barrier(4), snapshot(model)
    hook = model[0].register_forward_hook(lambda _, args, out: (barrier.wait(timeout=30), out)[1])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: pe.predict(batch).novelty_score, batches))
    hook.remove()
    assert all(map(torch.equal, found, expected))
    assert snapshot(model) == before


def test_a_failed_call_changes_nothing(tmp_path, monkeypatch):
    case = problem()
    pe, (x, y), path = case.wrap(calibrated=True), case.train, tmp_path / "pe.safetensors"
    pe.save(path)
    before, content = pe.predict(x).novelty_score, path.read_bytes()
    for call in (
        lambda: pe.fit([(x, y), (x * torch.nan, y)]),
        lambda: pe.fit((2 * x, y), (x[:3], y[:3])),
        lambda: pe.calibrate((case.val[0], case.val[1] + 7)),
    ):
        with pytest.raises(ValueError, match="_data"):
            call()
        assert torch.equal(pe.predict(x).novelty_score, before)

    def disk_full(tensors, path, metadata):
        path.write_bytes(b"half a file")
        raise OSError("No space left")

    monkeypatch.setattr("safetensors.torch.save_file", disk_full)
    with pytest.raises(OSError, match="No space"):
        pe.fit(case.train).save(path)
    assert path.read_bytes() == content
    assert list(tmp_path.iterdir()) == [path]


def test_files_are_plain_and_hold_no_cell_of_a_training_row(tmp_path):
    case, sizes = problem(), []
    for count in (100, 3000):
        path, (x, y) = tmp_path / f"{count}.safetensors", rows("classification", count, 7)
        ProbabilisticEnsemble.from_models(case.models, (x, y), case.val).save(path)
        with safe_open(path, "pt") as file:
            description = file.metadata()["pe_wrap"]
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        assert json.loads(description)["format_version"] == 5
        assert not torch.isin(x.double(), torch.cat([tensor.flatten() for tensor in tensors.values()])).any()
        assert not any(repr(cell) in description for cell in x[:100].flatten().tolist())
        sizes.append({name: tensor.shape for name, tensor in tensors.items() if name.startswith("members")})
    assert sizes[0] == sizes[1]


def test_forward_is_differentiable_in_its_input_alone():
    case = problem(double=True)
    for structure in ("kron", "full", "diag"):
        with torch.inference_mode():
            pe = case.wrap(calibrated=True, structure=structure)
            pe.predict(case.test[0][:2])
        assert torch.autograd.gradcheck(pe, case.test[0][:3].double().requires_grad_())
    assert all(p.grad is None for model in case.models for p in model.parameters())
    assert not pe(case.test[0]).requires_grad
    assert pe(nn.Parameter(case.test[0])).requires_grad


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pe: pickle.loads(pickle.dumps(pe))])
def test_copies_are_independent(clone):
    case = problem()
    pe, x = case.wrap(calibrated=True), case.test[0][:10]
    expected, twin = pe.predict(x).novelty_score, clone(pe)
    case.models[0][2].weight.data.zero_()
    assert torch.equal(twin.predict(x).novelty_score, expected)
    twin.members[1].model[0].weight.data.zero_()
    with pytest.raises(RuntimeError, match="Member 1"):
        twin.predict(x)


def test_state_dict_holds_the_fitted_state_alone():
    case = problem()
    pe, x = case.wrap(calibrated=True, structure="full"), case.test[0][:10]
    state = nn.Sequential(pe).state_dict()
    assert not any(name.endswith((".weight", ".bias")) for name in state)
    blank = nn.Sequential(ProbabilisticEnsemble.from_models(problem().models))
    assert blank.state_dict() == {}
    blank.load_state_dict(state)
    assert torch.equal(blank[0].predict(x).novelty, pe.predict(x).novelty)


def test_repr_shows_members_heads_and_state():
    case = problem()
    pe = ProbabilisticEnsemble.from_models(case.models)
    assert "unfitted" in repr(pe)
    assert "fitted, not calibrated" in repr(pe.fit(case.train))
    assert "(1): Member(Sequential, head='2' 9→3" in repr(pe)
    assert f"calibrated, spread={pe.calibrate(case.val).spread:.3g}" in repr(pe)


def test_progress_shows_on_request_and_not_in_a_pipe(capsys):
    case = problem()
    case.wrap()
    assert capsys.readouterr().err == ""
    case.wrap(progress=True)
    assert "train_data" in capsys.readouterr().err


def test_an_add_during_another_threads_calibrate_is_kept():
    case, reading, asked = problem(), threading.Event(), threading.Event()
    pe = ProbabilisticEnsemble.from_models(case.models[:2], case.train)

    def slow():
        reading.set()
        asked.wait(1)
        yield case.val

    with ThreadPoolExecutor(1) as pool:
        calibrating = pool.submit(pe.calibrate, slow())
        reading.wait(30)
        pe.add(case.models[2], case.train, case.val)
        asked.set()
        calibrating.result()
    assert torch.equal(pe(case.test[0]), case.wrap(calibrated=True)(case.test[0]))


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_a_member_of_weight_0_spoils_nothing(task):
    case = problem(task)
    pe, x = case.wrap(calibrated=True, mixture_weights=[1, 0, 1]), case.test[0][:5].clone().requires_grad_()
    before = pe.predict(x)
    case.models[1][1].register_forward_hook(lambda _, args, out: out * torch.nan)
    after = pe.predict(x)
    assert torch.equal(after.epistemic, before.epistemic)
    assert torch.equal(after.novelty, before.novelty)
    assert torch.autograd.grad(pe(x).sum(), x)[0].isfinite().all()
    assert task != "regression" or torch.equal(after.interval()[0], before.interval()[0])


def test_features_of_another_variance_are_refused():
    model, (x, y) = Tailed(lambda z, h: (z[:, :2], z[:, 2:].exp()), 4), rows("regression", 30, 0)
    first, *others = (ProbabilisticEnsemble.from_models(model, (x, y), variance=v) for v in ("var", "std", None))
    for other in others:
        with pytest.raises(ValueError, match="another variance="):
            other.predict(first.features(x))


def test_features_are_a_sequence_of_members():
    features = problem().wrap().features(torch.randn(5, 4))
    assert [own.shape for own in features[1:]] == [features[1].shape, features[2].shape]
    assert features[:1][0].equal(features[0])
