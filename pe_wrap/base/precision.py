"""Which floating-point type a computation runs in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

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
