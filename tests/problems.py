"""Small trained models and data for every task."""

import copy
import functools
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from pe_wrap import ProbabilisticEnsemble

TASKS = ("classification", "binary", "multilabel", "regression")
STRUCTURES = ("kron", "full", "diag")
OUTPUTS = {"classification": 3, "binary": 1, "multilabel": 3, "regression": 2}


class Problem(NamedTuple):
    models: list
    train: tuple
    val: tuple
    test: tuple

    def wrap(self, calibrated=False, **options):
        return ProbabilisticEnsemble.from_models(self.models, self.train, self.val if calibrated else None, **options)


def mlp(outputs=3, hidden=6, inputs=4):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def rows(task, count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    noisy = x[:, :3] + 0.3 * x[:, 3:] ** 2 + 0.4 * torch.randn(count, 3, generator=generator)
    targets = {
        "classification": noisy.argmax(1),
        "binary": (noisy[:, 0] > 0).long(),
        "multilabel": (noisy > 0).float(),
        "regression": noisy[:, :2] * torch.tensor([1.0, 3.0]),
    }
    return x, targets[task]


def loss(task, outputs, targets):
    if task == "classification":
        return F.cross_entropy(outputs, targets)
    function = F.mse_loss if task == "regression" else F.binary_cross_entropy_with_logits
    return function(outputs, targets.to(outputs).view_as(outputs))


def trained(model, task, x, y, steps=100):
    optimiser = torch.optim.Adam(model.parameters(), 0.03, weight_decay=1e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(task, model(x), y).backward()
        optimiser.step()
    optimiser.zero_grad()
    return model.eval()


@functools.cache
def _problem(task):
    train = rows(task, 120, 0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        models = [trained(mlp(OUTPUTS[task], hidden), task, *train) for hidden in (6, 9, 6)]
    return Problem(models, train, rows(task, 1000, 1), rows(task, 2000, 2))


def problem(task="classification", double=False):
    """Return fresh copies of three trained members of two widths, with their data."""
    found = copy.deepcopy(_problem(task))
    for model in found.models if double else ():
        model.double()
    return found


class Tailed(nn.Module):
    """A body, a head, and `tail(head's output, features)`."""

    def __init__(self, tail, outputs=3, bias=True):
        super().__init__()
        self.body, self.head, self.tail = nn.Linear(4, 5), nn.Linear(5, outputs, bias=bias), tail

    def features(self, x):
        return self.body(x).tanh()

    def forward(self, x):
        features = self.features(x)
        return self.tail(self.head(features), features)


def exact(model, data, **options):
    """Wrap one model so that it can be compared with the oracle."""
    defaults = {"structure": "full", "prior_precision": 2.0, "draws_per_member": 4096}
    return ProbabilisticEnsemble.from_models(model, data, **defaults | options)


def without_doubt(pe):
    """Return a copy whose answers do not depend on a row's distance from the data."""
    models, state = pe._parts
    return ProbabilisticEnsemble(models, replace(state, calibration=replace(state.calibration, doubt=None)))


def exact_model(classes=4):
    """Return a linear model, and a function that draws rows whose labels come from it as it is now."""
    model = nn.Linear(8, classes).requires_grad_(False)
    model.weight.normal_(0, 0.4), model.bias.zero_()
    truth = copy.deepcopy(model)

    def draw(count):
        x = torch.randn(count, 8)
        return x, torch.multinomial(truth(x).softmax(1), 1)[:, 0]

    return model, draw


class Net(nn.Module):
    """A module from a function `run(self, x)` and its parts."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


class Tagger(nn.Module):
    def __init__(self, outputs=4):
        super().__init__()
        self.table, self.layers = nn.Embedding(200, 16, padding_idx=0), mlp(outputs, 12, 16)

    def forward(self, input_ids, attention_mask=None):
        return self.layers(self.table(input_ids))


def sentences(count, pad=-100, length=24, words=150):
    mask = torch.arange(length) < torch.randint(3, 21, (count, 1))
    labels = torch.randint(4, (count, length)).masked_fill(~mask, pad)
    ids = torch.randint(1, words, (count, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def flagged(ranks):
    return float((ranks > 0.95).float().mean())


def bert(kind=None, **changes):
    """Return a tiny BERT with three labels, whose weights are large enough for its outputs to vary."""
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    settings = {"vocab_size": 12, "num_labels": 3, "initializer_range": 0.5} | sizes | changes
    return (kind or transformers.BertForSequenceClassification)(transformers.BertConfig(**settings))
