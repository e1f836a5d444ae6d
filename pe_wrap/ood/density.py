"""A member's density of ordinary features, and how far rows lie from it.

It has Gaussians with a mean for each predicted class and one covariance (Lee et al., 2018), which need only plain sums.
The classes are the member's own soft predictions, so no label is needed. N members, B rows, F features of all layers,
G clusters, K signals.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..base.rows import folded, side_by_side, stack
from ..base.sums import Shapes, Sums, add_squares
from .signals import SIGNALS, Signal

_HEAD_WIDTH = 256
"""The most of the head's features that stand beside the earlier layers'."""
_RIDGE = 1e-3
"""The share of a layer's mean variance that is added in each of its directions, given ample rows."""
_FEWEST = 2.5
"""The rows from which a class has a centre of its own."""
_COPIES = 0.05
"""A class whose scatter is under this share of the usual one may be one row that a sampler drew again and again."""
FLOOR = 1e-2
"""A typical squared distance is the number of active features, so this only hides rounding."""

Widths = tuple[int, ...]
"""The number of features that each layer has among those of all layers. The head's come last."""


class Distances(ABC):
    """All members' densities, ready to run in one type and on one device."""

    signals: Sequence[Signal]

    @abstractmethod
    def __call__(
        self, phi: Tensor, earlier: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], memberships: Tensor
    ) -> Tensor:
        """Return (N, B, K) from φ, each member's earlier layers and head's inputs, and the (N, B, G) memberships."""


class Density(ABC):
    """What one member has learnt of ordinary features. Subclasses are frozen dataclasses."""

    joins_logits: ClassVar[bool] = True
    """Whether the likelihood's own signals are ranked beside its distances."""
    widths: Widths

    @classmethod
    @abstractmethod
    def distances(cls, members: Sequence[Any], like: Tensor) -> Distances:
        """Prepare the members' densities in the type and on the device of `like`."""

    @abstractmethod
    def growing(self, rows: int) -> Growth:
        """Prepare to add rows to a density of so many."""


Growth = Callable[[Tensor, Tensor, float, int], Density]
"""Takes rows as `add_rows` does, how many the density's own weigh as beside them, and how many all weigh as."""


class View(NamedTuple):
    """A way to look at the layers' features."""

    signal: str
    """The name of the log of the expected squared distance."""
    relative: str | None = None
    """The name of that distance less the one under a single Gaussian (Ren et al., 2021), if it is wanted."""
    unit: bool = False
    """Whether each layer is first scaled to length 1 (Müller and Hein, 2025). A ReLU network answers a foreign input
    with weak features, which as they are lie close to every class."""
    layers: slice = slice(None)
    """Those that it keeps. The earliest still sees what later ones have learnt to ignore."""


VIEWS = {
    "layers": View("feature_distance", relative="between_classes"),
    "pattern": View("feature_pattern", unit=True),
    "early": View("early_layer", layers=slice(1)),
}


@dataclass(frozen=True)
class Clusters:
    """One member's training rows in a view with V entries, in float64."""

    whitening: Annotated[Tensor, "V V"]
    centres: Annotated[Tensor, "G V"]
    weights: Annotated[Tensor, "G"]
    """The clusters' shares of the rows."""


@dataclass(frozen=True)
class LayerDensity(Density):
    """Clusters of the head's input and some earlier layers, in each of the `VIEWS`."""

    widths: Widths
    views: Mapping[str, Clusters]

    @classmethod
    def of(cls, sums: Sums, widths: Widths) -> Self:
        """Finish the sums of `add_rows`."""
        return cls(widths, {name: _clusters(sums, view, widths) for name, view in VIEWS.items()})

    @classmethod
    def distances(cls, members: Sequence[LayerDensity], like: Tensor) -> Distances:
        return _LayerDistances(members, like)

    def growing(self, rows: int) -> Growth:
        means = self._mean_sums(rows)

        def grown(layers: Tensor, memberships: Tensor, counted_as: float, total: int) -> Density:
            sums = {name: counted_as * own for name, own in means.items()}
            add_rows(sums, layers, memberships, self.widths)
            return self.of({name: own * total / (counted_as + len(layers)) for name, own in sums.items()}, self.widths)

        return grown

    def _mean_sums(self, rows: int) -> Sums:
        """Undo `of` for a density of so many `rows`, and weigh them as one."""
        squares, totals = [], []
        weights, size = self.views["layers"].weights, sum(self.widths)
        ridge = _ridge(size, rows)
        for own in (self.views["layers"], self.views["pattern"]):
            factor = torch.linalg.solve_triangular(own.whitening, torch.eye(size, dtype=weights.dtype), upper=True)
            within = factor.T @ factor
            for variances in within.diagonal().split(self.widths):
                variances -= (variances.mean() * ridge / (1 + ridge)).minimum(variances.min())
            totals.append(weights[:, None] * own.centres)
            squares.append(within + totals[-1].T @ own.centres)
        sums = {"squares": torch.stack(squares), "totals": torch.stack(totals), "sizes": weights}
        means = weights * self.views["early"].centres.square().sum(1)  # Each class is given the usual scatter.
        sums["lengths"] = means + weights * (squares[0].diagonal()[: self.widths[0]].sum() - means.sum())
        return sums


