"""What a batch means to a model of text: its labels as in training, and its positions as in `generate`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ...base.nested import is_array, rebuilt, to_tensor
from ...base.rows import IGNORED
from ...data.calls import Call, Signature, target_tensor, targets_in
from ...data.targets import next_tokens
from .config import has_encoder_decoder, position_tables, pretrained_in

ATTENTION_MASK, DECODER_MASK = "attention_mask", "decoder_attention_mask"
DECODER_INPUTS = frozenset({"decoder_input_ids", "decoder_inputs_embeds"})
ANSWER_REMEDY = "An encoder-decoder is scored on an answer. Give the answer's tokens as labels, beside the inputs."


def is_decoder_only(model: nn.Module) -> bool:
    """Tell whether it is or holds a model of the library that reads from left to right, whatever its head."""
    inner = pretrained_in(model)
    if not inner or has_encoder_decoder(model):
        return False
    return inner[0].can_generate() or any(getattr(module, "is_causal", False) is True for module in inner[0].modules())


def virtual_tokens(model: nn.Module) -> int:
    """Count the positions that PEFT's prompt learning puts before the input."""
    config = getattr(model, "active_peft_config", None)
    return config.num_virtual_tokens if config is not None and config.is_prompt_learning else 0


def _has_virtual_outputs(model: Any) -> bool:
    """Tell whether those go through the model, and not straight into its cache."""
    return bool(virtual_tokens(model)) and model.active_peft_config.peft_type not in ("PREFIX_TUNING", "CARTRIDGE")


