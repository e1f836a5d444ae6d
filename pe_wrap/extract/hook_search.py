"""Chooses the earlier layers that novelty reads, and finds what marks padding, by running the model on three rows.

Each rule has its experiment:

    rule                                                         what is done to the rows
    no layer is read if the sequence comes first                 their first axis is mixed, then their second rolled
    no layer is read if the model decodes another sequence       one input gets another length than the others
    padding is what the outputs ignore, and a layer must too     positions that are marked as padding are added
    a layer's input for one row must not depend on other rows    they are reordered, and one is repeated
"""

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
from .extractor import read_head
from .head import Head
from .hooks import CHANNEL_AXES, FeatureHook, Hooks, Inputs, Padding, candidates, holds_a_mask
from .huggingface.config import has_encoder_decoder
from .huggingface.language import ATTENTION_MASK, DECODER_INPUTS, DECODER_MASK
from .model import REFUSALS, WrappedModel
from .operations import OWN, Function, name_of
from .recorder import Recorder, WatchList

MAX_WIDTH = 128
MAX_LOCAL_WIDTH = 64
"""Each token or pixel pays for its hooks, so they are narrower."""
_FEWEST_CHANNELS = 4
_ROWS = [0, 1, 2]
_PICKS = ("getitem", "index_select", "gather", "take")
_PUTS = ("setitem", "scatter", "index_put", "index_add", "index_copy", "index_fill", "index_reduce")
_LOOKUPS = ("embedding", "one_hot")

Readable = dict[FeatureHook, Function]
"""The hooks that passed, in the order of the pass, each with the call that it reads."""


def with_hooks(
    wrapped: WrappedModel,
    call: Call,
    head: Head,
    names: Sequence[str] | None,
    among: Collection[str] | None,
    batch: Call,
) -> Head:
    """Return `head` with its padding, and the layers in `names`, or else the first, middle and last that can be read.

    `call` has the rows of `batch` that the head was found on. `among` names the weights that belong to this member,
    if the model holds several.
    """
    if names == () and head.position_axes == 1:
        return head
    cropped = any(few.shape[1:] != all_.shape[1:] for few, all_ in zip(tensors(call), tensors(batch), strict=True))
    search, readable = _HookSearch(wrapped, head), Readable()
    try:
        with borrowed_randomness():
            whole = search.three_rows(call if cropped else batch)
            if whole is not None and search.is_sequence_first(whole):
                head = replace(head, sequence_first=True)
            elif whole is None or len(whole.outputs) != 3:
                pass  # The inputs have no rows, or the outputs have other ones, as a graph's nodes do.
            elif search.decodes_another_sequence(whole):
                head = replace(head, padding=_decoder_padding(wrapped, whole))
            else:
                padding, unaffected = search.find_padding(whole)
                head = replace(head, padding=padding)
                readable = {} if names == () else search.readable(whole, padding, unaffected)
    except _ModelFailed as failure:
        error = failure.__cause__
        cause = f"the model failed on a few rows of the first batch: {type(error).__name__}: {brief(error)}"
        if names:
            raise ValueError(f"{wrapped.label}: novelty_layers={list(names)} cannot be read, since {cause}") from error
        if names is None and len(search.weights) > len(head.layers):
            warn(f"{wrapped.label}: novelty reads the head alone, as novelty_layers=() would ask, since {cause}")
    if names is None:
        hooks = _first_middle_and_last(readable, among)
    else:
        hooks = sorted((_named(wrapped, readable, name) for name in names), key=list(readable).index)
    return replace(head, hooks=tuple(dict.fromkeys(hooks)))


