"""Dates, times and durations as seconds.

Dates and times count from when a local clock showed 1970, and a time of day from midnight.
"""

import datetime
import re
from typing import Literal

import msgspec
import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import as_numbers, as_seconds, distinct, label, map_labels

# YYYYMM, perhaps with DD, HHMM and SS. Other years are more likely to be amounts or codes.
_COMPACT = re.compile(r"((?:1[89]|2[01])\d\d|9999)(\d\d)(?:(\d\d)(?:(\d\d)(\d\d)(\d\d)?)?)?")
_CALENDAR_CYCLE = 146_097 * 86_400
_OFFSET = re.compile(r"\d:\d\d(?:[.,]\d+)? ?(?:Z|([+-])(\d\d):?(\d\d)?)$")
_CLOCK = re.compile(
    r"(?:(?P<days>-?\d+) days?,? \+?)?(?P<sign>-?)(?P<hours>\d+):(?P<minutes>[0-5]\d)"
    r"(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?(?P<half> ?[AaPp][Mm])?"
)


class Zone(msgspec.Struct, frozen=True):
    """The time zone in which a column is written.

    Attributes:
        name: As pandas takes it: "Asia/Tokyo" or "+09:00".
        offsets: The offsets from UTC, in seconds, of a column that has several. A cell with one of
            them counts by its own clock, since office hours are the same in each.
    """

    name: str
    offsets: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not _is_zone(self.name):
            raise ValueError(f"There is no time zone called {self.name!r} on this system")

    def localize(self, clock: pd.Series) -> pd.Series:
        """Naive times in this zone. An hour that the clocks skip moves on to its end."""
        summer_time = np.ones(len(clock), bool)  # for the hour that they show twice
        return clock.dt.tz_localize(self.name, ambiguous=summer_time, nonexistent="shift_forward")

    def offsets_at(self, instants: np.ndarray) -> np.ndarray:
        """(rows,) the zone's offset in seconds, at seconds since 1970 in UTC."""
        # Converting the last hours of 9999 would overflow. The calendar repeats every 400 years.
        cycles = np.trunc(instants / _CALENDAR_CYCLE)
        near = instants - _CALENDAR_CYCLE * (cycles - np.sign(cycles))
        utc = as_times(near).dt.tz_localize("UTC")
        return as_seconds(utc.dt.tz_convert(self.name).dt.tz_localize(None)) - as_seconds(utc)


def fit_zone(cells: pd.Series) -> Zone | None:
    """The zone of a column's type, or else its commonest offset. None if no cell has one."""
    if isinstance(cells.dtype, pd.DatetimeTZDtype) and _is_zone(str(cells.dt.tz)):
        return Zone(str(cells.dt.tz))
    offsets = as_offsets(cells)
    seen, counts = np.unique(offsets[~np.isnan(offsets)].astype(int), return_counts=True)
    if not len(seen):
        return None
    commonest = datetime.timezone(datetime.timedelta(seconds=int(seen[counts.argmax()])))
    return Zone(str(commonest), tuple(seen.tolist()) if len(seen) > 1 else ())


def as_clock_seconds(cells: pd.Series, zone: Zone | None) -> np.ndarray:
    """(rows,) from times, ISO 8601 text or compact dates. NaN for a hole or any other cell.

    Args:
        cells: The column. A cell without an offset is taken as it stands.
        zone: The clock to which other cells are converted. None is UTC.
    """
    seconds = as_seconds(cells)
    if np.any(np.isnan(seconds) & cells.notna().to_numpy()):
        seconds = np.where(np.isnan(seconds), as_compact_seconds(cells), seconds)
    if zone is None:
        return seconds
    offsets = as_offsets(cells)
    shift = np.where(np.isin(offsets, zone.offsets), offsets, zone.offsets_at(seconds))
    return np.where(np.isnan(offsets), seconds, seconds + shift)


def as_offsets(cells: pd.Series) -> np.ndarray:
    """(rows,) each cell's offset from UTC in seconds, and NaN if it has none."""
    if isinstance(cells.dtype, pd.DatetimeTZDtype):
        return as_seconds(cells.dt.tz_localize(None)) - as_seconds(cells)
    if pd.api.types.is_datetime64_dtype(cells.dtype):
        return np.full(len(cells), np.nan)
    return map_labels(cells, lambda labels: [_parse_offset(text) for text in labels])


def as_compact_seconds(cells: pd.Series) -> np.ndarray:
    """(rows,) from integers or text such as 202401, 20240131 and 20240131093000, or else NaN."""
    return map_labels(cells, lambda labels: as_seconds(labels.map(_compact_to_iso)))


