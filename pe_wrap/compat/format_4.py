"""Turns a description of format version 4 into one of version 5. Tensors keep their names, and a few are added.

Version 4 also held what earlier ones lacked as absent. That is filled in here, so that no other code need know of it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .distance import CappedDensity
from .traces import Trace

Plain = dict[str, Any]

_LAYER = ("weight", "bias", "kind", "side", "order", "calls", "shape", "marks")
_HEAD = ("path", "ndim", "axis", "outputs", "arranged", "scale", "link", "plain", "shifted", "sequence_first")
_USES = {"seen": "train", "held_out": "calibrate", "adapted_on": "adapt"}
_CROSS_FIT = "fit the posteriors"
_LEVELS = (0.0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 1.0)
_SCALED, _PLAIN = "temperature-scaled", "plain ensemble"


class _Names:
    """The stored tensors under a prefix."""

    def __init__(self, tensors: dict[str, Tensor], prefix: str) -> None:
        self._tensors, self.prefix = tensors, prefix

    def __truediv__(self, name: str) -> "_Names":
        return _Names(self._tensors, f"{self.prefix}.{name}")

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[(self / name).prefix]

    def optional(self, name: str) -> str | None:
        """Return a tensor's whole name, if it is there."""
        return (self / name).prefix if (self / name).prefix in self._tensors else None

    def all(self) -> Plain:
        """Return the whole name of each, by the rest of it."""
        start = f"{self.prefix}."
        return {name.removeprefix(start): name for name in sorted(self._tensors) if name.startswith(start)}

    def add(self, name: str, tensor: Tensor) -> str:
        """Store a tensor, and return its whole name."""
        self._tensors[(self / name).prefix] = tensor
        return (self / name).prefix


def to_records(tensors: dict[str, Tensor], old: Plain) -> Plain:
    """Return the description of the state."""
    if absent := set(old["tensors"]) - tensors.keys():
        raise ValueError(f"{min(absent)} is missing")
    fit, calibration, weights = old["fit"], old["calibration"], tensors["mixture_weights"]
    structure = "VocabularyKron" if fit and fit["vocabulary"] else old["options"]["structure"].capitalize()
    members = [
        _member(_Names(tensors, f"members.{index}"), own, weight, fit and structure)
        for index, (own, weight) in enumerate(zip(old["members"], weights.tolist(), strict=True))
    ]
    names, sections = _Names(tensors, "calibration"), []
    if fit and fit["adaptation"]:
        sections.append({"type": "Adaptation"} | fit["adaptation"])
    if calibration:
        shaped = fit["cross_fitted"] or not weights.allclose(weights[:1])
        sections += [
            names.optional("classes.rows") and _class_priors(names / "classes"),
            calibration["labelled"] and _baselines(names, calibration),
            calibration["early_exit"] and _early_exit(_Names(tensors, "early_exit"), calibration["early_exit"], names),
            _reference(names, calibration, shaped),
        ]
    return {
        "options": old["options"] | {"columns": old["columns"]},
        "members": members,
        "fit": fit and _fit(_Names(tensors, "noise"), fit),
        "calibration": calibration and _calibration(names, calibration),
        "sections": list(filter(None, sections)),
    }


def _fit(noise: _Names, old: Plain) -> Plain:
    return {
        "likelihood": {"type": "Vocabulary" if old["vocabulary"] else old["task"].capitalize()},
        "noise": _noise(noise, old["noise"]),
        "dtype": "float64" if old["double"] else "float32",
        "form": old["form"],
        "cross_fitted": old["cross_fitted"],
        "spread": 1.0,
        "as_asked": True,
        "rows_used": {
            (_CROSS_FIT if name == "seen" and old["cross_fitted"] else _USES[name]): [{"type": Trace.__name__} | trace]
            for name, trace in old["traces"].items()
            if trace["highest"] > -(2**63)
        },
    }


def _member(names: _Names, old: Plain, weight: float, structure: str | None) -> Plain:
    prior = float(names["prior_precision"])
    options = {
        "head": old["named_head"],
        "prior_precision": None if old["tuned"] else prior,
        "prior_mean": list((names / "prior_mean").all().values()),
        "novelty_layers": old["novelty_layers"],
    }
    member = {"source": old["source"], "weight": weight, "options": options, "learnt": None}
    if structure is None:
        return member
    head: Plain = {name: old["head"][name] for name in _HEAD} | {
        "parts": [
            {"layer": {name: part[name] for name in _LAYER}} | {n: part[n] for n in ("units", "columns", "slice")}
            for part in old["parts"]
        ],
        "slot": old["slot"],
        "input_options": dict(zip(("cast", "clone"), old["head"]["feeding"], strict=True)),
        "hooks": old["taps"],
        "padding": old["padding"],
        "stored": names.optional("head.stored"),
    }
    scale = torch.tensor(head["scale"] or 1.0, dtype=torch.float64).expand(head["outputs"])
    component = {
        "width": old["width"],
        "curvature": {"type": structure} | (names / "curvature").all(),
        "prior_precision": prior,
        "tuned": old["tuned"],
        "scale": names.add("scale", scale),
        "points": (names / "points").prefix,
        "density": _density(names / "signals", old),
        "error_scale": names.optional("roughness"),
        "change": names.optional("change"),
    }
    fingerprint = {"digest": old["digest"], "kinds": old.get("kinds")}
    learnt = {
        "head": head,
        "fingerprint": fingerprint,
        "component": component,
        "rows": old["rows"],
        "loss": old["loss"],
    }
    return member | {"learnt": learnt}


