"""Parquet files as data frames."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import as_numbers
from squnitary.tables.columns.names import with_text_names

MAGIC = b"PAR1"  # a Parquet file starts and ends with it


def is_parquet(path: str | os.PathLike[str] | None) -> bool:
    """Whether the path's suffix is that of a Parquet file."""
    return path is not None and Path(path).suffix.lower() in (".parquet", ".pq")


def read_parquet(content: bytes) -> pd.DataFrame:
    """The table, with its rows numbered from 1. Raises a ValueError if the file is damaged."""
    import pyarrow as pa

    try:
        frame = pd.read_parquet(pa.BufferReader(content), dtype_backend="numpy_nullable")
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"It is not a whole Parquet file: {error}") from error
    frame = with_text_names(frame.reset_index(drop=not any(frame.index.names)))
    # Parquet tells NaN from null. Here both are holes.
    for name in frame.select_dtypes("floating").columns:
        frame[name] = frame[name].mask(np.isnan(as_numbers(frame.loc[:, name])))
    return frame.set_axis(frame.index + 1)
