"""Listings that stay short however large the graph."""

from collections.abc import Callable

_LINES_AT_EACH_END = 30


def listing(title: str, count: int, line: Callable[[int], str]) -> str:
    """A title over `count` lines, of which a long listing shows the first and the last."""
    if count <= 3 * _LINES_AT_EACH_END:
        lines = [line(i) for i in range(count)]
    else:
        lines = [line(i) for i in range(_LINES_AT_EACH_END)]
        lines.append(f"… {count - 2 * _LINES_AT_EACH_END:,} more …")
        lines += [line(i) for i in range(count - _LINES_AT_EACH_END, count)]
    return "\n  ".join([title, *lines])


def joined(separator: str, words: list[str], most: int = 8) -> str:
    """`separator.join(words)`, cut short with a count if there are more than `most` words."""
    if len(words) > most:
        words = [*words[: most - 1], f"… {len(words):,} in all"]
    return separator.join(words)


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 layer", "1,200 layers"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
