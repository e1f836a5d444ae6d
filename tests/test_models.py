"""Models as people write them: right against autodiff, or refused."""

import copy
import dataclasses
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pe_wrap import ProbabilisticEnsemble
from pe_wrap.extract import extractor, transform

from . import oracle
from .oracle import assert_close, assert_matches
from .problems import Tailed, exact, mlp, rows

X, Y = rows("classification", 12, 0)
SCALE = torch.tensor([0.5, -2.0, 3.0])
Named = namedtuple("Named", "features logits")


@dataclasses.dataclass
class Record:
    loss: torch.Tensor
    logits: torch.Tensor


def with_tail(model, steps):
    twin = copy.deepcopy(model)
    twin.tail = steps
    return twin


def targets(task, outputs=3):
    return {"classification": Y, "binary": Y % 2, "multilabel": (X[:, :3] > 0).float(), "regression": X[:, :outputs]}[
        task
    ]


def write_into_zeros(z, h):
    out = torch.zeros(len(z), 3, dtype=z.dtype)
    out[:, :] = z
    return out


@pytest.mark.parametrize(
    ("task", "outputs", "steps"),
    [
        ("classification", 3, lambda z, h: nn.Softmax(1)(z)),
        ("classification", 3, lambda z, h: z.softmax(-1)),
        ("classification", 3, lambda z, h: F.log_softmax(z, 1)),
        ("classification", 3, lambda z, h: torch.log(F.softmax(z, 1) + 1e-12)),
        ("classification", 3, lambda z, h: nn.LogSoftmax(1)(z).exp()),
        ("classification", 3, lambda z, h: F.dropout(nn.Identity()(z), training=False)),
        ("classification", 3, lambda z, h: z.float().contiguous().view(len(z), -1)),
        ("classification", 3, lambda z, h: (z, h)),
        ("classification", 3, lambda z, h: [h, z]),
        ("classification", 3, lambda z, h: (z.argmax(1), z.softmax(1), z)),
        ("classification", 3, lambda z, h: {"hidden": h, "scores": z}),
        ("classification", 3, lambda z, h: Named(h, z)),
        ("classification", 3, lambda z, h: Record(z.square().mean(), z)),
        ("classification", 3, lambda z, h: (z, h.mul_(0))),
        ("classification", 3, write_into_zeros),
        ("binary", 1, lambda z, h: z.squeeze()),
        ("binary", 1, lambda z, h: torch.sigmoid(z).squeeze(1)),
        ("binary", 1, lambda z, h: z[:, 0].sigmoid_()),
        ("multilabel", 3, lambda z, h: nn.Sigmoid()(z)),
        ("multilabel", 3, lambda z, h: F.logsigmoid(z)),
        ("regression", 1, lambda z, h: z.flatten()),
    ],
)
def test_a_link_or_a_container_changes_nothing(task, outputs, steps):
    model, data = Tailed(steps, outputs), (X, targets(task, outputs))
    found, expected = (ProbabilisticEnsemble.from_models(m, data) for m in (model, with_tail(model, lambda z, h: z)))
    assert f"task={task!r}" in repr(found)
    for x in (X, X[:1], X[:0]):
        assert_close(found(x).flatten(), expected(x).flatten())
        assert_close(found.predict(x).epistemic.flatten(), expected.predict(x).epistemic.flatten(), 1e-4)


@pytest.mark.parametrize(
    ("task", "units", "steps"),
    [
        ("classification", 3, lambda z, h: z / 2.5),
        ("classification", 3, lambda z, h: z.div_(0.2)),
        ("classification", 3, lambda z, h: z * SCALE + SCALE),
        ("classification", 3, lambda z, h: z / (1 + h.square().sum(1, keepdim=True))),
        ("classification", 3, lambda z, h: z + 2 * h[:, :3]),
        ("classification", 5, lambda z, h: z[:, [4, 0, 2]]),
        ("classification", 3, lambda z, h: F.batch_norm(z, SCALE.to(z), SCALE.abs().to(z))),
        ("multilabel", 3, lambda z, h: z * SCALE - 1),
        ("binary", 1, lambda z, h: -3 * z),
        ("regression", 3, lambda z, h: z * 100 + 5),
        ("regression", 3, lambda z, h: z * torch.tensor([1e-3, 1, 1e3]) + 1e3 * SCALE.abs() * torch.tensor([0, 1, 1])),
    ],
)
@pytest.mark.parametrize("backend", ["closed_form", "backpack"])
def test_linear_steps_carry_into_the_posterior(task, units, steps, backend):
    model = Tailed(steps, units)
    assert_matches(exact(model, (X, targets(task)), backend=backend), X, model, "head", lambda m: m(X.double()), task)


