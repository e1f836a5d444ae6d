"""A pickle holds the models and the versioned state in plain containers, and names nothing internal."""

import json
from typing import Any

from ..extract.model import wrap_models
from ..passes.runner import Runner
from ..state.records import State
from . import schema
from .old_pickles import repack


def pack(runner: Runner, state: State) -> dict[str, Any]:
    """Return what to pickle. A process group means nothing in another process, and is left out."""
    tensors, text = schema.encode(state)
    description = json.loads(text)
    # Unlike a file, a pickle is written without checking the models, so it must tell later that one was rebuilt.
    for saved, member in zip(description["members"], state.members, strict=True):
        saved["kinds"] = member.learnt and member.learnt.fingerprint.kinds
    return {
        "models": [source.given for source in runner.sources],
        "unpack": runner.unpack,
        "backbone": runner.backbone,
        "collate_fn": runner.collate,
        "progress": runner.progress,
        "tensors": tensors,
        "description": json.dumps(description),
    }


def _unpack(packed: dict[str, Any]) -> tuple[Runner, State]:
    """Undo `pack`. The models are checked on first use, since one that holds the ensemble is not yet whole."""
    state = schema.decode(packed["tensors"], packed["description"], "The pickle")
    sources = wrap_models(packed["models"], state.options.variance, packed["backbone"])
    return Runner(sources, packed["unpack"], packed["collate_fn"], packed["progress"]), state


def restored(attributes: dict[str, Any]) -> tuple[Runner, State]:
    """Take the ensemble out of an unpickled object's attributes, of this release or of 0.1."""
    return _unpack(attributes.pop("_packed") if "_packed" in attributes else repack(attributes.pop("_engine")))
