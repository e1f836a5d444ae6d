"""What a model and its config declare: the task, the classes' names, and how long a text may be."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

from torch import nn

from ...base.checks import brief

_PROBLEM_TYPES = {
    "single_label_classification": "classification",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
_SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def pretrained_in(model: nn.Module) -> list[Any]:
    """List the library's models that it is or holds, the outermost first."""
    return [module for module in model.modules() if hasattr(type(module), "can_generate")]


def has_encoder_decoder(model: nn.Module) -> bool:
    """Tell whether it is one or holds one."""
    return any(own.config.is_encoder_decoder for own in pretrained_in(model))


def is_ctc(model: nn.Module) -> bool:
    """Tell whether its labels are a transcript that is not aligned with its outputs."""
    return type(model).__name__.endswith("ForCTC")


def declared_task(configs: Sequence[Any]) -> str | None:
    """Return the task whose loss these models are trained with, if their configs say."""
    kinds = {str(getattr(config, "problem_type", None)) for config in configs} & _PROBLEM_TYPES.keys()
    if len(kinds) > 1:
        raise ValueError(f"The models' configs differ in their problem_type, {sorted(kinds)}. Pass task=.")
    name = _PROBLEM_TYPES[kinds.pop()] if kinds else None
    return "binary" if name == "multilabel" and getattr(configs[0], "num_labels", None) == 1 else name


def label_numbers(configs: Iterable[Any]) -> dict[str, int]:
    """Return the output that each name stands for, if it is one only. Refuse models that order them differently."""
    named = [_labels_of(config) for config in configs]
    for (one, first), (other, second) in combinations(enumerate(named), 2):
        if first != second and (moved := _moved(first, second)):
            raise ValueError(
                f"Members {one} and {other} have the classes {brief(moved)} in different orders, by their configs' "
                "id2label and label2id, so their outputs cannot be averaged. Wrap one in a module that returns "
                "logits[..., order] in the other's order, or correct its config if that is out of date."
            )
    pairs = set[tuple[str, int]]().union(*named)
    counts = Counter(name for name, _ in pairs)
    return {name: number for name, number in pairs if counts[name] == 1}


def _labels_of(config: Any) -> set[tuple[str, int]]:
    pairs = {(name, int(number)) for name, number in (getattr(config, "label2id", None) or {}).items()}
    return pairs | {(name, int(number)) for number, name in (getattr(config, "id2label", None) or {}).items()}


def _moved(*labels: set[tuple[str, int]]) -> list[str]:
    """List the names that two models both have, in any case, but not for the same output."""
    first, second = ({(str(name).casefold(), number) for name, number in own} for own in labels)
    return sorted((dict(first).keys() & dict(second).keys()) - dict(first & second).keys())


def position_tables(model: nn.Module) -> list[nn.Embedding]:
    """List the tables of positions that the input's tokens are looked up in. An answer's decoder has its own."""
    writers = [own for own in pretrained_in(model) if own.can_generate() and own.config.is_encoder_decoder]
    decoding = {module for own in writers for module in own.get_decoder().modules()}
    return [
        table
        for name, table in model.named_modules()
        if isinstance(table, nn.Embedding) and name.endswith((".position_embeddings", ".embed_positions", ".wpe"))
        if table not in decoding
    ]


def token_limits(model: nn.Module) -> list[int]:
    """Return how many tokens each table of positions has room for. Some leave their first rows out."""
    return [
        table.num_embeddings - getattr(table, "offset", 0 if table.padding_idx is None else table.padding_idx + 1)
        for table in position_tables(model)
    ]


def soft_cap(model: nn.Module, weights: Iterable[str]) -> str | None:
    """Say why a head with these weights is refused, if it is a vocabulary whose logits are bent."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for own in pretrained_in(model):
        config, head = own.config.get_text_config(decoder=True), own.get_output_embeddings()
        setting = next((name for name in _SOFT_CAPS if getattr(config, name, None)), None)
        if setting and head is not None and any(parameters.get(name) is head.weight for name in weights):
            layer = next(name for name, module in model.named_modules() if module is head)
            return (
                f"its config's {setting}={getattr(config, setting)} bends the logits of {layer!r} by a tanh, so they "
                "are not linear in that layer. Keep the setting: the model was trained with it. To choose among a few "
                "answer words, return their logits through an identity nn.Linear, as the manual's page on models "
                "shows. A whole soft-capped vocabulary is not supported."
            )
    return None
