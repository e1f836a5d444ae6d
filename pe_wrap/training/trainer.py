"""The default trainer: AdamW on a cosine schedule, stopped early on held-out data."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..base.checks import with_progress
from ..base.nested import common_length
from ..data.calls import Call, target_tensor
from ..extract.borrowing import unwrap
from ..extract.models import Models
from ..extract.outputs import VARIANCE_FORMS, follow, mean_and_noise
from ..passes.state import State
from .loss import auel_loss, regression_mean

Train = Callable[[nn.Module, DataLoader[Any]], Any]

_UNDO_LINK = {
    "softmax": lambda probs: probs.clamp(min=torch.finfo(probs.dtype).tiny).log(),
    "sigmoid": lambda probs: probs.logit(eps=torch.finfo(probs.dtype).eps),
    "log_sigmoid": lambda logs: logs - (-logs.expm1()).clamp(min=torch.finfo(logs.dtype).tiny).log(),
}


@dataclass(frozen=True)
class Trainer:
    """Trains the one member of `probed`, a state that knows the model's head and task."""

    models: Models
    probed: State
    val_data: Any
    learning_rate: float
    epochs: int | None
    steps: int
    """Without `epochs`, it runs about this many steps."""
    fewest_epochs: int
    trained: bool = False
    """Whether the weights that it starts from compete with those of its epochs."""

    def __call__(self, model: nn.Module, loader: DataLoader[Any]) -> None:
        label = self.models.sources[self.probed.members[0].source].label
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not parameters or not len(loader):
            raise ValueError(f"{label} cannot be trained: it needs a batch of data and a parameter with requires_grad.")
        epochs = self.epochs or max(self.fewest_epochs, math.ceil(self.steps / len(loader)))
        optimiser = torch.optim.AdamW(parameters, self.learning_rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * len(loader))
        best_loss, best_epoch, best_state, first_loss = math.inf, 0, None, math.inf
        if self.trained and self.val_data is not None:
            best_loss, best_epoch = self.loss_on(self.val_data, model), -1
            best_state = copy.deepcopy(model.state_dict())
        for epoch in with_progress(range(epochs), label, epochs, self.models.progress):
            model.train()
            losses = []
            for inputs, targets, weights in loader:
                loss = self._loss(*self._as_fitted(Call((inputs,), {}), targets), weights)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                schedule.step()
                losses.append(loss.detach())
            model.eval()
            first_loss, mean = losses[0].item() if epoch == 0 else first_loss, torch.stack(losses).mean().item()
            if not mean < 1e4 * (abs(first_loss) + 1):
                raise RuntimeError(
                    f"{label} diverged in epoch {epoch + 1}: its loss went from {first_loss:.3g} to {mean:.3g}. Lower "
                    "learning_rate, standardise the inputs and targets, or pass your own train=."
                )
            if self.val_data is not None:
                if (held_out := self.loss_on(self.val_data, model)) < best_loss:
                    best_loss, best_epoch, best_state = held_out, epoch, copy.deepcopy(model.state_dict())
                elif epoch - best_epoch >= max(5, epochs // 5):
                    break
        optimiser.zero_grad()
        if best_state is not None:
            model.load_state_dict(best_state)

    @torch.no_grad()
    def loss_on(self, data: Any, model: nn.Module) -> float:
        """Return the mean loss over `data`."""
        model.eval()
        losses, rows = [], 0
        for batch in replace(self.models, progress=False).batches(self.probed.spec, data, "val_data"):
            size = common_length(target_tensor(batch.targets)) or 1
            losses.append(size * self._loss(batch.call, batch.targets, torch.ones(size)))
            rows += size
        return torch.stack(losses).sum().item() / rows if rows else math.inf

    def _as_fitted(self, call: Call, targets: Any) -> tuple[Call, Any]:
        """Read a language model's labels as `Models.batches` does."""
        language, options = self.models.sources[0].language, self.probed.options
        call = language.with_decoder_inputs(call, targets, options.ignore_index)
        return call, language.aligned(call, targets, options.ignore_index, options.columns.shifts)[0]

    def _loss(self, call: Call, targets: Any, weights: Tensor) -> Tensor:
        source, head = self.models.sources[self.probed.members[0].source], self.probed.members[0].fitted.head
        if (
            values := target_tensor(targets, self.probed.options.ignore_index, self.probed.fitted.likelihood.discrete)
        ) is None:
            raise ValueError("Training needs targets. Give (inputs, targets) batches, or pass unpack=.")
        output, _ = source.call(call, head.input_options, nullcontext)
        if source.variance is not None:
            mean, noise = mean_and_noise(output, head.path, 1 if head.axis == 1 else -1)
            variance = VARIANCE_FORMS[source.variance](noise)
            mean = mean if head.axis else mean[..., None]
            values = values.to(mean.dtype).to(mean.device).reshape(mean.shape)
            losses = F.gaussian_nll_loss(mean, values.nan_to_num(), variance.reshape(mean.shape), reduction="none")
            return regression_mean(losses, values, weights)
        # In train mode some models return a tuple with auxiliary outputs, where in eval mode they return a tensor.
        result = follow(output[0] if isinstance(output, tuple) and not head.path else output, head.path)
        result = _UNDO_LINK[head.link](result) if head.link in _UNDO_LINK else result
        result = result[None] if result.ndim < head.ndim else result
        result = result if head.axis else result[..., None]
        return auel_loss(result, values, weights, task=self.probed.fitted.likelihood.name, class_dim=head.axis)


def run_trainer(train: Train, model: nn.Module, loader: DataLoader[Any]) -> None:
    """Call a trainer on a model in train mode, and insist that it trains that very model."""
    with torch.enable_grad():
        returned = train(model.train(), loader)
    if isinstance(returned, nn.Module) and not any(module is unwrap(model) for module in returned.modules()):
        raise ValueError("train returned another model. It must train the model that it is given, in place.")
    model.eval()


def check_reusable(val_data: Any) -> None:
    """Refuse held-out data that could be read only once."""
    if isinstance(val_data, Iterator):
        raise ValueError("val_data is read after every epoch and again to calibrate, so it cannot be an iterator.")
