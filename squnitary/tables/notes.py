"""Telling the user about cells: notes where work goes on, errors where it cannot."""

import warnings

import numpy as np
import pandas as pd


class TableWarning(UserWarning):
    """Part of a table was handled by a documented rule, and not as it was written."""


def note(message: str) -> None:
    warnings.warn(message, TableWarning, stacklevel=2)


def first_cell(cells: pd.Series, where: np.ndarray) -> str:
    """The start of a message about the marked cells, which names the first and counts the rest."""
    position, others = int(np.argmax(where)), int(np.sum(where)) - 1
    text = str(cells.iloc[position])
    shown = repr(text if len(text) <= 40 else text[:40] + "…")
    row = cells.index[position]
    place = f"Column {cells.name!r}" if row is None else f"Column {cells.name!r}, row {row}"
    return f"{place}: {shown}" + (f" (and {others:,} more)" if others else "")
