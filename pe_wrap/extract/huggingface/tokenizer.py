"""Texts and conversations into a padded batch, by the user's tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...base.checks import warn
from ...base.rows import IGNORED
from ...data.examples import TextMemory, is_conversation

LENGTH_REMEDY = "If a text is too long for the model, lower the tokenizer's model_max_length."


def is_tokenizer(collate: Any) -> bool:
    """Tell whether a `collate_fn` is one."""
    return hasattr(collate, "tokenize") and hasattr(collate, "pad")


@dataclass(frozen=True)
class Tokenizer:
    """The `TextEncoder` for some models."""

    given: Any
    limits: Sequence[int]
    """The most tokens that the models take."""
    replies: bool
    """Whether they generate, so that a conversation ends with the start of their turn."""
    has_decoder: bool
    """Whether their labels are an answer, and not one for each token."""
    memory: TextMemory

    def encoded(self, texts: list[Any]) -> Any:
        """Return a batch of strings, pairs of them, or conversations."""
        is_chat, own = is_conversation(texts[0]), self.given.model_max_length
        texts, limit = list(map(self._written, texts)) if is_chat else texts, min([own, *self.limits])
        options = {"add_special_tokens": not is_chat}  # A template writes them itself.
        # A tokenizer without a limit has a huge one, which it does not take as an argument.
        most = limit if limit < own else None
        batch = self.given(texts, padding=True, truncation=True, max_length=most, return_tensors="pt", **options)
        if batch["input_ids"].shape[1] < limit or (self.memory.cut and not is_chat):
            return batch
        if max(map(len, self.given(texts, verbose=False, **options)["input_ids"])) > limit:
            if is_chat and self.given.truncation_side == "right":
                raise ValueError(
                    f"A chat has more than the {limit} tokens that fit, and would lose its last turn. Shorten it, or "
                    'set tokenizer.truncation_side = "left".'
                )
            if not self.memory.cut:
                warn(
                    f"Some texts are cut to {limit} tokens, the tokenizer's model_max_length or the most that the "
                    "models take. The results say nothing about the rest of such a text."
                )
            self.memory.cut = True
        return batch

    def padded(self, records: list[dict[str, Any]]) -> Any:
        """Return a batch of records that are tokens already."""
        return self.given.pad(records, return_tensors="pt")

    def padded_labels(self, labels: list[Any], batch: Mapping[str, Any]) -> list[Any]:
        """Bring the examples' labels to one length, if they have several."""
        lengths = [len(own) if isinstance(own, list | tuple) or getattr(own, "shape", None) else 0 for own in labels]
        if len(set(lengths)) == 1:
            return labels
        if not self.has_decoder and "attention_mask" in batch and lengths != batch["attention_mask"].sum(1).tolist():
            raise ValueError(
                "The examples have labels of different lengths, but not one for each token. Give each token a label, "
                f"and {IGNORED} to those that do not count, such as special tokens."
            )
        on_left = self.given.padding_side == "left" and not self.has_decoder
        rows = [own.tolist() if hasattr(own, "tolist") else list(own) for own in labels]
        fills = [[IGNORED] * (max(lengths) - length) for length in lengths]
        return [fill + row if on_left else row + fill for row, fill in zip(rows, fills, strict=True)]

    def _written(self, conversation: Any) -> str:
        if not self.given.chat_template:
            raise ValueError(
                "These are chat messages, and the tokenizer has no chat template. Pass the texts as strings, or set "
                "tokenizer.chat_template."
            )
        asks = self.replies and conversation[-1]["role"] != "assistant"
        return self.given.apply_chat_template(list(conversation), tokenize=False, add_generation_prompt=asks)
