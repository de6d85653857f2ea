"""The interface of a column: how it maps to one variable of a circuit, and back.

Between cells and states lie *values*: numbers in an ordered column's unit, or the positions of
labels. Rules work on values. The fields of all columns are stored in model files, so a change to
them needs a conversion in model/storage.py.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
import pandas as pd

Values = dict[str, np.ndarray]  # (rows,) for each column, with NaN for a hole
# What is given of a column: (labels,) booleans, or the two ends of a range. None allows anything.
Condition = np.ndarray | None
UNSEEN = -np.inf  # the position of a label that training did not have


class Encoded(NamedTuple):
    """A column in the circuit's terms.

    Attributes:
        states: (rows,) each cell's state of the circuit's variable. NaN for a hole.
        log_factor: (rows,) its log probability or density within that state. 0 for a hole.
    """

    states: np.ndarray
    log_factor: np.ndarray


class _Named(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    name: str
    kind: Any  # each class lists its own


class Column(_Named, frozen=True, kw_only=True):
    """A modelled column. `Categories` and `Numbers` implement it.

    Attributes:
        is_written: False for what a rule adds to the table's own columns, such as a gap.
        is_derived: Whether a label determines it, so that the circuit has no variable for it.
    """

    is_written: bool = True
    is_derived: bool = False

    @property
    def masses(self) -> np.ndarray:
        """(states,) the probability of each state, with nothing else known."""
        raise NotImplementedError

    @property
    def states(self) -> int:
        """The number of states of the circuit's variable."""
        return len(self.masses)

    @property
    def stand_in(self) -> float | None:
        """A number that cannot pass for one of its cells. None if those are not numbers."""
        raise NotImplementedError

    def parse(self, cells: pd.Series) -> np.ndarray:
        """(rows,) values. Raises a ValueError for a cell of another kind."""
        raise NotImplementedError

    def read(self, cells: pd.Series) -> np.ndarray:
        """As `parse`, with a note on each kind of cell that counts as another value."""
        raise NotImplementedError

    def encode(self, values: np.ndarray) -> Encoded:
        """What `read` gave, as states."""
        raise NotImplementedError

    def draw(
        self, states: np.ndarray, uniforms: np.ndarray, condition: Condition = None
    ) -> np.ndarray:
        """A value that meets the condition within each of (rows,) states, from (rows,) noise."""
        raise NotImplementedError

    def decode(self, values: np.ndarray, like: pd.Series | None = None) -> pd.Series:
        """Values without holes as cells: in the form of the cells `like`, or else of training."""
        raise NotImplementedError

    def log_tail(self, values: np.ndarray) -> np.ndarray:
        """(rows,) the log probability of that label, or of a value at least as far out."""
        raise NotImplementedError

    def parse_condition(self, given: object) -> np.ndarray:
        """What the user gave, as a condition. Raises a ValueError if no value meets it."""
        raise NotImplementedError

    def only_value(self, condition: np.ndarray) -> float:
        """The one value that meets the condition, or NaN if there are several."""
        raise NotImplementedError

    def meets(self, values: np.ndarray, condition: np.ndarray) -> np.ndarray:
        """Whether each value meets the condition. A hole does not."""
        raise NotImplementedError

    def fractions(self, condition: np.ndarray) -> np.ndarray:
        """(states,) the part of each state that meets the condition."""
        raise NotImplementedError

    def describe(self) -> str:
        """Its values, in a line of text."""
        raise NotImplementedError

    def derived(self) -> Self:
        """The same column, without a variable of its own."""
        return msgspec.structs.replace(self, is_derived=True)


class Ignored(_Named, frozen=True, tag="ignored"):
    """A column of the table that the model leaves out.

    Attributes:
        kind: The reason.
        made_up: What drawn rows hold: integers from this one up, or this text with the row's
            number in place of {}. Empty text gives holes, and None leaves the column out.
    """

    kind: Literal["empty", "identifier", "dropped"]
    made_up: Annotated[int, msgspec.Meta(ge=0, le=10**18)] | str | None = None
    is_written = True

    def draw(self, n: int) -> pd.Series:
        """`n` cells that are no row's of training."""
        if isinstance(self.made_up, int):
            return pd.Series(self.made_up + np.arange(n))
        if not self.made_up:
            return pd.Series(np.full(n, np.nan))
        return pd.Series([self.made_up.replace("{}", str(row + 1)) for row in range(n)], dtype=str)

    def describe(self) -> str:
        """The reason, in words."""
        reasons = {
            "empty": "has no values",
            "identifier": "it points to a person or a record. Give it a type to model it",
            "dropped": "on request",
        }
        return f"not modelled: {reasons[self.kind]}"


Described = Sequence[Column | Ignored]  # all the columns of a table


def modelled_columns(columns: Described) -> dict[str, Column]:
    """The columns that are not left out, by name."""
    return {column.name: column for column in columns if isinstance(column, Column)}


def looked_up(table: np.ndarray, positions: np.ndarray, default: float = np.nan) -> np.ndarray:
    """table[positions], with the default for a position that is not finite."""
    return np.append(table, default)[np.where(np.isfinite(positions), positions, -1).astype(int)]


def as_cell(name: str, value: object) -> pd.Series:
    """A column of one cell. Its row is None, so that a message about it names no row."""
    return pd.Series([value], pd.Index([None], dtype=object), name=name, dtype=object)


def is_several(given: object) -> bool:
    """Whether the user gave a range or a set of labels, and not one value."""
    return pd.api.types.is_list_like(given)


def stand_in_below(least: float, greatest: float) -> float:
    """−1 for a column without negative numbers, and otherwise nines, far below its range."""
    if least >= 0:
        return -1.0
    return 1 - 10 ** max(np.ceil(np.log10(-least + 3 * (greatest - least) + 2)), 3)