def _density(names: _Names, old: Plain) -> Plain:
    if old["signals"] == ["distance"]:
        return {"type": CappedDensity.__name__} | (names / "distance").all()
    views = {view: _renamed((names / view).all(), shares="weights") for view in old["signals"]}
    return {"type": "LayerDensity", "widths": old["layers"], "views": views}


def _noise(names: _Names, old: Plain | None) -> Plain | None:
    return old and {"power": old["power"], "df": old["tails"]} | names.all()


def _calibration(names: _Names, old: Plain) -> Plain:
    scaling, wide = (old[name] | {"bias": names.optional(f"{name}.bias")} for name in ("scaling", "wide"))
    table = names.optional("reference.table.mean")
    return {
        "noise": _noise(names / "noise", old["noise"]),
        "prior_factor": old["prior_factor"],
        "scaling": scaling | {"pooling": _renamed((names / "scaling.pooling").all(), shares="weights") or None},
        "wide": wide,
        "detector": _detector(names / "novelty", old),
        "options": {name: old[name] for name in ("nll_slack", "class_bias")}
        | {"signal_weights": old["learnt_weights"]},
        "labelled": old["labelled"],
        "doubt": None,
        "columns": len(names["reference.table.mean"]) if table else 0,
    }


def _detector(names: _Names, old: Plain) -> Plain:
    examples = names / "examples"
    if examples.optional("rank") and not examples.optional("mean"):
        # The peak was the whole score, where now that is the higher of twice the peak less 1, and the mean.
        peak = examples["peak"]
        examples.add("peak", peak + peak.new_tensor([-1, 0, math.log(0.5), 0]))
        examples.add("each_mean", peak.new_zeros(len(examples["weights"]), 4))
        examples.add("mean", peak.new_tensor([[1e30, 0, 0, 0]]))
    signals = [
        {"name": name, "weight": weight, "tail_weight": old["tails"][name], "surprisal": (names / name).prefix}
        for name, weight in old["signals"].items()
    ]
    return {
        "signals": signals,
        "rank": (names / "rank").prefix,
        "classes": names.optional("classes"),
        "examples": examples.all() or None,
        "has_gaps": old["has_gaps"],
    }


def _class_priors(names: _Names) -> Plain:
    """Only novelty itself was kept, and not its signals."""
    names.add("novelty", names["novelty"][:, None])
    return {"type": "ClassPriors"} | names.all()


def _baselines(names: _Names, old: Plain) -> Plain:
    """Before version 3 there was at most the one temperature."""
    found = {"type": "Baselines", "plain_noise": _noise(names / "plain_noise", old["plain_noise"])}
    if rivals := old["rivals"]:
        return found | rivals | {"member_noise": _noise(names / "rivals.member_noise", rivals["member_noise"])}
    temperature = old["plain_temperature"]
    return found | {
        "temperatures": {_SCALED: temperature} if temperature else {},
        "best": _SCALED if temperature else _PLAIN,
    }


def _early_exit(names: _Names, old: Plain, mixture: _Names) -> Plain:
    return {
        "type": "EarlyExit",
        "member": old["member"],
        "calibration": _calibration(names / "calibration", old["calibration"]),
        "mixture_bias": mixture.optional("scaling.bias"),
        "limits": old["limits"],
        "cost": old["share"],
        "rank": (names / "rank").prefix,
        "example_rank": names.optional("example_rank"),
    }


def _reference(names: _Names, old: Plain, shaped: bool) -> Plain:
    """Before version 3 there was none, but the curves of novelty tell of its counts."""
    own, novelty = names / "reference", names / "novelty"
    if reference := old["reference"]:
        return {
            "type": "Reference",
            "counts": {kind: (own / kind).all() for kind in reference["kinds"]},
            "shaped": reference["shaped"],
            "classes": own.optional("classes"),
            "table": (own / "table").all() or None,
        }
    by_example = novelty.optional("examples.rank") is not None
    curves = {
        "novelty": [novelty["examples.rank" if by_example else "rank"][1, :-1]],
        "signals": [-(-novelty[name][1, :-1]).expm1() for name in old["signals"]],
    }
    return {
        "type": "Reference",
        "counts": {kind: _counts_at_knots(own / kind, ranks) for kind, ranks in curves.items()},
        "shaped": ["novelty", "signals", "peaks"] if shaped or by_example else [],
    }


def _counts_at_knots(names: _Names, curves: list[Tensor]) -> Plain:
    """Each curve has the rank (1 + rows below) / (1 + rows) at some held-out rows. Ties count as lying above."""
    ranks = torch.stack([own[(own - own.new_tensor(_LEVELS)[:, None]).abs().argmin(1)] for own in curves])
    rows = (1 / curves[0][0]).round() - 1
    return {
        "cuts": names.add("cuts", 0.01 - torch.log1p(-ranks.clamp(max=1 - 1e-7))),
        "above": names.add("above", rows - (ranks * (rows + 1)).round()),
        "missing": names.add("missing", 0 * ranks[:, 0]),
        "rows": names.add("rows", rows),
    }


def _renamed(fields: Plain, **names: str) -> Plain:
    return {names.get(name, name): value for name, value in fields.items()}
