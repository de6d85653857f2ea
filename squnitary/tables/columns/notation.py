"""Local ways to write numbers and dates, turned into plain ones. Nothing ambiguous is guessed.

Each function takes the cells of one column as trimmed text, without its holes.
"""

import itertools
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from squnitary.tables.columns.cells import FEW_AMOUNTS, ISO_DATE, SPREADSHEET_ERROR
from squnitary.tables.notes import first_cell, note

_SAMPLE_ROWS = 200  # enough to rule a notation out before the whole column is tried

# For each decimal mark, the characters that may group thousands.
_GROUPING = {".": "[,'’ \u00a0\u202f]", ",": "[.'’ \u00a0\u202f]"}


def _number_pattern(mark: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{_GROUPING[mark]}\d{{3}})+)"
    return rf"[+\-−]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"


_NUMBERS = {mark: _number_pattern(mark) for mark in _GROUPING}
NUMBER = "|".join(_NUMBERS.values())  # with either decimal mark
CURRENCY = r"[A-Z]{0,2}[$¢£¤¥\u20a0-\u20c0]"
_POWERS = {
    **dict.fromkeys(("k", "K", "thousand"), 3),
    **dict.fromkeys(("M", "MM", "mn", "million"), 6),
    **dict.fromkeys(("B", "bn", "billion"), 9),
    **dict.fromkeys(("T", "tn", "trillion"), 12),
}
_MONEY_POWERS = {"m": 6, "b": 9}  # without a currency, these are metres and bytes
_AMOUNT = re.compile(
    rf"(?P<sign>[+\-−]?)(?P<prefix>(?:{CURRENCY})\s?|[A-Z]{{3}} (?=.*[.,]))?(?P<number>{NUMBER})"
    rf"(?P<power>\s?(?:{'|'.join([*_POWERS, *_MONEY_POWERS])})(?![\w/]))?"
    rf"(?P<suffix>\s?(?:%|{CURRENCY}|(?P<word>°?[^\W\d_]{{1,12}}(?:/[^\W\d_]+)?[23]?|°)))?"
)

# pandas guesses the formats that name the month. It knows neither two-digit years nor AM and PM,
# and would offer orders that nobody writes, such as the month first between full stops.
_DAY_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y", "%d.%m.%y"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%Y/%m/%d", "%Y.%m.%d", "%d-%b-%y"),
    *("%Y-%m-%d", "%d %b %y", "%d/%b/%Y", "%Y-%b-%d"),
)
_MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%YM%m", "%b %Y", "%B %Y", "%b-%Y", "%b-%y")
_FEW_MONTHS = 12  # so few are labels, as the seasons 2010-11 and 2011-12 are
_CLOCK_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_MONTH = "[A-Za-z]{3,9}"
# The shape that all formats share, which is far cheaper to test than each of them.
_DATE = (
    rf"(?P<day>(?:[A-Za-z]+day, |[A-Za-z]{{3}},? )?"
    rf"(?:\d{{1,4}}[/.\- ](?:\d{{1,2}}|{_MONTH})[/.\- ]|{_MONTH} \d{{1,2}},? )\d{{1,4}})(?: .+)?"
)


class Amounts(NamedTuple):
    """A column such as $56.7M or 12 kg, taken apart.

    Attributes:
        numbers: The cells without their unit.
        prefix: What stands before the digits.
        suffix: What most often follows them.
        power: The power of ten that this suffix stands for.
        powers: That of each cell, if the column has a unit.
    """

    numbers: pd.Series
    prefix: str = ""
    suffix: str = ""
    power: int = 0
    powers: list[int] | None = None


def split_unit(cells: pd.Series, is_numeric: bool) -> Amounts:
    """Take off the unit. A column without one, or with two, comes back as it is.

    Unless the column `is_numeric` for certain, a few values with a word, such as "36 months" and
    "60 months", are labels.
    """
    sample = [_AMOUNT.fullmatch(text) for text in cells.iloc[:_SAMPLE_ROWS]]
    if not any(match and any(_unit(match)) for match in sample):
        return Amounts(cells)
    matches = [_AMOUNT.fullmatch(text) for text in cells]
    amounts = [match for match in matches if match]
    units = Counter(map(_unit, amounts))
    del units["", "", ""]
    [((prefix, multiple, suffix), _)] = units.most_common(1)
    # "1 day" and "2 days" have one unit.
    names = {(before + after).strip().removesuffix("s") for before, _, after in units}
    powers = _POWERS | (_MONEY_POWERS if re.search(CURRENCY, prefix + suffix) else {})
    multiples = {between.strip() for _, between, _ in units} - {""}
    has_words = multiples or any(match["word"] for match in amounts)
    is_few = has_words and not is_numeric and len({m["number"] for m in amounts}) <= FEW_AMOUNTS
    # Beside 12%, a bare 0.12 may mean the same or a hundredth of it.
    is_bare = "%" in suffix and any(not m["suffix"] and m["number"].strip("0.,") for m in amounts)
    is_one_unit = len(names) == 1 and (multiples <= set(powers) or len(multiples) == 1)
    if is_few or is_bare or not is_one_unit:
        return Amounts(cells)
    numbers = cells.str.replace(f"^{_AMOUNT.pattern}$", r"\g<sign>\g<number>", regex=True)
    exponents = [powers.get(_unit(match)[1].strip(), 0) if match else 0 for match in matches]
    return Amounts(numbers, prefix, multiple + suffix, powers.get(multiple.strip(), 0), exponents)


