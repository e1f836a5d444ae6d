"""AUEL, adding members, and refining them."""

import copy
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, default_collate

from pe_wrap import ProbabilisticEnsemble, auel_loss, evaluate, refine_members, train_auel, with_weights
from pe_wrap.data.arguments import DataAdapter
from pe_wrap.training.indexed import Indexed

from .oracle import assert_close
from .problems import OUTPUTS, TASKS, Tailed, loss, mlp, problem, rows

wrap = ProbabilisticEnsemble.from_models
X, Y = rows("classification", 120, 0)


def sgd(model, loader, task="classification"):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        for x, y, *weights in loader:
            optimiser.zero_grad()
            (auel_loss(model(x), y, *weights, task=task) if weights else loss(task, model(x), y)).backward()
            optimiser.step()


def weights_by_row(loader, x):
    """Read a training loader's weights back into the order of the rows `x`."""
    found = torch.full((len(x),), torch.nan)
    for inputs, _, weights in loader:
        found[torch.cdist(inputs, x).argmin(1)] = weights
    return found


def sorting(items):
    return default_collate(sorted(items, key=lambda item: item[0][0]))


def same_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


@pytest.mark.parametrize("task", TASKS)
def test_a_of_zero_is_ordinary_training(task):
    data = TensorDataset(*rows(task, 100, 0))
    options = {"n_members": 2, "a": 0, "train": lambda m, batches: sgd(m, batches, task)}
    pe = train_auel(lambda: mlp(OUTPUTS[task]), DataLoader(data, 32, shuffle=True), **options)
    assert torch.equal(pe.auel_weights(data, a=0), torch.ones(100))
    for index, member in enumerate(pe.members):
        torch.manual_seed(index)
        model = mlp(OUTPUTS[task])
        sgd(model, DataLoader(data, 32, shuffle=True), task)
        assert same_weights(member.model, model)


@pytest.mark.parametrize("task", TASKS)
def test_the_weights_are_the_papers_batch_softmax(task):
    case = problem(task)
    uncertainty = case.wrap().predict(case.train[0]).epistemic.reshape(120, -1).mean(1)
    pe = case.wrap(calibrated=task != "regression", mixture_weights=None if task == "regression" else [3, 1, 1])
    weights = pe.auel_weights(DataLoader(TensorDataset(*case.train), 7, shuffle=True, drop_last=True), a=0.3)
    assert weights.mean() == pytest.approx(1)
    assert_close(weights[:32] / weights[:32].sum(), (0.3 * uncertainty[:32].log() + 4).softmax(0), 1e-4)


def test_a_rows_weight_averages_its_positions_that_count():
    pe, x, y = problem().wrap(), X.view(30, 4, 4), Y.view(30, 4).clone()
    y[:, 3] = -100
    expected = pe.predict(x).epistemic[:, :3].mean(1)
    assert_close(pe.auel_weights((x, y), a=1), expected / expected.mean())


