"""A regression's noise, as held-out rows choose it."""

import pytest
import torch
from scipy import stats
from torch import nn

from pe_wrap import ProbabilisticEnsemble
from pe_wrap.laplace import gaussian

from .oracle import assert_close
from .problems import Net, mlp


def wrapped(model, draw):
    pe = ProbabilisticEnsemble.from_models(model, draw(3000), draw(3000))
    x, y = draw(10_000)
    return pe, pe.predict(x), x, y


def inside(out, y, level):
    low, high = out.interval(level)
    return ((low <= y) & (y <= high)).float()


@pytest.mark.parametrize("tails", [3, 4, 6, 10])
def test_the_errors_are_students(tails):
    reference, z = stats.t(tails, scale=(1 - 2 / tails) ** 0.5), torch.linspace(-9, 9, 37).double()
    assert_close(gaussian.log_density(z.square(), tails), reference.logpdf(z), 1e-10)
    assert_close(gaussian.cdf(z, tails), reference.cdf(z), 1e-10)


def test_constant_gaussian_noise_gets_no_further_parameter():
    model = mlp(1).requires_grad_(False)

    def draw(count):
        return (x := torch.randn(count, 4)), model(x) + 0.5 * torch.randn(count, 1)

    pe, out, _, _ = wrapped(model, draw)
    assert out.aleatoric.sqrt().unique().tolist() == pytest.approx([0.5], rel=0.04)
    assert "noise by" not in repr(pe)
    assert "Student" not in repr(pe)


def test_noise_that_grows_with_the_input_is_covered_in_every_fifth():
    model = nn.Linear(3, 1).requires_grad_(False)

    def draw(count):
        return (x := torch.rand(count, 3)), model(x) + (0.1 + x[:, :1]) * torch.randn(count, 1)

    pe, out, x, y = wrapped(model, draw)
    assert "noise by input" in repr(pe)
    assert_close(out.aleatoric.sqrt()[:, 0], 0.1 + x[:, 0], 0.12)
    fifths = inside(out, y, 0.9)[x[:, 0].argsort()].view(5, -1).mean(1)
    assert fifths.tolist() == pytest.approx([0.9] * 5, abs=0.04)


def test_heavy_tails_are_covered_at_every_level():
    model = nn.Linear(3, 1).requires_grad_(False)

    def draw(count):
        return (x := torch.randn(count, 3)), model(x) + torch.distributions.StudentT(3).sample((count, 1))

    pe, out, _, y = wrapped(model, draw)
    assert "Student-t" in repr(pe)
    for level, allowed in ((0.5, 0.03), (0.9, 0.02), (0.99, 0.005)):
        assert inside(out, y, level).mean() == pytest.approx(level, abs=allowed)


def test_each_forecast_step_gets_its_own_level():
    model, levels = Net(lambda s, x: s.layers(x), layers=mlp(1)).requires_grad_(False), torch.tensor([0.2, 0.5, 1, 2])

    def draw(count):
        return (x := torch.randn(count, 4, 4)), model(x) + levels[:, None] * torch.randn(count, 4, 1)

    pe, out, x, y = wrapped(model, draw)
    assert out.aleatoric.sqrt().mean(0)[:, 0].tolist() == pytest.approx(levels.tolist(), rel=0.06)
    assert inside(out, y, 0.9).mean(0)[:, 0].tolist() == pytest.approx([0.9] * 4, abs=0.025)
    with pytest.warns(UserWarning, match="each of 4 positions, and these outputs have 3"):
        pe.predict(x[:5, :3])


def test_a_wild_target_is_left_out():
    model, x = nn.Linear(3, 1).requires_grad_(False), torch.randn(600, 3)
    y = model(x) + 0.1 * torch.randn(600, 1)
    y[-1] = -999
    with pytest.warns(UserWarning, match="Left out 1 of 300 rows.*targets"):
        ProbabilisticEnsemble.from_models(model, (x[:300], y[:300]), (x[300:], y[300:]))