@pytest.mark.parametrize("structure", ["kron", "diag"])
@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_a_scale_on_each_output_in_the_other_structures(task, structure):
    model = Tailed(lambda z, h: z * SCALE + 1)
    pe = exact(model, (X, targets(task)), structure=structure)
    out = pe.predict(X)
    noise = out.aleatoric.double() if task == "regression" else 1.0
    mean, jacobians = oracle.jacobian(model, "head", lambda m: m(X.double()))
    precision = oracle.curvature(task, mean, jacobians, structure, noise) + 2 * torch.eye(18)
    expected = oracle.predictive(task, [mean], [oracle.covariances(jacobians, precision)], noise=noise)
    assert_close(out.epistemic, expected["epistemic"], 1e-2)
    with pytest.warns(UserWarning, match="shifts or rescales"):
        pe.members[0].to_laplace()


def test_forward_is_differentiable_through_the_steps():
    model = Tailed(lambda z, h: (z / (2 + h[:, :1]) + h[:, 2:]).softmax(1)).double()
    assert torch.autograd.gradcheck(exact(model, (X, Y), draws_per_member=8), X[:2].double().requires_grad_())


class Pooled(nn.Module):
    """A head on every token, and pooling afterwards."""

    def __init__(self, pool, outputs=3):
        super().__init__()
        self.body, self.head, self.attention, self.pool = nn.Linear(4, 5), nn.Linear(5, outputs), nn.Linear(5, 1), pool

    def forward(self, x):
        h = self.body(x).tanh()
        return self.pool(self.head(h), self.attention(h).softmax(1), x[..., :1] > -0.8)


@pytest.mark.parametrize(
    "pool",
    [
        lambda z, a, mask: z.mean(1),
        lambda z, a, mask: z[:, -1],
        lambda z, a, mask: (z * a).sum(1),
        lambda z, a, mask: (a.mT @ z)[:, 0],
        lambda z, a, mask: (z * mask).sum(1) / mask.sum(1).clamp(min=1),
        lambda z, a, mask: z[torch.arange(len(z)), mask[..., 0].long().argmin(1)],
    ],
)
def test_pooling_after_the_head(pool):
    model, x = Pooled(pool), torch.randn(12, 4, 4)
    pe = exact(model, (x, Y))
    assert_matches(pe, x, model, "head", lambda m: m(x.double()))
    spoilt = pe.predict(torch.cat([x[:2], x[2:3] * torch.nan]))
    assert spoilt.epistemic.isnan().tolist() == [False, False, True]
    assert_close(spoilt.epistemic[:2], pe.predict(x).epistemic[:2], 1e-4)


@pytest.mark.parametrize("task", ["classification", "binary", "multilabel", "regression"])
@pytest.mark.parametrize("structure", ["kron", "full", "diag"])
def test_a_head_on_every_token_treats_positions_as_rows(task, structure):
    x, y = rows(task, 120, 0)
    model, labels = mlp({"binary": 1, "regression": 2}.get(task, 3)), y.clone()
    kept = torch.rand(120) < 0.7
    labels[~kept] = -100
    shaped = (x.view(20, 6, 4), labels.unflatten(0, (20, 6)))
    tokens, flat = (
        ProbabilisticEnsemble.from_models(model, (a[:cut], b[:cut]), (a[cut:], b[cut:]), structure=structure)
        for a, b, cut in ((*shaped, 10), (x[kept], y[kept], int(kept[:60].sum())))
    )
    found, expected = tokens.predict(shaped[0]), flat.predict(x)
    for name in ("mean" if task == "regression" else "probs", "epistemic", "novelty"):
        assert_close(getattr(found, name), getattr(expected, name).unflatten(0, (20, 6)), 1e-3)
    assert tokens.sample(shaped[0], 2).shape == (2, *model(shaped[0]).shape)


