"""What a pass needs besides the state: the models, and the way to read data for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..base.features import HeadFeatures
from ..base.precision import without_autocast
from ..base.progress import with_progress
from ..base.randomness import borrowed_randomness
from ..capture.borrowing import eval_mode
from ..capture.fingerprint import digests, matches
from ..capture.forward import features_of
from ..capture.source import Source
from ..data.batches import batches
from ..data.calls import Call, Collate, Unpack
from ..data.columns import aligned
from ..data.examples import Collator, is_text
from ..data.indexed import Indexed
from ..predictive.gaussians import Gaussians
from ..predictive.mixture import Mixture
from ..state.records import State
from .batch import Batch, check_agreement
from .ranks import Ranks

_MIXTURES: WeakKeyDictionary[State, Mixture] = WeakKeyDictionary()


@dataclass(frozen=True)
class Runner:
    """Runs the sources for the members of a state. It holds nothing that was learnt."""

    sources: tuple[Source, ...]
    unpack: Unpack | None = None
    collate: Collate | None = None
    progress: bool | None = None
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def device(self) -> torch.device:
        """Where predictions are computed: with the first model."""
        return self.sources[0].first_weight.device

    @property
    def backbone(self) -> torch.nn.Module | None:
        """The module that all models read, as it was given."""
        return self.sources[0].backbone

    def of(self, state: State) -> list[Source]:
        """Return each member's source."""
        return [self.sources[member.source] for member in state.members]

    def batches(self, state: State, data: Any, name: str, keep_empty: bool = False) -> Iterator[Batch]:
        """Read `data`, which messages call `name`."""
        options, columns, fit = state.options, state.options.columns, state.fit
        ndim = fit.ndim if fit and self.unpack is None else None
        items, total = batches(data, options.batch_size, name, self.collate, ndim)
        for number, item in enumerate(with_progress(items, name, total, self.progress)):
            if self.collate and is_text(item):
                item = Collator(self.collate)([item] if isinstance(item, str) else list(item))
            call, targets = self.sources[0].signature.split(item, self.unpack, fit.inputs if fit else 1)
            extras = self.unpack is None and isinstance(item, tuple | list) and len(item) > len(call.args) + 1
            columns = columns.completed(call, targets)
            call, targets = aligned(call, columns.inputs), aligned(targets, columns.targets)
            if keep_empty or not call.is_empty():
                yield Batch(call, targets, f"batch {number} of {name}", options.ignore_index, columns, extras)

    def indexed(self, state: State, data: Any, name: str) -> Indexed:
        """Find the data set in `data`."""
        return Indexed.of(data, state.options.batch_size, name, self.collate, state.options.columns)

    def check(self, state: State, thorough: bool = False) -> list[torch.nn.Module]:
        """Check that the models are the ones that were fitted, by a sample of the weights unless `thorough`.

        Return their modules.
        """
        pairs = [(self.sources[member.source], member.fitted) for member in state.members]
        for (source, own), digest in zip(pairs, digests(s.model for s, _ in pairs) if thorough else (), strict=False):
            if not matches(digest, own.fingerprint.digest):
                raise source.changed()
        return [module for source, own in pairs for module in source.unchanged_modules(own.fingerprint, own.head)]

    @contextmanager
    def reading(self, state: State) -> Iterator[None]:
        """Check the models and hold them in eval mode, for a pass over data."""
        with computing(), eval_mode(self.check(state)):
            yield

    def features(self, state: State, call: Call, tapped: bool = True) -> list[HeadFeatures]:
        """Run each source once, and unless `tapped` skip what only novelty needs. The caller holds eval mode."""
        sources = self.of(state)
        features = features_of(sources, [member.fitted.head for member in state.members], call, tapped)
        check_agreement(sources, features)
        return features

    def gaussians(self, state: State, prior_factor: float, novelty: bool = True) -> Gaussians:
        """Prepare the members' posteriors and, for `novelty`, what they learnt of ordinary rows."""
        components = [member.fitted.component for member in state.members]
        components = components if novelty else [replace(component, signals={}) for component in components]
        # Tensors made in inference mode could not be used by a later differentiable call.
        with torch.inference_mode(False), torch.no_grad(), without_autocast(self.device):
            like = torch.empty(0, dtype=state.fitted.dtype, device=self.device)
            return Gaussians(state.fitted.task, components, prior_factor, like)

    def mixture(self, state: State) -> Mixture:
        """Return the predictive, which is built on first use and again when the models have moved."""
        mixture = _MIXTURES.get(state)
        if mixture is None or mixture.weights.device != self.device:
            gaussians = self.gaussians(state, state.applied.prior_factor, novelty=state.calibration is not None)
            with torch.inference_mode(False):
                mixture = Mixture(gaussians, state.weights, state.applied)
            _MIXTURES[state] = mixture
        return mixture


@contextmanager
def computing() -> Iterator[None]:
    """Work without gradients, and leave the random generators as they were."""
    with torch.inference_mode(False), torch.no_grad(), borrowed_randomness():
        yield
