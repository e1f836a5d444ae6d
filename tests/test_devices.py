"""Accelerators. These tests skip on a machine that has none."""

import pytest
import torch

from pe_wrap import ProbabilisticEnsemble, evaluate

from .oracle import assert_close
from .problems import STRUCTURES, TASKS, Tailed, problem, rows

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
DEVICES = [pytest.param("cuda", marks=cuda), pytest.param("mps", marks=mps)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("moved", [(0, 1, 2), (0,), (1,)])
@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("task", TASKS)
def test_members_on_any_devices_give_the_cpus_result(task, structure, moved, device):
    case = problem(task)
    x = case.test[0][:50]
    expected = case.wrap(calibrated=True, structure=structure).predict(x)
    for index in moved:
        case.models[index].to(device)
    pe = case.wrap(calibrated=True, structure=structure)
    assert pe.predict(x).total.device.type == (device if 0 in moved else "cpu")
    assert_close(pe.predict(x).total.cpu(), expected.total, 1e-2)
    assert pe.sample(x, 3).isfinite().all()
    assert evaluate(pe.refine_weights(case.val), case.test).to_dict()["test"]["pe_wrap"]["nll"] < 2


@pytest.mark.parametrize("device", DEVICES)
def test_to_moves_members_and_posteriors(device):
    model, (x, y) = Tailed(lambda z, h: (z / 2).softmax(1)), rows("classification", 50, 0)
    pe = ProbabilisticEnsemble.from_models(model, (x, y))
    expected = pe.predict(x).epistemic
    found = pe.to(device).predict(x).epistemic
    assert model.head.weight.device.type == found.device.type == device
    assert_close(found.cpu(), expected, 1e-3)


@cuda
def test_batches_do_not_wait_for_the_device():
    case = problem()
    pe = ProbabilisticEnsemble.from_models([model.cuda() for model in case.models])

    def watched(data):
        for number, batch in enumerate(zip(*(column.split(20) for column in data))):
            torch.cuda.set_sync_debug_mode("error" if number > 1 else "default")
            yield batch
        torch.cuda.set_sync_debug_mode("default")

    try:
        assert len(pe.fit(watched(case.train), case.val).predict(watched(case.train)).probs) == 120
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_to_follows_the_device_and_not_the_type():
    case = problem()
    case.wrap().to("meta", torch.float16)
    assert {(p.device.type, p.dtype) for model in case.models for p in model.parameters()} == {("meta", torch.float32)}
