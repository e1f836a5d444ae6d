"""What an argument is taken for: one call, columns, single examples or batches. It is right, or it is refused."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from pe_wrap import ProbabilisticEnsemble, train_auel

from .oracle import assert_close
from .problems import TASKS, Net, Tagger, mlp, problem, rows, sentences

wrap = ProbabilisticEnsemble.from_models
X, Y = rows("classification", 120, 0)


def own_probs(model, *data, **options):
    """With so tight a prior the probabilities are the model's own."""
    return wrap(model, *data, prior_precision=1e12, **options)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("size", [120, 100, 60, 40, 7])
def test_every_row_of_a_tuple_of_batches_gets_its_result(task, size):
    pe = problem(task).wrap()
    for batches in (X.split(size), tuple(part.numpy() for part in X.split(size)), list(X.split(size))):
        assert_close(pe.predict(batches).epistemic, pe.predict(X).epistemic, 1e-4)


@pytest.mark.parametrize("size", [100, 40])
def test_a_tuple_of_batches_is_data_without_targets_everywhere(size):
    model = problem().models[0]
    expected = wrap(model, X, 2 * X, task="classification").predict(X).novelty
    assert_close(
        wrap(model, X.split(size), (2 * X).split(60), task="classification").predict(X).novelty, expected, 1e-3
    )


def test_batches_of_sequences_may_differ_in_length():
    model = Net(lambda s, x: s.head(x.mean(1)), head=mlp())
    short, long = torch.randn(10, 3, 4), torch.randn(10, 6, 4)
    pe = own_probs(model, (short, Y[:10]))
    for batches in ([short, long], (short, long)):
        assert_close(pe.predict(batches).probs, torch.cat([model(short), model(long)]).softmax(1))


def test_a_taggers_labels_are_told_from_a_second_batch():
    model, batch = Tagger(), sentences(30, pad=0)
    ids, labels = batch["input_ids"], batch["labels"]
    pe = wrap(model, (ids, labels))
    for argument in ((ids, labels), [ids, labels], ids.split(15)):
        assert_close(pe(argument), pe(ids), 1e-4)


def test_a_tuple_that_fits_both_readings_is_refused():
    pe = wrap(mlp(4), (X, 2 * X), task="regression")
    with pytest.raises(ValueError, match="could be inputs with their targets, or batches.*in a list"):
        pe.predict(X.split(60))
    assert len(pe.predict(list(X.split(60)))) == len(pe.predict(X.split(40))) == 120
    assert "calibrated, spread" in repr(pe.calibrate((X + 1, mlp(4)(X).detach())))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = problem().models[0]

    def forward(self, x, scale=None):
        return self.body(x if scale is None else x * scale.reshape(len(x), -1))


def test_targets_are_never_fed_to_an_optional_parameter():
    model = Scaled()
    pe, scales = own_probs(model, (X, Y)), torch.rand(120, 1, 4) + 1
    assert_close(pe.predict((X, Y)).probs, model(X).softmax(1))
    for batches in (list(X.split(60)), X.split(100), X.split(40)):
        assert_close(pe.predict(batches).probs, model(X).softmax(1))
    for targets in (None, np.array(["cat"] * 120), pd.Series(["cat"] * 120)):
        assert_close(pe.predict((X, targets)).probs, model(X).softmax(1))
    assert_close(pe.predict(namedtuple("Pair", "x y")(X, Y)).probs, model(X).softmax(1))
    assert_close(pe.predict(X.split(60)).probs, model(X).softmax(1))
    for unclear in ((X, Y + 5), (X, scales), [X, scales], (X, scales[:, 0, 0] - 1)):
        with pytest.raises(ValueError, match="could be the model's optional 'scale'.*separate arguments"):
            pe.predict(unclear)
    assert_close(pe.predict(X, Y).probs, model(X, Y).softmax(1))
    assert_close(pe.predict(X, scales).probs, model(X, scales).softmax(1))


