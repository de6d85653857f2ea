"""A constraint, and its smallest deterministic automaton on a binary tree.

At each node the rows fall into *states*: classes of the values below it that the rest of the row
cannot tell apart, such as a partial sum. A leaf's table gives the state of each value, and an inner
node's that of each pair of its children's states. A kind of constraint only says how to *summarise*
values. The summaries that can be reached are listed from the leaves up, and those that behave alike
are then merged from the root down.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

MAX_PAIRS = 2**20  # of two siblings' states
MAX_SUMMARY_NUMBERS = 2**26  # in the summaries of all those pairs
MAX_NESTING = 100  # alternations of & and |
REJECTED = -1

Context = Any  # what a kind knows of a region, whatever its values are


class Shape(NamedTuple):
    """A binary tree, with children first and the root last."""

    children: tuple[tuple[int, ...], ...]
    variables: tuple[int, ...]  # at a leaf its own, and elsewhere the smallest below
    states: tuple[int, ...]  # of each variable, or 0 if it is continuous

    @classmethod
    def chain(cls, states: Sequence[int]) -> "Shape":
        """((0, 1), 2)…, in which node 2v holds the variables up to v, and node 2v − 1 only v."""
        nodes: list[tuple[tuple[int, ...], int]] = [((), 0)]
        for variable in range(1, len(states)):
            nodes += [((), variable), ((2 * variable - 2, 2 * variable - 1), 0)]
        children, variables = zip(*nodes, strict=True)
        return cls(children, variables, tuple(states))

    def values(self, variable: int) -> np.ndarray:
        """A continuous variable counts as having one, since no constraint may read it."""
        return np.arange(max(self.states[variable], 1))

    def require_discrete(self, variables: Sequence[int] | np.ndarray) -> None:
        """Raise a ValueError unless the model has these variables, and they are discrete."""
        for variable in variables:
            if variable >= len(self.states):
                raise ValueError(
                    f"The constraint names variable {variable}, but there are {len(self.states)}."
                )
            if not self.states[variable]:
                raise ValueError(
                    f"The constraint reads variable {variable}, which is continuous. For an "
                    "interval of it, give lower and upper to a query."
                )


class Summariser(NamedTuple):
    """A kind's summaries, which are integer arrays whose last axis holds one summary.

    Attributes:
        at_leaf: from the node and its variable to the context, and a summary for each value.
        join: from the node and each child's context and summaries to its own. Those of the left
            child come as (states, 1, numbers) and those of the right as (1, states, numbers).
        keys: from a context and summaries to arrays that are equal only for equivalent ones.
        accepts: from the root's context and summaries to booleans.
    """

    at_leaf: Callable[[int, int], tuple[Context, np.ndarray]]
    join: Callable[[int, Context, np.ndarray, Context, np.ndarray], tuple[Context, np.ndarray]]
    accepts: Callable[[Context, np.ndarray], np.ndarray]
    keys: Callable[[Context, np.ndarray], np.ndarray] = lambda _, summaries: summaries


class Constraint(abc.ABC):
    """A set of allowed rows. `a & b` allows the rows that both do, and `a | b` those of either.

    Example:
        >>> few = sq.constraints.linear([1, 1, 1], at_most=1)
        >>> either = few | sq.constraints.clauses([[(0, 1)], [(2, 1)]])
    """

    _nesting = 0

    @abc.abstractmethod
    def _summariser(self, shape: Shape) -> Summariser:
        """Raises a ValueError if the constraint does not fit the shape's variables."""

    def __and__(self, other: "Constraint") -> "Constraint":
        return _Combined.of("&", self, other)

    def __or__(self, other: "Constraint") -> "Constraint":
        return _Combined.of("|", self, other)

    def __bool__(self) -> bool:
        raise TypeError("Combine constraints with & and |, not with `and` and `or`.")


