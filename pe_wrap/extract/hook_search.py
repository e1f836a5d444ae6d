"""Chooses the earlier layers that novelty reads, and proves on a few rows that they can be read."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base.checks import brief, warn
from ..base.nested import common_length, map_leaves, take_rows, tensors
from ..base.settings import borrowed_randomness
from ..data.calls import Call
from ..data.language import DECODER_MASK
from .extractor import read
from .head import Head
from .hooks import ATTENTION_MASK, TAPPED, Activation, FeatureHook, Inputs, Padding, candidates, holds_a_mask
from .model import WrappedModel
from .operations import OWN, Function, name_of
from .recorder import Recorder, Wanted

MAX_WIDTH = 128
MAX_LOCAL_WIDTH = 64
"""Each token or pixel pays for its taps, so they are narrower."""
_FEWEST_CHANNELS = 4
_PICKS = ("getitem", "index_select", "gather", "take")
_PUTS = ("setitem", "scatter", "index_put", "index_add", "index_copy", "index_fill", "index_reduce")
_LOOKUPS = ("embedding", "one_hot")


class _Run(NamedTuple):
    fed: Call
    inputs: Inputs
    sights: dict[FeatureHook, Activation]
    outputs: Tensor
    """(B, *positions, C)."""
    compared: list[Padding]


def with_hooks(
    source: WrappedModel,
    call: Call,
    head: Head,
    names: Sequence[str] | None,
    among: Collection[str] | None,
    batch: Call,
) -> Head:
    """Return `head` with the layers in `names`, or else the first, middle and last that can be read.

    `call` has the rows of `batch` that the head was proved on. `among` names the weights that belong to this member,
    if the model holds several.
    """
    if names == () and head.position_axes == 1:
        return head
    cropped = any(few.shape[1:] != all_.shape[1:] for few, all_ in zip(tensors(call), tensors(batch), strict=True))
    with borrowed_randomness():
        trial = _Trial(source, head)
        whole = trial.first(call if cropped else batch)
        head = replace(head, sequence_first=head.position_axes == 2 and trial.is_sequence_first(whole))
        padding, readable = (None, {}) if head.sequence_first else trial.run(whole)
    failure = None if readable or head.sequence_first else trial.failure
    cause = f"the model failed on a few rows of the first batch: {type(failure).__name__}: {brief(failure)}"
    if names is None:
        wide = [tap for tap in readable if tap.width >= _FEWEST_CHANNELS and (among is None or tap.weight in among)]
        pool = [tap for tap in wide if readable[tap] is not F.embedding] or wide[:1]
        hooks = [pool[0], pool[len(pool) // 2], pool[-1]] if pool else []
        if failure and len(trial.weights) > len(head.layers):
            warn(f"{source.label}: novelty reads the head alone, as novelty_layers=() would ask, since {cause}")
    elif names and failure:
        raise ValueError(f"{source.label}: novelty_layers={list(names)} cannot be read, since {cause}") from failure
    else:
        hooks = sorted((_named(source, list(readable), name) for name in names), key=list(readable).index)
    return replace(head, hooks=tuple(dict.fromkeys(hooks)), padding=padding)


def _named(source: WrappedModel, readable: list[FeatureHook], name: str) -> FeatureHook:
    for whole, tap in product((name, f"backbone.{name}", f"{OWN}.{name}"), readable):
        if tap.weight == whole or tap.weight.startswith(f"{whole}."):
            return tap
    known = [tap.layer for tap in readable]
    raise ValueError(
        f"{source.label}: novelty_layers names {name!r}, but no linear, convolutional, recurrent or embedding layer of "
        "that name runs before the head on all rows in their order, with an input that other rows and padding do not "
        f"change. These do: {known if len(known) <= 12 else [*known[:6], '...', *known[-6:]]}."
    )


class _TrialTape(Recorder):
    """Also watches how the model indexes, and what it compares its inputs with.

    A few rows may tie in a sort, or all go to one expert, so their values cannot show that the model moves rows. What
    it computes from rows that it picked by an index is therefore not tapped, until another may have put them back.
    """

    def __init__(self, wanted: Wanted, padding: Padding | None, inputs: Inputs) -> None:
        super().__init__(wanted, padding, inputs)
        self.compared: list[Padding] = []
        self._rows, self._moved = common_length(inputs), dict[int, Tensor]()

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = name_of(func).strip("_"), tensors((args, kwargs))
        indexes = name.startswith(_PICKS + _PUTS + _LOOKUPS) and any(t.dtype in (torch.int, torch.long) for t in given)
        if indexes and not all(tensor.is_cpu for tensor in given):
            # An index out of range ends the process on CUDA. On the host it raises.
            host_args, host_kwargs = map_leaves(_on_host, (args, kwargs or {}))
            func(*host_args, **host_kwargs)
        if name in ("eq", "ne", "gt", "lt") and len(args) == 2 and isinstance(args[1], int | float):
            self._note_comparison(*args)
        moved = any(id(tensor) in self._moved for tensor in given)
        if moved and func in TAPPED:
            self.hooks.skip(given)
        result = super().__torch_function__(func, types, args, kwargs)
        picks = self._picks_rows(name, args)
        put_back = picks or (indexes and not name.startswith(_LOOKUPS))
        if (moved and not put_back) or (picks and not moved):
            self._moved |= {id(tensor): tensor for tensor in tensors(result)}
        return result

    def _note_comparison(self, tensor: Tensor, value: float) -> None:
        names = [name for name, given in self.hooks.inputs.items() if given is tensor]
        self.compared += [Padding(name, int(value)) for name in names if float(value).is_integer()]

    def _picks_rows(self, name: str, args: Any) -> bool:
        if not name.startswith(_PICKS) or len(args) < 2 or isinstance(args[0], nn.Parameter):
            return False
        index, *others = args[1] if isinstance(args[1], tuple) and args[1] else [args[1]]
        if name != "getitem":
            first_axis = isinstance(index, int) and index == 0
        else:
            alone = all(isinstance(other, slice) or other is ... for other in others)
            first_axis = alone and (isinstance(index, list) or getattr(index, "ndim", 0) == 1)
        return first_axis and args[0].shape[:1] == (self._rows,)


def _on_host(leaf: object) -> object:
    """Copy indices. Of floats the shape is enough."""
    if not isinstance(leaf, Tensor):
        return leaf
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu") if leaf.is_floating_point() else leaf.cpu().clone()


class _Trial:
    """Runs the model with a tap on every layer. One is kept if other rows, and padding, do not change what it reads."""

    def __init__(self, source: WrappedModel, head: Head) -> None:
        self._source, self._head = source, head
        self.weights = [name for name, weight in source.model.named_parameters() if weight.ndim > 1]
        hooks = [FeatureHook(name, MAX_WIDTH, axis) for name in self.weights for axis in (0, 1)]
        self._wanted = Wanted(source.model, head.layers, hooks)
        self.failure: Exception | None = None
        """What the model last raised on real rows."""

    def first(self, call: Call) -> _Run | None:
        """Run the first, middle and last rows, which differ also in a sorted batch."""
        rows = common_length(call)
        return self._run(take_rows(call, torch.tensor([0, (rows - 1) // 2, rows - 1]))) if rows else None

    def run(self, whole: _Run | None) -> tuple[Padding | None, dict[FeatureHook, object]]:
        """Return the padding, and each readable tap with its function, in the order of the pass."""
        if whole is None or len(whole.outputs) != 3:
            return None, {}
        # The positions of a sequence-to-sequence model's output are not those of its first input.
        if whole.outputs.ndim > 2 and any(name.startswith(("decoder", "tgt")) for name in whole.inputs):
            masked = whole.outputs.ndim == 3 and DECODER_MASK in self._source.signature.keywords
            return Padding(DECODER_MASK, 0, of_outputs=True) if masked else None, {}
        sequences = whole.outputs.ndim <= 3 and all(t.layout == torch.strided for t in whole.inputs.values())
        padding, base, unchanged = self._padding(whole) if sequences and whole.inputs else (None, whole, whole.sights)
        kept = set(unchanged)
        if base and sequences and base.outputs.ndim == 2:
            kept -= self._disturbed_by_own_padding(base, padding)
        self.failure = None
        # The second order is for a model that demands sorted rows.
        for order in ([2, 1, 1], [1, 2, 2]):
            if other := self._run(take_rows(whole.fed, torch.tensor(order)), padding):
                self.failure = None
                break
        if base is None or other is None:
            return padding, {}
        positions, found = tuple(base.outputs.shape[1:-1]), dict[str, tuple[FeatureHook, object]]()
        for tap, (values, function, grid) in base.sights.items():
            if tap in kept and tap in other.sights and self._close(values[order], other.sights[tap].values):
                local = bool(grid) and (grid == positions or (TAPPED[function] == 1 and len(grid) == len(positions)))
                width = min(values.shape[1], MAX_LOCAL_WIDTH if local else MAX_WIDTH)
                found.setdefault(
                    tap.weight, (tap._replace(width=width, local=local, varying=bool(grid) and not local), function)
                )
        return padding, dict(found.values())

    def is_sequence_first(self, whole: _Run | None) -> bool:
        """Tell whether the examples lie along the output's second axis: mixing the first changes them, or cannot."""
        if whole is None or len(whole.outputs) != 3:
            return whole is not None and whole.outputs.shape[1] == 3
        mixed, count = self._run(take_rows(whole.fed, torch.tensor([1, 2, 2]))), whole.outputs.shape[1]
        if mixed is None or self._close(whole.outputs[[1, 2, 2]], mixed.outputs):
            return False
        turned = self._run(map_leaves(lambda t: t.roll(1, 1) if _has_second_axis(t, count) else t, whole.fed))
        return turned is not None and self._close(whole.outputs.roll(1, 1), turned.outputs)

    def _padding(self, whole: _Run) -> tuple[Padding | None, _Run | None, Collection[FeatureHook]]:
        """Find what marks padding: positions that it marks must not change the outputs.

        Also return the run of the rows with that padding, and the taps that are as indifferent to it as the outputs.
        """
        inputs, per_position = whole.inputs, whole.outputs.ndim > 2
        # An output for each position often ignores the later ones whatever they hold, so the trial proves less.
        offered = candidates(self._source.model, inputs, () if per_position else whole.compared)
        marks = [(padding, declared) for padding, declared in offered if declared or not per_position]
        likely = [padding for padding, declared in marks if declared]
        for padding in dict.fromkeys(padding for padding, _ in marks):
            for length in padding.lengths(inputs):
                real = padding.real(inputs, length)
                left = real is not None and bool(real[:, -1].all() and not real[:, 0].all())
                short, long, kept = self._pair(whole, padding, length, left)
                if short is None or long is None:
                    continue
                follows = short.outputs.shape != long.outputs.shape
                if self._close(short.outputs, long.outputs[:, kept] if follows else long.outputs):
                    base = self._run(whole.fed, padding)
                    same = self._same(base if short is whole else short, long, [0, 1, 2])
                    return padding._replace(of_outputs=follows), base, same
                # A convolution or a recurrence may feel where padding starts, and not how much follows.
                if real is not None and self._quiet(short, long, ~real[:, 0 if left else -1]):
                    likely.append(padding)
        if not likely and ATTENTION_MASK in self._source.signature.keywords:
            likely.append(Padding(ATTENTION_MASK, 0))
        if not likely:
            return None, whole, whole.sights
        padding = likely[0]
        sizes = tuple(
            padding.lengths(inputs)[:1] if padding.input in inputs else next(iter(inputs.values())).shape[1:2]
        )
        follows = per_position and whole.outputs.shape[1:-1] == sizes
        fitting = {tap for tap, sight in whole.sights.items() if sight.positions in ((), (1,), sizes)}
        return padding._replace(of_outputs=follows), self._run(whole.fed, padding), fitting

    def _pair(self, whole: _Run, padding: Padding, length: int, left: bool) -> tuple[_Run | None, _Run | None, slice]:
        """Run the rows without and with further positions that are marked as padding, and say where the others lie.

        They are added, unless the model takes no longer rows. Then half of each row stands for the whole.
        """
        half = (length + 1) // 2
        for keep, total in ((length, length + half), (half, length)):
            kept = slice(total - keep, total) if left else slice(0, keep)
            places = torch.arange(total) - (total - length) * left
            call = _at_places(whole.fed, length, places)
            inputs = self._source.signature.named(call)
            given, marked = inputs[padding.input], padding.padded(inputs, kept)
            short = whole if keep == length else self._run(_at_places(whole.fed, length, places[kept]), padding)
            call = map_leaves(lambda leaf: marked if leaf is given else leaf, call)  # noqa: B023
            if short and keep < total and (long := self._run(call, padding)):
                return short, long, kept
        return None, None, kept

    def _disturbed_by_own_padding(self, base: _Run, padding: Padding | None) -> set[FeatureHook]:
        """Give rows that look padded more of the same. Return the taps that change where the output does not.

        This needs no mark, so it also covers padding that `padding` does not describe, as that of a second text.
        """
        disturbed = set[FeatureHook]()
        for rows, length, left in _filled_ends(base.inputs):
            places = (torch.arange(length + length // 2) - length // 2 * left).clamp(0, length - 1)
            long = self._run(_at_places(base.fed, length, places), padding)
            if long and (quiet := self._quiet(base, long, rows)):
                disturbed |= base.sights.keys() - self._same(base, long, quiet)
        return disturbed

    def _quiet(self, one: _Run, other: _Run, rows: Tensor) -> list[int]:
        """List those of the chosen `rows` whose output is the same in both runs."""
        return [row for row in range(3) if rows[row] and self._close(one.outputs[row], other.outputs[row])]

    def _same(self, one: _Run | None, other: _Run, rows: list[int]) -> set[FeatureHook]:
        pairs = [(tap, sight, other.sights.get(tap)) for tap, sight in (one.sights if one else {}).items()]
        return {tap for tap, first, second in pairs if second and self._close(first.values[rows], second.values[rows])}

    def _run(self, call: Call, padding: Padding | None = None) -> _Run | None:
        """Return None if the model cannot take this batch: it may need a fixed size, or the batch as a whole."""
        source, head, seen = self._source, self._head, []

        def watcher(fed: Call) -> _TrialTape:
            seen.append(map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, fed))
            return _TrialTape(self._wanted, padding, source.signature.named(fed))

        try:
            output, tape = source.call(call, head.input_options, watcher)
            found = read(source, output, tape, head)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.failure = error
            return None
        outputs = found.logits.unflatten(0, found.layout.positions)
        return _Run(seen[-1], source.signature.named(seen[-1]), tape.hooks.sights, outputs, tape.compared)

    def _close(self, one: Tensor, other: Tensor) -> bool:
        like = self._source.first_weight
        autocast = torch.is_autocast_enabled(like.device.type)
        eps = torch.finfo(torch.get_autocast_dtype(like.device.type) if autocast else like.dtype).eps
        tolerance = max(2e-3, 4 * eps) * one.float().norm()
        return one.shape == other.shape and bool((one - other).float().norm() <= tolerance)


def _has_second_axis(leaf: object, length: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.shape[1:2] == (length,)


def _filled_ends(inputs: Inputs) -> Iterator[tuple[Tensor, int, bool]]:
    """Yield the rows of a sequence that look padded, its length, and whether that is on the left.

    Padding is a value that fills several positions at one end of the rows, and occurs nowhere else.
    """
    for given, left in product(inputs.values(), (False, True)):
        if given.ndim in (2, 3) and given.numel() and not holds_a_mask(given):
            values = torch.atleast_3d(given.flip(1) if left else given)
            for filled in ((values == end).all(2) for end in values[:, -1]):
                if (filled.sum(1) > 2).any() and not (filled[:, :-1] & ~filled[:, 1:]).any():
                    yield filled[:, -1], given.shape[1], left
                    break


def _at_places(call: Call, length: int, places: Tensor) -> Call:
    """Take these `places` of each tensor's first axis of this `length` after the rows'. Those beyond it wrap around.

    A square mask has two such axes, and repeats its ends so that a causal one stays so.
    """

    def take(leaf: object) -> object:
        if not isinstance(leaf, Tensor) or length not in leaf.shape[1:]:
            return leaf
        if leaf.shape[1:][-2:] == (length, length) and holds_a_mask(leaf):
            index = places.clamp(0, length - 1).to(leaf.device)
            return leaf.index_select(-2, index).index_select(-1, index)
        return leaf.index_select(1 + leaf.shape[1:].index(length), (places % length).to(leaf.device))

    return map_leaves(take, call)
