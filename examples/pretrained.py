"""Wrap a pretrained sentiment model from Hugging Face, loaded by name. Needs `transformers` and a download.

The reviews are made from templates so that the script needs no data set. With real data, fit on (a sample of) the
rows that the model was trained on, and calibrate on held-out rows like those it will meet.
"""

import argparse
import itertools
import random

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from pe_wrap import ProbabilisticEnsemble

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names",
    nargs="*",
    default=["distilbert/distilbert-base-uncased-finetuned-sst-2-english"],
    help="models that share a tokenizer and the labels 0 (negative) and 1 (positive)",
)
names = parser.parse_args().names
models = [AutoModelForSequenceClassification.from_pretrained(name) for name in names]
tokenizer = AutoTokenizer.from_pretrained(names[0])

subjects = ["film", "plot", "acting", "script", "ending", "score", "dialogue", "direction", "cast", "first act"]
forms = ["The {} is {}.", "I found the {} {}.", "Its {} was mostly {}.", "For me the {} felt rather {} at times."]
words = [
    ["dull", "clumsy", "tedious", "lifeless", "predictable", "forgettable", "muddled", "shallow"],
    ["superb", "moving", "clever", "gripping", "charming", "memorable", "fresh", "warm"],
]
reviews = [
    (form.format(subject, word), label)
    for label in (0, 1)
    for form, subject, word in itertools.product(forms, subjects, words[label])
]
random.Random(0).shuffle(reviews)


def collate(rows: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
    texts, labels = zip(*rows, strict=True)
    return {**tokenizer(list(texts), padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}


train, val = (DataLoader(rows, batch_size=32, collate_fn=collate) for rows in (reviews[:440], reviews[440:]))
pe = ProbabilisticEnsemble.from_models(models, train, val)
print(pe)

texts = ["The story is gripping.", "I found the jokes dull.", "Preheat the oven to 180 degrees.", "Das war ein Fehler."]
out = pe.predict(tokenizer(texts, padding=True, return_tensors="pt"))
for text, positive, novelty in zip(texts, out.probs[:, 1], out.novelty, strict=True):
    print(f"positive {positive:.2f}  novelty {novelty:.2f}  {text}")
