"""The sizes at which to try a traced graph.

A trace follows one side of each branch on a size, and notes the condition as a guard. ONNX drops all guards, and a .pt2
file keeps only their bounds. No guard is noted for a size of 1.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..base.internals import guards_of, symbol_of
from ..base.nested import map_leaves, tensors
from ..base.rows import as_rows
from ..data.calls import Call

Axis = tuple[int, int]
"""The number of an input tensor, and one of its axes."""

_TORCH = Path(torch.__file__).parent


class Trial(NamedTuple):
    """Other sizes for some axes."""

    sizes: dict[Axis, int]
    branches: bool = False
    """Whether a model's own code goes another way there. Values cannot show that, since they may differ by little."""

    def resized(self, call: Call) -> Call:
        """Cut or repeat the inputs. Each axis starts where the fewest entries are zero, so that no mask is empty."""
        inputs, numbers = tensors(call), count()
        filled = [as_rows(inputs[number] != 0, axis).sum(0).cpu() for number, axis in self.sizes]
        start = int(pad_sequence(filled).sum(1).argmax())

        def resize(leaf: Any) -> Any:
            number = next(numbers) if isinstance(leaf, Tensor) else None
            for (own, axis), size in self.sizes.items():
                if own == number:
                    leaf = leaf.index_select(axis, torch.arange(start, start + size).to(leaf.device) % leaf.shape[axis])
            return leaf

        return map_leaves(resize, call)


def free_axes(program: torch.export.ExportedProgram) -> dict[Axis, torch.SymInt]:
    """Return the inputs' axes that the trace has not found to be constant."""
    values = (node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
    shapes: list[Any] = [value.shape for value in values if isinstance(value, Tensor)]
    return {
        (number, axis): size
        for number, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    }


def trials(free: dict[Axis, Any], longer: bool) -> Iterator[Trial]:
    """Yield the nearest sizes that break each guard, and a length of 1.

    Unless `longer`, an axis grows only for a guard that no smaller size breaks.
    """
    now = {axis: int(size.node.hint) for axis, size in free.items()}
    guards = [(guard, _is_branch(guard, Path(file))) for guard, file in guards_of(free[min(free)])]
    groups = dict.fromkeys(_moving_with(axis, free) for axis in free)
    for group in dict.fromkeys([*groups, *((axis,) for axis in free if axis[1])]):
        first, found = now[group[0]], dict[int, bool]()
        if group in groups and group[0][1]:
            found = dict.fromkeys([1, first + 1, 2 * first] if longer else [1], False)
        for guard, branches in guards:
            if (branches or group in groups) and any(guard.has(symbol_of(free[axis])) for axis in group):
                candidates = _candidates(guard, set(now.values()), branches)
                for side in ([n for n in reversed(candidates) if n < first], [n for n in candidates if n > first]):
                    if size := next((n for n in side if _breaks(guard, free, group, n - first)), None):
                        found[size] = found.get(size, False) or branches
                        if not longer:
                            break
        yield from (Trial({axis: max(1, now[axis] + size - first) for axis in group}, found[size]) for size in found)


def _breaks(guard: Any, free: dict[Axis, Any], group: tuple[Axis, ...], step: int) -> bool:
    """Tell whether a guard fails once these axes have grown by `step`."""
    sizes = {symbol_of(size): size.node.hint + step * (axis in group) for axis, size in free.items()}
    try:
        return min(sizes.values()) > 1 and guard.subs(sizes) == False  # noqa: E712  It may also be undecided.
    except (AssertionError, ZeroDivisionError):  # Torch's remainder refuses the size that a convolution leaves: none.
        return False


def _is_branch(guard: Any, file: Path) -> bool:
    """Torch's own guards mostly choose a layout, but a decomposition may build in a size, as adaptive pooling does."""
    if file.is_relative_to(_TORCH / "_decomp"):
        return guard.is_Equality
    return not file.is_relative_to(_TORCH) and not file.is_relative_to(Path(__file__).parents[1])


def _moving_with(axis: Axis, free: dict[Axis, torch.SymInt]) -> tuple[Axis, ...]:
    """Return the axes that the trace has tied to this one, or that look the same in another input, as a mask's do."""
    own = free[axis].node
    return tuple(
        other
        for other, size in free.items()
        if size.node.expr.free_symbols & own.expr.free_symbols or (other[1], size.node.hint) == (axis[1], own.hint)
    )


def _candidates(guard: Any, sizes: set[int], branches: bool) -> list[int]:
    """Return the sizes near the example's and near the guard's constants, and for a model's own guard many more."""
    near = sizes | {abs(int(atom)) for atom in guard.atoms() if atom.is_Integer}
    near |= {size + 1 for size in near}
    if branches:
        return sorted({*near, *range(2, 256), *(2**power for power in range(8, 21))})
    # Torch's own large constants choose between kernels, and would be costly to reach.
    return sorted(size for size in {2, 3, *near} if size <= max(1025, 2 * max(sizes)))
