"""Runs a fitted ensemble on the arguments of `predict`, `forward`, `features` or `sample`."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..base import checks
from ..base.fields import Fields
from ..base.internals import outside_graphs
from ..base.memory import RowBuffer, RowBuffers, concatenated
from ..base.nested import common_length, map_leaves
from ..base.settings import borrowed_randomness, without_autocast
from ..base.table import FeatureTable
from ..calibration import sampling
from ..calibration.predictive import Predictive
from ..data.arguments import Argument, Kind
from ..data.calls import Call
from ..data.schema import index_of
from ..extract.batches import with_columns
from ..extract.borrowing import FrozenParameters
from ..extract.extractor import Extractor
from ..extract.huggingface.language import ATTENTION_MASK
from ..extract.models import Models
from .features import Features
from .prediction import Prediction
from .state import State


def predict(models: Models, state: State, call: Call) -> Prediction:
    """Return the mixture's predictions and uncertainties."""
    head, calibration, device = state.first_head, state.applied, models.device
    results = RowBuffers(head.batch_axis)

    def add(rows: Call | FeatureTable) -> None:
        if isinstance(rows, FeatureTable):
            table = rows.of_members(state.active)
            fields = state.predictive(device)(table)
        elif state.policy:
            table, fields = state.policy.answer(models, state, rows)
        else:
            table = table_of(models.extractor(state.active, state.calibration is not None), rows, calibration.columns)
            fields = state.predictive(device)(table)
        if calibration.noise and calibration.noise.positions is not None:
            _warn_of_positions(len(calibration.noise.positions), table)
        if head.padding and head.padding.of_outputs and head.padding.input != ATTENTION_MASK:
            fields = fields._replace(real=table.members[0].real_positions().to(device))
        results.add(fields.present())

    with torch.no_grad():
        index = _for_each_batch(models, state, call, add)
    fields = Fields(**results.result())
    count = fields.epistemic.shape[head.batch_axis]
    if fields.columns is not None and len(fields.columns) != count:  # Some batches were no table.
        fields = fields._replace(columns=Fields().columns)
    return Prediction(
        _fields=fields,
        _task=state.fitted.likelihood.name,
        _weights=state.weights if len(state.active) == len(state.members) else state.weights[state.active],
        _axis=head.axis,
        _df=calibration.noise.df if calibration.noise else 0,
        _warp=calibration.noise.warp if calibration.noise else None,
        _has_quantiles=calibration.labelled or state.fitted.as_asked,
        _arranged=len(head.arranged),
        _batch_axis=head.batch_axis,
        _origin=state.identity,
        _target_form=tuple(models.target_form(state.spec)),
        _index=index if index is not None and len(index) == count else None,
        _signal_names=calibration.detector.names if calibration.detector else (),
    )


def forward(models: Models, state: State, call: Call) -> torch.Tensor:
    """Return log-probabilities, logits or means that are differentiable in the inputs and in nothing else."""
    if torch.compiler.is_compiling():
        predictive, tables = _run_outside_the_graph(models, state, call)
        return concatenated([predictive.output(table) for table in tables], state.first_head.batch_axis)
    results = RowBuffer(state.first_head.batch_axis)
    _for_each_table(models, state, call, lambda table: results.add(state.predictive(models.device).output(table)))
    return results.result()


def features(models: Models, state: State, call: Call) -> Features:
    """Run all models, and keep what the heads saw."""
    tables: list[FeatureTable] = []

    def keep(rows: Call | FeatureTable) -> None:
        if isinstance(rows, Call):
            rows = table_of(models.extractor(range(len(state.members)), hooked=True), rows, columns=True)
        tables.append(rows.detached_from_inputs())

    with torch.no_grad():
        index = _for_each_batch(models, state, call, keep)
    return Features(tables, state, index)


