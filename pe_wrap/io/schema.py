"""A fitted state as named tensors and a JSON description. docs/file-format.md is its reference.

Every stored name is spelt out here or in a `stored_` module,
so that renaming a field elsewhere cannot change the format.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base import checks
from ..data.arguments import InputSpec
from ..data.conversion import InputOptions
from ..data.overlap import RowSketch, Trace
from ..data.schema import Schema
from ..extract.fingerprint import Fingerprint
from ..extract.head import Head, Part
from ..extract.hooks import FeatureHook, Padding
from ..extract.operations import Layer
from ..extract.outputs import Slot
from ..novelty.clusters import Clusters
from ..novelty.distances import CappedClusters
from ..posterior import Curvature, VocabularyKron, structure_of
from ..predictive.gaussians import Component
from ..state import arguments
from ..state.records import Adaptation, Fit, MemberFit, MemberOptions, MemberState, State
from ..tasks import TASKS, VOCABULARY
from .fields import Reader, Tensors, fields, named, put
from .migrations import VERSION, migrated
from .stored_calibration import decode_calibration, decode_noise, encode_calibration, encode_noise

_OPTIONS = (
    "task",
    "variance",
    "structure",
    "backend",
    "draws_per_member",
    "seed",
    "batch_size",
    "member_axis",
    "ignore_index",
    "backbone",
)
_HEAD = ("path", "ndim", "axis", "outputs", "arranged", "scale", "link", "plain", "shifted", "sequence_first")
_LAYER = ("weight", "bias", "kind", "side", "order", "calls", "shape", "marks")
_PART = ("units", "columns", "slice")
_COLUMNS = ("inputs", "targets")
_FORM = ("inputs", "depth", "row", "is_object", "takes_lists")
_TRACE = ("bits", "highest", "repeating", "varied")
_ADAPTATION = ("rows", "error_before", "error_after")
_SLOT = ("axis", "number", "members")
# A letter is an axis: C outputs, D features, P = CD weights, G clusters, F features of all layers,
# E those of the earliest, and ? of any length.
_CURVATURES = {
    "kron": {"output_values": "C", "output_vectors": "CC", "input_values": "D", "input_vectors": "DD"},
    "vocabulary": {"output_values": "C", "input_values": "D", "input_vectors": "DD"},
    "full": {"values": "P", "vectors": "PP"},
    "diag": {"values": "CD"},
}
_SIGNALS = {
    "layers": {"whitening": "FF", "centres": "GF", "shares": "G"},
    "pattern": {"whitening": "FF", "centres": "GF", "shares": "G"},
    "early": {"whitening": "EE", "centres": "GE", "shares": "G"},
    "distance": {"whitening": "DD", "centres": "GD", "cap": ""},
}
_TAP = ("weight", "width", "batch_axis", "local", "varying")
_PADDING = ("input", "value", "of_outputs")


def encode(state: State) -> tuple[Tensors, str]:
    """Return a state's tensors and its description."""
    tensors: Tensors = {"mixture_weights": state.weights}
    fit, calibration = state.fit, state.calibration
    description = {
        "format_version": VERSION,
        "options": named(state.options, _OPTIONS),
        "columns": named(state.options.columns, (*_COLUMNS, "shifts")),
        "members": [_encode_member(tensors, f"members.{i}", member) for i, member in enumerate(state.members)],
        "fit": fit and _encode_fit(tensors, fit),
        "calibration": calibration and encode_calibration(tensors, calibration),
    }
    description["tensors"] = sorted(tensors)
    return {name: tensor.contiguous() for name, tensor in tensors.items()}, json.dumps(description)


def decode(tensors: Mapping[str, Tensor], text: str, origin: str) -> State:
    """Rebuild a state of any version, which messages say came from `origin`."""
    description = read_description(text, origin)
    try:
        with torch.inference_mode(False):
            return _decode(*migrated(dict(tensors), description))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"{origin} is damaged: {type(error).__name__}: {error}. Save it again.") from None


def read_description(text: str, origin: str) -> dict[str, Any]:
    """Parse a description, and refuse one from a newer release."""
    try:
        description = json.loads(text)
        version = int(description["format_version"])
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"{origin} is damaged: its description cannot be read.") from None
    checks.format_version(origin, version, VERSION)
    return description


def _encode_member(tensors: Tensors, prefix: str, member: MemberState) -> dict[str, Any]:
    options, fitted = member.options, member.learnt
    tensors |= {f"{prefix}.prior_mean.{k}": part for k, part in enumerate(options.prior_mean)}
    described: dict[str, Any] = {
        "source": member.source,
        "named_head": options.head,
        "tuned": options.prior_precision is None,
    }
    described["novelty_layers"] = options.novelty_layers
    prior = options.prior_precision if fitted is None else fitted.component.prior_precision
    tensors[f"{prefix}.prior_precision"] = torch.tensor(math.nan if prior is None else prior, dtype=torch.float64)
    if fitted is None:
        return described
    component, head = fitted.component, fitted.head
    put(tensors, f"{prefix}.curvature", component.curvature, _tensors_of(type(component.curvature)))
    for name, signal in component.signals.items():
        put(tensors, f"{prefix}.signals.{name}", signal, _SIGNALS[name])
    put(tensors, prefix, component, ("points", "roughness", "change"))
    put(tensors, f"{prefix}.head", head, ("stored",))
    return described | {
        "digest": fitted.fingerprint.digest,
        "rows": fitted.rows,
        "loss": fitted.loss,
        "width": component.width,
        "signals": list(component.signals),
        "layers": component.layers,
        "taps": [named(tap, _TAP) for tap in head.hooks],
        "padding": head.padding and named(head.padding, _PADDING),
        "parts": [named(part.layer, _LAYER) | named(part, _PART) for part in head.parts],
        "slot": head.slot and named(head.slot, _SLOT),
        "head": named(head, _HEAD) | {"feeding": [head.input_options.cast, head.input_options.clone]},
    }


