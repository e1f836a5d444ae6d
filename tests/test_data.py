"""Batches, labels and containers as people have them. Each must give what plain tensors give."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from pe_wrap import ProbabilisticEnsemble

from .oracle import assert_close
from .pretend import Pretend
from .problems import Net, mlp, problem, rows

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
        (1, (X, Y % 2 * 255)),
        (3, (X, (X[:, :3] > 0).long().where(X[:, 1:] < 1, -100))),
        (1, (X, X[:, 0].sigmoid())),
        (1, [(X, Y % 2), (X, X[:, 0].sigmoid())]),
        (3, [(X, F.one_hot(Y)), (X, X[:, :3] > 0)]),
    ],
)
def test_an_unclear_task_is_asked_for(outputs, data):
    with pytest.raises(ValueError, match="task="):
        wrap(mlp(outputs), data)


def test_a_member_that_overwrites_its_input_spoils_nothing():
    class Scaling(Signed):
        def forward(self, x):
            return self.net(x.div_(2))

    x = 2 * X
    pe = wrap([Scaling(), Scaling()], (x, Y), prior_precision=1e12)
    assert_close(pe.predict(x).probs, Signed().net(X).softmax(1))
    assert torch.equal(x, 2 * X)


def test_a_model_that_casts_its_own_inputs_gets_their_precision():
    class Timestamps(Signed):
        def forward(self, t):
            return self.net((t - 1.7e9).float())

    times = X.double() + 1.7e9
    same(wrap(Timestamps(), (times, Y)), wrap(Signed().net, (X, Y)), times)


def test_lists_of_labels_and_arrays_of_whole_numbers():
    model, whole = Signed().net, X.long()
    assert_close(
        wrap(model, (whole.numpy(), Y.tolist()))(whole.numpy()), wrap(model, (whole.float(), Y))(whole.float())
    )
    assert "task='multilabel'" in repr(wrap(mlp(4), (X, (X > 0).float())))


def test_a_batch_without_targets_keeps_all_its_inputs():
    mask = (X > 0).float()
    pe = wrap(OptionalMask(), (X, mask, Y))
    assert torch.equal(pe(DataLoader(TensorDataset(X, mask), 50)), pe(X, mask))
    pe = wrap(Signed().net, (X, Y), unpack=lambda batch: (batch[0], batch[1]))
    assert torch.equal(pe(DataLoader(X, 50)), pe(X))


def test_direct_calls_reach_the_model_as_written():
    class Conditional(Signed):
        def forward(self, x, y=None, attention_mask=None):
            x = torch.stack([bag.mean(0) for bag in x]) if isinstance(x, list) else x
            return self.net(x if y is None else x + y)

    pe = wrap(Conditional(), (X, Y))
    assert torch.equal(pe(X, y=X), pe(2 * X))
    assert torch.equal(pe(x=[X[:3], X[3:]]), pe(torch.stack([X[:3].mean(0), X[3:].mean(0)])))
    with pytest.raises(ValueError, match="takes no 'mask'.*attention_mask"):
        pe({"x": X, "mask": X > 0})


def test_containers_keep_their_class():
    class Attributes(dict):
        a, b = property(lambda self: self["a"]), property(lambda self: self["b"])

    class Reads(Signed):
        def forward(self, batch):
            return self.net(batch.a * batch.b)

    Record, expected = dataclasses.make_dataclass("Record", ["a", "b"], frozen=True), wrap(Signed().net, (X, Y))
    for batch in (Attributes(a=X, b=torch.ones(50, 4)), Record(X.double(), torch.ones(50, 4))):
        same(wrap(Reads(), [(batch, Y)]), expected, batch)


def test_features_do_not_follow_their_input():
    pe, x = wrap(nn.Linear(4, 3), (X, Y)), X.clone()
    features = pe.features(x)
    x.mul_(10)
    assert torch.equal(pe(features), pe(X))


def test_labels_that_look_like_a_mask_or_like_the_input_are_refused():
    with pytest.raises(ValueError, match="Pass unpack="):
        wrap(OptionalMask(), (X, X > 0, X > 1))
    ids = torch.randint(9, (5, 7))
    with pytest.raises(ValueError, match="labels equal the input tokens.*next token"):
        wrap(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), [(ids, ids)])


def test_a_packed_sequence_is_converted_whole():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.GRU(4, 5), nn.Linear(5, 3)

        def forward(self, packed):
            return self.head(self.rnn(packed)[1][0])

    model, packed = Recurrent(), nn.utils.rnn.pack_sequence([X[:2], X[2:7], X[7:10]], enforce_sorted=False)
    pe = wrap(model, [(packed.double(), Y[:3])], prior_precision=1e12)
    assert_close(pe.predict(packed.double()).probs, model(packed).softmax(1))


def test_lengths_reach_the_packing_on_the_cpu():
    class Strict(Pretend):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is not torch._pack_padded_sequence:
                return super().__torch_function__(func, types, args, kwargs)
            with self:
                assert args[1].is_cpu
            data, sizes = func(*args)
            return super().__torch_function__(torch.Tensor.to, types, (data, "cuda")), sizes

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.rnn = nn.Linear(4, 3), nn.GRU(4, 5)

        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
            return self.head(packed.data[: len(x)] / lengths[:, None])

    model, x, lengths = Recurrent(), X.view(10, 5, 4), torch.arange(14, 4, -1) // 3
    expected = model(x, lengths).softmax(1)
    with Strict("cuda"):
        for weight in model.head.parameters():
            weight.data = weight.data.to("cuda")
        found = wrap(model, (x, lengths, Y[:10]), prior_precision=1e12).predict(x, lengths).probs.cpu()
    assert_close(found, expected)


class PassesKeywordsOn(Signed):
    def forward(self, x, **others):
        return self.inner(x, **others)

    def inner(self, x, gain=1):
        return self.net(x * gain)


def test_a_misshapen_input_that_goes_through_kwargs_is_never_dropped():
    good, bad = ({"x": X, "gain": torch.full((50, width), 2.0), "id": Y, "y": Y} for width in (4, 3))
    pe = wrap(PassesKeywordsOn(), [good])
    assert torch.equal(pe(good), pe(2 * X))
    for ensemble in (pe, wrap(PassesKeywordsOn(), (X, Y))):
        with pytest.raises(RuntimeError, match="size of tensor"):
            ensemble.predict(bad)
    with pytest.raises(ValueError, match="first batch.*size of tensor"):
        wrap(PassesKeywordsOn(), [bad])


def test_keys_follow_kwargs_into_a_module_and_no_error_drops_one():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = PassesKeywordsOn()

        def forward(self, **inputs):
            return self.model(**inputs)

    class Complains(Signed):
        def forward(self, x, **others):
            if others:
                raise TypeError(f"unexpected values in {list(others)}")
            return self.net(x)

    batch = {"x": X, "gain": torch.full((50, 4), 2.0), "id": Y, "y": Y}
    assert_close(wrap(Wrapper(), [batch])(batch), wrap(Signed().net, (2 * X, Y))(2 * X))
    with pytest.raises(TypeError, match=r"(?s)unexpected values.*kwargs got \['gain', 'id'\].*unpack="):
        wrap(Complains(), (X, Y)).predict(batch)


def test_a_model_that_fails_runs_once_and_keeps_its_error():
    model, calls = Net(lambda s, x: s.body(x), body=mlp()), []
    pe = wrap(model, (X, Y))
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(RuntimeError, match="(?s)same dtype.*cast the inputs"):
        pe.predict(X.long().numpy())
    assert len(calls) == 1


def test_whole_numbers_stay_whole_for_a_model_that_may_index_with_them():
    model, codes = Net(lambda s, x: s.body(F.one_hot(x, 4).float().mean(1)), body=mlp()), torch.randint(4, (50, 7))
    assert_close(wrap(model, (codes.numpy(), Y), prior_precision=1e12)(codes.numpy()), model(codes).log_softmax(1))


def test_a_mappings_one_tensor_keeps_its_error():
    with pytest.raises(ValueError, match="first batch.*cannot be multiplied"):
        wrap(mlp(), [{"image": X[:, :3], "label": Y}])


def test_a_batch_that_fails_is_not_read_in_another_way():
    model, calls = TakesList(), []
    pe = wrap(model, [([X[:, :2], X[:, 2:]], Y)])
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        pe.predict([X[:, :2], X[:, 3:]])
    assert len(calls) == 1
