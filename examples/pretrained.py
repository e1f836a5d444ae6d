"""Wrap a pretrained sentiment model from Hugging Face, loaded by name. Needs `transformers` and a download.

The reviews are made from templates so that the script needs no data set. With real data, pass a few hundred
labelled rows like those that the model will meet.
"""

import argparse
import itertools
import random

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


pe = ProbabilisticEnsemble.from_models(models, val_data=reviews, collate_fn=tokenizer)
print(pe)

texts = ["The story is gripping.", "I found the jokes dull.", "Preheat the oven to 180 degrees.", "Das war ein Fehler."]
out = pe.predict(texts)
for text, positive, novelty in zip(texts, out.probs[:, 1], out.novelty, strict=True):
    print(f"positive {positive:.2f}  novelty {novelty:.2f}  {text}")
