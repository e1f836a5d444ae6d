"""Every call to laplace-torch. It only ever sees a bare linear layer and features, never the user's model."""

import functools
import logging
import multiprocessing
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ..base.settings import borrowed_randomness
from .likelihood import Likelihood

BACKENDS = ("closed_form", "backpack", "curvlinops")
_NOISY = (DeprecationWarning, FutureWarning, ImportWarning, SyntaxWarning)
"""What its dependencies say of their own code. Any other warning may be about the numbers, and reaches the user."""


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep laplace-torch's dependencies from warning of themselves, and it from configuring the root logger.

    Its progress bar, even though hidden, would also leave a thread running and fix how new processes start.
    """
    from tqdm import tqdm

    placeholder, start_method = logging.NullHandler(), multiprocessing.get_start_method(allow_none=True)
    logging.root.addHandler(placeholder)
    interval, tqdm.monitor_interval = tqdm.monitor_interval, 0
    try:
        with warnings.catch_warnings(), borrowed_randomness():
            for category in _NOISY:
                warnings.simplefilter("ignore", category)
            warnings.filterwarnings("ignore", "Full backward hook is firing")  # BackPACK's, on a layer's own weights.
            yield
    finally:
        tqdm.monitor_interval = interval
        multiprocessing.set_start_method(start_method, force=True)
        logging.root.removeHandler(placeholder)


@functools.cache
def _laplace() -> Any:
    """Import laplace-torch, which takes seconds and which loading and predicting do without."""
    with _quietly():
        import laplace
        import laplace.likelihoods

    return laplace


def _backend(name: str, structure: str) -> Any:
    curvature = _laplace().curvature
    if name == "backpack":
        return curvature.BackPackGGN
    # Except for `kron`, laplace-torch hands Curvlinops a float32 identity. Its own Jacobians keep float64.
    return curvature.CurvlinopsGGN if structure == "kron" else curvature.GGNInterface


def _new(weight: Tensor, likelihood: Any, structure: str, **options: Any) -> Any:
    """Return an unfitted Laplace object over a linear layer with this weight and no bias."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return _laplace().Laplace(layer, likelihood, "last_layer", structure, last_layer_name="", **options)


class Autodiff:
    """BackPACK or Curvlinops, in place of a structure's closed form."""

    def __init__(
        self, likelihood: Likelihood, structure: str, backend: str, outputs: int, width: int, like: Tensor
    ) -> None:
        if (backend, structure, likelihood.laplace_name) == ("backpack", "kron", "bernoulli"):
            raise ValueError(
                f"BackPACK has no Kronecker factors for the task {likelihood.name!r}. Use the default backend."
            )
        self._task, self._structure = likelihood, structure
        # The backend must compute the outputs itself. So that it gets the model's real ones, whatever follows the
        # head, they travel as C more features with the identity as their weights.
        weight = like.new_zeros(outputs, width + outputs)
        weight[:, width:].fill_diagonal_(1)
        laplace = _new(weight, likelihood.laplace_name, structure, backend=_backend(backend, structure))
        self._method = getattr(laplace.backend, structure)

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


class TrainedHead(NamedTuple):
    """What a posterior needs besides H."""

    likelihood: Likelihood
    theta: Tensor
    """(C, D)."""
    prior_mean: Tensor
    rows: int
    loss: float


def fitted(head: TrainedHead, structure: str, matrices: Any, noise: Tensor | None = None) -> Any:
    """Return a last-layer object whose `fit` has taken this H, as one batch from a backend that already knows it.

    A regression's noise (C,) is already part of `matrices` and the loss. With `noise`, the object also knows it.
    """
    theta, loss, likelihood, sigma = head.theta, head.loss, head.likelihood.laplace_name, 1.0
    if noise is not None and len(noise) > 1:
        likelihood = _laplace().likelihoods.GaussianLikelihood(sigma_noise=noise.sqrt())
    elif noise is not None:
        sigma, loss = float(noise.sqrt()), loss * float(noise)
        (matrices[0][0] if structure == "kron" else matrices).mul_(noise)
    waiting = [(theta.new_tensor(loss), _laplace().utils.Kron(matrices) if structure == "kron" else matrices)]
    ordinary = _backend("curvlinops", structure)

    def curvature(self: Any, *batch: Tensor, **options: Any) -> Any:
        """Give the sums once. A user who fits the object again gets the curvature of the new data."""
        return waiting.pop() if waiting else getattr(ordinary, structure)(self, *batch, **options)

    backend = type("SummedGGN", (ordinary,), {structure: curvature})
    # `fit` only counts the rows, so they are views of one zero, which take no memory.
    blanks = TensorDataset(*(theta.new_zeros(()).expand(head.rows, size) for size in reversed(theta.shape)))
    with _quietly():
        laplace = _new(theta, likelihood, structure, backend=backend, sigma_noise=sigma)
        laplace.prior_mean = head.prior_mean.reshape(-1)
        laplace.fit(DataLoader(blanks, sampler=[slice(None)], batch_size=None))
    return laplace
