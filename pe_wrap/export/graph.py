"""Models, posteriors, mixture and calibration as one graph, in a .pt2 or an ONNX file."""

import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..base.checks import brief
from ..base.files import replacing, writing
from ..base.internals import recurrences_as_loops
from ..base.nested import common_length, map_leaves, take_rows, tensors, walk
from ..base.settings import computing
from ..data.arguments import Kind
from ..data.calls import Call
from ..data.conversion import Conversion, convert
from ..extract.extractor import Extractor
from ..extract.models import Models
from ..laplace.gaussian import quantile_levels, quantiles
from ..passes.predict import predict, table_of
from ..passes.prediction import central
from ..passes.state import State
from .sizes import Axis, Trial, free_axes, trials

_ONNX_BYTES = 2**31 - 2**27
"""ONNX would move larger weights to a second file, and two files cannot be replaced at once."""
_TRIAL_ENTRIES = 2**24
"""The largest inputs on which a graph is tried, unless the example is about as large."""

_ENDS, _STEPS, _ROUNDING = ("low", "high"), 22, 1e-6
"""The outputs of an interval, the steps of their bisection, and the least share that float32 can tell from none."""

_Served = Callable[[Call], dict[str, Tensor]]


def export(models: Models, state: State, path: str | os.PathLike[str], example: Any, interval: float | None) -> None:
    """Write the graph, and keep it only if it reproduces `predict` at two batch sizes and on its free axes."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"The file's suffix chooses the format, and must be .onnx or .pt2; got {str(path)!r}.")
    if suffix == ".onnx":
        _check_onnx(models)
    with computing(), models.running(state.spec), _quietly(), replacing(path) as temporary:
        given = _example_call(models, state, example)
        rows = common_length(given)
        if not rows:
            raise ValueError("example must be one batch of inputs, with at least one row and no targets.")
        # Tracing would take a batch of one for a fixed size. The other size shows that the graph is not fixed.
        traced, other = (take_rows(given, torch.arange(size) % rows) for size in (max(rows, 2), 3 if rows < 3 else 1))
        expected = partial(_expected, models, state, interval)
        wanted = [(call, expected(call)) for call in (traced, other)]
        graph, fixed = _Graph(models, state, traced, interval), set[Axis]()
        while True:
            with recurrences_as_loops():
                save, free = _converted(graph, traced, suffix, fixed)
            with writing(path):
                save(temporary)
            served, wrong = _checked(models, state, temporary, wanted), set[Axis]()
            # A .pt2 file may run on a GPU, which does not survive an index beyond a table of positions.
            for trial in trials(free, longer=suffix == ".onnx"):
                if wrong.isdisjoint(trial.sizes) and _is_wrong(models, state, (served, expected), trial, traced):
                    if not any(axis for _, axis in trial.sizes):
                        raise ValueError(
                            f"A model takes another path for a batch of {max(trial.sizes.values()):,} rows than for "
                            "the example, so no file was written. Export models that treat every batch size alike."
                        )
                    wrong |= {(number, axis) for number, axis in trial.sizes if axis}
            if not wrong:
                return
            fixed |= wrong


class _Graph(nn.Module):
    """The models and their predictive as one module, which reads no value and so can be traced."""

    def __init__(self, models: Models, state: State, example: Call, interval: float | None) -> None:
        super().__init__()
        features_of = models.extractor(state.active, hooked=False)
        routes = [tuple(part.route for part in found.parts) for found in features_of(_as_batch(example)).members]
        heads = (state.members[index].fitted.head for index in state.active)
        self._heads = [replace(head, traced_routes=own) for head, own in zip(heads, routes, strict=True)]
        self.sources, self._hooked = features_of.sources, state.calibration is not None
        self.models = nn.ModuleList(dict.fromkeys(source.model for source in features_of.sources))
        detector = state.applied.detector
        self._reads_columns = detector is not None and detector.gap_columns is not None
        self._noise, self._levels = state.applied.noise, None
        if interval is not None and self._noise:
            levels = quantile_levels(central(interval), state.first_head.outputs, self._noise.warp)
            self._levels = levels.clamp(_ROUNDING, 1 - _ROUNDING).to(state.fitted.dtype).to(models.device)
        self.predictive, self.training = state.predictive(models.device), False

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        # Tracing gives the models other tensors, so the extractor is made here.
        extractor = Extractor(self.sources, self._heads, self._hooked)
        table = table_of(extractor, _as_batch(Call(args, kwargs)), self._reads_columns)
        fields, layout = self.predictive(table), table.layout
        found = fields.public(layout.axis)
        if self._levels is None or self._noise is None:
            return found
        outputs, weights = self._levels.shape[1], self.predictive.weights.to(self._levels.dtype)
        means, variances = (
            own.movedim(layout.axis or -1, -1).reshape(-1, outputs, len(weights))
            for own in (fields.member_means, fields.member_variances)
        )
        ends = map(layout.restore, quantiles(means, variances, weights, self._noise.df, self._levels, _STEPS).unbind())
        return found | {name: own.reshape_as(found["mean"]) for name, own in zip(_ENDS, ends, strict=True)}


def _expected(models: Models, state: State, interval: float | None, call: Call) -> dict[str, Tensor]:
    """Return what the graph should."""
    out = predict(models, state, _as_batch(call))
    return out.to_dict() | ({} if interval is None else dict(zip(_ENDS, out.interval(interval), strict=True)))


def _example_call(models: Models, state: State, example: Any) -> Call:
    first, argument = models.sources[0], models.adapter(state.spec).argument(example, direct=True)
    if argument.kind is Kind.CALL:
        given = models.prepared(state.spec, argument.value)
    elif argument.kind is Kind.EXAMPLES:
        given = next(models.batches(state.spec, argument, "example")).call
    else:
        raise ValueError("example must be one batch of inputs, with at least one row and no targets.")
    inputs = first.signature.inputs_of(given)
    args = inputs if isinstance(inputs, tuple) else (inputs,)
    keywords = len(args) == 1 and isinstance(args[0], Mapping)
    call = Call((), dict(first.signature.without_targets(args[0]))) if keywords else Call(args, {})
    how = Conversion(*state.first_head.input_options, tables_to_floats=not first.wants_indices)
    return convert(call, first.first_weight, how)


def _as_batch(call: Call) -> Call:
    """Hand keywords on as one mapping, from which each member takes what it accepts."""
    return Call((call.kwargs,), {}) if call.kwargs else call


def _converted(
    graph: _Graph, call: Call, suffix: str, fixed: set[Axis]
) -> tuple[Callable[[Path], object], dict[Axis, torch.SymInt]]:
    """Trace the graph, and return a function that writes it, and the axes that it leaves free."""
    with _explained(graph, suffix):
        try:
            program = _trace(graph, call, fixed)
        except Exception:  # If the cause was not a free axis, it comes again.
            program = _trace(graph, call, fixed=None)
    program.example_inputs = None  # The user's rows do not belong in the file, nor do the paths of their code.
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    if suffix == ".pt2":
        # Its writer aborts the process if the disk is full.
        torch.export.save(program, buffer := io.BytesIO())
        return lambda path: path.write_bytes(buffer.getbuffer()), free_axes(program)
    _check_size([*program.state_dict.values(), *program.constants.values()])
    inputs = [".".join(map(str, keys)) for keys, leaf in walk(call.kwargs) if isinstance(leaf, Tensor)] or (
        ["input"] if len(tensors(call)) == 1 else [f"input_{i}" for i in range(len(tensors(call)))]
    )
    outputs = list(program.call_spec.out_spec.context)
    faster: dict[Any, Any] = {torch.ops.aten.exp2.default: _exp2}
    with _explained(graph, suffix):
        converted = torch.onnx.export(
            program, input_names=inputs, output_names=outputs, custom_translation_table=faster, verbose=False
        )
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()
    # The exporter names inner values after their operations, and one may be called "mean" as an output is.
    for value in (value for node in converted.model.graph for value in node.outputs):
        if value.name in (*inputs, *outputs) and not value.is_graph_output():
            value.name = f"inner_{value.name}"
    # It would take an axis that turned out to be 6 for a free one that is called "6".
    free = free_axes(program)
    for number, (value, tensor) in enumerate(zip(converted.model.graph.inputs, tensors(call), strict=True)):
        assert value.shape is not None
        sizes = (value.shape[axis] if (number, axis) in free else size for axis, size in enumerate(tensor.shape))
        value.shape = type(value.shape)(sizes)
    return lambda path: converted.save(path, external_data=False), free


@contextmanager
def _explained(graph: _Graph, suffix: str) -> Iterator[None]:
    """A model's own error has a note that names the member."""
    try:
        yield
    except Exception as error:
        notes = " ".join(getattr(error, "__notes__", ()))
        culprit = next((source.label for source in graph.sources if source.label in notes), "The ensemble")
        raise ValueError(
            f"{culprit} cannot be exported to {suffix}: {type(error).__name__}: {str(error).strip()[:300]}\n"
            "Each model must pass torch.export.export with a dynamic batch size, so it cannot branch on values."
        ) from error


