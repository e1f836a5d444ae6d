"""A small chat model as a classifier of SST-2's sentences, by the manual's recipe and beside a probe."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from pe_wrap import ProbabilisticEnsemble

from .datasets import Store
from .reporting import table
from .suite import readers

_NAME, _LABELLED, _TEST = "HuggingFaceTB/SmolLM2-135M-Instruct", 200, 300


class _AnswerWords(nn.Module):
    def __init__(self, model: Any, words: list[int]) -> None:
        super().__init__()
        self.model, self.words = model, words

    def forward(self, input_ids: Tensor, attention_mask: Any = None, position_ids: Any = None) -> Tensor:
        output = self.model(input_ids, attention_mask=attention_mask, position_ids=position_ids, logits_to_keep=1)
        return output.logits[:, -1, self.words]


def run(store: Store) -> None:
    """Print the error and the NLL of each way to use the same labels."""
    sentences, labels = readers.sst2(store)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).tolist()
    # Sentences of like length waste little on padding. The labelled ones keep their order, which `adapt` reads.
    order = order[:_LABELLED] + sorted(order[_LABELLED : _LABELLED + _TEST], key=lambda row: len(sentences[row]))
    chats, labels = [_chat(sentences[row]) for row in order], labels[order]
    tokenizer = transformers.AutoTokenizer.from_pretrained(_NAME, padding_side="left")
    words = [tokenizer.encode(word, add_special_tokens=False)[0] for word in ("Negative", "Positive")]
    model = _AnswerWords(transformers.AutoModelForCausalLM.from_pretrained(_NAME, dtype=torch.float32), words).eval()
    labelled, test = (chats[:_LABELLED], labels[:_LABELLED]), chats[_LABELLED:]

    pe = ProbabilisticEnsemble.from_models(model, val_data=labelled, collate_fn=tokenizer, batch_size=20)
    known, unknown = pe.features(labelled[0]), pe.features(test)
    found = {"The model": (unknown[0] @ model.model.lm_head.weight[words].detach().double().T).softmax(1)}
    found["Wrapped"] = pe.predict(unknown).probs
    found["Wrapped, then `adapt`"] = pe.adapt(labelled).predict(test).probs
    search = GridSearchCV(
        LogisticRegression(max_iter=1000), {"C": torch.logspace(-4, 2, 13).tolist()}, scoring="neg_log_loss"
    )
    probe = make_pipeline(StandardScaler(), search).fit(known[0].numpy(), labelled[1].numpy())
    found["A probe"] = torch.from_numpy(probe.predict_proba(unknown[0].numpy()))
    truth = labels[_LABELLED:]
    rows = [
        [name, f"{100 * (probs.argmax(1) != truth).float().mean():.1f}", f"{F.nll_loss(probs.log(), truth):.3f}"]
        for name, probs in found.items()
    ]
    table(f"A chat model as a classifier, with {_LABELLED} labels", ["", "error, %", "NLL"], rows)


def _chat(sentence: str) -> list[dict[str, str]]:
    question = f"Review: {sentence}\nIs this review Positive or Negative?"
    return [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": question}]
