"""Batches, labels and containers as people have them. Each must give what plain tensors give."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from pe_wrap import ProbabilisticEnsemble

from .oracle import assert_close
from .problems import mlp, problem, rows

wrap = ProbabilisticEnsemble.from_models
X, Y = rows("classification", 50, 0)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y)


class Rows:
    """Indexable like a Hugging Face data set, without deriving from Dataset."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return {"image": X[index], "label": Y[index], "path": f"{index}.png"}


def in_batches(build):
    return [build(x, y) for x, y in zip(X.split(16), Y.split(16))]


def reusing_one_buffer():
    buffer = torch.empty(10, 4, dtype=torch.float64)
    for x, y in zip(X.split(10), Y.split(10)):
        yield buffer.copy_(x), y


def same(found, expected, x=X):
    assert_close(found.predict(x).epistemic, expected.predict(X).epistemic, 1e-4)
    assert found.members[0].to_laplace().n_data == 50
    assert_close(*(pe.members[0].to_laplace().loss for pe in (found, expected)))


@pytest.mark.parametrize(
    "data",
    [
        lambda: [X, Y],
        lambda: (X.double().numpy(), Y.numpy()),
        lambda: (X.flip(0).numpy()[::-1], np.broadcast_to(Y.numpy(), (50,))),
        lambda: (pd.DataFrame(X.double().numpy(), index=range(100, 50, -1)), pd.Series(Y.numpy())),
        lambda: {"input": X, "labels": Y},
        lambda: TensorDataset(X, Y),
        lambda: DataLoader(TensorDataset(X, Y), batch_size=7, shuffle=True),
        lambda: DataLoader(TensorDataset(X.repeat(2, 1), Y.repeat(2)), 8, sampler=SubsetRandomSampler(range(25, 75))),
        lambda: Subset(TensorDataset(X.repeat(2, 1), Y.repeat(2)), range(50, 100)),
        Stream,
        lambda: DataLoader(Stream(), batch_size=9),
        Rows,
        lambda: iter(in_batches(lambda x, y: (x, y))),
        lambda: [(X[:0], Y[:0]), (X[:1], Y[:1]), (X[:0], Y[:0]), (X[1:], Y[1:])],
        lambda: in_batches(lambda x, y: (x, y, torch.ones(len(x)))),
        lambda: in_batches(lambda x, y: [[x], [y]]),
        lambda: in_batches(lambda x, y: (x, y.tolist())),
        lambda: in_batches(lambda x, y: ({"input": x}, {"label": y, "id": y})),
        lambda: (X, Y.int()),
        lambda: (X, Y.to(torch.uint8)),
        lambda: (X, Y.float()),
        lambda: (X, Y[:, None]),
        lambda: (X, F.one_hot(Y)),
        lambda: (X, F.one_hot(Y).float()),
    ],
)
def test_forms_of_data(data):
    model = problem().models[0]
    same(wrap(model, data(), batch_size=16), wrap(model, (X, Y)))


def test_a_loader_may_reuse_its_buffer():
    model = nn.Linear(4, 3, bias=False).double()
    same(wrap(model, reusing_one_buffer()), wrap(model, (X, Y)))


@pytest.mark.parametrize("data", [X, list(X.split(16)), TensorDataset(X), (X, 0.7 * F.one_hot(Y) + 0.1)])
def test_labels_do_not_enter_a_classifiers_posterior(data):
    model = problem().models[0]
    assert_close(wrap(model, data, task="classification")(X), wrap(model, (X, Y))(X))


@pytest.mark.parametrize("labels", [Y > 0, (Y > 0).float()[:, None], (Y > 0).numpy()])
def test_forms_of_binary_labels(labels):
    model = problem("binary").models[0]
    same(wrap(model, (X, labels)), wrap(model, (X, (Y > 0).long())))


def test_a_table_of_whole_numbers_feeds_a_float_model():
    pe, table = problem().wrap(), pd.DataFrame(X.long().numpy())
    assert torch.equal(pe(table), pe(X.long().float()))


class Signed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = problem().models[0]


class TwoInputs(Signed):
    def forward(self, left, right):
        return self.net(torch.cat([left, right], 1))


class OptionalMask(Signed):
    def forward(self, x, mask=None):
        return self.net(x * mask)


class TakesDict(Signed):
    def forward(self, batch):
        return self.net(batch["inputs"]["x"] if "inputs" in batch else batch["x"])


class TakesList(Signed):
    def forward(self, parts):
        return self.net(torch.cat(parts, 1))


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (TwoInputs, lambda x, y: (x[:, :1], x[:, 1:], y)),
        (TwoInputs, lambda x, y: ((x[:, :1], x[:, 1:]), y)),
        (TwoInputs, lambda x, y: {"right": x[:, 1:], "left": x[:, :1], "y": y, "id": y}),
        (TwoInputs, lambda x, y: ({"right": x[:, 1:], "left": x[:, :1]}, y)),
        (OptionalMask, lambda x, y: (x, torch.ones_like(x), y)),
        (OptionalMask, lambda x, y: ([x, torch.ones_like(x)], y)),
        (TakesDict, lambda x, y: {"x": x, "target": y}),
        (TakesDict, lambda x, y: ({"inputs": {"x": x}}, y)),
        (TakesList, lambda x, y: ([x[:, :2], x[:, 2:]], y)),
    ],
)
def test_the_signature_says_which_items_are_inputs(model, batch):
    pe = wrap(model(), in_batches(batch))
    same(pe, wrap(problem().models[0], (X, Y)), iter(in_batches(batch)))


def test_predict_is_called_as_the_model_is():
    left, right = X[:, :1], X[:, 1:]
    pe = wrap(TwoInputs(), (left, right, Y))
    expected = wrap(problem().models[0], (X, Y))(X)
    for found in (pe(left, right), pe(left, right=right), pe({"left": left, "right": right, "labels": Y})):
        assert_close(found, expected)
    assert pe.sample((left, right), 2).shape == (2, 50, 3)


def test_an_ambiguous_batch_asks_for_unpack():
    batches = in_batches(lambda x, y: (y, x, torch.ones_like(x)))
    with pytest.raises(ValueError, match="3 items.*Pass unpack="):
        wrap(OptionalMask(), batches)
    pe = wrap(OptionalMask(), batches, unpack=lambda batch: (batch[1:], batch[0]))
    same(pe, wrap(problem().models[0], (X, Y)), iter(batches))


@pytest.mark.parametrize(
    ("outputs", "targets", "task"),
    [
        (3, Y, "classification"),
        (2, Y % 2, "classification"),
        (3, X[:, :3].softmax(1), "classification"),
        (3, X[:, :3] > 0, "multilabel"),
        (1, Y % 2, "binary"),
        (1, Y, "regression"),
        (1, X[:, 0], "regression"),
        (3, X[:, :3], "regression"),
    ],
)
def test_the_task_is_read_from_the_data(outputs, targets, task):
    assert f"task={task!r}" in repr(wrap(mlp(outputs), (X, targets)))


@pytest.mark.parametrize(
    ("outputs", "data"),
    [
        (3, X),
        (3, (X, X[:, 0])),
        (3, (X, X[:, :2])),
        (1, (X, X[:, 0].sign())),
        (1, (X, X[:, 0].sigmoid())),
        (1, [(X, Y % 2), (X, X[:, 0].sigmoid())]),
        (3, [(X, F.one_hot(Y)), (X, X[:, :3] > 0)]),
    ],
)
def test_an_unclear_task_is_asked_for(outputs, data):
    with pytest.raises(ValueError, match="task="):
        wrap(mlp(outputs), data)