def sample(models: Models, state: State, call: Call, n: int, generator: torch.Generator | None) -> torch.Tensor:
    """Return joint draws of the outputs."""
    n = checks.integer("n", n, 1, sampling.MAX_DRAWS)
    tables, sizes = list[FeatureTable](), list[int]()

    def keep(table: FeatureTable) -> None:
        tables.append(table.detached_from_inputs())
        sizes.append(table.size)
        sampling.check_size(n, sum(sizes), table.members[0].logits.shape[1])

    with torch.no_grad():
        _for_each_table(models, state, call, keep)
        with without_autocast(models.device):
            draws = sampling.sample(state.predictive(models.device), state.weights[state.active], tables, n, generator)
    results = RowBuffer(1 + state.first_head.batch_axis)
    for part, table in zip(draws.split(sizes, dim=1), tables, strict=True):
        positions, axis, arranged = table.layout
        part = part.unflatten(2, arranged or (-1,)).unflatten(1, positions)
        results.add(part[..., 0] if axis is None else part if axis == -1 else part.movedim(-1, axis + 1))
    return results.result()


def table_of(extractor: Extractor, call: Call, columns: int | bool = False) -> FeatureTable:
    """Run the models on one call. If it is a table, that is kept when `columns` are wanted."""
    if torch.is_grad_enabled():
        # An input that is itself a Parameter must keep its gradient.
        call = map_leaves(lambda leaf: leaf.view_as(leaf) if isinstance(leaf, torch.nn.Parameter) else leaf, call)
        with FrozenParameters():
            table = extractor(call)
    else:
        table = extractor(call)
    return with_columns(table, call, integers=True) if columns else table


@outside_graphs
def _run_outside_the_graph(models: Models, state: State, call: Call) -> tuple[Predictive, list[FeatureTable]]:
    """The checks of the members read values and take locks, so only the predictive is compiled."""
    tables: list[FeatureTable] = []
    _for_each_table(models, state, call, lambda table: tables.append(table.detached_from_inputs()))
    return state.predictive(models.device), tables


def _for_each_table(models: Models, state: State, call: Call, use: Callable[[FeatureTable], None]) -> None:
    """Show `use` what the active members see of each batch."""

    def run(rows: Call | FeatureTable) -> None:
        if isinstance(rows, FeatureTable):
            return use(rows.of_members(state.active))
        return use(table_of(models.extractor(state.active, hooked=state.answers_by_layers), rows))

    _for_each_batch(models, state, call, run)


def _for_each_batch(models: Models, state: State, call: Call, use: Callable[[Call | FeatureTable], None]) -> Any:
    """Show `use` each batch, as a call for the running models or as the table of all members that was passed.

    Return pandas' index of all the rows, if they have one.
    """
    spec = state.spec
    with models.running(spec, rows=common_length(call) or math.inf):
        only = call.args[0] if len(call.args) == 1 and not call.kwargs else None
        if isinstance(only, Features):
            for table in only._tables_for(state):
                use(table)
            return only._index
        direct = only is None or isinstance(only, torch.Tensor)
        argument = Argument(Kind.CALL, call) if direct else models.adapter(spec).argument(only, direct=True)
        if argument.kind is Kind.CALL:
            call = models.prepared(spec, argument.value)
            # A sequence's tokens may be meant as rows, so it is never taken for a single example.
            use(state.fitted.form.with_batch_axis(call) if state.first_head.position_axes != 2 else call)
            return index_of(call)
        indexes = []
        with borrowed_randomness():
            for batch in models.batches(spec, argument, "data", keep_empty=True):
                use(batch.call)
                indexes.append(batch.row_index)
        if not indexes:
            raise ValueError("The data has no batches. If it is an iterator, it may have been used up.")
        return argument.row_index if any(index is None for index in indexes) else indexes[0].append(indexes[1:])


def _warn_of_positions(calibrated: int, table: FeatureTable) -> None:
    if (count := math.prod(table.layout.positions[1:])) != calibrated:
        checks.warn(
            f"The noise was calibrated for each of {calibrated} positions, and these outputs have {count}, so they all "
            "get one common level. Calibrate on rows of this shape."
        )
