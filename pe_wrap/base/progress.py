"""The progress bar."""

import sys
from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], label: str, total: int | None, progress: bool | None) -> Iterable[Item]:
    """Show a bar if `progress` is true or, if it is None, once work in a terminal or notebook has taken two seconds."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if progress is None else progress):
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, delay=0 if progress else 2, leave=False)
