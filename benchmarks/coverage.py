"""Wraps the smallest model of each timm family, small Hugging Face classifiers and real U-Nets, with random weights."""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
import transformers
from monai.networks.nets import UNet
from tabm import TabM
from torch import Tensor, nn

from pe_wrap import ProbabilisticEnsemble

from .datasets import Store
from .reporting import table

_OUTCOMES = ("right", "head alone", "warned", "refused", "wrong", "crashed")
_MOST_PARAMETERS = 100e6
_TEXT = (
    *("albert", "bart", "bert", "bloom", "convbert", "deberta", "deberta-v2", "distilbert", "electra", "ernie"),
    *("falcon", "fnet", "gemma", "gpt2", "gpt_neox", "llama", "mistral", "mobilebert", "modernbert", "mpnet"),
    *("opt", "phi", "qwen2", "roberta", "roformer", "t5", "xlm-roberta", "xlnet"),
)
_SMALL = {
    **dict.fromkeys(("hidden_size", "embedding_size", "pooler_hidden_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "d_inner", "ffn_dim", "hidden_dim"), 32),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("head_dim", "d_head"), 16),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_decoder_layers"), 2),
    "vocab_size": 50,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
Built = tuple[nn.Module, dict[str, Any], dict[str, Any]]
"""A model, its keywords for one batch, and options for `from_models`."""


def run(store: Store) -> None:
    """Print the counts, and whatever did not work."""
    rows, others = [], []
    for group, builders in (("timm", _timm()), ("Hugging Face", _hugging_face()), ("others", _others())):
        counts = Counter[str]()
        for name, build in builders:
            torch.manual_seed(0)
            with warnings.catch_warnings(action="ignore"):
                built = build()
            with warnings.catch_warnings(record=True) as caught, torch.no_grad():
                warnings.simplefilter("always")
                outcome, cause = _outcome(*built)
            # pe_wrap's warnings name their caller, which is this file.
            if outcome == "right" and (ours := [str(own.message) for own in caught if own.filename == __file__]):
                outcome, cause = "warned", ours[0]
            counts[outcome] += 1
            print(name, outcome, file=sys.stderr, flush=True)
            others += [[name, outcome, " ".join(cause.split())[:200]]] * (outcome != "right")
        rows.append([group, counts.total(), *(counts[kind] for kind in _OUTCOMES)])
    table("Models that are wrapped without an adapter", ["", "models", *_OUTCOMES], rows)
    table("The exceptions", ["", "", ""], others)


def _outcome(model: nn.Module, inputs: dict[str, Any], options: dict[str, Any]) -> tuple[str, str]:
    """It is right if, on new rows, a tight prior gives the model's own probabilities and φ agrees with autodiff."""
    first, second = ({key: value[rows] for key, value in inputs.items()} for rows in (slice(2), slice(2, 4)))
    try:
        pe = ProbabilisticEnsemble.from_models(
            model, [first], task="classification", structure="diag", prior_precision=1e30, progress=False, **options
        )
        features = pe.features(second)
    except ValueError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)
    head = _head_parameters(model, pe.members[0].head_name)
    with torch.enable_grad():
        output = model.eval()(**second) if len(second) > 1 else model.eval()(*second.values())
        logits = getattr(output, "logits", output)
        axis = -1 if logits.ndim == 3 else 1
        first_class = (logits[:, 0] if options else logits).select(axis, 0).flatten()
        rows = sorted({0, len(first_class) // 3, len(first_class) - 1})
        gradients = [torch.autograd.grad(first_class[row], head, retain_graph=True) for row in rows]
    expected = logits.softmax(axis).mean(1) if options else logits.softmax(axis)
    if not torch.allclose(pe.predict(features).probs, expected, atol=1e-4):
        return "wrong", "other probabilities than the model's"
    if not all(map(_is_gradient, features[0][rows], gradients)):
        return "wrong", "other features than the gradient of a logit in the head"
    if "novelty_layers=[]" in repr(pe.members[0]):
        return "head alone", "novelty reads no earlier layer"
    return "right", ""


def _head_parameters(model: nn.Module, head_name: str) -> list[nn.Parameter]:
    """Return the weights and biases of the named layers, and leave only them trainable."""
    model.requires_grad_(False)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    layers = [name.rpartition(".")[0] if name in parameters else name for name in head_name.split(" + ")]
    return [p.requires_grad_() for layer in layers for p in model.get_submodule(layer).parameters(recurse=False)]


def _is_gradient(phi: Tensor, gradient: Sequence[Tensor]) -> bool:
    """A logit's gradient is φ in its own unit's weights, and zero in the others.

    Kinds of layer order their weights differently, so the values are compared sorted. An untrained network's features
    can be tiny beside the bias's 1, so the tolerance follows their median, and the 1 alone proves nothing.
    """
    flat = torch.cat([part.flatten() for part in gradient]).cpu().double()
    if len(flat) < len(phi) or phi.count_nonzero() <= len(gradient):
        return False
    found, expected = F.pad(phi, (0, len(flat) - len(phi))).sort().values, flat.sort().values
    return torch.allclose(found, expected, rtol=1e-3, atol=1e-3 * float(phi[phi != 0].abs().median()))


def _timm() -> Iterator[tuple[str, Callable[[], Built]]]:
    def size(name: str) -> int:
        with torch.device("meta"), suppress(Exception):
            return sum(parameter.numel() for parameter in timm.create_model(name, num_classes=5).parameters())
        return 2**62

    def build(name: str) -> Built:
        model = timm.create_model(name, num_classes=5)
        for parameter in (parameter for parameter in model.parameters() if not parameter.any()):
            nn.init.normal_(parameter, 0, 0.01)
        with suppress(Exception):  # Small images save time, where the model takes them.
            model.eval()(x := torch.randn(4, 3, 64, 64))
            return model, {"x": x}, {}
        return model, {"x": torch.randn(4, *model.pretrained_cfg["input_size"])}, {}

    for family in timm.models.list_modules():
        names = timm.list_models(module=family)
        small = [name for name in names if any(word in name for word in _SMALL_NAMES)]
        sizes = {name: size(name) for name in (small or names)[:4]}
        if sizes and sizes[name := min(sizes, key=sizes.__getitem__)] <= _MOST_PARAMETERS:
            yield name, partial(build, name)


_SMALL_NAMES = ("atto", "femto", "pico", "nano", "tiny", "xs", "_b0", "small", "18", "test_")


def _hugging_face() -> Iterator[tuple[str, Callable[[], Built]]]:
    def build(kind: str, auto: Any) -> Built:
        config = transformers.AutoConfig.for_model(kind, num_labels=3)
        for key, value in _SMALL.items():
            if hasattr(config, key) and kind != "mobilebert":
                with suppress(AttributeError):
                    setattr(config, key, value)
        config.decoder_start_token_id = 0
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:2]
        ids = torch.randint(3, 50, (4, 8))
        ids[:, -1] = 2
        return auto.from_config(config), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, {}

    for kind in _TEXT:
        yield kind, partial(build, kind, transformers.AutoModelForSequenceClassification)
    for kind in ("bert", "deberta-v2", "distilbert", "gpt2", "llama", "roberta"):
        yield f"{kind}, tokens", partial(build, kind, transformers.AutoModelForTokenClassification)


def _others() -> Iterator[tuple[str, Callable[[], Built]]]:
    images = {"x": torch.randn(4, 3, 32, 32)}
    for make in (smp.Unet, smp.UnetPlusPlus, smp.FPN, smp.DeepLabV3Plus):
        yield (
            f"smp.{make.__name__}",
            partial(lambda m: (m("resnet18", encoder_weights=None, classes=3), images, {}), make),
        )
    for units in (0, 2):
        yield (
            f"MONAI's UNet, {units} residual units",
            partial(lambda n: (UNet(2, 3, 3, (8, 16), (2,), num_res_units=n), images, {}), units),
        )
    for kind in ("tabm", "tabm-mini", "tabm-packed"):
        model = TabM.make(n_num_features=6, d_out=3, k=8, d_block=32, arch_type=kind)
        yield kind, partial(lambda m: (m, {"x_num": torch.randn(4, 6)}, {"member_axis": 1}), model)
