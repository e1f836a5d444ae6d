"""Uses the global random generators, and leaves them as they were found."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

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