class Positions(NamedTuple):
    """Gives a model the keywords that make each output that of its token, wherever the padding is."""

    model: Any = None
    """The library's model, if it would count padded positions."""
    skips_prompt: bool = False
    """Whether the outputs for virtual tokens must be left out."""

    @classmethod
    def of(cls, model: nn.Module) -> "Positions":
        """Read from the signatures what the model takes. PEFT's hands its keywords on."""
        if not is_decoder_only(model):
            return cls()
        inner = pretrained_in(model)[0]
        keywords = Signature.of(inner if hasattr(model, "peft_config") else model).keywords
        if virtual_tokens(model):  # PEFT takes no positions then.
            return cls(skips_prompt="logits_to_keep" in keywords and _has_virtual_outputs(model))
        counts_itself = any(table.padding_idx is not None for table in position_tables(model))  # As RoBERTa does.
        return cls(inner if "position_ids" in keywords and not counts_itself else None)

    def keywords(self, signature: Signature, call: Call) -> dict[str, Any]:
        """Return those that the call lacks."""
        if self.model is None and not self.skips_prompt:
            return {}
        inputs = dict(zip(signature.positional, call.args, strict=False)) | call.kwargs
        tokens, mask = _tokens_in(inputs), inputs.get(ATTENTION_MASK)
        if tokens is None:
            return {}
        if self.skips_prompt:
            return {} if "logits_to_keep" in inputs else {"logits_to_keep": tokens.shape[1]}
        # `None` in a place of its own leaves no room for the keyword.
        is_given = inputs.get("position_ids") is not None or "position_ids" in signature.positional[: len(call.args)]
        if is_given or mask is None or mask.ndim != 2:
            return {}
        if ask := getattr(self.model, "_prepare_position_ids_for_generation", None):
            positions = ask(tokens, {name: value for name, value in inputs.items() if value is not None})
        else:  # A classifier, which does not generate.
            positions = (mask.long().cumsum(1) - 1).clamp(min=0)
        return {"position_ids": positions[..., -tokens.shape[1] :]}  # The mask covers a cache too.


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

        The first labels decide it: they are shifted if they are mostly the input tokens themselves. Beside embeddings,
        which may be of no token, they are shifted unless they are mostly the next tokens.
        """
        inputs = (self._named(call) if self.is_causal and is_array(targets) else None) or {}
        tokens, mask = _tokens_in(inputs), inputs.get(ATTENTION_MASK)
        if tokens is None or tokens.shape[:2] != targets.shape:
            return targets, shifts
        tokens, labels = to_tensor(tokens).cpu(), to_tensor(targets).cpu().long()
        padded = labels == ignore_index if mask is None or mask.shape != labels.shape else to_tensor(mask).cpu() == 0
        counted = (labels != ignore_index) & (labels != IGNORED) & ~padded
        own, following = (self._matches(labels[counted], tokens.roll(-step, 1)[counted]) for step in (0, 1))
        half = int(counted.sum()) / 2
        are_next = following > max(own, half)
        if shifts is None and half:
            shifts = not are_next if tokens.is_floating_point() else own >= max(following, half)
        if shifts and are_next:
            raise ValueError(
                "These labels are the next tokens already, but the ensemble's first labels were the input tokens, "
                "which it shifts itself. Pass labels=input_ids."
            )
        if shifts and counted[:, 0].any() and _has_virtual_outputs(self.model):
            raise ValueError(
                "Under prompt tuning the first token follows a virtual token, which gets no result, so its label "
                f"cannot count. Set labels[:, 0] = {IGNORED}."
            )
        return (next_tokens(labels, padded, ignore_index) if shifts else targets), shifts

    def _matches(self, labels: Tensor, tokens: Tensor) -> int:
        """Count the labels that are these tokens, or have these embeddings."""
        if tokens.ndim == 1:
            return int((labels == tokens).sum())
        table = self.model.get_input_embeddings().weight.detach()
        embedded = table[labels.clamp(0, len(table) - 1).to(table.device)].cpu()
        return int((F.cosine_similarity(embedded.float(), tokens.detach().float()) > 0.99).sum())

    def _decoder_inputs(self, labels: Tensor, ignore_index: int) -> Tensor:
        padding, ends = self._token("pad_token_id"), self._token("eos_token_id")
        if padding not in (ends if isinstance(ends, list) else [ends]) and padding in labels[:, -1].tolist():
            raise ValueError(
                f"Some labels end in the padding token {padding}, which would count as part of the answer. "
                f"Replace it by {ignore_index}."
            )
        self._check_prefix(labels)
        # A composite's own method reads only the outer config, which a checkpoint may leave without tokens.
        has_tokens = getattr(self.model.config, "pad_token_id", None) is not None
        if has_tokens and hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            return self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        if (start := self._token("decoder_start_token_id")) is None:
            raise ValueError("The model does not say how an answer starts. Set its config.decoder_start_token_id.")
        tokens = F.pad(labels[:, :-1], (1, 0), value=start)
        return tokens.masked_fill(tokens == IGNORED, start if padding is None else padding)

    def _token(self, name: str) -> Any:
        """Look a special token up where training does, and then where `generate` does."""
        config = self.model.config
        places = (config, self.model.generation_config, getattr(config, "decoder", None))
        return next((token for own in places if (token := getattr(own, name, None)) is not None), None)

    def _check_prefix(self, labels: Tensor) -> None:
        """Refuse a transcript without the tokens that Whisper's `generate` starts with, and does not return."""
        settings = self.model.generation_config
        if (timing := getattr(settings, "no_timestamps_token_id", None)) is None:
            return
        known = [token for name in ("lang_to_id", "task_to_id") for token in getattr(settings, name, {}).values()]
        known += [getattr(settings, "prev_sot_token_id", None)]
        firsts = labels[(labels != IGNORED).any(1), 0].tolist()
        if any(token < timing and token not in known for token in firsts):
            raise ValueError(
                "Whisper's labels must begin with its prefix of language, task and timing tokens, without the start "
                "token. Take generate(..., return_dict_in_generate=True).sequences[:, 1:], or the same part of what "
                "its tokenizer gives."
            )

    def _named(self, call: Call) -> Mapping[str, Any] | None:
        """Return the inputs by their names, or None if not all have one."""
        if call.size == len(call.args) == 1 and not is_array(call.args[0]):
            return call.args[0] if isinstance(call.args[0], Mapping) else None
        if len(call.args) > len(self.parameters):
            return None
        return dict(zip(self.parameters, call.args, strict=False)) | call.kwargs


def _tokens_in(inputs: Mapping[str, Any]) -> Any:
    """Return the tokens, their embeddings, or None."""
    return next((inputs[name] for name in ("input_ids", "inputs_embeds") if inputs.get(name) is not None), None)
