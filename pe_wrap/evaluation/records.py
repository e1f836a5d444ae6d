"""The one pass over a set, which keeps a few numbers a row for each method and never all the probabilities."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.fields import Fields
from ..base.memory import RowBuffers
from ..base.rows import ALL, stacked, take
from ..base.table import FeatureTable, MemberFeatures
from ..calibration.predictive import Predictive
from ..data.overlap import RowSketch
from ..extract.models import Models
from ..extract.tables import extract
from ..laplace import Draws, Likelihood, Noise
from ..laplace.mixture import Moments
from ..ood.curves import finite
from ..passes.state import CALIBRATE, CROSS_FIT, State
from .baselines import PLAIN, Baselines, outputs_of
from .metrics import Record, judged

OURS, MEMBERS = "pe_wrap", "single members"
SCORES = ("novelty_score", "epistemic", "total", "aleatoric")
DISTANCE = "Mahalanobis distance"
"""A further score of the plain ensemble: the signal `feature_distance` as it is."""

Records = dict[str, dict[str, Tensor]]
"""For each method, flat tensors on the CPU: its uncertainty scores and, given targets, its losses.

Ours also has each row's "novelty", and the example or group that each score and each loss belongs to.
"""


def read_records(
    models: Models, state: State, data: Any, name: str, labelled: bool, gated: bool = False, groups: Any = None
) -> Records:
    """Run every model once over `data`. Only rows of the ordinary kind are `gated`."""
    predictive, calibrated = state.predictive(models.device), state.calibration is not None
    baselines = state.section(Baselines) or Baselines({}, best=PLAIN, plain_noise=state.fitted.noise)
    parts: dict[str, RowBuffers] = defaultdict(RowBuffers)
    examples, batches = 0, models.batches(state.spec, data, name, groups=groups)
    sketch = RowSketch() if gated else None
    inspection = state.inspection(name, models.device)
    with extract(
        models, state.spec, batches, labelled=labelled, everyone=True, hooked=calibrated, sketch=sketch
    ) as tables:
        for table in tables:
            if gated:
                inspection.add(table.of_members(state.active))
            for method, record in _records(predictive, baselines, table, state.active, examples):
                parts[method].add(record)
            examples += len(table.counted)
            del table
    if sketch is not None:
        state.fitted.refuse_used(sketch, name, allowed=[CALIBRATE, CROSS_FIT])
        inspection.finish()
    if not parts:
        raise ValueError(f"{name} has no rows to evaluate. If it is an iterator, it may have been used up.")
    return {method: {key: value.cpu() for key, value in buffers.result().items()} for method, buffers in parts.items()}


def _records(
    predictive: Predictive, baselines: Baselines, table: FeatureTable, active: Sequence[int], first_example: int
) -> Iterator[tuple[str, Record]]:
    """Yield each method's record for a few rows of a table at a time."""
    for own, read, answered in predictive.answering(table.of_members(active)):
        gaps = own.gaps(read)
        for rows, moments in own.chunks(read, answered, signals=own.calibration.detector is not None):
            assert isinstance(rows, Tensor)
            targets = None if table.targets is None else table.targets[rows]
            values = None if targets is None else targets.to(moments.mean)
            ours = _ours(own, moments, values, None if gaps is None else take(gaps, rows))
            examples = rows // table.counted.shape[1]
            ours["score_example"] = first_example + examples if table.groups is None else table.groups[examples]
            if targets is not None:
                each = 1 if own.likelihood.coupled else (~targets.isnan()).sum(1)
                ours["loss_example"] = ours["score_example"].repeat_interleave(each)
            yield OURS, ours
            for method, record in _others(predictive, baselines, table.members, rows, values):
                if method == PLAIN and moments.signals is not None:
                    record[DISTANCE] = finite(moments.signals[..., 0].mean(0))
                yield method, record


def _ours(predictive: Predictive, moments: Moments, targets: Tensor | None, gaps: Tensor | None) -> Record:
    fields = predictive.summarise(moments, gaps)
    flags = {} if fields.novelty is None else {"novelty": fields.novelty}
    if flags and predictive.likelihood.clusters(moments.mean.shape[2]) > 1:
        flags["labels"] = fields.labels
    return _record(predictive.likelihood, predictive.draws(moments), predictive.weights, fields, targets) | flags


def _others(
    predictive: Predictive,
    baselines: Baselines,
    members: Sequence[MemberFeatures],
    rows: Tensor,
    targets: Tensor | None,
) -> Iterator[tuple[str, Record]]:
    """Score what the user had: all members, with equal weights and no posteriors."""
    likelihood, like = predictive.likelihood, predictive.mixture.like
    means = stacked([member.logits for member in members], rows, like)
    given = None if members[0].variance is None else stacked([member.variance for member in members], rows, like)

    def scored(mean: Tensor, noise: Noise | None, which: slice = ALL) -> Record:
        own = torch.ones_like(mean) if given is None else given[which]
        plain = Draws(mean, mean, None if noise is None else noise.to(like).level * own).plain()
        weights = predictive.weights.new_full((len(mean),), 1 / len(mean))
        record = _record(likelihood, plain, weights, likelihood.summarise(plain, weights), targets)
        # One model alone has no split of its uncertainty.
        return {name: own for name, own in record.items() if len(mean) > 1 or name not in ("epistemic", "aleatoric")}

    best = baselines.member
    for recipe, temperature in baselines.temperatures.items():
        outputs = outputs_of(recipe, likelihood, means, best, baselines.vector) / temperature
        yield recipe, scored(outputs, baselines.member_noise, slice(best, best + 1))
    yield PLAIN, scored(means, baselines.plain_noise)
    for index, mean in enumerate(means):
        yield f"member {index}", scored(mean[None], baselines.plain_noise, slice(index, index + 1))


def _record(likelihood: Likelihood, draws: Draws, weights: Tensor, fields: Fields, targets: Tensor | None) -> Record:
    scores = fields.present()
    record = {name: finite(scores[name].reshape(draws.mean.shape[1], -1).sum(1)) for name in SCORES if name in scores}
    if targets is None:
        return record
    metrics = judged(likelihood, draws, weights, fields, targets)
    return record | {name: value if value.ndim == 1 else value[~targets.isnan()] for name, value in metrics.items()}
