"""Every code block of the README and the manual runs, and so do the example scripts."""

import contextlib
import copy
import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

ROOT = Path(__file__).parents[1]
FIRST = ROOT / "docs" / "index.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

plt.switch_backend("agg")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def recipe(name):
    """Return what the manual defines under this name, at the start of a block."""
    (code,) = (code for page in PAGES for _, code in blocks(page) if code.split("(")[0].endswith(f" {name}"))
    exec(code.split("\n\n\n")[0], names := {"torch": torch, "nn": torch.nn, "F": torch.nn.functional})
    return names[name]


def run(*command, **options):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | options.pop("env", {})
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_blocks(page, names):
    for language, code in blocks(page):
        assert language in ("python", "text")
        if language == "python":
            exec(compile(code, str(page), "exec"), names)


@pytest.fixture(scope="module")
def first_page(tmp_path_factory):
    """Return the names and the random state that the first page leaves, which every other page continues from."""
    names = {"__name__": "manual"}
    with contextlib.chdir(tmp_path_factory.mktemp("manual")):
        run_blocks(FIRST, names)
    del names["__builtins__"]
    return names, torch.get_rng_state()


@pytest.mark.filterwarnings("ignore:::torch", "ignore::FutureWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != FIRST], ids=lambda page: page.name)
def test_code_blocks_run(page, first_page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, random_state = first_page
    modules = {id(value): value for value in names.values() if inspect.ismodule(value)}
    torch.set_rng_state(random_state)
    run_blocks(page, copy.deepcopy(names, memo=modules))
    plt.close("all")


@pytest.mark.parametrize(("positives", "recall"), [(0, 1), (5, 1), (14, 14 / 15), (44, 41 / 45), (300, 271 / 301)])
def test_the_threshold_for_a_recall_keeps_it_for_a_class_of_any_size(positives, recall):
    """A new uniform score falls into each of the gaps between the known ones equally often."""
    threshold_for = recipe("threshold_for")
    thresholds = torch.stack([threshold_for(0.9, scores) for scores in torch.rand(2000, positives)])
    assert 1 - thresholds.mean() == pytest.approx(recall, abs=0.005)


def assert_same_figures(printed, shown):
    """Training differs a little between processors, so a figure may be off by 2 points, or by 0.01 or 3%."""
    number = r"\d+(?:\.\d+)?"
    assert re.sub(number, "#", printed).split() == re.sub(number, "#", shown).split()
    for found, (expected, percent) in zip(re.findall(number, printed), re.findall(f"({number})(%?)", shown)):
        limits = {"abs": 2} if percent else {"abs": 0.01, "rel": 0.03}
        assert float(found) == pytest.approx(float(expected), **limits), printed


def test_the_quick_start_runs_from_a_wheel_and_prints_what_the_readme_shows(tmp_path):
    shutil.copytree(ROOT / "pe_wrap", tmp_path / "source" / "pe_wrap")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tmp_path / "source")
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site" / "pe_wrap" / "py.typed").exists()
    script = (ROOT / "examples" / "quickstart.py").read_text() + "\nimport pe_wrap; print(pe_wrap.__file__)"
    printed, imported = run("-c", script, cwd=tmp_path / "site").rstrip().rsplit("\n", 1)
    assert str(tmp_path / "site") in imported
    (shown,) = (text for language, text in blocks(ROOT / "README.md") if language == "text")
    assert_same_figures(printed, shown)
    ordinary, slipped, adapted = ([*map(int, re.findall(r"(\d+)%", line))] for line in printed.splitlines()[1:4])
    (error, flagged, *flagged_by_peers), (_, false_flags, *_) = slipped, ordinary
    assert flagged > 1.5 * max(flagged_by_peers)
    assert false_flags < 8
    assert adapted[0] < error / 3


def test_the_pool_example_beats_a_uniform_vote_on_digits(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["agnostic_pool.py", "--splits", "1"])
    runpy.run_path(str(ROOT / "examples" / "agnostic_pool.py"), run_name="__main__")
    *_, digits = capsys.readouterr().out.splitlines()
    _, uniform, *agnostic = map(float, digits.split()[1:])
    assert max(agnostic) < uniform


def test_the_distributed_example_gives_every_rank_the_same_calibration():
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    local = ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    interface = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    printed = run(*launch, *local, ROOT / "examples" / "distributed.py", env=interface, timeout=300)
    first, second = re.findall(r"rank \d: (.*)", printed)
    assert first == second


@pytest.mark.hub
def test_the_pretrained_example_flags_a_recipe():
    assert float(re.search(r"novelty ([\d.]+)  Preheat", run(ROOT / "examples" / "pretrained.py"))[1]) > 0.9
