"""Members on one backbone or inside one module give the numbers of separate ones."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pe_wrap import ProbabilisticEnsemble, refine_members

from .oracle import assert_close, assert_same
from .problems import OUTPUTS, TASKS, Net, mlp, problem, rows

wrap = ProbabilisticEnsemble.from_models
X, Y = rows("classification", 60, 0)


def data(task):
    return rows(task, 120, 0), rows(task, 200, 1)


@pytest.mark.parametrize("task", TASKS)
def test_heads_on_a_backbone(task, tmp_path):
    backbone, calls = mlp(5), []
    heads = [nn.Sequential(nn.LeakyReLU(0.5, inplace=True), mlp(OUTPUTS[task], 7, 5)) for _ in range(3)]
    separate = wrap([nn.Sequential(backbone, head) for head in heads], *data(task), task=task)
    pe = wrap(heads[:2], *data(task), backbone=backbone, task=task).add(heads[2], *data(task))
    pe.save(tmp_path / "file")
    loaded = ProbabilisticEnsemble.load(tmp_path / "file", heads, backbone=backbone)
    for twin in (pe, loaded, copy.deepcopy(pe), pickle.loads(pickle.dumps(pe))):
        assert_same(twin, separate, X, tolerance=2e-3)
    assert (pe.members[1].model, pe.members[1].head_name) == (heads[1], "1.2")
    backbone.register_forward_hook(lambda *_: calls.append(1))
    pe.calibrate(data(task)[1]).predict(X)
    assert len(calls) == 2
    assert backbone.training


def test_a_backbone_is_watched_like_any_model(tmp_path):
    backbone, heads = mlp(5), [nn.Linear(5, 3), nn.Linear(5, 3)]
    pe = wrap(heads, (X, Y), backbone=backbone, novelty_layers=["2"])
    assert "novelty_layers=['backbone.2']" in repr(pe)
    x = X[:2].clone().requires_grad_()
    pe(x).sum().backward()
    assert x.grad.any()
    assert backbone[0].weight.grad is None
    pe.save(tmp_path / "file")
    with pytest.raises(ValueError, match="Pass it as backbone="):
        ProbabilisticEnsemble.load(tmp_path / "file", heads)
    with pytest.raises(ValueError, match="or those of the backbone"):
        ProbabilisticEnsemble.load(tmp_path / "file", heads, backbone=mlp(5))
    with pytest.raises(ValueError, match="share a backbone"):
        refine_members(pe, (X, Y))
    with pytest.raises(ValueError, match="no head of its own"):
        wrap(nn.Identity(), (X, Y), backbone=mlp())
    backbone[0].weight.data += 1
    with pytest.raises(RuntimeError, match="has changed"):
        pe.predict(X)


def test_a_large_shared_module_is_pointed_out():
    shared = nn.Linear(300, 300)
    with pytest.warns(UserWarning, match="contain the module '0'.*backbone="):
        wrap([nn.Sequential(shared, nn.Linear(300, 3)) for _ in range(2)])


JOINS = {
    "list": (0, list),
    "first": (0, torch.stack),
    "second": (1, lambda outputs: {"logits": torch.stack(outputs, 1)}),
    "last": (-1, lambda outputs: torch.stack(outputs, -1)),
}


@pytest.mark.parametrize(("task", "name"), [*zip(TASKS, JOINS), ("classification", "second")])
def test_members_inside_one_module(task, name, tmp_path):
    case, (axis, join), calls = problem(task), JOINS[name], []
    model = Net(lambda s, x: calls.append(1) or join([m(x) for m in s.members]), members=nn.ModuleList(case.models))
    options = {"mixture_weights": [3, 2, 1]} if name == "first" else {}
    pe = wrap(model, *data(task), member_axis=axis, **options)
    pe.save(tmp_path / "file")
    for twin in (pe, ProbabilisticEnsemble.load(tmp_path / "file", model), copy.copy(pe).fit(*data(task))):
        calls.clear()
        assert_same(twin, wrap(case.models, *data(task), **options), X, tolerance=2e-3)
        assert len(calls) == 1


BATCHED = {
    "matmul": lambda s, x: (x.expand(3, -1, -1).transpose(0, 1).transpose(0, 1) @ s.w).transpose(0, 1) + s.b,
    "broadcast": lambda s, x: (x @ s.w + s.b[:, None]).transpose(0, 1).softmax(-1),
    "baddbmm": lambda s, x: torch.baddbmm(s.b[:, None], x.expand(3, -1, -1), s.w).transpose(0, 1),
    "einsum": lambda s, x: torch.einsum("bd,kdc->bkc", x, s.w) + s.b,
    "wide": lambda s, x: nn.functional.linear(x, s.w.mT.flatten(0, 1), s.b.flatten()).unflatten(1, (3, 3)),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_batched_weight(name):
    layers = [nn.Linear(4, 3) for _ in range(3)]
    w, b = (nn.Parameter(torch.stack([getattr(m, n).t() for m in layers]).detach()) for n in ("weight", "bias"))
    model = Net(BATCHED[name], w=w, b=b)
    assert_same(
        wrap(model, *data("classification"), member_axis=1), wrap(layers, *data("classification")), X, tolerance=2e-3
    )
    with pytest.raises(ValueError, match="member_axis="):
        wrap(model, (X, Y))


def test_members_that_predict_their_variance():
    members, (train, val) = [mlp(4), mlp(4)], data("regression")
    model = Net(lambda s, x: torch.stack([m(x) for m in s.members], 1), members=nn.ModuleList(members))
    assert_same(
        wrap(model, train, val, member_axis=1, variance="log_var"), wrap(members, train, val, variance="log_var"), X
    )


def holding(join, outputs=3):
    return Net(
        lambda s, x: join([m(x) for m in s.estimators_]), estimators_=nn.ModuleList([mlp(outputs), mlp(outputs)])
    )


def test_members_without_the_keyword_are_pointed_out():
    for outputs in (3, 1):
        with pytest.raises(ValueError, match="stacks the outputs of 2 heads.*member_axis="):
            wrap(holding(lambda z: torch.stack(z, 1).squeeze(-1), outputs), (X, Y % 2))
    with pytest.warns(UserWarning, match="2 outputs of one shape.*member_axis="):
        assert len(wrap(holding(tuple), (X, Y)).members) == 1
    with pytest.raises(ValueError, match="pass model.estimators_"):
        wrap(holding(lambda z: sum(one.softmax(1) for one in z) / 2), (X, Y))
    with pytest.warns(UserWarning, match="pass model.estimators_"):
        wrap(holding(sum), (X, Y))
    with pytest.raises(ValueError, match="the 3 members that the options are for"):
        wrap(holding(list), (X, Y), member_axis=0, prior_precision=[1, 2, 3])


def quantised(model, layers):
    return torch.ao.quantization.quantize_dynamic(model, layers)


class Float8(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(6, 4).to(torch.float8_e4m3fn))

    def forward(self, x):
        return nn.functional.linear(x, self.weight.float())


@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")
@pytest.mark.parametrize("make", [lambda: quantised(nn.Sequential(nn.Linear(4, 6)), {nn.Linear}), Float8])
def test_a_quantised_backbone_is_fingerprinted(make, tmp_path):
    backbone, head = make(), nn.Linear(6, 3)
    pe = wrap(head, (X, Y), backbone=backbone, prior_precision=1e12)
    pe.save(tmp_path / "file")
    loaded = ProbabilisticEnsemble.load(tmp_path / "file", head, backbone=backbone)
    assert_close(loaded.predict(X).probs, head(backbone(X)).softmax(1))
    with pytest.raises(ValueError, match="weights differ"):
        ProbabilisticEnsemble.load(tmp_path / "file", head, backbone=make())


@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")
def test_a_quantised_head_and_offloaded_weights_are_refused():
    with pytest.raises(ValueError, match="last linear layer is quantised"):
        wrap(quantised(mlp(), {"2"}), (X, Y))
    with pytest.raises(ValueError, match="'0.weight' is offloaded"):
        wrap(nn.Sequential(nn.Linear(4, 6, device="meta"), nn.Linear(6, 3)), (X, Y))


def test_a_head_cannot_change_what_the_next_one_reads_inside_a_record():
    backbone = Net(lambda s, x: SimpleNamespace(h=s.layer(x)), layer=nn.Linear(4, 5))
    heads = [Net(run, layer=nn.Linear(5, 3)) for run in (lambda s, o: s.layer(o.h.relu_()), lambda s, o: s.layer(o.h))]
    assert_same(
        wrap(heads, (X, Y), backbone=backbone),
        wrap([nn.Sequential(backbone, h) for h in heads], (X, Y)),
        X,
        tolerance=2e-3,
    )


def test_added_members_weigh_as_much_as_the_others():
    pe = wrap(holding(list), (X, Y), member_axis=0, novelty_layers=[(), ()])
    assert pe.add(Net(lambda s, x: [s.only(x)], only=mlp()), (X, Y)).mixture_weights.tolist() == pytest.approx(
        [1 / 3] * 3
    )
