"""Large models, many classes and many rows."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from pe_wrap import ProbabilisticEnsemble

from .by_hand import Batches, PlainEnsemble, fit_beside_plain, fit_laplace, predict_laplace
from .datasets import Store
from .networks import DEVICE, SMALL, plain_members
from .reporting import peak_megabytes, seconds, side_by_side, table
from .serving import onnx_latency

wrap = ProbabilisticEnsemble.from_models


def run(store: Store) -> None:
    real_models(store)
    many_classes()
    integration_error(store)
    many_rows()


def real_models(store: Store) -> None:
    """Time one pretrained member at batch 16. More members multiply both sides of each ratio."""
    images = F.interpolate(store.images("cifar10").test[0][:320], size=224, mode="bilinear") * 4 - 2
    tokens = torch.randint(1000, 20_000, (320, 128), generator=torch.Generator().manual_seed(0))
    text = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    rows = []
    for name, model, x in (
        ("ResNet-18", timm.create_model("resnet18.a1_in1k", pretrained=True), images),
        ("ResNet-50", timm.create_model("resnet50.a1_in1k", pretrained=True), images),
        ("DistilBERT, 128 tokens", transformers.AutoModelForSequenceClassification.from_pretrained(text), tokens),
    ):
        plain = PlainEnsemble([model.to(DEVICE).eval()])
        y = plain.run(x, 16).argmax(1).cpu()
        pe = wrap(model, Batches(x[:64], y[:64], 16), Batches(x[64:96], y[64:96], 16))
        batch = x[:16].to(DEVICE)
        predict = side_by_side({"plain": partial(plain.run, batch), "ours": partial(pe.predict, batch)}, 30)
        # A fit on one row costs what any fit pays once: the probe, the factorisation and the hash of the weights.
        once = side_by_side({"": partial(wrap, model, (x[:1], y[:1]))}, 3, warm=False)[""]
        fit, base = fit_beside_plain(partial(wrap, model), plain, Batches(x, y, 16))
        row = [name, f"{(fit - once) / base:.2f} + {once:.1f} s once", f"{predict['ours'] / predict['plain']:.2f}"]
        rows.append(row + (_by_hand(plain, x[:96], y[:96]) if x is tokens else ["not run"] * 2))
        if name == "ResNet-18":
            onnx_latency(name, pe, plain, x, {16: 50, 1: 300})
    header = ["", "fit", "predict", "laplace-torch, fit", "laplace-torch, predict"]
    table("Pretrained models, over the plain pass", header, rows)


class _Logits(nn.Module):
    """The adapter that laplace-torch needs around a Hugging Face model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits


def _by_hand(plain: PlainEnsemble, x: Tensor, y: Tensor) -> list[str]:
    models, data, batch = [_Logits(model) for model in plain.models], Batches(x, y, 16), x[:16]
    posteriors = fit_laplace(models, data)
    fitting = {"plain": partial(plain.run, x, 16), "theirs": partial(fit_laplace, models, data)}
    predicting = {"plain": partial(plain.run, batch), "theirs": partial(predict_laplace, posteriors, batch)}
    fit, predict = side_by_side(fitting, 3, warm=False), side_by_side(predicting, 15, warm=False)
    return [f"{times['theirs'] / times['plain']:.2f}" for times in (fit, predict)]


def clustered(classes: int, rows: int, members: int = 1) -> tuple[list[nn.Module], Tensor, Tensor]:
    """Return noisy copies of the Bayes classifier of overlapping Gaussian classes in 512 dimensions, and rows."""
    generator = torch.Generator().manual_seed(0)
    centres = 0.17 * torch.randn(classes, 512, generator=generator)
    y = torch.randint(classes, (rows,), generator=generator)
    heads: list[nn.Module] = []
    for _ in range(members):
        weight = centres + 0.02 * torch.randn(classes, 512, generator=generator)
        heads.append(nn.Linear(512, classes).to(DEVICE))
        heads[-1].load_state_dict({"weight": weight, "bias": -weight.square().sum(1) / 2})
    return heads, centres[y] + torch.randn(rows, 512, generator=generator), y


def many_classes() -> None:
    rows = [_in_a_new_process(_classes_row, classes) for classes in (100, 1000, 10_000)]
    header = ["classes", "fit, 2,048 rows", "predict, a row", "laplace-torch's glm", "memory to predict 256 rows"]
    table("One head on 512 cached features", header, rows)


def _classes_row(classes: int) -> list[str]:
    (head,), x, y = clustered(classes, 2048)
    wrap(nn.Linear(2, 2), (x[:2, :2], y[:2] % 2))
    pe, batch = wrap(head), x[:256].to(DEVICE)
    fit = seconds(partial(pe.fit, (x, y)))
    memory = peak_megabytes(partial(pe.predict, batch))
    ours, theirs = side_by_side({"": partial(pe.predict, batch[:16])}, 5)[""] / 16, "not run"
    if classes == 100:
        posteriors = fit_laplace([nn.Sequential(nn.Identity(), head)], Batches(x[:256], y[:256]))
        glm = side_by_side({"": partial(predict_laplace, posteriors, batch[:16])}, 2)[""] / 16
        theirs = f"{1e3 * glm:.0f} ms ({glm / ours:,.0f} times as long)"
    return [f"{classes:,}", f"{fit:.1f} s", f"{1e3 * ours:.2f} ms", theirs, f"{memory:.0f} MB"]


def integration_error(store: Store) -> None:
    """Compare the default points with 8,192 on fresh rows, at the evidence's prior."""
    mnist = store.images("mnist")
    cnns = plain_members(store.cache / "small" / "mnist", SMALL, *mnist.train, seed=0)
    rows = [["MNIST, 10", *(_error(models, mnist.train, mnist.test[0][:1000]) for models in (cnns[:1], cnns))]]
    for classes in (10, 100, 1000):
        heads, x, y = clustered(classes, 20 * classes + 2000, members=5)
        rows.append([f"{classes:,}", *(_error(models, (x[64:], y[64:]), x[:64]) for models in (heads[:1], heads))])
    table("Mean absolute error of the epistemic term (and its bias)", ["classes", "one member", "five members"], rows)


def _error(models: list[nn.Module], train: tuple[Tensor, Tensor], x: Tensor) -> str:
    few, many = (wrap(models, train, draws_per_member=n).predict(x).epistemic for n in (None, 8192))
    return f"{(few - many).abs().mean() / many.mean():.1%} ({few.mean() / many.mean() - 1:+.1%})"


def many_rows() -> None:
    rows = [_in_a_new_process(_rows_row, count) for count in (10**4, 10**5, 10**6)]
    table(
        "Five perceptrons, 32→128→10, on a stream: time and peak memory", ["rows", "fit", "calibrate", "predict"], rows
    )


def _rows_row(count: int) -> list[str]:
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 10)).to(DEVICE) for _ in range(5)]

    def stream(rows: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        generator = torch.Generator().manual_seed(seed)
        for _ in range(rows // 250):
            yield torch.randn(250, 32, generator=generator), torch.randint(10, (250,), generator=generator)

    pe = wrap(models, stream(2000, 0), stream(250, 1))
    row = [f"{count:,}"]
    for seed, step in enumerate((pe.fit, pe.calibrate, pe.predict)):
        times: list[float] = []
        memory = peak_megabytes(lambda: times.append(seconds(partial(step, stream(count, seed)))))  # noqa: B023
        row.append(f"{times[0]:.1f} s, {memory:.0f} MB")
    return row


def _in_a_new_process(function: Callable[[int], Any], argument: int) -> Any:
    """Keep one measurement's freed memory from hiding the next one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, argument).result()
