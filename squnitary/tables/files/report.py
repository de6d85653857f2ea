"""One page of pictures that compares real and drawn rows, column by column and pair by pair."""

import html
import io
import math
import warnings
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from squnitary.tables.columns.column import Column, Described
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.model.tallies import ColumnTally, PairTally, Tallies, shown_columns

SUFFIXES = (".html", ".htm", ".svg", ".pdf", ".png")
_ACROSS = 4
_PANEL_INCHES = (3.3, 2.9)
_LONGEST_LABEL = 14
_LONGEST_NAME = 28
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 7,
}
_EXPLANATION = (
    "Real rows are blue and drawn ones orange. The outer groups of an ordered column hold its "
    "tails. 'Apart' is the share of rows that would have to move for the two to agree."
)


def write_report(path: Path, columns: Described, real: Tallies, drawn: Tallies, title: str) -> None:
    """Write the page in the format of the path's suffix, which is one of `SUFFIXES`."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        suffix = path.suffix.lower()
        if suffix not in (".pdf", ".png"):  # the reader's own fonts draw the text
            warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _figure(shown_columns(columns), real, drawn, title)
        if suffix not in (".html", ".htm"):
            figure.savefig(path, format=suffix[1:], dpi=130)
            return
        picture = io.StringIO()
        figure.savefig(
            picture, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = picture.getvalue()
    head = f'<!doctype html>\n<meta charset="utf-8">\n<title>{html.escape(title)}</title>\n'
    style = "<style>svg { max-width: 100%; height: auto }</style>\n"
    path.write_text(head + style + svg[svg.index("<svg") :], "utf-8")


def _figure(columns: list[Column], real: Tallies, drawn: Tallies, title: str) -> Figure:
    column_rows = math.ceil(len(columns) / _ACROSS)
    rows = column_rows + math.ceil(2 * len(real.pairs) / _ACROSS)
    height = rows * _PANEL_INCHES[1] + 0.8
    figure = Figure(figsize=(_ACROSS * _PANEL_INCHES[0], height))
    margins = {"left": 0.08, "right": 0.98, "top": 1 - 0.9 / height, "bottom": 0.9 / height}
    grid = figure.add_gridspec(rows, _ACROSS, wspace=0.55, hspace=0.8, **margins)
    figure.suptitle(f"{_short(title, 150)}\n{_EXPLANATION}", y=1 - 0.1 / height, size=10)
    names = [_short(column.name, _LONGEST_NAME) for column in columns]
    ticks = [_ticks(column, tally) for column, tally in zip(columns, real.columns, strict=True)]
    for place, tallies in enumerate(zip(real.columns, drawn.columns, strict=True)):
        axes = figure.add_subplot(grid[place])
        for tally, shift, colour in zip(tallies, (-0.2, 0.2), ("C0", "C1"), strict=True):
            axes.bar(np.arange(len(tally.counts)) + shift, 100 * _shares(tally), 0.4, color=colour)
        axes.set(title=f"{names[place]}: {_apart(*tallies):.1%} apart", ylabel="% of rows")
        axes.set_xticks(*ticks[place], rotation=45, ha="right")
    for place, pairs in enumerate(zip(real.pairs, drawn.pairs, strict=True)):
        start = column_rows * _ACROSS + 2 * place
        _draw_pair([figure.add_subplot(grid[start + side]) for side in (0, 1)], pairs, names, ticks)
    return figure


def _draw_pair(
    panels: list[Axes], pairs: tuple[PairTally, PairTally], names: list[str], ticks: list[Any]
) -> None:
    # The square root keeps thinly filled cells in sight.
    darkest = max(_shares(pair).max() for pair in pairs) ** 0.5
    titles = ("real", f"drawn: {_apart(*pairs):.1%} apart")
    for axes, pair, title, colours in zip(panels, pairs, titles, ("Blues", "Oranges"), strict=True):
        shades = _shares(pair).T ** 0.5
        edges = (np.arange(size + 1) - 0.5 for size in shades.shape[::-1])
        axes.pcolormesh(*edges, shades, cmap=colours, vmin=0, vmax=darkest)
        axes.set(title=title, xlabel=names[pair.first], ylabel=names[pair.second])
        axes.set_xticks(*ticks[pair.first], rotation=45, ha="right")
        axes.set_yticks(*ticks[pair.second])


def _ticks(column: Column, tally: ColumnTally) -> tuple[np.ndarray, list[str]]:
    """Places, counted in groups, and their texts."""
    if not isinstance(column, Numbers):
        labels = column.decode(np.arange(len(tally.counts)))
        texts = [_short(str(label), _LONGEST_LABEL) for label in labels]
        if column.states > len(texts):
            texts[-1] = "(the others)"
        return np.arange(len(texts)), texts
    if len(tally.cuts) < 2:
        return np.arange(len(tally.counts)), ["low", "high"][: len(tally.counts)]
    size = tally.cuts[1] - tally.cuts[0]
    middles = tally.cuts[0] + size * (
        np.arange(0, len(tally.counts), 1 + len(tally.counts) // 6) - 0.5
    )
    values = column.rounded(middles, -np.inf, np.inf, is_mean=True)
    cells = column.decode(values)
    texts = cells.map("{:.5g}".format) if column.kind == "continuous" else cells.astype(str)
    return (values - tally.cuts[0]) / size + 0.5, [text[:16] for text in texts]


def _shares(tally: ColumnTally | PairTally) -> np.ndarray:
    counts = np.array(tally.counts, float)
    return counts / max(counts.sum(), 1)


def _apart(real: ColumnTally | PairTally, drawn: ColumnTally | PairTally) -> float:
    """The total variation distance."""
    return float(np.abs(_shares(real) - _shares(drawn)).sum() / 2)


def _short(text: str, length: int) -> str:
    text = text if text.isprintable() else repr(text)  # XML cannot hold a control character
    return text if len(text) <= length else text[: length - 1] + "…"
