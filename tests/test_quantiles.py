"""A regression's quantiles follow skewed errors."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
from scipy import stats
from torch import nn

from pe_wrap import ProbabilisticEnsemble, evaluate

from .oracle import assert_close
from .problems import Net, problem

wrap = ProbabilisticEnsemble.from_models
ERRORS = stats.lognorm(0.8, loc=-np.exp(0.32))


@functools.cache
def skewed():
    """The first output has log-normal errors, and the second normal ones."""
    torch.manual_seed(0)
    model = nn.Linear(4, 2).requires_grad_(False)

    def draw(count, seed):
        x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
        errors = np.stack([own.rvs(count, random_state=seed + k) for k, own in enumerate((ERRORS, stats.norm()))], 1)
        return x, model(x) + torch.tensor(errors).float()

    return wrap(model, draw(1000, 0), draw(4000, 10)), draw(20000, 20)


@pytest.mark.parametrize("q", [0.01, 0.05, 0.5, 0.95, 0.99])
def test_each_quantile_has_its_share_below_it(q):
    pe, (x, y) = skewed()
    below = (y < pe.predict(x).quantile(q)).float().mean(0)
    assert below.tolist() == pytest.approx([q, q], abs=0.005 + 0.06 * min(q, 1 - q))


def test_log_prob_is_the_density_of_the_same_distribution(tmp_path):
    pe, (x, y) = skewed()
    pe.save(tmp_path / "file")
    out = ProbabilisticEnsemble.load(tmp_path / "file", pe.members[0].model).predict(x[:1].expand(4001, 4))
    low, high = out.quantile(0.02)[0, 0], out.quantile(0.7)[0, 0]
    grid = torch.stack([torch.linspace(low, high, 4001), torch.full((4001,), torch.nan)], dim=1)
    assert torch.trapezoid(out.log_prob(grid).exp(), grid[:, 0]) == pytest.approx(0.68, abs=0.002)

    nll = -pe.predict(x).log_prob(y).mean().item()
    assert nll == pytest.approx(ERRORS.entropy() + stats.norm.entropy(), abs=0.04)
    report = evaluate(pe, (x, y)).to_dict()["test"]["pe_wrap"]
    low, high = pe.predict(x).interval(0.9)
    assert (2 * report["nll"], report["coverage"]) == pytest.approx(
        (nll, ((low < y) & (y < high)).float().mean().item()), 1e-3
    )


def test_normal_errors_get_no_warp():
    model, x = nn.Linear(4, 8).requires_grad_(False), torch.randn(2000, 4)
    y = model(x) + torch.randn(2000, 8)
    assert "quantiles from" not in repr(wrap(model, (x[:1000], y[:1000]), (x[1000:], y[1000:])))


@pytest.mark.filterwarnings("ignore:::torch", "ignore::FutureWarning")
def test_an_exported_graph_has_the_interval(tmp_path):
    pe, (x, _) = skewed()
    pe.export(tmp_path / "file.onnx", x[:4], interval=0.9)
    found = onnxruntime.InferenceSession(tmp_path / "file.onnx").run(["low", "high"], {"input": 2 * x[:50].numpy()})
    assert_close(np.stack(found), torch.stack(pe.predict(2 * x[:50]).interval(0.9)), 1e-4)
    with pytest.raises(ValueError, match="for regression"):
        problem().wrap().export(tmp_path / "other.onnx", x[:4], interval=0.9)


def test_an_interval_needs_held_out_targets_unless_the_posterior_is_asked_for():
    case = problem("regression")
    for pe in (case.wrap(), case.wrap().calibrate(case.val[0])):
        with pytest.raises(ValueError, match="calibrate on held-out rows with targets"):
            pe.predict(case.test[0]).interval()
    low, high = case.wrap(prior_precision="evidence").predict(case.test[0]).interval()
    assert 0.75 < ((low < case.test[1]) & (case.test[1] < high)).float().mean() < 0.95


def test_a_model_that_ends_in_exp_is_pointed_to_log_targets():
    with pytest.raises(ValueError, match="logs of the targets"):
        wrap(Net(lambda s, x: s.head(x).exp(), head=nn.Linear(4, 1)), (torch.randn(50, 4), torch.rand(50, 1)))
