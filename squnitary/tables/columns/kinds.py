"""How each kind of column maps to one variable of a circuit, and back.

The fields of these classes are stored in model files, so their names and tags cannot change.
"""

from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import (
    SECONDS,
    as_numbers,
    as_seconds,
    as_truths,
    label,
    map_labels,
)
from squnitary.tables.columns.transforms import Transform
from squnitary.tables.notes import first_cell, note

MAX_STATES = 64  # the rarest labels share the last state
_BOOLEAN_NOVELTY = 1e-6  # the probability of a third value in a boolean column
_SHOWN_LABELS = 4


class Encoded(NamedTuple):
    """A column in the circuit's terms.

    Attributes:
        states: (rows,) each cell's state of the circuit's variable. NaN for a hole.
        log_factor: (rows,) its log probability or density within that state. 0 for a hole.
    """

    states: np.ndarray
    log_factor: np.ndarray


class Ignored(msgspec.Struct, frozen=True, tag="ignored"):
    """A column that the model leaves out. `kind` is the reason."""

    name: str
    kind: Literal["empty", "identifier", "dropped"]

    def describe(self) -> str:
        """The reason, in words."""
        reasons = {
            "empty": "has no values",
            "identifier": "hardly any value repeats",
            "dropped": "on request",
        }
        return f"not modelled: {reasons[self.kind]}"


class Categories(msgspec.Struct, frozen=True, tag="categories"):
    """An unordered column.

    Attributes:
        labels: False then true in a boolean column, and otherwise the commonest first.
        counts: How often training saw each label.
    """

    name: str
    kind: Literal["categorical", "boolean", "constant"]
    labels: tuple[bool | int | float | str, ...]
    counts: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.labels) != len(self.counts) or min(self.counts, default=0) < 1:
            raise ValueError(f"Column {self.name!r} needs a positive count for each label")

    @property
    def states(self) -> int:
        """The number of states of the circuit's variable."""
        return min(len(self.labels), MAX_STATES)

    @property
    def masses(self) -> np.ndarray:
        """(states,) the probability of each state, with nothing else known."""
        return np.bincount(self.label_states, self.counts) / sum(self.counts)

    @property
    def novelty(self) -> float:
        """The probability that a cell holds a new label, by Good and Turing's estimate."""
        if self.kind == "boolean":
            return _BOOLEAN_NOVELTY
        return (self.counts.count(1) + 1) / (sum(self.counts) + 2)

    @property
    def label_states(self) -> np.ndarray:
        """(labels,) the state of each label."""
        return np.minimum(np.arange(len(self.labels)), MAX_STATES - 1)

    @property
    def label_fractions(self) -> np.ndarray:
        """(labels,) the probability of each label within its state."""
        states = self.label_states
        return np.array(self.counts) / np.bincount(states, self.counts)[states]

    def parse(self, cells: pd.Series) -> np.ndarray:
        """(rows,) each cell's position among the labels. A hole or an unseen label gives NaN."""
        if self.kind == "boolean":
            return as_truths(cells)
        position_of = {label(value): position for position, value in enumerate(self.labels)}
        positions = map_labels(cells, lambda texts: [position_of.get(t, np.nan) for t in texts])
        if self.kind == "constant":
            # A constant has lost its kind, so try each: 1.50 is 1.5, and TRUE is true.
            for read in (as_numbers, as_truths, as_seconds):
                positions[read(cells) == read(pd.Series(self.labels))] = 0
        return positions

    def encode(self, cells: pd.Series) -> Encoded:
        """The cells as states. An unseen label gets a note, and no state, like a hole."""
        positions = self.parse(cells)
        known = ~np.isnan(positions)
        unseen = ~known & cells.notna().to_numpy()
        if unseen.any():
            cell = first_cell(cells, unseen)
            note(f"{cell} was not seen in training; it counts as rare and new.")
        positions = np.where(known, positions, 0).astype(int)
        states = np.where(known, self.label_states[positions], np.nan)
        factor = np.where(unseen, self.novelty, 1.0)
        factor[known] = (1 - self.novelty) * self.label_fractions[positions[known]]
        return Encoded(states, np.log(factor))

    def draw(self, states: np.ndarray, rng: np.random.Generator) -> pd.Series:
        """A label for each of (rows,) states. The last gives its labels in their proportions."""
        positions = states.astype(int)
        last = self.states - 1
        in_last = states == last
        fractions = self.label_fractions[last:]
        positions[in_last] += rng.choice(len(fractions), np.sum(in_last), p=fractions)
        return self.decode(positions)

    def decode(self, positions: np.ndarray) -> pd.Series:
        """The labels at (rows,) integer positions."""
        return pd.Series(self.labels).take(positions).reset_index(drop=True)

    def describe(self) -> str:
        """The first few labels."""
        shown = ", ".join(repr(value)[:24] for value in self.labels[:_SHOWN_LABELS])
        if len(self.labels) > _SHOWN_LABELS:
            return f"{shown}, … ({len(self.labels):,} in all)"
        return shown


