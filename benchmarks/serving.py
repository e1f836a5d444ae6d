"""The latency of the exported graph and of `predict`, beside the bare models in ONNX Runtime and in eager PyTorch."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from pe_wrap import ProbabilisticEnsemble

from .by_hand import PlainEnsemble
from .networks import DEVICE
from .reporting import side_by_side, table


def onnx_latency(
    name: str, pe: ProbabilisticEnsemble, plain: PlainEnsemble, x: Tensor, rounds: Mapping[int, int]
) -> None:
    """Print a row for each batch size in `rounds`, timed that many times."""
    with tempfile.TemporaryDirectory() as folder:
        paths, example = {kind: Path(folder, f"{kind}.onnx") for kind in ("plain", "ours")}, x[:8].to(DEVICE)
        pe.export(paths["ours"], example)
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        torch.onnx.export(plain.eval(), (example,), paths["plain"], dynamic_shapes=shapes, verbose=False)
        options = onnxruntime.SessionOptions()
        # An idle session's threads would otherwise spin, and slow the one being timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        sessions = {kind: onnxruntime.InferenceSession(path, options) for kind, path in paths.items()}
    rows = []
    for size, count in rounds.items():
        works = {kind: partial(s.run, None, {s.get_inputs()[0].name: x[:size].numpy()}) for kind, s in sessions.items()}
        batch = x[:size].to(DEVICE)
        times = side_by_side(works | {"eager": partial(plain.run, batch), "predict": partial(pe.predict, batch)}, count)
        rows.append([size, *(f"{1e3 * times[kind]:.2f}" for kind in ("eager", "predict", "plain", "ours"))])
    header = ["batch", "bare models, PyTorch", "`predict`", "bare models, ONNX", "exported ensemble, ONNX"]
    table(f"Serving {name}, in milliseconds", header, rows)
