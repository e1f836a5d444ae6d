"""A slow float64 reference that shares no code with pe_wrap: autodiff Jacobians, dense matrices, many points."""

import copy
import warnings

import numpy as np
import torch
from scipy.stats import norm, qmc


def as_double(value):
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def jacobian(model, head, logits):
    """Return the outputs (rows, C) and their Jacobian (rows, C, units, D) in the head's weight and bias.

    `logits(model)` gives the outputs before any link, with the classes last. `head` is a layer's name, or a function
    that returns the head's tensors, each with the units first.
    """
    model = copy.deepcopy(model).double().eval()
    layer = model.get_submodule(head) if isinstance(head, str) else None
    parameters = [p for p in ((layer.weight, layer.bias) if layer else head(model)) if p is not None]
    model.requires_grad_(False)
    for parameter in parameters:
        parameter.requires_grad_(True)
    outputs = logits(model)
    outputs = outputs.reshape(-1, outputs.shape[-1])
    rows = []
    for value in outputs.flatten():
        grads = torch.autograd.grad(value, parameters, retain_graph=True)
        rows.append(torch.cat([grad.reshape(len(grad), -1) for grad in grads], dim=1))
    return outputs.detach(), torch.stack(rows).unflatten(0, outputs.shape)


def output_hessians(task, outputs, noise=1.0):
    """Differentiate each row's negative log-likelihood twice. The labels drop out."""

    def loss(row, variance):
        if task == "classification":
            return row.logsumexp(0)
        if task == "regression":
            return (row.square() / variance).sum() / 2
        return torch.stack([0 * row, row]).logsumexp(0).sum()

    variances = torch.as_tensor(noise, dtype=torch.float64).expand_as(outputs)
    return torch.vmap(torch.func.jacrev(torch.func.grad(loss)))(outputs, variances)


def curvature(task, outputs, jacobians, structure="full", noise=1.0):
    hessians, flat = output_hessians(task, outputs, noise), jacobians.flatten(2)
    if structure == "kron":
        phi = jacobians[:, 0, 0]
        scale = torch.stack([(jacobians[:, c, c] * phi).sum() / phi.square().sum() for c in range(outputs.shape[1])])
        return torch.kron(hessians.sum(0) * scale * scale[:, None], (phi.T @ phi / len(phi)).contiguous())
    full = torch.einsum("ncp,nck,nkq->pq", flat, hessians, flat)
    return full.diag().diag() if structure == "diag" else full


def covariances(jacobians, precision):
    flat = jacobians.flatten(2)
    return flat @ torch.linalg.inv(precision) @ flat.mT


def entropy(probs):
    return torch.special.entr(probs).sum(-1)


def predictive(task, means, covs, weights=None, noise=0.0, points=2**13):
    """Return the fields of a prediction, from each member's means (rows, C) and covariances (rows, C, C)."""
    means, covs = torch.stack(means), torch.stack(covs)
    weights = torch.full((len(means),), 1 / len(means)).double() if weights is None else torch.tensor(weights).double()
    if task == "regression":
        mean = torch.einsum("i,inc->nc", weights, means)
        second = torch.einsum("i,inc->nc", weights, means.square() + covs.diagonal(dim1=-2, dim2=-1))
        aleatoric = torch.einsum("i,inc->nc", weights, torch.as_tensor(noise).double().expand_as(means))
        return {"mean": mean, "epistemic": second - mean.square(), "aleatoric": aleatoric}
    values, vectors = torch.linalg.eigh(covs)
    standard = torch.from_numpy(norm.ppf(qmc.Sobol(means.shape[-1], seed=1).random(points)))
    logits = means[:, :, None] + standard @ (vectors * values.clamp(min=0).sqrt()[..., None, :]).mT
    return from_draws(task, logits, weights)


def from_draws(task, logits, weights):
    """Summarise logits of shape (members, rows, draws, C)."""
    probs = logits.softmax(-1) if task == "classification" else torch.stack([-logits, logits], -1).sigmoid()
    probs = probs[..., 0, :] if task == "binary" else probs
    mean = torch.tensordot(weights, probs.mean(2), dims=1)
    aleatoric = torch.tensordot(weights, entropy(probs).mean(2), dims=1)
    reported = mean[..., 1] if task == "multilabel" else mean
    return {"probs": reported, "aleatoric": aleatoric, "epistemic": entropy(mean) - aleatoric}


def precision_of(member):
    """Read a member's posterior precision through laplace-torch."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*shifts or rescales")
        precision = member.to_laplace().posterior_precision
    if not torch.is_tensor(precision):
        return precision.to_matrix()
    return precision.diag() if precision.ndim == 1 else precision


def assert_close(found, expected, tolerance=1e-5):
    """Compare relative to the largest expected value in each row, or of all values if they have no rows."""
    found, expected = (np.asarray(torch.as_tensor(v).detach().double()) for v in (found, expected))
    assert found.shape == expected.shape
    scale = np.abs(expected).max(axis=tuple(range(expected.ndim > 1, expected.ndim)), initial=0, keepdims=True)
    excess = np.abs(found - expected) - tolerance * scale
    assert (excess <= 0).all(), f"found {found.flat[excess.argmax()]}, expected {expected.flat[excess.argmax()]}"


def assert_rows_close(found, expected, tolerance=1e-5, floor=1e-9):
    """Compare each value relative to itself, so that small uncertainties are checked as strictly as large ones."""
    found, expected = (torch.as_tensor(value).detach().double() for value in (found, expected))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=floor)


def assert_matches(
    pe, inputs, model, head, logits, task="classification", kept=None, tolerance=1e-4, axis=-1, shown=None
):
    """Check a one-member ensemble, fitted with `full` on `inputs`, against autodiff: posterior and predictions."""
    outputs, jacobians = jacobian(model, head, logits)
    used = jacobians.abs().sum((0, 1, 3)) > 0
    units = jacobians[:, :, used].abs().sum((0, 3)).argmax(1)
    jacobians = jacobians[:, :, used][:, :, units]
    out = pe.predict(inputs)

    def rows(values):
        return values[:, None] if values.ndim == 1 else values.movedim(axis, -1).flatten(0, -2)

    noise = rows(out.aleatoric).double() if task == "regression" else 1.0
    counted = slice(None) if kept is None else kept.flatten()
    precision = curvature(
        task, outputs[counted], jacobians[counted], noise=noise[counted] if task == "regression" else 1.0
    )
    precision = precision + pe.members[0].prior_precision * torch.eye(len(precision))
    assert_close(precision_of(pe.members[0]), precision, tolerance)
    expected = predictive(task, [outputs], [covariances(jacobians, precision)], noise=noise)
    if task == "regression":
        assert_close(rows(out.mean), expected["mean"], tolerance)
        assert_rows_close(
            rows(out.epistemic), covariances(jacobians, precision).diagonal(dim1=1, dim2=2), 10 * tolerance
        )
    else:
        shown = slice(None) if shown is None else shown.flatten()
        assert_close(rows(out.probs)[shown], expected["probs"][shown], max(tolerance, 1e-2))
        epistemic = rows(out.epistemic) if task == "multilabel" else out.epistemic.flatten()
        assert_rows_close(epistemic[shown], expected["epistemic"][shown], max(tolerance, 3e-2))


def assert_same(found, expected, x, tolerance=1e-5):
    """Two ensembles predict alike."""
    found, expected = found.predict(x).to_dict(), expected.predict(x).to_dict()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
