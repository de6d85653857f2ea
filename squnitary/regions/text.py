"""Graphs and scopes as text that stays short however large they are."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

_LINES_AT_EACH_END = 30


def listing(title: str, count: int, line: Callable[[int], str]) -> str:
    """A title over `count` lines, of which a long listing shows the first and the last."""
    shown = count if count <= 3 * _LINES_AT_EACH_END else _LINES_AT_EACH_END
    lines = [title, *map(line, range(shown))]
    if shown < count:
        lines += [f"… {count - 2 * shown:,} more …", *map(line, range(count - shown, count))]
    return "\n  ".join(lines)


def joined(separator: str, items: Iterable[object], most: int = 8) -> str:
    """The items as text between separators, cut short with a count if there are over `most`."""
    words = list(map(str, items))
    if len(words) > most:
        words = [*words[: most - 1], f"… {len(words):,} in all"]
    return separator.join(words)


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 layer", "1,200 layers"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def describe(variables: Sequence[int], runs: int = 4) -> str:
    """Sorted variables as text, up to `runs` ranges: "variable 3", "variables 0-13, 28-41"."""
    values = np.asarray(variables)
    cuts = np.flatnonzero(np.diff(values) != 1) + 1
    pieces = np.split(values, cuts[:runs])[:runs]
    text = ", ".join(f"{p[0]}-{p[-1]}" if len(p) > 1 else f"{p[0]}" for p in pieces)
    if len(cuts) >= runs:
        return f"variables {text}, … {len(values):,} in all"
    return f"variables {text}" if len(values) > 1 else f"variable {text}"