def test_weights_stay_with_their_rows():
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            return {"x": X[index] + 1e-3 * torch.randn(4), "labels": Y[index]}

    weighted = Subset(with_weights(Augmented(X, Y), torch.arange(120)), range(1, 120, 3))
    for inputs, y, weights in DataLoader(weighted, 16, shuffle=True):
        assert_close(inputs["x"], X[weights.long()], 1e-2)
        assert torch.equal(y, Y[weights.long()])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pe: pe.auel_weights(iter([(X, Y)])), "stable order"),
        (lambda pe: pe.auel_weights([(X, Y)]), "stable order"),
        (lambda pe: pe.auel_weights((X, Y), a=-1), "a must be"),
        (lambda pe: pe.auel_weights((X * torch.nan, Y)), "NaN"),
        (lambda pe: with_weights((X, Y), torch.ones(5)), "each of the 120 rows"),
        (lambda pe: with_weights((X, Y), -torch.ones(120)), "not negative"),
        (lambda pe: auel_loss(X[:, :3], Y, torch.ones(5)), "each of the 120 rows"),
        (lambda pe: auel_loss(X[:, :2], X[:, 0], torch.ones(120), task="regression"), "shape"),
        (lambda pe: auel_loss(torch.ones(2, 3, 3), Y[:6].view(2, 3), torch.ones(2)), "class_dim="),
        (lambda pe: auel_loss(X[:, :3], X[:, :3] > 0, torch.ones(120)), 'task="multilabel"'),
        (lambda pe: auel_loss(X[:, :3], Y / 2, torch.ones(120)), "whole numbers"),
        (lambda pe: auel_loss(X[:, 0], X[:, 0].sign(), torch.ones(120), task="binary"), "between 0 and 1"),
        (lambda pe: pe.auel_weights(DataLoader(TensorDataset(X, Y), 9, collate_fn=sorting)), "reorders"),
        (lambda pe: train_auel(mlp, (X, Y), (X[:5] + 1, Y[:5]), train=pytest.fail), "at least 20"),
        (lambda pe: train_auel(mlp, (X, Y), train=lambda model, _: copy.deepcopy(model)), "in place"),
        (lambda pe: train_auel(lambda: mlp(1), (X, Y.sort().values), batch_size=20, train=pytest.fail), "task="),
        (lambda pe: pe.add(mlp(4), (X, Y)), "Member 3 .*same outputs"),
        (lambda pe: pe.refine_weights((X, Y), method="vote"), "'em', 'bootstrap'"),
        (lambda pe: refine_members(pe, (X, Y), top=4), "top must be an integer from 1 to 3"),
        (lambda pe: train_auel(mlp, (X, Y), structure="kfac", train=pytest.fail), "structure must be"),
        (lambda pe: train_auel(lambda: Tailed(lambda z, h: z.relu()), (X, Y), train=pytest.fail), "Wrap the model"),
        (lambda pe: train_auel(lambda: pe.members[0].model, (X, Y), train=lambda *_: None), "same model twice"),
        (lambda pe: train_auel(mlp, (X, Y), iter([])), "cannot be an iterator"),
    ],
)
def test_bad_input(call, message):
    pe = problem().wrap()
    with pytest.raises(ValueError, match=message):
        call(pe)
    assert len(pe.members) == 3


def test_the_loss_on_tokens_pixels_and_soft_labels():
    logits, labels, weights = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5)), torch.tensor([0.5, 2.0])
    labels[0, :2] = -100
    each = [F.cross_entropy(z[None], y[None], reduction="sum") for z, y in zip(logits, labels)]
    expected = (0.5 * each[0] + 2 * each[1]) / 30
    assert_close(auel_loss(logits, labels, weights), expected)
    assert_close(auel_loss(logits.flatten(2).mT, labels.flatten(1), weights), expected)
    soft = torch.rand(120, 3).softmax(1)
    assert_close(auel_loss(X[:, :3], soft, torch.ones(120)), F.cross_entropy(X[:, :3], soft))


@pytest.mark.parametrize("task", TASKS)
def test_add_equals_wrapping_all_at_once(task):
    case = problem(task)
    pe, x = wrap(case.models[:2], case.train, case.val), case.test[0][:20]
    with pytest.raises(ValueError, match="Pass val_data"):
        pe.add(case.models[2], case.train)
    pe.add(case.models[2], case.train, case.val)
    assert_close(pe.predict(x).novelty_score, case.wrap(calibrated=True).predict(x).novelty_score)


def test_add_shares_the_weight_and_does_not_hide_a_change():
    case, calls = problem(), []
    pe = wrap(case.models[:2], case.train, mixture_weights=[3, 1])
    case.models[0].register_forward_hook(lambda *_: calls.append(1))
    assert pe.add(case.models[2], case.train).mixture_weights.tolist() == pytest.approx([1 / 2, 1 / 6, 1 / 3])
    assert calls == []
    case.models[0][0].weight.data += 1
    with pytest.raises(RuntimeError, match="Member 0 .*changed"):
        pe.add(mlp(), case.train)


