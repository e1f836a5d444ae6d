"""Models from a cross-validation."""

import functools

import numpy as np
import pytest
import torch
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit
from torch.utils.data import DataLoader, TensorDataset

from pe_wrap import Monitor, ProbabilisticEnsemble, evaluate

from . import oracle
from .oracle import assert_close, assert_same
from .problems import OUTPUTS, TASKS, Tagger, flagged, mlp, rows, sentences, trained

wrap = ProbabilisticEnsemble.from_models
SPLITS = list(KFold(4, shuffle=True, random_state=0).split(range(400)))


@functools.cache
def case(task="classification"):
    """Members that overfit, since twelve of their sixteen inputs are noise."""
    torch.manual_seed(0)

    def draw(count, seed):
        x, y = rows(task, count, seed)
        return torch.cat([x, torch.randn(count, 12, generator=torch.Generator().manual_seed(-seed))], dim=1), y

    x, y = draw(400, 1)
    return [trained(mlp(OUTPUTS[task], 32, 16), task, x[own], y[own], 80) for own, _ in SPLITS], (x, y), draw


@functools.cache
def wrapped(task="classification"):
    models, data, _ = case(task)
    return wrap(models, data, folds=iter(SPLITS))


@pytest.mark.parametrize("task", TASKS)
def test_they_do_about_as_well_as_with_spare_rows(task):
    (models, data, draw), pe = case(task), wrapped(task)
    x, y = draw(3000, 2)
    ours, spare = (-own.predict(x).log_prob(y).mean() for own in (pe, wrap(models, data, draw(1000, 3))))
    assert ours < spare + (0.2 if task == "regression" else 0.08 * spare)
    assert 0.02 < flagged(pe.predict(x).novelty) < 0.08
    assert flagged(pe.predict(3 * x).novelty) > 0.9


def test_each_posterior_is_that_of_its_own_training_rows():
    models, (x, y), _ = case()
    for member, model, (own, _) in zip(wrapped().members, models, SPLITS):
        assert_close(oracle.precision_of(member), oracle.precision_of(wrap(model, (x[own], y[own])).members[0]))


def test_it_is_an_ordinary_ensemble(tmp_path):
    (models, _, draw), pe = case(), wrapped()
    x, y = draw(1500, 4)
    pe.save(tmp_path / "file")
    loaded = ProbabilisticEnsemble.load(tmp_path / "file", models)
    assert_same(loaded, pe, x, 0)
    assert not Monitor(pe).update(x).alarm
    assert Monitor(pe).update(2 * x).alarm
    assert evaluate(pe, (x, y)).to_dict()["test"]["pe_wrap"]["ece"] < 0.05
    assert (loaded.adapt((x[:300], (y[:300] + 1) % 3)).predict(x).labels == (y + 1) % 3).float().mean() > 0.65


def test_one_pass_in_any_batches_with_masks_for_indices():
    models, (x, y), _ = case()
    masks = [[np.isin(np.arange(400), side) for side in split] for split in SPLITS]
    assert_same(wrap(models, zip(x.split(37), y.split(37)), folds=masks), wrapped(), x, 1e-3)


def test_tokens_and_splits_that_leave_rows_out():
    data, splits = sentences(120), list(TimeSeriesSplit(2).split(range(120)))
    pe = wrap([Tagger(), Tagger()], [data], folds=splits)
    assert [member.to_laplace().n_data for member in pe.members] == [data["attention_mask"][:n].sum() for n in (40, 80)]
    assert 0.3 < pe.predict(sentences(300)).example_novelty.mean() < 0.6


@pytest.mark.parametrize(
    ("folds", "cause"),
    [
        (SPLITS[:3], "got 3 for 4 models"),
        (SPLITS[::-1], "in the order of the models"),
        ([split[::-1] for split in SPLITS], "in the order of the models"),
        (list(KFold(4).split(range(400))), "very splits that the models were trained by"),
        (list(KFold(4).split(range(300))), "for 300 examples, and train_data has 400"),
        (list(KFold(4).split(range(500))), "for 500 examples, and train_data has 400"),
        ([(np.arange(400), held_out) for _, held_out in SPLITS], "on both sides"),
        ([(own / 2, held_out) for own, held_out in SPLITS], "whole numbers"),
        (KFold(4), r"list\(splitter.split"),
    ],
)
def test_splits_that_do_not_fit_are_refused(folds, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        wrap(*case()[:2], folds=folds)


def test_a_shuffling_loader_and_groups_on_both_sides_are_refused():
    models, data, _ = case()
    with pytest.raises(ValueError, match="shuffles"):
        wrap(models, DataLoader(TensorDataset(*data), 50, shuffle=True), folds=SPLITS)
    with pytest.raises(ValueError, match="GroupKFold"):
        wrap(models, data, folds=SPLITS, groups=np.arange(400) // 4)
    groups = np.arange(400) % 40
    assert "calibrated" in repr(
        wrap([mlp(3, 4, 16), mlp(3, 4, 16)], data, folds=GroupKFold(2).split(groups, groups=groups), groups=groups)
    )


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_one_fold_as_held_out_rows_is_refused(task):
    models, (x, y), _ = case(task)
    train, val = ((x[side], y[side]) for side in SPLITS[1])
    for given in (train, (x, y)):
        with pytest.raises(ValueError, match="folds="):
            wrap(models, given, val)


def test_one_member_that_overfits_is_no_fold():
    _, (x, y), draw = case()
    models = [trained(mlp(3, 32, 16), "classification", x, y), trained(torch.nn.Linear(16, 3), "classification", x, y)]
    assert "calibrated" in repr(wrap(models, (x, y), draw(400, 5)))


def test_a_regression_is_refused_other_splits():
    with pytest.raises(ValueError, match="very splits that the models were trained by"):
        wrap(*case("regression")[:2], folds=KFold(4, shuffle=True, random_state=1).split(range(400)))


def test_members_with_noise_of_their_own_are_as_sure_together_as_they_are_right():
    """Each of five linear members has the true weights plus independent noise, which their mean mostly loses."""
    truth, x = 0.4 * torch.randn(2, 40), torch.randn(8000, 40)
    y = torch.multinomial((x @ truth.T).softmax(1), 1)[:, 0]
    models = [torch.nn.Linear(40, 2, bias=False).requires_grad_(False) for _ in range(5)]
    for model in models:
        model.weight.copy_(truth + 0.15 * torch.randn_like(truth))
    out = wrap(models, (x[:2000], y[:2000]), folds=KFold(5).split(range(2000))).predict(x[2000:])
    assert abs(out.probs.amax(1).mean() - (out.labels == y[2000:]).float().mean()) < 0.02
