"""Exported graphs, run in a process that never imports pe_wrap, and `torch.compile`."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from torch import nn

from pe_wrap import ProbabilisticEnsemble
from pe_wrap.base import internals
from pe_wrap.data.calls import Call
from pe_wrap.export import graph as export
from pe_wrap.export import sizes

from .oracle import assert_close
from .problems import STRUCTURES, TASKS, Net, Tailed, bert, mlp, problem, rows
from .processes import exit_codes

wrap = ProbabilisticEnsemble.from_models

RUNNER = """
import sys, numpy, onnxruntime, torch
for path, batches in torch.load(sys.argv[1]).items():
    run = torch.export.load(path).module() if path.endswith(".pt2") else onnxruntime.InferenceSession(path)
    for number, batch in enumerate(batches):
        if path.endswith(".pt2"):
            with torch.no_grad():
                out = run(**batch) if isinstance(batch, dict) else run(batch)
        else:
            feed = {name: x.numpy() for name, x in (batch if isinstance(batch, dict) else {"input": batch}).items()}
            out = dict(zip([node.name for node in run.get_outputs()], run.run(None, feed)))
        numpy.savez(f"{path}.{number}.npz", **out)
assert "pe_wrap" not in sys.modules
"""


def tabular(task, structure, members=1):
    case = problem(task)
    pe, x = wrap(case.models[:members], case.train, case.val, structure=structure), case.test[0]
    return pe, x[:1], [x[:1], x[1:3], 2 * x[:300]]


def tokens(count, length):
    ids = torch.randint(1, 12, (count, length))
    ids[0, -1] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def text(model, per_token=False):
    def labelled(count):
        return [tokens(count, 6) | {"labels": torch.randint(3, (count, 6) if per_token else (count,))}]

    return wrap(model, labelled(60), labelled(40)), labelled(3)[0], [tokens(1, 4), tokens(5, 11)]


def with_steps():
    models = [Tailed(lambda z, h: (z / 2 + h[:, :3]).softmax(1)), nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), mlp())]
    x, y = rows("classification", 100, 0)
    return wrap(models, (x, y)), x[:4], [x[:1], x]


def with_variance():
    x, y = rows("regression", 100, 0)
    return wrap(mlp(4), (x[:60], y[:60]), (x[60:], y[60:]), variance="log_var"), x[:4], [x[:1], x]


def pixels():
    """Three kinds of head on a shared backbone: with a window, transposed, and upsampled."""
    backbone = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh())
    heads = [
        nn.Conv2d(4, 3, 3, padding=1),
        nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(4, 3, 4, 2, 1)),
        nn.Sequential(
            nn.Conv2d(4, 4, 2, 2), nn.Tanh(), nn.Conv2d(4, 3, 1), nn.Upsample(scale_factor=2, mode="bilinear")
        ),
    ]
    x, y = torch.randn(12, 2, 6, 6), torch.randint(3, (12, 6, 6))
    return wrap(heads, (x[:6], y[:6]), (x[6:], y[6:]), backbone=backbone), x[:2], [x[:1], torch.randn(3, 2, 8, 10)]


def new_heads(run, targets, **options):
    parts = {"w": nn.Parameter(torch.randn(2, 4, 3)), "b": nn.Parameter(torch.randn(2, 3)), "a": mlp(), "c": mlp()}
    x = torch.randn(80, 4)
    return wrap(Net(run, **parts), (x[:40], targets[:40]), (x[40:], targets[40:]), **options), x[:2], [x[:1], x]


def forecast(s, x):
    return torch.cat([x @ s.w[0], x @ s.w[1]], 1)


def added_and_plain(s, x):
    """Two members, of which the first adds a cosine head to a linear one."""
    return torch.stack([nn.functional.normalize(x) @ nn.functional.normalize(s.w[0], dim=0) + s.a(x), s.c(x)])


LABELS = torch.arange(80) % 3


def many_classes():
    x, y = torch.randn(900, 4), torch.randint(400, (900,))
    return wrap(mlp(400), (x[:600], y[:600]), (x[600:], y[600:])), x[:2], [x[:1], x[:9]]


# An export takes seconds, so each case covers a kind of head together with a task and a structure.
CASES = {
    "binary": lambda: tabular("binary", "full"),
    "multilabel": lambda: tabular("multilabel", "full", members=2),
    "sequences": lambda: text(bert(transformers.BertForSequenceClassification)),
    "tokens": lambda: text(bert(transformers.BertForTokenClassification), per_token=True),
    "steps": with_steps,
    "variance": with_variance,
    "pixels": pixels,
    "batched": lambda: new_heads(lambda s, x: (x @ s.w).transpose(0, 1) + s.b, LABELS, member_axis=1, structure="full"),
    "stacked": lambda: new_heads(added_and_plain, LABELS, member_axis=0),
    "joined": lambda: new_heads(forecast, 9 * torch.randn(80, 6), structure="diag"),
    "arranged": lambda: new_heads(
        lambda s, x: (x @ s.w.transpose(0, 1).flatten(1)).view(-1, 2, 3), 9 * torch.randn(80, 2, 3), structure="full"
    ),
    "classes": many_classes,
}
# ONNX is converted from the very program that a .pt2 file stores, so fewer cases repeat the trace to store it.
FILES = [f"{name}.onnx" for name in CASES] + [f"{name}.pt2" for name in ("tokens", "steps", "variance", "pixels")]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Export every case, and run them all in one other process, since starting it takes longest."""
    folder, jobs, cases = tmp_path_factory.mktemp("exported"), {}, {}
    for name, build in CASES.items():
        torch.manual_seed(0)
        cases[name] = build()
    for file in FILES:
        pe, example, jobs[str(folder / file)] = cases[Path(file).stem]
        pe.export(folder / file, example)
    torch.save(jobs, folder / "jobs")
    subprocess.run([sys.executable, "-c", RUNNER, folder / "jobs"], check=True)
    return folder, cases


