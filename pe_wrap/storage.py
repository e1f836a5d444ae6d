"""The saved form of an ensemble: named tensors and a JSON description. docs/file-format.md is its reference."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from . import arguments
from .capture.backbone import Backbone
from .capture.fingerprint import digest
from .capture.head import Head
from .capture.survey import Layer
from .data.conversion import Feeding
from .engine import Engine
from .files import replacing
from .posterior import STRUCTURES
from .predictive.clusters import Clusters
from .predictive.novelty import Novelty
from .state import Calibration, Fit, FittedMember, MemberOptions
from .tasks import TASKS

FORMAT_VERSION = 1
_CALIBRATION_NUMBERS = ("prior_factor", "spread", "temperature", "nll_slack")
_CALIBRATION_NOISES = ("noise", "plain_noise")


def encode(engine: Engine) -> tuple[dict[str, Tensor], str]:
    """Return a fitted ensemble's tensors and its description."""
    fit, calibration = engine.fitted, engine.calibration
    tensors = {"mixture_weights": engine.weights, "noise": fit.noise}
    members = []
    for index, (member, own) in enumerate(zip(fit.members, engine.own, strict=True)):
        prefix = f"members.{index}"
        tensors |= _named(f"{prefix}.curvature", member.curvature) | _named(f"{prefix}.clusters", member.clusters)
        tensors |= {f"{prefix}.prior_mean.{k}": part for k, part in enumerate(own.prior_mean)}
        tensors[f"{prefix}.points"] = member.points
        tensors[f"{prefix}.prior_precision"] = torch.tensor(member.prior_precision, dtype=torch.float64)
        described = {name: getattr(member, name) for name in ("digest", "tuned", "rows", "loss")}
        members.append(described | {"head": asdict(member.head), "named_head": own.head})
    if calibration is not None:
        tensors |= {f"calibration.{name}": getattr(calibration, name) for name in _CALIBRATION_NOISES}
        tensors |= _named("calibration.novelty", calibration.novelty)
    description = {
        "format_version": FORMAT_VERSION,
        "options": asdict(engine.shared),
        "task": fit.task,
        "double": fit.double,
        "inputs": fit.inputs,
        "members": members,
        "calibration": calibration and {name: getattr(calibration, name) for name in _CALIBRATION_NUMBERS},
    }
    return {name: tensor.contiguous() for name, tensor in tensors.items()}, json.dumps(description)


def decode(tensors: Mapping[str, Tensor], text: str, blank: Engine, source: str) -> Engine:
    """Rebuild an ensemble around the models of `blank`, after checking that they are the ones that were fitted."""
    description = _description(text, source)
    models = [backbone.given for backbone in blank.backbones]
    try:
        _check_models([member["digest"] for member in description["members"]], blank.backbones, source)
        with torch.inference_mode(False):
            return _build(_Tensors(tensors), description, models, blank)
    except (LookupError, TypeError, AttributeError, _Malformed) as error:
        raise ValueError(f"{source} is damaged: {type(error).__name__.strip('_')}: {error}. Save it again.") from None


def save(engine: Engine, path: str | os.PathLike[str]) -> None:
    """Write a safetensors file."""
    from safetensors.torch import save_file

    engine.check_digests()
    tensors, text = encode(engine)
    # safetensors refuses tensors that share memory, and a calibration may keep the fit's noise.
    tensors = {name: t.clone() if t.numel() < 2**16 else t for name, t in tensors.items()}
    with replacing(path) as temporary:
        save_file(tensors, temporary, {"pe_wrap": text, "sha256": _checksum(tensors, text)})


def load(path: str | os.PathLike[str], blank: Engine) -> Engine:
    """Read a file that `save` wrote."""
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "pe_wrap" not in metadata:
                raise ValueError(f"{path} is a safetensors file, but is damaged or was not saved by pe_wrap.")
            _description(metadata["pe_wrap"], str(path))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a pe_wrap file ({error}).") from None
    if metadata.get("sha256") != _checksum(tensors, metadata["pe_wrap"]):
        raise ValueError(f"{path} is damaged: its checksum does not match its contents. Save it again.")
    return decode(tensors, metadata["pe_wrap"], blank, str(path))


class _Malformed(Exception):
    """A tensor that cannot be what its name says."""


