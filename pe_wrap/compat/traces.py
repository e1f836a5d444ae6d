"""The traces of used rows that files of format versions 3 and 4 held. They serve in memory, and are not saved again."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.overlap import UsedRows

_FLIPPED = 0.2


@dataclass
class Trace(UsedRows):
    """Each hash up to `highest` put one of its bits into one of many slots, and a fifth of all slots were flipped."""

    bits: str
    """In hexadecimal."""
    highest: int
    repeating: float
    varied: bool | None

    def share_among(self, hashes: Tensor, counts: Tensor) -> float:
        """It is 0 if chance could explain how many agree."""
        bits = torch.from_numpy(np.unpackbits(np.frombuffer(bytes.fromhex(self.bits), np.uint8)))
        mixed = (hashes ^ (hashes >> 31)) * 0x2545F4914F6CDD1D
        excess = float((bits[(mixed >> 24) % len(bits)] == (mixed >> 23) & 1).double().mean()) - 0.5
        return excess / (0.5 - _FLIPPED) if excess > 4 * 0.5 / len(hashes) ** 0.5 else 0.0
