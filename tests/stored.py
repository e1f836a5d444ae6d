"""The models behind the files of format version 2. Pickles name this module, so what is here stays."""

import torch
import torch.nn.functional as F
from torch import nn


class Varied(nn.Module):
    """Two members on tokens: a cosine head added to a linear one, and a slice of a product."""

    def __init__(self):
        super().__init__()
        self.table, self.inner, self.linear = nn.Embedding(30, 4), nn.Linear(4, 5), nn.Linear(5, 3)
        self.prototypes, self.wide = nn.Parameter(torch.randn(3, 5)), nn.Parameter(torch.randn(5, 6))

    def forward(self, input_ids, attention_mask=None):
        h = self.inner(self.table(input_ids)).tanh()
        return [
            F.linear(F.normalize(h, dim=-1), F.normalize(self.prototypes)) + self.linear(h),
            (h @ self.wide)[..., 3:],
        ]
