"""The chain that brings a stored state of any earlier version to the current one. Every step is frozen."""

import json
import math
from typing import Any

import torch
from torch import Tensor

from .format_4 import to_records

Stored = tuple[dict[str, Tensor], dict[str, Any]]


def migrated(tensors: dict[str, Tensor], description: dict[str, Any]) -> Stored:
    """Apply every step from the description's version on."""
    for version in range(description["format_version"], max(_STEPS) + 1):
        tensors, description = _STEPS[version](tensors, description)
    return tensors, description


def take_packed(attributes: dict[str, Any]) -> dict[str, Any]:
    """Take the ensemble out of an unpickled object's attributes."""
    return attributes.pop("_packed") if "_packed" in attributes else _repacked(attributes.pop("_engine"))


def _from_1(tensors: dict[str, Tensor], old: dict[str, Any]) -> Stored:
    """Version 1 had one source and one layer a member, a bare noise level, one scaling and two signals."""
    tensors = {
        f"{name}.level" if name.endswith("noise") else name.replace(".clusters.", ".signals.distance."): tensor
        for name, tensor in tensors.items()
    }
    members = [{"source": index, "novelty_layers": None} | member for index, member in enumerate(old["members"])]
    for index, member in enumerate(members if old["task"] else ()):
        member |= {"width": len(tensors[f"members.{index}.signals.distance.whitening"]), "signals": ["distance"]}
        member |= {"layers": [], "taps": [], "padding": None, "slot": None}
        head = member["head"] = member["head"] | {"arranged": [], "sequence_first": False}
        part = {"weight": head["layer"][0], "bias": head["layer"][1], "kind": "", "side": 1, "order": 0, "calls": 1}
        member["parts"] = [part | {"shape": [], "marks": [], "units": head["units"], "columns": None, "slice": 0}]
    noise = {"power": 0.0, "tails": 0} if old["task"] == "regression" else None
    fit = {name: old[name] for name in ("task", "double", "inputs")} | {
        "ndim": None,
        "cross_fitted": False,
        "noise": noise,
    }
    if calibration := old["calibration"]:
        scaling = {name: calibration[name] for name in ("spread", "temperature")}
        calibration |= {"scaling": scaling, "wide": scaling, "noise": noise, "plain_noise": noise, "labelled": True}
        calibration |= {"class_bias": False, "learnt_weights": {}, "length_slope": None, "plain_temperature": None}
        calibration["signals"] = {"epistemic": 1.0, "distance": 2.0}
    return tensors, {
        "options": old["options"] | {"member_axis": None, "ignore_index": -100, "backbone": False},
        "columns": {"inputs": [], "targets": []},
        "tensors": [],
        "members": members,
        "fit": old["task"] and fit,
        "calibration": calibration,
    }


def _from_2(tensors: dict[str, Tensor], old: dict[str, Any]) -> Stored:
    """Version 2 knew of the inputs only their number and, if the first was an array or a mapping, its axes."""
    if fit := old["fit"]:
        known = fit["ndim"] is not None
        row = [-1] * (fit["ndim"] - 1) if known else None
        fit["form"] = {"inputs": fit["inputs"], "depth": 0 if known else None, "row": row, "is_object": not known}
        fit["form"]["takes_lists"] = False
        fit |= {"traces": {}, "adaptation": None}
    if calibration := old["calibration"]:
        calibration |= {"rivals": None, "has_gaps": True, "reference": None}
    return tensors, old


def _from_3(tensors: dict[str, Tensor], old: dict[str, Any]) -> Stored:
    """Version 3 had no vocabularies, never shifted labels, and gave novelty's tails no weights of their own."""
    old["columns"]["shifts"] = False if old["calibration"] and old["calibration"]["labelled"] else None
    if old["fit"]:
        old["fit"]["vocabulary"] = False
    if calibration := old["calibration"]:
        calibration["early_exit"] = None
        calibration["tails"] = dict.fromkeys(calibration["signals"], 0.0)
        if (slope := calibration["length_slope"]) is not None:  # It ranked an example by its peaks alone.
            weights = torch.tensor(list(calibration["signals"].values())[1:], dtype=torch.float64)
            tensors["calibration.novelty.examples.weights"] = weights / weights.sum()
            tensors["calibration.novelty.examples.peak"] = weights.new_tensor([[0, slope, 0, 0]])
    return tensors, old


def _from_4(tensors: dict[str, Tensor], old: dict[str, Any]) -> Stored:
    """Version 4 had a schema of its own, where later ones follow the records."""
    return tensors, {"state": to_records(tensors, old)}


_STEPS = {1: _from_1, 2: _from_2, 3: _from_3, 4: _from_4}


def _repacked(engine: Any) -> dict[str, Any]:
    """Turn the `_engine` of a pickle of release 0.1, whose classes are read as plain attributes, into format 1."""
    fit, calibration = engine.fit, engine.calibration
    tensors, members = {"mixture_weights": engine.weights}, []
    for index, own in enumerate(engine.own):
        named = {f"prior_mean.{k}": part for k, part in enumerate(own.prior_mean)}
        saved, prior = {"named_head": own.head, "tuned": own.prior_precision is None}, own.prior_precision or math.nan
        if fit is not None:
            member, tensors["noise"] = fit.members[index], fit.noise
            named |= _named("curvature", member.curvature) | _named("clusters", member.clusters)
            named["points"], prior = member.points, member.prior_precision
            saved |= {name: getattr(member, name) for name in ("digest", "rows", "loss")}
            saved |= {"head": vars(member.head), "kinds": engine.sentinels[index]._kinds}
        named["prior_precision"] = torch.tensor(prior, dtype=torch.float64)
        tensors |= {f"members.{index}.{name}": tensor for name, tensor in named.items()}
        members.append(saved)
    if calibration is not None:
        tensors |= {f"calibration.{name}": getattr(calibration, name) for name in ("noise", "plain_noise")}
        tensors |= _named("calibration.novelty", calibration.novelty)
        calibration = {n: getattr(calibration, n) for n in ("prior_factor", "spread", "temperature", "nll_slack")}
    description = {"format_version": 1, "options": vars(engine.shared), "members": members, "calibration": calibration}
    description |= {name: getattr(fit, name, None) for name in ("task", "double", "inputs")}
    return {
        "models": [backbone.given for backbone in engine.backbones],
        "unpack": engine.unpack,
        "backbone": None,
        "collate_fn": None,
        "progress": engine.progress,
        "tensors": tensors,
        "description": json.dumps(description),
    }


def _named(prefix: str, record: Any) -> dict[str, Any]:
    return {f"{prefix}.{name}": tensor for name, tensor in vars(record).items()}
