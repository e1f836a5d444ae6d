"""A report as one web page that loads nothing."""

import base64
import html
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from . import figures
from .report import Report
from .tables import as_html, element, tables

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #111; background: #fff;
       max-width: 64rem; margin: auto; padding: 1rem }
ul { padding-left: 1.2rem } li { margin: .4rem 0 } li, figcaption { overflow-wrap: anywhere }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(19rem, 100%), 1fr)); gap: 1rem }
figure { margin: 0 } img { width: 100% } figcaption { font-size: .85rem; color: #555 }
.table { overflow-x: auto; margin: 1.5rem 0 }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #ddd }
th { border-color: #555 } tr > :first-child { text-align: left; white-space: normal; min-width: 9rem; padding-left: 0 }
"""


def page(report: Report) -> str:
    """Return the page."""
    pictures = "".join(_figure(caption, draw) for caption, draw in _plots(report))
    numbers = "\n".join(f'<div class="table">{as_html(table)}</div>' for table in tables(report._results))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>pe_wrap report</title><style>{_STYLE}</style></head>\n<body><h1>pe_wrap report</h1>\n"
        f'{report._summary_html()}\n<h2>Plots</h2><div class="plots">{pictures}</div>\n<h2>Figures</h2>\n{numbers}\n'
        "</body></html>\n"
    )


def _plots(report: Report) -> Iterator[tuple[str, Callable[..., Any]]]:
    yield "What was promised against what came true, equal on the diagonal.", partial(figures.reliability, report)
    yield "The error if only the surest rows are answered.", partial(figures.risk_coverage, report)
    if report._shifted:
        yield "The NLL under each shift. Lower is better.", partial(figures.shift, report)
    for name in report._ood:
        yield f'The test rows and the foreign rows "{name}".', partial(figures.ood_histogram, report, name)
        yield f'Foreign rows "{name}" caught, against false alarms.', partial(figures.roc, report, name)


def _figure(caption: str, draw: Callable[..., Any]) -> str:
    from matplotlib.figure import Figure

    figure, file = Figure(figsize=(4.6, 3.5), layout="constrained"), io.BytesIO()
    draw(ax=figure.subplots())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The caption has the name in full.
        figure.savefig(file, format="png", dpi=150, metadata={"Software": None})
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt="{html.escape(caption)}">{element("figcaption", caption)}</figure>'
