"""Every private name of torch that the package reads. A test says which one a new release has moved."""

import importlib.util
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

outside_graphs = torch._disable_dynamo
"""Unlike `torch.compiler.disable`, this decorator does not import the compiler until it is called."""


def registries(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the dicts in which a module keeps its own submodules, parameters and buffers."""
    return module._modules, module._parameters, module._buffers


def own_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return its own parameters and persistent buffers. The others are caches that a forward pass may refill."""
    found, caches = module._parameters | module._buffers, module._non_persistent_buffers_set
    return {name: tensor for name, tensor in found.items() if tensor is not None and name not in caches}


def named_tensor(model: nn.Module, name: str) -> Tensor:
    """Return the parameter or buffer called `name`, or raise KeyError. An attribute of that name may be computed."""
    *owners, leaf = name.split(".")
    for owner in owners:
        model = model._modules[owner]  # type: ignore[assignment]
    return (model._parameters | model._buffers)[leaf]  # type: ignore[return-value]


def uncompiled(model: nn.Module) -> Callable[..., Any]:
    """Bypass the graph of `model.compile()`, inside which no call can be seen."""
    return model if model._compiled_call_impl is None else model._call_impl


def inside_compiled(model: nn.Module) -> nn.Module | None:
    """Return the module that `torch.compile` was given, if `model` is its result."""
    return model.get_submodule("_orig_mod") if "_orig_mod" in model._modules else None


def is_plain_sequential(module: nn.Module) -> bool:
    """Tell whether calling it does nothing but call its layers in turn: no hook or other `forward` has a say."""
    if type(module) is not nn.Sequential or "forward" in vars(module):
        return False
    own = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    shared = torch.nn.modules.module
    forward = shared._global_forward_pre_hooks or shared._global_forward_hooks
    return not (own or forward or shared._global_backward_pre_hooks or shared._global_backward_hooks)


def without_innermost_mode(function: Callable[[Any], Any], argument: Any) -> Any:
    """Make a call that this thread's latest `TorchFunctionMode` does not see. Any others do."""
    mode = torch._C._pop_torch_function_stack()
    try:
        return function(argument)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def edit_counts(tensors: Iterable[Tensor]) -> list[int]:
    """Return how often autograd has seen each tensor changed in place."""
    return [tensor._version for tensor in tensors]


def is_vmapped(tensor: Tensor) -> bool:
    """Tell whether it is one that `torch.vmap` hands to a function, whose values cannot be read."""
    return torch._C._functorch.is_batchedtensor(tensor)


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def operator_name(function: Any) -> str:
    """Return a name such as "quantized::linear" for one of `torch.ops`, and otherwise ""."""
    return getattr(function, "_qualified_op_name", "")


def is_being_exported() -> bool:
    """Tell whether this thread runs under `torch.export` or `torch.jit.trace`, as opposed to `torch.compile`."""
    if torch.compiler._is_exporting_flag:  # All threads share it, but only the exporting one makes fake tensors.
        return torch.compiler.is_dynamo_compiling() or type(torch.empty(0)) is not Tensor
    return torch.jit.is_tracing()


def symbol_of(size: torch.SymInt) -> Any:
    """Return the symbol that a traced axis began with, before it was found to equal another."""
    return size.node._expr


def guards_of(size: Any) -> list[tuple[Any, str]]:
    """Return each condition on sizes that this one's trace assumed, with the file of the code that asked."""
    return [(guard.expr, guard.sloc.framework_loc.filename) for guard in size.node.shape_env.guards]


@contextmanager
def recurrences_as_loops() -> Iterator[None]:
    """Trace an LSTM or a GRU without fixing its length, as torch's ONNX exporter does in the releases that can."""
    if importlib.util.find_spec("torch.export._patches") is None:
        yield
        return
    from torch.export import _patches

    with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
        yield
