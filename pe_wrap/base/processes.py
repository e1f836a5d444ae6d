"""Work shared among the ranks of a process group. Without a group, nothing here touches torch.distributed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


class Processes:
    """A process group, or one process alone."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "process_group must be a torch.distributed group that this process belongs to, such as "
                f"torch.distributed.group.WORLD; got {group!r}."
            )
        self._group = group

    @property
    def rank(self) -> int:
        """This process's number in the group."""
        return 0 if self._group is None else dist.get_rank(self._group)

    @property
    def is_shared(self) -> bool:
        """Whether there is a group."""
        return self._group is not None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run work that calls no collective. If it fails on any rank it fails on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise RuntimeError(f"Rank {rank} failed, so every rank stops. {failure}")

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's `value`, in the order of the ranks."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(values, value, group=self._group)
        return values

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self._group is None:
            return
        on_cpu = "cpu" in dist.get_backend_config(self._group)
        for tensor in tensors:
            total = tensor.to("cpu" if on_cpu else torch.device("cuda", torch.cuda.current_device()))
            dist.all_reduce(total, group=self._group)
            tensor.copy_(total)
