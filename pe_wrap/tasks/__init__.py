"""One likelihood a file: how its targets are read, its output Hessian, its link and its split of uncertainty."""

from .base import Draws, Targets, Task
from .gaussian import Regression
from .sigmoid import Binary, Multilabel
from .softmax import Classification

TASKS: dict[str, Task] = {task.name: task for task in (Classification(), Binary(), Multilabel(), Regression())}

__all__ = ["TASKS", "Draws", "Targets", "Task"]
