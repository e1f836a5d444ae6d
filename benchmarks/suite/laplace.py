"""laplace-torch by hand: a last-layer `kron` posterior for each member, with the evidence's prior."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..by_hand import Batches, fit_laplace
from ..networks import DEVICE
from .case import Case
from .metrics import Figures, aurocs, entropy, quality

_DRAWS = 100


def measure(case: Case) -> Figures:
    """Probabilities and entropy are the probit's. Mutual information comes from sampled logits."""
    if case.task == "regression":
        return {}
    torch.manual_seed(0)
    posteriors = fit_laplace(case.models, Batches(*case.train, size=2048))
    probs, information = {}, {}
    for name, x in {"test": case.test[0], **case.foreign}.items():
        found = [_predictive(posterior, x.to(DEVICE)) for posterior in posteriors]
        probs[name], sampled, entropies = (torch.stack(parts).mean(0) for parts in zip(*found, strict=True))
        information[name] = entropy(sampled) - entropies
    return {
        "laplace-torch": quality(probs["test"], case.test[1]),
        "Laplace entropy": aurocs(case, lambda name: entropy(probs[name])),
        "Laplace MI": aurocs(case, information.__getitem__),
    }


@torch.no_grad()
def _predictive(posterior: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the "glm" predictive's probit, and the mean probabilities and mean entropy of its draws.

    It reads the Kronecker factors, since laplace-torch's own route builds classes² × features numbers for each row.
    """
    mean, features = posterior.model.forward_with_features(x)
    precision = posterior.posterior_precision
    ((g, a), (b,)), ((u, v), (w,)) = precision.eigenvalues, precision.eigenvectors
    of_weight = (features @ v).square() @ (1 / (torch.outer(a, g) + precision.deltas[0]))
    of_bias = 1 / (b + precision.deltas[1])
    variance = of_weight @ u.square().T + of_bias @ w.square().T
    sampled, entropies, deviations = 0, 0, of_weight.sqrt()
    for one, other in torch.randn(_DRAWS // 2, 2, len(g), device=x.device):
        noise = (deviations * one) @ u.T + (of_bias.sqrt() * other) @ w.T
        draws = torch.stack([mean + noise, mean - noise]).softmax(-1)
        sampled, entropies = sampled + draws.double().sum(0), entropies + entropy(draws).double().sum(0)
    return (mean / (1 + math.pi / 8 * variance).sqrt()).softmax(-1), sampled / _DRAWS, entropies / _DRAWS