def decimal_marks(cells: pd.Series) -> str:
    """The marks, of "." and ",", with which at least four fifths of the cells read as numbers."""
    if not _matches(cells.iloc[:_SAMPLE_ROWS], NUMBER).any():
        return ""
    cells = _without_errors(cells)
    counts = {mark: _matches(cells, pattern).sum() for mark, pattern in _NUMBERS.items()}
    most = max(counts.values())
    if most < 0.8 * len(cells):
        return ""
    return "".join(mark for mark, count in counts.items() if count == most)


def are_labels(cells: pd.Series) -> bool:
    """Whether a column of mostly numbers has few values, and text among them, as 1, 2, 3+ has."""
    values = _without_errors(cells.drop_duplicates())
    numeric = _matches(values, NUMBER)
    return numeric.sum() < FEW_AMOUNTS and not numeric.all()


def grouping_mark(cells: pd.Series, mark: str) -> str:
    """What groups the thousands of numbers with the decimal `mark`, or "" if nothing does."""
    grouping = re.search(rf"\d({_GROUPING[mark]})\d", "\n".join(cells))
    return grouping[1] if grouping else ""


def plain_numbers(cells: pd.Series, mark: str) -> pd.Series:
    """Numbers with the decimal `mark` as Python reads them. Other cells stay as they are."""
    number = re.compile(_NUMBERS[mark])
    grouping = re.compile(_GROUPING[mark])

    def plain(text: str) -> str:
        if not number.fullmatch(text):
            return text
        return grouping.sub("", text).replace(",", ".").replace("−", "-")

    return cells.map(plain)


def require_one_reading(cells: pd.Series, doubtful: str) -> None:
    """Refuse a column like 1,234, where a mark in `doubtful` may or may not group thousands."""
    ambiguous = _matches(cells, f".*[{doubtful}].*")
    if ambiguous.any():
        raise ValueError(
            f"{first_cell(cells, ambiguous)} may hold decimals or thousands. "
            "Pass --decimal . or --decimal , to say which mark is the decimal one. "
            "In a data frame, convert the column to numbers."
        )


def date_format(
    cells: pd.Series, preferred: str | None, usual: str | None = None, is_ordered: bool = False
) -> str | None:
    """The format of a column of dates that are not ISO 8601, or None for any other column.

    Args:
        cells: The column.
        preferred: A format to take if it reads any of the first cells.
        usual: One to take if it reads them all.
        is_ordered: Whether the column is known not to hold labels.

    Raises:
        ValueError: Two formats read equally many cells, and disagree about one.
    """
    sample = cells.iloc[:_SAMPLE_ROWS]
    if preferred and _parse_dates(sample, preferred).notna().any():
        return preferred
    if cells.empty or _matches(sample, ISO_DATE).all():
        return None
    if usual and _parse_dates(cells, usual).notna().all():
        return usual
    are_months = _matches(sample, rf"(\d+|{_MONTH})[-/ M](\d+|{_MONTH})").mean() >= 0.8
    if are_months and (is_ordered or cells.nunique() > _FEW_MONTHS):
        months = cells.drop_duplicates()
        fitting = (f for f in _MONTH_FORMATS if _parse_dates(months, f).notna().mean() > 0.9)
        return next(fitting, None)
    if _matches(sample, _DATE).mean() < 0.8:
        return None
    days = sample.str.extract(_DATE)["day"].dropna()
    guesses = {guess_datetime_format(day) for day in days if re.search(_MONTH, day)}
    named = sorted(guess for guess in guesses if guess and "%b" in guess.lower())
    readings = {}
    for day, clock in itertools.product([*_DAY_FORMATS, *named], _CLOCK_FORMATS):
        if _parse_dates(sample, day + clock).notna().mean() >= 0.4:
            readings[day + clock] = _parse_dates(cells, day + clock)
    if not readings:
        return None
    most = max(times.count() for times in readings.values())
    best, *rivals = (name for name, times in readings.items() if times.count() == most)
    for rival in rivals:
        # Not !=, which is also true of a cell that neither reads.
        differs = (readings[rival] > readings[best]) | (readings[rival] < readings[best])
        if differs.any():
            raise ValueError(
                f"{first_cell(cells, differs.to_numpy())} may have the day or the month first. "
                f"Pass --date-format '{best}' or --date-format '{rival}'. "
                "In a data frame, convert the column with pandas.to_datetime."
            )
    return best


def plain_dates(cells: pd.Series, written_as: str) -> pd.Series:
    """Dates in the format `written_as` as ISO 8601 text. Other cells stay as they are."""
    times = _parse_dates(cells, written_as)
    if "%y" in written_as:
        note(
            f"Column {cells.name!r} has two-digit years: 69 to 99 are read as 1969 to 1999, and "
            "00 to 68 as 2000 to 2068."
        )
    return times.astype(str).astype(object).where(times.notna(), cells)


def _unit(amount: re.Match[str]) -> tuple[str, str, str]:
    return amount["prefix"] or "", amount["power"] or "", amount["suffix"] or ""


def _matches(cells: pd.Series, pattern: str) -> np.ndarray:
    fullmatch = re.compile(pattern).fullmatch
    return np.array([fullmatch(text) is not None for text in cells], bool)


def _without_errors(cells: pd.Series) -> pd.Series:
    return cells.loc[~_matches(cells, SPREADSHEET_ERROR)]


def _parse_dates(cells: pd.Series, written_as: str) -> pd.Series:
    times = pd.to_datetime(cells, format=written_as, errors="coerce", utc=True)
    return times.dt.tz_localize(None)