def _first_middle_and_last(readable: Readable, among: Collection[str] | None) -> list[FeatureHook]:
    wide = [hook for hook in readable if hook.width >= _FEWEST_CHANNELS and (among is None or hook.weight in among)]
    pool = [hook for hook in wide if readable[hook] is not F.embedding] or wide[:1]
    return [pool[0], pool[len(pool) // 2], pool[-1]] if pool else []


def _named(wrapped: WrappedModel, readable: Readable, name: str) -> FeatureHook:
    for whole, hook in product((name, f"backbone.{name}", f"{OWN}.{name}"), readable):
        if hook.weight == whole or hook.weight.startswith(f"{whole}."):
            return hook
    known = [hook.layer for hook in readable]
    raise ValueError(
        f"{wrapped.label}: novelty_layers names {name!r}, but no linear, convolutional, recurrent or embedding layer "
        "of that name runs before the head on all rows in their order, with an input that other rows and padding do "
        f"not change. These do: {known if len(known) <= 12 else [*known[:6], '...', *known[-6:]]}."
    )


def _decoder_padding(wrapped: WrappedModel, whole: _Run) -> Padding | None:
    is_masked = whole.outputs.ndim == 3 and DECODER_MASK in wrapped.signature.keywords
    return Padding(DECODER_MASK, 0, of_outputs=True) if is_masked else None


class _ModelFailed(Exception):
    """Its `__cause__` is what the model raised on a few rows."""


class _HookedCall(NamedTuple):
    """What a hook saw."""

    summary: Tensor
    function: Function
    positions: tuple[int, ...]


class _Run(NamedTuple):
    """One pass of the model, with a hook on every layer."""

    fed: Call
    inputs: Inputs
    activations: dict[FeatureHook, _HookedCall]
    outputs: Tensor
    """(B, *positions, C)."""
    compared: list[Padding]
    """The whole numbers that the model compared its inputs with."""


class _HookSearch:
    """The experiments on one member. Each takes the `whole` run of the three rows as they are."""

    def __init__(self, wrapped: WrappedModel, head: Head) -> None:
        self._wrapped = wrapped
        self._head = head
        self.weights = [name for name, weight in wrapped.model.named_parameters() if weight.ndim > 1]
        hooks = [FeatureHook(name, MAX_WIDTH, batch_axis) for name in self.weights for batch_axis in (0, 1)]
        self._watched = WatchList(wrapped.model, head.layers, hooks)

    def three_rows(self, call: Call) -> _Run | None:
        """Run the first, middle and last rows, which differ also in a sorted batch. Return None if it has no rows."""
        rows = common_length(call)
        return self._run(take_rows(call, torch.tensor([0, (rows - 1) // 2, rows - 1]))) if rows else None

    def is_sequence_first(self, whole: _Run) -> bool:
        """Tell whether the examples lie along the output's second axis: mixing the first changes them, or cannot."""
        if self._head.position_axes != 2:
            return False
        count = whole.outputs.shape[1]
        if len(whole.outputs) != 3:
            return count == 3
        mixed = self._run_if_taken(take_rows(whole.fed, torch.tensor([1, 2, 2])))
        if mixed is None or self._close(whole.outputs[[1, 2, 2]], mixed.outputs):
            return False
        rolled = self._run_if_taken(map_leaves(lambda t: t.roll(1, 1) if _has_second_axis(t, count) else t, whole.fed))
        return rolled is not None and self._close(whole.outputs.roll(1, 1), rolled.outputs)

    def decodes_another_sequence(self, whole: _Run) -> bool:
        """Tell whether the outputs read a sequence whose length is not tied to theirs, as a translation's source is.

        One `Padding` cannot describe both sequences, and the source's must never be taken for the outputs'.
        """
        # Hugging Face declares it, also for an encoder that takes one size only, such as Whisper's.
        if whole.outputs.ndim > 2 and DECODER_INPUTS & whole.inputs.keys() and has_encoder_decoder(self._wrapped.model):
            return True
        if whole.outputs.ndim != 3:
            return False
        for call in _with_one_sequence_resized(whole):
            other = self._run_if_taken(call)
            if other is None or other.outputs.shape != whole.outputs.shape:
                continue
            if not torch.allclose(other.outputs, whole.outputs, equal_nan=True):  # Otherwise the input is not read.
                return True
        return False

    def find_padding(self, whole: _Run) -> tuple[Padding | None, Collection[FeatureHook]]:
        """Return what marks padding, and the hooks that are as indifferent to it as the outputs."""
        if not whole.inputs or not _may_be_padded(whole):
            return None, whole.activations
        per_position = whole.outputs.ndim > 2
        offered = list(candidates(self._wrapped.model, whole.inputs, () if per_position else whole.compared))
        likely = [padding for padding, declared in offered if declared]
        # An output for each position often ignores the later ones whatever they hold, so the experiment proves less.
        for padding in dict.fromkeys(likely if per_position else (padding for padding, _ in offered)):
            for length in padding.lengths(whole.inputs):
                real = padding.real(whole.inputs, length)
                on_left = real is not None and bool(real[:, -1].all() and not real[:, 0].all())
                if (runs := self._without_and_with_padding(whole, padding, length, on_left)) is None:
                    continue
                short, long, kept = runs
                of_outputs = short.outputs.shape != long.outputs.shape
                if self._close(short.outputs, long.outputs[:, kept] if of_outputs else long.outputs):
                    return padding._replace(of_outputs=of_outputs), self._same_hooks(short, long, _ROWS)
                # A convolution or a recurrence may feel where padding starts, and not how much follows.
                if real is not None and self._same_rows(short, long, among=~real[:, 0 if on_left else -1]):
                    likely.append(padding)
        if ATTENTION_MASK in self._wrapped.signature.keywords:
            likely.append(Padding(ATTENTION_MASK, 0))
        return _assumed_padding(whole, likely[0]) if likely else (None, whole.activations)

    def readable(self, whole: _Run, padding: Padding | None, hooks: Collection[FeatureHook]) -> Readable:
        """Keep those of `hooks` that other rows and unmarked padding do not change, each with its final settings."""
        base = self._run(whole.fed, padding) if padding else whole
        kept = set(hooks)
        if base.outputs.ndim == 2 and _may_be_padded(base):
            kept -= self._changed_by_unmarked_padding(base, padding)
        order = [2, 1, 1]
        reordered = self._run_if_taken(take_rows(whole.fed, torch.tensor(order)), padding)
        if reordered is None:  # The model may demand sorted rows.
            order = [1, 2, 2]
            reordered = self._run(take_rows(whole.fed, torch.tensor(order)), padding)
        by_weight = dict[str, tuple[FeatureHook, Function]]()
        for hook, activation in base.activations.items():
            other = reordered.activations.get(hook)
            if hook in kept and other and self._close(activation.summary[order], other.summary):
                fitted = _fitted_to(hook, activation, positions=tuple(base.outputs.shape[1:-1]))
                by_weight.setdefault(hook.weight, (fitted, activation.function))
        return dict(by_weight.values())

    def _without_and_with_padding(
        self, whole: _Run, padding: Padding, length: int, on_left: bool
    ) -> tuple[_Run, _Run, slice] | None:
        """Run the rows without and with further positions that are marked as padding, and say where the others lie.

        They are added, unless the model takes no longer rows. Then half of each row stands for the whole.
        """
        half = (length + 1) // 2
        for count, total in ((length, length + half), (half, length)):
            if count == total:
                continue
            kept = slice(total - count, total) if on_left else slice(0, count)
            places = torch.arange(total) - (total - length) * on_left
            longer = _at_places(whole.fed, length, places)
            inputs = self._wrapped.signature.named(longer)
            long = self._run_if_taken(_replaced(longer, inputs[padding.input], padding.padded(inputs, kept)), padding)
            if long and (short := self._run_if_taken(_at_places(whole.fed, length, places[kept]), padding)):
                return short, long, kept
        return None

    def _changed_by_unmarked_padding(self, base: _Run, padding: Padding | None) -> set[FeatureHook]:
        """Give rows that look padded more of the same. Return the hooks that change where the output does not.

        This covers padding that `padding` does not describe, as that of a second text.
        """
        changed = set[FeatureHook]()
        for rows, length, on_left in _filled_ends(base.inputs):
            places = (torch.arange(length + length // 2) - length // 2 * on_left).clamp(0, length - 1)
            long = self._run_if_taken(_at_places(base.fed, length, places), padding)
            if long and (same := self._same_rows(base, long, among=rows)):
                changed |= base.activations.keys() - self._same_hooks(base, long, same)
        return changed

    def _same_rows(self, one: _Run, other: _Run, among: Tensor) -> list[int]:
        """List the rows, `among` those of a mask, whose output is the same in both runs."""
        return [row for row in _ROWS if among[row] and self._close(one.outputs[row], other.outputs[row])]

    def _same_hooks(self, one: _Run, other: _Run, rows: list[int]) -> set[FeatureHook]:
        """Return the hooks that give the same for these rows in both runs."""
        return {
            hook
            for hook in one.activations.keys() & other.activations.keys()
            if self._close(one.activations[hook].summary[rows], other.activations[hook].summary[rows])
        }

    def _run(self, call: Call, padding: Padding | None = None) -> _Run:
        """Run rows that the model is expected to take. Whatever it raises reaches the user, through `_ModelFailed`."""
        wrapped, unchanged = self._wrapped, []

        def recorder_for(fed: Call) -> _SearchRecorder:
            unchanged.append(map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, fed))
            return _SearchRecorder(self._watched, _SearchHooks(self._watched, padding, wrapped.signature.named(fed)))

        try:
            output, recorder = wrapped.call(call, self._head.input_options, recorder_for)
            found = read_head(wrapped, output, recorder, self._head)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise _ModelFailed from error
        fed, outputs = unchanged[-1], found.logits.unflatten(0, found.layout.positions)
        return _Run(fed, wrapped.signature.named(fed), recorder.hooks.activations, outputs, recorder.compared)

    def _run_if_taken(self, call: Call, padding: Padding | None = None) -> _Run | None:
        """Run rows of another shape or order. If the model refuses them, that is the experiment's result: None."""
        try:
            return self._run(call, padding)
        except _ModelFailed as failure:
            if isinstance(failure.__cause__, REFUSALS):
                return None
            raise

    def _close(self, one: Tensor, other: Tensor) -> bool:
        like = self._wrapped.first_weight
        autocast = torch.is_autocast_enabled(like.device.type)
        eps = torch.finfo(torch.get_autocast_dtype(like.device.type) if autocast else like.dtype).eps
        tolerance = max(2e-3, 4 * eps) * one.float().norm()
        return one.shape == other.shape and bool((one - other).float().norm() <= tolerance)


class _SearchHooks(Hooks):
    """Also keeps each activation's call and positions."""

    def __init__(self, watched: WatchList, padding: Padding | None, inputs: Inputs) -> None:
        super().__init__(watched.hooks, padding, inputs)
        self.activations: dict[FeatureHook, _HookedCall] = {}

    def skip(self, weights: Sequence[Tensor]) -> None:
        """Leave the layers with these weights unread."""
        for weight in weights:
            self._waiting.pop(id(weight), None)

    def _summarise(self, hook: FeatureHook, function: Function, values: Tensor) -> None:
        super()._summarise(hook, function, values)
        self.activations[hook] = _HookedCall(self.summaries[hook], function, tuple(values.shape[1:-1]))


class _SearchRecorder(Recorder):
    """Also watches how the model indexes, and what it compares its inputs with.

    A few rows may tie in a sort, or all go to one expert, so their values cannot show that the model moves rows. What
    it computes from rows that it picked by an index is therefore not read, until another may have put them back.
    """

    hooks: _SearchHooks

    def __init__(self, watched: WatchList, hooks: _SearchHooks) -> None:
        super().__init__(watched, hooks)
        self.compared: list[Padding] = []
        self._rows = common_length(hooks.inputs)
        self._moved: dict[int, Tensor] = {}

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = name_of(func).strip("_"), tensors((args, kwargs))
        indexes = name.startswith(_PICKS + _PUTS + _LOOKUPS) and any(t.dtype in (torch.int, torch.long) for t in given)
        if indexes and not all(tensor.is_cpu for tensor in given):
            # An index out of range ends the process on CUDA. On the host it raises.
            host_args, host_kwargs = map_leaves(_on_host, (args, kwargs or {}))
            func(*host_args, **host_kwargs)
        if name in ("eq", "ne", "gt", "lt") and len(args) == 2 and isinstance(args[1], int | float):
            self._note_comparison(*args)
        were_moved = any(id(tensor) in self._moved for tensor in given)
        if were_moved and func in CHANNEL_AXES:
            self.hooks.skip(given)
        result = super().__torch_function__(func, types, args, kwargs)
        picks = self._picks_rows(name, args)
        may_put_back = picks or (indexes and not name.startswith(_LOOKUPS))
        if (were_moved and not may_put_back) or (picks and not were_moved):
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


def _fitted_to(hook: FeatureHook, activation: _HookedCall, positions: tuple[int, ...]) -> FeatureHook:
    """Make a hook local if its layer's positions lie under the output's, and no wider than its layer."""
    grid = activation.positions
    is_convolution = CHANNEL_AXES[activation.function] == 1
    local = bool(grid) and (grid == positions or (is_convolution and len(grid) == len(positions)))
    width = min(activation.summary.shape[1], MAX_LOCAL_WIDTH if local else MAX_WIDTH)
    return hook._replace(width=width, local=local, varying=bool(grid) and not local)


def _may_be_padded(run: _Run) -> bool:
    return run.outputs.ndim <= 3 and all(given.layout == torch.strided for given in run.inputs.values())


def _assumed_padding(whole: _Run, padding: Padding) -> tuple[Padding, set[FeatureHook]]:
    """Accept padding that no experiment confirmed, with the hooks that have its positions or none."""
    if padding.input in whole.inputs:
        positions = tuple(padding.lengths(whole.inputs)[:1])
    else:
        positions = tuple(next(iter(whole.inputs.values())).shape[1:2])
    of_outputs = whole.outputs.ndim > 2 and whole.outputs.shape[1:-1] == positions
    hooks = {hook for hook, activation in whole.activations.items() if activation.positions in ((), (1,), positions)}
    return padding._replace(of_outputs=of_outputs), hooks


def _with_one_sequence_resized(whole: _Run) -> Iterator[Call]:
    """If the rows hold several sequences, yield them with each one shorter or longer: alone, or with one mask."""
    sequences, masks = list[Tensor](), list[Tensor]()
    for given in whole.inputs.values():
        if given.ndim > 1 and given.layout == torch.strided:
            may_be_one_hot = given.ndim == 3 and given.is_floating_point()
            (masks if holds_a_mask(given) and not may_be_one_hot else sequences).append(given)
    for sequence in sequences if len(sequences) > 1 else ():
        length = sequence.shape[1]
        partners = [[], *([mask] for mask in masks if length in mask.shape[1:])]
        # A table of positions may have no room for one more, and the given lengths none for one less.
        for others, size in product(partners, (length - 1, length + 1) if length > 2 else (length + 1,)):
            call = whole.fed
            for given in (sequence, *others):
                call = _replaced(call, given, _at_places(given, length, torch.arange(1, size + 1)))
            yield call


def _replaced(call: Call, old: Tensor, new: Tensor) -> Call:
    return map_leaves(lambda leaf: new if leaf is old else leaf, call)


def _has_second_axis(leaf: object, length: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.shape[1:2] == (length,)


def _filled_ends(inputs: Inputs) -> Iterator[tuple[Tensor, int, bool]]:
    """Yield the rows of a sequence that look padded, its length, and whether that is on the left.

    Padding is a value that fills several positions at one end of the rows, and occurs nowhere else.
    """
    for given, on_left in product(inputs.values(), (False, True)):
        if given.ndim in (2, 3) and given.numel() and not holds_a_mask(given):
            values = torch.atleast_3d(given.flip(1) if on_left else given)
            for filled in ((values == end).all(2) for end in values[:, -1]):
                if (filled.sum(1) > 2).any() and not (filled[:, :-1] & ~filled[:, 1:]).any():
                    yield filled[:, -1], given.shape[1], on_left
                    break


def _at_places(inputs: Any, length: int, places: Tensor) -> Any:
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

    return map_leaves(take, inputs)
