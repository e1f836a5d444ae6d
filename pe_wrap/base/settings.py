"""torch's global settings, which are used and then left as they were found: types, autocast and generators."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch


@contextmanager
def borrowed_randomness(seed: int | None = None) -> Iterator[None]:
    """Restore the global generators afterwards: even an unshuffled DataLoader draws from torch's.

    With a `seed`, they also start from a known state.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # A device that a seeded block starts must be seeded too, so then it counts even if it has not started.
    kind = "mps" if torch.backends.mps.is_available() and seed is not None else "cuda"
    module = torch.get_device_module(kind)
    devices = range(module.device_count()) if seed is not None or torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=devices, device_type=kind):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed)
                if devices:
                    getattr(module, "manual_seed_all", module.manual_seed)(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


CPU = torch.device("cpu")


def widest(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device that has no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def with_float64(device: torch.device) -> torch.device:
    """Return `device` if it has float64, and otherwise the CPU."""
    return device if widest(device) == torch.float64 else CPU


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """Return the type of the results for a model whose outputs have type `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Suspend the caller's autocast, which is meant for the models and would ruin the statistics."""
    active = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else nullcontext()


@contextmanager
def computing() -> Iterator[None]:
    """Work without gradients, and leave the random generators as they were."""
    with torch.inference_mode(False), torch.no_grad(), borrowed_randomness():
        yield