@pytest.mark.parametrize("file", FILES)
def test_the_graph_matches_predict(exported, file):
    (folder, cases), name = exported, Path(file).stem
    pe, _, batches = cases[name]
    fields = {"total", "aleatoric", "epistemic"} | (
        {"mean"} if "task='regression'" in repr(pe) else {"probs", "labels"}
    )
    for number, batch in enumerate(batches):
        found, expected = np.load(folder / f"{file}.{number}.npz"), pe.predict(batch)
        fields |= set() if name == "steps" else {"novelty", "novelty_score"}
        assert set(found) == fields | ({"example_novelty"} if name == "tokens" else set())
        for field, value in found.items():
            np.testing.assert_allclose(
                value, getattr(expected, field), rtol=1e-4, atol=1e-4, err_msg=field, strict=True
            )


@pytest.mark.parametrize("name", ["stacked", "batched", "binary", "multilabel", "arranged"])
def test_probabilities_that_underflow_stay_finite_in_onnx(exported, name):
    session = onnxruntime.InferenceSession(exported[0] / f"{name}.onnx")
    assert all(np.isfinite(value).all() for value in session.run(None, {"input": 1e4 * np.eye(4, dtype=np.float32)}))


def test_no_path_of_the_builder_is_in_a_file(exported):
    for suffix in (".onnx", ".pt2"):
        content = (exported[0] / f"tokens{suffix}").read_bytes()
        assert not any(
            str(Path(module.__file__).parent).encode() in content for module in (export, torch, transformers)
        )


@pytest.mark.parametrize("name", ["pixels", "batched", "stacked", "joined", "arranged"])
def test_every_kind_of_head_saves_and_loads(exported, name, tmp_path):
    pe, _, (_, x) = exported[1][name]
    pe.save(tmp_path / "file")
    models = dict.fromkeys(member.model for member in pe.members)
    loaded = ProbabilisticEnsemble.load(tmp_path / "file", list(models), backbone=pe._parts[0].backbone)
    assert torch.equal(loaded.predict(x).novelty_score, pe.predict(x).novelty_score)


