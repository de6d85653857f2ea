"""Keeping a spreadsheet from running text as a formula, by an apostrophe that reading removes.

A spreadsheet may split the file at another separator than ours. It then ignores our quotes, and
sees a new cell after each such separator or line break inside the text. So those are guarded too.
"""

import re

from squnitary.tables.columns.notation import CURRENCY, NUMBER

_SEPARATORS = ",;\t|\r\n"
_SIGNS = "=+\\-@＝＋－＠"  # some spreadsheets read the full-width signs as the plain ones
# Inside a cell, a quote that we double may open the spreadsheet's cell and hide nothing.
_FORMULA = rf"(?=[\s\"]*[{_SIGNS}])"
_CELL_START = rf"(?<![^{_SEPARATORS}])"
_FORMULA_START = re.compile(_CELL_START + _FORMULA)
# A tab or a line break between a guard and its sign is followed by a guard of its own.
_GUARD = re.compile(rf"{_CELL_START}'(?=(?:[\t\r\n]'|[\s\"])*[{_SIGNS}])")
_ANY_SIGN = re.compile(f"[{_SIGNS}]")
_HARMLESS = re.compile(rf"\s*(?:-+|[+-](?:{CURRENCY})?\s?(?:{NUMBER})\s?(?:%|{CURRENCY})?)\s*")


def guarded(text: str) -> str:
    """The text, with an apostrophe wherever a formula could start. A number or dash needs none."""
    if not _ANY_SIGN.search(text):  # nearly every cell, and far quicker to find out
        return text
    return _FORMULA_START.sub(_apostrophe_if_needed, text)


def unguarded(text: str) -> str:
    """The text without the apostrophes that `guarded` adds."""
    return _GUARD.sub("", text) if "'" in text else text


def _apostrophe_if_needed(match: re.Match[str]) -> str:
    text = match.string
    start = match.start()
    end = len(text)
    if start and text[start - 1] not in "\r\n":
        # The spreadsheet's cell ends where its separator comes again.
        following = text.find(text[start - 1], start)
        end = end if following < 0 else following
    return "" if start == end or _HARMLESS.fullmatch(text, start, end) else "'"
