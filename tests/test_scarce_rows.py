"""Calibration without training rows, without labels, or without either."""

import pytest
import torch

from pe_wrap import ProbabilisticEnsemble, evaluate

from .oracle import assert_close
from .problems import OUTPUTS, TASKS, flagged, mlp, problem, rows

wrap = ProbabilisticEnsemble.from_models


def test_one_set_of_rows_gives_honest_ranks_even_with_more_features_than_rows():
    model, new = mlp(hidden=200, inputs=50), torch.randn(2000, 50)
    ranks = [wrap(model, val_data=torch.randn(150, 50), task="classification").predict(new).novelty for _ in range(16)]
    assert 0.03 < flagged(torch.cat(ranks)) < 0.07
    assert torch.cat(ranks).mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("task", TASKS)
def test_held_out_rows_alone_calibrate_as_well_as_with_training_rows(task, tmp_path):
    case = problem(task)
    pe = wrap(case.models, val_data=iter([case.val]))
    alone, both = (evaluate(one, case.test).to_dict() for one in (pe, case.wrap(calibrated=True)))
    assert alone["test"]["pe_wrap"]["nll"] == pytest.approx(both["test"]["pe_wrap"]["nll"], rel=0.02)
    assert 0.03 < alone["flagged"]["all"]["share"] < 0.08
    pe.save(tmp_path / "file")
    loaded = ProbabilisticEnsemble.load(tmp_path / "file", case.models)
    assert "no training rows" in repr(loaded)
    assert_close(loaded.calibrate(case.val).predict(case.test[0]).novelty, pe.predict(case.test[0]).novelty)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("calibrated", [False, True])
def test_unlabelled_rows_rank_novelty_and_leave_the_predictions_alone(task, calibrated):
    case = problem(task)
    pe, x = case.wrap(calibrated=calibrated), case.test[0]
    before = pe.predict(x)
    after = pe.calibrate(rows(task, 1500, 5)[0]).predict(x)
    assert torch.equal(after.total, before.total)
    assert 0.035 < flagged(after.novelty) < 0.07
    assert ("(no labels)" in repr(pe)) != calibrated


@pytest.mark.parametrize("task", TASKS)
def test_with_neither_the_predictions_are_the_models_own(task):
    case = problem(task)
    with pytest.raises(ValueError, match="no targets.*task="):
        wrap(case.models, val_data=case.val[0])
    pe, x = wrap(case.models, val_data=case.val[0], task=task), case.test[0]
    out, outputs = pe.predict(x), torch.stack([model(x) for model in case.models]).detach()
    assert 0.03 < flagged(out.novelty) < 0.08
    assert flagged(pe.predict(x + 6).novelty) > 0.95
    if task == "regression":
        assert_close(out.mean, outputs.mean(0), 1e-4)
        with pytest.raises(RuntimeError, match="noise is unknown"):
            _ = out.total
    else:
        probs = outputs.softmax(-1) if task == "classification" else outputs.sigmoid()
        assert_close(out.probs[:, -OUTPUTS[task] :], probs.mean(0), 1e-4)


def test_an_ensemble_without_training_rows_can_grow_and_be_reweighted():
    case = problem()
    pe = wrap(case.models[:2], val_data=case.val).add(case.models[2], None, case.val)
    assert_close(pe(case.test[0]), wrap(case.models, val_data=case.val)(case.test[0]))
    pe.add(mlp(), None, case.val).refine_weights(case.val)
    assert pe.mixture_weights[-1] < 0.1
    assert 0.03 < flagged(pe.predict(case.test[0]).novelty) < 0.08


def test_the_same_rows_twice_are_told_what_to_do():
    case = problem()
    with pytest.raises(ValueError, match="as val_data alone"):
        wrap(case.models, case.val, case.val)


def test_batches_with_and_without_targets_are_refused():
    case = problem()
    with pytest.raises(ValueError, match="targets in batch 1 of val_data, but none in batch 0"):
        case.wrap().calibrate([(case.val[0],), case.val])