@pytest.mark.parametrize("task", TASKS)
def test_train_auel_weights_each_member_by_the_earlier_ones(task):
    data, seen = rows(task, 100, 0), []

    def train(model, loader):
        seen.append(weights_by_row(loader, data[0]))
        sgd(model, loader, task)

    pe = train_auel(lambda: mlp(OUTPUTS[task]), data, n_members=4, a=0.2, train=train, batch_size=25)
    models = [member.model for member in pe.members]
    assert torch.equal(seen[0], torch.ones(100))
    for count in (1, 2, 3):
        assert_close(seen[count], wrap(models[:count], data).auel_weights(data, a=0.2))
    assert_close(pe.predict(data[0]).epistemic, wrap(models, data).predict(data[0]).epistemic)


def test_train_auel_keeps_to_the_users_sampler():
    seen = []
    loader = DataLoader(TensorDataset(X, Y), 16, sampler=SubsetRandomSampler(range(50)))
    pe = train_auel(mlp, loader, n_members=2, train=lambda _, batches: seen.append(weights_by_row(batches, X)))
    assert seen[1].isfinite().tolist() == [True] * 50 + [False] * 70
    assert pe.members[1].to_laplace().n_data == 50


@pytest.mark.parametrize(
    ("task", "make", "options"),
    [
        *((task, lambda task=task: mlp(OUTPUTS[task]), {}) for task in TASKS),
        ("classification", lambda: Tailed(lambda z, h: {"probs": z.softmax(1)}), {}),
        ("binary", lambda: Tailed(lambda z, h: z.sigmoid().squeeze(), 1), {}),
        ("regression", lambda: mlp(4), {"variance": "softplus_std"}),
    ],
)
def test_the_default_trainer_learns(task, make, options):
    case, state = problem(task), torch.get_rng_state()
    val = tuple(column[:100] for column in case.val)
    pe = train_auel(make, case.train, val, n_members=2, epochs=150, learning_rate=0.03, batch_size=64, **options)
    assert torch.equal(torch.get_rng_state(), state)
    found, expected = (evaluate(e, case.test).to_dict()["test"]["pe_wrap"]["nll"] for e in (pe, case.wrap(True)))
    assert found < expected + 0.15


def test_the_default_trainer_stops_early_and_reports_divergence():
    batches = []

    def make():
        model = mlp()
        model.register_forward_hook(lambda module, *_: batches.append(module.training))
        return model

    x, y = rows("classification", 100, 1)
    pe = train_auel(make, (X, Y), (x, (y + 1) % 3), n_members=1, epochs=100, learning_rate=0.05)
    assert sum(batches) < 30
    assert F.cross_entropy(pe.members[0].model(X), Y) > 0.8
    with pytest.raises(RuntimeError, match="Member 0 .*diverged.*Lower learning_rate"):
        train_auel(lambda: mlp(1), (X, X[:, 0]), learning_rate=1e3)


