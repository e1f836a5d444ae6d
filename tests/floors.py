"""A smoke test for `make floors`. With --pins it prints the lowest versions that the project declares."""

import sys
import tempfile
import tomllib
from pathlib import Path


def pins():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    return [
        need.split(",")[0].replace(">=", "==") for need in project["dependencies"] + extras["plot"] + extras["onnx"]
    ]


def smoke(folder):
    import torch
    from torch import nn

    from pe_wrap import Monitor, ProbabilisticEnsemble, abstention, evaluate, select, train_auel
    from pe_wrap.sklearn import EnsembleClassifier

    torch.manual_seed(0)
    x = torch.randn(1200, 4)
    for y, outputs in (((x[:, :3] + 0.2 * torch.randn(1200, 3)).argmax(1), 3), (x[:, 0] + torch.randn(1200), 1)):
        train, val, test = zip(x.split(400), y.split(400))

        def make(outputs=outputs):
            return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, outputs))

        pe = train_auel(make, train, val, n_members=2, epochs=100, learning_rate=0.02)
        models = [member.model for member in pe.members]
        pe.save(folder / "file")
        assert torch.equal(ProbabilisticEnsemble.load(folder / "file", models)(x), pe(x))
        for name in ("graph.onnx", "graph.pt2"):
            pe.export(folder / name, x[:4])
        evaluate(pe, test, ood={"far": x + 5}).save(folder / "report.html")
        assert Monitor(pe).update(x + 5).alarm
        assert len(select(pe, x, 5).unique()) == 5
        fitted = [ProbabilisticEnsemble.from_models(models, train, backend=b)(x) for b in ("backpack", "closed_form")]
        assert torch.allclose(*fitted, atol=1e-3)
        if outputs > 1:
            assert abstention(pe, test, max_error=0.1).coverage > 0.3
            assert EnsembleClassifier(pe).score(*(column.numpy() for column in test)) > 0.7


if __name__ == "__main__":
    if "--pins" in sys.argv:
        print(*pins())
    else:
        with tempfile.TemporaryDirectory() as folder:
            smoke(Path(folder))
        print("The floors hold.")
