"""Saved files and state dicts, and the check that they meet the models that they were fitted for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..base.files import checksum, load_tensors, save_tensors
from ..base.internals import named_tensor
from ..extract.fingerprint import digests, kinds_of, matches
from ..extract.model import WrappedModel, wrap_models
from ..passes.runner import Runner
from ..state.records import State
from . import schema


def save(runner: Runner, state: State, path: str | os.PathLike[str]) -> None:
    """Write a safetensors file."""
    runner.check_digests(state)
    tensors, text = schema.encode(state)
    # safetensors refuses tensors that share memory, as members may share their points or their anchor.
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}.values()
    tensors = {name: tensor if name in owners else tensor.clone() for name, tensor in tensors.items()}
    save_tensors(path, tensors, {"pe_wrap": text, "sha256": checksum(tensors, text)})


def load(runner: Runner, path: str | os.PathLike[str]) -> tuple[Runner, State]:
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
        schema.read_description(file.text, str(path))  # A newer format may have another checksum, and is not damaged.
        raise ValueError(f"{path} is damaged: its checksum does not match its contents. Save it again.")
    return _matched(runner, file.tensors, file.text, str(path))


def to_state_dict(state: State) -> dict[str, Tensor]:
    """Return copies of a file's tensors, with the description as one more."""
    tensors, text = schema.encode(state)
    tensors["description"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return {name: tensor.clone() for name, tensor in tensors.items()}


def from_state_dict(runner: Runner, tensors: dict[str, Tensor]) -> tuple[Runner, State]:
    """Undo `to_state_dict`."""
    text = tensors.pop("description").cpu().numpy().tobytes().decode(errors="replace")
    return _matched(runner, tensors, text, "The state dict")


def _matched(runner: Runner, tensors: Mapping[str, Tensor], text: str, origin: str) -> tuple[Runner, State]:
    state = schema.decode(tensors, text, origin)
    if state.options.backbone != (runner.backbone is not None):
        remedy = "with a backbone. Pass it as backbone=" if state.options.backbone else "without a backbone"
        raise ValueError(f"{origin} was fitted {remedy}.")
    sources = wrap_models((source.given for source in runner.sources), state.options.variance, runner.backbone)
    _check_models(list({m.source: m.fitted.fingerprint.digest for m in state.members}.values()), sources, origin)
    runner, members = replace(runner, sources=sources), []
    for source, member in zip(runner.of(state), state.members, strict=True):
        fitted, head = member.fitted, member.fitted.head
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
    return runner, runner.trust(replace(state, members=tuple(members)))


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
