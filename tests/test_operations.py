"""The work of one small `predict`, counted in ATen operations, which is exact and needs no clock."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pe_wrap import ProbabilisticEnsemble
from pe_wrap.base import internals

from .problems import Net


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names[func.__name__] += 1
        return func(*args, **(kwargs or {}))


def body():
    convolutions = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64, 8), nn.ReLU())


def added_operations(models, **options):
    x, y = torch.randn(200, 1, 8, 8), torch.randint(3, (200,))
    pe, row = ProbabilisticEnsemble.from_models(models, (x[:100], y[:100]), (x[100:], y[100:]), **options), x[:1]
    pe.predict(row)
    with Counting() as ours:
        pe.predict(row)
    with Counting() as own, torch.no_grad():
        for model in models:
            model(row)
    return (ours.names - own.names).total()


def cnns(count, *link):
    return [nn.Sequential(body(), nn.Linear(8, 3), *link) for _ in range(count)]


def test_five_members():
    assert added_operations(cnns(5)) <= 205
    assert added_operations(cnns(5), novelty_layers=()) <= 180


@pytest.mark.parametrize("link", [nn.LogSoftmax(1), nn.Softmax(1)])
def test_a_final_link_is_not_replayed(link):
    assert added_operations(cnns(5, link)) <= 205


@pytest.mark.parametrize(("join", "axis"), [(lambda outputs: torch.stack(outputs, 1), 1), (list, 0)])
def test_sixteen_heads_in_one_module(join, axis):
    def run(s, x):
        features = s.body(x)
        return join([head(features) for head in s.heads])

    model = Net(run, body=body(), heads=nn.ModuleList(nn.Linear(8, 3) for _ in range(16)))
    assert added_operations([model], member_axis=axis) <= 205


def device_of_new_tensor(call):
    with torch.device("meta"):
        return call(torch.ones, 1).device.type


def compiled(model):
    model.compile()
    return model


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("outside_graphs", lambda f, model: f(lambda x: -x)(-1) == 1),
        ("registries", lambda f, model: [list(own) for own in f(model[0])][1:] == [["weight", "bias"], ["cache"]]),
        ("own_weights", lambda f, model: list(f(model[0])) == ["weight", "bias"]),
        ("named_tensor", lambda f, model: f(model, "0.bias") is model[0].bias),
        ("uncompiled", lambda f, model: f(model) is model and f(compiled(model)) is not model),
        ("inside_compiled", lambda f, model: f(model) is None and f(torch.compile(model)) is model),
        ("is_plain_sequential", lambda f, model: f(model) and model.register_forward_hook(print) and not f(model)),
        ("without_innermost_mode", lambda f, _: device_of_new_tensor(f) == "cpu"),
        ("is_vmapped", lambda f, _: not f(torch.ones(2)) and torch.vmap(lambda x: x * f(x))(torch.ones(2)).all()),
        ("base_of", lambda f, model: f(model[0].weight[0]) is f(model[0].weight) is model[0].weight),
        ("operator_name", lambda f, _: (f(torch.ops.quantized.linear), f(abs)) == ("quantized::linear", "")),
    ],
)
def test_torch_still_has_the_private_name_behind(name, holds):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_buffer("cache", torch.ones(1), persistent=False)
    assert holds(getattr(internals, name), model)
