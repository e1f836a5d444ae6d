"""The cases on CLINC150's queries."""

from __future__ import annotations

from functools import partial

import torch
from sklearn.feature_extraction.text import CountVectorizer
from torch import Tensor, nn

from ..datasets import Store
from ..networks import DEVICE, Recipe
from . import readers
from .architectures import MINILM, MiniLM, perceptron
from .case import Case, members, sample
from .probes import embedded, probed


def bag_of_words(store: Store, seed: int) -> Case:
    """Three perceptrons on the presence of the 2,000 commonest words."""
    rows = _queries(store, "clinc-bow", 12_000, 2000, 4000)
    words = CountVectorizer(binary=True, max_features=2000).fit(rows.train[0])
    x = {
        name: torch.from_numpy(words.transform(part).astype("float32").toarray())
        for name, part in rows.inputs().items()
    }
    recipe = Recipe(partial(perceptron, 2000, 128), 5, 1e-2)
    return rows.on(x, members(store, rows.name, seed, 3, recipe, (x["train"], rows.train[1])))


def minilm_probe(store: Store, seed: int) -> Case:
    """One linear head on MiniLM's embeddings."""
    return probed(store, "minilm-probe", _embedded(store))


def minilm_heads(store: Store, seed: int) -> Case:
    """Three perceptron heads on those embeddings, trained with label smoothing."""
    rows, recipe = _embedded(store), Recipe(partial(perceptron, 384, 256), 15, 1e-2, label_smoothing=0.1)
    return rows.on(rows.inputs(), members(store, "minilm-heads", seed, 3, recipe, rows.train), "minilm-heads")


def minilm_whole(store: Store, seed: int) -> Case:
    """The whole MiniLM with the linear head, on tokens."""
    rows = _tokenised(store)
    return rows.on(rows.inputs(), [MiniLM(*minilm_probe(store, seed).models).to(DEVICE)], "minilm-whole")


def _embedded(store: Store) -> Case:
    return embedded(store, _tokenised(store), lambda: MiniLM(nn.Identity()))


def _tokenised(store: Store) -> Case:
    from transformers import AutoTokenizer

    rows, tokeniser = _queries(store, "minilm", 3000, 1000, 2000), AutoTokenizer.from_pretrained(MINILM)

    def tokens(queries: list[str]) -> dict[str, Tensor]:
        found = tokeniser(queries, padding="max_length", truncation=True, max_length=20, return_tensors="pt")
        return {key: found[key] for key in ("input_ids", "attention_mask")}

    return rows.on({name: tokens(queries) for name, queries in rows.inputs().items()}, [])


def _queries(store: Store, name: str, *sizes: int) -> Case:
    """Return a case without models, whose inputs are still strings."""
    parts, out_of_scope = readers.clinc150(store)
    chosen = []
    for size, (queries, y) in zip(sizes, parts.values(), strict=True):
        rows, labels = sample(size, torch.arange(len(y)), y)
        chosen.append(([queries[row] for row in rows.tolist()], labels))
    return Case(name, "classification", [], *chosen, {"out of scope": out_of_scope})
