"""DataFrames, lists of examples, masks, missing targets and graphs: each gives what clean tensors give."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from pe_wrap import ProbabilisticEnsemble, auel_loss, evaluate, train_auel
from pe_wrap.sklearn import EnsembleClassifier

from .oracle import assert_close
from .problems import TASKS, Net, Tagger, mlp, problem, rows, sentences

wrap = ProbabilisticEnsemble.from_models
X, Y = rows("classification", 50, 0)


def frame(x, order="abcd"):
    return pd.DataFrame(x.numpy(), columns=list("abcd"[: x.shape[1]]))[list(order)]


def test_columns_are_aligned_by_name_everywhere(tmp_path):
    case = problem()
    expected = case.wrap(calibrated=True)
    pe = wrap(case.models, (frame(case.train[0]), case.train[1]), (frame(case.val[0], "dcab"), case.val[1]))
    pe.save(tmp_path / "file")
    fitted = EnsembleClassifier(wrap(case.models))
    fitted.fit(frame(case.train[0]), case.train[1], X_val=frame(case.val[0], "badc"), y_val=case.val[1])
    for twin in (pe, ProbabilisticEnsemble.load(tmp_path / "file", case.models), pickle.loads(pickle.dumps(pe))):
        assert_close(twin.predict(frame(X, "cadb")).novelty, expected.predict(X).novelty)
    for estimator in (EnsembleClassifier(pe), fitted):
        assert_close(estimator.predict_proba(frame(X, "dbca")), expected.predict(X).probs)
    assert_close(pe.auel_weights((frame(X, "dbca"), Y)), expected.auel_weights((X, Y)))
    for use in (pe.predict, pe.calibrate, fitted.predict, train_auel(mlp, (frame(X), Y), n_members=1, epochs=1)):
        with pytest.raises(ValueError, match=r"lacks columns \['d'\] and has the unknown columns \['z'\]"):
            use(frame(X).rename(columns={"d": "z"}))


def test_columns_of_targets_are_aligned_too():
    case = problem("regression")
    pe = wrap(case.models, (case.train[0], frame(case.train[1], "ab")), (case.val[0], frame(case.val[1], "ba")))
    assert_close(pe.predict(X).total, case.wrap(calibrated=True).predict(X).total)


class Loader:
    def __iter__(self):
        return zip(X.split(16), Y.split(16))


class Marked(torch.Tensor):
    def new_ones(self, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize(
    "data",
    [
        lambda: (X, Y),
        lambda: (X.numpy().astype(">f4"), Y.numpy().astype(">u2")),
        lambda: (X, Y.to(torch.uint32)),
        lambda: (list(X.numpy()), Y.numpy()),
        lambda: (list(X), list(Y)),
        lambda: (X.tolist(), Y.tolist()),
        lambda: (frame(X).astype("Float32"), pd.Series(Y.numpy(), dtype="Int8")),
        lambda: (scipy.sparse.coo_matrix(X.numpy()), Y),
        lambda: (X.as_subclass(Marked), Y.as_subclass(type("Other", (torch.Tensor,), {}))),
        lambda: list(Loader()),
        lambda: [{"input": x, "labels": y} for x, y in Loader()],
        Loader,
    ],
)
def test_predict_takes_what_fit_takes(data):
    model = problem().models[0]
    found = wrap(model, data(), batch_size=16).predict(data()).epistemic
    assert type(found) is torch.Tensor
    assert_close(found, wrap(model, (X, Y)).predict(X).epistemic, 1e-4)


@pytest.mark.parametrize("x", [X.tolist(), list(X), list(X.numpy()), list(X.split(16)), list(zip(X, Y)), list(X[:2])])
def test_lists_of_rows_and_of_batches_are_told_apart(x):
    pe = problem().wrap()
    assert_close(pe(x), pe(X)[: len(pe(x))], 1e-5)
    assert len(pe(x)) == (2 if len(x) == 2 else 50)


def test_missing_cells_are_nan():
    table = frame(X).astype("Float32")
    table.iloc[1, 2] = pd.NA
    assert problem().wrap().predict(table[:3]).total.isnan().tolist() == [False, True, False]


def test_sparse_tensors_reach_the_model_as_they_are():
    model = Net(
        lambda s, x: s.head(torch.sparse.mm(x, s.w).tanh()), w=nn.Parameter(torch.randn(4, 5)), head=mlp(3, 6, 5)
    )
    found = wrap(model, (X.to_sparse(), Y), batch_size=16)(X.to_sparse())
    assert_close(found, wrap(model.head, ((X @ model.w).tanh().detach(), Y))((X @ model.w).tanh()), 1e-4)


def test_a_graph_gives_its_targets_and_is_left_alone():
    def run(s, graph):
        graph.x = graph.x.mul_(2)
        return s.layers(graph.x)

    model, graph = Net(run, layers=problem().models[0]), SimpleNamespace(x=X / 2, y=Y)
    assert_close(wrap(model, [graph])(graph), wrap(model.layers, (X, Y))(X))
    assert torch.equal(graph.x, X / 2)
    with pytest.raises(ValueError, match="has masks, and its training nodes"):
        wrap(model, [graph], [SimpleNamespace(x=X / 3, y=Y, train_mask=Y > 0)])


@pytest.fixture
def text(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}, model_max_length=32)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=15, num_labels=3, **sizes))
    random = np.random.default_rng(0)
    return model, tokenizer, [" ".join(random.choice(words[5:], random.integers(2, 9))) for _ in range(50)]


def test_strings_and_tokenised_examples_go_straight_in(text, tmp_path):
    model, tokenizer, texts = text
    encoded = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    expected = wrap(model, [encoded | {"labels": Y}]).predict(encoded).epistemic
    tokenised = [dict(tokenizer(t)) | {"label": y, "text": t} for t, y in zip(texts, Y.tolist())]
    for collate, data, inputs in (
        (lambda some: tokenizer(some, padding=True, return_tensors="pt"), (texts, Y), texts),
        (tokenizer, (pd.Series(texts, range(50, 0, -1)), Y.tolist()), pd.Series(texts)),
        (tokenizer, list(zip(texts, Y.tolist())), [encoded]),
        (tokenizer, tokenised, tokenised),
        (tokenizer, tokenised, DataLoader(texts, 7)),
        (tokenizer, [{"text": t, "label": y} for t, y in zip(texts, Y.tolist())], texts),
    ):
        pe = wrap(model, data, collate_fn=collate, batch_size=16)
        assert_close(pe.predict(inputs).epistemic, expected, 1e-3)
    pe.save(tmp_path / "file")
    loaded = ProbabilisticEnsemble.load(tmp_path / "file", model, collate_fn=tokenizer)
    assert_close(loaded.predict(texts[3]).epistemic, expected[3:4], 1e-3)
    assert len(pe.auel_weights((texts, Y))) == 50
    with pytest.raises((ValueError, TypeError), match="collate_fn") as caught:
        wrap(model, (texts * 20, Y.repeat(20)))
    assert len(str(caught.value)) < 1000


def test_a_data_set_of_lists_is_collated_by_rows():
    class Lists:
        def __len__(self):
            return 50

        def __getitem__(self, index):
            return {"input": X[index].tolist(), "label": int(Y[index])}

    model = problem().models[0]
    assert_close(wrap(model, Lists())(Lists()), wrap(model, (X, Y))(X))


@pytest.mark.parametrize(("pad", "options"), [(0, {}), (255, {"ignore_index": 255})])
def test_positions_outside_the_mask_count_nowhere(pad, options):
    model, batches = Tagger(), [sentences(count) for count in (60, 100, 20)]
    train, val, test = ([b | {"labels": b["labels"].where(b["labels"] >= 0, pad)}] for b in batches)
    found, real = wrap(model, train, val, **options).predict(test[0]), batches[2]["attention_mask"] == 1
    flat = [(b["input_ids"][b["labels"] >= 0], b["labels"][b["labels"] >= 0]) for b in batches]
    expected = wrap(model, *flat[:2]).predict(flat[2][0])
    for name, value in expected.to_dict().items():
        assert_close(getattr(found, name)[real], value, 2e-3)
        assert (getattr(found, name)[~real].nan_to_num(-100) == -100).all()
    assert len(found.to_frame()) == real.sum()


@pytest.mark.parametrize("task", TASKS)
def test_ignore_index_drops_rows(task):
    case, kept = problem(task), torch.arange(120) % 3 > 0
    x, y = case.train[0], case.train[1].clone()
    y[~kept] = -1
    found, expected = wrap(case.models, (x, y), ignore_index=-1, task=task), wrap(case.models, (x[kept], y[kept]))
    assert_close(found.predict(X).total, expected.predict(X).total)


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_each_output_is_fitted_on_the_rows_that_have_its_target(task):
    case, options = problem(task), {"structure": "full", "prior_precision": 1.0}
    model, (x, y) = case.models[0], case.train
    holes = y.masked_fill(torch.rand(y.shape) < 0.4, torch.nan)
    found = wrap(model, (x, holes), **options).predict(X)
    for output, column in enumerate(holes.T):
        alone, known = Net(lambda s, x, k=output: s.whole(x)[:, k : k + 1], whole=model), ~column.isnan()
        expected = wrap(alone, (x[known], column[known]), **options).predict(X)
        assert_close(found.epistemic[:, output], expected.epistemic.flatten(), 1e-3)
        assert_close(found.aleatoric[:, output], expected.aleatoric.flatten(), 1e-3)


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_missing_targets_in_calibration_reports_and_training(task):
    case = problem(task)
    train, val, test = ((x, y.masked_fill(torch.rand(y.shape) < 0.4, torch.nan)) for x, y in case[1:])
    pe, known = wrap(case.models, train, val).refine_weights(val), ~test[1].isnan()
    found, whole = (evaluate(e, case.test).to_dict()["test"]["pe_wrap"]["nll"] for e in (pe, case.wrap(True)))
    assert found == pytest.approx(whole, rel=0.03)
    out, figures = pe.predict(test[0]), evaluate(pe, test).to_dict()["test"]["pe_wrap"]
    if task == "regression":
        assert figures["rmse"] == pytest.approx((out.mean - test[1])[known].square().mean().sqrt().item(), rel=1e-4)
    else:
        assert figures["nll"] == pytest.approx(
            nn.functional.binary_cross_entropy(out.probs[known], test[1][known]).item(), rel=1e-4
        )
    outputs = case.models[0](test[0])
    loss = auel_loss(outputs, test[1], torch.ones(2000), task=task)
    assert_close(loss, auel_loss(outputs[known], test[1][known], torch.ones(int(known.sum())), task=task))
    assert torch.autograd.grad(loss, outputs)[0].isfinite().all()


def test_sequence_first_outputs_are_joined_along_the_batch():
    model = Net(lambda s, x: s.head(s.lstm(x)[0]), lstm=nn.LSTM(3, 6), head=nn.Linear(6, 4))
    x, y = torch.randn(7, 25, 3), torch.randint(4, (7, 25))
    batches = list(zip(x.split(10, 1), y.split(10, 1)))
    pe = wrap(model, batches, prior_precision=1e12)
    assert_close(pe.predict(iter(batches)).probs, model(x).softmax(-1))
    assert_close(pe.predict(x)[20:].probs, model(x)[:, 20:].softmax(-1))
    assert_close(pe.sample(iter(batches), 2).softmax(-1)[1], model(x).softmax(-1), 1e-4)


def test_targets_that_could_be_another_heads_or_values_are_asked_about():
    model = Net(lambda s, x: (s.kind(x), s.value(x)), kind=nn.Linear(4, 3), value=nn.Linear(4, 1))
    with pytest.raises(ValueError, match="which are the targets of 'value'.*unpack="):
        wrap(model, [(X, Y, X[:, 0])], head="value")
    regressor = nn.Linear(4, 1)
    regressor.load_state_dict({"weight": 0.4 * torch.eye(4)[:1], "bias": torch.tensor([0.5])})
    with pytest.raises(ValueError, match="fit them better as they are.*task="):
        wrap(regressor, (X, (X[:, 0] > 0).float()))


def test_the_check_for_training_rows_survives_a_sampler_and_a_change_of_type():
    x, y = rows("classification", 1000, 0)
    loader = DataLoader(TensorDataset(x, y), 64, sampler=WeightedRandomSampler(1 + 3 * y, 1000))
    with pytest.raises(ValueError, match="also occur in train_data"):
        wrap(mlp(), loader, (x[:200].double().numpy(), y[:200]))
    held_out = torch.arange(1000) % 2 == 0
    pe = wrap(mlp(), [(x, y.masked_fill(held_out, -100))], [(x, y.masked_fill(~held_out, -100))])
    assert pe.predict(x).novelty.mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("task", TASKS)
def test_a_prediction_is_a_table(task):
    pe = problem(task).wrap(calibrated=True)
    out = pe.predict(X)
    assert len(out) == 50
    for chosen in (slice(3, 9), [4, 1], np.arange(50) % 7 == 0, Y == 1, -1, []):
        expected = pe.predict(X[chosen].view(-1, 4))
        for name, value in out[chosen].to_dict().items():
            assert_close(value, getattr(expected, name), 1e-3)
    table = out.to_frame()
    assert_close(table["signal_epistemic"].to_numpy().copy(), out.signals["epistemic"])
    if task == "regression":
        assert_close(table["std_1"].to_numpy() ** 2, out.total[:, 1])
        assert_close(out[7].interval()[1], out.interval()[1][7:8])
    else:
        assert_close(table["probs_1"].to_numpy().copy(), out.probs[:, 1])


def test_columns_are_learnt_from_held_out_rows_and_apart_from_the_targets():
    case = problem("regression")
    pe = wrap(case.models, (case.train[0], frame(case.train[1], "ab").add_prefix("y_")))
    assert_close(pe(frame(X)), pe(X))
    pe.calibrate((frame(case.val[0]), case.val[1]))
    assert_close(pe(frame(X, "dcba")), pe(X))
    assert_close(pe(frame(X, "dcba").iloc[3]), pe(X[3]))


def test_predict_takes_the_table_that_unpack_splits():
    model, table = problem().models[0], frame(X).assign(answer=Y.numpy())
    pe = wrap(model, table, unpack=lambda batch: (batch[list("abcd")], batch["answer"]))
    for given in (table, frame(X, "dcba")):
        assert_close(pe(given), wrap(model, (X, Y))(X))


def test_padding_that_the_mask_cannot_mark_is_refused_and_an_empty_sentence_has_no_rank():
    class Shifted(Tagger):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids)[:, 1:]

    batch = sentences(50, pad=0)
    with pytest.raises(ValueError, match="padded positions would count"):
        wrap(Shifted(), [batch | {"labels": batch["labels"][:, 1:]}])
    pe = wrap(Tagger(), [sentences(50)], [sentences(50)])
    batch["attention_mask"][0] = 0
    assert pe.predict(batch).example_novelty[:2].isnan().tolist() == [True, False]


def test_a_series_is_matched_by_its_names():
    model, y = mlp(1), pd.Series(X[:, 0].numpy(), name="price")
    pe, row = wrap(model, (frame(X), y.to_frame())), frame(X, "dcba").iloc[3]
    assert_close(pe(row), model(X[3:4]))
    assert_close(pe(pd.Series(X[3].numpy())), model(X[3:4]))
    for wrong in (row.rename({"d": "z"}), row.add_prefix("x_"), row[:3]):
        with pytest.raises(ValueError, match="Series lacks columns"):
            pe(wrong)
    with pytest.raises(ValueError, match=r"lacks columns \['price'\] and has the unknown columns \['area'\]"):
        pe.calibrate((frame(X + 1), y.rename("area")))
    pe.calibrate((frame(X + 1), y))


def test_targets_whose_index_is_in_another_order_are_refused():
    model, table, y = mlp(), frame(X).sort_values("a"), pd.Series(Y.numpy())
    for data in ((table, y), [(table, y)]):
        with pytest.raises(ValueError, match=r"another order. Pass y.loc\[X.index\]"):
            wrap(model, data, batch_size=8)
    assert_close(wrap(model, (table, y.loc[table.index]))((table, y)), wrap(model, (X, Y))(table), 1e-4)


@pytest.mark.parametrize(
    "index", [range(50), [f"row {k % 40}" for k in range(50)], pd.MultiIndex.from_product([range(25), list("ab")])]
)
def test_a_result_keeps_its_tables_index(index):
    model, table = mlp(), frame(X).set_axis(index).sort_values("a")
    pe, probs = wrap(model, (frame(X), Y), prior_precision=1e12, batch_size=16), model(torch.tensor(table.values))
    for given in (table, (table, Y), [table[:20], table[20:]], iter([(table, Y)])):
        out = pickle.loads(pickle.dumps(pe.predict(given)))
        for chosen in (slice(None), slice(3, 9), [4, 1], np.arange(50) % 7 == 0):
            found = out[chosen].to_frame()
            assert found.index.equals(table.iloc[chosen].index)
            assert_close(found["probs_1"].to_numpy().copy(), probs.softmax(1)[chosen, 1])
    del vars(out)["_index"]  # As in earlier pickles.
    assert list(pickle.loads(pickle.dumps(out))[5:7].to_frame().index) == [0, 1]


def test_a_result_for_each_position_keeps_the_index():
    ids = sentences(20, pad=0)
    table = pd.DataFrame(ids["input_ids"].numpy(), index=range(120, 100, -1))
    found = wrap(Tagger(), (table, ids["labels"])).predict(table).to_frame()
    assert list(found.index.unique("example")) == list(table.index)


def own_probs(model, tokenizer, texts, **options):
    return model.eval()(**tokenizer(texts, padding=True, return_tensors="pt", **options)).logits.softmax(1)


@pytest.fixture
def sharp(text):
    """With weights so large that a misread text shows."""
    for weight in text[0].parameters():
        nn.init.normal_(weight)
    return text


def test_texts_keep_their_index(text):
    model, tokenizer, texts = text
    column, names = pd.Series(texts, range(50, 0, -1)), pd.Series(Y.numpy(), dtype="category")
    pe = wrap(model, (column, Y), collate_fn=tokenizer, batch_size=16)
    for given in (column, (column, names), column.to_frame(), iter([column[:20], column[20:]])):
        assert pe.predict(given).to_frame().index.equals(column.index)


def test_pairs_of_texts(sharp):
    model, tokenizer, first = sharp
    second = first[::-1]
    pairs, labels = list(zip(first, second)), Y.tolist()
    records = [{"query": a, "passage": b, "label": y} for a, b, y in zip(first, second, labels)]
    tuples, table = (list(zip(first, second, labels)), list(zip(pairs, labels))), pd.DataFrame(records)
    for data in ((pairs, Y), *tuples, table, (table[["query", "passage"]], table["label"]), records):
        pe = wrap(model, data, collate_fn=tokenizer, prior_precision=1e12)
        for given in (data, pairs):
            assert_close(pe.predict(given).probs, own_probs(model, tokenizer, pairs), 1e-4)
    assert_close(pe([dict(reversed(one.items())) for one in records]), pe(pairs))
    columns = [(first, second), tuple(zip(*pairs)), (pd.Series(first), pd.Series(second)), (first, second, Y)]
    for unclear in (*columns, [first, second], tuple(pairs), zip(first, second), pairs[0]):
        with pytest.raises(ValueError, match=r"list\(zip\(first, second\)\)"):
            pe.predict(unclear)


@pytest.mark.parametrize(
    ("family", "own_limit", "limit"), [("Bert", 12, 12), ("Bert", None, 20), ("Roberta", None, 19)]
)
def test_a_long_text_is_cut_with_one_warning(text, family, own_limit, limit):
    _, tokenizer, texts = text
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=15, num_labels=3, max_position_embeddings=20, pad_token_id=0, initializer_range=1.0, **sizes
    )
    model, long = transformers.AutoModelForSequenceClassification.from_config(config), ["a b c " * 20, "d"]
    tokenizer.model_max_length = own_limit or int(1e30)
    pe = wrap(model, (texts, Y), collate_fn=tokenizer, prior_precision=1e12)
    pe.predict("a " * (limit - 2))
    with pytest.warns(UserWarning, match=f"cut to {limit} tokens"):
        pe.predict(long)
    expected = own_probs(model, tokenizer, long, truncation=True, max_length=limit)
    assert_close(pe.fit((texts, Y)).predict(long).probs, expected, 1e-4)


def test_the_error_on_a_text_that_could_not_be_cut_names_the_setting(text):
    _, tokenizer, texts = text
    parts = {"words": nn.Embedding(15, 4), "places": nn.Parameter(torch.randn(12, 4)), "head": mlp()}
    model = Net(lambda s, x: s.head((s.words(x["input_ids"]) + s.places[: x["input_ids"].shape[1]]).mean(1)), **parts)
    with pytest.raises(RuntimeError, match="model_max_length"):
        wrap(model, (texts, Y), collate_fn=tokenizer).predict("a " * 20)
    with pytest.raises(ValueError, match="model_max_length"):
        wrap(model, (["a " * 20] * 50, Y), collate_fn=tokenizer)


NAMES = ["so-so", "good", "bad"]


@pytest.mark.parametrize(
    "form",
    [
        lambda tokenizer, texts, names: (texts, names),
        lambda tokenizer, texts, names: (tuple(texts), tuple(names)),
        lambda tokenizer, texts, names: (pd.Series(texts), pd.Series(names)),
        lambda tokenizer, texts, names: list(zip(texts, names)),
        lambda tokenizer, texts, names: [{"text": t, "label": n} for t, n in zip(texts, names)],
        lambda tokenizer, texts, names: [dict(tokenizer(t), label=n) for t, n in zip(texts, names)],
        lambda tokenizer, texts, names: DataLoader(
            list(zip(texts, names)),
            50,
            collate_fn=lambda _: (tokenizer(texts, padding=True, return_tensors="pt"), np.array(names)),
        ),
    ],
)
def test_named_labels_follow_the_config_or_are_refused(sharp, form):
    model, tokenizer, texts = sharp
    data = form(tokenizer, texts, [NAMES[y] for y in Y])
    with pytest.raises(ValueError, match="'good'.*label2id"):
        wrap(model, val_data=data, collate_fn=tokenizer, task="classification")
    model.config.label2id = {name: number for number, name in enumerate(NAMES)}
    found, expected = (wrap(model, val_data=given, collate_fn=tokenizer) for given in (data, (texts, Y)))
    assert_close(found(data), expected(texts), 1e-3)


def test_named_labels_follow_their_categories(sharp):
    model, tokenizer, texts = sharp
    names = pd.Series(pd.Categorical.from_codes(Y.numpy(), NAMES))
    for net, inputs, options in ((mlp(), X, {}), (model, texts, {"collate_fn": tokenizer})):
        found, expected = (wrap(net, val_data=(inputs, y), batch_size=16, **options) for y in (names, Y))
        assert_close(found(inputs), expected(inputs))
        with pytest.raises(ValueError, match=r"categories \['bad', 'good'\], which are not one for each class"):
            expected.calibrate((inputs, names.astype(str).replace("so-so", "bad").astype("category")))
    model.config.id2label = dict(enumerate(NAMES))
    by_config = wrap(model, val_data=(texts, names.astype(str).astype("category")), batch_size=16, **options)
    assert_close(by_config(texts), expected(texts))


def test_an_id_is_not_read_as_a_second_text(text):
    model, tokenizer, texts = text
    with pytest.raises(ValueError, match="item 'id' holds .*'doc0'"):
        wrap(model, [{"id": f"doc{k}", "text": t, "label": 0} for k, t in enumerate(texts)], collate_fn=tokenizer)


@pytest.mark.parametrize(
    ("problem_type", "field", "link"),
    [
        ("multi_label_classification", "probs", torch.sigmoid),
        ("single_label_classification", "probs", lambda logits: logits.softmax(1)),
        ("regression", "mean", lambda logits: logits),
    ],
)
def test_the_configs_problem_type_is_the_task(sharp, problem_type, field, link):
    model, tokenizer, texts = sharp
    model.config.problem_type, batch = problem_type, dict(tokenizer(texts, padding=True, return_tensors="pt"))
    pe = wrap(model, [batch | {"labels": torch.eye(3)[Y]}], prior_precision=1e12)
    assert_close(getattr(pe.predict(batch), field), link(model.eval()(**batch).logits), 1e-4)


def test_features_keep_a_frames_index():
    pe, table = problem().wrap(), frame(X).sort_values("a")
    assert pe.predict(pe.features(table)).to_frame().index.equals(table.index)