class _Tensors:
    """Hands out copies of the stored tensors after checking their shapes. None stands for any length."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.stored = tensors

    def __call__(self, name: str, shape: Sequence[int | None]) -> Tensor:
        tensor = self.stored[name]
        fits = tensor.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape, tensor.shape, strict=True))
        if not fits or tensor.dtype != torch.float64:
            raise _Malformed(
                f"{name} should be float64 of shape {tuple(shape)}, not {tensor.dtype} of {tuple(tensor.shape)}"
            )
        return tensor.detach().to("cpu", copy=True)

    def record(self, prefix: str, shapes: Mapping[str, Sequence[int | None]]) -> dict[str, Tensor]:
        return {name: self(f"{prefix}.{name}", shape) for name, shape in shapes.items()}


def _build(read: _Tensors, description: dict[str, Any], models: list[nn.Module], blank: Engine) -> Engine:
    shared, task = arguments.shared_options(**description["options"]), TASKS[description["task"]]
    backbones = tuple(Backbone(model, index, shared.variance) for index, model in enumerate(models))
    structure, own = STRUCTURES[shared.structure], []
    members: list[FittedMember] = []
    for index, (saved, backbone) in enumerate(zip(description["members"], backbones, strict=True)):
        prefix, head = f"members.{index}", _head(saved["head"])
        try:
            outputs, width = head.outputs, head.width(backbone.model)
        except KeyError:
            raise ValueError(
                f"{backbone.label} has no layer {head.layer.name!r}. Pass it as it was when fitted."
            ) from None
        groups = task.memberships(torch.zeros(outputs)).shape[-1]
        draws = members[0].points.shape[1] if members else None
        members.append(
            FittedMember(
                head=head,
                curvature=structure(**read.record(f"{prefix}.curvature", structure.shapes(outputs, width))),
                clusters=Clusters(**read.record(f"{prefix}.clusters", Clusters.shapes(groups, width))),
                points=read(f"{prefix}.points", (outputs if task.coupled else 1, draws)),
                prior_precision=float(read(f"{prefix}.prior_precision", ())),
                **{name: saved[name] for name in ("digest", "tuned", "rows", "loss")},
            )
        )
        anchor = sorted(name for name in read.stored if name.startswith(f"{prefix}.prior_mean."))
        given = None if saved["tuned"] else members[-1].prior_precision
        own.append(MemberOptions(saved["named_head"], given, tuple(read(n, read.stored[n].shape) for n in anchor)))
    fit, calibration = (
        Fit(task.name, tuple(members), read("noise", (outputs,)), description["double"], description["inputs"]),
        None,
    )
    if (numbers := description["calibration"]) is not None:
        novelty = Novelty(**read.record("calibration.novelty", {field.name: (2, None) for field in fields(Novelty)}))
        numbers |= read.record("calibration", dict.fromkeys(_CALIBRATION_NOISES, (outputs,)))
        calibration = Calibration(**numbers, novelty=novelty)
    weights = read("mixture_weights", (len(members),))
    if not math.isclose(weights.sum(), 1):
        raise _Malformed("mixture_weights do not sum to 1")
    return replace(blank, backbones=backbones, shared=shared, own=tuple(own), weights=weights).with_fit(
        fit, calibration
    )


def _description(text: str, source: str) -> dict[str, Any]:
    try:
        description = json.loads(text)
        version = int(description["format_version"])
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"{source} is damaged: its description cannot be read.") from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format version {version}, which is newer than this release reads ({FORMAT_VERSION}). "
            "Upgrade pe_wrap."
        )
    return description


def _check_models(saved: list[str], backbones: Sequence[Backbone], source: str) -> None:
    if len(saved) != len(backbones):
        raise ValueError(f"{source} was fitted for {len(saved)} models; got {len(backbones)}.")
    found = [digest(backbone.model) for backbone in backbones]
    if found != saved and sorted(found) == sorted(saved):
        order = [found.index(wanted) for wanted in saved]
        raise ValueError(f"{source} was fitted for these models in another order. Pass them in the order {order}.")
    for backbone, have, wanted in zip(backbones, found, saved, strict=True):
        if have != wanted:
            raise ValueError(
                f"{backbone.label} is not the model that {source} was fitted for: its weights differ. "
                "Load the same checkpoint, or fit again."
            )


def _head(saved: dict[str, Any]) -> Head:
    values: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()}
    return Head(Layer(*values.pop("layer")), feeding=Feeding(*values.pop("feeding")), **values)


def _named(prefix: str, record: Any) -> dict[str, Tensor]:
    return {f"{prefix}.{field.name}": getattr(record, field.name) for field in fields(record)}


def _checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    hasher = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        hasher.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