class Numbers(msgspec.Struct, frozen=True, tag="numbers"):
    """An ordered column. A date is a whole number of days, and a time is a number of seconds.

    The circuit sees which bin a value is in. Within a bin, the column follows its transform.

    Attributes:
        transform: The column's distribution function, which maps a value to a level from 0 to 1.
        edges: The levels at which the bins meet, from 0 to 1.
    """

    name: str
    kind: Literal["integer", "continuous", "date", "time"]
    transform: Transform
    edges: tuple[float, ...]

    def __post_init__(self) -> None:
        if self.edges[:1] + self.edges[-1:] != (0, 1) or np.any(np.diff(self.edges) <= 0):
            raise ValueError(f"Column {self.name!r} needs edges that rise from 0 to 1")

    @property
    def states(self) -> int:
        """The number of bins."""
        return len(self.edges) - 1

    @property
    def masses(self) -> np.ndarray:
        """(states,) the probability of each bin, with nothing else known."""
        return np.diff(self.edges)

    def parse(self, cells: pd.Series) -> np.ndarray:
        """(rows,) values in the column's unit. Raises a ValueError for a cell of another kind."""
        return parse_ordered(cells, self.kind)

    def encode(self, cells: pd.Series) -> Encoded:
        """The cells as bins. Raises a ValueError for a cell of another kind."""
        values = self.parse(cells)
        if self.kind == "date":
            values = np.floor(values)
        fractional = values % 1 > 0
        if self.kind == "integer" and fractional.any():
            cell = first_cell(cells, fractional)
            note(f"{cell} is not an integer; it counts as the nearest one.")
            values = np.round(values)
        # An integer or a spike spans levels, and its ends may be edges. Its middle never is.
        levels = np.mean(self.transform.interval(values, values), axis=0)
        states = np.searchsorted(self.edges[1:-1], levels)
        log_factor = self.transform.log_density(values) - np.log(self.masses)[states]
        holes = np.isnan(values)
        return Encoded(np.where(holes, np.nan, states), np.where(holes, 0, log_factor))

    def draw(
        self, states: np.ndarray, rng: np.random.Generator, levels: tuple[float, float] = (0, 1)
    ) -> pd.Series:
        """A value in each of (rows,) bins, from the part of it that lies between the `levels`."""
        edges = np.clip(self.edges, *levels)
        bins = states.astype(int)
        return self.decode(self.transform.inverse(rng.uniform(edges[bins], edges[bins + 1])))

    def decode(self, values: np.ndarray) -> pd.Series:
        """(rows,) values in the column's unit, as the column's own type."""
        if self.kind == "continuous":
            return pd.Series(self._without_idle_digits(values))
        whole = np.round(values).astype(np.int64)
        if self.kind == "integer":
            return pd.Series(whole)
        return pd.Series((whole * SECONDS[self.kind]).astype("datetime64[s]"))

    def describe(self) -> str:
        """The range of the training values, and the spikes."""
        margin = 0.5 if self.transform.integer else 0
        ends = np.array([self.transform.knots[0] + margin, self.transform.knots[-1] - margin])
        low, high = self.decode(ends).astype(str)
        spikes = ", ".join(self.decode(self.transform.spikes).astype(str))
        return f"{low} to {high}" + (f", spikes at {spikes}" if spikes else "")

    def _without_idle_digits(self, values: np.ndarray) -> np.ndarray:
        """Drop the digits that are worth less than a millionth of the column's probability."""
        digits = np.ceil(6 + self.transform.log_density(values) / np.log(10))
        scale = 10.0 ** np.clip(digits, 0, 20)
        exact = (digits > 20) | np.isin(values, self.transform.spikes)
        return np.where(exact, values, np.round(values * scale) / scale)


Column = Categories | Numbers | Ignored


def parse_ordered(cells: pd.Series, kind: str) -> np.ndarray:
    """(rows,) cells as numbers in the unit of `kind`, with NaN for a hole.

    Raises:
        ValueError: A cell is not a finite number, or not a date. The message names it.
    """
    values = as_seconds(cells) / SECONDS[kind] if kind in SECONDS else as_numbers(cells)
    unreadable = ~np.isfinite(values) & cells.notna().to_numpy()
    if unreadable.any():
        wanted = "a date such as 2024-01-31" if kind in SECONDS else "a finite number"
        raise ValueError(
            f"{first_cell(cells, unreadable)} is not {wanted}. "
            "Correct it, mark it as missing, or make the column categorical."
        )
    return values
