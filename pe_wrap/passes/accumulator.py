"""One member's running sums over the training rows, and the posterior that they end in."""

import math

import torch
from torch import Tensor

from ..base.internals import named_tensor
from ..base.rows import chunks, take
from ..base.settings import at_least_float32, with_float64
from ..base.sums import Gathering, Sums, add_squares, zero_sums
from ..base.table import MemberFeatures
from ..extract.head import Head, Part
from ..extract.model import WrappedModel
from ..extract.spec import MemberOptions, Options
from ..laplace import STRUCTURES, Likelihood, Noise, laplace_torch
from ..laplace.likelihood import TrainingRows
from ..laplace.mixture import Component
from ..laplace.noise import add_error_sizes, fit_error_scale
from ..ood import density

_UNLABELLED = math.inf
"""Stands for the targets of a batch that has none. Unlike a missing target, NaN, it leaves the curvature alone."""


def prior_mean(source: WrappedModel, head: Head, options: MemberOptions) -> Tensor:
    """Return θ₀, arranged as `Head.theta` is."""
    has_bias, part = head.has_bias, head.parts[0]
    units = len(named_tensor(source.model, part.layer.weight)) if head.is_one_layer else head.outputs
    inputs = head.width(source.model) - has_bias
    parts = options.prior_mean or (torch.zeros((), dtype=torch.float64),)
    if len(parts) == 1 and parts[0].ndim == 0:
        return parts[0].expand(head.outputs, inputs + has_bias)
    if len(parts) == 1 and has_bias and parts[0].shape == (units, inputs + 1):
        parts = (parts[0][:, :-1], parts[0][:, -1])
    elif len(parts) == 1 and parts[0].shape == (units * (inputs + has_bias),):
        weight, bias = parts[0][: units * inputs].view(units, inputs), parts[0][units * inputs :]
        parts = (weight, bias) if has_bias else (weight,)
    wanted = [(units, inputs), (units,)] if has_bias else [(units, inputs)]
    if [tuple(part.flatten(1).shape if part.ndim > 2 else part.shape) for part in parts] != wanted:
        raise ValueError(
            f"{source.label}: prior_mean must match the head {head.name!r}, a ({units}, {inputs}) weight "
            f"{'and' if has_bias else 'without'} a bias; got shapes {[tuple(p.shape) for p in options.prior_mean]}. "
            "Pass the anchor's layer, or its (weight, bias)."
        )
    return (part if head.is_one_layer else Part(part.layer)).select(*parts)


