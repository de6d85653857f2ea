"""Telling the user about cells: notes where work goes on, errors where it cannot."""

import warnings
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import pandas as pd

MAX_CELLS = 100_000_000  # drawn at once
_SHOWN_CHARACTERS = 40
_SHOWN_NAMES = 12


class TableWarning(UserWarning):
    """Part of a table was handled by a documented rule, and not as it was written."""


def note(message: str) -> None:
    """Issue a `TableWarning`."""
    warnings.warn(message, TableWarning, stacklevel=2)


def first_cell(cells: pd.Series, marked: np.ndarray) -> str:
    """The start of a message that names the first marked cell and counts the others.

    Args:
        cells: A column, indexed by the row numbers to show. A row of None is not shown.
        marked: (rows,) booleans, at least one of them true.
    """
    position = int(np.argmax(marked))
    text = str(cells.iloc[position])
    if len(text) > _SHOWN_CHARACTERS:
        text = text[:_SHOWN_CHARACTERS] + "…"
    row = cells.index[position]
    place = f"Column {cells.name!r}" if row is None else f"Column {cells.name!r}, row {row}"
    others = int(np.sum(marked)) - 1
    return f"{place}: {text!r}" + (f" (and {others:,} more)" if others else "")


def listed(names: Sequence[str]) -> str:
    """The first few column names, for a message."""
    shown = ", ".join(map(repr, names[:_SHOWN_NAMES]))
    return shown + (", …" if len(names) > _SHOWN_NAMES else "")


def require_count(name: str, value: object, least: int, most: int) -> None:
    """Raise a ValueError that names the option, unless it is an integer from `least` to `most`."""
    if isinstance(value, bool) or not (isinstance(value, Integral) and least <= int(value) <= most):
        raise ValueError(f"{name} must be an integer from {least} to {most:,}, not {value!r}.")
