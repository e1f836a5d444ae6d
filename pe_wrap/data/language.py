"""What `labels` mean to a Hugging Face model that generates text: the same as they do in its training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base.nested import is_array, rebuilt, to_tensor
from ..base.rows import IGNORED
from .calls import Call, Signature, target_tensor, targets_in

DECODER_MASK = "decoder_attention_mask"
ANSWER_REMEDY = "An encoder-decoder is scored on an answer. Give the answer's tokens as labels, beside the inputs."


class Language(NamedTuple):
    """A causal model's labels are its own tokens. An encoder-decoder's are an answer, which its decoder also reads."""

    model: Any = None
    """None unless it generates."""
    parameters: tuple[str, ...] = ()
    """The names of the inputs that it takes by position."""

    @classmethod
    def of(cls, model: nn.Module) -> "Language":
        """Ask the model, without importing its library."""
        if not getattr(model, "can_generate", bool)():
            return cls()
        return cls(model, (getattr(model, "main_input_name", "input_ids"), *Signature.of(model).positional[1:]))

    @property
    def is_causal(self) -> bool:
        """Whether each of its outputs is about the token that follows in its input."""
        return self.model is not None and not self.model.config.is_encoder_decoder

    def with_decoder_inputs(self, call: Call, targets: Any, ignore_index: int) -> Call:
        """Give an encoder-decoder the tokens and the mask that its labels imply, where the call lacks them."""
        if self.model is None or self.is_causal or (inputs := self._named(call)) is None:
            return call
        labels = target_tensor(targets_in(inputs) if targets is None else targets, ignore_index)
        if labels is None or labels.ndim != 2 or "decoder_inputs_embeds" in inputs:
            return call
        labels, tokens = labels.long(), inputs.get("decoder_input_ids")
        tokens = self._decoder_inputs(labels, ignore_index) if tokens is None else tokens
        if tokens.shape != labels.shape:
            return call
        # Only what follows the last label is masked. No earlier position attends to that, so no output changes.
        mask = (labels != IGNORED).flip(1).cummax(1).values.flip(1).long()
        mask[:, 0] = 1
        return Call((rebuilt(inputs, {DECODER_MASK: mask, **inputs, "decoder_input_ids": tokens}),), {})

    def aligned(self, call: Call, targets: Any, ignore_index: int, shifts: bool | None) -> tuple[Any, bool | None]:
        """Return the label of each output, and whether this ensemble `shifts` labels for that.

        The first labels decide it: they are shifted if they are mostly the input tokens themselves.
        """
        inputs = self._named(call) if self.is_causal and is_array(targets) else None
        tokens, mask = ((inputs or {}).get(name) for name in ("input_ids", "attention_mask"))
        if tokens is None or tokens.shape != targets.shape:
            return targets, shifts
        tokens, labels = to_tensor(tokens).cpu(), to_tensor(targets).cpu().long()
        padded = labels == ignore_index if mask is None or mask.shape != labels.shape else to_tensor(mask).cpu() == 0
        counted = (labels != ignore_index) & ~padded
        own, following = (int(((labels == tokens.roll(-step, -1)) & counted).sum()) for step in (0, 1))
        half = int(counted.sum()) / 2
        if shifts is None and half:
            shifts = own >= max(following, half)
        if shifts and following > max(own, half):
            raise ValueError(
                "These labels are the next tokens already, but the ensemble's first labels were the input tokens, "
                "which it shifts itself. Pass labels=input_ids."
            )
        return (next_tokens(labels, padded, ignore_index) if shifts else targets), shifts

    def _decoder_inputs(self, labels: Tensor, ignore_index: int) -> Tensor:
        config = self.model.config
        if config.pad_token_id != config.eos_token_id and (labels[:, -1] == config.pad_token_id).any():
            raise ValueError(
                f"Some labels end in the padding token {config.pad_token_id}, which would count as part of the answer. "
                f"Replace it by {ignore_index}."
            )
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            return self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        tokens = F.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
        return tokens.masked_fill(tokens == IGNORED, config.pad_token_id)

    def _named(self, call: Call) -> Mapping[str, Any] | None:
        """Return the inputs by their names, or None if not all have one."""
        if call.size == len(call.args) == 1 and not is_array(call.args[0]):
            return call.args[0] if isinstance(call.args[0], Mapping) else None
        if len(call.args) > len(self.parameters):
            return None
        return dict(zip(self.parameters, call.args, strict=False)) | call.kwargs


def next_tokens(labels: Tensor, padded: Tensor, ignore_index: int) -> Tensor:
    """Give each position the label of the one after it, unless that is padding."""
    return torch.cat([labels.masked_fill(padded, ignore_index)[..., 1:], labels[..., :1] * 0 + ignore_index], dim=-1)