def _exp2(bits: Any) -> Any:
    """The exporter's own translation is a general power, which is several times slower."""
    from onnxscript import opset18 as op

    two: Any = op.Constant(value_int=2)
    return op.Exp(op.Mul(bits, op.Log(op.CastLike(two, bits))))


def _trace(graph: _Graph, call: Call, fixed: set[Axis] | None) -> torch.export.ExportedProgram:
    """Trace with a dynamic batch axis and the others as dynamic as the models allow, but for `fixed`. None is all."""
    # Tensors that are the same object would become one input.
    call = map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, call)
    shapes = torch.export.ShapesCollection()
    for number, tensor in enumerate(tensors(call)):
        if tensor.ndim:
            others = [axis for axis in range(1, tensor.ndim) if fixed is not None and (number, axis) not in fixed]
            shapes[tensor] = {0: torch.export.Dim.DYNAMIC} | dict.fromkeys(others, torch.export.Dim.AUTO)
    dynamic = shapes.dynamic_shapes(graph, call.args, call.kwargs)
    return torch.export.export(graph, call.args, call.kwargs, dynamic_shapes=dynamic, strict=False)


def _checked(models: Models, state: State, path: Path, expected: Sequence[tuple[Call, dict[str, Tensor]]]) -> _Served:
    """Load the file, and refuse it unless it gives `predict`'s results on these calls."""
    try:
        served = _loaded(path)
        results = [served(call) for call, _ in expected]
    except Exception as error:
        raise ValueError(
            f"The exported graph does not run on the example, so no file was written: {brief(error)}"
        ) from error
    for found, (_, wanted) in zip(results, expected, strict=True):
        if name := _difference(models, state, found, wanted, allow_nan=state.first_head.padding is not None):
            raise ValueError(
                f"The exported graph's {name} differs from predict's on the example, so no file was written. Check "
                "that the example is finite, and that the models keep no state and do the same at every batch size."
            )
    return served


