"""Local ways to write numbers and dates, turned into plain ones. Nothing ambiguous is guessed."""

import itertools
import re

import numpy as np
import pandas as pd

from squnitary.tables.notes import first_cell

_GROUPING = {".": "[,'’ \u00a0\u202f]", ",": "[.'’ \u00a0\u202f]"}
_NUMBERS = {
    mark: rf"[+\-−]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    r"(?:[eE][+-]?\d+)?"
    for mark, group in _GROUPING.items()
}
NUMBER = "|".join(_NUMBERS.values())

_DAYS = [
    separator.join(order)
    for separator, year in itertools.product("/.-", ("%Y", "%y"))
    for order in (("%d", "%m", year), ("%m", "%d", year))
    if (separator, order[0]) != (".", "%m")
]
_DAYS += ["%Y/%m/%d", "%Y.%m.%d", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"]
_DAYS += ["%b %d, %Y", "%B %d, %Y"]
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DATE = r"(?:\d{1,4}[/.\- ](?:\d{1,2}|[A-Za-z]{3,9})[/.\- ]|[A-Za-z]{3,9} \d{1,2}, )\d{1,4}(?: .+)?"


def _matches(cells: pd.Series, pattern: str) -> np.ndarray:
    fullmatch = re.compile(pattern).fullmatch
    return np.array([fullmatch(text) is not None for text in cells], bool)


def decimal_marks(cells: pd.Series) -> str:
    """The marks, of "." and ",", with which a column reads as numbers, but for a few slips."""
    if not _matches(cells.iloc[:200], NUMBER).any():
        return ""
    fits = {mark: _matches(cells, pattern).sum() for mark, pattern in _NUMBERS.items()}
    best = max(fits.values())
    return "".join(mark for mark in fits if fits[mark] == best and best >= 0.8 * len(cells))


def plain_numbers(cells: pd.Series, mark: str) -> pd.Series:
    fullmatch, grouping = re.compile(_NUMBERS[mark]).fullmatch, re.compile(_GROUPING[mark])

    def plain(text: str) -> str:
        if not fullmatch(text):
            return text
        return grouping.sub("", text).replace(",", ".").replace("−", "-")

    return cells.map(plain)


def require_one_reading(cells: pd.Series, doubtful: str) -> None:
    """Refuse a column like 1,234, where a mark in `doubtful` may or may not group thousands."""
    if (found := _matches(cells, f".*[{doubtful}].*")).any():
        raise ValueError(
            f"{first_cell(cells, found)} may hold decimals or thousands. "
            "Pass --decimal . or --decimal , to say which mark is the decimal one."
        )


def date_format(cells: pd.Series, given: str | None) -> str | None:
    """The format of a column of dates that are not ISO 8601, or None for any other column."""
    sample = cells.iloc[:200]
    if given and _parse(sample, given).notna().any():
        return given
    if cells.empty or _matches(sample, _DATE).mean() < 0.8:
        return None
    formats = [day + clock for day, clock in itertools.product(_DAYS, _CLOCKS)]
    readings = {f: _parse(cells, f) for f in formats if _parse(sample, f).notna().mean() >= 0.4}
    most = max((times.count() for times in readings.values()), default=0)
    best = [f for f in readings if readings[f].count() == most]
    for other in best[1:]:
        if (
            differs := (readings[other] > readings[best[0]]) | (readings[other] < readings[best[0]])
        ).any():
            raise ValueError(
                f"{first_cell(cells, differs.to_numpy())} may have the day or the month first. "
                f"Pass --date-format '{best[0]}' or --date-format '{other}'."
            )
    return best[0] if best else None


def plain_dates(cells: pd.Series, written_as: str) -> pd.Series:
    times = _parse(cells, written_as)
    return times.astype(str).astype(object).where(times.notna(), cells)


def _parse(cells: pd.Series, written_as: str) -> pd.Series:
    times = pd.to_datetime(cells, format=written_as, errors="coerce", utc=True)
    return times.dt.tz_localize(None)