ROW_FORMS = {
    "rows and an array": lambda x, y: (list(x), y),
    "rows and rows": lambda x, y: (list(x), list(y)),
    "NumPy's rows": lambda x, y: (list(x.numpy()), y.numpy()),
    "an array and rows": lambda x, y: (x, list(y)),
    "numbers": lambda x, y: (x.tolist(), y.tolist()),
}


@pytest.mark.parametrize("form", ROW_FORMS.values(), ids=ROW_FORMS)
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_pair_of_rows_is_read_alike_for_any_number_of_them(task, form):
    """The counts include the numbers of features and of outputs."""
    model, pe, (x, y) = problem(task).models[0], problem(task).wrap(), rows(task, 9, 1)
    options = {"task": task, "prior_precision": 1.0}
    for n in (1, 2, 3, 4, 5, 9):
        assert_close(pe(form(x[:n], y[:n])), pe(x[:n]))
        found, expected = (wrap(model, data, **options) for data in (form(x[:n], y[:n]), (x[:n], y[:n])))
        assert_close(found.predict(X).total, expected.predict(X).total, 1e-3)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 9])
def test_rows_and_batches_are_read_alike_for_any_number_of_them(n):
    pe, x, y = own_probs(Scaled(), (X, Y)), X[:n], Y[:n]
    loader = DataLoader(TensorDataset(x, y), 2)
    for given in (list(x), tuple(x), list(zip(x, y)), x.split(1), x.split(2), list(loader), tuple(loader), [x, y]):
        assert_close(pe(given), pe(x))


@pytest.mark.parametrize("n", [2, 3, 20])
def test_a_list_that_the_model_takes_is_never_spread_over_its_parameters(n):
    class Bags(Scaled):
        def forward(self, bags, scale=None):
            return super().forward(torch.stack([bag.mean(0) for bag in bags]), scale)

    model, bags = Bags(), list(X.split(6))
    pe = own_probs(model, [(bags[:n], Y[:n])], task="classification")
    for count in (1, 2, 3):
        assert_close(pe.predict(bags[:count]).probs, model(bags[:count]).softmax(1))


def test_a_list_that_could_be_a_pair_or_several_inputs_is_refused_before_a_fit():
    for targets in (X[:, :2], (X > 0).float()):
        with pytest.raises(ValueError, match=r"or batches. Pass a pair as a tuple"):
            wrap(mlp(targets.shape[1]), [X, targets], task="multilabel")
    with pytest.raises(ValueError, match="Stack the rows"):
        wrap(mlp(4), tuple(DataLoader(TensorDataset(X, 2 * X), 60)))
    model = Net(lambda s, parts: s.body(parts[0] - parts[1]), body=mlp())
    with pytest.raises(ValueError, match=r"X has 2 and y has 120.*\(\(a, b\), y\)"):
        wrap(model, ([X, 2 * X], Y))


def test_a_fit_shows_the_model_only_the_users_own_form():
    model, kinds = mlp(), set()
    model.register_forward_pre_hook(lambda _, args: kinds.add(type(args[0])))
    wrap(model, (X, Y))
    assert kinds == {torch.Tensor}


