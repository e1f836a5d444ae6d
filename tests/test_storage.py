"""Saved files: damaged ones, foreign ones, and writes that fail."""

import json
import signal
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from pe_wrap import ProbabilisticEnsemble
from pe_wrap.io import storage

from .problems import Tailed, mlp, problem, rows
from .processes import exit_codes

load = ProbabilisticEnsemble.load


@pytest.fixture
def saved(tmp_path):
    case = problem()
    case.wrap(calibrated=True).save(tmp_path / "pe.safetensors")
    return tmp_path / "pe.safetensors", case.models


def rewrite(path, change):
    """Edit a file and give it a valid checksum again."""
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["pe_wrap"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, description)
    text = json.dumps(description)
    save_file(tensors, path, {"pe_wrap": text, "sha256": storage.checksum(tensors, text)})


def test_a_file_cut_short_is_refused(saved):
    path, models = saved
    content = path.read_bytes()
    for length in (0, 4, 100, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            load(path, models)


def test_a_flipped_byte_is_refused(saved):
    path, models = saved
    content = path.read_bytes()
    for position in range(0, len(content), 29):
        path.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        with pytest.raises(ValueError, match="damaged|newer"):
            load(path, models)


def test_tensors_of_the_wrong_shape_or_missing_are_refused(saved):
    path, models = saved
    content = path.read_bytes()
    for name in load_file(path):
        for change in (lambda t, _, n=name: t.update({n: t[n][None]}), lambda t, _, n=name: t.pop(n)):
            path.write_bytes(content)
            rewrite(path, change)
            with pytest.raises(ValueError, match=f"damaged.*{name}"):
                load(path, models)


def test_a_newer_format_is_refused(saved):
    rewrite(saved[0], lambda _, description: description.update(format_version=99))
    with pytest.raises(ValueError, match="format version 99.*Upgrade"):
        load(*saved)


def test_foreign_files_are_refused(tmp_path):
    path, model = tmp_path / "file", mlp()
    with pytest.raises(FileNotFoundError):
        load(path, model)
    for write in (torch.save, save_file):
        write(model.state_dict(), path)
        with pytest.raises(ValueError, match="not (a|saved by) pe_wrap"):
            load(path, model)


def test_other_models_are_refused(saved):
    path, models = saved
    with pytest.raises(ValueError, match=r"another order.*\[2, 1, 0\]"):
        load(path, models[::-1])
    with pytest.raises(ValueError, match="for 3 models; got 2"):
        load(path, models[:2])
    models[1][0].weight.data[4, 3] += 1e-6
    with pytest.raises(ValueError, match=r"Member 1 .*its weights differ"):
        load(path, models)


def test_a_change_too_small_for_predict_to_notice_is_not_saved(tmp_path):
    case = problem()
    pe = case.wrap()
    case.models[1][0].weight.data[4, 3] += 1e-3
    with pytest.raises(RuntimeError, match="Member 1 .*has changed"):
        pe.save(tmp_path / "pe.safetensors")


def test_options_and_steps_after_the_head_survive(tmp_path):
    model = Tailed(lambda z, h: {"logits": (z * torch.tensor([1.0, 2, 3, 4]))[:, [3, 0, 1]].softmax(1)}, outputs=4)
    data = rows("classification", 50, 0)
    pe = ProbabilisticEnsemble.from_models(model, data, prior_mean=torch.nn.Linear(5, 4), structure="diag", seed=3)
    pe.save(tmp_path / "pe")
    loaded = load(tmp_path / "pe", model)
    assert torch.equal(loaded(data[0]), pe(data[0]))
    assert torch.equal(loaded.fit(data)(data[0]), pe(data[0]))


def test_loading_and_predicting_need_no_laplace_torch(saved, tmp_path):
    torch.save(saved[1], tmp_path / "models.pt")
    code = (
        "import sys, torch, pe_wrap\n"
        "models = torch.load(sys.argv[2], weights_only=False)\n"
        "pe_wrap.ProbabilisticEnsemble.load(sys.argv[1], models).predict(torch.ones(1, 4)).novelty\n"
        "assert not {'laplace', 'backpack', 'sklearn', 'scipy'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", code, saved[0], tmp_path / "models.pt"], check=True)


def test_a_process_killed_while_saving_leaves_the_earlier_file(saved, tmp_path):
    path, models = saved
    content = path.read_bytes()
    torch.save(models, tmp_path / "models.pt")
    code = (
        "import os, signal, sys, torch, safetensors.torch, pe_wrap\n"
        "pe = pe_wrap.ProbabilisticEnsemble.load(sys.argv[1], torch.load(sys.argv[2], weights_only=False))\n"
        "def die(tensors, path, metadata):\n"
        "    path.write_bytes(b'half a file')\n"
        "    os.kill(os.getpid(), signal.SIGKILL)\n"
        "safetensors.torch.save_file = die\n"
        "pe.save(sys.argv[1])\n"
    )
    assert exit_codes(code, [path, tmp_path / "models.pt"]) == [-signal.SIGKILL]
    assert path.read_bytes() == content


def test_a_state_that_claims_a_huge_size_is_refused_without_allocating(saved):
    def claim(_, description):
        for member in description["state"]["members"]:
            member["learnt"]["head"]["outputs"] = 10**10

    rewrite(saved[0], claim)
    with pytest.raises(ValueError, match="damaged.*10000000000"):
        load(*saved)


def test_tensors_that_share_memory_are_saved_at_any_size(tmp_path):
    model, x = torch.nn.Linear(1, 2**16), torch.randn(3, 1)
    pe = ProbabilisticEnsemble.from_models(
        model, (x, x > 0), task="multilabel", structure="diag", unpack=lambda b: (b[0], b[1].expand(-1, 2**16))
    )
    pe.save(tmp_path / "pe")
    assert torch.equal(load(tmp_path / "pe", model)(x), pe(x))


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
def test_a_full_disk_is_an_os_error(tmp_path):
    torch.save(ProbabilisticEnsemble.from_models(mlp(), rows("classification", 30, 0)), tmp_path / "pe")
    code = (
        "import os, pytest, resource, signal, sys, torch\n"
        "os.chdir(sys.argv[1])\n"
        "pe = torch.load('pe', weights_only=False)\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))\n"
        "pytest.raises(OSError, pe.save, 'pe.safetensors')\n"
        "for name in ('pe.pt2', 'pe.onnx'):\n"
        "    pytest.raises(OSError, pe.export, name, torch.ones(2, 4))\n"
    )
    assert exit_codes(code, [tmp_path]) == [0]
    assert [path.name for path in tmp_path.iterdir()] == ["pe"]