def layer_widths(earlier: Sequence[int], inputs: int) -> Widths:
    """Return those of the result of `layer_pieces`."""
    return (*earlier, min(inputs, _HEAD_WIDTH))


def layer_pieces(earlier: Sequence[Tensor], inputs: Tensor) -> list[Tensor]:
    """Return what a member's density reads of its earlier layers and its head's inputs, each (B, width)."""
    return [*earlier, folded(inputs, _HEAD_WIDTH)]


def sum_shapes(clusters: int, widths: Widths) -> Shapes:
    """Return the shapes of the sums. A first axis of 2 is the features as they are, and then scaled to length 1."""
    size = sum(widths)
    return {"squares": (2, size, size), "totals": (2, clusters, size), "sizes": (clusters,), "lengths": (clusters,)}


def add_rows(sums: Sums, layers: Tensor, memberships: Tensor, widths: Widths) -> None:
    """Add rows with the (B, F) features `layers`, which this overwrites, and their (B, G) shares in the clusters."""
    sums["sizes"] += memberships.sum(0)
    sums["lengths"] += layers[:, : widths[0]].square().sum(1) @ memberships
    for unit in (False, True):
        for layer in layers.split(list(widths), dim=1) if unit else ():
            layer /= torch.linalg.vector_norm(layer, dim=1, keepdim=True).clamp(min=1e-12)
        add_squares(sums["squares"][int(unit)], layers)
        sums["totals"][int(unit)].addmm_(memberships.T, layers)


def _clusters(sums: Sums, view: View, widths: Widths) -> Clusters:
    """A class of hardly any rows gets the others' mean as its centre, since its own would be one of those rows."""
    has_centre, widths = _has_centre(sums, widths[0])[:, None], widths[view.layers]
    rows, sizes, kept = sums["sizes"].sum(), sums["sizes"][:, None], slice(sum(widths))
    totals, second = sums["totals"][int(view.unit), :, kept], sums["squares"][int(view.unit), kept, kept] / rows
    is_common = has_centre | ~has_centre.any()
    others = (totals * is_common).sum(0) / (sizes * is_common).sum()
    centres = torch.where(has_centre, totals / sizes.clamp(min=_FEWEST), others)
    across = centres.T @ totals
    within = second - (across + across.T - (centres * sizes).T @ centres) / rows
    # Each layer has its own ridge, so that their units do not matter. Few rows need more of it.
    ridge = _ridge(len(within), float(rows))
    for variances, squares in zip(*(m.diagonal().split(widths) for m in (within, second)), strict=True):
        variances += ridge * variances.mean().clamp(min=0) + 1e-9 * squares.mean() + 1e-30
    identity = torch.eye(len(within), dtype=within.dtype, device=within.device)
    whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(within), identity, upper=False).T
    return Clusters(whitening.cpu().contiguous(), centres.cpu(), (sizes[:, 0] / rows).cpu())


def _has_centre(sums: Sums, width: int) -> Tensor:
    """Mark the classes with several distinct rows, judged by their scatter in the earliest layer, of this `width`."""
    sizes = sums["sizes"].clamp(min=1e-30)
    scatter = sums["lengths"] - sums["totals"][0, :, :width].square().sum(1) / sizes
    return (sizes >= _FEWEST) & (scatter / sizes >= _COPIES * scatter.sum().clamp(min=0) / sizes.sum())


def _ridge(features: int, rows: float) -> float:
    return _RIDGE * (1 + 10 * features / rows)


