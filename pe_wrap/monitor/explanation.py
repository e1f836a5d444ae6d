"""Says which columns of a table make its rows novel, by replacing each in turn with what the others lead to expect."""

from typing import Any

import torch
from torch import Tensor

from ..base.nested import is_array, is_table, to_tensor
from ..data.calls import Call
from ..data.schema import MAX_COLUMNS, aligned, columns_of
from ..extract.models import Models
from ..ood.curves import OVERFLOW
from ..passes.predict import predict
from ..passes.state import State
from .reference import Reference


def explain(models: Models, state: State, rows: Any) -> Any:
    """Return (B, W): how far `novelty_score` falls."""
    reference = state.section(Reference)
    if reference is None or not reference.is_whole:
        raise RuntimeError(
            "explain compares rows with held-out ones, whose columns this ensemble has not seen or, if it was saved by "
            "an earlier release, has not kept. Call calibrate(val_data)."
        )
    if (table := reference.table) is None:
        raise ValueError(
            f"explain is for a table of at most {MAX_COLUMNS} columns with one result a row: a DataFrame or a 2-D "
            "array of floats that is the models' only input. For other inputs, read Prediction.signals."
        )
    given = aligned(rows, state.options.columns.inputs) if is_array(rows) else None
    values = None if given is None else torch.atleast_2d(to_tensor(given).detach().cpu().to_dense())
    if values is None or values.shape[1:] != table.mean.shape:
        found = type(rows).__name__ if values is None else f"the shape {tuple(values.shape)}"
        raise ValueError(f"explain takes a DataFrame or an array of {len(table.mean)} columns; got {found}.")
    dtype = values.dtype if values.is_floating_point() or table.whole.all() else torch.float64
    dtype = torch.float64 if is_table(given) and not models.sources[0].wants_indices else dtype

    def scores(some: Tensor) -> Tensor:
        batches = iter(some.to(dtype).split(state.options.batch_size))
        return torch.cat([predict(models, state, Call((own,), {})).novelty_score.cpu() for own in batches])

    # A cell that makes the score overflow accounts for all of it. The others are judged with that cell filled.
    expected, values = table.expected(values.double()), values.double()
    before = scores(values)
    broken = values.isinf() | (values.isnan() & (before > OVERFLOW**0.5)[:, None])
    values, columns = expected.where(broken, values), torch.eye(values.shape[1], dtype=torch.bool)
    before = scores(values) if broken.any() else before
    replaced = torch.stack([scores(expected.where(column, values)) for column in columns], dim=1)
    falls = (before[:, None] - replaced).masked_fill(broken, torch.inf)
    return _like(rows, given, falls.to(models.device))


def _like(rows: Any, given: Any, falls: Tensor) -> Any:
    """Put the columns in the order of `rows`. Return a pandas DataFrame for one, or for a Series that is one row."""
    if (own := columns_of(rows)) != (known := columns_of(given)) and own:
        falls, given = falls[:, [known[0].index(name) for name in own[0]]], rows
    if not hasattr(given, "iloc"):
        return falls
    import pandas as pd

    given = given if given.ndim == 2 else given.to_frame().T
    return pd.DataFrame(falls.cpu().numpy(), given.index, given.columns)