def _is_wrong(models: Models, state: State, both: tuple[_Served, _Served], trial: Trial, example: Call) -> bool:
    """Tell whether the graph accepts the trial's sizes, and there does something else than `predict`."""
    inputs = tensors(example)
    entries = (inputs[number].numel() // inputs[number].shape[axis] * n for (number, axis), n in trial.sizes.items())
    if max(entries) > max(_TRIAL_ENTRIES, 2 * max(map(Tensor.numel, inputs))):
        return trial.branches
    call = trial.resized(example)
    try:
        found, expected = (own(call) for own in both)
    except torch.OutOfMemoryError:
        return trial.branches
    except Exception:  # The graph refuses these sizes, or the models do and so there is no result to contradict.
        return False
    return trial.branches or _difference(models, state, found, expected, allow_nan=True) is not None


def _difference(
    models: Models, state: State, found: dict[str, Tensor], expected: dict[str, Tensor], allow_nan: bool
) -> str | None:
    """Return the name of an output that differs by more than rounding."""
    # A GPU may round the factors of a product to 10 bits (TF32), where the graph's runtime does not.
    coarsest = max(2**-10, *(torch.finfo(source.first_weight.dtype).eps for source in models.sources))
    for name, value in found.items():
        wanted, value = expected[name].cpu(), value.cpu()
        if allow_nan and value.shape == wanted.shape and torch.equal(value.isnan(), wanted.isnan()):
            wanted, value = wanted.nan_to_num(), value.nan_to_num()
        if name == "labels":  # A tie may fall either way, and the probabilities are compared.
            continue
        if value.shape != wanted.shape:
            return name
        largest = float(wanted.abs().max()) if wanted.numel() else 0.0
        scale = 3.0 if name.endswith("novelty") else max(largest, state.fitted.likelihood.discrete)
        if not ((value - wanted).abs() <= 16 * coarsest * scale).all():
            return name
    return None


def _loaded(path: Path) -> _Served:
    if path.suffix.lower() == ".pt2":
        module = torch.export.load(path).module()
        return lambda call: module(*call.args, **call.kwargs)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # It would print each error as well as raise it.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(call: Call) -> dict[str, Tensor]:
        feed = {node.name: t.cpu().numpy() for node, t in zip(session.get_inputs(), tensors(call), strict=True)}
        results = zip(session.get_outputs(), session.run(None, feed), strict=True)
        return {node.name: torch.from_numpy(value) for node, value in results}

    return run


def _check_onnx(models: Models) -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if importlib.util.find_spec(name) is None]:
        raise ImportError(f'Exporting to ONNX needs {", ".join(missing)}. Install the extra: pip install ".[onnx]"')
    _check_size(t for source in models.sources for t in (*source.model.parameters(), *source.model.buffers()))


def _check_size(constants: Iterable[Any]) -> None:
    size = sum({t.data_ptr(): t.nbytes for t in constants if isinstance(t, Tensor)}.values())
    if size > _ONNX_BYTES:
        raise ValueError(f"The graph would take {size / 2**30:.1f} GiB, and one ONNX file holds 2. Export to .pt2.")


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporters' notes about their own internals. Their failures still arrive as exceptions."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
