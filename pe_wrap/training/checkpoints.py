"""The finished members of a `train_auel` run, one safetensors file each."""

import json
import os
from pathlib import Path
from typing import Any

from torch import nn

from ..base.files import save_tensors

FORMAT_VERSION = 1


class Checkpoints:
    """A folder, and the settings that its members must have been trained with."""

    def __init__(self, folder: str | os.PathLike[str], settings: dict[str, Any]) -> None:
        self._folder, self._settings = Path(folder), settings
        self._folder.mkdir(parents=True, exist_ok=True)

    def save(self, index: int, model: nn.Module) -> None:
        """Record a finished member."""
        tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
        description = json.dumps({"format_version": FORMAT_VERSION, "settings": self._settings})
        save_tensors(self._path(index), tensors, {"pe_wrap_checkpoint": description})

    def restore(self, index: int, model: nn.Module) -> bool:
        """Load a member into `model`, and tell whether there was one."""
        from safetensors import SafetensorError, safe_open

        path, remedy = self._path(index), "Use another checkpoint_dir, or delete this one's files to start again."
        if not path.exists():
            return False
        try:
            with safe_open(path, "pt") as file:
                description = json.loads((file.metadata() or {})["pe_wrap_checkpoint"])
                if description["format_version"] > FORMAT_VERSION:
                    raise RuntimeError("it has a newer format, so upgrade pe_wrap")
                saved = description["settings"]
                model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged or was not saved for this model ({error}). {remedy}") from None
        if changed := {name: value for name, value in saved.items() if self._settings.get(name) != value}:
            raise ValueError(f"{path} comes from a run with other settings: {changed}. {remedy}")
        return True

    def _path(self, index: int) -> Path:
        return self._folder / f"member-{index}.safetensors"
