"""Constraints that read the variables in their order: finite automata and regular expressions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from squnitary._checks import require_integer
from squnitary.constraints.base import (
    REJECTED,
    Constraint,
    Context,
    Shape,
    Summariser,
    distinct_rows,
)

Runs = list[tuple[int, int]]  # a region's runs of consecutive variables: the first, and one past

_ESCAPE = re.compile(r"\\.", re.DOTALL)


def automaton(transitions: ArrayLike, accept: ArrayLike, start: int = 0) -> Constraint:
    """The rows that take a deterministic finite automaton from `start` to an accepting state.

    A region has a state for each way in which its values can act on the automaton's states. So this
    suits chains, and trees whose regions are runs of consecutive variables.

    Args:
        transitions: (states, symbols), the next state. −1 rejects the row.
        accept: the accepting states, as a list of their numbers or as one boolean for each state.
        start: the first state.

    Raises:
        ValueError: if one of these names a state that does not exist.

    Example:
        >>> no_two_ones_in_a_row = sq.constraints.automaton([[0, 1], [0, -1]], accept=[0, 1])
    """
    table = np.array(transitions)
    is_table = table.ndim == 2 and table.size and table.dtype.kind in "iu"
    if not is_table or table.min() < REJECTED or table.max() >= len(table):
        raise ValueError(
            "transitions must be a table (states, symbols) of integers, each a state or -1."
        )
    listed = np.atleast_1d(sorted(accept) if isinstance(accept, set | frozenset) else accept)
    if listed.dtype == bool and listed.shape == (len(table),):
        listed = np.flatnonzero(listed)
    if listed.dtype == bool or listed.ndim != 1 or not np.isin(listed, range(len(table))).all():
        raise ValueError(
            f"accept must list states from 0 to {len(table) - 1}, or give a boolean for each, "
            f"not {accept!r}."
        )
    # One more state stands for −1, and is found by that index.
    table = np.vstack([table.astype(int), np.full(table.shape[1], REJECTED)])
    accepts = np.isin(np.arange(len(table)), listed)
    return _Automaton(table, accepts, require_integer("start", start, 0, len(table) - 2))


def regex(pattern: str, alphabet: Sequence[str]) -> Constraint:
    r"""The rows whose whole text matches a regular expression, as with `re.fullmatch`.

    Args:
        pattern: in Python's syntax, in which `\d`, `\s` and `\w` are those of `re.ASCII`. It may
            have no back reference, no word boundary, and no anchor but at its two ends.
        alphabet: the text of each symbol: a string of characters, or a list of tokens.

    Raises:
        ValueError: if the pattern is not valid, or is not supported.

    Example:
        >>> contains_king = sq.constraints.regex(".*king.*", " abcdefghijklmnopqrstuvwxyz")
    """
    import interegular

    if not len(alphabet) or not all(isinstance(token, str) for token in alphabet):
        raise ValueError("alphabet must be a string, or a list with the text of each symbol.")
    try:
        re.compile(pattern)
        if r"\b" in _ESCAPE.findall(pattern):  # which the library would read as a backspace
            raise interegular.Unsupported("a word boundary")
        has_end = _ESCAPE.sub("", pattern).endswith("$") and pattern.endswith("$")
        parsed = interegular.parse_pattern(pattern[: -1 if has_end else None].removeprefix("^"))
        if parsed.prefix_postfix != (0, 0):
            raise interegular.Unsupported("looking beyond the ends of the row")
        machine = parsed.to_fsm()
    except (re.error, interegular.Unsupported, interegular.InvalidSyntax) as error:
        raise ValueError(f"Cannot use the regular expression {pattern!r}: {error}.") from None
    states = {state: number for number, state in enumerate(machine.states)}

    def after(state: Any, token: str) -> int:
        for character in token:
            key: Any = machine.alphabet[character]
            state = machine.map.get(state, {}).get(key)
        return states.get(state, REJECTED)

    transitions = [[after(state, token) for token in alphabet] for state in states]
    return automaton(transitions, [states[s] for s in machine.finals], states[machine.initial])


@dataclass(frozen=True, eq=False)
class _Automaton(Constraint):
    transitions: np.ndarray
    accepts: np.ndarray
    start: int

    def __repr__(self) -> str:
        return f"automaton({len(self.accepts) - 1} states)"

    def _summariser(self, shape: Shape) -> Summariser:
        """A summary lists, for each run, the state after it for each state before it."""
        layers = self._layers(shape)

        def split(runs: Runs, summaries: np.ndarray) -> list[tuple[tuple[int, int], np.ndarray]]:
            ends = np.cumsum([len(layers[first]) for first, _ in runs])
            return list(zip(runs, np.split(summaries, ends[:-1], -1), strict=True))

        def join(_: int, a: Runs, left: np.ndarray, b: Runs, right: np.ndarray) -> Context:
            runs: Runs = []
            maps: list[np.ndarray] = []
            for (first, stop), own in sorted(split(a, left) + split(b, right), key=lambda r: r[0]):
                own = np.broadcast_to(own, (len(left), right.shape[1], own.shape[2]))
                if runs and runs[-1][1] == first:  # the two runs become one
                    first = runs.pop()[0]
                    own = np.take_along_axis(own, maps.pop(), 2)
                runs.append((first, stop))
                maps.append(own)
            return runs, np.concatenate(maps, 2)

        return Summariser(
            lambda _, variable: ([(variable, variable + 1)], layers[variable].T),
            join,
            lambda _, ends: ends[:, 0] == 1,
        )

    def _layers(self, shape: Shape) -> list[np.ndarray]:
        """For each position the transitions of its own states, which are as few as can be.

        There is one state before the first variable. After the last, 1 accepts and 0 does not.
        """
        shape.require_discrete(range(len(shape.states)))
        symbols = self.transitions.shape[1]
        if max(shape.states) > symbols:
            raise ValueError(
                f"Variable {np.argmax(shape.states)} has {max(shape.states)} values, but the "
                f"automaton or the alphabet has {symbols} symbols."
            )
        layers = []
        reached = np.array([self.start])
        for count in shape.states:
            reached, layer = np.unique(self.transitions[reached, :count], return_inverse=True)
            layers.append(layer.reshape(-1, count))
        merged = self.accepts[reached].astype(np.int32)
        for position in reversed(range(len(layers))):
            layer = merged[layers[position]].astype(np.int32)
            firsts, merged = distinct_rows(layer)
            layers[position] = layer[firsts]
        return layers