def _layer_owners(widths: Sequence[Widths], like: Tensor) -> Tensor:
    """Return (members, F, layers): 1 where a feature belongs to a layer."""
    return stack([torch.eye(len(own)).repeat_interleave(torch.tensor(own), dim=0) for own in widths], like)


class _Terms(NamedTuple):
    """‖z − c‖² = ‖z‖² − 2 z·c + ‖c‖² for a whitened row z and centre c, so one product serves every centre."""

    origin: Tensor
    """(1, V): what is taken from a row first."""
    matrix: Tensor
    """(V, G + V): from there to each −2 z·c, and to z."""
    constants: Tensor
    """(1, G + V): each ‖c‖², and zeros."""
    of_clusters: Tensor
    """(G, K): 1 for the signals that hold the first G terms, averaged by the row's memberships."""
    of_squares: Tensor
    """(V, K): what each z² counts in each signal."""


class _LayerDistances(Distances):
    def __init__(self, members: Sequence[LayerDensity], like: Tensor) -> None:
        self._names = list[str]()
        for name, view in VIEWS.items():
            several = len(members[0].views[name].weights) > 1
            self._names += [view.signal, view.relative] if view.relative and several else [view.signal]
        self.signals = [SIGNALS[name] for name in self._names]
        logs, widths = {view.signal for view in VIEWS.values()}, [member.widths for member in members]
        self._is_log = torch.tensor([name in logs for name in self._names]).to(like.device)
        self._owners = _layer_owners(widths, like)
        self._zeros = like.new_zeros(1, 1, len(self._names))
        # Without earlier layers, the earliest is all there is, and its distance is not computed twice.
        alone, self._views = all(len(own) == 1 for own in widths), list[tuple[bool, _Terms]]()
        for name, view in VIEWS.items():
            if name != "early" or not alone:
                signals = {view.signal, VIEWS["early"].signal} if alone and name == "layers" else {view.signal}
                terms = zip(*(self._terms(member.views[name], view, signals) for member in members), strict=True)
                self._views.append((view.unit, _Terms(*(stack(column, like) for column in terms))))

    def __call__(
        self, phi: Tensor, earlier: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], memberships: Tensor
    ) -> Tensor:
        total, owners = self._zeros, self._owners
        layers = side_by_side(list(map(layer_pieces, earlier, inputs)), owners.shape[1], total)
        for unit, terms in self._views:
            # A narrower member's matrix is padded with zeros, which drop what is left of its next layer.
            size = terms.origin.shape[2]
            values = layers if size == layers.shape[2] else layers[..., :size]
            if unit:
                values = values * torch.bmm(torch.bmm(values * values, owners).clamp(min=1e-24).rsqrt(), owners.mT)
            products = torch.baddbmm(terms.constants, values - terms.origin, terms.matrix)
            linear, white = products.split_with_sizes([memberships.shape[2], size], dim=2)
            total = torch.baddbmm(total, linear * memberships, terms.of_clusters)
            total = torch.baddbmm(total, white * white, terms.of_squares)
        return torch.where(self._is_log, total.clamp(min=FLOOR).log(), total)

    def _terms(self, clusters: Clusters, view: View, signals: set[str]) -> _Terms:
        origin, whitening = clusters.weights[None] @ clusters.centres, clusters.whitening
        own = origin.new_tensor([name in signals for name in self._names])
        relative = origin.new_tensor([name == view.relative for name in self._names])
        centres, of_squares = (clusters.centres - origin) @ whitening, own.expand(len(whitening), -1)
        if relative.any():
            # Along the axes of the centres' covariance, one Gaussian has the variances 1 + v. So the two distances
            # differ by z² v / (1 + v), and nothing large is subtracted.
            axes, sizes, _ = torch.linalg.svd(centres.T * clusters.weights.sqrt())
            variances = torch.nn.functional.pad(sizes.square(), (0, len(axes) - len(sizes)))
            whitening, centres = whitening @ axes, centres @ axes
            of_squares = of_squares + (variances / (1 + variances))[:, None] * relative
        return _Terms(
            origin=origin,
            matrix=torch.cat([-2 * whitening @ centres.T, whitening], dim=1),
            constants=torch.cat([centres.square().sum(1)[None], torch.zeros_like(origin)], dim=1),
            of_clusters=(own + relative).expand(len(centres), -1),
            of_squares=of_squares,
        )
