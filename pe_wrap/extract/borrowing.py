"""Uses the user's models, and leaves them as they were found."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..base.internals import inside_compiled
from ..base.nested import map_leaves


class _EvalMode:
    """Holds modules in eval mode for as long as any thread is using any model.

    The flags are set directly, because an overridden `train()` may change weights.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: dict[nn.Module, int] = {}

    @contextmanager
    def __call__(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        with self._lock:
            # A module that another thread has switched must stay switched until both are done.
            held = [m for m in modules if m.training or m in self._holders]
            for module in held:
                self._holders[module] = self._holders.get(module, 0) + 1
                module.training = False
        try:
            yield
        finally:
            with self._lock:
                for module in held:
                    self._holders[module] -= 1
                    if not self._holders[module]:
                        del self._holders[module]
                        module.training = True


eval_mode = _EvalMode()


class FrozenParameters(TorchFunctionMode):
    """Detaches parameters as this thread uses them, so that a backward pass reaches the inputs alone.

    Changing `requires_grad` instead would be seen by other threads.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(_detach_parameter, (args, kwargs or {}))
        if func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu) and args[0].is_cuda:
            # cuDNN has no backward pass in eval mode. Its `flags()` would also read and reset the switch for TF32.
            enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
            try:
                return func(*args, **kwargs)
            finally:
                torch.backends.cudnn.enabled = enabled
        return func(*args, **kwargs)


def _detach_parameter(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, nn.Parameter) else leaf


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside DataParallel, DistributedDataParallel and `torch.compile`."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif (inner := inside_compiled(model)) is not None:
            model = inner
        else:
            return model
