"""Every call to laplace-torch. It only ever sees a bare linear layer and features, never the user's model."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..borrowing import borrowed_randomness
from ..tasks import Task
from .base import Curvature, Sums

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
    from .closed_form import ClosedForm

    backends = (ClosedForm, laplace.curvature.BackPackGGN, laplace.curvature.CurvlinopsGGN)
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    chosen = backends[BACKENDS.index(backend)]
    return laplace.Laplace(layer, likelihood, "last_layer", structure, last_layer_name="", backend=chosen, **options)


class Backend:
    """Adds the curvature of rows of features to a member's sums."""

    def __init__(self, task: Task, structure: str, name: str, outputs: int, width: int, device: torch.device) -> None:
        self._task, self._structure, self._name, self._shape = task, structure, name, (outputs, width)
        # An autodiff backend must compute the outputs itself. So that it gets the model's real ones, whatever
        # follows the head, they travel as C more features with the identity as their weights.
        extra = 0 if name == "closed_form" else outputs
        weight = torch.zeros(outputs, width + extra, dtype=torch.float64, device=device)
        weight[:, width:].fill_diagonal_(1)
        # A diagonal posterior is the cheapest to set up, and every structure has the same backend.
        backend = _new(weight, task.likelihood, "diag", name).backend
        self._method = getattr(backend, structure)
        if (name, structure) == ("curvlinops", "full"):
            # laplace-torch hands Curvlinops a float32 identity here. Its route through Jacobians keeps float64.
            self._method = functools.partial(_laplace().curvature.GGNInterface.full, backend)

    def add(self, sums: Sums, phi: Tensor, mean: Tensor, variance: Tensor | None) -> None:
        """Add rows with the features `phi` (B, D) and the outputs `mean` (B, C)."""
        if self._name == "closed_form":
            _, curvature = self._method(phi, mean, N=1, hessian=self._task.hessian(mean, variance))
        else:
            # The curvature does not depend on the targets, so any valid ones do.
            targets = mean.argmax(1) if self._task.coupled else torch.zeros_like(mean)
            with torch.enable_grad(), _quietly():
                _, curvature = self._method(torch.cat([phi, mean], dim=1), targets, N=1)
            curvature = self._without_extra_features(curvature, phi)
        if self._structure == "kron":
            sums["outputs"] += curvature.kfacs[0][0]
            sums["inputs"] += curvature.kfacs[0][1]
        else:
            sums["curvature"] += curvature

    def _without_extra_features(self, curvature: Any, phi: Tensor) -> Any:
        outputs, width = self._shape
        if self._structure == "diag":
            return curvature.detach().view(outputs, -1)[:, :width].flatten()
        if self._structure == "full":
            blocks = curvature.detach().view(outputs, width + outputs, outputs, -1)
            return blocks[:, :width, :, :width].reshape(outputs * width, -1)
        left, right = (factor.detach() for factor in curvature.kfacs[0])
        right = right[:width, :width]
        # Each backend splits a constant between the factors in its own way.
        constant = (right.trace() / phi.square().sum()).nan_to_num(1.0)
        curvature.kfacs = [[left * constant, right / constant]]
        return curvature


def decompose(*matrices: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the eigenvalues, none below zero, and the eigenvectors of each matrix, on the CPU."""
    laplace = _laplace()
    with _quietly():
        found = laplace.utils.Kron([list(matrices)]).decompose()
    return [(e.cpu(), v.cpu().contiguous()) for e, v in zip(found.eigenvalues[0], found.eigenvectors[0], strict=True)]


def fitted(
    task: Task,
    structure: str,
    curvature: Curvature,
    *,
    theta: Tensor,
    prior_mean: Tensor,
    prior_precision: float,
    noise: Tensor,
    loss: float,
    rows: int,
) -> Any:
    """Return a fitted Laplace object. For regression, `noise` (C,) is already part of `curvature` and `loss`."""
    likelihood, sigma, matrices = task.likelihood, 1.0, curvature.matrices()
    if task.name == "regression" and len(noise) > 1:
        likelihood = _laplace().likelihoods.GaussianLikelihood(sigma_noise=noise.sqrt())
    elif task.name == "regression":
        sigma, loss = float(noise.sqrt()), loss * float(noise)
        (matrices[0][0] if structure == "kron" else matrices).mul_(noise)
    laplace = _new(
        theta,
        likelihood,
        structure,
        "closed_form",
        sigma_noise=sigma,
        prior_precision=prior_precision,
        prior_mean=prior_mean.flatten(),
    )
    outputs = len(theta)
    laplace.load_state_dict(
        {
            "cls_name": type(laplace).__name__,
            "mean": theta.flatten(),
            "H": matrices,
            "loss": torch.tensor(loss, dtype=theta.dtype),
            "n_data": rows,
            "n_obs": rows,
            "n_obs_examples": rows,
            "n_outputs": outputs,
            "likelihood": str(laplace.likelihood),
            "likelihood_hyperparameters": laplace.likelihood.hyperparameters(),
            "data": None,
            "_last_layer_name": "",
        }
        | {
            name: getattr(laplace, name)
            for name in ("prior_mean", "prior_precision", "sigma_noise", "temperature", "enable_backprop")
        }
    )
    return laplace