def test_an_interrupted_run_resumes_to_the_same_ensemble(tmp_path):
    started = []

    def train(model, loader):
        started.append(model)
        if len(started) == 3:
            raise KeyboardInterrupt
        sgd(model, loader)

    def mlp_with_dropout():
        return nn.Sequential(nn.Dropout(0.1), mlp())

    def run(**options):
        loader = DataLoader(TensorDataset(X, Y), 32, shuffle=True, generator=torch.Generator().manual_seed(0))
        return train_auel(mlp_with_dropout, loader, **{"n_members": 4, "seed": 3} | options)

    with pytest.raises(KeyboardInterrupt):
        run(train=train, checkpoint_dir=tmp_path)
    resumed = run(train=train, checkpoint_dir=tmp_path)
    assert len(started) == 5
    assert torch.equal(resumed(X), run(train=sgd)(X))
    with pytest.raises(ValueError, match="other settings: {'a': 0.05}"):
        run(a=0.5, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="other settings: {'targets'"):
        train_auel(mlp_with_dropout, (X, 2 - Y), seed=3, batch_size=32, checkpoint_dir=tmp_path)
    (tmp_path / "member-1.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="member-1.safetensors is damaged"):
        run(checkpoint_dir=tmp_path)


def test_a_newer_checkpoint_asks_for_an_upgrade_and_is_not_called_damaged(tmp_path):
    metadata = {"pe_wrap_checkpoint": '{"format_version": 99}'}
    save_file({"unknown": torch.ones(1)}, tmp_path / "member-0.safetensors", metadata)
    with pytest.raises(ValueError, match="format version 99.*Upgrade.*pip install") as refusal:
        train_auel(mlp, (X, Y), checkpoint_dir=tmp_path)
    assert "delete" not in str(refusal.value)


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoints_of_every_format_resume(version, tmp_path):
    shutil.copy(
        Path(__file__).parent / "formats" / f"{version}-checkpoint.safetensors", tmp_path / "member-0.safetensors"
    )
    pe = train_auel(mlp, (X, Y), n_members=1, train=pytest.fail, checkpoint_dir=tmp_path)
    assert (pe.predict(X).labels == Y).float().mean() > 0.8


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_refinement_gives_each_row_to_its_most_responsible_members(task):
    case, seen = problem(task), []
    pe, (x, y), before = case.wrap(mixture_weights=[4, 3, 3]), case.train, copy.deepcopy(case.models)
    expected = pe(x)

    def train(model, loader):
        seen.append(weights_by_row(loader, x))
        sgd(model, loader, task)

    refined = refine_members(pe, case.train, top=2, train=train)
    weights = torch.stack(seen)
    assert_close(weights.amax(1) / weights.amin(1), torch.full((3,), math.e))
    assigned = weights > weights.amin(1, keepdim=True)
    assert (assigned.sum(0) == 2).all()
    if task == "classification":
        own = torch.stack([case.wrap(mixture_weights=only).predict(x).probs[range(120), y] for only in torch.eye(3)])
        assert torch.equal(assigned.long().argmin(0), (pe.mixture_weights[:, None] * own).argmin(0))
    assert all(map(same_weights, case.models, before))
    assert torch.equal(pe(x), expected)
    fresh = wrap([member.model for member in refined.members], case.train, mixture_weights=[4, 3, 3])
    assert_close(refined.predict(x).epistemic, fresh.predict(x).epistemic)
    assert not same_weights(refined.members[0].model, before[0])


@pytest.mark.parametrize("task", TASKS)
def test_default_refinement_is_gentle(task):
    case = problem(task)
    pe = case.wrap()
    refined = refine_members(pe, case.train, epochs=10)
    before, after = (evaluate(e, case.test).to_dict()["test"]["plain ensemble"] for e in (pe, refined))
    metric = "rmse" if task == "regression" else "nll"
    assert after[metric] == pytest.approx(before[metric], rel=0.05)
    assert after[metric] != before[metric]


class WithExtraState(nn.Sequential):
    note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_checkpoints_keep_extra_state_and_notice_damage_and_other_inputs(tmp_path):
    def run(x, train=pytest.fail):
        return train_auel(lambda: WithExtraState(*mlp()), (x, Y), n_members=1, train=train, checkpoint_dir=tmp_path)

    run(X, lambda model, _: setattr(model, "note", "trained"))
    assert run(X.double() * (1 + 1e-6)).members[0].model.note == "trained"
    with pytest.raises(ValueError, match="other inputs"):
        run(X.flip(1))
    path = tmp_path / "member-0.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"four")
    with pytest.raises(ValueError, match="checksum"):
        run(X)


def test_refinement_never_returns_worse_members_unannounced():
    case = problem()
    pe = case.wrap()
    refined = refine_members(pe, case.train, case.val, epochs=3, learning_rate=3.0)
    assert all(same_weights(new.model, old) for new, old in zip(refined.members, case.models))
    with pytest.warns(UserWarning, match="got worse: its training loss"):
        refine_members(pe, case.train, epochs=3, learning_rate=3.0)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_users_workers_are_kept_and_need_not_receive_unpack():
    options = {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 3, "timeout": 200}
    loader = DataLoader(TensorDataset(Y, X), 64, multiprocessing_context="spawn", **options)
    indexed = Indexed.of(loader, DataAdapter(), "data", ())
    weighted = indexed.for_training(torch.arange(120.0), DataAdapter(unpack=lambda batch: (batch[1], batch[0])))
    assert {name: getattr(weighted, name) for name in options} == options
    assert torch.equal(torch.cat([inputs for inputs, _, _ in weighted]), X)
