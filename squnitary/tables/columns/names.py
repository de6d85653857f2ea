"""The names of a table's columns."""

from collections.abc import Sequence

import pandas as pd

from squnitary.tables.notes import listed


def with_text_names(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with each column's name as text. Raises a ValueError if two are the same."""
    names = pd.Index([str(name) for name in frame.columns])
    if names.has_duplicates:
        raise ValueError(f"Two columns are named {names[names.duplicated()][0]!r}. Rename one.")
    return frame.set_axis(names, axis=1)


def require_column(name: str, names: Sequence[str]) -> None:
    """Raise a ValueError that lists `names`, unless `name` is one of them."""
    if name not in names:
        raise ValueError(f"There is no column {name!r}. The columns are {listed(names)}.")
