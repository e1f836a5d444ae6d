"""Five small CNNs on MNIST: the time of fitting and predicting, over that of the plain forward pass."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from pe_wrap import ProbabilisticEnsemble

from .by_hand import Batches, PlainEnsemble, fit_laplace, predict_laplace
from .datasets import Store
from .networks import DEVICE, SMALL, plain_members
from .reporting import seconds, side_by_side, table


def run(store: Store) -> None:
    data = store.images("mnist")
    models = plain_members(store.cache / "small" / "mnist", SMALL, *data.train, seed=0)
    plain, train, wrap = PlainEnsemble(models), Batches(*data.train), ProbabilisticEnsemble.from_models
    posteriors = fit_laplace(models, Batches(*(column[:2048] for column in data.train)))
    kron, full = (wrap(models, train, data.val, structure=structure) for structure in ("kron", "full"))

    fit = side_by_side(
        {"plain": partial(plain.run, data.train[0]), "ours": partial(wrap, models, train)}, 3, warm=False
    )
    by_hand = seconds(partial(fit_laplace, models, train))
    rows = [["fit, 54,000 rows", f"{fit['plain']:.2f} s", *(f"{t / fit['plain']:.2f}" for t in (fit["ours"], by_hand))]]
    for size, rounds in ((256, 100), (1, 1000)):
        x = data.test[0][:size].to(DEVICE)
        ours = side_by_side({"plain": partial(plain.run, x), "ours": partial(kron.predict, x)}, rounds)
        works = {kind: partial(predict_laplace, posteriors, x, kind) for kind in ("glm", "nn")}
        theirs = side_by_side({"plain": partial(plain.run, x), **works}, rounds // 10)
        ratios = ", ".join(f"{theirs[kind] / theirs['plain']:.1f} ({kind})" for kind in works)
        rows.append(
            [f"predict, batch {size}", f"{1e3 * ours['plain']:.2f} ms", f"{ours['ours'] / ours['plain']:.2f}", ratios]
        )
    x = data.test[0][:256].to(DEVICE)
    times = side_by_side({"plain": partial(plain.run, x), "ours": partial(full.predict, x)}, 100)
    rows.append(
        ["predict, batch 256, `full`", f"{1e3 * times['plain']:.2f} ms", f"{times['ours'] / times['plain']:.2f}", ""]
    )
    table("Five small CNNs, over the plain pass", ["", "plain pass", "pe_wrap", "laplace-torch by hand"], rows)

    one = models[:1]
    ours_full, their_full = (
        seconds(partial(wrap, one, train, structure="full")),
        seconds(partial(fit_laplace, one, train, "full")),
    )
    table(
        "Other costs",
        ["", "time"],
        [
            ["`full` fit of one member: pe_wrap, laplace-torch", f"{ours_full:.1f} s, {their_full:.1f} s"],
            ["`calibrate`, 6,000 rows", f"{seconds(partial(kron.calibrate, data.val)):.1f} s"],
            ["`import pe_wrap` after `import torch`", f"{_import_seconds():.2f} s"],
        ],
    )
    _onnx(kron, plain, data.test[0])


def _import_seconds() -> float:
    code = "import time, torch; start = time.perf_counter(); import pe_wrap; print(time.perf_counter() - start)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))


def _onnx(pe: ProbabilisticEnsemble, plain: PlainEnsemble, x: torch.Tensor) -> None:
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        paths, example = {name: Path(folder, f"{name}.onnx") for name in ("plain", "ours")}, x[:8].to(DEVICE)
        pe.export(paths["ours"], example)
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        torch.onnx.export(plain.eval(), (example,), paths["plain"], dynamic_shapes=shapes, verbose=False)
        options = onnxruntime.SessionOptions()
        # An idle session's threads would otherwise spin, and slow the one being timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        sessions = {name: onnxruntime.InferenceSession(path, options) for name, path in paths.items()}
    rows = []
    for size, rounds in ((256, 100), (1, 1000)):
        works = {name: partial(s.run, None, {s.get_inputs()[0].name: x[:size].numpy()}) for name, s in sessions.items()}
        times = side_by_side(works, rounds)
        rows.append([size, f"{1e3 * times['plain']:.2f} ms", f"{times['ours'] / times['plain']:.2f}"])
    table("ONNX Runtime", ["batch", "plain ensemble", "with uncertainty and novelty, over that"], rows)
