"""The monitor on rows that depend on their neighbours, and the error that it reports."""

import base64
import copy
import functools
import json

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from scipy.stats import binomtest
from torch import nn

from pe_wrap import Monitor, ProbabilisticEnsemble, plot
from pe_wrap.monitor.dependence import Dependence
from pe_wrap.monitor.history import error_of

from .problems import problem

plt.switch_backend("agg")


def autoregressive(random, count, memory=0.95, width=4):
    return lfilter([(1 - memory**2) ** 0.5], [1, -memory], random.normal(size=(count + 200, width)), axis=0)[200:]


def bursts(random, count):
    return random.normal(size=(count // 20, 4)).repeat(20, 0) + 0.05 * random.normal(size=(count, 4))


def independent(random, count):
    return random.normal(size=(count, 4))


def labelled(values):
    """The last column is the targets' noise, so the errors depend on their neighbours as the inputs do."""
    values = torch.tensor(values).float()
    return values[:, :3], (values[:, 0] + values[:, 3] > 0).long()


@functools.cache
def fitted():
    model = nn.Linear(3, 2)
    model.weight.data, model.bias.data = torch.tensor([[-1, 0.1, 0], [1, 0, 0.1]]), torch.zeros(2)
    return ProbabilisticEnsemble.from_models(model, labelled(independent(np.random.default_rng(0), 300)))


def calibrated(values):
    return copy.copy(fitted()).calibrate(labelled(values))


def test_allan_variances_do_not_depend_on_batches_and_give_the_known_tau():
    series, found = autoregressive(np.random.default_rng(0), 20_000, 0.8, 1), Dependence(1)
    for part in np.split(series, [1, 2, 7, 300, 301, 9999]):
        found.add(part)
    means = (series[: len(series) // size * size].reshape(-1, size).mean(1) for size in 2 ** np.arange(9))
    assert found.squares[:, 0] == pytest.approx([np.square(np.diff(own)).sum() for own in means])
    assert found.of_held_out(False) == pytest.approx((1 + 0.8) / (1 - 0.8), rel=0.25)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("series", [autoregressive, bursts])
def test_dependent_rows_raise_no_alarm_and_a_broken_column_does(series, shuffled):
    random = np.random.default_rng(1)
    held_out = series(random, 1000)
    pe, (x, y) = calibrated(random.permutation(held_out) if shuffled else held_out), labelled(series(random, 800))
    monitor, out = Monitor(pe), pe.predict(x)
    assert not monitor.update(out).alarm
    assert not monitor.update_labels(out, y).alarm
    for factor in (100, torch.nan):
        broken = copy.copy(monitor)
        assert broken.update(x[:100] * torch.tensor([1, factor, 1])).alarm
        assert [name for name in broken.causes if name.startswith("column")] == ["column 1"]


def test_batches_do_not_change_what_is_learnt_and_the_state_holds_no_latest_row():
    random = np.random.default_rng(2)
    pe, (x, y) = calibrated(autoregressive(random, 400)), labelled(autoregressive(random, 203))
    out, whole, pieces = pe.predict(x), Monitor(pe), Monitor(pe)
    for monitor, size in ((whole, len(x)), (pieces, 29)):
        for rows in torch.arange(len(x)).split(size):
            monitor.update(out[rows])
        for rows in torch.arange(len(x)).split(size):
            monitor.update_labels(out[rows], y[rows])
    found, expected = (
        {key: np.frombuffer(base64.b64decode(text)) for key, text in own.state_dict()["arrays"].items()}
        for own in (pieces, whole)
    )
    for key, array in expected.items():
        assert found[key] == pytest.approx(array, nan_ok=True)
    assert np.isnan(found["rows.dependence.last"].reshape(9, -1)[:3]).all()
    (restarted := Monitor(pe)).load_state_dict(json.loads(json.dumps(whole.state_dict())))
    assert restarted.error == whole.error


@pytest.mark.parametrize("calm", [0, 40])
def test_a_drift_of_independent_rows_does_not_pass_for_dependence_even_if_held_out_ones_are_sorted_by_class(calm):
    random = np.random.default_rng(3)
    held_out, x = independent(random, 500), labelled(independent(random, calm + 80))[0]
    pe = calibrated(held_out[labelled(held_out)[1].argsort(stable=True)])
    for spoilt in (0 * x[calm:, 0] + 0.1, x[calm:, 0] + 1.5):
        assert Monitor(pe).update(torch.cat([x[:calm], torch.column_stack([spoilt, x[calm:, 1:]])])).alarm


def test_with_the_loss_alone_only_a_rise_of_the_error_raises_the_alarm():
    random = np.random.default_rng(4)
    held_out, (x, y) = independent(random, 1000), labelled(independent(random, 800))
    pe = calibrated(held_out)
    monitor, out = Monitor(pe, watch=("loss",)), pe.predict(x)
    assert not monitor.update(torch.cat([100 * x[:50], torch.nan * x[:50]])).alarm
    assert monitor.error is None
    assert not monitor.update_labels(out, y).alarm
    wrong = int((out.labels != y)[-512:].sum())
    usual = (pe.predict(labelled(held_out)[0]).labels != labelled(held_out)[1]).numpy().mean()
    interval = binomtest(wrong, 512).proportion_ci()
    assert monitor.error == pytest.approx((wrong / 512, *interval, usual, 512), abs=0.012)
    assert monitor.error.recent == wrong / 512
    assert not monitor.update_labels(out, out.labels).alarm
    assert monitor.error.high < monitor.error.held_out
    assert monitor.update_labels(out[:512], 1 - y[:512]).alarm
    assert (list(monitor.causes), monitor.error.low > monitor.error.held_out) == (["loss"], True)
    with pytest.raises(ValueError, match=r"labelled held-out rows"):
        Monitor(copy.copy(fitted()).calibrate(x), watch=("loss",))


def test_a_regressions_error_is_its_rmse_and_gets_a_panel_of_its_own():
    case = problem("regression")
    pe, (x, y) = case.wrap(calibrated=True), (own[:128] for own in case.test)
    monitor, out, (figure, (ax, _)) = Monitor(pe), pe.predict(x), plt.subplots(1, 2)
    monitor.update(out)
    assert not monitor.update_labels(out, torch.nan * y).alarm
    assert (monitor.error, len(plot.drift(monitor).figure.axes)) == (None, 1)
    monitor.update_labels(out, y)
    squares, held_out = (out.mean - y).numpy() ** 2, (pe.predict(case.val[0]).mean - case.val[1]).numpy() ** 2
    recent, low, high, *rest = monitor.error
    assert (recent, *rest) == pytest.approx((squares.mean() ** 0.5, held_out.mean() ** 0.5, 128), rel=1e-4)
    assert 0.7 * recent < low < recent < high < 1.4 * recent
    room = ax.get_position()
    assert plot.drift(monitor, ax=ax) is ax
    panel = figure.axes[-1]
    assert panel.patches[0].get_data().values == pytest.approx(squares.reshape(2, -1).mean(1) ** 0.5, rel=1e-4)
    assert (panel.get_position().y0, ax.get_position().y1) == pytest.approx((room.y0, room.y1))
    plt.close("all")


@pytest.mark.parametrize("is_rate", [True, False])
def test_the_interval_of_the_error_holds_on_dependent_rows(is_rate):
    noise = autoregressive(np.random.default_rng(5), 512, 0.9, 100)
    losses, truth, held = (noise > 0.8416).astype(float) if is_rate else noise**2, 0.2 if is_rate else 1, 0
    (dependence := Dependence(100)).add(losses)
    for own, tau in zip(losses.T, dependence.of_held_out(False), strict=True):
        sums = np.column_stack([np.full((64, 2), 8), own.reshape(64, 8).sum(1)])
        held += (error := error_of(sums, tau, truth, is_rate)).low < truth < error.high
    assert held >= 92  # An interval for independent rows holds about 50.
