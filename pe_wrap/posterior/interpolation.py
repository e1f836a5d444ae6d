"""Interpolates every Stieltjes function, f(x) = ∫ dμ(t) / (x + t) over t ≥ 0, from its values at a few nodes.

The interpolant is a sum of terms 1 / (x + x_k) over the nodes x_k. Whatever μ is, its relative error at x is at most
Π_k |x − x_k| / (x + x_k). The number of nodes therefore grows only with the logarithm of the range of x.
"""

import torch
from torch import Tensor


def interpolation(x: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """Return K indices into the positive (C,) `x`, and (K, C) weights such that f(x) ≈ f(x[indices]) @ weights."""
    nodes: list[int] = []
    weights, bound = x.new_zeros(0, len(x)), torch.ones_like(x)
    while bound.abs().max() > tolerance:
        nodes.append(node := int(bound.abs().argmax()))
        # The new node's weight is 1 there and 0 at the earlier nodes, whose weights it takes over there.
        own = 2 * x[node] / (x + x[node]) * bound / bound[node]
        weights = torch.cat([weights - weights[:, node, None] * own, own[None]])
        bound = bound * (x - x[node]) / (x + x[node])
    return torch.tensor(nodes), weights
