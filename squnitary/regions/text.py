"""Listings that stay short however large the graph."""

from collections.abc import Callable

_ENDS = 30


def listing(title: str, count: int, line: Callable[[int], str]) -> str:
    """A title over `count` lines, of which a long listing shows the first and the last."""
    if count <= 3 * _ENDS:
        lines = [line(i) for i in range(count)]
    else:
        lines = [line(i) for i in range(_ENDS)]
        lines.append(f"… {count - 2 * _ENDS:,} more …")
        lines += [line(i) for i in range(count - _ENDS, count)]
    return "\n  ".join([title, *lines])


def joined(separator: str, words: list[str], most: int = 8) -> str:
    if len(words) > most:
        words = [*words[: most - 1], f"… {len(words):,} in all"]
    return separator.join(words)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
