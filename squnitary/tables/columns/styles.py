"""How a column of text writes its numbers or dates, so that new cells can be written alike.

A style pads and decorates. It never rounds, unless a local date format has no place for the clock.
The fields are stored in model files.
"""

import re
from collections import Counter
from decimal import Decimal
from typing import Literal

import msgspec
import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import as_numbers, as_seconds
from squnitary.tables.columns.times import as_clock_seconds, as_offsets, as_times

_SAMPLE_ROWS = 1000
_PLAIN_NUMBER = re.compile(r"[+-]?(\d*)(?:\.(\d*))?")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ])\d\d:\d\d(:\d\d)?(?:\.(\d+))?(.*)")


class NumberStyle(msgspec.Struct, frozen=True, tag="number", omit_defaults=True):
    """Numbers such as 007, 18.80 or $1,200.

    Attributes:
        digits: The fewest before the decimal mark.
        decimals: The fewest after it.
        mark: The decimal mark.
        grouping: What separates thousands.
        prefix: What stands between the sign and the digits.
        suffix: What follows the digits.
        power: The power of ten that the suffix stands for, as M does for 6.
    """

    digits: int = 1
    decimals: int = 0
    mark: Literal[".", ","] = "."
    grouping: str = ""
    prefix: str = ""
    suffix: str = ""
    power: Literal[0, 3, 6, 9, 12] = 0

    def __post_init__(self) -> None:
        if max(self.digits, self.decimals) > 400:
            raise ValueError("No number has more than 400 digits")

    def write(self, cells: pd.Series) -> list[str]:
        """Numbers, or plain text for them, without holes."""
        return [self._write(number) for number in as_numbers(cells).tolist()]

    def _write(self, number: float) -> str:
        size = float(Decimal(repr(abs(number))).scaleb(-self.power))  # a division would add digits
        if size and not 1e-9 <= size < 1e16:
            text = repr(size).replace(".", self.mark)
        else:
            whole, _, fraction = np.format_float_positional(size, trim="-").partition(".")
            whole = f"{int(whole):,}".replace(",", self.grouping).zfill(self.digits)
            fraction = fraction.ljust(self.decimals, "0")
            text = whole + self.mark + fraction if fraction else whole
        return ("-" if number < 0 else "") + self.prefix + text + self.suffix


class IsoStyle(msgspec.Struct, frozen=True, tag="iso", omit_defaults=True):
    """Times such as 2024-01-31T09:30+09:00.

    Attributes:
        separator: Between the day and the clock.
        unit: The last part of the clock that is always written: minutes or seconds.
        decimals: Of the seconds.
        offset: One of the column's offsets, as it is written, or "" if it has none.
    """

    separator: str = " "
    unit: Literal["m", "s"] = "s"
    decimals: int = 0
    offset: str = ""

    def __post_init__(self) -> None:
        if self.decimals > 400:
            raise ValueError("No time has more than 400 decimals")

    def write(self, cells: pd.Series) -> list[str]:
        """Times without holes, by their own clock. A naive one is in UTC. Text stays as it is."""
        if not pd.api.types.is_datetime64_any_dtype(cells.dtype):
            return cells.map(str).tolist()
        clock = as_seconds(cells.dt.tz_localize(None))
        unit = "s" if np.any(clock % 60) else self.unit
        texts = np.datetime_as_string(as_times(clock).to_numpy(), unit)
        fraction = "." + "0" * self.decimals if self.decimals else ""
        offsets = np.nan_to_num(as_offsets(cells)).astype(int)
        return [
            text.replace("T", self.separator) + fraction + self._write_offset(offset)
            for text, offset in zip(texts.tolist(), offsets.tolist(), strict=True)
        ]

    def _write_offset(self, seconds: int) -> str:
        example = self.offset.lstrip()
        if not example or (example == "Z" and not seconds):
            return self.offset
        hours, minutes = divmod(abs(seconds) // 60, 60)
        text = self.offset.removesuffix(example) + ("-" if seconds < 0 else "+") + f"{hours:02}"
        if len(example) == len("+09") and not minutes:
            return text
        return text + ("" if len(example) == len("+0900") else ":") + f"{minutes:02}"


class DateStyle(msgspec.Struct, frozen=True, tag="date"):
    """Dates such as 31/01/2024, by a `format` for strftime."""

    format: str

    def write(self, cells: pd.Series) -> list[str]:
        """Times, or ISO 8601 text for them, without holes."""
        if not pd.api.types.is_datetime64_any_dtype(cells.dtype):
            cells = as_times(as_clock_seconds(cells, None))
        if cells.dt.tz is None:  # reading turned the offsets of such a format into UTC
            cells = cells.dt.tz_localize("UTC")
        return cells.dt.strftime(self.format).tolist()


Style = NumberStyle | IsoStyle | DateStyle


def number_style(texts: pd.Series) -> NumberStyle:
    """The padding of plain numbers with a decimal point. Other cells are passed over."""
    matches = (_PLAIN_NUMBER.fullmatch(text.strip()) for text in texts.iloc[:_SAMPLE_ROWS])
    parts = [match.groups("") for match in matches if match]
    padded = [len(whole) for whole, _ in parts if len(whole) > 1 and whole.startswith("0")]
    decimals = min((len(fraction) for _, fraction in parts), default=0)
    return NumberStyle(digits=min(padded, default=1), decimals=decimals)


def iso_style(texts: pd.Series) -> IsoStyle | None:
    """The commonest style of ISO 8601 times, or None if no cell is one with a clock."""
    styles: Counter[IsoStyle] = Counter()
    for text in texts.iloc[:_SAMPLE_ROWS]:
        match = _ISO_TIME.fullmatch(text.strip())
        if match:
            separator, seconds, fraction, offset = match.groups("")
            styles[IsoStyle(separator, "s" if seconds else "m", len(fraction), offset)] += 1
    return styles.most_common(1)[0][0] if styles else None
