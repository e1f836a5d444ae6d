"""One member's running sums over the training rows, and the posterior that they end in."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..capture.backbone import Backbone
from ..capture.features import HeadFeatures, chunks, take
from ..capture.head import Head, named_tensor
from ..posterior import STRUCTURES
from ..posterior.laplace_torch import Backend
from ..posterior.prior import evidence_optimum
from ..precision import with_float64, without_autocast
from ..predictive.clusters import Clusters
from ..predictive.points import count_draws, standard_points
from ..state import FittedMember, MemberOptions, Options
from ..tasks import Targets, Task
from .reader import FiniteCheck

MAX_BYTES = 16 * 2**30
"""The most memory that fitting may need."""


def check_size(backbones: list[Backbone], heads: list[Head], structure: str) -> None:
    """Refuse, before anything is allocated, posteriors that would not fit in memory."""
    shapes = [(head.outputs, head.width(backbone.model)) for backbone, head in zip(backbones, heads, strict=True)]

    def entries(name: str) -> list[int]:
        return [sum(map(math.prod, STRUCTURES[name].shapes(c, d).values())) + d * d + c * d for c, d in shapes]

    def needed(name: str) -> int:
        # Each member's sums and factors, and the workspace of one eigendecomposition.
        return 8 * (2 * sum(entries(name)) + 3 * max(entries(name)))

    if needed(structure) > MAX_BYTES:
        index = entries(structure).index(max(entries(structure)))
        smaller = next((name for name in ("kron", "diag") if needed(name) <= MAX_BYTES), None)
        raise ValueError(
            f"{backbones[index].label}: the head {heads[index].layer.name!r} has {shapes[index][0]:,} outputs and "
            f"{shapes[index][1]:,} features. structure={structure!r} would need {needed(structure) / 2**30:,.0f} GiB "
            f"for this ensemble, and the limit is {MAX_BYTES // 2**30} GiB. "
            + (f"Use structure={smaller!r}." if smaller else "Use fewer members or a narrower head.")
        )


def prior_mean(backbone: Backbone, head: Head, options: MemberOptions) -> Tensor:
    """Return θ₀, arranged as `Head.theta` is."""
    weight = named_tensor(backbone.model, head.layer.weight)
    units, inputs, has_bias = len(weight), weight[0].numel(), head.layer.bias is not None
    parts = options.prior_mean or (torch.zeros((), dtype=torch.float64),)
    if len(parts) == 1 and parts[0].ndim == 0:
        return parts[0].expand(head.outputs, inputs + has_bias)
    if len(parts) == 1 and has_bias and parts[0].shape == (units, inputs + 1):
        parts = (parts[0][:, :-1], parts[0][:, -1])
    elif len(parts) == 1 and parts[0].shape == (units * (inputs + has_bias),):
        parts = (parts[0][: units * inputs].view(units, inputs), *[parts[0][units * inputs :]] * has_bias)
    if [tuple(part.flatten(1).shape if part.ndim > 2 else part.shape) for part in parts] != [
        (units, inputs),
        *[(units,)] * has_bias,
    ]:
        raise ValueError(
            f"{backbone.label}: prior_mean must match the head {head.layer.name!r}, a ({units}, {inputs}) weight "
            f"{'and' if has_bias else 'without'} a bias; got shapes {[tuple(p.shape) for p in options.prior_mean]}. "
            "Pass the anchor's layer, or its (weight, bias)."
        )
    return head.select(*parts)


class Accumulator:
    """Sums one member's curvature and feature clusters in float64, in memory that does not grow with the rows."""

    def __init__(self, backbone: Backbone, head: Head, task: Task, shared: Options, own: MemberOptions) -> None:
        self._backbone, self._head, self._task, self._shared, self._own = backbone, head, task, shared, own
        theta = head.theta(backbone.model)
        self._distance = float((theta - prior_mean(backbone, head, own)).square().sum())
        if own.prior_precision is None and not self._distance > 0:
            raise ValueError(
                f"{backbone.label}: the head {head.layer.name!r} equals the prior's mean, so the evidence cannot "
                "choose a prior. Train the model first, or pass prior_precision=."
            )
        outputs, width = theta.shape
        self._draws = count_draws(task, outputs, shared.draws_per_member)
        self.device = with_float64(named_tensor(backbone.model, head.layer.weight).device)
        groups = task.memberships(theta[:, 0]).shape[-1]
        shapes = STRUCTURES[shared.structure].sum_shapes(outputs, width) | Clusters.sum_shapes(groups, width)
        shapes["losses"] = (outputs,)
        self.sums = {
            name: torch.zeros(shape, dtype=torch.float64, device=self.device) for name, shape in shapes.items()
        }
        self._backend = Backend(task, shared.structure, shared.backend, outputs, width, self.device)
        # Small batches are gathered first: each call of a backend has a cost that does not depend on the rows.
        self._capacity = max(1024, 2**18 // (width + outputs)) if shared.backend == "closed_form" else 128
        # They wait in buffers of their own, since many small copies would fragment the heap under the backbones.
        self._phi, self._mean, self._variance = (
            torch.ones(self._capacity, columns, dtype=torch.float64, device=self.device)
            for columns in (width, outputs, 0 if shared.variance is None else outputs)
        )
        self._waiting = 0

    def add(self, features: HeadFeatures, targets: Targets | None, check: FiniteCheck, where: str) -> None:
        """Add a batch."""
        kept = None if targets is None else targets.kept
        for rows in chunks(len(features.mean) if kept is None else kept, self._capacity):
            inputs = features.inputs(rows)
            if self._waiting + len(inputs) > self._capacity:
                self.flush()
            inputs, mean = self._store(self._phi, inputs), self._store(self._mean, take(features.mean, rows))
            variance = None if features.variance is None else self._store(self._variance, take(features.variance, rows))
            self._waiting += len(mean)
            check.add(self._backbone, where, inputs, mean, None if variance is None else variance.log())
            if targets is not None:
                values = take(targets.values, rows).to(self.device, torch.float64, non_blocking=mean.is_cuda)
                self.sums["losses"] += self._task.losses(mean, variance, values).sum(0)

    def flush(self) -> None:
        """Add the rows that are waiting to the sums."""
        if not self._waiting:
            return
        phi, mean, variance = (buffer[: self._waiting] for buffer in (self._phi, self._mean, self._variance))
        self._waiting = 0
        with without_autocast(self.device):
            self._backend.add(self.sums, phi, mean, None if self._shared.variance is None else variance)
            if self._shared.structure != "kron":
                self.sums["inputs"].addmm_(phi.T, phi)
            memberships = self._task.memberships(mean)
            self.sums["cluster_sums"].addmm_(memberships.T, phi)
            self.sums["cluster_sizes"] += memberships.sum(0)

    def finish(self, rows: int, noise: Tensor, seed: int, digest: str) -> FittedMember:
        """Factorise the sums, which this uses up, and choose the prior."""
        sums, self.sums = self.sums, {}
        clusters = Clusters.from_sums(sums, rows)
        factors = self._head.scale_vector() * noise.rsqrt()
        curvature = STRUCTURES[self._shared.structure].from_sums(sums, rows, factors)
        given = self._own.prior_precision
        return FittedMember(
            head=self._head,
            digest=digest,
            curvature=curvature,
            prior_precision=evidence_optimum(curvature.eigenvalues(), self._distance) if given is None else given,
            tuned=given is None,
            clusters=clusters,
            points=standard_points(self._task, self._head.outputs, self._draws, seed),
            rows=rows,
            loss=float((sums["losses"].cpu() / noise).sum()),
        )

    def _store(self, buffer: Tensor, values: Tensor) -> Tensor:
        """Copy `values` below the waiting rows. The column for the bias, if there is one, keeps its ones."""
        return buffer[self._waiting : self._waiting + len(values), : values.shape[1]].copy_(values.to(self.device))
