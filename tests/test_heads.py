"""Each kind of last linear step, against autodiff on the same function written with plain parameters."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

from pe_wrap import ProbabilisticEnsemble, evaluate
from pe_wrap.extract import transform

from .oracle import assert_close, assert_matches
from .problems import Net, exact, mlp, rows

wrap = ProbabilisticEnsemble.from_models
X, Y = rows("classification", 12, 0)
SCALE = torch.tensor([0.5, -2.0, 3.0])


def assert_is(model, x, weights, logits, task="classification", axis=-1):
    """Compare with `logits(*weights)`, whose tensors have the units first and whose result has the classes last."""
    outputs = logits(*(w.detach().double() for w in weights))
    y = outputs.argmax(-1) if task == "classification" else (outputs + torch.randn_like(outputs)).movedim(-1, axis)
    pe = exact(model, (x, y), task=task)
    reference = nn.ParameterList(w.detach().clone() for w in weights)
    assert_matches(pe, x, reference, list, lambda m: logits(*m), task, tolerance=3e-4, axis=axis)
    theta = torch.cat([w.detach().reshape(len(w), -1) for w in weights], 1)
    with pytest.warns(UserWarning, match="shifts") if head_of(pe).shifted or head_of(pe).scale else torch.no_grad():
        assert_close(pe.members[0].to_laplace().mean, theta.flatten())
    assert torch.equal(pickle.loads(pickle.dumps(pe.features(x)))[0], pe.features(x)[0])
    return pe


def head_of(pe):
    return pe._parts[1].members[0].fitted.head


def body():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh())


def features(model):
    return model.body(X).detach().double()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    axes=st.integers(1, 3),
    transposed=st.booleans(),
    sizes=st.lists(st.tuples(*[st.integers(1, 3)] * 2, st.integers(0, 2), st.integers(1, 2)), min_size=3, max_size=3),
    options=st.sampled_from([{}, {"bias": False}, {"padding": "same", "stride": 1}, {"padding_mode": "circular"}]),
    after=st.sampled_from(["nothing", "softmax", "mean", "upsample"]),
    lazy=st.booleans(),
)
def test_any_convolution(axes, transposed, sizes, options, after, lazy):
    torch.manual_seed(0)
    given = dict(zip(("kernel_size", "stride", "padding", "dilation"), zip(*sizes[:axes])))
    if axes == 3:
        given["kernel_size"] = tuple(min(size, 2) for size in given["kernel_size"])
    given |= options if not transposed or "bias" in options else {"output_padding": [s - 1 for s in given["stride"]]}
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")(2, 2, **given)
    steps = {
        "mean": lambda z: z.flatten(2).mean(2),
        "upsample": lambda z: F.interpolate(z, [n + 1 for n in z.shape[2:]]),
    }
    step, x = steps.get(after, lambda z: z), torch.randn(2, 2, *(5, 6, 5)[:axes])
    step = steps["mean"] if layer(x).numel() > 400 else step
    model = Net(lambda s, x: step(s.head(x)).softmax(1) if after == "softmax" else step(s.head(x)), head=layer)

    def logits(weight, bias=None):
        own = {"weight": weight.transpose(0, 1) if transposed else weight} | ({} if bias is None else {"bias": bias})
        return step(torch.func.functional_call(layer, own, x.double())).movedim(1, -1)

    weights = [layer.weight.transpose(0, 1) if transposed else layer.weight, *[layer.bias] * (layer.bias is not None)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transform, "_DENSE_ENTRIES", 0 if lazy else 10**9)
        assert_is(model, x, weights, logits, axis=1)


PRODUCTS = {
    "operator": lambda s, h: h @ s.w.T + s.b,
    "addmm": lambda s, h: torch.addmm(s.b, h, s.w.t()),
    "left": lambda s, h: (s.w @ h.T).T + s.b,
    "einsum": lambda s, h: torch.einsum("...d,cd->...c", h, s.w) + s.b[None],
    "einsum, weight first": lambda s, h: s.b + torch.einsum("cd,bd->bc", s.w, h),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_product_with_its_bias(name, task):
    weights = {"w": nn.Parameter(torch.randn(3, 5)), "b": nn.Parameter(torch.randn(3))}
    model = Net(lambda s, x: PRODUCTS[name](s, s.body(x)), body=body(), **weights)
    assert_is(model, X, [model.w, model.b], lambda w, b: features(model) @ w.T + b, task)


def test_a_product_with_a_vector():
    model = Net(lambda s, x: s.body(x) @ s.w, body=body(), w=nn.Parameter(torch.randn(5)))
    assert_is(model, X, [model.w[None]], lambda w: features(model) @ w.T, "regression")


@pytest.mark.parametrize("guard", [lambda z: z, lambda z: z.clamp(-1 + 1e-7, 1 - 1e-7)])
def test_a_cosine_head(guard):
    def run(s, x):
        return 8 * guard(F.linear(F.normalize(s.body(x)), F.normalize(s.w)))

    model = Net(run, body=body(), w=nn.Parameter(torch.randn(3, 5)))
    pe = assert_is(model, X, [F.normalize(model.w)], lambda w: 8 * F.normalize(features(model)) @ w.T)
    assert pe.members[0].head_name == "w"


@pytest.mark.parametrize("change", [parametrizations.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.4)])
def test_a_weight_that_is_computed_on_each_pass(change):
    model = Net(lambda s, x: s.head(s.body(x)), body=body(), head=change(nn.Linear(5, 3)))
    pe = assert_is(model, X, [model.head.weight, model.head.bias], lambda w, b: features(model) @ w.T + b)
    assert pe.members[0].head_name == "head"


def test_prompts_from_a_text_tower_whatever_the_batch_size_and_not_once_they_change():
    def run(s, x):
        return (s.text(s.prompts) @ (s.body(x) @ s.projection).T).T

    parts = {"text": nn.Linear(2, 5), "prompts": torch.randn(3, 2), "projection": nn.Parameter(torch.randn(5, 5))}
    model = Net(run, body=body(), **parts)
    image = features(model) @ model.projection.detach().double()
    pe = assert_is(model, X, [model.text(model.prompts)], lambda w: image @ w.T)
    assert_close(pe(X[:3]), pe(X)[:3])
    model.prompts = model.prompts.flip(0)
    with pytest.raises(RuntimeError, match="has changed"):
        pe.predict(X)


@pytest.mark.parametrize("vocabulary", [12, 500])
@pytest.mark.parametrize("project", [lambda h, w: F.linear(h, w), lambda h, w: h @ w.T])
def test_answer_words_of_tied_embeddings(vocabulary, project):
    def run(s, x):
        return project(s.table(x).cumsum(1).tanh(), s.table.weight).float()[:, -1, [4, 9, 2]]

    model, ids = Net(run, table=nn.Embedding(vocabulary, 5)), torch.randint(12, (12, 4))
    hidden = model.table(ids).sum(1).tanh().detach().double()
    pe = assert_is(model, ids, [model.table.weight[[4, 9, 2]]], lambda w: hidden @ w.T)
    model.table.weight.data[9, 1] += 0.2
    with pytest.raises(RuntimeError, match="has changed"):
        pe.predict(ids)


def add_in_place(a, b):
    a += b
    return a.softmax(1)


@pytest.mark.parametrize(
    ("join", "shares"),
    [
        (lambda a, b: (a + b) / 2, (0.5, 0.5)),
        (lambda a, b: torch.stack([a, b]).mean(0), (0.5, 0.5)),
        (lambda a, b: 0.3 * a - b, (0.3, -1)),
        (add_in_place, (1, 1)),
    ],
)
def test_heads_that_are_added(join, shares):
    model = Net(lambda s, x: join(s.a(s.body(x)), s.b(x)), body=body(), a=nn.Linear(5, 3), b=nn.Linear(4, 3))

    def logits(wa, ba, wb, bb):
        return shares[0] * F.linear(features(model), wa, ba) + shares[1] * F.linear(X.double(), wb, bb)

    pe = assert_is(model, X, [*model.a.parameters(), *model.b.parameters()], logits)
    assert pe.members[0].head_name == "a + b"


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("scaled", [False, True])
def test_heads_that_are_joined(task, scaled):
    def run(s, x):
        return torch.cat([s.a(s.body(x)), s.b(s.body(x))], 1) * (SCALE if scaled else 1)

    model = Net(run, body=body(), a=nn.Linear(5, 1), b=nn.Linear(5, 2))
    weights = [torch.cat(pair) for pair in zip(model.a.parameters(), model.b.parameters())]
    assert_is(model, X, weights, lambda w, b: F.linear(features(model), w, b) * (SCALE if scaled else 1), task)


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_a_head_reshaped_over_two_axes_is_the_flat_head_rearranged(task):
    flat, (x, y) = mlp(6), (torch.randn(200, 4), torch.randn(200, 6))
    y = y if task == "regression" else (y > 0).float()
    model = Net(lambda s, x: s.layers(x).view(-1, 2, 3).mT, layers=flat)
    shaped = y.view(-1, 2, 3).mT
    ours, theirs = (
        wrap(model, (x[:99], shaped[:99]), (x[99:], shaped[99:])),
        wrap(flat, (x[:99], y[:99]), (x[99:], y[99:])),
    )
    found, expected = ours.predict(x), theirs.predict(x)
    for name, value in expected.to_dict().items():
        assert_close(getattr(found, name), value if value.ndim == 1 else value.view(-1, 2, 3).mT, 1e-3)
    assert ours.sample(x[:4], 5).shape == (5, 4, 3, 2)
    assert ours(x[:0]).shape == (0, 3, 2)
    assert len(found.to_frame()) == 200
    nll = [
        evaluate(pe, (x[99:], t[99:])).to_dict()["test"]["pe_wrap"]["nll"] for pe, t in ((ours, shaped), (theirs, y))
    ]
    assert nll[0] == pytest.approx(nll[1], rel=1e-4)
    if task == "regression":
        assert_close(found.interval()[0], expected.interval()[0].view(-1, 2, 3).mT, 1e-3)


def test_a_fixed_step_written_as_a_layer_leaves_the_head_where_it_is():
    upsample = nn.ConvTranspose1d(3, 3, 2, 2, bias=False)
    upsample.weight.data = torch.eye(3)[..., None].repeat(1, 1, 2)
    pixels = nn.Sequential(nn.Conv1d(2, 3, 1), upsample)
    nodes = Net(lambda s, x: s.adjacency @ s.head(x), head=nn.Linear(4, 3), adjacency=torch.rand(12, 12))
    assert exact(pixels, torch.randn(5, 2, 4), task="classification").members[0].head_name == "0"
    assert exact(nodes, [(X, Y)]).members[0].head_name == "head"


def two_towers(s, x):
    return torch.cat([s.a(x), s.b(x)], 1)


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (lambda: Net(two_towers, a=mlp(1), b=mlp(2)), (X, X[:, :3]), "joins heads that read different features"),
        (
            lambda: Net(lambda s, x: torch.cat([s.a(x), x[:, :2]], 1), a=mlp(1)),
            (X, X[:, :3]),
            "only some of its outputs",
        ),
        (lambda: Net(two_towers, a=nn.Linear(4, 1), b=nn.Linear(4, 1)), (X, Y % 2), "classes or, given member_axis="),
        (lambda: Net(lambda s, x: s.a(x).view(-1, 2, 3), a=mlp(6)), (X, Y), r"over the axes \(2, 3\).*member_axis="),
        (lambda: Net(lambda s, x: torch.vmap(s.a)(x), a=mlp()), (X, Y), "run under vmap"),
        (lambda: nn.Conv2d(1, 3, 2, 2), (torch.rand(4, 1, 8, 8), torch.ones(4, 8, 8)), "resizes its logits"),
        (
            lambda: Net(lambda s, x: s.a(x.flatten(0, 1)).view(-1, 3), a=mlp(1)),
            (torch.rand(12, 3, 4), F.one_hot(Y)),
            "each of 3 choices",
        ),
    ],
)
def test_refusals_give_the_true_reason(make, data, message):
    with pytest.raises(ValueError, match=message):
        wrap(make(), data)


def tf32(tensor):
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize("seed", range(30))
def test_a_head_is_proved_on_one_row_though_its_operands_are_rounded_to_10_bits(seed):
    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            rounded = (tf32(args[0]), tf32(args[1]), *args[2:]) if func is torch.conv2d else args
            return func(*rounded, **kwargs or {})

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 40, 1), nn.Flatten())
    with Rounding():
        assert exact(model, torch.randn(1, 3, 3, 3), task="multilabel", structure="diag").members[0].head_name == "2"