def test_batches_of_different_lengths_are_padded():
    model, short, long = mlp(), torch.randn(2, 3, 4), torch.randn(1, 5, 4)
    pe = ProbabilisticEnsemble.from_models(model, [short, long], task="classification")
    out = pe.predict(iter([short, long]))
    assert torch.equal(out.probs[:2, :3], pe.predict(short).probs)
    assert out.probs[:2, 3:].isnan().all()
    assert (out.labels[:2, 3:] == -100).all()


def segmenter(outputs, *after):
    return nn.Sequential(nn.Conv2d(2, 20, 3, stride=2, padding=1), nn.Tanh(), nn.Conv2d(20, outputs, 1), *after)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", [None, "nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize(("task", "outputs"), [("classification", 3), ("binary", 1), ("regression", 2)])
def test_a_head_on_every_pixel(task, outputs, mode, sparse, monkeypatch):
    monkeypatch.setattr(transform, "_DENSE_ENTRIES", 0 if sparse else 10**9)
    monkeypatch.setattr(extractor, "_PRECISE_ENTRIES", 0 if sparse else 10**9)
    model = segmenter(outputs, *([nn.Upsample(size=(7, 5), mode=mode)] if mode else []))
    x = torch.randn(2, 2, 9, 6)
    shape = model(x).shape
    y = torch.randn(shape) if task == "regression" else torch.randint(max(outputs, 2), (2, *shape[2:]))
    kept = None if task == "regression" else torch.rand(y.shape) < 0.8
    pe = exact(model, (x, y if kept is None else y.where(kept, -100)))
    assert_matches(pe, x, model, "2", lambda m: m(x.double()).movedim(1, -1), task, kept, axis=1)
    assert pe.sample(x, 2).shape == (2, *shape)
    assert (pe.features(x)._tables[0].members[0].parts[0].mixing is not None) == (sparse and mode is not None)


def test_upsampling_is_traced_back_in_float32_among_millions_of_positions():
    model = nn.Sequential(nn.Conv1d(4, 1, 1), nn.Upsample(scale_factor=2, mode="linear"))
    pe, x = exact(model, (torch.randn(4, 4, 9), torch.randn(4, 1, 18))), torch.randn(64, 4, 2**16)
    found, last = pe.features(x)._tables[0].members[0], slice(-(2**17), None)
    assert found.parts[0].mixing is not None
    torch.testing.assert_close(found.inputs(last)[:, :4], model[1](x[-1:])[0].T, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("outputs", "offset", "strength"), [(3, 101325.0, 1), (3, -1e9, 1), (200, 0.0, 100)])
def test_large_outputs_keep_their_features_where_float32_would_not(outputs, offset, strength, monkeypatch):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.up = nn.Conv1d(4, outputs, 1), nn.Upsample(scale_factor=4, mode="linear")

        def forward(self, x):
            return self.up(self.head(x)) + offset * (torch.arange(outputs) == (offset < 0))[:, None]

    model, x = Shifted(), torch.randn(3, 4, 4096)
    pe = ProbabilisticEnsemble.from_models(model, [(x[..., :8],)], task="classification", prior_precision=1.0)
    monkeypatch.setattr(extractor, "_PRECISE_ENTRIES", 0)
    x[0] *= strength
    expected = model.up(x.double()).mT.flatten(0, 1)
    torch.testing.assert_close(pe.features(x)[0][:, :4].double(), expected, atol=1e-5 * strength, rtol=1e-5)


def test_a_convolution_as_the_head_of_a_classifier():
    model, x = segmenter(3, nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.randn(12, 2, 4, 4)
    assert_matches(exact(model, (x, Y)), x, model, "2", lambda m: m(x.double()))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(3, 4)), nn.Parameter(torch.randn(3))

    def forward(self, x):
        return F.linear(input=x, weight=self.w, bias=self.b)