def hugging_face(name):
    """BERT takes its mask second, and GPT-2 third."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    tokens = {"vocab_size": 30, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes, **tokens, num_labels=3, initializer_range=0.5)).eval()


def padded_on_the_left():
    return torch.randint(3, 30, (40, 6)), (torch.arange(6) >= torch.randint(4, (40, 1))).long()


@pytest.mark.parametrize(
    "name",
    ["BertForSequenceClassification", "BertForTokenClassification", "GPT2ForSequenceClassification", "GPT2LMHeadModel"],
)
def test_ids_mask_and_labels_are_what_their_mapping_is(name):
    model, (ids, mask) = hugging_face(name), padded_on_the_left()
    mask = mask.flip(1) if "Bert" in name else mask
    labels = ids if "LM" in name else torch.randint(3, (40, 6) if "Token" in name else (40,))
    named = {"input_ids": ids, "attention_mask": mask}
    expected = wrap(model, [named | {"labels": labels}], prior_precision=1.0).predict(named).total
    for data in ([(ids, mask, labels)], (ids, mask, labels), TensorDataset(ids, mask, labels)):
        pe = wrap(model, data, prior_precision=1.0)
        for given in (data, (ids, mask), TensorDataset(ids, mask)):
            torch.testing.assert_close(pe.predict(given).total, expected, rtol=1e-3, atol=1e-5, equal_nan=True)
    if "Sequence" in name:
        for given in (ids.split(20), ids.split(10), ids.split(30), (ids, labels), [(ids, labels)]):
            assert_close(pe(given), pe(ids), 1e-4)


class LateMask(Scaled):
    def forward(self, x, doubled=False, *, mask=None):
        return self.body(x * mask * (2 if doubled else 1))


def test_a_mask_reaches_its_parameter_wherever_that_is():
    model, mask = LateMask(), (torch.rand(120, 4) < 0.7).float()
    pe = own_probs(model, (X, mask, Y))
    assert_close(pe.predict((X, mask)).probs, model(X, mask=mask).softmax(1))

    class Masked(Scaled):
        def forward(self, x, mask):
            return self.body(x * mask)

    found, expected = (train_auel(kind, (X, mask, Y), n_members=1, epochs=1) for kind in (LateMask, Masked))
    assert_close(found((X, mask)), expected(X, mask))


def test_an_id_beside_a_text_is_refused_for_any_number_of_records():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abc"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    pe = wrap(hugging_face("BertForSequenceClassification"), (["a b", "c a b"] * 5, Y[:10]), collate_fn=tokenizer)
    for n in (1, 3, 4):
        with pytest.raises(ValueError, match="item 'id' holds"):
            pe.predict([{"id": f"doc{k}", "text": "a b c"} for k in range(n)])


def test_saying_what_an_argument_is_runs_no_model():
    model, calls = mlp(), []
    pe = wrap(model, (X, Y))
    model.register_forward_pre_hook(lambda _, args: calls.append(len(args[0])))
    pe.predict([X[:70], X[70:]]), pe.predict((X, Y)), pe.predict((X,))
    assert calls == [70, 50, 120, 120]


@pytest.mark.parametrize("shape", [(4,), (2, 5, 5)])
def test_one_row_without_its_batch_axis(shape):
    first = [nn.Linear(4, 8)] if len(shape) == 1 else [nn.Conv2d(2, 8, 5), nn.Flatten()]
    x = torch.randn(120, *shape)
    pe = wrap(nn.Sequential(*first, nn.Tanh(), mlp(3, 6, 8)), (x[:60], Y[:60]), (x[60:], Y[60:]))
    for row in (x[0], x[0].numpy()):
        torch.testing.assert_close(pe.predict(row).to_dict(), pe.predict(x[:1]).to_dict())


@pytest.mark.parametrize("form", [list, lambda y: tuple(y.tolist()), lambda y: list(y.numpy()), tuple])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_targets_may_be_listed_row_by_row(task, form):
    model, (x, y) = problem(task).models[0], rows(task, 120, 1)
    assert_close(wrap(model, val_data=(x, form(y))).predict(x).total, wrap(model, val_data=(x, y)).predict(x).total)


def test_a_fault_in_unpack_is_not_hidden():
    table = pd.DataFrame(np.c_[X, Y], columns=list("abcdy"))
    options = {"unpack": lambda batch: (batch[list("abcd")], batch["answer"]), "task": "classification"}
    with pytest.raises(KeyError, match="answer"):
        wrap(mlp(), table, **options)
    with pytest.raises(KeyError, match="answer"):
        wrap(mlp(), table.rename(columns={"y": "answer"}), table, **options)


def test_a_member_without_weight_is_not_run():
    case, calls = problem(), []
    pe = case.wrap(calibrated=True, mixture_weights=[1, 0, 1])
    case.models[1].register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(pe.predict(X).novelty, pe.predict(pe.features(X)).novelty)
    assert len(calls) == 1  # By features(), which holds every member's.


def test_batches_of_a_model_that_takes_a_tuple_need_no_targets():
    model = Net(lambda s, parts: s.body(parts[0] - parts[1]), body=mlp())
    pe, batches = own_probs(model, ((X, X.flip(0)), Y)), list(zip(X.split(50), X.flip(0).split(50)))
    for given in (batches, tuple(batches), iter(batches)):
        assert_close(pe.predict(given).probs, model((X, X.flip(0))).softmax(1))


def test_a_tuple_of_sentences_is_a_batch():
    model, batch = Tagger(), sentences(30, pad=0)
    pe = own_probs(model, (batch["input_ids"], batch["labels"]))
    assert_close(pe.predict(tuple(batch["input_ids"])).probs, model(batch["input_ids"]).softmax(-1))


def regression_rows(*shape):
    model, x = mlp(2).requires_grad_(False), torch.randn(*shape, 4)
    return model, x, model(x) + 0.3 * torch.randn(*shape, 2), torch.rand(*shape, 2) < 0.2


@pytest.mark.parametrize(
    "form",
    [lambda x, y: (x, y), lambda x, y: (x, list(y)), lambda x, y: (list(x), y), lambda x, y: StackDataset(x, y)],
)
def test_masked_targets_are_missing(form):
    model, x, y, hidden = regression_rows(300)
    masked = np.ma.array(y.masked_fill(hidden, -9999).numpy(), mask=hidden.numpy())
    expected = wrap(model, (x, y.masked_fill(hidden, torch.nan))).predict(X).total
    assert_close(wrap(model, form(x, masked)).predict(X).total, expected, 1e-4)


def test_masked_inputs_are_missing():
    pe, masked = problem().wrap(), np.ma.array(X[:5].numpy(), mask=np.eye(5, 4, 2))
    for given in (masked, list(masked)):
        assert pe.predict(given).total.isnan().tolist() == [True, True, False, False, False]


def test_an_ignored_output_of_a_position_is_no_value():
    model, x, y, hidden = regression_rows(300, 4)
    noise = wrap(model, (x, y.masked_fill(hidden, -100))).predict(x).aleatoric[0, 0]
    assert_close(noise, (model(x) - y).square().masked_fill(hidden, torch.nan).nanmean((0, 1)), 0.03)


@pytest.mark.parametrize("empty", [1, 3, 20, 45])
@pytest.mark.parametrize("task", TASKS)
def test_empty_rows_at_the_top_do_not_count(task, empty):
    model, (x, y) = problem(task).models[0], rows(task, 120, 1)
    gaps = y.double().index_fill(0, torch.arange(empty), -100 if task == "classification" else torch.nan)
    found = wrap(model, (x.index_fill(0, torch.arange(empty), torch.nan), gaps), batch_size=20)
    assert_close(found.predict(X).total, wrap(model, (x[empty:], y[empty:])).predict(X).total, 1e-4)


def test_batches_without_a_target_say_nothing_of_the_task():
    model, x, y, _ = regression_rows(100)
    assert_close(wrap(model, [(X, torch.full((120, 2), torch.nan)), (x, y)])(X), model(X))
    with pytest.raises(ValueError, match="Every label in train_data is missing"):
        wrap(model, (x, y * torch.nan))


def reusing(*columns):
    buffers = [torch.empty_like(column[:20]) for column in columns]
    for parts in zip(*(column.split(20) for column in columns)):
        yield tuple(buffer.copy_(part) for buffer, part in zip(buffers, parts))


@pytest.mark.filterwarnings("ignore:The models give their own")
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("role", ["train_data", "val_data"])
def test_a_loader_may_reuse_its_memory(task, role):
    x, y = (column.double() for column in rows(task, 200, 1))
    model = nn.Linear(4, problem(task).models[0](X).shape[1]).double()
    found, expected = (
        wrap(model, task=task, **{role: data}) for data in (reusing(x, y), list(zip(x.split(20), y.split(20))))
    )
    torch.testing.assert_close(found.predict(found.features(reusing(x))).to_dict(), expected.predict(x).to_dict())
