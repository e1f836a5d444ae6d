"""Accelerators. Where the machine lacks one, the tests run under the imitation in `pretend.py`."""

import copy
import functools
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pe_wrap import Monitor, ProbabilisticEnsemble, abstention, evaluate, select

from .oracle import assert_close
from .pretend import Pretend
from .problems import STRUCTURES, TASKS, Net, Tagger, Tailed, mlp, problem, rows, sentences

wrap = ProbabilisticEnsemble.from_models
REAL = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
only_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.fixture(params=REAL)
def device(request):
    return request.param


@contextmanager
def having(device):
    """Yield the imitation, or None if the device is real."""
    with nullcontext() if REAL[device] else Pretend(device) as pretend:
        yield pretend
    assert pretend is None or not pretend.asserts


@contextmanager
def counting_waits(pretend):
    """Yield a function that lists the waits for CUDA so far."""
    if pretend:
        pretend.waits.clear()
        yield lambda: list(pretend.waits.elements())
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: [warning for warning in caught if "called a synchronizing" in str(warning.message)]
        finally:
            torch.cuda.set_sync_debug_mode("default")


def first(data, count):
    return tuple(column[:count] for column in data)


def small(task="classification"):
    case = problem(task)
    return case._replace(val=first(case.val, 100), test=first(case.test, 50))


def assert_as_on_the_cpu(device, models, use):
    """Compare the tensors that `use(models)` returns."""
    expected = use(copy.deepcopy(models))
    with having(device):
        found = [tensor.cpu() for tensor in use([model.to(device) for model in models])]
    for one, other in zip(found, expected, strict=True):
        assert_close(one.nan_to_num(), other.nan_to_num(), 1e-2)


@functools.cache
def on_the_cpu(task, structure):
    case = small(task)
    return case.wrap(calibrated=True, structure=structure).predict(case.test[0]).total


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("task", TASKS)
def test_members_on_any_devices_give_the_cpus_result(task, structure, device):
    """Each task and each structure meets each placing of the members."""
    moved = [(0,), (0, 1, 2), (1,)][(TASKS.index(task) + STRUCTURES.index(structure)) % 3]
    case, expected = small(task), on_the_cpu(task, structure)
    with having(device):
        for index in moved:
            case.models[index].to(device)
        pe = case.wrap(calibrated=True, structure=structure)
        found = pe.predict(case.test[0]).total
        assert found.device.type == (device if 0 in moved else "cpu")
        assert_close(found.cpu(), expected, 1e-2)
        assert pe.sample(case.test[0], 3).isfinite().all()
        if moved == (0,):
            assert evaluate(pe.refine_weights(case.val), case.test).to_dict()["test"]["pe_wrap"]["nll"] < 2


def test_to_moves_members_and_posteriors(device):
    model, (x, y) = Tailed(lambda z, h: (z / 2).softmax(1)), rows("classification", 50, 0)
    pe = wrap(model, (x, y))
    expected = pe.predict(x).epistemic
    with having(device):
        found = pe.to(device).predict(x).epistemic
        assert model.head.weight.device.type == found.device.type == device
        assert_close(found.cpu(), expected, 1e-3)


def test_to_follows_the_device_and_not_the_type():
    case = problem()
    case.wrap().to("meta", torch.float16)
    assert {(p.device.type, p.dtype) for model in case.models for p in model.parameters()} == {("meta", torch.float32)}


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_without_training_rows_held_out_rows_or_labels(task, device):
    case = small(task)

    def use(models):
        x, unlabelled = case.test[0], wrap(models, case.train).calibrate(case.val[0], foreign=9 * case.test[0])
        return wrap(models, None, case.val).predict(x).total, unlabelled.predict(x).novelty_score

    assert_as_on_the_cpu(device, case.models[:1], use)


def test_early_exit(device):
    case = small()

    def use(models):
        pe = wrap(models, case.train).calibrate(case.val, early_exit=True)
        assert evaluate(pe, case.test).to_dict()["test"]["pe_wrap"]["nll"] < 2
        return pe.predict(case.test[0]).probs, pe(case.test[0])

    assert_as_on_the_cpu(device, [case.models[0], copy.deepcopy(case.models[0])], use)


def images():
    return torch.randn(24, 2, 6, 6), torch.randint(3, (24, 6, 6))


def table():
    return rows("classification", 60, int(torch.randint(100, ())))


def cosine(s, x):
    return 5 * F.normalize(s.body(x)) @ F.normalize(s.w).T