def _tensors_of(structure: type[Curvature]) -> dict[str, str]:
    return _CURVATURES["vocabulary" if structure is VocabularyKron else structure.name]


def _encode_fit(tensors: Tensors, fit: Fit) -> dict[str, Any]:
    return {
        "task": fit.task.name,
        "vocabulary": fit.task.has_vocabulary,
        "double": fit.dtype == torch.float64,
        "form": named(fit.form, _FORM),
        "traces": {name: _encode_trace(getattr(fit, name)) for name in ("seen", "held_out", "adapted_on")},
        "adaptation": fit.adaptation and named(fit.adaptation, _ADAPTATION),
        "cross_fitted": fit.cross_fitted,
        "noise": encode_noise(tensors, "noise", fit.noise),
    }


def _encode_trace(rows: RowSketch | Trace) -> dict[str, Any]:
    return named(rows.trace() if isinstance(rows, RowSketch) else rows, _TRACE)


def _decode(tensors: Tensors, description: dict[str, Any]) -> State:
    if absent := set(description["tensors"]) - tensors.keys():
        raise ValueError(f"{min(absent)} is missing")
    options = arguments.shared_options(**{name: description["options"][name] for name in _OPTIONS})
    names = (tuple(map(tuple, description["columns"][name])) for name in _COLUMNS)
    options = replace(options, columns=Schema(*names)._replace(shifts=description["columns"]["shifts"]))  # type: ignore[arg-type]
    saved, read = description["members"], Reader(tensors, N=len(description["members"]))
    weights = read("mixture_weights", "N")
    if not math.isclose(weights.sum(), 1):
        raise ValueError("mixture_weights do not sum to 1")
    fit, calibration = description["fit"], description["calibration"]
    if fit is not None:
        task, outputs = VOCABULARY if fit["vocabulary"] else TASKS[fit["task"]], saved[0]["head"]["outputs"]
        read.sizes |= {"C": outputs, "G": task.groups(outputs), "J": task.drawn(outputs) if task.coupled else 1}
        dtype = torch.float64 if fit["double"] else torch.float32
        noise, form = decode_noise(read, "noise", fit["noise"]), InputSpec(**fields(fit["form"], _FORM))
        adaptation = fit["adaptation"] and Adaptation(**fields(fit["adaptation"], _ADAPTATION))
        traces = {name: Trace(**fields(own, _TRACE)) for name, own in fit["traces"].items()}
        fit = Fit(
            task=task,
            noise=noise,
            dtype=dtype,
            form=form,
            cross_fitted=fit["cross_fitted"],
            adaptation=adaptation,
            **traces,
        )
    members = []
    for index, (own, weight) in enumerate(zip(saved, weights.tolist(), strict=True)):
        prefix = f"members.{index}"
        prior = float(read(f"{prefix}.prior_precision", ""))
        anchor = [read(n, "?" * tensors[n].ndim) for n in sorted(tensors) if n.startswith(f"{prefix}.prior_mean.")]
        layers = own["novelty_layers"]
        given = MemberOptions(
            own["named_head"], None if own["tuned"] else prior, tuple(anchor), None if layers is None else tuple(layers)
        )
        fitted = fit and _decode_fitted(read, prefix, own, structure_of(options.structure, fit.task), prior)
        members.append(MemberState(own["source"], weight, given, fitted))
    return State(options, tuple(members), fit, calibration and decode_calibration(read, calibration))


def _decode_fitted(
    read: Reader, prefix: str, saved: dict[str, Any], structure: type[Curvature], prior: float
) -> MemberFit:
    read.sizes["D"] = saved["width"]
    head = Head(
        tuple(Part(Layer(**fields(part, _LAYER)), **fields(part, _PART)) for part in saved["parts"]),
        slot=saved["slot"] and Slot(**fields(saved["slot"], _SLOT)),
        input_options=InputOptions(*saved["head"]["feeding"]),
        hooks=tuple(FeatureHook(**fields(tap, _TAP)) for tap in saved["taps"]),
        padding=saved["padding"] and Padding(**fields(saved["padding"], _PADDING)),
        stored=read.optional(f"{prefix}.head.stored", "CD"),
        **fields(saved["head"], _HEAD),
    )
    layers = tuple(saved["layers"])
    if layers[:-1] != tuple(tap.size for tap in head.hooks):
        raise ValueError("the layers' widths are not those of the taps")
    if head.outputs != read.sizes["C"]:
        raise ValueError("the members' numbers of outputs differ")
    read.sizes |= {"P": head.outputs * saved["width"], "F": sum(layers), "E": sum(layers[:1])}
    read.sizes["R"] = saved["width"] + 1
    signals = {name: read.record(f"{prefix}.signals.{name}", _SIGNALS[name]) for name in saved["signals"]}
    component = Component(
        curvature=structure(**read.record(f"{prefix}.curvature", _tensors_of(structure))),
        prior_precision=prior,
        tuned=saved["tuned"],
        scale=head.scale_vector(),
        width=saved["width"],
        points=read(f"{prefix}.points", "JS"),
        signals={name: (CappedClusters if name == "distance" else Clusters)(**own) for name, own in signals.items()},
        layers=layers,
        roughness=read.optional(f"{prefix}.roughness", "RC"),
        change=read.optional(f"{prefix}.change", "CD"),
    )
    read.sizes["S"] = component.points.shape[1]
    return MemberFit(head, Fingerprint(saved["digest"], saved.get("kinds")), component, saved["rows"], saved["loss"])