class TwoHeads(Tailed):
    def __init__(self, tail):
        super().__init__(tail)
        self.other = nn.Linear(5, 3)

    def forward(self, x):
        features = self.features(x)
        return self.tail(self.head(features), self.other(features.square()))


def test_bare_functional_frozen_and_biasless_heads():
    for model, head in (
        (nn.Linear(4, 3), ""),
        (Functional(), lambda m: (m.w, m.b)),
        (mlp().requires_grad_(False), "2"),
        (Tailed(lambda z, h: z, bias=False), "head"),
    ):
        assert_matches(exact(model, (X, Y)), X, model, head, lambda m: m(X.double()))


@pytest.mark.parametrize("join", [lambda main, aux: (main, aux), lambda main, aux: {"aux": aux, "out": main}])
def test_an_auxiliary_head_that_runs_last(join):
    model = TwoHeads(join)
    assert_matches(exact(model, (X, Y)), X, with_tail(model, lambda a, b: a), "head", lambda m: m(X.double()))
    assert_matches(
        exact(model, (X, Y), head="other"), X, with_tail(model, lambda a, b: b), "other", lambda m: m(X.double())
    )


def test_one_of_two_heads_can_be_named_and_a_product_needs_that():
    for model in (TwoHeads(lambda a, b: (a + b) / 2), TwoHeads(lambda a, b: a * SCALE + b)):
        assert_matches(exact(model, (X, Y), head="head"), X, model, "head", lambda m: m(X.double()))
    with pytest.raises(ValueError, match=r"Member 0 .*'head' and 'other'. Pass head="):
        exact(model, (X, Y))


class Custom(Tailed):
    def forward(self, x):
        return self.tail(self, self.features(x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Custom(lambda m, h: m.head(h) + m.head(-h)), "'head'.*called 2 times"),
        (lambda: Custom(lambda m, h: m.head(F.dropout(h, training=True))), "random even in eval mode"),
        (lambda: Custom(lambda m, h: F.linear(h, m.head.weight * h.mean())), "weight .* depends on the input"),
        (lambda: nn.Sequential(nn.Unflatten(1, (4, 1)), nn.Conv1d(4, 4, 1, groups=2)), "different groups of features"),
        (lambda: Tailed(lambda z, h: (z + 100).relu()), "'head'.*relu"),
        (lambda: Tailed(lambda z, h: z.clamp(-1e3, 1e3)), "'head'.*clamp"),
        (lambda: Tailed(lambda z, h: z.softmax(0)), "'head'.*softmax"),
        (lambda: Tailed(lambda z, h: z.softmax(1).softmax(1)), "'head'.*softmax, softmax"),
        (lambda: Tailed(lambda z, h: z.cumsum(1)), "'head'.*mix its units"),
        (lambda: Tailed(lambda z, h: z * h[:, :3]), "'head'.*mul"),
        (lambda: Tailed(lambda z, h: z.masked_fill(h[:, :3] > 0, -torch.inf)), "'head'"),
        (lambda: Tailed(lambda z, h: z / float(z.abs().max())), "'head'"),
        (lambda: Tailed(lambda z, h: torch.from_numpy(z.numpy())), "no linear layer"),
        (lambda: Tailed(lambda z, h: z.argmax(1)), "no floating-point tensor"),
        (lambda: Tailed(lambda z, h: z.sigmoid()), "applies a sigmoid.*does not suit the task"),
        (lambda: nn.BatchNorm1d(4), "no linear layer"),
    ],
)
def test_refused_with_the_cause_and_the_remedy(make, message):
    def data():
        yield X, Y
        raise AssertionError("The refusal came after the first batch.")

    with pytest.raises(ValueError, match=f"Member 1 .*{message}.*Wrap the model"):
        ProbabilisticEnsemble.from_models([mlp(), make()], data(), task="classification")


