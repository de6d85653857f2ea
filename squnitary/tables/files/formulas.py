"""Keeping a spreadsheet from running text as a formula, by an apostrophe that reading removes."""

import re

from squnitary.tables.files.notation import NUMBER

_FORMULA = re.compile(r"\s*[=+\-@]")
_HARMLESS = re.compile(rf"\s*(?:-+|[+-][$€£¥]?(?:{NUMBER})\s?[%$€£¥]?)\s*")
_GUARD = re.compile(r"^'(?=\s*[=+\-@])")


def guarded(text: str) -> str:
    """The text, after an apostrophe if it could run. A signed number or a dash needs none."""
    return "'" + text if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text


def unguarded(text: str) -> str:
    """The text without the apostrophe that `guarded` adds."""
    return _GUARD.sub("", text)
