"""Refuses padding on a side where it changes a pretrained model's answer.

The first batch that is padded on a side decides: its most padded row is run as it is, and without the padding. Some
encoders feel padding on both sides and were trained so. They pass.
"""

from typing import Any

import torch
from torch import Tensor

from ..base.nested import common_length, is_array, map_leaves, take_rows, to_tensor
from ..base.settings import borrowed_randomness
from ..data.calls import Call
from .head import Head
from .huggingface.language import ATTENTION_MASK, DECODER_INPUTS
from .model import REFUSALS, WrappedModel
from .outputs import float_outputs
from .recorder import Recorder, WatchList

_ENDS = {"left": 0, "right": -1}


def check_padded_sides(wrapped: WrappedModel, head: Head, call: Call) -> None:
    """Try each side on which this call is the first to have padding."""
    if not wrapped.untried_sides:
        return
    call = map_leaves(lambda leaf: to_tensor(leaf) if is_array(leaf) else leaf, call)
    inputs = wrapped.signature.named(next(iter(wrapped.signature.arrangements(call).values())))
    masks = [inputs[name] for name in inputs if name in (ATTENTION_MASK, "mask")]
    if len(masks) != 1 or masks[0].ndim != 2 or common_length(call) != len(masks[0]):
        return
    if DECODER_INPUTS & inputs.keys():  # An answer is scored on its source as `generate` read it.
        return
    real = masks[0] != 0
    for side in sorted(wrapped.untried_sides):
        rows = (~real[:, _ENDS[side]] & real.any(1)).nonzero()[:, 0]
        if len(rows):
            row = int(rows[real[rows].sum(1).argmin()])
            with torch.no_grad(), borrowed_randomness():
                _check(wrapped, head, take_rows(call, slice(row, row + 1)), real[row].cpu(), side)
            wrapped.untried_sides.discard(side)


def _check(wrapped: WrappedModel, head: Head, row: Call, real: Tensor, side: str) -> None:
    def output(places: Tensor) -> Tensor:
        """Run these positions of the row, and keep the outputs of those that are real."""
        moved = map_leaves(lambda leaf: leaf[:, places] if _has_length(leaf, len(real)) else leaf, row)
        given, _ = wrapped.call(moved, head.input_options, lambda _: Recorder(WatchList(wrapped.model, [])))
        found = dict(float_outputs(head.slot.pick(given) if head.slot else given))[head.path].cpu().float()
        return found[:, real[places]] if head.position_axes == 2 and _has_length(found, len(places)) else found

    kept, padding = real.nonzero()[:, 0], (~real).nonzero()[:, 0]
    try:
        alone, padded = output(kept), output(torch.arange(len(real)))
        if padded.shape != alone.shape or not (gap := (padded - alone).norm()) > _rounding(wrapped) * alone.norm():
            return
        other = output(torch.cat([kept, padding] if side == "left" else [padding, kept]))
    except REFUSALS:  # It takes one length only, so there is nothing to compare with.
        return
    is_other_right = (other - alone).norm() < 0.1 * gap
    if not is_other_right and not wrapped.is_decoder_only:
        return
    remedy = (
        f'Pad on the other side: tokenizer.padding_side = "{"right" if side == "left" else "left"}".'
        if is_other_right
        else "Pad on the left and give the model inside position_ids, as the manual's recipe for answer words does."
    )
    raise ValueError(
        f"{wrapped.label} answers a row that is padded on the {side} otherwise than the same row alone: its head "
        f"reads a padded position, or the padding shifts its positions. {remedy}"
    )


def _rounding(wrapped: WrappedModel) -> float:
    """Return how far a whole network's outputs may differ, relative to their size, between two shapes of input."""
    if any(hasattr(module, "_packed_params") for module in wrapped.model.modules()):
        return 0.2  # torch's dynamic quantisation takes its scales from all positions.
    like = wrapped.first_weight
    autocast = torch.is_autocast_enabled(like.device.type)
    return max(2e-3, 8 * torch.finfo(torch.get_autocast_dtype(like.device.type) if autocast else like.dtype).eps)


def _has_length(leaf: Any, length: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.shape[1:2] == (length,)
