"""Pickles of release 0.1, which name its internal classes. They are read as plain attributes, into format version 1."""

import json
import math
from typing import Any

import torch


def repack(engine: Any) -> dict[str, Any]:
    """Turn the `_engine` of such a pickle into what `pickles.pack` returns."""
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
