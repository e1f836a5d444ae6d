"""Saved files, state dicts and pickles, and the check that they meet the models that they were fitted for."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base import checks
from ..base.files import checksum, load_tensors, save_tensors
from ..base.internals import named_tensor
from ..compat import states
from ..extract.fingerprint import digests, kinds_of, matches
from ..extract.model import WrappedModel, wrap_models
from ..extract.models import Models
from ..passes.state import State
from . import codec

VERSION = 5


def encode(state: State) -> tuple[codec.Tensors, str]:
    """Return a state's tensors and its description. They tell nothing of which rows were used."""
    state = replace(state, fit=state.fit and replace(state.fit, rows_used={}))
    tensors: codec.Tensors = {}
    described = codec.encode(state, tensors)
    return tensors, json.dumps({"format_version": VERSION, "state": described})


def decode(tensors: Mapping[str, Tensor], text: str, origin: str) -> State:
    """Rebuild a state of any version, which messages say came from `origin`."""
    description = _read_description(text, origin)
    try:
        with torch.inference_mode(False):
            tensors, description = states.migrated(dict(tensors), description)
            members = description["state"]["members"]
            sizes = {"N": len(members)} | ({"C": own["head"]["outputs"]} if (own := members[0]["learnt"]) else {})
            state = codec.decode(State, description["state"], tensors, sizes)
        if not math.isclose(state.weights.sum(), 1):
            raise ValueError("the members' weights do not sum to 1")
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"{origin} is damaged: {type(error).__name__}: {error}. Save it again.") from error
    return state


def _read_description(text: str, origin: str) -> dict[str, Any]:
    """Parse a description, and refuse one from a newer release."""
    try:
        description = json.loads(text)
        version = int(description["format_version"])
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{origin} is damaged: its description cannot be read.") from error
    checks.format_version(origin, version, VERSION)
    return description


def save(models: Models, state: State, path: str | os.PathLike[str]) -> None:
    """Write a safetensors file."""
    models.check_digests(state.spec)
    tensors, text = encode(state)
    # safetensors refuses tensors that share memory, as members may share their points or their anchor.
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}.values()
    tensors = {name: tensor if name in owners else tensor.clone() for name, tensor in tensors.items()}
    save_tensors(path, tensors, {"pe_wrap": text, "sha256": checksum(tensors, text)})


def load(models: Models, path: str | os.PathLike[str]) -> State:
    """Read a file that `save` wrote."""
    from safetensors import SafetensorError

    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        file = load_tensors(path, "pe_wrap")
    except KeyError as error:
        raise ValueError(f"{path} is a safetensors file, but is damaged or was not saved by pe_wrap.") from error
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a pe_wrap file ({error}).") from error
    if not file.intact:
        _read_description(file.text, str(path))  # A newer format may have another checksum, and is not damaged.
        raise ValueError(f"{path} is damaged: its checksum does not match its contents. Save it again.")
    return _matched(models, file.tensors, file.text, str(path))


def to_state_dict(state: State) -> dict[str, Tensor]:
    """Return copies of a file's tensors, with the description as one more."""
    tensors, text = encode(state)
    tensors["description"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return {name: tensor.clone() for name, tensor in tensors.items()}


def from_state_dict(models: Models, tensors: dict[str, Tensor]) -> State:
    """Undo `to_state_dict`."""
    text = tensors.pop("description").cpu().numpy().tobytes().decode(errors="replace")
    return _matched(models, tensors, text, "The state dict")


def pack(models: Models, state: State) -> dict[str, Any]:
    """Return what to pickle, in plain containers. A process group means nothing in another process, and is left out."""
    tensors, text = encode(state)
    return {
        "models": [source.given for source in models.sources],
        "unpack": models.unpack,
        "backbone": models.backbone,
        "collate_fn": models.collate,
        "progress": models.progress,
        "tensors": tensors,
        "description": text,
    }


def restored(attributes: dict[str, Any]) -> tuple[Models, State]:
    """Take the result of `pack` out of an unpickled object's attributes, and undo it.

    The models are checked on first use, since one that holds the ensemble is not yet whole.
    """
    packed = states.take_packed(attributes)
    state = decode(packed["tensors"], packed["description"], "The pickle")
    sources = wrap_models(packed["models"], state.options.variance, packed["backbone"])
    return Models(sources, packed["unpack"], packed["collate_fn"], packed["progress"]), state


def _matched(models: Models, tensors: Mapping[str, Tensor], text: str, origin: str) -> State:
    """Return the state, and make `models` read their outputs as it says."""
    state = decode(tensors, text, origin)
    if state.options.backbone != (models.backbone is not None):
        remedy = "with a backbone. Pass it as backbone=" if state.options.backbone else "without a backbone"
        raise ValueError(f"{origin} was fitted {remedy}.")
    sources = wrap_models((source.given for source in models.sources), state.options.variance, models.backbone)
    _check_models(list({m.source: m.fitted.fingerprint.digest for m in state.members}.values()), sources, origin)
    members = []
    for member in state.members:
        source, fitted, head = sources[member.source], member.fitted, member.fitted.head
        try:
            for name in (*(p.layer.weight for p in head.parts if not p.layer.shape), *(t.weight for t in head.hooks)):
                named_tensor(source.model, name)
            weights = head.tensors(source.model)
        except KeyError:
            raise ValueError(f"{source.label} has no weight {name!r}. Pass it as it was when fitted.") from None
        if head.width(source.model) != fitted.component.width or any(head.outputs > len(t) for t in weights):
            raise ValueError(f"{origin} is damaged: its posterior does not have the shape of {head.name!r}.")
        fingerprint = fitted.fingerprint._replace(kinds=kinds_of(source.model))
        members.append(replace(member, learnt=replace(fitted, fingerprint=fingerprint)))
    state = replace(state, members=tuple(members))
    models.sources = sources
    models.trust(state.spec)
    return state


def _check_models(saved: list[str], sources: Sequence[WrappedModel], origin: str) -> None:
    if len(saved) != len(sources):
        raise ValueError(f"{origin} was fitted for {len(saved)} models; got {len(sources)}.")
    found = digests(source.model for source in sources)
    if found != saved and sorted(found) == sorted(saved):
        order = [found.index(wanted) for wanted in saved]
        raise ValueError(f"{origin} was fitted for these models in another order. Pass them in the order {order}.")
    for source, have, wanted in zip(sources, found, saved, strict=True):
        if not matches(have, wanted):
            also = "" if source.backbone is None else ", or those of the backbone"
            raise ValueError(
                f"{source.label} is not the model that {origin} was fitted for: its weights differ{also}. "
                "Load the same checkpoint, or fit again."
            )
