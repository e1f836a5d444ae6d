"""One member's running sums over the training rows, and the posterior that they end in."""

import math

import torch
from torch import Tensor

from ..base.internals import named_tensor
from ..base.precision import at_least_float32, with_float64
from ..base.rows import chunks, take
from ..base.stacking import folded
from ..base.sums import Gathering, Sums, add_squares, zero_sums
from ..base.table import MemberFeatures
from ..extract.fingerprint import Fingerprint, kinds_of
from ..extract.head import Head, Part
from ..extract.model import WrappedModel
from ..novelty import clusters
from ..posterior import VocabularyKron, laplace_torch, structure_of
from ..predictive.gaussians import Component
from ..state.records import MemberFit, MemberOptions, Options
from ..tasks import Noise, Task
from ..tasks.roughness import add_roughness, roughness
from ..tasks.shortlists import COLUMNS, LIKELIEST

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
    """Sums one member's curvature and signals in float64, in memory that does not grow with the rows."""

    def __init__(
        self, source: WrappedModel, head: Head, task: Task, shared: Options, own: MemberOptions, rough: bool
    ) -> None:
        """If `rough`, it also learns where the member's errors are large."""
        self._source, self._head, self._task, self._own = source, head, task, own
        theta = head.theta(source.model)
        self._distance = float(theta.sub_(prior_mean(source, head, own)).square_().sum())
        if own.prior_precision is None and not self._distance > 0:
            raise ValueError(
                f"{source.label}: the head {head.name!r} equals the prior's mean, so the evidence cannot "
                "choose a prior. Train the model first, or pass prior_precision=."
            )
        outputs, width = theta.shape
        self._draws = task.count_draws(outputs, shared.draws_per_member)
        self.device = with_float64([*head.tensors(source.model), source.first_weight][0].device)
        self._structure = structure_of(shared.structure, task)
        shapes = {
            "curvature": self._structure.sum_shape(outputs, width),
            "inputs": (width, width),
            "losses": (outputs,),
        }
        shapes |= {"roughness": (width + 1, 2 * outputs + 1)} if rough else {}
        self._widths = (*(tap.size for tap in head.hooks), min(width - head.has_bias, clusters.HEAD_WIDTH))
        self._signal_sums = zero_sums(clusters.sum_shapes(task.groups(outputs), self._widths), self.device)
        self.sums, self._autodiff = zero_sums(shapes, self.device), None
        if shared.backend != "closed_form":
            like = self.sums["losses"]
            self._autodiff = laplace_torch.Autodiff(task, shared.structure, shared.backend, outputs, width, like)
        kept = COLUMNS if task.has_vocabulary else outputs
        columns = {"phi": width, "mean": kept, "targets": kept} | ({"variance": kept} if shared.variance else {})
        columns |= {"likeliest": LIKELIEST, "sizes": kept} if task.has_vocabulary else {}
        capacity = max(1024, 2**18 // (width + outputs)) if shared.backend == "closed_form" else 128
        add = self._add_in_brief if task.has_vocabulary else self._add_to_posterior
        self._for_posterior = Gathering(add, columns, capacity, self.device)
        columns = {"layers": sum(self._widths), "mean": kept}
        self._for_signals = Gathering(self._add_to_signals, columns, 1024, self.device)

    def add(self, found: MemberFeatures, targets: Tensor | None, counted: Tensor | None, shown: Tensor | None) -> None:
        """Add the `counted` rows of a batch to the posterior and the `shown` ones to the signals. None means all."""
        for rows in chunks(len(found.logits) if counted is None else counted, self._for_posterior.capacity):
            mean = take(found.logits, rows)
            self._for_posterior.put(
                phi=[found.phi(rows, at_least_float32(mean.dtype), mean.device)],
                mean=[mean],
                targets=[torch.full_like(mean, _UNLABELLED) if targets is None else take(targets, rows)],
                variance=[] if found.variance is None else [take(found.variance, rows)],
                likeliest=[take(found.brief[0], rows)] if found.brief else [],
                sizes=[take(found.brief[1], rows)] if found.brief else [],
            )
        for rows in chunks(len(found.logits) if shown is None else shown, self._for_signals.capacity):
            layers = [*found.earlier(rows), folded(found.inputs(rows), clusters.HEAD_WIDTH)]
            self._for_signals.put(layers=layers, mean=[take(found.logits, rows)])

    def flushed(self) -> list[Sums]:
        """Add the rows that are waiting, and return all sums."""
        self._for_posterior.flush()
        self._for_signals.flush()
        return [self.sums, self._signal_sums]

    def _add_to_posterior(self, phi: Tensor, mean: Tensor, targets: Tensor, variance: Tensor | None = None) -> None:
        known = ~targets.isnan()
        if self._autodiff is None:
            d, u = self._task.hessian(mean, variance)
            self._structure.add(self.sums["curvature"], phi, d if self._task.coupled else d * known, u)
        elif known.all():
            self._autodiff.add(self.sums["curvature"], phi, mean)
        else:
            raise ValueError("Some targets are missing, which only the default backend allows for.")
        add_squares(self.sums["inputs"], phi)
        losses = self._task.losses(mean, variance, targets)
        self.sums["losses"] += losses.where(targets != _UNLABELLED, 0).nansum(0)
        if "roughness" in self.sums:
            add_roughness(self.sums["roughness"], phi, mean - targets)

    def _add_in_brief(self, phi: Tensor, mean: Tensor, targets: Tensor, likeliest: Tensor, sizes: Tensor) -> None:
        logs = mean - (mean + sizes).logsumexp(1, keepdim=True)
        VocabularyKron.add_likeliest(self.sums["curvature"], likeliest.long(), logs[:, :LIKELIEST].exp())
        add_squares(self.sums["inputs"], phi)
        self.sums["losses"][0] -= (targets * logs).where(targets != _UNLABELLED, 0).nansum()

    def _add_to_signals(self, layers: Tensor, mean: Tensor) -> None:
        clusters.add_rows(self._signal_sums, layers, self._task.memberships(mean), self._widths)

    def _signals(self) -> dict[str, clusters.Clusters]:
        if not all(total.isfinite().all() for total in self._signal_sums.values()):
            raise ValueError(
                f"{self._source.label} has NaN or infinity in a layer that novelty reads, though its outputs are "
                "finite. Pass novelty_layers= with other layers, or () for none."
            )
        return {
            name: clusters.from_sums(self._signal_sums, view, self._widths) for name, view in clusters.VIEWS.items()
        }

    def finish(self, rows: int, noise: Noise | None, seed: int, digest: str) -> MemberFit:
        """Hand the sums, which this uses up, to laplace-torch, whose evidence then chooses the prior."""
        (sums, self.sums), head, model = (self.sums, {}), self._head, self._source.model
        level = torch.ones(head.outputs, dtype=torch.float64) if noise is None else noise.level
        factors = (head.scale_vector() * level.rsqrt()).to(self.device)
        loss = float((sums["losses"].cpu() / level).sum())
        rough = roughness(sums["roughness"], sums["inputs"]) if "roughness" in sums else None
        theta, centre = head.theta(model).to(self.device), prior_mean(self._source, head, self._own)
        trained = laplace_torch.TrainedHead(self._task, theta=theta, prior_mean=centre, rows=rows, loss=loss)
        curvature, laplace = self._structure.fit(trained, sums.pop("curvature"), sums.pop("inputs").div_(rows), factors)
        if (prior := self._own.prior_precision) is None:
            prior = curvature.best_prior(laplace, self._distance)
        del laplace  # Its copies of H and θ would add to the memory that the signals need next.
        component = Component(
            curvature=curvature,
            prior_precision=prior,
            tuned=self._own.prior_precision is None,
            scale=head.scale_vector(),
            width=theta.shape[1],
            points=self._task.points(head.outputs, self._draws, seed),
            signals=self._signals(),
            layers=self._widths,
            roughness=rough,
        )
        return MemberFit(head, Fingerprint(digest, kinds_of(model)), component, rows, loss)
