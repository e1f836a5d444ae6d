"""Brings the attributes of pickled results, and a monitor's state, to their current form."""

import base64
from typing import Any

import numpy as np
import torch

Plain = dict[str, Any]

_FIELDS = {"_means": "member_means", "_variances": "member_variances", "_gist": "logit_summary"}
_SIGNAL = "_signals."


def prediction(stored: Plain) -> Plain:
    """Before format version 5, the fields that are not public had keys with an underscore, one for each signal."""
    if "_signal_names" in stored:
        return stored
    old = stored["_fields"]
    signals = {name.removeprefix(_SIGNAL): own for name, own in old.items() if name.startswith(_SIGNAL)}
    fields = {_FIELDS.get(name, name.lstrip("_")): own for name, own in old.items() if not name.startswith(_SIGNAL)}
    if signals:
        fields["signals"] = torch.stack(list(signals.values()), dim=-1)
    if stored["_task"] == "multilabel":
        fields.setdefault("noes", 1 - fields["probs"])
    rest = {"_df" if name == "_tails" else name: value for name, value in stored.items()}
    return rest | {"_fields": fields, "_signal_names": tuple(signals)}


def report(stored: Plain) -> Plain:
    """The first reports named no baseline, and had no sentences."""
    results = stored["_results"]
    baseline = "temperature-scaled" if "temperature-scaled" in results["test"] else "plain ensemble"
    return stored | {
        "_results": results | {"baseline": results.get("baseline", baseline), "summary": results.get("summary", [])}
    }


class _SomeVariance:
    """Equals every form of `variance=`, since features of format version 1 do not say which they were read with."""

    def __eq__(self, other: object) -> bool:
        return other is not None


def features(stored: Plain) -> Plain:
    """Before format version 5, a batch was a list of members, of which the first held what concerns them all."""
    if "_tables" in stored:
        return stored
    batches = [[own if isinstance(own, dict) else vars(own) for own in batch] for batch in stored["_batches"]]
    tables = [
        {
            "members": list(map(_member, batch)),
            "input_norms": _norms(batch[0].get("missing")),
            "columns": batch[0].get("table"),
        }
        for batch in batches
    ]
    variance = None if batches[0][0].get("variance") is None else _SomeVariance()
    reading: Any = stored.get("_reading") or (variance, [[] for _ in stored["_models"]])
    return {"_tables": tables, "_models": stored["_models"], "_reading": reading, "_index": stored.get("_index")}


def _norms(missing: torch.Tensor | None) -> torch.Tensor | None:
    return None if missing is None else torch.where(missing, torch.nan, 0.0)


def _member(old: Plain) -> Plain:
    """Versions 1 and 2 have the last layer's input among the other fields."""
    parts = old.get("parts") or [_part(part) for part in (*old.get("before", ()), old)]
    kept = {name: old[name] for name in ("layout", "variance", "real", "masked") if name in old}
    return kept | {"logits": old["mean"], "parts": parts, "activations": old.get("layers", ())}


def _part(old: Plain) -> Plain:
    places, mixing, gain = old["source"], old["mixing"], None
    if old.get("has_bias") and not old["append_one"]:
        places, gain = (places, mixing[1].sum(1, keepdim=True)) if mixing else (places[:, :-1], places[:, -1:])
    has_bias = old["append_one"] or gain is not None
    return {"places": places, "has_bias": has_bias, "gain": gain, "window": old.get("window"), "mixing": mixing}


def watch_of(state: Plain) -> list[str]:
    """Return what a monitor's state watches. One of version 1 watched novelty alone."""
    return state.get("watch", ["novelty"])


def monitor_state(state: Plain, blank: Plain) -> Plain:
    """Convert a monitor's state, given the `blank` one of the monitor that is to take it.

    The bets of version 1 were against other bounds, so new ones begin. Its history had four times as many stretches.
    Version 2 had measured neither dependence nor the error, which begin blank.
    """
    if state["format_version"] != 1:
        return state | {"arrays": blank["arrays"] | state["arrays"]}
    counts = np.frombuffer(base64.b64decode(blank["arrays"]["history.counts"]), "<f8").reshape(64, -1).copy()
    counts[:, 0] = np.reshape(state["history"], (64, -1)).sum(1)
    history = {"history.counts": counts, "history.width": 4 * state["width"]}
    arrays = {name: base64.b64encode(np.asarray(own, "<f8").tobytes()).decode() for name, own in history.items()}
    alarm, _, since, *_ = state["status"]
    sentences = [f"rows became more novel at about row {since:,}"] if alarm else []
    causes = [["novelty", sentence, sentence, 3.0, -1, 0] for sentence in sentences]
    kept = {name: state[name] for name in ("false_alarm", "ensemble", "status")}
    return blank | kept | {"causes": causes, "arrays": blank["arrays"] | arrays}