class Accumulator:
    """Sums one member's curvature and density in float64, in memory that does not grow with the rows."""

    def __init__(
        self,
        source: WrappedModel,
        head: Head,
        likelihood: Likelihood,
        shared: Options,
        own: MemberOptions,
        error_sizes: bool,
    ) -> None:
        """With `error_sizes`, it also learns where the member's errors are large."""
        self._source, self._head, self._likelihood, self._own = source, head, likelihood, own
        theta = head.theta(source.model)
        outputs, width = theta.shape
        self._distance = float(theta.sub_(prior_mean(source, head, own)).square_().sum())
        if own.prior_precision is None and not self._distance > 0:
            raise ValueError(
                f"{source.label}: the head {head.name!r} equals the prior's mean, so the evidence cannot "
                "choose a prior. Train the model first, or pass prior_precision=."
            )
        self._draws = likelihood.count_draws(outputs, shared.draws_per_member)
        self.device = with_float64([*head.tensors(source.model), source.first_weight][0].device)

        self._structure = likelihood.structure(STRUCTURES[shared.structure])
        shapes = {
            "curvature": self._structure.sum_shape(outputs, width),
            "inputs": (width, width),
            "losses": (outputs,),
        }
        shapes |= {"error_sizes": (width + 1, 2 * outputs + 1)} if error_sizes else {}
        self._sums = zero_sums(shapes, self.device)
        self._autodiff = None
        capacity = max(1024, 2**18 // (width + outputs))
        if shared.backend != "closed_form":
            like, capacity = self._sums["losses"], 128
            self._autodiff = laplace_torch.Autodiff(likelihood, shared.structure, shared.backend, outputs, width, like)
        self._for_posterior = Gathering(self._add_to_posterior, capacity, self.device)

        self._widths = density.layer_widths([hook.size for hook in head.hooks], width - head.has_bias)
        self._density_sums = zero_sums(density.sum_shapes(likelihood.clusters(outputs), self._widths), self.device)
        self._for_density = Gathering(self._add_to_density, 1024, self.device)

    def add(self, member: MemberFeatures, targets: Tensor | None, counted: Tensor | None, shown: Tensor | None) -> None:
        """Add the `counted` rows of a table to the posterior and the `shown` ones to the density. None means all."""
        optional = {"variance": member.variance} | (member.shortlist._asdict() if member.shortlist else {})
        for rows in chunks(len(member.logits) if counted is None else counted, self._for_posterior.capacity):
            mean = take(member.logits, rows)
            self._for_posterior.put(
                phi=[member.phi(rows, at_least_float32(mean.dtype), mean.device)],
                mean=[mean],
                targets=[torch.full_like(mean, _UNLABELLED) if targets is None else take(targets, rows)],
                **{name: [take(values, rows)] for name, values in optional.items() if values is not None},
            )
        for rows in chunks(len(member.logits) if shown is None else shown, self._for_density.capacity):
            layers = density.layer_pieces(member.earlier(rows), member.inputs(rows))
            self._for_density.put(layers=layers, mean=[take(member.logits, rows)])

    def flushed(self) -> list[Sums]:
        """Add the rows that are waiting, and return all sums."""
        self._for_posterior.flush()
        self._for_density.flush()
        return [self._sums, self._density_sums]

    def _add_to_posterior(self, **columns: Tensor) -> None:
        rows, sums = TrainingRows(**columns), self._sums
        if self._autodiff is None:
            self._likelihood.add_curvature(self._structure, sums["curvature"], rows)
        elif rows.targets.isnan().any():
            raise ValueError("Some targets are missing, which only the default backend allows for.")
        else:
            self._autodiff.add(sums["curvature"], rows.phi, rows.mean)
        add_squares(sums["inputs"], rows.phi)
        losses = self._likelihood.training_losses(rows).where(rows.targets != _UNLABELLED, 0)
        sums["losses"][: losses.shape[1]] += losses.nansum(0)
        if "error_sizes" in sums:
            add_error_sizes(sums["error_sizes"], rows.phi, rows.mean - rows.targets)

    def _add_to_density(self, layers: Tensor, mean: Tensor) -> None:
        density.add_rows(self._density_sums, layers, self._likelihood.memberships(mean), self._widths)

    def finish(self, rows: int, noise: Noise | None, seed: int) -> tuple[Component, float]:
        """Hand the sums, which this uses up, to laplace-torch, whose evidence then chooses the prior.

        The second result is the training loss.
        """
        sums, self._sums = self._sums, {}
        head, model = self._head, self._source.model
        level = torch.ones(head.outputs, dtype=torch.float64) if noise is None else noise.level
        factors = (head.scale_vector() * level.rsqrt()).to(self.device)
        loss = float((sums["losses"].cpu() / level).sum())
        error_scale = fit_error_scale(sums["error_sizes"], sums["inputs"]) if "error_sizes" in sums else None
        theta, centre = head.theta(model).to(self.device), prior_mean(self._source, head, self._own)
        trained = laplace_torch.TrainedHead(self._likelihood, theta=theta, prior_mean=centre, rows=rows, loss=loss)
        curvature, laplace = self._structure.fit(trained, sums.pop("curvature"), sums.pop("inputs").div_(rows), factors)
        if (prior := self._own.prior_precision) is None:
            prior = curvature.best_prior(laplace, self._distance)
        del laplace  # Its copies of H and θ would add to the memory that the density needs next.

        if not all(total.isfinite().all() for total in self._density_sums.values()):
            raise ValueError(
                f"{self._source.label} has NaN or infinity in a layer that novelty reads, though its outputs are "
                "finite. Pass novelty_layers= with other layers, or () for none."
            )
        component = Component(
            width=theta.shape[1],
            curvature=curvature,
            prior_precision=prior,
            tuned=self._own.prior_precision is None,
            scale=head.scale_vector(),
            points=self._likelihood.points(head.outputs, self._draws, seed),
            density=density.LayerDensity.of(self._density_sums, self._widths),
            error_scale=error_scale,
        )
        return component, loss
