"""Three real processes over gloo on loopback, with unequal and empty shards."""

import copy
import sys

import pytest
import torch

from pe_wrap import ProbabilisticEnsemble

from .distributed_worker import SETTINGS, new_rows, summary
from .oracle import assert_close
from .problems import problem
from .processes import exit_codes


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    code = "import sys, tests.distributed_worker as worker; worker.main(int(sys.argv[1]), sys.argv[2])"
    assert exit_codes(code, *((rank, folder) for rank in range(3)), environment=environment) == [0, 0, 0]
    return [torch.load(folder / f"{rank}.pt") for rank in range(3)]


def assert_same_summary(found, expected, tolerance=1e-6):
    for name, value in expected.items():
        assert_close(found[name], value, tolerance)


@pytest.mark.parametrize(("task", "structure"), SETTINGS)
def test_every_rank_ends_with_the_single_process_result(ranks, task, structure):
    case = problem(task, double=True)
    pe = case.wrap(calibrated=True, structure=structure)
    calibrated, refined = summary(pe, case), summary(pe.refine_weights(case.val), case)
    for results in ranks:
        assert_same_summary(results[task], calibrated)
        assert_same_summary(results[f"{task}, refined"], refined, 1e-4)  # EM stops short of the exact optimum.


def test_every_rank_adapts_as_a_single_process_does(ranks):
    case = problem(double=True)
    pe = case.wrap(calibrated=True)
    shares, adapted = copy.copy(pe).adapt_shares(case.test[0][:200]), pe.adapt(new_rows(case))
    for results in ranks:
        assert_same_summary(results["shares"], summary(shares, case))
        assert_same_summary(results["adapted"], summary(adapted, case), 1e-2)
        assert_same_summary(results["adapted"], ranks[0]["adapted"], 0)
        assert "15 labelled rows" in results["few rows"]


def test_every_rank_exits_early_as_a_single_process_does(ranks):
    case = problem(double=True)
    pe = case.wrap().calibrate(case.val, early_exit=True)
    assert "early exit after" in repr(pe)
    for results in ranks:
        assert_same_summary(results["early exit"], summary(pe, case))


@pytest.mark.parametrize("call", ["fit", "calibrate", "refine_weights", "adapt", "adapt_shares"])
def test_an_error_on_one_rank_fails_all(ranks, call):
    assert all("NaN or infinity" in results[call] for results in ranks)
    assert ["Rank 1 failed" in results[call] for results in ranks] == [True, False, True]


def test_ranks_without_data_or_with_other_models_are_refused(ranks):
    for results in ranks:
        assert "no rows" in results["no data"]
        assert "different weights" in results["order"]
        assert "different weights" in results["widths"]


def test_failures_change_nothing_and_no_group_means_no_collective(ranks):
    case = problem(double=True)
    expected = summary(case.wrap(calibrated=True), case)
    for found in (ranks[0]["alone"], *(results["after failures"] for results in ranks)):
        assert_same_summary(found, expected)


def test_ranks_agree_on_a_capped_sample(ranks):
    assert_same_summary(ranks[1]["capped"], ranks[0]["capped"])
    assert_same_summary(ranks[2]["capped"], ranks[0]["capped"])
    assert not torch.equal(ranks[0]["capped"]["novelty"], ranks[0]["after failures"]["novelty"])


def test_ranks_agree_without_training_rows(ranks):
    case = problem(double=True)
    assert_same_summary(ranks[1]["no training rows"], ranks[0]["no training rows"])
    alone = summary(ProbabilisticEnsemble.from_models(case.models, val_data=case.val), case)
    assert (ranks[0]["no training rows"]["novelty"] - alone["novelty"]).abs().mean() < 0.05