@pytest.mark.parametrize("steps", [lambda z, h: z.tanh(), lambda z, h: z.exp(), lambda z, h: 5 * z.sigmoid()])
def test_a_nonlinear_step_on_a_single_output_is_refused(steps):
    with pytest.raises(ValueError, match="does not explain the output"):
        exact(Tailed(steps, 1), (X, X[:, 0]))


def test_a_softmax_over_one_column_is_refused():
    with pytest.raises(ValueError, match="always 1"):
        exact(Tailed(lambda z, h: z.softmax(1), 1), (X, Y % 2))


def test_outputs_that_could_each_be_the_main_one_need_a_name():
    stacked = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
    stacked.forward = lambda x: (embedding := stacked[0](x), stacked[1](embedding))
    for model in (stacked, TwoHeads(lambda a, b: {"colour": b, "shape": a})):
        with pytest.raises(ValueError, match="outputs of several layers.*Pass head="):
            exact(model, (X, Y))
    with pytest.raises(ValueError, match="several outputs of the one layer 'head'.*returns one"):
        exact(Tailed(lambda z, h: {"colour": z[:, :3], "shape": z[:, 3:]}, 6), (X, Y))
    assert exact(stacked, (X, Y), head="1").predict(X).probs.shape == (12, 3)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    with pytest.raises(TypeError, match="Member 0 is TorchScript.*Pass the Python module"):
        exact(torch.jit.script(mlp()), (X, Y))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("plain", [True, False])
def test_other_precisions(dtype, plain):
    model = Tailed(lambda z, h: z if plain else (z / 2).softmax(1)).to(dtype)
    pe, tolerance = exact(model, (X, Y)), max(4 * torch.finfo(dtype).eps, 1e-9)
    reference = with_tail(model, lambda z, h: z if plain else z / 2)
    assert_matches(pe, X, reference, "head", lambda m: m(X.to(dtype).double()), tolerance=tolerance)
    assert pe.predict(X).probs.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)


def test_autocast_reaches_the_backbone_and_not_the_statistics():
    model, data = mlp(), rows("classification", 200, 0)
    with torch.autocast("cpu", torch.bfloat16):
        pe = ProbabilisticEnsemble.from_models(model, data, rows("classification", 50, 1))
        features, inside = pe.features(X), pe.predict(X)
    assert torch.equal(inside.epistemic, pe.predict(features).epistemic)
    assert not torch.equal(inside.probs, pe.predict(X).probs)
    assert_close(inside.probs, pe.predict(X).probs, 2e-2)


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrapper",
    [
        nn.DataParallel,
        torch.compile,
        compiled_in_place,
        lambda m: torch.compile(nn.DataParallel(m)),
        lambda m: nn.Sequential(torch.compile(m, backend="aot_eager")),
        lambda m: nn.Sequential(torch.compile(m[:2], backend="aot_eager"), m[2]),
    ],
)
def test_wrappers_give_the_inner_models_result(wrapper):
    model = mlp()
    expected = exact(copy.deepcopy(model), (X, Y)).predict(X)
    wrapped = wrapper(model)
    pe = exact(wrapped, (X, Y))
    assert pe.members[0].model is wrapped
    assert_close(pe.predict(X).epistemic, expected.epistemic, 1e-4)


def test_masks_added_to_the_logits():
    def masked(value):
        return Tailed(lambda z, h: z + torch.where(h[:, :3] > 0.95, value, 0.0))

    with pytest.raises(ValueError, match="mask of infinities"):
        exact(masked(-torch.inf), (0 * X, Y)).predict(10 * X)
    model = masked(-1e9)
    out = exact(model, (0 * X, Y), prior_precision=1e12).predict(5 * X)
    assert_close(out.probs, model(5 * X).softmax(1))


def test_float16_with_a_large_scale():
    model = Tailed(lambda z, h: z * 20_000 + 100, 1).half()
    assert torch.equal(exact(model, (X, 1e4 * X[:, 0])).predict(X).mean, model(X.half()).float())


def test_a_step_added_after_the_fit_is_refused():
    model = Tailed(lambda z, h: z)
    pe = exact(model, (X, Y))
    model.tail = lambda z, h: z / 5
    with pytest.raises(ValueError, match="did not when it was fitted"):
        pe.predict(X)
