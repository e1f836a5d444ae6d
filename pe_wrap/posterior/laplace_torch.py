"""Every call to laplace-torch. It only ever sees a bare linear layer and features, never the user's model."""

import functools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..base.randomness import borrowed_randomness
from ..tasks import Task

BACKENDS = ("closed_form", "backpack", "curvlinops")


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep laplace-torch's dependencies from warning, and its logging from configuring the root logger."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        with warnings.catch_warnings(), borrowed_randomness():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.root.removeHandler(placeholder)


@functools.cache
def _laplace() -> Any:
    """Import laplace-torch, which takes seconds and which loading and predicting do without."""
    with _quietly():
        import laplace
        import laplace.likelihoods

    return laplace


def _new(weight: Tensor, likelihood: Any, structure: str, backend: str, **options: Any) -> Any:
    """Return an unfitted Laplace object over a linear layer with this weight and no bias."""
    laplace = _laplace()
    chosen = laplace.curvature.BackPackGGN if backend == "backpack" else laplace.curvature.CurvlinopsGGN
    if backend != "backpack" and structure != "kron":
        # laplace-torch hands Curvlinops a float32 identity there. Its own route through Jacobians keeps float64.
        chosen = laplace.curvature.GGNInterface
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return laplace.Laplace(layer, likelihood, "last_layer", structure, last_layer_name="", backend=chosen, **options)


class Autodiff:
    """BackPACK or Curvlinops, in place of a structure's closed form."""

    def __init__(self, task: Task, structure: str, backend: str, outputs: int, width: int, like: Tensor) -> None:
        if (backend, structure, task.likelihood) == ("backpack", "kron", "bernoulli"):
            raise ValueError(f"BackPACK has no Kronecker factors for the task {task.name!r}. Use the default backend.")
        self._task, self._structure = task, structure
        # The backend must compute the outputs itself. So that it gets the model's real ones, whatever follows the
        # head, they travel as C more features with the identity as their weights.
        weight = like.new_zeros(outputs, width + outputs)
        weight[:, width:].fill_diagonal_(1)
        self._method = getattr(_new(weight, task.likelihood, structure, backend).backend, structure)

    def add(self, total: Tensor, phi: Tensor, mean: Tensor) -> None:
        """Add rows with the features `phi` (B, D) and the outputs `mean` (B, C) to the structure's sum."""
        outputs, width = mean.shape[1], phi.shape[1]
        # The curvature does not depend on the targets, so any valid ones do.
        targets = mean.argmax(1) if self._task.coupled else torch.zeros_like(mean)
        with torch.enable_grad(), _quietly():
            _, found = self._method(torch.cat([phi, mean], dim=1), targets, N=1)
        if self._structure == "diag":
            total += found.detach().view(outputs, -1)[:, :width]
        elif self._structure == "full":
            total += found.detach().view(outputs, width + outputs, outputs, -1)[:, :width, :, :width]
        else:  # Each backend splits a constant between the factors in its own way.
            left, right = (factor.detach() for factor in found.kfacs[0])
            total += left * (right[:width, :width].trace() / phi.square().sum()).nan_to_num(1.0)


def decompose(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues, none below zero, and the eigenvectors."""
    with _quietly():
        return _laplace().utils.symeig(matrix)


def holding(
    task: Task,
    structure: str,
    matrices: Any,
    theta: Tensor,
    rows: int,
    loss: float,
    noise: Tensor | None = None,
    **prior: Any,
) -> Any:
    """Return a fitted last-layer object with this curvature and these (C, D) weights. `kron` is decomposed in it.

    A regression's noise (C,) is already part of `matrices` and `loss`. With `noise`, the object also knows it.
    """
    likelihood, sigma = task.likelihood, 1.0
    if noise is not None and len(noise) > 1:
        likelihood = _laplace().likelihoods.GaussianLikelihood(sigma_noise=noise.sqrt())
    elif noise is not None:
        sigma, loss = float(noise.sqrt()), loss * float(noise)
        (matrices[0][0] if structure == "kron" else matrices).mul_(noise)
    laplace = _new(theta, likelihood, structure, "curvlinops", sigma_noise=sigma, **prior)
    own = ("prior_mean", "prior_precision", "sigma_noise", "temperature", "enable_backprop", "_last_layer_name", "data")
    with _quietly():
        laplace.load_state_dict(
            {
                "cls_name": type(laplace).__name__,
                "mean": theta.flatten(),
                "H": matrices,
                "loss": theta.new_tensor(loss),
                "n_outputs": len(theta),
                "likelihood": str(laplace.likelihood),
                "likelihood_hyperparameters": laplace.likelihood.hyperparameters(),
                **dict.fromkeys(("n_data", "n_obs", "n_obs_examples"), rows),
                **{name: getattr(laplace, name, None) for name in own},
            }
        )
    return laplace
