"""Five small CNNs on MNIST: the time of fitting and predicting, over that of the plain forward pass."""

from __future__ import annotations

import statistics
import subprocess
import sys
from functools import partial

from pe_wrap import ProbabilisticEnsemble

from .by_hand import Batches, PlainEnsemble, fit_beside_plain, fit_laplace, predict_laplace
from .datasets import Store
from .networks import DEVICE, SMALL, plain_members
from .reporting import seconds, side_by_side, table
from .serving import onnx_latency


def run(store: Store) -> None:
    data = store.images("mnist")
    models = plain_members(store.cache / "small" / "mnist", SMALL, *data.train, seed=0)
    plain, train, wrap = PlainEnsemble(models), Batches(*data.train), ProbabilisticEnsemble.from_models
    posteriors = fit_laplace(models, Batches(*(column[:2048] for column in data.train)))
    kron, full = (wrap(models, train, data.val, structure=structure) for structure in ("kron", "full"))

    fit, base = fit_beside_plain(partial(wrap, models), plain, train)
    by_hand = seconds(partial(fit_laplace, models, train))
    rows = [["fit, 54,000 rows", f"{base:.2f} s", f"{fit / base:.2f}", f"{by_hand / base:.1f}"]]
    for size, rounds in ((256, 300), (1, 2000)):
        x = data.test[0][:size].to(DEVICE)
        ours = side_by_side({"plain": partial(plain.run, x), "ours": partial(kron.predict, x)}, rounds)
        works = {kind: partial(predict_laplace, posteriors, x, kind) for kind in ("glm", "nn")}
        theirs = side_by_side({"plain": partial(plain.run, x), **works}, rounds // 10)
        ratios = ", ".join(f"{theirs[kind] / theirs['plain']:.1f} ({kind})" for kind in works)
        rows.append(
            [f"predict, batch {size}", f"{1e3 * ours['plain']:.2f} ms", f"{ours['ours'] / ours['plain']:.2f}", ratios]
        )
    x = data.test[0][:256].to(DEVICE)
    times = side_by_side({"plain": partial(plain.run, x), "ours": partial(full.predict, x)}, 300)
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
    onnx_latency("five small CNNs", kron, plain, data.test[0], {256: 500, 1: 5000})


def _import_seconds() -> float:
    code = "import time, torch; start = time.perf_counter(); import pe_wrap; print(time.perf_counter() - start)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))
