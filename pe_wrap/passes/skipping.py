"""Runs the later members of an early exit on some of a batch's examples, and shows beforehand that this can be done."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..base.checks import brief
from ..base.nested import common_length, take_rows
from ..base.table import MemberFeatures
from ..data.calls import Call
from ..state.records import State
from .runner import Runner, computing


def later_members(
    runner: Runner, state: State, call: Call, first: MemberFeatures, examples: Tensor
) -> list[MemberFeatures]:
    """Return what the members other than the `first` see of these examples. The runner must be running."""
    assert state.applied.early_exit is not None
    features_of = runner.plans(tuple(index for index in state.active if index != state.applied.early_exit.member))
    count, *positions = first.layout.positions
    if len(examples) < count and common_length(call) == count:
        found = features_of(take_rows(call, examples))
        if found[0].layout.positions == (len(examples), *positions):
            return found
    # All go on, or this call has an input without rows, or the models trim their outputs to the longest example.
    return [found.of_examples(examples) for found in features_of(call)]


def check_rows(runner: Runner, state: State, call: Call) -> None:
    """Refuse inputs of which the members cannot be given a few rows, judged by one batch."""
    with computing(), runner.running(state, hooked=False) as features_of:
        whole = features_of(call)
        count = whole[0].layout.positions[0]
        if state.first_head.sequence_first or common_length(call) != count:
            raise _refusal(f"the inputs and the output of {call.describe()} do not all have them on their first axis")
        # The first trial keeps the size, so inputs that point at other rows are caught before one points too far.
        for examples in (torch.arange(count) // 2 * 2, torch.arange(count)[-1:]):
            try:
                cut = features_of(take_rows(call, examples))
            except Exception as error:
                raise _refusal(f"on some of the rows of {call.describe()} a model raised {brief(error)}") from error
            if not _agree(cut, [found.of_examples(examples) for found in whole]):
                raise _refusal("a model's output for a row depends on the other rows of its batch")


def _agree(cut: Sequence[MemberFeatures], whole: Sequence[MemberFeatures]) -> bool:
    """Compare the outputs up to rounding. Outputs of another length make `later_members` run the whole batch."""
    for own, other in zip(cut, whole, strict=True):
        if own.logits.shape == other.logits.shape:
            rounding = (
                16 * max(2**-10, torch.finfo(own.logits.dtype).eps) * other.logits.nan_to_num(0, 0, 0).abs().max()
            )
            if ((own.logits - other.logits).abs() > rounding).any():
                return False
    return True


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"Early exit gives later members only some examples of a batch, but {reason}. Calibrate without early_exit."
    )
