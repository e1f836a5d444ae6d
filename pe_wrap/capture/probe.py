"""Finds a model's head on a few rows, and proves it by really changing the head's weights."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.nested import common_length, map_leaves, take_rows
from ..base.precision import CPU, without_autocast
from ..base.randomness import borrowed_randomness
from ..base.rows import ALL
from ..data.calls import UNPACK_REMEDY, Call
from ..data.conversion import Feeding, convert, needs_cast
from .head import Head
from .operations import Function
from .outputs import MAIN_KEYS, Path, Unexplained, float_outputs
from .source import WRAP_REMEDY, Source
from .survey import Layer, Survey
from .tail import Tail
from .tape import Tape

_ROWS = 3
_CANDIDATES = 6
"""How many of the last layers are tried for one output."""


def find_head(source: Source, call: Call, name: str | None, where: str) -> Head:
    """Return the head that explains the model's output, or raise an error that says why none does."""
    source.feeder.forget()
    with borrowed_randomness():
        if (common_length(call) or 0) > _ROWS:
            # Not every batch can be cut (a graph, a fixed batch size), so the whole one has the last word.
            with suppress(ValueError):
                return _Probe(source, take_rows(call, slice(_ROWS)), where).find(name)
        return _Probe(source, call, where).find(name)


class _Probe:
    def __init__(self, source: Source, call: Call, where: str) -> None:
        self.source, self.call, self.label, self.where = source, call, source.label, where
        self.feeding = Feeding(cast=not self._takes_own_types(), clone=True)
        output, self.survey = self._run(lambda _: Survey(source.model))
        self.outputs = {path: t for path, t in float_outputs(output) if t.ndim or not path}
        if not self.outputs:
            raise ValueError(
                f"{self.label} returned {type(output).__name__}, with no floating-point tensor. {WRAP_REMEDY}"
            )

    def find(self, name: str | None) -> Head:
        paths = sorted(
            self.outputs, key=lambda p: MAIN_KEYS.index(p[-1]) if p and p[-1] in MAIN_KEYS else len(MAIN_KEYS)
        )
        if name is not None:
            return self._find_named(name, paths)
        named = bool(paths[0]) and paths[0][-1] in MAIN_KEYS
        features = [] if named else [path for path in paths if self._is_features(path)]
        # An embedding beside the logits and logits beside a second head that reads them look the same.
        rivals = [head for path in features for head in self._passing(path, self._last_layers(path))[0]]
        path = next(path for path in paths if path not in features)
        if not named and path and isinstance(path[-1], str) and self.source.variance is None:
            others = [p for p in paths if p != path and p not in features]
            rivals += [head for p in others for head in self._passing(p, self._last_layers(p))[0]]
        head = self._choose(path, self._last_layers(path))
        if rivals:
            raise self._several([*rivals, head], "returns the outputs of several layers")
        return head

    def _find_named(self, name: str, paths: list[Path]) -> Head:
        layers = self.survey.layers
        bare = name.removeprefix("_orig_mod.").removeprefix("module.").removeprefix("_orig_mod.")
        for wanted in (name, bare):
            matches = [layer for layer in layers if wanted in (layer.name, layer.weight)]
            matches = matches or [layer for layer in layers if layer.name.startswith(f"{wanted}.")]
            if matches:
                break
        else:
            raise ValueError(
                f"{self.label} runs no linear layer or 1×1 convolution named {name!r}. "
                f"The last that it runs are {[layer.name for layer in layers[-5:]]}; pass one of those as head=."
            )
        for path in paths:
            if last := [layer for layer in self._last_layers(path) if layer in matches]:
                return self._choose(path, last)
        return self._choose(paths[0], [matches[-1]])

    def _last_layers(self, path: Path) -> list[Layer | None]:
        return self.survey.last_layers(self.outputs[path])[:_CANDIDATES]

    def _is_features(self, path: Path) -> bool:
        tensor = self.outputs[path]
        return any(self.survey.feeds_a_layer_of(tensor, other) for other in self.outputs.values())

    def _choose(self, path: Path, layers: list[Layer | None]) -> Head:
        if not layers:
            raise ValueError(
                f"{self.label}: no linear layer or 1×1 convolution gives its output, so it has no head to put a "
                f"posterior on. {WRAP_REMEDY}"
            )
        heads, causes = self._passing(path, layers)
        # An adapter such as LoRA adds its own branch to the layer that it wraps.
        for head in heads:
            owner, _, leaf = head.layer.name.rpartition(".")
            if leaf == "base_layer" and all(other.layer.name.startswith(owner) for other in heads):
                return head
        if len(heads) > 1:
            raise self._several(heads, "adds up several heads")
        if not heads:
            raise ValueError(f"{self.label}: {causes[0]}. {WRAP_REMEDY}")
        return heads[0]

    def _passing(self, path: Path, layers: list[Layer | None]) -> tuple[list[Head], list[str]]:
        heads, causes = [], []
        for layer in layers:
            if layer is None:
                causes.append(
                    "its last linear layer uses a weight that is computed on each pass, as in a cosine head or under "
                    "weight normalisation, so the output is not linear in the model's own weights"
                )
                continue
            try:
                heads.append(self._verify(path, layer))
            except Unexplained as error:
                causes.append(f"the layer {layer.name!r} does not explain the output: {error}")
        return heads, causes

    def _several(self, heads: list[Head], cause: str) -> ValueError:
        names = " and ".join(repr(head.layer.name) for head in heads)
        return ValueError(f"{self.label} {cause}, {names}. Pass head= to say which one gets the posterior.")

    def _verify(self, path: Path, layer: Layer) -> Head:
        head = Head(layer, path, ndim=0, axis=None, outputs=0)
        weights = head.tensors(self.source.model)
        output, tape = self._run(lambda _: Tape(weights[0]))
        result, _ = self.source.main_output(output, tape, head)
        if tape.output.ndim < 2:
            raise ValueError(
                f"{self.label}: the input of {layer.name!r} has no batch axis. Pass batches, a Dataset or an (X, y) "
                "pair, not a list of single rows."
            )
        if not tape.output.isfinite().all() or result.isnan().any():
            raise ValueError(f"{self.label} gave NaN or infinity on {self.where}. Check its inputs and weights.")
        squeezed = result.ndim == 0 or (
            result.ndim == 1 and len(tape.output) == 1 and tape.output.shape[tape.axis] > 1 and len(result) > 1
        )
        shape = torch.Size([1]) + result.shape if squeezed else result.shape
        with without_autocast(result.device):
            head = Tail(tape, result, shape).measure(Head(layer, path, len(shape), None, 0))
        self._change_weights(head, weights, output, tape)
        return replace(head, feeding=self.feeding._replace(clone=self.survey.writes_inputs))

    def _change_weights(self, head: Head, weights: list[Tensor], output: Any, tape: Tape) -> None:
        """Check that the features predict the effect of a real change of the head's weights."""
        before = self.source.read(output, tape, head)
        generator = torch.Generator().manual_seed(0)
        reach = 4 * (1 + float(tape.output.abs().max()))
        # float16 overflows early, so the change must leave room for whatever scales the head's output.
        reach *= min(1.0, torch.finfo(before.mean.dtype).max / (100 * (1 + float(before.mean.abs().max()))))
        norm = float(tape.features.float().square().mean().sqrt()) * weights[0][0].numel() ** 0.5
        sizes = (min(reach / norm, 1e3) if norm else 1.0, reach)
        changed = [
            weight + (size * torch.randn(weight.shape, generator=generator)).to(weight)
            for weight, size in zip(weights, sizes, strict=False)
        ]
        swaps = {id(old): new for old, new in zip(weights, changed, strict=True)}
        output, (tape, _) = self._run(lambda _: _both(Tape(changed[0]), _Swap(swaps)))
        after = self.source.read(output, tape, head)
        step = head.select(*changed) - head.select(*weights)
        rows = ALL if len(before.mean) <= 1024 else torch.linspace(0, len(before.mean) - 1, 1024).long()
        expected = before.phi(rows, torch.float64, CPU) @ step.T * head.scale_vector()
        if after.mean.shape == before.mean.shape:
            old, new = (features.mean[rows].cpu().double() for features in (before, after))
            eps = max(torch.finfo(tensor.dtype).eps for tensor in (tape.output, before.mean))
            allowed = max(8 * eps, 3e-3) * expected.abs().amax(0) + 4 * eps * (old.abs() + new.abs())
            if ((new - old - expected).abs() <= allowed).all():
                return
        raise Unexplained(
            "changing its weights does not move the output as a linear layer's would. The weights may be used "
            "elsewhere too (tied embeddings), or the model may be random even in eval mode"
        )

    def _takes_own_types(self) -> bool:
        """Tell whether the model runs on floats of another type than its weights, as one that normalises them may."""
        source, like = self.source, self.source.first_weight
        if needs_cast(self.call, like):
            for reading in source.signature.readings(self.call).values():
                with suppress(Exception):
                    args, kwargs = convert(reading, like, source.wants_indices, Feeding(cast=False, clone=True))
                    source.model(*args, **kwargs)
                    return True
        return False

    def _run(self, watcher: Any) -> tuple[Any, Any]:
        try:
            return self.source.call(self.call, self.feeding, watcher)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"{self.label} failed on the first batch, called as {self.call.describe()}: "
                f"{type(error).__name__}: {error}\nIf those are not its inputs: {UNPACK_REMEDY}"
            ) from error


class _Swap(TorchFunctionMode):
    """Substitutes some tensors in every torch call of this thread, which leaves the model itself untouched."""

    def __init__(self, swaps: dict[int, Tensor]) -> None:
        self._swaps = swaps

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(lambda leaf: self._swaps.get(id(leaf), leaf), (args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def _both(outer: Tape, inner: _Swap) -> Iterator[tuple[Tape, _Swap]]:
    with outer, inner:
        yield outer, inner