def test_export_leaves_the_models_as_found(exported):
    pe, example, _ = exported[1]["steps"]
    assert all(module.training for member in pe.members for module in member.model.modules())
    assert pe.predict(example).probs.isfinite().all()


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_member_that_cannot_be_exported_is_named(suffix, tmp_path):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.sum() > -1e9 else -x)

    x, y = rows("classification", 30, 0)
    path = tmp_path / f"model{suffix}"
    path.write_bytes(b"earlier")
    with pytest.raises(ValueError, match=r"Member 1 \(Branching\) cannot be exported"):
        wrap([mlp(), Branching(*mlp())], (x, y)).export(path, x)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_a_graph_that_differs_from_predict_is_not_written(tmp_path):
    class TwoFaced(nn.Sequential):
        def forward(self, x):
            return super().forward(-x if torch.compiler.is_exporting() else x)

    x, y = rows("classification", 30, 0)
    pe = wrap(TwoFaced(*mlp()), (x, y))
    with pytest.raises(ValueError, match="differs from predict"):
        pe.export(tmp_path / "model.pt2", x)
    with pytest.raises(ValueError, match=".onnx or .pt2"):
        pe.export(tmp_path / "model.pt", x)
    assert list(tmp_path.iterdir()) == []


def sequences(run, shape=(6, 4), **parts):
    """Wrap a model whose head reads `run(self, x)`."""
    x, y = torch.randn(40, *shape), torch.randint(3, (40,))
    return wrap(Net(lambda s, x: s.head(run(s, x)), head=mlp(), **parts), (x, y)), x[:4]


def accepted(pe, path, shapes):
    """Return the shapes that the file accepts, after checking its results on them."""
    served, found = export._loaded(path), []
    for shape in shapes:
        x = torch.randn(shape)
        try:
            probs = served(Call((x,), {}))["probs"]
        except (InvalidArgument, RuntimeError, AssertionError):
            continue
        assert_close(probs, pe.predict(x).probs, 1e-4)
        found.append(shape)
    return found


def limited(x):
    if x.shape[1] > 40:
        raise ValueError("Too long.")
    return x.mean(1)


LENGTHS = (1, 3, 6, 9, 30)


@pytest.mark.parametrize(
    ("suffix", "run", "lengths"),
    [
        pytest.param(".onnx", lambda x: (x[:, -20:] if x.shape[1] > 20 else x).mean(1), [6], id="long"),
        pytest.param(".onnx", lambda x: sum(x[:, i] for i in range(x.shape[1])), [6], id="loop"),
        pytest.param(".onnx", limited, LENGTHS, id="limit"),
        pytest.param(".pt2", lambda x: x.mean(1) + (1e-3 if x.shape[1] % 2 else 0), [6], id="odd"),
        pytest.param(".pt2", lambda x: x.mean(1) if x.shape[1] > 1 else 5 - x[:, 0], [6], id="one"),
    ],
)
def test_a_graph_is_right_at_every_length_that_it_accepts(suffix, run, lengths, tmp_path):
    pe, example = sequences(lambda _, x: run(x))
    pe.export(path := tmp_path / f"model{suffix}", example)
    assert accepted(pe, path, [(5, n, 4) for n in LENGTHS]) == [(5, n, 4) for n in lengths]


def test_a_branch_that_ties_two_axes_fixes_them(tmp_path):
    pe, example = sequences(lambda _, x: (x if x.shape[1] == x.shape[2] else -x).mean((1, 2)), shape=(5, 5, 4))
    pe.export(path := tmp_path / "model.onnx", example)
    assert accepted(pe, path, [(2, 5, 5, 4), (2, 5, 7, 4), (2, 7, 5, 4)]) == [(2, 5, 5, 4)]


def test_adaptive_pooling_keeps_the_length_that_its_windows_were_made_for(tmp_path):
    pe, example = sequences(lambda _, x: nn.functional.adaptive_avg_pool2d(x[:, None], 2).flatten(1), shape=(64, 4))
    pe.export(path := tmp_path / "model.onnx", example)
    assert accepted(pe, path, [(3, 64, 4), (3, 65, 4), (3, 64, 5)]) == [(3, 64, 4)]


def test_convolutions_that_leave_nothing_of_a_small_image_are_exported(tmp_path):
    blocks = (layer for width in (1, 2) for layer in (nn.Conv2d(width, 2, 5), nn.ReLU(), nn.MaxPool2d(2)))
    model, x = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32, 3)), torch.randn(60, 1, 28, 28)
    pe = ProbabilisticEnsemble.from_models(model, x[:30], x[30:], task="classification")
    pe.export(path := tmp_path / "model.onnx", x[:2])
    assert accepted(pe, path, [(5, 1, 28, 28), (5, 1, 8, 8)]) == [(5, 1, 28, 28)]


