"""Turns the arguments of `from_models` into checked records."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ..base import checks
from ..base.checks import warn
from ..base.nested import is_array
from ..extract.borrowing import unwrap
from ..extract.outputs import VARIANCE_FORMS
from ..extract.spec import MemberOptions, Options
from ..laplace import LIKELIHOODS, STRUCTURES, Regression
from ..laplace.discrete import MAX_DRAWS
from ..laplace.laplace_torch import BACKENDS

MAX_LAYERS = 16
_LARGE = 50_000


def model_list(models: Any) -> list[nn.Module]:
    """Accept one model or several."""
    if isinstance(models, nn.ModuleDict):
        models = models.values()
    single = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
    found = (
        [models] if single or isinstance(models, Mapping | str) or not isinstance(models, Iterable) else list(models)
    )
    if not found:
        raise ValueError("models is empty. Pass at least one trained nn.Module.")
    for index, model in enumerate(found):
        check_model(model, f"Member {index}", found[:index])
    others = [set(model.modules()) for model in found[1:] if unwrap(model) is not unwrap(found[0])]
    for name, module in found[0].named_modules() if others else ():
        if all(module in modules for modules in others) and sum(p.numel() for p in module.parameters()) >= _LARGE:
            warn(
                f"All members contain the module {name!r}, and each runs it again. If it gives them all the same "
                "output, pass it as backbone= and the rest of each member as the models."
            )
            break
    return found


def check_model(model: Any, label: str, earlier: Iterable[nn.Module] = ()) -> None:
    """Refuse what is not a model that can be watched, and warn about a repeat."""
    if not isinstance(model, nn.Module):
        kind = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        remedy = (
            "Build the model and call load_state_dict on it"
            if isinstance(model, Mapping)
            else "Pass a trained instance"
        )
        raise TypeError(f"{label} is {kind}, not an nn.Module. {remedy}.")
    if isinstance(unwrap(model), torch.jit.ScriptModule):
        raise TypeError(
            f"{label} is TorchScript, whose layers cannot be watched. Pass the Python module that it was made "
            "from, or wrap it in a module that applies an nn.Linear to its features."
        )
    for name, tensor in model.named_parameters():
        if tensor.is_meta or hasattr(tensor, "device_mesh"):
            cause = "is offloaded or not yet loaded" if tensor.is_meta else "is sharded among processes"
            raise ValueError(
                f"{label}: the weight {name!r} {cause}, so it cannot be read or watched for changes. Load the whole "
                "model onto real devices in each process, or compute its features first and wrap its last layers."
            )
    if any(unwrap(model) is unwrap(other) for other in earlier):
        warn(
            f"{label} is the same object as an earlier member, so it adds no diversity. "
            "Load each checkpoint into a model of its own."
        )


def shared_options(
    task: Any,
    variance: Any,
    structure: Any,
    backend: Any,
    draws_per_member: Any,
    seed: Any,
    batch_size: Any,
    member_axis: Any,
    ignore_index: Any,
    backbone: bool,
    prior_precision: Any,
) -> Options:
    """Check the options that all members share."""
    task = None if task is None else checks.choice("task", task, LIKELIHOODS)
    backend = checks.choice("backend", backend, BACKENDS)
    if variance is not None:
        variance = checks.choice("variance", variance, VARIANCE_FORMS)
        if task not in (None, Regression.name) or backend != "closed_form":
            raise ValueError(f"variance= is for regression with the default backend; got {task=} and {backend=}.")
        task = Regression.name
    if draws_per_member is not None:
        draws_per_member = checks.integer("draws_per_member", draws_per_member, 2, MAX_DRAWS)
    return Options(
        task=task,
        variance=variance,
        structure=checks.choice("structure", structure, STRUCTURES),
        backend=backend,
        draws_per_member=draws_per_member,
        seed=checks.integer("seed", seed, 0, 2**62),
        batch_size=checks.integer("batch_size", batch_size, 1),
        member_axis=None if member_axis is None else checks.integer("member_axis", member_axis, -8, 8),
        ignore_index=checks.integer("ignore_index", ignore_index, -(2**63), 2**63 - 1),
        backbone=backbone,
        evidence=_is_evidence(prior_precision),
    )


def member_options(
    head: Any, prior_precision: Any, prior_mean: Any, novelty_layers: Any, models: int
) -> tuple[MemberOptions, ...]:
    """Check the options that may differ among members."""
    one_anchor = is_array(prior_mean) and (models == 1 or not len(prior_mean.shape) or len(prior_mean) != models)
    one_pair = models == 1 and isinstance(prior_mean, tuple | list) and len(prior_mean) == 2
    if one_anchor or one_pair:
        prior_mean = [prior_mean] * models
    elif is_array(prior_mean) or isinstance(prior_mean, nn.ModuleList):
        prior_mean = list(prior_mean)
    nested = isinstance(novelty_layers, list | tuple) and any(
        isinstance(n, list | tuple | None) for n in novelty_layers
    )
    columns = zip(
        checks.per_model("head", head, models),
        checks.per_model("prior_precision", None if _is_evidence(prior_precision) else prior_precision, models),
        checks.per_model("prior_mean", prior_mean, models),
        checks.per_model("novelty_layers", novelty_layers, models) if nested else [novelty_layers] * models,
        strict=True,
    )
    return tuple(
        MemberOptions(_head(name), _precision(prior), _anchor(anchor), _layers(layers))
        for name, prior, anchor, layers in columns
    )


def _layers(names: Any) -> tuple[str, ...] | None:
    names = [names] if isinstance(names, str) else names
    if names is not None and not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise TypeError(
            f'novelty_layers must be names of layers, such as ["layer1", "layer3"], or one such list for each model; '
            f"got {type(names).__name__}."
        )
    if names is not None and len(names) > MAX_LAYERS:
        raise ValueError(f"novelty_layers can name at most {MAX_LAYERS} layers; got {len(names)}.")
    return None if names is None else tuple(names)


def _head(name: Any) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(
            f'head must be the name of a layer, such as "fc", or one for each model; got {type(name).__name__}.'
        )
    return name


def _is_evidence(prior_precision: Any) -> bool:
    return isinstance(prior_precision, str) and prior_precision == "evidence"


def _precision(value: Any) -> float | None:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0):
        raise ValueError(f'prior_precision must be a positive number, None or "evidence"; got {checks.brief(value)}.')
    return None if value is None else float(value)


def _anchor(anchor: Any) -> tuple[Tensor, ...]:
    if anchor is None:
        return ()
    if isinstance(anchor, nn.Module):
        anchor = anchor.state_dict()
    if isinstance(anchor, Mapping):
        if "weight" not in anchor:
            raise ValueError(
                f"prior_mean takes the anchor's head alone, not a model; got the keys {checks.brief(list(anchor))}."
            )
        anchor = (anchor["weight"], anchor.get("bias"))
    given = anchor if isinstance(anchor, tuple | list) and all(p is None or is_array(p) for p in anchor) else [anchor]
    parts = tuple(checks.numbers("prior_mean", part) for part in given if part is not None)
    if not all(part.isfinite().all() for part in parts):
        raise ValueError("prior_mean must be finite.")
    return parts


def members_listed(head: Any, prior_precision: Any, weights: Any, layers: Any, anchors: Any) -> int:
    """Return for how many members these options are given one by one, or 1."""
    lists = [o for o in (head, prior_precision, weights) if isinstance(o, list | tuple) or (is_array(o) and o.shape)]
    nested = [o for o in (layers, anchors) if isinstance(o, list | tuple | nn.ModuleList)]
    return max(
        [1, *map(len, lists), *(len(o) for o in nested if any(isinstance(i, list | tuple | nn.Module) for i in o))]
    )