HEADS = {
    "tokens": lambda: (Tagger(), lambda: sentences(30)),
    "pixels": lambda: (nn.Sequential(nn.Conv2d(2, 4, 1), nn.Tanh(), nn.Conv2d(4, 3, 3, padding=1)), images),
    "upsampled": lambda: (
        nn.Sequential(nn.Conv2d(2, 4, 2, 2), nn.Conv2d(4, 3, 1), nn.Upsample(scale_factor=2, mode="bilinear")),
        images,
    ),
    "weight_norm": lambda: (nn.Sequential(mlp(6), nn.utils.parametrizations.weight_norm(nn.Linear(6, 3))), table),
    "cosine": lambda: (Net(cosine, body=mlp(6), w=nn.Parameter(torch.randn(3, 6))), table),
    "sliced": lambda: (Tailed(lambda z, h: z[:, 1:] + h[:, :3], outputs=4), table),
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # The models are untrained.
@pytest.mark.parametrize("head", HEADS)
def test_every_kind_of_head(head, device):
    model, draw = HEADS[head]()
    train, val = [draw()], [draw()]

    def use(models):
        out = wrap(models, train, val).predict(train)
        return out.probs, out.novelty_score

    assert_as_on_the_cpu(device, [model], use)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_what_is_built_on_an_ensemble(task, device, tmp_path):
    case = small(task)

    def use(models):
        pe, x = wrap(models, case.train, case.val), case.test[0].clone().requires_grad_()
        pe.save(tmp_path / "file")
        out = ProbabilisticEnsemble.load(tmp_path / "file", models).predict(case.test[0])
        assert not Monitor(pe).update(out).alarm
        if task == "classification":
            assert abstention(pe, rows(task, 100, 3), max_error=0.5)(out).any()
        return (
            out.total,
            pe(x).detach(),
            *torch.autograd.grad(pe(x)[:, 0].sum(), x),
            pe.sample(case.test[0], 3, generator=torch.Generator().manual_seed(0)),
            pe.auel_weights(case.train),
            select(pe, case.test[0], 3),
        )

    assert_as_on_the_cpu(device, case.models[:2], use)


@pytest.mark.filterwarnings("ignore::UserWarning")  # The models are untrained.
@pytest.mark.parametrize("kind", ["regression", "upsampled"])
def test_adapting(kind, device):
    seeds = iter(range(4))
    model, draw = HEADS[kind]() if kind in HEADS else (small(kind).models[0], lambda: rows(kind, 40, next(seeds)))
    old, new, unlabelled = [draw()], [draw()], [draw()]

    def use(models):
        pe = wrap(models, old).adapt(new)
        out = (pe if kind == "regression" else pe.adapt_shares(unlabelled)).predict(old)
        draws = pe.sample(old, 2, generator=torch.Generator().manual_seed(0))
        return out.total, out.novelty_score, draws, pe.members[0].to_laplace().mean

    assert_as_on_the_cpu(device, [model], use)


@only_cuda
def test_a_recurrent_forward_leaves_cudnns_switches_alone(device, monkeypatch):
    model = Net(lambda s, x: s.head(s.rnn(x)[0][:, -1]), rnn=nn.RNN(4, 6, batch_first=True), head=nn.Linear(6, 3))
    x, y = torch.randn(40, 5, 4), torch.randint(3, (40,))
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    with having(device):
        for weight in model.parameters():  # `to` would hand the weights to cuDNN itself.
            weight.data = weight.data.to(device)
        pe = wrap(model, (x, y), prior_precision=1.0)
        assert torch.autograd.grad(pe(x.requires_grad_())[:, 0].sum(), x)[0].any()
    assert (torch.backends.cudnn.enabled, torch.backends.cudnn.rnn.fp32_precision) == (True, "ieee")


@only_cuda
def test_batches_do_not_wait_for_the_device(device):
    case = small()
    with having(device) as pretend:

        def watched(data):
            batches = list(zip(*(column.split(20) for column in data)))
            yield from batches[:2]
            with counting_waits(pretend) as waits:
                yield from batches[2:]
                assert not waits()

        pe = wrap([model.to(device) for model in case.models])
        assert len(pe.fit(watched(case.train), case.val).predict(watched(case.train)).probs) == 120


@only_cuda
@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(
    ("task", "link"),
    [
        *((task, nn.Identity()) for task in TASKS),
        ("classification", nn.Softmax(1)),
        ("classification", nn.LogSoftmax(1)),
        ("multilabel", nn.Sigmoid()),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_one_predict_waits_once(task, link, calibrated, device):
    case = small(task)
    with having(device) as pretend:
        models = [nn.Sequential(model, link).to(device) for model in case.models[:2]]
        pe, x = wrap(models, case.train, case.val if calibrated else None), case.test[0].to(device)
        pe.predict(x)
        with counting_waits(pretend) as waits:
            pe.predict(x)
            assert len(waits()) == 1, waits()