@dataclass(frozen=True, eq=False, repr=False)
class _Combined(Constraint):
    operator: str
    parts: tuple[Constraint, ...]
    _nesting: int = 0

    @classmethod
    def of(cls, operator: str, a: Constraint, b: object) -> Constraint:
        if not isinstance(b, Constraint):
            return NotImplemented
        parts: list[Constraint] = []
        for part in a, b:
            is_alike = isinstance(part, _Combined) and part.operator == operator
            parts += part.parts if is_alike else [part]  # pyright: ignore[reportAttributeAccessIssue]
        nesting = 1 + max(part._nesting for part in parts)
        if nesting > MAX_NESTING:
            raise ValueError(f"& and | may alternate at most {MAX_NESTING} levels deep.")
        return cls(operator, tuple(parts), nesting)

    def __repr__(self) -> str:
        return f"({f' {self.operator} '.join(map(repr, self.parts))})"

    def _summariser(self, shape: Shape) -> Summariser:
        """A state is a pair: one of each half's own smallest automaton."""
        middle = len(self.parts) // 2
        halves = self.parts[:middle], self.parts[middle:]
        a, b = (
            _smallest(half[0] if len(half) == 1 else _Combined(self.operator, half), shape)
            for half in halves
        )

        def join(node: int, _: None, left: np.ndarray, __: None, right: np.ndarray) -> Context:
            pairs = a[node][left[..., 0], right[..., 0]], b[node][left[..., 1], right[..., 1]]
            return None, np.stack(pairs, -1)

        return Summariser(
            lambda node, _: (None, np.stack([a[node], b[node]], -1)),
            join,
            lambda _, pairs: np.asarray(pairs.all(1) if self.operator == "&" else pairs.any(1)),
        )


def tables_on(constraint: object, shape: Shape) -> list[np.ndarray]:
    """For each node its table, with `REJECTED` for a state that nothing can complete.

    The root has one state, 0.

    Raises:
        TypeError: unless it is a constraint.
        ValueError: if it does not fit the variables, allows no row, or has too many states.
    """
    if not isinstance(constraint, Constraint):
        raise TypeError(f"Expected a constraint from sq.constraints, not {constraint!r}.")
    tables = _smallest(constraint, shape)
    if not tables[-1].any():
        raise ValueError(f"No row of these {len(shape.states)} variables satisfies the constraint.")
    is_alive = {len(tables) - 1: np.array([False, True])}
    for node in reversed(range(len(tables))):
        alive = is_alive.pop(node)
        tables[node] = np.where(alive, np.cumsum(alive) - 1, REJECTED)[tables[node]]
        if shape.children[node]:
            left, right = (tables[node] != REJECTED).any(1), (tables[node] != REJECTED).any(0)
            is_alive.update(zip(shape.children[node], (left, right), strict=True))
            tables[node] = tables[node][left][:, right]
    return tables


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each kind, and each row's kind. As bytes, rows sort several times sooner."""
    rows = np.ascontiguousarray(rows)
    as_bytes = rows.view(f"V{rows.itemsize * rows.shape[1]}")[:, 0]
    return np.unique(as_bytes, return_index=True, return_inverse=True)[1:]


def _smallest(constraint: Constraint, shape: Shape) -> list[np.ndarray]:
    """Its tables. The root's state is 1 for an allowed row, and otherwise 0."""
    summariser = constraint._summariser(shape)
    tables = []
    found: dict[int, tuple[Context, np.ndarray]] = {}
    for node, (children, variable) in enumerate(zip(*shape[:2], strict=True)):
        if children:
            (of_left, left), (of_right, right) = map(found.pop, children)
            _require_few(left, right, variable)
            context, summaries = summariser.join(
                node, of_left, left[:, None], of_right, right[None]
            )
        else:
            context, summaries = summariser.at_leaf(node, variable)
        listed = summaries.reshape(-1, summaries.shape[-1])
        firsts, kinds = distinct_rows(summariser.keys(context, listed))
        tables.append(kinds.reshape(summaries.shape[:-1]))
        found[node] = context, listed[firsts]
    # Two states are one if they lead to the same state of the parent, beside every sibling's.
    merged = {len(tables) - 1: summariser.accepts(*found[len(tables) - 1]).astype(int)}
    for node in reversed(range(len(tables))):
        tables[node] = merged.pop(node)[tables[node]]
        if shape.children[node]:
            left, right = shape.children[node]
            rows, merged[left] = distinct_rows(tables[node])
            columns, merged[right] = distinct_rows(tables[node].T)
            tables[node] = tables[node][rows][:, columns]
    return tables


def _require_few(left: np.ndarray, right: np.ndarray, variable: int) -> None:
    pairs = len(left) * len(right)
    if pairs > MAX_PAIRS or pairs * (left.shape[1] + right.shape[1]) > MAX_SUMMARY_NUMBERS:
        raise ValueError(
            f"The constraint is too wide for this tree: the two parts of a region that starts at "
            f"variable {variable} have {len(left):,} and {len(right):,} states. Use a tree that "
            "keeps related variables together, such as sq.regions.chain."
        )