def compact_digits(cells: pd.Series) -> int:
    """6, 8, 12 or 14 if a column of dates is written compactly, and otherwise 0."""
    if pd.api.types.is_datetime64_any_dtype(cells.dtype):
        return 0
    numbers = as_numbers(cells.dropna())
    if not len(numbers) or np.isnan(numbers).any():
        return 0
    return len(str(int(numbers.max())))


def as_times(seconds: np.ndarray) -> pd.Series:
    """(rows,) seconds since 1970 as naive times, to the whole second. NaN gives NaT."""
    return pd.Series(np.round(seconds).astype("datetime64[s]"))


def as_compact(times: pd.Series, digits: int) -> pd.Series:
    """Times as the integers of their first `digits` digits, from the year down."""
    return times.dt.strftime("%Y%m%d%H%M%S").astype(np.int64) // 10 ** (14 - digits)


def _compact_to_iso(text: str) -> str:
    match = _COMPACT.fullmatch(text)
    if not match:
        return ""
    year, month, _, *clock = match.groups("00")
    return f"{year}-{month}-{match[3] or '01'} {':'.join(clock)}"


def _parse_offset(text: str) -> float:
    match = _OFFSET.search(text)
    if not match:
        return np.nan
    sign, hours, minutes = match.groups("0")
    seconds = 3600 * int(hours) + 60 * int(minutes)
    return -seconds if sign == "-" else seconds


def _is_zone(name: str) -> bool:
    # pandas would open the file that follows "dateutil/", and a model file must not name one.
    if name.startswith("dateutil/"):
        return False
    try:
        pd.Timestamp(0, tz=name)
    except (KeyError, ValueError, OSError):
        return False
    return True


class Clock(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a column holds its seconds. The fields are stored in model files.

    Attributes:
        type: Python's times, timedeltas, or text such as 08:02, 0:47:50 and 8:02 PM.
        padded: Whether text gives the hours two digits.
        seconds: Whether it shows the seconds.
        morning: What follows a time before noon on a twelve-hour clock, such as " AM".
    """

    type: Literal["time", "timedelta", "text"]
    padded: bool = False
    seconds: bool = False
    morning: str = ""

    def write(self, seconds: np.ndarray) -> pd.Series:
        """(rows,) cells from seconds without holes."""
        durations = pd.Series(np.round(1e6 * seconds).astype("timedelta64[us]"))
        if self.type == "text":
            return pd.Series([self._text(each) for each in seconds.round(6).tolist()], dtype=str)
        return durations if self.type == "timedelta" else (pd.Timestamp(0) + durations).dt.time

    def _text(self, total: float) -> str:
        minutes, seconds = divmod(abs(total), 60)
        hours, minutes = divmod(int(minutes), 60)
        half = self.morning
        if half:
            half = half.replace("A", "P").replace("a", "p") if hours % 24 >= 12 else half
            hours = hours % 12 or 12
        text = f"{'-' * (total < 0)}{hours:0{1 + self.padded}}:{minutes:02}"
        if self.seconds or seconds:
            text += f":{seconds:09.6f}".rstrip("0").rstrip(".")
        return text + half


def as_durations(cells: pd.Series) -> np.ndarray:
    """(rows,) seconds, from times of day, timedeltas or text. NaN for any other cell."""
    return map_labels(cells, lambda labels: [_parse_clock(text) for text in labels])


def fit_clock(cells: pd.Series) -> Clock:
    """The form of cells that `as_durations` reads."""
    _, values = distinct(cells)
    matches = [match for value in values if (match := _CLOCK.fullmatch(label(value)))]
    if pd.api.types.infer_dtype(values) == "time":
        return Clock("time")
    if pd.api.types.infer_dtype(values) == "timedelta" or any(match["days"] for match in matches):
        return Clock("timedelta")
    half = max((match["half"] or "" for match in matches), default="")
    padded = all(len(match["hours"]) > 1 for match in matches)
    seconds = any(match["seconds"] for match in matches)
    return Clock("text", padded, seconds, half.replace("P", "A").replace("p", "a"))


def _parse_clock(text: str) -> float:
    match = _CLOCK.fullmatch(text)
    if not match:
        return np.nan
    hours = int(match["hours"])
    if match["half"]:
        hours = hours % 12 + 12 * ("p" in match["half"].lower())
    seconds = 3600 * hours + 60 * int(match["minutes"]) + float(match["seconds"] or 0)
    return 86_400 * int(match["days"] or 0) + (-seconds if match["sign"] else seconds)