def test_a_branch_on_the_batch_size_is_never_served(tmp_path):
    pe, example = sequences(lambda _, x: x.mean(1) if x.shape[0] < 500 else x[:, 0])
    with pytest.raises(ValueError, match="another path for a batch of 500 rows"):
        pe.export(tmp_path / "model.onnx", example)
    assert list(tmp_path.iterdir()) == []
    pe.export(path := tmp_path / "model.pt2", example)
    assert accepted(pe, path, [(499, 7, 4), (500, 7, 4)]) == [(499, 7, 4)]


@pytest.mark.parametrize(("kind", "suffix"), [(nn.LSTM, ".onnx"), (nn.GRU, ".onnx"), (nn.LSTM, ".pt2")])
def test_a_recurrent_layer_takes_any_length(kind, suffix, tmp_path):
    pe, example = sequences(lambda s, x: s.rnn(x)[0].mean(1), rnn=kind(4, 4, batch_first=True))
    pe.export(path := tmp_path / f"model{suffix}", example)
    assert len(accepted(pe, path, [(5, n, 4) for n in LENGTHS])) == len(LENGTHS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "exporter",
    [torch.export.export, partial(torch.export.export, strict=True), torch.onnx.export, torch.jit.trace],
    ids=["plain", "strict", "onnx", "jit"],
)
def test_torchs_own_exporters_name_the_method(exporter):
    with pytest.raises(Exception, match=r'pe\.export\("model\.pt2", example\)'):
        exporter(problem().wrap().eval(), (torch.ones(2, 4),))


def test_another_thread_is_served_during_an_export():
    pe, x, found = problem().wrap(), torch.ones(2, 4), []

    def run(_, given):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(pe, x).result())
        return -given

    torch.export.export(Net(run), (torch.ones(2),))
    assert_close(found[0], pe(x))


def test_torch_still_says_which_file_asked_for_a_guard():
    shapes = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(
        Net(lambda _, x: -x if x.shape[0] > 8 else x), (torch.ones(4),), None, dynamic_shapes=shapes
    )
    (size,) = sizes.free_axes(program).values()
    assert internals.guards_of(size) == [(internals.symbol_of(size) <= 8, __file__)]


@pytest.mark.parametrize("room", [-1, 100], ids=["models", "posteriors"])
def test_a_graph_too_large_for_one_onnx_file_is_refused(tmp_path, monkeypatch, room):
    weights = sum(p.nbytes for model in problem().models for p in model.parameters())
    monkeypatch.setattr(export, "_ONNX_BYTES", weights + room)
    with pytest.raises(ValueError, match="^The graph would take.*Export to .pt2"):
        problem().wrap().export(tmp_path / "model.onnx", torch.ones(2, 4))


def test_a_process_killed_while_exporting_leaves_the_earlier_file(tmp_path):
    torch.save(wrap(mlp(), rows("classification", 30, 0)), tmp_path / "pe")
    (tmp_path / "model.pt2").write_bytes(b"earlier")
    code = (
        "import os, pathlib, signal, sys, torch\n"
        "def die(path, content):\n"
        "    path.write_text('half a file')\n"
        "    os.kill(os.getpid(), signal.SIGKILL)\n"
        "pathlib.Path.write_bytes = die\n"
        "torch.load(sys.argv[1], weights_only=False).export(sys.argv[2], torch.ones(2, 4))\n"
    )
    assert exit_codes(code, [tmp_path / "pe", tmp_path / "model.pt2"]) == [-signal.SIGKILL]
    assert (tmp_path / "model.pt2").read_bytes() == b"earlier"


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:The .grad attribute")
@pytest.mark.parametrize(("task", "structure"), list(zip(TASKS, [*STRUCTURES, "kron"])))
def test_compile(task, structure):
    torch.compiler.reset()
    case, graphs = problem(task), []
    pe = case.wrap(calibrated=True, structure=structure)
    compiled = torch.compile(pe, backend=lambda graph, _: graphs.append(graph) or graph)
    for size in (5, 9):
        x = case.test[0][:size].clone().requires_grad_()
        assert_close(compiled(x), pe(x))
        assert_close(*(torch.autograd.grad(model(x)[:, 0].sum(), x)[0] for model in (compiled, pe)))
    assert graphs
    case.models[0][2].weight.data += 1
    with pytest.raises(RuntimeError, match="has changed"):
        compiled(x)
