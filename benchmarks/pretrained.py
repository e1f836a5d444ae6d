"""Downloaded text models, wrapped with a few hundred rows and none of their training data."""

from __future__ import annotations

from statistics import mean, stdev
from typing import Any

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

from pe_wrap import ProbabilisticEnsemble

from .datasets import Store
from .networks import DEVICE
from .reporting import table
from .suite import readers
from .suite.metrics import quality
from .suite.ours import flagged

_SENTIMENT, _ENTITIES = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "dslim/bert-base-NER"
_OWN, _DRAWS = 300, 4


def run(store: Store) -> None:
    """Print both tables."""
    _sentiment(store)
    _entities(store)


def _sentiment(store: Store) -> None:
    """Each of four disjoint sets of 300 test sentences wraps the model, and is judged on all the others."""
    model = AutoModelForSequenceClassification.from_pretrained(_SENTIMENT).to(DEVICE)
    (sentences, y), tokeniser = readers.sst2(store), AutoTokenizer.from_pretrained(_SENTIMENT)
    order, found, features = _shuffled(len(y)), [], None
    for own in order.split(_OWN)[:_DRAWS]:
        rows = _batches(tokeniser, [sentences[i] for i in own], y[own])
        pe = ProbabilisticEnsemble.from_models(model, val_data=rows, progress=False)
        texts = (sentences, readers.clinc150(store)[1][:500])
        features = features or [pe.features(iter(_batches(tokeniser, some))) for some in texts]
        (out, foreign), rest = map(pe.predict, features), ~torch.isin(torch.arange(len(y)), own)
        plain = model.classifier(features[0][0][:, :-1].float().to(DEVICE)).detach().softmax(1)
        both = torch.cat([out.novelty_score[rest], foreign.novelty_score]).cpu()
        figures = {"flagged, %": flagged(out.novelty[rest])}
        figures["AUROC against CLINC150's queries"] = 100 * roc_auc_score(torch.arange(len(both)) >= rest.sum(), both)
        for name, probs in (("pe_wrap", out.probs), ("the model", plain)):
            figures |= {f"{k} of {name}": v for k, v in quality(probs[rest], y[rest]).items() if k in ("NLL", "ECE")}
        found.append(figures)
    _show("DistilBERT on SST-2, with 300 labelled sentences", found)


def _entities(store: Store) -> None:
    """WNUT17's tags are not the model's, so no label is used. All sentences come from its training split."""
    model = AutoModelForTokenClassification.from_pretrained(_ENTITIES).to(DEVICE)
    tokeniser, words = AutoTokenizer.from_pretrained(_ENTITIES), readers.wnut17(store, "train")[0]
    sentences = [" ".join(words[i]) for i in _shuffled(len(words))]
    test, found, features = sorted(sentences[_OWN * _DRAWS :][:1200], key=len), [], None
    for start in range(0, _OWN * _DRAWS, _OWN):
        rows = _batches(tokeniser, sorted(sentences[start : start + _OWN], key=len))
        pe = ProbabilisticEnsemble.from_models(model, val_data=rows, task="classification", progress=False)
        batches = _batches(tokeniser, test)
        odd = _batches(tokeniser, [f"{sentence} Ωμέγα 東京大学" for sentence in test[::6]])
        features = features or [pe.features(iter(some)) for some in (batches, odd)]
        out, strange = map(pe.predict, features)
        lengths = torch.cat([batch["attention_mask"].sum(1) for batch in batches]).to(DEVICE)
        real = torch.arange(out.novelty.shape[1], device=DEVICE) < lengths[:, None]
        thirds = out.example_novelty[lengths.argsort()].tensor_split(3)
        found.append(
            {
                "tokens flagged, %": flagged(out.novelty[real]),
                "sentences with a flagged token, %": flagged(out.novelty.masked_fill(~real, 0).amax(1)),
                "sentences flagged by `example_novelty`, %": flagged(out.example_novelty),
                **{f"of the {n} third": flagged(v) for n, v in zip(("short", "middle", "long"), thirds, strict=True)},
                "with two words in other scripts added": flagged(strange.example_novelty),
            }
        )
    _show("BERT's entity tagger on WNUT17, with 300 unlabelled sentences", found)


def _batches(tokeniser: Any, sentences: list[str], y: Tensor | None = None) -> list[dict[str, Tensor]]:
    return [
        dict(tokeniser(sentences[start : start + 32], padding=True, truncation=True, return_tensors="pt"))
        | ({} if y is None else {"labels": y[start : start + 32]})
        for start in range(0, len(sentences), 32)
    ]


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _show(title: str, runs: list[dict[str, float]]) -> None:
    rows = [[key, *(f"{f(run[key] for run in runs):.3g}" for f in (mean, stdev))] for key in runs[0]]
    table(f"{title}: {len(runs)} draws", ["", "mean", "standard deviation"], rows)
