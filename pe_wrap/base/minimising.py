"""SciPy's minimiser, on functions of tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def minimise(
    function: Callable[[Tensor], Tensor], start: Tensor, bounds: Sequence[tuple[float, float]]
) -> tuple[Tensor, float]:
    """Return a smooth function's lowest point within `bounds`, as a float64 vector, and its value there."""
    from scipy.optimize import minimize

    def with_gradient(point: object) -> tuple[float, object]:
        with torch.enable_grad():
            value = function(x := torch.tensor(point, requires_grad=True))
            return value.item(), torch.autograd.grad(value, x)[0].numpy()

    found = minimize(with_gradient, start.numpy(), jac=True, method="L-BFGS-B", bounds=bounds, options={"gtol": 1e-3})
    return torch.from_numpy(found.x), float(found.fun)
