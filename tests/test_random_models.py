"""Random steps after a head, in random containers: each outcome matches autodiff or is a clear refusal."""

import collections

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from .oracle import assert_matches
from .problems import exact


def classes(z):
    return torch.arange(1, z.shape[-1] + 1).to(z)


def pooled(function):
    return lambda z, h: function(z, h) if z.ndim == 3 else z


def gate(z, h):
    return h.mean((1, 2)).view(-1, *[1] * (z.ndim - 1)).sigmoid()


LINEAR = {
    "scale": lambda z, h: z * -1.7,
    "scale_in_place": lambda z, h: z.clone().div_(3),
    "scale_each": lambda z, h: z * classes(z),
    "scale_by_row": lambda z, h: z * gate(z, h),
    "shift": lambda z, h: z + classes(z),
    "shift_by_row": lambda z, h: z - gate(z, h) * classes(z),
    "twice": lambda z, h: z + z.clone(),
    "flip": lambda z, h: z.flip(-1),
    "reshape": lambda z, h: z.flatten().reshape(z.shape),
    "transpose": lambda z, h: z.transpose(0, -1).contiguous().transpose(0, -1),
    "mean": pooled(lambda z, h: z.mean(1)),
    "last": pooled(lambda z, h: z[:, -1]),
    "cumsum": pooled(lambda z, h: z.cumsum(1)),
    "upsample": pooled(lambda z, h: F.interpolate(z.mT, size=5, mode="linear").mT),
}
OTHER = {
    "relu": lambda z, h: z.relu(),
    "inactive_relu": lambda z, h: (z + 50).relu() - 50,
    "tanh": lambda z, h: z.tanh(),
    "gentle": lambda z, h: z + 0.01 * z.sin(),
    "silu": lambda z, h: z * z.sigmoid(),
    "square": lambda z, h: z * z,
    "max": pooled(lambda z, h: z.amax(1)),
    "sort": lambda z, h: z.sort(-1).values,
    "norm": lambda z, h: F.layer_norm(z, z.shape[-1:]),
    "centre": lambda z, h: z - z.mean(-1, keepdim=True),
    "mix": lambda z, h: z + z.roll(1, -1),
    "inner_softmax": lambda z, h: 2 * z.softmax(-1),
}
STEPS = LINEAR | OTHER
LINKS = {
    "classification": [lambda z: z, lambda z: z.softmax(-1), lambda z: F.log_softmax(z, -1)],
    "multilabel": [lambda z: z, torch.sigmoid],
    "binary": [lambda z: z, torch.sigmoid, lambda z: z.sigmoid().squeeze(-1)],
    "regression": [lambda z: z],
}
OUTPUTS = [lambda z, h: z, lambda z, h: (z, h), lambda z, h: {"hidden": h, "logits": z}]
Pair = collections.namedtuple("Pair", "x y")
GOOD_BATCHES = [
    lambda x, y: (x, y),
    lambda x, y: [x.numpy(), y.numpy(), torch.arange(len(x))],
    Pair,
    lambda x, y: {"x": x, "labels": y},
    lambda x, y: collections.UserDict(image=x, target=y),
    lambda x, y: ({"x": x}, y),
    lambda x, y: (x.numpy().astype(">f8"), y.numpy()),
    lambda x, y: (x.as_subclass(type("Image", (torch.Tensor,), {})), y.as_subclass(type("Mask", (torch.Tensor,), {}))),
]
ODD_BATCHES = [
    lambda x, y: ((x, x), y),
    lambda x, y: {"a": x, "b": y},
    lambda x, y: (x, (y, y)),
    lambda x, y: (None, y),
]


HEADS = [
    lambda layer, h: layer(h),
    lambda layer, h: h @ layer.weight.T + layer.bias,
    lambda layer, h: torch.einsum("btd,cd->btc", h, layer.weight) + layer.bias,
    lambda layer, h: F.linear(h, layer.weight.clone(), layer.bias),
    lambda layer, h: F.conv1d(h.mT, layer.weight[..., None], layer.bias).mT,
    lambda layer, h: torch.cat([F.linear(h, w, b) for w, b in zip(layer.weight.split(2), layer.bias.split(2))], -1),
]


class Model(nn.Module):
    def __init__(self, outputs, apply_head, steps, link, container):
        super().__init__()
        self.body, self.head = nn.Linear(2, 3), nn.Linear(3, outputs)
        self.apply_head, self.steps, self.link, self.container = apply_head, steps, link, container

    def logits(self, x):
        h = self.body(x).tanh()
        z = self.apply_head(self.head, h)
        for name in self.steps:
            z = STEPS[name](z, h)
        return z, h

    def forward(self, x):
        z, h = self.logits(x)
        return self.container(self.link(z), h)


@settings(max_examples=200, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    task=st.sampled_from(list(LINKS)),
    steps=st.lists(st.sampled_from(3 * list(LINEAR) + list(OTHER)), max_size=4),
    batch=st.sampled_from(4 * GOOD_BATCHES + ODD_BATCHES),
    container=st.sampled_from(OUTPUTS),
    head=st.sampled_from(HEADS),
    seed=st.integers(0, 1000),
)
def test_right_or_clearly_refused(task, steps, batch, container, head, seed):
    torch.manual_seed(seed)
    model = Model(1 if task == "binary" else 3, head, steps, LINKS[task][seed % len(LINKS[task])], container)
    x = torch.randn(5, 3, 2)
    noisy = model.logits(x)[0].detach().nan_to_num() + torch.randn(1)
    y = noisy.argmax(-1) if task == "classification" else noisy if task == "regression" else noisy > 0
    try:
        pe = exact(model, [batch(x, y)], task=task, draws_per_member=16384)
    except ValueError as error:
        refusal = str(error)
    else:
        assert_matches(pe, x, model, "head", lambda m: m.logits(x.double())[0], task, tolerance=1e-3)
        return
    assert batch in ODD_BATCHES or (head is HEADS[-1] and steps) or not LINEAR.keys() >= set(steps), refusal
    assert any(remedy in refusal for remedy in ("Wrap the model", "unpack=", "head=")), refusal
