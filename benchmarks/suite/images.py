"""The cases on images."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from ..datasets import Splits, Store
from ..networks import DEVICE, Recipe, small_cifar_cnn, small_cnn
from . import readers
from .architectures import pretrained_resnet18, published_resnet
from .case import Case, members, sample
from .probes import embedded, probed


def mnist(store: Store, seed: int) -> Case:
    """Five small CNNs on MNIST."""
    foreign = {"Omniglot": store.omniglot(), "Fashion-MNIST": store.images("fashion").test[0]}
    return _cnns(store, "mnist", seed, Recipe(small_cnn, 4, 1e-2), store.images("mnist"), foreign)


def fashion(store: Store, seed: int) -> Case:
    """Five small CNNs on Fashion-MNIST."""
    foreign = {"Omniglot": store.omniglot(), "MNIST": store.images("mnist").test[0]}
    return _cnns(store, "fashion", seed, Recipe(small_cnn, 4, 1e-2), store.images("fashion"), foreign)


def cifar6(store: Store, seed: int) -> Case:
    """Five small CNNs on six classes of CIFAR-10."""
    return _cnns(store, "cifar6", seed, Recipe(small_cifar_cnn, 3, batch_size=64), *_six_classes(store))


def resnets(store: Store, seed: int) -> Case:
    """Published ResNet-20, 32 and 44. They saw all training images, so rows are held out from the test set."""
    data = store.images("cifar10")
    x, y = sample(3000, *data.test)
    foreign = _capped(1000, {"CIFAR-100": readers.cifar100(store), "MNIST": _as_photos(store, "mnist")})
    models = [published_resnet(store, depth).to(DEVICE) for depth in (20, 32, 44)]
    val, test = (x[:1000], y[:1000]), (x[1000:], y[1000:])
    return Case("resnets", "classification", models, sample(3000, *data.train), val, test, foreign)


def resnet18_probe(store: Store, seed: int) -> Case:
    """A linear probe on ResNet-18's embeddings of six classes of CIFAR-10."""
    return probed(store, "resnet18-probe", embedded(store, _probe_rows(store), pretrained_resnet18))


def resnet18_whole(store: Store, seed: int) -> Case:
    """The whole ResNet-18 with that probe."""
    rows, model = _probe_rows(store), nn.Sequential(pretrained_resnet18(), *resnet18_probe(store, seed).models)
    return rows.on(rows.inputs(), [model.to(DEVICE).eval()], "resnet18-whole")


def _cnns(store: Store, name: str, seed: int, recipe: Recipe, data: Splits, foreign: dict[str, Tensor]) -> Case:
    train, val, test = sample(12_000, *data.train), sample(2000, *data.val), sample(4000, *data.test)
    models = members(store, name, seed, 5, recipe, train)
    return Case(name, "classification", models, train, val, test, _capped(2000, foreign))


def _probe_rows(store: Store) -> Case:
    data, foreign = _six_classes(store)
    parts = sample(3000, *data.train), sample(1000, *data.val), sample(2000, *data.test)
    return Case("resnet18", "classification", [], *parts, _capped(1000, foreign))


def _six_classes(store: Store) -> tuple[Splits, dict[str, Tensor]]:
    data = store.images("cifar10")
    return data.only(6), {"other four": data.test[0][data.test[1] >= 6], "Fashion-MNIST": _as_photos(store, "fashion")}


def _as_photos(store: Store, name: str) -> Tensor:
    return F.interpolate(store.images(name).test[0], 32, mode="bilinear").expand(-1, 3, -1, -1)


def _capped(rows: int, sets: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: sample(rows, x)[0] for name, x in sets.items()}
